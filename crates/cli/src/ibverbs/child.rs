//! Runs one of this command's hidden subcommands, and reads its answer.

use std::env;
use std::io::{self, Write};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The child is killed after this long.
const PATIENCE_SECONDS: u32 = 60;

/// The answer of `subcommand`, and the lines of its standard error.
pub fn ask<T: DeserializeOwned>(subcommand: &str, arguments: &[&str]) -> Result<(T, Vec<String>)> {
    let output = Command::new(env::current_exe()?)
        .args([subcommand, "--"])
        .args(arguments)
        .output()
        .context("cannot start the process that uses libibverbs")?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    let answer = serde_json::from_str(stdout.lines().last().unwrap_or_default()).ok();
    let answer = answer.with_context(|| {
        let (status, said) = (output.status, stderr.trim());
        format!("the process that uses libibverbs ended with {status}. {said}")
    })?;
    Ok((answer, stderr.lines().map(str::to_owned).collect()))
}

/// The child's side of [`ask`]: the result of `work` is its last line on standard output.
pub fn answer<T: Serialize>(work: impl FnOnce() -> Result<T>) -> Result<ExitCode> {
    // SAFETY: these take only numbers, and a set that is emptied first.
    unsafe {
        // The alarm must kill, whatever signal settings were inherited.
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&raw mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &raw const none, std::ptr::null_mut());
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
        libc::alarm(PATIENCE_SECONDS);
    }
    let answer = serde_json::to_string(&work()?)?;
    writeln!(io::stdout(), "\n{answer}")?;
    Ok(ExitCode::SUCCESS)
}

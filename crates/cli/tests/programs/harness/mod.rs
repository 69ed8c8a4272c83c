//! Runs programs under `bnxt-re run`, never as root, each test on a fabric of its own.

mod build;
mod process;
mod setup;

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub use process::{Outcome, Running, wait_until};
pub use setup::{CHIPS, Provider, Setup, is_full_run};
use tempfile::TempDir;

const PATH: &str = "/usr/bin:/bin:/usr/sbin:/sbin";
const NOBODY: u32 = 65534;
/// Below the kernel's range for outgoing connections.
const PORTS: std::ops::Range<u32> = 20000..30000;

fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// A working directory with copies of the product, since root's build tree may be closed to others.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(
            tempfile::Builder::new()
                .prefix("bnxt-re-test")
                .tempdir()
                .unwrap(),
        );
        if is_root() {
            chown(&sandbox.0, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        for file in build::product()
            .iter()
            .chain([&build::c_library("loopback")])
        {
            sandbox.import(file);
        }
        sandbox
    }

    /// Adds `./NAME`, built from `tests/c/NAME.c` or the files in `tests/c/NAME/`.
    pub fn with_c_program(name: &str) -> Self {
        let sandbox = Self::new();
        sandbox.import(&build::c_program(name));
        sandbox
    }

    /// Copies `file` in, for everyone to read and run.
    pub fn import(&self, file: &Path) {
        // A copy made in this process could be open for writing in a child that another thread
        // has just forked, and then could not be run.
        build::succeed(Command::new("install").arg(file).arg(self.0.path()));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command that runs here, with no adapter. Its servers listen on loopback only.
    pub fn plain(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).env_clear();
        command.env("PATH", PATH).env("HOME", self.0.path());
        command.env("BNXT_RE_DIR", self.path("meeting"));
        command.env("LD_PRELOAD", self.path("libloopback.so"));
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// `bnxt-re run` with the words of `line`: any further options, then the program.
    pub fn command(&self, setup: Setup, line: &str) -> Command {
        let mut command = self.plain(self.path("bnxt-re"));
        command.arg("run");
        setup.apply(&mut command);
        command.args(line.split_whitespace());
        command
    }

    pub fn start(&self, setup: Setup, line: &str) -> Running {
        Running::start(&mut self.command(setup, line))
    }

    /// Runs `line`, which must succeed, and gives its output.
    pub fn run(&self, setup: Setup, line: &str) -> String {
        self.start(setup, line).finish().success()
    }

    /// Runs `line` as a server and as its client, which meet by TCP. Gives both outputs.
    pub fn run_pair(&self, setup: Setup, line: &str) -> [String; 2] {
        self.run_between([setup; 2], [line; 2])
    }

    /// As [`run_pair`](Self::run_pair), where the server and the client differ.
    pub fn run_between(&self, setups: [Setup; 2], lines: [&str; 2]) -> [String; 2] {
        let port = free_port();
        let mut server = self.start(setups[0], &format!("{} -p {port}", lines[0]));
        wait_until("the server listens", || {
            is_listening(port) || server.has_ended()
        });
        let client = self.start(setups[1], &format!("{} -p {port} 127.0.0.1", lines[1]));
        Running::finish_both([server, client]).map(Outcome::success)
    }
}

/// A TCP port that nothing else in this process will be given.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let start = std::process::id() * 101;
    let next = |_| PORTS.start + (start + NEXT.fetch_add(1, Relaxed)) % PORTS.len() as u32;
    let mut ports = PORTS.map(next).map(|port| port as u16);
    // Finding out by listening could leak the socket into a child that is being forked.
    ports
        .find(|&port| !sockets().any(|(local, _)| local == port))
        .unwrap()
}

pub fn is_listening(port: u16) -> bool {
    sockets().any(|socket| socket == (port, true))
}

/// Each TCP socket's port, and whether it listens.
fn sockets() -> impl Iterator<Item = (u16, bool)> {
    const LISTEN: &str = "0A";
    let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")));
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let port = u16::from_str_radix(fields.get(1)?.split_once(':')?.1, 16).ok()?;
        Some((port, *fields.get(3)? == LISTEN))
    };
    let tables = tables.into_iter().flatten();
    tables.flat_map(move |table| table.lines().filter_map(parse).collect::<Vec<_>>())
}

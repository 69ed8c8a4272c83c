//! The signal settings that this command inherited, which the program under `run` must get too.
#![expect(unsafe_code, reason = "sets signal dispositions")]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{SIG_DFL, SIG_IGN, SIGCHLD, SIGPIPE, c_int};

/// The signals whose dispositions change here, and whether each came ignored. Rust ignores
/// `SIGPIPE`, and nothing can be waited for while `SIGCHLD` is ignored.
static INHERITED: [(c_int, AtomicBool); 2] =
    [(SIGPIPE, AtomicBool::new(false)), (SIGCHLD, AtomicBool::new(false))];

/// Runs before Rust's runtime changes anything.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        for (signal, was_ignored) in &INHERITED {
            // SAFETY: no handler is installed.
            was_ignored.store(unsafe { libc::signal(*signal, SIG_DFL) } == SIG_IGN, Relaxed);
        }
    }
    on_load
};

/// Has `command` start with the dispositions that this process started with.
pub fn pass_on_dispositions(command: &mut Command) {
    let restore = || {
        for (signal, _) in INHERITED.iter().filter(|(_, was_ignored)| was_ignored.load(Relaxed)) {
            // SAFETY: no handler is installed.
            unsafe { libc::signal(*signal, SIG_IGN) };
        }
        Ok(())
    };
    // SAFETY: `signal` may be called between `fork` and `exec`.
    unsafe { command.pre_exec(restore) };
}

/// Ignores `SIGPIPE` again, after an `exec` that has failed.
pub fn ignore_broken_pipes() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(SIGPIPE, SIG_IGN) };
}

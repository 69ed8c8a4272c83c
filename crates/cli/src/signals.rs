//! Gives the program under `run` the signal settings, and the signals, that it would get without.
#![expect(unsafe_code, reason = "sets signal dispositions")]

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, iter, mem, ptr};

use libc::{SIG_DFL, SIG_IGN, SIGCHLD, SIGPIPE, c_int, sigset_t};

const JOB_STOPS: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
/// With the stops, what a terminal sends to every process of a job.
const FROM_TERMINAL: [c_int; 3] = [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH];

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

/// Runs `command` to its end, and passes on each signal that this process is sent meanwhile.
/// All signals stay blocked afterwards.
pub fn run_in_foreground(command: &mut Command) -> io::Result<ExitStatus> {
    let (all, parent) = (set_of(None), process::id());
    let inherited = mask(libc::SIG_BLOCK, &all);
    let prepare = move || {
        // SAFETY: no memory is passed. SIGKILL is the one signal that could not be passed on.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            if libc::getppid() as u32 != parent {
                libc::raise(libc::SIGKILL);
            }
        }
        mask(libc::SIG_SETMASK, &inherited);
        Ok(())
    };
    // SAFETY: these functions may be called between `fork` and `exec`.
    let child = unsafe { command.pre_exec(prepare) }.spawn()?.id() as libc::pid_t;
    loop {
        if let Some(status) = reap(child) {
            return Ok(status);
        }
        // SAFETY: zero is valid for the information, which is read only if it has been filled.
        unsafe {
            let mut information: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(&raw const all, &raw mut information);
            let is_stop = JOB_STOPS.contains(&signal);
            let has_it_too = match information.si_code {
                libc::SI_KERNEL => is_stop || FROM_TERMINAL.contains(&signal),
                _ => information.si_pid() == child,
            };
            let is_about_our_children = signal == SIGCHLD && information.si_code > libc::SI_USER;
            if signal > 0 && !has_it_too && !is_about_our_children {
                libc::kill(child, signal);
            }
            // A shell waits for this process to stop, and not for the program.
            if is_stop {
                take(signal);
            }
        }
    }
}

/// How `child` has ended, if it has. The first process of a container has orphans to reap too.
fn reap(child: libc::pid_t) -> Option<ExitStatus> {
    let mut status = 0;
    // SAFETY: the status is written through a valid pointer.
    iter::repeat_with(|| unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) })
        .take_while(|&ended| ended > 0)
        .any(|ended| ended == child)
        .then(|| ExitStatus::from_raw(status))
}

/// Dies of the signal that ended the program, or else gives its exit status.
pub fn end_like(status: ExitStatus) -> ExitCode {
    const KILLED: c_int = 128;
    if let Some(signal) = status.signal() {
        // SAFETY: no handler is installed, and no memory is passed.
        unsafe {
            // A core dump of this process would overwrite the program's.
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(signal, SIG_DFL);
        }
        take(signal);
    }
    // The first process of a container does not die of its own signals.
    ExitCode::from(status.code().unwrap_or_else(|| KILLED + status.signal().unwrap_or(0)) as u8)
}

/// Lets a signal that is blocked have its effect on this process.
fn take(signal: c_int) {
    // SAFETY: no memory is passed.
    unsafe { libc::raise(signal) };
    let before = mask(libc::SIG_UNBLOCK, &set_of(Some(signal)));
    mask(libc::SIG_SETMASK, &before);
}

/// The set of one signal, or of all.
fn set_of(signal: Option<c_int>) -> sigset_t {
    // SAFETY: zero is the empty set.
    unsafe {
        let mut set = mem::zeroed();
        match signal {
            Some(signal) => libc::sigaddset(&raw mut set, signal),
            None => libc::sigfillset(&raw mut set),
        };
        set
    }
}

/// Changes which signals are blocked, and returns those that were.
fn mask(how: c_int, set: &sigset_t) -> sigset_t {
    // SAFETY: zero is the empty set.
    unsafe {
        let mut before = mem::zeroed();
        libc::sigprocmask(how, ptr::from_ref(set), &raw mut before);
        before
    }
}

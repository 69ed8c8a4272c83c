//! Keeps the trap's `SIGSEGV` handler in front of the program's, whenever that is set.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::{io, mem, ptr};

use libc::{SIGSEGV, sighandler_t, siginfo_t};

use crate::glue::interpose;

type Action = libc::sigaction;
type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// What the program believes is installed; null until ours is. Old values are leaked, since a
/// handler in another thread may be reading them.
static PROGRAMS: AtomicPtr<Action> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    /// glibc's other name for `sigaction`, which the shim leaves alone.
    fn __sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int;
}

fn action(handler: sighandler_t, flags: c_int) -> Action {
    // SAFETY: zero is valid for every field.
    Action { sa_sigaction: handler, sa_flags: flags, ..unsafe { mem::zeroed() } }
}

fn programs() -> Option<Action> {
    // SAFETY: a published action is never changed or freed.
    unsafe { PROGRAMS.load(SeqCst).as_ref() }.copied()
}

fn set_programs(action: Action) {
    #[repr(C)]
    struct Linked(Action, *mut Action);
    // A crashing program restores the default from inside its handler, where nothing may allocate.
    // SAFETY: zero is `SIG_DFL`, with no flags and an empty mask.
    static mut DEFAULT: Action = unsafe { mem::zeroed() };
    let stored = match action.sa_sigaction {
        libc::SIG_DFL => &raw mut DEFAULT,
        // The link to the old one keeps a leak checker quiet.
        _ => Box::into_raw(Box::new(Linked(action, PROGRAMS.load(SeqCst)))).cast(),
    };
    PROGRAMS.store(stored, SeqCst);
}

pub fn install(handler: Handler) -> io::Result<()> {
    let mut ours = action(handler as sighandler_t, libc::SA_SIGINFO | libc::SA_ONSTACK);
    let mut old = action(libc::SIG_DFL, 0);
    // SAFETY: the actions are valid, and the handler has the type that its flags say.
    let result = unsafe {
        libc::sigfillset(&raw mut ours.sa_mask);
        __sigaction(SIGSEGV, &raw const ours, &raw mut old)
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    if old.sa_sigaction != ours.sa_sigaction {
        set_programs(old);
    }
    Ok(())
}

/// Does what the kernel would have done without our handler. The arguments are a handler's.
pub unsafe fn pass_on(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let default = action(libc::SIG_DFL, 0);
    let theirs = programs().unwrap_or(default);
    // SAFETY: the kernel passed the pointers, and the program the handler. One that takes only
    // the signal's number ignores the other arguments.
    unsafe {
        let was_sent = (*info).si_code <= 0;
        match theirs.sa_sigaction {
            libc::SIG_IGN if was_sent => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                // A real fault happens again on return.
                __sigaction(signal, &raw const default, ptr::null_mut());
                if was_sent {
                    libc::raise(signal);
                }
            }
            handler => {
                if theirs.sa_flags & libc::SA_RESETHAND != 0 {
                    set_programs(default);
                }
                block_for(&theirs, &*context.cast());
                mem::transmute::<sighandler_t, Handler>(handler)(signal, info, context);
            }
        }
    }
}

/// Blocks only the signals that would be blocked in the program's handler.
fn block_for(action: &Action, context: &libc::ucontext_t) {
    let mut mask = action.sa_mask;
    // SAFETY: the sets are valid.
    unsafe {
        if action.sa_flags & libc::SA_NODEFER == 0 {
            libc::sigaddset(&raw mut mask, SIGSEGV);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &context.uc_sigmask, ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &mask, ptr::null_mut());
    }
}

interpose! {
    fn sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int = |next| {
        let Some(current) = programs().filter(|_| signal == SIGSEGV) else {
            return next(signal, new, old);
        };
        if let Some(&new) = new.as_ref() {
            set_programs(new);
        }
        if !old.is_null() {
            old.write(current);
        }
        0
    };
    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t = |next| {
        let Some(current) = programs().filter(|_| signal == SIGSEGV) else {
            return next(signal, handler);
        };
        set_programs(action(handler, libc::SA_RESTART));
        current.sa_sigaction
    };
}

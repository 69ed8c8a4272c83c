//! Ends the process when the program's last thread ends, as the C library would.
//!
//! After `pthread_exit` in `main`, the adapter's thread would keep the process alive for ever. No
//! thread can be told of every other's end, so from then on one more thread checks now and then.
#![expect(unsafe_code, reason = "uses a thread-specific key")]

use std::ffi::c_void;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, mem, process, ptr, thread};

/// How the names of the adapter's threads start.
const OWN_THREADS: &str = "bnxt-re-";
const CHECK_PERIOD: Duration = Duration::from_millis(20);

const MAIN_HAS_ENDED: u8 = 1;
const ADAPTER_RUNS: u8 = 2;
static STATE: AtomicU8 = AtomicU8::new(0);
/// Only the main thread has a value for this key, so the destructor tells of its end.
static KEY: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        extern "C" fn main_ends(_: *mut c_void) {
            note(MAIN_HAS_ENDED);
        }
        // SAFETY: the key is written through a valid pointer, and both callbacks only use atomics
        // and the key.
        unsafe {
            if libc::pthread_key_create(KEY.as_ptr(), Some(main_ends)) == 0 {
                libc::pthread_atfork(None, None, Some(become_main));
                become_main();
            }
        }
    }
    on_load
};

/// A forked child has no adapter yet, and its main thread is the one that forked.
extern "C" fn become_main() {
    STATE.store(0, Relaxed);
    // SAFETY: the key exists, and the value is never read.
    unsafe { libc::pthread_setspecific(KEY.load(Relaxed), ptr::dangling()) };
}

pub fn note_adapter_runs() {
    note(ADAPTER_RUNS);
}

fn note(fact: u8) {
    let before = STATE.fetch_or(fact, Relaxed);
    if before & fact != 0 || before | fact != MAIN_HAS_ENDED | ADAPTER_RUNS {
        return;
    }
    // SAFETY: zero is a valid signal set, and each is written before it is used.
    unsafe {
        // The new thread must take none of the program's signals.
        let (mut all, mut mask) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut mask);
        _ = thread::Builder::new().name(format!("{OWN_THREADS}exit")).spawn(|| {
            while only_own_threads_run() != Some(true) {
                thread::sleep(CHECK_PERIOD);
            }
            process::exit(0)
        });
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const mask, ptr::null_mut());
    }
}

fn only_own_threads_run() -> Option<bool> {
    let names = fs::read_dir("/proc/self/task").ok()?.flatten().filter_map(|task| {
        let is_main = task.file_name().to_str()?.parse() == Ok(process::id());
        fs::read_to_string(task.path().join("comm")).ok().filter(|_| !is_main)
    });
    let own = names.filter(|name| name.starts_with(OWN_THREADS)).count();
    // The listing could miss a thread that is being started, but this count cannot. It includes
    // the main thread, which stays as a zombie.
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    Some(field("State:")?.starts_with('Z') && field("Threads:")?.parse() == Ok(own + 1))
}

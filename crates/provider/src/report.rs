//! Turns errors into what C expects, and explains them if `BNXT_RE_LOG` is set.

use std::fmt::Arguments;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

pub use bnxt_re::kernel::stderr::warn;
use bnxt_re::queue::memory::ensure_heap_room;
use bnxt_re::{Error, Result};
use libc::c_int;

#[cold]
pub fn explain(message: Arguments<'_>) {
    static WANTED: LazyLock<bool> = LazyLock::new(|| {
        std::env::var_os("BNXT_RE_LOG").is_some_and(|value| !value.is_empty() && value != "0")
    });
    if *WANTED {
        warn(message);
    }
}

/// Sets `errno`, and returns it.
#[cold]
#[inline(never)]
pub fn refuse(error: Error) -> c_int {
    explain(format_args!("{error}"));
    let errno = error.errno();
    drop(error);
    set_errno(errno);
    errno
}

pub fn set_errno(errno: c_int) {
    // SAFETY: every thread has its `errno`.
    unsafe { *libc::__errno_location() = errno };
}

/// Runs a verb so that no panic reaches C.
pub fn guarded<T>(verb: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    catch_unwind(AssertUnwindSafe(verb))
        .unwrap_or_else(|_| Err(Error::device("provider", "an internal error occurred")))
        .map_err(refuse)
}

/// For a verb that returns 0 or an errno.
pub fn status(verb: impl FnOnce() -> Result<()>) -> c_int {
    guarded(verb).err().unwrap_or(0)
}

/// For a verb that returns an object, or null with `errno` set.
pub fn pointer<T>(verb: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guarded(|| ensure_heap_room("making an object", 0).and_then(|()| verb())).unwrap_or_default()
}

/// Refuses the bits of a mask or a set of flags that are not `known`.
pub fn only_known(verb: &'static str, name: &str, given: impl Into<u64>, known: u32) -> Result<()> {
    match given.into() & !u64::from(known) {
        0 => Ok(()),
        rest => Err(Error::unsupported(
            verb,
            format!("{name} {rest:#x} is not supported; {known:#x} is"),
        )),
    }
}

//! What gcc's sanitizers must be told about the shim and the provider, which they cannot see into.
//!
//! The shim exports these as defaults. Since a program may define its own, `bnxt-re run` also puts
//! them in `ASAN_OPTIONS` and `TSAN_OPTIONS`, in front of the user's options.

use std::ffi::CStr;

/// The preloaded shim comes before the sanitizer's runtime, and passes every call on to it.
pub const ASAN_OPTIONS: &CStr = c"verify_asan_link_order=0:print_suppressions=0";
/// A forked child lacks the adapter's thread, so what only that thread knew looks lost.
pub const LSAN_SUPPRESSIONS: &CStr = c"leak:libbnxt_re_preload\nleak:__cxa_thread_atexit_impl\n";
/// A program with one thread may fork and open the device again, though the adapter has a thread.
pub const TSAN_OPTIONS: &CStr = c"die_after_fork=0";
/// ThreadSanitizer sees these libraries' calls to `memcpy` and `free`, but not their locks.
pub const TSAN_SUPPRESSIONS: &CStr = c"race:libbnxt_re_preload\nrace:libbnxt_re_rs\n";

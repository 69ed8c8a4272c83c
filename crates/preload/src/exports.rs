//! The symbols that the shim offers by name.
#![expect(unsafe_code, reason = "exports C symbols")]

use std::ffi::{CStr, c_char};

use bnxt_re::kernel::boundary::DOORBELL_SYMBOL;
use bnxt_re_ibverbs::sanitizers;
use bnxt_re_sim::Side;

use crate::process::Process;
use crate::{controls, thread_sanitizer};

/// The provider's way to ring a doorbell: see `DOORBELL_SYMBOL`.
#[unsafe(no_mangle)]
pub extern "C" fn bnxt_re_software_doorbell(register: usize, value: u64) {
    tell_adapter(register, value);
}

/// The same, under a name that no test can hide.
pub extern "C" fn tell_adapter(register: usize, value: u64) {
    match Process::running() {
        Some(process) if register == 0 => process.doorbell.idle(),
        Some(process) => {
            thread_sanitizer::release();
            process.doorbell.ring(register, value);
        }
        None => {}
    }
}

/// Whether a benchmark has hidden [`bnxt_re_software_doorbell`] behind a null symbol. Doorbells are
/// then stores to plain memory, for either provider, and the adapter never sees them.
pub fn doorbells_are_plain() -> bool {
    !is_defined(DOORBELL_SYMBOL)
}

/// Whether a test wants even those plain stores trapped.
pub fn traps_all_doorbells() -> bool {
    is_defined(c"bnxt_re_software_trap_all")
}

fn is_defined(symbol: &CStr) -> bool {
    // SAFETY: the name is a C string.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) }.is_null()
}

/// For such a benchmark: writes the CQEs for a QP's next `count` sends or receives, if it can.
#[unsafe(no_mangle)]
pub extern "C" fn bnxt_re_software_complete(qp: u32, receives: bool, count: u32) -> bool {
    let side = if receives { Side::Receive } else { Side::Send };
    Process::running().is_some_and(|process| process.adapter.controls().complete(qp, side, count))
}

/// For this project's C tests: works one of the adapter's test controls. Gives -1 on failure.
///
/// # Safety
/// `name` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bnxt_re_software_control(name: *const c_char, argument: u32) -> isize {
    // SAFETY: the caller vouches for it.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let result =
        Process::start().and_then(|process| controls::apply(&process.adapter, &name, argument));
    result.map_or(-1, |reading| reading as isize)
}

#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    sanitizers::ASAN_OPTIONS.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn __lsan_default_suppressions() -> *const c_char {
    sanitizers::LSAN_SUPPRESSIONS.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn __tsan_default_options() -> *const c_char {
    sanitizers::TSAN_OPTIONS.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn __tsan_default_suppressions() -> *const c_char {
    sanitizers::TSAN_SUPPRESSIONS.as_ptr()
}

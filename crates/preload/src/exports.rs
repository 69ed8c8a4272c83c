//! The symbols that the shim offers by name.
#![expect(unsafe_code, reason = "exports C symbols")]

use std::ffi::{CStr, c_char};

use crate::controls;
use crate::process::Process;

/// The provider's way to ring a doorbell: see `DOORBELL_SYMBOL`.
#[unsafe(no_mangle)]
pub extern "C" fn bnxt_re_software_doorbell(register: usize, value: u64) {
    match Process::running() {
        Some(process) if register == 0 => process.doorbell.idle(),
        Some(process) => process.doorbell.ring(register, value),
        None => {}
    }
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

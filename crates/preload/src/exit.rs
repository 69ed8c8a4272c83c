//! Lets the adapter acknowledge what it has delivered before the process ends.
//!
//! A program that watches its memory can see a message, and exit, before the ACK has left.
#![expect(unsafe_code, reason = "runs as a destructor, and replaces _exit")]

use std::ffi::c_int;

use crate::glue::interpose;
use crate::process::Process;

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = before_exit;

extern "C" fn before_exit() {
    Process::running().inspect(|process| process.adapter.prepare_for_exit());
}

interpose! {
    fn _exit | _Exit (status: c_int) -> () = |next| {
        before_exit();
        next(status)
    };
}

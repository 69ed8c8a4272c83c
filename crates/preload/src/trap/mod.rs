//! Stock's doorbells are plain stores. Their page is made read-only, and the fault rings them.
#![expect(unsafe_code, reason = "handles SIGSEGV")]

mod chain;

use std::arch::asm;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::io;

use bnxt_re::kernel::stderr::warn;
use bnxt_re_sim::store;
use libc::{siginfo_t, ucontext_t};
use parking_lot::RwLock;

use crate::exports::tell_adapter;
use crate::glue::set_errno;
use crate::process::{PerProcess, Process};

/// The fault's code when the page is mapped but forbids the access.
const SEGV_ACCERR: c_int = 2;
/// What the interrupted function may use below its stack pointer.
const RED_ZONE: usize = 128;
const STACK_ALIGNMENT: usize = 16;

/// The start and length of each page that has been watched. It may have been unmapped since.
static WATCHED: PerProcess<RwLock<BTreeMap<usize, usize>>> = PerProcess::new();

/// Makes stores to a doorbell page reach the adapter.
pub fn watch(page: *mut u8, length: usize) -> io::Result<()> {
    chain::install(on_fault)?;
    WATCHED.get_or_init(RwLock::default).write().insert(page.addr(), length);
    // SAFETY: the mapping is new, and only the provider will store to it.
    match unsafe { libc::mprotect(page.cast(), length, libc::PROT_READ) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A doorbell's fault is in effect a call from the provider, so it may lock and allocate.
unsafe extern "C" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let errno = io::Error::last_os_error();
    // SAFETY: the kernel passes both to a handler with `SA_SIGINFO`.
    unsafe {
        if ring(&*info, &mut *context.cast()) {
            set_errno(&errno);
        } else {
            chain::pass_on(signal, info, context);
        }
    }
}

/// The adapter is asked last: a fault inside it, with its lock held, must crash and not hang.
fn is_doorbell(address: usize) -> bool {
    let was_watched = WATCHED.get().is_some_and(|pages| {
        let pages = pages.read();
        pages.range(..=address).next_back().is_some_and(|(start, length)| address - start < *length)
    });
    was_watched && Process::running().is_some_and(|process| process.adapter.is_doorbell(address))
}

/// Does the faulting store's work and steps over it, if it is a doorbell.
unsafe fn ring(info: &siginfo_t, context: &mut ucontext_t) -> bool {
    // SAFETY: it is a plain field of the union.
    let address = unsafe { info.si_addr() }.addr();
    if info.si_code != SEGV_ACCERR || !is_doorbell(address) {
        return false;
    }
    // SAFETY: this is the handler's context, and the fault is a data access.
    let Some(value) = (unsafe { store::step_over(context) }) else {
        let instruction = context.uc_mcontext.gregs[libc::REG_RIP as usize];
        warn(format_args!("the doorbell write at {instruction:#x} is not one 64-bit mov"));
        return false;
    };
    let interrupted = context.uc_mcontext.gregs[libc::REG_RSP as usize] as usize;

    let alternate = context.uc_stack;
    let is_alternate = |at: usize| at.wrapping_sub(alternate.ss_sp.addr()) < alternate.ss_size;
    if is_alternate((&raw const value).addr()) && !is_alternate(interrupted) {
        // SAFETY: the thread's own stack is free below the red zone, and signals are blocked.
        unsafe { ring_on_stack((interrupted - RED_ZONE) & !(STACK_ALIGNMENT - 1), address, value) };
    } else {
        tell_adapter(address, value);
    }
    true
}

/// A program's alternate signal stack may be far too small for the adapter.
unsafe fn ring_on_stack(stack: usize, register: usize, value: u64) {
    // SAFETY: the caller vouches for the stack, and the callee keeps r12.
    unsafe {
        asm!(
            "xchg rsp, r12",
            "call {ring}",
            "mov rsp, r12",
            ring = in(reg) tell_adapter as extern "C" fn(usize, u64),
            inout("r12") stack => _,
            in("rdi") register,
            in("rsi") value,
            clobber_abi("C"),
        );
    }
}

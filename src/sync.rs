//! What the shadow queue, the poller's commands and the lock are built from.
//!
//! The crate `bnxt-re-loom` compiles those three files with a model checker's types in place of these.
#![expect(unsafe_code, reason = "a system call, and the thread pointer")]

use std::arch::asm;
pub use std::cell::UnsafeCell;
pub use std::hint::spin_loop;
use std::sync::LazyLock;
pub use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};
use std::sync::atomic::{Ordering, compiler_fence, fence};
pub use std::thread::yield_now;
use std::time::Duration;

pub use parking_lot::Mutex;

/// How many times running a thread takes a lock before that is biased to it, at least and at most.
pub const BIAS_AFTER: std::ops::RangeInclusive<u32> = 1 << 10..=1 << 16;

/// A multiple of 8, above 8, that no other live thread has. `pthread_self` would be a call.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ELF ABI for thread-local storage keeps the pointer there.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    pointer
}

/// Costs no instruction, but acts as a full fence towards a thread that calls [`heavy_fence`].
#[inline(always)]
pub fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

/// Has every thread of the process run a full fence.
pub fn heavy_fence() {
    if !has_heavy_fence() || !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        // A seccomp filter refuses the call. No processor holds a store back for nearly this long.
        fence(Ordering::SeqCst);
        std::thread::sleep(Duration::from_millis(1));
        fence(Ordering::SeqCst);
    }
}

/// Whether the kernel offers `membarrier`.
pub fn has_heavy_fence() -> bool {
    static REGISTERED: LazyLock<bool> =
        LazyLock::new(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED));
    *REGISTERED
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call touches no memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

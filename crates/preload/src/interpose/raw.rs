//! `syscall`, for programs that map memory or close descriptors behind the C library's back.
//!
//! UCX overwrites the first `mmap` that it finds, which is the shim's, with a jump to a hook that
//! ends here.

use std::arch::asm;
use std::ffi::{c_long, c_uint};

use super::files::map_if_ours;
use super::lifetime::{close_range_with, close_with};
use crate::glue::{errno, set_errno};

/// The kernel returns a failure as its errno, negated.
const FAILURES: std::ops::Range<c_long> = -4095..0;

#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    if number == libc::SYS_mmap
        && let Some(mapping) = map_if_ours(b, c as _, d as _, e as _, f as _)
    {
        return mapping as c_long;
    }
    let next = |first| {
        // SAFETY: the caller's arguments go on to the system call that it meant.
        from_kernel(unsafe { enter_kernel(number, [first, b, c, d, e, f]) })
    };
    match number {
        libc::SYS_close => close_with(a as _, || next(a) as _).into(),
        libc::SYS_close_range if c as c_uint == 0 => {
            close_range_with(a as _, b as _, |rest| next(rest as _) as _).into()
        }
        _ => next(a),
    }
}

fn from_kernel(result: c_long) -> c_long {
    if FAILURES.contains(&result) {
        set_errno(&errno(-result as _));
        return -1;
    }
    result
}

/// Not through the C library: allocators come here before `dlsym` can be called.
unsafe fn enter_kernel(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> c_long {
    let result;
    // SAFETY: this is Linux's calling convention, and the caller vouches for the call.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a as c_long => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    result
}

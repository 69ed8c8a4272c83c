//! Ordering between the processor and the device, named by purpose.
//!
//! Rings are ordinary cached memory, the doorbell page is uncached and the push page combines
//! writes. x86-64 keeps loads in order, and stores too unless they are write-combining, so most of
//! its barriers only hold the compiler back. On arm64 the device is in the outer-shareable domain,
//! which Rust's own fences do not reach.
#![expect(unsafe_code, reason = "barrier instructions")]

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86_64:literal, arm64: $arm64:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a barrier changes no register and no memory.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!($arm64, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// WQEs and their PSN entries reach the device before the doorbell that announces them.
    wqes_before_doorbell, x86_64: "", arm64: "dmb oshst"
}

barrier! {
    /// A doorbell's copy reaches memory before the doorbell, which the device may drop.
    copy_before_doorbell, x86_64: "", arm64: "dmb oshst"
}

barrier! {
    /// A CQE's body, and the data that it announces, are read only after its phase bit.
    phase_before_body, x86_64: "", arm64: "dmb oshld"
}

barrier! {
    /// CQEs are read before the doorbell that lets the device overwrite them.
    cqes_before_release, x86_64: "", arm64: "dmb osh"
}

barrier! {
    /// Writes to the push page stay between its two doorbells. Neither processor orders
    /// write-combining stores by itself.
    flush_write_combining, x86_64: "sfence", arm64: "dsb st"
}

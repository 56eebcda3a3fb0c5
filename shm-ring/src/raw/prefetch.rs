//! Hints that move a cache line early.

use std::arch::asm;

/// Starts to take the line at `address` for writing.
#[inline]
pub fn to_write(address: *const u8) {
    // SAFETY: a prefetch never faults, and has no effect that a program can see. Old x86-64
    // processors take this one as a no-op.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Starts to fetch the line at `address` for reading.
#[inline]
pub fn to_read(address: *const u8) {
    // SAFETY: as in `to_write`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

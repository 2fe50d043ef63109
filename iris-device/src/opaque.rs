//! Copies and fills of memory that other ranks may be accessing at the same time.

use libc::{memmove, memset};

/// Calls a function of the C library from assembly, so that the optimiser assumes nothing about the memory. A race
/// with a peer then gives unspecified bytes, as relaxed atomic bytes would, and is not undefined behaviour.
macro_rules! opaque_call {
    ($function:ident($to:expr, $from:expr, $length:expr)) => {
        std::arch::asm!(
            "call {}", in(reg) $function as *const (),
            in("rdi") $to, in("rsi") $from, in("rdx") $length,
            clobber_abi("C"),
        )
    };
}

/// # Safety
/// `length` bytes must be readable at `from` and writable at `to`.
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, length: usize) {
    // SAFETY: the caller vouches for both ranges, and the registers are those of the C calling convention.
    unsafe { opaque_call!(memmove(to, from, length)) }
}

/// # Safety
/// `length` bytes must be writable at `to`.
pub(super) unsafe fn zero(to: *mut u8, length: usize) {
    // SAFETY: as in `copy`.
    unsafe { opaque_call!(memset(to, 0_usize, length)) }
}

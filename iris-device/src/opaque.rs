//! Copies that may race with other ranks.

use std::ffi::{c_int, c_void};

unsafe extern "C" {
    fn memmove(to: *mut c_void, from: *const c_void, length: usize) -> *mut c_void;
    fn memset(to: *mut c_void, byte: c_int, length: usize) -> *mut c_void;
}

/// Calls a function of the C library where the optimiser cannot see it. It then assumes nothing of the memory, so
/// a race with a peer gives unspecified bytes, as with relaxed atomic bytes, and nothing worse.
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

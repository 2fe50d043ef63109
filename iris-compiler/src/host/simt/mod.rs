//! Runs the GPU lowering on the host, with each thread of a block as a coroutine.
//!
//! A thread runs until it reaches a barrier, a shuffle or a matrix instruction, and the next is drawn at random from those that are
//! ready, so code that lacks a barrier gives wrong results here. What a GPU would answer with a trap or a
//! hang (a misaligned access, a divergent barrier) is a bug in the compiler, and panics.

mod copies;
mod matrix;
mod primitives;
mod scheduler;
#[cfg(test)]
mod tests;

use std::ffi::c_void;
use std::ops::Range;

use crate::abi::Environment;
pub(crate) use matrix::Registers;
pub(crate) use primitives::{Primitives, Thread};
use scheduler::Scheduler;

/// What one thread of one program runs.
type Entry = unsafe extern "C" fn(*const Environment, *const u64, *const Thread);

/// The size and needs of a kernel's thread block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub threads: u32,
    pub warp: u32,
    /// What each thread keeps on its stack.
    pub scratch_bytes: usize,
    pub shared_bytes: usize,
}

/// Runs `programs`, one after the other.
///
/// # Safety
///
/// `entry` is a kernel that was lowered for `block`, and `args` are valid for it.
pub(crate) unsafe fn run(
    entry: *const c_void,
    block: Block,
    environment: &Environment,
    args: &[u64],
    grid: [u32; 3],
    programs: Range<u64>,
) {
    // SAFETY: the caller's promise.
    unsafe { run_with(Primitives::HOST, entry, block, environment, args, grid, programs) }
}

/// As [`run`], whose safety conditions it has, on the given primitives.
unsafe fn run_with(
    primitives: Primitives,
    entry: *const c_void,
    block: Block,
    environment: &Environment,
    args: &[u64],
    grid: [u32; 3],
    programs: Range<u64>,
) {
    // SAFETY: the lowering gives every simt kernel this signature.
    let entry = unsafe { std::mem::transmute::<*const c_void, Entry>(entry) };
    let (environment, args) = (std::ptr::from_ref(environment), args.as_ptr());
    // SAFETY: the arguments suit the kernel, and outlive the scheduler that calls it.
    let kernel = move |thread: &Thread| unsafe { entry(environment, args, thread) };
    let mut scheduler = Scheduler::new(block, grid, primitives, kernel);
    let [width, height, _] = grid.map(u64::from);
    for number in programs {
        let program = [number % width, number / width % height, number / width / height];
        if let Err(bug) = scheduler.run_program(program.map(|id| id as u32)) {
            panic!("Iris generated wrong GPU code, please report it: in program {program:?}, {bug}");
        }
    }
}

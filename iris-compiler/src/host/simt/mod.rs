//! Runs the GPU lowering on the host, with each thread of a block as a coroutine.
//!
//! A thread runs until it reaches a barrier, a shuffle or a matrix instruction. The next thread is then drawn at random
//! from those that are ready, so code that lacks a barrier gives wrong results here. Code that would trap or hang on a
//! GPU (a misaligned access, a divergent barrier) is a bug in the compiler, and panics.

mod copies;
pub(crate) mod hopper;
mod matrix;
mod primitives;
mod scheduler;
#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::abi::Environment;
pub(crate) use matrix::Registers;
pub(crate) use primitives::{Primitives, Thread};
use scheduler::Scheduler;

/// The entry function of a simt kernel, which each thread calls once for each program.
pub(crate) type SimtEntry = unsafe extern "C" fn(*const Environment, *const u64, *const Thread);

/// The size and needs of a kernel's thread block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub threads: u32,
    pub warp: u32,
    /// The bytes of tiles that each thread keeps on its stack.
    pub scratch_bytes: usize,
    pub shared_bytes: usize,
}

/// Runs `programs`, one after the other. Only tests pass other primitives than [`Primitives::HOST`].
///
/// # Safety
///
/// `entry` is a kernel that was lowered for `block`, and `args` are valid for it.
pub(crate) unsafe fn run(
    primitives: Primitives,
    entry: SimtEntry,
    block: Block,
    environment: &Environment,
    args: &[u64],
    grid: [u32; 3],
    programs: Range<u64>,
) {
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

//! Launches, and how many of their blocks fit on a multiprocessor.

use std::ffi::c_int;

use super::mock_kernel::{self, MockKernel};
use super::module::{Code, Function};
use super::queue::{Work, context};
use super::{DriverState, settings, state};
use crate::Launch;
use crate::arch::{MAX_GRID, Resources};
use crate::machine::Grid;

/// The occupancy of every AMD kernel. It is a constant, because AMD's code is not parsed.
const AMD_BLOCKS_PER_MULTIPROCESSOR: u32 = 4;

/// The arguments that every kind of launch has.
struct LaunchRequest {
    function: usize,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
    /// The address of each argument.
    parameters: *const *const u8,
}

impl LaunchRequest {
    /// Copies the arguments, which have these sizes.
    unsafe fn arguments(&self, sizes: impl Iterator<Item = usize>) -> Vec<u64> {
        let mut words = Vec::new();
        for (index, size) in sizes.enumerate() {
            // SAFETY: the caller has given an address for each of the kernel's parameters.
            let bytes = unsafe { std::slice::from_raw_parts(*self.parameters.add(index), size) };
            words.extend(
                bytes
                    .chunks(8)
                    .map(|word| word.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))),
            );
        }
        words
    }

    unsafe fn submit(&self, is_cooperative: bool) {
        let (&Self { grid, block, shared_bytes, .. }, mut state) = (self, state());
        let DriverState { modules, memory, .. } = &mut *state;
        let Function { code, max_dynamic_shared_bytes, .. } = modules.function(self.function);
        require!(
            shared_bytes <= *max_dynamic_shared_bytes,
            "the kernel may not have {shared_bytes} bytes of shared memory"
        );
        let work = match code {
            Code::Ptx(kernel) => {
                // SAFETY: the caller vouches for the addresses.
                let arguments =
                    unsafe { self.arguments(kernel.parameters.iter().map(|parameter| parameter.len())) };
                let context = context::current().handle;
                let is_out_of_reach = |&word: &u64| context != 0 && memory.belongs_to_a_context(word);
                require!(!arguments.iter().any(is_out_of_reach), "an argument is another context's memory");
                let (launch, arch) = (Launch { grid, block, shared_bytes, arguments }, settings::arch());
                let grid = Grid::new(kernel.clone(), launch, arch).map(|grid| Grid { context, ..grid });
                let grid = if is_cooperative { grid.and_then(|grid| grid.cooperative(arch)) } else { grid };
                Work::kernel(grid.unwrap_or_else(|error| super::refuse(format_args!("{error}"))))
            }
            Code::Amd(entry) => {
                require!(
                    grid.iter().zip(MAX_GRID).all(|(size, max)| (1..=max).contains(size)),
                    "bad grid {grid:?}"
                );
                require!(grid[0].checked_mul(block[0]).is_some(), "the grid has 2^32 threads");
                let fits = || {
                    grid.iter().product::<u32>()
                        <= AMD_BLOCKS_PER_MULTIPROCESSOR * settings::multiprocessors()
                };
                require!(!is_cooperative || fits(), "the blocks do not fit at once");
                // SAFETY: as above.
                Work::MockKernel(MockKernel::new(entry, unsafe {
                    self.arguments(mock_kernel::parameter_sizes(entry))
                }))
            }
        };
        // If the kernel needs more local memory, a real driver first waits for all other kernels, and then grows it.
        let local_bytes = code.local_bytes();
        if local_bytes > *state.queues.contexts.stack_bytes() {
            state.require_no_waiting_kernel();
            *state.queues.contexts.stack_bytes() = local_bytes;
        }
        state.queues.push_launch(self.stream, work, is_cooperative);
    }
}

export! {
    cuOccupancyMaxActiveBlocksPerMultiprocessor | hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut c_int, function: usize, threads: u32, shared_bytes: usize
    ) {
        *blocks = match &state().modules.function(function).code {
            Code::Ptx(kernel) => {
                require!(kernel.required_block.is_none_or(|block| block == [threads, 1, 1]), "another block size");
                settings::arch().multiprocessor().room_for(Resources::of_block(kernel, threads, shared_bytes as u32))
            }
            Code::Amd(_) => AMD_BLOCKS_PER_MULTIPROCESSOR,
        } as c_int;
    }
    cuLaunchKernel | hipModuleLaunchKernel(
        function: usize, x: u32, y: u32, z: u32, bx: u32, by: u32, bz: u32, shared_bytes: u32, stream: usize,
        parameters: *const *const u8, extra: usize
    ) {
        require!(extra == 0, "parameters are given twice");
        let (grid, block) = ([x, y, z], [bx, by, bz]);
        LaunchRequest { function, grid, block, shared_bytes, stream, parameters }.submit(false);
    }
    cuLaunchCooperativeKernel | hipModuleLaunchCooperativeKernel(
        function: usize, x: u32, y: u32, z: u32, bx: u32, by: u32, bz: u32, shared_bytes: u32, stream: usize,
        parameters: *const *const u8
    ) {
        let (grid, block) = ([x, y, z], [bx, by, bz]);
        LaunchRequest { function, grid, block, shared_bytes, stream, parameters }.submit(true);
    }
}

//! Runs decoded kernels. A [`Gpu`] gives turns to the blocks that are resident, a block gives turns to its warps, and
//! the `execute` module runs a warp's instructions.

mod access;
mod barrier;
mod block;
mod bulk;
mod collective;
mod copies;
mod execute;
mod gpu;
mod grid;
mod hazards;
mod mbarrier;
mod tensor_maps;
mod trace;
mod warp;
mod warpgroup;
mod wgmma;

use std::sync::Arc;
use std::time::Duration;

pub use gpu::Gpu;
pub use grid::{Counts, Grid, Launch};
pub use trace::{Depth, Summary, Trace};

use crate::memory::{AddressSpace, Mapping, Owner, Pages};
use crate::{Arch, Error, Kernel};

/// A kernel that only polls for this many rounds in a row, with nothing else running, is taken to be stuck.
const MAX_IDLE_ROUNDS: u32 = 20_000;

/// GPUs and their memory, with no driver. Each GPU can access all the memory.
pub struct Machine {
    gpus: Vec<Gpu>,
    arch: Arch,
    seed: u64,
    memory: AddressSpace,
}

impl Machine {
    /// A run with the same `seed` makes the same choices.
    pub fn new(arch: Arch, seed: u64) -> Self {
        Self { gpus: Vec::new(), arch, seed, memory: AddressSpace::default() }
    }

    /// Allocates exactly these bytes on GPU 0, and gives their address. An access beyond them is a fault.
    pub fn upload(&mut self, bytes: &[u8]) -> u64 {
        self.upload_to(0, bytes)
    }

    /// Like [`upload`](Self::upload), on any GPU.
    pub fn upload_to(&mut self, gpu: usize, bytes: &[u8]) -> u64 {
        let start = (self.memory.mappings.len() as u64 + 1) << 40;
        let pages = Pages::create(bytes.len(), Owner::Gpu(gpu)).expect("the host has the memory");
        self.memory.mappings.push(Mapping { start, pages, reachable_from: u64::MAX });
        self.write(start, bytes);
        start
    }

    /// Changes allocated memory. Panics if the range is not allocated.
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        self.memory.write(0, address, bytes).unwrap();
    }

    /// Reads allocated memory. Panics if the range is not allocated.
    pub fn download(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory.read(0, address, &mut bytes).unwrap();
        bytes
    }

    /// Runs a kernel to its end on GPU 0. It may have all the dynamic shared memory that the card allows.
    pub fn run(&mut self, kernel: &Arc<Kernel>, launch: Launch) -> Result<Counts, Error> {
        let grid = Grid::new(kernel.clone(), launch, self.arch)?;
        Ok(self.run_side_by_side(vec![grid], None)?.remove(0).counts)
    }

    /// Runs launch number `i` of `kernel` on GPU `i`, all at the same time, and traces them.
    pub fn trace(&mut self, kernel: &Arc<Kernel>, launches: Vec<Launch>) -> Result<Summary, Error> {
        let grids = launches.into_iter().map(|launch| Grid::new(kernel.clone(), launch, self.arch));
        let (mut grids, mut trace) = (grids.collect::<Result<Vec<_>, _>>()?, Trace::default());
        grids.iter_mut().for_each(|grid| grid.trace_after(Depth::default()));
        self.run_side_by_side(grids, Some(&mut trace)).map(|_| trace.summary())
    }

    /// Runs one grid of the same kernel on each GPU, and returns them in the order in which they ended.
    fn run_side_by_side(
        &mut self,
        grids: Vec<Grid>,
        mut trace: Option<&mut Trace>,
    ) -> Result<Vec<Grid>, Error> {
        let (count, kernel) = (grids.len(), grids.first().map(|grid| grid.kernel.name.clone()));
        self.gpus.extend((self.gpus.len()..count).map(|number| Gpu::new(number, self.arch, self.seed)));
        self.gpus.iter_mut().zip(grids).for_each(|(gpu, grid)| gpu.start(grid));
        let (mut ended, mut idle_rounds) = (Vec::new(), 0);
        while ended.len() < count {
            let busy = self.gpus.iter_mut().filter(|gpu| gpu.is_busy());
            let rounds = busy.map(|gpu| gpu.run_round(&self.memory, trace.as_deref_mut()));
            let rounds = match rounds.collect::<Result<Vec<_>, _>>() {
                Ok(_) if idle_rounds == MAX_IDLE_ROUNDS => Err(Error::Fault(format!(
                    "kernel `{}` polls for a store that never comes",
                    kernel.as_deref().unwrap_or_default()
                ))),
                outcome => outcome,
            };
            let rounds = rounds.inspect_err(|_| self.gpus.iter_mut().for_each(Gpu::cancel_all))?;
            if rounds.iter().any(|round| !round.is_idle || !round.ended.is_empty()) {
                idle_rounds = 0;
            } else if self.gpus.iter().any(|gpu| gpu.is_busy() && !gpu.has_resident_blocks()) {
                std::thread::sleep(Duration::from_millis(1));
            } else {
                idle_rounds += 1;
            }
            ended.extend(rounds.into_iter().flat_map(|round| round.ended));
        }
        Ok(ended)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Module;

    #[test]
    fn bulk_copies_count_on_the_links() {
        let module = Module::parse(
            ".version 8.6 .target sm_90 .address_size 64
             .entry test(.param .u64 peer) {
                 .shared .align 16 .b8 tile[64]; .shared .b64 full; .reg .b64 %peer; .reg .pred %p;
                 ld.param.u64 %peer, [peer];
                 mbarrier.init.shared.b64 [full], 1;
                 mbarrier.arrive.expect_tx.shared.b64 _, [full], 64;
                 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [%peer], 64, [full];
                 wait: mbarrier.try_wait.parity.shared.b64 %p, [full], 0;
                 @!%p bra wait;
                 cp.async.bulk.global.shared::cta.bulk_group [%peer+64], [tile], 48;
                 cp.async.bulk.commit_group;
                 cp.async.bulk.wait_group.read 0;
             }",
        );
        let kernel = module.unwrap().kernel("test").unwrap().clone();
        for seed in 0..8 {
            let (mut machine, pages) =
                (Machine::new(Arch::SM_90, seed), Pages::create(128, Owner::Gpu(1)).unwrap());
            machine.memory.mappings.push(Mapping { start: 4096, pages, reachable_from: 1 });
            let launch = Launch { grid: [1; 3], block: [1; 3], shared_bytes: 0, arguments: vec![4096] };
            assert_eq!(machine.run(&kernel, launch).unwrap().link_bytes, [((1, 0), 64), ((0, 1), 48)].into());
        }
    }
}

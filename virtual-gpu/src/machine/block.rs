//! One block: its shared memory, its barriers, and the turns of its warps.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::barrier::{BARRIERS, BarrierState};
use super::copies::Copies;
use super::execute::{Environment, Executor, Stop};
use super::grid::Grid;
use super::warp::{Fault, Warp, lanes};
use crate::Error;
use crate::memory::BlockView;
use crate::ptx::{Scope, WARP_SIZE};

/// The byte that fills unwritten memory. It gives a NaN in every float format.
pub const POISON: u8 = 0xff;

/// How many warp instructions a block's turn may last. Even the shortest turn lets a wait poll once.
const TURN: RangeInclusive<u32> = 500..=20_000;

pub struct Block {
    pub multiprocessor: usize,
    pub state: BlockState,
    place: [u32; 3],
    warps: Vec<Warp>,
}

/// What a block's warps share.
pub struct BlockState {
    pub shared: Vec<u8>,
    pub view: BlockView,
    pub barriers: [BarrierState; BARRIERS],
    pub copies: Copies,
    /// Whether this turn has changed global memory.
    pub has_stored: bool,
    /// The scope to which the block has released all its weak stores to a GPU's memory.
    pub released_to: Scope,
    /// Whether the block has made a strong write, such as raising a flag, while its weak stores were still hidden from
    /// that write's readers.
    pub has_signalled_early: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Worked,
    /// It changed no global memory, and its threads are all waiting for something.
    Polled,
    Ended,
}

impl Block {
    pub fn new(
        grid: &Grid,
        place: [u32; 3],
        multiprocessor: usize,
        view: BlockView,
        random: &mut Rng,
    ) -> Self {
        let warps = (grid.launch.block.iter().product::<u32>() as usize).div_ceil(WARP_SIZE);
        let state = BlockState {
            shared: vec![POISON; (grid.kernel.shared_bytes + grid.launch.shared_bytes) as usize],
            view,
            barriers: Default::default(),
            copies: Copies::default(),
            has_stored: false,
            released_to: Scope::System,
            has_signalled_early: false,
        };
        let warps = (0..warps).map(|index| Warp::new(grid, place, multiprocessor, index, random)).collect();
        Self { multiprocessor, state, place, warps }
    }

    /// Runs warps in a random order, each until it blocks or polls. A warp that has polled does not run again in this
    /// turn.
    pub fn run(&mut self, env: &mut Environment<'_>) -> Result<Turn, Error> {
        let (mut budget, mut resting) = (env.random.u32(TURN), 0_u32);
        self.state.has_stored = false;
        while budget > 0 {
            let ready =
                self.warps.iter().fold(0, |mask, warp| mask | u32::from(warp.ready != 0) << warp.index);
            let Some(index) = lanes(ready & !resting, env.random.u32(..)).next() else {
                return match self.warps.iter().find(|warp| warp.alive != 0) {
                    None => Ok(Turn::Ended),
                    Some(_) if ready != 0 => {
                        Ok(if self.state.has_stored { Turn::Worked } else { Turn::Polled })
                    }
                    Some(stuck) => {
                        let problem =
                            "it waits for threads that wait elsewhere, so the block never ends".into();
                        Err(self.report(env, stuck.fault(stuck.alive.trailing_zeros() as usize, problem)))
                    }
                };
            };
            let stop =
                Executor { env, block: &mut self.state, warp: &mut self.warps[index] }.run(&mut budget);
            match stop.map_err(|fault| self.report(env, fault))? {
                Stop::Yielded => {}
                Stop::Polled => resting |= 1 << index,
                Stop::Preempted => budget = 0,
            }
            for barrier in self.state.barriers.iter_mut().filter(|barrier| barrier.is_in_use()) {
                barrier.resume_ready(&mut self.warps, env);
            }
        }
        Ok(Turn::Worked)
    }

    #[cold]
    fn report(&self, env: &Environment<'_>, Fault { thread, pc, problem }: Fault) -> Error {
        let (kernel, place) = (env.kernel, self.place);
        Error::Fault(format!(
            "kernel `{}`, block {place:?}, thread {thread}, at {}: {problem}",
            kernel.name,
            kernel.describe(pc as usize)
        ))
    }
}

//! One block: its shared memory, its barriers, and the turns of its warps.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use fastrand::Rng;

use super::barrier::{BARRIERS, BarrierState};
use super::bulk::BulkCopies;
use super::copies::Copies;
use super::execute::{Environment, Executor, Stop};
use super::grid::Grid;
use super::hazards::Hazards;
use super::mbarrier::Mbarriers;
use super::tensor_maps::AcquiredMap;
use super::trace::{BlockTrace, Depth};
use super::warp::{Fault, Warp, lanes};
use super::warpgroup::{Hold, Warpgroups};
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
    pub mbarriers: Mbarriers,
    pub copies: Copies,
    pub bulk: BulkCopies,
    pub hazards: Hazards,
    pub warpgroups: Warpgroups,
    /// The tensor maps that the block has acquired, by their addresses in global memory.
    pub maps: HashMap<u64, AcquiredMap>,
    /// `elect.sync` picks the first thread of its mask from this lane on.
    pub first_candidate: u32,
    /// Whether this turn has changed global memory, or ended a phase of an `mbarrier`.
    pub has_progressed: bool,
    /// The scope to which the block has released all its weak stores to a GPU's memory.
    pub released_to: Scope,
    /// Whether the block has made a strong write, such as raising a flag, while its weak stores were still hidden from
    /// that write's readers.
    pub has_signalled_early: bool,
    pub trace: BlockTrace,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Worked,
    /// It made no progress, and its threads are all waiting for something.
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
        let threads = grid.launch.block.iter().product::<u32>() as usize;
        let shared_bytes = (grid.kernel.shared_bytes + grid.launch.shared_bytes) as usize;
        let state = BlockState {
            shared: vec![POISON; shared_bytes],
            view,
            barriers: Default::default(),
            mbarriers: Mbarriers::default(),
            copies: Copies::default(),
            bulk: BulkCopies::default(),
            hazards: Hazards::new(if grid.kernel.has_async_accesses { shared_bytes } else { 0 }),
            warpgroups: Warpgroups::new(&grid.kernel, threads),
            maps: HashMap::new(),
            first_candidate: random.u32(..),
            has_progressed: false,
            released_to: Scope::System,
            has_signalled_early: false,
            trace: BlockTrace::new(grid.blocks()),
        };
        let warps = (0..threads.div_ceil(WARP_SIZE))
            .map(|index| Warp::new(grid, place, multiprocessor, index, random))
            .collect();
        Self { multiprocessor, state, place, warps }
    }

    /// Runs warps in a random order, each until it blocks or polls. A warp that has polled does not run again in this
    /// turn.
    pub fn run(&mut self, env: &mut Environment<'_>) -> Result<Turn, Error> {
        let (mut budget, mut resting) = (env.random.u32(TURN), 0_u32);
        self.state.has_progressed = false;
        while budget > 0 {
            let ready =
                self.warps.iter().fold(0, |mask, warp| mask | u32::from(warp.can_run()) << warp.index);
            let Some(index) = lanes(ready & !resting, env.random.u32(..)).next() else {
                // A warp with a hold is reported first, since other warps may only be waiting for it.
                let held = self.warps.iter().find(|warp| warp.hold.is_some());
                return match held.or(self.warps.iter().find(|warp| warp.alive != 0)) {
                    None => self.end(env).map(|()| Turn::Ended).map_err(|fault| self.report(env, fault)),
                    Some(_) if ready != 0 => {
                        Ok(if self.state.has_progressed { Turn::Worked } else { Turn::Polled })
                    }
                    Some(stuck) => Err(self.report(env, deadlock(stuck))),
                };
            };
            let stop =
                Executor { env, block: &mut self.state, warp: &mut self.warps[index] }.run(&mut budget);
            let stop = stop.map_err(|fault| self.report(env, fault))?;
            match stop {
                Stop::Yielded => {}
                Stop::Polled | Stop::FailedTest => resting |= 1 << index,
                Stop::Preempted => budget = 0,
            }
            if stop != Stop::FailedTest {
                self.state.mbarriers.failed_tests = 0;
            }
            self.state.warpgroups.resume_ready(&mut self.warps, &mut self.state.hazards);
            for barrier in self.state.barriers.iter_mut().filter(|barrier| barrier.is_in_use()) {
                barrier.resume_ready(&mut self.warps, env);
            }
        }
        Ok(Turn::Worked)
    }

    /// The depth at which the block has ended, if its launch is traced.
    pub fn end_depth(&self) -> Depth {
        let mut depth = Depth::default();
        self.warps.iter().filter_map(|warp| warp.trace.as_ref()).for_each(|trace| depth.join(trace.end()));
        depth
    }

    /// Checks what the threads, which have all exited, leave behind.
    fn end(&mut self, env: &mut Environment<'_>) -> Result<(), Fault> {
        if let Some((thread, pc)) = self.state.bulk.holder_of_shared() {
            return Err(Fault {
                thread,
                pc,
                problem: "the block ends while this copy uses its shared memory".into(),
            });
        }
        if let Some((warp, line)) = self.state.warpgroups.laggard() {
            let problem = format!("it exits without executing line {line}, as the rest of its warpgroup did");
            return Err(self.warps[warp].fault(0, problem));
        }
        let mut executor = Executor { env, block: &mut self.state, warp: &mut self.warps[0] };
        executor.finish_bulk_stores().map_err(|(lane, problem)| executor.warp.fault(lane, problem))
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

/// The fault of a warp that can never go on.
#[cold]
fn deadlock(warp: &Warp) -> Fault {
    let awaited = match warp.hold {
        None => "threads that wait elsewhere",
        Some(Hold::Wgmma(_)) => "a `wgmma` that another warp of its warpgroup does not start",
        Some(Hold::Registers(_)) => "registers that no other warp gives up",
    };
    let fault = warp.fault(
        warp.alive.trailing_zeros() as usize,
        format!("it waits for {awaited}, so the block never ends"),
    );
    // A held warp has already moved past its instruction.
    Fault { pc: fault.pc - u32::from(warp.hold.is_some()), ..fault }
}

//! One GPU: which blocks are resident, and whose turn it is.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::block::{Block, Turn};
use super::execute::Environment;
use super::grid::{Grid, coordinates};
use super::trace::Trace;
use crate::arch::Resources;
use crate::memory::{AddressSpace, GpuScope, Owner, Pages, Stores, now};
use crate::{Arch, Error, Kernel};

/// The end of a kernel releases its stores, which would hide a missing release before its last signal. So a kernel that
/// has signalled early lingers after its last block ends. The rounds let other kernels of this process act on the
/// signal, and the time lets kernels of other processes do so.
const LINGER_ROUNDS: u32 = 16;
const LINGER_TIME: Duration = Duration::from_millis(20);

pub struct Gpu {
    number: usize,
    arch: Arch,
    context: GpuScope,
    random: Rng,
    /// The free resources of each multiprocessor, for each [`Grid::context`].
    free: HashMap<usize, Vec<Resources>>,
    running: Vec<RunningGrid>,
    /// The variables of each module that has any and has run here, by [`Kernel::variable_bytes`].
    modules: Vec<(Arc<usize>, Arc<Pages>)>,
}

struct RunningGrid {
    grid: Grid,
    variables: Option<Arc<Pages>>,
    launched: u64,
    /// The blocks that have not started.
    waiting: ShuffledRange,
    resident: Vec<Block>,
    /// The stores that finished blocks did not release.
    unreleased: Vec<Stores>,
    /// If the kernel lingers, its remaining rounds and the time until which it does.
    linger: Option<(u32, Instant)>,
}

impl RunningGrid {
    /// Whether the kernel can end now. Call it once a round, since it counts down the lingering.
    fn may_end(&mut self) -> bool {
        let has_lingered = |(rounds, until): &mut (u32, Instant)| {
            *rounds = rounds.saturating_sub(1);
            *rounds == 0 && Instant::now() >= *until
        };
        self.resident.is_empty() && self.waiting.left == 0 && self.linger.as_mut().is_none_or(has_lingered)
    }
}

/// The result of giving every resident block a turn.
pub struct Round {
    pub ended: Vec<Grid>,
    /// Whether every block only polled.
    pub is_idle: bool,
}

impl Gpu {
    pub fn new(number: usize, arch: Arch, seed: u64) -> Self {
        Self {
            number,
            arch,
            context: GpuScope::new(number),
            random: Rng::with_seed(seed ^ (number as u64) << 56),
            free: HashMap::new(),
            running: Vec::new(),
            modules: Vec::new(),
        }
    }

    /// The kernel sees every store that has been released to the system by now. Its blocks start as room is found.
    pub fn start(&mut self, grid: Grid) {
        let waiting = ShuffledRange::new(grid.blocks(), &mut self.random);
        let variables = (*grid.kernel.variable_bytes > 0).then(|| self.variables(&grid.kernel));
        self.running.push(RunningGrid {
            grid,
            variables,
            launched: now(),
            waiting,
            resident: Vec::new(),
            unreleased: Vec::new(),
            linger: None,
        });
    }

    /// The variables of a kernel's module. They start as zeros, and keep their values from one launch to the next.
    fn variables(&mut self, kernel: &Kernel) -> Arc<Pages> {
        let module = &kernel.variable_bytes;
        if let Some((_, pages)) = self.modules.iter().find(|(known, _)| Arc::ptr_eq(known, module)) {
            return pages.clone();
        }
        let pages = Pages::zeroed(**module, Owner::Gpu(self.number)).expect("the host has the memory");
        self.modules.push((module.clone(), pages.clone()));
        pages
    }

    pub fn is_busy(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn has_resident_blocks(&self) -> bool {
        self.running.iter().any(|running| !running.resident.is_empty())
    }

    pub fn cancel_all(&mut self) {
        self.running.clear();
        self.free.clear();
    }

    pub fn run_round(
        &mut self,
        memory: &AddressSpace,
        mut trace: Option<&mut Trace>,
    ) -> Result<Round, Error> {
        self.random.shuffle(&mut self.running);
        (0..self.running.len()).for_each(|index| self.dispatch(index));
        let mut is_idle = true;
        for RunningGrid { grid, variables, resident, unreleased, linger, .. } in &mut self.running {
            self.random.shuffle(resident);
            for index in (0..resident.len()).rev() {
                let (gpu, context, random) = (self.number, &mut self.context, &mut self.random);
                let Grid { kernel, parameters, counts, .. } = grid;
                let turn = resident[index].run(&mut Environment {
                    kernel,
                    parameters,
                    counts,
                    memory,
                    variables: variables.as_ref(),
                    gpu,
                    context,
                    random,
                    trace: trace.as_deref_mut(),
                })?;
                is_idle &= turn == Turn::Polled;
                if turn == Turn::Ended {
                    let block = resident.swap_remove(index);
                    self.free.entry(grid.context).or_default()[block.multiprocessor].give_back(grid.needs);
                    grid.end.join(block.end_depth());
                    if block.state.has_signalled_early || linger.is_some() {
                        *linger = Some((LINGER_ROUNDS, Instant::now() + LINGER_TIME));
                    }
                    unreleased.extend(block.state.view.finish());
                }
            }
        }
        let ended = self.running.extract_if(.., RunningGrid::may_end);
        let end = |running: RunningGrid| {
            self.context.end_kernel(running.unreleased);
            if let Some(trace) = &mut trace {
                trace.end_launch(running.grid.end, running.grid.blocks());
            }
            running.grid
        };
        Ok(Round { ended: ended.map(end).collect(), is_idle })
    }

    /// Starts as many of a launch's blocks as there is room for, spread over the multiprocessors.
    fn dispatch(&mut self, index: usize) {
        let RunningGrid { grid, launched, waiting, resident, .. } = &mut self.running[index];
        let empty = || vec![self.arch.multiprocessor(); self.arch.multiprocessors as usize];
        let multiprocessors = self.free.entry(grid.context).or_insert_with(empty);
        let room = |free: &Resources| free.room_for(grid.needs);
        if waiting.left == 0
            || (grid.is_cooperative && waiting.left > multiprocessors.iter().map(room).sum::<u32>().into())
        {
            return;
        }
        while let Some((multiprocessor, free)) =
            multiprocessors.iter_mut().enumerate().max_by_key(|(_, free)| room(free))
            && room(free) > 0
            && let Some(block) = waiting.next()
        {
            free.take(grid.needs);
            let (place, view) = (coordinates(block, grid.launch.grid), self.context.new_view(*launched));
            resident.push(Block::new(grid, place, multiprocessor, view, &mut self.random));
        }
    }
}

/// Yields the numbers below `count` in a scattered order, without storing them. It steps by a stride that is coprime to
/// `count`.
struct ShuffledRange {
    count: u64,
    left: u64,
    at: u64,
    stride: u64,
}

impl ShuffledRange {
    fn new(count: u64, random: &mut Rng) -> Self {
        let is_coprime = |mut a: u64, mut b: u64| {
            while b != 0 {
                (a, b) = (b, a % b);
            }
            a == 1
        };
        let stride = (random.u64(1..=count)..).find(|&stride| is_coprime(stride, count)).unwrap_or(1);
        Self { count, left: count, at: random.u64(..count), stride }
    }
}

impl Iterator for ShuffledRange {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        self.left = self.left.checked_sub(1)?;
        self.at = (self.at + self.stride) % self.count;
        Some(self.at)
    }
}

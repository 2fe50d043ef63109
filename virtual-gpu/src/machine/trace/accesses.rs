//! Tells the trace of each access to a GPU's memory, and of each matrix instruction.

use super::threads::{ThreadTrace, UnhiddenStores};
use super::writes::answer;
use super::{Depth, Trace, WarpTrace, grown};
use crate::machine::access::Place;
use crate::machine::execute::Executor;
use crate::machine::warp::lanes;
use crate::memory::{Location, Owner};
use crate::ptx::{Access, Collective, Instruction, Strength, Warpgroup};

/// What the trace keeps for one block.
pub struct BlockTrace {
    pub(super) grid_blocks: u64,
    /// The bytes that it has moved over links, in each phase.
    pub(super) moved_bytes: Vec<u64>,
    /// How often a thread that multiplies matrices has waited for the stores to peers.
    pub stalls: u32,
}

impl BlockTrace {
    pub fn new(grid_blocks: u64) -> Self {
        Self { grid_blocks, moved_bytes: Vec::new(), stalls: 0 }
    }
}

/// One thread's access to one GPU's memory.
struct Tracer<'t> {
    trace: &'t mut Trace,
    block: &'t mut BlockTrace,
    warp: &'t mut WarpTrace,
    lane: usize,
    gpu: usize,
    owner: usize,
}

impl Tracer<'_> {
    fn thread(&mut self) -> &mut ThreadTrace {
        &mut self.warp.threads[self.lane]
    }

    /// The crossings of a trip to the memory, or back from it.
    fn distance(&self) -> u32 {
        (self.owner != self.gpu).into()
    }

    /// Sends `bytes` to the memory, and returns when they arrive.
    fn send(&mut self, bytes: usize) -> Depth {
        let (depth, stalls) = (self.thread().depth, self.block.stalls);
        let arrival = depth.crossed(self.distance());
        self.thread().end_wait();
        if self.owner != self.gpu {
            self.trace.transfer(self.block, depth, [self.gpu, self.owner], bytes);
            self.trace.totals.stored_bytes += bytes as u64;
            let thread = self.thread();
            thread.stored.join(arrival);
            if thread.has_multiplied {
                thread.unhidden.get_or_insert(UnhiddenStores { bytes: 0, stalls }).bytes += bytes as u64;
            }
        }
        arrival
    }

    /// Fetches `bytes` that are in the memory from `written` on, and returns when they arrive.
    fn fetch(&mut self, bytes: usize, written: Depth) -> Depth {
        let depth = self.thread().depth;
        if self.owner != self.gpu {
            self.trace.transfer(self.block, depth, [self.owner, self.gpu], bytes);
        }
        let mut served = depth.crossed(self.distance());
        served.join(written);
        served.crossed(self.distance())
    }

    /// Fetches the data of a weak load or of a copy.
    fn fetch_data(&mut self, bytes: usize) -> Depth {
        if self.owner != self.gpu {
            self.thread().end_wait();
        }
        self.fetch(bytes, Depth::default())
    }

    /// Gives the results of a load or an atomic, which has read a write of depth `written`.
    fn deliver(&mut self, instruction: &Instruction, strength: Strength, written: Depth, arrival: Depth) {
        let (distance, thread) = (self.distance(), self.thread());
        thread.loaded.join(arrival);
        if distance == 0 {
            thread.observed.join(written);
        }
        if matches!(strength, Strength::Strong(order) if order.acquires) {
            thread.depth.join(arrival);
        } else if arrival != thread.depth {
            self.warp.deliver(instruction, self.lane, arrival);
        }
    }
}

/// The elements of a vector at `at`.
fn elements(at: Location<'_>, bytes: usize) -> impl Iterator<Item = Location<'_>> {
    (at.offset..).step_by(bytes).map(move |offset| Location { offset, ..at })
}

impl Executor<'_, '_> {
    /// `None` if the launch is not traced, or if `place` is not in a GPU's memory.
    #[inline]
    fn tracer<'p>(&mut self, lane: usize, place: Place<'p>) -> Option<(Tracer<'_>, Location<'p>)> {
        let (warp, trace) = (self.warp.trace.as_deref_mut()?, self.env.trace.as_deref_mut()?);
        let Place::Global(at) = place else { return None };
        let Owner::Gpu(owner) = at.pages.owner else { return None };
        Some((Tracer { trace, block: &mut self.block.trace, warp, lane, gpu: self.env.gpu, owner }, at))
    }

    /// The depth of the writes that a strong access at `pc` depends on, which has read `values`.
    fn source(&self, pc: u32, lane: usize, place: Place<'_>, bytes: usize, values: &[u64]) -> Depth {
        let mut depth = Depth::default();
        let (Some(trace), Place::Global(at)) = (&self.env.trace, place) else { return depth };
        let answer = |value| answer(self.env.kernel, self.warp, lane, pc as usize, value);
        for (at, &value) in elements(at, bytes).zip(values) {
            let serves = |older| answer(older).is_some_and(|older| Some(older) == answer(value));
            depth.join(trace.writes.source(at, bytes, value, serves));
        }
        depth
    }

    /// Call it once the `values` have been read, and before they are in their registers.
    #[inline]
    pub fn trace_load(&mut self, pc: u32, access: Access, lane: usize, place: Place<'_>, values: &[u64]) {
        if self.warp.trace.is_none() {
            return;
        }
        let (instruction, bytes) = (&self.env.kernel.instructions[pc as usize], access.bytes * values.len());
        let is_strong = matches!(access.strength, Strength::Strong(_));
        let written =
            if is_strong { self.source(pc, lane, place, access.bytes, values) } else { Depth::default() };
        let Some((mut tracer, at)) = self.tracer(lane, place) else { return };
        let arrival = if is_strong {
            let is_repeat = tracer.thread().poll(instruction, at.latest().addr() as u64);
            tracer.fetch(if is_repeat { 0 } else { bytes }, written)
        } else {
            tracer.fetch_data(bytes)
        };
        tracer.deliver(instruction, access.strength, written, arrival);
    }

    /// Call it before the `values` are written.
    #[inline]
    pub fn trace_store(&mut self, access: Access, lane: usize, place: Place<'_>, values: &[u64]) {
        let Some((mut tracer, at)) = self.tracer(lane, place) else { return };
        let arrival = tracer.send(access.bytes * values.len());
        if let Strength::Strong(_) = access.strength {
            for (at, &value) in elements(at, access.bytes).zip(values) {
                let old = at.latest_word() >> (at.offset % 8 * 8);
                tracer.trace.writes.add(at, access.bytes, [old, value], arrival);
            }
        }
    }

    /// An update from `old` to `new`. One that changes nothing is a poll.
    pub fn trace_atomic(
        &mut self,
        pc: u32,
        access: Access,
        lane: usize,
        place: Place<'_>,
        [old, new]: [u64; 2],
    ) {
        let instruction = &self.env.kernel.instructions[pc as usize];
        let Some((mut tracer, at)) = self.tracer(lane, place) else { return };
        let written = tracer.trace.writes.source(at, access.bytes, old, |_| false);
        let is_repeat = tracer.thread().poll(instruction, at.latest().addr() as u64);
        if old != new {
            let mut arrival = tracer.send(access.bytes);
            arrival.join(written);
            tracer.trace.writes.add(at, access.bytes, [old, new], arrival);
        }
        if !instruction.results.is_empty() {
            let arrival = tracer.fetch(if is_repeat { 0 } else { access.bytes }, written);
            tracer.deliver(instruction, access.strength, written, arrival);
        }
    }

    /// The start of a `cp.async`.
    #[inline]
    pub fn trace_copy(&mut self, lane: usize, from: Place<'_>, bytes: usize) {
        if let Some((mut tracer, _)) = self.tracer(lane, from) {
            let arrival = tracer.fetch_data(bytes);
            tracer.thread().copies.all.join(arrival);
        }
    }

    /// The start of one chunk of a bulk load. Returns when it lands.
    pub fn trace_bulk_load(&mut self, lane: usize, from: Location<'_>, bytes: usize) -> Depth {
        let tracer = self.tracer(lane, Place::Global(from));
        tracer.map_or_else(Depth::default, |(mut tracer, _)| tracer.fetch_data(bytes))
    }

    /// The start of one chunk of a bulk store. It is complete once the acknowledgement has come back.
    pub fn trace_bulk_store(&mut self, lane: usize, to: Location<'_>, bytes: usize) {
        if let Some((mut tracer, _)) = self.tracer(lane, Place::Global(to)) {
            let completion = tracer.send(bytes).crossed(tracer.distance());
            tracer.thread().bulk_stores.all.join(completion);
        }
    }

    /// A warp-wide instruction, at which the `present` threads wait for each other.
    pub fn trace_collective(&mut self, collective: Collective, present: u32) {
        let (Some(warp), Some(trace)) = (&mut self.warp.trace, &mut self.env.trace) else { return };
        let depth = warp.depth(present);
        warp.wait_for(present, depth);
        let products = match collective {
            Collective::Mma { depth, .. } => 16 * 8 * depth,
            Collective::Warpgroup(Warpgroup::Mma(wgmma)) => 16 * wgmma.columns * 16,
            _ => return,
        };
        let gpu = grown(&mut trace.gpus, self.env.gpu);
        gpu.flops += 2 * products as u64;
        gpu.fewest_crossings = Some(gpu.fewest_crossings.unwrap_or(u32::MAX).min(depth.crossings));
        for lane in lanes(present, 0) {
            let thread = &mut warp.threads[lane];
            thread.has_multiplied = true;
            let stalling = thread.unhidden.take().filter(|stores| stores.stalls != self.block.trace.stalls);
            trace.totals.stalling_bytes += stalling.map_or(0, |stores| stores.bytes);
        }
    }
}

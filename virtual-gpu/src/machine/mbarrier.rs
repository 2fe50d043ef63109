//! Executes `mbarrier`: a barrier in shared memory whose phases wait for arrivals, and for the bytes of bulk copies.

use std::collections::BTreeMap;

use super::access::first;
use super::block::POISON;
use super::copies::DeferredArrival;
use super::execute::{Executor, Flow, LaneResult, Stop};
use super::trace::Depth;
use super::warp::lanes;
use crate::arch::MAX_BLOCK_THREADS;
use crate::ptx::{Address, Instruction, Mbarrier, WARP_SIZE};

const BYTES: usize = 8;

/// The most arrivals, or bytes, that a phase can expect.
const MAX_COUNT: u64 = (1 << 20) - 1;

/// What shared memory holds in place of an initialised barrier. Overwriting it destroys the barrier.
const VALID: [u8; BYTES] = *b"mbarrier";

/// A block is stuck if its warps fail this many tests in a row, and do nothing else that could end a phase.
const MAX_FAILED_TESTS: u32 = 10_000;

/// The `mbarrier`s of a block, by their offsets in shared memory.
#[derive(Default)]
pub struct Mbarriers {
    states: BTreeMap<usize, MbarrierState>,
    /// How many tests have failed since the block last did anything else.
    pub failed_tests: u32,
}

#[derive(Clone, Copy, Default)]
struct MbarrierState {
    phase: u64,
    /// Whether no test has yet found that the previous phase is over. No thread may arrive until one has.
    is_closed: bool,
    expected: u64,
    pending: u64,
    /// The ISA's tx-count: the bytes that the phase expects, less those that have landed.
    pending_bytes: i64,
    /// For each warp, the threads that have failed a test of this phase.
    failed_threads: [u32; MAX_BLOCK_THREADS as usize / WARP_SIZE],
    /// The depth of what the phase has waited for so far, and the depth at which the previous phase ended.
    depth: Depth,
    ended: Depth,
}

impl Executor<'_, '_> {
    pub fn mbarrier(
        &mut self,
        instruction: &Instruction,
        address: Address,
        operation: Mbarrier,
        enabled: u32,
    ) -> LaneResult<Flow> {
        let mut awaited = None;
        for lane in lanes(enabled, self.env.random.u32(..)) {
            let at = self.shared_offset(lane, self.operand(instruction, 0)[lane], address, BYTES)?;
            // This is a count, or the phase that a test looks for. Other operations ignore it.
            let argument = self.operand(instruction, 1.min(instruction.operands.len() - 1))[lane];
            let count = u64::from(argument as u32);
            let result = match operation {
                Mbarrier::Init | Mbarrier::Arrive { expects_bytes: false, .. }
                    if !(1..=MAX_COUNT).contains(&count) =>
                {
                    return Err((lane, format!("an mbarrier cannot count {count} arrivals")));
                }
                Mbarrier::Init if self.state(lane, at).is_ok() => {
                    return Err((
                        lane,
                        "the mbarrier is initialised already, and was not invalidated".into(),
                    ));
                }
                Mbarrier::Init => {
                    let state = MbarrierState { expected: count, pending: count, ..MbarrierState::default() };
                    self.block.mbarriers.states.insert(at, state);
                    self.block.shared[at..][..BYTES].copy_from_slice(&VALID);
                    continue;
                }
                Mbarrier::Invalidate if self.block.bulk.has_loads_for(at) => {
                    return Err((lane, "a bulk copy that reports to the mbarrier is in flight".into()));
                }
                Mbarrier::Invalidate => {
                    self.state(lane, at)?;
                    self.block.shared[at..][..BYTES].fill(POISON);
                    continue;
                }
                Mbarrier::ExpectBytes => {
                    self.add_bytes(lane, at, count as i64)?;
                    continue;
                }
                Mbarrier::CompleteBytes => {
                    self.add_bytes(lane, at, -(count as i64))?;
                    continue;
                }
                Mbarrier::ArriveAfterCopies { increments } => {
                    let thread = self.thread(lane);
                    self.state(lane, at)?.pending += u64::from(increments);
                    let copied = self.warp.trace.as_ref().map(|trace| trace.copied(lane));
                    self.delay_phase(lane, at, copied.unwrap_or_default())?;
                    let after = self.block.copies.started(thread);
                    self.block.copies.arrivals.push(DeferredArrival { barrier: at, thread, after });
                    continue;
                }
                Mbarrier::Arrive { drops, may_complete, expects_bytes } => {
                    self.delay_phase(lane, at, self.warp.depth(1 << lane))?;
                    if expects_bytes {
                        self.add_bytes(lane, at, count as i64)?;
                    }
                    let phase = self.arrive_on(lane, at, if expects_bytes { 1 } else { count }, drops)?;
                    if !may_complete && self.state(lane, at)?.phase != phase {
                        return Err((lane, "it completes the phase".into()));
                    }
                    phase
                }
                Mbarrier::Test { by_parity } => {
                    // The ISA allows only 0 and 1 as parities, but Triton gives -1 for 1.
                    let parity = if count == u64::from(u32::MAX) { 1 } else { count };
                    let phase = if by_parity { parity } else { argument };
                    let mut is_over = self.test_phase(lane, at, phase, by_parity)?;
                    // A thread's first test never lands copies, so one try is not enough to get their data.
                    if !is_over && self.note_failure(lane, at)? && awaited.is_none() {
                        self.land_awaited_copies(lane, at)?;
                        is_over = self.test_phase(lane, at, phase, by_parity)?;
                    }
                    awaited = awaited.or((!is_over).then_some((lane, at)));
                    is_over.into()
                }
            };
            self.warp.register(instruction.results[0])[lane] = result;
        }
        match awaited {
            Some((lane, at)) => self.check_can_end(lane, at).map(|()| Flow::Stop(Stop::FailedTest)),
            None => {
                self.block.mbarriers.failed_tests = 0;
                Ok(Flow::Next)
            }
        }
    }

    /// The offset in shared memory of the barrier at an address.
    pub fn initialised_mbarrier(&self, lane: usize, base: u64, address: Address) -> LaneResult<usize> {
        let at = self.shared_offset(lane, base, address, BYTES)?;
        self.check_initialised(lane, at).map(|()| at)
    }

    /// Tells the trace that the current phase ends no sooner than `depth`.
    pub fn delay_phase(&mut self, lane: usize, at: usize, depth: Depth) -> LaneResult {
        self.state(lane, at).map(|state| state.depth.join(depth))
    }

    /// Whether `phase` is over. It is given by its number or its parity, and must be the current phase or the previous
    /// one.
    fn test_phase(&mut self, lane: usize, at: usize, phase: u64, by_parity: bool) -> LaneResult<bool> {
        let state = self.state(lane, at)?;
        let age = if by_parity { state.phase & 1 ^ phase } else { state.phase.wrapping_sub(phase) };
        if age > 1 {
            return Err((lane, "it names neither the mbarrier's current phase nor the one before".into()));
        }
        state.is_closed &= age == 0;
        let ended = state.ended;
        self.warp.follow(u32::from(age == 1) << lane, ended);
        Ok(age == 1)
    }

    /// Records that a thread has failed a test of the current phase, and returns whether it had done so before.
    fn note_failure(&mut self, lane: usize, at: usize) -> LaneResult<bool> {
        let warp = self.warp.index;
        let threads = &mut self.state(lane, at)?.failed_threads[warp];
        Ok(std::mem::replace(threads, *threads | 1 << lane) >> lane & 1 == 1)
    }

    /// Lands the copies that the phase waits for, but only once it waits for nothing else.
    fn land_awaited_copies(&mut self, lane: usize, at: usize) -> LaneResult {
        let MbarrierState { phase, pending, .. } = *self.state(lane, at)?;
        let (pending, arrivals) = (pending as usize, &mut self.block.copies.arrivals);
        if arrivals.iter().filter(|arrival| arrival.barrier == at).count() < pending {
            return Ok(());
        }
        let due: Vec<_> = arrivals.extract_if(.., |arrival| arrival.barrier == at).take(pending).collect();
        for DeferredArrival { thread, after, .. } in due {
            self.land_copies(lane, thread, after)?;
            self.arrive_on(lane, at, 1, false)?;
        }
        while self.state(lane, at)?.phase == phase
            && let Some(bytes) = self.land_bulk_load(lane, at)?
        {
            self.add_bytes(lane, at, -(bytes as i64))?;
        }
        Ok(())
    }

    /// Follows a failed test, and faults if the phase can never end.
    fn check_can_end(&mut self, lane: usize, at: usize) -> LaneResult {
        let MbarrierState { pending, pending_bytes, .. } = *self.state(lane, at)?;
        if pending == 0 && pending_bytes < 0 {
            return Err((lane, format!("the mbarrier got {} more bytes than it expected", -pending_bytes)));
        }
        self.block.mbarriers.failed_tests += 1;
        // A barrier that lacks only bytes is reported first, since it is probably why the others are stuck.
        if self.block.mbarriers.failed_tests > MAX_FAILED_TESTS + if pending == 0 { 0 } else { 100 } {
            return Err((
                lane,
                format!(
                    "the mbarrier waits for {pending} arrivals and {pending_bytes} bytes that never come"
                ),
            ));
        }
        Ok(())
    }

    /// Makes `count` arrivals, and returns the phase in which they happened.
    fn arrive_on(&mut self, lane: usize, at: usize, count: u64, drops: bool) -> LaneResult<u64> {
        let state = self.state(lane, at)?;
        let MbarrierState { phase, is_closed, pending, .. } = *state;
        if is_closed {
            return Err((lane, "no thread has waited for the mbarrier's previous phase".into()));
        } else if count > pending {
            return Err((lane, format!("{count} arrive on an mbarrier that waits for {pending}")));
        }
        state.pending -= count;
        state.expected = state.expected.saturating_sub(if drops { count } else { 0 });
        self.end_phase_if_complete(lane, at).map(|()| phase)
    }

    fn add_bytes(&mut self, lane: usize, at: usize, bytes: i64) -> LaneResult {
        let state = self.state(lane, at)?;
        state.pending_bytes += bytes;
        if state.pending_bytes.unsigned_abs() > MAX_COUNT {
            return Err((lane, format!("an mbarrier cannot count {} bytes", state.pending_bytes)));
        }
        self.end_phase_if_complete(lane, at)
    }

    fn end_phase_if_complete(&mut self, lane: usize, at: usize) -> LaneResult {
        let state = self.state(lane, at)?;
        if state.pending == 0 && state.pending_bytes == 0 {
            *state = MbarrierState {
                phase: state.phase + 1,
                is_closed: true,
                pending: state.expected,
                failed_threads: [0; _],
                ended: state.depth,
                ..*state
            };
            self.block.has_progressed = true;
        }
        Ok(())
    }

    fn check_initialised(&self, lane: usize, at: usize) -> LaneResult {
        match first(&self.block.shared[at..]) == VALID && self.block.mbarriers.states.contains_key(&at) {
            true => Ok(()),
            false => Err((lane, "the mbarrier is not initialised".into())),
        }
    }

    fn state(&mut self, lane: usize, at: usize) -> LaneResult<&mut MbarrierState> {
        self.check_initialised(lane, at)?;
        Ok(self.block.mbarriers.states.entry(at).or_default())
    }
}

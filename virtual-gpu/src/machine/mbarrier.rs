//! Executes `mbarrier`: a barrier that is a word of shared memory, with phases.

use super::access::first;
use super::block::POISON;
use super::copies::DeferredArrival;
use super::execute::{Executor, Flow, LaneResult, Stop};
use super::warp::lanes;
use crate::ptx::{Address, Instruction, Mbarrier};

const BYTES: usize = 8;

/// The most arrivals that a phase can expect.
const MAX_COUNT: u64 = (1 << 20) - 1;

/// The top bits of an initialised barrier. The ISA leaves the word's layout open.
const VALID: u64 = 0xba << 56;

/// Phases are numbered modulo this, which fits the word.
const PHASES: u64 = 1 << 15;

#[derive(Clone, Copy)]
struct MbarrierState {
    phase: u64,
    /// Whether a test has found that the previous phase is over. No thread may arrive until one has.
    is_open: bool,
    expected: u64,
    pending: u64,
}

impl Executor<'_, '_> {
    pub fn mbarrier(
        &mut self,
        instruction: &Instruction,
        address: Address,
        operation: Mbarrier,
        enabled: u32,
    ) -> LaneResult<Flow> {
        let mut flow = Flow::Next;
        for lane in lanes(enabled, self.env.random.u32(..)) {
            let at = self.shared_offset(lane, self.operand(instruction, 0)[lane], address, BYTES)?;
            // This is the count, or the phase that a test looks for. Other operations ignore it.
            let argument = self.operand(instruction, 1.min(instruction.operands.len() - 1))[lane];
            let count = u64::from(argument as u32);
            let result = match operation {
                Mbarrier::Init | Mbarrier::Arrive { .. } if !(1..=MAX_COUNT).contains(&count) => {
                    return Err((lane, format!("an mbarrier cannot count {count} arrivals")));
                }
                Mbarrier::Init if self.state(lane, at).is_ok() => {
                    return Err((
                        lane,
                        "the mbarrier is initialised already, and was not invalidated".into(),
                    ));
                }
                Mbarrier::Init => {
                    self.set_state(
                        at,
                        MbarrierState { phase: 0, is_open: true, expected: count, pending: count },
                    );
                    continue;
                }
                Mbarrier::Invalidate => {
                    self.state(lane, at)?;
                    self.block.shared[at..][..BYTES].fill(POISON);
                    continue;
                }
                Mbarrier::ArriveAfterCopies { increments } => {
                    let (state, thread) = (self.state(lane, at)?, self.thread(lane));
                    self.set_state(
                        at,
                        MbarrierState { pending: state.pending + u64::from(increments), ..state },
                    );
                    let after = self.block.copies.started(thread);
                    self.block.copies.arrivals.push(DeferredArrival { barrier: at, thread, after });
                    continue;
                }
                Mbarrier::Arrive { drops, may_complete } => {
                    let phase = self.arrive_on(lane, at, count, drops)?;
                    if !may_complete && self.state(lane, at)?.phase != phase {
                        return Err((lane, "it completes the phase".into()));
                    }
                    phase
                }
                Mbarrier::Test { by_parity } => {
                    let is_over =
                        self.test_phase(lane, at, if by_parity { count } else { argument }, by_parity)?;
                    if !is_over {
                        self.land_awaited_copies(lane, at)?;
                        flow = Flow::Stop(Stop::Polled);
                    }
                    is_over.into()
                }
            };
            self.warp.register(instruction.results[0])[lane] = result;
        }
        Ok(flow)
    }

    /// Whether `phase` is over. It is given by its number or its parity, and must be the current phase or the previous
    /// one.
    fn test_phase(&mut self, lane: usize, at: usize, phase: u64, by_parity: bool) -> LaneResult<bool> {
        let (state, modulus) = (self.state(lane, at)?, if by_parity { 2 } else { PHASES });
        let age = state.phase.wrapping_sub(phase) % modulus;
        if phase >= modulus || age > 1 {
            return Err((lane, "it names neither the mbarrier's current phase nor the one before".into()));
        }
        self.set_state(at, MbarrierState { is_open: state.is_open || age == 1, ..state });
        Ok(age == 1)
    }

    /// Lands the copies that the phase waits for, but only once it waits for nothing else.
    fn land_awaited_copies(&mut self, lane: usize, at: usize) -> LaneResult {
        let (pending, arrivals) = (self.state(lane, at)?.pending as usize, &mut self.block.copies.arrivals);
        if arrivals.iter().filter(|arrival| arrival.barrier == at).count() < pending {
            return Ok(());
        }
        let due: Vec<_> = arrivals.extract_if(.., |arrival| arrival.barrier == at).take(pending).collect();
        due.into_iter().try_for_each(|DeferredArrival { thread, after, .. }| {
            self.land_copies(lane, thread, after)?;
            self.arrive_on(lane, at, 1, false).map(drop)
        })
    }

    /// Makes `count` arrivals, and returns the phase in which they happened.
    fn arrive_on(&mut self, lane: usize, at: usize, count: u64, drops: bool) -> LaneResult<u64> {
        let MbarrierState { phase, is_open, expected, pending } = self.state(lane, at)?;
        if !is_open {
            return Err((lane, "no thread has waited for the mbarrier's previous phase".into()));
        }
        let expected = expected.saturating_sub(if drops { count } else { 0 });
        let next = match pending.checked_sub(count) {
            None => return Err((lane, format!("{count} arrive on an mbarrier that waits for {pending}"))),
            Some(0) => {
                MbarrierState { phase: (phase + 1) % PHASES, is_open: false, expected, pending: expected }
            }
            Some(pending) => MbarrierState { phase, is_open, expected, pending },
        };
        self.set_state(at, next);
        Ok(phase)
    }

    fn state(&self, lane: usize, at: usize) -> LaneResult<MbarrierState> {
        match u64::from_le_bytes(first(&self.block.shared[at..])) {
            word if word >> 56 != VALID >> 56 => Err((lane, "the mbarrier is not initialised".into())),
            word => Ok(MbarrierState {
                phase: (word >> 41) % PHASES,
                is_open: word >> 40 & 1 == 1,
                expected: word >> 20 & MAX_COUNT,
                pending: word & MAX_COUNT,
            }),
        }
    }

    fn set_state(&mut self, at: usize, MbarrierState { phase, is_open, expected, pending }: MbarrierState) {
        let word = VALID | phase << 41 | u64::from(is_open) << 40 | expected << 20 | pending;
        self.block.shared[at..][..BYTES].copy_from_slice(&word.to_le_bytes());
    }
}

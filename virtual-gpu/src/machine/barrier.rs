//! Executes `bar` and `barrier`. A barrier counts warps, and a warp arrives once all its live threads have reached it.

use super::execute::{Environment, Executor, Flow, LaneResult};
use super::trace::Depth;
use super::warp::{Warp, mask_of};
use crate::Kernel;
use crate::ptx::{Barrier, Instruction, Op, Vote, WARP_SIZE};

/// How many barriers a block has.
pub const BARRIERS: usize = 16;

/// The state of one barrier.
#[derive(Default)]
pub struct BarrierState {
    /// How many warps the barrier waits for. `None` means all that have not exited.
    expected: Option<usize>,
    /// How many warps have arrived without waiting, by `bar.arrive`.
    passed: usize,
    waiting: Vec<WaitingThreads>,
    /// The depth of the threads that have arrived.
    depth: Depth,
}

/// Threads of one warp that wait at one instruction.
#[derive(Clone, Copy)]
struct WaitingThreads {
    warp: usize,
    lanes: u32,
    pc: u32,
}

impl WaitingThreads {
    fn instruction(self, kernel: &Kernel) -> (&Instruction, Barrier) {
        let instruction = &kernel.instructions[self.pc as usize];
        let Op::Barrier(barrier) = instruction.op else { unreachable!() };
        (instruction, barrier)
    }
}

impl Executor<'_, '_> {
    pub fn arrive(
        &mut self,
        instruction: &Instruction,
        barrier: Barrier,
        pc: u32,
        enabled: u32,
    ) -> LaneResult<Flow> {
        let (warp, lane) = (self.warp.index, enabled.trailing_zeros() as usize);
        let [number, threads] = [0, 1].map(|index| self.operand(instruction, index)[lane] as u32 as usize);
        if number >= BARRIERS || !threads.is_multiple_of(WARP_SIZE) {
            return Err((lane, format!("there is no barrier {number} for {threads} threads")));
        }
        let (arrivals, expected) =
            (&mut self.block.barriers[number], (threads != 0).then_some(threads / WARP_SIZE));
        if arrivals.is_in_use() && arrivals.expected != expected {
            return Err((lane, "other threads gave this barrier another count".into()));
        }
        if barrier.is_aligned && arrivals.waiting.iter().any(|group| group.warp == warp && group.pc != pc) {
            return Err((lane, "other threads of its warp are at another barrier".into()));
        }
        arrivals.expected = expected;
        arrivals.depth.join(self.warp.depth(enabled));
        arrivals.waiting.push(WaitingThreads { warp, lanes: enabled, pc });
        Ok(self.wait(enabled, pc))
    }
}

impl BarrierState {
    pub fn is_in_use(&self) -> bool {
        self.passed > 0 || !self.waiting.is_empty()
    }

    /// Resumes the threads that no longer need to wait.
    pub fn resume_ready(&mut self, warps: &mut [Warp], env: &mut Environment<'_>) {
        let (kernel, mut present) = (env.kernel, [0; WARP_SIZE]);
        self.waiting.iter().for_each(|group| present[group.warp] |= group.lanes);
        let alive = warps.iter().filter(|warp| warp.alive != 0);
        let whole = alive.clone().filter(|warp| warp.alive == present[warp.index]);
        let (whole, alive) = (whole.fold(0_u32, |mask, warp| mask | 1 << warp.index), alive.count());
        let (arrived, expected) = (whole.count_ones() as usize, self.expected.unwrap_or(alive));
        // A barrier also opens if only warps that have exited could still arrive.
        let opens =
            self.passed + arrived >= expected || (arrived == alive && alive > 0 && expected <= warps.len());
        let leaves = |group: &mut WaitingThreads| {
            whole >> group.warp & 1 == 1 && (opens || !group.instruction(kernel).1.waits)
        };
        let leaving: Vec<_> = self.waiting.extract_if(.., leaves).collect();
        self.passed += leaving.iter().fold(0_u32, |mask, group| mask | 1 << group.warp).count_ones() as usize;
        if opens {
            self.passed = 0;
            env.counts.barriers += 1;
            let depth = std::mem::take(&mut self.depth);
            for group in leaving.iter().filter(|group| group.instruction(kernel).1.waits) {
                warps[group.warp].follow(group.lanes, depth);
            }
            reduce(&leaving, warps, kernel);
        }
        leaving.iter().for_each(|group| warps[group.warp].resume(group.lanes, group.pc + 1));
    }
}

/// Gives the threads that are at a `bar.red` its result.
fn reduce(groups: &[WaitingThreads], warps: &mut [Warp], kernel: &Kernel) {
    let reductions = groups.iter().filter_map(|group| {
        let (instruction, barrier) = group.instruction(kernel);
        Some((group, instruction, barrier.reduction?))
    });
    let (mut threads, mut votes) = (0, 0);
    for (group, instruction, (_, is_negated)) in reductions.clone() {
        let predicate = warps[group.warp].read(kernel, instruction.operands[2]);
        threads += group.lanes.count_ones();
        votes += (group.lanes & mask_of(|lane| (predicate[lane] & 1 == 1) != is_negated)).count_ones();
    }
    for (group, instruction, (vote, _)) in reductions {
        let value = match vote {
            Vote::All => (votes == threads).into(),
            Vote::Any => (votes > 0).into(),
            _ => votes,
        };
        warps[group.warp].write(instruction.results[0], group.lanes, &[value.into(); WARP_SIZE]);
    }
}

//! Runs one warp for a turn.
//!
//! Threads at the same instruction run together. The lowest program counter runs first, so that threads which diverged
//! at a branch reconverge. A kernel must not rely on that lockstep, and only a memory access could reveal it. So at
//! their first access after each synchronisation, the threads are split at random, and one part runs alone until it
//! blocks. Any two threads can then get out of step, in either order. A traced launch is not split, since that would
//! double its time and change none of its counts.

use std::sync::Arc;

use fastrand::Rng;

use super::block::BlockState;
use super::grid::Counts;
use super::trace::Trace;
use super::warp::{Fault, Warp, lanes, mask_of};
use crate::Kernel;
use crate::memory::{AddressSpace, GpuScope, Pages, now};
use crate::ptx::{Function, Instruction, Lanes, Op, Slot, Space, WARP_SIZE};

/// Everything outside a block that its instructions use.
pub struct Environment<'a> {
    pub kernel: &'a Kernel,
    pub parameters: &'a [u8],
    pub counts: &'a mut Counts,
    pub memory: &'a AddressSpace,
    /// The variables of the kernel's module that it may write.
    pub variables: Option<&'a Arc<Pages>>,
    pub gpu: usize,
    pub context: &'a mut GpuScope,
    pub random: &'a mut Rng,
    pub trace: Option<&'a mut Trace>,
}

pub struct Executor<'e, 'a> {
    pub env: &'e mut Environment<'a>,
    pub block: &'e mut BlockState,
    pub warp: &'e mut Warp,
}

/// Why a warp's turn is over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The threads wait for other threads, or have used up their instructions.
    Yielded,
    /// The warp has polled for something that another thread may do.
    Polled,
    /// The warp has polled an `mbarrier`, which only its own block can change.
    FailedTest,
    /// The warp has made an atomic store or update, and other blocks get to run before its next instruction.
    Preempted,
}

/// Where the threads that executed an instruction go next.
pub enum Flow {
    Next,
    /// To the next instruction, in a later turn.
    Stop(Stop),
    Jump(u32),
    /// The instruction has itself set each thread's program counter and readiness.
    Diverge,
}

/// The error is the lane at fault, and what it did wrong.
pub type LaneResult<T = ()> = Result<T, (usize, String)>;

impl<'a> Executor<'_, 'a> {
    /// Runs the warp until its turn is over. Each instruction takes one from `budget`.
    pub fn run(&mut self, budget: &mut u32) -> Result<Stop, Fault> {
        let mut part = self.warp.ready;
        if std::mem::take(&mut self.warp.was_interrupted) {
            // Start at a random thread. Otherwise a spinning thread would starve one with a higher program counter.
            let start = lanes(part, self.env.random.u32(..)).next().map_or(0, |lane| self.warp.pcs[lane]);
            part &= mask_of(|lane| self.warp.pcs[lane] >= start);
        }
        while part & self.warp.ready != 0 && self.warp.hold.is_none() {
            if let Some(stop) = self.run_lowest(&mut part, budget)? {
                self.warp.was_interrupted = true;
                return Ok(stop);
            }
            part |= self.run_collectives()?;
        }
        Ok(Stop::Yielded)
    }

    /// Runs the threads of `part` that are furthest behind, until they diverge or catch up with others.
    fn run_lowest(&mut self, part: &mut u32, budget: &mut u32) -> Result<Option<Stop>, Fault> {
        let (kernel, ready) = (self.env.kernel, *part & self.warp.ready);
        let mut pc = self.warp.lowest_pc(ready);
        let mut active = self.warp.lanes_at(pc) & ready;
        let others = self.warp.lowest_pc(ready & !active);
        let stop = loop {
            let instruction = &kernel.instructions[pc as usize];
            if !self.warp.is_split && self.warp.trace.is_none() && is_visible_to_others(&instruction.op) {
                let left_behind = active & self.env.random.u32(..);
                if left_behind != active {
                    self.warp.jump(left_behind, pc);
                    self.warp.is_split = true;
                    (active, *part) = (active & !left_behind, *part & !left_behind);
                }
            }
            self.env.counts.instructions += u64::from(active.count_ones());
            *budget = budget.saturating_sub(1);
            let enabled =
                instruction.guard.map_or(active, |(slot, is_negated)| active & self.truth(slot, is_negated));
            if let Some(trace) = &mut self.warp.trace {
                self.block.trace.stalls += u32::from(trace.issue(instruction, active, enabled));
            }
            let flow = if enabled == 0 { Ok(Flow::Next) } else { self.step(instruction, pc, enabled) };
            match flow.map_err(|(lane, problem)| Fault { pc, ..self.warp.fault(lane, problem) })? {
                Flow::Next => pc += 1,
                Flow::Jump(target) if enabled == active => pc = target,
                Flow::Stop(stop) => {
                    pc += 1;
                    break Some(stop);
                }
                flow @ (Flow::Jump(_) | Flow::Diverge) => {
                    if let Flow::Jump(target) = flow {
                        self.warp.jump(enabled, target);
                    }
                    (active, pc) = (active & !enabled, pc + 1);
                    break None;
                }
            }
            if pc >= others || *budget == 0 {
                break None;
            }
        };
        self.warp.jump(active, pc);
        // Threads at a warp-wide instruction may have been waiting only for these threads, so check for that first.
        if *budget == 0 {
            self.run_collectives()?;
            return Ok(stop.or(Some(Stop::Yielded)));
        }
        Ok(stop)
    }

    #[inline]
    fn step(&mut self, instruction: &Instruction, pc: u32, enabled: u32) -> LaneResult<Flow> {
        if instruction.touches_wgmma_registers
            && let Some(uses) = self.block.warpgroups.uses(self.warp.index)
        {
            uses.touch(instruction).map_err(|problem| (enabled.trailing_zeros() as usize, problem))?;
        }
        match instruction.op {
            Op::Nothing => {}
            Op::Compute(ref functions) => self.compute(instruction, functions, enabled),
            Op::Branch(ref targets) => return self.branch(instruction, targets, enabled),
            Op::Exit => {
                self.warp.jump(enabled, pc);
                self.warp.alive &= !enabled;
                self.warp.ready &= !enabled;
                return Ok(Flow::Diverge);
            }
            Op::Trap => return Err((enabled.trailing_zeros() as usize, "it traps".into())),
            Op::Sleep => return Ok(Flow::Stop(Stop::Polled)),
            Op::Clock => self.warp.write(instruction.results[0], enabled, &[now(); WARP_SIZE]),
            Op::ActiveMask => self.warp.write(instruction.results[0], enabled, &[enabled.into(); WARP_SIZE]),
            Op::Load(access) => return self.load(instruction, access, pc, enabled),
            Op::Store(access) => return self.store(instruction, access, enabled),
            Op::Atomic(access, ref update) => return self.atomic(instruction, access, update, pc, enabled),
            Op::Fence(order) => self.fence(order, enabled),
            Op::CopyAsync(copy) => self.start_copies(instruction, copy, enabled)?,
            Op::CommitCopies => self.commit_copies(enabled),
            Op::AwaitCopies(latest) => self.await_copies(latest, enabled)?,
            Op::CopyBulk(copy) => self.start_bulk_copies(instruction, copy, pc, enabled)?,
            Op::CommitBulkCopies => self.commit_bulk_copies(enabled),
            Op::AwaitBulkCopies { latest, only_reads } => {
                self.await_bulk_copies(latest, only_reads, enabled)?
            }
            Op::ProxyFence(fence) => self.proxy_fence(instruction, fence, enabled)?,
            Op::EditMap { address, field, mask } => {
                self.edit_map(instruction, address, field, mask, enabled)?
            }
            Op::Barrier(barrier) => return self.arrive(instruction, barrier, pc, enabled),
            Op::Collective(ref collective) if enabled == self.warp.alive => {
                self.collective(instruction, collective, enabled)?;
                self.warp.is_split = false;
                if self.warp.hold.is_some() {
                    return Ok(Flow::Stop(Stop::Yielded));
                }
            }
            Op::Collective(_) => {
                self.warp.converging |= enabled;
                return Ok(self.wait(enabled, pc));
            }
            Op::Mbarrier(address, operation) => {
                return self.mbarrier(instruction, address, operation, enabled);
            }
        }
        Ok(Flow::Next)
    }

    /// The instruction's operand number `index`.
    #[inline]
    pub fn operand(&self, instruction: &Instruction, index: usize) -> &Lanes {
        self.warp.read(self.env.kernel, instruction.operands[index])
    }

    /// The lanes in which a predicate holds.
    #[inline]
    pub fn truth(&self, predicate: Slot, is_negated: bool) -> u32 {
        let values = self.warp.read(self.env.kernel, predicate);
        mask_of(|lane| values[lane] & 1 == 1) ^ if is_negated { u32::MAX } else { 0 }
    }

    #[inline]
    fn compute(&mut self, instruction: &Instruction, functions: &[Function], enabled: u32) {
        let last = instruction.operands.len() - 1;
        let operands = [0, 1, 2, 3].map(|index| self.operand(instruction, last.min(index)));
        let evaluate = |function: &Function| {
            let mut values = [0; WARP_SIZE];
            function(operands, &mut values);
            values
        };
        if let [function] = functions {
            let values = evaluate(function);
            return self.warp.write(instruction.results[0], enabled, &values);
        }
        // A result may also be an operand, so compute all results before writing any.
        let results: Vec<_> = functions.iter().map(evaluate).collect();
        instruction
            .results
            .iter()
            .zip(&results)
            .for_each(|(&slot, values)| self.warp.write(slot, enabled, values));
    }

    fn branch(&mut self, instruction: &Instruction, targets: &[u32], enabled: u32) -> LaneResult<Flow> {
        if instruction.operands.is_empty() {
            return Ok(Flow::Jump(targets[0]));
        }
        for lane in lanes(enabled, 0) {
            let index = self.operand(instruction, 0)[lane] as u32;
            self.warp.pcs[lane] =
                *targets.get(index as usize).ok_or_else(|| (lane, format!("there is no target {index}")))?;
        }
        Ok(Flow::Diverge)
    }

    pub fn wait(&mut self, waiting: u32, pc: u32) -> Flow {
        self.warp.jump(waiting, pc);
        self.warp.ready &= !waiting;
        Flow::Diverge
    }
}

/// Whether this instruction could reveal which of two threads ran first.
#[inline]
fn is_visible_to_others(op: &Op) -> bool {
    match op {
        Op::Load(access) | Op::Store(access) | Op::Atomic(access, _) => {
            !matches!(access.address.space, Space::Parameter | Space::Local)
        }
        Op::CopyAsync(_) | Op::AwaitCopies(_) | Op::Mbarrier(..) => true,
        Op::CopyBulk(_) | Op::AwaitBulkCopies { .. } | Op::ProxyFence(_) | Op::EditMap { .. } => true,
        _ => false,
    }
}

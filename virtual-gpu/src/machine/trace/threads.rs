//! The depth of each thread of a warp, as its instructions go by.
//!
//! A thread does not wait for a load until it needs the value. So independent loads are in flight together. Arithmetic
//! can move after later loads, as ptxas moves it, but not across a branch.

use std::collections::VecDeque;

use super::Depth;
use crate::machine::warp::lanes;
use crate::ptx::{Access, Instruction, Op, Order, Scope, Slot, Strength, WARP_SIZE};

pub struct WarpTrace {
    pub(super) threads: [ThreadTrace; WARP_SIZE],
    /// For each register, the threads whose value is still on its way.
    pending: Vec<u32>,
    /// For each register, when those values arrive.
    arrivals: Vec<[Depth; WARP_SIZE]>,
}

#[derive(Default)]
pub(super) struct ThreadTrace {
    pub depth: Depth,
    /// When the values arrive that arithmetic has used.
    used: Depth,
    /// When all its loads have returned, and when all its stores have arrived.
    pub loaded: Depth,
    pub stored: Depth,
    /// The writes that its strong loads have read.
    pub observed: Depth,
    /// Its strong loads since it last moved data, with at most one for each instruction.
    polls: Vec<Poll>,
    pub copies: CopyGroups,
    pub bulk_stores: CopyGroups,
    pub has_multiplied: bool,
    /// What it has stored to peers since its last product.
    pub unhidden: Option<UnhiddenStores>,
}

struct Poll {
    instruction: *const Instruction,
    address: u64,
    depth: Depth,
}

pub(super) struct UnhiddenStores {
    pub bytes: u64,
    /// The block's count of stalls at the first of them.
    pub stalls: u32,
}

/// When a thread's asynchronous copies are complete.
#[derive(Default)]
pub(super) struct CopyGroups {
    pub all: Depth,
    committed: VecDeque<Depth>,
}

impl CopyGroups {
    fn commit(&mut self) {
        self.committed.push_back(self.all);
    }

    /// When all groups but the `latest` ones are complete.
    fn complete(&mut self, latest: usize) -> Depth {
        self.committed.drain(..self.committed.len().saturating_sub(latest)).next_back().unwrap_or_default()
    }
}

impl ThreadTrace {
    /// Notes a strong load, and returns whether it repeats an earlier one. The thread then goes back to the depth that
    /// it had there, so that the failed rounds of a wait cost nothing.
    pub fn poll(&mut self, instruction: &Instruction, address: u64) -> bool {
        let earlier = self.polls.iter().position(|poll| std::ptr::eq(poll.instruction, instruction));
        if let Some(index) = earlier.filter(|&index| self.polls[index].address == address) {
            self.depth = self.polls[index].depth;
            self.depth.join(self.observed);
            return true;
        }
        self.polls.truncate(earlier.unwrap_or(usize::MAX));
        self.polls.push(Poll { instruction, address, depth: self.depth });
        false
    }

    /// The thread has moved data, so its next strong load starts a new wait.
    pub fn end_wait(&mut self) {
        self.polls.clear();
    }
}

impl WarpTrace {
    pub fn new(registers: usize, depth: Depth) -> Box<Self> {
        Box::new(Self {
            threads: std::array::from_fn(|_| ThreadTrace { depth, ..ThreadTrace::default() }),
            pending: vec![0; registers],
            arrivals: vec![Default::default(); registers],
        })
    }

    /// The point that comes after all these threads.
    pub fn depth(&self, threads: u32) -> Depth {
        let mut depth = Depth::default();
        lanes(threads, 0).for_each(|lane| depth.join(self.threads[lane].depth));
        depth
    }

    /// When the `cp.async`s of this thread have landed.
    pub fn copied(&self, lane: usize) -> Depth {
        self.threads[lane].copies.all
    }

    /// When the threads have exited, and their stores have arrived.
    pub fn end(&self) -> Depth {
        let mut depth = Depth::default();
        self.threads.iter().flat_map(|it| [it.depth, it.loaded, it.stored]).for_each(|end| depth.join(end));
        depth
    }

    pub fn wait_for(&mut self, threads: u32, depth: Depth) {
        lanes(threads, 0).for_each(|lane| self.threads[lane].depth.join(depth));
    }

    /// Notes that a lane's results arrive only at `arrival`.
    pub(super) fn deliver(&mut self, instruction: &Instruction, lane: usize, arrival: Depth) {
        for register in registers(&instruction.results) {
            self.pending[register] |= 1 << lane;
            self.arrivals[register][lane] = arrival;
        }
    }

    /// Follows the `active` threads to an instruction that the `enabled` ones execute. Returns whether a thread that
    /// multiplies matrices must wait there for the stores to its peers.
    #[inline]
    pub fn issue(&mut self, instruction: &Instruction, active: u32, enabled: u32) -> bool {
        if let Some((guard, _)) = instruction.guard {
            self.wait_for_values(&[guard], active);
        }
        if let Op::Compute(_) = instruction.op {
            self.compute(instruction, enabled);
            return false;
        }
        self.wait_for_values(&instruction.operands, enabled);
        registers(&instruction.results).for_each(|register| self.pending[register] &= !enabled);
        let mut each = |threads, step: &dyn Fn(&mut ThreadTrace)| {
            lanes(threads, 0).for_each(|lane| step(&mut self.threads[lane]))
        };
        match instruction.op {
            Op::Branch(_) => each(active, &|thread| thread.depth.join(thread.used)),
            Op::CommitCopies => each(enabled, &|thread| thread.copies.commit()),
            Op::CommitBulkCopies => each(enabled, &|thread| thread.bulk_stores.commit()),
            Op::AwaitCopies(latest) => each(enabled, &|thread| {
                thread.depth.join(latest.map_or(thread.copies.all, |latest| thread.copies.complete(latest)))
            }),
            Op::AwaitBulkCopies { latest, only_reads: false } => {
                each(enabled, &|thread| thread.depth.join(thread.bulk_stores.complete(latest)));
                return latest == 0 && self.any_multiplies(enabled);
            }
            Op::Fence(order)
            | Op::Store(Access { strength: Strength::Strong(order), .. })
            | Op::Atomic(Access { strength: Strength::Strong(order), .. }, _) => {
                let is_system_fence = matches!(order, Order { releases: true, scope: Scope::System, .. });
                if order.releases || matches!(instruction.op, Op::Fence(_)) {
                    each(enabled, &|thread| {
                        thread.depth.join(thread.loaded);
                        thread.depth.system_fences += u32::from(is_system_fence);
                    });
                }
                return is_system_fence && self.any_multiplies(enabled);
            }
            _ => {}
        }
        false
    }

    fn any_multiplies(&self, threads: u32) -> bool {
        lanes(threads, 0).any(|lane| self.threads[lane].has_multiplied)
    }

    #[inline]
    fn wait_for_values(&mut self, slots: &[Slot], threads: u32) {
        for register in registers(slots) {
            for lane in lanes(self.pending[register] & threads, 0) {
                self.threads[lane].depth.join(self.arrivals[register][lane]);
            }
            self.pending[register] &= !threads;
        }
    }

    /// The results arrive when the operands do.
    #[inline]
    fn compute(&mut self, instruction: &Instruction, enabled: u32) {
        let operands = || registers(&instruction.operands);
        let late = enabled & operands().fold(0, |mask, register| mask | self.pending[register]);
        for lane in lanes(late, 0) {
            let mut arrival = Depth::default();
            for register in operands().filter(|&register| self.pending[register] >> lane & 1 == 1) {
                arrival.join(self.arrivals[register][lane]);
            }
            self.threads[lane].used.join(arrival);
            self.deliver(instruction, lane, arrival);
        }
        registers(&instruction.results).for_each(|register| self.pending[register] &= !enabled | late);
    }
}

#[inline]
fn registers(slots: &[Slot]) -> impl Iterator<Item = usize> {
    slots.iter().filter_map(|slot| match *slot {
        Slot::Register(index) => Some(index as usize),
        Slot::Constant(_) => None,
    })
}

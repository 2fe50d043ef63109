//! Executes the instructions of a warpgroup, which is four consecutive warps. They must all execute the same sequence
//! of these instructions, but each does so in its own time.
//!
//! A `wgmma` is one operation of the whole warpgroup. It starts when the first warp reaches it. It completes when a
//! warp waits for it, which that warp can do only once all four have started it.

use std::collections::VecDeque;

use super::execute::{Executor, LaneResult};
use super::hazards::Hazards;
use super::warp::Warp;
use super::wgmma::{RegisterUses, SharedFactors};
use crate::Kernel;
use crate::ptx::{Instruction, WARP_SIZE, Warpgroup};

pub const WARPGROUP_WARPS: usize = 4;

/// A block's warpgroups. It has none if its kernel has no instruction for them.
pub struct Warpgroups {
    groups: Vec<WarpgroupState>,
    /// The block's pool: the registers that warps have given up, counted for one thread of each warp.
    spare_registers: u32,
}

struct WarpgroupState {
    members: [Member; WARPGROUP_WARPS],
    /// How many instructions of the sequence have left `started`.
    retired: usize,
    /// The rest of the instructions that any warp has reached.
    started: VecDeque<Started>,
}

struct Started {
    /// The instruction's address in the host's memory, which identifies it.
    instruction: usize,
    line: u32,
    factors: Option<SharedFactors>,
}

/// One warp of a warpgroup. A *position* counts instructions of the warpgroup's sequence.
struct Member {
    position: usize,
    /// The position of each `wgmma.commit_group` whose group the warp has not waited for.
    commits: VecDeque<usize>,
    uses: RegisterUses,
    /// The registers that each thread owns.
    registers: u32,
}

/// What a whole warp waits for from other warps.
#[derive(Clone, Copy)]
pub enum Hold {
    /// The completion of every `wgmma` before this position.
    Wgmma(usize),
    /// This many more registers for each thread.
    Registers(u32),
}

impl Warpgroups {
    pub fn new(kernel: &Kernel, threads: usize) -> Self {
        let member = |_| Member {
            position: 0,
            commits: VecDeque::new(),
            uses: RegisterUses::new(kernel.slots),
            registers: kernel.registers.next_multiple_of(8),
        };
        let group =
            |_| WarpgroupState { members: std::array::from_fn(member), retired: 0, started: VecDeque::new() };
        let count = if kernel.uses_warpgroups { threads / (WARPGROUP_WARPS * WARP_SIZE) } else { 0 };
        Self { groups: (0..count).map(group).collect(), spare_registers: 0 }
    }

    /// The record of a warp's registers, if the warp is part of a whole warpgroup.
    pub fn uses(&mut self, warp: usize) -> Option<&mut RegisterUses> {
        Some(&mut self.groups.get_mut(warp / WARPGROUP_WARPS)?.members[warp % WARPGROUP_WARPS].uses)
    }

    /// Lets each warp go on whose hold is over.
    pub fn resume_ready(&mut self, warps: &mut [Warp], hazards: &mut Hazards) {
        for warp in warps.iter_mut().take(WARPGROUP_WARPS * self.groups.len()) {
            warp.hold.take_if(|&mut hold| match hold {
                Hold::Wgmma(end) => self.groups[warp.index / WARPGROUP_WARPS].complete(end, hazards),
                Hold::Registers(count) => {
                    self.spare_registers.checked_sub(count).map(|left| self.spare_registers = left).is_some()
                }
            });
        }
    }

    /// A warp that has executed fewer of its warpgroup's instructions than another, with the line of the first one.
    pub fn laggard(&self) -> Option<(usize, u32)> {
        self.groups.iter().enumerate().find_map(|(index, group)| {
            group.members.iter().zip(WARPGROUP_WARPS * index..).find_map(|(member, warp)| {
                Some((warp, group.started.get(member.position - group.retired)?.line))
            })
        })
    }
}

impl WarpgroupState {
    /// Completes the instructions before position `end`, unless a warp has yet to start one of them.
    fn complete(&mut self, end: usize, hazards: &mut Hazards) -> bool {
        if self.members.iter().any(|member| member.position < end) {
            return false;
        }
        let done = self.started.drain(..end.saturating_sub(self.retired));
        done.filter_map(|started| started.factors).for_each(|factors| factors.end_reads(hazards));
        self.retired = self.retired.max(end);
        true
    }
}

impl Executor<'_, '_> {
    /// Runs the warp's part of an instruction of its warpgroup.
    pub fn warpgroup(&mut self, instruction: &Instruction, operation: Warpgroup) -> LaneResult {
        let (kernel, block, warp) = (self.env.kernel, &mut *self.block, &mut *self.warp);
        let Some(group) = block.warpgroups.groups.get_mut(warp.index / WARPGROUP_WARPS) else {
            return Err((0, "it needs all 128 threads of a warpgroup".into()));
        };
        let member = &mut group.members[warp.index % WARPGROUP_WARPS];
        let (position, identity) = (member.position, std::ptr::from_ref(instruction).addr());
        member.position += 1;
        if position == group.retired + group.started.len() {
            group.started.push_back(Started { instruction: identity, line: instruction.line, factors: None });
        }
        let started = &mut group.started[position - group.retired];
        if started.instruction != identity {
            return Err((0, format!("another warp of its warpgroup went to line {} instead", started.line)));
        }

        match operation {
            Warpgroup::Fence => member.uses.fence(),
            Warpgroup::Commit => member.commits.push_back(position),
            Warpgroup::Wait(latest) => {
                if let Some(end) =
                    member.commits.drain(..member.commits.len().saturating_sub(latest)).next_back()
                {
                    member.uses.complete(end);
                    warp.hold = Some(Hold::Wgmma(end));
                }
            }
            Warpgroup::Mma(wgmma) => {
                member.uses.start(instruction, wgmma, position).map_err(|problem| (0, problem))?;
                let descriptors = wgmma.descriptors(instruction, kernel, warp)?;
                let factors = match &mut started.factors {
                    Some(factors) => factors,
                    none => none.insert(
                        SharedFactors::start_reads(wgmma, descriptors, &block.shared, &mut block.hazards)
                            .map_err(|problem| (0, problem))?,
                    ),
                };
                if factors.descriptors != descriptors {
                    return Err((0, "another warp of its warpgroup gave another descriptor".into()));
                }
                factors.multiply(wgmma, instruction, kernel, warp);
            }
            Warpgroup::SetRegisters { count, increases } => {
                let owned = std::mem::replace(&mut member.registers, count);
                if count != owned && (count > owned) != increases {
                    return Err((0, format!("the thread has {owned} registers")));
                }
                block.warpgroups.spare_registers += owned.saturating_sub(count);
                warp.hold = increases.then(|| Hold::Registers(count - owned));
            }
        }
        Ok(())
    }
}

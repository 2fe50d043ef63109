//! Inserts a barrier wherever one GPU thread's access could race with another's.
//!
//! The pass relies on two promises of the GPU lowering:
//!
//! * One thread, the leader, makes every scalar access. Which thread holds a lane depends only on the tile's shape.
//! * The lowering itself emits a barrier before each release, and after each acquire, wait, `Poll`, `Await` or `Drain`.
//!
//! Each barrier goes just before the access that needs it, which gives the fewest barriers in straight-line code.
//! A conflict between a loop and the code before it gets one barrier in front of the loop, not one in every round.

use std::collections::HashMap;

use super::Origins;
use super::footprint::Footprint;
use crate::ir::{Block, Effects, Inst, Kernel, Label, Op, Ordering, Region};

pub(super) fn run(mut kernel: Kernel) -> Kernel {
    Placer { origins: Origins::new(&kernel), ..Placer::default() }
        .block(&mut kernel.body, Accesses::default());
    kernel
}

/// Which threads touch which addresses in a set of accesses. It is a lattice from `Nobody` up to `Anybody`.
#[derive(Clone, Copy, Default, PartialEq)]
enum Owners {
    #[default]
    Nobody,
    Leader,
    /// Each thread touches the addresses of its own lanes.
    Lanes(Footprint),
    Anybody,
}

impl Owners {
    fn of(region: Option<Region>) -> Self {
        match region {
            None | Some(Region::Stage) => Self::Nobody,
            Some(Region::Access(access)) if access.lanes.is_some() => {
                Footprint::of(&access).map_or(Self::Anybody, Self::Lanes)
            }
            Some(Region::Access(_) | Region::Polled) => Self::Leader,
            Some(Region::Unknown) => Self::Anybody,
        }
    }

    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nobody, owners) | (owners, Self::Nobody) => owners,
            (Self::Leader, Self::Leader) => self,
            (Self::Lanes(a), Self::Lanes(b)) if a.coincides(b) => self,
            _ => Self::Anybody,
        }
    }

    /// Whether two different threads may touch one address.
    fn may_race(self, other: Self) -> bool {
        self != Self::Nobody && other != Self::Nobody && self.join(other) == Self::Anybody
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Accesses {
    reads: Owners,
    writes: Owners,
}

impl Accesses {
    /// The accesses of one operation. A fused group counts as a whole, because its own barriers may be skipped.
    /// A read of memory that the kernel never writes races with nothing, and is left out.
    fn of(op: &Op, origins: &Origins) -> Self {
        if let Op::Fused { body, .. } = op {
            return body.iter().fold(Self::default(), |all, inst| all.join(Self::of(&inst.op, origins)));
        }
        let Effects { reads, writes, .. } = op.effects();
        let reads =
            reads.filter(|it| !matches!(it, Region::Access(access) if origins.is_read_only(access.base)));
        Self { reads: Owners::of(reads), writes: Owners::of(writes) }
    }

    /// The accesses that `block` may make before its first barrier.
    fn at_start_of(block: &[Inst], origins: &Origins) -> Self {
        let mut all = Self::default();
        for Inst { op, .. } in block.iter().take_while(|inst| !begins_with_barrier(&inst.op)) {
            all = all.join(Self::of(op, origins));
            if op.label().is_some() {
                all = op
                    .blocks()
                    .into_iter()
                    .fold(all, |all, inner| all.join(Self::at_start_of(inner, origins)));
            } else if ends_with_barrier(op) {
                break;
            }
        }
        all
    }

    fn join(self, other: Self) -> Self {
        Self { reads: self.reads.join(other.reads), writes: self.writes.join(other.writes) }
    }

    fn conflict(self, other: Self) -> bool {
        self.writes.may_race(other.reads.join(other.writes)) || self.reads.may_race(other.writes)
    }

    /// These accesses as the next round of a loop sees them. There the same SSA value may be another address.
    fn in_next_round(self) -> Self {
        let blur = |owners| if let Owners::Lanes(_) = owners { Owners::Anybody } else { owners };
        Self { reads: blur(self.reads), writes: blur(self.writes) }
    }
}

fn begins_with_barrier(op: &Op) -> bool {
    op.effects().ordering.is_some_and(Ordering::releases)
}

fn ends_with_barrier(op: &Op) -> bool {
    op.effects().ordering.is_some_and(Ordering::acquires) || matches!(op, Op::Poll { .. })
}

/// For each label, the accesses that are pending at the branches to it.
#[derive(Default)]
struct Placer {
    origins: Origins,
    at_break: HashMap<Label, Accesses>,
    at_continue: HashMap<Label, Accesses>,
}

impl Placer {
    /// `pending` holds the accesses since the last barrier.
    fn block(&mut self, block: &mut Block, mut pending: Accesses) {
        for mut inst in std::mem::take(block) {
            let first = match &mut inst.op {
                Op::Loop { label, body, .. } => {
                    self.order_rounds(*label, body);
                    Accesses::at_start_of(body, &self.origins)
                }
                // A pipeline with a producer can hold no barrier, so nothing may be pending when it starts.
                Op::Pipeline { producer, .. } if !producer.is_empty() => {
                    Accesses { reads: Owners::Anybody, writes: Owners::Anybody }
                }
                op => Accesses::of(op, &self.origins),
            };
            if begins_with_barrier(&inst.op) {
                pending = Accesses::default();
            } else if pending.conflict(first) {
                block.push(Inst { op: Op::Barrier, results: Vec::new(), location: inst.location });
                pending = Accesses::default();
            }
            pending = self.step(&mut inst.op, pending);
            block.push(inst);
        }
    }

    /// Places the barriers inside `op`, and returns the accesses that are pending after it.
    fn step(&mut self, op: &mut Op, pending: Accesses) -> Accesses {
        if let Some(label) = op.label() {
            let carried = self.at_continue.get(&label).copied().unwrap_or_default();
            self.at_break.remove(&label);
            for inner in op.blocks_mut() {
                self.block(inner, pending.join(carried));
            }
            if let Some(recorded) = self.at_continue.get_mut(&label) {
                *recorded = carried;
            }
            return self.at_break.remove(&label).unwrap_or_default();
        }
        let record = |all: &mut Accesses, more| *all = all.join(more);
        match op {
            Op::Break { label, .. } => record(self.at_break.entry(*label).or_default(), pending),
            Op::Continue { label, .. } => {
                record(self.at_continue.entry(*label).or_default(), pending.in_next_round())
            }
            // An `Await` or a `Drain` comes before any later write, and has a barrier.
            Op::Fetch { .. } => return pending,
            _ => {}
        }
        if ends_with_barrier(op) {
            Accesses::default()
        } else {
            pending.join(Accesses::of(op, &self.origins))
        }
    }

    /// Places the barriers between the rounds of a loop, by iterating to a fixed point. It does so once for each loop,
    /// or nested loops would take exponential time.
    fn order_rounds(&mut self, label: Label, body: &mut Block) {
        if self.at_continue.contains_key(&label) {
            return;
        }
        loop {
            let carried = *self.at_continue.entry(label).or_default();
            self.block(body, carried);
            if self.at_continue[&label] == carried {
                return;
            }
        }
    }
}

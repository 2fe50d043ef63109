//! Places a barrier wherever one thread's access could overtake another's.
//!
//! It counts on this of the GPU lowering:
//!
//! * One thread makes every scalar access, and a lane's thread depends on the tile's shape alone.
//! * A barrier comes before whatever releases, and after whatever acquires, waits included.
//!
//! Each barrier goes as late as it can, just before the access that needs it, which gives the fewest on a straight
//! path. What came before a loop is settled in front of it, not in every round.

use std::collections::HashMap;

use super::footprint::{Footprint, Use, access_of};
use crate::ir::{Block, Inst, Kernel, Label, LocationId, Op};

pub(super) fn run(mut kernel: Kernel) -> Kernel {
    Placer::default().block(&mut kernel.body, Accesses::default());
    kernel
}

/// Which threads touch which addresses, in some set of accesses.
#[derive(Clone, Copy, Default, PartialEq)]
enum Owners {
    #[default]
    Nobody,
    /// The thread that makes scalar accesses.
    Leader,
    /// Each lane's thread, at that lane's place.
    Lanes(Footprint),
    Anybody,
}

impl Owners {
    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nobody, owners) | (owners, Self::Nobody) => owners,
            _ if self == other => self,
            _ => Self::Anybody,
        }
    }

    fn may_meet(self, other: Self) -> bool {
        self != Self::Nobody && other != Self::Nobody && self.join(other) == Self::Anybody
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Accesses {
    reads: Owners,
    writes: Owners,
}

impl Accesses {
    /// Those of one operation, or of a fused group, whose own barriers may be skipped.
    fn of(op: &Op) -> Self {
        match (op, access_of(op)) {
            (Op::Fused { body, .. }, _) => {
                body.iter().fold(Self::default(), |all, inst| all.join(Self::of(&inst.op)))
            }
            (Op::Wait { .. }, _) => Self { reads: Owners::Leader, ..Self::default() },
            (Op::Dot(dot), _) if dot.reads_memory() => Self { reads: Owners::Anybody, ..Self::default() },
            (_, Some((access, usage))) => {
                let owners = match access.lanes {
                    None => Owners::Leader,
                    Some(_) => Footprint::of(access).map_or(Owners::Anybody, Owners::Lanes),
                };
                match usage {
                    Use::Read => Self { reads: owners, ..Self::default() },
                    Use::Write => Self { writes: owners, ..Self::default() },
                }
            }
            _ => Self::default(),
        }
    }

    /// Those that `block` may make before its first barrier.
    fn at_start_of(block: &[Inst]) -> Self {
        let mut all = Self::default();
        for Inst { op, .. } in block.iter().take_while(|inst| !begins_with_barrier(&inst.op)) {
            all = all.join(Self::of(op));
            if op.label().is_some() {
                all = op.blocks().into_iter().fold(all, |all, inner| all.join(Self::at_start_of(inner)));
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
        self.writes.may_meet(other.reads.join(other.writes)) || self.reads.may_meet(other.writes)
    }

    /// As the next round of a loop sees them, where the same values may be other addresses.
    fn a_round_later(self) -> Self {
        let blur = |owners| if let Owners::Lanes(_) = owners { Owners::Anybody } else { owners };
        Self { reads: blur(self.reads), writes: blur(self.writes) }
    }
}

fn begins_with_barrier(op: &Op) -> bool {
    match op {
        Op::Atomic { ordering, .. } | Op::Fence { ordering, .. } => ordering.releases(),
        op => *op == Op::Barrier,
    }
}

fn ends_with_barrier(op: &Op) -> bool {
    match op {
        Op::Atomic { ordering, .. } | Op::Fence { ordering, .. } => ordering.acquires(),
        op => matches!(op, Op::Wait { .. }),
    }
}

/// For each label, the accesses since the last barrier on the branches to it.
#[derive(Default)]
struct Placer {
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
                    Accesses::at_start_of(body)
                }
                op => Accesses::of(op),
            };
            if begins_with_barrier(&inst.op) {
                pending = Accesses::default();
            } else if pending.conflict(first) {
                block.push(barrier(inst.location));
                pending = Accesses::default();
            }
            pending = self.step(&mut inst.op, pending);
            block.push(inst);
        }
    }

    /// Gives what is pending after `op`.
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
                record(self.at_continue.entry(*label).or_default(), pending.a_round_later())
            }
            _ => {}
        }
        if ends_with_barrier(op) { Accesses::default() } else { pending.join(Accesses::of(op)) }
    }

    /// Makes each round of a loop safe against those before it, the first time that the loop is met.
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

fn barrier(location: LocationId) -> Inst {
    Inst { op: Op::Barrier, results: Vec::new(), location }
}

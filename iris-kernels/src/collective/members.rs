//! A group as a kernel sees it, with the tile-level steps of the collectives.

use iris::kernel::record;
use iris::lang::Place;
use iris::lang::markers::Heap;
use iris::prelude::*;

use super::call::CallWord;
use super::channel::Channel;
use super::total::{Accumulation, finish, merge, total_of};
use super::{ReduceOp, Reducible};

/// A workspace starts with a table that has a row of this many words for each member: the member's rank, and then its
/// route in the current `all_to_all_v`.
pub(super) const TABLE_WORDS: usize = 8;

/// The ranks of a [`Group`](super::Group), inside a kernel. The host passes `&group`. A launch on another stream than
/// the group's is refused.
#[derive(Clone, Copy, Debug)]
pub struct Members {
    pub(super) workspace: Symmetric<u128>,
    pub(super) size: usize,
    pub(super) index: usize,
    pub(super) max_programs: usize,
    /// The bytes of data that one round carries to one peer.
    pub(super) capacity: usize,
    /// A grid has one program for every `1 << grain` bytes.
    pub(super) grain: u32,
}

record!([] Members { workspace, size, index, max_programs, capacity, grain });

#[iris_fn]
impl Members {
    /// The number of members.
    pub fn size(self) -> usize {
        self.size
    }

    /// This rank's index among the members.
    pub fn index(self) -> usize {
        self.index
    }

    /// The rank of the member at `index`. An index out of range faults.
    #[track_caller]
    pub fn rank(self, index: usize) -> Rank {
        assert!(index < self.size, "the group has no member at this index");
        Rank::new(self.table()[index * TABLE_WORDS] as usize)
    }

    /// Waits until the program with the same `program_id()` has come here on every member. Each of those programs then
    /// sees what the others, and all earlier launches on their streams, have written.
    ///
    /// All members need the same grid, of one axis and at most [`Group::max_programs`](super::Group::max_programs).
    #[track_caller]
    pub fn barrier(self) {
        let (programs, y, z) = program_counts();
        assert!(
            programs <= self.max_programs && y == 1 && z == 1,
            "`members.barrier()` needs a grid of one axis and at most `group.max_programs()`"
        );
        Channel::open(self).barrier(comptime!(CallWord::KERNEL_BARRIER.0) | programs as u64);
    }

    /// Reads `place` on every member and combines the tiles, in the order of the members, so that all get the same
    /// bits. The result is not rounded to `T` yet.
    #[track_caller]
    pub fn reduce<T: Reducible, const R: usize, const C: usize>(
        self,
        place: Place<Tile<T, R, C>, Heap>,
        #[comptime] op: ReduceOp,
    ) -> Tile<T::Accumulator, R, C> {
        let method = comptime!(Accumulation::new(op, T::DTYPE));
        let mut total = total_of(load(place.on(self.rank(0))), method);
        for member in 1..self.size {
            total = merge(total, total_of(load(place.on(self.rank(member))), method), method);
        }
        finish(total, self.size, method)
    }

    /// Writes `tile` to `place` on every member, this one included.
    #[track_caller]
    pub fn broadcast<T: Element, const R: usize, const C: usize>(
        self,
        place: Place<Tile<T, R, C>, Heap>,
        tile: Tile<T, R, C>,
    ) {
        for step in 0..self.size {
            store(place.on(self.rank(self.after(step))), tile);
        }
    }

    /// The payload that `member` sent in the group's latest [`agree_with_payload`](super::Group::agree_with_payload).
    #[track_caller]
    pub(crate) fn payload(self, member: usize) -> View<u64> {
        Channel::of_program(self, 0).payload(member)
    }

    /// The index of the member that comes `step` after this one, in a ring. `step` is at most the size.
    pub(super) fn after(self, step: usize) -> usize {
        let index = self.index + step;
        if index >= self.size { index - self.size } else { index }
    }

    pub(super) fn table(self) -> Symmetric<u64> {
        self.workspace.reinterpret::<u64>()
    }
}

//! A group as a kernel sees it, with the tile-level steps of the collectives.

use iris::kernel::record;
use iris::lang::Place;
use iris::lang::markers::Heap;
use iris::prelude::*;

use super::call::Call;
use super::channel::Channel;
use super::total::{Method, finish, merge, total_of};
use super::{ReduceOp, Reducible};

/// The words that a workspace starts with, for each member: its rank, and then its route in an `all_to_all_v`.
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
    /// The logarithm of the bytes that are worth a program of their own.
    pub(super) grain: u32,
}

record!([] Members { workspace, size, index, max_programs, capacity, grain });

#[iris_fn]
impl Members {
    /// How many there are.
    pub fn size(self) -> usize {
        self.size
    }

    /// This rank's place among them.
    pub fn index(self) -> usize {
        self.index
    }

    /// The rank of the member at this place. A place out of range faults.
    #[track_caller]
    pub fn rank(self, index: usize) -> Rank {
        assert!(index < self.size, "the group has no member at this index");
        Rank::new(self.table()[index * TABLE_WORDS] as usize)
    }

    /// Waits until the program with this one's `program_id()` has come here on every member. Each then sees what those
    /// programs, and all earlier launches on their streams, have written.
    ///
    /// All members need the same grid, of one axis and at most [`Group::max_programs`](super::Group::max_programs).
    #[track_caller]
    pub fn barrier(self) {
        let (programs, y, z) = program_counts();
        assert!(
            programs <= self.max_programs && y == 1 && z == 1,
            "`members.barrier()` needs a grid of one axis and at most `group.max_programs()`"
        );
        Channel::open(self).meet(comptime!(Call::KERNEL_BARRIER.0) | programs as u64);
    }

    /// Reads `place` on every member and combines the tiles, in the order of the members, so that all get the same
    /// bits. The result is not rounded to `T` yet.
    #[track_caller]
    pub fn reduce<T: Reducible, const R: usize, const C: usize>(
        self,
        place: Place<Tile<T, R, C>, Heap>,
        #[comptime] op: ReduceOp,
    ) -> Tile<T::Accumulator, R, C> {
        let method = comptime!(Method::new(op, T::SCALAR));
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

    /// What the member at this place told the others in the group's latest [`agree_and_tell`](super::Group::agree_and_tell).
    #[track_caller]
    pub(crate) fn told_by(self, member: usize) -> View<u64> {
        Channel::first(self).told(member)
    }

    /// The place of the member `step` after this one, in a ring. `step` is at most the size.
    pub(super) fn after(self, step: usize) -> usize {
        let place = self.index + step;
        if place >= self.size { place - self.size } else { place }
    }

    pub(super) fn table(self) -> Symmetric<u64> {
        self.workspace.reinterpret::<u64>()
    }
}

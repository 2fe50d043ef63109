//! A group as a kernel sees it, with the tile-level steps of the collectives.

use iris::kernel::record;
use iris::lang::Place;
use iris::lang::markers::Heap;
use iris::prelude::*;

use super::call::CallWord;
use super::channel::Channel;
use super::total::{Accumulation, finish, merge, total_of};
use super::{ReduceOp, Reducible};

/// See [`Hardware::has_links`](super::tuning::Hardware::has_links).
pub(super) const HAS_LINKS: u32 = 1 << 6;

/// The ranks of a [`Group`](super::Group), inside a kernel. The host passes `&group`. A launch on another stream than
/// the group's is refused.
#[derive(Clone, Copy, Debug)]
pub struct Members {
    pub(super) workspace: Symmetric<u128>,
    pub(super) size: usize,
    pub(super) index: usize,
    pub(super) max_programs: usize,
    /// The word of the workspace at which the staged data starts.
    pub(super) data_start: usize,
    /// The bytes of data that one round carries to one peer.
    pub(super) capacity: usize,
    /// The group's `Tuning::grain`, and [`HAS_LINKS`]. They share a field because a parameter has at most eight words.
    pub(super) tuning: u32,
}

record!([] Members { workspace, size, index, max_programs, data_start, capacity, tuning });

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
        Rank::new(self.words()[index] as usize)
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
        Channel::open(self, self.has_links())
            .barrier(comptime!(CallWord::KERNEL_BARRIER.0) | programs as u64);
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

    /// Writes `tile` into this member's block of `dst`, on every member.
    ///
    /// The rows of `dst` form one *block* for each member, and `row` counts from the start of a block. Lanes past the
    /// end of the block are not written. To use a view, pass `view.matrix(members.size(), count)` and tiles of one row.
    #[track_caller]
    pub fn all_gather<T: Element, const R: usize, const C: usize>(
        self,
        dst: SymmetricMatrix<T>,
        row: usize,
        col: usize,
        tile: Tile<T, R, C>,
    ) {
        self.broadcast(self.block(dst, self.index).tile::<R, C>(row, col), tile);
    }

    /// [`reduce`](Self::reduce) of one tile in this member's [block](Self::all_gather) of `src`.
    #[track_caller]
    pub fn reduce_scatter<T: Reducible, const R: usize, const C: usize>(
        self,
        src: SymmetricMatrix<T>,
        row: usize,
        col: usize,
        #[comptime] op: ReduceOp,
    ) -> Tile<T::Accumulator, R, C> {
        self.reduce(self.block(src, self.index).tile::<R, C>(row, col), op)
    }

    /// For each member `i`, copies one tile of [block](Self::all_gather) `i` of `src` into this member's block of `dst`
    /// on member `i`. The two matrices have one shape, and must not overlap.
    #[track_caller]
    pub fn all_to_all<T: Element, const R: usize, const C: usize>(
        self,
        src: Matrix<T>,
        dst: SymmetricMatrix<T>,
        row: usize,
        col: usize,
    ) {
        assert!(src.rows() == dst.rows() && src.cols() == dst.cols(), "the two matrices must have one shape");
        let place = self.block(dst, self.index).tile::<R, C>(row, col);
        for step in 0..self.size {
            let member = self.after(step);
            store(place.on(self.rank(member)), load(self.block(src, member).tile::<R, C>(row, col)));
        }
    }

    #[track_caller]
    fn block<T: Element, Home: Copy>(self, matrix: Matrix<T, Home>, member: usize) -> Matrix<T, Home> {
        let rows = matrix.rows() / self.size;
        assert!(rows * self.size == matrix.rows(), "the matrix must have as many rows for each member");
        matrix.block(member * rows..(member + 1) * rows, 0..matrix.cols())
    }

    /// The payload that `member` sent in the group's latest [`agree_with_payload`](super::Group::agree_with_payload).
    #[track_caller]
    pub(crate) fn payload(self, member: usize) -> View<u64> {
        Channel::of_program(self, 0, false).payload(member)
    }

    /// The index of the member that comes `step` after this one, in a ring. `step` is at most the size.
    pub(super) fn after(self, step: usize) -> usize {
        let index = self.index + step;
        if index >= self.size { index - self.size } else { index }
    }

    /// A grid has one program for every `1 << grain` bytes.
    pub(super) fn grain(self) -> u32 {
        self.tuning % HAS_LINKS
    }

    pub(super) fn has_links(self) -> bool {
        self.tuning & HAS_LINKS != 0
    }

    pub(super) fn words(self) -> Symmetric<u64> {
        self.workspace.reinterpret::<u64>()
    }
}

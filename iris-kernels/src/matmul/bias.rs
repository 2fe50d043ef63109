//! The bias of a product that members make together, which only some of them may have.
//!
//! In the agreement that starts the call, each member tells the others where its bias is. Kernels read it there.

use iris::lang::{Description, fault_if};
use iris::prelude::*;

use super::tiles::bias_at;
use crate::collective::Members;

/// What a member with no bias tells the others.
const NO_BIAS: u64 = u64::MAX;

const DIFFERENT_BIASES: Description = Description {
    name: "biases differ",
    describe: |[rank, column]| {
        format!(
            "ranks disagree: in column {column}, rank {rank} has another `bias` than an earlier member; a sum gets its \
             bias once, so give the same on all members, or `None` or zeros on all but one"
        )
    },
};

/// What this member tells the others: the offset of `bias` in the heap, in elements. An empty one is none.
pub(super) fn offset_of<U: Factor>(bias: &Buffer<U>) -> u64 {
    if bias.is_empty() { NO_BIAS } else { bias.heap_offset() / size_of::<U>() as u64 }
}

/// The biases of all members, each of `len` elements.
#[derive(Clone, Copy)]
pub(super) struct Biases<U> {
    members: Members,
    heap: Symmetric<U>,
    len: usize,
}

#[iris_fn]
pub(super) fn biases<U: Factor>(members: Members, heap: Symmetric<u128>, len: usize) -> Biases<U> {
    Biases { members, heap: heap.reinterpret::<U>(), len }
}

#[iris_fn]
impl<U: Factor> Biases<U> {
    /// That of one member. It is empty if the member has none.
    pub fn of(self, member: usize) -> View<U> {
        let offset = self.members.told_by(member);
        let (start, len) = if offset == NO_BIAS { (0, 0) } else { (offset as usize, self.len) };
        self.heap.on(self.members.rank(member)).slice(start..start + len)
    }

    /// Whether any member has one.
    pub fn exist(self) -> bool {
        let mut exist = false;
        for member in 0..self.members.size() {
            exist |= self.members.told_by(member) != NO_BIAS;
        }
        exist
    }

    /// What a sum adds to its tile at column `col`: in each column, the value that is not zero. It faults if members have
    /// two such values.
    pub fn of_sum<const N: usize>(self, col: usize) -> Tile<f32, N> {
        let mut found = Tile::<f32, N>::splat(0.0);
        for member in 0..self.members.size() {
            let bias = self.of(member);
            if !bias.is_empty() {
                let given = bias_at::<U, N>(bias, col);
                let are_nans = given.ne(given) & found.ne(found);
                let differs = given.ne(0.0) & found.ne(0.0) & given.ne(found) & !are_nans;
                let lane = select(differs, iota::<u32, N>(), u32::MAX).reduce(Reduction::Min);
                let (rank, column) = (self.members.rank(member).index() as u64, col as u64 + lane as u64);
                fault_if(lane != u32::MAX, rank, column, DIFFERENT_BIASES);
                found = select(found.eq(0.0), given, found);
            }
        }
        found
    }
}

//! The bias of a product that members make together, which only some of them may have.
//!
//! In the agreement that starts the call, each member's payload gives the offset, length and type of its bias. Kernels then
//! read the bias remotely.

use iris::lang::{Description, fault_if};
use iris::prelude::*;

use super::Style;
use super::tiles::bias_at;
use crate::collective::Members;

/// The offset that a member with no bias sends.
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

const AMBIGUOUS_BIAS: Description = Description {
    name: "biases differ",
    describe: |[rank, column]| {
        format!(
            "ranks disagree: a member gives `None` for `bias`, but in column {column} rank {rank} has another than an \
             earlier member, so there is no one bias to take; give each member its own, or zeros for none"
        )
    },
};

const MISMATCHED_BIAS: Description = Description {
    name: "bias does not fit",
    describe: |[rank, columns]| {
        format!(
            "ranks disagree: a member with {columns} columns gives `None` for `bias`, and cannot take that of rank \
             {rank}, which has another length or type; give each member its own, or zeros for none"
        )
    },
};

/// This member's payload: the offset of `bias` in the heap, in elements, and its length and type. Empty means no bias.
pub(super) fn bias_payload<U: Factor>(bias: &Buffer<U>) -> [u64; 2] {
    let offset = if bias.is_empty() { NO_BIAS } else { bias.heap_offset() / size_of::<U>() as u64 };
    [offset, len_and_type::<U>(bias.len())]
}

#[iris_fn]
fn len_and_type<U: Factor>(len: usize) -> u64 {
    (len as u64) << 8 | comptime!(U::DTYPE as u64)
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
    /// The bias of `member`. It is empty if the member has none.
    fn of(self, member: usize) -> View<U> {
        let offset = self.members.payload(member)[0];
        let (start, len) = if offset == NO_BIAS { (0, 0) } else { (offset as usize, self.len) };
        self.heap.on(self.members.rank(member)).slice(start..start + len)
    }

    /// Whether any member has a bias.
    pub fn any(self) -> bool {
        let mut found = false;
        for member in 0..self.members.size() {
            found |= self.members.payload(member)[0] != NO_BIAS;
        }
        found
    }

    /// The bias that a sum adds to its tile at column `col`: in each column, the members' one value that is not zero.
    /// It faults if they have two different such values.
    pub fn for_sum<const N: usize>(self, col: usize) -> Tile<f32, N> {
        let mut found = Tile::<f32, N>::splat(0.0);
        for member in 0..self.members.size() {
            let bias = self.of(member);
            if !bias.is_empty() {
                let given = bias_at::<U, N>(bias, col);
                let are_nans = given.ne(given) & found.ne(found);
                let differs = given.ne(0.0) & found.ne(0.0) & given.ne(found) & !are_nans;
                let lane = first_lane(differs);
                fault_if(lane != u32::MAX, self.rank(member), col as u64 + lane as u64, DIFFERENT_BIASES);
                found = select(found.eq(0.0), given, found);
            }
        }
        found
    }

    /// The bias that a gather adds to its tile at column `col`: this member's `own`, or else the other members'. It
    /// faults if theirs differ within the tile, or have another length or type.
    pub fn for_gather<const N: usize>(self, own: View<U>, col: usize, #[comptime] style: Style) -> View<U> {
        let mut found = own;
        if !style.has_bias {
            for member in 0..self.members.size() {
                let payload = self.members.payload(member);
                let fits = payload[1] == len_and_type::<U>(self.len);
                fault_if(payload[0] != NO_BIAS && !fits, self.rank(member), self.len as u64, MISMATCHED_BIAS);
                if payload[0] != NO_BIAS && fits {
                    let bias = self.of(member);
                    if !found.is_empty() {
                        let (given, earlier) = (bias_at::<U, N>(bias, col), bias_at::<U, N>(found, col));
                        let lane = first_lane(given.ne(earlier) & !(given.ne(given) & earlier.ne(earlier)));
                        fault_if(
                            lane != u32::MAX,
                            self.rank(member),
                            col as u64 + lane as u64,
                            AMBIGUOUS_BIAS,
                        );
                    }
                    found = bias;
                }
            }
        }
        found
    }

    fn rank(self, member: usize) -> u64 {
        self.members.rank(member).index() as u64
    }
}

/// The first lane that is set, or `u32::MAX`.
#[iris_fn]
fn first_lane<const N: usize>(lanes: Tile<bool, N>) -> u32 {
    select(lanes, iota::<u32, N>(), u32::MAX).reduce(Reduction::Min)
}

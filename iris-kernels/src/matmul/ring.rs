//! The products that are summed over a group.
//!
//! Each tile of the result has an owner. Its partial sum starts at the member after the owner and goes once round the ring
//! of members, each of which adds its own product. The members all work on different tiles at once. Each computes its
//! product before it waits for the partial sum, which was sent a whole batch of tiles earlier, so a member that is slow
//! for a moment does not delay the others.
//!
//! A program communicates only with the program of the same number on its two neighbours. It reuses a fixed set of slots,
//! so the workspace does not grow with the matrices or with the group.

use iris::kernel::record;
use iris::prelude::*;

use super::bias::biases;
use super::shallow::have_all_posted;
use super::tiles::{corner, product, share, write_result};
use super::{Split, Style};
use crate::collective::Members;

/// The slots of each program, for each tile of a batch.
pub(super) const SLOTS: usize = 2;

/// The signals of each program: [`FILLED`] and [`EMPTIED`].
pub(super) const SIGNALS: usize = 2;

/// Counts the partial sums that the previous member has written to this member's slots.
const FILLED: usize = 0;
/// Counts the slots that the next member has finished reading.
const EMPTIED: usize = 1;

/// A [`MatmulWorkspace`](super::MatmulWorkspace) in a kernel. Between launches, all its signals are zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ring {
    pub slots: Symmetric<f32>,
    pub signals: Signals,
    /// How many tiles a program takes through one step of the ring before it starts the next step.
    pub batch: usize,
    /// For a shallow product: the posted copies of `a` and `b`, and the number of columns of that `a`.
    pub factors: Symmetric<f32>,
    pub depth: Symmetric<usize>,
}

record!([] Ring { slots, signals, batch, factors, depth });

/// Leaves the sum in every member's `out`.
#[iris_kernel]
pub(crate) fn matmul_all_reduce<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    ring: Ring,
    a: Matrix<T>,
    b: Matrix<T>,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    #[comptime] style: Style,
) {
    ring_sum::<T, U, M, N, K>(members, ring, a, b, heap, out, None, style);
}

/// Leaves each member's share of the sum in its `out`.
#[iris_kernel]
#[allow(clippy::too_many_arguments)]
pub(crate) fn matmul_reduce_scatter<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    ring: Ring,
    a: Matrix<T>,
    b: Matrix<T>,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    #[comptime] split: Split,
    #[comptime] style: Style,
) {
    ring_sum::<T, U, M, N, K>(members, ring, a, b, heap, out, comptime!(Some(split)), style);
}

/// With a `split`, each member owns the tiles of its share, and keeps their sums. With none, each owns a run of the
/// whole result's tiles, and writes their sums to all members. Tiles then stay whole, however few rows there are.
#[iris_fn]
#[allow(clippy::too_many_arguments)]
fn ring_sum<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    ring: Ring,
    a: Matrix<T>,
    b: Matrix<T>,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    #[comptime] split: Option<Split>,
    #[comptime] style: Style,
) {
    if style.has_posted && have_all_posted(members, ring) {
        return;
    }
    let (size, mut sent, mut taken) = (members.size(), 0, 0);
    let biases = biases::<U>(members, heap, b.cols());
    let has_bias = biases.any();
    let left = if comptime!(split == Some(Split::Columns)) {
        share(b.cols(), size, members.index()).start
    } else {
        0
    };
    let tiles = out.rows().div_ceil(M) * out.cols().div_ceil(N);
    let owned = if comptime!(split.is_some()) { tiles } else { tiles.div_ceil(size) };
    let reach = program_count() * ring.batch;
    for first in (program_id()..owned).step_by(reach) {
        for step in 0..size {
            let owner = owner(members, step);
            let (a, b) = factors_of_share(a, b, size, owner, split);
            for tile in (first..owned.min(first + reach)).step_by(program_count()) {
                let number = if comptime!(split.is_some()) { tile } else { owner * owned + tile };
                let (row, col) = corner::<M, N>(number, out.rows(), out.cols(), style);
                let (own, extent) = own_part::<T, M, N, K>(a, b, row, col);
                if step + 1 < size {
                    let slot = ring.next_members_slot::<M, N>(members, extent, sent);
                    let place = slot.tile::<M, N>(0, 0).cache(StoreCache::WriteBack);
                    if step == 0 {
                        store(place, own);
                    } else {
                        store(place, own + ring.take(extent, taken));
                    }
                    ring.send(members);
                    sent += 1;
                } else if has_bias {
                    let bias = biases.for_sum::<N>(left + col).broadcast_rows::<M>();
                    let sum = own + ring.take(extent, taken) + bias;
                    write_result::<U, M, N>(members, out, (row, col), sum, comptime!(split.is_none()), style);
                } else {
                    // With a branch of its own, the addition and the store are fused into one loop.
                    let sum = own + ring.take(extent, taken);
                    write_result::<U, M, N>(members, out, (row, col), sum, comptime!(split.is_none()), style);
                }
                if step > 0 {
                    ring.release(members);
                    taken += 1;
                }
            }
        }
    }
    ring.drain(sent);
    // Peers may still be reading this member's bias. An all-reduce needs no wait here, as a barrier follows it.
    if comptime!(split.is_some()) && has_bias {
        ring.wait_for_all(members);
    }
}

/// The member whose tiles this member works on at `step` of a batch. At the last step that is this member itself.
#[iris_fn]
fn owner(members: Members, step: usize) -> usize {
    (members.index() + members.size() - 1 - step) % members.size()
}

#[iris_fn]
fn next(members: Members) -> Rank {
    members.rank((members.index() + 1) % members.size())
}

/// The parts of `a` and `b` whose product holds the tiles of member `index`.
#[iris_fn]
fn factors_of_share<T: Factor>(
    a: Matrix<T>,
    b: Matrix<T>,
    size: usize,
    index: usize,
    #[comptime] split: Option<Split>,
) -> (Matrix<T>, Matrix<T>) {
    match split {
        None => (a, b),
        Some(Split::Rows) => (a.block(share(a.rows(), size, index), 0..a.cols()), b),
        Some(Split::Columns) => (a, b.block(0..b.rows(), share(b.cols(), size, index))),
    }
}

/// A tile of this member's product, and how many of its rows and columns are inside the product.
#[iris_fn]
fn own_part<T: Factor, const M: usize, const N: usize, const K: usize>(
    a: Matrix<T>,
    b: Matrix<T>,
    row: usize,
    col: usize,
) -> (Tile<f32, M, N>, (usize, usize)) {
    let (rows, cols) = (a.rows().saturating_sub(row).min(M), b.cols().saturating_sub(col).min(N));
    // If the tiles do not divide evenly among the members, some lie outside the product.
    let depth = if rows * cols == 0 { 0 } else { a.cols() };
    (product::<T, M, N, K>(a.block(0..a.rows(), 0..depth), b, row, col), (rows, cols))
}

/// A program numbers its partial sums from zero. Every member sends as many as it receives.
#[iris_fn]
impl Ring {
    /// Waits until the next member's slot for sum `number` is free, and returns it. [`send`](Self::send) must follow.
    fn next_members_slot<const M: usize, const N: usize>(
        self,
        members: Members,
        extent: (usize, usize),
        number: usize,
    ) -> Matrix<f32> {
        if number >= SLOTS * self.batch {
            wait(self.signal(EMPTIED), 1);
        }
        self.slot::<M, N>(extent, number).on(next(members))
    }

    /// Tells the next member that its slot is filled.
    fn send(self, members: Members) {
        signal_add(self.signal(FILLED), 1, next(members));
    }

    /// Waits for sum `number` from the previous member, and loads it. [`release`](Self::release) must follow.
    fn take<const M: usize, const N: usize>(self, extent: (usize, usize), number: usize) -> Tile<f32, M, N> {
        wait(self.signal(FILLED), 1);
        load(self.slot::<M, N>(extent, number).tile(0, 0).cache(LoadCache::Streaming))
    }

    /// Lets the previous member write again to the slot that [`take`](Self::take) has read.
    fn release(self, members: Members) {
        signal_add(self.signal(EMPTIED), 1, members.rank(owner(members, 0)));
    }

    /// Waits until the next member has taken all `count` sums, which leaves the signals at zero.
    fn drain(self, count: usize) {
        wait(self.signal(EMPTIED), count.min(SLOTS * self.batch) as u64);
    }

    /// Passes a signal round the ring, and so waits until this program has come here on every member.
    fn wait_for_all(self, members: Members) {
        for _ in 1..members.size() {
            self.send(members);
            wait(self.signal(FILLED), 1);
        }
    }

    fn slot<const M: usize, const N: usize>(
        self,
        extent: (usize, usize),
        number: usize,
    ) -> SymmetricMatrix<f32> {
        let ((rows, cols), slots) = (extent, SLOTS * self.batch);
        let start = (program_id() * slots + number % slots) * M * N;
        self.slots.slice(start..start + M * N).matrix(M, N).block(0..rows, 0..cols)
    }

    fn signal(self, which: usize) -> Signal {
        self.signals.at(program_id() * SIGNALS + which)
    }
}

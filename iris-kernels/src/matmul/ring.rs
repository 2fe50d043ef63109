//! The products that are summed over a group.
//!
//! Each tile of the result has an owner. Its sum starts at the member after the owner and goes once round the ring
//! of members, each of which adds its own product. All members are at work on different tiles at once, and a member
//! computes its product before it waits for the sum so far, which was sent a whole batch of tiles earlier. So a
//! member that is slow for a moment holds no other up.
//!
//! A program talks only to the program of the same number on its two neighbours. Its sums go through its slots in
//! turn, so the workspace does not grow with the matrices or with the group.

use iris::kernel::record;
use iris::prelude::*;

use super::bias::biases;
use super::shallow::have_all_posted;
use super::tiles::{corner, deliver, product, share};
use super::{Split, Style};
use crate::collective::Members;

/// The slots of each program, for each tile of a batch.
pub(super) const SLOTS: usize = 2;

/// The signals of each program: [`FILLED`] and [`EMPTIED`].
pub(super) const SIGNALS: usize = 2;

/// Counts the sums that the member before has left here.
const FILLED: usize = 0;
/// Counts the sums that the member after has finished with.
const EMPTIED: usize = 1;

/// A [`MatmulWorkspace`](super::MatmulWorkspace) in a kernel. Between launches, all its signals are zero.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ring {
    pub slots: Symmetric<f32>,
    pub signals: Signals,
    /// How many tiles a program takes through one step before it starts the next.
    pub batch: usize,
    /// The copies of `a` and `b` that a shallow product posts, and the columns of that `a`.
    pub factors: Symmetric<f32>,
    pub depth: Symmetric<usize>,
}

record!([] Ring { slots, signals, batch, factors, depth });

/// Leaves the sum in every member's `out`.
#[iris_kernel]
pub(super) fn matmul_all_reduce<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    ring: Ring,
    a: Matrix<T>,
    b: Matrix<T>,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    #[comptime] style: Style,
) {
    go_round::<T, U, M, N, K>(members, ring, a, b, heap, out, None, style);
}

/// Leaves each member's share of the sum in its `out`.
#[iris_kernel]
#[allow(clippy::too_many_arguments)]
pub(super) fn matmul_reduce_scatter<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    ring: Ring,
    a: Matrix<T>,
    b: Matrix<T>,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    #[comptime] split: Split,
    #[comptime] style: Style,
) {
    go_round::<T, U, M, N, K>(members, ring, a, b, heap, out, comptime!(Some(split)), style);
}

/// With a `split`, a member owns the tiles of its share and keeps their sums. With none it owns a run of the whole
/// result's tiles, which keeps them whole however few the rows, and sends their sums to all.
#[iris_fn]
#[allow(clippy::too_many_arguments)]
fn go_round<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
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
    let has_bias = biases.exist();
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
                    let slot = ring.room_on_next::<M, N>(members, extent, sent);
                    let place = slot.tile::<M, N>(0, 0).cache(StoreCache::WriteBack);
                    if step == 0 {
                        store(place, own);
                    } else {
                        store(place, own + ring.take(extent, taken));
                    }
                    ring.send(members);
                    sent += 1;
                } else if has_bias {
                    let bias = biases.of_sum::<N>(left + col).broadcast_rows::<M>();
                    let sum = own + ring.take(extent, taken) + bias;
                    deliver::<U, M, N>(members, out, (row, col), sum, comptime!(split.is_none()), style);
                } else {
                    // A branch of its own, so that the sum is made and stored in one pass.
                    let sum = own + ring.take(extent, taken);
                    deliver::<U, M, N>(members, out, (row, col), sum, comptime!(split.is_none()), style);
                }
                if step > 0 {
                    ring.release(members);
                    taken += 1;
                }
            }
        }
    }
    ring.drain(sent);
    // An all-reduce ends with a barrier of its own.
    if comptime!(split.is_some()) && has_bias {
        ring.wait_for_all(members);
    }
}

/// The member whose tiles this one works on at `step` of a batch. At the last step it is this one.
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
    // Where the members do not divide the tiles, some turns carry nothing.
    let depth = if rows * cols == 0 { 0 } else { a.cols() };
    (product::<T, M, N, K>(a.block(0..a.rows(), 0..depth), b, row, col), (rows, cols))
}

/// A program's sums are numbered from zero by their `turn`, and every member sends as many as it receives.
#[iris_fn]
impl Ring {
    /// The next member's slot for the sum of this `turn`, once it is free. [`send`](Self::send) must follow.
    fn room_on_next<const M: usize, const N: usize>(
        self,
        members: Members,
        extent: (usize, usize),
        turn: usize,
    ) -> Matrix<f32> {
        if turn >= SLOTS * self.batch {
            wait(self.signal(EMPTIED), 1);
        }
        self.slot::<M, N>(extent, turn).on(next(members))
    }

    /// Tells the next member that its slot is filled.
    fn send(self, members: Members) {
        signal_add(self.signal(FILLED), 1, next(members));
    }

    /// Waits for the sum of this `turn` from the member before. [`release`](Self::release) must follow.
    fn take<const M: usize, const N: usize>(self, extent: (usize, usize), turn: usize) -> Tile<f32, M, N> {
        wait(self.signal(FILLED), 1);
        load(self.slot::<M, N>(extent, turn).tile(0, 0).cache(LoadCache::Streaming))
    }

    /// Lets the member before write again to the slot that was taken from.
    fn release(self, members: Members) {
        signal_add(self.signal(EMPTIED), 1, members.rank(owner(members, 0)));
    }

    /// Waits until the last of `turns` sums have been taken, which leaves the signals at zero.
    fn drain(self, turns: usize) {
        wait(self.signal(EMPTIED), turns.min(SLOTS * self.batch) as u64);
    }

    /// Waits until this program has come here on every member, and so has finished reading the others' biases.
    fn wait_for_all(self, members: Members) {
        for _ in 1..members.size() {
            self.send(members);
            wait(self.signal(FILLED), 1);
        }
    }

    fn slot<const M: usize, const N: usize>(
        self,
        extent: (usize, usize),
        turn: usize,
    ) -> SymmetricMatrix<f32> {
        let ((rows, cols), count) = (extent, SLOTS * self.batch);
        let start = (program_id() * count + turn % count) * M * N;
        self.slots.slice(start..start + M * N).matrix(M, N).block(0..rows, 0..cols)
    }

    fn signal(self, which: usize) -> Signal {
        self.signals.at(program_id() * SIGNALS + which)
    }
}

//! The sums of shallow products, whose factors are far smaller than the result.
//!
//! There it costs less to move the factors than the partial sums. Each member posts a copy of its `a` and `b` in the
//! workspace, and each computes its share of the result from all of them: the same arithmetic in all.
//!
//! Members may differ in depth, so no host knows whether all have posted. Kernels look: if so the one here runs, and
//! if not the ring's.

use iris::Result;
use iris::prelude::*;

use super::bias::biases;
use super::operands::size;
use super::ring::Ring;
use super::tiles::{add_product, corner, deliver};
use super::tiling::{Tiling, with_tile};
use super::{MatmulWorkspace, Style};
use crate::collective::{Group, Members};

/// Factors are posted if the result has this many times as many elements.
const SAVING: usize = 4;

/// The depth of a member that has not posted its factors.
const NOT_POSTED: usize = usize::MAX;

/// The tiles in which factors are copied. Long rows let the hardware prefetch.
const ROWS: usize = 8;
const COLS: usize = 1024;

/// Where a member stands in one call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Posting {
    /// The result is too small for any member to post.
    Nobody,
    Declined,
    Posted,
}

/// Posts this member's factors, or that it will not. Unless nobody does, the members must meet before any reads them,
/// and again before the next call.
#[track_caller]
pub(super) fn post<T: Factor>(
    stream: &Stream,
    workspace: &MatmulWorkspace,
    a: &Buffer<T>,
    b: &Buffer<T>,
) -> Result<Posting> {
    let ([rows, depth], [_, cols]) = (size(a), size(b));
    let room = (rows.saturating_mul(cols) / SAVING).min(workspace.factor_bytes() / size_of::<T>());
    let deepest = room.checked_div(rows.saturating_add(cols)).unwrap_or(0);
    if deepest == 0 {
        return Ok(Posting::Nobody);
    }
    if depth > deepest {
        return post_depth::launch(stream, 1, workspace, NOT_POSTED).map(|()| Posting::Declined);
    }
    for (factor, start) in [(a, 0), (b, a.len())] {
        let [rows, cols] = size(factor);
        post_factor::launch::<T>(
            stream,
            rows.div_ceil(ROWS) * cols.div_ceil(COLS),
            workspace,
            factor,
            start,
        )?;
    }
    post_depth::launch(stream, 1, workspace, depth).map(|()| Posting::Posted)
}

/// The part of a sum that one member computes.
pub(super) struct Part<'a, U> {
    /// The size of the sum.
    pub whole: [usize; 2],
    /// The row and the column at which `out` starts in it.
    pub start: [usize; 2],
    pub out: &'a Buffer<U>,
    pub is_for_all: bool,
}

impl<U: Factor> Part<'_, U> {
    /// Queues the kernel that computes it, if all members turn out to have posted.
    #[track_caller]
    pub fn sum<T: Factor>(
        &self,
        group: &Group,
        workspace: &MatmulWorkspace,
        tiling: Tiling,
        style: Style,
    ) -> Result<()> {
        let Self { whole: [rows, cols], start: [top, left], out, is_for_all } = *self;
        with_tile!(on_host tiling, {
            let (stream, grid) = (group.stream(), size(out)[0].div_ceil(M) * size(out)[1].div_ceil(N));
            sum_of_posted::launch::<T, U, M, N, K>(
                stream, grid, group, workspace, rows, cols, top, left, group.heap(), out, is_for_all, style,
            )
        })
    }
}

#[iris_kernel]
pub(super) fn post_depth(ring: Ring, depth: usize) {
    store(ring.depth.at(0), depth);
}

/// Copies `factor` to the workspace from element `start` on, with no gaps between its rows.
#[iris_kernel]
pub(super) fn post_factor<T: Factor>(ring: Ring, factor: Matrix<T>, start: usize) {
    let across = factor.cols().div_ceil(COLS);
    let (row, col) = (program_id() / across * ROWS, program_id() % across * COLS);
    let posted = posted_matrix::<T>(ring, start, factor.rows(), factor.cols());
    copy(
        factor.tile::<ROWS, COLS>(row, col),
        posted.tile::<ROWS, COLS>(row, col).cache(StoreCache::WriteBack),
    );
}

/// Each program computes one tile of `out`, which starts at `top` and `left` of a sum of `rows` and `cols`.
#[iris_kernel]
#[allow(clippy::too_many_arguments)]
pub(super) fn sum_of_posted<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    ring: Ring,
    rows: usize,
    cols: usize,
    top: usize,
    left: usize,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    is_for_all: bool,
    #[comptime] style: Style,
) {
    if !have_all_posted(members, ring) {
        return;
    }
    let (row, col) = corner::<M, N>(program_id(), out.rows(), out.cols(), style);
    let mut sum = Tile::<f32, M, N>::splat(0.0);
    for member in 0..members.size() {
        let peer = members.rank(member);
        let depth = load(ring.depth.at(0).on(peer));
        let a = posted_matrix::<T>(ring, 0, rows, depth).on(peer).block(top..top + out.rows(), 0..depth);
        let b = posted_matrix::<T>(ring, rows * depth, depth, cols)
            .on(peer)
            .block(0..depth, left..left + out.cols());
        sum = add_product::<T, M, N, K>(sum, a, b, row, col);
    }
    let biases = biases::<U>(members, heap, cols);
    if biases.exist() {
        sum += biases.of_sum::<N>(left + col).broadcast_rows::<M>();
    }
    deliver::<U, M, N>(members, out, (row, col), sum, is_for_all, style);
}

#[iris_fn]
pub(super) fn have_all_posted(members: Members, ring: Ring) -> bool {
    for member in 0..members.size() {
        if load(ring.depth.at(0).on(members.rank(member))) == NOT_POSTED {
            return false;
        }
    }
    true
}

#[iris_fn]
fn posted_matrix<T: Factor>(ring: Ring, start: usize, rows: usize, cols: usize) -> SymmetricMatrix<T> {
    ring.factors.reinterpret::<T>().slice(start..start + rows * cols).matrix(rows, cols)
}

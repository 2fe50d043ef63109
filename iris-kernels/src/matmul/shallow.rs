//! Sums of *shallow* products, whose depth is so small that the factors are far smaller than the result.
//!
//! For those it is cheaper to move the factors than the partial sums. Each member *posts* a copy of its `a` and `b` in the
//! workspace, and computes its share of the result from all members' factors. The total arithmetic stays the same.
//!
//! Members may differ in depth, so no host knows whether all of them have posted. A member that has posted launches both
//! [`sum_of_posted()`] and the kernel that sends partial sums. Each reads the members' depths, and exactly one of them does the work.

use iris::Result;
use iris::prelude::*;

use super::bias::biases;
use super::inbox::Workspace;
use super::operands::size;
use super::tiles::{add_product, corner, write_result};
use super::{MatmulWorkspace, Style};
use crate::collective::Members;

/// A member posts its factors if the result has at least this many times as many elements.
const SAVING: usize = 4;

/// The depth of a member that has not posted its factors.
const NOT_POSTED: usize = usize::MAX;

/// The tiles in which factors are copied. Long rows let the hardware prefetch.
const ROWS: usize = 8;
const COLS: usize = 1024;

/// Whether this member has posted its factors for one call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Posting {
    /// The result is too small for any member to post.
    Nobody,
    /// This member's factors are too deep, but other members may have posted.
    Declined,
    Posted,
}

/// Posts this member's factors, or else [`NOT_POSTED`]. Unless it returns [`Posting::Nobody`], the members need a
/// barrier before any of them reads the posts, and another before the next call.
#[track_caller]
pub(super) fn post<T: Factor>(
    stream: &Stream,
    workspace: &MatmulWorkspace,
    a: &Buffer<T>,
    b: &Buffer<T>,
) -> Result<Posting> {
    let ([rows, depth], [_, cols]) = (size(a), size(b));
    let room =
        (rows.saturating_mul(cols) / SAVING).min(workspace.factors.len() * size_of::<f32>() / size_of::<T>());
    let deepest = room.checked_div(rows.saturating_add(cols)).unwrap_or(0);
    if deepest == 0 {
        return Ok(Posting::Nobody);
    }
    if depth > deepest {
        return post_depth::launch(stream, 1, workspace, NOT_POSTED).map(|()| Posting::Declined);
    }
    for (factor, start) in [(a, 0), (b, a.len())] {
        let grid = size(factor)[0].div_ceil(ROWS) * size(factor)[1].div_ceil(COLS);
        post_factor::launch::<T>(stream, grid, workspace, factor, start)?;
    }
    post_depth::launch(stream, 1, workspace, depth).map(|()| Posting::Posted)
}

#[iris_kernel]
pub(crate) fn post_depth(workspace: Workspace, depth: usize) {
    store(workspace.depth.at(0), depth);
}

/// Copies `factor` to the workspace from element `start` on, with no gaps between its rows.
#[iris_kernel]
pub(crate) fn post_factor<T: Factor>(workspace: Workspace, factor: Matrix<T>, start: usize) {
    let across = factor.cols().div_ceil(COLS);
    let (row, col) = (program_id() / across * ROWS, program_id() % across * COLS);
    let posted = posted_matrix::<T>(workspace, start, factor.rows(), factor.cols());
    copy(
        factor.tile::<ROWS, COLS>(row, col),
        posted.tile::<ROWS, COLS>(row, col).cache(StoreCache::WriteBack),
    );
}

/// Each program computes one tile of `out`, which starts at row `top` and column `left` of a sum of `rows` by `cols`.
#[iris_kernel]
#[allow(clippy::too_many_arguments)]
pub(crate) fn sum_of_posted<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    workspace: Workspace,
    rows: usize,
    cols: usize,
    top: usize,
    left: usize,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    is_for_all: bool,
    #[comptime] style: Style,
) {
    if !have_all_posted(members, workspace) {
        return;
    }
    let (row, col) = corner::<M, N>(program_id(), out.rows(), out.cols(), style);
    let mut sum = Tile::<f32, M, N>::splat(0.0);
    for member in 0..members.size() {
        let peer = members.rank(member);
        let depth = load(workspace.depth.at(0).on(peer));
        let a = posted_matrix::<T>(workspace, 0, rows, depth).on(peer).block(top..top + out.rows(), 0..depth);
        let b = posted_matrix::<T>(workspace, rows * depth, depth, cols)
            .on(peer)
            .block(0..depth, left..left + out.cols());
        sum = add_product::<T, M, N, K>(sum, a, b, row, col);
    }
    let biases = biases::<U>(members, heap, cols);
    if biases.any() {
        sum += biases.for_sum::<N>(left + col).broadcast_rows::<M>();
    }
    write_result::<U, M, N>(members, out, (row, col), sum, is_for_all, style);
}

#[iris_fn]
pub(super) fn have_all_posted(members: Members, workspace: Workspace) -> bool {
    for member in 0..members.size() {
        if load(workspace.depth.at(0).on(members.rank(member))) == NOT_POSTED {
            return false;
        }
    }
    true
}

#[iris_fn]
fn posted_matrix<T: Factor>(
    workspace: Workspace,
    start: usize,
    rows: usize,
    cols: usize,
) -> SymmetricMatrix<T> {
    workspace.factors.reinterpret::<T>().slice(start..start + rows * cols).matrix(rows, cols)
}

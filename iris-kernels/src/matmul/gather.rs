//! The products that gather a factor or the result. No program of theirs waits for another.

use iris::prelude::*;

use super::Style;
use super::bias::biases;
use super::tiles::{add_product, bias_at, corner, finish, matmul, product, share, store_everywhere};
use crate::collective::Members;

/// Each program computes one tile of `out`, which is this member's share, and writes it to every member.
#[iris_kernel]
#[allow(clippy::too_many_arguments)]
pub(super) fn matmul_all_gather<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    a: Matrix<T>,
    b: Matrix<T>,
    bias: View<U>,
    heap: Symmetric<u128>,
    takes_first_bias: bool,
    out: SymmetricMatrix<U>,
    #[comptime] style: Style,
) {
    let (row, col) = corner::<M, N>(program_id(), out.rows(), out.cols(), style);
    let sum = product::<T, M, N, K>(a, b, row, col);
    let bias =
        if style.has_bias && takes_first_bias { biases::<U>(members, heap, b.cols()).of(0) } else { bias };
    store_everywhere(members, out, row, col, finish::<U, M, N>(sum, bias_at(bias, col), style), style);
}

/// Each program computes one tile of the rows that one member's `a` gives, reading them where they are. The grid's
/// second axis goes over the members, from this one on, so that all read from different peers.
#[iris_kernel]
pub(super) fn all_gather_rows_matmul<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    a: SymmetricMatrix<T>,
    b: Matrix<T>,
    bias: View<U>,
    out: Matrix<U>,
    #[comptime] style: Style,
) {
    let member = (members.index() + program_ids().1) % members.size();
    let out = out.block(share(out.rows(), members.size(), member), 0..out.cols());
    if program_id() < out.rows().div_ceil(M) * out.cols().div_ceil(N) {
        let a = a.on(members.rank(member)).block(0..out.rows(), 0..a.cols());
        matmul::<T, U, M, N, K>(a, b, bias, out, style);
    }
}

/// Each program computes one tile of `out`, reading each member's columns of `a` where they are. All take the
/// members in one order, so that equal `b`s give equal bits.
#[iris_kernel]
pub(super) fn all_gather_columns_matmul<
    T: Factor,
    U: Factor,
    const M: usize,
    const N: usize,
    const K: usize,
>(
    members: Members,
    a: SymmetricMatrix<T>,
    b: Matrix<T>,
    bias: View<U>,
    out: Matrix<U>,
    #[comptime] style: Style,
) {
    let (row, col) = corner::<M, N>(program_id(), out.rows(), out.cols(), style);
    let mut sum = Tile::<f32, M, N>::splat(0.0);
    for member in 0..members.size() {
        let b = b.block(share(b.rows(), members.size(), member), 0..b.cols());
        let a = a.on(members.rank(member)).block(0..a.rows(), 0..b.rows());
        sum = add_product::<T, M, N, K>(sum, a, b, row, col);
    }
    let tile = finish::<U, M, N>(sum, bias_at(bias, col), style);
    store(out.tile::<M, N>(row, col).cache(style.store), tile);
}

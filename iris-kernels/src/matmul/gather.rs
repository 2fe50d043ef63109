//! The products that gather a factor or the result with no copy in between. None of their programs waits for another.
//!
//! Those that gather `a` read it again for each column of tiles. Where that would cost link traffic,
//! [`staged`](super::staged) takes their place.

use iris::prelude::*;

use super::Style;
use super::bias::biases;
use super::tiles::{add_product, corner, product, share, store_everywhere, with_bias};
use crate::collective::Members;

/// Each program computes one tile of `out`, which is this member's share, and writes it to every member.
#[iris_kernel]
pub(crate) fn matmul_all_gather<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    a: Matrix<T>,
    b: Matrix<T>,
    bias: View<U>,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    #[comptime] style: Style,
) {
    let (row, col) = corner::<M, N>(program_id(), out.rows(), out.cols(), style);
    let sum = product::<T, M, N, K>(a, b, row, col);
    let bias = biases::<U>(members, heap, b.cols()).for_gather::<N>(bias, col, style);
    if style.has_bias || !bias.is_empty() {
        store_everywhere(members, out, row, col, with_bias(sum, bias, col), style);
    } else {
        store_everywhere(members, out, row, col, sum.cast::<U>(), style);
    }
}

/// Each program computes one tile of the rows of `out` that come from one member's `a`, which it reads remotely. The
/// grid's second axis goes over the members, starting with this one, so that members read from different peers.
#[iris_kernel]
pub(crate) fn all_gather_rows_matmul<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    a: SymmetricMatrix<T>,
    b: Matrix<T>,
    bias: View<U>,
    heap: Symmetric<u128>,
    out: Matrix<U>,
    #[comptime] style: Style,
) {
    let member = (members.index() + program_ids().1) % members.size();
    let out = out.block(share(out.rows(), members.size(), member), 0..out.cols());
    if program_id() < out.rows().div_ceil(M) * out.cols().div_ceil(N) {
        let a = a.on(members.rank(member)).block(0..out.rows(), 0..a.cols());
        let (row, col) = corner::<M, N>(program_id(), out.rows(), out.cols(), style);
        let bias = biases::<U>(members, heap, b.cols()).for_gather::<N>(bias, col, style);
        store_sum(out, row, col, product::<T, M, N, K>(a, b, row, col), bias, style);
    }
}

/// Each program computes one tile of `out`, and reads each member's columns of `a` remotely. All members add in the
/// same order, so that equal `b`s give equal bits.
#[iris_kernel]
pub(crate) fn all_gather_columns_matmul<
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
    heap: Symmetric<u128>,
    out: Matrix<U>,
    #[comptime] style: Style,
) {
    let (row, col) = corner::<M, N>(program_id(), out.rows(), out.cols(), style);
    let bias = biases::<U>(members, heap, b.cols()).for_gather::<N>(bias, col, style);
    let mut sum = Tile::<f32, M, N>::splat(0.0);
    for member in 0..members.size() {
        let b = b.block(share(b.rows(), members.size(), member), 0..b.cols());
        let a = a.on(members.rank(member)).block(0..a.rows(), 0..b.rows());
        sum = add_product::<T, M, N, K>(sum, a, b, row, col);
    }
    store_sum(out, row, col, sum, bias, style);
}

/// Adds the bias, rounds and stores. Each branch has its own store, so that the compiler fuses all three into one loop.
#[iris_fn]
pub(super) fn store_sum<U: Factor, const M: usize, const N: usize>(
    out: Matrix<U>,
    row: usize,
    col: usize,
    sum: Tile<f32, M, N>,
    bias: View<U>,
    #[comptime] style: Style,
) {
    if style.has_bias || !bias.is_empty() {
        store(out.tile::<M, N>(row, col).cache(style.store), with_bias(sum, bias, col));
    } else {
        store(out.tile::<M, N>(row, col).cache(style.store), sum.cast::<U>());
    }
}

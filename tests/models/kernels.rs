//! Kernels from transformer models, written as a user would write them. `benches/triton` counts their instructions, and
//! `benches/gpu` times them.

use std::f32::consts::LOG2_E;

use iris::lang::approx_exp2;
use iris::prelude::*;

/// What RMSNorm adds to the mean square, so that a row of zeros stays zeros.
pub const EPSILON: f32 = 1e-5;

/// The softmax of one row for each program. A row has at most `N` elements.
#[iris_kernel]
pub fn softmax<T: Float, const N: usize>(x: Matrix<T>, out: Matrix<T>) {
    let row = program_id();
    let x = load(x.row(row).tile::<N>(0)).cast::<f32>();
    let powers = exp(x - x.reduce(Reduction::Max));
    store(out.row(row).tile::<N>(0), (powers / sum(powers)).cast::<T>());
}

/// The softmax of `R` rows for each program. A row has at most `C` elements.
#[iris_kernel]
pub fn softmax_rows<T: Float, const R: usize, const C: usize>(x: Matrix<T>, out: Matrix<T>) {
    let row = program_id() * R;
    let x = load(x.tile::<R, C>(row, 0)).cast::<f32>();
    let powers = exp(x - x.reduce_rows(Reduction::Max).broadcast_columns::<C>());
    let totals = powers.reduce_rows(Reduction::Sum).broadcast_columns::<C>();
    store(out.tile::<R, C>(row, 0), (powers / totals).cast::<T>());
}

/// The RMSNorm of one row for each program. A row has at most `N` elements.
#[iris_kernel]
pub fn rms_norm<T: Float, const N: usize>(x: Matrix<T>, weight: View<T>, out: Matrix<T>) {
    let (row, len) = (program_id(), x.cols() as f32);
    let x = load(x.row(row).tile::<N>(0)).cast::<f32>();
    let scale = rsqrt(sum(x * x) / len + EPSILON);
    let weight = load(weight.tile::<N>(0)).cast::<f32>();
    store(out.row(row).tile::<N>(0), (x * scale * weight).cast::<T>());
}

/// The RMSNorm of `R` rows for each program. A row has at most `C` elements.
#[iris_kernel]
pub fn rms_norm_rows<T: Float, const R: usize, const C: usize>(
    x: Matrix<T>,
    weight: View<T>,
    out: Matrix<T>,
) {
    let (row, len) = (program_id() * R, x.cols() as f32);
    let x = load(x.tile::<R, C>(row, 0)).cast::<f32>();
    let scales = rsqrt((x * x).reduce_rows(Reduction::Sum) / len + EPSILON).broadcast_columns::<C>();
    let weights = load(weight.tile::<C>(0)).cast::<f32>().broadcast_rows::<R>();
    store(out.tile::<R, C>(row, 0), (x * scales * weights).cast::<T>());
}

/// The function with which attention computes its softmax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exponential {
    /// `exp`, which is within one unit in the last place and gives the same bits on every device.
    Accurate,
    /// `approx_exp2`, which is the GPU's own instruction. Triton's attention uses that instruction too.
    Approximate,
}

#[iris_fn]
fn power<const R: usize, const C: usize>(
    x: Tile<f32, R, C>,
    #[comptime] kind: Exponential,
) -> Tile<f32, R, C> {
    match kind {
        Exponential::Accurate => exp(x),
        Exponential::Approximate => approx_exp2(x),
    }
}

/// Causal attention with an online softmax, as in FlashAttention-2.
///
/// Each matrix has `D` columns, and `len` rows for each head in turn. The grid's first axis covers a head's queries, `M` at
/// a time, and its second axis is the head. A program visits the keys `N` at a time, and `N` must divide `M`.
#[iris_kernel]
pub fn attention<const M: usize, const N: usize, const D: usize>(
    q: Matrix<bf16>,
    k: Matrix<bf16>,
    v: Matrix<bf16>,
    out: Matrix<bf16>,
    len: usize,
    #[comptime] kind: Exponential,
) {
    let (row, first) = (program_ids().0 * M, program_ids().1 * len);
    let (q, out) = (q.block(first..first + len, 0..D), out.block(first..first + len, 0..D));
    let (k, v) = (k.block(first..first + len, 0..D), v.block(first..first + len, 0..D));
    let base = if comptime!(kind == Exponential::Accurate) { 1.0 } else { LOG2_E };
    let scale = base / (D as f32).sqrt();

    let queries = load(q.tile::<M, D>(row, 0).fill(bf16::ZERO));
    let mut maxima = Tile::<f32, M>::splat(f32::NEG_INFINITY);
    let mut totals = Tile::<f32, M>::splat(0.0);
    let mut acc = Tile::<f32, M, D>::splat(0.0);
    // The keys before this program's queries need no mask, so they get a loop of their own.
    for is_diagonal in comptime!([false, true]) {
        let (start, end) = if is_diagonal { (row, len.min(row + M)) } else { (0, row) };
        for col in (start..end).step_by(N) {
            let keys = load(k.tile::<N, D>(col, 0).fill(bf16::ZERO));
            let mut scores = dot(queries, keys.transpose(), Tile::<f32, M, N>::splat(0.0));
            if is_diagonal {
                let ahead = Tile::<i32, M, N>::column_numbers() + (col - row) as i32;
                scores = select(ahead.le(Tile::<i32, M, N>::row_numbers()), scores, f32::NEG_INFINITY);
            }
            let new_maxima = max(maxima, scores.reduce_rows(Reduction::Max) * scale);
            let weights = power(fma(scores, scale, -new_maxima.broadcast_columns::<N>()), kind);
            let decay = power(maxima - new_maxima, kind);
            let values = load(v.tile::<N, D>(col, 0).fill(bf16::ZERO));
            acc = dot(weights.cast::<bf16>(), values, acc * decay.broadcast_columns::<D>());
            totals = fma(totals, decay, weights.reduce_rows(Reduction::Sum));
            maxima = new_maxima;
        }
    }
    store(out.tile::<M, D>(row, 0), (acc * (1.0 / totals).broadcast_columns::<D>()).cast::<bf16>());
}

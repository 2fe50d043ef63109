//! The matrix product of two tiles.

use half::{bf16, f16};
use iris_compiler::ir::{self, Dot, Op, Scalar, Source};
use iris_macros::primitive;

use super::{Float, Operand, Tile};
use crate::stage::{Extent, Lanes, Recorder, staged};

/// An element type that [`dot`] multiplies: `f32`, `f16` or `bf16`.
#[diagnostic::on_unimplemented(
    message = "`dot` cannot multiply tiles of `{Self}`",
    note = "it takes `f32`, `f16` and `bf16`"
)]
pub trait Factor: Float {}

impl Factor for f32 {}
impl Factor for f16 {}
impl Factor for bf16 {}

/// `acc + a × b`, the matrix product, summed in `f32`. The result is live where `acc` is.
///
/// Dead lanes of `a` and `b` count as zero, so tiles that hang over the edge of a matrix need no care. Whether such
/// a zero times an infinity or a NaN gives a NaN is unspecified.
///
/// Each device adds the products in an order of its own, and may round them first. So the last bits can differ
/// between devices and between tile sizes, but never between runs. `f32` factors keep their full precision.
///
/// It is fastest when `a` and `b` come straight from [`load`](super::load) and nothing else uses them.
#[doc(alias = "matmul")]
#[primitive]
#[track_caller]
pub fn dot<T: Factor, const M: usize, const K: usize, const N: usize>(
    a: Tile<T, M, K>,
    b: Tile<T, K, N>,
    acc: Tile<f32, M, N>,
) -> Tile<f32, M, N> {
    staged!(|recorder, a, b, acc| {
        let [a, b] = [a, b].map(|tile| factor(recorder, tile));
        let op = Op::Dot(Dot { element: T::SCALAR, a, b, acc: acc.data });
        Lanes { data: recorder.builder.value(op, acc.tile().ir_type(Scalar::F32)), ..acc }
    });
    let mut sums: Vec<f32> = (0..M * N).map(|lane| acc.lane(lane).unwrap_or_default()).collect();
    let b: Vec<Option<f32>> = (0..K * N).map(|lane| b.lane(lane).map(T::cast)).collect();
    for lane in 0..M * K {
        if let Some(x) = a.lane(lane) {
            add_multiple(&mut sums[lane / K * N..][..N], x.cast(), &b[lane % K * N..][..N]);
        }
    }
    Tile::from_lanes(|lane| acc.lane(lane).map(|_| sums[lane]))
}

fn add_multiple(sums: &mut [f32], x: f32, row: &[Option<f32>]) {
    // A plain loop, since the reference device mostly runs unoptimised.
    let mut col = 0;
    while col < row.len() {
        if let Some(y) = row[col] {
            sums[col] += x * y;
        }
        col += 1;
    }
}

/// A factor in the IR has no mask, so the lanes that one kills become zeros.
fn factor(recorder: &mut Recorder, tile: Lanes) -> ir::Factor {
    let Extent { shape, rows, cols, mask } = tile.tile();
    let zero = recorder.number_like(tile.data, 0);
    let data = if recorder.is(mask, 1) { tile.data } else { recorder.builder.select(mask, tile.data, zero) };
    ir::Factor { source: Source::Tile(data), shape, rows, cols }
}

//! Each GPU's lowering of matrix products, on simt, whose matrix instructions follow the vendors' manuals.
//!
//! The factors are small integers, so every sum is exact in any order.

use half::{bf16, f16};
use iris_compiler::ir::Scalar::{BF16, F16, F32, Ptr, U64};
use iris_compiler::ir::*;
use iris_compiler::{Target, Warp};

use crate::kernels::{Sketch, kernel, rows};
use crate::machine::{Memory, machines_for_each_gpu, noise};

/// M, N and K.
type Sizes = [u32; 3];

/// How the kernel gets its factors.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Feed {
    /// Straight from memory, in a loop that does nothing else.
    Pipelined,
    /// Straight from memory, in a loop that also doubles the accumulator and halves it.
    Loaded,
    /// As tiles that it has negated.
    Computed,
}

/// `c += a × b` for matrices that fit one tile along M and N. Their rows are `stride` apart.
fn product(element: Scalar, [m, n, depth]: Sizes, feed: Feed) -> Kernel {
    use BinaryOp::*;
    kernel([Ptr, Ptr, Ptr, U64, U64, U64, U64], |k, [a, b, c, live_m, live_n, live_k, stride]| {
        let (mask, step, one) = (k.constant(true), k.number(depth), k.number(1_u64));
        let place = |element, base, shape: Shape, live: Live| match shape.cols {
            1 => rows(element, base, shape.laid_out(), stride, Live { rows: one, cols: live.rows, mask }),
            _ => rows(element, base, shape, stride, live),
        };
        let factor = |k: &mut Sketch, base, shape, rows, cols| {
            let mut tile = k.load(place(element, base, shape, Live { rows, cols, mask }));
            if feed == Feed::Computed {
                tile = k.unary(UnaryOp::Neg, tile);
            }
            Factor { source: Source::Tile(tile), shape, rows, cols, is_transposed: false }
        };
        let out = place(F32, c, Shape { rows: m, cols: n }, Live { rows: live_m, cols: live_n, mask });
        let (first, last) = (k.load(out), k.binary(Sub, live_k, one));
        let rounds = k.binary(Div, last, step);
        let rounds = k.binary(Add, rounds, one);
        let [sums] = k.repeat(rounds, [first], |k, round, [acc]| {
            let done = k.binary(Sub, round, one);
            let done = k.binary(Mul, done, step);
            let (left, down) = (k.binary(Sub, live_k, done), k.binary(Mul, done, stride));
            let (left, a, b) =
                (k.binary(Min, left, step), k.offset(a, element, done), k.offset(b, element, down));
            let a = factor(k, a, Shape { rows: m, cols: depth }, live_m, left);
            let b = factor(k, b, Shape { rows: depth, cols: n }, left, live_n);
            let ty = k.kernel.type_of(acc);
            let mut sums = k.value(Op::Dot(Dot { element, a, b, acc }), ty);
            if feed == Feed::Loaded {
                let [two, half] = [2_f32, 0.5].map(|x| k.constant(Constant::new(F32, x.to_bits().into())));
                sums = k.binary(Mul, sums, two);
                sums = k.binary(Mul, sums, half);
            }
            [sums]
        });
        k.store(out, sums);
    })
}

/// Runs the kernel for each of `cases`: the matrices' sizes, the stride, and the elements before each matrix.
/// Whatever lies outside the factors is a NaN.
fn check(element: Scalar, tile: Sizes, feed: Feed, cases: &[(Sizes, usize, usize)]) {
    let value =
        |matrix: usize, row: usize, col: usize| (noise(matrix << 40 | row << 20 | col) % 15) as f32 - 7.0;
    let bytes = |x: f32| match element {
        F16 => f16::from_f32(x).to_le_bytes().to_vec(),
        BF16 => bf16::from_f32(x).to_le_bytes().to_vec(),
        _ => x.to_le_bytes().to_vec(),
    };
    for machine in machines_for_each_gpu(&product(element, tile, feed)) {
        for &(sizes, stride, skip) in cases {
            let [m, n, k] = sizes.map(|size| size as usize);
            // A tile of one column is laid out like a row.
            let matrix = |rows, cols, is_column, outside, lane: &dyn Fn(usize, usize) -> f32| {
                let stride = if is_column { 1 } else { stride };
                let inner = (0..rows * stride)
                    .map(|i| if i % stride < cols { lane(i / stride, i % stride) } else { outside });
                Vec::from_iter(std::iter::repeat_n(outside, skip).chain(inner))
            };
            let [a, b] =
                [(0, m, k, tile[2] == 1), (1, k, n, tile[1] == 1)].map(|(which, rows, cols, is_column)| {
                    let lanes = matrix(rows, cols, is_column, f32::NAN, &|row, col| value(which, row, col));
                    Memory::new(lanes.into_iter().flat_map(bytes))
                });
            let c = Memory::new(matrix(m, n, tile[1] == 1, -1e9, &|row, col| value(2, row, col)));
            let [from_a, from_b] = [&a, &b].map(|factor| factor.at(skip * element.bytes() as usize));
            machine.run(1, &[from_a, from_b, c.at(skip), m as u64, n as u64, k as u64, stride as u64]);

            let [a, b] = [(0, m, k), (1, k, n)].map(|(which, rows, cols)| {
                matrix(rows, cols, false, 0.0, &|row, col| value(which, row, col))
            });
            let sum = |row, col| {
                (0..k).map(|i| a[skip + row * stride + i] * b[skip + i * stride + col]).sum::<f32>()
            };
            let expected = matrix(m, n, tile[1] == 1, -1e9, &|row, col| value(2, row, col) + sum(row, col));
            let what = format!(
                "{element}, {feed:?} tiles of {tile:?}, {sizes:?} with stride {stride} on {}",
                machine.target
            );
            assert!(c.to_vec() == expected, "{what}");
        }
    }
}

#[test]
fn a_pipeline_takes_any_number_of_rounds_ragged_or_unaligned() {
    let rounds = [1, 32, 33, 96, 97, 170].map(|k| ([32, 32, k], 176, 0));
    let awkward =
        [([19, 27, 70], 80, 0), ([19, 24, 72], 72, 0), ([32, 32, 130], 131, 0), ([1, 1, 100], 104, 1)];
    for element in [F16, BF16, F32] {
        check(element, [32, 32, 32], Feed::Pipelined, &[&rounds[..], &awkward].concat());
    }
}

#[test]
fn large_tiles_multiply() {
    check(BF16, [128, 128, 32], Feed::Pipelined, &[([128, 128, 40], 128, 0)]);
    check(F32, [128, 128, 16], Feed::Pipelined, &[([125, 128, 20], 128, 0)]);
    check(F16, [128, 256, 16], Feed::Pipelined, &[([100, 250, 9], 251, 0)]);
}

/// sm_86 has room for two of these stages, and gfx942 for one.
#[test]
fn a_pipeline_makes_do_with_few_stages() {
    check(F32, [16, 80, 128], Feed::Pipelined, &[([16, 80, 390], 392, 0), ([3, 70, 257], 257, 0)]);
}

#[test]
fn tiles_of_odd_sizes_multiply() {
    for (element, tile, feed) in [
        (F16, [40, 48, 24], Feed::Pipelined),
        (BF16, [17, 33, 9], Feed::Computed),
        (F16, [64, 96, 48], Feed::Loaded),
        (F32, [5, 3, 7], Feed::Loaded),
        (F16, [24, 20, 6], Feed::Pipelined),
        (BF16, [1, 70, 3], Feed::Computed),
    ] {
        let [m, n, k] = tile;
        check(element, tile, feed, &[([m, n, 2 * k], 104, 0), ([m.div_ceil(2), n - 1, k + 1], 97, 3)]);
    }
}

#[test]
fn columns_multiply() {
    check(F32, [36, 1, 20], Feed::Computed, &[([35, 1, 19], 20, 0)]);
    check(F16, [36, 20, 1], Feed::Computed, &[([35, 19, 1], 20, 0)]);
    check(BF16, [1, 1, 1], Feed::Loaded, &[([1, 1, 1], 1, 0)]);
}

#[test]
fn a_deep_product_goes_by_slabs() {
    for feed in [Feed::Loaded, Feed::Computed] {
        check(BF16, [16, 16, 300], feed, &[([16, 16, 304], 304, 0), ([9, 11, 150], 151, 0)]);
    }
}

/// One product in each sum, so that every result is exact.
#[test]
fn subnormal_factors_and_sums_are_kept() {
    const SIDE: usize = 16;
    let power = |exponent| 2_f64.powi(exponent) as f32;
    // A subnormal in A, in B, as the product, and as the sum so far.
    let of_f16 = [[-24, 10, -14], [3, -15, -12], [-24, -24, -48]].map(|exponents| exponents.map(power));
    let of_bf16 = [[-133, 100, -33], [90, -127, -37], [-70, -70, -140]].map(|exponents| exponents.map(power));
    for (element, cases) in [(F16, of_f16), (BF16, of_bf16)] {
        let bits = |x| if element == F16 { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() };
        for machine in machines_for_each_gpu(&product(element, [SIDE as u32; 3], Feed::Pipelined)) {
            for [x, y, sum] in cases.into_iter().chain([[0.0, 1.0, power(-149)]]) {
                let diagonal = (0..SIDE * SIDE).map(|i| if i / SIDE == i % SIDE { bits(x) } else { 0 });
                let (a, b) = (Memory::new(diagonal), Memory::new([bits(y); SIDE * SIDE]));
                let c = Memory::new([sum; SIDE * SIDE]);
                machine.run(1, &[[a.at(0), b.at(0), c.at(0)].as_slice(), &[SIDE as u64; 4]].concat());
                let what = format!("{x:e} * {y:e} + {sum:e} in {element} on {}", machine.target);
                assert!(c.to_vec() == [x * y + sum; SIDE * SIDE], "{what} gave {:e}", c.to_vec()[0]);
            }
        }
    }
}

#[test]
fn a_product_past_the_limits_is_refused() {
    let refusal = |sizes| {
        let compiled =
            crate::common::compiler().compile(&product(F32, sizes, Feed::Computed), Target::Simt(Warp::W64));
        compiled.unwrap_err().to_string()
    };
    assert!(refusal([2, 4096, 2]).contains("bytes of shared memory, and the limit is 65536"));
    assert!(refusal([257, 255, 2]).contains("sums in each thread, and the limit is 256"));
}

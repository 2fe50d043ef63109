//! Each GPU's lowering of matrix products, on simt, whose matrix instructions follow the vendors' manuals.
//!
//! The factors are small integers, so every sum is exact in any order.

use half::{bf16, f16};
use iris_compiler::ir::Scalar::{BF16, F16, F32, Ptr, U32, U64};
use iris_compiler::ir::*;
use iris_compiler::{Target, Warp};

use crate::kernels::{Sketch, kernel, rows};
use crate::machine::{Memory, machines_for_each_gpu, noise};

/// M, N and K.
type Sizes = [u32; 3];

/// How the kernel gets its factors.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Feed {
    /// Straight from memory.
    Loaded,
    /// Straight from memory, in a loop that also doubles the accumulator and halves it.
    Rescaled,
    /// As tiles that it has negated.
    Computed,
    /// From memory that holds their transposes.
    Transposed,
    /// With zeros in every third row of A, which spares whole chunks, and in every third column of B, which does not.
    Masked,
    /// From memory that holds them as `f32`.
    Cast,
}

/// The numbers of A, B and C.
const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

/// An element of a matrix, from -7 to 7.
fn value(matrix: usize, row: usize, col: usize) -> f32 {
    (noise(matrix << 40 | row << 20 | col) % 15) as f32 - 7.0
}

/// Memory that holds `values` as floats of type `element`.
fn memory_of(element: Scalar, values: impl IntoIterator<Item = f32>) -> Memory<u8> {
    Memory::new(values.into_iter().flat_map(|x| match element {
        F16 => f16::from_f32(x).to_le_bytes().to_vec(),
        BF16 => bf16::from_f32(x).to_le_bytes().to_vec(),
        _ => x.to_le_bytes().to_vec(),
    }))
}

/// The access of a matrix. A tile of one column is laid out like a row.
fn place(k: &mut Sketch, element: Scalar, [base, stride]: [Value; 2], shape: Shape, live: Live) -> Access {
    let live = if shape.cols == 1 { Live { rows: k.number(1_u64), cols: live.rows, ..live } } else { live };
    rows(element, base, shape.laid_out(), stride, live)
}

fn permute(k: &mut Sketch, tile: Value, from: Shape, to: Shape, [row_step, col_step]: [u32; 2]) -> Value {
    let ty = Type { scalar: k.scalar_of(tile), shape: Some(to) };
    k.value(Op::Permute { tile, from, by: Permutation { offset: 0, row_step, col_step } }, ty)
}

/// Loads the part of factor `matrix` that starts `done` lanes along K, and whose live size is `rows` by `cols`.
fn factor(
    k: &mut Sketch,
    (matrix, element, feed): (usize, Scalar, Feed),
    [base, stride, done]: [Value; 3],
    shape: Shape,
    [rows, cols]: [Value; 2],
) -> Factor {
    let (stored, is_transposed) = (if feed == Feed::Cast { F32 } else { element }, feed == Feed::Transposed);
    let first = if (matrix == B) != is_transposed { k.binary(BinaryOp::Mul, done, stride) } else { done };
    let (base, mut mask) = (k.offset(base, stored, first), k.constant(true));
    if feed == Feed::Masked {
        let index = k.iota(U32, shape, if matrix == A { Axis::Rows } else { Axis::Cols });
        let [zero, three] = [0, 3].map(|number| k.constant(Constant::new(U32, number)));
        let remainder = k.binary(BinaryOp::Rem, index, three);
        mask = k.compare(Comparison::Ne, remainder, zero);
    }
    let access = match is_transposed {
        true => place(k, stored, [base, stride], shape.transposed(), Live { rows: cols, cols: rows, mask }),
        false => place(k, stored, [base, stride], shape, Live { rows, cols, mask }),
    };
    let (tile, zero) = (k.load(access), k.constant(Constant::new(element, 0)));
    let tile = match feed {
        Feed::Loaded | Feed::Rescaled => tile,
        Feed::Computed => k.unary(UnaryOp::Neg, tile),
        Feed::Transposed => permute(k, tile, shape.transposed(), shape, [1, shape.rows]),
        Feed::Masked => k.select(mask, tile, zero),
        Feed::Cast => k.cast(tile, element),
    };
    Factor { source: Source::Tile(tile), shape, rows, cols, is_transposed: false }
}

/// `c += a × b` for matrices that fit one tile along M and N. Their rows are `stride` apart.
fn product(element: Scalar, [m, n, depth]: Sizes, feed: Feed) -> Kernel {
    use BinaryOp::*;
    kernel([Ptr, Ptr, Ptr, U64, U64, U64, U64], |k, [a, b, c, live_m, live_n, live_k, stride]| {
        let (mask, step, one) = (k.constant(true), k.number(depth), k.number(1_u64));
        let out =
            place(k, F32, [c, stride], Shape { rows: m, cols: n }, Live { rows: live_m, cols: live_n, mask });
        let (first, last) = (k.load(out), k.binary(Sub, live_k, one));
        let rounds = k.binary(Div, last, step);
        let rounds = k.binary(Add, rounds, one);
        let [sums] = k.repeat(rounds, [first], |k, round, [acc]| {
            let done = k.binary(Sub, round, one);
            let done = k.binary(Mul, done, step);
            let left = k.binary(Sub, live_k, done);
            let left = k.binary(Min, left, step);
            let a = factor(
                k,
                (A, element, feed),
                [a, stride, done],
                Shape { rows: m, cols: depth },
                [live_m, left],
            );
            let b = factor(
                k,
                (B, element, feed),
                [b, stride, done],
                Shape { rows: depth, cols: n },
                [left, live_n],
            );
            let ty = k.kernel.type_of(acc);
            let mut sums = k.value(Op::Dot(Dot { element, a, b, acc }), ty);
            if feed == Feed::Rescaled {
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
    let machines = Vec::from_iter(machines_for_each_gpu(&product(element, tile, feed)));
    let stored = if feed == Feed::Cast { F32 } else { element };
    for &(sizes, stride, skip) in cases {
        let [m, n, k] = sizes.map(|size| size as usize);
        let lay_out = |[rows, cols]: [usize; 2], is_column, outside, lane: &dyn Fn(usize, usize) -> f32| {
            let stride = if is_column { 1 } else { stride };
            let inner = (0..rows * stride)
                .map(|i| if i % stride < cols { lane(i / stride, i % stride) } else { outside });
            Vec::from_iter(std::iter::repeat_n(outside, skip).chain(inner))
        };
        let [a, b] =
            [(A, [m, k], tile[2] == 1), (B, [k, n], tile[1] == 1)].map(|(matrix, size, is_column)| {
                let lanes = match feed {
                    Feed::Transposed => {
                        lay_out([size[1], size[0]], false, f32::NAN, &|col, row| value(matrix, row, col))
                    }
                    _ => lay_out(size, is_column, f32::NAN, &|row, col| value(matrix, row, col)),
                };
                memory_of(stored, lanes)
            });
        let sums = multiply([m, n, k], |row, i| value(A, row, i), |i, col| value(B, i, col));
        let is_masked = |row, col| feed == Feed::Masked && (row % 3 == 0 || col % 3 == 0);
        let sum = |row, col| value(C, row, col) + if is_masked(row, col) { 0.0 } else { sums[row * n + col] };
        let [initial, expected] = [&(|row, col| value(C, row, col)) as &dyn Fn(_, _) -> _, &sum]
            .map(|lane| lay_out([m, n], tile[1] == 1, -1e9, lane));

        for machine in &machines {
            let c = Memory::new(initial.iter().copied());
            let [from_a, from_b] = [&a, &b].map(|factor| factor.at(skip * stored.bytes() as usize));
            machine.run(1, &[from_a, from_b, c.at(skip), m as u64, n as u64, k as u64, stride as u64]);
            let what = format!("{element}, {feed:?} tiles of {tile:?}, {sizes:?} with stride {stride}");
            assert!(c.to_vec() == expected, "{what} on {}", machine.target);
        }
    }
}

/// The product of two matrices, row by row.
fn multiply(
    [m, n, k]: [usize; 3],
    a: impl Fn(usize, usize) -> f32,
    b: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    let rows = Vec::from_iter((0..m * k).map(|i| a(i / k, i % k)));
    let cols = Vec::from_iter((0..n * k).map(|i| b(i % k, i / k)));
    let dot = |row: &[f32], col: &[f32]| row.iter().zip(col).map(|(x, y)| x * y).sum();
    rows.chunks(k).flat_map(|row| cols.chunks(k).map(move |col| dot(row, col))).collect()
}

#[test]
fn a_pipeline_takes_any_number_of_rounds_ragged_or_unaligned() {
    let rounds = [1, 32, 33, 96, 97, 170].map(|k| ([32, 32, k], 176, 0));
    let awkward =
        [([19, 27, 70], 80, 0), ([19, 24, 72], 72, 0), ([32, 32, 130], 131, 0), ([1, 1, 100], 104, 1)];
    for element in [F16, BF16, F32] {
        check(element, [32, 32, 32], Feed::Loaded, &[&rounds[..], &awkward].concat());
    }
}

#[test]
fn large_tiles_multiply() {
    check(BF16, [128, 128, 64], Feed::Loaded, &[([128, 128, 72], 128, 0)]);
    check(F32, [128, 128, 16], Feed::Loaded, &[([125, 128, 20], 128, 0)]);
    check(F16, [128, 256, 16], Feed::Loaded, &[([100, 250, 9], 251, 0)]);
}

/// sm_86 has room for two of these stages, and gfx942 for one.
#[test]
fn a_pipeline_makes_do_with_few_stages() {
    check(F32, [16, 80, 128], Feed::Loaded, &[([16, 80, 390], 392, 0), ([3, 70, 257], 257, 0)]);
}

#[test]
fn tiles_of_odd_sizes_multiply() {
    for (element, tile, feed) in [
        (F16, [40, 48, 24], Feed::Loaded),
        (BF16, [17, 33, 9], Feed::Computed),
        (F16, [64, 96, 48], Feed::Rescaled),
        (F32, [5, 3, 7], Feed::Rescaled),
        (F16, [24, 20, 6], Feed::Loaded),
        (BF16, [1, 70, 3], Feed::Computed),
    ] {
        let [m, n, k] = tile;
        check(element, tile, feed, &[([m, n, 2 * k], 104, 0), ([m.div_ceil(2), n - 1, k + 1], 97, 3)]);
    }
}

/// In 64 KiB of shared memory, one matrix instruction's depth of this second factor does not fit.
#[test]
fn a_long_and_thin_product_multiplies() {
    check(BF16, [2, 1032, 24], Feed::Loaded, &[([2, 1030, 40], 1040, 0)]);
}

#[test]
fn a_pipeline_sees_through_transposes_masks_and_casts() {
    let cases = [([64, 32, 136], 136, 0), ([40, 24, 72], 72, 0), ([19, 27, 70], 71, 1)];
    for (element, feed) in
        [(BF16, Feed::Transposed), (F32, Feed::Transposed), (F16, Feed::Masked), (BF16, Feed::Cast)]
    {
        check(element, [64, 32, 32], feed, &cases);
    }
}

/// `out = (a × b + bias) × c`, where the bias is a row that the first product starts from. The rows of each matrix lie
/// end to end.
fn chain(element: Scalar, [m, n, depth]: Sizes, cols: u32) -> Kernel {
    kernel([Ptr; 5], |k, [a, b, c, bias, out]| {
        let shapes = [(m, depth), (depth, n), (n, cols), (m, n), (m, cols)];
        let [of_a, of_b, of_c, inner, outer] = shapes.map(|(rows, cols)| Shape { rows, cols });
        let load = |k: &mut Sketch, element, base, shape| {
            let access = k.dense(element, base, shape);
            k.load(access)
        };
        let dot = |k: &mut Sketch, factors: [(Value, Shape); 2], acc| {
            let [a, b] = factors.map(|(tile, shape)| {
                let Live { rows, cols, .. } = k.all_of(shape);
                Factor { source: Source::Tile(tile), shape, rows, cols, is_transposed: false }
            });
            let dot = Dot { element, a, b, acc };
            k.value(Op::Dot(dot), Type { scalar: F32, shape: Some(dot.shape()) })
        };
        let [a, b, c] =
            [(a, of_a), (b, of_b), (c, of_c)].map(|(base, shape)| (load(k, element, base, shape), shape));
        let bias = load(k, F32, bias, Shape::line(n));
        let bias = permute(k, bias, Shape::line(n), inner, [0, 1]);
        let first = dot(k, [a, b], bias);
        let (first, zero) = (k.cast(first, element), k.constant(Constant::new(F32, 0)));
        let (second, out) = (dot(k, [(first, inner), c], zero), k.dense(F32, out, outer));
        k.store(out, second);
    })
}

/// On CDNA, the tiles of 128 rows take the instructions of 32 by 32.
#[test]
fn a_biased_product_feeds_the_next() {
    for (element, sizes, cols) in
        [(BF16, [128, 64, 16], 32), (F16, [128, 32, 16], 32), (F16, [24, 40, 16], 20), (F32, [32, 16, 8], 16)]
    {
        let ([m, n, k], width) = (sizes.map(|size| size as usize), cols as usize);
        // With factors of 1 and -1, a `bf16` holds the first result exactly.
        let sign = |matrix| move |row, col| value(matrix, row, col).signum();
        let bias = Vec::from_iter((0..n).map(|col| value(C, n, col)));
        let first = multiply([m, n, k], sign(A), sign(B));
        let expected = multiply([m, width, n], |row, col| first[row * n + col] + bias[col], sign(C));
        let [a, b, c] = [(A, m, k), (B, k, n), (C, n, width)].map(|(matrix, rows, cols)| {
            memory_of(element, (0..rows * cols).map(|i| sign(matrix)(i / cols, i % cols)))
        });
        let bias = Memory::new(bias);
        for machine in machines_for_each_gpu(&chain(element, sizes, cols)) {
            let out = Memory::new(vec![f32::NAN; m * width]);
            machine.run(1, &[a.at(0), b.at(0), c.at(0), bias.at(0), out.at(0)]);
            assert!(out.to_vec() == expected, "{element} tiles of {sizes:?} on {}", machine.target);
        }
    }
}

#[test]
fn columns_multiply() {
    check(F32, [36, 1, 20], Feed::Computed, &[([35, 1, 19], 20, 0)]);
    check(F16, [36, 20, 1], Feed::Computed, &[([35, 19, 1], 20, 0)]);
    check(BF16, [1, 1, 1], Feed::Rescaled, &[([1, 1, 1], 1, 0)]);
}

#[test]
fn a_deep_product_goes_by_slabs() {
    for feed in [Feed::Rescaled, Feed::Computed] {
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
        for machine in machines_for_each_gpu(&product(element, [SIDE as u32; 3], Feed::Loaded)) {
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
    assert!(refusal([2, 16384, 2]).contains("bytes of shared memory, and the limit is 57344"));
    assert!(refusal([257, 255, 2]).contains("sums in each thread, and the limit is 256"));
}

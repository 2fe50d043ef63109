//! Every pure operation on every type gives what Rust gives, on scalars and on tiles.

use half::{bf16, f16};
use iris_compiler::ir::{BinaryOp as B, Comparison as C, Op, Scalar, Type, UnaryOp as U, Value};

use crate::harness::{Packed, Sketch, at_every_level, kernel, noise};

type Build = dyn Fn(&mut Sketch, Value, Value) -> Value;

/// An operation on two numbers, and the bits of its expected result. `None` accepts any result.
pub struct Case {
    pub name: String,
    pub build: Box<Build>,
    pub expect: Box<dyn Fn(u128, u128) -> Option<u128>>,
}

/// Runs the cases on every pair, first in ragged tiles and then with one program for each pair.
pub fn check(scalar: Scalar, cases: &[Case], pairs: &[(u128, u128)]) {
    const BLOCK: usize = 70;
    for block in [BLOCK, 1] {
        let mut results = Vec::new();
        let kernel = kernel(|k, [left, right, out], [n]| {
            let program = k.program(0);
            let start = k.with(B::Mul, program, block as u64);
            let rest = k.binary(B::Sub, n, start);
            let count = k.with(B::Min, rest, block as u64);
            let lanes = (block > 1).then(|| k.line(block as u32, count));
            let [x, y] = [left, right].map(|base| {
                let base = k.offset(base, scalar, start);
                k.load(scalar, base, lanes)
            });
            for (number, case) in cases.iter().enumerate() {
                let result = (case.build)(k, x, y);
                let element = k.scalar_of(result);
                let row = k.skip(out, Scalar::U128, number * pairs.len());
                let base = k.offset(row, element, start);
                k.store(base, lanes, result);
                results.push(element);
            }
        });
        for runner in at_every_level(&kernel) {
            let mut left = Packed::new(scalar, pairs.iter().map(|pair| pair.0));
            let mut right = Packed::new(scalar, pairs.iter().map(|pair| pair.1));
            let mut out = vec![u128::MAX; cases.len() * pairs.len()];
            let args = [left.at(), right.at(), crate::harness::at(&mut out), pairs.len() as u64];
            runner.run_line(&args, pairs.len().div_ceil(block));
            for ((case, row), &element) in cases.iter().zip(out.chunks(pairs.len())).zip(&results) {
                let row = Packed::of_words(element, row);
                for (index, &(x, y)) in pairs.iter().enumerate() {
                    let (got, Some(wanted)) = (row.get(index), (case.expect)(x, y)) else { continue };
                    assert!(
                        got == wanted || (is_nan(element, got) && is_nan(element, wanted)),
                        "{} of {scalar:?} {x:#x}, {y:#x} gave {got:#x}, not {wanted:#x} ({:?}, {block} lanes)",
                        case.name,
                        runner.level,
                    );
                }
            }
        }
    }
}

fn is_nan(scalar: Scalar, bits: u128) -> bool {
    scalar.is_float() && float(scalar, bits).is_nan()
}

pub fn float(scalar: Scalar, bits: u128) -> f64 {
    match scalar {
        Scalar::F16 => f16::from_bits(bits as u16).into(),
        Scalar::BF16 => bf16::from_bits(bits as u16).into(),
        Scalar::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits as u64),
    }
}

/// Rounds to `scalar`, by way of `f32` for the 16-bit floats.
pub fn float_bits(scalar: Scalar, value: f64) -> u128 {
    match scalar {
        Scalar::F16 => f16::from_f32(value as f32).to_bits().into(),
        Scalar::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        Scalar::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits().into(),
    }
}

/// The edges of a type, and some values of every magnitude.
pub fn samples(scalar: Scalar) -> Vec<u128> {
    let bits = 8 * scalar.bytes();
    let (all, sign) = (u128::MAX >> (128 - bits), 1 << (bits - 1));
    let mut samples = vec![0, 1, 2, 7, sign - 1, sign, sign + 1, all - 6, all];
    samples.extend((0..24).map(|seed| (noise(seed) & all) >> (seed as u32 % 12 * bits / 12)));
    if scalar.is_float() {
        let numbers =
            [0.5, 1.0, 1.5, -2.5, 3.0, -5.0, 1.0078125, 1e-7, 65504.0, 3e38, f64::MAX, f64::INFINITY];
        samples.extend(numbers.map(|number| float_bits(scalar, number)));
        let signalling_nan = float_bits(scalar, f64::INFINITY) + 1;
        samples.extend([signalling_nan, float_bits(scalar, f64::NEG_INFINITY)]);
    }
    samples
}

fn all_pairs(scalar: Scalar) -> Vec<(u128, u128)> {
    let samples = samples(scalar);
    samples.iter().flat_map(|&x| samples.iter().map(move |&y| (x, y))).collect()
}

fn unary(op: U, expect: impl Fn(u128) -> u128 + 'static) -> Case {
    let expect = Box::new(move |x, _| Some(expect(x)));
    Case { name: format!("{op:?}"), build: Box::new(move |k, x, _| k.unary(op, x)), expect }
}

fn binary(op: B, expect: impl Fn(u128, u128) -> Option<u128> + 'static) -> Case {
    Case {
        name: format!("{op:?}"),
        build: Box::new(move |k, x, y| k.binary(op, x, y)),
        expect: Box::new(expect),
    }
}

fn comparisons<T: PartialOrd>(read: impl Fn(u128) -> T + Copy + 'static) -> [Case; 6] {
    [C::Eq, C::Ne, C::Lt, C::Le, C::Gt, C::Ge].map(|comparison| Case {
        name: format!("{comparison:?}"),
        build: Box::new(move |k, x, y| k.compare(comparison, x, y)),
        expect: Box::new(move |x, y| {
            let (x, y) = (read(x), read(y));
            Some([x == y, x != y, x < y, x <= y, x > y, x >= y][comparison as usize].into())
        }),
    })
}

macro_rules! integer_tests {
    ($($test:ident: $ty:ident $unsigned:ident $scalar:ident;)*) => {$(
        #[test]
        fn $test() {
            let one = |op, f: fn($ty) -> $ty| unary(op, move |x| f(x as $ty) as $unsigned as u128);
            let two = |op, f: fn($ty, $ty) -> Option<$ty>| {
                binary(op, move |x, y| Some(f(x as $ty, y as $ty)? as $unsigned as u128))
            };
            let mut cases = vec![
                one(U::Neg, $ty::wrapping_neg),
                one(U::Abs, |x| x.abs_diff(0) as $ty),
                one(U::Not, |x| !x),
                one(U::CountOnes, |x| x.count_ones() as $ty),
                one(U::LeadingZeros, |x| x.leading_zeros() as $ty),
                one(U::TrailingZeros, |x| x.trailing_zeros() as $ty),
                two(B::Add, |x, y| Some(x.wrapping_add(y))),
                two(B::Sub, |x, y| Some(x.wrapping_sub(y))),
                two(B::Mul, |x, y| Some(x.wrapping_mul(y))),
                two(B::Div, $ty::checked_div),
                two(B::Rem, $ty::checked_rem),
                two(B::And, |x, y| Some(x & y)),
                two(B::Or, |x, y| Some(x | y)),
                two(B::Xor, |x, y| Some(x ^ y)),
                two(B::Shl, |x, y| Some(x.wrapping_shl(y as u32))),
                two(B::Shr, |x, y| Some(x.wrapping_shr(y as u32))),
                two(B::Min, |x, y| Some(x.min(y))),
                two(B::Max, |x, y| Some(x.max(y))),
                two(B::SaturatingAdd, |x, y| Some(x.saturating_add(y))),
                two(B::SaturatingSub, |x, y| Some(x.saturating_sub(y))),
            ];
            cases.extend(comparisons(|bits| bits as $ty));
            check(Scalar::$scalar, &cases, &all_pairs(Scalar::$scalar));
        }
    )*};
}

integer_tests! {
    on_i8: i8 u8 I8; on_u16: u16 u16 U16; on_i32: i32 u32 I32; on_u32: u32 u32 U32;
    on_i64: i64 u64 I64; on_u64: u64 u64 U64; on_i128: i128 u128 I128; on_u128: u128 u128 U128;
}

macro_rules! float_tests {
    ($($test:ident: $computed:ident $scalar:ident;)*) => {$(
        #[test]
        fn $test() {
            let read = |bits| float(Scalar::$scalar, bits) as $computed;
            let write = |value: $computed| float_bits(Scalar::$scalar, value.into());
            let one = |op, f: fn($computed) -> $computed| unary(op, move |x| write(f(read(x))));
            let two = |op, f: fn($computed, $computed) -> $computed| {
                let either_zero = move |x, y| matches!(op, B::Min | B::Max | B::Minimum | B::Maximum) && x == 0.0 && y == 0.0;
                binary(op, move |x, y| (!either_zero(read(x), read(y))).then(|| write(f(read(x), read(y)))))
            };
            let mut cases = vec![
                one(U::Neg, |x| -x),
                one(U::Abs, $computed::abs),
                one(U::Floor, $computed::floor),
                one(U::Ceil, $computed::ceil),
                one(U::Trunc, $computed::trunc),
                one(U::Sqrt, $computed::sqrt),
                two(B::Add, |x, y| x + y),
                two(B::Sub, |x, y| x - y),
                two(B::Mul, |x, y| x * y),
                two(B::Div, |x, y| x / y),
                two(B::Rem, |x, y| x % y),
                two(B::Min, |x, y| if x.is_nan() || y < x { y } else { x }),
                two(B::Max, |x, y| if x.is_nan() || y > x { y } else { x }),
                two(B::Minimum, |x, y| if y.is_nan() || y < x { y } else { x }),
                two(B::Maximum, |x, y| if y.is_nan() || y > x { y } else { x }),
                Case {
                    name: "fma".into(),
                    build: Box::new(|k, x, y| k.lanewise(Op::Fma(x, x, y), Scalar::$scalar)),
                    expect: Box::new(move |x, y| Some(write(read(x).mul_add(read(x), read(y))))),
                },
                Case {
                    name: "a product and a sum, each rounded".into(),
                    build: Box::new(|k, x, y| {
                        let square = k.binary(B::Mul, x, x);
                        k.binary(B::Add, square, y)
                    }),
                    expect: Box::new(move |x, y| Some(write(read(write(read(x) * read(x))) + read(y)))),
                },
            ];
            cases.extend(comparisons(read));
            check(Scalar::$scalar, &cases, &all_pairs(Scalar::$scalar));
        }
    )*};
}

float_tests! { on_f16: f32 F16; on_bf16: f32 BF16; on_f32: f32 F32; on_f64: f64 F64; }

/// The product is halfway between two `f32`s, and the addend is too small to change it even as an `f64`.
#[test]
fn an_fma_rounds_once() {
    let read = |bits| f32::from_bits(bits as u32);
    let case = Case {
        name: "fma".into(),
        build: Box::new(|k, x, y| k.lanewise(Op::Fma(x, x, y), Scalar::F32)),
        expect: Box::new(move |x, y| Some(read(x).mul_add(read(x), read(y)).to_bits().into())),
    };
    let pairs = (4097..4200).flat_map(|root| [1e-30f32, -1e-30, 0.0].map(|addend| [root as f32, addend]));
    let pairs: Vec<_> = pairs.map(|pair| pair.map(|number| number.to_bits().into()).into()).collect();
    check(Scalar::F32, &[case], &pairs);
}

#[test]
fn any_byte_but_zero_loads_as_true() {
    let truth = |bits: u128| bits != 0;
    let mut cases = vec![
        unary(U::Not, move |x| (!truth(x)).into()),
        binary(B::And, move |x, y| Some((truth(x) & truth(y)).into())),
        binary(B::Xor, move |x, y| Some((truth(x) ^ truth(y)).into())),
        Case {
            name: "select".into(),
            build: Box::new(|k, x, _| {
                let [then, otherwise] = [5, 9].map(|bits| k.of(Scalar::I16, bits));
                let ty = Type { scalar: Scalar::I16, ..k.kernel.type_of(x) };
                k.value(Op::Select { condition: x, then, otherwise }, ty)
            }),
            expect: Box::new(move |x, _| Some(if truth(x) { 5 } else { 9 })),
        },
    ];
    cases.extend(comparisons(truth));
    check(Scalar::Bool, &cases, &all_pairs(Scalar::Bool));
}

//! Casts from each type to every type give what `as` gives.

use iris_compiler::ir::Scalar::{self, *};

use crate::arithmetic::{Case, check, float, float_bits, samples};
use crate::rounding::{nearest, sticky};

const TYPES: [Scalar; 15] = [Bool, I8, I16, I32, I64, I128, U8, U16, U32, U64, U128, F16, BF16, F32, F64];

macro_rules! cast_to {
    ($x:expr, $to:expr) => {{
        let x = $x;
        match $to {
            Bool => (x as f64 != 0.0).into(),
            I8 => (x as i8 as u8).into(),
            I16 => (x as i16 as u16).into(),
            I32 => (x as i32 as u32).into(),
            I64 => (x as i64 as u64).into(),
            I128 => x as i128 as u128,
            U8 => (x as u8).into(),
            U16 => (x as u16).into(),
            U32 => (x as u32).into(),
            U64 => (x as u64).into(),
            U128 | Ptr => x as u128,
            F16 | BF16 | F32 => float_bits($to, (x as f32).into()),
            F64 => float_bits(F64, x as f64),
        }
    }};
}

fn expected(from: Scalar, to: Scalar, bits: u128) -> u128 {
    let unused = 128 - 8 * from.bytes();
    let signed = (bits << unused) as i128 >> unused;
    let round_once =
        |exact| float_bits(to, if to == F16 { nearest(exact, 11, -24) } else { nearest(exact, 8, -133) });
    match from {
        _ if to.is_half() && from.is_float() => round_once(float(from, bits)),
        _ if to.is_half() && from.is_signed() => {
            round_once(sticky(signed.unsigned_abs()).copysign(signed as f64))
        }
        _ if to.is_half() && from != Bool => round_once(sticky(bits)),
        Bool => cast_to!(u8::from(bits != 0), to),
        _ if from.is_float() => cast_to!(float(from, bits), to),
        _ if from.is_signed() => cast_to!(signed, to),
        _ => cast_to!(bits, to),
    }
}

fn check_casts(from: Scalar, targets: &[Scalar], values: impl IntoIterator<Item = u128>) {
    let case = |&to: &Scalar| Case {
        name: format!("a cast to {to:?}"),
        build: Box::new(move |k, x, _| k.cast(x, to)),
        expect: Box::new(move |x, _| Some(expected(from, to, x))),
    };
    let pairs: Vec<_> = values.into_iter().map(|value| (value, 0)).collect();
    check(from, &targets.iter().map(case).collect::<Vec<_>>(), &pairs);
}

#[test]
fn integers_wrap_and_round_to_nearest() {
    for from in [Bool, I8, U16, I32, U32, I64, U64, I128, U128] {
        let all = u128::MAX >> (128 - 8 * from.bytes());
        // Halfway between two floats, and just either side of that.
        let ties = [8, 11, 24, 53].into_iter().flat_map(|digits| {
            (digits..128).step_by(5).map(move |top: u32| 1u128 << top | 1 << (top - digits))
        });
        let near =
            ties.flat_map(|tie| [tie - 1, tie, tie + 1, (tie + 1).wrapping_neg()]).map(|bits| bits & all);
        check_casts(from, &TYPES, samples(from).into_iter().chain(near));
    }
}

#[test]
fn floats_saturate() {
    for from in [F16, BF16, F32, F64] {
        let limits = [0, 7, 8, 15, 16, 31, 32, 63, 64, 100, 127, 128].map(|power| 2f64.powi(power));
        let limits = limits.into_iter().flat_map(|limit| [limit, -limit, limit - 0.5, -limit - 1.0]);
        let near = limits.map(|limit| float_bits(from, limit)).flat_map(|bits| [bits - 1, bits, bits + 1]);
        check_casts(from, &TYPES, samples(from).into_iter().chain(near));
    }
}

#[test]
fn every_16_bit_float_widens_exactly() {
    for from in [F16, BF16] {
        check_casts(from, &[F32], 0..=0xffff);
    }
}

#[test]
fn every_tie_between_16_bit_floats_rounds_to_even() {
    for to in [F16, BF16] {
        let greatest = float_bits(to, f64::INFINITY) - 1;
        let step_above = |bits: u128| float(to, (bits + 1).min(greatest)) - float(to, bits.min(greatest - 1));
        for from in [F32, F64] {
            let ties = (0..=greatest).map(|bits| float_bits(from, float(to, bits) + step_above(bits) / 2.0));
            let sign = 1 << (8 * from.bytes() - 1);
            check_casts(from, &[to], ties.flat_map(|tie| [tie - 1, tie, tie + 1, tie | sign]));
        }
    }
}

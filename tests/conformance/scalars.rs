//! A kernel means what the same Rust means.

use iris::Result;
use iris::prelude::*;

#[iris_kernel]
#[allow(clippy::cast_nan_to_int, clippy::eq_op)]
fn edge_cases(out: View<f64>, big: f32, negative: f32, nan: f32, five: f64, seven: i32, two: i32) {
    out[0] = (300.0 as u8) as f64;
    out[1] = (big as u8) as f64;
    out[2] = (-1.0f32 as u32) as f64;
    out[3] = (negative as u32) as f64;
    out[4] = (f32::NAN as i32) as f64;
    out[5] = (nan as i32) as f64;
    out[6] = -5.0 % 3.0;
    out[7] = -five % 3.0;
    out[8] = (-7 / 2) as f64;
    out[9] = (-seven / two) as f64;
    out[10] = (-7 % 2) as f64;
    out[11] = (-seven % two) as f64;
    out[12] = (nan != nan).cast();
    out[13] = (nan == nan || nan < 0.0 || nan >= 0.0).cast();
}

#[iris::test(ranks = [1], devices = all)]
fn casts_saturate_and_remainders_keep_their_sign(ctx: &Context) -> Result<()> {
    let out = crate::poisoned::<f64>(ctx, 14)?;
    edge_cases::launch(ctx, 1, &out, 300.0, -1.0, f32::NAN, 5.0, 7, 2)?;
    assert_eq!(out.to_vec()?, [255, 255, 0, 0, 0, 0, -2, -2, -3, -3, -1, -1, 1, 0].map(f64::from));
    Ok(())
}

#[iris_kernel]
fn half_arithmetic<T: Float>(out: View<T>, a: T, b: T) {
    out[0] = a * b;
    out[1] = 2.5.cast::<T>() + 2.0.cast::<T>();
    out[2] = (out[1] - b) / b;
}

#[iris::test(ranks = [1], devices = all)]
fn half_floats_round_to_nearest_even(ctx: &Context) -> Result<()> {
    let out = ctx.zeros::<bf16>(3)?;
    half_arithmetic::launch(ctx, 1, &out, bf16::from_f32(1.0078125), bf16::from_f32(1.5))?;
    assert_eq!(out.to_vec()?, [1.515625, 4.5, 2.0].map(bf16::from_f32));
    let out = ctx.zeros::<f16>(3)?;
    half_arithmetic::launch(ctx, 1, &out, f16::from_f32(1.0009766), f16::from_f32(1.5))?;
    assert_eq!(out.to_vec()?, [1.5019531, 4.5, 2.0].map(f16::from_f32));
    Ok(())
}

/// Defines a test that each expression of `a` and `b` has the same result on the device and in plain Rust.
macro_rules! same_as_rust {
    ($name:ident: $ty:ty, $values:expr, |$a:ident, $b:ident| $($expression:expr),* $(,)?) => {
        mod $name {
            use super::*;

            #[iris_kernel]
            fn evaluate(values: View<$ty>, out: Matrix<$ty>) {
                let ($a, $b) = (values[program_ids().0], values[program_ids().1]);
                let row = out.row(program_ids().1 * values.len() + program_id());
                let mut column = 0;
                $(row[column] = ($expression).cast(); column += 1;)*
                assert!(column == row.len());
            }

            #[iris::test(ranks = [1], devices = all)]
            fn matches(ctx: &Context) -> Result<()> {
                let (values, names): (&[$ty], _) = (&$values, [$(stringify!($expression)),*]);
                let out = ctx.zeros::<$ty>([values.len().pow(2), names.len()])?;
                evaluate::launch(ctx, [values.len(); 2], &ctx.from_slice(values)?, &out)?;
                for (index, row) in out.to_vec()?.chunks(names.len()).enumerate() {
                    let ($a, $b) = (values[index % values.len()], values[index / values.len()]);
                    for (column, expected) in [$(($expression).cast::<$ty>()),*].into_iter().enumerate() {
                        let [got, expected] = [row[column], expected].map(|value| format!("{value:?}"));
                        assert_eq!(got, expected, "{} of {:?} and {:?}", names[column], $a, $b);
                    }
                }
                Ok(())
            }
        }
    };
}

macro_rules! integers {
    ($($signed_name:ident: $signed:ty, $unsigned_name:ident: $unsigned:ty;)*) => {$(
        same_as_rust!($signed_name: $signed, [0, 1, -1, 7, -7, 100, <$signed>::MAX, <$signed>::MIN + 1], |a, b|
            a.wrapping_add(b), a.wrapping_sub(b), a.wrapping_mul(b), a.wrapping_neg(), a.saturating_add(b),
            a.saturating_sub(b), a / (b | 1), a % (b | 1), a.div_euclid(b | 1), a.rem_euclid(b | 1), a.abs(),
            a.abs_diff(b), a.min(b), a.max(b), a.clamp(-3, 9), a & b, a | b, a ^ b, !a, -a, a >> (b & 7), a << (b & 7),
            a.wrapping_shr(b as u32), a.rotate_left(b as u32), a.count_ones(), a.leading_zeros(), a < b, a >= b,
            a as f32, a as u8, a as u128 >> 120, (a as f64).sqrt(), a.cast::<bf16>(),
        );
        same_as_rust!($unsigned_name: $unsigned, [0, 1, 2, 7, 64, 100, <$unsigned>::MAX], |a, b|
            a.wrapping_mul(b), a.saturating_add(b), a.saturating_sub(b), a / b.max(1), a % b.max(1),
            a.div_ceil(b.max(1)), (a / 2).next_multiple_of(b % 9 + 1), a.is_multiple_of(b), a.is_power_of_two(),
            a.abs_diff(b), a >> (b & 7), a.wrapping_shl(b as u32), a.rotate_right(b as u32), a.trailing_zeros(),
            a <= b, a > b, a as f32, a as i8, a.cast::<f16>(), a.cast::<bool>(), u128::from(a > b),
        );
    )*};
}

integers! {
    of_i8: i8, of_u8: u8;
    of_i16: i16, of_u16: u16;
    of_i32: i32, of_u32: u32;
    of_i64: i64, of_u64: u64;
    of_i128: i128, of_u128: u128;
    of_isize: isize, of_usize: usize;
}

macro_rules! floats {
    ($($name:ident: $ty:ident, $bits:ty;)*) => {$(
        same_as_rust!($name: $ty, [0.0, 1.0, -2.5, 0.3, 1e30, -1e-40, <$ty>::INFINITY, <$ty>::NAN], |a, b|
            a + b, a - b, a * b, a / b, a % b, -a, a.abs(), a.min(b), a.max(b), a.clamp(-1.0, 2.0), a.floor(), a.ceil(),
            a.trunc(), a.sqrt(), a.recip(), a.mul_add(b, 0.1), a.rem_euclid(b), a.div_euclid(b), a.is_nan(),
            a.is_finite(), a.is_infinite(), a < b, a != b, a as i16, a as u64, a as f32, $ty::from_bits(a.to_bits() ^ 1),
            a.bitcast::<$bits>() >> 9, f16::from_f32(a as f32).to_f32(), exp(a), ln(a), tanh(a), rsqrt(a), fma(a, b, a),
            select(a < b, a, b), abs(a), max(a, b),
        );
    )*};
}

floats! {
    of_f32: f32, u32;
    of_f64: f64, u64;
}

same_as_rust!(of_bool: bool, [false, true], |a, b| a & b, a | b, a ^ b, !a, a == b, a && b, a || b, a as u8 + b as u8 == 1, a.max(b));

#[iris_kernel]
fn echo<T: Element>(out: View<T>, value: T, #[comptime] fixed: T) {
    out[0] = value;
    out[1] = fixed;
}

#[iris::test(ranks = [1], devices = all)]
fn arguments_of_every_width_arrive_whole(ctx: &Context) -> Result<()> {
    fn check<T: Element>(ctx: &Context, value: T, fixed: T) -> Result<()> {
        let out = ctx.zeros::<T>(2)?;
        echo::launch(ctx, 1, &out, value, fixed)?;
        assert_eq!(format!("{:?}", out.to_vec()?), format!("{:?}", [value, fixed]));
        Ok(())
    }
    check(ctx, true, true)?;
    check(ctx, -3i8, i8::MIN)?;
    check(ctx, u16::MAX, 9)?;
    check(ctx, i128::MIN + 5, -1 << 70)?;
    check(ctx, f16::MIN, f16::NAN)?;
    // These values compare equal, but must instantiate two kernels.
    check(ctx, 1.5f64, 0.0)?;
    check(ctx, f64::NAN, -0.0)
}

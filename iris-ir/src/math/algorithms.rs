//! The algorithms, for either float format and either way of running them.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::Arithmetic;
use crate::ir::Comparison::{Eq, Gt, Lt};

/// What differs between `f32` and `f64`. Polynomials are Chebyshev fits, highest power first.
pub(super) struct Format {
    pub fraction_bits: u32,
    pub bias: u64,
    sign: u64,
    sqrt_half: u64,
    /// `ln 2` as a sum. The first part is short, so that its product with any exponent is exact.
    ln_2: [f64; 2],
    /// `exp` is zero at the first and infinite at the second.
    exp_range: [f64; 2],
    /// `(e^r - 1 - r) / r^2` for `|r| <= ln(2) / 2`.
    exp_tail: &'static [f64],
    /// `(2 atanh(s) / s - 2) / s^2`, as a polynomial in `s^2`, for `|s| <= 3 - 2 sqrt(2)`.
    log_tail: &'static [f64],
    /// `tanh` is one from here on.
    tanh_limit: f64,
}

pub(super) const SINGLE: Format = Format {
    fraction_bits: 23,
    bias: 127,
    sign: 1 << 31,
    sqrt_half: (FRAC_1_SQRT_2 as f32).to_bits() as u64,
    ln_2: [0.693115234375, LN_2 - 0.693115234375],
    exp_range: [-105.0, 89.0],
    exp_tail: &[0.00139262504, 0.00836323295, 0.0416665524, 0.166665763, 0.5],
    log_tail: &[0.295809865, 0.399887592, 0.666666865],
    tanh_limit: 10.0,
};

pub(super) const DOUBLE: Format = Format {
    fraction_bits: 52,
    bias: 1023,
    sign: 1 << 63,
    sqrt_half: FRAC_1_SQRT_2.to_bits(),
    ln_2: [2_977_044_472.0 / 4_294_967_296.0, -4.2009150726810846e-11],
    exp_range: [-746.0, 710.0],
    exp_tail: &[
        2.5100472505694996e-8,
        2.7620201591031547e-7,
        2.7557268276905696e-6,
        2.4801521057868204e-5,
        0.00019841269863171557,
        0.0013888888917367081,
        0.008333333333330039,
        0.041666666666623824,
        0.16666666666666669,
        0.5000000000000001,
    ],
    log_tail: &[
        0.14617807153417325,
        0.15331611722055008,
        0.1818289243253687,
        0.22222211089379496,
        0.28571428626253836,
        0.3999999999989889,
        0.666666666666667,
    ],
    tanh_limit: 20.0,
};

/// `e^x = 2^n e^r`.
pub(super) fn exp<A: Arithmetic>(a: &mut A, x: A::Float) -> A::Float {
    let format = a.format();
    let [low, high] = format.exp_range.map(|bound| a.float(bound));
    let x = a.choose((low, Gt, x), low, x);
    let x = a.choose((high, Lt, x), high, x);
    let (_, n, r) = split(a, x);

    let one = a.float(1.0);
    let tail = polynomial(a, format.exp_tail, r);
    let slope = a.fma(tail, r, one);
    let near_one = a.fma(slope, r, one);
    a.scale(near_one, n)
}

/// `log(2^k (1 + f)) = k ln 2 + 2 atanh(s)`, where `s = f / (2 + f)` and `1 + f` is within `sqrt(2)` of one.
pub(super) fn log<A: Arithmetic>(a: &mut A, x: A::Float) -> A::Float {
    let Format { fraction_bits, bias, sqrt_half, ln_2, log_tail, .. } = *a.format();
    let [zero, half, one, two] = [0.0, 0.5, 1.0, 2.0].map(|value| a.float(value));
    let whole = (1u64 << fraction_bits) as f64;

    // Arguments below one are scaled up, which makes subnormals normal.
    let scale = a.float(whole);
    let scaled = a.mul(x, scale);
    let normal = a.choose((x, Lt, one), scaled, x);
    let [plain_bias, scaled_bias] =
        [0, fraction_bits.into()].map(|more| a.float(whole + (bias + more) as f64));
    let k_bias = a.choose((x, Lt, one), scaled_bias, plain_bias);

    // This carries into the exponent just when the significand is at least `sqrt(2)`.
    let (bits, carry) = (a.bits_of(normal), a.bits((bias << fraction_bits) - sqrt_half));
    let bits = a.add_bits(bits, carry);
    let (fraction, least) = (a.and(bits, (1 << fraction_bits) - 1), a.bits(sqrt_half));
    let significand = a.add_bits(fraction, least);
    let significand = a.with_bits(significand);
    let (exponent, whole_bits) = (a.shr(bits, fraction_bits), a.bits_of(scale));
    let k = a.add_bits(exponent, whole_bits);
    let k = a.with_bits(k);
    let k = a.sub(k, k_bias);

    // `2 atanh(s) = f - f^2/2 + s (f^2/2 + s^2 tail)`, summed from the smallest term up.
    let f = a.sub(significand, one);
    let denominator = a.add(f, two);
    let s = a.div(f, denominator);
    let s_squared = a.mul(s, s);
    let tail = polynomial(a, log_tail, s_squared);
    let half_f = a.mul(f, half);
    let half_square = a.mul(half_f, f);
    let factor = a.fma(s_squared, tail, half_square);
    let [ln_2_high, ln_2_low] = ln_2.map(|part| a.float(part));
    let sum = a.mul(k, ln_2_low);
    let sum = a.fma(s, factor, sum);
    let sum = a.sub(sum, half_square);
    let sum = a.add(sum, f);
    let sum = a.fma(k, ln_2_high, sum);

    let [infinity, minus_infinity, nan] =
        [f64::INFINITY, f64::NEG_INFINITY, f64::NAN].map(|value| a.float(value));
    let positive = a.choose((x, Lt, infinity), sum, x);
    let other = a.choose((x, Eq, zero), minus_infinity, nan);
    a.choose((x, Gt, zero), positive, other)
}

/// `tanh |x| = m / (m + 2)`, where `m = e^(2|x|) - 1` is found without cancellation.
pub(super) fn tanh<A: Arithmetic>(a: &mut A, x: A::Float) -> A::Float {
    let format = a.format();
    let [one, two, limit] = [1.0, 2.0, format.tanh_limit].map(|value| a.float(value));
    let bits = a.bits_of(x);
    let size = a.and(bits, format.sign - 1);
    let size = a.with_bits(size);
    let size = a.choose((limit, Lt, size), limit, size);
    let doubled = a.add(size, size);
    let (exponent, _, r) = split(a, doubled);

    let (tail, r_squared) = (polynomial(a, format.exp_tail, r), a.mul(r, r));
    let near_zero = a.fma(tail, r_squared, r);
    let power = power_of_two(a, exponent);
    let power_less_one = a.sub(power, one);
    let m = a.fma(near_zero, power, power_less_one);
    let denominator = a.add(m, two);
    let quotient = a.div(m, denominator);

    let (quotient, sign) = (a.bits_of(quotient), a.and(bits, format.sign));
    let signed = a.add_bits(quotient, sign);
    a.with_bits(signed)
}

/// Splits `x` into `n ln 2 + r`. Gives a word whose low bits are `n` plus the format's bias, `n` and `r`.
fn split<A: Arithmetic>(a: &mut A, x: A::Float) -> (A::Bits, A::Float, A::Float) {
    let format = a.format();
    // Floats of this size have no fraction, so adding it rounds to an integer.
    let rounder = a.float(((3 << (format.fraction_bits - 1)) + format.bias) as f64);
    let log2_e = a.float(LOG2_E);
    let rounded = a.fma(x, log2_e, rounder);
    let n = a.sub(rounded, rounder);
    let r = format.ln_2.iter().fold(x, |r, part| {
        let part = a.float(-part);
        a.fma(n, part, r)
    });
    (a.bits_of(rounded), n, r)
}

/// The float whose biased exponent is the low bits of `exponent`.
fn power_of_two<A: Arithmetic>(a: &mut A, exponent: A::Bits) -> A::Float {
    let bits = a.shl(exponent, a.format().fraction_bits);
    a.with_bits(bits)
}

fn polynomial<A: Arithmetic>(a: &mut A, coefficients: &[f64], x: A::Float) -> A::Float {
    let highest = a.float(coefficients[0]);
    coefficients[1..].iter().fold(highest, |sum, &coefficient| {
        let coefficient = a.float(coefficient);
        a.fma(sum, x, coefficient)
    })
}

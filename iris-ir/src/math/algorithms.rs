//! The algorithms, generic over `f32`, `f64` and IR values.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::Float;
use crate::ir::Comparison::{Eq, Gt, Lt};

/// What differs between `f32` and `f64`. Polynomials are Chebyshev fits, highest power first.
pub(super) struct Format {
    pub fraction_bits: usize,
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
    /// `tanh` rounds to one for arguments from this one up.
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
pub(super) fn exp<F: Float>(x: F) -> F {
    let Format { exp_range: [low, high], exp_tail, .. } = *x.format();
    let [low, high, one] = [low, high, 1.0].map(|value| x.constant(value));
    let x = F::select((low, Gt, x), low, x);
    let (_, n, r) = split(F::select((high, Lt, x), high, x));
    polynomial(exp_tail, r).fma(r, one).fma(r, one).scale(n)
}

/// `2^x = 2^n e^r`, where `n` is the whole number nearest to `x`.
pub(super) fn exp2<F: Float>(x: F) -> F {
    let Format { exp_range, exp_tail, fraction_bits, .. } = *x.format();
    let [low, high] = exp_range.map(|limit| x.constant(limit * LOG2_E));
    let x = F::select((low, Gt, x), low, x);
    let x = F::select((high, Lt, x), high, x);
    // A float as large as `rounder` has no fraction.
    let [rounder, one] = [(3_u64 << (fraction_bits - 1)) as f64, 1.0].map(|value| x.constant(value));
    let n = x + rounder - rounder;
    let r = (x - n) * x.constant(LN_2);
    polynomial(exp_tail, r).fma(r, one).fma(r, one).scale(n)
}

/// `log(2^k (1 + f)) = k ln 2 + 2 atanh(s)`, where `s = f / (2 + f)` and `1 + f` is within `sqrt(2)` of one.
pub(super) fn log<F: Float>(x: F) -> F {
    let Format { fraction_bits, bias, sqrt_half, ln_2, log_tail, .. } = *x.format();
    let [zero, half, one, two] = [0.0, 0.5, 1.0, 2.0].map(|value| x.constant(value));
    let whole = (1u64 << fraction_bits) as f64;

    // Arguments below one are scaled up, which makes subnormals normal.
    let scale = x.constant(whole);
    let normal = F::select((x, Lt, one), x * scale, x);
    let [plain_bias, scaled_bias] =
        [0, fraction_bits as u64].map(|it| x.constant(whole + (bias + it) as f64));
    let k_bias = F::select((x, Lt, one), scaled_bias, plain_bias);

    // This addition carries into the exponent exactly when the significand is at least `sqrt(2)`.
    let bits = normal.to_bits() + x.constant_bits((bias << fraction_bits) - sqrt_half);
    let fraction = bits & x.constant_bits((1 << fraction_bits) - 1);
    let significand = F::from_bits(fraction + x.constant_bits(sqrt_half));
    let k = F::from_bits((bits >> fraction_bits) + scale.to_bits()) - k_bias;

    // `2 atanh(s) = f - f^2/2 + s (f^2/2 + s^2 tail)`, summed from the smallest term up.
    let f = significand - one;
    let s = f / (f + two);
    let s_squared = s * s;
    let (tail, half_square) = (polynomial(log_tail, s_squared), f * half * f);
    let [ln_2_high, ln_2_low] = ln_2.map(|part| x.constant(part));
    let sum = k.fma(ln_2_high, s.fma(s_squared.fma(tail, half_square), k * ln_2_low) - half_square + f);

    let [infinity, minus_infinity, nan] =
        [f64::INFINITY, f64::NEG_INFINITY, f64::NAN].map(|it| x.constant(it));
    let positive = F::select((x, Lt, infinity), sum, x);
    F::select((x, Gt, zero), positive, F::select((x, Eq, zero), minus_infinity, nan))
}

/// `tanh |x| = m / (m + 2)`, where `m = e^(2|x|) - 1` is found without cancellation.
pub(super) fn tanh<F: Float>(x: F) -> F {
    let Format { fraction_bits, sign, exp_tail, tanh_limit, .. } = *x.format();
    let [one, two, limit] = [1.0, 2.0, tanh_limit].map(|value| x.constant(value));
    let bits = x.to_bits();
    let magnitude = F::from_bits(bits & x.constant_bits(sign - 1));
    let magnitude = F::select((limit, Lt, magnitude), limit, magnitude);
    let (exponent, _, r) = split(magnitude + magnitude);

    let near_zero = polynomial(exp_tail, r).fma(r * r, r);
    let two_to_n = F::from_bits(exponent << fraction_bits);
    let m = near_zero.fma(two_to_n, two_to_n - one);
    F::from_bits((m / (m + two)).to_bits() + (bits & x.constant_bits(sign)))
}

/// Splits `x` into `n ln 2 + r`. Returns a word whose low bits are the biased exponent of `2^n`, then `n` and `r`.
fn split<F: Float>(x: F) -> (F::Bits, F, F) {
    let format = x.format();
    // Floats of this size have no fraction, so adding it rounds to an integer.
    let rounder = x.constant(((3 << (format.fraction_bits - 1)) + format.bias) as f64);
    let rounded = x.fma(x.constant(LOG2_E), rounder);
    let n = rounded - rounder;
    let r = format.ln_2.iter().fold(x, |r, part| n.fma(x.constant(-part), r));
    (rounded.to_bits(), n, r)
}

fn polynomial<F: Float>(coefficients: &[f64], x: F) -> F {
    coefficients[1..].iter().fold(x.constant(coefficients[0]), |sum, &next| sum.fma(x, x.constant(next)))
}

//! Rounding to odd: the first of two steps from a wide number to a 16-bit float.
//!
//! Rounding to nearest twice can go wrong, because the first step may land exactly halfway between two results of
//! the second. So the first step cuts off the digits that an `f32` cannot hold, and sets its last bit if any of them
//! was set. Such a value is never halfway, and the second step gives what one rounding would.

/// `value` as an `f32`, rounded to odd.
pub fn float_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    let towards_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(towards_zero | 1)
}

/// The integer of this sign and magnitude as an `f32`, rounded to odd.
pub fn integer_to_odd(is_negative: bool, magnitude: u128) -> f32 {
    let dropped = (u128::BITS - f32::MANTISSA_DIGITS).saturating_sub(magnitude.leading_zeros());
    let is_inexact = magnitude.trailing_zeros() < dropped;
    let rounded = (((magnitude >> dropped) | u128::from(is_inexact)) << dropped) as f32;
    if is_negative { -rounded } else { rounded }
}

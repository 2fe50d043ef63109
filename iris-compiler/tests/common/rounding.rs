//! Rounds to a 16-bit float in one step, by arithmetic that shares nothing with the compiler's.

/// The nearest number of `digits` binary digits, none of them below `2^least_power`. A tie goes to the even one.
pub fn nearest(value: f64, digits: i32, least_power: i32) -> f64 {
    if !value.is_finite() {
        return value;
    }
    let top = (value.to_bits() >> 52 & 0x7ff) as i32 - 1023;
    let unit = 2f64.powi((top + 1 - digits).max(least_power));
    (value / unit).round_ties_even() * unit
}

/// An `f64` that rounds to few digits as `magnitude` does: its 40 highest digits, and a half if any other is set.
pub fn sticky(magnitude: u128) -> f64 {
    let dropped = 88_u32.saturating_sub(magnitude.leading_zeros());
    let half = if magnitude.is_multiple_of(1 << dropped) { 0.0 } else { 0.5 };
    ((magnitude >> dropped) as f64 + half) * 2f64.powi(dropped as i32)
}

//! The average of values whose sum overflows.
//!
//! Beside the plain sum, such a reduction keeps a *scaled sum*: the sum of the values divided by `1 << SCALE_BITS`, which
//! cannot overflow. Both are ordinary sums, so every algorithm can add them up in its own order.

use iris::prelude::*;

/// A group has at most 2^14 members, so a sum of scaled values has a bit to spare.
const SCALE_BITS: u32 = 15;
const SCALE: f32 = (1 << SCALE_BITS) as f32;

#[iris_fn]
pub(super) fn scale_float<A: Float, const R: usize, const C: usize>(values: Tile<A, R, C>) -> Tile<A, R, C> {
    values * comptime!(SCALE.recip().cast::<A>())
}

/// Scaling loses the low bits of the tiniest values, so the scaled sum is used only where the plain sum is not finite.
#[iris_fn]
pub(super) fn average_of_floats<A: Float, const R: usize, const C: usize>(
    sum: Tile<A, R, C>,
    scaled: Tile<A, R, C>,
    members: A,
) -> Tile<A, R, C> {
    let is_finite = abs(sum).lt(A::GREATEST);
    let average = select(is_finite, sum, scaled) / members;
    select(is_finite, average, average * comptime!(SCALE.cast::<A>()))
}

#[iris_fn]
pub(super) fn scale_integer<A: Integer, const R: usize, const C: usize>(
    values: Tile<A, R, C>,
) -> Tile<A, R, C> {
    values >> SCALE_BITS
}

/// A long division in two steps. The scaled sum gives the high bits of the average. The remainder of the true sum is
/// then small, so the wrapped `sum` gives it exactly.
#[iris_fn]
pub(super) fn average_of_integers<A: Integer, const R: usize, const C: usize>(
    sum: Tile<A, R, C>,
    scaled: Tile<A, R, C>,
    members: A,
) -> Tile<A, R, C> {
    let high = (scaled / members) << SCALE_BITS;
    let rest = sum.wrapping_sub(high.wrapping_mul(members));
    // For a negative average, toward zero is upward.
    let rounds_up = high.lt(A::ZERO) & rest.gt(A::ZERO);
    high + select(rounds_up, rest + (members - A::ONE), rest) / members
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_exact_up_to_the_largest_group() {
        fn check<A: Integer>(first: A, others: A, members: i128) {
            let (count, scale) =
                ((members - 1).cast::<A>(), |value| scale_integer(Tile::<A, 1>::splat(value)));
            let sum = Tile::splat(others).wrapping_mul(count).wrapping_add(first);
            let average = average_of_integers(sum, scale(others) * count + scale(first), members.cast());
            let expected = (first.cast::<i128>() + others.cast::<i128>() * (members - 1)) / members;
            assert_eq!(
                average.reduce(Reduction::Max),
                expected.cast::<A>(),
                "{first} and {others} on {members}"
            );
        }
        let values = [i32::MIN, i32::MIN + 1, -98_305, -32_769, -32_768, -1, 0, 1, 32_767, 32_768, i32::MAX];
        for members in [1, 2, 3, 7, 16_383, 16_384] {
            for (first, others) in values.iter().flat_map(|&first| values.map(|others| (first, others))) {
                check(first, others, members);
                check(first as u32, others as u32, members);
            }
        }
    }
}

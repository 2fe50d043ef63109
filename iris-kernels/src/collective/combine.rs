//! How a reduction combines values, and in which type.

use iris::DType;
use iris::lang::{maximum, minimum};
use iris::prelude::*;

use super::average::{average_of_floats, average_of_integers, scale_float, scale_integer};

/// What a reduction computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least, or NaN if any value is one.
    Min,
    /// The greatest, or NaN if any value is one.
    Max,
    /// The sum divided by the number of members, even where the sum does not fit the type. Integers round toward zero.
    Average,
}

impl ReduceOp {
    pub(super) const ALL: [Self; 5] = [Self::Sum, Self::Product, Self::Min, Self::Max, Self::Average];
}

/// A type that collectives reduce: every [`Number`].
pub trait Reducible: Number {
    /// The type of the running total: `f32` for `f16` and `bf16`, 32 bits for narrower integers, and else the type
    /// itself. A result is rounded once, at the end.
    type Accumulator: Accumulator + Reducible;
}

/// A type in which reductions keep their running total.
#[iris_fn]
pub trait Accumulator: Number {
    /// The greatest finite value.
    #[doc(hidden)]
    const GREATEST_FINITE: Self;

    /// Combines two tiles, lane by lane. For [`ReduceOp::Average`] it adds.
    fn combine<const R: usize, const C: usize>(
        a: Tile<Self, R, C>,
        b: Tile<Self, R, C>,
        #[comptime] op: ReduceOp,
    ) -> Tile<Self, R, C>;

    /// Combines `tile` into the elements of `totals` from `at` on, with relaxed atomic operations.
    #[doc(hidden)]
    fn combine_atomically<const N: usize>(
        totals: View<Self>,
        at: usize,
        tile: Tile<Self, N>,
        #[comptime] op: ReduceOp,
    );

    /// The terms of an average's scaled sum.
    #[doc(hidden)]
    fn scale<const R: usize, const C: usize>(values: Tile<Self, R, C>) -> Tile<Self, R, C>;

    /// The average of `members` values, from their sum, which may have overflowed, and their scaled sum.
    #[doc(hidden)]
    fn average<const R: usize, const C: usize>(
        sum: Tile<Self, R, C>,
        scaled: Tile<Self, R, C>,
        members: Self,
    ) -> Tile<Self, R, C>;
}

/// Whether an atomic addition can compute `op`. NVIDIA's flushes `f32` subnormals to zero, which an average must keep.
fn can_add_atomically(op: ReduceOp, accumulator: DType) -> bool {
    op == ReduceOp::Sum || op == ReduceOp::Average && accumulator != DType::F32
}

/// [`Accumulator::combine_atomically`] by compare-and-swap, where no atomic instruction will do. `Bits` has the size of
/// `A`.
#[iris_fn]
fn combine_by_exchange<A: Accumulator, Bits: AtomicInteger, const N: usize>(
    totals: View<A>,
    at: usize,
    tile: Tile<A, N>,
    #[comptime] op: ReduceOp,
) {
    let place = totals.reinterpret::<Bits>().tile::<N>(at);
    let mut expected = atomic(place).ordering(Relaxed).load();
    loop {
        let new = A::combine(expected.bitcast::<A>(), tile, op).bitcast::<Bits>();
        let seen = atomic(place).ordering(Relaxed).compare_exchange(expected, new);
        let has_lost = seen.ne(expected);
        if !any(has_lost) {
            break;
        }
        expected = seen.mask(has_lost);
    }
}

macro_rules! reducible {
    ($($($ty:ty),* => $accumulator:ty;)*) => {$($(
        impl Reducible for $ty {
            type Accumulator = $accumulator;
        }
    )*)*};
}

reducible! {
    f16, bf16, f32 => f32;
    f64 => f64;
    i8, i16, i32 => i32;
    u8, u16, u32 => u32;
    i64, isize => i64;
    u64, usize => u64;
    i128 => i128;
    u128 => u128;
}

macro_rules! accumulators {
    ($($ty:ty: |$a:ident, $b:ident| $sum:expr, $product:expr, $scale:ident, $average:ident $(, $bits:ty)?;)*) => {$(
        #[iris_fn]
        impl Accumulator for $ty {
            const GREATEST_FINITE: Self = Self::MAX;

            fn combine<const R: usize, const C: usize>(
                $a: Tile<Self, R, C>,
                $b: Tile<Self, R, C>,
                #[comptime] op: ReduceOp,
            ) -> Tile<Self, R, C> {
                match op {
                    ReduceOp::Sum | ReduceOp::Average => $sum,
                    ReduceOp::Product => $product,
                    ReduceOp::Min => minimum($a, $b),
                    ReduceOp::Max => maximum($a, $b),
                }
            }

            #[allow(unused_variables, unreachable_code, reason = "128-bit integers have no atomics")]
            fn combine_atomically<const N: usize>(
                totals: View<Self>,
                at: usize,
                tile: Tile<Self, N>,
                #[comptime] op: ReduceOp,
            ) {
                $(
                    if comptime!(can_add_atomically(op, Self::DTYPE)) {
                        atomic(totals.tile::<N>(at)).ordering(Relaxed).fetch_add(tile);
                    } else {
                        combine_by_exchange::<Self, $bits, N>(totals, at, tile, op);
                    }
                    return;
                )?
                panic!("128-bit integers have no atomic operations");
            }

            fn scale<const R: usize, const C: usize>(values: Tile<Self, R, C>) -> Tile<Self, R, C> {
                $scale(values)
            }

            fn average<const R: usize, const C: usize>(
                sum: Tile<Self, R, C>,
                scaled: Tile<Self, R, C>,
                members: Self,
            ) -> Tile<Self, R, C> {
                $average(sum, scaled, members)
            }
        }
    )*};
}

accumulators! {
    f32: |a, b| a + b, a * b, scale_float, average_of_floats, u32;
    f64: |a, b| a + b, a * b, scale_float, average_of_floats, u64;
    i32: |a, b| a.wrapping_add(b), a.wrapping_mul(b), scale_integer, average_of_integers, u32;
    u32: |a, b| a.wrapping_add(b), a.wrapping_mul(b), scale_integer, average_of_integers, u32;
    i64: |a, b| a.wrapping_add(b), a.wrapping_mul(b), scale_integer, average_of_integers, u64;
    u64: |a, b| a.wrapping_add(b), a.wrapping_mul(b), scale_integer, average_of_integers, u64;
    i128: |a, b| a.wrapping_add(b), a.wrapping_mul(b), scale_integer, average_of_integers;
    u128: |a, b| a.wrapping_add(b), a.wrapping_mul(b), scale_integer, average_of_integers;
}

//! Comptime values as keys of a kernel's instantiations, and the limit on what they unroll to.

use std::{fmt, ptr};

use iris::Result;
use iris::prelude::*;

#[iris_kernel]
fn starts_with_a_block(out: View<i32>, #[comptime] is_large: bool) {
    out[0] = comptime!(if is_large { 12 } else { 6 } / 3);
    out[1] = comptime!(if is_large { 12 } else { 6 } - 3);
}

#[iris::test(ranks = [1])]
fn a_comptime_expression_may_start_with_a_block(ctx: &Context) -> Result<()> {
    let out = ctx.zeros::<i32>(2)?;
    starts_with_a_block::launch(ctx, 1, &out, true)?;
    assert_eq!(out.to_vec()?, [4, 9]);
    Ok(())
}

/// A type whose `Debug` hides the sign of a zero, as `==` does.
#[derive(Clone, Copy, PartialEq)]
struct Opaque(u8, f64);

impl fmt::Debug for Opaque {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Opaque")
    }
}

#[iris_kernel]
fn bits_of(
    #[comptime] maybe: Option<f32>,
    #[comptime] table: &'static [(u8, bf16)],
    #[comptime] opaque: Opaque,
    out: View<u64>,
) {
    out[0] = comptime!(maybe.map_or(1, |value| value.to_bits().into()));
    out[1] = comptime!(table[0].1.to_bits().into());
    out[2] = comptime!(opaque.1.to_bits());
}

#[iris::test(ranks = [1], devices = all)]
fn floats_at_any_depth_are_told_apart_by_their_bits(ctx: &Context) -> Result<()> {
    let out = ctx.zeros::<u64>(3)?;
    let payload = f32::from_bits(f32::NAN.to_bits() | 1 << 16);
    for value in [0.0, -0.0, f32::NAN, -f32::NAN, payload] {
        for (maybe, narrow, wide) in [(value, 1.0, 1.0), (1.0, value, 1.0), (1.0, 1.0, value)] {
            let (narrow, wide) = (bf16::from_f32(narrow), f64::from(wide));
            bits_of::launch(ctx, 1, Some(maybe), vec![(0, narrow)].leak(), Opaque(0, wide), &out)?;
            assert_eq!(out.to_vec()?, [maybe.to_bits().into(), narrow.to_bits().into(), wide.to_bits()]);
        }
    }
    Ok(())
}

#[test]
fn values_with_the_same_bits_share_a_kernel() -> Result<()> {
    for (maybe, value) in [(Some(f32::NAN), f32::NAN), (None, 0.0), (Some(-0.0), 2.0)] {
        let kernel =
            || bits_of::kernel(maybe, vec![(7, bf16::from_f32(value))].leak(), Opaque(7, value.into()));
        assert!(ptr::eq(kernel()?, kernel()?), "{maybe:?} and {value}");
    }
    Ok(())
}

#[iris_kernel]
fn unrolled(out: View<u64>, #[comptime] rounds: usize, #[comptime] stores: bool) {
    for round in comptime!(0..rounds) {
        if stores {
            out[round] = 1;
        }
    }
}

#[test]
fn a_kernel_past_the_size_limit_is_refused() {
    for stores in [false, true] {
        let error = unrolled::kernel(100_000_000, stores).unwrap_err().to_string();
        assert!(error.contains("more than 250000 operations") && error.contains(file!()), "{error}");
    }
    assert!(unrolled::kernel(2_000, true).is_ok());
}

/// A type that treats -0.0 and 0.0 as equal, as wrappers that order floats do.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Ordered(f32);

impl Eq for Ordered {}

#[iris_kernel]
fn invert(#[comptime] divisor: Ordered, out: View<f32>) {
    out[0] = 1.0 / divisor.0;
}

#[test]
fn the_zeros_of_a_type_that_is_eq_are_told_apart() -> Result<()> {
    assert!(!ptr::eq(invert::kernel(Ordered(0.0))?, invert::kernel(Ordered(-0.0))?));
    Ok(())
}

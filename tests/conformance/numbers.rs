//! Rounding, NaNs and the order of evaluation.

use iris::Result;
use iris::lang::{maximum, minimum};
use iris::prelude::*;

use crate::poisoned;

#[iris_kernel]
fn narrow<T: Number, U: Float>(x: View<T>, out: View<U>, #[comptime] known: T) {
    let runtime = x[0];
    store(out.tile::<2>(0), load(x.tile::<2>(0)).cast::<U>());
    out[2] = runtime.cast();
    store(out.tile::<1>(3), Tile::splat(known).cast::<U>());
}

/// `value` lies just above halfway between two `U`s, so close that an `f32` cannot tell.
fn check_cast<T: Number, U: Float>(ctx: &Context, value: T, expected: f64) -> Result<()> {
    let out = poisoned::<U>(ctx, 4)?;
    narrow::launch::<T, U>(ctx, 1, &ctx.full(2, value)?, &out, value)?;
    let got: Vec<f64> = out.to_vec()?.into_iter().chain([value.cast()]).map(U::cast).collect();
    assert_eq!(got, [expected; 5], "{value} to {}", U::DTYPE);
    Ok(())
}

#[iris::test(ranks = [1], devices = all)]
fn a_cast_to_16_bits_rounds_once(ctx: &Context) -> Result<()> {
    let power = |exponent| 2_f64.powi(exponent);
    check_cast::<i32, bf16>(ctx, (1 << 24) + (1 << 16) + 1, power(24) + power(17))?;
    check_cast::<i64, bf16>(ctx, -(1 << 60) - (1 << 52) - 1, -power(60) - power(53))?;
    check_cast::<u128, bf16>(ctx, (1 << 127) + (1 << 119) + 1, power(127) + power(120))?;
    check_cast::<f64, bf16>(ctx, 1.0 + power(-8) + power(-50), 1.0 + power(-7))?;
    check_cast::<f64, f16>(ctx, 1.0 + power(-11) + power(-50), 1.0 + power(-10))?;
    check_cast::<f64, f16>(ctx, power(-25) + power(-70), power(-24))
}

#[iris_kernel]
fn extremes<T: Float>(x: Matrix<T>, out: Matrix<T>) {
    let tile = load(x.tile::<4, 40>(0, 0));
    out[(0, 0)] = tile.reduce(Reduction::Min);
    out[(0, 1)] = tile.reduce(Reduction::Max);
    out[(0, 2)] = tile.mask(tile.eq(tile)).reduce(Reduction::Max);
    store(out.row(1).tile(0), tile.reduce_rows(Reduction::Max));
    store(out.row(2).tile(0), tile.reduce_columns(Reduction::Min));
    let (first, second) = (load(x.row(0).tile::<3>(0)), load(x.row(1).tile::<3>(0)));
    store(out.row(3).tile(0), maximum(first, second));
    store(out.row(4).tile(0), minimum(second, first));
    store(out.row(5).tile(0), max(first, second));
}

fn check_extremes<T: Float>(ctx: &Context) -> Result<()> {
    let nan = f32::NAN;
    let x = ctx.from_fn([3, 3], |i| if i == 4 { nan } else { i as f32 }.cast::<T>())?;
    let out = poisoned::<T>(ctx, [6, 3])?;
    extremes::launch::<T>(ctx, 1, &x, &out)?;
    let got: Vec<f32> = out.to_vec()?.into_iter().map(T::cast).collect();
    let expected = [
        [nan, nan, 8.0],
        [2.0, nan, 8.0],
        [0.0, nan, 2.0],
        [3.0, nan, 5.0],
        [0.0, nan, 2.0],
        [3.0, 1.0, 5.0],
    ];
    assert_eq!(format!("{got:?}"), format!("{:?}", expected.concat()), "{}", T::SCALAR);
    Ok(())
}

#[iris::test(ranks = [1], devices = all)]
fn a_live_nan_wins_a_reduction_but_loses_to_max(ctx: &Context) -> Result<()> {
    check_extremes::<f32>(ctx)?;
    check_extremes::<f64>(ctx)?;
    check_extremes::<bf16>(ctx)
}

#[iris_fn]
fn ticket(counter: View<usize>) -> usize {
    atomic(counter.at(0)).fetch_add(1)
}

#[iris_kernel]
fn assign_in_order(counter: View<usize>, out: Matrix<usize>) {
    out.row(ticket(counter) - 1)[ticket(counter)] = ticket(counter) + 10;
    out.row(ticket(counter) - 3)[ticket(counter) - 5] += ticket(counter);
    let mut at = 0;
    out[(2, at)] = {
        at += 1;
        7
    };
}

#[iris::test(ranks = [1], devices = all)]
fn an_assignment_evaluates_its_value_then_its_view_then_its_index(ctx: &Context) -> Result<()> {
    let (mut expected, mut tickets) = ([[0_usize; 3]; 3], 0_usize..);
    let mut next = || tickets.next().unwrap();
    expected[next() - 1][next()] = next() + 10;
    expected[next() - 3][next() - 5] += next();
    expected[2][1] = 7;

    let (counter, out) = (ctx.zeros::<usize>(1)?, ctx.zeros::<usize>([3, 3])?);
    assign_in_order::launch(ctx, 1, &counter, &out)?;
    assert_eq!((out.to_vec()?, counter.to_vec()?), (expected.concat(), vec![6]));
    Ok(())
}

#[test]
fn a_dtype_has_its_types_name_and_size() {
    fn dtype<T: Element>() -> iris::DType {
        assert_eq!(Some(&*T::DTYPE.to_string()), std::any::type_name::<T>().rsplit("::").next());
        assert_eq!(T::DTYPE.bytes(), size_of::<T>());
        T::DTYPE
    }
    macro_rules! dtypes {
        ($($ty:ty)*) => { [$(dtype::<$ty>()),*] };
    }
    assert_eq!(iris::DType::ALL, dtypes!(bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f16 bf16 f32 f64));
    assert!(iris::DType::ALL.iter().zip(0..).all(|(&dtype, position)| dtype as u8 == position));
    assert_eq!([isize::DTYPE, usize::DTYPE], [i64::DTYPE, u64::DTYPE]);
}

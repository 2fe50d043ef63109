//! Generics, comptime values, helpers and traits.

use iris::Result;
use iris::prelude::*;

#[iris_fn]
trait Combine: Copy {
    const IDENTITY: i32;

    fn combine(self, a: Tile<i32, 4>, b: Tile<i32, 4>) -> Tile<i32, 4>;

    fn start() -> Tile<i32, 4> {
        Tile::splat(Self::IDENTITY)
    }

    fn twice(&self, a: Tile<i32, 4>, b: Tile<i32, 4>) -> Tile<i32, 4> {
        self.combine(self.combine(a, b), b)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Product;

#[iris_fn]
impl Combine for Product {
    const IDENTITY: i32 = 1;

    fn combine(self, a: Tile<i32, 4>, b: Tile<i32, 4>) -> Tile<i32, 4> {
        a * b
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct ScaledSum {
    scale: i32,
}

#[iris_fn]
impl Combine for ScaledSum {
    const IDENTITY: i32 = 0;

    fn combine(self, a: Tile<i32, 4>, b: Tile<i32, 4>) -> Tile<i32, 4> {
        a + b * self.scale
    }
}

#[iris_fn]
impl ScaledSum {
    fn by(scale: i32) -> Self {
        Self { scale }
    }
}

#[iris_kernel]
fn fold<Op>(data: View<i32>, scale: i32, #[comptime] op: Op)
where
    Op: Combine + PartialEq + std::fmt::Debug + Send + Sync,
{
    let folded = op.twice(Op::start(), load(data.tile(0)));
    store(data.tile(0), ScaledSum::by(scale).combine(folded, Tile::splat(1)));
}

#[iris::test(ranks = [1], devices = all)]
fn traits_and_structs_have_device_methods(ctx: &Context) -> Result<()> {
    let data = ctx.arange::<i32>(4)?;
    fold::launch(ctx, 1, &data, 100, Product)?;
    assert_eq!(data.to_vec()?, [100, 101, 104, 109]);
    fold::launch(ctx, 1, &data, -1, ScaledSum { scale: 5 })?;
    assert_eq!(data.to_vec()?, [999, 1009, 1039, 1089]);
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Activation {
    Identity,
    Clip { low: i32, high: i32 },
    Power(u32),
}

#[iris_fn]
fn power(base: i32, #[comptime] exponent: u32) -> i32 {
    if exponent == 0 { 1 } else { base * power(base, exponent - 1) }
}

#[iris_kernel]
fn activate(data: View<i32>, #[comptime] activation: Activation, #[comptime] bias: Option<i32>) {
    let x = data[program_id()];
    let y = match activation {
        Activation::Identity | Activation::Power(1) => x,
        Activation::Clip { low, high } if low <= high => x.clamp(low, high),
        Activation::Clip { .. } => return,
        Activation::Power(exponent) => power(x, exponent),
    };
    data[program_id()] = if let Some(bias) = bias { y + bias } else { y };
}

#[iris::test(ranks = [1], devices = all)]
fn comptime_values_choose_the_code(ctx: &Context) -> Result<()> {
    for (activation, bias, expected) in [
        (Activation::Identity, None, [0, 1, 2, 3]),
        (Activation::Clip { low: 1, high: 2 }, Some(10), [11, 11, 12, 12]),
        (Activation::Clip { low: 2, high: 1 }, Some(10), [0, 1, 2, 3]),
        (Activation::Power(3), None, [0, 1, 8, 27]),
    ] {
        let data = ctx.arange::<i32>(4)?;
        activate::launch(ctx, 4, &data, activation, bias)?;
        assert_eq!(data.to_vec()?, expected, "{activation:?}");
    }
    Ok(())
}

#[test]
fn each_instantiation_is_staged_once() -> Result<()> {
    let kernel = |exponent| activate::kernel(Activation::Power(exponent), None);
    assert!(std::ptr::eq(kernel(2)?, kernel(2)?));
    assert_ne!(kernel(2)?.ir().body, kernel(4)?.ir().body);
    Ok(())
}

/// A user's function that shadows one of the prelude.
#[iris_fn]
fn sum(a: u8, b: u8) -> (u8, bool) {
    (a.wrapping_add(b), a > u8::MAX - b)
}

#[iris_kernel]
fn call_other_crates(src: View<u8>, dst: Symmetric<u8>) {
    use iris::kernels::transfer::put as library_put;
    library_put::<u8, 4>(src, dst, next_rank(), LoadCache::Global, StoreCache::WriteBack);
    let (total, carried) = sum(src[3], 254);
    iris::lang::store(dst.on(next_rank()).at(4), total + carried as u8);
}

#[iris::test(ranks = [2], devices = all)]
fn functions_of_other_crates_and_renamed_ones_can_be_called(ctx: &Context) -> Result<()> {
    let dst = crate::poisoned::<u8>(ctx, 5)?;
    call_other_crates::launch(ctx, 1, &ctx.arange::<u8>(4)?, &dst)?;
    ctx.barrier()?;
    assert_eq!(dst.to_vec()?, [0, 1, 2, 3, 2]);
    Ok(())
}

macro_rules! kernel_with_a_hidden_variable {
    ($x:ident, $expression:expr) => {
        #[iris_kernel]
        fn hygienic(out: View<i32>, $x: i32) {
            let x = out[0];
            out[0] = x + $expression;
        }
    };
}
kernel_with_a_hidden_variable!(x, x * 10);

#[iris::test(ranks = [1], devices = all)]
fn a_macro_s_variable_does_not_capture_the_user_s(ctx: &Context) -> Result<()> {
    let out = ctx.ones::<i32>(1)?;
    hygienic::launch(ctx, 1, &out, 4)?;
    assert_eq!(out.to_vec()?, [41]);
    Ok(())
}

#[iris_fn]
fn factorial(n: u32) -> u32 {
    if n == 0 { 1 } else { n * factorial(n - 1) }
}

struct Guard(View<u32>);

impl Drop for Guard {
    fn drop(&mut self) {}
}

struct Wrapper {
    view: View<u32>,
}

impl std::ops::Deref for Wrapper {
    type Target = View<u32>;

    fn deref(&self) -> &View<u32> {
        &self.view
    }
}

#[iris_kernel]
fn misuse(out: View<u32>, #[comptime] case: u8) {
    match case {
        0 => out[0] = factorial(out[0]),
        1 => out[0] = power(2, out[0]) as u32,
        3 => out[0] = Guard(out).0[1],
        4 => out[0] = Wrapper { view: out }.view[1],
        _ => out[0] = max(out[0], comptime!(u32::try_from(-1).expect("the host's own message"))),
    }
}

#[test]
fn what_only_staging_can_find_is_a_clear_error() {
    for (case, cause) in [
        (0, "calls of `factorial` nest more than 64 deep"),
        (1, "`exponent` of `power` is `#[comptime]`, but it was given a run-time value"),
        (2, "the host's own message"),
        (3, "Guard` has `Drop`"),
        (4, "Wrapper` has `Deref`"),
    ] {
        let error = misuse::kernel(case).unwrap_err().to_string();
        assert!(
            error.starts_with(concat!("cannot compile `misuse` at ", file!())) && error.contains(cause),
            "{error}"
        );
    }
}

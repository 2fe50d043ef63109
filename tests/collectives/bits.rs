//! The bits of an element's sum depend only on the members' values, and on the group's order.

use iris::prelude::*;
use iris::{AsSpan, Result};

use crate::{AnyBuffer, Home, large};

/// How many different elements a buffer repeats. It is prime, so each of them comes to lie in every lane of a tile.
const PERIOD: usize = 37;

/// Values of very different sizes, so that another order of addition gives other bits. Negative zeros show a sum that
/// starts from zero.
fn given<T: Float>(member: usize, index: usize) -> T {
    let (column, scales) = (index % PERIOD, [3e-4, 1e4, -1e4, 0.7]);
    let value = scales[(member + column) % 4] * (1.0 + (member * column % 5 / 4) as f32 / 3.0);
    if column == 0 { -0.0 } else { value }.cast()
}

fn sum<T: Float>(members: impl Iterator<Item = usize>, index: usize) -> u32 {
    let sum = members.map(|member| given::<T>(member, index).cast::<f32>()).reduce(|sum, value| sum + value);
    sum.unwrap().cast::<T>().cast::<f32>().to_bits()
}

/// Checks every call that sums `count` elements, of which the first is element `first` of the pattern.
fn check<T: Reducible + Float>(
    ctx: &Context,
    group: &Group,
    count: usize,
    first: usize,
    home: Home,
) -> Result<()> {
    let (size, own) = (group.size(), group.index());
    let src = ctx.from_fn(first + size * count, |index| given::<T>(own, index))?.slice(first..)?;
    let (block, dst) = (src.slice(..count)?, ctx.zeros::<T>(count)?);
    // SAFETY: the buffers outlive the calls, which `to_vec` waits for.
    let foreign = [&src, &block, &dst].map(|it| unsafe { ctx.foreign(it.as_ptr(), it.len()) });
    let [all, from, to] = match home {
        Home::Heap => [src.span()?, block.span()?, dst.span()?],
        Home::Foreign => [foreign[0].span()?, foreign[1].span()?, foreign[2].span()?],
    }
    .map(AnyBuffer);
    let expected: Vec<_> = (0..PERIOD).map(|index| sum::<T>(0..size, index)).collect();
    let compare = |call: &str, skipped: usize| -> Result<()> {
        for (index, found) in dst.to_vec()?.into_iter().enumerate() {
            let (found, wanted) =
                (found.cast::<f32>().to_bits(), expected[(first + skipped + index) % PERIOD]);
            assert!(found == wanted, "{call} of {count} in {home:?}: {found:#x} for {wanted:#x} at {index}");
        }
        dst.copy_from_slice(&vec![T::ONE; count])
    };
    group.all_reduce(&from, &to, ReduceOp::Sum)?;
    compare("all_reduce", 0)?;
    for algorithm in [Algorithm::OneShot, Algorithm::TwoShot] {
        group.all_reduce_with(&from, &to, ReduceOp::Sum, algorithm)?;
        compare(&format!("{algorithm:?}"), 0)?;
    }
    group.reduce_scatter(&all, &to, ReduceOp::Sum)?;
    compare("reduce_scatter", own * count)?;
    let root = count % size;
    group.reduce(&from, &to, ReduceOp::Sum, group.ranks()[root])?;
    if own == root { compare("reduce", 0) } else { ctx.synchronize() }
}

#[test]
fn the_values_show_the_order_of_addition() {
    let differs = |index| sum::<bf16>(0..3, index) != sum::<bf16>((0..3).rev(), index);
    assert!((0..PERIOD).any(differs));
    assert!((0..PERIOD).any(|index| sum::<f32>(0..3, index) != sum::<f32>([0, 2, 1].into_iter(), index)));
}

#[iris::test(ranks = 3, devices = [reference, cpu])]
fn they_do_not_depend_on_the_count_position_protocol_or_buffer(ctx: &Context) -> Result<()> {
    let mut group = ctx.group(&ctx.ranks().rev().collect::<Vec<_>>())?.unwrap();
    for (count, first, home) in [(1, 5, Home::Heap), (74, 0, Home::Foreign), (large(ctx) / 3, 1, Home::Heap)]
    {
        check::<f32>(ctx, &group, count, first, home)?;
    }
    check::<bf16>(ctx, &group, 75, 2, Home::Heap)?;
    for (protocol, home) in
        [(Protocol::Direct, Home::Heap), (Protocol::Direct, Home::Foreign), (Protocol::Staged, Home::Heap)]
    {
        group.set_protocol(Some(protocol));
        check::<bf16>(ctx, &group, 601, 3, home)?;
    }
    ctx.barrier()
}

/// A GPU loads four members' tiles at once, so five members take a second, ragged batch.
#[iris::test(ranks = 5, devices = [simt32])]
fn nor_on_how_many_loads_are_in_flight(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    let data = ctx.from_fn(PERIOD, |index| given::<f32>(group.index(), index))?;
    group.all_reduce_with(&data, &data, ReduceOp::Sum, Algorithm::TwoShot)?;
    let expected: Vec<_> = (0..PERIOD).map(|index| sum::<f32>(0..group.size(), index)).collect();
    assert_eq!(Vec::from_iter(data.to_vec()?.into_iter().map(f32::to_bits)), expected);
    ctx.barrier()
}

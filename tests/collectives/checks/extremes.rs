//! Reductions of values at the ends of their types' ranges.

use std::any::type_name;

use iris::Result;
use iris::prelude::*;

/// The call, or the user's kernel, that does a reduction.
#[derive(Clone, Copy, Debug)]
pub enum Way {
    AllReduce(Algorithm),
    ReduceScatter,
    Reduce,
    InKernel,
}

/// What each member gives for one element, and the result.
type Column<T> = (Vec<T>, T);

/// Averages `count` integers. Their sums overflow in both directions, and most are not multiples of the group's size.
pub fn check_integer_averages<T: Reducible + Integer>(
    ctx: &Context,
    group: &Group,
    way: Way,
    count: usize,
) -> Result<()> {
    let (least, greatest) = (T::LEAST, T::GREATEST);
    let values = [least, least + T::ONE, least / 3.cast(), !T::ZERO, T::ONE, greatest - T::ONE, greatest];
    let column = |[first, others]: [T; 2]| {
        let given: Vec<_> =
            (0..group.size()).map(|member| if member == 0 { first } else { others }).collect();
        let average = exact_average(&given);
        (given, average)
    };
    let columns: Vec<_> =
        values.iter().flat_map(|&first| values.map(|others| column([first, others]))).collect();
    check(ctx, group, ReduceOp::Average, way, count, &columns)
}

/// The average, rounded toward zero. To avoid overflow it adds up distances from the type's least value.
fn exact_average<T: Integer>(values: &[T]) -> T {
    let (count, least) = (values.len() as u128, T::LEAST.cast::<u128>());
    let distances = values.iter().map(|value| value.cast::<u128>().wrapping_sub(least));
    let rest: u128 = distances.clone().map(|distance| distance % count).sum();
    let floor = distances.map(|distance| distance / count).sum::<u128>() + rest / count;
    let floor: T = floor.wrapping_add(least).cast();
    if floor < T::ZERO && !rest.is_multiple_of(count) { floor + T::ONE } else { floor }
}

/// Averages `count` floats: some whose sums overflow, and the tiniest, which would vanish if they were divided first. Then
/// it repeats the check with no large value.
pub fn check_float_averages<T: Reducible + Float>(
    ctx: &Context,
    group: &Group,
    way: Way,
    count: usize,
) -> Result<()> {
    let (size, two) = (group.size(), 2.cast::<T>());
    let last_of = |step: fn(T, T) -> T| {
        let powers = std::iter::successors(Some(T::ONE), |&power| Some(step(power, two)));
        powers.take_while(|&power| T::ZERO < power && power < T::GREATEST).last().unwrap()
    };
    let (huge, tiny) = (last_of(T::mul), last_of(T::div));
    let on_all = |value| (vec![value; size], value);
    let with_last = |last| (1..=size).map(|member| if member == size { last } else { huge }).collect();
    let columns = [
        on_all(tiny),
        on_all(-tiny),
        ((0..size).map(|member| (2 * member).cast()).collect(), (size - 1).cast()),
        on_all(huge),
        on_all(-huge),
        (with_last(T::LEAST), T::LEAST),
        (with_last(f32::NAN.cast()), f32::NAN.cast()),
    ];
    check(ctx, group, ReduceOp::Average, way, count, &columns)?;
    check(ctx, group, ReduceOp::Average, way, count, &columns[..3])
}

/// Takes the `Min` or the `Max` of floats. In some elements one member has a NaN, each member in turn.
pub fn check_nans<T: Reducible + Float>(ctx: &Context, group: &Group, way: Way, op: ReduceOp) -> Result<()> {
    let (size, nan) = (group.size(), f32::NAN.cast::<T>());
    let column = |odd_one: usize| {
        let given = (0..size).map(|member| if member == odd_one { nan } else { member.cast() }).collect();
        let of_numbers = if op == ReduceOp::Min { 0 } else { size - 1 };
        (given, if odd_one < size { nan } else { of_numbers.cast() })
    };
    check(ctx, group, op, way, 101, &Vec::from_iter((0..=size).map(column)))
}

/// Checks each [`Way`] that works between hosts. With little data an average always keeps its scaled sums, and with more
/// it first looks for large values.
#[allow(dead_code, reason = "only the tests between hosts call it")]
pub fn check_between_hosts(ctx: &Context, group: &Group) -> Result<()> {
    let [one_shot, two_shot] = [Algorithm::OneShot, Algorithm::TwoShot].map(Way::AllReduce);
    let ops = [ReduceOp::Min, ReduceOp::Max].into_iter().cycle();
    for (way, op) in [one_shot, two_shot, Way::ReduceScatter, Way::Reduce].into_iter().zip(ops) {
        check_integer_averages::<i32>(ctx, group, way, 301)?;
        check_float_averages::<f32>(ctx, group, way, 301)?;
        check_float_averages::<bf16>(ctx, group, way, 7)?;
        check_nans::<f32>(ctx, group, way, op)?;
    }
    Ok(())
}

#[iris_kernel]
fn reduce_in_kernel<T: Reducible>(
    members: Members,
    src: Symmetric<T>,
    dst: View<T>,
    #[comptime] op: ReduceOp,
) {
    members.barrier();
    for at in (0..src.len()).step_by(64) {
        store(dst.tile::<64>(at), members.reduce(src.tile::<64>(at), op).cast::<T>());
    }
    members.barrier();
}

/// Reduces `count` elements, which repeat the values of `columns`.
fn check<T: Reducible>(
    ctx: &Context,
    group: &Group,
    op: ReduceOp,
    way: Way,
    count: usize,
    columns: &[Column<T>],
) -> Result<()> {
    let (blocks, skipped) = match way {
        Way::ReduceScatter => (group.size(), group.index() * count),
        _ => (1, 0),
    };
    let src = ctx.from_fn(blocks * count, |index| columns[index % columns.len()].0[group.index()])?;
    let (dst, root) = (ctx.zeros::<T>(count)?, group.ranks()[group.size() - 1]);
    match way {
        Way::AllReduce(algorithm) => group.all_reduce_with(&src, &dst, op, algorithm),
        Way::ReduceScatter => group.reduce_scatter(&src, &dst, op),
        Way::Reduce => group.reduce(&src, &dst, op, root).and_then(|()| group.broadcast(&dst, &dst, root)),
        Way::InKernel => reduce_in_kernel::launch::<T>(group.stream(), 1, group, &src, &dst, op),
    }?;
    let is_nan = |value: T| value.partial_cmp(&value).is_none();
    for (index, found) in dst.to_vec()?.into_iter().enumerate() {
        let (given, wanted) = &columns[(skipped + index) % columns.len()];
        assert!(
            found == *wanted || is_nan(found) && is_nan(*wanted),
            "{op:?} of {} {given:?} by {way:?}: {found:?} for {wanted:?} at {index}",
            type_name::<T>()
        );
    }
    Ok(())
}

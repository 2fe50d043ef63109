//! `all_reduce`, `reduce_scatter` and `reduce`.

use iris::Result;
use iris::prelude::*;

use super::{Case, Home, Operand, POISON, last_rank, total, value, values_of};

/// Reduces out of place, and then in place on the same source, which the first call must not have changed.
pub fn check_all_reduce(
    ctx: &Context,
    group: &Group,
    case: Case,
    algorithm: Option<Algorithm>,
) -> Result<()> {
    let (count, home) = case;
    let (src, dst) =
        (Operand::new(ctx, home, count, values_of(ctx, count))?, Operand::poisoned(ctx, home, count)?);
    let expected: Vec<_> = (0..count).map(|index| total(group, index)).collect();
    for dst in [&dst, &src] {
        match algorithm {
            Some(algorithm) => group.all_reduce_with(&src, dst, ReduceOp::Sum, algorithm)?,
            None => group.all_reduce(&src, dst, ReduceOp::Sum)?,
        }
        dst.check((case, algorithm), |index| expected[index])?;
    }
    Ok(())
}

fn check_reduce_scatter(ctx: &Context, group: &Group, case @ (count, home): Case) -> Result<()> {
    let (len, own) = (count * group.size(), count * group.index());
    let (src, dst) =
        (Operand::new(ctx, home, len, values_of(ctx, len))?, Operand::poisoned(ctx, home, count)?);
    group.reduce_scatter(&src, &dst, ReduceOp::Sum)?;
    dst.check(case, |index| total(group, own + index))?;
    group.reduce_scatter(&src, &src.part(ctx, own, count)?, ReduceOp::Sum)?;
    src.check(case, |index| {
        if (own..own + count).contains(&index) { total(group, index) } else { value(ctx.rank(), index) }
    })
}

fn check_reduce(ctx: &Context, group: &Group, case @ (count, home): Case) -> Result<()> {
    let (src, dst) =
        (Operand::new(ctx, home, count, values_of(ctx, count))?, Operand::poisoned(ctx, home, count)?);
    let (first, last) = (Rank::new(0), last_rank(ctx));
    // A destination that is not used may be anywhere.
    let unused = Operand::poisoned(ctx, Home::Foreign, 0)?;
    group.reduce(&src, if ctx.rank() == last { &dst } else { &unused }, ReduceOp::Sum, last)?;
    dst.check(case, |index| if ctx.rank() == last { total(group, index) } else { POISON })?;
    group.reduce(&src, &src, ReduceOp::Sum, first)?;
    src.check(case, |index| if ctx.rank() == first { total(group, index) } else { value(ctx.rank(), index) })
}

pub fn check_all(ctx: &Context, group: &Group, case: Case) -> Result<()> {
    check_all_reduce(ctx, group, case, None)?;
    check_reduce_scatter(ctx, group, case)?;
    check_reduce(ctx, group, case)
}

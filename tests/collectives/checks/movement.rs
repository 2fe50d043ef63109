//! The collectives that only move data.

use iris::Result;
use iris::prelude::*;

use super::{Case, Home, Operand, POISON, last_rank, value, values_of};

fn check_all_gather(ctx: &Context, group: &Group, case @ (count, home): Case) -> Result<()> {
    let expected = |index| value(group.ranks()[index / count], index % count);
    let (src, len) = (Operand::new(ctx, home, count, values_of(ctx, count))?, count * group.size());
    let dst = Operand::poisoned(ctx, home, len)?;
    group.all_gather(&src, &dst)?;
    dst.check(case, expected)?;

    let own = |index| if index / count == group.index() { expected(index) } else { POISON };
    let both = Operand::new(ctx, home, len, (0..len).map(own))?;
    group.all_gather(&both.part(ctx, count * group.index(), count)?, &both)?;
    both.check(case, expected)
}

fn check_all_to_all(ctx: &Context, group: &Group, case @ (count, home): Case) -> Result<()> {
    let len = count * group.size();
    let (src, dst) = (Operand::new(ctx, home, len, values_of(ctx, len))?, Operand::poisoned(ctx, home, len)?);
    for dst in [&dst, &src] {
        group.all_to_all(&src, dst)?;
        dst.check(case, |index| value(group.ranks()[index / count], group.index() * count + index % count))?;
    }
    Ok(())
}

/// `between(i, j)` elements go from member `i` to member `j`.
fn check_all_to_all_v(
    ctx: &Context,
    group: &Group,
    case @ (count, home): Case,
    in_place: bool,
    between: impl Fn(usize, usize) -> usize,
) -> Result<()> {
    let (members, own, room) = (0..group.size(), group.index(), count * group.size());
    let sent: Vec<_> = members.clone().map(|to| between(own, to)).collect();
    let received: Vec<_> = members.clone().map(|from| between(from, own)).collect();
    let block_from = |from: usize| {
        let start: usize = (0..own).map(|to| between(from, to)).sum();
        (start..start + between(from, own)).map(move |index| value(group.ranks()[from], index))
    };
    let expected: Vec<_> = members.flat_map(block_from).collect();
    let src = Operand::new(ctx, home, room, values_of(ctx, sent.iter().sum()))?;
    let spare = Operand::poisoned(ctx, home, room)?;
    let dst = if in_place { &src } else { &spare };
    group.all_to_all_v(&src, &sent, dst, &received)?;
    dst.check((case, in_place), |index| expected.get(index).copied().unwrap_or(POISON))
}

fn check_broadcast(ctx: &Context, group: &Group, case @ (count, home): Case) -> Result<()> {
    let (src, dst) =
        (Operand::new(ctx, home, count, values_of(ctx, count))?, Operand::poisoned(ctx, home, count)?);
    let (first, last) = (Rank::new(0), last_rank(ctx));
    group.broadcast(&src.part(ctx, 0, if ctx.rank() == last { count } else { 0 })?, &dst, last)?;
    dst.check(case, |index| value(last, index))?;
    group.broadcast(&src, &src, first)?;
    src.check(case, |index| value(first, index))
}

/// Each rank sends fewer elements than the one before it.
fn check_ring(ctx: &Context, group: &Group, case @ (count, home): Case) -> Result<()> {
    let len_from = |rank: Rank| count / (rank.index() + 1);
    let (next, previous) = (ctx.next_rank(), ctx.previous_rank());
    let src = Operand::new(ctx, home, count, values_of(ctx, len_from(ctx.rank())))?;
    let room = || Operand::new(ctx, home, count, vec![POISON; len_from(previous)]);
    let (dst, chained) = (room()?, room()?);
    group.send_receive(&src, next, &dst, previous)?;
    dst.check(case, |index| value(previous, index))?;
    if ctx.world_size() == 1 {
        return Ok(());
    }
    if ctx.rank().index() == 0 {
        group.send(&src, next)?;
        group.receive(&chained, previous)?;
    } else {
        group.receive(&chained, previous)?;
        group.send(&src, next)?;
    }
    chained.check(case, |index| value(previous, index))
}

/// `middle` sends to `to` and receives from `from` in one call. Those two make their calls one after the other, in
/// either order.
pub fn check_halves(
    ctx: &Context,
    group: &Group,
    [middle, to, from]: [Rank; 3],
    [sent, received]: [usize; 2],
    home: Home,
) -> Result<()> {
    let (own, room, token) = (ctx.rank(), sent.max(received), ctx.zeros::<i32>(1)?);
    let [src_len, dst_len] = if own == middle { [sent, received] } else { [received, sent] };
    let src = Operand::new(ctx, home, room, values_of(ctx, src_len))?;
    for [early, late] in [[to, from], [from, to]] {
        let dst = Operand::new(ctx, home, room, vec![POISON; dst_len])?;
        if own == late {
            group.receive(&token, early)?;
        }
        if own == middle {
            group.send_receive(&src, to, &dst, from)?;
        } else if own == to {
            group.receive(&dst, middle)?;
        } else if own == from {
            group.send(&src, middle)?;
        }
        if own == early {
            group.send(&token, late)?;
        }
        if own == middle || own == to {
            dst.check((home, early), |index| value(if own == to { middle } else { from }, index))?;
        }
    }
    Ok(())
}

pub fn check_all(ctx: &Context, group: &Group, case @ (count, _): Case) -> Result<()> {
    check_all_gather(ctx, group, case)?;
    check_all_to_all(ctx, group, case)?;
    check_all_to_all_v(ctx, group, case, false, |from, to| {
        [count / 3, count, 0, count / 500][(3 * from + to) % 4]
    })?;
    check_all_to_all_v(ctx, group, case, true, |from, to| [0, count, count / 3][(from + to) % 3])?;
    check_broadcast(ctx, group, case)?;
    check_ring(ctx, group, case)
}

//! A rank's place, barriers, and host values.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use iris::lang::Rank;
use iris::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::support::{assert_refused, run};

#[iris::test(ranks = [1, 2, 3, 8], run_as = all)]
fn ranks_form_a_ring(ctx: &Context) -> Result<()> {
    let (rank, n) = (ctx.rank().index(), ctx.world_size());
    assert_eq!(ctx.all_gather(rank)?, ctx.ranks().map(Rank::index).collect::<Vec<_>>());
    assert_eq!(ctx.ranks().len(), n);
    assert_eq!(ctx.all_gather(ctx.next_rank().index())?[ctx.previous_rank().index()], rank);
    assert_eq!(ctx.next_rank().index(), (rank + 1) % n);
    assert_eq!(ctx.rank_at(rank)?, ctx.rank());
    assert_refused(ctx.rank_at(n), &[&format!("no rank {n} in a world of {n}")]);
    Ok(())
}

#[test]
fn no_rank_passes_a_barrier_early() {
    for n in [2, 3, 8] {
        let arrivals = AtomicUsize::new(0);
        let rounds = |ctx: &Context| {
            for round in 1..=1000 {
                arrivals.fetch_add(1, Relaxed);
                ctx.barrier()?;
                assert!((round * n..(round + 1) * n).contains(&arrivals.load(Relaxed)));
            }
            Ok(())
        };
        run(n, rounds).unwrap();
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Plan {
    name: String,
    weights: Vec<f64>,
}

#[iris::test(ranks = [1, 3], run_as = all)]
fn every_root_broadcasts(ctx: &Context) -> Result<()> {
    let plan = |rank: Rank| Plan { name: format!("rank {rank}"), weights: vec![f64::INFINITY, 0.1] };
    for root in ctx.ranks() {
        assert_eq!(ctx.broadcast(plan(ctx.rank()), root)?, plan(root));
    }
    assert_refused(ctx.broadcast(1, Rank::new(9)), &["no rank 9"]);
    ctx.barrier()
}

#[iris::test(ranks = [4])]
fn values_of_uneven_length_are_gathered_whole(ctx: &Context) -> Result<()> {
    let value = |rank: Rank, round: usize| -> Vec<u8> {
        let len = [0, 4094, 4095, 20_000][(rank.index() + round) % 4];
        (0..len).map(|index| (index * 7 + rank.index() + round) as u8).collect()
    };
    for round in 0..8 {
        let expected: Vec<_> = ctx.ranks().map(|rank| value(rank, round)).collect();
        assert!(ctx.all_gather(value(ctx.rank(), round))? == expected);
    }
    Ok(())
}

#[iris::test(ranks = [3])]
fn a_value_past_the_limit_is_refused_on_every_rank(ctx: &Context) -> Result<()> {
    let text = "x".repeat(if ctx.rank().index() == 1 { 9 << 20 } else { 1 });
    assert_refused(ctx.all_gather(text), &["rank 1's value", "8388608", "buffer"]);
    assert_eq!(ctx.all_gather(7_u8)?, [7; 3]);
    Ok(())
}

#[iris::test(ranks = [2])]
fn a_value_whose_shape_depends_on_its_data_arrives_whole(ctx: &Context) -> Result<()> {
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Plan {
        #[serde(skip_serializing_if = "Option::is_none")]
        seed: Option<u8>,
        step: u8,
        sizes: Vec<u8>,
    }

    let plan = Plan { seed: None, step: 0, sizes: vec![2, 4, 8] };
    assert_eq!(ctx.broadcast(plan.clone(), ctx.ranks().last().unwrap())?, plan);
    let value = |rank: usize| serde_json::json!({ "rank": [rank, null] });
    assert_eq!(ctx.all_gather(value(ctx.rank().index()))?, [value(0), value(1)]);
    ctx.barrier()
}

#[test]
fn a_world_has_from_one_rank_to_the_limit() {
    for n in [0, 257, usize::MAX] {
        assert_refused(run(n, |_| Ok(())), &["1 to 256 ranks", &n.to_string()]);
    }
    assert_refused(run(129, |_| Ok(())), &["at most 128 ranks can be threads", "129", "processes"]);
    assert_eq!(run(40, |ctx| Ok(ctx.rank().index())).unwrap(), (0..40).collect::<Vec<_>>());
}

#[iris::test(ranks = [2])]
fn a_collective_call_inside_a_constructor_is_refused(ctx: &Context) -> Result<()> {
    let refused =
        ctx.from_fn(1, |_| ctx.barrier().is_err_and(|error| error.to_string().contains("inside another")))?;
    assert_eq!(refused.to_vec()?, [true]);
    ctx.barrier()
}

//! Every call of a group that spans hosts.

#[allow(dead_code, reason = "the tests of one host use the rest")]
#[path = "../collectives/checks/mod.rs"]
mod checks;

use std::{env, fs};

use checks::movement::check_halves;
use checks::reductions::check_all_reduce;
use checks::{Home, movement, reductions, total, value};
use iris::DeviceKind;
use iris::prelude::*;

use crate::job::{init, run};
use crate::support::{assert_refused, program, say};

const SUM: ReduceOp = ReduceOp::Sum;

/// Takes several waves of shards on the devices that have small ones, with a ragged end.
const MANY: usize = 2_345;

#[test]
fn every_call_takes_any_count_in_place_or_not() {
    let program = program(|| {
        let ctx = &init()?;
        // Not the hosts' order.
        let group = &ctx.group(&ctx.ranks().rev().collect::<Vec<_>>())?.unwrap();
        let many = if ctx.device() == DeviceKind::Cpu { 20_011 } else { MANY };
        let odd = [Home::Heap, Home::Foreign][ctx.rank().index() % 2];
        for case in [(0, Home::Heap), (1, Home::Heap), (many, Home::Heap), (many, odd)] {
            reductions::check_all(ctx, group, case)?;
            movement::check_all(ctx, group, case)?;
        }
        for count in [1, many] {
            check_all_reduce(ctx, group, (count, Home::Heap), Some(Algorithm::TwoShot))?;
        }
        check_all_reduce(ctx, group, (many, Home::Heap), Some(Algorithm::OneShot))?;
        group.barrier()?;
        ctx.barrier()
    });
    for (layout, device) in [
        ("2+2", "reference"),
        ("3+1 --by-node", "cpu"),
        ("1+2+1", "simt32"),
        ("1+1", "cpu"),
        ("1+1+1+1+1", "cpu"),
    ] {
        run(&program, layout, &[&format!("IRIS_DEVICE={device}")]).succeeds(&[]);
    }
}

#[test]
fn a_side_stream_orders_them_too() {
    let program = program(|| {
        let ctx = &init()?;
        let mut group = ctx.world_group()?;
        let count = 700_001;
        let (data, all) = (ctx.full(count, 1_i32)?, ctx.zeros::<i32>([group.size(), count])?);
        group.set_stream(&ctx.new_stream()?)?;
        for _ in 0..3 {
            group.all_reduce(&data, &data, SUM)?;
        }
        group.all_gather(&data, &all)?;
        group.all_to_all(&all, &all)?;
        group.reduce_scatter(&all, &data, SUM)?;
        group.stream().synchronize()?;
        assert!(data.to_vec()? == vec![(group.size() as i32).pow(4); count]);
        ctx.barrier()
    });
    run(&program, "2+1", &["IRIS_DEVICE=cpu"]).succeeds(&[]);
}

#[test]
fn either_half_of_a_send_receive_may_end_before_the_other_starts() {
    let program = program(|| {
        let ctx = &init()?;
        let group = &ctx.world_group()?;
        // Rank 0 has a neighbour in rank 1. Rank 2 is alone.
        for ranks in [[0, 1, 2], [0, 2, 1], [2, 0, 1]] {
            for counts in [[MANY; 2], [3, MANY], [MANY, 3]] {
                check_halves(ctx, group, ranks.map(Rank::new), counts, Home::Heap)?;
            }
        }
        ctx.barrier()
    });
    run(&program, "2+1", &["IRIS_DEVICE=reference"]).succeeds(&[]);
}

#[test]
fn groups_of_some_ranks_run_at_once() {
    let program = program(|| {
        let ctx = &init()?;
        let same_parity = ctx.ranks().filter(|rank| rank.index() % 2 == ctx.rank().index() % 2);
        let (parity, host) = (ctx.group(&same_parity.collect::<Vec<_>>())?, ctx.host_group()?);
        assert_eq!(host.ranks(), ctx.host_ranks());
        let three = ctx.group(&[3, 0, 1].map(Rank::new))?;
        for group in [parity, Some(host), three] {
            let data = ctx.from_fn(10_000, |index| value(ctx.rank(), index))?;
            if let Some(group) = group {
                group.all_reduce(&data, &data, SUM)?;
                assert!(data.to_vec()? == Vec::from_iter((0..10_000).map(|index| total(&group, index))));
            }
        }
        ctx.barrier()
    });
    run(&program, "2+2", &[]).succeeds(&[]);
}

#[test]
fn totals_stay_wide_and_every_rank_gets_the_same_bits() {
    let program = program(|| {
        let ctx = &init()?;
        let (group, own) = (ctx.world_group()?, ctx.rank().index());
        for algorithm in [Algorithm::OneShot, Algorithm::TwoShot] {
            // Rounded on a host, 256 + 1 would lose the 1.
            let narrow =
                ctx.from_fn(MANY, |index| bf16::from_f32([256.0, 1.0, 1.0, 2.0][(index + own) % 4]))?;
            group.all_reduce_with(&narrow, &narrow, SUM, algorithm)?;
            assert!(narrow.to_vec()? == [bf16::from_f32(260.0); MANY], "{algorithm:?}");

            let bytes = ctx.full(MANY, 200 + own as u8)?;
            group.all_reduce_with(&bytes, &bytes, ReduceOp::Average, algorithm)?;
            assert!(bytes.to_vec()? == [201; MANY], "{algorithm:?}");

            let src =
                ctx.from_fn(MANY, |index| value(ctx.rank(), index) as f32 / [3.0, 7e3, -11.0, 0.7][own])?;
            let mut runs = Vec::new();
            for _ in 0..2 {
                let dst = ctx.zeros_like(&src)?;
                group.all_reduce_with(&src, &dst, SUM, algorithm)?;
                runs.extend(ctx.all_gather(Vec::from_iter(dst.to_vec()?.into_iter().map(f32::to_bits)))?);
            }
            assert!(runs.iter().all(|bits| *bits == runs[0]), "{algorithm:?}");

            let greatest = ctx.full(MANY, own as f32)?;
            group.all_reduce_with(&greatest, &greatest, ReduceOp::Max, algorithm)?;
            assert!(greatest.to_vec()? == [3.0; MANY], "{algorithm:?}");
        }
        ctx.barrier()
    });
    run(&program, "2+1+1", &["IRIS_DEVICE=cpu"]).succeeds(&[]);
    run(&program, "3+1", &["IRIS_DEVICE=reference"]).succeeds(&[]);
}

#[test]
fn an_all_reduce_sends_each_byte_once_a_host() {
    fn sent() -> usize {
        let interfaces = fs::read_to_string("/proc/net/dev").unwrap();
        let counters = interfaces.lines().find_map(|line| line.trim().strip_prefix("data:")).unwrap();
        counters.split_whitespace().nth(8).unwrap().parse().unwrap()
    }
    let program = program(|| {
        let (ctx, count) = (init()?, 4 << 20);
        let (group, data) = (ctx.world_group()?, ctx.ones::<f32>(count)?);
        ctx.barrier()?;
        let before = sent();
        ctx.barrier()?;
        group.all_reduce(&data, &data, SUM)?;
        ctx.barrier()?;
        let share = (sent() - before) as f64 / (4 * count) as f64;
        assert!((1.0..1.5).contains(&share), "the host sent {share} times the data");
        assert!(data.to_vec()? == vec![4.0; count]);
        ctx.barrier()
    });
    run(&program, "2+2", &["IRIS_DEVICE=cpu"]).succeeds(&[]);
}

#[test]
#[ignore = "needs 5 GiB and a minute; run on request"]
fn counts_past_two_to_the_31_work() {
    let program = program(|| {
        let (ctx, count) = (init()?, (1 << 31) + 9);
        let (group, data) = (ctx.world_group()?, ctx.full(count, 1 + ctx.rank().index() as u8)?);
        let ends = || Ok::<_, iris::Error>([data.slice(..9)?.to_vec()?, data.slice(count - 9..)?.to_vec()?]);
        data.slice(count - 1..)?.copy_from_slice(&[10])?;
        group.all_reduce(&data, &data, SUM)?;
        assert_eq!(ends()?, [[3; 9], [3, 3, 3, 3, 3, 3, 3, 3, 20]]);
        data.slice(count - 1..)?.copy_from_slice(&[ctx.rank().index() as u8])?;
        group.broadcast(&data, &data, Rank::new(1))?;
        assert_eq!(ends()?, [[3; 9], [3, 3, 3, 3, 3, 3, 3, 3, 1]]);
        ctx.barrier()
    });
    run(&program, "1+1", &["IRIS_DEVICE=cpu", "IRIS_HEAP_SIZE=2100MiB"]).succeeds(&[]);
}

#[test]
fn members_that_disagree_get_both_sides() {
    let program = program(|| {
        let ctx = init()?;
        let (group, data) = (ctx.world_group()?, ctx.zeros::<f32>(409_600)?);
        let (own, odd) = (ctx.rank().index(), usize::from(ctx.host_index() == 1));
        let part = data.slice(..409_600 - 2 * odd)?;
        let outcome = match &*env::var("ON").unwrap() {
            "count" => group.all_reduce(&part, &part, SUM),
            "neighbour" => group.broadcast(&data, &data, Rank::new(own / 3)),
            "root" => group.reduce(&data, &data, SUM, Rank::new(odd)),
            "number" => group.agree::<f32>("project", &[("rows", 8 + odd)]),
            "block" => group.all_to_all_v(&data.slice(..9)?, &[1, 1], &data.slice(9..)?, &[1 + odd, 1]),
            "transfer" if odd == 0 => group.send(&part, ctx.next_rank()),
            "transfer" => group.receive(&part, ctx.next_rank()),
            _ if odd == 0 => group.barrier(),
            _ => ctx.barrier(),
        };
        outcome.and_then(|()| ctx.barrier()).inspect_err(|error| say(error))
    });
    for (on, layout, sides) in [
        (
            "count",
            "2+2",
            ["rank 0 is in all_reduce::<f32>(409600, Sum", "rank 2 is in all_reduce::<f32>(409598, Sum"],
        ),
        (
            "neighbour",
            "2+2",
            ["rank 2 is in broadcast::<f32>(…, root 0)", "rank 3 is in broadcast::<f32>(…, root 1)"],
        ),
        ("root", "1+1", ["(409600, Sum, root 0)", "(409600, Sum, root 1)"]),
        ("number", "1+1", ["project(rows = 8)", "project(rows = 9)"]),
        ("block", "1+1", ["all_to_all_v::<f32>(sending 1)", "all_to_all_v::<f32>(receiving 2)"]),
        ("transfer", "1+1", ["rank 0 is in send::<f32>(409600)", "rank 1 is in receive::<f32>(409598)"]),
        ("host", "1+1", ["rank 0 is in group.barrier()", "rank 1 is in barrier()"]),
    ] {
        run(&program, layout, &[&format!("ON={on}"), "IRIS_TIMEOUT=1h"]).fails(&["disagree"]).fails(&sides);
    }
}

#[iris_kernel]
fn meet(members: Members) {
    members.barrier();
}

#[test]
fn kernels_and_fused_products_take_only_the_hosts_group() {
    let program = program(|| {
        let ctx = init()?;
        let (world, host) = (ctx.world_group()?, ctx.host_group()?);
        let (a, out, workspace) =
            (ctx.ones::<f32>([2, 2])?, ctx.zeros::<f32>([2, 2])?, MatmulWorkspace::new(&ctx)?);
        let cause =
            "the group spans 2 hosts, and a kernel reaches only the ranks of its own; use `ctx.host_group()`";
        assert_refused(meet::launch(&ctx, 1, &world), &["cannot pass a group to a kernel", cause]);
        assert_refused(
            world.matmul_all_reduce(&a, &a, None, &out, &workspace),
            &["cannot matmul_all_reduce", cause],
        );
        assert_refused(world.all_reduce_with(&a, &a, SUM, Algorithm::Ring), &["Ring works within one host"]);
        meet::launch(&ctx, 1, &host)?;
        host.matmul_all_reduce(&a, &a, None, &out, &workspace)?;
        assert_eq!(out.to_vec()?, [2.0 * host.size() as f32; 4]);
        ctx.barrier()
    });
    run(&program, "2+1", &[]).succeeds(&[]);
}

#[test]
fn overflowing_averages_and_nans_cross_hosts() {
    let program = program(|| {
        let ctx = &init()?;
        checks::extremes::check_between_hosts(ctx, &ctx.world_group()?)?;
        ctx.barrier()
    });
    run(&program, "2+1", &["IRIS_DEVICE=reference"]).succeeds(&[]);
}

//! Every call of the library, replayed from a graph and over links that carry no atomics.

use std::time::Duration;

use iris::prelude::*;
use iris::{Result, run_ranks_with};
use strum::VariantArray;

use super::graph::Graph;
use crate::calls::Call;
use crate::calls::collective::{Collective, CollectiveCall, Home, Layout};
use crate::calls::product::{Product, ProductCall};
use crate::support::Child;

for_each_vendor!(@module cuda_only_needs_cargo Cuda
    collectives_replay_from_graphs
    products_replay_from_graphs
    every_call_works_without_atomics
);

on_a_card!(collectives_replay_from_graphs, products_replay_from_graphs);

const RANKS: usize = 3;

/// A size that travels as packets, and one that takes several programs. Both have ragged ends.
const SMALL: usize = 606;
const LARGE: usize = 110_006;

/// Checks one call on its group. The text names the call.
type Check = fn(&Context, &Group, &dyn Call, &str) -> Result<()>;

fn run(child: Child, body: impl Fn(&Context) -> Result<()> + Sync) {
    child.run(|settings| {
        run_ranks_with(settings.with_heap_size(128 << 20), RANKS, |ctx| {
            body(ctx).and_then(|()| ctx.barrier())
        })
        .map(drop)
    });
}

fn collectives_replay_from_graphs(child: Child) {
    run(child.set("VIRTUAL_GPU_GPUS", RANKS), |ctx| for_each_collective(ctx, check_replays));
}

/// The ranks share one card, so that the driver's rules about waiting kernels apply too.
fn products_replay_from_graphs(child: Child) {
    run(child, |ctx| for_each_product(ctx, check_replays));
}

/// The virtual GPU ends the process at an update that its link cannot carry.
fn every_call_works_without_atomics(child: Child) {
    let check: Check = |ctx, group, call, name| {
        (0..2).try_for_each(|round| check_round(ctx, call, name, round, || call.queue(group)))
    };
    run(child.set("VIRTUAL_GPU_GPUS", RANKS).set("VIRTUAL_GPU_ATOMICS", 0), |ctx| {
        for_each_collective(ctx, check)?;
        for_each_product(ctx, check)
    });
}

fn for_each_collective(ctx: &Context, check: Check) -> Result<()> {
    let mut group = ctx.world_group()?;
    for (bytes, protocol) in [(SMALL, None), (LARGE, Some(Protocol::Direct)), (LARGE, Some(Protocol::Staged))]
    {
        group.set_protocol(protocol);
        let usual = Collective::VARIANTS.iter().map(|&collective| (collective, None));
        let forced = [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Ring, Algorithm::Atomic]
            .map(|algorithm| (Collective::AllReduce, Some(algorithm)));
        for (collective, algorithm) in usual.chain(forced) {
            let mut call = CollectiveCall::new(ctx, Layout::new(collective, RANKS, bytes), Home::Symmetric)?;
            call.algorithm = algorithm;
            check(
                ctx,
                &group,
                &call,
                &format!("{collective} of {bytes} bytes, {protocol:?}, {algorithm:?}"),
            )?;
        }
    }
    check(ctx, &group, &GuardedPut::new(ctx, |_, group| group.barrier())?, "group.barrier()")?;
    check(ctx, &group, &GuardedPut::new(ctx, |ctx, _| ctx.default_stream().barrier())?, "stream.barrier()")
}

fn for_each_product(ctx: &Context, check: Check) -> Result<()> {
    let group = ctx.world_group()?;
    for &product in Product::VARIANTS {
        for &form in product.fused_forms() {
            let call = ProductCall::new(ctx, product, form, [RANKS * 72, 136, 40])?;
            check(ctx, &group, &call, &format!("{product:?}, {form}"))?;
        }
    }
    Ok(())
}

/// Runs `work` on the inputs of `round`, with one rank late, and checks the result.
fn check_round(
    ctx: &Context,
    call: &dyn Call,
    name: &str,
    round: usize,
    work: impl Fn() -> Result<()>,
) -> Result<()> {
    if ctx.rank().index() == round % RANKS {
        std::thread::sleep(Duration::from_millis(2));
    }
    call.prepare(round)?;
    work()?;
    assert_eq!(call.count_wrong(round)?, 0, "{name}, in round {round}");
    Ok(())
}

/// Replays follow direct calls, other replays and other collectives, so a counter that was captured as a number shows.
fn check_replays(ctx: &Context, group: &Group, call: &dyn Call, name: &str) -> Result<()> {
    let other = CollectiveCall::new(ctx, Layout::new(Collective::AllGather, RANKS, SMALL), Home::Foreign)?;
    check_round(ctx, call, name, 0, || call.queue(group))?;
    check_round(ctx, &other, name, 0, || other.queue(group))?;
    ctx.barrier()?;
    let graph = Graph::capture(ctx.default_stream(), || call.queue(group))?;
    ctx.barrier()?;

    let replay = || {
        graph.replay();
        Ok(())
    };
    check_round(ctx, call, name, 1, replay)?;
    check_round(ctx, call, name, 2, replay)?;
    check_round(ctx, &other, name, 3, || other.queue(group))?;
    check_round(ctx, call, name, 4, || replay().and_then(|()| replay()))?;
    check_round(ctx, call, name, 5, || call.queue(group))?;
    check_round(ctx, call, name, 6, replay)?;
    ctx.barrier()
}

type Barrier = fn(&Context, &Group) -> Result<()>;

/// A put to the next rank, which a barrier guards on each side. That rank copies what it has got in between.
struct GuardedPut<'a> {
    ctx: &'a Context,
    barrier: Barrier,
    /// The source, the inbox and the copy.
    buffers: [Buffer<u32>; 3],
}

impl<'a> GuardedPut<'a> {
    fn new(ctx: &'a Context, barrier: Barrier) -> Result<Self> {
        Ok(Self { ctx, barrier, buffers: [ctx.zeros(100)?, ctx.zeros(100)?, ctx.zeros(100)?] })
    }
}

impl Call for GuardedPut<'_> {
    fn prepare(&self, round: usize) -> Result<()> {
        self.buffers[0].copy_from_slice(&[round as u32 + 1; 100])
    }

    fn queue(&self, group: &Group) -> Result<()> {
        let Self { ctx, barrier, buffers: [src, inbox, copy] } = self;
        ctx.put(src, inbox, ctx.next_rank())?;
        barrier(ctx, group)?;
        ctx.put(inbox, copy, ctx.rank())?;
        barrier(ctx, group)
    }

    fn count_wrong(&self, round: usize) -> Result<usize> {
        Ok(self.buffers[2].to_vec()?.into_iter().filter(|&value| value != round as u32 + 1).count())
    }
}

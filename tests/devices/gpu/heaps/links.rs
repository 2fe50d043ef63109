//! Links that do not carry atomics, and links to GPUs that a rank cannot see. The virtual GPU ends the process at an
//! update that its link cannot carry.

use iris::prelude::*;
use iris::{Result, init_with, run_ranks_with};

use super::pass_around_the_ring;
use crate::support::{Child, assert_fails, assert_says};

for_each_vendor!(
    data_crosses_a_link_without_atomics,
    data_reaches_a_hidden_gpu,
    a_cgroup_that_denies_the_peer_names_the_remedy,
);

// These run only for CUDA, because the virtual GPU executes only PTX.
for_each_vendor!(@module cuda_only_needs_cargo Cuda
    an_update_across_a_link_without_atomics_is_named
    barriers_need_no_atomics
    updates_within_a_gpu_need_no_link
    a_view_chosen_at_run_time_keeps_its_owner
    a_hidden_link_with_atomics_carries_updates
    a_hidden_link_without_atomics_refuses_updates
    a_hidden_link_that_cannot_be_queried_refuses_updates
);

#[iris_kernel]
fn count(counter: Symmetric<u32>, owner: Rank) {
    atomic(counter.at(0).on(owner)).fetch_add(1);
}

#[iris_kernel]
fn raise_tile(values: Symmetric<u32>, owner: Rank) {
    atomic(values.on(owner).slice(1..5).tile::<4>(0)).fetch_max(7);
}

#[iris_kernel]
fn lock_word(words: Symmetric<u32>, owner: Rank) {
    atomic(words.matrix(2, 2).on(owner).row(1).at(0)).compare_exchange(0, 1);
}

#[iris_kernel]
fn notify(signals: Signals, peer: Rank, adds: bool) {
    if adds {
        signal_add(signals.at(0), 1, peer);
    } else {
        signal_set(signals.at(0), 1, peer);
    }
}

#[iris_kernel]
fn count_either(counter: Symmetric<u32>, is_remote: bool) {
    let view = if is_remote { counter.on(next_rank()) } else { counter.local() };
    atomic(view.at(0)).fetch_add(1);
}

/// Signals with atomic stores, which work over any link that carries a put.
#[iris_kernel]
fn greet(flag: Symmetric<u32>) {
    atomic(flag.at(0).on(next_rank())).store(1);
    watch(flag.at(0), Comparison::Eq, 1);
}

fn without_atomics(child: Child) -> Child {
    child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_ATOMICS", 0)
}

/// Two processes, each of which sees one GPU.
fn isolated(child: Child) -> Child {
    child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_VISIBLE_FROM", "IRIS_RANK").processes(2)
}

fn data_crosses_a_link_without_atomics(child: Child) {
    let device = child.device;
    let log = without_atomics(child)
        .set("IRIS_LOG_LEVEL", "info")
        .run(|settings| run_ranks_with(settings, 2, pass_around_the_ring).map(drop));
    let line = format!("atomic access to {device}:1 is unavailable: the link does not carry them");
    assert_says(&log, &[&line, "An atomic update of rank 1's memory is an error"]);
}

fn an_update_across_a_link_without_atomics_is_named(child: Child) {
    type Update = fn(&Context) -> Result<()>;
    let updates: [(&str, Update); _] = [
        ("`fetch_add`", |ctx| count::launch(ctx, 1, &ctx.zeros(1)?, ctx.next_rank())),
        ("`fetch_max`", |ctx| raise_tile::launch(ctx, 1, &ctx.zeros(8)?, ctx.next_rank())),
        ("`compare_exchange`", |ctx| lock_word::launch(ctx, 1, &ctx.zeros(4)?, ctx.next_rank())),
        ("`signal_add`", |ctx| notify::launch(ctx, 1, &ctx.signals(1)?, ctx.next_rank(), true)),
        ("`signal_set`", |ctx| notify::launch(ctx, 1, &ctx.signals(1)?, ctx.next_rank(), false)),
    ];
    without_atomics(child).run(|settings| {
        for (name, update) in updates {
            let outcome = run_ranks_with(settings.clone(), 2, |ctx| update(ctx).and_then(|()| ctx.barrier()));
            assert_fails(outcome, &[&format!("{name} cannot update the memory of rank"), "NVLink"]);
        }
        Ok(())
    });
}

/// Each program gives its cell to the next rank, and after the barrier sums the cells that its own rank has got.
#[iris_kernel]
fn trade_cells(cells: Symmetric<u32>, totals: View<u32>, barrier: Barrier) {
    for round in 1..=3 {
        store(cells.at(program_id()).on(next_rank()), round);
        barrier.wait();
        totals[program_id()] += sum(load(cells.tile::<2>(0)));
        barrier.wait();
    }
}

fn barriers_need_no_atomics(child: Child) {
    without_atomics(child).run(|settings| {
        let results = run_ranks_with(settings, 2, |ctx| {
            let (cells, totals, inbox) = (ctx.zeros::<u32>(2)?, ctx.zeros::<u32>(2)?, ctx.zeros::<u32>(2)?);
            trade_cells::launch(ctx, Grid::cooperative(2), &cells, &totals, &ctx.kernel_barrier()?)?;
            ctx.put(&totals, &inbox, ctx.next_rank())?;
            ctx.default_stream().barrier()?;
            let got = inbox.to_vec()?;
            ctx.barrier().map(|()| got)
        })?;
        assert_eq!(results, [[12; 2]; 2]);
        Ok(())
    });
}

/// Ranks 0 and 2 share a GPU, and rank 1 has the other.
fn updates_within_a_gpu_need_no_link(child: Child) {
    without_atomics(child).run(|settings| {
        let counts = run_ranks_with(settings, 3, |ctx| {
            let (counter, flag, ones) = (ctx.zeros::<u32>(1)?, ctx.zeros::<u32>(1)?, ctx.ones::<f32>(100)?);
            count::launch(ctx, 5, &counter, ctx.rank_at(ctx.rank().index() % 2)?)?;
            greet::launch(ctx, 1, &flag)?;
            ctx.world_group()?.all_reduce(&ones, &ones, ReduceOp::Sum)?;
            ctx.barrier()?;
            assert_eq!(ones.to_vec()?, [3.0; 100]);
            Ok(counter.to_vec()?[0])
        })?;
        assert_eq!(counts, [10, 5, 0]);
        Ok(())
    });
}

fn a_view_chosen_at_run_time_keeps_its_owner(child: Child) {
    without_atomics(child).run(|settings| {
        let run = |is_remote| {
            run_ranks_with(settings.clone(), 2, |ctx| {
                let counter = ctx.zeros::<u32>(1)?;
                count_either::launch(ctx, 3, &counter, is_remote)?;
                ctx.barrier()?;
                counter.to_vec()
            })
        };
        assert_eq!(run(false)?, [[3], [3]]);
        assert_fails(run(true), &["`fetch_add` cannot update", "count_either", "links.rs"]);
        Ok(())
    });
}

fn data_reaches_a_hidden_gpu(child: Child) {
    let log = isolated(child)
        .set("IRIS_LOG_LEVEL", "debug")
        .run(|settings| pass_around_the_ring(&init_with(settings)?));
    assert_says(&log, &["[0/2] [device] atomic access to the hidden GPU 0000:01:00.0"]);
}

fn a_cgroup_that_denies_the_peer_names_the_remedy(child: Child) {
    isolated(child).set("VIRTUAL_GPU_CGROUP", 1).run(|settings| {
        let parts =
            ["a GPU that this process cannot see", "--gpus-per-node", "--gres-flags=allow-task-sharing"];
        assert_fails(init_with(settings), &parts);
        Ok(())
    });
}

fn count_on_next_rank(ctx: &Context) -> Result<Vec<u32>> {
    let counter = ctx.zeros::<u32>(1)?;
    count::launch(ctx, 4, &counter, ctx.next_rank())?;
    ctx.barrier()?;
    counter.to_vec()
}

fn a_hidden_link_with_atomics_carries_updates(child: Child) {
    isolated(child).run(|settings| {
        assert_eq!(count_on_next_rank(&init_with(settings)?)?, [4]);
        Ok(())
    });
}

fn assert_refuses_updates(child: Child, cause: &str) {
    let log = isolated(without_atomics(child)).set("IRIS_LOG_LEVEL", "info").run(|settings| {
        assert_fails(count_on_next_rank(&init_with(settings)?), &["`fetch_add` cannot update"]);
        Ok(())
    });
    assert_says(&log, &[cause]);
}

fn a_hidden_link_without_atomics_refuses_updates(child: Child) {
    assert_refuses_updates(child, "the link does not carry them");
}

fn a_hidden_link_that_cannot_be_queried_refuses_updates(child: Child) {
    assert_refuses_updates(
        child.set("VIRTUAL_GPU_FAIL", "nvmlInit_v2"),
        "cannot be queried (nvmlInit_v2 failed",
    );
}

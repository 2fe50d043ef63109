//! Who is where, the world's own collective calls, and what kernels reach.

use std::time::Duration;
use std::{env, fs, thread};

use iris::Result;
use iris::prelude::*;

use crate::job::{init, run};
use crate::support::{assert_refused, program, say};

#[test]
fn each_rank_knows_its_host() {
    let program = program(|| {
        let ctx = init()?;
        let hosts: Vec<_> = ctx.ranks().map(|rank| ctx.host_of(rank)).collect::<Result<_>>()?;
        let (rank, ranks) = (ctx.rank(), Vec::from_iter(ctx.host_ranks().iter().map(|rank| rank.index())));
        say(format!("{rank} is on {} of {} with {ranks:?}; {hosts:?}", ctx.host_index(), ctx.host_count()));
        assert_refused(ctx.host_of(Rank::new(4)), &["no rank 4"]);
        ctx.barrier()
    });
    run(&program, "2+2", &[])
        .succeeds(&["0 is on 0 of 2 with [0, 1]; [0, 0, 1, 1]", "3 is on 1 of 2 with [2, 3]"]);
    run(&program, "3+1", &[])
        .succeeds(&["2 is on 0 of 2 with [0, 1, 2]", "3 is on 1 of 2 with [3]; [0, 0, 0, 1]"]);
    run(&program, "3+1 --by-node", &[]).succeeds(&["3 is on 0 of 2 with [0, 2, 3]; [0, 1, 0, 0]"]);
}

#[test]
fn values_reach_every_rank() {
    let program = program(|| {
        let ctx = init()?;
        let text = |rank: Rank| format!("{rank} ").repeat(rank.index() * 3000);
        assert!(ctx.all_gather(text(ctx.rank()))?.into_iter().eq(ctx.ranks().map(text)));
        for root in ctx.ranks() {
            assert_eq!(ctx.broadcast(text(ctx.rank()), root)?, text(root));
        }
        let too_long = "x".repeat(if ctx.rank().index() == 3 { 8 << 20 } else { 1 });
        assert_refused(ctx.all_gather(too_long), &["rank 3's value takes 8388614 bytes"]);
        let longest = "y".repeat((8 << 20) - 6);
        assert_eq!(ctx.broadcast(longest.clone(), Rank::new(1))?, longest);
        ctx.barrier()
    });
    for layout in ["2+2", "3+1", "1+2+2 --by-node"] {
        run(&program, layout, &[]).succeeds(&[]);
    }
}

/// Past 32 the hosts meet in two rounds.
#[test]
fn many_hosts_meet() {
    let program = program(|| {
        let ctx = init()?;
        assert_eq!(ctx.host_count(), 34);
        assert!(ctx.all_gather(ctx.rank().index())?.into_iter().eq(0..35));
        ctx.barrier()
    });
    run(&program, &format!("2{}", "+1".repeat(33)), &["IRIS_HEAP_SIZE=2M"]).succeeds(&[]);
}

#[test]
fn no_rank_passes_a_barrier_before_the_last_has_come() {
    let program = program(|| {
        let (ctx, folder) = (init()?, env::var("FOLDER").unwrap());
        let stream = ctx.new_stream()?;
        for late in ctx.ranks() {
            for on_stream in [false, true] {
                let mark = format!("{folder}/{late}-{on_stream}");
                if late == ctx.rank() {
                    thread::sleep(Duration::from_millis(50));
                    fs::write(&mark, "").unwrap();
                }
                if on_stream { stream.barrier().and_then(|()| stream.synchronize()) } else { ctx.barrier() }?;
                assert!(fs::exists(&mark).unwrap(), "rank {} did not wait for {mark}", ctx.rank());
            }
        }
        ctx.barrier()
    });
    for layout in ["2+2 --by-node", "3+1"] {
        let folder = tempfile::tempdir().unwrap();
        run(&program, layout, &[&format!("FOLDER={}", folder.path().display())]).succeeds(&[]);
    }
}

#[test]
fn the_heap_is_symmetric_across_hosts() {
    let program = program(|| {
        let ctx = init()?;
        let mut kept = Vec::new();
        for round in 0..12 {
            let buffer = ctx.full(3 << 20, round as u8)?;
            assert_eq!(ctx.all_gather(buffer.heap_offset())?, [buffer.heap_offset(); 4]);
            // Only one rank, of the second host, holds on to some.
            kept.extend((round % 4 == 0 && ctx.rank().index() == 3).then_some(buffer));
        }
        assert_refused(ctx.zeros::<u8>(8 << 20), &["heap is full", "only some ranks have dropped"]);
        drop(kept);
        ctx.zeros::<u8>(15 << 20)?;
        ctx.barrier()
    });
    run(&program, "2+2 --by-node", &["IRIS_HEAP_SIZE=16M", "IRIS_ALLOCATOR=vmem"]).succeeds(&[]);
    run(&program, "3+1", &["IRIS_HEAP_SIZE=16M"]).succeeds(&[]);
}

/// Each rank writes its number to all of its host, and then adds up what it got.
#[iris_kernel]
fn greet_neighbours(seen: Symmetric<u64>, barrier: Barrier, total: View<u64>) {
    for peer in ranks() {
        if is_on_this_host(peer) {
            seen.on(peer)[rank().index()] = 100 + rank().index() as u64;
        }
    }
    barrier.wait();
    total[0] = sum(load(seen.tile::<8>(0))) + is_on_this_host(Rank::new(rank().index() + 16_384)) as u64;
}

#[test]
fn kernels_reach_their_own_host_by_world_rank() {
    let program = program(|| {
        let ctx = init()?;
        let (seen, total) = (ctx.zeros::<u64>(ctx.world_size())?, ctx.zeros::<u64>(1)?);
        greet_neighbours::launch(&ctx, 1, &seen, &ctx.kernel_barrier()?, &total)?;
        let greeting =
            |rank: Rank| if ctx.host_ranks().contains(&rank) { 100 + rank.index() as u64 } else { 0 };
        assert_eq!(seen.to_vec()?, Vec::from_iter(ctx.ranks().map(greeting)));
        assert_eq!(total.to_vec()?, [ctx.ranks().map(greeting).sum::<u64>()]);

        let stranger = ctx.ranks().find(|rank| !ctx.host_ranks().contains(rank)).unwrap();
        assert_refused(seen.as_ptr_on(stranger), &[&format!("rank {stranger} is on another host (host")]);
        ctx.barrier()
    });
    for (layout, device) in [("2+2", "cpu"), ("3+1 --by-node", "reference"), ("2+2 --by-node", "simt32")] {
        run(&program, layout, &[&format!("IRIS_DEVICE={device}")]).succeeds(&[]);
    }
}

/// Iris asks PMIx for the size, and MPI must still be able to start after that.
#[test]
fn a_launcher_that_speaks_only_pmix_spans_hosts() {
    let program = program(|| {
        let ctx = init()?;
        assert_eq!((ctx.host_count(), ctx.all_gather(ctx.rank().index())?), (2, vec![0, 1, 2]));
        ctx.barrier()
    });
    let hidden = ["env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_SIZE"];
    run(&program, "2+1", &hidden).succeeds(&["a PMIx launcher"]);
}

//! What a launch gives the driver, and what it refuses.

use iris::device::cudarc::driver::CudaContext;
use iris::kernel::Grid;
use iris::{DeviceKind, init_with, run_ranks_with};

use super::graph::Graph;
use crate::kernels::{mock_fault, mock_product, mock_put, mock_scalars, mock_wait, prepare_all};
use crate::support::{Child, assert_fails, assert_says};

for_each_vendor!(
    arguments_arrive_at_their_own_sizes,
    a_warm_launch_is_one_call,
    a_fault_is_sticky,
    a_cooperative_grid_must_fit,
    events_order_streams,
    a_launch_may_come_from_any_thread,
);

for_each_vendor!(@module cuda_only_needs_cargo Cuda
    a_graph_captures_a_launch a_graph_captures_stream_barriers a_cudarc_slice_is_a_view rejected_ptx_comes_with_the_log
    a_large_product_gets_its_shared_memory prepare_loads_both_variants_and_each_launch_picks_one);

#[cfg(feature = "hip")]
for_each_vendor!(@module hip_only_needs_cargo Hip a_grid_has_fewer_than_2_to_the_32_threads);

on_a_card!(
    arguments_arrive_at_their_own_sizes,
    a_fault_is_sticky,
    events_order_streams,
    a_launch_may_come_from_any_thread,
    a_graph_captures_a_launch,
    a_graph_captures_stream_barriers,
    a_cudarc_slice_is_a_view,
);

fn arguments_arrive_at_their_own_sizes(child: Child) {
    // Only AMD code reads the clock's rate.
    let clock_khz = if child.device == DeviceKind::Cuda { 0 } else { 100_000 };
    child.run(|settings| {
        run_ranks_with(settings, 2, |ctx| {
            let out = ctx.zeros::<u64>(8)?;
            mock_scalars::launch(ctx, 1, &out, -2_i8, 0x1234_u16, 1.5_f32, true, -0.25_f64)?;
            let (float, double, rank) =
                (1.5_f32.to_bits().into(), (-0.25_f64).to_bits(), ctx.rank().index() as u64);
            assert_eq!(out.to_vec()?, [0xfe, 0x1234, float, 1, double, rank, 2, clock_khz]);
            ctx.barrier()
        })
        .map(drop)
    });
}

fn a_warm_launch_is_one_call(child: Child) {
    let expected = child
        .call("call cuCtxGetCurrent\ncall cuLaunchKernel", "call hipSetDevice\ncall hipModuleLaunchKernel");
    let calls = child.set("VIRTUAL_GPU_TRACE", 1).run(|settings| {
        let ctx = init_with(settings)?;
        let words = ctx.zeros::<u32>(4)?;
        ctx.default_stream().prepare(mock_put::kernel()?)?;
        println!("before");
        mock_put::launch(&ctx, 1, &words, &words, ctx.rank())?;
        mock_put::launch(&ctx, 0, &words, &words, ctx.rank())?;
        println!("after");
        Ok(())
    });
    assert_says(&calls, &[&format!("before\n{expected}\nafter")]);
}

fn prepare_loads_both_variants_and_each_launch_picks_one(child: Child) {
    let counts = tempfile::NamedTempFile::new().unwrap();
    let calls = child.set("VIRTUAL_GPU_TRACE", 1).set("VIRTUAL_GPU_COUNTS", counts.path().display()).run(
        |settings| {
            let ctx = init_with(settings)?;
            let (from, to) = (ctx.arange::<u32>(1028)?, ctx.zeros::<u32>(1024)?);
            ctx.default_stream().prepare(mock_put::kernel()?)?;
            println!("before");
            // The second launch is as aligned as the first, but it is onto itself.
            mock_put::launch(&ctx, 1, &from.slice(4..)?, &to, ctx.rank())?;
            mock_put::launch(&ctx, 1, &to, &to, ctx.rank())?;
            println!("after");
            assert!(to.to_vec()?.into_iter().eq(4..1028));
            Ok(())
        },
    );
    assert_says(
        &calls,
        &[&format!("before\n{}after", "call cuCtxGetCurrent\ncall cuLaunchKernel\n".repeat(2))],
    );
    let launches = serde_json::Deserializer::from_reader(counts).into_iter::<serde_json::Value>();
    let instructions: Vec<_> = launches.map(|launch| launch.unwrap()["instructions"].as_u64()).collect();
    assert!(matches!(instructions[..], [fast, general] if fast < general), "{instructions:?}");
}

fn a_large_product_gets_its_shared_memory(child: Child) {
    let calls = child.set("VIRTUAL_GPU_TRACE", 1).run(|settings| {
        let ctx = init_with(settings)?;
        mock_product::launch(&ctx, 1, &ctx.zeros::<f32>([4, 4])?)?;
        ctx.synchronize()
    });
    assert_says(&calls, &["call cuFuncSetAttribute"]);
}

fn a_fault_is_sticky(child: Child) {
    child.run(|settings| {
        let ctx = init_with(settings)?;
        let words = ctx.zeros::<u32>(4)?;
        mock_fault::launch(&ctx, 1, &words, 9_usize, mock_fault::kernel()?.ir().fingerprint())?;
        let parts = [
            "`mock_fault` faulted on rank 0",
            "devices/kernels.rs:",
            "index 9 is out of range for a view of length 4",
        ];
        assert_fails(ctx.default_stream().synchronize(), &parts);
        assert_fails(words.to_vec(), &parts);
        Ok(())
    });
}

/// Two ranks share the card's 16 multiprocessors, each of which holds at least 4 of these blocks.
fn a_cooperative_grid_must_fit(child: Child) {
    let calls = child.set("VIRTUAL_GPU_TRACE", 1).run(|settings| {
        run_ranks_with(settings, 2, |ctx| {
            let words = ctx.zeros::<u32>(4)?;
            let limit = ctx.default_stream().cooperative_limit(mock_put::kernel()?)?;
            assert!(limit >= 32 && limit.is_multiple_of(8), "{limit}");
            mock_put::launch(ctx, Grid::cooperative(limit), &words, &words, ctx.rank())?;
            let outcome = mock_put::launch(ctx, Grid::cooperative(limit + 1), &words, &words, ctx.rank());
            assert_fails(outcome, &[&format!("{} programs", limit + 1), &format!("at most {limit}")]);
            ctx.barrier()
        })
        .map(drop)
    });
    assert_eq!(calls.matches("LaunchKernel").count(), 2);
}

#[cfg(feature = "hip")]
fn a_grid_has_fewer_than_2_to_the_32_threads(child: Child) {
    child.run(|settings| {
        let ctx = init_with(settings)?;
        let words = ctx.zeros::<u32>(4)?;
        assert_fails(
            mock_put::launch(&ctx, 1 << 30, &words, &words, ctx.rank()),
            &["1073741824", "the limit is"],
        );
        ctx.synchronize()
    });
}

fn events_order_streams(child: Child) {
    child.run(|settings| {
        let ctx = init_with(settings)?;
        prepare_all(&ctx)?;
        let (flag, a, b, c) =
            (ctx.zeros::<u32>(1)?, ctx.from_slice(&[7_u32; 4])?, ctx.zeros::<u32>(4)?, ctx.zeros::<u32>(4)?);
        let (first, second) = (ctx.new_stream()?, ctx.new_stream()?);
        let start = first.record()?;
        mock_wait::launch(&first, 1, &flag)?;
        mock_put::launch(&first, 1, &a, &b, ctx.rank())?;
        let filled = first.record()?;
        second.wait(&filled)?;
        mock_put::launch(&second, 1, &b, &c, ctx.rank())?;
        assert!(!filled.is_reached()?);

        let pause = std::time::Duration::from_millis(5);
        std::thread::sleep(pause);
        flag.copy_from_slice(&[1])?;
        second.synchronize()?;
        assert_eq!(c.to_vec()?, [7; 4]);
        assert!(filled.duration_since(&start)? >= pause);
        Ok(())
    });
}

/// The virtual GPU refuses a call from a thread that has no context.
fn a_launch_may_come_from_any_thread(child: Child) {
    child.run(|settings| {
        let ctx = init_with(settings)?;
        let (from, to, stream, rank) =
            (ctx.from_slice(&[7_u32; 4])?, ctx.zeros::<u32>(4)?, ctx.new_stream()?, ctx.rank());
        std::thread::scope(|scope| {
            scope.spawn(|| mock_put::launch(&stream, 1, &from, &to, rank)).join().unwrap()
        })?;
        ctx.synchronize()?;
        assert_eq!(to.to_vec()?, [7; 4]);
        std::thread::spawn(move || drop((ctx, from, to, stream))).join().unwrap();
        Ok(())
    });
}

/// The virtual GPU refuses to query or synchronise a stream during a capture, or an event that was recorded in one.
fn a_graph_captures_a_launch(child: Child) {
    child.run(|settings| {
        let ctx = init_with(settings)?;
        let (from, to, unrelated) =
            (ctx.from_slice(&[7_u32; 4])?, ctx.zeros::<u32>(4)?, ctx.zeros::<u32>(4)?);
        let stream = ctx.new_stream()?;
        stream.prepare(mock_put::kernel()?)?;

        let graph = Graph::capture(&stream, || {
            mock_put::launch(&stream, 1, &from, &to, ctx.rank())?;
            drop(unrelated);
            Ok(())
        })?;
        ctx.synchronize()?;
        assert_eq!(to.to_vec()?, [0; 4]);

        graph.replay();
        ctx.synchronize()?;
        assert_eq!(to.to_vec()?, [7; 4]);
        Ok(())
    });
}

/// The virtual GPU refuses an event that leads into a capture or out of one.
fn a_graph_captures_stream_barriers(child: Child) {
    child.run(|settings| {
        run_ranks_with(settings, 2, |ctx| {
            let (from, to, seen) = (ctx.from_slice(&[7_u32; 4])?, ctx.zeros::<u32>(4)?, ctx.zeros::<u32>(4)?);
            let (stream, forked) = (ctx.new_stream()?, ctx.new_stream()?);
            stream.prepare(mock_put::kernel()?)?;
            ctx.default_stream().barrier()?;
            ctx.barrier()?;

            let graph = Graph::capture(&stream, || {
                stream.barrier()?;
                forked.wait(&stream.record()?)?;
                mock_put::launch(&forked, 1, &from, &to, ctx.next_rank())?;
                forked.barrier()?;
                stream.wait(&forked.record()?)?;
                mock_put::launch(&stream, 1, &to, &seen, ctx.rank())?;
                stream.barrier()
            })?;
            ctx.barrier()?;
            assert_eq!(to.to_vec()?, [0; 4]);
            ctx.barrier()?;

            graph.replay();
            // It comes after the graph's barriers, and so does the copy.
            ctx.default_stream().barrier()?;
            assert_eq!(seen.to_vec()?, [7; 4]);
            ctx.barrier()
        })
        .map(drop)
    });
}

fn a_cudarc_slice_is_a_view(child: Child) {
    child.run(|settings| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let values = [3_u32, 1, 4];
        let mut slice = stream.clone_htod(&values).unwrap();
        let ctx = init_with(settings.clone())?;
        let to = ctx.zeros::<u32>(3)?;
        // SAFETY: the slice outlives the launch, which `to_vec` waits for.
        let from = unsafe { ctx.foreign_cuda(&mut slice) }?;
        mock_put::launch(&ctx, 1, &from, &to, ctx.rank())?;
        assert_eq!(to.to_vec()?, values);

        let host = init_with(settings.with_device(DeviceKind::Cpu))?;
        // SAFETY: it is refused.
        assert_fails(unsafe { host.foreign_cuda(&mut slice) }, &["cpu", "IRIS_DEVICE=cuda"]);
        Ok(())
    });
}

fn rejected_ptx_comes_with_the_log(child: Child) {
    child.set("VIRTUAL_GPU_REWRITE", "ret; => frobnicate.b32;").run(|settings| {
        let outcome = init_with(settings)?.default_stream().prepare(mock_put::kernel()?);
        assert_fails(outcome, &["cuModuleLoadDataEx failed", "`frobnicate.b32`"]);
        Ok(())
    });
}

//! Work beside a waiting kernel. The virtual GPU ends the process at a call that could block behind such a kernel. It
//! runs two kernels side by side only where a real GPU has to.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, OnceLock};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use iris::device::cudarc::driver::CudaContext;
use iris::prelude::*;
use iris::{Settings, init_with, run_ranks_with};
use tracing::{Subscriber, span};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

use crate::kernels::{mock_put, mock_signal, mock_wait, prepare_all};
use crate::support::{Child, assert_fails, assert_says};

for_each_vendor!(
    a_load_waits_for_the_kernel,
    a_waiting_kernel_is_held_back_while_another_compiles,
    a_kernel_may_wait_for_the_first_launch_on_another_stream,
    a_kernel_may_wait_for_a_peers_first_launch_after_host_work,
    first_launches_behind_a_wait_keep_their_order,
    prepared_kernels_and_spare_streams_need_not_wait,
    a_free_is_put_off,
    cooperative_launches_may_wait_for_each_other,
    each_stream_has_a_hardware_queue,
    too_few_hardware_queues_are_refused,
    worlds_of_different_threads_take_turns,
    a_world_may_start_another,
    a_world_that_stays_lets_another_in,
    a_rank_that_fails_ends_the_others_waits,
);

for_each_vendor!(@module cuda_only_needs_cargo Cuda
    a_kernel_leaves_the_spare_context a_load_with_no_spare_context_names_the_remedy local_memory_is_reserved_at_the_load
    a_slow_peer_costs_few_spare_contexts an_empty_launch_gives_up_its_load an_empty_share_needs_no_spare_context
    ranks_may_need_different_kernels_for_one_collective
    collectives_on_two_streams_may_start_in_any_order a_kernel_may_wait_while_it_fills_the_gpu
    a_kernel_that_fills_the_gpu_leaves_room_for_queued_work memory_of_the_primary_context_keeps_a_launch_there);

#[cfg(feature = "hip")]
for_each_vendor!(@module hip_only_needs_cargo Hip a_launch_with_no_room_is_refused);

on_a_card!(
    a_load_waits_for_the_kernel,
    a_waiting_kernel_is_held_back_while_another_compiles,
    a_kernel_may_wait_for_the_first_launch_on_another_stream,
    a_kernel_may_wait_for_a_peers_first_launch_after_host_work,
    first_launches_behind_a_wait_keep_their_order,
    prepared_kernels_and_spare_streams_need_not_wait,
    a_free_is_put_off,
    cooperative_launches_may_wait_for_each_other,
    each_stream_has_a_hardware_queue,
    too_few_hardware_queues_are_refused,
    a_world_may_start_another,
    a_rank_that_fails_ends_the_others_waits,
    an_empty_share_needs_no_spare_context,
    ranks_may_need_different_kernels_for_one_collective,
    collectives_on_two_streams_may_start_in_any_order,
    a_kernel_may_wait_while_it_fills_the_gpu,
    a_kernel_that_fills_the_gpu_leaves_room_for_queued_work,
    memory_of_the_primary_context_keeps_a_launch_there,
);

/// Shortens the timeout, so that a launch that is stuck fails its test soon.
fn impatient(settings: Settings) -> Settings {
    settings.with_timeout(Duration::from_secs(20))
}

/// Rank 1's load waits outside the driver, so rank 2 can still launch the signal.
fn a_load_waits_for_the_kernel(child: Child) {
    child.run(|settings| {
        let launched = Barrier::new(3);
        run_ranks_with(settings, 3, |ctx| {
            ctx.default_stream().prepare(mock_signal::kernel()?)?;
            let flag = ctx.zeros::<u32>(1)?;
            if ctx.rank().index() == 0 {
                mock_wait::launch(ctx, 1, &flag)?;
            }
            launched.wait();
            match ctx.rank().index() {
                1 => mock_put::launch(ctx, 1, &flag, &flag, ctx.rank())?,
                2 => {
                    sleep(Duration::from_millis(300));
                    mock_signal::launch(ctx, 1, &flag, ctx.next_rank())?;
                }
                _ => {}
            }
            ctx.barrier()
        })
        .map(drop)
    });
}

/// Calls its function when a compilation begins, and then delays the compilation.
struct SlowCompiler<F>(F);

impl<S: Subscriber, F: Fn() + 'static> Layer<S> for SlowCompiler<F> {
    fn on_new_span(&self, span: &span::Attributes<'_>, _: &span::Id, _: layer::Context<'_, S>) {
        if span.metadata().name() == "compile" {
            self.0();
            sleep(Duration::from_millis(300));
        }
    }
}

/// If the wait began first, the signal could never be loaded.
fn a_waiting_kernel_is_held_back_while_another_compiles(child: Child) {
    child.run(|settings| {
        let compiling = Arc::new(Barrier::new(2));
        run_ranks_with(settings, 2, |ctx| {
            ctx.default_stream().prepare(mock_wait::kernel()?)?;
            let flag = ctx.zeros::<u32>(1)?;
            if ctx.rank().index() == 0 {
                compiling.wait();
                mock_wait::launch(ctx, 1, &flag)?;
            } else {
                let compiling = compiling.clone();
                let slow = tracing_subscriber::registry().with(SlowCompiler(move || _ = compiling.wait()));
                tracing::subscriber::with_default(slow, || {
                    mock_signal::launch(ctx, 1, &flag, ctx.next_rank())
                })?;
            }
            ctx.barrier()
        })
        .map(drop)
    });
}

fn a_kernel_may_wait_for_the_first_launch_on_another_stream(child: Child) {
    child.run(|settings| {
        let ctx = init_with(impatient(settings))?;
        let flag = ctx.zeros::<u32>(1)?;
        mock_wait::launch(&ctx.new_stream()?, 1, &flag)?;
        mock_signal::launch(&ctx, 1, &flag, ctx.rank())?;
        ctx.synchronize()?;
        assert_eq!(flag.to_vec()?, [1]);
        Ok(())
    });
}

/// Before rank 1's first launch, rank 0 is in `synchronize` and rank 1 has copied to and from the GPU.
fn a_kernel_may_wait_for_a_peers_first_launch_after_host_work(child: Child) {
    child.run(|settings| {
        let launched = Barrier::new(2);
        run_ranks_with(impatient(settings), 2, |ctx| {
            let (flag, from, to) = (ctx.zeros::<u32>(1)?, ctx.zeros::<u32>(4)?, ctx.zeros::<u32>(4)?);
            if ctx.rank().index() == 0 {
                mock_wait::launch(ctx, 1, &flag)?;
                launched.wait();
                ctx.synchronize()?;
                assert_eq!(to.to_vec()?, [7; 4]);
            } else {
                launched.wait();
                sleep(Duration::from_millis(100));
                from.copy_from_slice(&[7; 4])?;
                mock_put::launch(ctx, 1, &from, &to, ctx.next_rank())?;
                assert_eq!(from.to_vec()?, [7; 4]);
                mock_signal::launch(ctx, 1, &flag, ctx.next_rank())?;
            }
            ctx.barrier()
        })
        .map(drop)
    });
}

/// Two kernels are new, and neither can run before the host has gone on to end the first wait.
fn first_launches_behind_a_wait_keep_their_order(child: Child) {
    child.run(|settings| {
        let ctx = init_with(impatient(settings))?;
        let (start, done) = (ctx.zeros::<u32>(1)?, ctx.zeros::<u32>(1)?);
        let (from, to, seen) = (ctx.zeros::<u32>(4)?, ctx.zeros::<u32>(4)?, ctx.zeros::<u32>(4)?);
        let (producer, consumer) = (ctx.new_stream()?, ctx.new_stream()?);
        mock_wait::launch(&consumer, 1, &done)?;
        mock_wait::launch(&producer, 1, &start)?;
        mock_put::launch(&producer, 1, &from, &to, ctx.rank())?;
        mock_signal::launch(&producer, 1, &done, ctx.rank())?;
        mock_put::launch(&consumer, 1, &to, &seen, ctx.rank())?;
        assert_eq!(done.to_vec()?, [0]);
        from.copy_from_slice(&[7; 4])?;
        start.copy_from_slice(&[1])?;
        consumer.synchronize()?;
        assert_eq!(seen.to_vec()?, [7; 4]);
        ctx.synchronize()
    });
}

/// In the second round too the wait is launched first, so the signal's load has to come before it.
fn a_kernel_leaves_the_spare_context(child: Child) {
    let calls = child.set("VIRTUAL_GPU_TRACE", 1).run(|settings| {
        let ctx = init_with(impatient(settings))?;
        let (flags, stream) = ([ctx.zeros::<u32>(1)?, ctx.zeros::<u32>(1)?], ctx.new_stream()?);
        for flag in &flags {
            mock_wait::launch(&stream, 1, flag)?;
            println!("before");
            mock_signal::launch(&ctx, 1, flag, ctx.rank())?;
            println!("after");
            ctx.synchronize()?;
        }
        Ok(())
    });
    assert_eq!(calls.matches("call cuCtxCreate").count(), 1);
    assert_says(&calls, &["before\ncall cuCtxGetCurrent\ncall cuLaunchKernel\nafter"]);
}

#[iris_kernel]
fn append<const DIGIT: u32>(number: View<u32>) {
    number[0] = number[0] * 10 + DIGIT;
}

/// Rank 0 queues seven new kernels behind its wait. Rank 1's signal is new too, and comes only after the fifth is held.
fn a_slow_peer_costs_few_spare_contexts(child: Child) {
    let calls = child.set("VIRTUAL_GPU_TRACE", 1).run(|settings| {
        let four_are_queued = Barrier::new(2);
        run_ranks_with(settings, 2, |ctx| {
            let (flag, number) = (ctx.zeros::<u32>(1)?, ctx.zeros::<u32>(1)?);
            if ctx.rank().index() == 0 {
                mock_wait::launch(ctx, 1, &flag)?;
                append::launch::<1>(ctx, 1, &number)?;
                append::launch::<2>(ctx, 1, &number)?;
                append::launch::<3>(ctx, 1, &number)?;
                append::launch::<4>(ctx, 1, &number)?;
                four_are_queued.wait();
                append::launch::<5>(ctx, 1, &number)?;
                append::launch::<6>(ctx, 1, &number)?;
                append::launch::<7>(ctx, 1, &number)?;
                assert_eq!(number.to_vec()?, [1_234_567]);
            } else {
                four_are_queued.wait();
                sleep(Duration::from_secs(3));
                mock_signal::launch(ctx, 1, &flag, ctx.next_rank())?;
            }
            ctx.barrier()?;
            mock_wait::launch(ctx, 1, &ctx.ones::<u32>(1)?)?;
            ctx.barrier().map(|()| println!("still running"))
        })
        .map(drop)
    });
    let (running, _) = calls.split_once("still running").unwrap();
    assert_eq!(
        ["Create", "Destroy"].map(|call| running.matches(&format!("call cuCtx{call}")).count()),
        [5, 4]
    );
}

fn a_load_with_no_spare_context_names_the_remedy(child: Child) {
    let log = child.set("VIRTUAL_GPU_FAIL", "cuCtxCreate_v2").run(|settings| {
        let ctx = init_with(settings.with_timeout(Duration::from_millis(300)))?;
        let flag = ctx.zeros::<u32>(1)?;
        mock_wait::launch(&ctx.new_stream()?, 1, &flag)?;
        let outcome = mock_signal::launch(&ctx, 1, &flag, ctx.rank());
        assert_fails(outcome, &["cannot load kernel `mock_signal`", "prepare kernels"]);
        assert_fails(ctx.synchronize(), &["`mock_wait`", "timed out"]);
        Ok(())
    });
    assert_says(&log, &["no spare context: cuCtxCreate_v2 failed"]);
}

/// ptxas gives local memory to a kernel that spills. Here the signal is edited to have some.
fn local_memory_is_reserved_at_the_load(child: Child) {
    let spill = r"(?s)(\.entry \w*mock_signal.*?\{) => ${1} .local .align 4 .b8 spilled[4096]; .reg .b64 %spill; mov.u64 %spill, spilled;";
    let calls = child.set("VIRTUAL_GPU_REWRITE", spill).set("VIRTUAL_GPU_TRACE", 1).run(|settings| {
        let ctx = init_with(impatient(settings))?;
        prepare_all(&ctx)?;
        let flag = ctx.zeros::<u32>(1)?;
        mock_wait::launch(&ctx.new_stream()?, 1, &flag)?;
        mock_signal::launch(&ctx, 1, &flag, ctx.rank())?;
        ctx.synchronize()
    });
    assert_eq!(calls.matches("call cuCtxSetLimit").count(), 1);
}

/// Rank 1 has no row, so its closing barrier waits for a product that only rank 0 launches.
fn an_empty_share_needs_no_spare_context(child: Child) {
    child.set("VIRTUAL_GPU_FAIL", "cuCtxCreate_v2").run(|settings| {
        let is_ahead = Arc::new(OnceLock::new());
        run_ranks_with(impatient(settings), 2, |ctx| {
            let (a, b, out) = (ctx.ones::<f32>([1, 8])?, ctx.ones::<f32>([8, 8])?, ctx.zeros::<f32>([1, 8])?);
            let group = ctx.world_group()?;
            // Only the product is new after this.
            group.agree::<f32>("warm up", &[])?;
            ctx.barrier()?;
            // Rank 0 starts once rank 1 has begun to compile the product, or has queued the whole call.
            let multiply = || group.matmul_all_gather(&a, &b, None, &out, Split::Rows);
            if ctx.rank().index() == 0 {
                is_ahead.wait();
                multiply()?;
            } else {
                let told = is_ahead.clone();
                let slow = tracing_subscriber::registry().with(SlowCompiler(move || _ = told.set(())));
                let outcome = tracing::subscriber::with_default(slow, multiply);
                is_ahead.get_or_init(|| ());
                outcome?;
            }
            assert_eq!(out.to_vec()?, [8.0; 8]);
            ctx.barrier()
        })
        .map(drop)
    });
}

fn an_empty_launch_gives_up_its_load(child: Child) {
    let calls = child.set("VIRTUAL_GPU_TRACE", 1).run(|settings| {
        run_ranks_with(impatient(settings), 2, |ctx| {
            let flag = ctx.zeros::<u32>(1)?;
            mock_wait::launch(&ctx.new_stream()?, 1, &flag)?;
            mock_put::launch(ctx, 0, &flag, &flag, ctx.rank())?;
            flag.copy_from_slice(&[1])?;
            ctx.barrier()
        })
        .map(drop)
    });
    assert!(!calls.contains("call cuCtxCreate"));
}

/// Rank 0's buffer is in the heap, where peers can read it. Rank 1's is not, and its kernel is new.
fn ranks_may_need_different_kernels_for_one_collective(child: Child) {
    child.run(|settings| {
        let launched = Barrier::new(2);
        run_ranks_with(impatient(settings), 2, |ctx| {
            let (src, dst) = (ctx.full(64, ctx.rank().index() as u32 + 1)?, ctx.zeros::<u32>(64)?);
            let mut group = ctx.world_group()?;
            group.set_protocol(Some(Protocol::Direct));
            if ctx.rank().index() == 0 {
                group.all_reduce(&src, &dst, ReduceOp::Sum)?;
                launched.wait();
            } else {
                launched.wait();
                // SAFETY: `src` has that many elements, and outlives the call.
                let foreign = unsafe { ctx.foreign(src.as_ptr(), src.len()) };
                group.all_reduce(&foreign, &dst, ReduceOp::Sum)?;
            }
            assert_eq!(dst.to_vec()?, [3; 64]);
            ctx.barrier()
        })
        .map(drop)
    });
}

/// Each rank starts with the call that the other makes second, and no spare context can be made.
fn collectives_on_two_streams_may_start_in_any_order(child: Child) {
    const LEN: usize = 32 << 10;
    child.set("VIRTUAL_GPU_FAIL", "cuCtxCreate_v2").run(|settings| {
        let launched = Barrier::new(2);
        run_ranks_with(impatient(settings).with_heap_size(64 << 20), 2, |ctx| {
            let (src, sums) = (ctx.ones::<u32>(LEN)?, [ctx.zeros::<u32>(LEN)?, ctx.zeros::<u32>(LEN)?]);
            let mut groups = [ctx.world_group()?, ctx.world_group()?];
            groups[1].set_stream(&ctx.new_stream()?)?;
            groups[0].all_reduce(&src, &ctx.zeros::<u32>(LEN)?, ReduceOp::Sum)?;
            ctx.barrier()?;
            let first = ctx.rank().index();
            groups[first].all_reduce(&src, &sums[first], ReduceOp::Sum)?;
            launched.wait();
            sleep(Duration::from_millis(100));
            groups[1 - first].all_reduce(&src, &sums[1 - first], ReduceOp::Sum)?;
            ctx.barrier()?;
            sums.iter().try_for_each(|sum| sum.to_vec().map(|sum| assert_eq!(sum, [2; LEN])))
        })
        .map(drop)
    });
}

fn a_kernel_may_wait_while_it_fills_the_gpu(child: Child) {
    child.run(|settings| {
        let ctx = init_with(impatient(settings))?;
        prepare_all(&ctx)?;
        let (flag, stream) = (ctx.zeros::<u32>(1)?, ctx.new_stream()?);
        mock_wait::launch(&stream, stream.cooperative_limit(mock_wait::kernel()?)? + 1, &flag)?;
        sleep(Duration::from_millis(100));
        mock_signal::launch(&ctx, 1, &flag, ctx.rank())?;
        ctx.synchronize()?;
        assert_eq!(flag.to_vec()?, [1]);
        Ok(())
    });
}

/// The signal is launched first, but cannot start until the large wait could have taken every multiprocessor.
fn a_kernel_that_fills_the_gpu_leaves_room_for_queued_work(child: Child) {
    child.run(|settings| {
        let ctx = init_with(impatient(settings))?;
        prepare_all(&ctx)?;
        let (start, done) = (ctx.zeros::<u32>(1)?, ctx.zeros::<u32>(1)?);
        let (producer, consumer) = (ctx.new_stream()?, ctx.new_stream()?);
        mock_wait::launch(&producer, 1, &start)?;
        mock_signal::launch(&producer, 1, &done, ctx.rank())?;
        mock_wait::launch(&consumer, consumer.cooperative_limit(mock_wait::kernel()?)?, &done)?;
        sleep(Duration::from_millis(100));
        start.copy_from_slice(&[1])?;
        ctx.synchronize()?;
        assert_eq!(done.to_vec()?, [1]);
        Ok(())
    });
}

/// The put is held until the host has ended the wait, long after it could have gone to a spare context.
fn memory_of_the_primary_context_keeps_a_launch_there(child: Child) {
    child.run(|settings| {
        let mut slice = CudaContext::new(0).unwrap().new_stream().unwrap().clone_htod(&[7_u32; 4]).unwrap();
        let ctx = init_with(impatient(settings))?;
        let (flag, to, stream) = (ctx.zeros::<u32>(1)?, ctx.zeros::<u32>(4)?, ctx.new_stream()?);
        // SAFETY: the slice outlives the launch, which `synchronize` waits for.
        let from = unsafe { ctx.foreign_cuda(&mut slice) }?;
        mock_wait::launch(&ctx.new_stream()?, 1, &flag)?;
        stream.prepare(mock_put::kernel()?)?;
        thread::scope(|scope| {
            scope.spawn(|| {
                sleep(Duration::from_millis(500));
                flag.copy_from_slice(&[1]).unwrap();
            });
            mock_put::launch(&stream, 1, &from, &to, ctx.rank())
        })?;
        ctx.synchronize()?;
        assert_eq!(to.to_vec()?, [7; 4]);
        Ok(())
    });
}

fn cooperative_launches_may_wait_for_each_other(child: Child) {
    child.run(|settings| {
        let ctx = init_with(impatient(settings))?;
        prepare_all(&ctx)?;
        let flag = ctx.zeros::<u32>(1)?;
        mock_wait::launch(&ctx.new_stream()?, Grid::cooperative(2), &flag)?;
        mock_signal::launch(&ctx, Grid::cooperative(2), &flag, ctx.rank())?;
        ctx.synchronize()?;
        assert_eq!(flag.to_vec()?, [1]);
        Ok(())
    });
}

#[cfg(feature = "hip")]
fn a_launch_with_no_room_is_refused(child: Child) {
    child.run(|settings| {
        let ctx = init_with(settings)?;
        let (flag, stream, start) = (ctx.zeros::<u32>(1)?, ctx.new_stream()?, Instant::now());
        mock_wait::launch(&stream, stream.cooperative_limit(mock_wait::kernel()?)?, &flag)?;
        let outcome = mock_signal::launch(&ctx, 1, &flag, ctx.rank());
        assert_fails(outcome, &["leave no room for `mock_signal`", "fewer programs"]);
        assert!(start.elapsed() < ctx.settings().timeout / 2);
        flag.copy_from_slice(&[1])?;
        ctx.synchronize()
    });
}

fn prepared_kernels_and_spare_streams_need_not_wait(child: Child) {
    child.run(|settings| {
        let ctx = init_with(settings)?;
        prepare_all(&ctx)?;
        let flag = ctx.zeros::<u32>(1)?;
        mock_wait::launch(&ctx, 1, &flag)?;
        let streams = [ctx.new_stream()?, ctx.new_stream()?, ctx.new_stream()?];
        mock_signal::launch(&streams[2], 1, &flag, ctx.rank())?;
        ctx.synchronize()?;
        ctx.new_stream()?.synchronize()
    });
}

/// The virtual GPU checks at exit that the postponed free was made.
fn a_free_is_put_off(child: Child) {
    child.run(|settings| {
        let (leaving, staying) = (init_with(settings.clone())?, init_with(settings)?);
        let flag = staying.zeros::<u32>(1)?;
        mock_wait::launch(&staying.new_stream()?, 1, &flag)?;
        drop(leaving);
        flag.copy_from_slice(&[1])?;
        staying.synchronize()
    });
}

fn a_rank_that_fails_ends_the_others_waits(child: Child) {
    child.run(|settings| {
        let launched = Barrier::new(2);
        let outcome = run_ranks_with(settings, 2, |ctx| {
            let flag = ctx.zeros::<u32>(1)?;
            if ctx.rank().index() == 1 {
                launched.wait();
                return Err(iris::Error::other("out of patience"));
            }
            mock_wait::launch(ctx, 1, &flag)?;
            launched.wait();
            ctx.synchronize()
        });
        assert_fails(outcome, &["out of patience"]);
        Ok(())
    });
}

/// With the drivers' own numbers of queues, the signal would be behind one of the waits.
fn each_stream_has_a_hardware_queue(child: Child) {
    child.run(|settings| {
        let ctx = init_with(impatient(settings))?;
        prepare_all(&ctx)?;
        let (flag, mut streams) = (ctx.zeros::<u32>(1)?, Vec::new());
        for _ in 0..12 {
            streams.push(ctx.new_stream()?);
            mock_wait::launch(&streams[streams.len() - 1], 1, &flag)?;
        }
        mock_signal::launch(&ctx, 1, &flag, ctx.rank())?;
        ctx.synchronize()?;
        assert_eq!(flag.to_vec()?, [1]);
        Ok(())
    });
}

/// The first and the third stream share a queue, and the second has its own.
fn too_few_hardware_queues_are_refused(child: Child) {
    let variable = child.call("CUDA_DEVICE_MAX_CONNECTIONS", "GPU_MAX_HW_QUEUES");
    child.set(variable, 2).run(|settings| {
        let ctx = init_with(settings)?;
        prepare_all(&ctx)?;
        let (flag, second, third, start) =
            (ctx.zeros::<u32>(1)?, ctx.new_stream()?, ctx.new_stream()?, Instant::now());
        mock_wait::launch(&third, 1, &flag)?;
        let outcome = mock_signal::launch(&ctx, 1, &flag, ctx.rank());
        assert_fails(
            outcome,
            &["3 streams share the 2 hardware queues", variable, "Set that variable to 32"],
        );
        assert!(start.elapsed() < ctx.settings().timeout / 2);
        mock_signal::launch(&second, 1, &flag, ctx.rank())?;
        mock_signal::launch(&ctx, 1, &flag, ctx.rank())?;
        ctx.synchronize()
    });
}

/// Threads start worlds as plain `#[test]`s do. The worlds have too many ranks to share the GPU after a few seconds.
fn worlds_of_different_threads_take_turns(child: Child) {
    child.run(|settings| {
        let inside = AtomicUsize::new(0);
        let visit = |ctx: &Context| {
            if ctx.rank().index() == 0 {
                assert_eq!(inside.fetch_add(1, SeqCst), 0, "two worlds are on the GPU");
                sleep(Duration::from_millis(300));
                inside.fetch_sub(1, SeqCst);
            }
            ctx.barrier()
        };
        let settings = &settings.with_heap_size(1 << 20);
        thread::scope(|scope| {
            scope.spawn(|| run_ranks_with(settings.clone(), 8, visit).unwrap());
            scope.spawn(|| visit(&init_with(settings.clone()).unwrap()).unwrap());
            run_ranks_with(settings.clone(), 8, visit).map(drop)
        })
    });
}

/// The later worlds do not wait for the first, and do not change what it may launch.
fn a_world_may_start_another(child: Child) {
    let log = child.set("IRIS_LOGS", "device").run(|settings| {
        let outer = init_with(settings.clone())?;
        let limit = || outer.default_stream().cooperative_limit(mock_put::kernel()?);
        let alone = limit()?;
        run_ranks_with(settings.clone(), 2, |ctx| {
            let _inner = init_with(settings.clone())?;
            assert_eq!(limit()?, alone);
            ctx.barrier()
        })
        .map(drop)
    });
    assert_says(&log, &["opened"]);
    assert!(!log.contains("sharing the GPUs"), "{log}");
}

fn a_world_that_stays_lets_another_in(child: Child) {
    let log = child.set("IRIS_LOGS", "device").run(|settings| {
        let _staying = init_with(settings.clone())?;
        thread::spawn(|| init_with(settings).map(drop)).join().unwrap()
    });
    assert_says(&log, &["sharing the GPUs with another world"]);
}

//! The autotuner: what it picks, that the ranks agree, and what it remembers.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::Duration;

use iris::compiler::Warp;
use iris::prelude::*;
use iris::{Candidate, DeviceKind, Result, Settings};

use crate::support::{assert_mentions, settings};

#[iris_kernel]
fn stamp<const BLOCK: usize>(out: Symmetric<u32>) {
    store(out.tile::<BLOCK>(0).on(next_rank()), BLOCK as u32);
}

#[iris_kernel]
fn outer<const N: usize>(a: Matrix<f32>, c: Matrix<f32>) {
    let sums = dot(load(a.tile::<2, 2>(0, 0)), load(a.tile::<2, N>(0, 0)), Tile::<f32, 2, N>::splat(0.0));
    store(c.tile(0, 0), sums);
}

/// Far more than a busy machine adds to a launch.
const SLOW: Duration = Duration::from_millis(150);

/// Tunes `stamp` for `key`, with blocks of 4, 8 and 16. `is_slow` takes a rank and a block. Gives the block that each
/// rank's peer ran in the end, and whether anything was timed.
fn tune(
    cache: &Path,
    ranks: usize,
    key: usize,
    is_slow: fn(usize, usize) -> bool,
) -> Result<(Vec<u32>, bool)> {
    let mut settings = settings();
    (settings.device, settings.cache_dir) = (Some(DeviceKind::Cpu), Some(cache.into()));
    let launches = AtomicUsize::new(0);
    let blocks = iris::run_ranks_with(settings, ranks, |ctx| {
        let out = &ctx.zeros::<u32>(1)?;
        let delay = &|block| {
            launches.fetch_add(1, Ordering::Relaxed);
            sleep(if is_slow(ctx.rank().index(), block) { SLOW } else { Duration::ZERO });
        };
        let candidates =
            [delayed::<4>(ctx, out, delay)?, delayed::<8>(ctx, out, delay)?, delayed::<16>(ctx, out, delay)?];
        let chosen = ctx.autotune(&[key], &candidates)?;
        // Asked again, it waits for nobody.
        if ctx.rank().index() == 0 {
            assert!(std::ptr::eq(chosen, ctx.autotune(&[key], &candidates)?));
        }
        chosen.launch()?;
        ctx.barrier()?;
        Ok(out.to_vec()?[0])
    })?;
    Ok((blocks, launches.into_inner() > ranks))
}

fn delayed<'a, const BLOCK: usize>(
    ctx: &'a Context,
    out: &'a Buffer<u32>,
    delay: &'a dyn Fn(usize),
) -> Result<Candidate<'a>> {
    Ok(Candidate::new(stamp::kernel::<BLOCK>()?, move || {
        delay(BLOCK);
        stamp::launch::<BLOCK>(ctx, 1, out)
    }))
}

fn records(cache: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(cache).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.to_string_lossy().ends_with(".autotune.json")).collect()
}

#[test]
fn all_ranks_take_what_is_fastest_on_the_slowest_and_remember_it() -> Result<()> {
    let cache = tempfile::tempdir().unwrap();
    let (cache, none) = (cache.path(), |_, _| false);
    assert_eq!(
        tune(cache, 3, 7, |rank, block| [(2, 4), (1, 16)].contains(&(rank, block)))?,
        (vec![8; 3], true)
    );
    assert_eq!(tune(cache, 3, 7, none)?, (vec![8; 3], false));
    assert!(tune(cache, 3, 70, none)?.1, "another key is another question");
    assert!(tune(cache, 2, 7, none)?.1, "and so is another world");
    assert_eq!(records(cache).len(), 3);
    Ok(())
}

#[test]
fn a_record_that_is_damaged_or_of_another_version_is_replaced() -> Result<()> {
    let cache = tempfile::tempdir().unwrap();
    let is_timed = || tune(cache.path(), 1, 7, |_, _| false).map(|(_, is_timed)| is_timed);
    assert!(is_timed()?);
    let [path] = &records(cache.path())[..] else { panic!("there should be one record") };
    let good = fs::read_to_string(path).unwrap();
    let changes =
        [("\"version\": 1", "\"version\": 2"), ("\"chosen\": ", "\"chosen\": 9"), ("cpu", "cuda"), ("}", "")];
    for (old, new) in changes {
        assert!(good.contains(old), "{good}");
        fs::write(path, good.replace(old, new)).unwrap();
        assert_eq!((is_timed()?, is_timed()?), (true, false), "with {new:?} for {old:?}");
    }
    Ok(())
}

fn on(device: DeviceKind) -> Settings {
    let mut settings = settings();
    settings.device = Some(device);
    settings
}

#[test]
fn ranks_that_ask_different_questions_or_none_are_refused() -> Result<()> {
    iris::run_ranks_with(on(DeviceKind::Reference), 2, |ctx| {
        let out = ctx.zeros::<u32>(1)?;
        let candidates = [delayed::<4>(ctx, &out, &|_| ())?];
        let error = ctx.autotune(&[100 + ctx.rank().index()], &candidates).unwrap_err();
        assert_mentions(error, &["rank 0 has key [100]", "rank 1 has key [101]", "stamp<BLOCK = 4>"]);
        assert_mentions(ctx.autotune(&[], &[]).unwrap_err(), &["there is no candidate"]);
        ctx.barrier()
    })
    .map(drop)
}

#[test]
fn a_candidate_too_large_for_the_device_is_left_out() -> Result<()> {
    iris::run_ranks_with(on(DeviceKind::Simt(Warp::W64)), 2, |ctx| {
        let (a, c) = (ctx.full([2, 2], 3_f32)?, ctx.zeros::<f32>([2, 2])?);
        let candidates = [
            Candidate::new(outer::kernel::<16384>()?, || outer::launch::<16384>(ctx, 1, &a, &c)),
            Candidate::new(outer::kernel::<2>()?, || outer::launch::<2>(ctx, 1, &a, &c)),
        ];
        ctx.autotune(&[], &candidates)?.launch()?;
        assert_eq!(c.to_vec()?, [18.0; 4]);
        let error = ctx.autotune(&[], &candidates[..1]).unwrap_err();
        assert_mentions(error, &["no candidate suits this device", "shared memory"]);
        ctx.barrier()
    })
    .map(drop)
}

#[test]
fn a_launch_that_fails_on_one_rank_fails_on_all() {
    let errors = AtomicUsize::new(0);
    let _ = iris::run_ranks_with(on(DeviceKind::Cpu), 2, |ctx| {
        let launch = || if ctx.rank().index() == 1 { Err(iris::Error::other("out of luck")) } else { Ok(()) };
        let candidates =
            [stamp::kernel::<4>()?, stamp::kernel::<8>()?].map(|kernel| Candidate::new(kernel, launch));
        let error = ctx.autotune(&[], &candidates).unwrap_err();
        errors.fetch_add(error.to_string().contains("out of luck").into(), Ordering::Relaxed);
        Ok(())
    });
    assert_eq!(errors.into_inner(), 2);
}

/// Tunes two candidates that both run `work`, with no record to go by. Then it launches the winner.
fn tune_and_launch(ctx: &Context, work: &dyn Fn() -> Result<()>) -> Result<()> {
    let candidates =
        [stamp::kernel::<4>()?, stamp::kernel::<8>()?].map(|kernel| Candidate::new(kernel, work));
    let key = ctx.broadcast(std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as usize, Rank::new(0))?;
    ctx.autotune(&[key], &candidates)?.launch()?;
    ctx.barrier()
}

#[iris_kernel]
fn count_locally(matrix: Matrix<u32>) {
    store(matrix.tile::<2, 2>(0, 0), load(matrix.tile::<2, 2>(0, 0)) + 1);
}

#[iris_kernel]
fn count_everywhere(counter: Symmetric<u32>, signals: Signals) {
    for peer in ranks() {
        atomic(counter.on(peer).at(0)).fetch_add(1);
        signal_add(signals.at(0), 1, peer);
    }
}

#[iris::test(ranks = 3, run_as = all)]
fn tuning_takes_back_what_kernels_wrote_on_any_rank(ctx: &Context) -> Result<()> {
    let (matrix, counter, signals) = (ctx.full([3, 3], 7_u32)?, ctx.full(1, 50_u32)?, ctx.signals(1)?);
    let (own, side) = (ctx.rank().index(), ctx.new_stream()?);
    tune_and_launch(ctx, &|| {
        count_locally::launch(&side, 1, &matrix.block(1.., 1..)?)?;
        // Rank 1 comes to the counters after the last rank has changed them, and rank 0 never does.
        sleep(Duration::from_millis(if own == 1 { 3 } else { 0 }));
        if own == 0 { Ok(()) } else { count_everywhere::launch(ctx, 1, &counter, &signals) }
    })?;
    let counted = ctx.world_size() - 1;
    assert_eq!(matrix.to_vec()?, [7, 7, 7, 7, 8, 8, 7, 8, 8]);
    assert_eq!((counter.to_vec()?, signals.to_vec()?), (vec![50 + counted as u32], vec![counted as u64]));
    Ok(())
}

#[iris::test(ranks = 2)]
fn every_timed_run_starts_from_the_same_values_whatever_calls_it_makes(ctx: &Context) -> Result<()> {
    let (group, size) = (ctx.world_group()?, ctx.world_size() as i32);
    let (summed, filled, copied) = (ctx.ones::<i32>(3000)?, ctx.ones::<i32>(4)?, ctx.ones::<i32>(4)?);
    let made_inside = std::cell::OnceCell::new();
    let work = || {
        assert_eq!([summed.to_vec()?[2999], filled.to_vec()?[3], copied.to_vec()?[3]], [1; 3]);
        group.all_reduce(&summed, &summed, ReduceOp::Sum)?;
        made_inside.get_or_init(|| ctx.world_group().unwrap()).barrier()?;
        filled.fill(8)?;
        copied.copy_from_slice(&[9; 4])
    };
    tune_and_launch(ctx, &work)?;
    assert_eq!([summed.to_vec()?[0], filled.to_vec()?[0], copied.to_vec()?[0]], [size, 8, 9]);
    Ok(())
}

#[test]
fn foreign_memory_is_restored_unless_a_candidate_may_free_it() -> Result<()> {
    let (ctx, mut memory) = (&iris::init_with(on(DeviceKind::Cpu))?, [7_u32; 4]);
    let pointer = memory.as_mut_ptr();
    // SAFETY: `memory` outlives every launch and every tuning, and is read only between them.
    let adopt = || unsafe { ctx.foreign(pointer, [2, 2]) };
    let foreign = adopt();
    tune_and_launch(ctx, &|| count_locally::launch(ctx, 1, &foreign))?;
    let error = tune_and_launch(ctx, &|| count_locally::launch(ctx, 1, &adopt())).unwrap_err();
    assert_mentions(error, &["a candidate makes a foreign buffer", "before `autotune`"]);
    assert_eq!(memory, [8; 4]);
    Ok(())
}

#[test]
fn a_candidate_may_allocate_for_one_run_but_not_for_later_ones() -> Result<()> {
    let ctx = &iris::init_with(on(DeviceKind::Cpu))?;
    tune_and_launch(ctx, &|| count_locally::launch(ctx, 1, &ctx.zeros::<u32>([2, 2])?))?;
    let kept = std::cell::OnceCell::new();
    let work = || count_locally::launch(ctx, 1, kept.get_or_init(|| ctx.zeros::<u32>([2, 2]).unwrap()));
    let error = tune_and_launch(ctx, &work).unwrap_err();
    assert_mentions(error, &["a candidate allocates a buffer and keeps it", "before `autotune`"]);
    Ok(())
}

#[test]
fn the_writes_of_a_candidates_threads_are_taken_back_and_no_others() -> Result<()> {
    let ctx = &iris::init_with(on(DeviceKind::Cpu))?;
    let (own, unrelated) = (&ctx.zeros::<u32>([2, 2])?, &ctx.zeros::<u32>([2, 2])?);
    let count_on_new_thread = |buffer: &Buffer<u32>| {
        thread::scope(|scope| scope.spawn(|| count_locally::launch(ctx, 1, buffer)).join().unwrap())
    };
    let ((ask, requests), (answer, answers)) = (mpsc::channel(), mpsc::channel());
    let runs = thread::scope(|scope| {
        // In the middle of each run, an unrelated thread starts one too.
        let server = scope.spawn(move || {
            requests.iter().map(|()| answer.send(count_on_new_thread(unrelated)).unwrap()).count()
        });
        let work = move || {
            ask.send(()).unwrap();
            answers.recv().unwrap()?;
            count_on_new_thread(own)
        };
        let tuned = tune_and_launch(ctx, &work);
        drop(work);
        tuned.map(|()| server.join().unwrap())
    })?;
    assert!(runs > 1);
    assert_eq!((own.to_vec()?[0], unrelated.to_vec()?[0]), (1, runs as u32));
    Ok(())
}

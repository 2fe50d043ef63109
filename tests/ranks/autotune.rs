//! The autotuner: what it picks, that the ranks agree, and what it remembers.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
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
            Candidate::new(outer::kernel::<4096>()?, || outer::launch::<4096>(ctx, 1, &a, &c)),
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

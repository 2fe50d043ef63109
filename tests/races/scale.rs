//! Large cases. The checker's memory follows the data that is touched.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, thread};

use iris::Result;
use iris::prelude::*;

use crate::trial::settings;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static HELD: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `body` in a process of its own, where no other test allocates.
fn alone(body: impl Fn(&Context) -> Result<()> + Sync) {
    const ALONE: &str = "RACES_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        iris::run_ranks_with(settings().with_heap_size(1 << 30), 1, body).unwrap();
        return;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    let output =
        command.args([thread::current().name().unwrap(), "--exact"]).env(ALONE, "1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

fn growth(work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = HELD.load(Relaxed);
    work().map(|()| HELD.load(Relaxed).saturating_sub(before))
}

#[iris_kernel]
fn scale_tiles(data: View<u32>, factor: View<u32>, done: View<u32>, stride: usize) {
    let tile = data.tile::<64>(program_id() * stride);
    store(tile, factor[0]);
    atomic(done.at(0)).fetch_add(1);
}

#[test]
fn untouched_memory_costs_nothing() {
    alone(|ctx| {
        let (factor, done) = (ctx.ones::<u32>(1)?, ctx.zeros::<u32>(1)?);
        scale_tiles::launch(ctx, 1, &ctx.empty::<u32>(1)?, &factor, &done, 0)?;
        let grown =
            growth(|| scale_tiles::launch(ctx, 4, &ctx.empty::<u32>(16 << 20)?, &factor, &done, 4 << 20))?;
        assert!(grown < 16 << 10, "{grown} bytes for four tiles of 64 MiB");
        Ok(())
    });
}

#[test]
fn many_programs_and_launches_cost_no_more_than_their_tiles() {
    const PROGRAMS: usize = 2000;
    alone(|ctx| {
        let (data, factor, done) =
            (ctx.empty::<u32>(PROGRAMS * 64)?, ctx.ones::<u32>(1)?, ctx.zeros::<u32>(1)?);
        let launch = |programs| scale_tiles::launch(ctx, programs, &data, &factor, &done, 64);
        launch(1)?;
        let first = growth(|| launch(PROGRAMS))?;
        assert!(first < PROGRAMS << 10, "{first} bytes for {PROGRAMS} tiles");
        let later = growth(|| (0..300).try_for_each(|_| launch(4).and_then(|()| ctx.barrier())))?;
        assert!(later < 16 << 10, "{later} bytes more for the same tiles");
        Ok(())
    });
}

#[test]
fn four_ranks_all_reduce_a_mebibyte() -> Result<()> {
    let sums = iris::run_ranks_with(settings(), 4, |ctx| {
        let (src, dst) = (ctx.full(1 << 18, ctx.rank().index() as f32)?, ctx.empty::<f32>(1 << 18)?);
        ctx.world_group()?.all_reduce(&src, &dst, ReduceOp::Sum)?;
        ctx.barrier().and_then(|()| dst.to_vec())
    })?;
    assert!(sums.concat().iter().all(|sum| *sum == 6.0));
    Ok(())
}

//! A warm launch allocates nothing, and nor does a collective.
//!
//! Each test has a process to itself: any world can change the log level, and a kernel is then staged again.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::num::NonZeroUsize;

use iris::prelude::*;
use iris::{DeviceKind, Result, init_with, run_ranks_with};

use crate::kernels::mark;
use crate::support::Child;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it is the system's allocator, and the counter allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_warm_launch_allocates_nothing() {
    Child::new(concat!(module_path!(), "::a_warm_launch_allocates_nothing"), DeviceKind::Cpu).run(
        |settings| {
            let ctx = init_with(settings.with_threads(NonZeroUsize::new(2)))?;
            let marks = ctx.zeros::<u32>(100_000)?;
            let launch =
                || [100_000, 4, 1].into_iter().try_for_each(|programs| mark::launch(&ctx, programs, &marks));
            launch()?;
            let before = ALLOCATIONS.get();
            (0..10).try_for_each(|_| launch())?;
            ctx.default_stream().synchronize()?;
            assert_eq!(ALLOCATIONS.get(), before);
            assert_eq!(marks.to_vec()?[0], 33);
            Ok(())
        },
    );
}

#[test]
fn a_collective_allocates_nothing_however_large_its_foreign_buffers_are() {
    let test =
        concat!(module_path!(), "::a_collective_allocates_nothing_however_large_its_foreign_buffers_are");
    Child::new(test, DeviceKind::Cpu).run(|settings| run_ranks_with(settings, 3, make_large_calls).map(drop));
}

fn make_large_calls(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    // Each is larger than the workspace.
    let mut vectors = [1, 0].map(|value| vec![value; 1_200_000]);
    // SAFETY: on `cpu` a call has finished with the vectors when it returns.
    let [src, dst] = vectors.each_mut().map(|data| unsafe { ctx.foreign(data.as_mut_ptr(), data.len()) });
    let calls = || {
        group.all_to_all_v(&src, &[400_000; 3], &dst, &[400_000; 3])?;
        group.all_reduce(&dst, &dst, ReduceOp::Sum)
    };
    calls()?;
    let before = (ctx.heap_usage(), ALLOCATIONS.get());
    calls()?;
    assert_eq!((ctx.heap_usage(), ALLOCATIONS.get()), before);
    assert!(before.0.used < 4_800_000 && vectors[1] == vec![3; 1_200_000]);
    ctx.barrier()
}

//! Hooks that are off do no work. The benchmark `zero_cost` counts their instructions.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use iris::compiler::{Gfx, Sm, Target};
use iris::log::{Level, Logs, Module, entry};
use iris::prelude::*;
use iris::timeline::range;

use crate::job::job;
use crate::kernels::send;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(block, layout) }
    }
}

/// The most bytes that the process has had allocated at once.
pub fn peak_bytes() -> usize {
    PEAK.load(Relaxed)
}

/// An argument that must never be formatted.
struct Bomb;

impl fmt::Debug for Bomb {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        panic!("the bomb was formatted")
    }
}

impl fmt::Display for Bomb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[entry(fields(lazy = bomb.to_string()))]
fn step(ctx: &Context, bomb: Bomb) {
    ctx.debug(&bomb);
    let _range = range!(ctx, bomb, key = bomb.to_string());
}

#[test]
fn hooks_that_are_off_neither_format_nor_allocate() {
    let job = job(|| {
        let ctx = iris::init()?;
        let buffer = ctx.zeros::<f32>(64)?;
        let work = || {
            step(&ctx, Bomb);
            send::launch::<f32, 64>(&ctx, 1, &buffer, &buffer, ctx.rank())?;
            ctx.synchronize()
        };
        work()?;
        let before = ALLOCATIONS.get();
        (0..100).try_for_each(|_| work())?;
        assert_eq!(ALLOCATIONS.get(), before);
        Ok(())
    });
    job.run(&[("IRIS_DEVICE", "cpu")]);
    let run = job.fail(&[("IRIS_DEVICE", "cpu"), ("IRIS_LOG_LEVEL", "debug")]);
    assert!(run.stderr.contains("the bomb was formatted"));
}

#[entry]
fn pass(ctx: &Context, _bomb: Bomb) {
    ctx.debug(Bomb);
}

#[test]
fn what_only_others_want_is_not_formatted() {
    let job = job(|| iris::init().map(|ctx| pass(&ctx, Bomb)));
    job.run(&[("IRIS_LOGS", "+heap")]);
    job.run(&[("IRIS_TRACE", "trace.json")]);
}

/// Machine code contains a kernel's name and source lines, for faults. So both versions expand from the same lines.
macro_rules! versions {
    ($($module:ident |$src:ident, $at:ident, $tile:ident| { $($lines:tt)* })*) => {$(
        mod $module {
            use iris::prelude::*;

            #[iris_kernel]
            pub fn scale($src: View<f32>, dst: Symmetric<f32>, peer: Rank) {
                let $at = program_id() * 256;
                let $tile = load($src.tile::<256>($at)) * 2.0;
                $($lines)*
                store(dst.on(peer).tile::<256>($at), $tile);
            }
        }
    )*};
}

versions! {
    silent |src, at, tile| {}
    talking |src, at, tile| {
        debug!("{at}: {tile:.2}, and {} at {}", src[at], 1000 / at);
        trace!("{}", sum(tile));
    }
}

#[test]
fn a_line_below_the_level_leaves_no_trace_in_machine_code() {
    let job = job(|| {
        let compiler = iris::Settings::from_env()?.compiler();
        let same_code = || {
            let kernels = [silent::scale::kernel().unwrap(), talking::scale::kernel().unwrap()];
            [Target::HOST, Target::Nvidia(Sm::Sm90), Target::Amd(Gfx::Gfx942)].map(|target| {
                let [silent, talking] =
                    kernels.map(|kernel| compiler.compile(kernel.ir(), target).unwrap().code);
                silent == talking
            })
        };
        assert_eq!(same_code(), [true; 3]);
        iris::set_logs(Logs::new().module(Module::Kernel, Level::DEBUG));
        assert_eq!(same_code(), [false; 3]);
        iris::set_logs(Logs::new());
        assert_eq!(same_code(), [true; 3]);
        Ok(())
    });
    job.run(&[]);
}

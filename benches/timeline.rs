//! What the timeline costs while it is on, on `cpu` with two ranks. Rounds with it off and on alternate.
//!
//! `cargo bench --bench timeline`

use std::path::Path;
use std::time::Instant;

use iris::prelude::*;
use iris::timeline::AnnotationLevel;
use iris::{DeviceKind, Settings};

const ROUNDS: usize = 101;

#[iris_kernel]
fn send<const BLOCK: usize>(src: View<f32>, dst: Symmetric<f32>, peer: Rank) {
    let at = program_id() * BLOCK;
    put(src.tile::<BLOCK>(at), dst.tile::<BLOCK>(at), peer);
}

fn main() -> iris::Result<()> {
    let folder = tempfile::tempdir().map_err(iris::Error::other)?;
    let settings = Settings::default()
        .with_device(DeviceKind::Cpu)
        .with_heap_size(64 << 20)
        .with_log_level(iris::log::LevelFilter::WARN);
    iris::run_ranks_with(settings, 2, |ctx| measure(ctx, &folder.path().join("trace.json"))).map(drop)
}

fn measure(ctx: &Context, trace: &Path) -> iris::Result<()> {
    const ELEMENTS: usize = 1 << 18;
    const EVENTS: usize = 4096;

    let (src, dst) = (ctx.arange::<f32>(ELEMENTS)?, ctx.zeros::<f32>(ELEMENTS)?);
    let put = || send::launch::<4096>(ctx, ELEMENTS / 4096, &src, &dst, ctx.next_rank());
    let mut puts = Vec::new();
    // The background thread writes the file in both cases. In the second, the rank also waits for it to finish.
    for (name, launches, flushes) in [("export aside", 20, false), ("with the export", 200, true)] {
        let times = compare(ctx, trace, AnnotationLevel::Basic, || {
            (0..launches).try_for_each(|_| put())?;
            if flushes {
                iris::timeline::flush();
            }
            Ok(())
        })?;
        puts.push((name, times.map(|time| time * 1e6 / f64::from(launches))));
    }
    // Each program makes one event. The barrier after the timed part drains the ring of events.
    let [plain, probed] = compare(ctx, trace, AnnotationLevel::Detailed, || {
        send::launch::<16>(ctx, EVENTS, &src, &dst, ctx.next_rank())
    })?;

    if dst.to_vec()? != src.to_vec()? {
        return Err(iris::Error::other("the put was wrong"));
    }
    if ctx.rank().index() == 0 {
        for (name, [off, on]) in puts {
            let slower = (on / off - 1.0) * 100.0;
            println!("level 0, {name}: a 1 MiB put takes {on:.2} us, against {off:.2} us: {slower:+.1}%");
        }
        println!("level 1: an event costs {:.0} ns", (probed - plain) * 1e9 / EVENTS as f64);
    }
    Ok(())
}

/// The median seconds of `work`, with the timeline off and then at `level`.
fn compare(
    ctx: &Context,
    trace: &Path,
    level: AnnotationLevel,
    work: impl Fn() -> iris::Result<()>,
) -> iris::Result<[f64; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (times, trace) in times.iter_mut().zip([None, Some(trace.into())]) {
            ctx.barrier()?;
            if ctx.rank().index() == 0 {
                let mut settings = ctx.settings().clone().with_trace_annotation_level(level);
                settings.trace = trace;
                iris::log::start(&settings)?;
            }
            ctx.barrier()?;
            // Run once untimed, so that both ranks are awake and their caches warm.
            work()?;
            let start = Instant::now();
            work()?;
            times.push(start.elapsed().as_secs_f64());
            ctx.barrier()?;
        }
    }
    Ok(times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    }))
}

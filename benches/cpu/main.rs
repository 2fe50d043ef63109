//! Kernels on the `cpu` device beside hand-written Rust: `cargo bench --bench cpu [signals] [axpy] [softmax]`.

mod compute;
mod signals;
#[allow(dead_code)]
#[path = "../../src/cli/bench/timing.rs"]
mod timing;
mod vectorised;

use std::error::Error;
use std::num::NonZeroUsize;

use iris::{Context, DeviceKind, Settings};

use timing::{Contender, race};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

type Benchmark = fn(&Context) -> Result<()>;

/// Each with its name and its number of ranks.
const BENCHMARKS: [(&str, usize, Benchmark); 4] = [
    ("signals", 2, signals::ping_pong),
    ("signals", 8, signals::ring),
    ("axpy", 1, compute::axpy),
    ("softmax", 1, compute::softmax),
];

fn main() -> Result<()> {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let Some(unknown) = wanted.iter().find(|wanted| BENCHMARKS.iter().all(|(name, ..)| name != wanted)) {
        return Err(format!("there is no benchmark {unknown:?}; there are signals, axpy and softmax").into());
    }
    // One thread a rank, as the hand-written loops have.
    let threads = NonZeroUsize::new(1);
    let settings = Settings::from_env()?.with_device(DeviceKind::Cpu).with_threads(threads);
    println!("{:<44} {:>12} {:>12} {:>8}", "", "Iris, µs", "by hand, µs", "ratio");
    for (name, ranks, benchmark) in BENCHMARKS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            iris::run_ranks_with(settings.clone(), ranks, |ctx| {
                benchmark(ctx).map_err(|error| iris::Error::other(error.to_string()))
            })?;
        }
    }
    Ok(())
}

/// Races the contenders, and prints each beside the last, which is the baseline.
fn compare(ctx: &Context, contenders: &[Contender]) -> Result<()> {
    let seconds = race(ctx, contenders)?;
    let (baseline, ours) = seconds.split_last().ok_or("there is no baseline")?;
    for (contender, ours) in contenders.iter().zip(ours).filter(|_| ctx.rank().index() == 0) {
        println!(
            "{:<44} {:>12.3} {:>12.3} {:>8.2}",
            contender.name,
            ours * 1e6,
            baseline * 1e6,
            ours / baseline
        );
    }
    Ok(())
}

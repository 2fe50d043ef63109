//! Kernels on the `cpu` device beside hand-written Rust: `cargo bench --bench cpu [signals] [axpy] [softmax]`.

mod compute;
mod signals;
#[path = "../../src/cli/bench/timing.rs"]
mod timing;
mod vectorised;

use std::error::Error;
use std::num::NonZeroUsize;

use iris::{Context, DeviceKind, Settings};

use timing::Implementation;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

type Benchmark = fn(&Context) -> Result<()>;

/// Each benchmark's name, number of ranks and function.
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
    // Give each rank one thread, because the hand-written loops use one.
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

/// Times Iris's implementation and the hand-written one, and prints a row under the first one's name.
fn compare(ctx: &Context, implementations: &[Implementation; 2]) -> Result<()> {
    let times = timing::compare(ctx, implementations)?;
    let (_, baseline) = times.baseline.expect("there are two implementations");
    if ctx.rank().index() == 0 {
        let (name, iris_us, by_hand_us) = (implementations[0].name, times.seconds * 1e6, baseline * 1e6);
        println!("{name:<44} {iris_us:>12.3} {by_hand_us:>12.3} {:>8.2}", iris_us / by_hand_us);
    }
    Ok(())
}

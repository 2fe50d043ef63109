//! Times Iris's collectives beside NCCL's, on the same stream and buffers, by direct calls and by graph replay.
//!
//! `cargo bench --bench nccl -- --threads 8`, or `iris-pack/run cuda -n 8 nccl`. docs/gpu-runners.md has the method.

#[path = "../../tests/devices/calls/mod.rs"]
#[allow(dead_code, reason = "the products are not compared")]
mod calls;
mod contest;
#[path = "../../tests/devices/gpu/graph.rs"]
mod graph;
mod library;
#[path = "../common/nvidia_library.rs"]
mod nvidia_library;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::process::ExitCode;

use bytesize::ByteSize;
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use iris::prelude::*;
use iris::{DeviceKind, Result, Settings};
use itertools::Itertools;

use calls::collective::{Collective, Layout};
use contest::{Contest, Effort, LIBRARIES, Score};
use library::Nccl;

const COLLECTIVES: [Collective; 8] = {
    use Collective::*;
    [AllReduce, AllGather, ReduceScatter, AllToAll, AllToAllV, Broadcast, Reduce, SendReceive]
};

#[derive(Parser)]
#[command(about = "Times Iris's collectives beside NCCL's")]
struct Options {
    /// What to time [default: all]
    #[arg(value_parser = collective())]
    operations: Vec<Collective>,
    /// Run this many ranks as threads. Without it, the process is one rank, alone or under `iris run`
    #[arg(long, value_name = "RANKS")]
    threads: Option<NonZeroUsize>,
    /// The sizes of a collective's whole array
    #[arg(long, value_delimiter = ',', default_value = "256,32KiB,1MiB,16MiB,128MiB", value_parser = calls::parse_size)]
    sizes: Vec<usize>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn collective() -> impl TypedValueParser<Value = Collective> {
    PossibleValuesParser::new(COLLECTIVES.map(<&str>::from))
        .map(|name| *COLLECTIVES.iter().find(|it| it.to_string() == name).expect("clap has checked the name"))
}

fn main() -> ExitCode {
    let is_right = run(&Options::parse()).inspect_err(|error| eprintln!("error: {error}"));
    if matches!(is_right, Ok(true)) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns whether every result was right.
fn run(options: &Options) -> Result<bool> {
    let largest = options.sizes.iter().copied().max().unwrap_or(0);
    let settings = Settings::from_env()?.with_heap_size((128 << 20) + 4 * largest);
    match options.threads {
        Some(ranks) => Ok(iris::run_ranks_with(settings, ranks.get(), |ctx| run_rank(ctx, options))?[0]),
        None => run_rank(&iris::init_with(settings)?, options),
    }
}

fn run_rank(ctx: &Context, options: &Options) -> Result<bool> {
    let say = |line: &str| _ = (ctx.rank().index() == 0).then(|| println!("{line}"));
    if ctx.device() != DeviceKind::Cuda {
        say(&format!("Nothing is timed: NCCL needs cuda, and this is {}.", ctx.device()));
        return Ok(true);
    }
    let is_virtual = std::env::var_os("VIRTUAL_GPU").is_some();
    let effort = if is_virtual { Effort { calls: 2, samples: 1 } } else { Effort { calls: 20, samples: 11 } };
    let (group, nccl) = (ctx.world_group()?, Nccl::open(ctx)?);
    say(&format!("Ranks: {}. Times are in µs, for bf16.", ctx.world_size()));
    say(&nccl.as_ref().map_or_else(Clone::clone, |nccl| format!("NCCL {}", nccl.version())));
    if is_virtual {
        say("This is the virtual GPU. ITS TIMES MEAN NOTHING.");
    }
    say("\n| Operation | Size | Iris | Iris, foreign | NCCL | NCCL / Iris \
         | Graph: Iris | Iris, foreign | NCCL | NCCL / Iris |\n|---|---|---|---|---|---|---|---|---|---|");

    let contest = Contest { ctx, group: &group, nccl: &nccl, effort };
    let (mut is_right, mut reasons) = (true, BTreeSet::new());
    let collectives = if options.operations.is_empty() { &COLLECTIVES[..] } else { &options.operations };
    for (&collective, &bytes) in collectives.iter().cartesian_product(&options.sizes) {
        let scores = contest.run(Layout::new(collective, ctx.world_size(), bytes))?;
        let cells = scores.chunks(LIBRARIES.len()).map(describe).join(" | ");
        say(&format!("| {collective} | {} | {cells} |", ByteSize(bytes as u64)));
        for score in scores {
            match score {
                Score::Microseconds(_) => {}
                Score::Wrong(_) => is_right = false,
                Score::NotRun(reason) => _ = reasons.insert(reason),
            }
        }
    }
    reasons.iter().for_each(|reason| say(&format!("\nnot run: {reason}")));
    if !is_right {
        say("\nFAILED: a result is wrong");
    }
    ctx.barrier().map(|()| is_right)
}

/// The cells of the libraries' scores, and NCCL's time over that of Iris with symmetric buffers.
fn describe(scores: &[Score]) -> String {
    let ratio = match scores {
        [Score::Microseconds(iris), .., Score::Microseconds(nccl)] => format!("{:.2}", nccl / iris),
        _ => String::new(),
    };
    format!("{} | {ratio}", scores.iter().join(" | "))
}

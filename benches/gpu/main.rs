//! Times Iris on one GPU beside the driver, cuBLAS and Triton, and says which of its aims for an H100 are met.
//!
//! `cargo bench --bench gpu`, or `iris-pack/run cuda aims`. docs/benchmarks.md has the method.

mod attention;
mod cublas;
mod driver;
#[path = "../../tests/models/kernels.rs"]
mod kernels;
mod launch;
mod matmul;
#[path = "../common/nvidia_library.rs"]
mod nvidia_library;
mod put;
#[path = "../../tests/models/reference.rs"]
mod reference;
mod report;
mod timing;
mod triton;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use iris::prelude::*;
use iris::{DeviceKind, Settings};

use driver::Card;
use report::Report;
use timing::Timer;
use triton::Triton;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Parser)]
#[command(about = "Times Iris on one GPU beside the driver, cuBLAS and Triton")]
struct Options {
    /// What to time [default: all]
    parts: Vec<Part>,
    /// A folder that benches/triton/export.py has filled. Without it, `python3` runs that script
    #[arg(long, value_name = "FOLDER")]
    triton: Option<PathBuf>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Launch,
    Put,
    Matmul,
    Attention,
}

/// What every part needs. A peer that is absent is the reason for its absence.
struct Bench<'a> {
    ctx: &'a Context,
    /// Whether this is the virtual GPU, which gets tiny sizes.
    is_virtual: bool,
    timer: Timer<'a>,
    card: Peer<Card>,
    triton: Peer<Triton>,
}

type Peer<T> = std::result::Result<T, String>;

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let is_virtual = std::env::var_os("VIRTUAL_GPU").is_some();
    let ctx =
        iris::init_with(Settings::from_env()?.with_heap_size(if is_virtual { 64 << 20 } else { 2 << 30 }))?;
    let parts = match &options.parts[..] {
        [] if ctx.device().is_gpu() => Part::value_variants(),
        [] => &[Part::Launch],
        parts if ctx.device().is_gpu() || parts == [Part::Launch] => parts,
        _ => {
            return Err(
                format!("only a launch can be timed on {}: the rest needs a GPU", ctx.device()).into()
            );
        }
    };

    let card = match ctx.device() {
        DeviceKind::Cuda => Ok(Card::new(&ctx)?),
        device => Err(format!("it is timed only on cuda, and this is {device}")),
    };
    let triton = match &card {
        Ok(_) if parts == [Part::Launch] => Err("a launch is not compared with it".into()),
        Ok(card) => Triton::open(card, options.triton, is_virtual).map_err(|error| error.to_string()),
        Err(reason) => Err(reason.clone()),
    };
    let mut report = Report::new(ctx.device(), card.as_ref().ok(), is_virtual);
    let bench = Bench { ctx: &ctx, is_virtual, timer: Timer::new(&ctx, is_virtual)?, card, triton };
    for part in parts {
        let run = match part {
            Part::Launch => launch::run,
            Part::Put => put::run,
            Part::Matmul => matmul::run,
            Part::Attention => attention::run,
        };
        // Time on a GPU is scarce, so the other parts still run.
        if let Err(error) = run(&bench, &mut report) {
            report.fail(format!("{part:?}: {error}"));
        }
    }
    Ok(report.finish())
}

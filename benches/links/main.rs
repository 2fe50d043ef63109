//! Counts what decides the speed of the collectives and the fused products on several GPUs, and judges their targets.
//!
//! `cargo bench --bench links`. It runs on the virtual GPU, so it needs no card. docs/links.md has the method.

#[path = "../../tests/devices/calls/mod.rs"]
mod calls;
mod cases;
mod machine;
mod model;
mod report;
mod targets;
#[path = "../../tests/devices/gpu/tracer.rs"]
mod tracer;

use std::process::ExitCode;

use clap::Parser;
use clap::builder::PossibleValuesParser;

use cases::{Case, Family};
use report::Row;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
#[command(about = "Counts the link bytes, fences and crossings of each operation on virtual GPUs")]
struct Options {
    /// What to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(cases::names()))]
    operations: Vec<String>,
    /// The numbers of GPUs
    #[arg(long, value_delimiter = ',', default_value = "2,4,8", value_parser = clap::value_parser!(u8).range(2..=16))]
    gpus: Vec<u8>,
    /// The sizes of a collective's whole array
    #[arg(long, value_delimiter = ',', default_value = "256,32KiB,1MiB,4MiB", value_parser = calls::parse_size)]
    sizes: Vec<usize>,
    /// Decides the order of the virtual GPUs' threads and blocks
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print one JSON object a line, and nothing else
    #[arg(long)]
    json: bool,
    /// Be the process that runs this family on this many GPUs
    #[arg(long, hide = true, requires = "family")]
    world: Option<usize>,
    #[arg(long, hide = true)]
    family: Option<Family>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn cases(&self, family: Family, gpus: usize) -> Vec<Case> {
        let is_chosen =
            |case: &Case| self.operations.is_empty() || self.operations.iter().any(|it| it == case.name());
        family.cases(gpus, &self.sizes).into_iter().filter(is_chosen).collect()
    }
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    if let (Some(family), Some(gpus)) = (options.family, options.world) {
        return machine::measure_here(gpus, &options.cases(family, gpus)).map(|()| ExitCode::SUCCESS);
    }
    let worlds = [Family::Collectives, Family::Products]
        .into_iter()
        .flat_map(|family| options.gpus.iter().map(move |&gpus| (family, gpus.into())));
    let worlds: Vec<_> = worlds.filter(|&(family, gpus)| !options.cases(family, gpus).is_empty()).collect();
    let mut rows = Vec::new();
    for (&(family, gpus), measurements) in worlds.iter().zip(machine::measure(&worlds, options.seed)?) {
        let cases = options.cases(family, gpus).into_iter();
        rows.extend(cases.zip(measurements).map(|(case, measured)| Row {
            case,
            measured,
            missed: Vec::new(),
        }));
    }
    rows.sort_by_key(|row| (cases::names().position(|name| name == row.case.name()), row.case.bytes()));
    for index in 0..rows.len() {
        rows[index].missed = targets::missed(&rows[index], &rows);
    }

    if options.json {
        report::print_json(&rows)
    } else {
        report::print_tables(&rows)
    }
    let failures: Vec<_> =
        rows.iter().flat_map(|row| row.missed.iter().map(|miss| (&row.case, miss))).collect();
    failures.iter().for_each(|(case, miss)| eprintln!("MISSED: {case}: {miss}"));
    Ok(ExitCode::from(u8::from(!failures.is_empty())))
}

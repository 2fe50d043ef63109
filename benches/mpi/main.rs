//! Iris's collectives beside Open MPI's, in turns, in the same two pinned processes.
//!
//! ```sh
//! cargo bench --bench mpi [-- --sizes 8,1K --ops all_reduce --modes unchanged --json]
//! ```

#[allow(dead_code, reason = "the tests use the rest")]
mod open_mpi;
mod timing;

use std::cell::Cell;
use std::error::Error;
use std::process::ExitCode;
use std::{env, slice};

use clap::{Parser, ValueEnum};
use iris::prelude::*;
use iris::settings::parse_size;
use iris::{DeviceKind, Settings};
use open_mpi::{Collective, Mpi, mpirun};
use serde_json::json;
use timing::{Comparison, Timer};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Parser)]
struct Args {
    #[arg(short = 'n', long, default_value_t = 2)]
    ranks: usize,
    /// The bytes of the whole array
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "8,1K,64K,1M,64M")]
    sizes: Vec<usize>,
    #[arg(long, value_delimiter = ',', default_value = "all_reduce,reduce_scatter,all_gather,all_to_all")]
    ops: Vec<Operation>,
    #[arg(long, value_delimiter = ',', default_value = "unchanged,rewritten,ordinary")]
    modes: Vec<Mode>,
    /// One JSON object a line, which plot.py reads
    #[arg(long)]
    json: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Operation {
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// Symmetric buffers, with the same inputs in every round
    Unchanged,
    /// Symmetric buffers, with the inputs written anew before each round
    Rewritten,
    /// Iris gets the same vectors as Open MPI, with the same inputs in every round
    Ordinary,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if env::var_os("OMPI_COMM_WORLD_RANK").is_none() {
        let mut job = mpirun(args.ranks);
        job.args(["--bind-to", "core"]).arg(env::current_exe()?).args(env::args_os().skip(1));
        let status = job.status().map_err(|error| format!("cannot start mpirun, from Open MPI: {error}"))?;
        return Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let heap_size = 2 * args.sizes.iter().max().unwrap_or(&0) + (16 << 20);
    let log_level = iris::log::LevelFilter::WARN;
    let ctx = iris::init_with(
        Settings::default().with_heap_size(heap_size).with_log_level(log_level).with_device(DeviceKind::Cpu),
    )?;
    let (mpi, group, timer) = (Mpi::start(ctx.world_size())?, ctx.world_group()?, Timer::new(&ctx)?);
    let prints = ctx.rank().index() == 0;
    if prints && !args.json {
        println!(
            "mode       operation           bytes  Open MPI (us)   Iris (us)   ratio  quartiles     barrier (us)"
        );
    }
    for &mode in &args.modes {
        for &operation in &args.ops {
            for &size in &args.sizes {
                let count = (size / size_of::<f32>()).max(1).next_multiple_of(ctx.world_size());
                let result = compare(&ctx, &group, &mpi, &timer, operation.collective(), count, mode)?;
                if prints {
                    print(&args, (mode, operation, count * size_of::<f32>()), result);
                }
            }
        }
    }
    ctx.barrier()?;
    mpi.finish()?;
    Ok(ExitCode::SUCCESS)
}

/// Times both libraries on one size, and then checks that they give the same result.
fn compare(
    ctx: &Context,
    group: &Group,
    mpi: &Mpi,
    timer: &Timer,
    collective: Collective,
    count: usize,
    mode: Mode,
) -> Result<Comparison> {
    let lengths = collective.lengths(count, ctx.world_size());
    let vectors = lengths.map(|len| vec![Cell::new(-1.0_f32); len]);
    let symmetric = [ctx.full(lengths[0], -1.0_f32)?, ctx.full(lengths[1], -1.0)?];
    // SAFETY: on `cpu` the heap is the host's memory and a call has finished when it returns. Peers access a rank's
    // buffers only while that rank is in a call too.
    let in_heap =
        symmetric.each_ref().map(|data| unsafe { slice::from_raw_parts(data.as_ptr().cast(), data.len()) });
    // SAFETY: the vectors hold cells, so Iris may write them, and they outlive the foreign buffers.
    let ordinary =
        vectors.each_ref().map(|data| unsafe { ctx.foreign(data.as_ptr() as *mut f32, data.len()) });
    let [iris_src, iris_dst] = if mode == Mode::Ordinary { [&vectors[0][..], &vectors[1]] } else { in_heap };

    // Small whole numbers, so that any order of adding gives the same sum.
    let write = |src: &[Cell<f32>], round: usize| {
        let first = (round % 1000 + 1000 * ctx.rank().index()) as i32;
        src.iter().enumerate().for_each(|(index, cell)| cell.set((first + (index as i32 & 0xffff)) as f32));
    };
    let in_mpi = mpi.call(collective, &vectors[0], &vectors[1], mpi.op("sum")?);
    let in_iris = || {
        let outcome = match mode {
            Mode::Ordinary => collective.in_iris(group, &ordinary[0], &ordinary[1], ReduceOp::Sum),
            _ => collective.in_iris(group, &symmetric[0], &symmetric[1], ReduceOp::Sum),
        };
        outcome.expect("the arguments are right");
    };
    write(&vectors[0], 0);
    write(iris_src, 0);
    let result = match mode {
        Mode::Rewritten => timer.compare(
            &|rounds| timer.time_each(rounds, |round| write(&vectors[0], round), &in_mpi),
            &|rounds| timer.time_each(rounds, |round| write(iris_src, round), in_iris),
        )?,
        _ => timer.compare(&|rounds| timer.time_together(rounds, &in_mpi), &|rounds| {
            timer.time_together(rounds, in_iris)
        })?,
    };

    write(&vectors[0], 777);
    write(iris_src, 777);
    in_mpi();
    let expected = vectors[1].clone();
    iris_dst.iter().for_each(|cell| cell.set(-1.0));
    in_iris();
    ctx.synchronize()?;
    if iris_dst != expected {
        return Err(format!("{collective:?} of {count} elements differs from Open MPI's").into());
    }
    Ok(result)
}

fn print(args: &Args, (mode, operation, bytes): (Mode, Operation, usize), result: Comparison) {
    let (mode, op) = (name_of(mode), name_of(operation));
    let Comparison { seconds, ratios: [low, ratio, high], barrier } = result;
    let ([mpi_us, iris_us], barrier_us) = (seconds.map(|seconds| seconds * 1e6), barrier * 1e6);
    if args.json {
        let row = json!({
            "version": 1, "mode": mode, "op": op, "ranks": args.ranks, "bytes": bytes,
            "mpi_us": mpi_us, "iris_us": iris_us, "ratio": ratio, "barrier_us": barrier_us,
        });
        println!("{row}");
    } else {
        println!(
            "{mode:10} {op:14} {bytes:10} {mpi_us:14.3} {iris_us:11.3} {ratio:7.2}  {low:5.2} to {high:<5.2} {barrier_us:11.3}"
        );
    }
}

fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Operation {
    fn collective(self) -> Collective {
        match self {
            Self::AllReduce => Collective::AllReduce,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::AllGather => Collective::AllGather,
            Self::AllToAll => Collective::AllToAll,
        }
    }
}

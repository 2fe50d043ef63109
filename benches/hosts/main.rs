//! Compares Iris's all-reduce between hosts with plain MPI's, by time and by bytes on the link. The two take turns in
//! the same processes.
//!
//! ```sh
//! cargo bench --features mpi --bench hosts [-- --layouts 1+1,2+2 --sizes 8,16M --rate 10gbit]
//! ```
//!
//! It makes its hosts with `scripts/test-multi-host`. Under mpirun it runs on the hosts that it is given, and
//! `--interface` names the link.

use std::error::Error;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use clap::Parser;
use iris::log::LevelFilter;
use iris::mpi::Threading;
use iris::mpi::collective::SystemOperation;
use iris::mpi::topology::SimpleCommunicator;
use iris::mpi::traits::{Communicator, CommunicatorCollectives};
use iris::prelude::*;
use iris::settings::parse_size;
use iris::{DeviceKind, Settings};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A sample repeats a call until the slower library takes this long.
const SAMPLE: Duration = Duration::from_millis(20);

#[derive(Parser)]
struct Args {
    /// The ranks of each host
    #[arg(long, value_delimiter = ',', default_value = "1+1,2+2")]
    layouts: Vec<String>,
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "8,64K,1M,16M")]
    sizes: Vec<usize>,
    /// How many samples of each library to take, in turns
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
    /// Limit what each host sends, in the syntax of `tc`, such as 1gbit
    #[arg(long)]
    rate: Option<String>,
    /// Deal the ranks out to the hosts in turn
    #[arg(long)]
    by_node: bool,
    /// Start MPI at `Threading::Multiple`, as Iris does when it starts MPI itself
    #[arg(long)]
    multiple: bool,
    /// The network interface whose bytes are counted
    #[arg(long, default_value = "data")]
    interface: String,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return run_rank(&args).map(|()| ExitCode::SUCCESS);
    }
    for layout in &args.layouts {
        let mut job = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/test-multi-host"));
        job.args(["run", layout]).args(args.rate.iter().flat_map(|rate| ["--rate", rate]));
        job.args(args.by_node.then_some("--by-node")).arg(env::current_exe()?).args(env::args_os().skip(1));
        if !job.status()?.success() {
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn run_rank(args: &Args) -> Result<()> {
    // `Single` is what a plain `MPI_Init` gives.
    let level = if args.multiple { Threading::Multiple } else { Threading::Single };
    let (universe, _) = iris::mpi::initialize_with_threading(level).ok_or("MPI is running already")?;
    let world = universe.world();
    pin_to_core(world.rank() as usize)?;
    let settings = Settings::default()
        .with_heap_size(2 * args.sizes.iter().max().unwrap_or(&0) + (64 << 20))
        .with_log_level(LevelFilter::WARN)
        .with_device(DeviceKind::Cpu);
    let ctx = iris::init_with_communicator(settings, &world)?;
    let bench = Bench { args, ctx: &ctx, group: ctx.world_group()?, world };
    let prints = ctx.rank().index() == 0;
    if prints {
        let ranks = |host| ctx.ranks().filter(|&rank| ctx.host_of(rank).is_ok_and(|of| of == host)).count();
        let layout = Vec::from_iter((0..ctx.host_count()).map(|host| ranks(host).to_string()));
        println!(
            "\nall_reduce of f32 on {} ranks; sent: the bytes that leave the busiest host",
            layout.join("+")
        );
        println!("     bytes    MPI (us)   Iris (us)  Iris/MPI     quartiles    MPI sent   Iris sent");
    }
    for &size in &args.sizes {
        let row = bench.compare(size.div_ceil(size_of::<f32>()).max(1))?;
        if prints {
            println!("{row}");
        }
    }
    Ok(ctx.barrier()?)
}

/// Gives each rank a core in turn. Hosts that are namespaces share the cores, so mpirun would put the first ranks of all
/// hosts on the same core.
fn pin_to_core(rank: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)));
    let mut own = CpuSet::new();
    own.set(cores[rank % cores.len()]);
    Ok(sched_setaffinity(None, &own)?)
}

struct Bench<'a> {
    args: &'a Args,
    ctx: &'a Context,
    group: Group,
    world: SimpleCommunicator,
}

type Call<'a> = &'a mut dyn FnMut() -> iris::Result<()>;

impl Bench<'_> {
    /// Measures both libraries on one size, and checks that they give the same result.
    fn compare(&self, count: usize) -> Result<String> {
        // Small whole numbers, so that any order of adding gives the same sum.
        let plain_src =
            Vec::from_iter((0..count).map(|index| (index % 4099 + self.ctx.rank().index()) as f32));
        let mut plain_dst = vec![-1.0_f32; count];
        let (src, dst) = (self.ctx.from_slice(&plain_src)?, self.ctx.full(count, -2.0_f32)?);
        let calls: [Call; 2] = [
            &mut || {
                self.world.all_reduce_into(&plain_src[..], &mut plain_dst[..], SystemOperation::sum());
                Ok(())
            },
            &mut || self.group.all_reduce(&src, &dst, ReduceOp::Sum),
        ];

        // The first calls compile, connect and fault pages in.
        let slower = self.time(calls[0], 2)?.max(self.time(calls[1], 2)?);
        let rounds = (SAMPLE.as_secs_f64() / slower).ceil() as u32;
        let mut samples = Vec::new();
        for pair in 0..self.args.pairs as usize {
            let mut seconds = [0.0; 2];
            for side in [pair % 2, 1 - pair % 2] {
                seconds[side] = self.time(calls[side], rounds)?;
            }
            samples.push([seconds[0] * 1e6, seconds[1] * 1e6, seconds[1] / seconds[0]]);
        }
        let [[_, mpi, _], [_, iris, _], [low, ratio, high]] =
            [0, 1, 2].map(|column| quartiles(samples.iter().map(|row| row[column]).collect()));
        let (mpi_sent, iris_sent) =
            (self.sent(calls[0], rounds.max(4))?, self.sent(calls[1], rounds.max(4))?);

        if dst.to_vec()? != plain_dst {
            return Err(format!("the sum of {count} elements differs from MPI's").into());
        }
        let bytes = count * size_of::<f32>();
        Ok(format!(
            "{bytes:10} {mpi:11.1} {iris:11.1} {ratio:9.2} {low:5.2} to {high:4.2} {mpi_sent:11} {iris_sent:11}"
        ))
    }

    /// The seconds of one round, on the slowest rank. An untimed round comes first, to refill the caches after the
    /// other library's turn.
    fn time(&self, call: Call, rounds: u32) -> Result<f64> {
        call()?;
        self.ctx.barrier()?;
        let start = Instant::now();
        (0..rounds).try_for_each(|_| call())?;
        let slowest = self.ctx.all_gather(start.elapsed())?.into_iter().max().unwrap_or_default();
        Ok(slowest.as_secs_f64() / f64::from(rounds))
    }

    /// The bytes that the busiest host sends in one round, including TCP's own.
    fn sent(&self, call: Call, rounds: u32) -> Result<u64> {
        let read_when_quiet = || -> Result<u64> {
            self.ctx.barrier()?;
            thread::sleep(Duration::from_millis(20));
            let bytes = bytes_sent(&self.args.interface)?;
            self.ctx.barrier()?;
            Ok(bytes)
        };
        let before = read_when_quiet()?;
        (0..rounds).try_for_each(|_| call())?;
        let most = self.ctx.all_gather(read_when_quiet()? - before)?.into_iter().max().unwrap_or(0);
        Ok(most / u64::from(rounds))
    }
}

fn bytes_sent(interface: &str) -> Result<u64> {
    let table = fs::read_to_string("/proc/self/net/dev")?;
    let row = table.lines().find_map(|line| line.trim_start().strip_prefix(interface)?.strip_prefix(':'));
    let bytes = row.and_then(|row| row.split_whitespace().nth(8)?.parse().ok());
    Ok(bytes.ok_or_else(|| format!("this host has no interface `{interface}`; name one with --interface"))?)
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[(values.len() - 1) * quarter / 4])
}

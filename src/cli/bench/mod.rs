//! `iris bench`: times an operation beside its baseline, and checks what it wrote.
//!
//! A family of operations is one module that turns a size into a [`Measurement`]. [`Operation`] lists them.

mod baseline;
mod collective;
mod data;
mod matmul;
mod progress;
mod report;
mod timing;
mod transfer;

use std::env;
use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use bytesize::ByteSize;
use clap::ValueEnum;
use iris::prelude::*;
use iris::{DeviceKind, Settings};

use super::dtype::{Dtype, with_dtype};
use super::{Outcome, is_closed_pipe};
use collective::Collective;
use matmul::{Product, Shape};
use report::{Measurement, Report};
use transfer::Transfer;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Heap beyond an operation's buffers, for alignment and for Iris's own words.
const SPARE_HEAP: usize = 1 << 20;

const MAX_SIZE: usize = 1 << 40;

const DEFAULT_SIZES: [usize; 5] = [1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20];

pub const EXAMPLES: &str = "\
Examples:
  iris bench put -n 2
  iris bench all_reduce -n 2 --threads
  iris bench all_reduce -n 4 --sizes 1K,64M --dtype bf16 --json
  iris bench matmul_all_reduce -n 2 --shape 4096x4096x64
  mpirun -n 8 iris bench all_gather";

#[derive(clap::Args)]
pub struct Args {
    /// What to time
    #[arg(value_name = "OP", ignore_case = true)]
    operation: Operation,
    /// Start this many ranks. Without it, join the launcher's world, or run as one rank
    #[arg(short = 'n', long, value_name = "RANKS")]
    ranks: Option<usize>,
    /// Run the ranks as threads of one process. On one GPU their kernels then run side by side, where those of
    /// processes take turns
    #[arg(long, requires = "ranks")]
    threads: bool,
    /// The bytes of each row of the table [default: 1K,64K,1M,16M,64M]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    /// For a matrix product, the MxNxK of each row [default: 1024x1024x1024,4096x4096x64]
    #[arg(long, value_delimiter = ',', value_name = "MxNxK")]
    shape: Vec<Shape>,
    /// The type of the elements
    #[arg(long, ignore_case = true, default_value = "f32")]
    dtype: Dtype,
    /// The cache modifier of loads: .ca, .cg, .cs or .cv. Without it, Iris picks one by size
    #[arg(long, value_name = "MODIFIER")]
    load_cache: Option<LoadCache>,
    /// The cache modifier of stores: .wb, .cg, .cs or .wt. Without it, Iris picks one by size
    #[arg(long, value_name = "MODIFIER")]
    store_cache: Option<StoreCache>,
    /// Print one JSON object a line in place of the table
    #[arg(long)]
    json: bool,
    /// This process is one of those that `-n` started.
    #[arg(long, hide = true)]
    as_rank: bool,
    #[command(flatten)]
    collective: collective::Options,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Operation {
    /// Every rank writes to the next
    Put,
    /// Every rank reads from the one before
    Get,
    /// Every rank copies from the one before to the next
    Copy,
    /// Every rank gets the sum of all
    AllReduce,
    /// Every rank gets each one's block
    AllGather,
    /// Every rank gets one block of the sum
    ReduceScatter,
    /// Every rank sends a block to each
    AllToAll,
    /// As all_to_all, with blocks of different lengths
    AllToAllV,
    /// Rank 0 sends to all
    Broadcast,
    /// Rank 0 gets the sum of all
    Reduce,
    /// Every rank sends to the next, and receives from the one before
    SendReceive,
    /// Every rank multiplies two matrices of its own
    Matmul,
    /// Every rank gets the sum of all products
    MatmulAllReduce,
    /// Every rank gets some rows of the sum of all products
    MatmulReduceScatter,
    /// Every rank multiplies a matrix of which each has some rows
    AllGatherMatmul,
    /// Every rank computes some rows of a product, and gets all
    MatmulAllGather,
}

impl Operation {
    fn collective(self) -> Option<Collective> {
        Some(match self {
            Self::AllReduce => Collective::AllReduce,
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::AllToAll => Collective::AllToAll,
            Self::AllToAllV => Collective::AllToAllV,
            Self::Broadcast => Collective::Broadcast,
            Self::Reduce => Collective::Reduce,
            Self::SendReceive => Collective::SendReceive,
            _ => return None,
        })
    }

    fn product(self) -> Option<Product> {
        Some(match self {
            Self::Matmul => Product::Local,
            Self::MatmulAllReduce => Product::AllReduce,
            Self::MatmulReduceScatter => Product::ReduceScatter,
            Self::AllGatherMatmul => Product::GatherFactor,
            Self::MatmulAllGather => Product::GatherResult,
            _ => return None,
        })
    }

    /// The heap that a row of this size needs.
    fn heap_bytes(self, args: &Args, size: usize) -> usize {
        self.collective().map_or(2 * size, |_| args.collective.heap_bytes(size))
    }

    /// Times and checks one row. Collective.
    fn measure<T: Reducible>(self, ctx: &Context, args: &Args, count: usize) -> Result<Measurement> {
        match (self.collective(), self) {
            (Some(collective), _) => collective.measure::<T>(ctx, count, &args.collective),
            (_, Self::Put) => Transfer::Put.measure::<T>(ctx, count, args.caching()),
            (_, Self::Get) => Transfer::Get.measure::<T>(ctx, count, args.caching()),
            _ => Transfer::Copy.measure::<T>(ctx, count, args.caching()),
        }
    }
}

pub fn run(mut args: Args) -> Outcome {
    match args.operation.product() {
        Some(_) if !matches!(args.dtype, Dtype::F32 | Dtype::F16 | Dtype::Bf16) => {
            return Err(matmul::NOT_A_FACTOR.into());
        }
        Some(_) if args.shape.is_empty() => args.shape = Shape::DEFAULTS.into(),
        None if args.sizes.is_empty() => args.sizes = DEFAULT_SIZES.into(),
        _ => {}
    }
    let element = args.dtype.bytes();
    if let Some(size) = args.sizes.iter().find(|size| *size % element != 0) {
        let dtype = name_of(args.dtype);
        return Err(
            format!("--sizes: {size} is not a multiple of {element}, the bytes of one {dtype}").into()
        );
    }
    if let Some(option) = args.misplaced_option() {
        return Err(format!("{option} does not apply to {}", name_of(args.operation)).into());
    }
    let settings = args.settings()?;
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        args.require_memory(settings.device.unwrap_or_else(DeviceKind::detect), ranks)?;
        if args.threads {
            return run_as_threads(&args, settings, ranks);
        }
        let again = [env::current_exe()?.into(), "bench".into(), "--as-rank".into()];
        let again: Vec<_> = again.into_iter().chain(env::args_os().skip(2)).collect();
        return super::run::job(super::run::commands(ranks, &again));
    }

    let ctx = iris::init_with(settings)?;
    args.require_memory(ctx.device(), ctx.host_ranks().len())?;
    run_rank(&ctx, &args)
}

fn run_as_threads(args: &Args, settings: Settings, ranks: usize) -> Outcome {
    // A launcher of one process is fine: `srun` is how a cluster hands out a GPU.
    if let Some((launcher, processes @ 2..)) = iris_world::launcher()? {
        return Err(format!(
            "--threads runs all ranks in one process, but {launcher} started {processes}; \
             start one, or leave out -n and --threads to join the launcher's world"
        )
        .into());
    }
    let statuses = iris::run_ranks_with(settings, ranks, |ctx| match run_rank(ctx, args) {
        Ok(status) => Ok(status),
        Err(error) if is_closed_pipe(&*error) => Ok(ExitCode::SUCCESS),
        Err(error) => Err(error.downcast().map_or_else(iris::Error::other, |own| *own)),
    })?;
    // The count of wrong elements is the whole world's, so all ranks end with the same status.
    Ok(statuses[0])
}

/// Times and checks every row. The first rank prints them. Collective.
fn run_rank(ctx: &Context, args: &Args) -> Outcome {
    let mut report = Report::new(ctx, args);
    let (element, mut wrong) = (args.dtype.bytes(), 0);
    let (rows, is_first) = (args.sizes.len() + args.shape.len(), ctx.rank().index() == 0);
    let by_size = args.sizes.iter().enumerate().map(|(done, &size)| -> Result<_> {
        let _progress = is_first.then(|| progress::show(done, rows, ByteSize(size as u64)));
        let count = size / element;
        let count = args.operation.collective().map_or(count, |call| call.whole(count, ctx.world_size()));
        let measurement = with_dtype!(args.dtype, T => args.operation.measure::<T>(ctx, args, count))?;
        Ok((count, None, measurement))
    });
    let by_shape = args.shape.iter().enumerate().filter_map(|(done, &shape)| {
        let _progress = is_first.then(|| progress::show(done, rows, shape));
        let measurement = args.operation.product()?.measure(ctx, shape, args.dtype);
        Some(measurement.map(|measurement| (shape.count(), Some(shape), measurement)))
    });
    for row in by_size.chain(by_shape) {
        let (count, shape, measurement) = row?;
        wrong += measurement.wrong;
        let printed = if is_first { report.print(count, shape, &measurement) } else { Ok(()) };
        // If nobody is reading, all ranks stop together, and only the one that knows why says so.
        if ctx.all_gather(printed.is_err())?.contains(&true) {
            return Ok(printed.map(|()| ExitCode::SUCCESS)?);
        }
    }
    if wrong > 0 && is_first {
        writeln!(io::stderr(), "error: {} left {wrong} elements wrong", name_of(args.operation))?;
    }
    ctx.barrier()?;
    Ok(if wrong == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Args {
    fn heap_bytes(&self) -> usize {
        let by_size = self.sizes.iter().map(|&size| self.operation.heap_bytes(self, size));
        let by_shape = self
            .shape
            .iter()
            .map(|&shape| Product::heap_bytes(shape, self.dtype, self.ranks.unwrap_or(usize::MAX)));
        by_size.chain(by_shape).max().unwrap_or(0) + SPARE_HEAP
    }

    /// The environment's settings, with a heap that fits.
    fn settings(&self) -> Result<Settings> {
        let settings = Settings::default().with_heap_size(0).with_env()?;
        let heap_size = settings.heap_size.max(self.heap_bytes());
        Ok(settings.with_heap_size(heap_size))
    }

    /// Every page of every heap gets written, and the system would kill a rank sooner than refuse it one.
    fn require_memory(&self, device: DeviceKind, ranks: usize) -> Result<()> {
        let system = rustix::system::sysinfo();
        let (total, each) =
            (ByteSize(system.totalram * u64::from(system.mem_unit)), self.heap_bytes() as u64);
        if !device.is_gpu() && each.saturating_mul(ranks as u64) > total.0 {
            let (each, option) = (ByteSize(each), if self.shape.is_empty() { "--sizes" } else { "--shape" });
            return Err(format!(
                "{ranks} heaps of {each} do not fit in this machine's {total}; give smaller {option} or fewer ranks"
            )
            .into());
        }
        Ok(())
    }

    fn misplaced_option(&self) -> Option<&'static str> {
        let collective = self.operation.collective();
        let is_product = self.operation.product().is_some();
        match (collective.is_some() || is_product, self.load_cache, self.store_cache) {
            (true, Some(_), _) => Some("--load-cache"),
            (true, _, Some(_)) => Some("--store-cache"),
            _ if is_product && !self.sizes.is_empty() => Some("--sizes"),
            _ if !is_product && !self.shape.is_empty() => Some("--shape"),
            _ => self.collective.misplaced(collective),
        }
    }

    fn caching(&self) -> Caching {
        let caching = self.load_cache.into_iter().fold(Caching::default(), Caching::load);
        self.store_cache.map_or(caching, |modifier| caching.store(modifier))
    }
}

fn parse_size(text: &str) -> std::result::Result<usize, String> {
    match iris::settings::parse_size(text)? {
        bytes @ 1..=MAX_SIZE => Ok(bytes),
        _ => Err(format!("a size is between 1 byte and {}", ByteSize(MAX_SIZE as u64))),
    }
}

/// What users type for `value`.
fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

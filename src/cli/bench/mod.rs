//! `iris bench`: times an operation beside its baseline, and checks what it wrote.
//!
//! Each family of [`Operation`]s has a module, which turns one size into a [`Measurement`].

mod baseline;
mod collective;
mod data;
mod matmul;
mod progress;
mod report;
mod timing;
mod transfer;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::LazyLock;

use bytesize::ByteSize;
use clap::ValueEnum;
use clap::builder::PossibleValue;
use iris::prelude::*;
use iris::{DeviceKind, Settings};
use itertools::{Itertools, chain};

use super::dtype::{Dtype, with_dtype};
use super::run::{rank_commands, run_job};
use super::{Result, ignore_closed_pipe};
use collective::Collective;
use matmul::{Product, Shape};
use report::Measurement;
use transfer::Transfer;

/// The heap needed beyond an operation's buffers, for alignment and for Iris's own use.
const SPARE_HEAP: usize = 1 << 20;

const MAX_SIZE: usize = 1 << 40;

const DEFAULT_SIZES: [usize; 5] = [1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20];

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iris bench put -n 2
  iris bench all_reduce -n 2 --threads
  iris bench all_reduce -n 4 --sizes 1K,64M --dtype bf16 --json
  iris bench matmul_all_reduce -n 2 --shape 4096x4096x64
  mpirun -n 8 iris bench all_gather")]
pub struct Args {
    /// What to time
    #[arg(value_name = "OP", ignore_case = true)]
    operation: Operation,
    /// Start this many ranks. Without it, join the launcher's world, or run as one rank
    #[arg(short = 'n', long, value_name = "RANKS")]
    ranks: Option<usize>,
    /// Run the ranks as threads of one process. Their kernels then run side by side on one GPU, whereas the kernels
    /// of processes take turns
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
    /// Marks a process that `-n` started, so that it does not start ranks itself.
    #[arg(long, hide = true)]
    as_rank: bool,
    #[command(flatten)]
    collective: collective::Options,
}

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Transfer(Transfer),
    Collective(Collective),
    Product(Product),
}

/// On the command line, the three families are one flat list.
impl ValueEnum for Operation {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<Operation>> = LazyLock::new(|| {
            let transfers = Transfer::value_variants().iter().copied().map(Operation::Transfer);
            let collectives = Collective::value_variants().iter().copied().map(Operation::Collective);
            let products = Product::value_variants().iter().copied().map(Operation::Product);
            chain!(transfers, collectives, products).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self {
            Self::Transfer(transfer) => transfer.to_possible_value(),
            Self::Collective(collective) => collective.to_possible_value(),
            Self::Product(product) => product.to_possible_value(),
        }
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    args.validate()?;
    match args.operation {
        _ if !args.sizes.is_empty() || !args.shape.is_empty() => {}
        Operation::Product(_) => args.shape = Shape::DEFAULTS.into(),
        _ => args.sizes = DEFAULT_SIZES.into(),
    }
    let mut settings = Settings::default().with_heap_size(0).with_env()?;
    settings.heap_size = settings.heap_size.max(args.heap_bytes());
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        args.require_memory(settings.device.unwrap_or_else(DeviceKind::detect), ranks)?;
        if args.threads {
            return run_as_threads(&args, settings, ranks);
        }
        let start = [env::current_exe()?.into(), "bench".into(), "--as-rank".into()];
        return run_job(rank_commands(ranks, &chain(start, env::args_os().skip(2)).collect_vec()), None);
    }

    let ctx = iris::init_with(settings)?;
    args.require_memory(ctx.device(), ctx.host_ranks().len())?;
    run_rank(&ctx, &args)
}

fn run_as_threads(args: &Args, settings: Settings, ranks: usize) -> Result<ExitCode> {
    // A launcher that starts one process is allowed, because a cluster hands out a GPU through `srun`.
    if let Some((launcher, processes @ 2..)) = iris_world::launcher()? {
        Err(format!(
            "--threads runs all ranks in one process, but {launcher} started {processes}; \
             start one, or leave out -n and --threads to join the launcher's world"
        ))?;
    }
    let statuses = iris::run_ranks_with(settings, ranks, |ctx| {
        let status = ignore_closed_pipe(run_rank(ctx, args));
        status.map_err(|error| error.downcast().map_or_else(iris::Error::other, |own| *own))
    })?;
    // Every rank counts the wrong elements of the whole world, so all end with the same status.
    Ok(statuses[0])
}

/// Times and checks every row. Rank 0 prints them. Collective.
fn run_rank(ctx: &Context, args: &Args) -> Result<ExitCode> {
    let sizes = args.sizes.iter().map(|&size| ByteSize(size as u64).to_string());
    let labels = sizes.chain(args.shape.iter().map(Shape::to_string)).collect_vec();
    let (prints, mut wrong) = (ctx.rank().index() == 0, 0);
    for (row, label) in labels.iter().enumerate() {
        let progress = prints.then(|| progress::show(row, labels.len(), label));
        let measurement = measure(ctx, args, row)?;
        drop(progress);
        wrong += measurement.wrong;
        let printed = if prints { report::print(ctx, args, measurement, row == 0) } else { Ok(()) };
        // If rank 0 cannot print, all ranks stop together, and only rank 0 reports the error.
        if ctx.all_gather(printed.is_err())?.contains(&true) {
            return Ok(printed.map(|()| ExitCode::SUCCESS)?);
        }
    }
    if wrong > 0 && prints {
        writeln!(io::stderr(), "error: {} left {wrong} elements wrong", name_of(args.operation))?;
    }
    ctx.barrier()?;
    Ok(if wrong == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Times and checks one row. Collective.
fn measure(ctx: &Context, args: &Args, row: usize) -> Result<Measurement> {
    let count = || args.sizes[row] / args.dtype.bytes();
    match args.operation {
        Operation::Transfer(op) => {
            with_dtype!(args.dtype, T => op.measure::<T>(ctx, count(), args.caching()))
        }
        Operation::Collective(op) => {
            with_dtype!(args.dtype, T => op.measure::<T>(ctx, count(), &args.collective))
        }
        Operation::Product(op) => op.measure(ctx, args.shape[row], args.dtype),
    }
}

impl Args {
    /// Refuses the options that do not suit the operation or each other.
    fn validate(&self) -> Result {
        let is_transfer = matches!(self.operation, Operation::Transfer(_));
        let is_collective = matches!(self.operation, Operation::Collective(_));
        let is_all_reduce = self.operation == Operation::Collective(Collective::AllReduce);
        let is_product = matches!(self.operation, Operation::Product(_));
        if is_product && !matches!(self.dtype, Dtype::F32 | Dtype::F16 | Dtype::Bf16) {
            Err("--dtype: a matrix product takes f32, f16 or bf16")?;
        }
        let (element, dtype) = (self.dtype.bytes(), name_of(self.dtype));
        if let Some(size) = self.sizes.iter().find(|size| *size % element != 0) {
            Err(format!("--sizes: {size} is not a multiple of {element}, the bytes of one {dtype}"))?;
        }
        for (option, is_given, applies) in [
            ("--load-cache", self.load_cache.is_some(), is_transfer),
            ("--store-cache", self.store_cache.is_some(), is_transfer),
            ("--sizes", !self.sizes.is_empty(), !is_product),
            ("--shape", !self.shape.is_empty(), is_product),
            ("--algorithm", self.collective.algorithm.is_some(), is_all_reduce),
            ("--protocol", self.collective.protocol.is_some(), is_collective),
            ("--rewrite", self.collective.rewrite, is_collective),
            ("--foreign", self.collective.foreign, is_collective),
        ] {
            if is_given && !applies {
                Err(format!("{option} does not apply to {}", name_of(self.operation)))?;
            }
        }
        Ok(())
    }

    /// The heap that the largest row needs.
    fn heap_bytes(&self) -> usize {
        let size = self.sizes.iter().copied().max().unwrap_or(0);
        let buffers = match self.operation {
            Operation::Transfer(_) => 2 * size,
            Operation::Collective(_) => self.collective.heap_bytes(size),
            Operation::Product(_) => {
                self.shape.iter().map(|shape| shape.heap_bytes(self.dtype, self.ranks)).max().unwrap_or(0)
            }
        };
        buffers + SPARE_HEAP
    }

    /// Fails if the heaps cannot fit in the host's memory. All their pages get written, and Linux would kill a rank
    /// rather than refuse it a page.
    fn require_memory(&self, device: DeviceKind, ranks: usize) -> Result {
        let system = rustix::system::sysinfo();
        let total = ByteSize(system.totalram * u64::from(system.mem_unit));
        let each = ByteSize(self.heap_bytes() as u64);
        if !device.is_gpu() && each.0.saturating_mul(ranks as u64) > total.0 {
            let option = if self.shape.is_empty() { "--sizes" } else { "--shape" };
            Err(format!(
                "{ranks} heaps of {each} do not fit in this machine's {total}; give smaller {option} or fewer ranks"
            ))?;
        }
        Ok(())
    }

    fn caching(&self) -> Caching {
        let caching = self.load_cache.into_iter().fold(Caching::default(), Caching::load);
        self.store_cache.into_iter().fold(caching, Caching::store)
    }
}

fn parse_size(text: &str) -> std::result::Result<usize, String> {
    match iris::settings::parse_size(text)? {
        bytes @ 1..=MAX_SIZE => Ok(bytes),
        _ => Err(format!("a size is between 1 byte and {}", ByteSize(MAX_SIZE as u64))),
    }
}

/// The name of `value` on the command line.
fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

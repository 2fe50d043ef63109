//! How start-up, an allocation and a barrier grow with the number of ranks: `cargo bench --bench ranks`.
//!
//! `-- RANKS MIB` measures one size of world, with an allocation of that many MiB. Each time is given on the wall clock
//! and as the processor time of all ranks together. The second depends less on the machine's cores and load.

use std::env;
use std::process::Command;
use std::time::Duration;

use iris::log::LevelFilter;
use iris::{Context, Job, Settings};
use rustix::time::{ClockId, clock_gettime};

const WORLD_SIZES: [usize; 4] = [2, 20, 64, 256];
const ALLOCATION_MIB: usize = 16;
const BARRIERS: u32 = 100;

/// A larger world can only be processes.
const MAX_THREADS: usize = 128;

/// Set in a rank's process, to the time at which its job was started.
const START_VARIABLE: &str = "RANKS_BENCH_START_NS";

/// The wall clock, and the processor time of this process.
type Clocks = [Duration; 2];

fn read_clocks() -> Clocks {
    [ClockId::Monotonic, ClockId::ProcessCPUTime].map(|clock| clock_gettime(clock).try_into().unwrap())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let numbers: Vec<usize> = env::args().skip(1).filter_map(|argument| argument.parse().ok()).collect();
    let mib = numbers.get(1).copied().unwrap_or(ALLOCATION_MIB);
    let settings = Settings::from_env()?.with_heap_size((mib + 1) << 20).with_log_level(LevelFilter::WARN);
    if let Ok(start) = env::var(START_VARIABLE) {
        let start = [Duration::from_nanos(start.parse()?), Duration::ZERO];
        return Ok(measure(&iris::init_with(settings)?, start, mib, false)?);
    }

    let zeros = format!("zeros, {mib} MiB");
    println!("{:15}{:>24}{zeros:>24}{:>24}", "wall (processor)", "init", "barrier");
    for &ranks in numbers.get(..1).unwrap_or(&WORLD_SIZES) {
        let start = read_clocks()[0].as_nanos().to_string();
        let mut commands: Vec<_> = (0..ranks).map(|_| Command::new("/proc/self/exe")).collect();
        for command in &mut commands {
            command.args(env::args().skip(1)).env(START_VARIABLE, &start);
        }
        Job::start(commands)?.wait(|| None)?;

        let start = read_clocks();
        iris::run_ranks_with(settings.clone(), ranks.min(MAX_THREADS), |ctx| measure(ctx, start, mib, true))?;
    }
    Ok(())
}

/// One rank's part, from the return of `init`. Rank 0 prints a row of the table.
fn measure(ctx: &Context, start: Clocks, mib: usize, are_threads: bool) -> iris::Result<()> {
    let after_init = read_clocks();
    let _zeros = ctx.zeros::<u8>(mib << 20)?;
    ctx.barrier()?;
    let after_zeros = read_clocks();
    (0..BARRIERS).try_for_each(|_| ctx.barrier())?;
    let readings = ctx.all_gather([start, after_init, after_zeros, read_clocks()])?;

    if ctx.rank().index() == 0 {
        let processes = if are_threads { &readings[..1] } else { &readings };
        let column = |phase: usize, repeats: u32| {
            let spent =
                |rank: &[Clocks; 4], clock: usize| (rank[phase + 1][clock] - rank[phase][clock]) / repeats;
            let processor: Duration = processes.iter().map(|rank| spent(rank, 1)).sum();
            format!("{:.1?} ({processor:.1?})", spent(&readings[0], 0))
        };
        let (init, zeros, barrier) = (column(0, 1), column(1, 1), column(2, BARRIERS));
        let form = if are_threads { "threads" } else { "processes" };
        println!("{:>3} {form:12}{init:>24}{zeros:>24}{barrier:>24}", ctx.world_size());
    }
    Ok(())
}

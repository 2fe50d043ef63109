//! Iris's `f32` matrix products on `cpu` beside OpenBLAS, and the fused ones beside OpenBLAS followed by Open MPI.
//!
//! ```sh
//! cargo bench --bench matmul [-- alone|fused]
//! ```
//!
//! The implementations take turns in the same processes, on the same memory, and must give the same result.

#[allow(dead_code, reason = "the benchmark of collectives uses the rest")]
#[path = "../mpi/open_mpi.rs"]
mod open_mpi;
mod openblas;
#[allow(dead_code, reason = "the benchmark of collectives uses the rest")]
#[path = "../mpi/timing.rs"]
mod timing;

use std::cell::Cell;
use std::error::Error;
use std::num::NonZeroUsize;
use std::time::Duration;
use std::{env, slice, thread};

use iris::prelude::*;
use iris::{DeviceKind, Settings};
use open_mpi::{Collective, Mpi, mpirun};
use openblas::OpenBlas;
use timing::{Comparison, Timer};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RANKS: usize = 2;

/// Implementations of nearly equal speed need more pairs of samples to tell apart.
const MIN_PAIRS_IF_CLOSE: u32 = 21;

/// The pause before each sample. A library's idle threads spin for a while, which would slow the other library.
const COOL_DOWN: Duration = Duration::from_millis(150);

fn main() -> Result<()> {
    if env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return fused();
    }
    let is_left_out = |other: &str| env::args().any(|argument| argument == other);
    if !is_left_out("fused") {
        alone()?;
    }
    if !is_left_out("alone") {
        let status = mpirun(RANKS).args(["--bind-to", "core"]).arg(env::current_exe()?).status();
        if !status.map_err(|error| format!("cannot start mpirun, from Open MPI: {error}"))?.success() {
            return Err("the fused products failed".into());
        }
    }
    Ok(())
}

fn start(threads: usize) -> Result<(Context, OpenBlas)> {
    let settings = Settings::default()
        .with_device(DeviceKind::Cpu)
        .with_threads(NonZeroUsize::new(threads))
        .with_heap_size(512 << 20)
        .with_log_level(iris::log::LevelFilter::WARN);
    Ok((iris::init_with(settings)?, OpenBlas::open(threads)?))
}

fn alone() -> Result<()> {
    println!("{}", OpenBlas::open(1)?.describe()?);
    println!("threads  MxNxK             OpenBLAS (GFLOP/s)  Iris (GFLOP/s)  ratio (quartiles)");
    let cores = thread::available_parallelism()?.get();
    for threads in [1].into_iter().chain((cores > 1).then_some(cores)) {
        let (ctx, blas) = start(threads)?;
        let mut timer = Timer::new(&ctx)?;
        timer.min_pairs = MIN_PAIRS_IF_CLOSE;
        for side in [1024, 2048] {
            let (a, b, out) =
                (random(&ctx, [side; 2], 1)?, random(&ctx, [side; 2], 2)?, ctx.zeros([side; 2])?);
            let in_blas = || blas.multiply(cells(&a), cells(&b), cells(&out), side);
            let in_iris = || ctx.matmul(&a, &b, None, &out).expect("the sizes fit");
            require_same(&out, &in_blas, &in_iris)?;
            let rested = |rounds, call: &dyn Fn()| {
                thread::sleep(COOL_DOWN);
                timer.time_together(rounds, call)
            };
            let result =
                timer.compare(&|rounds| rested(rounds, &in_blas), &|rounds| rested(rounds, &in_iris))?;
            let [theirs, ours] = result.seconds.map(|seconds| 2e-9 * (side as f64).powi(3) / seconds);
            println!("{threads:7}  {:16} {theirs:19.1} {ours:15.1}  {}", name([side; 3]), ratio(&result));
        }
    }
    Ok(())
}

/// Times the fused products. Each shape is that of the product which one rank computes.
fn fused() -> Result<()> {
    let (ctx, blas) = start(1)?;
    let (mpi, timer, mut close_timer) = (Mpi::start(RANKS)?, Timer::new(&ctx)?, Timer::new(&ctx)?);
    close_timer.min_pairs = MIN_PAIRS_IF_CLOSE;
    let (group, workspace, own) = (ctx.world_group()?, MatmulWorkspace::new(&ctx)?, ctx.rank().index());
    if own == 0 {
        println!(
            "\n{RANKS} ranks of one thread; times in ms, and their ratios to the fused one's (quartiles)"
        );
        println!("operation              MxNxK            fused  Iris apart {:25} OpenBLAS, Open MPI", "");
    }
    for shape @ [m, n, k] in [[4096, 4096, 64], [2048, 2048, 256], [1024, 1024, 1024]] {
        let seed = 10 * own as u64;
        let (a, b) = (random(&ctx, [m, k], seed)?, random(&ctx, [k, n], seed + 1)?);
        let (product, whole, gathered) = (ctx.zeros([m, n])?, ctx.zeros([RANKS * m, n])?, ctx.zeros([m, k])?);
        let (sum, part, own_rows) = (
            whole.slice_rows(..m)?,
            whole.slice_rows(..m / RANKS)?,
            whole.slice_rows(own * m..(own + 1) * m)?,
        );
        let share_of_a = a.slice_rows(..m / RANKS)?;

        let compare =
            |operation: &str, out: &Buffer<f32>, fused: Call, apart: Call, peers: &dyn Fn()| -> Result<()> {
                let (fused, apart) = (|| fused().expect("the sizes fit"), || apart().expect("the sizes fit"));
                require_same(out, peers, &fused)?;
                require_same(out, &apart, &fused)?;
                let against = |timer: &Timer, baseline: &dyn Fn()| {
                    timer.compare(&|rounds| timer.time_together(rounds, baseline), &|rounds| {
                        timer.time_together(rounds, fused)
                    })
                };
                let results = [against(&close_timer, &apart)?, against(&timer, peers)?];
                let [apart, peers] = results
                    .each_ref()
                    .map(|result| format!("{:11.1}  {}", result.seconds[0] * 1e3, ratio(result)));
                if own == 0 {
                    println!(
                        "{operation:22} {:15} {:6.1} {apart} {peers}",
                        name(shape),
                        results[0].seconds[1] * 1e3
                    );
                }
                Ok(())
            };
        let multiply = |a: &Buffer<f32>| blas.multiply(cells(a), cells(&b), cells(&product), k);
        let add = mpi.op("sum")?;
        let send = |collective, src: &Buffer<f32>, dst: &Buffer<f32>| {
            mpi.call(collective, cells(src), cells(dst), add)()
        };
        let multiply_and_send = |collective, dst| {
            multiply(&a);
            send(collective, &product, dst);
        };
        compare(
            "matmul_all_reduce",
            &sum,
            &|| group.matmul_all_reduce(&a, &b, None, &sum, &workspace),
            &|| ctx.matmul(&a, &b, None, &sum).and_then(|()| group.all_reduce(&sum, &sum, ReduceOp::Sum)),
            &|| multiply_and_send(Collective::AllReduce, &sum),
        )?;
        compare(
            "matmul_reduce_scatter",
            &part,
            &|| group.matmul_reduce_scatter(&a, &b, None, &part, Split::Rows, &workspace),
            &|| {
                ctx.matmul(&a, &b, None, &product)
                    .and_then(|()| group.reduce_scatter(&product, &part, ReduceOp::Sum))
            },
            &|| multiply_and_send(Collective::ReduceScatter, &part),
        )?;
        compare(
            "all_gather_matmul",
            &product,
            &|| group.all_gather_matmul(&share_of_a, &b, None, &product, Split::Rows),
            &|| {
                group
                    .all_gather(&share_of_a, &gathered)
                    .and_then(|()| ctx.matmul(&gathered, &b, None, &product))
            },
            &|| {
                send(Collective::AllGather, &share_of_a, &gathered);
                multiply(&gathered);
            },
        )?;
        compare(
            "matmul_all_gather",
            &whole,
            &|| group.matmul_all_gather(&a, &b, None, &whole, Split::Rows),
            &|| ctx.matmul(&a, &b, None, &own_rows).and_then(|()| group.all_gather(&own_rows, &whole)),
            &|| multiply_and_send(Collective::AllGather, &whole),
        )?;
    }
    ctx.barrier()?;
    Ok(mpi.finish()?)
}

type Call<'a> = &'a dyn Fn() -> iris::Result<()>;

/// Small whole numbers, so that any order of adding gives the same sums.
fn random(ctx: &Context, size: [usize; 2], seed: u64) -> Result<Buffer<f32>> {
    let numbers = ctx.random_integers(size, -8_i8..8, seed)?.to_vec()?;
    Ok(ctx.from_fn(size, |index| numbers[index].into())?)
}

fn cells(buffer: &Buffer<f32>) -> &[Cell<f32>] {
    assert!(buffer.is_contiguous());
    // SAFETY: on `cpu` the heap is the host's memory and a call has finished when it returns. Peers access a rank's
    // buffers only while that rank is in a call too.
    unsafe { slice::from_raw_parts(buffer.as_ptr().cast(), buffer.len()) }
}

fn require_same(out: &Buffer<f32>, first: &dyn Fn(), second: &dyn Fn()) -> Result<()> {
    // Compare bytes, because an unoptimised build would take minutes to compare the elements.
    let (start, length) = (cells(out).as_ptr() as *mut u8, size_of_val(cells(out)));
    // SAFETY: as in `cells`. An `f32` with every bit set is a NaN.
    let result = |call: &dyn Fn()| unsafe {
        start.write_bytes(u8::MAX, length);
        call();
        slice::from_raw_parts(start, length).to_vec()
    };
    if result(first) == result(second) {
        Ok(())
    } else {
        Err(format!("the results in {out:?} differ").into())
    }
}

fn name([m, n, k]: [usize; 3]) -> String {
    format!("{m}x{n}x{k}")
}

fn ratio(Comparison { ratios: [low, median, high], .. }: &Comparison) -> String {
    format!("{median:5.2} ({low:.2} to {high:.2})")
}

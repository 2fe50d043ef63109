//! The same results as Open MPI, on random inputs.

#[path = "../../benches/mpi/open_mpi.rs"]
mod open_mpi;

use std::cell::Cell;
use std::env;
use std::error::Error;

use iris::prelude::*;
use open_mpi::Collective::{AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter};
use open_mpi::{Mpi, mpirun};

const OPS: [(ReduceOp, &str); 4] =
    [(ReduceOp::Sum, "sum"), (ReduceOp::Product, "prod"), (ReduceOp::Min, "min"), (ReduceOp::Max, "max")];

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_gives_the_same_results() -> Result<(), Box<dyn Error>> {
    if env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return compare_as_a_rank();
    }
    for ranks in [2, 3] {
        let mut job = mpirun(ranks);
        job.args(["--oversubscribe", "--bind-to", "none"]).arg(env::current_exe()?);
        let output =
            job.args(["--ignored", "--exact", "agreement::open_mpi_gives_the_same_results"]).output()?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(output.status.success() && stdout.matches("1 passed").count() == ranks, "{stdout}{stderr}");
    }
    Ok(())
}

fn compare_as_a_rank() -> Result<(), Box<dyn Error>> {
    let ctx = iris::init_with(crate::groups::settings()?)?;
    let (mpi, group, ranks) = (Mpi::start(ctx.world_size())?, ctx.world_group()?, ctx.world_size());
    let reductions = [AllReduce, ReduceScatter, Reduce].into_iter().flat_map(|call| OPS.map(|op| (call, op)));
    let calls = reductions.chain([AllGather, AllToAll, Broadcast].map(|call| (call, OPS[0])));
    for (seed, (collective, (op, name))) in calls.enumerate() {
        for block in [1, 37, 40_009] {
            let [src_len, dst_len] = collective.lengths(block * ranks, ranks);
            let src = ctx.uniform(src_len, -2.0_f32..2.0, (seed * ranks + ctx.rank().index()) as u64)?;
            let dst = ctx.full(dst_len, 99.0_f32)?;
            let is_root = collective == Broadcast && ctx.rank().index() == 0;
            let [given, mut expected] = [src.to_vec()?, if is_root { &src } else { &dst }.to_vec()?];
            let given: Vec<_> = given.into_iter().map(Cell::new).collect();
            mpi.call(
                collective,
                &given,
                Cell::from_mut(&mut expected[..]).as_slice_of_cells(),
                mpi.op(name)?,
            )();
            collective.in_iris(&group, &src, &dst, op)?;

            // Three values can be added or multiplied in two orders. Each step rounds a number below 8.
            let is_rounded = ranks > 2
                && [AllReduce, ReduceScatter, Reduce].contains(&collective)
                && OPS[..2].contains(&(op, name));
            let tolerance = if is_rounded { 16.0 * f32::EPSILON } else { 0.0 };
            for (index, (found, expected)) in dst.to_vec()?.into_iter().zip(expected).enumerate() {
                assert!(
                    (found - expected).abs() <= tolerance,
                    "{collective:?} {op:?}: {found} for {expected} at {index}"
                );
            }
        }
    }
    ctx.barrier()?;
    Ok(mpi.finish()?)
}

//! An application that has initialised MPI itself.

use std::thread;

use iris::mpi::collective::SystemOperation;
use iris::mpi::topology::Color;
use iris::mpi::traits::*;
use iris::mpi::{self, Threading};
use iris::prelude::{Groups, ReduceOp};

use crate::job::{init, run, settings};
use crate::support::{assert_refused, program};

#[test]
fn a_communicator_gives_the_ranks_and_their_order() {
    let program = program(|| {
        let universe = mpi::initialize().unwrap();
        let (world, own) = (universe.world(), universe.world().rank());
        // Pairs across the hosts, and then pairs within them, each in reverse.
        for (colour, hosts, pair) in [(own % 2, 2, [own | 2, own & 1]), (own / 2, 1, [own | 1, own & 2])] {
            let part = world.split_by_color_with_key(Color::with_value(colour), -own).unwrap();
            let ctx = iris::init_with_communicator(settings(), &part)?;
            assert_eq!((ctx.rank().index() as i32, ctx.host_count()), (part.rank(), hosts));
            // The application's messages pass Iris's by, and its communicator need not outlive the call.
            let mut sum = 0;
            part.all_reduce_into(&own, &mut sum, SystemOperation::sum());
            drop(part);
            assert_eq!((ctx.all_gather(own)?, sum), (pair.into(), pair[0] + pair[1]));
            ctx.barrier()?;
        }
        world.barrier();
        Ok(())
    });
    run(&program, "2+2", &[]).succeeds(&[]);
}

#[test]
fn init_uses_a_running_mpi_and_may_be_repeated() {
    let program = program(|| {
        let _universe = std::env::var_os("OWN").map(|_| mpi::initialize_with_threading(Threading::Multiple));
        for _ in 0..3 {
            let ctx = init()?;
            let gathered = thread::scope(|scope| scope.spawn(|| ctx.all_gather(ctx.host_index())).join());
            assert_eq!(gathered.unwrap()?, [0, 0, 1]);
            ctx.barrier()?;
        }
        Ok(())
    });
    run(&program, "2+1", &[]).succeeds(&[]);
    run(&program, "2+1", &["OWN=1"]).succeeds(&[]);
}

#[test]
fn an_mpi_that_cannot_be_used_is_refused() {
    let program = program(|| {
        let world = mpi::topology::SimpleCommunicator::world();
        assert_refused(iris::init_with_communicator(settings(), &world), &["MPI is not running"]);
        let universe = mpi::initialize().unwrap();
        assert_refused(thread::spawn(init).join().unwrap(), &["initialised for one thread"]);
        let ctx = init()?;
        ctx.barrier()?;
        drop(universe);
        assert_refused(ctx.barrier(), &["it has been finalised"]);
        Ok(())
    });
    run(&program, "1+1", &[]).succeeds(&[]);
}

#[test]
fn finalising_does_not_wait_for_a_rank_that_is_stuck() {
    let program = program(|| {
        let _universe = mpi::initialize_with_threading(Threading::Multiple);
        let ctx = init()?;
        while ctx.rank().index() == 0 {
            thread::park();
        }
        ctx.barrier()
    });
    run(&program, "1+1", &["IRIS_TIMEOUT=8s"]).fails(&["ending the job", "rank 0"]);
}

/// On a slow link a send ends before its last word has left, and the sender then waits for its neighbour.
#[test]
fn an_mpi_of_one_thread_keeps_moving_while_a_kernel_waits() {
    let program = program(|| {
        let _universe = mpi::initialize();
        let ctx = init()?;
        let (group, values) = (ctx.world_group()?, ctx.ones::<f32>(4 << 20)?);
        for _ in 0..20 {
            group.all_reduce(&values, &values, ReduceOp::Sum)?;
        }
        assert!(values.to_vec()?.iter().all(|&value| value == 4_f32.powi(20)));
        ctx.barrier()
    });
    run(&program, "2+2 --by-node --rate 1gbit", &[]).succeeds(&[]);
}

//! A stream barrier against another collective call is a deadlock, unless it can still be answered.

use std::thread;
use std::time::Duration;

use crate::support::{assert_refused, run};

/// Longer than it takes to find a deadlock.
const LONG: Duration = Duration::from_millis(900);

#[test]
fn against_the_hosts_barrier_it_is_a_deadlock() {
    let outcome = run(2, |ctx| {
        drop(ctx.new_stream()?);
        ctx.default_stream().barrier()?;
        if ctx.rank().index() == 0 {
            ctx.default_stream().barrier()?;
        }
        ctx.barrier()
    });
    let parts = ["rank 0 is in stream.barrier() and needs rank 1", "rank 1 is in barrier() and needs rank 0"];
    assert_refused(outcome, &parts);
}

#[test]
fn a_late_rank_is_no_deadlock() {
    let outcome = run(2, |ctx| {
        thread::sleep(LONG * ctx.rank().index() as u32);
        ctx.default_stream().barrier()?;
        ctx.barrier()
    });
    outcome.unwrap();
}

#[test]
fn another_thread_may_answer_on_its_own_stream() {
    let outcome = run(2, |ctx| {
        if ctx.rank().index() == 0 {
            ctx.default_stream().barrier()?;
            ctx.synchronize()?;
            ctx.all_gather(())?;
        } else {
            let stream = ctx.new_stream()?;
            thread::scope(|scope| {
                let late = scope.spawn(|| {
                    thread::sleep(LONG);
                    stream.barrier()
                });
                ctx.all_gather(()).and(late.join().unwrap())
            })?;
        }
        ctx.barrier()
    });
    outcome.unwrap();
}

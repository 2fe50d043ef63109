//! One workspace, used by two threads of each rank.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use iris::prelude::*;
use iris::{Result, Settings};

/// A group with a stream of its own, and a sum of products whose elements are all `value` times the group's size.
struct Job {
    group: Group,
    a: Buffer<f32>,
    b: Buffer<f32>,
    out: Buffer<f32>,
    value: f32,
}

impl Job {
    fn new(ctx: &Context, value: f32) -> Result<Self> {
        let mut group = ctx.world_group()?;
        group.set_stream(&ctx.new_stream()?)?;
        Ok(Self {
            group,
            a: ctx.full([70, 1], value)?,
            b: ctx.ones([1, 70])?,
            out: ctx.zeros([70, 70])?,
            value,
        })
    }

    fn queue(&self, workspace: &MatmulWorkspace) -> Result<()> {
        self.group.matmul_all_reduce(&self.a, &self.b, None, &self.out, workspace)
    }

    fn check(&self) -> Result<()> {
        self.group.stream().synchronize()?;
        assert!(self.out.to_vec()? == [self.value * self.group.size() as f32; 70 * 70]);
        Ok(())
    }
}

/// Runs two jobs on two threads of each of two ranks. `order` gives the job that a rank queues first, if it has one.
fn run(order: fn(usize) -> Option<usize>) -> Result<()> {
    let settings = Settings::default().with_heap_size(128 << 20).with_log_level(iris::log::LevelFilter::OFF);
    let settings = settings.with_timeout(Duration::from_secs(60));
    let on_rank = |ctx: &Context| {
        let workspace = &MatmulWorkspace::new(ctx)?;
        let mut jobs = [Job::new(ctx, 1.0)?, Job::new(ctx, 2.0)?];
        let first = order(ctx.rank().index());
        jobs.swap(0, first.unwrap_or(0));
        let ([early, late], (queued, has_queued)) = (jobs, mpsc::channel());
        thread::scope(|scope| {
            let other = scope.spawn(move || {
                if first.is_some() {
                    has_queued.recv().unwrap();
                }
                late.queue(workspace).and_then(|()| late.check())
            });
            let outcome = early.queue(workspace);
            // The other thread may not be listening.
            let _ = queued.send(());
            outcome.and_then(|()| early.check()).and(other.join().unwrap())
        })?;
        ctx.barrier()
    };
    iris::run_ranks_with(settings.with_env()?, 2, on_rank).map(drop)
}

#[track_caller]
fn assert_names_the_workspace(error: iris::Error) {
    assert!(error.to_string().contains("other groups' earlier calls on the workspace = 1"), "{error}");
}

#[test]
fn threads_that_keep_one_order_get_their_sums() -> Result<()> {
    run(|_| Some(0))
}

#[test]
fn opposite_orders_are_an_error_that_names_the_workspace() {
    assert_names_the_workspace(run(Some).unwrap_err());
}

#[test]
fn threads_that_race_get_their_sums_or_that_error() {
    for _ in 0..4 {
        run(|_| None).unwrap_or_else(assert_names_the_workspace);
    }
}

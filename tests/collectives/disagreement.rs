//! Ranks that disagree get an error that shows both of their calls, long before the timeout.

use std::sync::Mutex;
use std::time::Duration;

use iris::prelude::*;
use iris::{DeviceKind, Result};

use crate::groups::settings;

const SUM: ReduceOp = ReduceOp::Sum;

struct Fixture<'a> {
    ctx: &'a Context,
    group: Group,
    floats: Buffer<f32>,
    more: Buffer<f32>,
    integers: Buffer<i32>,
    other_group: Group,
}

impl Fixture<'_> {
    fn all_reduce(&self, count: usize, op: ReduceOp) -> Result<()> {
        self.group.all_reduce(&self.floats.slice(..count)?, &self.more.slice(..count)?, op)
    }
}

type Side = fn(&Fixture) -> Result<()>;

/// The last of `ranks` runs the second of `sides`, and the others the first. Every error must contain all of `expected`.
fn check_on(device: Option<DeviceKind>, ranks: usize, sides: [Side; 2], expected: &[&str]) {
    let settings = settings().unwrap();
    let device = settings.device.or(device);
    check_with(settings.with_device(device), ranks, sides, expected);
}

fn check_with(settings: iris::Settings, ranks: usize, sides: [Side; 2], expected: &[&str]) {
    let settings = settings.with_timeout(Duration::from_secs(120));
    let errors = Mutex::new(Vec::new());
    let world = iris::run_ranks_with(settings, ranks, |ctx| {
        let (group, floats, more) = (ctx.world_group()?, ctx.zeros(409_600)?, ctx.zeros(409_600)?);
        let fixture =
            Fixture { ctx, group, floats, more, integers: ctx.zeros(8)?, other_group: ctx.world_group()? };
        // No rank may still be making its fixture when two others disagree.
        let side = sides[usize::from(ctx.rank().index() + 1 == ranks)];
        let outcome = ctx.barrier().and_then(|()| side(&fixture)).and_then(|()| ctx.barrier());
        outcome.inspect_err(|error| errors.lock().unwrap().push(error.to_string()))
    });
    let errors = errors.into_inner().unwrap();
    assert!(world.is_err() && errors.len() == ranks, "{errors:?}");
    for error in errors {
        assert!(error.contains("disagree") && expected.iter().all(|part| error.contains(part)), "{error}");
    }
}

fn check(sides: [Side; 2], expected: &[&str]) {
    check_on(None, 2, sides, expected);
}

#[test]
fn on_the_count() {
    let sides: [Side; 2] = [|f| f.all_reduce(409_600, SUM), |f| f.all_reduce(409_598, SUM)];
    for device in [None, Some(DeviceKind::Reference), "simt32".parse().ok()] {
        check_on(
            device,
            2,
            sides,
            &["rank 0 is in all_reduce::<f32>(409600, Sum", "rank 1 is in all_reduce::<f32>(409598, Sum"],
        );
    }
    check_on(None, 3, sides, &["(409600, ", "rank 2 is in all_reduce::<f32>(409598, "]);
}

#[test]
fn on_a_count_that_picks_another_algorithm_and_grid() {
    for device in [None, Some(DeviceKind::Reference)] {
        check_on(
            device,
            3,
            [|f| f.all_reduce(0, SUM), |f| f.all_reduce(409_600, SUM)],
            &["(0, Sum, OneShot)", "(409600, Sum, TwoShot)"],
        );
    }
}

#[test]
fn on_the_type_reduction_algorithm_or_root() {
    let plain: Side = |f| f.all_reduce(8, SUM);
    check([plain, |f| f.group.all_reduce(&f.integers, &f.integers, SUM)], &["::<f32>(8", "::<i32>(8"]);
    check([plain, |f| f.all_reduce(8, ReduceOp::Max)], &["(8, Sum", "(8, Max"]);
    let ring: Side = |f| f.group.all_reduce_with(&f.floats, &f.more, SUM, Algorithm::Ring);
    check_on(None, 4, [ring, |f| f.all_reduce(409_600, SUM)], &["Ring", "TwoShot"]);
    check(
        [|f| f.group.broadcast(&f.floats, &f.more, f.ctx.rank()); 2],
        &["rank 0 is in broadcast::<f32>(…, root 0)", "rank 1 is in broadcast::<f32>(…, root 1)"],
    );
    check(
        [|f| f.group.reduce(&f.floats, &f.more, SUM, f.ctx.next_rank()); 2],
        &["Sum, root 1)", "Sum, root 0)"],
    );
}

#[test]
fn on_the_operation() {
    let plain: Side = |f| f.all_reduce(8, SUM);
    check(
        [plain, |f| f.group.all_to_all(&f.floats, &f.more)],
        &["all_reduce::", "all_to_all::<f32>(204800)"],
    );
    check([plain, |f| f.group.barrier()], &["all_reduce::", "rank 1 is in group.barrier()"]);
    check([plain, |f| f.group.send(&f.integers, Rank::new(0))], &["all_reduce::", "send::<i32>(8)"]);
    check(
        [|f| f.group.all_to_all(&f.floats, &f.more), |f| f.group.all_to_all(&f.more, &f.more)],
        &["(204800, in place)"],
    );
}

/// `cpu` sends no packets, so this runs on `reference` unless the environment names a device.
#[test]
fn when_one_sends_packets() {
    let small: Side = |f| f.all_reduce(8, SUM);
    let others: [(Side, &str); 7] = [
        (|f| f.all_reduce(7, SUM), "(7, Sum"),
        (|f| f.all_reduce(100, SUM), "(100, Sum"),
        (|f| f.all_reduce(409_600, SUM), "(409600, Sum"),
        (|f| f.group.all_gather(&f.floats.slice(..2)?, &f.more.slice(..6)?), "all_gather::<f32>(2)"),
        (|f| f.group.barrier(), "group.barrier()"),
        (|f| meet::launch(f.ctx, 1, &f.group), "members.barrier()"),
        (|f| f.group.send(&f.integers, Rank::new(0)), "send::<i32>(8)"),
    ];
    for (other, call) in others {
        check_on(Some(DeviceKind::Reference), 3, [small, other], &["all_reduce::<f32>(8, Sum", call]);
    }
}

/// With foreign buffers neither rank is direct, but only one would send packets.
#[test]
fn on_a_protocol_that_rules_out_packets() {
    let settings = settings().unwrap();
    let device = settings.device.filter(|device| device.is_gpu()).unwrap_or(DeviceKind::Reference);
    let world = iris::run_ranks_with(settings.with_device(device), 2, |ctx| {
        let (mut group, data) = (ctx.world_group()?, ctx.zeros::<f32>(2)?);
        // SAFETY: the buffer outlives the barrier below.
        let foreign = unsafe { ctx.foreign(data.as_ptr(), 2) };
        group.set_protocol([None, Some(Protocol::Direct)][ctx.rank().index()]);
        group.all_to_all(&foreign, &foreign)?;
        ctx.barrier()
    });
    let error = world.unwrap_err().to_string();
    assert!(error.contains("(1, in place), ranks 0 and 1 have set different protocols"), "{error}");
}

#[test]
fn on_the_two_ends_of_a_transfer() {
    let send: Side = |f| f.group.send(&f.floats, f.ctx.next_rank());
    check([send; 2], &["rank 0 is in send::<f32>(409600)", "rank 1 is in send::<f32>(409600)"]);
    check(
        [send, |f| f.group.receive(&f.more.slice(..5)?, Rank::new(0))],
        &["send::<f32>(409600)", "receive::<f32>(5)"],
    );
    check(
        [
            |f| f.group.all_to_all_v(&f.floats, &[1, 7], &f.more, &[1, 2]),
            |f| f.group.all_to_all_v(&f.floats, &[2, 3], &f.more, &[6, 3]),
        ],
        &["rank 0 is in all_to_all_v::<f32>(sending 7)", "rank 1 is in all_to_all_v::<f32>(receiving 6)"],
    );
}

#[test]
fn on_the_protocol() {
    let error = iris::run_ranks_with(settings().unwrap(), 2, |ctx| {
        let (mut group, data) = (ctx.world_group()?, ctx.zeros::<f32>(2)?);
        group.set_protocol([None, Some(Protocol::Direct)][ctx.rank().index()]);
        group.broadcast(&data, &data, Rank::new(1))?;
        ctx.barrier()
    });
    let error = error.unwrap_err().to_string();
    assert!(error.contains("in broadcast::<f32>(2), ranks 0 and 1 have set different protocols"), "{error}");
}

#[test]
fn with_no_later_call_that_waits() {
    let world = iris::run_ranks_with(settings().unwrap(), 2, |ctx| {
        let (group, data) = (ctx.world_group()?, ctx.zeros::<f32>(9)?.slice(ctx.rank().index()..)?);
        group.all_reduce(&data, &data, SUM)
    });
    let error = world.unwrap_err().to_string();
    assert!(error.contains("rank 0 is in all_reduce::<f32>(9, Sum"), "{error}");
}

#[iris_kernel]
fn meet(members: Members) {
    members.barrier();
}

#[test]
fn on_the_grid_of_a_kernel_barrier() {
    // On `cpu` a grid of two needs two threads, however few cores there are.
    check_with(
        settings().unwrap().with_threads(std::num::NonZeroUsize::new(2)),
        2,
        [|f| meet::launch(f.ctx, 1 + f.ctx.rank().index(), &f.group); 2],
        &["rank 0 is in members.barrier() on a grid of 1", "rank 1 is in members.barrier() on a grid of 2"],
    );
}

#[test]
fn in_a_circle() {
    check_on(
        None,
        3,
        [|f| f.group.send(&f.integers, f.ctx.next_rank()); 2],
        &["rank 0 is in send::<i32>(8) and needs rank 1", "rank 2 is in send::<i32>(8) and needs rank 0"],
    );
    check(
        [|f| f.all_reduce(8, SUM), |f| f.other_group.barrier()],
        &["rank 0 is in all_reduce::<f32>(8, Sum", "rank 1 is in group.barrier()"],
    );
    // The host can see a kernel's barrier only in host memory, so `IRIS_DEVICE` must not move this case to a GPU.
    let settings = settings().unwrap();
    let device = settings.device.filter(|device| !device.is_gpu()).unwrap_or(DeviceKind::Cpu);
    check_with(
        settings.with_device(device),
        2,
        [|f| meet::launch(f.ctx, 1, &f.group), |f| f.ctx.barrier()],
        &["rank 0 is in members.barrier()", "rank 1 is in barrier()"],
    );
}

#[test]
fn on_the_numbers_of_an_operation_of_their_own() {
    check(
        [
            |f| f.group.agree::<f16>("project", &[("m", 8), ("n", 16)]),
            |f| f.group.agree::<f16>("project", &[("m", 8), ("n", 32)]),
        ],
        &["rank 0 is in project(n = 16)", "rank 1 is in project(n = 32)"],
    );
    check(
        [|f| f.group.agree::<f16>("project", &[]), |f| f.group.agree::<f32>("embed", &[])],
        &["project::<f16>(…)", "embed::<f32>(…)"],
    );
    check(
        [
            |f| f.group.agree::<f16>("project", &[("scale", 1_f64.to_bits() as usize)]),
            |f| f.group.agree::<f16>("project", &[("scale", 2_f64.to_bits() as usize)]),
        ],
        &["rank 0 is in project(scale = a large number", "rank 1 is in project(scale = a large number"],
    );
}

#[test]
fn when_one_is_on_the_host() {
    let plain: Side = |f| f.all_reduce(8, SUM);
    check([|f| f.ctx.barrier(), plain], &["rank 0 is in barrier()", "rank 1 is in all_reduce::<f32>(8, Sum"]);
    check(
        [plain, |f| f.ctx.zeros::<u8>(3).map(drop)],
        &["rank 0 is in all_reduce::", "rank 1 is in zeros::<u8>(3)"],
    );
    check(
        [|f| f.group.receive(&f.integers, Rank::new(1)), |f| f.ctx.barrier()],
        &["receive::<i32>(8)", "barrier()"],
    );
}

#[iris::test(ranks = 3)]
fn a_rank_outside_a_slow_group_may_wait_on_the_host(ctx: &Context) -> Result<()> {
    let (world, pair) = (ctx.world_group()?, ctx.group(&[Rank::new(0), Rank::new(1)])?);
    let data = ctx.ones::<i32>(1)?;
    world.all_reduce(&data, &data, SUM)?;
    if let Some(pair) = pair {
        // Long enough for the third rank, in its barrier, to look at the others' calls.
        std::thread::sleep(Duration::from_millis(700) * pair.index() as u32);
        pair.all_reduce(&data, &data, SUM)?;
        assert_eq!(data.to_vec()?, [2 * ctx.world_size() as i32]);
    }
    ctx.barrier()
}

/// A delay in which the deadlock detector has time to report.
const LONG: Duration = Duration::from_millis(900);

#[iris::test(ranks = 2)]
fn a_side_stream_has_no_order_with_the_hosts_calls(ctx: &Context) -> Result<()> {
    let (mut group, data) = (ctx.world_group()?, ctx.ones::<i32>(1)?);
    group.set_stream(&ctx.new_stream()?)?;
    if ctx.rank().index() == 0 {
        group.all_reduce(&data, &data, SUM)?;
        std::thread::sleep(LONG);
        ctx.all_gather(())?;
    } else {
        ctx.all_gather(())?;
        group.all_reduce(&data, &data, SUM)?;
    }
    group.stream().synchronize()?;
    assert_eq!(data.to_vec()?, [ctx.world_size() as i32]);
    ctx.barrier()
}

#[iris::test(ranks = 2)]
fn another_thread_may_make_a_call_late(ctx: &Context) -> Result<()> {
    let (mut group, data) = (ctx.world_group()?, &ctx.ones::<i32>(1)?);
    if ctx.rank().index() == 0 {
        group.all_reduce(data, data, SUM)?;
        ctx.all_gather(())?;
    } else {
        group.set_stream(&ctx.new_stream()?)?;
        std::thread::scope(|scope| {
            let late = scope.spawn(move || {
                std::thread::sleep(LONG);
                group.all_reduce(data, data, SUM)
            });
            ctx.all_gather(()).and(late.join().unwrap())
        })?;
    }
    ctx.barrier()?;
    assert_eq!(data.to_vec()?, [ctx.world_size() as i32]);
    Ok(())
}

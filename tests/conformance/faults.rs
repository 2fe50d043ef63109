//! Where Rust would panic, a kernel faults, and the error names the kernel, the line and the values.

use iris::Result;
use iris::prelude::*;

/// Defines a test that a one-line kernel faults with the given message. `data` holds 0, 1, 2, 3.
macro_rules! faults {
    ($($name:ident($data:ident, $signals:ident) $body:block => $cause:expr;)*) => {$(
        mod $name {
            use super::*;

            #[iris_kernel]
            #[allow(unused_variables)]
            fn faulty($data: Symmetric<i32>, $signals: Signals) $body

            #[iris::test(ranks = [1], devices = all, timeout = "300ms")]
            fn is_reported(ctx: &Context) -> Result<()> {
                let (data, signals) = (ctx.arange::<i32>(4)?, ctx.signals(2)?);
                let error = faulty::launch(ctx, 1, &data, &signals).and_then(|()| ctx.synchronize()).unwrap_err();
                let place = format!("{}:{}", file!(), line_of(stringify!($name)));
                for part in ["`faulty`", &place, $cause] {
                    assert!(error.to_string().contains(part), "{part} is not in: {error}");
                }
                assert_eq!(ctx.synchronize().unwrap_err().to_string(), error.to_string(), "a fault is sticky");
                Ok(())
            }
        }
    )*};
}

fn line_of(case: &str) -> usize {
    let start = format!("    {case}(");
    include_str!("faults.rs").lines().position(|line| line.starts_with(&start)).unwrap() + 1
}

faults! {
    element(data, signals) { data[0] = data[data[3] as usize + 4]; } => "index 7 is out of range for a view of length 4";
    gathered(data, signals) { store(data.tile(0), gather(data, iota::<u32, 2>() * 900_000_000)); } => "index 900000000 is out";
    negative(data, signals) { store(data.tile(0), gather(data, iota::<i32, 2>() - 1)); } => "index -1 is out";
    unsigned(data, signals) { scatter(data, !iota::<u64, 1>(), 5); } => "index 18446744073709551615 is out";
    scattered(data, signals) { scatter(data, iota::<i64, 2>() << 40, 5); } => "index 1099511627776 is out";
    updated(data, signals) { atomic(data.indexed(iota::<u8, 5>())).fetch_add(1); } => "index 4 is out";
    sliced(data, signals) { data.slice(2..9)[0] = 1; } => "a slice ending at 9 does not fit a view of length 4";
    reshaped(data, signals) { data.matrix(1 << 32, 1 << 32)[(5, 5)] = 1; } => "does not fit a view of length 4";
    before_start(data, signals) { store(data.tile(0), load(data.tile::<4>(program_id().wrapping_sub(1)))); } => "a tile starts at -1, before its view";
    above_first_row(data, signals) { store(data.matrix(2, 2).tile::<4, 2>(-data[3] as usize, 0), 1); } => "a tile starts at -3";
    left_of_first_column(data, signals) { store(data.matrix(2, 2).tile::<2, 2>(0, usize::MAX), 1); } => "a tile starts at -1";
    peer(data, signals) { put(data.tile::<4>(0), data.tile(0), Rank::new(256)); } => "rank 256 is out of range for a world of 1";
    slot(data, signals) { signal_add(signals.at(2), 1, rank()); } => "signal slot 2 is out of range for 2 slots";
    overrun(data, signals) { put(data.tile::<8>(0), data.tile(1), rank()); } => "has 4 elements but the destination has room for 3";
    masked_overrun(data, signals) { copy(data.tile(0).mask(iota::<u8, 4>().gt(1)), data.tile(1)); } => "room for 3";
    quotient(data, signals) { data[1] /= data[0]; } => "division by zero";
    lane_remainder(data, signals) { store(data.tile(0), 7 % load(data.tile::<4>(0))); } => "division by zero";
    tile_by_scalar(data, signals) { store(data.tile(0), iota::<i32, 4>() / data[0]); } => "division by zero";
    comptime_divisor(data, signals) { data[0] = 1 / comptime!(0); } => "division by zero";
    least_by_minus_one(data, signals) { data[0] = i32::MIN / -data[1]; } => "overflows";
    zero_step(data, signals) { for i in (0..4).step_by(data[0] as usize) { data[i] = 0; } } => "a step of zero";
    assertion(data, signals) { assert!(data[2] < 2); } => "`assert!(data[2] < 2)` failed";
    lane_assertion(data, signals) { assert!(load(data.tile::<8>(0)).lt(3), "a \"{{quoted}}\" text"); } => "a \"{quoted}\" text";
    panicking(data, signals) { data[0] = if data[1] == 1 { panic!("gave up") } else { 0 }; } => "gave up";
    deadline(data, signals) { wait(signals.at(1), 3); } => "timed out";
    late_lane(data, signals) { watch_all(data.tile::<8>(0), Until::Holds(Comparison::Lt), 3 - iota::<i32, 8>() / 3, Acquire); } => "compared with 2 and last saw 3";
    no_lane(data, signals) { watch_any(data.tile::<8>(1), Until::Bits(4), 4, Relaxed); } => "compared with 4 and last saw 1";
}

#[iris_kernel]
fn guarded(data: View<i32>, #[comptime] divisor: i32) {
    if data[0] != 0 {
        data[0] = 10 / divisor;
        panic!();
    }
    assert!(load(data.tile::<8>(0)).lt(4));
    data[1] = 9;
}

#[iris::test(ranks = [1], devices = all)]
fn code_that_is_not_reached_does_not_fault(ctx: &Context) -> Result<()> {
    let data = ctx.arange::<i32>(4)?;
    guarded::launch(ctx, 1, &data, 0)?;
    assert_eq!(data.to_vec()?, [0, 9, 2, 3]);
    Ok(())
}

#[iris::test(ranks = [1])]
fn a_grid_past_the_limit_is_refused_with_the_limit(ctx: &Context) -> Result<()> {
    let data = ctx.arange::<i32>(4)?;
    for (grid, limit) in [(Grid::from(1 << 32), "2147483647"), (Grid::from([1, 65_536]), "65535")] {
        let error = guarded::launch(ctx, grid, &data, 1).unwrap_err();
        assert!(error.to_string().contains(limit), "{error}");
    }
    guarded::launch(ctx, [0, 5], &data, 1)?;
    assert_eq!(data.to_vec()?, [0, 1, 2, 3], "an empty grid does nothing");
    Ok(())
}

#[iris_kernel]
fn overflow(data: View<u8>) {
    data[0] += 1;
}

#[iris::test(ranks = [1], devices = all)]
fn overflow_wraps_but_a_debug_reference_reports_it(ctx: &Context) -> Result<()> {
    let data = ctx.full(1, u8::MAX)?;
    let outcome = overflow::launch(ctx, 1, &data).and_then(|()| data.to_vec());
    if cfg!(debug_assertions) && ctx.device() == iris::DeviceKind::Reference {
        assert!(outcome.unwrap_err().to_string().contains("attempt to add with overflow"));
    } else {
        assert_eq!(outcome?, [0]);
    }
    Ok(())
}

mod queued_launches {
    use std::time::Duration;

    use super::*;

    const START: usize = 0;
    const ARRIVED: usize = 1;

    #[iris_kernel]
    fn fault_when_told(data: View<i32>, signals: Signals) {
        wait(signals.at(START), 1);
        data[9] = 0;
    }

    #[iris_kernel]
    fn announce(signals: Signals) {
        signal_add(signals.at(ARRIVED), 1, next_rank());
    }

    #[iris_kernel]
    fn send(data: Symmetric<i32>, signals: Signals) {
        put_signal(data.tile::<1024>(0), data.tile(0), signals.at(ARRIVED), next_rank());
    }

    #[iris_kernel]
    fn start_and_receive(signals: Signals) {
        signal_add(signals.at(START), 1, next_rank());
        wait(signals.at(ARRIVED), 1);
    }

    /// Rank 0 queues signals behind a kernel that will fault: on its stream, and on one that waits for it.
    #[iris::test(ranks = [2], devices = all)]
    fn do_not_signal_after_a_fault(ctx: &Context) -> Result<()> {
        let (data, signals) = (ctx.zeros::<i32>(4)?, ctx.signals(2)?);
        let (first, second) = (ctx.new_stream()?, ctx.new_stream()?);
        for kernel in
            [fault_when_told::kernel(), announce::kernel(), send::kernel(), start_and_receive::kernel()]
        {
            first.prepare(kernel?)?;
        }
        ctx.barrier()?;
        let is_sender = ctx.rank().index() == 0;
        if is_sender {
            fault_when_told::launch(&first, 1, &data, &signals)?;
            second.wait(&first.record()?)?;
            announce::launch(&first, 1, &signals)?;
            send::launch(&second, 1, &data, &signals)?;
        }
        // This waits for no stream. The sender may already have faulted when it returns.
        let outcome = ctx.all_gather(()).and_then(|_| {
            if is_sender {
                // Reporting the fault at once would end the receiver's wait before a wrong signal could.
                std::thread::sleep(Duration::from_millis(200));
            } else {
                start_and_receive::launch(&first, 1, &signals)?;
            }
            first.synchronize()
        });
        let error = outcome.expect_err("the receiver took a signal that was queued behind the fault");
        assert!(error.to_string().contains("index 9 is out of range"), "{error}");
        Ok(())
    }
}

mod releases {
    use super::*;

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    enum Mistake {
        Index,
        Division,
        Assertion,
        Overrun,
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    enum Announcement {
        Signal,
        Store,
        Fence,
        Packet,
    }

    /// Only the last lane of a large tile faults, so on a GPU one thread faults and another releases.
    #[iris_kernel]
    fn send(
        data: Symmetric<i32>,
        flag: Symmetric<u64>,
        signals: Signals,
        #[comptime] case: (Mistake, Announcement),
    ) {
        let (lanes, theirs) = (iota::<i32, 1024>(), data.on(next_rank()).tile::<1024>(0));
        match case.0 {
            Mistake::Index => store(theirs, gather(data, lanes + 1)),
            Mistake::Division => store(theirs, 5 / (lanes - 1023)),
            Mistake::Assertion => assert!(lanes.lt(1023)),
            Mistake::Overrun => put(data.tile::<1024>(0), data.tile(1), next_rank()),
        }
        let (packet, flag) = (flag.on(next_rank()).tile::<1>(0), atomic(flag.on(next_rank()).at(0)));
        match case.1 {
            Announcement::Signal => signal_add(signals.at(0), 1, next_rank()),
            Announcement::Store => flag.store(1),
            Announcement::Fence => {
                fence(Release, Scope::System);
                flag.ordering(Relaxed).store(1);
            }
            Announcement::Packet => store_packets(packet, 0, 1),
        }
    }

    #[iris_kernel]
    fn receive(flag: Symmetric<u64>, signals: Signals, #[comptime] announcement: Announcement) {
        match announcement {
            Announcement::Signal => wait(signals.at(0), 1),
            Announcement::Packet => _ = watch_packets(flag.tile::<1>(0), 1),
            _ => _ = watch(flag.at(0), Comparison::Eq, 1),
        }
    }

    fn check(ctx: &Context, case: (Mistake, Announcement)) -> Result<()> {
        let (data, flag, signals) = (ctx.zeros::<i32>(1024)?, ctx.zeros::<u64>(1)?, ctx.signals(1)?);
        ctx.default_stream().prepare(send::kernel(case)?)?;
        ctx.default_stream().prepare(receive::kernel(case.1)?)?;
        // The sender may already have faulted when a peer's barrier returns.
        let outcome = ctx.barrier().and_then(|()| {
            if ctx.rank().index() == 0 {
                send::launch(ctx, 1, &data, &flag, &signals, case)?;
                // Reporting the fault at once would end the receiver's wait before a wrong release could.
                std::thread::sleep(std::time::Duration::from_millis(100));
            } else {
                receive::launch(ctx, 1, &flag, &signals, case.1)?;
            }
            ctx.synchronize()
        });
        let error = outcome.expect_err("the receiver was told that the data is ready");
        assert!(error.to_string().contains("`send` faulted"), "{error}");
        Ok(())
    }

    macro_rules! withheld {
        ($($name:ident: $mistake:ident, $announcement:ident;)*) => {$(
            #[iris::test(ranks = [2], devices = all)]
            fn $name(ctx: &Context) -> Result<()> {
                check(ctx, (Mistake::$mistake, Announcement::$announcement))
            }
        )*};
    }

    withheld! {
        no_signal_follows_a_bad_index: Index, Signal;
        no_signal_follows_an_overrun: Overrun, Signal;
        no_flag_follows_a_division_by_zero: Division, Store;
        no_fence_follows_a_failed_assertion: Assertion, Fence;
        no_packet_follows_a_bad_index: Index, Packet;
    }
}

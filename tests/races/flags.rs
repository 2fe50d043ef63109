//! Flags made of atomic operations, with their orderings, scopes and fences.

use iris::lang::markers::{LoadOrdering, StoreOrdering};
use iris::prelude::*;

use crate::trial::{Trial, check};

/// Rank 0 sends rank 1 a value and raises its flag. A fence at `Scope::Program` does nothing.
#[iris_kernel]
fn pass<Store: StoreOrdering + Default, Load: LoadOrdering + Default>(
    data: Symmetric<u32>,
    flag: Symmetric<u32>,
    #[comptime] scope: Scope,
    #[comptime] fences: [Scope; 2],
) {
    let (storing, loading) = (comptime!(Store::default()), comptime!(Load::default()));
    let flag = atomic(flag.on(Rank::new(1)).at(0)).scope(scope);
    if rank().index() == 0 {
        data.on(next_rank())[0] = 7; // @data
        fence(Release, comptime!(fences[0]));
        flag.ordering(storing).store(1); // @raise
    } else {
        while flag.ordering(loading).load() == 0 {} // @spin
        fence(Acquire, comptime!(fences[1]));
        assert!(data[0] == 7); // @use
    }
}

const NO_FENCES: [Scope; 2] = [Scope::Program; 2];

fn run<Store, Load>(t: &Trial, scope: Scope, fences: [Scope; 2]) -> iris::Result<()>
where
    Store: StoreOrdering + Default + 'static,
    Load: LoadOrdering + Default + 'static,
{
    let (data, flag) = (t.zeros::<u32>(1)?, t.zeros::<u32>(1)?);
    t.stagger();
    pass::launch::<Store, Load>(&**t, 1, &data, &flag, scope, fences)
}

#[test]
fn a_flag_is_written_relaxed() {
    let remedy = "it is written `Relaxed` at <raise>, and read `Acquire` at <spin>";
    check(2, &["at <data>", "at <use>", remedy], |t| match t.is_mended {
        true => run::<Release, Acquire>(t, Scope::System, NO_FENCES),
        false => run::<Relaxed, Acquire>(t, Scope::System, NO_FENCES),
    });
}

#[test]
fn a_flag_is_read_relaxed() {
    check(2, &["it is written `Release` at <raise>, and read `Relaxed` at <spin>"], |t| {
        let fence = if t.is_mended { Scope::System } else { Scope::Program };
        run::<Release, Relaxed>(t, Scope::System, [Scope::Program, fence])
    });
}

#[test]
fn a_releasing_fence_must_reach_the_reader() {
    check(2, &["at <data>", "use fences at `Scope::System`"], |t| {
        let fence = if t.is_mended { Scope::System } else { Scope::Device };
        run::<Relaxed, Relaxed>(t, Scope::System, [fence, Scope::System])
    });
}

#[test]
fn an_acquiring_fence_must_reach_the_writer() {
    check(2, &["at <data>", "use fences at `Scope::System`"], |t| {
        let fence = if t.is_mended { Scope::System } else { Scope::Device };
        run::<Relaxed, Relaxed>(t, Scope::System, [Scope::System, fence])
    });
}

#[test]
fn a_flag_between_ranks_has_device_scope() {
    let expected = [
        "written atomically by rank 0, program 0, at <raise>",
        "read atomically by rank 1, program 0, at <spin>",
        "`Scope::Device` does not reach between ranks. Give both operations `Scope::System`",
    ];
    check(2, &expected, |t| {
        run::<Release, Acquire>(t, if t.is_mended { Scope::System } else { Scope::Device }, NO_FENCES)
    });
}

#[iris_kernel]
fn raise_plainly(flag: Symmetric<u32>, is_atomic: bool) {
    if rank().index() == 1 {
        watch(flag.at(0), Comparison::Eq, 1); // @watch
    } else if is_atomic {
        atomic(flag.on(next_rank()).at(0)).store(1);
    } else {
        flag.on(next_rank())[0] = 1; // @plain
    }
}

#[test]
fn a_flag_is_raised_by_a_plain_store() {
    check(
        2,
        &["written by rank 0, program 0, at <plain>", "read atomically by rank 1, program 0, at <watch>"],
        |t| {
            let flag = t.zeros::<u32>(1)?;
            t.stagger();
            raise_plainly::launch(&**t, 1, &flag, t.is_mended)
        },
    );
}

#[iris_kernel]
fn send_round(inbox: Symmetric<u32>, flag: Symmetric<u32>, round: u32, awaited: u32) {
    if rank().index() == 0 {
        inbox.on(next_rank())[0] = round;
        atomic(flag.on(next_rank()).at(0)).store(round);
    } else {
        watch(flag.at(0), Comparison::Ge, awaited);
        inbox[1] = inbox[0]; // @stale
    }
}

/// When the receiver is late, the flag has been raised again before it looks.
#[test]
fn a_flag_left_from_the_last_round_is_not_saved_by_luck() {
    check(2, &["read by rank 1, program 0, at <stale>"], |t| {
        let (inbox, flag) = (t.zeros::<u32>(2)?, t.zeros::<u32>(1)?);
        for round in 1..=2 {
            t.stagger();
            send_round::launch(&**t, 1, &inbox, &flag, round, if t.is_mended { round } else { 1 })?;
            t.barrier()?;
        }
        Ok(())
    });
}

#[iris_kernel]
fn spin_on_rounds(inbox: Symmetric<u32>, flag: Symmetric<u32>, awaited: u32) {
    if rank().index() == 0 {
        for round in 1..=2 {
            inbox.on(next_rank())[round as usize] = round;
            atomic(flag.on(next_rank()).at(0)).store(round);
        }
    } else {
        while atomic(flag.at(0)).load() < awaited {}
        inbox[0] = inbox[2]; // @too soon
    }
}

#[test]
fn a_spin_for_too_low_a_value_is_not_saved_by_luck() {
    check(2, &["element 2 of", "read by rank 1, program 0, at <too soon>"], |t| {
        let (inbox, flag) = (t.zeros::<u32>(3)?, t.zeros::<u32>(1)?);
        t.stagger();
        spin_on_rounds::launch(&**t, 1, &inbox, &flag, if t.is_mended { 2_u32 } else { 1 })
    });
}

#[iris_kernel]
fn drain_queue(items: Symmetric<u32>, head: Symmetric<u32>, overshoot: usize) {
    let mut done = 0;
    while done < 40 {
        if rank().index() == 0 {
            items.on(next_rank())[done] = 1;
            done += 1;
            atomic(head.on(next_rank()).at(0)).store(done as u32);
        } else {
            let ready = watch(head.at(0), Comparison::Gt, done as u32) as usize;
            for item in done..(ready + overshoot).min(40) {
                items[40] += items[item]; // @item
            }
            done = ready;
        }
    }
}

#[test]
fn a_program_may_read_as_much_as_its_watch_saw() {
    check(2, &["read by rank 1, program 0, at <item>"], |t| {
        let (items, head) = (t.zeros::<u32>(41)?, t.zeros::<u32>(1)?);
        t.stagger();
        drain_queue::launch(&**t, 1, &items, &head, usize::from(!t.is_mended))?;
        // With the race the sum has no defined value, and only the peer may have been told yet.
        let sum = items.to_vec()?[40];
        assert!(!t.is_mended || sum == if t.is(1) { 40 } else { 0 }, "{sum}");
        Ok(())
    });
}

#[iris_kernel]
fn count_under_lock<Unlock: StoreOrdering + Default>(lock: Symmetric<u32>, count: Symmetric<u32>) {
    let (lock, count) = (lock.on(Rank::new(0)).at(0), count.on(Rank::new(0)));
    while atomic(lock).compare_exchange(0, 1) != 0 {
        watch(lock, Comparison::Eq, 0);
    }
    count[0] += 1; // @locked
    atomic(lock).ordering(comptime!(Unlock::default())).store(0); // @unlock
}

#[test]
fn a_lock_is_given_up_with_no_release() {
    check(2, &["at <locked>", "written `Relaxed` at <unlock>"], |t| {
        let (lock, count) = (t.zeros::<u32>(1)?, t.zeros::<u32>(1)?);
        t.stagger();
        match t.is_mended {
            true => count_under_lock::launch::<Release>(&**t, 3, &lock, &count),
            false => count_under_lock::launch::<Relaxed>(&**t, 3, &lock, &count),
        }
    });
}

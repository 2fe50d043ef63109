//! Faults are recorded once, and no wait is endless.

use std::sync::atomic::Ordering::{Relaxed, Release};

use iris_compiler::CpuLevel;
use iris_compiler::host::Backoff;
use iris_compiler::ir::*;

use crate::harness::{Runner, at, at_every_level, kernel};

#[test]
fn a_check_ends_its_own_program_and_the_first_fault_stays() {
    let kernel = kernel(|k, [out], [limit]| {
        let program = k.program(0);
        let odd = k.with(BinaryOp::And, program, 1);
        let (failed, fault) = (k.cast(odd, Scalar::Bool), k.fault(Cause::IndexOutOfRange, [program, limit]));
        k.effect(Op::Check { failed, fault });
        let place = k.offset(out, Scalar::U64, program);
        k.store(place, None, limit);
    });
    for runner in at_every_level(&kernel) {
        let mut out = [0u64; 5];
        runner.run_line(&[at(&mut out), 8], 5);
        assert_eq!((out, runner.fault()), ([8, 0, 8, 0, 8], Some((0, [1, 8]))));
        assert_eq!(runner.status.kernel.load(Relaxed), kernel.fingerprint());
    }
}

#[test]
fn reports_give_the_first_live_lane_of_the_first_instruction_and_carry_on() {
    let shape = Shape::line(100);
    let kernel = kernel(|k, [out], [n, first_limit, second_limit]| {
        let (lanes, column) = (k.line(100, n), k.iota(Axis::Cols, Scalar::U64, shape));
        for (cause, limit) in [(Cause::IndexOutOfRange, first_limit), (Cause::Overrun, second_limit)] {
            let (failed, fault) = (k.compare(Comparison::Ge, column, limit), k.fault(cause, [column, limit]));
            k.effect(Op::Report { failed, lanes: Some((shape, lanes.live)), fault });
        }
        k.store(out, lanes, n);
    });
    for (limits, fault) in [([91, 91], None), ([91, 90], Some((1, [90, 90]))), ([70, 3], Some((0, [70, 70])))]
    {
        for runner in at_every_level(&kernel) {
            let mut out = [0u64; 91];
            runner.run(&[at(&mut out), 91, limits[0], limits[1]]);
            assert_eq!((out, runner.fault()), ([91; 91], fault));
        }
    }
}

/// Each program waits for the word to reach `wanted`, then counts itself.
fn waiter() -> Runner {
    let kernel = kernel(|k, [word, base], [wanted]| {
        k.wait(word, wanted);
        let one = k.number(1);
        k.atomic(Access { element: Scalar::U64, base, lanes: None }, AtomicOp::Add(one), Ordering::Relaxed);
    });
    Runner::new(&kernel, CpuLevel::Host)
}

#[test]
fn a_deadline_is_paid_once_for_the_whole_call() {
    let (mut runner, mut count) = (waiter(), [0u64]);
    runner.environment.timeout_ns = 20_000_000;
    runner.run_line(&[at(&mut [4u64]), at(&mut count), 5], i32::MAX as usize);
    assert_eq!((count, runner.fault()), ([0], Some((0, [4, 5]))));

    // The fault is sticky, so later calls do not wait for the deadline either.
    runner.environment.timeout_ns = u64::MAX;
    runner.run(&[at(&mut [0u64]), at(&mut count), 1]);
    assert_eq!((count, runner.fault()), ([0], Some((0, [4, 5]))));
}

#[test]
fn an_abort_cuts_short_only_a_wait_that_is_not_over() {
    let (mut runner, mut count) = (waiter(), [0u64]);
    runner.environment.timeout_ns = u64::MAX;
    runner.status.abort.store(1, Release);
    runner.run_line(&[at(&mut [5u64]), at(&mut count), 5], 3);
    assert_eq!((count, runner.fault()), ([3], None));
    runner.run(&[at(&mut [5u64]), at(&mut count), 6]);
    assert_eq!((count, runner.fault()), ([3], Some((0, [5, 6]))));
}

#[test]
fn the_hosts_wait_polls_once_more_before_it_gives_up() {
    let runner = waiter();
    let mut polls = 0;
    let mut wait = |done_at| {
        polls = 0;
        let poll = || (polls += 1, polls == done_at).1;
        // SAFETY: the runner keeps the status alive.
        let is_done = unsafe { Backoff::new(true).wait_until(&runner.environment, poll) };
        (is_done, polls)
    };
    assert_eq!(wait(500), (true, 500));
    runner.status.abort.store(1, Release);
    let (is_done, last) = wait(0);
    assert_eq!((is_done, wait(last)), (false, (true, last)));
}

//! `mbarrier`: its phases, and each use that the ISA leaves undefined.

use crate::harness::{check, check_fault, check_one, global_word};

/// Runs `instructions` once a barrier at `tile` expects `count` arrivals.
fn with_barrier(count: u32, instructions: &str) -> String {
    format!(
        "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [tile], {count}; bar.sync 0; {instructions}"
    )
}

const ARRIVE: &str = "mbarrier.arrive.shared.b64 %x0, [tile];";

/// Waits for the phase of the thread's latest arrival.
const WAIT: &str = "{ wait: mbarrier.try_wait.shared.b64 %p1, [tile], %x0; @!%p1 bra wait; }";

/// Gives whether the phase of this parity is over.
fn is_over(parity: u32) -> String {
    format!("mbarrier.test_wait.parity.shared.b64 %p1, [tile], {parity}; selp.u32 %d, 1, 0, %p1;")
}

#[test]
fn a_phase_is_over_at_its_last_arrival() {
    check_one(&with_barrier(2, &is_over(1)), 1);
    check_one(&with_barrier(2, &format!("{ARRIVE} {}", is_over(0))), 0);
    check_one(&with_barrier(2, &format!("{ARRIVE} {ARRIVE} {}", is_over(0))), 1);
    check_one(&with_barrier(2, &format!("{ARRIVE} {ARRIVE} {}", is_over(1))), 0);
    check_one(&with_barrier(5, &format!("mbarrier.arrive.shared.b64 _, [tile], 5; {}", is_over(0))), 1);
}

#[test]
fn a_phase_also_waits_for_its_bytes_in_any_order() {
    let (expect, complete) =
        ("mbarrier.expect_tx.shared.b64 [tile], 32;", "mbarrier.complete_tx.shared.b64 [tile], 16;");
    let both = "mbarrier.arrive.expect_tx.shared.b64 _, [tile], 32;";
    for (instructions, is_complete) in [
        (format!("{expect} {ARRIVE} {complete}"), 0),
        (format!("{expect} {ARRIVE} {complete} {complete}"), 1),
        (format!("{expect} {complete} {complete}"), 0),
        (format!("{complete} {both} {complete}"), 1),
    ] {
        check_one(&with_barrier(1, &format!("{instructions} {}", is_over(0))), is_complete);
    }
}

#[test]
fn a_time_limit_is_not_taken_for_the_phase() {
    for (parity, limit) in [(0, 1), (1, 1000)] {
        let wait = format!("mbarrier.try_wait.parity.shared.b64 %p1, [tile], {parity}, {limit};");
        check_one(&with_barrier(1, &format!("{wait} selp.u32 %d, 1, 0, %p1;")), parity);
    }
}

#[test]
fn later_phases_do_not_expect_a_thread_that_has_dropped_out() {
    let instructions = format!(
        "setp.ge.u32 %p0, %t, 7;
         @%p0 mbarrier.arrive_drop.shared.b64 _, [tile];
         @%p0 exit;
         {ARRIVE} {WAIT} {ARRIVE} {WAIT} {ARRIVE} {WAIT}
         mov.u32 %d, 1;"
    );
    check(40, &with_barrier(40, &instructions), |t| (t < 7).into());
}

#[test]
fn a_phase_waits_for_the_copies_that_it_tracks() {
    let copy = |arrive: &str| {
        format!(
            "mad.lo.u32 %r0, %t, 4, %tile;
             mad.wide.u32 %x1, %t, 4, %global;
             cp.async.ca.shared.global [%r0+16], [%x1], 4;
             {arrive} {ARRIVE} {WAIT}
             sub.u32 %r0, 39, %t;
             mad.lo.u32 %r0, %r0, 4, %tile;
             ld.shared.u32 %d, [%r0+16];"
        )
    };
    let reversed = |t| global_word(4 * (39 - t));
    check(40, &with_barrier(40, &copy("cp.async.mbarrier.arrive.shared.b64 [tile];")), reversed);
    check(40, &with_barrier(80, &copy("cp.async.mbarrier.arrive.noinc.shared.b64 [tile];")), reversed);
    check(40, &with_barrier(40, &copy("")), |_| u32::MAX);
}

#[test]
fn an_invalidated_barrier_can_start_again() {
    let again = "mbarrier.inval.shared.b64 [tile]; mbarrier.init.shared.b64 [tile], 1;";
    check_one(&with_barrier(9, &format!("{again} {ARRIVE} {}", is_over(0))), 1);
}

#[test]
fn undefined_uses_are_faults() {
    let invalidate = "mbarrier.inval.shared.b64 [tile];";
    let stale = format!("{ARRIVE} {WAIT} mbarrier.arrive.shared.b64 _, [tile]; {WAIT}");
    for (instructions, problem) in [
        (&*format!("{invalidate} {ARRIVE}"), "not initialised"),
        (&format!("{invalidate} {invalidate}"), "not initialised"),
        ("mbarrier.init.shared.b64 [tile], 1;", "initialised already"),
        ("mov.u32 %r0, 0x100000; mbarrier.init.shared.b64 [tile+8], %r0;", "cannot count"),
        ("mbarrier.arrive.shared.b64 _, [tile], %t;", "cannot count 0"),
        ("mbarrier.arrive.shared.b64 _, [tile], 2;", "waits for 1"),
        ("mbarrier.arrive.noComplete.shared.b64 %x0, [tile], 1;", "completes the phase"),
        (&format!("{ARRIVE} {ARRIVE}"), "no thread has waited"),
        (&stale, "neither"),
        ("mov.u32 %r0, 2; mbarrier.test_wait.parity.shared.b64 %p1, [tile], %r0;", "neither"),
        ("mbarrier.expect_tx.shared.b64 [tile], 0x100000;", "cannot count 1048576 bytes"),
        (&format!("st.shared.u32 [tile], 0; {ARRIVE}"), "not initialised"),
        ("mbarrier.arrive.b64 %x0, [%global];", "not in shared memory"),
    ] {
        check_fault(1, &with_barrier(1, instructions), problem);
    }
}

//! `bar` and `barrier`.

use crate::harness::{check, check_fault};

#[test]
fn a_barrier_does_not_wait_for_threads_that_have_exited() {
    check(96, "setp.ge.u32 %p0, %t, 40; @%p0 exit; barrier.sync 0; mov.u32 %d, 1;", |t| (t < 40).into());
}

#[test]
fn a_counted_barrier_opens_if_only_exited_warps_are_missing() {
    let leave = "setp.ge.u32 %p0, %t, 64; @%p0 exit;";
    check(96, &format!("{leave} bar.sync 1, 96; mov.u32 %d, 1;"), |t| (t < 64).into());
    check_fault(96, &format!("{leave} bar.sync 1, 128;"), "never ends");
}

#[test]
fn a_warp_counts_as_32_however_many_threads_it_has() {
    check(48, "bar.sync 1, 64; mov.u32 %d, 1;", |_| 1);
    check(64, "setp.ge.u32 %p0, %t, 40; @%p0 exit; barrier.sync 1, 64; mov.u32 %d, 1;", |t| (t < 40).into());
}

#[test]
fn a_barrier_reduces_its_threads_predicates() {
    let reduce = |reduction: &str| format!("setp.lt.u32 %p0, %t, 45; bar.red.{reduction};");
    check(70, &reduce("popc.u32 %d, 1, %p0"), |_| 45);
    check(70, &reduce("popc.u32 %d, 1, !%p0"), |_| 25);
    for (threads, operation, expected) in [(45, "and", 1), (46, "and", 0), (46, "or", 1)] {
        check(threads, &reduce(&format!("{operation}.pred %p1, 1, %p0; selp.u32 %d, 1, 0, %p1")), |_| {
            expected
        });
    }
}

#[test]
fn a_producer_arrives_without_waiting() {
    // The first warp writes and the second reads. The third takes no part, and is at another barrier meanwhile.
    let instructions = "
        rem.u32 %r0, %t, 32;
        mad.lo.u32 %r0, %r0, 4, %tile;
        div.u32 %r1, %t, 32;
        setp.eq.u32 %p0, %r1, 0;
        setp.eq.u32 %p1, %r1, 1;
        @%p0 st.shared.u32 [%r0], %t;
        @%p0 barrier.arrive 1, 64;
        @%p1 barrier.sync 1, 64;
        @%p1 ld.shared.u32 %d, [%r0];
        barrier.sync 0;";
    check(96, instructions, |t| if t / 32 == 1 { t - 32 } else { 0 });
}

#[test]
fn only_an_unaligned_barrier_may_be_in_two_branches_of_a_warp() {
    let both = |barrier: &str| {
        format!(
            "setp.lt.u32 %p0, %t, 9; @%p0 bra low; {barrier} 0; bra end; low: {barrier} 0; mov.u32 %d, 1;"
        )
    };
    check(32, &both("barrier.sync"), |t| (t < 9).into());
    check_fault(32, &both("bar.sync"), "at another barrier");
    check_fault(32, &both("barrier.sync.aligned"), "at another barrier");
}

#[test]
fn a_barrier_that_cannot_open_is_a_fault() {
    check_fault(64, "div.u32 %r0, %t, 32; bar.sync %r0;", "never ends");
    check_fault(64, "mov.u32 %r0, 16; bar.sync %r0;", "no barrier 16");
    check_fault(64, "mov.u32 %r0, 48; bar.sync 0, %r0;", "48 threads");
}

//! `shfl`, `vote`, `elect`, `redux` and `bar.warp.sync`.

use crate::harness::{check, check_fault};

/// The result is the source lane, plus 100 if it was in range.
fn shuffle(mode: &str, amount: u32, bounds: u32) -> String {
    format!("shfl.sync.{mode}.b32 %d|%p0, %t, {amount}, {bounds}, -1; @%p0 add.u32 %d, %d, 100;")
}

#[test]
fn a_shuffle_from_out_of_range_keeps_the_threads_own_value() {
    check(32, &shuffle("up", 3, 0), |t| if t >= 3 { 100 + t - 3 } else { t });
    check(32, &shuffle("down", 3, 31), |t| if t < 29 { 100 + t + 3 } else { t });
    check(32, &shuffle("down", 1, 9), |t| if t < 9 { 100 + t + 1 } else { t });
    check(32, &shuffle("idx", 12, 9), |t| t);
}

#[test]
fn a_shuffle_uses_five_bits_of_its_amount() {
    check(32, &shuffle("idx", 37, 31), |_| 105);
    check(32, &shuffle("bfly", 33, 31), |t| 100 + (t ^ 1));
}

#[test]
fn a_shuffle_stays_within_its_segment() {
    // These bounds are those of CUDA's `width` of 8.
    check(32, &shuffle("up", 2, 0x1800), |t| if t % 8 >= 2 { 100 + t - 2 } else { t });
    check(32, &shuffle("down", 2, 0x181f), |t| if t % 8 < 6 { 100 + t + 2 } else { t });
    check(32, &shuffle("idx", 11, 0x181f), |t| 100 + t / 8 * 8 + 3);
    // A butterfly can read an earlier segment, but not a later one.
    check(32, &shuffle("bfly", 8, 0x181f), |t| if t & 8 != 0 { 100 + t - 8 } else { t });
}

#[test]
fn a_shuffle_from_a_thread_that_takes_no_part_gives_poison() {
    check(4, "shfl.sync.down.b32 %d, %t, 1, 31, 0xf;", |t| if t < 3 { t + 1 } else { u32::MAX });
}

#[test]
fn votes_count_only_the_live_threads_of_the_mask() {
    let vote = |vote: &str| format!("setp.lt.u32 %p0, %t, 20; vote.sync.{vote}, -1; selp.u32 %d, 1, 0, %p1;");
    for (threads, all, none, uniform) in [(20, 1, 0, 1), (21, 0, 1, 0)] {
        check(threads, &vote("all.pred %p1, %p0"), |_| all);
        check(threads, &vote("any.pred %p1, !%p0"), |_| none);
        check(threads, &vote("uni.pred %p1, !%p0"), |_| uniform);
    }
    let exit_late = "setp.ge.u32 %p0, %t, 5; @%p0 bra end; vote.sync.ballot.b32 %d, !%p0, -1;";
    check(32, exit_late, |t| if t < 5 { 0b11111 } else { 0 });
}

#[test]
fn each_mask_at_one_instruction_is_a_meeting_of_its_own() {
    let halves =
        "setp.lt.u32 %p0, %t, 16; selp.b32 %r0, 0xffff, 0xffff0000, %p0; redux.sync.add.u32 %d, %t, %r0;";
    check(32, halves, |t| if t < 16 { (0..16).sum() } else { (16..32).sum() });
}

#[test]
fn an_election_picks_the_same_one_thread_of_its_mask_each_time() {
    let instructions = "
        setp.lt.u32 %p0, %t, 8;
        @%p0 exit;
        elect.sync %r0|%p0, 0xffffff00;
        elect.sync _|%p1, 0xffffff00;
        vote.sync.ballot.b32 %r1, %p1, 0xffffff00;
        shr.u32 %d, %r1, %r0;
        xor.pred %p0, %p0, %p1;
        @%p0 trap;";
    check(32, instructions, |t| (t >= 8).into());
}

#[test]
fn reductions_follow_their_type() {
    for (form, expected) in [
        ("add.s32", -3),
        ("min.s32", -2),
        ("max.s32", 0),
        ("min.u32", 0),
        ("max.u32", -1),
        ("and.b32", 0),
        ("or.b32", -1),
        ("xor.b32", 1),
    ] {
        check(3, &format!("sub.s32 %r0, %t, 2; redux.sync.{form} %d, %r0, 7;"), |_| expected as u32);
    }
}

/// Odd threads run `odd`, and even ones run `even`.
fn diverge(odd: &str, even: &str) -> String {
    format!("and.b32 %r0, %t, 1; setp.eq.u32 %p0, %r0, 0; @%p0 bra even; {odd} bra end; even: {even}")
}

#[test]
fn threads_in_different_branches_meet() {
    let odd = "add.u32 %r1, %t, 100; shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1; add.u32 %d, %r2, 1000;";
    let even = "add.u32 %r3, %t, 200; shfl.sync.bfly.b32 %d, %r3, 3, 31, -1;";
    check(32, &diverge(odd, even), |t| if t % 2 == 1 { 1200 + (t ^ 1) } else { 100 + (t ^ 3) });

    let votes = diverge("vote.sync.ballot.b32 %d, !%p0, -1;", "vote.sync.ballot.b32 %d, %p0, -1;");
    check(32, &votes, |_| u32::MAX);

    let store = "mad.lo.u32 %r1, %t, 4, %tile; st.shared.u32 [%r1], %t; bar.warp.sync -1;";
    let load = "mad.lo.u32 %r1, %t, 4, %tile; bar.warp.sync -1; ld.shared.u32 %d, [%r1+4];";
    check(32, &diverge(store, load), |t| if t % 2 == 0 { t + 1 } else { 0 });
}

#[test]
fn different_forms_or_masks_never_meet() {
    let up = "shfl.sync.up.b32 %d, %t, 1, 0, 3;";
    check_fault(2, &diverge(up, "shfl.sync.down.b32 %d, %t, 1, 31, 3;"), "never ends");
    check_fault(2, &diverge(up, "shfl.sync.up.b32 %d, %t, 1, 0, 7;"), "never ends");
    check_fault(2, "mad.lo.u32 %r0, %t, 4, 3; bar.warp.sync %r0;", "another mask");
}

#[test]
fn a_thread_must_be_in_its_own_mask() {
    check_fault(32, "bar.warp.sync 0xffff;", "not in its own mask");
}

#[test]
fn lane_registers_follow_the_warp() {
    check(40, "mov.u32 %d, %laneid;", |t| t % 32);
    check(40, "mov.u32 %d, %lanemask_lt;", |t| (1 << (t % 32)) - 1);
    check(40, "mov.u32 %d, %lanemask_ge;", |t| u32::MAX << (t % 32));
    check(8, "setp.lt.u32 %p0, %t, 3; @%p0 activemask.b32 %d;", |t| if t < 3 { 0b111 } else { 0 });
}

//! `wgmma` and `setmaxnreg`. The layouts of `wgmma`'s factors are calibrated on compilers' PTX.

use crate::harness::{check, check_fault, check_refused};

/// Fills `tile` with twos of `bf16`, and puts its descriptor in `%x0`. All its offsets are 0, so it suits any shape.
/// `%r8` holds two threes, and `%r0` to `%r7` hold 100.
const SETUP: &str = "
    mad.lo.u32 %r0, %t, 4, %tile;
    st.shared.u32 [%r0], 0x40004000;
    fence.proxy.async;
    bar.sync 0;
    cvt.u64.u32 %x0, %tile;
    shr.u64 %x0, %x0, 4;
    mov.b32 %r8, 0x40404040;
    mov.f32 %r0, 100.0; mov.f32 %r1, 100.0; mov.f32 %r2, 100.0; mov.f32 %r3, 100.0;
    mov.f32 %r4, 100.0; mov.f32 %r5, 100.0; mov.f32 %r6, 100.0; mov.f32 %r7, 100.0;
    setp.ge.u32 %p0, %t, 0;
    setp.lt.u32 %p1, %t, 32;
    wgmma.fence.sync.aligned;";

const NARROW: &str = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r0, %r1, %r2, %r3},";
const WIDE: &str =
    "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7},";
const PLAIN: &str = "%x0, %x0, 1, 1, 1, 0, 0;";

fn product(instructions: &str) -> String {
    format!(
        "{SETUP} {instructions}
         wgmma.commit_group.sync.aligned;
         wgmma.wait_group.sync.aligned 0;
         cvt.rzi.s32.f32 %d, %r3;"
    )
}

#[test]
fn the_scales_drop_the_accumulator_and_negate_the_factors() {
    for (operands, expected) in [
        (PLAIN, 164),
        ("%x0, %x0, 0, 1, 1, 0, 0;", 64),
        ("%x0, %x0, %p0, -1, 1, 1, 0;", 36),
        ("%x0, %x0, !%p0, 1, -1, 0, 1;", -64),
        ("{%r8, %r8, %r8, %r8}, %x0, 1, -1, -1, 0;", 196),
    ] {
        check(128, &product(&format!("{NARROW} {operands}")), |_| expected as u32);
    }
}

#[test]
fn a_dropped_accumulator_may_be_unwritten() {
    let unwritten =
        product(&format!("{NARROW} %x0, %x0, !%p0, 1, 1, 0, 0;")).replace("mov.f32 %r3, 100.0;", "");
    check(128, &unwritten, |_| 64);
}

#[test]
fn only_products_of_one_shape_follow_each_other_without_a_fence() {
    check(128, &product(&format!("{WIDE} {PLAIN} {WIDE} {PLAIN}")), |_| 228);
    check(128, &product(&format!("{WIDE} {PLAIN} wgmma.fence.sync.aligned; {NARROW} {PLAIN}")), |_| 228);
    check_fault(128, &product(&format!("{WIDE} {PLAIN} {NARROW} {PLAIN}")), "no `wgmma.fence`");
}

#[test]
fn a_wait_completes_all_but_the_latest_groups() {
    let second = NARROW.replace("%r0, %r1, %r2, %r3", "%r4, %r5, %r6, %r7");
    let read = |register: &str| {
        let commit = "wgmma.commit_group.sync.aligned;";
        let wait = format!("wgmma.wait_group.sync.aligned 1; mov.b32 %r9, {register};");
        product(&format!("{NARROW} {PLAIN} {commit} {second} {PLAIN} {commit} {wait}"))
    };
    check(128, &read("%r0"), |_| 164);
    check_fault(128, &read("%r4"), "has not waited for");
}

#[test]
fn the_whole_warpgroup_must_agree() {
    for (threads, instructions, problem) in [
        (96, format!("{NARROW} {PLAIN}"), "all 128 threads"),
        (128, format!("@%p1 {NARROW} {PLAIN}"), "went to line"),
        (128, format!("@%p1 add.u64 %x0, %x0, 8; {NARROW} {PLAIN}"), "another descriptor"),
        (128, format!("@%p1 exit; {NARROW} {PLAIN}"), "does not start"),
        (128, format!("@%p1 {NARROW} {PLAIN} exit;"), "exits without executing"),
        (128, format!("add.u64 %x0, %x0, 60; {NARROW} {PLAIN}"), "outside the 1024 bytes"),
    ] {
        check_fault(threads, &product(&instructions), problem);
    }
}

#[test]
fn a_warpgroup_gets_only_the_registers_that_another_gives_up() {
    // With no launch bounds, a thread starts with 256.
    let trade = |low: u32| {
        format!(
            "setmaxnreg.dec.sync.aligned.u32 128;
             bar.sync 0;
             setp.lt.u32 %p0, %t, 128;
             @%p0 setmaxnreg.dec.sync.aligned.u32 {low};
             @!%p0 setmaxnreg.inc.sync.aligned.u32 232;
             mov.u32 %d, 1;"
        )
    };
    check(256, &trade(24), |_| 1);
    check_fault(256, &trade(136), "has 128 registers");
    check_refused("90a", "setmaxnreg.dec.sync.aligned.u32 44;", "cannot have 44");
}

#[test]
fn other_shapes_types_and_targets_are_refused() {
    let right = format!("{NARROW} {PLAIN}");
    for (target, instruction, problem) in [
        ("90", right.clone(), "needs sm_90a"),
        ("100a", right.clone(), "needs sm_90a"),
        ("90a", right.replace("n8k16", "n8k32"), "does not know"),
        ("90a", right.replace("f32.bf16", "f32.f16"), "does not know"),
        ("90a", right.replace("n8k16", "n16k16"), "expected 8 registers"),
        ("90a", right.replace("1, 0, 0", "2, 0, 0"), "expected 1 or -1"),
    ] {
        check_refused(target, &instruction, problem);
    }
}

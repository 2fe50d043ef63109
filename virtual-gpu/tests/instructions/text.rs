//! How the text is read: literals, scopes and branches, and what is refused.

use crate::harness::{check, check_fault, check_one, check_refused};

#[test]
fn literals_have_their_base_and_type() {
    for (literal, expected) in
        [("010", 8), ("0x1F", 31), ("0b101", 5), ("7U", 7), ("-2", 0xffff_fffe), ("WARP_SZ", 32)]
    {
        check_one(&format!("mov.u32 %d, {literal};"), expected);
    }
    for literal in ["0fBFC00000", "0dBFF8000000000000", "-1.5"] {
        check_one(&format!("mov.f32 %d, {literal};"), (-1.5_f32).to_bits());
    }
}

#[test]
fn an_inner_scope_hides_registers_and_labels() {
    check_one("mov.u32 %d, 1; { .reg .b32 %d; mov.u32 %d, 2; }", 1);
    check_one("{ bra end; mov.u32 %d, 100; end: } add.u32 %d, %d, 1;", 1);
}

#[test]
fn comments_are_skipped() {
    check_one("mov.u32 /* %r0, */ %d, 1; // mov.u32 %d, 2;", 1);
}

#[test]
fn a_register_keeps_its_value_round_a_loop_and_past_a_false_guard() {
    let instructions = "
        mov.u32 %r0, 0;
        mov.u32 %r1, 5;
    again:
        add.u32 %d, %d, %r1;
        add.u32 %r2, %r0, 1;
        setp.eq.u32 %p0, %r2, 2;
        @%p0 mov.u32 %r1, 100;
        mov.u32 %r0, %r2;
        setp.le.u32 %p1, %r0, %t;
        @%p1 bra again;";
    check(6, instructions, |t| 5 * (t + 1).min(2) + 100 * t.saturating_sub(1));
}

#[test]
fn an_indexed_branch_sends_each_thread_its_own_way() {
    let branch = "
    table: .branchtargets first, second, end;
        brx.idx %t, table;
    first: add.u32 %d, %d, 1;
    second: add.u32 %d, %d, 2;";
    check(3, branch, |t| [3, 2, 0][t as usize]);
    check_fault(4, branch, "no target 3");
}

#[test]
fn what_is_not_known_is_refused_by_name() {
    for (instruction, problem) in [
        ("tcgen05.fence::before_thread_sync;", "`tcgen05.fence::before_thread_sync`"),
        ("fence.proxy.alias;", "`fence.proxy.alias`"),
        ("fence.acq_rel.cluster;", "`fence.acq_rel.cluster`"),
        ("barrier.cluster.arrive;", "`barrier.cluster.arrive`"),
        ("cp.async.bulk.prefetch.L2.global [%global], 16;", "`cp.async.bulk.prefetch.L2.global`"),
        ("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%global], [tile], 16;", "`.reduce`"),
        ("mbarrier.pending_count.b64 %d, %x0;", "`mbarrier.pending_count.b64`"),
        ("mbarrier.arrive.relaxed.cta.shared.b64 _, [tile];", "`.relaxed`"),
        ("ld.shared::cluster.u32 %d, [%x0];", "`.shared::cluster`"),
        ("ld.mmio.relaxed.sys.u32 %d, [%global];", "`.mmio`"),
        ("atom.cluster.add.u32 %d, [%global], 1;", "`.cluster`"),
        ("mov.u32 %d, %clusterid.x;", "`%clusterid.x`"),
    ] {
        check_refused(90, instruction, problem);
    }
}

#[test]
fn forms_that_ptx_does_not_have_are_refused() {
    for instruction in [
        "ld.global.acquire.gpu.cg.u32 %d, [%global];",
        "ld.global.release.gpu.u32 %d, [%global];",
        "st.global.acquire.gpu.u32 [%global], %d;",
        "red.acquire.gpu.add.u32 [%global], 1;",
        "atom.add.u8 %d, [%global], 1;",
        "atom.cas.pred %p0, [%global], %p0, %p0;",
        "cp.async.cg.shared.global [tile], [%global], 8;",
        "bar.arrive 1;",
        "shfl.sync.idx.b64 %x0, %x1, 0, 31, -1;",
        "vote.sync.ballot.pred %p0, %p1, -1;",
        "redux.sync.add.u64 %x0, %x1, -1;",
        "mbarrier.test_wait.shared.b64 %p0, [tile], %x0, 100;",
        "mma.sync.aligned.m16n8k8.col.row.f32.f16.f16.f32 {%r0, %r1, %r2, %r3}, {%t, %t}, {%t}, {%t, %t, %t, %t};",
    ] {
        check_refused(90, instruction, instruction.split(' ').next().unwrap());
    }
}

#[test]
fn a_form_from_a_later_card_is_refused() {
    for (instruction, problem) in [
        ("mbarrier.try_wait.shared.b64 %p0, [tile], %x0;", "needs sm_90"),
        ("mbarrier.arrive.shared.b64 %x0, [tile], 2;", "needs sm_90"),
        ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [tile], {%t};", "needs sm_90"),
        ("cp.async.bulk.commit_group;", "needs sm_90"),
        ("fence.proxy.async;", "needs sm_90"),
        ("elect.sync _|%p0, -1;", "needs sm_90"),
        ("ld.global.v4.u64 {%x0, %x1, %x2, %x3}, [%global];", "needs sm_100"),
    ] {
        check_refused(80, instruction, problem);
    }
}

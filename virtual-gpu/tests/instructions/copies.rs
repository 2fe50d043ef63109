//! `cp.async` and its groups.

use crate::harness::{check_fault, check_one, global_word};

/// What shared memory holds while a copy to it is on its way.
const POISON: u32 = u32::MAX;

/// The word at `offset` after a copy of 16 bytes whose last operand is `extent`.
fn copy(extent: &str, offset: u32) -> String {
    format!(
        "setp.eq.u32 %p0, %t, 0;
         setp.ne.u32 %p1, %t, 0;
         cp.async.cg.shared.global [tile], [%global+16], 16, {extent};
         cp.async.wait_all;
         ld.shared.u32 %d, [tile+{offset}];"
    )
}

#[test]
fn a_short_source_is_padded_with_zeros() {
    check_one(&copy("6", 0), global_word(16));
    check_one(&copy("6", 4), global_word(20) & 0xffff);
    check_one(&copy("6", 12), 0);
    check_one(&copy("%p0", 0), 0);
    check_one(&copy("%p1", 12), global_word(28));
}

#[test]
fn a_small_copy_writes_only_its_own_bytes() {
    for (bytes, offset, expected) in
        [(4, 8, global_word(24)), (4, 12, POISON), (8, 12, global_word(28)), (8, 4, POISON)]
    {
        let copy = format!("cp.async.ca.shared.global [tile+8], [%global+24], {bytes}; cp.async.wait_all;");
        check_one(&format!("{copy} ld.shared.u32 %d, [tile+{offset}];"), expected);
    }
}

#[test]
fn a_source_that_is_not_read_need_not_exist() {
    check_one(
        "cp.async.ca.shared.global [tile], [%global+4096], 4, 0; cp.async.wait_all; ld.shared.u32 %d, [tile];",
        0,
    );
}

#[test]
fn a_copy_must_be_aligned_and_no_shorter_than_its_source() {
    check_fault(1, "cp.async.ca.shared.global [tile+4], [%global], 8;", "not a multiple of 8");
    check_fault(1, "cp.async.cg.shared.global [tile], [%global+8], 16;", "not a multiple of 16");
    check_fault(
        1,
        "mov.u32 %r0, 5; cp.async.ca.shared.global [tile], [%global], 4, %r0;",
        "5 bytes for a copy of 4",
    );
}

#[test]
fn a_wait_lands_all_but_the_latest_groups() {
    // Two groups of one copy, an empty group, and a copy that is in no group.
    let copies = "
        cp.async.ca.shared.global [tile], [%global], 4;
        cp.async.commit_group;
        cp.async.ca.shared.global [tile+4], [%global+4], 4;
        cp.async.commit_group;
        cp.async.commit_group;
        cp.async.ca.shared.global [tile+8], [%global+8], 4;";
    for (wait, landed) in [("group 3", 0), ("group 2", 1), ("group 1", 2), ("group 0", 2), ("all", 3)] {
        for copy in 0..3 {
            let expected = if copy < landed { global_word(4 * copy) } else { POISON };
            check_one(
                &format!("{copies} cp.async.wait_{wait}; ld.shared.u32 %d, [tile+{}];", 4 * copy),
                expected,
            );
        }
    }
}

#[test]
fn neither_a_barrier_nor_a_fence_lands_a_copy() {
    let copy = "cp.async.ca.shared.global [tile], [%global], 4; cp.async.commit_group;";
    check_one(&format!("{copy} fence.sc.sys; bar.sync 0; ld.shared.u32 %d, [tile];"), POISON);
}

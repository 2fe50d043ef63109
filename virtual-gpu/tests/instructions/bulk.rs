//! `cp.async.bulk`, with and without tensor maps. The swizzles are calibrated too, on compilers' PTX.

use virtual_gpu::{Dimension, Swizzle, TensorMap};

use crate::harness::{check, check_fault, check_one, global_word};

/// Runs `copy` in one thread, and waits until it has brought `bytes`. Thread `t` then gives word `t` of `tile`.
fn load(setup: &str, bytes: u32, copy: &str) -> String {
    format!(
        ".shared .b64 full;
         {setup}
         setp.eq.u32 %p0, %t, 0;
         @%p0 mbarrier.init.shared.b64 [full], 1;
         @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [full], {bytes};
         @%p0 cp.async.bulk.{copy}, [full];
         bar.sync 0;
         wait: mbarrier.try_wait.parity.shared.b64 %p1, [full], 0;
         @!%p1 bra wait;
         mad.lo.u32 %r0, %t, 4, %tile;
         ld.shared.u32 %d, [%r0];"
    )
}

const LOAD: &str = "shared::cluster.global.mbarrier::complete_tx::bytes";

/// Makes a map of the words at `%global`, in the last 128 bytes there. Each dimension is its size, its stride, its
/// box's size and its step.
fn map(swizzle: u32, dimensions: &[[u32; 4]]) -> String {
    let replace = |field: &str, rest: String| {
        let bits = if matches!(field, "global_address" | "global_stride") { 64 } else { 32 };
        format!("@%p0 tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [draft], {rest};")
    };
    let mut fields = vec![
        replace("global_address", "%global".into()),
        replace("rank", (dimensions.len() - 1).to_string()),
        replace("elemtype", "2".into()),
        replace("swizzle_mode", swizzle.to_string()),
    ];
    for (index, [size, stride, box_size, step]) in dimensions.iter().enumerate() {
        fields.push(replace("global_dim", format!("{index}, {size}")));
        fields.push(replace("box_dim", format!("{index}, {box_size}")));
        fields.push(replace("element_stride", format!("{index}, {step}")));
        fields.extend(
            index.checked_sub(1).map(|before| replace("global_stride", format!("{before}, {stride}"))),
        );
    }
    format!(
        ".shared .align 128 .b8 draft[128];
         setp.eq.u32 %p0, %t, 0;
         mad.lo.u32 %r0, %laneid, 4, draft;
         st.shared.u32 [%r0], 0;
         bar.sync 0;
         {}
         bar.sync 0;
         add.u64 %x0, %global, 896;
         tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%x0], [draft], 128;
         fence.proxy.tensormap::generic.acquire.gpu [%x0], 128;
         bar.sync 0;",
        fields.concat()
    )
}

fn load_box(map: &str, bytes: u32, corner: &str) -> String {
    let rank = corner.split(',').count();
    load(map, bytes, &format!("tensor.{rank}d.{LOAD} [tile], [%x0, {{{corner}}}]"))
}

#[test]
fn a_load_copies_exactly_its_bytes() {
    let copy = load("", 48, &format!("{LOAD} [tile+16], [%global+32], 48"));
    check(32, &copy, |t| if (4..16).contains(&t) { global_word(16 + 4 * t) } else { u32::MAX });
}

#[test]
fn a_box_has_zeros_beyond_each_edge_of_its_tensor() {
    let tensor = map(0, &[[7, 4, 16, 1], [2, 32, 4, 1]]);
    check(64, &load_box(&tensor, 256, "-4, -1"), |t| match (t / 16, t % 16) {
        (row @ 1..=2, column @ 4..=10) => global_word(32 * (row - 1) + 4 * (column - 4)),
        _ => 0,
    });
}

#[test]
fn a_box_follows_the_strides_and_steps_of_each_dimension() {
    let tensor = map(0, &[[4, 4, 4, 1], [9, 16, 7, 2], [3, 160, 2, 1]]);
    let offset = |t| 4 * (t % 4) + 16 * (1 + 2 * (t / 4 % 4)) + 160 * (1 + t / 16);
    check(32, &load_box(&tensor, 128, "0, 1, 1"), |t| global_word(offset(t)));
}

#[test]
fn each_swizzle_has_the_pattern_of_the_isas_table() {
    // The table's last line for each mode, and how many lines it has.
    let patterns = [
        (1, 2, [1, 0, 3, 2, 5, 4, 7, 6]),
        (2, 4, [3, 2, 1, 0, 7, 6, 5, 4]),
        (3, 8, [7, 6, 5, 4, 3, 2, 1, 0]),
    ];
    for (mode, lines, pattern) in patterns {
        let (width, last) = (4 << mode, 128 * (lines - 1));
        // The tensor's rows all start at the same address, so that it does not overlap the map.
        let tensor = map(mode, &[[width, 4, width, 1], [32, 0, 256 / width, 1]]);
        let instructions = format!("{} ld.shared.u32 %d, [%r0+{last}];", load_box(&tensor, 1024, "0, 0"));
        check(32, &instructions, |t| global_word((16 * pattern[t as usize / 4] + 4 * (t % 4)) % (4 * width)));
    }
}

#[test]
fn a_stored_box_is_cut_at_the_edges_of_its_tensor() {
    let instructions = format!(
        "{}
         mad.lo.u32 %r0, %t, 4, %tile;
         st.shared.u32 [%r0], %t;
         fence.proxy.async;
         bar.sync 0;
         @%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%x0, {{4, 1}}], [tile];
         cp.async.bulk.commit_group;
         cp.async.bulk.wait_group 0;
         bar.sync 0;
         mad.wide.u32 %x1, %t, 4, %global;
         ld.global.u32 %d, [%x1];",
        map(0, &[[7, 4, 8, 1], [3, 32, 4, 1]])
    );
    check(32, &instructions, |t| match (t / 8, t % 8) {
        (row @ 1..=2, column @ 4..=6) => 8 * (row - 1) + column - 4,
        _ => global_word(4 * t),
    });
}

#[test]
fn a_wait_frees_the_sources_of_all_but_the_latest_groups() {
    let overwrite = |offset: u32| {
        format!(
            "cp.async.bulk.global.shared::cta.bulk_group [%global], [tile], 16;
             cp.async.bulk.commit_group;
             cp.async.bulk.global.shared::cta.bulk_group [%global+16], [tile+16], 16;
             cp.async.bulk.commit_group;
             cp.async.bulk.wait_group.read 1;
             st.shared.u32 [tile+{offset}], 0;
             cp.async.bulk.wait_group 0;
             ld.global.u32 %d, [%global];"
        )
    };
    check_one(&overwrite(0), u32::MAX);
    check_fault(1, &overwrite(16), "still being read");
}

#[test]
fn a_copy_must_be_aligned_and_in_bounds() {
    for (operands, problem) in [
        ("[tile+8], [%global], 16", "not a multiple of 16"),
        ("[tile], [%global+8], 16", "not a multiple of 16"),
        ("[tile], [%global], 24", "its size, 24,"),
        ("[tile], [%global+1008], 32", "nothing is mapped"),
        ("[tile+1008], [%global], 32", "outside"),
    ] {
        check_fault(1, &load("", 32, &format!("{LOAD} {operands}")), problem);
    }
}

#[test]
fn a_box_must_suit_its_map() {
    let plain = map(0, &[[8, 4, 8, 1], [4, 32, 4, 1]]);
    let store = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%x0, {0, -1}], [tile];";
    for (instructions, problem) in [
        (load_box(&plain, 128, "2, 0"), "8 bytes into a row"),
        (load_box(&plain, 128, "0"), "1 coordinates"),
        (load_box(&plain, 128, "0, 0").replace("[tile]", "[tile+64]"), "not a multiple of 128"),
        (format!("{plain} {store}"), "cannot start at"),
        (load_box(&map(0, &[[0, 4, 8, 1]]), 32, "0"), "its size is 0"),
    ] {
        check_fault(32, &instructions, problem);
    }
}

#[test]
fn a_map_must_follow_the_drivers_rules() {
    type Edit = fn(&mut TensorMap);
    let encode = |edit: Edit| {
        let dimensions = vec![Dimension { size: 1 << 32, stride: 16, box_size: 32, step: 8 }; 5];
        let mut map = TensorMap { address: 16, element_bytes: 2, dimensions, swizzle: Swizzle::Bytes64 };
        edit(&mut map);
        map.encode().map_err(|error| error.to_string())
    };
    encode(|_| {}).unwrap();
    let mistakes: [(Edit, _); 11] = [
        (|map| map.address = 8, "address"),
        (|map| map.element_bytes = 0, "no element"),
        (|map| map.dimensions.clear(), "rank"),
        (|map| map.dimensions.push(map.dimensions[0]), "rank"),
        (|map| map.dimensions[4].size += 1, "its size"),
        (|map| map.dimensions[1].stride = 24, "its stride"),
        (|map| map.dimensions[1].stride = 1 << 40, "its stride"),
        (|map| map.dimensions[2].box_size = 257, "box size"),
        (|map| map.dimensions[0].box_size = 12, "a multiple of 16"),
        (|map| map.dimensions[3].step = 9, "element stride"),
        (|map| map.swizzle = Swizzle::Bytes32, "swizzle's span"),
    ];
    for (edit, problem) in mistakes {
        assert!(encode(edit).unwrap_err().contains(problem), "{problem}");
    }
}

//! Traces of small hand-made kernels on several GPUs, whose critical paths and link loads are known.
//!
//! Each runs under many seeds, which must all give the same summary. The instructions can use these names:
//!
//! - `%t`, the thread's number, `%g`, the GPU's, and `%first`, which holds on GPU 0;
//! - `%own`, `%next` and `%zero`: the zeroed memory of this GPU, of the next one, and of GPU 0;
//! - `%r0` to `%r7`, `%p0` to `%p3`, `%x0` to `%x3`, `tile`, which is 64 bytes of shared memory, and `full`.

use virtual_gpu::{Arch, Launch, Machine, Module, Summary};

const SEEDS: u64 = 24;

/// Keeps the thread busy for several turns, so that others poll many times.
const DAWDLE: &str = "{ .reg .b32 %i; .reg .pred %more; mov.u32 %i, 0;
    dawdle: nanosleep.u32 1; add.u32 %i, %i, 1; setp.lt.u32 %more, %i, 30; @%more bra dawdle; }";

/// Waits until the word at `address` is at least `least`. `inside` goes between the load and its test.
fn wait_with(address: &str, least: u32, inside: &str) -> String {
    format!(
        "{{ .reg .b32 %seen; .reg .pred %early;
         poll: ld.relaxed.sys.global.u32 %seen, [{address}]; {inside}
         setp.lt.u32 %early, %seen, {least}; @%early bra poll; }}"
    )
}

fn wait(address: &str, least: u32) -> String {
    wait_with(address, least, "")
}

#[track_caller]
fn trace(gpus: usize, threads: u32, instructions: &str) -> Summary {
    let module = Module::parse(&format!(
        ".version 8.6 .target sm_90 .address_size 64
         .entry test(.param .u64 own, .param .u64 next, .param .u64 zero, .param .u32 gpu) {{
             .reg .b32 %t, %g, %r<8>; .reg .pred %first, %p<4>; .reg .b64 %own, %next, %zero, %x<4>;
             .shared .align 16 .b8 tile[64]; .shared .b64 full;
             mov.u32 %t, %tid.x; ld.param.u32 %g, [gpu]; setp.eq.u32 %first, %g, 0;
             ld.param.u64 %own, [own]; ld.param.u64 %next, [next]; ld.param.u64 %zero, [zero];
             {instructions}
         }}"
    ));
    let module = module.unwrap_or_else(|error| panic!("{error}"));
    let run = |seed| {
        let mut machine = Machine::new(Arch::SM_90, seed);
        let memory: Vec<_> = (0..gpus).map(|gpu| machine.upload_to(gpu, &[0; 1024])).collect();
        let launch = |gpu: usize| Launch {
            grid: [1; 3],
            block: [threads, 1, 1],
            shared_bytes: 0,
            arguments: vec![memory[gpu], memory[(gpu + 1) % gpus], memory[0], gpu as u64],
        };
        machine.trace(module.kernel("test").unwrap(), (0..gpus).map(launch).collect()).unwrap()
    };
    let summary = run(0);
    (1..SEEDS).for_each(|seed| assert_eq!(run(seed), summary, "under seed {seed}"));
    summary
}

/// The system fences and the crossings on the critical path.
#[track_caller]
fn path(gpus: usize, threads: u32, instructions: &str) -> [u32; 2] {
    let depth = trace(gpus, threads, instructions).depth;
    [depth.system_fences, depth.crossings]
}

#[test]
fn a_store_crosses_once_and_a_load_twice() {
    assert_eq!(path(2, 1, "st.global.u32 [%own], 1; ld.global.u32 %r0, [%own+4];"), [0, 0]);
    assert_eq!(path(2, 1, "st.global.u32 [%next], 1; st.global.u32 [%next+4], 1;"), [0, 1]);
    assert_eq!(path(2, 1, "ld.global.u32 %r0, [%next];"), [0, 2]);
    assert_eq!(path(2, 1, "ld.global.u32 %r0, [%next]; st.global.u32 [%next+4], %r0;"), [0, 3]);
    assert_eq!(path(2, 1, "red.sys.global.add.u32 [%next], 1;"), [0, 1]);
    assert_eq!(path(2, 1, "atom.sys.global.add.u32 %r0, [%next], 1;"), [0, 2]);
}

#[test]
fn only_loads_that_need_each_other_are_in_series() {
    let first = "ld.global.u32 %r0, [%next]; add.u32 %r1, %r0, 4;";
    assert_eq!(path(2, 1, &format!("{first} ld.global.u32 %r2, [%next+4];")), [0, 2]);
    let chased = "cvt.u64.u32 %x0, %r1; add.u64 %x0, %x0, %next; ld.global.u32 %r2, [%x0];";
    assert_eq!(path(2, 1, &format!("{first} {chased}")), [0, 4]);
    let looped = format!(
        "mov.u32 %r3, 0; again: {first} add.u32 %r3, %r3, 1; setp.lt.u32 %p0, %r3, 3; @%p0 bra again;"
    );
    assert_eq!(path(2, 1, &looped), [0, 6]);
}

#[test]
fn fences_add_up_within_a_thread_but_not_across_threads() {
    assert_eq!(path(2, 64, "fence.acq_rel.sys;"), [1, 0]);
    assert_eq!(path(2, 64, "fence.acq_rel.gpu; ld.acquire.sys.global.u32 %r0, [%own];"), [0, 0]);
    assert_eq!(path(2, 1, &"st.release.sys.global.u32 [%next], 1;".repeat(3)), [3, 1]);
}

#[test]
fn synchronisation_within_a_block_passes_the_depth_on() {
    let around = |other: u32, between: &str| {
        let instructions = format!(
            "setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %t, {other};
             @%p0 mbarrier.init.shared.b64 [full], 64; bar.sync 0;
             @%p0 fence.acq_rel.sys; {between} @%p1 fence.acq_rel.sys;"
        );
        path(1, 64, &instructions)[0]
    };
    assert_eq!(around(40, ""), 1);
    assert_eq!(around(40, "bar.sync 0;"), 2);
    assert_eq!(around(40, "bar.warp.sync -1;"), 1);
    assert_eq!(around(9, "bar.warp.sync -1;"), 2);
    let phase = "mbarrier.arrive.shared.b64 _, [full];
        test: mbarrier.try_wait.parity.shared.b64 %p2, [full], 0; @!%p2 bra test;";
    assert_eq!(around(40, phase), 2);
}

#[test]
fn a_flag_carries_its_writers_depth() {
    let relay = |order: &str| {
        let instructions =
            format!("@%first bra send; {} send: st.{order}.sys.global.u32 [%next], 1;", wait("%own", 1));
        path(4, 1, &instructions)
    };
    assert_eq!(relay("release"), [4, 4]);
    assert_eq!(relay("relaxed"), [0, 4]);
}

#[test]
fn a_packet_carries_the_depth_too() {
    let instructions = "@%first bra send;
        poll: ld.relaxed.sys.global.v2.b64 {%x0, %x1}, [%own];
        and.b64 %x0, %x0, %x1; setp.eq.u64 %p0, %x0, 0; @%p0 bra poll;
        send: mov.b64 %x2, 1; st.relaxed.sys.global.v2.b64 [%next], {%x2, %x2};";
    assert_eq!(path(3, 1, instructions), [0, 3]);
}

#[test]
fn a_counter_carries_the_depth_of_every_update() {
    let instructions = format!(
        "setp.eq.u32 %p0, %g, 2; @%p0 fence.acq_rel.sys; red.sys.global.add.u32 [%zero], 1;
         @!%first ret; {} fence.acq_rel.sys;",
        wait("%own", 4)
    );
    assert_eq!(path(4, 1, &instructions), [2, 1]);
}

#[test]
fn a_wait_costs_the_same_however_often_it_polls() {
    for delay in ["", DAWDLE] {
        let run = |inside| {
            let writer = format!("{delay} st.relaxed.sys.global.u32 [%own], 1; ret;");
            let reader = wait_with("%next", 1, inside);
            let summary = trace(2, 1, &format!("@%first bra read; {writer} read: {reader}"));
            (summary.depth.system_fences, summary.depth.crossings, summary.link_bytes)
        };
        assert_eq!(run(""), (0, 2, 4));
        assert_eq!(run("fence.acq_rel.sys;"), (1, 2, 4));
    }
}

#[test]
fn waits_for_several_flags_in_one_loop_each_count() {
    let instructions = "mov.u32 %r3, 0; mov.u64 %x0, %next;
        again: ld.acquire.sys.global.u32 %r0, [%x0];
        add.u64 %x0, %x0, 4; add.u32 %r3, %r3, 1; setp.lt.u32 %p0, %r3, 3; @%p0 bra again;";
    assert_eq!(path(2, 1, instructions), [0, 6]);
}

#[test]
fn a_wait_depends_on_the_first_write_that_satisfies_it() {
    let fences = |least| {
        let writer = "st.release.sys.global.u32 [%next], 1; st.release.sys.global.u32 [%next], 2;
            st.release.sys.global.u32 [%next], 3; ret;";
        let reader = format!("{DAWDLE} {} {}", wait("%own", least), "fence.acq_rel.sys;".repeat(5));
        path(2, 1, &format!("@!%first bra read; {writer} read: {reader}"))[0]
    };
    assert_eq!([0, 1, 2, 3].map(fences), [5, 6, 7, 8]);
}

#[test]
fn asynchronous_copies_cross_while_their_thread_goes_on() {
    let copies = "cp.async.ca.shared.global [tile], [%next], 4; cp.async.commit_group;
        cp.async.ca.shared.global [tile+4], [%next], 4; cp.async.commit_group; cp.async.wait_group 0;";
    assert_eq!(path(2, 1, &format!("{copies} st.global.u32 [%next+8], 1;")), [0, 3]);
    let bulk = "mbarrier.init.shared.b64 [full], 1; mbarrier.arrive.expect_tx.shared.b64 _, [full], 64;
        cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [%next], 64, [full];
        test: mbarrier.try_wait.parity.shared.b64 %p0, [full], 0; @!%p0 bra test;
        cp.async.bulk.global.shared::cta.bulk_group [%next+64], [tile], 48; cp.async.bulk.commit_group;";
    let summary = trace(2, 1, &format!("{bulk} cp.async.bulk.wait_group.read 0;"));
    assert_eq!((summary.depth.crossings, summary.link_bytes), (3, 64 + 48));
    assert_eq!(path(2, 1, &format!("{bulk} cp.async.bulk.wait_group 0;")), [0, 4]);
}

#[test]
fn a_link_is_one_port_in_one_direction() {
    assert_eq!(trace(4, 1, "st.global.u64 [%next], 1;").link_bytes, 8);
    assert_eq!(trace(4, 1, "st.global.u64 [%zero], 1;").link_bytes, 3 * 8);
    assert_eq!(trace(4, 1, "st.global.u64 [%zero], 1; ld.global.u32 %r0, [%zero+8];").link_bytes, 3 * 8);
}

#[test]
fn links_that_take_turns_have_more_phased_bytes() {
    let send = "send: st.global.u64 [%next+8], 1; st.release.sys.global.u32 [%next], 1;";
    let bytes = |instructions: &str| {
        let summary = trace(4, 1, instructions);
        [summary.link_bytes, summary.phased_link_bytes]
    };
    assert_eq!(bytes(send), [12, 12]);
    // Each flag shares its phase with the next GPU's data.
    assert_eq!(bytes(&format!("@%first bra send; {} {send}", wait("%own", 1))), [12, 4 * 8 + 4]);
}

#[test]
fn a_fence_between_a_store_and_the_next_product_stalls_it() {
    let product = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {%r0, %r1, %r2, %r3}, {%r4, %r4, %r4, %r4}, {%r4, %r4}, {%r0, %r1, %r2, %r3};";
    let (store, fence) = ("st.global.u32 [%next], 1; bar.sync 0;", "fence.acq_rel.sys; bar.sync 0;");
    let stalled = trace(2, 32, &[product, store, fence, product].concat());
    assert_eq!((stalled.stored_bytes, stalled.stalling_bytes), (2 * 128, 2 * 128));
    assert_eq!((stalled.matrix_flops, stalled.crossings_before_product), (2 * 2 * 16 * 8 * 16, Some(0)));
    assert_eq!(trace(2, 32, &[product, store, product, fence].concat()).stalling_bytes, 0);
    assert_eq!(
        trace(2, 32, &["ld.global.u32 %r4, [%next];", product].concat()).crossings_before_product,
        Some(2)
    );
}

//! Hopper's asynchronous operations, and the fences between their proxies and ordinary accesses.

use std::collections::BTreeSet;

use half::f16;
use virtual_gpu::{Arch, Launch, Machine, Module};

const OUT_WORDS: usize = 128;

/// The words that a kernel left at `%out`, or why it was stopped.
type Outcome = Result<Vec<u32>, String>;

/// The different outcomes of `body` under 20 seeds. `%out` and `%flag` point to zeros. `%in` points to a matrix of
/// `f16` with 48 rows of 8 elements, in which each element is one more than its row divided by 16.
fn outcomes(body: &str, [blocks, threads]: [u32; 2]) -> BTreeSet<Outcome> {
    let module = Module::parse(&format!(
        ".version 8.6 .target sm_90a .address_size 64
         .global .align 128 .b8 pool[128];
         .entry test(.param .u64 in, .param .u64 out, .param .u64 flag) {{
             .shared .align 128 .b8 stage[256];
             .shared .align 128 .b8 draft[128];
             .shared .align 128 .b8 result[512];
             .shared .b64 full;
             .shared .b64 empty;
             .reg .b64 %in, %out, %flag, %map, %b; .reg .b32 %t, %round, %r, %a, %d<4>; .reg .pred %p, %leads;
             ld.param.u64 %in, [in];
             ld.param.u64 %out, [out];
             ld.param.u64 %flag, [flag];
             mov.u32 %t, %tid.x;
             {body}
         }}"
    ))
    .unwrap();
    let matrix: Vec<_> =
        (0..48 * 8).flat_map(|at| f16::from_f32((1 + at / 128) as f32).to_le_bytes()).collect();
    let run = |seed| {
        let mut machine = Machine::new(Arch::SM_90, seed);
        let arguments =
            vec![machine.upload(&matrix), machine.upload(&[0; 4 * OUT_WORDS]), machine.upload(&[0; 4])];
        let (out, grid, block) = (arguments[1], [blocks, 1, 1], [threads, 1, 1]);
        let launch = Launch { grid, block, shared_bytes: 0, arguments };
        machine.run(module.kernel("test").unwrap(), launch).map_err(|error| error.to_string())?;
        Ok(machine
            .download(out, 4 * OUT_WORDS)
            .as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_le_bytes(word))
            .collect())
    };
    (0..20).map(run).collect()
}

/// A producer warp makes a tensor map, and feeds three tiles of B through one stage. A warpgroup multiplies ones by
/// each, and sends its sums out by a bulk copy. Each line that a test edits has a comment that names it.
const PIPELINE: &str = "
    setp.eq.u32 %leads, %t, 0;
    @%leads mbarrier.init.shared.b64 [full], 1;
    @%leads mbarrier.init.shared.b64 [empty], 1;
    bar.sync 0;
    mov.u32 %round, 0;
    setp.lt.u32 %p, %t, 128;
    @%p bra consumer;

    mad.lo.u32 %r, %laneid, 4, draft;
    st.shared.u32 [%r], 0; // zero the map
    bar.warp.sync -1;
    elect.sync _|%leads, -1;
    @%leads tensormap.replace.tile.global_address.shared::cta.b1024.b64 [draft], %in;
    @%leads tensormap.replace.tile.rank.shared::cta.b1024.b32 [draft], 1;
    @%leads tensormap.replace.tile.elemtype.shared::cta.b1024.b32 [draft], 6;
    @%leads tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [draft], 0, 8;
    @%leads tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [draft], 1, 48;
    @%leads tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [draft], 0, 16;
    @%leads tensormap.replace.tile.box_dim.shared::cta.b1024.b32 [draft], 0, 8;
    @%leads tensormap.replace.tile.box_dim.shared::cta.b1024.b32 [draft], 1, 16;
    @%leads tensormap.replace.tile.element_stride.shared::cta.b1024.b32 [draft], 0, 1;
    @%leads tensormap.replace.tile.element_stride.shared::cta.b1024.b32 [draft], 1, 1;
    tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [pool], [draft], 128;
    @!%leads ret;
    cvta.global.u64 %map, pool;
    fence.proxy.tensormap::generic.acquire.gpu [%map], 128; // acquire the map
produce:
    add.u32 %r, %round, 1;
    and.b32 %r, %r, 1;
    { wait: mbarrier.try_wait.parity.shared.b64 %p, [empty], %r; @!%p bra wait; }
    // reuse the stage
    mbarrier.arrive.expect_tx.shared.b64 _, [full], 256; // expect bytes
    mul.lo.u32 %r, %round, 16;
    cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [stage], [%map, {0, %r}], [full];
    // after the load
    add.u32 %round, %round, 1;
    setp.lt.u32 %p, %round, 3;
    @%p bra produce;
    ret;

consumer:
    mov.b32 %a, 0x3c003c00;
    mov.b32 %d0, 0; mov.b32 %d1, 0; mov.b32 %d2, 0; mov.b32 %d3, 0;
    mov.u64 %b, stage;
    shr.u64 %b, %b, 4;
    or.b64 %b, %b, 0x80000;
consume:
    and.b32 %r, %round, 1;
    { wait: mbarrier.try_wait.parity.shared.b64 %p, [full], %r; @!%p bra wait; } // wait for the load
    wgmma.fence.sync.aligned; // fence the registers
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%d0, %d1, %d2, %d3}, {%a, %a, %a, %a}, %b, 1, 1, 1, 1;
    wgmma.commit_group.sync.aligned; // commit the product
    wgmma.wait_group.sync.aligned 0; // wait for the product
    @%leads mbarrier.arrive.shared.b64 _, [empty];
    add.u32 %round, %round, 1;
    setp.lt.u32 %p, %round, 3;
    @%p bra consume;
    // after the loop

    cvt.rzi.u32.f32 %d0, %d0;
    mad.lo.u32 %r, %t, 4, result;
    st.shared.u32 [%r], %d0;
    fence.proxy.async.shared::cta; // fence the sums
    bar.sync 1, 128; // gather the sums
    @%leads cp.async.bulk.global.shared::cta.bulk_group [%out], [result], 512;
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group.read 0; // wait for the store";

/// The outcomes of [`PIPELINE`] once each named line is replaced.
fn pipeline(edits: &[(&str, &str)]) -> BTreeSet<Outcome> {
    let mut lines: Vec<_> = PIPELINE.lines().collect();
    for (name, replacement) in edits {
        *lines.iter_mut().find(|line| line.ends_with(&format!("// {name}"))).unwrap() = replacement;
    }
    outcomes(&lines.join("\n"), [1, 160])
}

#[track_caller]
fn assert_right(edits: &[(&str, &str)]) {
    assert_eq!(pipeline(edits), [Ok(vec![16 * (1 + 2 + 3); OUT_WORDS])].into());
}

/// Some seed stops the kernel with a message that has `problem`.
#[track_caller]
fn assert_stopped(edits: &[(&str, &str)], problem: &str) {
    let messages: Vec<_> = pipeline(edits).into_iter().filter_map(Result::err).collect();
    assert!(messages.iter().any(|message| message.contains(problem)), "{edits:?}: {messages:#?}");
}

const WAIT_FOR_ALL: &str = "wgmma.wait_group.sync.aligned 0;";

#[test]
fn the_pipeline_is_right() {
    assert_right(&[]);
}

#[test]
fn the_registers_of_a_wgmma_cannot_be_used_before_its_wait() {
    for touch in ["add.f32 %d1, %d1, %d1;", "mov.b32 %r, %d2;", "mov.b32 %a, 0;"] {
        assert_stopped(&[("wait for the product", &format!("{touch} {WAIT_FOR_ALL}"))], "has not waited for");
    }
    assert_right(&[("wait for the product", &format!("{WAIT_FOR_ALL} mov.b32 %r, %d2;"))]);
}

#[test]
fn a_wgmma_needs_a_fence_after_any_other_use_of_its_registers() {
    assert_stopped(&[("fence the registers", "")], "no `wgmma.fence`");
    let (write, fence) = ("mov.b32 %a, 0x3c003c00;", "wgmma.fence.sync.aligned;");
    assert_stopped(&[("fence the registers", &format!("{fence} {write}"))], "no `wgmma.fence`");
    assert_right(&[("fence the registers", &format!("{write} {fence}"))]);
}

#[test]
fn a_stage_cannot_be_refilled_while_a_wgmma_reads_it() {
    for edit in [
        ("wait for the product", ""),
        ("wait for the product", "wgmma.wait_group.sync.aligned 1;"),
        ("commit the product", ""),
    ] {
        assert_stopped(&[edit, ("after the loop", WAIT_FOR_ALL)], "still being read");
    }
    for write in ["st.shared.u8 [stage+255], 0;", "cp.async.ca.shared.global [stage], [%in], 4;"] {
        assert_stopped(&[("wait for the product", &format!("{write} {WAIT_FOR_ALL}"))], "still being read");
    }
}

#[test]
fn a_stage_cannot_be_read_before_its_load_is_waited_for() {
    let barrier = [("after the load", "bar.arrive 2, 160;"), ("wait for the load", "bar.sync 2, 160;")];
    assert_stopped(&barrier, "bulk copy that nothing has waited for");
    let one_try = "mbarrier.try_wait.parity.shared.b64 %p, [full], %r;";
    for wait in ["", one_try] {
        assert!(pipeline(&[("wait for the load", wait)]).is_disjoint(&pipeline(&[])), "{wait}");
    }
}

#[test]
fn a_wrong_count_of_bytes_is_named() {
    for (bytes, problem) in [(240, "16 more bytes than it expected"), (272, "16 bytes that never come")] {
        let expect = format!("mbarrier.arrive.expect_tx.shared.b64 _, [full], {bytes};");
        assert_stopped(&[("expect bytes", &expect)], problem);
    }
    assert_stopped(&[("expect bytes", "mbarrier.arrive.shared.b64 _, [full];")], "nothing has waited for");
}

#[test]
fn an_ordinary_write_to_shared_memory_needs_a_proxy_fence() {
    let (problem, fence) = ("no `fence.proxy.async`", "fence.proxy.async;");
    assert_stopped(&[("fence the sums", "")], problem);
    assert_stopped(&[("fence the sums", "fence.proxy.async.global; fence.sc.sys;")], problem);
    assert_stopped(&[("fence the sums", &format!("@%leads {fence}"))], problem);
    assert_right(&[
        ("fence the sums", ""),
        ("gather the sums", &format!("bar.sync 1, 128; @%leads {fence}")),
    ]);

    // A bulk load must not overtake the write either.
    assert_stopped(&[("reuse the stage", "st.shared.u32 [stage], 0;")], problem);
    assert_right(&[("reuse the stage", &format!("st.shared.u32 [stage], 0; {fence}"))]);

    // A `cp.async` writes when it is waited for.
    let (copy, wait) = ("cp.async.ca.shared.global [stage], [%in], 4;", "cp.async.wait_all;");
    assert_stopped(&[("reuse the stage", &format!("{copy} {fence} {wait}"))], problem);
    assert_right(&[("reuse the stage", &format!("{copy} {wait} {fence}"))]);
}

#[test]
fn a_tensor_map_needs_its_fences() {
    assert_stopped(&[("zero the map", "")], "not a tensor map");
    assert_stopped(&[("acquire the map", "")], "has not acquired it");

    let edit = "tensormap.replace.tile.global_dim.global.b1024.b32 [pool], 1, 64;";
    let release = "fence.proxy.tensormap::generic.release.gpu;";
    let acquire = "fence.proxy.tensormap::generic.acquire.gpu [%map], 128;";
    assert_stopped(&[("reuse the stage", &format!("{edit} {release}"))], "has not acquired it");
    assert_stopped(&[("reuse the stage", &format!("{edit} {acquire}"))], "before releasing it");
    assert_right(&[("reuse the stage", &format!("{edit} {release} {acquire}"))]);
    assert_stopped(&[("after the load", &format!("{edit} {release} {acquire}"))], "changed while a copy");
}

#[test]
fn a_block_cannot_end_or_write_while_a_bulk_copy_uses_its_shared_memory() {
    assert_stopped(&[("wait for the store", "")], "the block ends while");
    assert_stopped(&[("wait for the store", "cp.async.bulk.wait_group 1;")], "the block ends while");
    assert_stopped(&[("wait for the store", "@%leads st.shared.u32 [result], 0;")], "still being read");
    assert_stopped(&[("after the load", "ret;"), ("wait for the load", "ret;")], "the block ends while");
}

/// Bulk-loads the words from `%out + 128` on, and puts the first of them at `%out`.
const LOAD: &str = "
    mbarrier.init.shared.b64 [full], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [full], 16;
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [stage], [%out+128], 16, [full];
    { wait: mbarrier.try_wait.parity.shared.b64 %p, [full], 0; @!%p bra wait; }
    ld.shared.u32 %r, [stage];
    st.global.u32 [%out], %r;";

const STORE: &str = "st.global.u32 [%out+128], 7;";

fn first_words(body: &str, blocks: u32) -> Vec<u32> {
    let words: BTreeSet<_> = outcomes(body, [blocks, 1]).into_iter().map(|words| words.unwrap()[0]).collect();
    words.into_iter().collect()
}

/// Block 1 runs `send` and raises a flag. Block 0 runs `prepare`, acquires the flag, and runs `receive`.
fn message(send: &str, prepare: &str, receive: &str) -> Vec<u32> {
    let body = format!(
        "setp.eq.u32 %p, %ctaid.x, 0;
         @%p bra receive;
         {send}
         st.release.gpu.u32 [%flag], 1;
         {{ wait: ld.relaxed.gpu.u32 %r, [%flag]; setp.ne.u32 %p, %r, 2; @%p bra wait; }}
         ret;
         receive: {prepare}
         {{ wait: ld.acquire.gpu.u32 %r, [%flag]; setp.eq.u32 %p, %r, 0; @%p bra wait; }}
         {receive}
         st.relaxed.gpu.u32 [%flag], 2;"
    );
    first_words(&body, 2)
}

#[test]
fn a_bulk_load_misses_its_own_blocks_store_without_a_proxy_fence() {
    for (fence, word) in [
        ("", 0),
        ("fence.sc.sys;", 0),
        ("fence.proxy.async.shared::cta;", 0),
        ("fence.proxy.async.global;", 7),
    ] {
        assert_eq!(first_words(&format!("{STORE} {fence} {LOAD}"), 1), [word], "{fence}");
    }
}

#[test]
fn a_bulk_load_misses_another_blocks_store_without_a_proxy_fence_after_the_acquire() {
    assert_eq!(message(STORE, "", &format!("fence.proxy.async; {LOAD}")), [7]);
    assert_eq!(message(STORE, "", LOAD), [0]);
    assert_eq!(message(STORE, "fence.proxy.async;", LOAD), [0]);
}

#[test]
fn a_release_carries_a_bulk_store_only_after_a_wait_for_its_writes() {
    let send = |wait: &str| {
        let store = format!(
            "st.shared.v4.u32 [result], {{7, 7, 7, 7}};
             fence.proxy.async;
             cp.async.bulk.global.shared::cta.bulk_group [%out+128], [result], 16;
             cp.async.bulk.commit_group;
             cp.async.bulk.{wait} 0;"
        );
        message(&store, "", "ld.global.u32 %r, [%out+128]; st.global.u32 [%out], %r;")
    };
    assert_eq!(send("wait_group"), [7]);
    assert_eq!(send("wait_group.read"), [0, 7]);
}

#[test]
fn any_thread_may_be_elected() {
    let leaders = outcomes("elect.sync %r|%p, -1; @%p st.global.u32 [%out], %t;", [1, 32]);
    assert!(leaders.len() > 8, "{leaders:?}");
}

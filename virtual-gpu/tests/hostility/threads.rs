//! Threads, blocks, and the memory model of ordinary accesses.

use std::collections::BTreeSet;

use virtual_gpu::{Arch, Counts, Error, Launch, Machine, Module};

const WORDS: usize = 256;

/// Runs `body` with `%out` at zeroed words, `%t` the thread, `%b` the block, and `%mine` its word of `shared`.
fn run(
    body: &str,
    [blocks, threads]: [u32; 2],
    shared_bytes: u32,
    seed: u64,
) -> Result<(Vec<u32>, Counts), Error> {
    let module = Module::parse(&format!(
        ".version 8.0 .target sm_80 .address_size 64
         .extern .shared .align 16 .b8 shared[];
         .entry test(.param .u64 out) {{
             .reg .b64 %out, %at; .reg .b32 %t, %b, %mine, %r<256>; .reg .pred %p;
             ld.param.u64 %out, [out];
             mov.u32 %t, %tid.x;
             mov.u32 %b, %ctaid.x;
             mad.lo.u32 %mine, %t, 4, shared;
             {body}
         }}"
    ))?;
    let mut machine = Machine::new(Arch::SM_80, seed);
    let out = machine.upload(&[0; 4 * WORDS]);
    let launch = Launch { grid: [blocks, 1, 1], block: [threads, 1, 1], shared_bytes, arguments: vec![out] };
    let counts = machine.run(module.kernel("test")?, launch)?;
    let words =
        machine.download(out, 4 * WORDS).as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    Ok((words, counts))
}

/// The different outcomes of 20 seeds, in the first `length` words.
fn outcomes(body: &str, size: [u32; 2], length: usize) -> Vec<Vec<u32>> {
    let outcome = |seed| run(body, size, 1024, seed).unwrap().0[..length].to_vec();
    (0..20).map(outcome).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Block 1 stores 7 and raises a flag. Block 0 waits for the flag, and puts what it then reads in the first word.
fn message(raise: &str, poll: &str) -> Vec<Vec<u32>> {
    let body = format!(
        "setp.eq.u32 %p, %b, 0;
         @%p bra receive;
         st.global.u32 [%out+128], 7;
         {raise} [%out+256], 1;
         ret;
         receive:
         {poll}
         setp.eq.u32 %p, %r0, 0;
         @%p bra receive;
         ld.global.u32 %r1, [%out+128];
         st.global.u32 [%out], %r1;"
    );
    outcomes(&body, [2, 1], 1)
}

const ACQUIRE: &str = "ld.acquire.gpu.u32 %r0, [%out+256];";

#[test]
fn a_release_and_an_acquire_carry_a_store() {
    assert_eq!(message("st.release.gpu.u32", ACQUIRE), [[7]]);
    assert_eq!(message("red.release.sys.add.u32", "atom.acquire.gpu.or.b32 %r0, [%out+256], 0;"), [[7]]);
    assert_eq!(
        message("fence.sc.gpu; st.relaxed.gpu.u32", "ld.volatile.u32 %r0, [%out+256]; membar.gl;"),
        [[7]]
    );
}

#[test]
fn a_store_is_late_without_a_release_of_enough_scope() {
    for raise in ["st.relaxed.gpu.u32", "st.release.cta.u32", "fence.acq_rel.cta; red.relaxed.sys.add.u32"] {
        assert_eq!(message(raise, ACQUIRE), [[0]], "{raise}");
    }
}

#[test]
fn a_load_is_stale_without_an_acquire_of_enough_scope() {
    for poll in ["ld.relaxed.sys.u32 %r0, [%out+256];", "ld.acquire.cta.u32 %r0, [%out+256];"] {
        assert_eq!(message("st.release.sys.u32", poll), [[0]], "{poll}");
    }
}

#[test]
fn a_copy_that_starts_before_the_acquire_may_be_stale() {
    let copy = "cp.async.ca.shared.global [shared], [%out+128], 4;";
    let receive = |before, after| {
        let body = format!(
            "setp.eq.u32 %p, %b, 0;
             @%p bra receive;
             st.global.u32 [%out+128], 7;
             st.release.gpu.u32 [%out+256], 1;
             ret;
             receive: {before}
             poll: {ACQUIRE}
             setp.eq.u32 %p, %r0, 0;
             @%p bra poll;
             {after}
             cp.async.wait_all;
             ld.shared.u32 %r1, [shared];
             st.global.u32 [%out], %r1;"
        );
        outcomes(&body, [2, 1], 1)
    };
    assert_eq!(receive("", copy), [[7]]);
    assert_eq!(receive(copy, ""), [[0], [7]]);
}

#[test]
fn the_destination_of_a_copy_cannot_be_reused_before_its_wait() {
    let copy = "cp.async.ca.shared.global [shared+8], [%out], 4;";
    let reuse =
        |next: &str| run(&format!("{copy} {next}"), [1, 1], 16, 0).map(drop).map_err(|it| it.to_string());
    for write in [copy, "st.shared.u8 [shared+11], 0;", "st.shared.v4.u32 [shared], {0, 0, 0, 0};"] {
        assert!(reuse(write).unwrap_err().contains("`cp.async` that nothing has waited for"), "{write}");
        assert_eq!(reuse(&format!("cp.async.wait_all; {write}")), Ok(()));
    }
    assert_eq!(reuse("st.shared.u64 [shared], 0; st.shared.u8 [shared+12], 0;"), Ok(()));
}

#[test]
fn a_strong_load_never_goes_back_to_an_older_value() {
    let body = "setp.eq.u32 %p, %b, 0;
                @%p bra receive;
                st.relaxed.gpu.u32 [%out+256], 1;
                ret;
                receive:
                ld.relaxed.gpu.u32 %r0, [%out+256];
                setp.eq.u32 %p, %r0, 0;
                @%p bra receive;
                ld.relaxed.gpu.u32 %r0, [%out+256];
                ld.global.u32 %r1, [%out+256];
                st.global.v2.u32 [%out], {%r0, %r1};";
    assert_eq!(outcomes(body, [2, 1], 2), [[1, 1]]);
}

#[test]
fn an_atomic_of_too_narrow_a_scope_loses_updates() {
    let total = |scope| outcomes(&format!("red.relaxed.{scope}.global.add.u32 [%out], 1;"), [8, 1], 1);
    assert_eq!(total("gpu"), [[8]]);
    assert!(total("cta").iter().all(|total| total[0] < 8));
}

#[test]
fn another_block_can_come_between_two_atomics() {
    let body = "atom.add.u32 %r0, [%out+128], 1; atom.add.u32 %r1, [%out+128], 1;
                sub.u32 %r0, %r1, %r0; red.max.u32 [%out], %r0;";
    assert!(outcomes(body, [4, 1], 1).iter().any(|distance| distance[0] > 1));
}

#[test]
fn threads_get_out_of_step_within_a_warp_and_between_warps() {
    for (threads, distance) in [(32, 1), (64, 32)] {
        let exchange = |barrier| {
            let body = format!(
                "st.shared.u32 [%mine], %t;
                 {barrier}
                 xor.b32 %mine, %mine, {};
                 ld.shared.u32 %r0, [%mine];
                 mad.wide.u32 %at, %t, 4, %out;
                 st.global.u32 [%at], %r0;",
                4 * distance
            );
            outcomes(&body, [1, threads], threads as usize)
        };
        let right: Vec<u32> = (0..threads).map(|thread| thread ^ distance).collect();
        assert!(!exchange("").contains(&right));
        assert_eq!(exchange("bar.sync 0;"), [right]);
    }
}

#[test]
fn a_seed_decides_the_order_of_blocks() {
    let body = "atom.add.u32 %r0, [%out+1020], 1; mad.wide.u32 %at, %r0, 4, %out; st.global.u32 [%at], %b;";
    let orders = outcomes(body, [200, 1], 200);
    assert_eq!(orders.len(), 20);
    assert_eq!(outcomes(body, [200, 1], 200), orders);
    assert!(orders.iter().all(|order| order.iter().copied().collect::<BTreeSet<_>>().into_iter().eq(0..200)));
}

#[test]
fn registers_and_shared_memory_start_as_nans() {
    let (words, _) =
        run("ld.shared.u32 %r1, [%mine]; st.global.v2.u32 [%out], {%r0, %r1};", [1, 1], 4, 0).unwrap();
    assert!(words[..2].iter().all(|&word| f32::from_bits(word).is_nan()), "{words:x?}");
}

/// Whether all the blocks are resident at once: each waits for the rest, keeping `registers` values meanwhile.
fn are_resident(size: [u32; 2], shared_bytes: u32, registers: usize) -> bool {
    let each = |line: fn(usize) -> String| (2..2 + registers).map(line).collect::<String>();
    let body = format!(
        "setp.ne.u32 %p, %t, 0;
         @%p ret;
         {}
         red.add.u32 [%out], 1;
         mov.u32 %r1, %nctaid.x;
         wait:
         ld.relaxed.gpu.u32 %r0, [%out];
         setp.lt.u32 %p, %r0, %r1;
         @%p bra wait;
         {}",
        each(|index| format!("ld.global.u32 %r{index}, [%out+{}];", 4 * index)),
        each(|index| format!("st.global.u32 [%out+{}], %r{index};", 4 * index)),
    );
    let outcome = run(&body, size, shared_bytes, 0);
    outcome.inspect_err(|error| assert!(error.to_string().contains("never comes"), "{error}")).is_ok()
}

/// The card has 16 multiprocessors, each with 2,048 threads, 65,536 registers and 164 KiB.
#[test]
fn only_the_blocks_that_fit_are_resident() {
    for (most, threads, shared_bytes, registers) in
        [(32, 1024, 0, 0), (16, 32, 100 << 10, 0), (16, 256, 0, 150)]
    {
        assert!(are_resident([most, threads], shared_bytes, registers));
        assert!(!are_resident([most + 1, threads], shared_bytes, registers));
    }
}

#[test]
fn a_launch_counts_what_it_does() {
    let body = "bar.sync 0; setp.eq.u32 %p, %t, 0; @%p fence.sc.sys; fence.sc.gpu; @%p st.release.sys.u32 [%out], 1; ret;";
    let (_, counts) = run(body, [3, 70], 0, 0).unwrap();
    assert_eq!(
        counts,
        Counts { instructions: 3 * 70 * 10, barriers: 3, system_fences: 3 * 2, ..Counts::default() }
    );
}

//! The instructions of packets, of waits for many flags, and of a kernel that bounds its block.

use iris_compiler::ir::Kernel;
use iris_compiler::{Gfx, Sm, Stage, Target};

use crate::assembly::{Listing, Stack, amd, check_code_objects, check_with_ptxas, notes};
use crate::common::compiler;

const SM_90: Target = Target::Nvidia(Sm::Sm90);

/// Sends a tile of `bf16` as packets, and receives another.
fn relay() -> Kernel {
    "kernel relay(%src: ptr, %outbox: ptr, %inbox: ptr, %lines: u64, %flag: u64) {
        threads 512
        registers 64
        %sent: bf16[4096] = load bf16[4096] at %src
        %0: u32[1024, 2] = repack %sent of [4096]
        %1: u64[1024, 2] = cast %0
        %2: u64[1024, 2] = or %1, %flag
        atomic.relaxed.system store %2 on u64[1024, 2] at %outbox, stride 2, live %lines x 2
        %3: u64[1024, 2], %gave_up: bool = poll.relaxed all u64[1024, 2] at %inbox, stride 2, live %lines x 2 \
            until bits(18446744069414584320) %flag
        stop if %gave_up with timeout
        %4: u32[1024, 2] = cast %3
        %received: bf16[4096] = repack %4 of [1024, 2]
        store %received to bf16[4096] at %src
    }"
    .parse()
    .unwrap()
}

fn count(listing: &Listing, text: &str) -> usize {
    listing.0.iter().filter(|line| line.contains(text)).count()
}

#[test]
fn packets_move_in_pairs_with_no_fence() {
    let ptx = Listing::new(&relay(), SM_90);
    for access in ["st.relaxed.sys.global.v2.b64", "ld.relaxed.sys.global.v2.b64"] {
        assert_eq!(count(&ptx, access), 2, "{ptx}");
    }
    // The abort word is the only thing that is acquired, and only a fault's record is released.
    assert_eq!([count(&ptx, "ld.acquire.sys.global.b64"), count(&ptx, "fence.acq_rel")], [0, 0], "{ptx}");
    // One vote is the check for an earlier fault, and the other ends the wait.
    assert_eq!(count(&ptx, ".red.or"), 2, "{ptx}");

    let amd = Listing::new(&relay(), Target::Amd(Gfx::Gfx942));
    let is_packet = |line: &&String| line.starts_with("global_store_dwordx2") && line.ends_with("sc0 sc1");
    assert!(amd.0.iter().filter(is_packet).count() >= 4, "{amd}");
    check_code_objects(&relay(), Stack::Forbidden);
}

#[test]
fn a_wait_for_many_flags_acquires_without_a_fence_on_nvidia() {
    let text = "kernel meet(%flags: ptr, %round: u64) {
        %0: u64[8], %1: bool = poll.acquire all u64[8] at %flags until reached %round
    }";
    let ptx = Listing::new(&text.parse().unwrap(), SM_90);
    assert!(count(&ptx, "ld.acquire.sys.global.b64") > 0 && count(&ptx, "fence") == 0, "{ptx}");
}

/// It holds two tiles at once, which would take 128 registers in each of 64 threads.
fn crowded(registers: u32) -> Kernel {
    let text = format!(
        "kernel crowded(%a: ptr, %b: ptr) {{
            threads 64
            registers {registers}
            %0: f32[4096] = load f32[4096] at %a
            %1: f32[4096] = load f32[4096] at %b
            fence.acq_rel.device
            store %0 to f32[4096] at %b
            store %1 to f32[4096] at %a
        }}"
    );
    text.parse().unwrap()
}

#[test]
fn a_kernel_gets_the_threads_and_registers_that_it_asks_for() {
    let ptx = compiler().dump(&relay(), SM_90, Stage::Asm).unwrap();
    assert!(ptx.contains(".reqntid 512") && ptx.contains(".maxnreg 64"), "{ptx}");
    // AMD allows twice the number.
    for target in amd() {
        let [few, many] = [48, 255]
            .map(|limit| notes(&compiler().compile(&crowded(limit), target).unwrap().code, ".vgpr_count")[0]);
        assert!((88..=96).contains(&few) && many > 128, "{target} takes {few} and {many}");
    }
}

/// It holds 48 scalars of 64 bits across a wait, which would take 96 registers if each thread kept its own.
fn many_scalars() -> Kernel {
    let each = |line: fn(u32) -> String| String::from_iter((0..48).map(line));
    let loads = each(|index| format!("%s{index}: u64 = load u64 at %a\n"));
    let stores = each(|index| format!("store %s{index} to u64 at %b\n"));
    let text = format!(
        "kernel many_scalars(%a: ptr, %b: ptr) {{
            threads 512
            registers 64
            {loads}
            %0: u64[8], %1: bool = poll.acquire all u64[8] at %a until eq 1
            {stores}
        }}"
    );
    text.parse().unwrap()
}

#[test]
fn scalars_take_few_of_a_threads_registers_on_amd() {
    check_code_objects(&many_scalars(), Stack::Forbidden);
}

#[test]
#[ignore = "needs ptxas"]
fn scalars_take_few_of_a_threads_registers_on_nvidia() {
    check_with_ptxas(&many_scalars(), Stack::Forbidden);
}

#[test]
#[ignore = "needs ptxas"]
fn packets_assemble_without_a_spill() {
    check_with_ptxas(&relay(), Stack::Forbidden);
}

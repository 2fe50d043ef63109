//! The waits and fences in Hopper's PTX are needed: without each kind, the virtual GPU stops or the result is wrong.

use iris_compiler::ir::Shape;

use super::device::{Arg, Devices, Outcome};
use super::gemm::{Case, Gemm, Variation};
use super::{copy, prepare_copy, span};

const SEEDS: u64 = 4;

/// A mistake: the text of an instruction, and how many of its first occurrences are kept. The others are dropped.
type Mistake = (&'static str, usize);

/// The consumers' code comes first in the PTX.
const CONSUMERS_TOO: usize = 0;
const ONLY_PRODUCERS: usize = 1;

fn plant(ptx: &str, (instruction, kept): Mistake) -> String {
    let mut lines: Vec<_> = ptx.lines().map(String::from).collect();
    for line in lines.iter_mut().filter(|line| line.contains(instruction)).skip(kept) {
        // A wait for an mbarrier has a result, and now always succeeds.
        let result = line.split_whitespace().nth(1).filter(|_| line.contains("try_wait"));
        *line = result.map_or_else(String::new, |result| format!("setp.eq.u32 {result} 0, 0;"));
    }
    lines.join("\n")
}

/// The PTX must be right under every seed, and with each mistake wrong under some seed.
fn check(mut devices: Devices, (args, memory, expected): (Vec<Arg>, Vec<u8>, Outcome), mistakes: &[Mistake]) {
    let ptx = devices.ptx().to_owned();
    let mut is_right = |ptx: &str| {
        (0..SEEDS).all(|seed| {
            devices.load(ptx.as_bytes(), seed);
            devices.try_on_gpu(1, &args, &memory).is_ok_and(|outcome| outcome == expected)
        })
    };
    assert!(is_right(&ptx));
    let unnoticed = Vec::from_iter(mistakes.iter().filter(|&&mistake| is_right(&plant(&ptx, mistake))));
    assert!(unnoticed.is_empty(), "{unnoticed:?}");
}

/// One program multiplies two tiles, and goes round its stages twice for each.
fn check_product(variation: Variation, adjust: fn(Case) -> Case, mistakes: &[Mistake]) {
    let gemm = Gemm { variation, ..Gemm::of([64, 16, 16]) };
    check(gemm.check(&[]), gemm.prepare(adjust(Case::of([128, 16, 300]))), mistakes);
}

#[test]
fn in_a_product_by_tma() {
    let mistakes = [
        ("try_wait", CONSUMERS_TOO),
        ("try_wait", ONLY_PRODUCERS),
        ("mbarrier.arrive.shared", 0),
        ("mbarrier.arrive.expect_tx", 0),
        ("fence.proxy.async.shared", 0),
        ("fence.proxy.tensormap", 0),
        ("wgmma.fence", 0),
        ("wgmma.wait_group.sync.aligned 0", 0),
        ("wgmma.wait_group.sync.aligned 1", 0),
        ("bar.warp.sync", 0),
    ];
    check_product(Variation::Plain, |case| case, &mistakes);
}

#[test]
fn in_a_producers_plain_fetches() {
    let mistakes = [
        ("try_wait", ONLY_PRODUCERS),
        ("fence.proxy.async.shared", ONLY_PRODUCERS),
        ("cp.async.wait_group 0", 0),
        ("cp.async.wait_group 1", 0),
        ("bar.sync \t2,", 0),
    ];
    check_product(Variation::Plain, |case| Case { skip: 2, ..case }, &mistakes);
}

/// The consumers' second arrival tells the producers that they have left. The last wait is for the copies in flight.
#[test]
fn in_a_pipeline_that_a_fault_abandons() {
    let mistakes = [("mbarrier.arrive.shared", 3), ("try_wait", 3)];
    check_product(Variation::Abandoning, |case| Case { fault_at: 32, ..case }, &mistakes);
}

#[test]
fn in_a_product_with_no_producer() {
    let mistakes = [
        ("fence.proxy.async", 0),
        ("cp.async.wait_group", 0),
        ("wgmma.wait_group.sync.aligned 1", 0),
        ("bar.sync", 0),
    ];
    check_product(Variation::Masked, |case| case, &mistakes);
}

#[test]
fn in_a_bulk_copy() {
    let shape = Shape { rows: 40, cols: 128 };
    let mistakes = [("try_wait", 0), ("cp.async.bulk.wait_group.read", 0), ("cp.async.bulk.wait_group 0", 0)];
    check(Devices::new(&copy(shape)), prepare_copy(shape, span(shape), 128), &mistakes);
}

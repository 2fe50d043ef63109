//! A GPU's launch picks a kernel's fast variant or its general one. The results and the faults are the same in both.

use iris::Result;
use iris::artifacts::{Artifact, capture};
use iris::compiler::Stage;
use iris::kernel::Kernel;
use iris::prelude::*;

use crate::{POISON, poisoned};

const BLOCK: usize = 256;

#[iris_kernel]
fn send(src: View<u32>, dst: Symmetric<u32>, signals: Signals, peer: Rank) {
    let at = program_id() * BLOCK;
    put_signal(src.tile::<BLOCK>(at), dst.tile::<BLOCK>(at), signals.at(program_id()), peer);
}

#[iris_kernel]
fn take(signals: Signals) {
    wait(signals.at(program_id()), 1);
}

/// Each program reads all of its row before it writes any of it.
#[iris_kernel]
fn subtract_from_greatest(x: Matrix<u32>, out: Matrix<u32>) {
    let row = load(x.row(program_id()).tile::<BLOCK>(0));
    store(out.row(program_id()).tile::<BLOCK>(0), row.reduce(Reduction::Max) - row);
}

/// The `assume` lines of the code that aligned, disjoint arguments get on `target`.
fn facts(kernel: &Kernel, target: &str) -> Result<Vec<String>> {
    let text = kernel.dump_fast(target.parse().unwrap(), Stage::IrPreFusion)?;
    Ok(text.lines().filter_map(|line| line.trim().strip_prefix("assume ")).map(Into::into).collect())
}

#[test]
fn a_kernel_asks_for_the_facts_that_it_can_use() -> Result<()> {
    let expected = [
        "translated %dst.on.peer = %dst to rank %peer",
        "translated %signals.data.on.peer = %signals.data to rank %peer",
        "atomics on rank %peer",
        "multiple %src of 16",
        "multiple %dst.on.peer of 16",
        "at_most %src.len, %dst.len",
        "grid 0 within %signals.data.len / 16",
        "disjoint u32[%src.len] at %src and u32[%dst.len] at %dst.on.peer",
        "disjoint u32[%src.len] at %src and u64[%signals.data.len] at %signals.data.on.peer",
        "disjoint u32[%dst.len] at %dst.on.peer and u64[%signals.data.len] at %signals.data.on.peer",
    ];
    assert_eq!(facts(send::kernel()?, "sm_90")?, expected);
    assert!(facts(send::kernel()?, "host")?.is_empty() && facts(take::kernel()?, "sm_90")?.is_empty());
    for kernel in [send::kernel()?, subtract_from_greatest::kernel()?] {
        let text = kernel.dump_fast("gfx942".parse().unwrap(), Stage::IrPostFusion)?;
        for test in ["stop if", "report", "one pass if", "barrier", "= translate"] {
            assert!(!text.contains(test), "{test} is in {text}");
        }
    }
    Ok(())
}

/// Runs `launch`, and checks which variant it was the first to need.
fn expect_variant(ctx: &Context, variant: Option<bool>, launch: impl FnOnce() -> Result<()>) -> Result<()> {
    let [text] = capture(ctx, [Artifact::IrPreFusion], launch)?;
    if ctx.device().is_simt() || ctx.device().is_gpu() {
        assert_eq!((!text.is_empty()).then(|| text.contains("assume")), variant, "{text}");
    }
    Ok(())
}

const FAST: Option<bool> = Some(true);
const GENERAL: Option<bool> = Some(false);
const KNOWN: Option<bool> = None;

#[iris::test(ranks = [2], devices = all)]
fn one_buffer_on_two_ranks_is_disjoint_and_on_one_rank_is_not(ctx: &Context) -> Result<()> {
    const LEN: usize = 2 * BLOCK + 3;
    let own = 1000 * ctx.rank().index() as u32;
    let (data, signals) = (ctx.from_fn(LEN + 4, |i| own + i as u32)?, ctx.signals(3)?);
    let (start, shifted) = (data.slice(..LEN)?, data.slice(4..)?);
    let mut expected = data.to_vec()?;
    ctx.barrier()?;
    if ctx.rank().index() == 0 {
        expect_variant(ctx, FAST, || send::launch(ctx, 3, &start, &shifted, &signals, ctx.next_rank()))?;
    } else {
        take::launch(ctx, 3, &signals)?;
        expected.splice(4.., 0..LEN as u32);
    }
    assert_eq!(data.to_vec()?, expected);
    ctx.barrier()?;

    let tile = start.slice(..BLOCK)?;
    expect_variant(ctx, GENERAL, || send::launch(ctx, 1, &tile, &shifted, &signals, ctx.rank()))?;
    expected.copy_within(..BLOCK, 4);
    assert_eq!(data.to_vec()?, expected);
    Ok(())
}

#[iris::test(ranks = [1], devices = all)]
fn a_misaligned_start_or_stride_and_an_overlap_each_take_the_general_variant(ctx: &Context) -> Result<()> {
    let check = |variant, x: Buffer<u32>, out: Buffer<u32>| {
        let values = x.to_vec()?;
        let rows = values.chunks(x.cols()).map(|row| (row, row.iter().max().unwrap()));
        let expected: Vec<_> = rows.flat_map(|(row, most)| row.iter().map(move |it| most - it)).collect();
        expect_variant(ctx, variant, || subtract_from_greatest::launch(ctx, x.rows(), &x, &out))?;
        assert_eq!(out.to_vec()?, expected, "{x:?} to {out:?}");
        Ok(())
    };
    let block = |stride: usize, start: usize, cols: usize| {
        ctx.random_integers([3, stride], 0..1000_u32, 7)?.block(.., start..start + cols)
    };
    check(GENERAL, block(BLOCK + 4, 1, BLOCK)?, block(BLOCK, 0, BLOCK)?)?;
    check(KNOWN, block(BLOCK, 0, BLOCK)?, block(BLOCK + 1, 0, BLOCK)?)?;
    let row = block(BLOCK + 4, 0, BLOCK + 4)?.slice_rows(..1)?;
    check(KNOWN, row.block(.., ..BLOCK)?, row.block(.., 4..)?)?;
    check(FAST, block(BLOCK + 8, 4, BLOCK)?, block(BLOCK, 0, BLOCK)?)?;
    check(KNOWN, block(BLOCK, 0, 77)?, block(80, 0, 77)?)
}

/// Defines a test that `send` reports a mistake, after a launch of its fast variant with the same buffers.
macro_rules! mistakes {
    ($($name:ident: $programs:literal programs, room for $room:expr, to rank $peer:literal => $cause:literal;)*) => {$(
        #[iris::test(ranks = [1], devices = all)]
        fn $name(ctx: &Context) -> Result<()> {
            let (src, dst, signals) = (ctx.ones::<u32>(2 * BLOCK)?, poisoned::<u32>(ctx, 2 * BLOCK)?, ctx.signals(2)?);
            expect_variant(ctx, FAST, || send::launch(ctx, 2, &src, &dst, &signals, ctx.rank()))?;
            let launched = send::launch(ctx, $programs, &src, &dst.slice(..$room)?, &signals, Rank::new($peer));
            let error = launched.and_then(|()| ctx.synchronize()).unwrap_err().to_string();
            assert!(error.contains("`send` faulted") && error.contains($cause), "{error}");
            Ok(())
        }
    )*};
}

mistakes! {
    a_bad_rank_still_faults: 2 programs, room for 2 * BLOCK, to rank 16_384 => "rank 16384 is out of range for a world of 1";
    a_short_destination_still_faults: 2 programs, room for BLOCK + 4, to rank 0 => "256 elements but the destination has room for 4";
    a_missing_signal_still_faults: 3 programs, room for 2 * BLOCK, to rank 0 => "signal slot 2 is out of range for 2 slots";
}

#[iris_kernel]
fn divide(x: View<u32>, out: View<u32>, divisor: u32) {
    store(out.tile::<BLOCK>(0), load(x.tile::<BLOCK>(0)) + 8 / divisor);
}
const LINE_OF_DIVISION: u32 = line!() - 2;

#[iris::test(ranks = [1], devices = all)]
fn a_fault_in_the_fast_variant_names_its_kernel_and_line(ctx: &Context) -> Result<()> {
    let (x, out) = (ctx.ones::<u32>(BLOCK)?, poisoned::<u32>(ctx, BLOCK)?);
    expect_variant(ctx, FAST, || divide::launch(ctx, 1, &x, &out.slice(..8)?, 2))?;
    assert_eq!(out.to_vec()?[7..9], [5, POISON.cast()]);
    let error = divide::launch(ctx, 1, &x, &out, 0).and_then(|()| ctx.synchronize()).unwrap_err().to_string();
    let place = format!("`divide` faulted on rank 0 at {}:{LINE_OF_DIVISION}: division by zero", file!());
    assert!(error.contains(&place), "{error}");
    Ok(())
}

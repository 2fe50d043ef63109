//! The virtual GPU can fail. Each check passes on Iris's PTX. Once one mistake is planted in it, the check gives a
//! wrong result, or a kernel faults or is stopped. The compiler's tests do the same for the rest of Hopper's waits and
//! fences.

use iris::prelude::*;
use iris::{Result, run_ranks_with};

use crate::calls::Call;
use crate::calls::collective::{Collective, CollectiveCall, Home, Layout};
use crate::calls::product::{Form, Product, ProductCall};
use crate::support::Child;

/// Each line is a test: the check, the card if it is not an H100, the kernel to edit if not all, and the edit of the PTX
/// that must break it.
macro_rules! mistakes {
    ($($test:ident: $check:ident $(on $capability:literal)? $(in $kernel:literal)? $(, $edit:expr)?;)*) => {
        for_each_vendor!(@module cuda_only_needs_cargo Cuda $($test)*);
        $(fn $test(child: Child) {
            $(let child = child.set("VIRTUAL_GPU_CAPABILITY", $capability);)?
            $(let child = child.set("VIRTUAL_GPU_REWRITE_IN", $kernel);)?
            run(child, $check, [$($edit,)? ""][0]);
        })*
    };
}

/// Narrows each fence and each release to the block, where it does nothing for a peer.
const NO_FENCE: &str = r"\.(acq_rel|release)\.sys => .${1}.cta";
const NO_ACQUIRE: &str = r"ld\.acquire\.sys => ld.relaxed.sys";
/// A wait masks the flags out of a line's two packets, and then compares each.
const NO_FLAG_TEST: &str = r"(-4294967296;\s+(?:\.loc.*\s+)*)setp\.ne\.b64\s+(%p\d+),.*\s+(?:\.loc.*\s+)*setp\.ne\.b64\s+(%p\d+),.* => $1 mov.pred $2, 0; mov.pred $3, 0;";
/// In the library's sums, LLVM makes that one test: of the larger of the two packets' differences from the flag.
const NO_MERGED_FLAG_TEST: &str =
    r"(max\.u64.*\s+(?:\.loc.*\s+)*)setp\.gt\.u64\s+(%p\d+), %rd\d+, 4294967295; => $1 mov.pred $2, 0;";
/// Copies the flag of a line's first packet into its second, as if the line were loaded atomically.
const ONE_FLAG_FOR_TWO: &str = r"ld\.relaxed\.sys\.global\.v2\.b64\s+\{(%rd\d+), (%rd\d+)\}.*; => $0 { .reg .b32 %half<4>; mov.b64 {%half0, %half1}, $1; mov.b64 {%half2, %half3}, $2; mov.b64 $2, {%half2, %half1}; }";

mistakes! {
    signals_are_right: signals;
    no_release: signals, r"\.(release|acq_rel)\.sys\.global => .relaxed.sys.global";
    no_acquire: signals, r"\.(acquire|acq_rel)\.sys\.global => .relaxed.sys.global";
    a_release_to_the_gpu_alone: signals, r"\.release\.sys => .release.gpu";
    an_acquire_from_the_gpu_alone: signals, r"\.(acquire|acq_rel)\.sys\.global => .${1}.gpu.global";
    no_barrier_around_signals: signals, r"bar\.sync\s+0; =>";

    the_last_signal_is_right: last_signal;
    no_release_before_the_end: last_signal, r"\.release\.sys\.global => .relaxed.sys.global";
    a_narrow_release_before_the_end: last_signal, r"\.release\.sys => .release.gpu";

    fences_are_right: fences;
    no_fence: fences, r"fence\.acq_rel\.sys; =>";
    a_fence_for_the_gpu_alone: fences, r"fence\.acq_rel\.sys => fence.acq_rel.gpu";

    packets_are_right: packets;
    no_test_of_a_packets_flag: packets, NO_FLAG_TEST;
    one_flag_for_two_packets: packets, ONE_FLAG_FOR_TWO;

    small_sums_are_right: small_sums;
    no_test_of_a_flag_in_small_sums: small_sums, NO_MERGED_FLAG_TEST;
    one_flag_for_two_packets_in_small_sums: small_sums, ONE_FLAG_FOR_TWO;

    direct_sums_are_right: direct_sums;
    no_fence_in_direct_sums: direct_sums, NO_FENCE;
    no_acquire_in_direct_sums: direct_sums, NO_ACQUIRE;

    staged_sums_are_right: staged_sums;
    no_fence_in_staged_sums: staged_sums, NO_FENCE;
    no_acquire_in_staged_sums: staged_sums, NO_ACQUIRE;

    the_fused_sum_is_right: fused_sum;
    no_fence_in_a_fused_sum: fused_sum in "kernel_matmul", NO_FENCE;
    no_acquire_in_a_fused_sum: fused_sum in "kernel_matmul", NO_ACQUIRE;

    the_product_is_right: product on 80;
    no_barrier_in_a_product: product on 80, r"bar\.sync\s+0; =>";
    no_wait_for_copies: product on 80, r"cp\.async\.wait_group \d+; =>";
    a_wait_for_too_few_copies: product on 80, r"cp\.async\.wait_group \d+; => cp.async.wait_group 3;";
    swapped_registers_of_a_fragment: product on 80, r"(x4\.shared\.b16 \{%r\d+), (%r\d+), (%r\d+) => $1, $3, $2";
    swapped_lanes_of_a_fragment: product on 80, r"\.trans => ";

    the_product_is_right_on_hopper: product;
    the_product_of_a_peers_factor_is_right: sent_product;
    no_proxy_fence_after_a_wait: sent_product, r"fence\.proxy\.async\.global; =>";
    an_untransposed_factor: sent_product, r"(wgmma\.mma_async.*), 1; => $1, 0;";
}

for_each_vendor!(@module old_driver_needs_cargo Cuda hopper_multiplies_without_tensor_maps);

fn hopper_multiplies_without_tensor_maps(child: Child) {
    run(child.set("VIRTUAL_GPU_VERSION", 12_020), product, "");
}

fn run(child: Child, is_right: fn(&Context) -> Result<bool>, edit: &str) {
    let child = if edit.is_empty() { child } else { child.may_stop() };
    child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_REWRITE", edit).run(|settings| {
        let outcomes =
            run_ranks_with(settings, 2, |ctx| is_right(ctx).and_then(|right| ctx.barrier().map(|()| right)));
        // In a collective, a stale offset or header can end in one of Iris's own errors.
        let is_fault = |error: &iris::Error| {
            ["ranks disagree", "` faulted on"].iter().any(|it| error.to_string().contains(it))
        };
        if !edit.is_empty() && outcomes.as_ref().is_err_and(is_fault) {
            return Ok(());
        }
        let outcomes = outcomes?;
        assert_eq!(outcomes == [true; 2], edit.is_empty(), "{outcomes:?}");
        Ok(())
    });
}

const TILE: usize = 1024;
const ROUNDS: usize = 8;
const LENGTH: usize = ROUNDS * TILE;

/// In each round a rank gives its peer a tile, and keeps the one that it gets.
#[iris_kernel]
fn trade_by_signal(src: View<u32>, inbox: Symmetric<u32>, kept: View<u32>, flag: Symmetric<u32>, peer: Rank) {
    for round in 0..ROUNDS {
        put(src.tile::<TILE>(round * TILE), inbox.tile::<TILE>(round * TILE), peer);
        atomic(flag.at(0).on(peer)).ordering(Release).fetch_add(1);
        while atomic(flag.at(0)).ordering(Relaxed).load() <= round as u32 {}
        atomic(flag.at(0)).ordering(Acquire).load();
        store(kept.tile::<TILE>(round * TILE), load(inbox.tile::<TILE>(round * TILE)));
    }
}

#[iris_kernel]
fn trade_by_fence(src: View<u32>, inbox: Symmetric<u32>, kept: View<u32>, flag: Symmetric<u32>, peer: Rank) {
    for round in 0..ROUNDS {
        put(src.tile::<TILE>(round * TILE), inbox.tile::<TILE>(round * TILE), peer);
        fence(Release, Scope::System);
        atomic(flag.at(0).on(peer)).ordering(Relaxed).fetch_add(1);
        while atomic(flag.at(0)).ordering(Relaxed).load() <= round as u32 {}
        fence(Acquire, Scope::System);
        store(kept.tile::<TILE>(round * TILE), load(inbox.tile::<TILE>(round * TILE)));
    }
}

/// Rank 0 sends all and ends, though the end of a kernel is a release too.
#[iris_kernel]
fn send_once(src: View<u32>, inbox: Symmetric<u32>, kept: View<u32>, flag: Symmetric<u32>, peer: Rank) {
    if rank().index() == 0 {
        // The reader is running by now.
        watch(flag.at(0), Comparison::Eq, 1);
        put(src.tile::<LENGTH>(0), inbox.tile::<LENGTH>(0), peer);
        store(kept.tile::<LENGTH>(0), load(src.tile::<LENGTH>(0)));
        atomic(flag.at(0).on(peer)).ordering(Release).store(1);
    } else {
        atomic(flag.at(0).on(peer)).ordering(Relaxed).store(1);
        while atomic(flag.at(0)).ordering(Relaxed).load() == 0 {}
        atomic(flag.at(0)).ordering(Acquire).load();
        store(kept.tile::<LENGTH>(0), load(inbox.tile::<LENGTH>(0)));
    }
}

fn trade(ctx: &Context, launch: impl Fn([&Buffer<u32>; 4]) -> Result<()>) -> Result<bool> {
    let src = ctx.from_fn(LENGTH, |index| index as u32 + 1)?;
    let (inbox, kept, flag) = (ctx.zeros(src.len())?, ctx.zeros(src.len())?, ctx.zeros(1)?);
    launch([&src, &inbox, &kept, &flag])?;
    Ok(kept.to_vec()? == src.to_vec()?)
}

fn signals(ctx: &Context) -> Result<bool> {
    trade(ctx, |[src, inbox, kept, flag]| {
        trade_by_signal::launch(ctx, 1, src, inbox, kept, flag, ctx.next_rank())
    })
}

fn last_signal(ctx: &Context) -> Result<bool> {
    trade(ctx, |[src, inbox, kept, flag]| send_once::launch(ctx, 1, src, inbox, kept, flag, ctx.next_rank()))
}

fn fences(ctx: &Context) -> Result<bool> {
    trade(ctx, |[src, inbox, kept, flag]| {
        trade_by_fence::launch(ctx, 1, src, inbox, kept, flag, ctx.next_rank())
    })
}

/// In each round a rank gives its peer a tile as packets, in one of two slots.
#[iris_kernel]
fn trade_packets(src: View<u32>, words: Symmetric<u64>, kept: View<u32>, peer: Rank) {
    let packets = words.packets::<u32>(2 * TILE);
    for round in 0..ROUNDS {
        let (slot, flag) = (round % 2 * TILE, round as u32 + 1);
        packets.on(peer).store(slot, load(src.tile::<TILE>(round * TILE)), flag);
        store(kept.tile::<TILE>(round * TILE), packets.watch::<TILE>(slot, flag));
    }
}

fn packets(ctx: &Context) -> Result<bool> {
    let words = ctx.zeros(packets_for::<u32>(2 * TILE))?;
    trade(ctx, |[src, _, kept, _]| trade_packets::launch(ctx, 1, src, &words, kept, ctx.next_rank()))
}

/// Makes a call several times, with new inputs.
fn repeat(group: &Group, call: &dyn Call) -> Result<bool> {
    let mut wrong = 0;
    for round in 0..4 {
        call.prepare(round)?;
        call.queue(group)?;
        wrong += call.count_wrong(round)?;
    }
    Ok(wrong == 0)
}

fn sums(ctx: &Context, bytes: usize, protocol: Option<Protocol>) -> Result<bool> {
    let mut group = ctx.world_group()?;
    group.set_protocol(protocol);
    repeat(&group, &CollectiveCall::new(ctx, Layout::new(Collective::AllReduce, 2, bytes), Home::Symmetric)?)
}

fn small_sums(ctx: &Context) -> Result<bool> {
    sums(ctx, 8 << 10, None)
}

fn direct_sums(ctx: &Context) -> Result<bool> {
    sums(ctx, 256 << 10, Some(Protocol::Direct))
}

fn staged_sums(ctx: &Context) -> Result<bool> {
    sums(ctx, 256 << 10, Some(Protocol::Staged))
}

fn fused_sum(ctx: &Context) -> Result<bool> {
    repeat(
        &ctx.world_group()?,
        &ProductCall::new(ctx, Product::MatmulAllReduce, Form::Fused, [128, 128, 16])?,
    )
}

/// The library's matmul, of small integers so that its sums are exact.
fn product(ctx: &Context) -> Result<bool> {
    let [m, n, k] = [40, 48, 200];
    let value = |index: usize| (index * index % 13) as f32 - 6.0;
    let factor = |shape: [usize; 2]| ctx.from_fn(shape, |index| bf16::from_f32(value(index)));
    let out = ctx.zeros::<f32>([m, n])?;
    ctx.matmul(&factor([m, k])?, &factor([k, n])?, None, &out)?;
    let sum = |index: usize| {
        (0..k).map(|depth| value(index / n * k + depth) * value(depth * n + index % n)).sum::<f32>()
    };
    Ok(out.to_vec()?.into_iter().eq((0..m * n).map(sum)))
}

const SIDE: usize = 64;
const DEPTH: usize = 16;

/// A rank sends its factor to its peer, and multiplies the one that it gets. On Hopper, TMA loads that factor.
#[iris_kernel]
fn trade_and_multiply(
    a: Matrix<bf16>,
    inbox: SymmetricMatrix<bf16>,
    out: Matrix<f32>,
    flags: Signals,
    peer: Rank,
) {
    // Both kernels are running before either sends.
    signal_add(flags.at(0), 1, peer);
    wait(flags.at(0), 1);
    // A kernel that waits and also loads tiles of its result's shape would get no TMA.
    for k in (0..a.cols()).step_by(DEPTH) {
        put(a.tile::<SIDE, DEPTH>(0, k), inbox.tile::<SIDE, DEPTH>(0, k), peer);
    }
    signal_add(flags.at(1), 1, peer);
    wait(flags.at(1), 1);
    let mut acc = Tile::<f32, SIDE, SIDE>::splat(0.0);
    for k in (0..a.cols()).step_by(DEPTH) {
        acc = dot(load(inbox.tile::<SIDE, DEPTH>(0, k)), load(a.tile::<DEPTH, SIDE>(k, 0)), acc);
    }
    store(out.tile(0, 0), acc);
}

fn sent_product(ctx: &Context) -> Result<bool> {
    let (shape, value) = ([SIDE, SIDE], |index: usize| (index * index % 13) as f32 - 6.0);
    let a = ctx.from_fn(shape, |index| bf16::from_f32(value(index)))?;
    let (inbox, out, flags) = (ctx.zeros::<bf16>(shape)?, ctx.zeros::<f32>(shape)?, ctx.signals(2)?);
    trade_and_multiply::launch(ctx, 1, &a, &inbox, &out, &flags, ctx.next_rank())?;
    let sum = |index: usize| {
        (0..SIDE).map(|k| value(index / SIDE * SIDE + k) * value(k * SIDE + index % SIDE)).sum::<f32>()
    };
    Ok(out.to_vec()?.into_iter().eq((0..SIDE * SIDE).map(sum)))
}

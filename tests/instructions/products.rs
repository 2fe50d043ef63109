//! The loop of a matmul: matrix instructions, loads that run ahead, and an accumulator that stays in its registers.

use iris::Result;
use iris::compiler::{Gfx, Sm, Target};
use iris::kernel::Kernel;
use iris::prelude::*;

use crate::assembly::{Listing, NVIDIA};

#[iris_kernel]
fn gemm<T: Factor, const K: usize>(a: Matrix<T>, b: Matrix<T>, c: Matrix<T>) {
    let (row, col) = (program_ids().0 * 128, program_ids().1 * 128);
    let mut sums = Tile::<f32, 128, 128>::splat(0.0);
    for k in (0..a.cols()).step_by(K) {
        sums = dot(load(a.tile::<128, K>(row, k)), load(b.tile::<K, 128>(k, col)), sums);
    }
    store(c.tile(row, col), sums.cast::<T>());
}

/// The same loop, tested at its top, and with a check in it.
#[iris_kernel]
fn gemm_by_while(a: SymmetricMatrix<bf16>, b: Matrix<bf16>, c: Matrix<f32>, share: usize) {
    let (mut sums, mut k) = (Tile::<f32, 64, 64>::splat(0.0), 0);
    while k < b.rows() {
        let a = a.on(Rank::new(k / share));
        sums = dot(load(a.tile::<64, 32>(0, k % share)), load(b.tile::<32, 64>(k, 0)), sums);
        k += 32;
    }
    store(c.tile(0, 0), sums);
}

/// The one basic block that has the `instruction`.
fn round(kernel: &Kernel, target: Target, instruction: &str) -> Listing {
    let listing = Listing::new(kernel.ir(), target);
    let stretches = listing.0.split(|line| line.ends_with(':') || line.contains("bra"));
    let found: Vec<_> =
        stretches.filter(|lines| lines.iter().any(|line| line.contains(instruction))).collect();
    let [lines] = found[..] else {
        panic!("{instruction} is in {} places on {target}:\n{listing}", found.len())
    };
    Listing(lines.into())
}

fn count(listing: &Listing, text: &str) -> usize {
    listing.0.iter().filter(|line| line.contains(text)).count()
}

fn first(listing: &Listing, text: &str) -> Option<usize> {
    listing.0.iter().position(|line| line.contains(text))
}

/// Each of 8 warps has an accumulator of 64 by 32, and each of 256 threads copies 4 chunks.
#[test]
fn nvidia_multiplies_halves_on_tensor_cores() -> Result<()> {
    let kernels = [("f16", gemm::kernel::<f16, 32>()?), ("bf16", gemm::kernel::<bf16, 32>()?)];
    for (target, (element, kernel)) in NVIDIA.into_iter().zip(kernels.into_iter().cycle()) {
        let mma = format!("mma.sync.aligned.m16n8k16.row.col.f32.{element}.{element}.f32");
        let round = round(kernel, target, "mma.sync");
        let counts =
            [&mma, "ldmatrix", "cp.async.cg", "bar.sync", "ld.", "st."].map(|text| count(&round, text));
        assert_eq!(counts, [32, 12, 4, 1, 0, 0], "{target}:\n{round}");
        assert_eq!(count(&round, "cp.async.wait_group 0"), 0, "copies should stay in flight:\n{round}");
    }
    Ok(())
}

/// Each of 4 warps has an accumulator of 64 by 64. gfx90a widens its factors, as its 16-bit instructions flush
/// subnormals.
#[test]
fn cdna_multiplies_on_matrix_cores() -> Result<()> {
    let (f16, bf16, f32) =
        (gemm::kernel::<f16, 32>()?, gemm::kernel::<bf16, 32>()?, gemm::kernel::<f32, 16>()?);
    for (gfx, kernel, mfma, expected) in [
        (Gfx::Gfx90a, f16, "v_mfma_f32_16x16x4f32", 128),
        (Gfx::Gfx90a, bf16, "v_mfma_f32_16x16x4f32", 128),
        (Gfx::Gfx942, f16, "v_mfma_f32_16x16x16_f16", 32),
        (Gfx::Gfx942, bf16, "v_mfma_f32_16x16x16_bf16", 32),
        (Gfx::Gfx942, f32, "v_mfma_f32_16x16x4_f32", 64),
        (Gfx::Gfx950, f16, "v_mfma_f32_16x16x32_f16", 16),
        (Gfx::Gfx950, bf16, "v_mfma_f32_16x16x32_bf16", 16),
    ] {
        let round = round(kernel, Target::Amd(gfx), "v_mfma");
        let counts = [mfma, "buffer_load_dwordx4", "v_accvgpr", "scratch_"].map(|text| count(&round, text));
        assert_eq!(counts, [expected, 4, 0, 0], "{gfx:?}:\n{round}");
        // The next iteration's loads are in flight during all of this iteration's products.
        let products = Listing(round.0[first(&round, mfma).unwrap()..].into());
        assert_eq!([count(&products, "buffer_load"), count(&products, "vmcnt")], [0, 0], "{gfx:?}:\n{round}");
    }
    Ok(())
}

#[test]
fn f32_keeps_its_precision_on_nvidia_and_rdna_uses_fmas() -> Result<()> {
    let nvidia = Listing::new(gemm::kernel::<f32, 16>()?.ir(), Target::Nvidia(Sm::Sm90));
    assert_eq!([count(&nvidia, "mma."), count(&nvidia, "fma.rn.f32")], [0, 256], "{nvidia}");
    assert_ne!(count(&nvidia, "cp.async.wait_group 2"), 0, "{nvidia}");
    let rdna = Listing::new(gemm::kernel::<bf16, 32>()?.ir(), Target::Amd(Gfx::Gfx1100));
    assert!(count(&rdna, "fma") >= 256 && count(&rdna, "buffer_load_b128") == 8, "{rdna}");
    Ok(())
}

#[test]
fn a_while_loop_with_a_peer_in_each_round_is_pipelined() -> Result<()> {
    let round = round(gemm_by_while::kernel()?, Target::Nvidia(Sm::Sm80), "mma.sync");
    assert_eq!(count(&round, "cp.async.wait_group 2"), 1, "{round}");
    Ok(())
}

/// Loads that ran ahead of a check would reach a rank that does not exist.
#[iris::test(ranks = [2], devices = all)]
fn a_pipeline_stops_where_its_loop_does(ctx: &Context) -> Result<()> {
    let a = ctx.full([3, 64], bf16::from_f32(ctx.rank().index() as f32 + 1.0))?;
    let (b, c) = (ctx.ones::<bf16>([160, 8])?, ctx.full([3, 8], f32::NAN)?);
    for (depth, sum) in [(0, 0.0), (32, 32.0), (100, 136.0), (128, 192.0)] {
        gemm_by_while::launch(ctx, 1, &a, &b.slice_rows(..depth)?, &c, 64)?;
        assert_eq!(c.to_vec()?, [sum; 24], "K = {depth}");
    }
    ctx.barrier()
}

#[test]
fn a_launch_asks_for_the_shared_memory_that_ptx_cannot_declare() -> Result<()> {
    for (sm, dynamic) in [(Sm::Sm80, 64 << 10), (Sm::Sm120, 0)] {
        let compiled =
            crate::common::compiler().compile(gemm::kernel::<bf16, 32>()?.ir(), Target::Nvidia(sm)).unwrap();
        assert_eq!(compiled.dynamic_shared_bytes(), dynamic);
        assert_eq!(String::from_utf8_lossy(&compiled.code).contains(".extern .shared"), dynamic > 0);
    }
    Ok(())
}

//! The loop of a matmul: matrix instructions, loads that run ahead, and an accumulator that stays in its registers.

use iris::Result;
use iris::compiler::{Gfx, Sm, Target};
use iris::kernel::Kernel;
use iris::kernels::catalog::{Variant, for_factors};
use iris::prelude::*;
use iris_ir::ir::{Op, Ordering, instructions};
use itertools::Itertools;

use crate::assembly::Listing;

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

/// One round of the steady loop: the shortest basic block that has the `instruction`, and that loads ahead with `fetch`.
fn round(kernel: &Kernel, target: Target, [instruction, fetch]: [&str; 2]) -> Listing {
    let listing = Listing::new(kernel.fast_ir(), target);
    let blocks =
        listing.0.split(|line| line.ends_with(':') || line.contains("bra")).map(|it| Listing(it.into()));
    let rounds = blocks.filter(|block| count(block, instruction) > 0 && count(block, fetch) > 0);
    rounds
        .min_by_key(|block| block.0.len())
        .unwrap_or_else(|| panic!("no steady loop on {target}:\n{listing}"))
}

fn count(listing: &Listing, text: &str) -> usize {
    listing.0.iter().filter(|line| line.contains(text)).count()
}

fn first(listing: &Listing, text: &str) -> Option<usize> {
    listing.0.iter().position(|line| line.contains(text))
}

/// Each of 4 warps has an accumulator of 64 by 64, and each of 128 threads copies 8 chunks.
#[test]
fn nvidia_multiplies_halves_on_tensor_cores() -> Result<()> {
    let (f16, bf16) = (("f16", gemm::kernel::<f16, 32>()?), ("bf16", gemm::kernel::<bf16, 32>()?));
    for (sm, (element, kernel)) in [(Sm::Sm80, bf16), (Sm::Sm100, f16), (Sm::Sm120, bf16)] {
        let mma = format!("mma.sync.aligned.m16n8k16.row.col.f32.{element}.{element}.f32");
        let round = round(kernel, Target::Nvidia(sm), ["mma.sync", "cp.async.cg"]);
        let counts = [&mma, "ldmatrix", "cp.async.cg", "bar.sync", "ld.", "st.", ".b16 %rs", "cvt.u16"];
        assert_eq!(counts.map(|text| count(&round, text)), [64, 16, 8, 1, 0, 0, 0, 0], "{sm:?}:\n{round}");
        assert_eq!(count(&round, "cp.async.wait_group 0"), 0, "copies should stay in flight:\n{round}");
    }
    Ok(())
}

#[test]
fn hopper_multiplies_with_wgmma_and_loads_with_tma() -> Result<()> {
    let listing = Listing::new(gemm::kernel::<bf16, 64>()?.fast_ir(), Target::Nvidia(Sm::Sm90));
    assert!(
        count(&listing, "wgmma.mma_async") > 0 && count(&listing, "cp.async.bulk.tensor") > 0,
        "{listing}"
    );
    assert_eq!([count(&listing, "mma.sync"), count(&listing, "ldmatrix")], [0, 0], "{listing}");
    Ok(())
}

/// The library's kernel `name`, for a large product of `bf16` on a GPU.
fn fused(name: &str) -> Result<&'static Kernel> {
    let (_, instantiate) = for_factors::<bf16, bf16>().into_iter().find(|it| it.0 == name).expect(name);
    instantiate(Variant::usual(Target::Nvidia(Sm::Sm90)))
}

#[test]
fn the_fused_products_keep_hoppers_producers() -> Result<()> {
    for name in ["matmul_all_reduce", "all_gather_matmul"] {
        let listing = Listing::new(fused(name)?.fast_ir(), Target::Nvidia(Sm::Sm90));
        assert!(
            count(&listing, "cp.async.bulk.tensor") > 0 && count(&listing, "cp.async.wait_group 2") == 0,
            "{name}"
        );
    }
    Ok(())
}

/// A release waits for the program's earlier stores. So the one that reports a partial sum must come after the next
/// tile's product, and a result must leave for the peers after the release that frees its slots.
#[test]
fn a_fused_sum_releases_its_stores_only_after_the_next_product() -> Result<()> {
    let kernel = fused("matmul_all_reduce")?.ir();
    let steps = instructions(&kernel.body).filter_map(|inst| match inst.op {
        Op::Dot(_) => Some("product"),
        Op::Store { value, .. } if kernel.is_tile(value) => Some("store"),
        Op::Fence { .. } => Some("free the slots"),
        Op::Atomic { ordering: Ordering::Release, .. } => Some("report"),
        _ => None,
    });
    // The first three are every round of the loop, the next two are only an owner's, and the last follows the loop.
    let expected = ["product", "report", "store", "free the slots", "store", "report"];
    assert_eq!(Vec::from_iter(steps.dedup()), expected);
    Ok(())
}

/// A warp has an accumulator of 64 by 64 on CDNA, and of 32 by 64 on RDNA. gfx90a widens its factors, as its 16-bit
/// instructions flush subnormals.
#[test]
fn amd_multiplies_on_matrix_cores() -> Result<()> {
    let (f16, bf16, f32) =
        (gemm::kernel::<f16, 32>()?, gemm::kernel::<bf16, 64>()?, gemm::kernel::<f32, 16>()?);
    for (gfx, kernel, product, expected) in [
        (Gfx::Gfx90a, f16, "v_mfma_f32_16x16x4f32", [128, 4]),
        (Gfx::Gfx90a, bf16, "v_mfma_f32_16x16x4f32", [256, 8]),
        (Gfx::Gfx942, f16, "v_mfma_f32_16x16x16_f16", [32, 4]),
        (Gfx::Gfx942, bf16, "v_mfma_f32_16x16x16_bf16", [64, 8]),
        (Gfx::Gfx942, f32, "v_mfma_f32_16x16x4_f32", [64, 4]),
        (Gfx::Gfx950, f16, "v_mfma_f32_16x16x32_f16", [16, 4]),
        (Gfx::Gfx950, bf16, "v_mfma_f32_16x16x32_bf16", [32, 8]),
        (Gfx::Gfx1100, f16, "v_wmma_f32_16x16x16_f16", [16, 4]),
        (Gfx::Gfx1100, bf16, "v_wmma_f32_16x16x16_bf16", [32, 8]),
        (Gfx::Gfx1201, f16, "v_wmma_f32_16x16x16_f16", [16, 4]),
        (Gfx::Gfx1201, bf16, "v_wmma_f32_16x16x16_bf16", [32, 8]),
    ] {
        let round = round(kernel, Target::Amd(gfx), [product, "buffer_load"]);
        assert_eq!([product, "buffer_load"].map(|text| count(&round, text)), expected, "{gfx:?}:\n{round}");
        assert_eq!(["v_accvgpr", "scratch_"].map(|text| count(&round, text)), [0, 0], "{gfx:?}:\n{round}");
        // The next round's loads are in flight during all of this round's products.
        let loads = first(&round, "buffer_load").unwrap();
        let last = round.0.iter().rposition(|line| line.contains(product)).unwrap();
        let (ahead, products) = (Listing(round.0[loads..last].into()), first(&round, product).unwrap());
        assert_eq!(["vmcnt", "loadcnt"].map(|text| count(&ahead, text)), [0, 0], "{gfx:?}:\n{round}");
        assert_eq!(count(&Listing(round.0[products..].into()), "buffer_load"), 0, "{gfx:?}:\n{round}");
    }
    Ok(())
}

#[test]
fn gfx950_loads_straight_to_shared_memory_and_reads_it_transposed() -> Result<()> {
    let round = round(gemm::kernel::<bf16, 64>()?, Target::Amd(Gfx::Gfx950), ["v_mfma", "buffer_load"]);
    let counts = ["offen lds", "ds_read_b64_tr_b16", "ds_write", "v_perm", "s_barrier"];
    assert_eq!(counts.map(|text| count(&round, text)), [8, 16, 0, 0, 1], "{round}");
    assert!(first(&round, "vmcnt(0)").is_some_and(|wait| Some(wait) < first(&round, "s_barrier")), "{round}");
    Ok(())
}

#[test]
fn two_blocks_of_a_matmul_fit_an_mi300s_shared_memory() -> Result<()> {
    let kernel = gemm::kernel::<bf16, 64>()?.fast_ir();
    assert_eq!(
        crate::common::compiler().compile(kernel, Target::Amd(Gfx::Gfx942)).unwrap().shared_bytes,
        32 << 10
    );
    Ok(())
}

#[test]
fn f32_keeps_its_precision_on_nvidia_and_rdna() -> Result<()> {
    let nvidia = Listing::new(gemm::kernel::<f32, 16>()?.ir(), Target::Nvidia(Sm::Sm90));
    assert!(count(&nvidia, "mma.") == 0 && count(&nvidia, "fma.rn.f32") >= 256, "{nvidia}");
    assert_ne!(count(&nvidia, "cp.async.wait_group 2"), 0, "{nvidia}");
    let rdna = Listing::new(gemm::kernel::<f32, 16>()?.ir(), Target::Amd(Gfx::Gfx1100));
    assert!(count(&rdna, "v_wmma") == 0 && count(&rdna, "fma") >= 128, "{rdna}");
    Ok(())
}

#[test]
fn a_while_loop_with_a_peer_in_each_round_is_pipelined() -> Result<()> {
    let listing = Listing::new(gemm_by_while::kernel()?.ir(), Target::Nvidia(Sm::Sm80));
    assert_ne!(count(&listing, "cp.async.wait_group 2"), 0, "{listing}");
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

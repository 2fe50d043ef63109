//! `wgmma`, TMA and the producer warps, on simt and as PTX on the virtual GPU.

mod device;
mod gemm;
mod mistakes;

use iris_compiler::ir::{Kernel, LoadCache, Scalar, Shape, StoreCache};
use iris_compiler::{Bundle, Sm, Target, ptx_for_driver};

use crate::assembly::{Stack, assemble};
use crate::common::compiler;
use crate::machine::noise;
use device::{Arg, Devices, Outcome, SM_90};
use gemm::{Case, Gemm, Variation};

const TMA: &str = "cp.async.bulk.tensor";
const IN_FLIGHT: &str = "wgmma.wait_group.sync.aligned 1";

#[track_caller]
fn assert_has(devices: &Devices, instruction: &str, expected: bool) {
    assert_eq!(devices.ptx().contains(instruction), expected, "{instruction}");
}

#[test]
fn a_producer_feeds_any_number_of_rounds_ragged_or_not() {
    // There are eight stages, so the last of these goes round them twice.
    let rounds = [1, 16, 17, 128, 129, 280].map(|k| Case::of([64, 16, k]));
    let devices = Gemm::of([64, 16, 16])
        .check(&[&rounds[..], &[Case::of([1, 1, 40]), Case::of([51, 11, 35])]].concat());
    assert_has(&devices, TMA, true);
    assert_has(&devices, IN_FLIGHT, true);
}

/// The strides allow copies of 8 bytes, of 4, and of single lanes. The last factor starts off a boundary.
#[test]
fn a_producer_copies_what_tma_cannot_take() {
    let strides = [(12, 0), (6, 0), (3, 0), (8, 1)];
    let cases =
        strides.map(|(stride_multiple, skip)| Case { stride_multiple, skip, ..Case::of([61, 24, 300]) });
    Gemm::of([64, 32, 32]).check(&cases);
}

/// These have all three swizzles along K, M and N, and both ways to share a tile between two warpgroups.
#[test]
fn every_swizzle_multiplies_transposed_or_not() {
    for (element, tile, transposed) in [
        (Scalar::BF16, [128, 256, 64], [false, false]),
        (Scalar::F16, [128, 32, 128], [true, true]),
        (Scalar::F16, [64, 512, 16], [true, false]),
        (Scalar::BF16, [64, 64, 32], [false, true]),
    ] {
        let [m, n, k] = tile;
        Gemm { element, transposed, ..Gemm::of(tile) }.check(&[Case::of([m - 1, n - 3, k + 9])]);
    }
}

#[test]
fn sizes_that_are_no_power_of_two_multiply() {
    for (tile, transposed, has_producer) in [
        ([192, 48, 48], [false, false], true),
        ([72, 40, 16], [false, true], true),
        ([40, 20, 24], [false; 2], false),
    ] {
        let [m, n, k] = tile;
        let devices = Gemm { transposed, ..Gemm::of(tile) }.check(&[Case::of([m, n, 2 * k + 3])]);
        assert_has(&devices, TMA, has_producer);
    }
}

/// The second launch finds the tensor maps of the first, which describe other matrices.
#[test]
fn programs_run_two_pipelines_for_each_of_several_tiles_of_a_peer() {
    let cases =
        [([300, 16, 40], 2), ([130, 9, 70], 3)].map(|(sizes, programs)| Case { programs, ..Case::of(sizes) });
    let devices =
        Gemm { is_remote: true, variation: Variation::Twice, ..Gemm::of([64, 16, 16]) }.check(&cases);
    assert_eq!(devices.ptx().matches(TMA).count(), 4);
}

#[test]
fn a_factor_comes_from_registers() {
    let devices =
        Gemm { variation: Variation::Negated, ..Gemm::of([128, 32, 32]) }.check(&[Case::of([100, 32, 300])]);
    assert!(
        devices.ptx().lines().filter(|line| line.contains("mma_async")).all(|line| line.contains("}, {"))
    );
}

#[test]
fn a_result_of_halves_leaves_its_layout_by_stmatrix() {
    let devices =
        Gemm { variation: Variation::Narrowed, ..Gemm::of([64, 64, 16]) }.check(&[Case::of([64, 64, 16])]);
    assert_has(&devices, "stmatrix", true);
}

#[test]
fn a_loop_with_no_producer_keeps_a_product_in_flight() {
    let case = Case::of([64, 32, 250]);
    let cases = [case, Case { stride_multiple: 3, ..case }, Case { fault_at: 96, ..case }];
    let devices = Gemm { variation: Variation::Waiting, ..Gemm::of([64, 32, 32]) }.check(&cases);
    assert_has(&devices, TMA, false);
    assert_has(&devices, IN_FLIGHT, true);
}

/// Each device checks that all threads end, with no copy in flight. The last launch needs the seats that the others
/// held.
#[test]
fn a_fault_in_the_loop_ends_the_producers() {
    let case = Case { programs: 2, ..Case::of([128, 16, 400]) };
    let faults = [(0, 8), (16, 8), (192, 8), (192, 3)];
    let faults = faults.map(|(fault_at, stride_multiple)| Case { fault_at, stride_multiple, ..case });
    for variation in [Variation::Plain, Variation::Abandoning] {
        let devices = Gemm { variation, ..Gemm::of([64, 16, 16]) }.check(&[&faults[..], &[case]].concat());
        assert_has(&devices, TMA, true);
    }
}

#[test]
fn an_older_driver_gets_the_kernel_without_tensor_maps() {
    let gemm = Gemm::of([64, 32, 32]);
    let mut devices = gemm.check(&[]);
    let code = devices.compiled.code.clone();
    assert!(devices.ptx().contains(".version 8.3\n.target sm_90a") && ptx_for_driver(&code, 12_060) == code);
    let older = ptx_for_driver(&code, 12_050);
    let text = str::from_utf8(&older).unwrap();
    assert!(text.contains(".version 8.0\n.target sm_90a") && !text.contains("tensormap"), "{text}");
    devices.load(&older, 0);
    let (args, memory, expected) = gemm.prepare(Case::of([60, 32, 300]));
    assert!(devices.run_on_gpu(1, &args, &memory) == expected);
}

#[test]
fn only_hopper_gets_its_instructions() {
    let (product, thin) = (Gemm::of([64, 16, 16]).kernel(), Gemm::of([32, 16, 16]).kernel());
    let later = Target::Nvidia(Sm::Sm100);
    let mut bundle = Bundle::default();
    for (kernel, is_specific) in [(&product, true), (&thin, false)] {
        let compiled = compiler().compile(kernel, SM_90).unwrap();
        assert_eq!(compiled.is_architecture_specific(), is_specific);
        bundle.add(kernel, compiled);
        assert!(bundle.find(kernel, SM_90).is_some());
        assert_eq!(bundle.find(kernel, later).is_none(), is_specific);
    }
    let ptx = String::from_utf8(compiler().compile(&product, later).unwrap().code).unwrap();
    assert!(ptx.contains(".target sm_100\n") && ptx.contains("mma.sync") && !ptx.contains("wgmma"));
}

/// Some lanes of the accumulator and of a first factor in registers are the same constant, which LLVM keeps in one
/// register. `wgmma` must not write that register while a later one still has to read it.
#[test]
fn a_constant_in_both_the_accumulator_and_a_factor_stays_apart() {
    let kernel = "kernel constants(%b: ptr, %out: ptr) {
        %k: u32[64, 32] = iota cols
        %is_one: bool[64, 32] = lt %k, 24_u32
        %a: f16[64, 32] = select %is_one, 1.0_f16, 0.0_f16
        %col: u32[64, 16] = iota cols
        %is_zero: bool[64, 16] = lt %col, 8_u32
        %start: f32[64, 16] = select %is_zero, 0.0_f32, 1.0_f32
        %ones: f16[32, 16] = load f16[32, 16] at %b, stride 16
        %sum: f32[64, 16] = dot (%a of [64, 32]) by (%ones of [32, 16]) onto %start
        store %sum to f32[64, 16] at %out, stride 16
        return
    }";
    let ones = half::f16::ONE.to_le_bytes().repeat(32 * 16);
    let sums = [[24.0_f32; 8], [25.0; 8]].concat().repeat(64).into_iter().flat_map(f32::to_le_bytes);
    let (args, memory) = ([Arg::At(0), Arg::At(ones.len())], [&ones[..], &[0; 64 * 16 * 4]].concat());
    let expected = Outcome { memory: ones.into_iter().chain(sums).collect(), has_faulted: false };
    assert!(Devices::new(&kernel.parse().unwrap()).run_on_gpu(1, &args, &memory) == expected);
}

/// Copies a tile of `u32` whose rows are `stride` apart, and then loads it back and stores it plus one at the source.
fn copy(Shape { rows, cols }: Shape) -> Kernel {
    let tile = format!("u32[{rows}, {cols}]");
    let text = format!(
        "kernel copy(%from: ptr, %to: ptr, %stride: u64, %cols: u64) {{
            %tile: {tile} = load {tile} at %from, stride %stride, live {rows} x %cols
            store %tile to {tile} at %to, stride %stride, live {rows} x %cols
            fence.release.system
            %copied: {tile} = load {tile} at %to, stride %stride, live {rows} x %cols
            %more: {tile} = add %copied, 1_u32
            store %more to {tile} at %from, stride %stride, live {rows} x %cols
            return
        }}"
    );
    text.parse().unwrap()
}

/// A launch of [`copy`] to `to` elements past the source, with `live` columns, and its outcome.
fn prepare_copy(shape: Shape, to: usize, live: usize) -> (Vec<Arg>, Vec<u8>, Outcome) {
    let (stride, span) = (shape.cols as usize + 4, span(shape));
    let before = Vec::from_iter((0..to + span).map(|index| noise(index) as u32 >> 1));
    let (mut after, lanes) = (before.clone(), (0..span).filter(|index| index % stride < live));
    lanes.clone().for_each(|index| after[to + index] = before[index]);
    lanes.for_each(|index| after[index] = before[index] + 1);
    let [memory, expected] =
        [before, after].map(|words| Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes)));
    let args = vec![Arg::At(0), Arg::At(4 * to), Arg::Number(stride), Arg::Number(live)];
    (args, memory, Outcome { memory: expected, has_faulted: false })
}

/// The elements that a tile covers, with the gaps after its rows.
fn span(shape: Shape) -> usize {
    (shape.rows * (shape.cols + 4)) as usize
}

/// The cases are whole, ragged, misaligned and overlapping.
#[test]
fn a_large_tile_is_copied_in_bulk() {
    for shape in [Shape { rows: 2, cols: 2048 }, Shape { rows: 40, cols: 128 }] {
        let (mut devices, apart, cols) = (Devices::new(&copy(shape)), span(shape), shape.cols as usize);
        assert_has(&devices, "cp.async.bulk.global", true);
        assert!(!devices.compiled.is_architecture_specific());
        for (to, live) in [(apart, cols), (apart, cols - 1), (apart + 1, cols), (4, cols)] {
            let (args, memory, expected) = prepare_copy(shape, to, live);
            assert!(devices.run_on_simt(1, &args, &memory) == expected, "simt: {shape}, {to}, {live}");
            assert!(devices.run_on_gpu(1, &args, &memory) == expected, "PTX: {shape}, {to}, {live}");
        }
    }
}

#[test]
fn a_small_or_streaming_tile_is_not() {
    for (lanes, cache, is_bulk) in [
        (4096, LoadCache::Default, true),
        (2048, LoadCache::Default, false),
        (4096, LoadCache::Streaming, false),
    ] {
        let kernel = crate::kernels::put(Scalar::F32, lanes, cache, StoreCache::Default);
        let ptx = String::from_utf8(compiler().compile(&kernel, SM_90).unwrap().code).unwrap();
        assert_eq!(ptx.contains("cp.async.bulk"), is_bulk, "{lanes} lanes, {cache:?}");
    }
}

/// `assemble` also fails if ptxas serialises the products, or ignores a change of registers.
#[test]
#[ignore = "needs ptxas"]
fn every_form_assembles_with_no_spill() {
    for variation in [Variation::Twice, Variation::Negated, Variation::Waiting] {
        let code =
            compiler().compile(&Gemm { variation, ..Gemm::of([128, 128, 64]) }.kernel(), SM_90).unwrap().code;
        assemble(&code, SM_90, Stack::Forbidden);
        if variation == Variation::Negated {
            assemble(&ptx_for_driver(&code, 12_000), SM_90, Stack::Forbidden);
        }
    }
}

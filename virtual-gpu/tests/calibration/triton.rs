//! Triton's kernels, from `kernels/triton_kernels.py`.

use fastrand::Rng;
use half::{bf16, f16};
use virtual_gpu::Module;

use crate::data::{Element, Product, assert_close, reals, transpose, values};
use crate::gpu::{CAPABILITIES, Call, Entry, SEEDS, parse, python};

struct Kernel {
    name: &'static str,
    module: Module,
    /// What each block needs.
    warps: u32,
    shared_bytes: u32,
    scratch_bytes: u32,
}

impl Kernel {
    /// `compile_triton.py` explains `parameters`.
    #[track_caller]
    fn new(name: &'static str, capability: u32, warps: u32, parameters: &str, instructions: &[&str]) -> Self {
        let output = python(&format!("compile_triton.py {name} {capability} {warps} {parameters}"));
        let (needs, ptx) = output.split_once('\n').unwrap();
        let needs: Vec<_> = needs.split(' ').map(|number| number.parse().unwrap()).collect();
        let [warps, shared_bytes, scratch_bytes] = needs.try_into().unwrap();
        Self { name, module: parse(ptx, instructions), warps, shared_bytes, scratch_bytes }
    }

    #[track_caller]
    fn run<T: Element>(&self, call: Call, blocks: [usize; 2]) -> Vec<T> {
        let Self { name, ref module, warps, shared_bytes, scratch_bytes } = *self;
        // Triton appends two pointers to scratch memory. The first is for tensor maps, and the second for a profiler.
        let scratch = vec![-1; 1 + blocks[0] * blocks[1] * scratch_bytes as usize / 4];
        let entry = Entry { module, name, threads: 32 * warps, shared_bytes };
        call.input(&scratch).scalars(&[0]).run(&entry, blocks)
    }
}

/// A compute capability, and the rows of a tile. On sm_90, Triton uses `wgmma` for 64 rows or more.
type Tiling = (u32, usize);

const MMA_ON_SM_80: Tiling = (80, 64);
const MMA_ON_SM_90: Tiling = (90, 32);
const WGMMA: Tiling = (90, 64);

fn softmax_of(row: &[f64]) -> Vec<f64> {
    let total: f64 = row.iter().map(|x| x.exp()).sum();
    row.iter().map(|x| x.exp() / total).collect()
}

#[test]
#[ignore = "needs Triton"]
fn add_is_exact() {
    for capability in CAPABILITIES {
        let kernel = Kernel::new("add", capability, 4, "*fp32:16 *fp32:16 *fp32:16 i32", &["add.f32"]);
        for (seed, count) in SEEDS.into_iter().zip([1, 511, 513, 5003]) {
            let rng = &mut Rng::with_seed(seed);
            let (x, y) = (reals::<f32>(rng, count), reals::<f32>(rng, count));
            let call = Call::new(capability, seed).input(&x).input(&y).output::<f32>(count).scalars(&[count]);
            let expected: Vec<_> = x.iter().zip(y).map(|(x, y)| f64::from(x + y)).collect();
            let found = kernel.run::<f32>(call, [count.div_ceil(512), 1]);
            assert_close(&found, &expected, 0.0, &format!("{count} on sm_{capability}"));
        }
    }
}

#[test]
#[ignore = "needs Triton"]
fn softmax_is_right() {
    for capability in CAPABILITIES {
        let instructions = ["shfl.sync.bfly", "ex2.approx", "bar.sync"];
        let kernel = Kernel::new("softmax", capability, 4, "*fp32:16 *fp32:16 i32", &instructions);
        for (seed, width) in SEEDS.into_iter().zip([1, 33, 781, 1024]) {
            let x = reals::<f32>(&mut Rng::with_seed(seed), 5 * width);
            let call = Call::new(capability, seed).input(&x).output::<f32>(x.len()).scalars(&[width]);
            let expected: Vec<_> = values(&x).chunks(width).flat_map(softmax_of).collect();
            // The elements of a row are near 1 / width.
            let (found, tolerance) = (kernel.run::<f32>(call, [5, 1]), 1e-5 / width as f64);
            assert_close(&found, &expected, tolerance, &format!("{width} on sm_{capability}"));
        }
    }
}

#[test]
#[ignore = "needs Triton"]
fn layer_norm_is_right() {
    for capability in CAPABILITIES {
        let (parameters, instructions) =
            ("*fp16:16 *fp16:16 *fp16:16 *fp16:16 i32:16", ["sqrt", "f16x2", ".v4"]);
        let kernel = Kernel::new("layer_norm", capability, 4, parameters, &instructions);
        for (seed, width) in SEEDS.into_iter().zip([16, 272, 1008, 1024]) {
            let rng = &mut Rng::with_seed(seed);
            let [x, scale, bias] = [3 * width, width, width].map(|count| reals::<f16>(rng, count));
            let normalise = |row: &[f64]| -> Vec<f64> {
                let mean = row.iter().sum::<f64>() / width as f64;
                let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
                let normal = |i: usize| (row[i] - mean) / (variance + 1e-5).sqrt();
                (0..width).map(|i| normal(i) * scale[i].value() + bias[i].value()).collect()
            };
            let expected: Vec<_> = values(&x).chunks(width).flat_map(normalise).collect();
            let call = Call::new(capability, seed).input(&x).input(&scale).input(&bias);
            let found = kernel.run::<f16>(call.output::<f16>(x.len()).scalars(&[width]), [3, 1]);
            // Rounding a result below 8 to f16 moves it by at most 1 / 512.
            assert_close(&found, &expected, 2e-3, &format!("{width} on sm_{capability}"));
        }
    }
}

/// `types` are Triton's names for the factors' type `T` and the result's type `R`.
fn check_matmul<T: Element, R: Element>(tiling: Tiling, [factor, result]: [&str; 2], instructions: &[&str]) {
    let (capability, rows) = tiling;
    let reads = if tiling == WGMMA {
        ["fence.proxy.async", "wgmma.wait_group"]
    } else {
        ["m8n8.x4.shared", "m8n8.x4.trans.shared"]
    };
    let instructions = [instructions, &["cp.async.cg", "cp.async.wait_group"], &reads].concat();
    let parameters = format!("*{factor}:16 *{factor}:16 *{result}:16 i32 i32:16 i32:16 {rows}");
    let kernel = Kernel::new("matmul", capability, 4, &parameters, &instructions);
    // The pipeline holds three steps of 32. Some depths do not fill it, and some go round it.
    let shapes = [[1, 16, 16], [67, 80, 48], [33, 144, 112], [70, 64, 240]];
    for (seed, [m, n, k]) in SEEDS.into_iter().zip(shapes) {
        let Product { a, b, expected } = Product::<T>::random(seed, [m, n, k]);
        let rounded: Vec<_> = expected.into_iter().map(|exact| R::from_value(exact).value()).collect();
        let call = Call::new(capability, seed).input(&a).input(&b).output::<R>(m * n).scalars(&[m, n, k]);
        let found = kernel.run::<R>(call, [m.div_ceil(rows), n.div_ceil(64)]);
        assert_close(&found, &rounded, 0.0, &format!("{m}x{n}x{k} on sm_{capability}"));
    }
}

#[test]
#[ignore = "needs Triton"]
fn matmul_of_f16_is_exact() {
    for tiling in [MMA_ON_SM_80, MMA_ON_SM_90] {
        check_matmul::<f16, f32>(tiling, ["fp16", "fp32"], &["m16n8k16.row.col.f32.f16.f16.f32"]);
    }
}

#[test]
#[ignore = "needs Triton"]
fn matmul_of_bf16_is_correctly_rounded() {
    let mma = "m16n8k16.row.col.f32.bf16.bf16.f32";
    check_matmul::<bf16, bf16>(MMA_ON_SM_80, ["bf16"; 2], &[mma]);
    check_matmul::<bf16, bf16>(MMA_ON_SM_90, ["bf16"; 2], &[mma, "stmatrix"]);
}

#[test]
#[ignore = "needs Triton"]
fn matmul_with_wgmma_is_exact() {
    check_matmul::<f16, f32>(WGMMA, ["fp16", "fp32"], &["m64n64k16.f32.f16.f16"]);
}

/// Checks a matmul that makes its own tensor maps. The inner side of each factor's tile decides its swizzle.
fn check_matmul_by_descriptors(warps: u32, tile: [usize; 3], is_transposed: bool, is_specialized: bool) {
    let ([rows, columns, depth], flags) = (tile, [is_transposed, is_specialized].map(u8::from));
    let parameters =
        format!("*bf16:16 *bf16:16 *bf16:16 i32 i32 i32 {rows} {columns} {depth} {} {}", flags[0], flags[1]);
    let mut instructions = vec![
        "tensormap.replace",
        "tensormap.cp_fenceproxy",
        "bulk.tensor.2d.shared",
        "bulk.tensor.2d.global",
        "wgmma",
    ];
    instructions.extend(is_specialized.then_some("setmaxnreg"));
    let kernel = Kernel::new("matmul_by_descriptors", 90, warps, &parameters, &instructions);
    for (seed, [m, n, k]) in SEEDS.into_iter().zip([[8, 8, 8], [72, 88, 40], [40, 136, 104], [136, 64, 328]])
    {
        let Product { a, b, expected } = Product::<bf16>::random(seed, [m, n, k]);
        let [a, b] = if is_transposed { [transpose(&a, k), transpose(&b, n)] } else { [a, b] };
        let rounded: Vec<_> = expected.into_iter().map(|exact| bf16::from_value(exact).value()).collect();
        let call = Call::new(90, seed).input(&a).input(&b).output::<bf16>(m * n).scalars(&[m, n, k]);
        let found = kernel.run::<bf16>(call, [m.div_ceil(rows), n.div_ceil(columns)]);
        assert_close(&found, &rounded, 0.0, &format!("{m}x{n}x{k} in tiles of {tile:?}"));
    }
}

#[test]
#[ignore = "needs Triton"]
fn matmul_by_descriptors_is_correctly_rounded() {
    check_matmul_by_descriptors(8, [128, 128, 64], false, false);
    check_matmul_by_descriptors(4, [64, 16, 16], false, false);
}

#[test]
#[ignore = "needs Triton"]
fn warp_specialized_matmul_of_transposes_is_correctly_rounded() {
    check_matmul_by_descriptors(4, [128, 64, 32], true, true);
}

#[test]
#[ignore = "needs Triton"]
fn attention_is_right() {
    const FEATURES: usize = 32;
    for tiling @ (capability, rows) in [MMA_ON_SM_80, MMA_ON_SM_90, WGMMA] {
        let parameters = format!("*fp16:16 *fp16:16 *fp16:16 *fp16:16 i32 {rows}");
        let instructions =
            [if tiling == WGMMA { "wgmma" } else { "mma.sync" }, "ldmatrix", "cp.async", "shfl.sync"];
        let kernel = Kernel::new("attention", capability, rows as u32 / 16, &parameters, &instructions);
        for (seed, length) in SEEDS.into_iter().zip([1, 31, 65, 139]) {
            let rng = &mut Rng::with_seed(seed);
            let [q, k, v] = [(); 3].map(|()| reals::<f16>(rng, length * FEATURES));
            let at =
                |matrix: &[f16], token: usize, feature: usize| matrix[token * FEATURES + feature].value();
            let mut expected = Vec::new();
            for query in 0..length {
                let score = |key| (0..FEATURES).map(|i| at(&q, query, i) * at(&k, key, i)).sum::<f64>();
                let scores: Vec<_> = (0..=query).map(|key| score(key) / (FEATURES as f64).sqrt()).collect();
                let weights = softmax_of(&scores);
                let mix = |i| (0..=query).map(|key| weights[key] * at(&v, key, i)).sum::<f64>();
                expected.extend((0..FEATURES).map(mix));
            }
            let call = Call::new(capability, seed).input(&q).input(&k).input(&v).output::<f16>(q.len());
            let found = kernel.run::<f16>(call.scalars(&[length]), [length.div_ceil(rows), 1]);
            // The weights and the result are each rounded to f16, which moves a result below 2 by at most 1 / 1024.
            assert_close(&found, &expected, 2e-3, &format!("{length} on sm_{capability}"));
        }
    }
}

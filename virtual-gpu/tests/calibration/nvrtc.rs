//! Kernels in CUDA C++ that use NVIDIA's own libraries, from `kernels/*.cu`.

use std::fmt::Display;

use fastrand::Rng;
use half::f16;
use virtual_gpu::{Module, Swizzle};

use crate::data::{Product, assert_close, integers};
use crate::gpu::{CAPABILITIES, Call, Entry, SEEDS, parse, python};

#[track_caller]
fn compile(file: &str, capability: impl Display, instructions: &[&str]) -> Module {
    parse(&python(&format!("compile_nvrtc.py {file} {capability}")), instructions)
}

fn entry<'a>(module: &'a Module, name: &'a str, threads: u32) -> Entry<'a> {
    Entry { module, name, threads, shared_bytes: 0 }
}

fn random(seed: u64, count: usize) -> Vec<i32> {
    integers(&mut Rng::with_seed(seed), count, 1 << 20)
}

#[test]
#[ignore = "needs NVRTC"]
fn cute_matmul_is_exact() {
    let instructions =
        ["mma.sync", "ldmatrix.sync.aligned.x4.m8n8", "ldmatrix.sync.aligned.x2.trans", "cp.async"];
    let module = compile("cute_matmul.cu", 80, &instructions);
    for (seed, [m, n, k]) in SEEDS.into_iter().zip([[1, 8, 8], [64, 64, 64], [67, 72, 136], [130, 56, 72]]) {
        let Product { a, b, expected } = Product::<f16>::random(seed, [m, n, k]);
        let call = Call::new(80, seed).input(&a).input(&b).output::<f32>(m * n).scalars(&[m, n, k]);
        let found = call.run::<f32>(&entry(&module, "cute_matmul", 128), [m.div_ceil(64), n.div_ceil(64)]);
        assert_close(&found, &expected, 0.0, &format!("{m}x{n}x{k}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn cute_matmul_with_wgmma_is_exact_in_each_swizzle() {
    let instructions = ["wgmma.mma_async", "cp.async.bulk.tensor", "cp.async.bulk.global", "elect.sync"];
    let module = compile("cute_wgmma.cu", "90a", &instructions);
    let modes = [
        ("INTER", Swizzle::None, 8),
        ("SW32", Swizzle::Bytes32, 16),
        ("SW64", Swizzle::Bytes64, 32),
        ("SW128", Swizzle::Bytes128, 64),
    ];
    for (seed, [m, n, k]) in SEEDS.into_iter().zip([[1, 8, 8], [67, 72, 136]]) {
        let Product { a, b, expected } = Product::<f16>::random(seed, [m, n, k]);
        for (name, swizzle, box_columns) in modes {
            let call = Call::new(90, seed).mapped_input(&a, k, [8, box_columns], swizzle);
            let call = call.input(&b).output::<f32>(m * n).scalars(&[m, n, k]);
            let found = call.run::<f32>(&entry(&module, name, 128), [m.div_ceil(64), n.div_ceil(64)]);
            assert_close(&found, &expected, 0.0, &format!("{m}x{n}x{k} with {name}"));
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_barrier_waits_for_asynchronous_copies() {
    for (capability, wait) in CAPABILITIES.into_iter().zip(["mbarrier.test_wait", "mbarrier.try_wait"]) {
        let module = compile("barrier.cu", capability, &[wait, "cp.async.mbarrier.arrive"]);
        for name in ["reverse_by_elements", "reverse_by_runs"] {
            for (seed, count) in SEEDS.into_iter().zip([2, 130, 702, 1500]) {
                let input = random(seed, count);
                let expected: Vec<_> = input.chunks(128).flat_map(|run| run.iter().rev()).copied().collect();
                let call = Call::new(capability, seed).input(&input).output::<i32>(count).scalars(&[count]);
                let found = call.run::<i32>(&entry(&module, name, 128), [2, 1]);
                assert_eq!(found, expected, "{name} of {count} on sm_{capability}");
            }
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn cub_reduces_and_scans_a_block() {
    let module = compile("cub.cu", 80, &["redux.sync", "shfl.sync.down", "shfl.sync.up"]);
    for (seed, count) in SEEDS.into_iter().zip([1, 96, 135, 1021]) {
        let (input, blocks) = (random(seed, count), count.div_ceil(96));
        let run = |name, outputs| {
            let call = Call::new(80, seed).input(&input).output::<i32>(outputs).scalars(&[count]);
            call.run::<i32>(&entry(&module, name, 96), [blocks, 1])
        };
        let sums: Vec<i32> = input.chunks(96).map(|block| block.iter().sum()).collect();
        assert_eq!(run("block_sums", blocks), sums, "{count}");
        let scans: Vec<i32> = (0..count).map(|at| input[at / 96 * 96..=at].iter().sum()).collect();
        assert_eq!(run("block_scans", count), scans, "{count}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_message_arrives_whole_only_if_its_flag_orders_it() {
    const PAIRS: usize = 5;
    const THREADS: usize = 70;
    let module =
        compile("message.cu", 80, &["st.release.gpu", "ld.acquire.gpu", "fence.sc.sys", "ld.relaxed"]);
    let arrives = |name, seed| {
        let message = random(seed, PAIRS * THREADS);
        let call = Call::new(80, seed).input(&message).input(&[0; PAIRS * THREADS]).input(&[0; PAIRS]);
        let call = call.output::<i32>(message.len());
        call.run::<i32>(&entry(&module, name, THREADS as u32), [2 * PAIRS, 1]) == message
    };
    for name in ["release_acquire", "sequentially_consistent"] {
        assert!(SEEDS.into_iter().all(|seed| arrives(name, seed)), "{name}");
    }
    assert!(!SEEDS.into_iter().all(|seed| arrives("relaxed", seed)));
}

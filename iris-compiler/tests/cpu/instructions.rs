//! At every CPU level, the machine code has the instructions that speed and ordering need.

use iris_compiler::ir::*;
use iris_compiler::{CpuLevel, Target};

use crate::harness::{assembly, kernel, put, softmax};

/// The instructions, without labels, comments or directives.
pub fn instructions(assembly: &str) -> Vec<&str> {
    let lines = assembly.lines().filter_map(|line| line.strip_prefix('\t'));
    lines.filter(|line| line.starts_with(char::is_alphabetic)).collect()
}

fn count(assembly: &str, parts: &[&str]) -> usize {
    instructions(assembly).iter().filter(|line| parts.iter().all(|part| line.contains(part))).count()
}

fn register(level: CpuLevel) -> &'static str {
    match Target::Cpu(level).vector_bytes() {
        64 => "%zmm",
        32 => "%ymm",
        _ => "%xmm",
    }
}

#[test]
fn only_cs_and_wt_stream_and_they_use_whole_registers() {
    use StoreCache::*;
    for &level in CpuLevel::ALL {
        for cache in [Default, WriteBack, Streaming, WriteThrough] {
            let code = assembly(&put(Scalar::F32, 4096, cache), level);
            assert!(count(&code, &["movups", register(level)]) >= 4, "{code}");
            assert_eq!(count(&code, &["prefetch"]) > 0, cache == WriteBack, "{code}");
            if matches!(cache, Streaming | WriteThrough) {
                assert!(count(&code, &["movnt", register(level)]) >= 4, "{code}");
                assert_eq!(count(&code, &["movnt"]), count(&code, &["movnt", register(level)]), "{code}");
                assert_eq!(count(&code, &["sfence"]), 1, "{code}");
            } else {
                assert_eq!(count(&code, &["movnt"]) + count(&code, &["fence"]), 0, "{code}");
            }
        }
    }
}

#[test]
fn a_long_cg_copy_is_a_memmove_and_a_short_one_plain_moves() {
    for &level in CpuLevel::ALL {
        let [long, short] =
            [4096, 256].map(|block| assembly(&put(Scalar::F32, block, StoreCache::Global), level));
        assert!(count(&long, &["memmove"]) >= 1, "{long}");
        assert!(count(&short, &["movups", register(level)]) >= 4, "{short}");
        for code in [long, short] {
            assert_eq!(count(&code, &["movnt"]) + count(&code, &["fence"]), 0, "{code}");
        }
    }
}

#[test]
fn code_does_not_grow_with_the_tile() {
    for &level in CpuLevel::ALL {
        let [small, large] = [1024, 65_536]
            .map(|block| instructions(&assembly(&put(Scalar::F32, block, StoreCache::Default), level)).len());
        assert!(large <= small + 10, "{small} instructions grew to {large}");
    }
}

#[test]
fn a_store_fence_precedes_each_release_after_streaming_stores() {
    let signalled = |cache| {
        kernel(|k, [data, flag], []| {
            let (lanes, marker) = (k.whole(Shape::line(64)), k.number(12345));
            let zero = k.number(0);
            k.store_with(cache, data, lanes, zero);
            k.signal(flag, marker);
        })
    };
    for &level in CpuLevel::ALL {
        let code = assembly(&signalled(StoreCache::Streaming), level);
        let lines = instructions(&code);
        let signal = lines.iter().position(|line| line.contains("$12345")).unwrap();
        let since_last_branch =
            lines[..signal].iter().rev().take_while(|line| !line.starts_with('j') && !line.contains("movnt"));
        assert!(since_last_branch.into_iter().any(|line| *line == "sfence"), "{code}");
        assert_eq!(count(&assembly(&signalled(StoreCache::Default), level), &["fence"]), 0);
    }
}

#[test]
fn a_product_and_a_sum_are_vector_instructions_and_are_not_contracted() {
    let kernel = kernel(|k, [x, out], [n]| {
        let lanes = k.line(4096, n);
        let [a, b] = [3f32, 0.5].map(|number| k.of(Scalar::F32, number.to_bits().into()));
        let tile = k.load(Scalar::F32, x, lanes);
        let product = k.binary(BinaryOp::Mul, a, tile);
        let sum = k.binary(BinaryOp::Add, product, b);
        k.store(out, lanes, sum);
    });
    for &level in CpuLevel::ALL {
        let code = assembly(&kernel, level);
        assert!(
            count(&code, &["mulps", register(level)]) >= 4 && count(&code, &["addps", register(level)]) >= 4,
            "{code}"
        );
        assert_eq!(
            count(&code, &["fmadd"]) + count(&code, &["mulss"]) + count(&code, &["call"]),
            0,
            "{code}"
        );
    }
}

#[test]
fn a_softmax_is_all_vector_code_and_prefetches_while_it_computes() {
    let kernel = softmax(1024);
    for &level in CpuLevel::ALL {
        let code = assembly(&kernel, level);
        assert!(count(&code, &["divps", register(level)]) >= 4 && count(&code, &["prefetch"]) >= 2, "{code}");
        assert_eq!(
            count(&code, &["divss"]) + count(&code, &["mulss"]) + count(&code, &["fmaf"]),
            0,
            "{code}"
        );
    }
    assert_eq!(
        count(&assembly(&put(Scalar::F32, 4096, StoreCache::Default), CpuLevel::Host), &["prefetch"]),
        0
    );
}

#[test]
fn a_round_of_four_vectors_prefetches_each_line_once() {
    let kernel = put(Scalar::F32, 4096, StoreCache::WriteBack);
    for &level in CpuLevel::ALL {
        let (code, lines) = (assembly(&kernel, level), 4 * Target::Cpu(level).vector_bytes() as usize / 64);
        let in_each_block = code.split("\n.LBB").map(|block| count(block, &["prefetch"]));
        assert_eq!(in_each_block.max(), Some(lines), "{code}");
    }
}

#[test]
fn a_kernel_of_one_store_is_a_few_instructions() {
    let code = assembly(&kernel(|k, [out], [number]| k.store(out, None, number)), CpuLevel::Host);
    assert!(instructions(&code).len() <= 16, "{code}");
}

#[test]
fn nothing_calls_the_compilers_support_library() {
    use Scalar::*;
    let kernel = kernel(|k, [data], []| {
        let types = [I128, U128, F16, BF16, F32, F64];
        for from in types {
            let x = k.load(from, data, None);
            for to in types {
                let cast = k.cast(x, to);
                let y = k.load(to, data, None);
                let quotient = k.binary(BinaryOp::Div, cast, y);
                let remainder = k.binary(BinaryOp::Rem, quotient, cast);
                k.store(data, None, remainder);
                k.effect(Op::Fence { ordering: Ordering::AcqRel, scope: Scope::System });
            }
        }
    });
    for &level in CpuLevel::ALL {
        let code = assembly(&kernel, level);
        assert_eq!(count(&code, &["call"]), count(&code, &["call", "iris_"]), "{code}");
    }
}

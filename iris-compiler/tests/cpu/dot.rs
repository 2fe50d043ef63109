//! Matrix products, at each CPU level, because each level has its own register blocking.

use iris_compiler::ir::*;
use iris_compiler::{CpuLevel, Target};

use crate::harness::{Guarded, assembly, at, at_every_level, kernel, noise};
use crate::instructions::instructions;

/// Adds the product of the first two matrices to the third. It takes their live rows, columns and depth.
fn product(element: Scalar, [m, n, k]: [u32; 3]) -> Kernel {
    kernel(|b, [left, right, sums], [rows, cols, depth]| {
        let mut factor = |base, shape, [rows, cols]: [Value; 2]| {
            let lanes = b.block(shape, [rows, cols], cols);
            Factor {
                source: Source::Tile(b.load(element, base, lanes)),
                shape,
                rows,
                cols,
                is_transposed: false,
            }
        };
        let left = factor(left, Shape { rows: m, cols: k }, [rows, depth]);
        let right = factor(right, Shape { rows: k, cols: n }, [depth, cols]);
        let lanes = b.block(Shape { rows: m, cols: n }, [rows, cols], cols);
        let acc = b.load(Scalar::F32, sums, lanes);
        let ty = b.kernel.type_of(acc);
        let total = b.value(Op::Dot(Dot { element, a: left, b: right, acc }), ty);
        b.store(sums, lanes, total);
    })
}

/// Writes whole numbers so that they end at the guard page, and gives their address.
fn place(memory: &mut Guarded, element: Scalar, numbers: &[f32]) -> u64 {
    let encode = |&number: &f32| match element {
        Scalar::F16 => half::f16::from_f32(number).to_le_bytes().to_vec(),
        Scalar::BF16 => half::bf16::from_f32(number).to_le_bytes().to_vec(),
        _ => number.to_le_bytes().to_vec(),
    };
    let bytes: Vec<_> = numbers.iter().flat_map(encode).collect();
    let end = &mut memory.bytes()[Guarded::BYTES - bytes.len()..];
    end.copy_from_slice(&bytes);
    at(end)
}

#[test]
fn ragged_products_are_exact_and_stay_before_guard_pages() {
    let (mut left, mut right) = (Guarded::new(), Guarded::new());
    for (element, size) in [
        (Scalar::F32, [28, 32, 24]),
        (Scalar::F32, [8, 128, 64]),
        (Scalar::BF16, [15, 37, 9]),
        (Scalar::F16, [3, 8, 17]),
    ] {
        let [m, n, k] = size.map(|length| length as usize);
        for runner in at_every_level(&product(element, size)) {
            let shapes = (0..=m).map(|rows| [rows, n, k]).chain((0..=n).map(|cols| [m, cols, k]));
            for [rows, cols, depth] in shapes.chain((0..=k).map(|depth| [m - 1, n - 1, depth])) {
                let numbers =
                    |count, seed| Vec::from_iter((0..count).map(|i| (noise(i + seed) % 17) as f32 - 8.0));
                let (a, b, mut sums) =
                    (numbers(rows * depth, 0), numbers(depth * cols, 5000), numbers(rows * cols, 9000));
                let term = |lane: usize, i: usize| a[lane / cols * depth + i] * b[i * cols + lane % cols];
                let expected =
                    (0..rows * cols).map(|lane| (0..depth).fold(sums[lane], |sum, i| sum + term(lane, i)));
                let expected: Vec<_> = expected.collect();
                let addresses =
                    [place(&mut left, element, &a), place(&mut right, element, &b), at(&mut sums)];
                runner.run(&[addresses, [rows, cols, depth].map(|length| length as u64)].concat());
                assert!(sums == expected, "{rows}x{cols}x{depth} of {element}, {:?}", runner.level);
            }
        }
    }
}

#[test]
fn the_sums_stay_in_registers() {
    for &level in CpuLevel::ALL {
        let code = assembly(&product(Scalar::F32, [256, 256, 128]), level);
        let (block, multiply) = match Target::Cpu(level).vector_bytes() {
            64 => (24, "vfmadd"),
            32 => (12, "vfmadd"),
            _ => (8, "mulps"),
        };
        let multiplies = |lines: &Vec<&str>| lines.iter().filter(|line| line.starts_with(multiply)).count();
        let inner_loop = code.split("\n.LBB").map(instructions).max_by_key(multiplies).unwrap();
        assert_eq!(multiplies(&inner_loop), 8 * block, "{code}");
        assert!(!inner_loop.iter().any(|line| line.contains("mm") && line.contains("(%rsp)")), "{code}");
    }
}

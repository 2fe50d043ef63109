//! Layouts: work on an accumulator stays in its registers, and reductions along an axis keep their order in any layout.

use half::f16;
use iris_compiler::ir::*;
use iris_compiler::{Gfx, Sm, Stage, Target};

use crate::kernels::kernel;
use crate::machine::{Memory, machines, machines_for_each_gpu, noise};

/// Subtracts each row's greatest lane from a product, and multiplies the result again, as attention does.
const CHAIN: &str = "kernel chain(%a: ptr, %b: ptr, %out: ptr) {
    %x: f16[64, 32] = load f16[64, 32] at %a, stride 32
    %y: f16[32, 32] = load f16[32, 32] at %b, stride 32
    %first: f32[64, 32] = dot (%x of [64, 32]) by (%y of [32, 32]) onto 0.0_f32
    %greatest: f32[64] = reduce.max %first of [64, 32] along cols
    %spread: f32[64, 32] = permute %greatest[0 + 1 * row + 0 * col]
    %shifted: f32[64, 32] = sub %first, %spread
    %narrow: f16[64, 32] = cast %shifted
    %second: f32[64, 32] = dot (%narrow of [64, 32]) by (%y of [32, 32]) onto %shifted
    store %second to f32[64, 32] at %out, stride 32
    return
}";

#[test]
fn a_chain_of_products_is_right_on_each_gpu() {
    let numbers = |count: usize, salt: usize| {
        Vec::from_iter((0..count).map(|index| (noise(index + salt) % 5) as f32 - 2.0))
    };
    let (a, b) = (numbers(64 * 32, 0), numbers(32 * 32, 9999));
    let times_b = |row: &[f32]| {
        Vec::from_iter((0..32).map(|col| (0..32).map(|k| row[k] * b[k * 32 + col]).sum::<f32>()))
    };
    let expected = Vec::from_iter(a.chunks(32).flat_map(|row| {
        let first = times_b(row);
        let greatest = first.iter().copied().fold(f32::MIN, f32::max);
        let shifted = Vec::from_iter(first.iter().map(|lane| lane - greatest));
        times_b(&shifted).into_iter().zip(shifted).map(|(product, lane)| product + lane)
    }));
    let [a, b] = [&a, &b].map(|lanes| Memory::new(lanes.iter().copied().map(f16::from_f32)));
    for machine in machines_for_each_gpu(&CHAIN.parse().unwrap()) {
        let out = Memory::new(vec![f32::NAN; expected.len()]);
        machine.run(1, &[a.at(0), b.at(0), out.at(0)]);
        assert_eq!(out.to_vec(), expected, "on {}", machine.target);
    }
}

#[test]
fn only_the_store_of_a_chain_changes_layout() {
    for target in [Target::Nvidia(Sm::Sm80), Target::Amd(Gfx::Gfx942)] {
        let text = crate::common::compiler().dump(&CHAIN.parse().unwrap(), target, Stage::Layouts).unwrap();
        let layout = |name: &str| text.split(&format!("%{name}_L")).nth(1).unwrap().chars().next().unwrap();
        assert_eq!(["spread", "shifted", "narrow", "second"].map(layout), [layout("first"); 4], "{text}");
        assert_eq!(text.matches("= permute").count(), 2, "{text}");

        // Nothing touches shared memory between the reduction's first maximum and its last.
        let ir = crate::common::compiler().dump(&CHAIN.parse().unwrap(), target, Stage::LlvmIr).unwrap();
        let between = ir.split("\ndeclare").next().unwrap().split("maximum").skip(1).collect::<Vec<_>>();
        assert!(between[..between.len() - 1].iter().all(|code| !code.contains("addrspace(3)")), "{target}");
    }
}

/// The sum that [`Reduction::Sum`] specifies.
fn halving_sum(mut lanes: Vec<f32>) -> f32 {
    while lanes.len() > 1 {
        let upper = lanes.split_off(lanes.len().next_power_of_two() / 2);
        lanes.iter_mut().zip(upper).for_each(|(low, high)| *low += high);
    }
    lanes[0]
}

#[test]
fn sums_along_an_axis_have_the_bits_of_the_halving_order() {
    for (rows, cols) in [(3, 5), (32, 128), (2, 4096), (100, 36), (1024, 2), (129, 132)] {
        let (shape, [height, width]) = (Shape { rows, cols }, [rows, cols].map(|size| size as usize));
        let sums = kernel([Scalar::Ptr; 3], |k, [input, of_rows, of_columns]| {
            let (access, live) = (k.dense(Scalar::F32, input, shape), k.all_of(shape));
            let tile = k.load(access);
            for (axis, kept, out) in [(Axis::Cols, rows, of_rows), (Axis::Rows, cols, of_columns)] {
                let op = Op::Reduce { reduction: Reduction::Sum, along: Some(axis), tile, shape, live };
                let line = k.value(op, Type { scalar: Scalar::F32, shape: Some(Shape::line(kept)) });
                let out = k.dense(Scalar::F32, out, Shape::line(kept));
                k.store(out, line);
            }
        });
        let lanes = Vec::from_iter((0..height * width).map(|index| noise(index) as i32 as f32 / 3.0));
        let of_rows = Vec::from_iter(lanes.chunks(width).map(|row| halving_sum(row.into())));
        let column = |col: usize| halving_sum(lanes[col..].iter().step_by(width).copied().collect());
        let (of_columns, input) = (Vec::from_iter((0..width).map(column)), Memory::new(lanes.clone()));
        for machine in machines(&sums) {
            let outs = [height, width].map(|count| Memory::new(vec![f32::NAN; count]));
            machine.run(1, &[input.at(0), outs[0].at(0), outs[1].at(0)]);
            assert_eq!(
                [&outs[0].to_vec(), &outs[1].to_vec()],
                [&of_rows, &of_columns],
                "{shape} on {}",
                machine.target
            );
        }
    }
}

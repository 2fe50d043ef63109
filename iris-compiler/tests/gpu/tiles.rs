//! Lanes that change threads, and tiles that cross control flow.

use iris_compiler::ir::*;
use iris_compiler::{Error, Target, Warp};

use crate::kernels::{kernel, one, permute, reductions};
use crate::machine::{Memory, machines, noise};

const fn shape(rows: u32, cols: u32) -> Shape {
    Shape { rows, cols }
}

#[test]
fn permutations_move_each_lane_to_its_place() {
    for (element, from, to, [offset, row_step, col_step]) in [
        (Scalar::U32, shape(32, 64), shape(64, 32), [0, 1, 64]),
        (Scalar::U16, shape(5, 7), shape(7, 5), [0, 1, 7]),
        (Scalar::U8, shape(1, 48), shape(20, 48), [0, 0, 1]),
        (Scalar::U64, shape(1, 20), shape(20, 48), [0, 1, 0]),
        (Scalar::U32, shape(1, 1024), shape(1, 100), [333, 0, 1]),
        (Scalar::U32, shape(16, 16), shape(1, 256), [0, 0, 1]),
        (Scalar::U16, shape(12, 44), shape(10, 16), [6, 44, 1]),
        (Scalar::U32, shape(1, 20_000), shape(1, 10_000), [8000, 0, 1]),
        // Larger than the window: in registers, and in memory.
        (Scalar::U32, shape(96, 100), shape(100, 96), [0, 1, 100]),
        (Scalar::U64, shape(256, 256), shape(255, 256), [1, 1, 256]),
    ] {
        let size = element.bytes() as usize;
        for machine in machines(&permute(element, from, to, Permutation { offset, row_step, col_step })) {
            let values: Vec<_> = (0..from.lanes() as usize * size).map(|index| noise(index) as u8).collect();
            let (source, destination) =
                (Memory::new(values.clone()), Memory::new(vec![0; to.lanes() as usize * size]));
            machine.run(1, &[source.at(0), destination.at(0)]);
            let sources =
                (0..to.lanes()).map(|lane| offset + lane / to.cols * row_step + lane % to.cols * col_step);
            let expected: Vec<u8> =
                sources.flat_map(|lane| &values[lane as usize * size..][..size]).copied().collect();
            assert!(destination.to_vec() == expected, "{from:?} to {to:?} on {}", machine.target);
        }
    }
}

/// What dead lanes count as, and how two lanes combine.
type Operation<T> = (T, fn(T, T) -> T);

/// Checks the sum, the least and the greatest, for a full, a partial and an empty tile.
fn check_reductions<T: Copy + PartialEq + std::fmt::Debug>(
    element: Scalar,
    shape: Shape,
    value: impl Fn(usize) -> T,
    operations: [Operation<T>; 3],
) {
    let (values, Shape { rows, cols }): (Vec<_>, _) =
        ((0..shape.lanes() as usize).map(value).collect(), shape);
    for machine in machines(&reductions(element, shape)) {
        for (height, width) in [(rows, cols), (rows.div_ceil(2), cols - cols / 3), (0, 0)] {
            let (source, results) = (Memory::new(values.clone()), Memory::new([values[0]; 3]));
            machine.run(1, &[source.at(0), results.at(0), height.into(), width.into()]);
            let expected = operations.map(|(identity, combine)| {
                let lane = |n: u32| {
                    if n / cols < height && n % cols < width { values[n as usize] } else { identity }
                };
                let mut lanes: Vec<_> = (0..shape.lanes().next_power_of_two()).map(lane).collect();
                while lanes.len() > 1 {
                    let upper = lanes.split_off(lanes.len() / 2);
                    lanes = lanes.into_iter().zip(upper).map(|(low, high)| combine(low, high)).collect();
                }
                lanes[0]
            });
            assert_eq!(results.to_vec(), expected, "{height}x{width} of {shape:?} on {}", machine.target);
        }
    }
}

#[test]
fn float_sums_have_the_bits_of_the_halving_order() {
    // The values have all magnitudes, so that any other order of adding rounds differently.
    let value = |lane| (noise(lane) % 2001) as f32 / 7.0 * 3_f32.powi((noise(lane) % 9) as i32) - 1e5;
    for lanes in [1, 3, 32, 100, 1024, 1500, 4096, 5001, 40_000] {
        let operations =
            [(-0.0, (|a, b| a + b) as _), (f32::INFINITY, f32::min as _), (-f32::INFINITY, f32::max as _)];
        check_reductions(Scalar::F32, Shape::line(lanes), value, operations);
    }
    let operations =
        [(-0.0, (|a, b| a + b) as _), (f64::INFINITY, f64::min as _), (-f64::INFINITY, f64::max as _)];
    check_reductions(Scalar::F64, shape(24, 50), |lane| f64::from(value(lane)) / 3.0, operations);
}

#[test]
fn integers_of_every_width_reduce() {
    macro_rules! check {
        ($($element:ident $ty:ident $shape:expr,)*) => {$(
            let operations = [(0, $ty::wrapping_add as _), ($ty::MAX, Ord::min as _), ($ty::MIN, Ord::max as _)];
            let value = |lane| (u128::from(noise(lane)) * u128::from(noise(lane + 1))).wrapping_mul(0x1234_5677) as $ty;
            check_reductions(Scalar::$element, $shape, value, operations);
        )*};
    }
    check!(I8 i8 shape(1, 48), U16 u16 shape(9, 40), I32 i32 shape(1, 2048), U64 u64 shape(1, 77), I128 i128 shape(1, 200),);
}

#[test]
fn a_live_nan_wins_a_minimum_and_a_maximum() {
    for machine in machines(&reductions(Scalar::F32, Shape::line(256))) {
        for (live, expected) in [(201, "[NaN, NaN]"), (200, "[1.0, 1.0]")] {
            let source = Memory::new((0..256).map(|lane| if lane == 200 { f32::NAN } else { 1.0 }));
            let results = Memory::new([0.0_f32; 3]);
            machine.run(1, &[source.at(0), results.at(0), 1, live]);
            assert_eq!(format!("{:?}", &results.to_vec()[1..]), expected);
        }
    }
}

#[test]
fn a_loop_sets_its_tiles_all_at_once() {
    for shape in [shape(6, 40), shape(250, 250)] {
        let fibonacci = kernel([Scalar::Ptr, Scalar::U64], |k, [destination, rounds]| {
            let start = [Axis::Rows, Axis::Cols].map(|axis| k.iota(Scalar::U16, shape, axis));
            let [_, last] = k.repeat(rounds, start, |k, _, [a, b]| [k.binary(BinaryOp::Add, a, b), a]);
            let destination = k.dense(Scalar::U16, destination, shape);
            k.store(destination, last);
        });
        for machine in machines(&fibonacci) {
            let destination = Memory::new(vec![0_u16; shape.lanes() as usize]);
            machine.run(1, &[destination.at(0), 6]);
            let expected =
                (0..shape.lanes()).map(|lane| (8 * (lane / shape.cols) + 5 * (lane % shape.cols)) as u16);
            assert!(destination.to_vec().into_iter().eq(expected), "{shape:?}");
        }
    }
}

#[test]
fn programs_know_their_place_in_the_grid() {
    let number = kernel([Scalar::Ptr], |k, [destination]| {
        let mut index = k.number(0_u64);
        for axis in [2, 1, 0] {
            let (count, id) = (k.query(Query::ProgramCount(axis)), k.query(Query::ProgramId(axis)));
            let before = k.binary(BinaryOp::Mul, index, count);
            index = k.binary(BinaryOp::Add, before, id);
        }
        let place = k.offset(destination, Scalar::U64, index);
        k.store(one(Scalar::U64, place), index);
    });
    for machine in machines(&number) {
        let destination = Memory::new([u64::MAX; 24]);
        machine.run_grid([4, 3, 2], &[destination.at(0)]);
        assert!(destination.to_vec().into_iter().eq(0..24));
    }
}

#[test]
fn tiles_that_outgrow_a_thread_are_refused() {
    let shape = Shape::line(65_536);
    let hoard = kernel([Scalar::Ptr], |k, [memory]| {
        let access = k.dense(Scalar::U128, memory, shape);
        let fence = Op::Fence { ordering: Ordering::AcqRel, scope: Scope::Device };
        let tiles = [(); 40].map(|()| (k.load(access), k.effect(fence.clone())).0);
        tiles.into_iter().for_each(|tile| (k.store(access, tile), k.effect(fence.clone())).0);
    });
    let error = crate::common::compiler().compile(&hoard, Target::Simt(Warp::W32)).unwrap_err();
    assert!(
        matches!(error, Error::Unsupported { .. }) && error.to_string().contains("smaller tiles"),
        "{error}"
    );
}

//! Large kernels. A pass whose work grew much faster than its input would not finish these.

use iris_ir::abi::MAX_TILE_LANES;
use iris_ir::ir::BinaryOp::Add;
use iris_ir::ir::{Axis, Op, Reduction, Scalar, Shape, Type, Value};
use iris_ir::passes::{Model, Pass};

use crate::sketch::{Sketch, after, count, lowerable, sketch};

#[test]
fn guards_grow_no_faster_than_accesses() {
    const PUTS: usize = 500;
    let kernel = sketch(|k| {
        for index in 0..PUTS as u64 {
            let at = k.number(64 * index);
            k.put(at, k.n);
        }
    });
    let kernel = lowerable(&kernel, Model::Threads);
    assert_eq!(count(&kernel, |op| matches!(op, Op::Store { .. })), PUTS);
    assert_eq!(count(&kernel, |op| matches!(op, Op::Translate { .. } | Op::Check { .. })), 2);
    assert_eq!(count(&kernel, |op| matches!(op, Op::Disjoint(_))), PUTS);
}

#[test]
fn a_long_chain_of_slices_is_not_copied_for_each_translation() {
    const SLICES: usize = 500;
    let kernel = sketch(|k| {
        let (mut address, index) = (k.a, k.n);
        for _ in 0..SLICES {
            address = k.value(Op::Offset { address, element: Scalar::U64, index }, Scalar::Ptr);
            let remote = k.translate(address, index);
            k.keep(remote, index);
        }
    });
    assert!(count(&after(Pass::Fold, &kernel), |op| matches!(op, Op::Offset { .. })) < 2 * SLICES);
}

#[test]
fn deep_nests_of_loops_are_not_walked_for_each_path() {
    const DEPTH: usize = 32;
    fn nest(k: &mut Sketch, depth: usize, total: Value) -> Value {
        let results = k.repeat(k.n, &[total], |k, round, carried| {
            k.put(round, k.n);
            vec![if depth == 1 { k.binary(Add, carried[0], round) } else { nest(k, depth - 1, carried[0]) }]
        });
        results[0]
    }
    let kernel = sketch(|k| {
        let zero = k.number(0);
        let total = nest(k, DEPTH, zero);
        k.keep(k.a, total);
    });
    let kernel = lowerable(&kernel, Model::Threads);
    assert_eq!(count(&kernel, |op| matches!(op, Op::Loop { params, .. } if params.len() == 2)), DEPTH);
}

#[test]
fn the_largest_tile_takes_a_step_for_each_halving() {
    let shape = Shape { rows: 2, cols: MAX_TILE_LANES as u32 / 2 };
    let kernel = sketch(|k| {
        let (access, live) = (k.tile(k.a, shape), k.live(shape));
        let (tile, ty) = (k.load(access), Type { scalar: Scalar::F32, shape: Some(Shape::line(2)) });
        let sums =
            k.value(Op::Reduce { reduction: Reduction::Sum, along: Some(Axis::Cols), tile, shape, live }, ty);
        k.keep(k.b, sums);
    });
    assert_eq!(count(&lowerable(&kernel, Model::Threads), |op| matches!(op, Op::Binary(Add, ..))), 15);
}

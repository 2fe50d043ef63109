//! Code that handles ragged edges gets a copy for full tiles.

use iris_ir::ir::Scalar::Bool;
use iris_ir::ir::{self, Access, BinaryOp, Kernel, Op, Type, Value};
use iris_ir::passes::Model;

use crate::sketch::{LINE, Sketch, lowerable, outline, sketch};

fn within(k: &mut Sketch, access: Access) -> Value {
    let ir::Live { rows, cols, .. } = access.lanes.unwrap().live;
    k.value(Op::Within { rows, cols }, Type { scalar: Bool, shape: Some(LINE) })
}

/// Stores one of two ragged tiles in each lane: the first where `choose` says.
fn merge(choose: fn(&mut Sketch, [Value; 2]) -> Value) -> Kernel {
    let kernel = sketch(|k| {
        let [first, second] = [0, 1].map(|at| {
            let at = k.number(at);
            k.part(k.a, at)
        });
        let tiles = [first, second].map(|access| k.load(access));
        let live = [first, second].map(|access| within(k, access));
        let condition = choose(k, live);
        let (merged, to) = (k.select(condition, tiles[0], tiles[1]), k.tile(k.b, LINE));
        k.store(to, merged);
    });
    lowerable(&kernel, Model::Loops)
}

#[test]
fn the_copy_for_full_tiles_tests_no_lane() {
    let kernel = merge(|k, [first, second]| k.binary(BinaryOp::And, first, second));
    let arms = kernel.body.iter().find(|inst| matches!(inst.op, Op::If { .. })).unwrap().op.blocks();
    let tests = arms.into_iter().map(|arm| {
        let mut count = 0;
        ir::walk(arm, &mut |inst| {
            count += usize::from(matches!(inst.op, Op::Within { .. } | Op::Select { .. }))
        });
        count
    });
    assert_eq!(Vec::from_iter(tests), [0, 3]);
}

#[test]
fn a_choice_by_the_edge_of_a_load_needs_no_copy() {
    assert!(!outline(&merge(|_, [first, _]| first).body).contains("if"));
}

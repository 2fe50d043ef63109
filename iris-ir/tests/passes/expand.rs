use iris_ir::ir::Scalar::{BF16, F32};
use iris_ir::ir::{Axis, Kernel, Op, Reduction, Shape, Type, UnaryOp};
use iris_ir::passes::{Model, Pass};

use crate::sketch::{after, lowerable, outline, sketch};

fn reduction(reduction: Reduction, axis: Axis, shape: Shape) -> Kernel {
    sketch(|k| {
        let (access, live) = (k.tile(k.a, shape), k.live(shape));
        let (tile, kept) = (k.load(access), if axis == Axis::Cols { shape.rows } else { shape.cols });
        let ty = Type { scalar: F32, shape: Some(Shape::line(kept)) };
        let reduced = k.value(Op::Reduce { reduction, along: Some(axis), tile, shape, live }, ty);
        k.keep(k.b, reduced);
    })
}

#[test]
fn a_sum_adds_the_upper_half_to_the_lower() {
    insta::assert_snapshot!(after(
        Pass::Dce,
        &reduction(Reduction::Sum, Axis::Cols, Shape { rows: 2, cols: 5 })
    ));
}

#[test]
fn a_maximum_of_floats_lets_a_nan_win() {
    insta::assert_snapshot!(after(
        Pass::Dce,
        &reduction(Reduction::Max, Axis::Rows, Shape { rows: 4, cols: 3 })
    ));
}

#[test]
fn a_single_row_takes_the_targets_own_reduction() {
    let kernel = lowerable(&reduction(Reduction::Sum, Axis::Cols, Shape::line(100)), Model::Loops);
    assert_eq!(outline(&kernel.body), "[load] reduce [store]");
}

#[test]
fn exp_of_a_16_bit_float_goes_by_way_of_f32() {
    let kernel = sketch(|k| {
        let x = k.param("x", BF16);
        let y = k.unary(UnaryOp::Exp, x);
        k.name(y, "y");
        k.keep(k.a, y);
    });
    insta::assert_snapshot!(after(Pass::Expand, &kernel));
}

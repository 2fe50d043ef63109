use iris_ir::ir::BinaryOp::{Add, Div, Mul, Sub};
use iris_ir::ir::Scalar::{Bool, F32, F64, U64};
use iris_ir::ir::{Addressing, Axis, Op, Query, Reduction, Shape, Type, Value};
use iris_ir::passes::{self, Model, Optimize};

use crate::sketch::{LINE, Sketch, check_outlines, lowerable, outline, sketch};

fn reduce(k: &mut Sketch, reduction: Reduction, tile: Value) -> Value {
    let live = k.live(LINE);
    k.value(Op::Reduce { reduction, along: None, tile, shape: LINE, live }, F32)
}

fn iota(k: &mut Sketch) -> Value {
    k.value(Op::Iota(Axis::Cols), Type { scalar: U64, shape: Some(LINE) })
}

fn indexed(k: &mut Sketch, base: Value) -> iris_ir::ir::Access {
    let (mut access, indices) = (k.tile(base, LINE), iota(k));
    access.lanes.as_mut().unwrap().addressing = Addressing::Indexed { indices };
    access
}

/// Loads a tile, does something in between, and stores it where it was.
fn around(k: &mut Sketch, between: impl FnOnce(&mut Sketch, Value)) {
    let tile = k.load_line(k.a);
    between(k, tile);
    let doubled = k.binary(Add, tile, tile);
    k.keep(k.a, doubled);
}

#[test]
fn a_put_is_a_few_scalar_operations_and_one_group() {
    let kernel = sketch(|k| {
        let (peer, width) = (k.param("peer", U64), k.number(64));
        let program = k.value(Op::Query(Query::ProgramId(0)), U64);
        let at = k.binary(Mul, program, width);
        k.name(at, "at");
        k.put(at, peer);
    });
    assert_eq!(lowerable(&kernel, Model::Threads), lowerable(&kernel, Model::Loops));
    insta::assert_snapshot!(lowerable(&kernel, Model::Loops));
}

#[test]
fn matrices_coincide_only_with_one_stride() {
    let kernel = sketch(|k| {
        let shape = Shape { rows: 4, cols: 8 };
        let (source, mut target) = (k.tile(k.a, shape), k.tile(k.b, shape));
        target.lanes.as_mut().unwrap().addressing = Addressing::Rows { stride: k.param("stride", U64) };
        let tile = k.load(source);
        k.store(target, tile);
    });
    insta::assert_snapshot!(lowerable(&kernel, Model::Loops));
}

#[test]
fn cheap_tiles_are_made_again_and_the_rest_kept() {
    let kernel = sketch(|k| {
        let (n, iota, x) = (k.n, iota(k), k.load_line(k.a));
        let position = k.binary(Add, iota, n);
        let weight = k.cast(position, F32);
        let weighted = k.binary(Mul, x, weight);
        let most = reduce(k, Reduction::Max, weighted);
        let shifted = k.binary(Sub, weighted, most);
        let result = k.binary(Div, shifted, weight);
        k.keep(k.b, result);
    });
    insta::assert_snapshot!(lowerable(&kernel, Model::Loops));
}

#[test]
fn accesses_that_may_overlap_are_parted() {
    check_outlines(
        Model::Loops,
        &[
            ("in place", |k| around(k, |_, _| {}), "[load store]"),
            (
                "a load after a store, with a tile still to be used",
                |k| {
                    let tile = k.load_line(k.a);
                    k.keep(k.a, tile);
                    let other = k.load_line(k.b);
                    let sum = k.binary(Add, tile, other);
                    k.keep(k.b, sum);
                },
                "[load store | load store]",
            ),
            (
                "runs that share no tile",
                |k| {
                    around(k, |_, _| {});
                    let tile = k.load_line(k.b);
                    k.keep(k.b, tile);
                },
                "[load store] [load store]",
            ),
            ("two stores", |k| around(k, |k, tile| k.keep(k.b, tile)), "[load | store | store]"),
            (
                "one base and two element sizes",
                |k| {
                    let tile = k.load_line(k.a);
                    let wide = k.cast(tile, F64);
                    k.keep(k.a, wide);
                },
                "[load | store]",
            ),
            (
                "a gather",
                |k| {
                    let access = indexed(k, k.a);
                    let tile = k.load(access);
                    k.keep(k.b, tile);
                },
                "[load] [store]",
            ),
            (
                "a scatter",
                |k| {
                    let (tile, access) = (k.load_line(k.a), indexed(k, k.b));
                    k.store(access, tile);
                },
                "[load] [store]",
            ),
        ],
    );
}

#[test]
fn scalar_work_moves_out_of_the_way_unless_that_would_show() {
    check_outlines(
        Model::Loops,
        &[
            ("a check passes a load", |k| around(k, |k, _| k.check(k.flag)), "check [load store]"),
            (
                "a check stays behind a store",
                |k| {
                    around(k, |k, tile| {
                        k.keep(k.a, tile);
                        k.check(k.flag);
                    })
                },
                "[load store] check [store]",
            ),
            (
                "a report passes a store",
                |k| {
                    around(k, |k, tile| {
                        k.keep(k.a, tile);
                        k.report(k.flag);
                    })
                },
                "report [load store store]",
            ),
            (
                "a report stays behind a report",
                |k| {
                    around(k, |k, tile| {
                        let failed = k.cast(tile, Bool);
                        k.report(failed);
                        k.report(k.flag);
                    })
                },
                "[load report] report [store]",
            ),
            (
                "a scalar load passes a load",
                |k| {
                    around(k, |k, _| {
                        let word = k.load_word(k.b);
                        let failed = k.cast(word, Bool);
                        k.check(failed);
                    })
                },
                "load check [load store]",
            ),
            (
                "a scalar store stays behind a load",
                |k| around(k, |k, _| k.keep(k.b, k.n)),
                "[load] store [store]",
            ),
            ("the clock stays", |k| around(k, |k, _| _ = k.value(Op::Clock, U64)), "[load] clock [store]"),
            (
                "reductions wait for the group",
                |k| {
                    let tile = k.load_line(k.a);
                    let sum = reduce(k, Reduction::Sum, tile);
                    let squares = k.binary(Mul, tile, tile);
                    let sum_of_squares = reduce(k, Reduction::Sum, squares);
                    let ratio = k.binary(Div, sum, sum_of_squares);
                    k.keep(k.b, ratio);
                },
                "[load] reduce reduce store",
            ),
        ],
    );
}

#[test]
fn without_optimisation_each_operation_has_its_own_group() {
    let kernel = sketch(|k| around(k, |k, _| k.check(k.flag)));
    let kernel = passes::run(&kernel, Model::Loops, Optimize::Off, &mut |_, _| {}).unwrap();
    assert_eq!(outline(&kernel.body), "[load] check [] [store]");
}

//! Folding, sharing and pruning.

use iris_ir::ir::BinaryOp::*;
use iris_ir::ir::Scalar::*;
use iris_ir::ir::{BinaryOp, Comparison, Constant, Op, Query, Scalar, Type, UnaryOp, Value};
use iris_ir::passes::{Model, Pass};

use crate::sketch::{LINE, Sketch, after, check_outlines, count, lowerable, sketch};

/// The constant that `expression` folds to, if it does.
fn folded(expression: impl FnOnce(&mut Sketch) -> Value) -> Option<String> {
    let kernel = sketch(|k| {
        let value = expression(k);
        k.keep(k.a, value);
    });
    let kernel = after(Pass::Fold, &kernel);
    let stored = kernel
        .body
        .iter()
        .find_map(|inst| if let Op::Store { value, .. } = inst.op { Some(value) } else { None });
    kernel.constant_of(stored.unwrap()).map(|constant| constant.to_string())
}

fn int(scalar: Scalar, value: i128) -> Constant {
    Constant::new(scalar, value as u128)
}

fn float(value: f32) -> Constant {
    Constant::new(F32, value.to_bits().into())
}

#[test]
fn arithmetic_is_rusts() {
    let bf16 = |value| Constant::new(BF16, half::bf16::from_f32(value).to_bits().into());
    let cases = [
        (Div, int(I32, -7), int(I32, 2), Some("-3_i32")),
        (Rem, int(I32, -7), int(I32, 2), Some("-1_i32")),
        (Rem, float(-5.0), float(3.0), Some("-2.0_f32")),
        (Div, float(1.0), float(-0.0), Some("-inf_f32")),
        (Min, float(f32::NAN), float(2.0), Some("2.0_f32")),
        (Mul, bf16(1.0078125), bf16(1.5), Some("1.515625_bf16")),
        (Add, int(U8, 200), int(U8, 100), Some("44_u8")),
        (SaturatingSub, int(I8, -100), int(I8, 100), Some("-128_i8")),
        (Shr, int(I16, -8), int(I16, 17), Some("-4_i16")),
        (Div, int(U32, 1), int(U32, 0), None),
        (Rem, int(I128, 1), int(I128, 0), None),
        (Div, int(I8, -128), int(I8, -1), None),
    ];
    for (op, a, b, expected) in cases {
        let result = folded(|k| {
            let (a, b) = (k.constant(a), k.constant(b));
            k.binary(op, a, b)
        });
        assert_eq!(result.as_deref(), expected, "{op:?} {a}, {b}");
    }
}

#[test]
fn casts_are_rusts() {
    let just_over_a_tie = (1 << 60) + (1 << 36) + 1;
    let cases = [
        (float(300.0), U8, "255_u8"),
        (float(-1.0), U32, "0_u32"),
        (float(f32::NAN), I32, "0_i32"),
        (float(f32::NAN), Bool, "true"),
        (float(f32::NEG_INFINITY), I16, "-32768_i16"),
        (int(I8, -1), U64, "18446744073709551615"),
        (int(U64, just_over_a_tie), F32, &format!("{:?}_f32", just_over_a_tie as f32)),
    ];
    for (from, to, expected) in cases {
        let result = folded(|k| {
            let from = k.constant(from);
            k.cast(from, to)
        });
        assert_eq!(result.as_deref(), Some(expected), "{from} as {to}");
    }
}

#[test]
fn float_identities_respect_nan_and_signed_zero() {
    let cases: [(BinaryOp, f32, bool); 6] = [
        (Add, -0.0, true),
        (Add, 0.0, false),
        (Sub, 0.0, true),
        (Sub, -0.0, false),
        (Mul, 1.0, true),
        (Mul, 0.0, false),
    ];
    for (op, operand, disappears) in cases {
        let kernel = sketch(|k| {
            let (x, operand) = (k.load_line(k.a), k.constant(float(operand)));
            let y = k.binary(op, x, operand);
            let is_nan = k.compare(Comparison::Ne, y, y);
            k.keep(k.b, is_nan);
        });
        let kernel = after(Pass::Dce, &kernel);
        assert_eq!(count(&kernel, |op| matches!(op, Op::Binary(..))), usize::from(!disappears), "{kernel}");
        assert_eq!(count(&kernel, |op| matches!(op, Op::Compare(..))), 1, "{kernel}");
    }
}

#[test]
fn variables_that_never_change_leave_loops_and_branches() {
    let kernel = sketch(|k| {
        let (n, tile, live) = (k.n, k.load_line(k.a), k.live(LINE));
        let mask = k
            .value(Op::Within { rows: live.rows, cols: live.cols }, Type { scalar: Bool, shape: Some(LINE) });
        let results = k.repeat(n, &[tile, live.rows, mask, live.cols, n], |k, _, outer| {
            k.repeat(n, outer, |k, round, inner| {
                k.branch(k.flag, |k, holds| {
                    let &[sum, rows, mask, same, unused] = inner else { unreachable!() };
                    let sum = if holds { k.binary(Add, sum, tile) } else { sum };
                    vec![
                        sum,
                        k.binary(Min, rows, live.rows),
                        k.binary(And, mask, mask),
                        same,
                        k.binary(Add, unused, round),
                    ]
                })
            })
        });
        let mut access = k.part(k.b, results[3]);
        let live = &mut access.lanes.as_mut().unwrap().live;
        (live.rows, live.mask) = (results[1], results[2]);
        k.store(access, results[0]);
    });
    insta::assert_snapshot!(after(Pass::Dce, &kernel));
}

#[test]
fn a_change_that_takes_many_rounds_to_spread_is_seen() {
    let kernel = sketch(|k| {
        let zeros = [k.number(0); 40];
        let results = k.repeat(k.n, &zeros, |_, round, carried| [&carried[1..], &[round]].concat());
        k.keep(k.a, results[0]);
    });
    let kernel = after(Pass::Dce, &kernel);
    assert_eq!(
        count(&kernel, |op| matches!(op, Op::Loop { params, .. } if params.len() == 41)),
        1,
        "{kernel}"
    );
}

#[test]
fn a_short_circuit_of_cheap_operands_needs_no_branch() {
    let kernel = sketch(|k| {
        let (n, nine, no) = (k.n, k.number(9), k.constant(false));
        let both =
            k.branch(k.flag, |k, holds| vec![if holds { k.compare(Comparison::Lt, n, nine) } else { no }]);
        k.keep(k.a, both[0]);
    });
    insta::assert_snapshot!(lowerable(&kernel, Model::Loops));
}

#[test]
fn known_outcomes_remove_branches_and_checks() {
    check_outlines(
        Model::Loops,
        &[
            (
                "a constant branch",
                |k| {
                    let no = k.constant(false);
                    k.branch(no, |k, holds| {
                        if holds {
                            k.keep(k.a, k.n)
                        } else {
                            k.check(k.flag)
                        }
                        Vec::new()
                    });
                },
                "check",
            ),
            (
                "a loop of no rounds",
                |k| {
                    let zero = k.number(0);
                    k.repeat(zero, &[], |k, round, _| {
                        k.keep(k.a, round);
                        Vec::new()
                    });
                },
                "",
            ),
            (
                "nothing follows a check that always fails",
                |k| {
                    let yes = k.constant(true);
                    k.check(yes);
                    k.keep(k.a, k.n);
                },
                "check",
            ),
            (
                "a check that a branch has made",
                |k| {
                    let flag = k.flag;
                    let unflagged = k.unary(UnaryOp::Not, flag);
                    k.when_flagged(|k| k.check(unflagged));
                },
                "",
            ),
            (
                "a check in one arm settles nothing after it",
                |k| {
                    let n = k.n;
                    let failed = k.cast(n, Bool);
                    k.when_flagged(|k| k.check(failed));
                    k.check(failed);
                },
                "if(check; ) check",
            ),
            (
                "repeated reports and checks",
                |k| {
                    [Sketch::report, Sketch::report, Sketch::check, Sketch::check]
                        .iter()
                        .for_each(|fault| fault(k, k.flag))
                },
                "report check",
            ),
            (
                "this rank",
                |k| {
                    let (zero, rank) = (k.number(0), k.value(Op::Query(Query::Rank), U64));
                    k.put(zero, rank);
                },
                "[load | store]",
            ),
            (
                "a rank modulo the world's size",
                |k| {
                    let (n, zero, world) = (k.n, k.number(0), k.value(Op::Query(Query::WorldSize), U64));
                    let peer = k.binary(Rem, n, world);
                    k.put(zero, peer);
                },
                "translate [load | store]",
            ),
        ],
    );
}

#[test]
fn only_what_no_effect_needs_is_pruned() {
    check_outlines(
        Model::Loops,
        &[
            ("unused loads", |k| _ = (k.load_line(k.a), k.load_word(k.b)), ""),
            ("a branch of unused loads", |k| k.when_flagged(|k| _ = k.load_word(k.b)), ""),
            ("a loop may never end", |k| k.each_round(|_, _| {}), "loop()"),
            (
                "loads are not shared",
                |k| {
                    let (first, second) = (k.load_word(k.a), k.load_word(k.a));
                    let sum = k.binary(Add, first, second);
                    k.keep(k.b, sum);
                },
                "load load store",
            ),
            ("nor is the clock", |k| _ = (k.value(Op::Clock, U64), k.value(Op::Clock, U64)), "clock clock"),
        ],
    );
}

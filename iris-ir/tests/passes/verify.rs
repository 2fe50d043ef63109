use iris_ir::ir::Scalar::*;
use iris_ir::ir::{
    Access, AtomicOp, Axis, BinaryOp, Fault, FaultId, Label, Op, Ordering, Query, Scope, Shape,
};
use iris_ir::ir::{Type, UnaryOp, Value, verify, verify_lowerable};
use iris_ir::passes::{self, Model, Optimize};

use crate::sketch::{LINE, Sketch, lowerable, sketch};

fn define(k: &mut Sketch, op: Op, ty: impl Into<Type>) {
    k.value(op, ty);
}

fn iota(k: &mut Sketch, rows: u32, cols: u32) -> Value {
    k.value(Op::Iota(Axis::Cols), Type { scalar: U64, shape: Some(Shape { rows, cols }) })
}

fn atomic(k: &mut Sketch, element: iris_ir::ir::Scalar, ordering: Ordering) {
    let access = Access { element, base: k.a, lanes: None };
    k.value(Op::Atomic { access, op: AtomicOp::Load, ordering, scope: Scope::System }, element);
}

fn fused(k: &mut Sketch, body: impl FnOnce(&mut Sketch) -> Vec<Value>) {
    k.open_block();
    let results = body(k);
    let (body, independent) = (k.close_block(), k.constant(true));
    k.push(Op::Fused { shape: LINE, independent, body }, results);
}

#[test]
fn each_broken_invariant_is_named() {
    let mistakes: &[fn(&mut Sketch)] = &[
        |k| define(k, Op::Cast(Value(99)), U64),
        |k| {
            let mut inner = k.n;
            k.each_round(|_, round| inner = round);
            k.keep(k.a, inner);
        },
        |k| {
            let n = k.n;
            k.push(Op::Query(Query::Rank), vec![n]);
        },
        |k| k.push(Op::Query(Query::Rank), vec![Value(99)]),
        |k| k.effect(Op::Query(Query::Rank)),
        |k| define(k, Op::Query(Query::ProgramId(3)), U64),
        |k| define(k, Op::Binary(BinaryOp::Add, k.n, k.flag), U64),
        |k| define(k, Op::Unary(UnaryOp::Sqrt, k.n), U64),
        |k| define(k, Op::Bitcast(k.n), F32),
        |k| define(k, Op::Cast(k.n), Ptr),
        |k| _ = iota(k, 1, 0),
        |k| _ = iota(k, 1, 1 << 20),
        |k| _ = iota(k, 1 << 16, 1 << 16),
        |k| {
            let (short, long) = (iota(k, 1, 8), iota(k, 1, 16));
            k.binary(BinaryOp::Add, short, long);
        },
        |k| {
            let tile = iota(k, 1, 8);
            let mask = k.cast(tile, Bool);
            k.branch(mask, |_, _| Vec::new());
        },
        |k| {
            let mut access = k.tile(k.a, LINE);
            access.lanes.as_mut().unwrap().live.cols = k.number(65);
            k.load(access);
        },
        |k| _ = k.param("wide", U128),
        |k| atomic(k, U8, Ordering::Acquire),
        |k| atomic(k, U32, Ordering::AcqRel),
        |k| {
            let check = Op::Check { failed: k.flag, fault: Fault { site: FaultId(3), details: [k.n; 2] } };
            k.effect(check);
        },
        |k| k.effect(Op::Break { label: Label(0), values: Vec::new() }),
        |k| k.when_flagged(|k| k.effect(Op::Continue { label: Label(0), values: Vec::new() })),
        |k| _ = k.repeat(k.n, &[k.n], |_, _, _| Vec::new()),
        |k| [Op::Return, Op::Return].into_iter().for_each(|op| k.effect(op)),
        |k| fused(k, |k| vec![iota(k, 1, 8)]),
        |k| fused(k, |k| vec![k.kernel.new_value(U64.into())]),
    ];
    let message = |mistake| format!("{}\n", verify(&sketch(mistake)).unwrap_err());
    insta::assert_snapshot!(mistakes.iter().map(message).collect::<String>());
}

#[test]
fn the_lowerings_take_only_fused_and_expanded_ir() {
    let loose = sketch(|k| _ = k.load_line(k.a));
    let unexpanded = sketch(|k| {
        let n = k.n;
        let x = k.cast(n, F32);
        k.unary(UnaryOp::Log, x);
    });
    for (kernel, problem) in [(loose, "outside any fused group"), (unexpanded, "must be expanded")] {
        verify(&kernel).unwrap();
        let error = verify_lowerable(&kernel).unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn the_passes_refuse_broken_ir_and_their_own_output() {
    let run =
        |kernel| passes::run(&kernel, Model::Loops, Optimize::On, &mut |_, _| {}).unwrap_err().to_string();
    assert!(run(sketch(|k| _ = iota(k, 1, 1 << 20))).contains("over the limit of 65536"));
    assert!(
        run(lowerable(&sketch(|k| k.each_round(|k, at| k.put(at, k.n))), Model::Loops))
            .contains("through the passes already")
    );
}

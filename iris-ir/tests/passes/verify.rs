//! Broken kernels that the IR's text cannot express. `files/verify.ir` has the rest.

use iris_ir::ir::Scalar::U64;
use iris_ir::ir::{Builder, Fault, FaultId, Label, Op, Query, Shape, Value, verify};

use crate::text::sketch;

#[track_caller]
fn check(mistake: impl FnOnce(&mut Builder, [Value; 2]), expected: &str) {
    let mut builder = sketch();
    let &[_, _, n, flag] = &builder.kernel.params[..] else { unreachable!() };
    mistake(&mut builder, [n, flag]);
    let error = verify(&builder.finish()).unwrap_err().to_string();
    assert_eq!(error, format!("kernel `sketch` is not valid at sketch.rs:1, in {expected}"));
}

#[test]
fn each_broken_handle_is_named() {
    check(
        |k, _| _ = k.value(Op::Cast(Value(99)), U64),
        "`%0: u64 = cast <undefined 99>`: <undefined 99> is not in scope",
    );
    check(|k, [n, _]| k.push(Op::Query(Query::Rank), vec![n]), "`%n: u64 = rank`: %n is defined twice");
    check(
        |k, _| k.push(Op::Query(Query::Rank), vec![Value(99)]),
        "`%0 = rank`: it defines a value that is not in the table",
    );
    check(
        |k, [n, failed]| k.effect(Op::Check { failed, fault: Fault { site: FaultId(3), details: [n; 2] } }),
        "`stop if %flag with <unknown fault 3>`: its fault is not in the table",
    );
    check(
        |k, _| k.effect(Op::Break { label: Label(0), values: Vec::new() }),
        "`break`: its label names no enclosing construct",
    );
    check(
        |k, _| {
            let (result, independent) = (k.kernel.new_value(U64.into()), k.constant(true));
            k.push(Op::Fused { shape: Shape::line(64), independent, body: Vec::new() }, vec![result]);
        },
        "`<undefined 4>: u64 = fused [64]`: <undefined 4> is not one more value of its body",
    );
}

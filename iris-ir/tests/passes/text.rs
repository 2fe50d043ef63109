use iris_ir::ir::Scalar::*;
use iris_ir::ir::{
    Access, Addressing, AtomicOp, Axis, BinaryOp, Cause, Comparison, Constant, LoadCache, Op,
};
use iris_ir::ir::{Ordering, Permutation, Reduction, Scope, Shape, StoreCache, Type, UnaryOp};

use crate::sketch::{LINE, sketch};

#[test]
fn names_lines_and_operations() {
    let mut kernel = sketch(|k| {
        let (a, b, n, shape) = (k.a, k.b, k.n, Shape { rows: 4, cols: 8 });
        k.locate("sketch.rs", 2);
        let mut access = k.tile(a, shape);
        let mask = k.value(Op::Within { rows: n, cols: n }, Type { scalar: Bool, shape: Some(shape) });
        access.lanes.as_mut().unwrap().live.mask = mask;
        let tile =
            k.value(Op::Load { access, cache: LoadCache::Global }, Type { scalar: F32, shape: Some(shape) });
        k.name(tile, "x");
        k.locate("helpers.rs", 40);
        let tile = k.unary(UnaryOp::Exp, tile);
        k.name(tile, "x");
        k.locate("sketch.rs", 3);
        let (live, line) = (k.live(shape), Type { scalar: F32, shape: Some(Shape::line(4)) });
        let sums = k.value(
            Op::Reduce { reduction: Reduction::Sum, along: Some(Axis::Cols), tile, shape, live },
            line,
        );
        let by = Permutation { offset: 0, row_step: 1, col_step: 0 };
        let value = k
            .value(Op::Permute { tile: sums, from: Shape::line(4), by }, Type { shape: Some(shape), ..line });
        k.effect(Op::Store { access, value, cache: StoreCache::WriteThrough });

        k.locate("sketch.rs", 4);
        k.each_round(|k, round| {
            let indices = k.value(Op::Iota(Axis::Cols), Type { scalar: U64, shape: Some(LINE) });
            let mut access = Access { element: U64, ..k.part(b, round) };
            access.lanes.as_mut().unwrap().addressing = Addressing::Indexed { indices };
            let atomic = Op::Atomic {
                access,
                op: AtomicOp::Add(round),
                ordering: Ordering::AcqRel,
                scope: Scope::System,
            };
            let old = k.value(atomic, Type { scalar: U64, shape: Some(LINE) });
            let is_full = k.compare(Comparison::Eq, old, n);
            k.report(is_full);
        });
        k.locate("sketch.rs", 5);
        let (address, timeout) = (k.translate(b, n), k.fault_site(Cause::Timeout));
        k.effect(Op::Fence { ordering: Ordering::Release, scope: Scope::Device });
        let seen = k
            .value(Op::Wait { address, until: Comparison::Ge, value: n, scope: Scope::System, timeout }, U64);
        k.binary(BinaryOp::SaturatingSub, seen, n);
    });
    kernel.specialization = vec![("T".into(), "f32".into()), ("BLOCK".into(), "64".into())];
    iris_ir::ir::verify(&kernel).unwrap();
    insta::assert_snapshot!(kernel);
}

#[test]
fn constants_read_as_rust_literals() {
    let cases = [
        (Bool, 1, "true"),
        (I8, 0x80, "-128_i8"),
        (U64, 1024, "1024"),
        (U128, u128::MAX, "340282366920938463463374607431768211455_u128"),
        (F32, 0.1f32.to_bits().into(), "0.1_f32"),
        (F64, (-0.0f64).to_bits().into(), "-0.0_f64"),
        (BF16, 0x3fc0, "1.5_bf16"),
        (F16, 0xfc00, "-inf_f16"),
    ];
    for (scalar, bits, text) in cases {
        assert_eq!(Constant::new(scalar, bits).to_string(), text);
    }
}

#[test]
fn the_users_text_stays_text() {
    let hostile = "x\n}\u{1b}[2J";
    let mut kernel = sketch(|k| {
        let (n, flag) = (k.n, k.flag);
        k.locate(hostile, 7);
        for name in [hostile, "0", "n.1", "n", "größe", "view.len", ""] {
            let value = k.binary(BinaryOp::Add, n, n);
            k.name(value, name);
        }
        let fault = k.fault(Cause::Assertion(format!("\"{hostile}")), [n; 2]);
        k.effect(Op::Check { failed: flag, fault });
    });
    kernel.name = hostile.into();
    kernel.specialization = vec![(hostile.into(), hostile.into())];
    insta::assert_snapshot!(kernel);
}

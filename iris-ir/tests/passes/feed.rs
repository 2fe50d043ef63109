//! Which loads move into a matrix product, and what the verifier and the barriers make of that.

use iris_ir::ir::Scalar::F32;
use iris_ir::ir::{self, Dot, Factor, Kernel, Op, Shape, Source, Type, Value};
use iris_ir::passes::Model;

use crate::sketch::{Sketch, lowerable, outline, sketch};

const SQUARE: Shape = Shape { rows: 8, cols: 8 };

fn multiply(k: &mut Sketch, [a, b]: [(Value, Shape); 2]) -> Value {
    let [a, b] = [a, b].map(|(tile, shape)| {
        let live = k.live(shape);
        Factor { source: Source::Tile(tile), shape, rows: live.rows, cols: live.cols }
    });
    let acc = k.constant(ir::Constant::new(F32, 0));
    k.value(Op::Dot(Dot { element: F32, a, b, acc }), Type { scalar: F32, shape: Some(SQUARE) })
}

/// Loads two squares, and stores their product over the first. `between` gets the first, before the second is loaded.
fn product(between: impl FnOnce(&mut Sketch, Value)) -> Kernel {
    sketch(|k| {
        let [left, right] = [k.a, k.b].map(|base| k.tile(base, SQUARE));
        let a = k.load(left);
        between(k, a);
        let b = k.load(right);
        let sums = multiply(k, [(a, SQUARE), (b, SQUARE)]);
        k.store(left, sums);
    })
}

#[test]
fn a_product_loads_its_own_factors_and_finishes_before_they_are_overwritten() {
    let kernel = lowerable(&product(|_, _| {}), Model::Threads);
    assert_eq!(outline(&kernel.body), "| [store]");
    let text = "dot (load f32[8, 8] at %a, stride %n) by (load f32[8, 8] at %b, stride %n) onto 0.0_f32";
    assert!(kernel.to_string().contains(text), "{kernel}");
}

#[test]
fn a_load_stays_if_memory_may_change_or_its_tile_is_needed() {
    let overwritten = product(|k, _| k.keep(k.b, k.n));
    assert_eq!(outline(&lowerable(&overwritten, Model::Loops).body), "[load] store [store]");
    let shared = product(|k, a| k.keep(k.b, a));
    assert_eq!(outline(&lowerable(&shared, Model::Loops).body).matches("load").count(), 1);
}

#[test]
fn factors_must_fit_each_other() {
    let kernel = sketch(|k| {
        let one = k.constant(ir::Constant::new(F32, 1_f32.to_bits().into()));
        multiply(k, [(one, SQUARE), (one, Shape { rows: 4, cols: 8 })]);
    });
    let error = ir::verify(&kernel).unwrap_err().to_string();
    assert!(error.contains("a [8, 8] cannot be multiplied by a [4, 8]"), "{error}");
}

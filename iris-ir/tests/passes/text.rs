//! Printing and parsing, where a file cannot hold the case. `files/text.ir` and `files/parse_errors.ir` have the rest.

use iris_ir::ir::Scalar::*;
use iris_ir::ir::{BinaryOp, Builder, Cause, Constant, Kernel, Location, Op};

use crate::filetests::check_round_trip;

/// A kernel with the parameters `a`, `b`, `n` and `flag`.
pub fn sketch() -> Builder {
    let mut builder = Builder::new("sketch", Location { file: "sketch.rs".into(), line: 1 });
    for (name, scalar) in [("a", Ptr), ("b", Ptr), ("n", U64), ("flag", Bool)] {
        builder.param(name, scalar);
    }
    builder
}

fn parse_constant(text: &str) -> Constant {
    let kernel: Kernel = format!("kernel k() {{\nreach {text}\n}}").parse().unwrap();
    kernel.constant_of(kernel.body[0].op.operands()[0]).unwrap()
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
        assert_eq!(parse_constant(text), Constant::new(scalar, bits));
    }
}

#[test]
fn a_16_bit_float_keeps_its_bits() {
    for scalar in [F16, BF16] {
        // The step is odd, so every pattern of the low bits occurs.
        for constant in (0..1 << 16).step_by(7).map(|bits| Constant::new(scalar, bits)) {
            assert_eq!(parse_constant(&format!("{constant:#}")), constant);
        }
    }
}

#[test]
fn the_users_text_stays_text() {
    let hostile = "x\n}\u{1b}[2J";
    let mut builder = sketch();
    let &[_, _, n, flag] = &builder.kernel.params[..] else { unreachable!() };
    builder.locate(hostile, 7);
    for name in [hostile, "0", "n.1", "n", "größe", "view.len", ""] {
        let value = builder.binary(BinaryOp::Add, n, n);
        builder.name(value, name);
    }
    let fault = builder.fault(Cause::Assertion(format!("\"{hostile}")), [n; 2]);
    builder.effect(Op::Check { failed: flag, fault });
    let mut kernel = builder.finish();
    kernel.name = hostile.into();
    kernel.specialization = vec![(hostile.into(), hostile.into())];
    insta::assert_snapshot!(kernel);

    check_round_trip(&kernel);
    let parsed: Kernel = kernel.to_string().parse().unwrap();
    assert_eq!((parsed.title(), &parsed.locations), (kernel.title(), &kernel.locations));
    assert_eq!(parsed.faults, kernel.faults);
}

#[test]
fn a_bundles_text_omits_what_only_the_alternate_form_has() {
    let exact = "kernel k(%a: ptr, %n: u64) {  // k.rs:1
    %0: f32[2] = permute 0xffc00001_f32[0 + 0 * row + 1 * col] of [4]
    %1: u64 = wait.system at %a until eq 1 else wait_aborted
    stop if true with zero_step(%n, %n)
    return
}
";
    let plain = "kernel k(%a: ptr, %n: u64) {  // k.rs:1
    %0: f32[2] = permute NaN_f32[0 + 0 * row + 1 * col]
    %1: u64 = wait.system at %a until eq 1
    stop if true with zero_step
    return
}
";
    let kernel: Kernel = exact.parse().unwrap();
    assert_eq!([format!("{kernel:#}"), format!("{kernel}")], [exact, plain]);
}

#[test]
fn blocks_that_nest_too_deep_are_an_error() {
    let error = format!("kernel k() {{\n{}", "scope {\n".repeat(100_000)).parse::<Kernel>().unwrap_err();
    assert_eq!(error.to_string(), "line 202, column 7: blocks nest more than 200 deep");
}

/// Takes every third character of each input in turn, and deletes it or cuts the input there.
#[test]
fn damaged_text_never_panics() {
    let inputs = include_str!("files/text.ir").split("--- input\n").skip(1);
    for input in inputs.map(|rest| rest.split("--- output").next().unwrap()) {
        for (at, letter) in input.char_indices().step_by(3) {
            let (before, after) = (&input[..at], &input[at + letter.len_utf8()..]);
            for text in [before.to_string(), format!("{before}{after}")] {
                match text.parse::<Kernel>() {
                    Ok(kernel) => _ = iris_ir::ir::verify(&kernel),
                    Err(error) => assert!(error.line <= text.lines().count() + 1, "{error}\n{text}"),
                }
            }
        }
    }
}

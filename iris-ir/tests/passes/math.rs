//! The error bounds that `math` states. The property test checks that compiled code gives the same bits.

use iris_ir::math::{exp_f32, exp_f64, log_f32, log_f64, tanh_f32, tanh_f64};

struct Function {
    name: &'static str,
    single: fn(f32) -> f32,
    double: fn(f64) -> f64,
    oracle: fn(f64) -> f64,
    /// In units in the last place.
    bound: f64,
    /// The arguments to sample.
    range: [f64; 2],
}

const FUNCTIONS: [Function; 3] = [
    Function {
        name: "exp",
        single: exp_f32,
        double: exp_f64,
        oracle: f64::exp,
        bound: 1.0,
        range: [-750.0, 715.0],
    },
    Function {
        name: "log",
        single: log_f32,
        double: log_f64,
        oracle: f64::ln,
        bound: 1.0,
        range: [0.0, 4.0],
    },
    Function {
        name: "tanh",
        single: tanh_f32,
        double: tanh_f64,
        oracle: f64::tanh,
        bound: 3.0,
        range: [-2.0, 22.0],
    },
];

/// The distance from `found` to `exact`, in steps of `spacing`. Overflow and NaN must agree exactly.
fn error(found: f64, exact: f64, rounded: f64, spacing: f64) -> f64 {
    if found.is_finite() && rounded.is_finite() {
        (found - exact).abs() / spacing
    } else if found == rounded || found.is_nan() && rounded.is_nan() {
        0.0
    } else {
        f64::INFINITY
    }
}

/// With `EVERY_F32` set it tries every `f32`, which takes minutes in a release build.
#[test]
fn a_sample_of_f32_is_within_the_bounds() {
    let step = if std::env::var_os("EVERY_F32").is_some() { 1 } else { 19_997 };
    for Function { name, single, oracle, bound, .. } in FUNCTIONS {
        let mut worst = (0.0, 0.0);
        for x in (0..=u32::MAX).step_by(step).map(f32::from_bits) {
            let exact = oracle(x.into());
            let binade =
                f64::from_bits(exact.to_bits() & f64::INFINITY.to_bits()).max(f32::MIN_POSITIVE.into());
            let error =
                error(single(x).into(), exact, (exact as f32).into(), binade * f64::from(f32::EPSILON));
            if error > worst.0 {
                worst = (error, x);
            }
        }
        println!("{name}: {:.3} ULP at {:e}", worst.0, worst.1);
        assert!(worst.0 <= bound, "{name} is {} ULP off at {:e}", worst.0, worst.1);
    }
}

/// The oracle is an `f64` too, so its own error is allowed for.
#[test]
fn a_sample_of_f64_is_within_the_bounds() {
    const SAMPLES: u64 = 100_003;
    for Function { name, double, oracle, bound, range: [low, high], .. } in FUNCTIONS {
        let any_bits = (0..SAMPLES).map(|index| f64::from_bits(u64::MAX / SAMPLES * index));
        let in_range = (0..SAMPLES).map(|index| low + (high - low) * index as f64 / SAMPLES as f64);
        for x in any_bits.chain(in_range) {
            let exact = oracle(x);
            let error = error(double(x), exact, exact, exact.abs().next_up() - exact.abs());
            assert!(error <= bound + 1.0, "{name} is {error} ULP off at {x:e}");
        }
    }
}

#[test]
fn special_arguments_give_what_std_gives() {
    let is_same = |a: f64, b: f64| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    for Function { name, single, double, oracle, .. } in FUNCTIONS {
        let mut arguments = vec![0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -f64::NAN, -1e30];
        arguments.extend(if name == "log" { [1.0, -1.0] } else { [1e30, 2f64.powi(-149)] });
        for x in arguments {
            assert!(is_same(double(x), oracle(x)), "{name}({x}) is {} in f64", double(x));
            assert!(
                is_same(single(x as f32).into(), (oracle(x) as f32).into()),
                "{name}({x}) is {} in f32",
                single(x as f32)
            );
        }
    }
}

#[test]
fn subnormals_are_kept() {
    assert_eq!(exp_f32(-103.0), f32::from_bits(1));
    assert_eq!(exp_f64(-744.5), f64::from_bits(1));
    assert_eq!(log_f64(f64::from_bits(1)), f64::from_bits(1).ln());
    assert_eq!(tanh_f64(-f64::from_bits(3)), -f64::from_bits(3));
}

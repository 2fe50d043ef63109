//! Approximate instructions, which are exact here.

use crate::harness::check_one;

#[test]
fn ex2_flushes_a_subnormal_result_only_with_ftz() {
    let subnormal = f32::MIN_POSITIVE / 16.0;
    for (x, plain, flushed) in [(3.0, 8.0, 8.0), (-130.0, subnormal, 0.0), (f32::NEG_INFINITY, 0.0, 0.0)] {
        for (modifier, expected) in [("", plain), (".ftz", flushed)] {
            check_one(
                &format!("ex2.approx{modifier}.f32 %d, 0f{:08X};", f32::to_bits(x)),
                f32::to_bits(expected),
            );
        }
    }
}

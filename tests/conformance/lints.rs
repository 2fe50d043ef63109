//! The expansion triggers no lint, whatever the user's names are.

#![forbid(unsafe_code)]
#![deny(warnings, missing_docs)]

use iris::prelude::*;

#[iris_fn]
fn half(value: f32) -> f32 {
    value / 2.0
}

/// A kernel whose parameters have the same names as the variables that `launch` declares.
#[iris_kernel(level = "info", skip(words))]
pub fn kernel(queue: View<f32>, grid: usize, mut words: f32, _: u8) {
    for _ in 0..grid {
        words = half(words);
    }
    queue[0] = words;
}

#[test]
fn a_kernel_builds_under_strict_lints() {
    assert_eq!(kernel::kernel().unwrap().ir().params.len(), 5);
}

//! The hand-vectorised baselines, for AVX-512 and for AVX2.

use crate::Result;

/// The loops for an instruction set that this processor has.
pub struct Loops {
    axpy: unsafe fn(&[f32], &mut [f32], f32, f32),
    softmax: unsafe fn(&[f32], &mut [f32]),
}

impl Loops {
    pub fn widest() -> Result<Self> {
        if is_x86_feature_detected!("avx512f") {
            Ok(Self { axpy: avx512::axpy, softmax: avx512::softmax })
        } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            Ok(Self { axpy: avx2::axpy, softmax: avx2::softmax })
        } else {
            Err("the hand-written loops need AVX2 and FMA".into())
        }
    }

    /// Sets `y` to `a * x + b`. The lengths must be multiples of 64.
    pub fn axpy(&self, x: &[f32], y: &mut [f32], a: f32, b: f32) {
        // SAFETY: `widest` found the instructions.
        unsafe { (self.axpy)(x, y, a, b) }
    }

    /// Sets `y` to the softmax of the row `x`, whose length must be a multiple of 64.
    pub fn softmax(&self, x: &[f32], y: &mut [f32]) {
        // SAFETY: `widest` found the instructions.
        unsafe { (self.softmax)(x, y) }
    }
}

/// Defines the loops in terms of the calling module's `Vector`, `LANES` and arithmetic functions.
macro_rules! loops {
    ($features:literal) => {
        /// The number of independent accumulators, which hide the latency of a reduction.
        const CHAINS: usize = 4;

        #[target_feature(enable = $features)]
        fn load(lanes: &[f32; LANES]) -> Vector {
            // SAFETY: the sizes are the same, and any bits are valid.
            unsafe { std::mem::transmute::<[f32; LANES], Vector>(*lanes) }
        }

        #[target_feature(enable = $features)]
        fn lanes(vector: Vector) -> [f32; LANES] {
            // SAFETY: as in `load`.
            unsafe { std::mem::transmute::<Vector, [f32; LANES]>(vector) }
        }

        #[target_feature(enable = $features)]
        pub fn axpy(x: &[f32], y: &mut [f32], a: f32, b: f32) {
            for (x, y) in x.as_chunks().0.iter().zip(y.as_chunks_mut().0) {
                *y = lanes(add(mul(splat(a), load(x)), splat(b)));
            }
        }

        /// `e^x` for `x <= 0`, to about one unit in the last place. It is `2^n` times the Taylor series of `x - n ln 2`.
        #[target_feature(enable = $features)]
        fn exp(x: Vector) -> Vector {
            const LN_2_HIGH: f32 = 355.0 / 512.0;
            const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
            const ROUNDER: f32 = (3 << 22) as f32;
            let x = max(x, splat(-87.0));
            let n = sub(fma(x, splat(std::f32::consts::LOG2_E), splat(ROUNDER)), splat(ROUNDER));
            let r = fma(n, splat(-LN_2_LOW), fma(n, splat(-LN_2_HIGH), x));
            let mut series = splat(1.0 / 5040.0);
            for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
                series = fma(series, r, splat(1.0 / factorial));
            }
            times_power_of_two(series, n)
        }

        #[target_feature(enable = $features)]
        pub fn softmax(x: &[f32], y: &mut [f32]) {
            let (x, y) = (x.as_chunks().0, y.as_chunks_mut().0);
            let mut maxima = [splat(f32::NEG_INFINITY); CHAINS];
            for group in x.as_chunks::<CHAINS>().0 {
                for (maximum, x) in maxima.iter_mut().zip(group) {
                    *maximum = max(*maximum, load(x));
                }
            }
            let maximum = splat(greatest(max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3]))));
            let mut sums = splat(0.0);
            for (x, y) in x.iter().zip(y.iter_mut()) {
                let power = exp(sub(load(x), maximum));
                (*y, sums) = (lanes(power), add(sums, power));
            }
            let scale = splat(total(sums).recip());
            for y in y {
                *y = lanes(mul(load(y), scale));
            }
        }
    };
}

mod avx512 {
    use std::arch::x86_64::{
        __m512 as Vector, _mm512_add_ps as add, _mm512_fmadd_ps as fma, _mm512_max_ps as max,
        _mm512_mul_ps as mul, _mm512_reduce_add_ps as total, _mm512_reduce_max_ps as greatest,
        _mm512_scalef_ps as times_power_of_two, _mm512_set1_ps as splat, _mm512_sub_ps as sub,
    };

    const LANES: usize = 16;

    loops!("avx512f");
}

mod avx2 {
    use std::arch::x86_64::{
        __m256 as Vector, _mm256_add_ps as add, _mm256_fmadd_ps as fma, _mm256_max_ps as max,
        _mm256_mul_ps as mul, _mm256_set1_ps as splat, _mm256_sub_ps as sub, *,
    };

    const LANES: usize = 8;

    loops!("avx2,fma");

    #[target_feature(enable = "avx2,fma")]
    fn times_power_of_two(x: Vector, n: Vector) -> Vector {
        let exponent = _mm256_slli_epi32::<23>(_mm256_cvtps_epi32(n));
        _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(x), exponent))
    }

    /// Combines halves, then quarters, then neighbours.
    macro_rules! across_lanes {
        ($name:ident, $combine:ident) => {
            #[target_feature(enable = "avx2,fma")]
            fn $name(x: Vector) -> f32 {
                let x = $combine(x, _mm256_permute2f128_ps::<1>(x, x));
                let x = $combine(x, _mm256_permute_ps::<0b01_00_11_10>(x));
                _mm256_cvtss_f32($combine(x, _mm256_permute_ps::<0b10_11_00_01>(x)))
            }
        };
    }
    across_lanes!(total, add);
    across_lanes!(greatest, max);
}

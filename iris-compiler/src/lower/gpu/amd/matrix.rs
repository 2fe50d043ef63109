//! Emits MFMA, WMMA and the transposing read.

use itertools::{Itertools, chain};

use crate::ir::Scalar;
use crate::lower::gpu::primitives::word;
use crate::lower::{Emitter, Val, reject};
use crate::matrix::MatrixInstruction::{self, *};
use crate::matrix::MatrixLoad;

pub const TRANSPOSING_READ: &str = "llvm.amdgcn.ds.read.tr16.b64";

/// Adds `a × b` to `c`. The instruction takes `b` first, for the reason that [`crate::matrix`] gives.
pub fn multiply<'c>(e: &Emitter<'c>, instruction: MatrixInstruction, [a, b, c]: [Val<'c>; 3]) -> Val<'c> {
    let ([f16, bf16], bits) = ([Scalar::F16, Scalar::BF16].map(|half| e.half_ty(half)), e.int(16));
    let mfma = |variant, element| {
        let (factors, no_broadcasts) = ([b, a].map(|factor| e.reinterpret(factor, element)), [e.u32(0); 3]);
        let args = chain!(factors, [c], no_broadcasts).collect_vec();
        e.intrinsic(&format!("llvm.amdgcn.mfma.f32.{variant}"), &args)
    };
    let wmma = |variant, element| {
        let [a, b] = [a, b].map(|factor| e.reinterpret(factor, element));
        e.overloaded(
            &format!("llvm.amdgcn.wmma.f32.16x16x16.{variant}"),
            &[c.get_type(), a.get_type()],
            &[b, a, c],
        )
    };
    match instruction {
        Mfma16x16x4F32 => mfma("16x16x4f32", e.ty(Scalar::F32)),
        Mfma16x16x16F16 => mfma("16x16x16f16", f16),
        Mfma16x16x16Bf16 => mfma("16x16x16bf16.1k", bits),
        Mfma16x16x32F16 => mfma("16x16x32.f16", f16),
        Mfma16x16x32Bf16 => mfma("16x16x32.bf16", bf16),
        Mfma32x32x8F16 => mfma("32x32x8f16", f16),
        Mfma32x32x8Bf16 => mfma("32x32x8bf16.1k", bits),
        Mfma32x32x16F16 => mfma("32x32x16.f16", f16),
        Mfma32x32x16Bf16 => mfma("32x32x16.bf16", bf16),
        WmmaRdna3F16 | WmmaRdna4F16 => wmma("f16", f16),
        WmmaRdna3Bf16 | WmmaRdna4Bf16 => wmma("bf16", bits),
        Mma16x8x16F16 | Mma16x8x16Bf16 => reject(format!("{instruction:?} for AMD")),
    }
}

pub fn load<'c>(e: &Emitter<'c>, instruction: MatrixLoad, address: Val<'c>) -> Val<'c> {
    if instruction != MatrixLoad::TransposingRead {
        reject(format!("{instruction:?} for AMD"));
    }
    let column = e.overloaded(TRANSPOSING_READ, &[e.vector(e.int(16), 4)], &[address]);
    e.bitcast(column, word(e, instruction.bytes()))
}

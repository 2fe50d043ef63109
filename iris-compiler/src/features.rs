//! What each GPU can do. The lowering asks this table, and never infers one property from another or from the vendor.

use crate::ir::Scalar;
use crate::matrix::MatrixInstruction::{self, *};
use crate::target::{Gfx, Gpu, Sm, Target, Warp};

/// The limits and the instructions of one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    pub warp: Warp,
    /// The most shared memory that one block can have, in bytes.
    pub shared_bytes: u32,
    /// The 32-bit registers that the threads of one multiprocessor share. On RDNA that is a workgroup processor.
    pub multiprocessor_registers: u32,
    /// The instructions that multiply `f16`, `bf16` and `f32`.
    products: [Option<MatrixInstruction>; 3],
    /// The instructions of 32 by 32 that multiply `f16` and `bf16`.
    large_products: Option<[MatrixInstruction; 2]>,
    /// How a tile gets from device memory to shared memory.
    pub shared_fill: SharedFill,
    /// Whether a warp can load fragments from shared memory with `ldmatrix`, transposed or not.
    pub has_ldmatrix: bool,
    /// Whether it can store them with `stmatrix`.
    pub has_stmatrix: bool,
    /// Whether it can load 16-bit elements from shared memory transposed, with `ds_read_b64_tr_b16`.
    pub has_transposing_read: bool,
    /// Whether four warps can multiply together with `wgmma`.
    pub has_wgmma: bool,
    /// Whether Iris copies with the tensor memory accelerator.
    pub has_tma: bool,
    /// Whether one instruction gives the minimum or maximum of `f32`s, or a NaN if either is one.
    pub has_nan_maximum: bool,
    /// Whether half of a thread's registers are AGPRs, which hold accumulators but are closed to other arithmetic.
    pub has_agprs: bool,
    /// Whether the code generator keeps a value in a scalar register of the warp, once it knows that all threads have it.
    pub has_scalar_registers: bool,
}

/// The best way to copy from device memory to shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedFill {
    /// A load and then a store.
    ThroughRegisters,
    /// NVIDIA's `cp.async`: each thread copies 16 bytes to any aligned address.
    AsyncCopy,
    /// CDNA's direct load to LDS: each thread copies 16 bytes, and a warp's copies land side by side.
    DirectLoad,
}

impl Features {
    /// The row of a GPU, or of the GPU that a simt target stands for. The CPU has none.
    pub fn of(target: Target) -> Option<Self> {
        target.gpu().map(|gpu| match gpu {
            Gpu::Nvidia(sm) => nvidia(sm),
            Gpu::Amd(gfx) => amd(gfx),
        })
    }

    /// The instruction that multiplies factors of type `element`. Without one, a product is made of scalar FMAs.
    ///
    /// The instruction's [`factor_type`](MatrixInstruction::factor_type) may be wider than `element`.
    pub fn matrix_instruction(&self, element: Scalar) -> Option<MatrixInstruction> {
        let column = [Scalar::F16, Scalar::BF16, Scalar::F32].iter().position(|&it| it == element)?;
        self.products[column]
    }

    /// The instruction of 32 by 32 for factors of type `element`, if there is one. A row of its result spans only two
    /// threads, so reducing rows takes few shuffles. For a plain product, AMD's guide finds the smaller one faster.
    pub fn large_matrix_instruction(&self, element: Scalar) -> Option<MatrixInstruction> {
        self.large_products?.into_iter().find(|instruction| instruction.factor_type() == element)
    }
}

const KIB: u32 = 1 << 10;

fn nvidia(sm: Sm) -> Features {
    let shared_kib = match sm {
        Sm::Sm86 | Sm::Sm89 | Sm::Sm120 | Sm::Sm121 => 99,
        Sm::Sm80 | Sm::Sm87 => 163,
        Sm::Sm90 | Sm::Sm100 | Sm::Sm103 | Sm::Sm110 => 227,
    };
    Features {
        warp: Warp::W32,
        shared_bytes: shared_kib * KIB,
        multiprocessor_registers: 64 * KIB,
        // Tensor cores would round an `f32` to 11 bits.
        products: [Some(Mma16x8x16F16), Some(Mma16x8x16Bf16), None],
        large_products: None,
        shared_fill: SharedFill::AsyncCopy,
        has_ldmatrix: true,
        has_stmatrix: sm >= Sm::Sm90,
        has_transposing_read: false,
        has_wgmma: sm == Sm::Sm90,
        has_tma: sm == Sm::Sm90,
        has_nan_maximum: true,
        has_agprs: false,
        has_scalar_registers: false,
    }
}

fn amd(gfx: Gfx) -> Features {
    let rdna = Features {
        warp: gfx.warp(),
        shared_bytes: 64 * KIB,
        multiprocessor_registers: 192 * KIB,
        products: [None; 3],
        large_products: None,
        shared_fill: SharedFill::ThroughRegisters,
        has_ldmatrix: false,
        has_stmatrix: false,
        has_transposing_read: false,
        has_wgmma: false,
        has_tma: false,
        has_nan_maximum: matches!(gfx, Gfx::Gfx950 | Gfx::Gfx1201),
        has_agprs: false,
        has_scalar_registers: true,
    };
    let cdna = Features { multiprocessor_registers: 128 * KIB, has_agprs: true, ..rdna };
    match gfx {
        // The MI200's instructions for `f16` and `bf16` flush subnormals to zero, and the one for `f32` does not.
        Gfx::Gfx90a => Features { products: [Some(Mfma16x16x4F32); 3], ..cdna },
        // Its direct loads move only 4 bytes, so a tile would take four times the loads.
        Gfx::Gfx942 => Features {
            products: [Mfma16x16x16F16, Mfma16x16x16Bf16, Mfma16x16x4F32].map(Some),
            large_products: Some([Mfma32x32x8F16, Mfma32x32x8Bf16]),
            ..cdna
        },
        Gfx::Gfx950 => Features {
            shared_bytes: 160 * KIB,
            products: [Mfma16x16x32F16, Mfma16x16x32Bf16, Mfma16x16x4F32].map(Some),
            large_products: Some([Mfma32x32x16F16, Mfma32x32x16Bf16]),
            shared_fill: SharedFill::DirectLoad,
            has_transposing_read: true,
            ..cdna
        },
        Gfx::Gfx1100 => Features { products: [Some(WmmaRdna3F16), Some(WmmaRdna3Bf16), None], ..rdna },
        Gfx::Gfx1201 => Features { products: [Some(WmmaRdna4F16), Some(WmmaRdna4Bf16), None], ..rdna },
    }
}

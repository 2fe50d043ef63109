//! The instructions with which a warp multiplies matrices together.

/// An instruction that gives every thread four words. A product takes a thread's fragments of A, B and C, and returns
/// its fragment of `C + A × B` in `f32`. The numbers in a product's name are M, N and K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum MatrixInstruction {
    /// NVIDIA's load of four 8 by 8 matrices of 16-bit elements. Each thread supplies the address of one row.
    LdMatrix,
    LdMatrixTransposed,
    Mma16x8x16F16,
    Mma16x8x16Bf16,
    Mfma16x16x4F32,
    Mfma16x16x16F16,
    Mfma16x16x16Bf16,
    /// This one and the next need gfx950.
    Mfma16x16x32F16,
    Mfma16x16x32Bf16,
}

//! The instructions with which a warp multiplies matrices together.

/// Each gives every thread four words. The products take a thread's parts of A, B and C, and give its part of
/// `C + A × B`, in `f32`. Their names have the sizes M, N and K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum MatrixInstruction {
    /// NVIDIA's load of four 8 by 8 matrices of 16-bit elements. Each thread brings the address of one row.
    LdMatrix,
    LdMatrixTransposed,
    Mma16x8x16F16,
    Mma16x8x16Bf16,
    Mfma16x16x4F32,
    Mfma16x16x16F16,
    Mfma16x16x16Bf16,
    /// From gfx950 on, as the next is.
    Mfma16x16x32F16,
    Mfma16x16x32Bf16,
}

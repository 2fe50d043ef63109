//! The matrix instructions, as the vendors' manuals define them.
//!
//! The layouts here are those of the PTX ISA's "Matrix Fragments for mma.m16n8k16 with floating point type" and
//! "ldmatrix", and of AMD's matrix instruction calculator. They share no code with [`MatrixInstruction::fragments`], so
//! a mistake there gives wrong results.

use half::{bf16, f16};

use crate::matrix::MatrixInstruction::{self, *};
use crate::matrix::MatrixLoad::{self, *};

/// What a warp's threads do together.
#[derive(Clone, Copy)]
pub(super) enum MatrixOp {
    Multiply(MatrixInstruction),
    Load(MatrixLoad),
}

/// The registers of one operand.
type Operand = [u32; 16];

/// One thread's operands. The first of two 16-bit elements is the low half of its register.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Registers {
    pub a: Operand,
    pub b: Operand,
    /// C, and then the result.
    pub d: Operand,
    /// The address that the thread passes to a load.
    pub row: usize,
    /// On an MI200, a product of 16-bit floats flushes subnormal inputs and results to zero. One of `f32` does not.
    pub is_mi200: bool,
}

/// Maps a lane of the warp and the index of one of its elements to a row and a column of the matrix.
type Layout = fn(lane: usize, element: usize) -> (usize, usize);

struct Product {
    /// M, N and K.
    shape: [usize; 3],
    /// How many threads hold each element of A and of B.
    copies: usize,
    /// Whether the instruction gets the thread's B as its A and the reverse, as Iris emits it for AMD.
    is_exchanged: bool,
    a: Layout,
    b: Layout,
    d: Layout,
}

const MMA: Product = Product {
    shape: [16, 8, 16],
    copies: 1,
    is_exchanged: false,
    a: |lane, i| {
        let (group, in_group) = (lane >> 2, lane % 4);
        let row = if i < 2 || i == 4 || i == 5 { group } else { group + 8 };
        (row, in_group * 2 + (i & 1) + if i < 4 { 0 } else { 8 })
    },
    b: |lane, i| (lane % 4 * 2 + (i & 1) + if i < 2 { 0 } else { 8 }, lane >> 2),
    d: |lane, i| ((lane >> 2) + if i < 2 { 0 } else { 8 }, lane % 4 * 2 + (i & 1)),
};

/// Each 16 lanes hold a quarter of K, and four rows of the result.
const fn mfma<const K: usize>() -> Product {
    Product {
        shape: [16, 16, K],
        copies: 1,
        is_exchanged: true,
        a: |lane, i| (lane % 16, lane / 16 * (K / 4) + i),
        b: |lane, i| (lane / 16 * (K / 4) + i, lane % 16),
        d: |lane, i| (lane / 16 * 4 + i, lane % 16),
    }
}

/// Each half of the warp holds half of K. They take turns to hold four rows of the result.
const fn large_mfma<const K: usize>() -> Product {
    Product {
        shape: [32, 32, K],
        copies: 1,
        is_exchanged: true,
        a: |lane, i| (lane % 32, lane / 32 * (K / 2) + i),
        b: |lane, i| (lane / 32 * (K / 2) + i, lane % 32),
        d: |lane, i| (i / 4 * 8 + lane / 32 * 4 + i % 4, lane % 32),
    }
}

/// Each half of the warp holds all of A and B, and every second row of the result.
const WMMA_RDNA3: Product = Product {
    shape: [16, 16, 16],
    copies: 2,
    is_exchanged: true,
    a: |lane, i| (lane % 16, i),
    b: |lane, i| (i, lane % 16),
    d: |lane, i| (2 * i + lane / 16, lane % 16),
};

/// The halves of the warp take turns to hold four lanes of K, and each holds eight rows of the result.
const WMMA_RDNA4: Product = Product {
    shape: [16, 16, 16],
    copies: 1,
    is_exchanged: true,
    a: |lane, i| (lane % 16, i / 4 * 8 + lane / 16 * 4 + i % 4),
    b: |lane, i| (i / 4 * 8 + lane / 16 * 4 + i % 4, lane % 16),
    d: |lane, i| (lane / 16 * 8 + i, lane % 16),
};

/// The type of a product's factors.
struct Format {
    /// Reads an element, by its index, from a thread's registers.
    read: fn(&Operand, usize) -> f32,
    /// The least normal number of a 16-bit float.
    min_normal_half: Option<f32>,
}

const F32: Format = Format { read: |registers, i| f32::from_bits(registers[i]), min_normal_half: None };
const F16: Format = Format {
    read: |registers, i| f16::from_bits((registers[i / 2] >> (i % 2 * 16)) as u16).to_f32_const(),
    min_normal_half: Some(f16::MIN_POSITIVE.to_f32_const()),
};
const BF16: Format = Format {
    read: |registers, i| bf16::from_bits((registers[i / 2] >> (i % 2 * 16)) as u16).to_f32_const(),
    min_normal_half: Some(bf16::MIN_POSITIVE.to_f32_const()),
};

/// `value`, or zero if its magnitude is below `least`.
fn flush(value: f32, least: f32) -> f32 {
    if -least < value && value < least { 0_f32.copysign(value) } else { value }
}

/// # Safety
///
/// For a load, each thread's `row` is the address of the instruction's [bytes](MatrixLoad::bytes), and is aligned to them.
pub(super) unsafe fn execute(op: MatrixOp, warp: &mut [Registers]) {
    match op {
        // SAFETY: the caller's promise.
        MatrixOp::Load(load @ (LdMatrix | LdMatrixTransposed)) => unsafe {
            load_matrices(warp, load == LdMatrixTransposed)
        },
        // SAFETY: the caller's promise.
        MatrixOp::Load(TransposingRead) => unsafe { read_transposed(warp) },
        MatrixOp::Multiply(instruction) => {
            let (product, format) = definition(instruction);
            multiply(warp, product, format);
        }
    }
}

fn definition(instruction: MatrixInstruction) -> (Product, Format) {
    match instruction {
        Mma16x8x16F16 => (MMA, F16),
        Mma16x8x16Bf16 => (MMA, BF16),
        Mfma16x16x4F32 => (mfma::<4>(), F32),
        Mfma16x16x16F16 => (mfma::<16>(), F16),
        Mfma16x16x16Bf16 => (mfma::<16>(), BF16),
        Mfma16x16x32F16 => (mfma::<32>(), F16),
        Mfma16x16x32Bf16 => (mfma::<32>(), BF16),
        Mfma32x32x8F16 => (large_mfma::<8>(), F16),
        Mfma32x32x8Bf16 => (large_mfma::<8>(), BF16),
        Mfma32x32x16F16 => (large_mfma::<16>(), F16),
        Mfma32x32x16Bf16 => (large_mfma::<16>(), BF16),
        WmmaRdna3F16 => (WMMA_RDNA3, F16),
        WmmaRdna3Bf16 => (WMMA_RDNA3, BF16),
        WmmaRdna4F16 => (WMMA_RDNA4, F16),
        WmmaRdna4Bf16 => (WMMA_RDNA4, BF16),
    }
}

// The loops below avoid iterators, which are slow in the unoptimised builds that tests use.

/// Runs `ldmatrix`. Lanes 0 to 7 supply the row addresses of the first matrix, and so on. Each group of four lanes
/// receives one row of every matrix, or one column if the load is transposed.
unsafe fn load_matrices(warp: &mut [Registers], is_transposed: bool) {
    // SAFETY: the promise made to `execute`.
    let rows: [[u16; 8]; 32] = std::array::from_fn(|lane| unsafe { *(warp[lane].row as *const [u16; 8]) });
    let mut index = 0;
    while index < 32 * 4 {
        let (lane, matrix) = (index / 4, index % 4);
        let (top, line, first) = (8 * matrix, lane / 4, lane % 4 * 2);
        let (low, high) = match is_transposed {
            false => (rows[top + line][first], rows[top + line][first + 1]),
            true => (rows[top + first][line], rows[top + first + 1][line]),
        };
        warp[lane].d[matrix] = low as u32 | (high as u32) << 16;
        index += 1;
    }
}

/// Runs `ds_read_b64_tr_b16`. In each 16 lanes, the first four supply the first row, and so on.
unsafe fn read_transposed(warp: &mut [Registers]) {
    // SAFETY: the promise made to `execute`.
    let quarters: [[u16; 4]; 64] =
        std::array::from_fn(|lane| unsafe { *(warp[lane].row as *const [u16; 4]) });
    let mut lane = 0;
    while lane < 64 {
        let element = |row: usize| quarters[lane / 16 * 16 + 4 * row + lane % 16 / 4][lane % 4] as u32;
        (warp[lane].d[0], warp[lane].d[1]) = (element(0) | element(1) << 16, element(2) | element(3) << 16);
        lane += 1;
    }
}

fn multiply(warp: &mut [Registers], product: Product, format: Format) {
    let Product { shape: [rows, cols, depth], copies, is_exchanged, a, b, d } = product;
    let (lanes, holders) = (warp.len(), warp.len() / copies);
    let (min_factor, min_result) = match format.min_normal_half {
        Some(least) if warp[0].is_mi200 => (least, f32::MIN_POSITIVE),
        _ => (0.0, 0.0),
    };
    let (mut rows_of_a, mut columns_of_b) = ([[0.0; 32]; 32], [[0.0; 32]; 32]);
    for (lane, registers) in warp[..holders].iter().enumerate() {
        let (of_a, of_b) =
            if is_exchanged { (&registers.b, &registers.a) } else { (&registers.a, &registers.b) };
        let mut i = 0;
        while i < rows * depth / holders {
            let (row, k) = a(lane, i);
            rows_of_a[row][k] = flush((format.read)(of_a, i), min_factor);
            if i < depth * cols / holders {
                let (k, col) = b(lane, i);
                columns_of_b[col][k] = flush((format.read)(of_b, i), min_factor);
            }
            i += 1;
        }
    }
    // The result is undefined unless the copies agree.
    if warp.iter().zip(&warp[holders..]).any(|(first, copy)| (first.a, first.b) != (copy.a, copy.b)) {
        rows_of_a = [[f32::NAN; 32]; 32];
    }
    let (mut index, results) = (0, rows * cols / lanes);
    while index < rows * cols {
        let (lane, i) = (index / results, index % results);
        let ((row, col), register) = (d(lane, i), &mut warp[lane].d[i]);
        let (row, column) = (&rows_of_a[row], &columns_of_b[col]);
        let (mut sum, mut k) = (flush(f32::from_bits(*register), min_result), 0);
        while k < depth {
            sum += row[k] * column[k];
            k += 1;
        }
        *register = flush(sum, min_result).to_bits();
        index += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first element of a product whose operands are zero except for their first elements.
    fn first_result(instruction: MatrixInstruction, is_mi200: bool, [a, b, c]: [u32; 3]) -> f32 {
        let mut warp = [Registers { is_mi200, ..Registers::default() }; 64];
        (warp[0].a[0], warp[0].b[0], warp[0].d[0]) = (a, b, c);
        // SAFETY: a product reads no memory.
        unsafe { execute(MatrixOp::Multiply(instruction), &mut warp) };
        f32::from_bits(warp[0].d[0])
    }

    #[test]
    fn only_an_mi200_flushes_subnormals_and_only_in_products_of_halves() {
        let (f16_one, bf16_huge, bf16_tiny) = (0x3c00, 0x7e00, 0x1f00);
        let subnormal_factors = [(Mfma16x16x16F16, [1, f16_one, 0]), (Mfma16x16x16Bf16, [bf16_huge, 1, 0])];
        let subnormal_results = [(Mfma16x16x16F16, [0, 0, 1]), (Mfma16x16x16Bf16, [bf16_tiny, bf16_tiny, 0])];
        for (instruction, operands) in subnormal_factors.into_iter().chain(subnormal_results) {
            assert_eq!(first_result(instruction, true, operands), 0.0, "{instruction:?} of {operands:x?}");
            assert_ne!(first_result(instruction, false, operands), 0.0, "{instruction:?} of {operands:x?}");
        }
        assert_eq!(first_result(Mfma16x16x4F32, true, [1, 1_f32.to_bits(), 1]).to_bits(), 2);
    }
}

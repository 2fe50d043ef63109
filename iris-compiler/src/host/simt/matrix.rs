//! The matrix instructions, as the vendors' manuals define them.
//!
//! The layouts here are those of the PTX ISA's "Matrix Fragments for mma.m16n8k16 with floating point type" and
//! "ldmatrix", and of AMD's CDNA instruction set references. They share no code with the lowering, so a mistake in
//! its layouts gives wrong results.

use half::{bf16, f16};

use crate::matrix::MatrixInstruction::{self, *};

/// One thread's operands. The first of two 16-bit elements is the low half of its register.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Registers {
    pub a: [u32; 4],
    pub b: [u32; 4],
    /// C, and then the result.
    pub d: [u32; 4],
    /// The address that the thread passes to `ldmatrix`.
    pub row: usize,
    /// On an MI200, a product of 16-bit floats flushes subnormal inputs and results to zero. One of `f32` does not.
    pub is_mi200: bool,
}

/// Maps a lane of the warp and the index of one of its elements to a row and a column of the matrix.
type Layout = fn(lane: usize, element: usize) -> (usize, usize);

struct Product {
    /// K. M is always 16, and N is such that each lane holds four elements of the result.
    depth: usize,
    a: Layout,
    b: Layout,
    d: Layout,
}

const MMA: Product = Product {
    depth: 16,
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
        depth: K,
        a: |lane, i| (lane % 16, lane / 16 * (K / 4) + i),
        b: |lane, i| (lane / 16 * (K / 4) + i, lane % 16),
        d: |lane, i| (lane / 16 * 4 + i, lane % 16),
    }
}

/// The type of a product's factors.
struct Format {
    /// Reads an element, by its index, from a thread's registers.
    read: fn(&[u32; 4], usize) -> f32,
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
/// For a load, each thread's `row` is the address of 16 aligned bytes.
pub(super) unsafe fn execute(instruction: MatrixInstruction, warp: &mut [Registers]) {
    match instruction {
        // SAFETY: the caller's promise.
        LdMatrix | LdMatrixTransposed => unsafe { load(warp, instruction == LdMatrixTransposed) },
        Mma16x8x16F16 => multiply(warp, MMA, F16),
        Mma16x8x16Bf16 => multiply(warp, MMA, BF16),
        Mfma16x16x4F32 => multiply(warp, mfma::<4>(), F32),
        Mfma16x16x16F16 => multiply(warp, mfma::<16>(), F16),
        Mfma16x16x16Bf16 => multiply(warp, mfma::<16>(), BF16),
        Mfma16x16x32F16 => multiply(warp, mfma::<32>(), F16),
        Mfma16x16x32Bf16 => multiply(warp, mfma::<32>(), BF16),
    }
}

// The loops below avoid iterators, which are slow in the unoptimised builds that tests use.

/// Runs `ldmatrix`. Lanes 0 to 7 supply the row addresses of the first matrix, and so on. Each group of four lanes
/// receives one row of every matrix, or one column if the load is transposed.
unsafe fn load(warp: &mut [Registers], is_transposed: bool) {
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

fn multiply(warp: &mut [Registers], Product { depth, a, b, d }: Product, format: Format) {
    let (lanes, cols) = (warp.len(), warp.len() * 4 / 16);
    let (min_factor, min_result) = match format.min_normal_half {
        Some(least) if warp[0].is_mi200 => (least, f32::MIN_POSITIVE),
        _ => (0.0, 0.0),
    };
    let (mut rows_of_a, mut columns_of_b) = ([[0.0; 32]; 16], [[0.0; 32]; 16]);
    for (lane, registers) in warp.iter().enumerate() {
        let mut i = 0;
        while i < 16 * depth / lanes {
            let (row, k) = a(lane, i);
            rows_of_a[row][k] = flush((format.read)(&registers.a, i), min_factor);
            if i < depth * cols / lanes {
                let (k, col) = b(lane, i);
                columns_of_b[col][k] = flush((format.read)(&registers.b, i), min_factor);
            }
            i += 1;
        }
    }
    let mut index = 0;
    while index < 4 * lanes {
        let ((row, col), register) = (d(index / 4, index % 4), &mut warp[index / 4].d[index % 4]);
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
        unsafe { execute(instruction, &mut warp) };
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

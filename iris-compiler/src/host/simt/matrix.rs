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
    /// The address that it brings to a load.
    pub row: usize,
}

/// The row and the column of the matrix that a lane of the warp holds as its element of that number.
type Layout = fn(lane: usize, element: usize) -> (usize, usize);

struct Product {
    /// K. M is 16, and N is what gives each lane four sums.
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

/// Reads the element of that number from a thread's registers.
type Format = fn(&[u32; 4], usize) -> f32;

const F32: Format = |registers, i| f32::from_bits(registers[i]);
const F16: Format = |registers, i| f16::from_bits((registers[i / 2] >> (i % 2 * 16)) as u16).to_f32_const();
const BF16: Format = |registers, i| bf16::from_bits((registers[i / 2] >> (i % 2 * 16)) as u16).to_f32_const();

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

// The loops below are plain ones, since tests run them unoptimised.

/// Lanes 0 to 7 have the rows of the first matrix, and so on. Each four lanes receive one row of every matrix, or
/// if it is transposed, one column.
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
    let (mut rows_of_a, mut columns_of_b) = ([[0.0; 32]; 16], [[0.0; 32]; 16]);
    for (lane, registers) in warp.iter().enumerate() {
        let mut i = 0;
        while i < 16 * depth / lanes {
            let (row, k) = a(lane, i);
            rows_of_a[row][k] = format(&registers.a, i);
            if i < depth * cols / lanes {
                let (k, col) = b(lane, i);
                columns_of_b[col][k] = format(&registers.b, i);
            }
            i += 1;
        }
    }
    let mut index = 0;
    while index < 4 * lanes {
        let ((row, col), register) = (d(index / 4, index % 4), &mut warp[index / 4].d[index % 4]);
        let (row, column) = (&rows_of_a[row], &columns_of_b[col]);
        let (mut sum, mut k) = (f32::from_bits(*register), 0);
        while k < depth {
            sum += row[k] * column[k];
            k += 1;
        }
        *register = sum.to_bits();
        index += 1;
    }
}

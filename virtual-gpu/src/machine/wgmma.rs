//! One `wgmma.mma_async`: its factors in shared memory, its arithmetic, and the rules for its registers.
//!
//! The product is computed at once. No kernel can tell, because any use of its registers, and any write to its factors,
//! is a fault until the kernel has waited for it.

use std::array::from_fn;

use super::access::first;
use super::execute::LaneResult;
use super::hazards::Hazards;
use super::warp::Warp;
use super::warpgroup::WARPGROUP_WARPS;
use crate::arch::RESERVED_SHARED_BYTES;
use crate::ptx::{Format, Instruction, Slot, Wgmma};
use crate::tensor_map::CHUNK_BYTES;
use crate::{Kernel, Swizzle};

const ROWS: usize = 64;
const DEPTH: usize = 16;

/// Eight rows of A, or eight columns of B, indexed first by depth.
type Strip = [[f32; 8]; DEPTH];

/// A matrix descriptor. A *line* is a row of A or a column of B.
struct Descriptor {
    start: usize,
    leading_offset: usize,
    stride_offset: usize,
    swizzle: Swizzle,
}

impl Descriptor {
    fn decode(bits: u64) -> Result<Self, String> {
        if bits >> 49 & 7 != 0 {
            return Err("the virtual GPU does not know descriptors with a base offset".into());
        }
        let [start, leading_offset, stride_offset] =
            [0, 16, 32].map(|at| (bits >> at & 0x3fff) as usize * CHUNK_BYTES);
        let swizzle =
            [Swizzle::None, Swizzle::Bytes128, Swizzle::Bytes64, Swizzle::Bytes32][bits as usize >> 62];
        Ok(Self { start, leading_offset, stride_offset, swizzle })
    }

    /// In a K-major matrix, the address of the first or the second `half` of a line.
    fn half_of_line(&self, line: usize, half: usize) -> usize {
        let half_offset = if self.swizzle == Swizzle::None { self.leading_offset } else { CHUNK_BYTES };
        let offset = line % 8 * self.swizzle.span() + line / 8 * self.stride_offset + half * half_offset;
        self.swizzle.apply(self.start + offset)
    }

    /// In an M-major or N-major matrix, the address of a strip's eight elements at one `depth`.
    fn row_of_strip(&self, strip: usize, depth: usize) -> usize {
        let (span, per_span) = (self.swizzle.span(), self.swizzle.span() / CHUNK_BYTES);
        let (next_strips, next_depths) = match self.swizzle {
            Swizzle::None => (self.stride_offset, self.leading_offset),
            _ => (self.leading_offset, self.stride_offset),
        };
        let across = strip % per_span * CHUNK_BYTES + strip / per_span * next_strips;
        self.swizzle.apply(self.start + across + depth % 8 * span + depth / 8 * next_depths)
    }
}

impl Wgmma {
    /// The index of B's descriptor among the operands. The predicate `scale-d` follows it.
    fn b_operand(self) -> usize {
        if self.is_a_in_registers { 4 } else { 1 }
    }

    /// The descriptors of A, if it has one, and of B.
    pub fn descriptors(
        self,
        instruction: &Instruction,
        kernel: &Kernel,
        warp: &Warp,
    ) -> LaneResult<[Option<u64>; 2]> {
        let uniform = |index: usize| {
            let values = warp.read(kernel, instruction.operands[index]);
            match values.iter().position(|&value| value != values[0]) {
                Some(lane) => Err((lane, "another thread of its warp gave another descriptor".to_owned())),
                None => Ok(values[0]),
            }
        };
        Ok([(!self.is_a_in_registers).then(|| uniform(0)).transpose()?, Some(uniform(self.b_operand())?)])
    }
}

/// What a `wgmma` reads from shared memory, for all its warps.
pub struct SharedFactors {
    pub descriptors: [Option<u64>; 2],
    /// The strips of A and of B. A has none if it is in registers.
    strips: [Vec<Strip>; 2],
    /// The offsets of the chunks that it holds.
    chunks: Vec<usize>,
}

impl SharedFactors {
    pub fn start_reads(
        wgmma: Wgmma,
        descriptors: [Option<u64>; 2],
        shared: &[u8],
        hazards: &mut Hazards,
    ) -> Result<Self, String> {
        let mut chunks = Vec::with_capacity(2 * (ROWS + wgmma.columns));
        let mut read = |address: usize| {
            let offset = address.wrapping_sub(RESERVED_SHARED_BYTES as usize);
            let Some(bytes) = shared.get(offset..).filter(|rest| rest.len() >= CHUNK_BYTES) else {
                let (offset, size) = (offset as isize, shared.len());
                return Err(format!(
                    "a factor at offset {offset} is outside the {size} bytes of shared memory"
                ));
            };
            hazards.start_read(offset)?;
            chunks.push(offset);
            Ok(from_fn::<_, 8, _>(|index| {
                element(wgmma.factors, u16::from_le_bytes(first(&bytes[2 * index..])))
            }))
        };
        let mut strips = [Vec::new(), Vec::new()];
        for (side, lines) in [ROWS, wgmma.columns].into_iter().enumerate() {
            let Some(descriptor) = descriptors[side].map(Descriptor::decode).transpose()? else { continue };
            strips[side].resize(lines / 8, Strip::default());
            for (number, strip) in strips[side].iter_mut().enumerate() {
                for chunk in 0..DEPTH {
                    if wgmma.is_transposed[side] {
                        strip[chunk] = read(descriptor.row_of_strip(number, chunk))?;
                        continue;
                    }
                    let (line, half) = (chunk % 8, chunk / 8);
                    let values = read(descriptor.half_of_line(8 * number + line, half))?;
                    strip[8 * half..].iter_mut().zip(values).for_each(|(row, value)| row[line] = value);
                }
            }
        }
        Ok(Self { descriptors, strips, chunks })
    }

    pub fn end_reads(self, hazards: &mut Hazards) {
        self.chunks.into_iter().for_each(|offset| hazards.end_read(offset));
    }

    /// Computes a warp's 16 rows of the product. A's registers, and each four registers of the accumulator, have the
    /// layouts of `mma.sync.m16n8k16`.
    pub fn multiply(&self, wgmma: Wgmma, instruction: &Instruction, kernel: &Kernel, warp: &mut Warp) {
        let [a_strips, b_strips] = &self.strips;
        let sign = if wgmma.is_negated { -1.0 } else { 1.0 };
        let a_element = |row: usize, depth: usize| match wgmma.is_a_in_registers {
            true => {
                let pairs = warp.read(kernel, instruction.operands[row / 8 + depth / 8 * 2]);
                element(wgmma.factors, (pairs[row % 8 * 4 + depth % 8 / 2] >> (depth % 2 * 16)) as u16)
            }
            false => a_strips[warp.index % WARPGROUP_WARPS * 2 + row / 8][depth][row % 8],
        };
        let a: [[f32; DEPTH]; 16] = from_fn(|row| from_fn(|depth| sign * a_element(row, depth)));
        let scale = warp.read(kernel, instruction.operands[wgmma.b_operand() + 1]);
        let kept = scale.map(|scale| if (scale & 1 == 1) == wgmma.accumulates_if { u32::MAX } else { 0 });

        for (b, registers) in b_strips.iter().zip(instruction.results.chunks(4)) {
            // The ISA leaves the order of the sum open, and promises at least `f32`'s precision.
            let mut products = [[0.0_f32; 8]; 16];
            for (sums, a_row) in products.iter_mut().zip(&a) {
                for (x, b_row) in a_row.iter().zip(b) {
                    *sums = from_fn(|column| sums[column] + x * b_row[column]);
                }
            }
            for (register, &slot) in registers.iter().enumerate() {
                for (lane, value) in warp.register(slot).iter_mut().enumerate() {
                    let product = products[register / 2 * 8 + lane / 4][2 * (lane % 4) + register % 2];
                    *value = (f32::from_bits(*value as u32 & kept[lane]) + product).to_bits().into();
                }
            }
        }
    }
}

#[inline]
fn element(format: Format, bits: u16) -> f32 {
    match format {
        Format::Bf16 => f32::from_bits(u32::from(bits) << 16),
        _ => half::f16::from_bits(bits).to_f32_const(),
    }
}

/// How a warp last used each of its registers.
pub struct RegisterUses {
    slots: Vec<RegisterUse>,
    /// How many `wgmma.fence`s the warp has executed.
    fences: u32,
    /// The warp has waited for every `wgmma` before this position in its warpgroup's sequence.
    completed: usize,
}

#[derive(Clone, Copy, Default)]
struct RegisterUse {
    role: Role,
    /// How many fences came before the use.
    fences: u32,
    /// The position after the latest `wgmma` that used the register, or 0.
    busy_until: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Role {
    #[default]
    Ordinary,
    Factor,
    /// The accumulator of a product with this many columns.
    Accumulator(usize),
}

const IN_FLIGHT: &str = "it uses a register of a `wgmma` that the warp has not waited for";

impl RegisterUses {
    pub fn new(slots: usize) -> Self {
        Self { slots: vec![RegisterUse::default(); slots], fences: 0, completed: 0 }
    }

    pub fn fence(&mut self) {
        self.fences += 1;
    }

    pub fn complete(&mut self, end: usize) {
        self.completed = end;
    }

    /// Records an instruction that is not a `wgmma`.
    pub fn touch(&mut self, instruction: &Instruction) -> Result<(), String> {
        for slot in instruction.results.iter().chain(&instruction.operands) {
            let &Slot::Register(index) = slot else { continue };
            let latest = &mut self.slots[index as usize];
            if latest.busy_until > self.completed {
                return Err(IN_FLIGHT.into());
            }
            (latest.role, latest.fences) = (Role::Ordinary, self.fences);
        }
        Ok(())
    }

    /// Records the `wgmma` at `position`. It needs no fence after another that gave a register the same role.
    pub fn start(&mut self, instruction: &Instruction, wgmma: Wgmma, position: usize) -> Result<(), String> {
        let factors = wgmma.factor_registers(instruction).iter().map(|slot| (slot, Role::Factor));
        let accumulators = instruction.results.iter().map(|slot| (slot, Role::Accumulator(wgmma.columns)));
        for (slot, role) in factors.chain(accumulators) {
            let &Slot::Register(index) = slot else { continue };
            let latest = &mut self.slots[index as usize];
            if latest.busy_until > self.completed && (latest.role == Role::Factor) != (role == Role::Factor) {
                return Err(IN_FLIGHT.into());
            } else if latest.role != role && latest.fences == self.fences {
                return Err("no `wgmma.fence` comes between it and the previous use of its registers".into());
            }
            *latest = RegisterUse { role, fences: self.fences, busy_until: position + 1 };
        }
        Ok(())
    }
}

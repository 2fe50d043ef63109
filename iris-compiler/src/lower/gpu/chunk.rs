//! Loads and stores of aligned chunks in private and shared memory.

use super::plan::WIDE_BYTES;
use crate::ir::Scalar;
use crate::lower::vector::width_of;
use crate::lower::{Emitter, Ty, Val};

/// An array of chunks, of `width` lanes each, in private or shared memory.
#[derive(Clone, Copy)]
pub struct ChunkArray<'c> {
    pub start: Val<'c>,
    pub element: Scalar,
    pub width: u32,
}

impl<'c> ChunkArray<'c> {
    pub fn get(self, e: &Emitter<'c>, index: Val<'c>) -> Val<'c> {
        load_chunk(e, self.address(e, index), self.element, self.width)
    }

    pub fn set(self, e: &Emitter<'c>, index: Val<'c>, chunk: Val<'c>) {
        store_chunk(e, self.address(e, index), self.element, chunk);
    }

    fn address(self, e: &Emitter<'c>, index: Val<'c>) -> Val<'c> {
        e.offset(self.start, Scalar::U8, e.mul(index, self.width * self.element.bytes()))
    }
}

/// Loads an aligned chunk of `width` lanes from private or shared memory.
pub fn load_chunk<'c>(e: &Emitter<'c>, address: Val<'c>, element: Scalar, width: u32) -> Val<'c> {
    let (ty, align) = (e.vector(e.stored_ty(element), width), WIDE_BYTES.min(width * element.bytes()));
    e.loaded(element, e.bitcast(e.load(packed(e, ty), address, align), ty))
}

pub fn store_chunk<'c>(e: &Emitter<'c>, address: Val<'c>, element: Scalar, chunk: Val<'c>) {
    e.store(address, pack(e, e.stored(element, chunk)), WIDE_BYTES.min(width_of(chunk) * element.bytes()));
}

/// Packs narrow lanes into words. Across basic blocks, LLVM would otherwise give each lane a register of its own.
pub fn pack<'c>(e: &Emitter<'c>, chunk: Val<'c>) -> Val<'c> {
    e.bitcast(chunk, packed(e, chunk.get_type()))
}

fn packed<'c>(e: &Emitter<'c>, ty: Ty<'c>) -> Ty<'c> {
    let Ty::VectorType(vector) = ty else { return ty };
    let Ty::IntType(lane) = vector.get_element_type() else { return ty };
    let bits = lane.get_bit_width() * vector.get_size();
    if matches!(lane.get_bit_width(), 8 | 16) && bits >= 32 { e.vector(e.int(32), bits / 32) } else { ty }
}

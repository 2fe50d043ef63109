//! Loads and stores of the heap: whole vectors, masked ones, gathers, scatters and single elements.
//!
//! `.cs` and `.wt` stores are non-temporal. x86 has no such load for ordinary memory, and `prefetchnta` does not speed
//! up a copy, so a `.cs` load only prefetches and a `.cg` load is a plain one. An unmasked `.cv` load is volatile, so
//! it is never merged or hoisted. A `.wb` store is a plain one that prefetches.

use inkwell::attributes::AttributeLoc;

use crate::ir::{Access, LoadCache, Scalar, StoreCache, Value};
use crate::lower::emit::instruction;
use crate::lower::memory::Variable;
use crate::lower::{Emitter, Program, Ty, Val, ok};

/// Whether stores with this modifier bypass the caches.
pub fn is_nontemporal(cache: StoreCache) -> bool {
    matches!(cache, StoreCache::Streaming | StoreCache::WriteThrough)
}

/// The alignment that a non-temporal store of `width` elements needs.
pub fn nontemporal_alignment(e: &Emitter<'_>, element: Scalar, width: u32) -> u32 {
    (width * element.bytes()).min(e.target.vector_bytes())
}

pub fn load_scalar<'c>(cx: &Program<'_, 'c>, access: Access, cache: LoadCache) -> Val<'c> {
    let (e, element) = (cx.e, access.element);
    e.loaded(element, load_whole(e, e.stored_ty(element), cx.scalar(access.base), element.bytes(), cache))
}

pub fn store_scalar(cx: &Program<'_, '_>, access: Access, value: Value, cache: StoreCache) {
    let (e, element) = (cx.e, access.element);
    let store = e.store(cx.scalar(access.base), e.stored(element, cx.scalar(value)), element.bytes());
    if is_nontemporal(cache) {
        e.mark_nontemporal(store);
    }
}

/// The live lanes of a vector.
#[derive(Clone, Copy)]
pub enum Mask<'c> {
    All,
    /// A prefix of the lanes. The `u64` count is at most the vector's width.
    First(Val<'c>),
    Lanes(Val<'c>),
}

impl<'c> Mask<'c> {
    /// A vector that is true in each live lane.
    pub fn lanes(self, e: &Emitter<'c>, width: u32) -> Val<'c> {
        match self {
            Self::All => e.splat(e.bool(true), width),
            Self::First(count) => {
                // The lane numbers are as narrow as they must be to fit one register.
                let bits = (8 * e.target.vector_bytes() / width).clamp(8, 32);
                e.slt(e.const_vector(bits, 0..width), e.resize(count, bits))
            }
            Self::Lanes(lanes) => lanes,
        }
    }
}

/// The memory of one vector load or store.
pub struct VectorAccess<'c> {
    pub element: Scalar,
    pub width: u32,
    /// The address of the first lane, or a vector with the address of each lane.
    pub address: Val<'c>,
    pub mask: Mask<'c>,
}

impl<'c> VectorAccess<'c> {
    /// Loads the live lanes. Dead lanes read as zero.
    pub fn load(&self, e: &Emitter<'c>, cache: LoadCache) -> Val<'c> {
        let (ty, bytes) = (e.vector(e.stored_ty(self.element), self.width), self.element.bytes());
        let (zero, is_gather) = (ty.const_zero(), self.address.is_vector_value());
        let stored = match self.mask {
            Mask::All if !is_gather => load_whole(e, ty, self.address, bytes, cache),
            Mask::First(count) if !is_gather && self.copies_tail(e) => {
                let buffer = on_stack(e, zero);
                copy(e, buffer.address, self.address, e.mul(count, bytes));
                buffer.get(e)
            }
            mask => {
                let name = if is_gather { "llvm.masked.gather" } else { "llvm.masked.load" };
                // LLVM 22 merges a masked load into a later `select` by the same mask, even across a store. It does
                // not look through a `freeze`.
                e.freeze(self.masked(e, name, ty, 0, [self.address, mask.lanes(e, self.width), zero]))
            }
        };
        e.loaded(self.element, stored)
    }

    /// Stores the live lanes. `is_aligned` promises that the address has the [`nontemporal_alignment`].
    pub fn store(&self, e: &Emitter<'c>, value: Val<'c>, cache: StoreCache, is_aligned: bool) {
        let (value, bytes) = (e.splat(e.stored(self.element, value), self.width), self.element.bytes());
        let alignment = nontemporal_alignment(e, self.element, self.width);
        let plain = || _ = e.store(self.address, value, bytes);
        let nontemporal = || e.mark_nontemporal(e.store(self.address, value, alignment));
        match (self.mask, self.address.is_vector_value()) {
            (Mask::All, false) if !is_nontemporal(cache) => plain(),
            (Mask::All, false) if is_aligned => nontemporal(),
            (Mask::All, false) => {
                e.if_else(e.eq(e.and(e.address(self.address), alignment - 1), 0), nontemporal, plain)
            }
            (Mask::First(count), false) if self.copies_tail(e) => {
                copy(e, self.address, on_stack(e, value).address, e.mul(count, bytes));
            }
            (mask, is_scatter) => {
                let name = if is_scatter { "llvm.masked.scatter" } else { "llvm.masked.store" };
                self.masked(e, name, value.get_type(), 1, [value, self.address, mask.lanes(e, self.width)]);
            }
        }
    }

    /// Whether a partial vector moves by `memmove`. Where the CPU has no masked move, LLVM would branch for each lane.
    fn copies_tail(&self, e: &Emitter<'c>) -> bool {
        self.width > 4 && !matches!((e.target.vector_bytes(), self.element.bytes()), (64, ..=8) | (32, 4 | 8))
    }

    /// Calls one of LLVM's masked intrinsics. They take the alignment as an attribute of the address, `args[at]`.
    fn masked(&self, e: &Emitter<'c>, name: &str, ty: Ty<'c>, at: u32, args: [Val<'c>; 3]) -> Val<'c> {
        let call = e.call(e.declare_intrinsic(name, &[ty, self.address.get_type()]), &args);
        call.add_attribute(AttributeLoc::Param(at), e.attribute("align", self.element.bytes().into()));
        e.result_of(call)
    }
}

/// Copies `bytes` with `memmove`. A kernel's library names no symbol versions, so `memcpy` would resolve to glibc's
/// oldest version, which is not tuned for the processor.
pub fn copy<'c>(e: &Emitter<'c>, to: Val<'c>, from: Val<'c>, bytes: Val<'c>) {
    e.overloaded("llvm.memmove", &[e.ptr(0), e.ptr(0), e.int(64)], &[to, from, bytes, e.bool(false)]);
}

fn on_stack<'c>(e: &Emitter<'c>, value: Val<'c>) -> Variable<'c> {
    let buffer = Variable::zeroed(e, value.get_type());
    buffer.set(e, value);
    buffer
}

fn load_whole<'c>(e: &Emitter<'c>, ty: Ty<'c>, address: Val<'c>, align: u32, cache: LoadCache) -> Val<'c> {
    let value = e.load(ty, address, align);
    ok(instruction(value).set_volatile(cache == LoadCache::Volatile));
    value
}

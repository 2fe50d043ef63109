//! Addresses, loads, stores and atomics, as LLVM has them on every target.

use inkwell::values::{BasicValue, InstructionValue};
use inkwell::{AtomicOrdering, AtomicRMWBinOp};

use super::emit::{Emitter, Ty, Val};

impl<'c> Emitter<'c> {
    /// `pointer` plus `index` values of type `element`, wrapping. A vector of indices gives one of pointers.
    pub fn offset(&self, pointer: Val<'c>, element: Ty<'c>, index: Val<'c>) -> Val<'c> {
        use inkwell::llvm_sys::core::LLVMBuildGEP2;
        use inkwell::{types::AsTypeRef, values::AsValueRef};

        let (builder, indices) = (self.builder.as_mut_ptr(), &mut index.as_value_ref());
        // SAFETY: all are live objects of one context, and a single index suits any element type. inkwell's
        // own method cannot give a vector of pointers.
        unsafe {
            let (element, pointer) = (element.as_type_ref(), pointer.as_value_ref());
            Val::new(LLVMBuildGEP2(builder, element, pointer, indices, 1, c"".as_ptr()))
        }
    }

    /// `pointer` plus a fixed number of bytes.
    pub fn field(&self, pointer: Val<'c>, bytes: usize) -> Val<'c> {
        self.offset(pointer, self.int(8), self.u64(bytes as u64))
    }

    pub fn load(&self, ty: Ty<'c>, pointer: Val<'c>, align: u32) -> Val<'c> {
        let value = self.built(self.builder.build_load(ty, self.as_pointer(pointer), ""), ty);
        value.as_instruction_value().map(|load| self.ok(load.set_alignment(align)));
        value
    }

    /// Loads from memory that nothing writes while the kernel runs.
    pub fn load_invariant(&self, ty: Ty<'c>, pointer: Val<'c>, align: u32) -> Val<'c> {
        let value = self.load(ty, pointer, align);
        self.annotate(value.as_instruction_value(), "invariant.load", &[]);
        value
    }

    pub fn store(&self, pointer: Val<'c>, value: Val<'c>, align: u32) -> Option<InstructionValue<'c>> {
        let store = self.ok(self.builder.build_store(self.as_pointer(pointer), value))?;
        self.ok(store.set_alignment(align));
        Some(store)
    }

    // The atomic operations have system scope.

    pub fn load_atomic(&self, ty: Ty<'c>, pointer: Val<'c>, align: u32, ordering: AtomicOrdering) -> Val<'c> {
        let value = self.load(ty, pointer, align);
        value.as_instruction_value().map(|load| self.ok(load.set_atomic_ordering(ordering)));
        value
    }

    pub fn store_atomic(&self, pointer: Val<'c>, value: Val<'c>, align: u32, ordering: AtomicOrdering) {
        self.store(pointer, value, align).map(|store| self.ok(store.set_atomic_ordering(ordering)));
    }

    /// Updates an integer, and gives what was there.
    pub fn update(
        &self,
        op: AtomicRMWBinOp,
        pointer: Val<'c>,
        value: Val<'c>,
        ordering: AtomicOrdering,
    ) -> Val<'c> {
        let Val::IntValue(operand) = value else {
            return self.unexpected("an integer update of another type", value.get_type());
        };
        let result = self.builder.build_atomicrmw(op, self.as_pointer(pointer), operand, ordering);
        self.built(result, value.get_type())
    }

    /// A strong compare-and-swap of an integer, which gives what was there.
    pub fn compare_exchange(
        &self,
        pointer: Val<'c>,
        expected: Val<'c>,
        new: Val<'c>,
        ordering: AtomicOrdering,
    ) -> Val<'c> {
        let on_failure = match ordering {
            AtomicOrdering::Release => AtomicOrdering::Monotonic,
            AtomicOrdering::AcquireRelease => AtomicOrdering::Acquire,
            other => other,
        };
        let pair = self.builder.build_cmpxchg(self.as_pointer(pointer), expected, new, ordering, on_failure);
        self.built(pair.and_then(|pair| self.builder.build_extract_value(pair, 0, "")), new.get_type())
    }
}

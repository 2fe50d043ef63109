//! Addresses, loads, stores and local variables.

use inkwell::builder::Builder;
use inkwell::llvm_sys::core::LLVMBuildGEP2;
use inkwell::types::AsTypeRef;
use inkwell::values::{AsValueRef, InstructionValue};

use super::emit::instruction;
use super::{Emitter, Ty, Val, ok};
use crate::ir::Scalar;

/// A local variable. LLVM keeps it in registers unless its address escapes.
#[derive(Clone, Copy)]
pub struct Variable<'c> {
    pub address: Val<'c>,
    ty: Ty<'c>,
}

impl<'c> Variable<'c> {
    /// A variable that is set to `value` here.
    pub fn new(e: &Emitter<'c>, value: Val<'c>) -> Self {
        let variable = Self { address: e.alloca(value.get_type()), ty: value.get_type() };
        variable.set(e, value);
        variable
    }

    /// A variable that is zero when the function starts, and so keeps its value from one visit of this code to the
    /// next.
    pub fn zeroed(e: &Emitter<'c>, ty: Ty<'c>) -> Self {
        let builder = e.builder_at_entry();
        let address = ok(builder.build_alloca(ty, ""));
        ok(builder.build_store(address, ty.const_zero()));
        Self { address: address.into(), ty }
    }

    pub fn get(self, e: &Emitter<'c>) -> Val<'c> {
        e.load(self.ty, self.address, 1)
    }

    pub fn set(self, e: &Emitter<'c>, value: Val<'c>) {
        e.store(self.address, value, 1);
    }
}

impl<'c> Emitter<'c> {
    /// `pointer` plus `index` elements, wrapping. A vector of indices gives a vector of pointers.
    pub fn offset(&self, pointer: Val<'c>, element: Scalar, index: Val<'c>) -> Val<'c> {
        let (builder, ty) = (self.builder.as_mut_ptr(), self.stored_ty(element).as_type_ref());
        let (pointer, indices) = (pointer.as_value_ref(), &mut index.as_value_ref());
        // SAFETY: all are live objects of one context, and a single index suits any element type. inkwell's own
        // method cannot return a vector of pointers.
        unsafe { Val::new(LLVMBuildGEP2(builder, ty, pointer, indices, 1, c"".as_ptr())) }
    }

    /// `pointer` plus a fixed number of bytes.
    pub fn field(&self, pointer: Val<'c>, bytes: usize) -> Val<'c> {
        self.offset(pointer, Scalar::U8, self.u64(bytes as u64))
    }

    pub fn load(&self, ty: Ty<'c>, pointer: Val<'c>, align: u32) -> Val<'c> {
        let value = ok(self.builder.build_load(ty, pointer.into_pointer_value(), ""));
        ok(instruction(value).set_alignment(align));
        value
    }

    /// Loads one aligned element into a register.
    pub fn load_scalar(&self, element: Scalar, pointer: Val<'c>) -> Val<'c> {
        self.loaded(element, self.load(self.stored_ty(element), pointer, element.bytes()))
    }

    /// Loads the field at `offset` of a structure that nothing writes while the kernel runs.
    pub fn load_invariant(&self, ty: Ty<'c>, structure: Val<'c>, offset: usize, align: u32) -> Val<'c> {
        let value = self.load(ty, self.field(structure, offset), align);
        self.annotate(instruction(value), "invariant.load", &[]);
        value
    }

    pub fn store(&self, pointer: Val<'c>, value: Val<'c>, align: u32) -> InstructionValue<'c> {
        let store = ok(self.builder.build_store(pointer.into_pointer_value(), value));
        ok(store.set_alignment(align));
        store
    }

    /// Marks a load or a store as one whose data need not stay in the caches.
    pub fn mark_nontemporal(&self, access: InstructionValue<'c>) {
        self.annotate(access, "nontemporal", &[self.u32(1)]);
    }

    /// The address of uninitialised stack memory of the current function.
    pub fn alloca(&self, ty: Ty<'c>) -> Val<'c> {
        ok(self.builder_at_entry().build_alloca(ty, "")).into()
    }

    /// A builder at the start of the current function. LLVM promotes only the variables that are allocated there.
    fn builder_at_entry(&self) -> Builder<'c> {
        let entry = self.function().get_first_basic_block().unwrap_or_else(|| self.current_block());
        let builder = self.context.create_builder();
        builder.position_at_end(entry);
        entry.get_first_instruction().inspect(|first| builder.position_before(first));
        builder
    }
}

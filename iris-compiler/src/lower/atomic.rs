//! One thread's atomic operation on one element, and its form as an LLVM instruction.

use inkwell::llvm_sys::core::{LLVMBuildAtomicRMW, LLVMGetSyncScopeID, LLVMSetAtomicSyncScopeID};
use inkwell::values::{AsValueRef, InstructionValue};
use inkwell::{AtomicOrdering, AtomicRMWBinOp as Update};

use super::emit::instruction;
use super::{Emitter, Val, ok};
use crate::ir::{AtomicOp, BinaryOp, Ordering, Scalar, Scope, Value};

/// LLVM's name for the sync scope that covers the whole machine.
pub const SYSTEM_SCOPE: &str = "";

#[derive(Clone, Copy)]
pub struct Atomic<'c> {
    pub address: Val<'c>,
    pub element: Scalar,
    pub action: Action<'c>,
    pub ordering: Ordering,
    pub scope: Scope,
    /// Whether the old value is used.
    pub wants_result: bool,
}

/// An [`AtomicOp`] whose operands have been lowered.
#[derive(Clone, Copy)]
pub enum Action<'c> {
    Load,
    Store(Val<'c>),
    Update(Update, Val<'c>),
    CompareExchange { expected: Val<'c>, new: Val<'c> },
}

impl<'c> Action<'c> {
    pub fn new(op: AtomicOp, element: Scalar, operand: impl Fn(Value) -> Val<'c>) -> Self {
        let update = |update, value| Self::Update(update, operand(value));
        match op {
            AtomicOp::Load => Self::Load,
            AtomicOp::Store(x) => Self::Store(operand(x)),
            AtomicOp::Add(x) => update(if element.is_float() { Update::FAdd } else { Update::Add }, x),
            AtomicOp::Sub(x) => update(Update::Sub, x),
            AtomicOp::And(x) => update(Update::And, x),
            AtomicOp::Or(x) => update(Update::Or, x),
            AtomicOp::Xor(x) => update(Update::Xor, x),
            AtomicOp::Min(x) => update(if element.is_signed() { Update::Min } else { Update::UMin }, x),
            AtomicOp::Max(x) => update(if element.is_signed() { Update::Max } else { Update::UMax }, x),
            AtomicOp::Exchange(x) => update(Update::Xchg, x),
            AtomicOp::CompareExchange { expected, new } => {
                Self::CompareExchange { expected: operand(expected), new: operand(new) }
            }
        }
    }
}

impl<'c> Atomic<'c> {
    /// An operation with system scope. The result of any but a store is wanted.
    pub fn new(address: Val<'c>, element: Scalar, action: Action<'c>, ordering: Ordering) -> Self {
        let wants_result = !matches!(action, Action::Store(_));
        Self { address, element, action, ordering, scope: Scope::System, wants_result }
    }

    /// One lane's part of a load or a store of a vector.
    pub fn of_lane(self, e: &Emitter<'c>, lane: u32) -> Self {
        let action = if let Action::Store(vector) = self.action {
            Action::Store(e.lane(vector, lane))
        } else {
            self.action
        };
        Self { address: e.offset(self.address, self.element, e.u64(lane.into())), action, ..self }
    }

    /// Builds LLVM's instruction, with system scope. Returns the old value, or for a store the new one.
    pub fn emit(self, e: &Emitter<'c>) -> Val<'c> {
        self.emit_in(e, SYSTEM_SCOPE)
    }

    /// Like [`emit`](Self::emit), in the sync scope that LLVM knows as `scope`.
    pub fn emit_in(self, e: &Emitter<'c>, scope: &str) -> Val<'c> {
        let (Self { address, element, .. }, ordering) = (self, llvm_ordering(self.ordering));
        let make_atomic = |access: InstructionValue<'c>| {
            ok(access.set_atomic_ordering(ordering));
            set_scope(e, access, scope);
        };
        match self.action {
            Action::Load => {
                let value = e.load(e.ty(element), address, element.bytes());
                make_atomic(instruction(value));
                value
            }
            Action::Store(value) => {
                make_atomic(e.store(address, value, element.bytes()));
                value
            }
            Action::CompareExchange { expected, new } => {
                let on_failure = if self.ordering.acquires() { Ordering::Acquire } else { Ordering::Relaxed };
                let (pointer, on_failure) = (address.into_pointer_value(), llvm_ordering(on_failure));
                let pair = ok(e.builder.build_cmpxchg(pointer, expected, new, ordering, on_failure));
                set_scope(e, instruction(pair.into()), scope);
                ok(e.builder.build_extract_value(pair, 0, ""))
            }
            Action::Update(op, operand) => {
                let operand =
                    if element.is_half() { e.bitcast(operand, e.half_ty(element)) } else { operand };
                let (builder, [address, operand]) =
                    (e.builder.as_mut_ptr(), [address, operand].map(|x| x.as_value_ref()));
                // SAFETY: the values are live, and the operation suits their type. inkwell's method takes no floats.
                let old = unsafe {
                    Val::new(LLVMBuildAtomicRMW(builder, op.into(), address, operand, ordering.into(), 0))
                };
                set_scope(e, instruction(old), scope);
                e.bitcast(old, e.ty(element))
            }
        }
    }

    /// Adds the float `addend` in a compare-and-swap loop, for a target that has no such instruction. `emit` builds
    /// each access. Returns the old value.
    pub fn add_in_loop(self, e: &Emitter<'c>, addend: Val<'c>, emit: impl Fn(Self) -> Val<'c>) -> Val<'c> {
        let integer = match self.element.bytes() {
            2 => Scalar::U16,
            4 => Scalar::U32,
            _ => Scalar::U64,
        };
        let (bits, float) = (Self { element: integer, wants_result: true, ..self }, e.ty(self.element));
        let first = emit(Self { action: Action::Load, ordering: Ordering::Relaxed, ..bits });
        let [old] = e.repeat([first], |[expected]| {
            let sum = e.binary(BinaryOp::Add, self.element, e.bitcast(expected, float), addend);
            let new = e.bitcast(sum, e.ty(integer));
            let seen = emit(Self { action: Action::CompareExchange { expected, new }, ..bits });
            ([seen], e.ne(seen, expected))
        });
        e.bitcast(old, float)
    }
}

/// Builds LLVM's fence, in the sync scope that LLVM knows as `scope`.
pub fn fence(e: &Emitter<'_>, ordering: Ordering, scope: &str) {
    set_scope(e, ok(e.builder.build_fence(llvm_ordering(ordering), false, "")), scope);
}

fn set_scope(e: &Emitter<'_>, atomic: InstructionValue<'_>, scope: &str) {
    // SAFETY: the name has that length, and each caller passes the atomic instruction that it has just built.
    unsafe {
        let id = LLVMGetSyncScopeID(e.context.raw(), scope.as_ptr().cast(), scope.len());
        LLVMSetAtomicSyncScopeID(atomic.as_value_ref(), id);
    }
}

fn llvm_ordering(ordering: Ordering) -> AtomicOrdering {
    match ordering {
        Ordering::Relaxed => AtomicOrdering::Monotonic,
        Ordering::Acquire => AtomicOrdering::Acquire,
        Ordering::Release => AtomicOrdering::Release,
        Ordering::AcqRel => AtomicOrdering::AcquireRelease,
    }
}

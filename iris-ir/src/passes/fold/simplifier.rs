//! A builder that simplifies each pure operation, and reuses an existing value where it can.

use std::collections::HashMap;

use crate::ir::{BinaryOp, Builder, Class, Comparison, Constant, Op, Scalar, Type, UnaryOp, Value};

/// The kernel that is being built, and the facts that hold at its end.
#[derive(Default)]
pub struct Simplifier {
    pub builder: Builder,
    /// Whether to reuse the result of an equal earlier operation.
    does_cse: bool,
    definitions: HashMap<Value, Op>,
    known: HashMap<Fact, Value>,
    /// The keys of `known`, oldest first.
    learned: Vec<Fact>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Fact {
    /// The result of an operation that has run on every path to this point.
    ResultOf(Op, Type),
    /// The value of a condition that every path to this point has tested.
    Outcome(Value),
}

/// The number of facts that were known at some point, for [`Simplifier::forget`].
#[derive(Clone, Copy)]
pub struct Mark(usize);

impl Simplifier {
    pub fn new(builder: Builder, does_cse: bool) -> Self {
        Self { builder, does_cse, ..Self::default() }
    }

    /// Returns the result of the pure `op`, and appends it only if it must. The result has the type `ty`, or is a
    /// scalar that stands for such a tile.
    pub fn pure(&mut self, mut op: Op, mut ty: Type) -> Value {
        let mut has_tile = matches!(op.effects().class, Class::Position | Class::CrossLane);
        op.for_each_operand_mut(|operand| {
            *operand = self.resolve(*operand);
            has_tile |= self.is_tile(*operand);
        });
        if !has_tile {
            ty.shape = None;
        }
        // The canonical order of commutative operands puts a constant on the right.
        if let Op::Binary(binary, a, b) = &mut op
            && binary.commutes()
            && (self.constant_of(*a).is_some(), *a) > (self.constant_of(*b).is_some(), *b)
        {
            std::mem::swap(a, b);
        }
        if let Some(value) = self.simplify(&op, ty) {
            return value;
        }
        let key = Fact::ResultOf(op.clone(), ty);
        if let Some(&value) = self.known.get(&key) {
            return value;
        }
        let value = self.builder.value(op.clone(), ty);
        self.definitions.insert(value, op);
        if self.does_cse {
            self.learn(key, value);
        }
        value
    }

    /// A binary operation on two scalars.
    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.pure(Op::Binary(op, a, b), self.type_of(a))
    }

    /// A comparison of two scalars.
    pub fn compare(&mut self, comparison: Comparison, a: Value, b: Value) -> Value {
        self.pure(Op::Compare(comparison, a, b), Scalar::Bool.into())
    }

    /// Records the value that a scalar condition has from this point on.
    pub fn assume(&mut self, condition: Value, holds: bool) {
        let (tested, is_negated) = self.without_not(condition);
        let key = Fact::Outcome(tested);
        if self.constant_of(tested).is_none() && !self.known.contains_key(&key) {
            let outcome = self.builder.constant(holds != is_negated);
            self.learn(key, outcome);
        }
    }

    /// Returns a constant if `value` is a condition whose outcome is known, and otherwise `value`.
    pub fn resolve(&mut self, value: Value) -> Value {
        if self.type_of(value) != Scalar::Bool.into() {
            return value;
        }
        let (tested, is_negated) = self.without_not(value);
        let Some(&outcome) = self.known.get(&Fact::Outcome(tested)) else { return value };
        self.builder.constant(self.is(outcome, 1) != is_negated)
    }

    fn without_not(&self, condition: Value) -> (Value, bool) {
        match self.definition(condition) {
            Some(&Op::Unary(UnaryOp::Not, opposite)) => (opposite, true),
            _ => (condition, false),
        }
    }

    /// Whether `effect` has already run on every path to this point. It records that it now has.
    pub fn is_repeated(&mut self, effect: Op) -> bool {
        let done = self.builder.constant(true);
        let key = Fact::ResultOf(effect, self.type_of(done));
        let is_repeated = self.known.contains_key(&key);
        if self.does_cse && !is_repeated {
            self.learn(key, done);
        }
        is_repeated
    }

    fn learn(&mut self, key: Fact, value: Value) {
        self.known.insert(key.clone(), value);
        self.learned.push(key);
    }

    pub fn mark(&self) -> Mark {
        Mark(self.learned.len())
    }

    /// Drops the facts learned after `since`. Call it when leaving a block that may not run to its end.
    pub fn forget(&mut self, since: Mark) {
        for key in self.learned.drain(since.0..) {
            self.known.remove(&key);
        }
    }

    /// The operation that defines `value`, if it is pure.
    pub fn definition(&self, value: Value) -> Option<&Op> {
        self.definitions.get(&value)
    }

    pub fn type_of(&self, value: Value) -> Type {
        self.builder.kernel.type_of(value)
    }

    pub fn is_tile(&self, value: Value) -> bool {
        self.builder.kernel.is_tile(value)
    }

    pub fn constant_of(&self, value: Value) -> Option<Constant> {
        self.builder.kernel.constant_of(value)
    }

    /// Whether `value` is a constant with these bits.
    pub fn is(&self, value: Value, bits: u128) -> bool {
        self.constant_of(value).is_some_and(|constant| constant.bits == bits)
    }
}

//! Makes pure operations, unless a value at hand will do.

use std::collections::HashMap;

use crate::ir::{BinaryOp, Builder, Comparison, Constant, Op, Scalar, Type, UnaryOp, Value};

/// The kernel that is being built, and what is known at its end.
pub struct Values {
    pub builder: Builder,
    /// Whether an operation that was done before is reused.
    shares: bool,
    definitions: HashMap<Value, Op>,
    known: HashMap<Knowledge, Value>,
    /// The keys of `known`, oldest first.
    learned: Vec<Knowledge>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Knowledge {
    ResultOf(Op, Type),
    /// A condition that every path here has tested.
    Outcome(Value),
}

/// A moment to which [`Values::forget`] can go back.
#[derive(Clone, Copy)]
pub struct Mark(usize);

impl Values {
    pub fn new(builder: Builder, shares: bool) -> Self {
        Self { builder, shares, definitions: HashMap::new(), known: HashMap::new(), learned: Vec::new() }
    }

    /// The result of the pure `op`: a `ty`, or a scalar that stands for one.
    pub fn pure(&mut self, mut op: Op, mut ty: Type) -> Value {
        let mut has_tile = matches!(
            op,
            Op::Iota(_) | Op::Within { .. } | Op::Permute { .. } | Op::Reduce { .. } | Op::Dot(_)
        );
        op.for_each_operand_mut(|operand| {
            *operand = self.settled(*operand);
            has_tile |= self.type_of(*operand).shape.is_some();
        });
        if !has_tile {
            ty.shape = None;
        }
        if let Op::Binary(binary, a, b) = &mut op
            && commutes(*binary)
            && (self.constant_of(*a).is_some(), *a) > (self.constant_of(*b).is_some(), *b)
        {
            std::mem::swap(a, b);
        }
        if let Some(value) = self.simplify(&op, ty) {
            return value;
        }
        let key = Knowledge::ResultOf(op.clone(), ty);
        if let Some(&value) = self.known.get(&key) {
            return value;
        }
        let value = self.builder.value(op.clone(), ty);
        self.definitions.insert(value, op);
        if self.shares {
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

    /// Notes the outcome of a scalar condition, from here on.
    pub fn assume(&mut self, condition: Value, holds: bool) {
        let (tested, is_negated) = self.without_not(condition);
        let key = Knowledge::Outcome(tested);
        if self.constant_of(tested).is_none() && !self.known.contains_key(&key) {
            let outcome = self.builder.constant(holds != is_negated);
            self.learn(key, outcome);
        }
    }

    /// `value`, or its outcome if it is a condition that has been tested.
    pub fn settled(&mut self, value: Value) -> Value {
        if self.type_of(value) != Scalar::Bool.into() {
            return value;
        }
        let (tested, is_negated) = self.without_not(value);
        let Some(&outcome) = self.known.get(&Knowledge::Outcome(tested)) else { return value };
        self.builder.constant(self.is(outcome, 1) != is_negated)
    }

    fn without_not(&self, condition: Value) -> (Value, bool) {
        match self.definition(condition) {
            Some(&Op::Unary(UnaryOp::Not, opposite)) => (opposite, true),
            _ => (condition, false),
        }
    }

    /// Whether `effect` was done on every path here, and notes that it now is.
    pub fn is_repeated(&mut self, effect: Op) -> bool {
        let done = self.builder.constant(true);
        let key = Knowledge::ResultOf(effect, self.type_of(done));
        let is_repeated = self.known.contains_key(&key);
        if self.shares && !is_repeated {
            self.learn(key, done);
        }
        is_repeated
    }

    fn learn(&mut self, key: Knowledge, value: Value) {
        self.known.insert(key.clone(), value);
        self.learned.push(key);
    }

    pub fn mark(&self) -> Mark {
        Mark(self.learned.len())
    }

    pub fn forget(&mut self, since: Mark) {
        for key in self.learned.drain(since.0..) {
            self.known.remove(&key);
        }
    }

    /// The operation that gives `value`, if it is pure.
    pub fn definition(&self, value: Value) -> Option<&Op> {
        self.definitions.get(&value)
    }

    pub fn type_of(&self, value: Value) -> Type {
        self.builder.kernel.type_of(value)
    }

    pub fn constant_of(&self, value: Value) -> Option<Constant> {
        self.builder.kernel.constant_of(value)
    }

    /// Whether `value` is a constant with these bits.
    pub fn is(&self, value: Value, bits: u128) -> bool {
        self.constant_of(value).is_some_and(|constant| constant.bits == bits)
    }
}

fn commutes(op: BinaryOp) -> bool {
    use BinaryOp::*;
    matches!(op, Add | Mul | And | Or | Xor | Min | Max | Minimum | Maximum | SaturatingAdd)
}

//! Records arithmetic on lane counts and masks, and folds it where the result is already known.
//!
//! The passes would fold it too, but too late: staging chooses what to record by which values are constant.

use iris_ir::ir::{BinaryOp, Comparison, Constant, Scalar, UnaryOp, Value};

use super::Recorder;

/// How many levels of nested minima [`Recorder::is_at_most`] looks through.
const MAX_BOUND_DEPTH: u32 = 4;

impl Recorder {
    fn bits_of(&self, value: Value) -> Option<u128> {
        self.builder.kernel.constant_of(value).map(|constant| constant.bits)
    }

    /// Whether `value` is the constant with these bits.
    pub(crate) fn is_constant(&self, value: Value, bits: u128) -> bool {
        self.bits_of(value) == Some(bits)
    }

    /// `number`, in the element type of `like`.
    pub(crate) fn number_like(&mut self, like: Value, number: i8) -> Value {
        let scalar = self.builder.scalar_of(like);
        let written_as = if scalar.is_float() { Scalar::I8 } else { scalar };
        let constant = self.builder.constant(Constant::new(written_as, number as u128));
        self.builder.cast(constant, scalar)
    }

    pub(crate) fn compare_with(&mut self, comparison: Comparison, value: Value, number: i8) -> Value {
        let number = self.number_like(value, number);
        self.builder.compare(comparison, value, number)
    }

    /// Compares two unsigned integers.
    pub(crate) fn compare(&mut self, comparison: Comparison, left: Value, right: Value) -> Value {
        match self.bits_of(left).zip(self.bits_of(right)).or((left == right).then_some((0, 0))) {
            Some((left, right)) => self.builder.constant(comparison.holds(left, right)),
            None => self.builder.compare(comparison, left, right),
        }
    }

    /// Whether one unsigned integer is certain not to be above another.
    pub(crate) fn is_at_most(&self, left: Value, right: Value) -> bool {
        self.is_bounded(left, right, MAX_BOUND_DEPTH)
    }

    fn is_bounded(&self, left: Value, right: Value, depth: u32) -> bool {
        let by_operands = |operands: &[Value; 2]| {
            depth > 0 && operands.iter().any(|&operand| self.is_bounded(operand, right, depth - 1))
        };
        left == right
            || self.bits_of(left).is_some_and(|bits| bits <= self.bits_of(right).unwrap_or(0))
            || self.minima.get(&left).is_some_and(by_operands)
    }

    /// The lesser of two unsigned integers.
    pub(crate) fn min(&mut self, left: Value, right: Value) -> Value {
        match () {
            () if self.is_at_most(left, right) => left,
            () if self.is_at_most(right, left) => right,
            () => {
                let least = self.builder.binary(BinaryOp::Min, left, right);
                self.minima.insert(least, [left, right]);
                least
            }
        }
    }

    /// The greater of two unsigned integers.
    pub(crate) fn max(&mut self, left: Value, right: Value) -> Value {
        match () {
            () if self.is_at_most(left, right) => right,
            () if self.is_at_most(right, left) => left,
            () => self.builder.binary(BinaryOp::Max, left, right),
        }
    }

    /// The greater of two counts, along each axis.
    pub(crate) fn max_each(&mut self, left: [Value; 2], right: [Value; 2]) -> [Value; 2] {
        [0, 1].map(|axis| self.max(left[axis], right[axis]))
    }

    /// The lesser of two counts that are both at most `limit`.
    pub(crate) fn min_within(&mut self, left: Value, right: Value, limit: u32) -> Value {
        match () {
            () if self.is_constant(right, limit.into()) => left,
            () if self.is_constant(left, limit.into()) => right,
            () => self.min(left, right),
        }
    }

    /// The greater of two counts that are both at most `limit`.
    pub(crate) fn max_within(&mut self, left: Value, right: Value, limit: u32) -> Value {
        match () {
            () if self.is_constant(left, limit.into()) => left,
            () if self.is_constant(right, limit.into()) => right,
            () => self.max(left, right),
        }
    }

    pub(crate) fn and(&mut self, left: Value, right: Value) -> Value {
        self.logical(BinaryOp::And, 1, left, right)
    }

    pub(crate) fn or(&mut self, left: Value, right: Value) -> Value {
        self.logical(BinaryOp::Or, 0, left, right)
    }

    /// Applies `op`, whose identity is `neutral`, to two `bool`s.
    fn logical(&mut self, op: BinaryOp, neutral: u128, left: Value, right: Value) -> Value {
        match () {
            () if left == right
                || self.is_constant(right, neutral)
                || self.is_constant(left, 1 - neutral) =>
            {
                left
            }
            () if self.is_constant(left, neutral) || self.is_constant(right, 1 - neutral) => right,
            () => self.builder.binary(op, left, right),
        }
    }

    pub(crate) fn not(&mut self, value: Value) -> Value {
        match self.bits_of(value) {
            Some(bits) => self.builder.constant(bits == 0),
            None => self.builder.unary(UnaryOp::Not, value),
        }
    }

    pub(crate) fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Value {
        match () {
            () if then == otherwise || self.is_constant(condition, 1) => then,
            () if self.is_constant(condition, 0) => otherwise,
            () => self.builder.select(condition, then, otherwise),
        }
    }
}

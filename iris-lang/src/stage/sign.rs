//! Finds the `usize` values that cannot have wrapped below zero. A tile that starts at such a value needs no check.

use iris_ir::ir::{Scalar, Value};

use super::{Operation, Recorder};

impl Recorder {
    pub(crate) fn is_non_negative(&self, value: Value) -> bool {
        match self.builder.kernel.constant_of(value) {
            Some(constant) => constant.scalar == Scalar::U64 && constant.bits <= i64::MAX as u128,
            None => self.non_negative.contains(&value),
        }
    }

    pub(crate) fn mark_non_negative(&mut self, value: Value) {
        self.non_negative.insert(value);
    }

    /// Marks `result` as non-negative if that follows from the operation and its operands.
    pub(super) fn infer_sign(&mut self, operation: Operation, operands: &[Value], result: Value) {
        use Operation::*;
        let mut signs = operands.iter().map(|&operand| self.is_non_negative(operand));
        let is_known = match operation {
            add | mul | max | next_multiple_of => signs.all(|is_known| is_known),
            min | bitand | rem => signs.any(|is_known| is_known),
            div | div_ceil | shr | saturating_sub => signs.next() == Some(true),
            cast | from => matches!(
                self.builder.scalar_of(operands[0]),
                Scalar::Bool | Scalar::U8 | Scalar::U16 | Scalar::U32
            ),
            _ => false,
        };
        if is_known && self.builder.scalar_of(result) == Scalar::U64 {
            self.mark_non_negative(result);
        }
    }
}

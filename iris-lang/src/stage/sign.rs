//! Which `usize`s cannot have wrapped below zero. A tile that starts at one needs no check of its start.

use iris_ir::ir::{Scalar, Value};

use super::{Operation, Recorder};

impl Recorder {
    pub(crate) fn cannot_be_negative(&self, value: Value) -> bool {
        match self.builder.kernel.constant_of(value) {
            Some(constant) => constant.scalar == Scalar::U64 && constant.bits <= i64::MAX as u128,
            None => self.counts.contains(&value),
        }
    }

    /// Notes a number that counts up from zero.
    pub(crate) fn note_count(&mut self, value: Value) {
        self.counts.insert(value);
    }

    pub(super) fn note_sign(&mut self, operation: Operation, operands: &[Value], result: Value) {
        use Operation::*;
        let mut signs = operands.iter().map(|&operand| self.cannot_be_negative(operand));
        let is_count = match operation {
            add | mul | max | next_multiple_of => signs.all(|is_count| is_count),
            min | bitand | rem => signs.any(|is_count| is_count),
            div | div_ceil | shr | saturating_sub => signs.next() == Some(true),
            cast | from => matches!(
                self.builder.scalar_of(operands[0]),
                Scalar::Bool | Scalar::U8 | Scalar::U16 | Scalar::U32
            ),
            _ => false,
        };
        if is_count && self.builder.scalar_of(result) == Scalar::U64 {
            self.note_count(result);
        }
    }
}

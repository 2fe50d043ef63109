//! Checks that the matrices of a product fit together.

use std::fmt::Display;

use iris::prelude::*;
use iris::{Result, Shape};

use crate::error::bail;

/// The arguments that every product has, without their element types.
pub(super) struct Operands {
    pub operation: &'static str,
    pub a: Operand,
    pub b: Operand,
    bias: Option<Operand>,
    pub out: Operand,
}

/// The rows and columns of `buffer`.
pub(super) fn size<T: Element>(buffer: &Buffer<T>) -> [usize; 2] {
    [buffer.shape().rows(), buffer.shape().cols()]
}

/// The bias as the kernels take it: a vector, empty if there is none.
pub(super) fn bias_or_empty<U: Element>(bias: Option<&Buffer<U>>, out: &Buffer<U>) -> Result<Buffer<U>> {
    bias.map_or_else(|| out.block(0..0, 0..0), |bias| bias.row(0))
}

impl Operands {
    pub fn new<T: Element, U: Element>(
        operation: &'static str,
        a: &Buffer<T>,
        b: &Buffer<T>,
        bias: Option<&Buffer<U>>,
        out: &Buffer<U>,
    ) -> Self {
        let (a, b, out) = (Operand::of("a", a), Operand::of("b", b), Operand::of("out", out));
        Self { operation, a, b, bias: bias.map(|bias| Operand::of("bias", bias)), out }
    }

    /// Fails unless `operand` has the size `wanted`. The error shows every shape, and gives `reason` for that size.
    pub fn require(&self, operand: Operand, wanted: [usize; 2], reason: &dyn Display) -> Result<()> {
        if operand.size() == wanted {
            return Ok(());
        }
        let has_vector = [self.a, self.b, self.out].iter().any(|it| matches!(it.shape, Shape::Vector(_)));
        let hint = if has_vector { "; a vector counts as one row" } else { "" };
        self.refuse(format!("`{}` must be {wanted:?}, {reason}{hint}", operand.name))
    }

    /// The size of `a × b`, if there is such a product.
    pub fn product(&self) -> Result<[usize; 2]> {
        let ([rows, depth], [_, cols]) = (self.a.size(), self.b.size());
        self.require(self.b, [depth, cols], &"with a row for each column of `a`")?;
        Ok([rows, cols])
    }

    /// Checks that `out` overlaps no input, and that the bias has the right length.
    pub fn check_bias_and_overlap(&self) -> Result<()> {
        if let Some(input) = [self.a, self.b].into_iter().chain(self.bias).find(|it| it.overlaps(self.out)) {
            return self.refuse(format!("`out` overlaps `{}`; give it memory of its own", input.name));
        }
        let cols = self.b.shape.cols();
        if self.bias.is_some_and(|bias| bias.size() != [1, cols]) {
            return self.refuse(format!("`bias` must be [{cols}], with an element for each column of `b`"));
        }
        Ok(())
    }

    fn refuse(&self, problem: String) -> Result<()> {
        let [a, b, out] = [self.a.shape, self.b.shape, self.out.shape];
        let bias = self.bias.map(|bias| format!(", `bias` is {:?}", bias.shape)).unwrap_or_default();
        bail!(self.operation, "`a` is {a:?}, `b` is {b:?}{bias} and `out` is {out:?}, but {problem}")
    }
}

/// A matrix's name in errors, and where it lies in the heap. `start`, `width` and `pitch` are in bytes.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    name: &'static str,
    shape: Shape,
    start: usize,
    width: usize,
    pitch: usize,
}

impl Operand {
    fn of<T: Element>(name: &'static str, buffer: &Buffer<T>) -> Self {
        let (shape, start) = (buffer.shape(), buffer.heap_offset() as usize);
        let (width, pitch) = (shape.cols() * size_of::<T>(), buffer.row_stride() * size_of::<T>());
        Self { name, shape, start, width, pitch }
    }

    fn size(self) -> [usize; 2] {
        [self.shape.rows(), self.shape.cols()]
    }

    /// Whether the two may share memory. Blocks that lie side by side in one matrix do not.
    fn overlaps(self, other: Self) -> bool {
        let (first, second) = if self.start <= other.start { (self, other) } else { (other, self) };
        let (distance, is_empty) = (second.start - first.start, |it: Self| it.size().contains(&0));
        if is_empty(first)
            || is_empty(second)
            || distance >= (first.shape.rows() - 1) * first.pitch + first.width
        {
            return false;
        }
        let column = distance % first.pitch;
        let stays_in_columns = second.shape.rows() == 1 || second.pitch == first.pitch;
        !(stays_in_columns && column >= first.width && column + second.width <= first.pitch)
    }
}

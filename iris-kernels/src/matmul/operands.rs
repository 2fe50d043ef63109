//! Checks that the matrices of a product go together.

use std::fmt::Display;

use iris::prelude::*;
use iris::{KernelError, Result, Shape};

/// The arguments that every product has, without their types.
pub(super) struct Operands {
    pub operation: &'static str,
    a: Layout,
    b: Layout,
    bias: Option<Layout>,
    out: Layout,
}

/// One of the three matrices.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    A,
    B,
    Out,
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
        Self {
            operation,
            a: Layout::of(a),
            b: Layout::of(b),
            bias: bias.map(Layout::of),
            out: Layout::of(out),
        }
    }

    /// Fails, showing every shape, unless `operand` has the size `wanted`, which `reason` explains.
    pub fn require(&self, operand: Operand, wanted: [usize; 2], reason: &dyn Display) -> Result<()> {
        let (name, matrix) = match operand {
            Operand::A => ("a", self.a),
            Operand::B => ("b", self.b),
            Operand::Out => ("out", self.out),
        };
        if matrix.size() == wanted {
            return Ok(());
        }
        let has_vector = [self.a, self.b, self.out].iter().any(|it| matches!(it.shape, Shape::Vector(_)));
        let hint = if has_vector { "; a vector counts as one row" } else { "" };
        self.refuse(format!("`{name}` must be {wanted:?}, {reason}{hint}"))
    }

    /// The size of `a × b`, if there is such a product.
    pub fn product(&self) -> Result<[usize; 2]> {
        let ([rows, depth], [_, cols]) = (self.a.size(), self.b.size());
        self.require(Operand::B, [depth, cols], &"with a row for each column of `a`")?;
        Ok([rows, cols])
    }

    /// Checks what is left once the three matrices fit: the bias, and that `out` stands apart.
    pub fn check_rest(&self) -> Result<()> {
        for (name, input) in [("a", Some(self.a)), ("b", Some(self.b)), ("bias", self.bias)] {
            if input.is_some_and(|input| input.overlaps(self.out)) {
                return self.refuse(format!("`out` overlaps `{name}`; give it memory of its own"));
            }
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
        let cause = format!("`a` is {a:?}, `b` is {b:?}{bias} and `out` is {out:?}, but {problem}");
        Err(KernelError::Arguments { operation: self.operation, cause }.into())
    }
}

/// Where a matrix lies in the heap. All but the shape is in bytes.
#[derive(Clone, Copy)]
struct Layout {
    shape: Shape,
    start: usize,
    width: usize,
    pitch: usize,
}

impl Layout {
    fn of<T: Element>(buffer: &Buffer<T>) -> Self {
        let (shape, start) = (buffer.shape(), buffer.heap_offset() as usize);
        Self {
            shape,
            start,
            width: shape.cols() * size_of::<T>(),
            pitch: buffer.row_stride() * size_of::<T>(),
        }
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

//! The extent of a buffer.

use std::fmt;

/// The extent of a buffer. Where one is asked for, write `n` or `[rows, cols]`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Shape {
    /// This many elements.
    Vector(usize),
    /// Rows and columns, row by row.
    Matrix(usize, usize),
}

impl Shape {
    /// The number of rows. A vector is one row.
    #[inline]
    pub fn rows(self) -> usize {
        match self {
            Self::Vector(_) => 1,
            Self::Matrix(rows, _) => rows,
        }
    }

    /// The number of elements in a row.
    #[inline]
    pub fn cols(self) -> usize {
        let (Self::Vector(cols) | Self::Matrix(_, cols)) = self;
        cols
    }

    /// The number of columns, if it is a matrix.
    pub(crate) fn matrix_cols(self) -> Option<usize> {
        matches!(self, Self::Matrix(..)).then_some(self.cols())
    }

    /// The number of elements, unless it overflows.
    pub(crate) fn checked_len(self) -> Option<usize> {
        self.rows().checked_mul(self.cols())
    }
}

impl From<usize> for Shape {
    fn from(len: usize) -> Self {
        Self::Vector(len)
    }
}

impl From<[usize; 2]> for Shape {
    fn from([rows, cols]: [usize; 2]) -> Self {
        Self::Matrix(rows, cols)
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vector(len) => write!(f, "[{len}]"),
            Self::Matrix(rows, cols) => write!(f, "[{rows}, {cols}]"),
        }
    }
}

//! Views of rows that lie a stride apart.

use std::marker::PhantomData;
use std::ops::Range;

use iris_ir::ir::{Cause, ViewParams};
use iris_macros::builtin;

use super::address::Base;
use super::check::{check, check_start};
use super::markers::{Heap, Local, Translatable};
use super::place::Window;
use super::tile::Size;
use super::view::check_range;
use super::{Element, Place, Rank, Tile, View};
use crate::stage::{AnyData, Data, Node, Recorder, record};

/// Rows of consecutive elements in device memory, a fixed stride apart.
///
/// `matrix[(row, col)]` reads one element and `matrix[(row, col)] = x` writes one.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<T, Home = Local> {
    pub(super) data: Base,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) stride: usize,
    pub(super) marker: PhantomData<(T, Home)>,
}

/// A [`Matrix`] in the symmetric heap. Every rank has one like it, which [`Matrix::on`] reaches.
pub type SymmetricMatrix<T> = Matrix<T, Heap>;

record!(@parameter [T: Element, Home: Copy] Matrix<T, Home> { data, rows, cols, stride; marker });

impl<T: Element, Home: Copy> Data for Matrix<T, Home> {
    fn dummy() -> Self {
        let (data, rows, cols, stride) = Data::dummy();
        Self { data, rows, cols, stride, marker: PhantomData }
    }

    fn materialize(&self, node: &Node, recorder: &mut Recorder) -> Node {
        if let Some([base, rows, cols, stride]) = recorder.next_params(node) {
            recorder.views.push(ViewParams { element: T::SCALAR, base, cols, rows: Some([rows, stride]) });
        }
        let Self { data, rows, cols, stride, .. } = self;
        let fields: [(_, &dyn AnyData); _] =
            [("data", data), ("rows", rows), ("cols", cols), ("stride", stride)];
        recorder.materialize_fields(Some(typeid::of::<Self>()), node, &fields)
    }
}

/// The matrix at `address`.
///
/// # Safety
/// As for [`view`](super::view::view), for each row. `stride` counts elements, and must be at least `cols`.
#[inline]
pub unsafe fn matrix<T, Home>(address: u64, rows: usize, cols: usize, stride: usize) -> Matrix<T, Home> {
    Matrix { data: Base::new(address), rows, cols, stride, marker: PhantomData }
}

#[builtin]
impl<T: Element, Home: Copy> Matrix<T, Home> {
    /// The number of rows.
    pub fn rows(self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn cols(self) -> usize {
        self.cols
    }

    /// The `R` by `C` elements whose first is at `row` and `col`. Those past an edge are dead lanes. A
    /// `row` or a `col` below zero is treated as in [`View::tile`].
    pub fn tile<const R: usize, const C: usize>(self, row: usize, col: usize) -> Place<Tile<T, R, C>, Home> {
        let () = Size::<R, C>::IS_ALLOWED;
        Place::new(tile_window(self.data, self.stride, (self.rows, self.cols), (row, col), R, C), 0)
    }

    /// One element. A row or a column out of range faults.
    pub fn at(self, row: usize, col: usize) -> Place<T, Home> {
        self.row(row).at(col)
    }

    /// One row. A row out of range faults.
    pub fn row(self, row: usize) -> View<T, Home> {
        check(row >= self.rows, row, self.rows, Cause::IndexOutOfRange);
        View { data: self.data.offset(row * self.stride, T::SCALAR), len: self.cols, marker: PhantomData }
    }

    /// The rectangle of these rows and columns. A range that does not fit faults.
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        check_range(rows.start, rows.end, self.rows);
        check_range(cols.start, cols.end, self.cols);
        let data = self.data.offset(rows.start * self.stride + cols.start, T::SCALAR);
        Self { data, rows: rows.end - rows.start, cols: cols.end - cols.start, ..self }
    }

    /// The same elements on `peer`. A rank outside the world faults.
    pub fn on(self, peer: Rank) -> Matrix<T>
    where
        Home: Translatable,
    {
        Matrix { data: self.data.on(peer), ..self.local() }
    }

    /// This rank's elements, for a function that takes a plain `Matrix`.
    pub fn local(self) -> Matrix<T> {
        Matrix { data: self.data, rows: self.rows, cols: self.cols, stride: self.stride, marker: PhantomData }
    }
}

#[builtin]
fn tile_window(
    base: Base,
    stride: usize,
    size: (usize, usize),
    (row, col): (usize, usize),
    #[comptime] height: usize,
    #[comptime] width: usize,
) -> Window {
    check_start(row, height);
    check_start(col, width);
    let (rows, cols) = (size.0.saturating_sub(row).min(height), size.1.saturating_sub(col).min(width));
    let start = row.wrapping_mul(stride).wrapping_add(col);
    Window::new(base, start, stride, rows, cols)
}

//! Views of rows that lie a stride apart.

use std::marker::PhantomData;
use std::ops::Range;

use iris_ir::ir::Cause;
use iris_macros::iris_fn;

use super::address::Base;
use super::check::{check, check_start};
use super::markers::{Heap, Local, Translatable};
use super::place::Site;
use super::tile::Size;
use super::view::check_range;
use super::{Element, Place, Rank, Tile, View};
use crate::stage::record;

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

record!([T: Element, Home: Copy] Matrix<T, Home> { data, rows, cols, stride; marker });

impl<T, Home> Matrix<T, Home> {
    /// # Safety
    /// As for [`View::from_raw_parts`], for each row. `stride` counts elements, and is at least `cols`.
    #[inline]
    pub unsafe fn from_raw_parts(address: u64, rows: usize, cols: usize, stride: usize) -> Self {
        Self { data: Base::new(address), rows, cols, stride, marker: PhantomData }
    }
}

#[iris_fn]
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
    #[track_caller]
    pub fn tile<const R: usize, const C: usize>(self, row: usize, col: usize) -> Place<Tile<T, R, C>, Home> {
        let () = Size::<R, C>::IS_ALLOWED;
        check_start(row, R);
        check_start(col, C);
        let (rows, cols) = (self.rows.saturating_sub(row).min(R), self.cols.saturating_sub(col).min(C));
        Place::new(Site::rows(
            self.data,
            row.wrapping_mul(self.stride).wrapping_add(col),
            self.stride,
            rows,
            cols,
        ))
    }

    /// One element. A row or a column out of range faults.
    #[track_caller]
    pub fn at(self, row: usize, col: usize) -> Place<T, Home> {
        self.row(row).at(col)
    }

    /// One row. A row out of range faults.
    #[track_caller]
    pub fn row(self, row: usize) -> View<T, Home> {
        check(row >= self.rows, row, self.rows, Cause::IndexOutOfRange);
        View { data: self.data.offset::<T>(row * self.stride), len: self.cols, marker: PhantomData }
    }

    /// The rectangle of these rows and columns. A range that does not fit faults.
    #[track_caller]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        check_range(rows.start, rows.end, self.rows);
        check_range(cols.start, cols.end, self.cols);
        let data = self.data.offset::<T>(rows.start * self.stride + cols.start);
        Self { data, rows: rows.end - rows.start, cols: cols.end - cols.start, ..self }
    }

    /// The same elements on `peer`. A rank outside the world faults.
    #[track_caller]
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

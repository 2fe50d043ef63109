//! Views of consecutive elements.

use std::marker::PhantomData;
use std::ops::Range;

use iris_ir::ir::{Cause, ViewParams};
use iris_macros::builtin;

use super::address::Base;
use super::check::{check, check_start};
use super::place::{Plain, Window, pin};
use super::tile::Size;
use super::{Element, Integer, Matrix, Place, Rank, Tile};
use crate::stage::{Data, Node, Recorder, record};

/// Consecutive elements in device memory, with their number. A kernel cannot access memory outside a view.
///
/// `view[i]` reads one element and `view[i] = x` writes one.
#[derive(Clone, Copy, Debug)]
pub struct View<T, Home = Local> {
    pub(super) data: Base,
    pub(super) len: usize,
    pub(super) marker: PhantomData<(T, Home)>,
}

/// A [`View`] of the symmetric heap. Every rank has one like it, which [`View::on`] reaches.
pub type Symmetric<T> = View<T, Heap>;

/// Marks memory that has no counterpart on other ranks.
#[derive(Clone, Copy, Debug)]
pub enum Local {}

/// Marks this rank's part of the symmetric heap.
#[derive(Clone, Copy, Debug)]
pub enum Heap {}

/// Memory that every rank has at the same offset.
#[diagnostic::on_unimplemented(
    message = "only symmetric memory can be reached on another rank",
    note = "make the parameter a `Symmetric<T>` or a `SymmetricMatrix<T>`, and name the rank once"
)]
pub trait Translatable: Copy + private::Sealed {}

#[diagnostic::do_not_recommend]
impl Translatable for Heap {}

mod private {
    pub trait Sealed {}
    impl Sealed for super::Heap {}
}

/// An integer type that can index a view: any of at most 64 bits. A negative index is out of range.
pub trait Index: Integer {}

macro_rules! indices {
    ($($ty:ty)*) => {$(impl Index for $ty {})*};
}
indices!(i8 i16 i32 i64 isize u8 u16 u32 u64 usize);

record!(@parameter [T: Element, Home: Copy] View<T, Home> { data, len; marker });

impl<T: Element, Home: Copy> Data for View<T, Home> {
    fn dummy() -> Self {
        Self { data: Data::dummy(), len: Data::dummy(), marker: PhantomData }
    }

    fn materialize(&self, node: &Node, recorder: &mut Recorder) -> Node {
        if let Some([base, cols]) = recorder.next_params(node) {
            recorder.views.push(ViewParams { element: T::SCALAR, base, cols, rows: None });
        }
        recorder.materialize_fields(
            Some(typeid::of::<Self>()),
            node,
            &[("data", &self.data), ("len", &self.len)],
        )
    }
}

/// The view of `len` elements at `address`.
///
/// # Safety
/// The elements must be aligned, and stay mapped for the device until the launch is done.
#[inline]
pub unsafe fn view<T, Home>(address: u64, len: usize) -> View<T, Home> {
    View { data: Base::new(address), len, marker: PhantomData }
}

#[builtin]
impl<T: Element, Home: Copy> View<T, Home> {
    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `N` elements from `start` on. Those past the end are dead lanes. A `start` that has wrapped
    /// below zero faults, unless the whole tile lies before the view.
    pub fn tile<const N: usize>(self, start: usize) -> Place<Tile<T, N>, Home> {
        let () = Size::<N, 1>::IS_ALLOWED;
        Place::new(tile_window(self.data, self.len, start, N), 0)
    }

    /// One element. An index out of range faults.
    pub fn at(self, index: usize) -> Place<T, Home> {
        check(index >= self.len, index, self.len, Cause::IndexOutOfRange);
        Place::new(Window::new(self.data, index, 0, 1, 1), 0)
    }

    /// For each live lane, the element that it indexes. A lane that is accessed out of range faults, and is skipped.
    pub fn indexed<I: Index, const R: usize, const C: usize>(
        self,
        indices: Tile<I, R, C>,
    ) -> Place<Tile<T, R, C>, Home, Plain, Tile<usize, R, C>> {
        let (len, is_signed) = (pin(self.len), comptime!(I::SCALAR.is_signed()));
        let window = Window { len, is_signed, ..Window::new(self.data, 0, 0, R, C) };
        Place::new(window, indices.cast::<usize>())
    }

    /// The elements in `range`. A range that does not fit faults.
    pub fn slice(self, range: Range<usize>) -> Self {
        check_range(range.start, range.end, self.len);
        Self {
            data: self.data.offset(range.start, T::SCALAR),
            len: range.end - range.start,
            marker: PhantomData,
        }
    }

    /// The first `rows * cols` elements as a matrix. If the view is shorter, it faults.
    pub fn matrix(self, rows: usize, cols: usize) -> Matrix<T, Home> {
        let len = (rows as u128 * cols as u128).min(usize::MAX as u128) as usize;
        check(len > self.len, len, self.len, Cause::SliceOutOfRange);
        let (rows, cols) = (pin(rows), pin(cols));
        Matrix { data: self.data, rows, cols, stride: cols, marker: PhantomData }
    }

    /// The same bytes as elements of a type that is no wider.
    pub fn reinterpret<U: Element>(self) -> View<U, Home> {
        View { data: self.data, len: self.len * Split::<T, U>::PARTS, marker: PhantomData }
    }

    /// The same elements on `peer`. A rank outside the world faults.
    #[doc(alias = "translate")]
    pub fn on(self, peer: Rank) -> View<T>
    where
        Home: Translatable,
    {
        View { data: self.data.on(peer), len: self.len, marker: PhantomData }
    }

    /// This rank's elements, for a function that takes a plain `View`.
    pub fn local(self) -> View<T> {
        View { data: self.data, len: self.len, marker: PhantomData }
    }
}

#[builtin]
fn tile_window(base: Base, len: usize, start: usize, #[comptime] size: usize) -> Window {
    check_start(start, size);
    let rows = len.saturating_sub(start).min(size);
    Window::new(base, start, 1, rows, 1)
}

#[builtin]
pub(super) fn check_range(start: usize, end: usize, len: usize) {
    check(end > len, end, len, Cause::SliceOutOfRange);
    check(start > end, start, end, Cause::SliceOutOfRange);
}

struct Split<T, U>(PhantomData<(T, U)>);

impl<T, U> Split<T, U> {
    /// How many `U`s one `T` holds. A wider `U` is refused because it could be misaligned. `reinterpret` uses
    /// this constant directly, so that rustc's error shows the user's call.
    const PARTS: usize = {
        assert!(size_of::<U>() <= size_of::<T>(), "`reinterpret` cannot widen the elements");
        size_of::<T>() / size_of::<U>()
    };
}

//! Loads, stores and transfers. Each completes before the next, and a source may overlap its destination.

use iris_macros::iris_fn;

use super::markers::{Index, Readable, Translatable, Writable};
use super::memory::report_overrun;
use super::{Broadcast, Element, Matrix, Operand, Place, Rank, Tile, View};

/// Reads a place, on this rank or, after [`View::on`], on another.
#[iris_fn]
#[track_caller]
pub fn load<V: Operand, Home>(place: Place<V, Home, impl Readable, impl Operand<Element = usize>>) -> V {
    place.site.read(place.site.selection(true))
}

/// Writes the lanes that are live in both `place` and `value`. One element may stand for a whole tile.
#[iris_fn]
#[track_caller]
pub fn store<V: Operand, Home>(
    place: Place<V, Home, impl Writable, impl Operand<Element = usize>>,
    value: impl Broadcast<V>,
) {
    place.site.write(value);
}

/// Copies `src` to `dst`. Either or both may be on other ranks.
///
/// If `src` has an element for which `dst`'s view has no room, the rest are copied and the kernel faults.
#[iris_fn]
#[track_caller]
pub fn copy<V: Operand, From, To>(
    src: Place<V, From, impl Readable, impl Operand<Element = usize>>,
    dst: Place<V, To, impl Writable, impl Operand<Element = usize>>,
) {
    let (from, to) = (src.site, dst.site);
    let selection = from.selection(true);
    report_overrun(selection & to.mask, to.rows, to.cols);
    to.write(from.read(selection));
}

/// Copies `src` to `peer`'s `dst`.
#[iris_fn]
#[track_caller]
pub fn put<V: Operand, From>(
    src: Place<V, From, impl Readable, impl Operand<Element = usize>>,
    dst: Place<V, impl Translatable, impl Writable, impl Operand<Element = usize>>,
    peer: Rank,
) {
    copy(src, dst.on(peer));
}

/// Copies `peer`'s `src` to `dst`.
#[iris_fn]
#[track_caller]
pub fn get<V: Operand, To>(
    src: Place<V, impl Translatable, impl Readable, impl Operand<Element = usize>>,
    dst: Place<V, To, impl Writable, impl Operand<Element = usize>>,
    peer: Rank,
) {
    copy(src.on(peer), dst);
}

/// Loads [`View::indexed`].
#[iris_fn]
#[track_caller]
pub fn gather<T: Element, const R: usize, const C: usize>(
    view: View<T, impl Copy>,
    indices: Tile<impl Index, R, C>,
) -> Tile<T, R, C> {
    load(view.indexed(indices))
}

/// Stores to [`View::indexed`]. Of lanes with the same index, any one may win.
#[iris_fn]
#[track_caller]
pub fn scatter<T: Element, const R: usize, const C: usize>(
    view: View<T, impl Copy>,
    indices: Tile<impl Index, R, C>,
    value: impl Broadcast<Tile<T, R, C>>,
) {
    store(view.indexed(indices), value);
}

/// What `[…]` works on at run time.
#[doc(hidden)]
#[iris_fn]
#[diagnostic::on_unimplemented(
    message = "a kernel cannot index `{Self}` with a run-time value",
    note = "it indexes a view with a `usize`, and a matrix with `(row, col)`"
)]
pub trait Indexable: Copy {
    type Index;
    type Element: Element;

    fn place(self, index: Self::Index) -> Place<Self::Element>;
}

#[iris_fn]
impl<T: Element, Home: Copy> Indexable for View<T, Home> {
    type Index = usize;
    type Element = T;

    #[track_caller]
    fn place(self, index: usize) -> Place<T> {
        self.local().at(index)
    }
}

#[iris_fn]
impl<T: Element, Home: Copy> Indexable for Matrix<T, Home> {
    type Index = (usize, usize);
    type Element = T;

    #[track_caller]
    fn place(self, (row, col): (usize, usize)) -> Place<T> {
        self.local().at(row, col)
    }
}

/// `base[index]`
#[doc(hidden)]
#[iris_fn]
#[track_caller]
pub fn read_element<B: Indexable>(base: B, index: B::Index) -> B::Element {
    load(base.place(index))
}

/// `base[index] = value`. Rust evaluates the value first.
#[doc(hidden)]
#[iris_fn]
#[track_caller]
pub fn write_element<B: Indexable>(value: B::Element, base: B, index: B::Index) {
    store(base.place(index), value);
}

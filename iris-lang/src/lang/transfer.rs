//! Loads, stores and transfers. Each completes before the next, and a source may overlap its destination.

use iris_macros::{builtin, primitive};

use super::lanewise::output;
use super::markers::{Index, Readable, Translatable, Writable};
use super::memory::AnyPlace;
use super::{Broadcast, Element, Matrix, Operand, Place, Rank, Tile, View};
use crate::reference::AnyOperand;
use crate::stage::{Data, staged};

/// Reads a place, on this rank or, after [`View::on`], on another.
#[primitive]
pub fn load<V: Operand, Home>(place: Place<V, Home, impl Readable, impl Operand<Element = usize>>) -> V {
    output!(load_lanes(place.erased()))
}

#[track_caller]
fn load_lanes(result: &mut dyn AnyOperand, place: AnyPlace<'_>) {
    staged!(|recorder, place| {
        let selection = place.select(recorder, None);
        place.read(recorder, selection)
    });
    place.read(&place.select(&[]), result);
}

/// Writes the lanes that are live in both `place` and `value`. One element may stand for a whole tile.
#[primitive]
pub fn store<V: Operand, Home>(
    place: Place<V, Home, impl Writable, impl Operand<Element = usize>>,
    value: impl Broadcast<V>,
) {
    store_lanes(place.erased(), &value);
}

#[track_caller]
fn store_lanes(place: AnyPlace<'_>, value: &dyn AnyOperand) {
    staged!(|recorder, place, value| place.write(recorder, value));
    place.write(value);
}

/// Copies `src` to `dst`. Either or both may be on other ranks.
///
/// If `src` has an element for which `dst`'s view has no room, the rest are copied and the kernel faults.
#[primitive]
pub fn copy<V: Operand, From, To>(
    src: Place<V, From, impl Readable, impl Operand<Element = usize>>,
    dst: Place<V, To, impl Writable, impl Operand<Element = usize>>,
) {
    copy_lanes(src.erased(), dst.erased(), &mut V::dummy());
}

/// The reference device holds the lanes in `values` between reading and writing them.
#[track_caller]
fn copy_lanes(src: AnyPlace<'_>, dst: AnyPlace<'_>, values: &mut dyn AnyOperand) {
    staged!(|recorder, src, dst| {
        let selection = src.select(recorder, None);
        dst.check_room(recorder, selection);
        let values = src.read(recorder, selection);
        dst.write(recorder, values);
    });
    let selection = src.select(&[]);
    dst.check_room(&selection);
    src.read(&selection, values);
    dst.write(values);
}

/// Copies `src` to `peer`'s `dst`.
#[builtin]
pub fn put<V: Operand, From>(
    src: Place<V, From, impl Readable, impl Operand<Element = usize>>,
    dst: Place<V, impl Translatable, impl Writable, impl Operand<Element = usize>>,
    peer: Rank,
) {
    copy(src, dst.on(peer));
}

/// Copies `peer`'s `src` to `dst`.
#[builtin]
pub fn get<V: Operand, To>(
    src: Place<V, impl Translatable, impl Readable, impl Operand<Element = usize>>,
    dst: Place<V, To, impl Writable, impl Operand<Element = usize>>,
    peer: Rank,
) {
    copy(src.on(peer), dst);
}

/// Loads [`View::indexed`].
#[builtin]
pub fn gather<T: Element, const R: usize, const C: usize>(
    view: View<T, impl Copy>,
    indices: Tile<impl Index, R, C>,
) -> Tile<T, R, C> {
    load(view.indexed(indices))
}

/// Stores to [`View::indexed`]. Of lanes with the same index, any one may win.
#[builtin]
pub fn scatter<T: Element, const R: usize, const C: usize>(
    view: View<T, impl Copy>,
    indices: Tile<impl Index, R, C>,
    value: impl Broadcast<Tile<T, R, C>>,
) {
    store(view.indexed(indices), value);
}

/// A type that a kernel can index with `[…]` at run time.
#[builtin]
#[diagnostic::on_unimplemented(
    message = "a kernel cannot index `{Self}` with a run-time value",
    note = "it indexes a view with a `usize`, and a matrix with `(row, col)`"
)]
pub trait Indexable: Copy {
    type Index;
    type Element: Element;

    fn place(self, index: Self::Index) -> Place<Self::Element>;
}

#[builtin]
impl<T: Element, Home: Copy> Indexable for View<T, Home> {
    type Index = usize;
    type Element = T;

    fn place(self, index: usize) -> Place<T> {
        self.local().at(index)
    }
}

#[builtin]
impl<T: Element, Home: Copy> Indexable for Matrix<T, Home> {
    type Index = (usize, usize);
    type Element = T;

    fn place(self, (row, col): (usize, usize)) -> Place<T> {
        self.local().at(row, col)
    }
}

/// `base[index]`
#[builtin]
pub fn read_element<B: Indexable>(base: B, index: B::Index) -> B::Element {
    load(base.place(index))
}

/// `base[index] = value`. Rust evaluates the value first.
#[builtin]
pub fn write_element<B: Indexable>(value: B::Element, base: B, index: B::Index) {
    store(base.place(index), value);
}

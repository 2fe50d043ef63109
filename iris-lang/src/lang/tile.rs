//! Tiles, and their lanes' liveness. `reference/history.rs` explains edges, padding and gaps.

use std::fmt::{self, Debug};

use iris_ir::abi::MAX_TILE_LANES;
use iris_ir::ir::{Axis, Op, Scalar, Shape, Type};
use iris_macros::{builtin, primitive};

use super::lanewise::{cast_bits, map, output, unary_fn};
use super::{Broadcast, Element, Number};
use crate::reference::{AnyOperand, History, Marks, Trace, TraceMut, min_each};
use crate::stage::{Computed, Extent, Staged, staged};

/// `R` rows of `C` elements that a program works on at once. `Tile<T, N>` is a 1-D tile.
///
/// A lane is live or dead. A load leaves the lanes past the end of its view dead, and a result's lane is live where
/// all its operands' are. Stores, reductions and faults ignore dead lanes. A variable that is updated from itself, as
/// by `total += load(…)`, keeps its lanes where the update is dead. A tile has 1 to 65,536 lanes:
///
/// ```no_run
/// iris_runtime::lang::Tile::<u8, 65_536>::splat(0);
/// ```
///
/// With one more, the build fails, and says so:
///
/// ```compile_fail,E0080
/// iris_runtime::lang::Tile::<u8, 65_537>::splat(0);
/// ```
#[derive(Clone, Copy)]
pub struct Tile<T, const R: usize, const C: usize = 1> {
    values: [[T; C]; R],
    is_live: [[bool; C]; R],
    marks: [[Marks; C]; R],
    history: History,
}

impl<T: Debug, const R: usize, const C: usize> Debug for Tile<T, R, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row =
            |row: usize| (0..C).map(move |col| self.is_live[row][col].then_some(&self.values[row][col]));
        f.debug_struct("Tile").field("lanes", &Vec::from_iter((0..R).map(row).map(Vec::from_iter))).finish()
    }
}

impl<T: Element, const R: usize, const C: usize> AnyOperand for Tile<T, R, C> {
    fn erased_type(&self) -> Type {
        Type { scalar: T::SCALAR, shape: Some(Shape { rows: R as u32, cols: C as u32 }) }
    }

    fn lane(&self, number: usize) -> Option<u128> {
        let (row, col) = (number / C, number % C);
        if self.is_live[row][col] { Some(self.values[row][col].to_raw()) } else { None }
    }

    fn set_lane(&mut self, number: usize, bits: Option<u128>) {
        let (row, col) = (number / C, number % C);
        match bits {
            Some(bits) => (self.is_live[row][col], self.values[row][col]) = (true, T::from_raw(bits)),
            None => self.is_live[row][col] = false,
        }
    }

    fn trace(&self) -> Option<Trace<'_>> {
        Some(Trace(&self.history, self.marks.as_flattened()))
    }

    fn trace_mut(&mut self) -> Option<TraceMut<'_>> {
        Some(TraceMut(&mut self.history, self.marks.as_flattened_mut()))
    }
}

// SAFETY: every field consists of elements, integers and `bool`s. With all bytes zero, every lane is dead.
unsafe impl<T: Element, const R: usize, const C: usize> Computed for Tile<T, R, C> {}

/// Checks a tile's size at build time.
pub(super) struct Size<const R: usize, const C: usize>;

impl<const R: usize, const C: usize> Size<R, C> {
    /// Each function that makes a tile of a new size uses this directly, so that rustc's error shows the user's call.
    pub(super) const IS_ALLOWED: () = assert!(
        R * C > 0 && R * C <= MAX_TILE_LANES,
        "a tile must have 1 to 65536 lanes; loop over smaller ones"
    );
}

/// The numbers from zero up to `N - 1`, converted as by `as`.
#[doc(alias = "arange")]
#[builtin]
pub fn iota<T: Number, const N: usize>() -> Tile<T, N> {
    let () = Size::<N, 1>::IS_ALLOWED;
    Tile::row_numbers()
}

#[primitive]
impl<T: Element, const R: usize, const C: usize> Tile<T, R, C> {
    /// `value` in every lane.
    pub fn splat(value: T) -> Self {
        let () = Size::<R, C>::IS_ALLOWED;
        output!(splat(&value))
    }

    /// Makes every lane live, by putting `value` in the dead ones.
    pub fn fill(self, value: T) -> Self {
        output!(fill(&self, &value))
    }

    /// Kills the lanes where `keep` is false or dead.
    pub fn mask(self, keep: impl Broadcast<Tile<bool, R, C>>) -> Self {
        output!(mask(&self, &keep))
    }

    /// Whether each lane is live. Every lane of the result is live.
    pub fn is_live(self) -> Tile<bool, R, C> {
        output!(is_live(&self))
    }
}

#[primitive]
impl<T: Number, const R: usize, const C: usize> Tile<T, R, C> {
    /// Each lane's row, converted as by `as`.
    pub fn row_numbers() -> Self {
        let () = Size::<R, C>::IS_ALLOWED;
        output!(numbers(Axis::Rows, cast_bits::<usize, T>))
    }

    /// Each lane's column, converted as by `as`.
    pub fn column_numbers() -> Self {
        let () = Size::<R, C>::IS_ALLOWED;
        output!(numbers(Axis::Cols, cast_bits::<usize, T>))
    }
}

impl<T: Element, const R: usize, const C: usize> Tile<T, R, C> {
    /// Converts each lane, as [`Element::cast`] does.
    pub fn cast<U: Element>(self) -> Tile<U, R, C> {
        output!(map(&self, &unary_fn(T::cast::<U>)))
    }

    /// Each lane's bits as another number type of the same size.
    pub fn bitcast<U: Number>(self) -> Tile<U, R, C>
    where
        T: Number,
    {
        output!(map(&self, &unary_fn(T::bitcast::<U>)))
    }
}

#[track_caller]
fn splat(result: &mut dyn AnyOperand, value: &dyn AnyOperand) {
    staged!(|recorder, value| recorder.whole(result.shape()).with(value.data));
    let bits = value.lane(0);
    result.set_lanes(|_| bits);
}

#[track_caller]
fn fill(result: &mut dyn AnyOperand, tile: &dyn AnyOperand, value: &dyn AnyOperand) {
    staged!(|recorder, tile, value| recorder.fill(tile, value.data));
    let (size, edges, bits) = (tile.size(), tile.edges(), value.lane(0));
    result.compute(&[tile], |lane| tile.lane(lane).or(bits));
    result.retain_gaps(|lane| tile.lane(lane).is_some());
    result.edit_history(|history| {
        // The filled lanes count as data.
        history.add_data([0, 1].map(|axis| if edges[axis] < size[axis] { size[axis] } else { 0 }));
        history.edges = size;
    });
}

#[track_caller]
fn mask(result: &mut dyn AnyOperand, tile: &dyn AnyOperand, keep: &dyn AnyOperand) {
    staged!(|recorder, tile, keep| {
        let (from, whole) = (tile.tile(), recorder.whole(tile.tile().shape));
        let tested = keep.extent.unwrap_or(whole);
        let kept = Extent { mask: recorder.and(tested.mask, keep.data), ..whole.with_edges(tested.edges()) };
        let from = Extent { origins: recorder.masked(from, kept), ..from };
        Staged { data: tile.data, extent: recorder.intersect(&[Some(from), Some(kept)]) }
    });
    let is_kept = |lane| keep.lane(lane) == Some(1);
    result.compute(&[tile], |lane| tile.lane(lane).filter(|_| is_kept(lane)));
    if let Some(trace) = result.trace_mut() {
        trace.0.edges = min_each(tile.edges(), keep.edges());
        trace.mask(|lane| !is_kept(lane) && tile.lane(lane).is_some());
    }
}

#[track_caller]
fn is_live(result: &mut dyn AnyOperand, tile: &dyn AnyOperand) {
    staged!(|recorder, tile| {
        let is_live = recorder.liveness(tile.tile());
        recorder.patterned(result.shape()).with(is_live)
    });
    result.set_lanes(|lane| Some(tile.lane(lane).is_some().into()));
    result.edit_history(|history| history.is_patterned = true);
}

/// Numbers the lanes along `axis`. `convert` casts a `usize` to the element type.
#[track_caller]
fn numbers(result: &mut dyn AnyOperand, axis: Axis, convert: fn(u128) -> u128) {
    staged!(|recorder| {
        let (extent, element) = (recorder.patterned(result.shape()), result.element());
        let counter = if element.is_integer() { element } else { Scalar::I32 };
        let numbers = recorder.builder.value(Op::Iota(extent.ir_axis(axis)), extent.ir_type(counter));
        extent.with(recorder.builder.cast(numbers, element))
    });
    let [_, width] = result.size();
    result.set_lanes(|lane| {
        Some(convert(if axis == Axis::Rows { lane / width } else { lane % width } as u128))
    });
    result.edit_history(|history| history.is_patterned = true);
}

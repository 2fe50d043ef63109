//! Tiles, and their lanes' liveness.

use std::fmt::{self, Debug};

use iris_ir::abi::MAX_TILE_LANES;
use iris_ir::ir::{Axis, Op, Scalar, Shape};
use iris_macros::{iris_fn, primitive};

use super::operand::{edges, lanewise, map, with_history};
use super::tracker::Assignment;
use super::{Broadcast, Element, Number, Operand};
use crate::reference::history::{History, Marks, Trace, TraceMut};
use crate::stage::{
    Computed, Data, Extent, IntoNode, Lanes, Node, Recorder, refuse, refuse_changed_type, staged,
};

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
    lanes: [[Option<T>; C]; R],
    pub(super) history: History,
    pub(super) marks: [[Marks; C]; R],
}

impl<T: Debug, const R: usize, const C: usize> Debug for Tile<T, R, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tile").field("lanes", &self.lanes).finish()
    }
}

impl<T, const R: usize, const C: usize> Tile<T, R, C> {
    pub(super) const DIMENSIONS: Shape = Shape { rows: R as u32, cols: C as u32 };
}

pub(super) struct Size<const R: usize, const C: usize>;

impl<const R: usize, const C: usize> Size<R, C> {
    /// Each function that makes a tile of a new size names this itself: rustc shows only the call of that function.
    pub(super) const IS_ALLOWED: () = assert!(
        R * C > 0 && R * C <= MAX_TILE_LANES,
        "a tile must have 1 to 65536 lanes; loop over smaller ones"
    );
}

/// The numbers from zero up to `N - 1`, converted as by `as`.
#[doc(alias = "arange")]
#[iris_fn]
#[track_caller]
pub fn iota<T: Number, const N: usize>() -> Tile<T, N> {
    let () = Size::<N, 1>::IS_ALLOWED;
    Tile::row_numbers()
}

#[primitive]
impl<T: Element, const R: usize, const C: usize> Tile<T, R, C> {
    /// `value` in every lane.
    #[track_caller]
    pub fn splat(value: T) -> Self {
        let () = Size::<R, C>::IS_ALLOWED;
        staged!(|recorder, value| recorder.whole(Self::DIMENSIONS).with(value.data));
        Self::from_lanes(|_| Some(value))
    }

    /// Makes every lane live, by putting `value` in the dead ones.
    #[track_caller]
    pub fn fill(self, value: T) -> Self {
        let tile = self;
        staged!(|recorder, tile, value| recorder.fill(tile, value.data));
        let mut filled: Self = lanewise(&[tile.trace()], |lane| tile.lane(lane).or(Some(value)));
        filled.history.add_data(
            [0, 1].map(|axis| if tile.history.edges[axis] < [R, C][axis] { [R, C][axis] } else { 0 }),
        );
        filled.history.edges = [R, C];
        let marks = filled.marks.as_flattened_mut().iter_mut().zip(tile.lanes.as_flattened());
        marks.for_each(|(marks, before)| marks.is_gap &= before.is_some());
        filled
    }

    /// Kills the lanes where `keep` is false or dead.
    #[track_caller]
    pub fn mask(self, keep: impl Broadcast<Tile<bool, R, C>>) -> Self {
        let tile = self;
        staged!(|recorder, tile, keep| {
            let from = tile.tile();
            let whole = recorder.whole(from.shape);
            let tested = keep.extent.unwrap_or(whole);
            let mask = recorder.and(tested.mask, keep.data);
            let kept = Extent { mask, ..whole.with_edges(tested.edges()) };
            let origins = recorder.masked(from, kept);
            Lanes {
                data: tile.data,
                extent: recorder.intersect(&[Extent { origins, ..from }.with(mask), kept.with(mask)]),
            }
        });
        let is_kept = |lane| keep.lane(lane) == Some(true);
        let mut masked: Self = lanewise(&[tile.trace()], |lane| tile.lane(lane).filter(|_| is_kept(lane)));
        masked.history.edges = [0, 1].map(|axis| tile.history.edges[axis].min(edges(&keep)[axis]));
        TraceMut(&mut masked.history, masked.marks.as_flattened_mut())
            .mask(&|lane| is_kept(lane) || tile.lane(lane).is_none());
        masked
    }

    /// Whether each lane is live. The answer's own lanes all are.
    #[track_caller]
    pub fn is_live(self) -> Tile<bool, R, C> {
        let tile = self;
        staged!(|recorder, tile| {
            let is_live = recorder.liveness(tile.tile());
            recorder.patterned(Self::DIMENSIONS).with(is_live)
        });
        Tile::patterned(|lane| tile.lane(lane).is_some())
    }
}

#[primitive]
impl<T: Number, const R: usize, const C: usize> Tile<T, R, C> {
    /// Each lane's row, converted as by `as`.
    #[track_caller]
    pub fn row_numbers() -> Self {
        let () = Size::<R, C>::IS_ALLOWED;
        staged!(|recorder| Self::record_numbers(recorder, Axis::Rows));
        Self::patterned(|lane| (lane / C).cast())
    }

    /// Each lane's column, converted as by `as`.
    #[track_caller]
    pub fn column_numbers() -> Self {
        let () = Size::<R, C>::IS_ALLOWED;
        staged!(|recorder| Self::record_numbers(recorder, Axis::Cols));
        Self::patterned(|lane| (lane % C).cast())
    }
}

impl<T: Element, const R: usize, const C: usize> Tile<T, R, C> {
    /// Converts each lane, as [`Element::cast`] does.
    pub fn cast<U: Element>(self) -> Tile<U, R, C> {
        map(self, T::cast)
    }

    /// Each lane's bits as another number type of the same size.
    pub fn bitcast<U: Number>(self) -> Tile<U, R, C>
    where
        T: Number,
    {
        map(self, T::bitcast)
    }

    fn patterned(lane: impl Fn(usize) -> T) -> Self {
        with_history(Self::from_lanes(|number| Some(lane(number))), |history| history.is_patterned = true)
    }

    fn record_numbers(recorder: &mut Recorder, axis: Axis) -> Lanes {
        let extent = recorder.patterned(Self::DIMENSIONS);
        let counter = if T::SCALAR.is_integer() { T::SCALAR } else { Scalar::I32 };
        let numbers = recorder.builder.value(Op::Iota(extent.ir_axis(axis)), extent.ir_type(counter));
        extent.with(recorder.builder.cast(numbers, T::SCALAR))
    }
}

impl<T: Element, const R: usize, const C: usize> Operand for Tile<T, R, C> {
    type Element = T;
    type Mask = Tile<bool, R, C>;

    fn lane(&self, number: usize) -> Option<T> {
        self.lanes[number / C][number % C]
    }

    fn from_lanes(mut lane: impl FnMut(usize) -> Option<T>) -> Self {
        // A plain loop, since the reference device mostly runs unoptimised.
        let (mut lanes, mut number) = ([[None; C]; R], 0);
        while number < const { Self::DIMENSIONS.lanes() as usize } {
            lanes[number / C][number % C] = lane(number);
            number += 1;
        }
        Self { lanes, history: History::whole([R, C]), marks: [[Marks::NONE; C]; R] }
    }

    fn trace(&self) -> Option<Trace<'_>> {
        Some(Trace(&self.history, self.marks.as_flattened()))
    }

    fn trace_mut(&mut self) -> Option<TraceMut<'_>> {
        Some(TraceMut(&mut self.history, self.marks.as_flattened_mut()))
    }
}

impl<T: Element, const R: usize, const C: usize> Data for Tile<T, R, C> {
    fn dummy() -> Self {
        Self { lanes: [[None; C]; R], history: History::whole([R, C]), marks: [[Marks::NONE; C]; R] }
    }

    fn settle(&self, node: Node, recorder: &mut Recorder) -> Node {
        match &node {
            Node::Known => {}
            Node::Tile(tile) if tile.is(T::SCALAR, Self::DIMENSIONS, recorder) => return node,
            _ => refuse_changed_type(),
        }
        // Only code that never runs sees a dummy with no node.
        if self.lanes.as_flattened().iter().any(Option::is_some) {
            refuse("a tile cannot be a comptime value".into());
        }
        let zero = recorder.lanes_of(&T::dummy(), Node::Known).data;
        recorder.whole(Self::DIMENSIONS).with(zero).into_node(recorder)
    }

    fn assigned(&mut self, old: Option<&Self>, assignment: &mut Assignment<'_>) {
        let (lanes, before) = (self.lanes.as_flattened_mut(), old.map(|old| old.lanes.as_flattened()));
        let trace = TraceMut(&mut self.history, self.marks.as_flattened_mut());
        assignment.tile(old.and_then(Self::trace), trace, C, &mut |lane, takes_update, may_keep| {
            let kept = before.and_then(|before| before[lane]).filter(|_| may_keep);
            let is_taken = takes_update && lanes[lane].is_some();
            if !is_taken {
                lanes[lane] = kept;
            }
            is_taken
        });
    }
}

impl<T: Element, const R: usize, const C: usize> Computed for Tile<T, R, C> {
    const ELEMENT: Scalar = T::SCALAR;
}

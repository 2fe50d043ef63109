//! Scalars and tiles with their types erased.
//!
//! rustc compiles a generic function again for every element type and tile size in a user's program. So the language's
//! generic functions only forward to non-generic ones, which see each operand as a `dyn AnyOperand`.

use iris_ir::ir::{Scalar, Shape, Type};

use super::history::{History, Trace, TraceMut};
use crate::element::Element;

/// A scalar or a tile. Its lanes are numbered row by row, and hold the bits that `Bits::to_raw` returns.
pub trait AnyOperand: 'static {
    /// The element type and, for a tile, the shape.
    fn erased_type(&self) -> Type;

    /// The bits of a lane, or `None` if it is dead. A scalar has the same value in every lane.
    fn lane(&self, number: usize) -> Option<u128>;

    /// Sets a lane, or kills it. A scalar cannot be dead, and becomes zero instead.
    fn set_lane(&mut self, number: usize, bits: Option<u128>);

    /// The history of a tile. A scalar has none.
    fn trace(&self) -> Option<Trace<'_>> {
        None
    }

    fn trace_mut(&mut self) -> Option<TraceMut<'_>> {
        None
    }
}

impl<T: Element> AnyOperand for T {
    fn erased_type(&self) -> Type {
        Type { scalar: T::SCALAR, shape: None }
    }

    fn lane(&self, _: usize) -> Option<u128> {
        Some(self.to_raw())
    }

    fn set_lane(&mut self, _: usize, bits: Option<u128>) {
        *self = T::from_raw(bits.unwrap_or(0));
    }
}

impl dyn AnyOperand {
    pub(crate) fn element(&self) -> Scalar {
        self.erased_type().scalar
    }

    pub(crate) fn is_tile(&self) -> bool {
        self.erased_type().shape.is_some()
    }

    pub(crate) fn shape(&self) -> Shape {
        self.erased_type().shape.unwrap_or(Shape { rows: 1, cols: 1 })
    }

    /// The number of rows and of columns.
    pub(crate) fn size(&self) -> [usize; 2] {
        [self.shape().rows as usize, self.shape().cols as usize]
    }

    pub(crate) fn lane_count(&self) -> usize {
        self.size().iter().product()
    }

    /// The tile's [`History::edges`]. A scalar has no edges.
    pub(crate) fn edges(&self) -> [usize; 2] {
        self.trace().map_or([usize::MAX; 2], |Trace(history, _)| history.edges)
    }

    pub(crate) fn history(&self) -> &History {
        self.trace().expect("the operand's type is a tile").0
    }

    pub(crate) fn is_gap(&self, lane: usize) -> bool {
        self.trace().is_some_and(|Trace(_, marks)| marks[lane].is_gap)
    }

    /// Returns a function that tells whether a lane is padding.
    pub(crate) fn padding(&self) -> impl Fn(usize) -> bool {
        let counted = self.trace().map(|Trace(history, marks)| (history.counted(), marks));
        let [_, width] = self.size();
        move |lane| match counted {
            Some(([rows, cols], marks)) => lane / width >= rows || lane % width >= cols || marks[lane].is_gap,
            None => false,
        }
    }

    /// The lanes that count in a reduction or a product: all but the dead ones and the padding.
    pub(crate) fn counted_lanes(&self) -> Vec<Option<u128>> {
        let is_padding = self.padding();
        (0..self.lane_count()).map(|lane| if is_padding(lane) { None } else { self.lane(lane) }).collect()
    }

    /// Sets every lane of a new result, and gives it the history of a tile that comes from no other.
    pub(crate) fn set_lanes(&mut self, mut lane: impl FnMut(usize) -> Option<u128>) {
        // A `while` loop, since the reference device mostly runs unoptimised.
        let (size, count, mut number) = (self.size(), self.lane_count(), 0);
        while number < count {
            self.set_lane(number, lane(number));
            number += 1;
        }
        self.edit_history(|history| *history = History::whole(size));
    }

    /// Sets every lane of a new result that is computed lane by lane from `operands`.
    pub(crate) fn compute(&mut self, operands: &[&Self], lane: impl FnMut(usize) -> Option<u128>) {
        self.set_lanes(lane);
        if let Some(trace) = self.trace_mut() {
            trace.join(operands.iter().filter_map(|operand| operand.trace()).collect());
        }
    }

    /// Calls `edit` if this is a tile.
    pub(crate) fn edit_history(&mut self, edit: impl FnOnce(&mut History)) {
        if let Some(TraceMut(history, _)) = self.trace_mut() {
            edit(history);
        }
    }

    /// Clears the gap in each lane for which `stays` is false.
    pub(crate) fn retain_gaps(&mut self, stays: impl Fn(usize) -> bool) {
        if let Some(TraceMut(History { has_gaps: true, .. }, marks)) = self.trace_mut() {
            marks.iter_mut().enumerate().for_each(|(lane, marks)| marks.is_gap = marks.is_gap && stays(lane));
        }
    }
}

//! Accesses to a place on the reference device. `access.rs` records the same accesses as IR.

use std::any::TypeId;
use std::panic::Location;
use std::sync::atomic::Ordering;

use iris_ir::ir::Cause;
use iris_race::{AccessKind, Footprint};

use super::place::Window;
use crate::reference::{self, AnyOperand, Cell, History, Program, min_each, spin};

/// A [`Place`](super::Place) with its types erased.
#[derive(Clone, Copy)]
pub(super) struct AnyPlace<'a> {
    /// The type of the `Place`.
    pub ty: TypeId,
    pub window: &'a Window,
    pub indices: &'a dyn AnyOperand,
    pub mask: &'a dyn AnyOperand,
    pub fill: &'a dyn AnyOperand,
}

/// The lanes that an access touches.
pub(super) struct Selection {
    /// `Some(true)` for a lane that is accessed, `Some(false)` for one that is masked or faults, `None` for a dead one.
    pub lanes: Vec<Option<bool>>,
    pub edges: [usize; 2],
}

impl AnyPlace<'_> {
    /// Selects the lanes that are inside the view, not masked, and live in all `operands`. A lane whose index is out
    /// of range faults, and is left out.
    #[track_caller]
    pub fn select(self, operands: &[&dyn AnyOperand]) -> Selection {
        let (Self { window, indices, mask, .. }, caller) = (self, Location::caller());
        let ([_, width], is_indexed, is_padding) = (mask.size(), indices.is_tile(), indices.padding());
        let mut edges = min_each(mask.edges(), [window.rows, window.cols]);
        let is_inside = |lane| lane / width < window.rows && lane % width < window.cols;
        let mut lanes: Vec<_> = (0..mask.lane_count())
            .map(|lane| if is_inside(lane) { mask.lane(lane).map(|keep| keep != 0) } else { None })
            .collect();
        for operand in operands.iter().filter(|operand| operand.is_tile()) {
            edges = min_each(edges, operand.edges());
            (0..lanes.len()).filter(|&lane| operand.lane(lane).is_none()).for_each(|lane| lanes[lane] = None);
        }
        if is_indexed {
            edges = min_each(edges, indices.history().counted());
            for (lane, selected) in lanes.iter_mut().enumerate() {
                let index = indices.lane(lane).filter(|_| *selected == Some(true) && !is_padding(lane));
                *selected = index.map(|index| (index as usize) < window.len);
                if let (Some(index), Some(false)) = (index, *selected) {
                    reference::report(window.out_of_range(), [index as u64, window.len as u64], caller);
                }
            }
        }
        Selection { lanes, edges }
    }

    /// Returns a function from a lane to its memory. Call that only for selected lanes, which are within bounds.
    #[track_caller]
    pub fn cells(self) -> impl Fn(usize) -> Cell {
        let (Window { base, start, stride, .. }, element) = (*self.window, self.fill.element());
        let (first, bytes) = (base.data.offset(start, element).checked(), element.bytes() as usize);
        let ([_, width], indices) = (self.mask.size(), Some(self.indices).filter(|it| it.is_tile()));
        move |lane| {
            let index = match indices {
                Some(indices) => indices.lane(lane).unwrap_or_default() as usize,
                None => lane / width * stride + lane % width,
            };
            Cell { address: first + index * bytes, bytes }
        }
    }

    /// Loads the selected lanes. The others are dead, unless the place has a fill value.
    #[track_caller]
    pub fn read(self, selection: &Selection, result: &mut dyn AnyOperand) {
        let (cell_of, mut footprint) = (self.cells(), Footprint::default());
        let fill = self.fill.lane(0).filter(|_| self.window.is_filled);
        result.set_lanes(|lane| {
            let Some(true) = selection.lanes[lane] else { return fill };
            let cell = cell_of(lane);
            footprint.add(cell.address, cell.bytes);
            Some(cell.load(Ordering::Relaxed))
        });
        Program::current().observer().access(AccessKind::Read, footprint, Location::caller());
        spin::note_read(result);
        let edges = if self.window.is_filled { result.size() } else { selection.edges };
        result.edit_history(|history| *history = History::loaded(edges));
    }

    /// Stores the lanes of `value` that are live and selected.
    #[track_caller]
    pub fn write(self, value: &dyn AnyOperand) {
        let (selection, cell_of, mut footprint) = (self.select(&[value]), self.cells(), Footprint::default());
        for (lane, selected) in selection.lanes.into_iter().enumerate() {
            if let (Some(true), Some(bits)) = (selected, value.lane(lane)) {
                let cell = cell_of(lane);
                footprint.add(cell.address, cell.bytes);
                cell.store(bits);
            }
        }
        Program::current().observer().access(AccessKind::Write, footprint, Location::caller());
    }

    /// Faults if this place, the destination of a copy, has no room for a lane that the `source` selects.
    #[track_caller]
    pub fn check_room(self, source: &Selection) {
        let (Window { rows, cols, .. }, [_, width]) = (*self.window, self.mask.size());
        let is_wanted = |lane: usize| Some(source.lanes[lane]? & (self.mask.lane(lane)? != 0));
        let mut outside = (0..source.lanes.len()).filter(|lane| lane / width >= rows || lane % width >= cols);
        if outside.any(|lane| is_wanted(lane) == Some(true)) {
            let wanted = (0..source.lanes.len()).filter_map(is_wanted).count();
            reference::report(Cause::Overrun, [wanted as u64, (rows * cols) as u64], Location::caller());
        }
    }
}

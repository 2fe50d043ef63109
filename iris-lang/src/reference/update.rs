//! Assigns a tile to a variable, by the rules that `history.rs` states.

use super::AnyOperand;
use super::history::{CLOCK, History, MAX_VARIABLES, Marks, Trace, TraceMut};
use super::history::{lane_bits, max_each, without_padding};

/// The slots of the tiles in one variable. A tuple can hold several tiles.
pub struct TileSlots {
    slots: Vec<usize>,
    /// How many of the tiles the current assignment has visited.
    pub(crate) visited: usize,
}

impl TileSlots {
    pub(crate) const EMPTY: Self = Self { slots: Vec::new(), visited: 0 };

    /// Finishes the assignment of `new` to the variable's next tile, which held `old`. A scalar needs no work.
    pub(crate) fn assign(&mut self, old: Option<&dyn AnyOperand>, new: &mut dyn AnyOperand) {
        let Some(Trace(history, marks)) = new.trace() else { return };
        if self.visited == self.slots.len() {
            self.slots.push(take_free_slot());
        }
        let slot = self.slots[self.visited];
        self.visited += 1;
        // The assignment was to another field of the variable.
        if old.is_some_and(|old| old.history().time == history.time) {
            return;
        }
        let (mut history, mut marks, own) = (history.current(), marks.to_vec(), 1 << slot);
        if let Some(old) = old.filter(|_| history.variables[0] & own != 0) {
            update(slot, old, new, &mut history, &mut marks);
        }
        history.variables = [history.variables[0] | own, history.variables[1] & !own];
        history.set_reached_without((0, slot), [0; 2]);
        (history.masked, history.is_product) = (history.masked & !own, false);
        let masked = lane_bits(history.masked);
        marks.iter_mut().for_each(|lane| lane.blocked &= masked);
        CLOCK.with_borrow_mut(|clock| {
            history.time = clock.tick();
            clock.assigned_at[slot] = history.time;
        });
        if let Some(TraceMut(stored, stored_marks)) = new.trace_mut() {
            *stored = history;
            stored_marks.copy_from_slice(&marks);
        }
    }
}

impl Drop for TileSlots {
    fn drop(&mut self) {
        self.slots.iter().for_each(|slot| CLOCK.with_borrow_mut(|clock| clock.in_use &= !(1 << slot)));
    }
}

fn take_free_slot() -> usize {
    CLOCK.with_borrow_mut(|clock| {
        let free = clock.in_use.trailing_ones() as usize;
        assert!(free < MAX_VARIABLES, "more than {MAX_VARIABLES} tiles are in mutable variables at once");
        clock.in_use |= 1 << free;
        free
    })
}

/// Puts the lanes of `old` back into `new` where the update does not count. `history` and `marks` are those of `new`.
fn update(
    slot: usize,
    old: &dyn AnyOperand,
    new: &mut dyn AnyOperand,
    history: &mut History,
    marks: &mut [Marks],
) {
    let (before, size @ [_, width]) = (old.history().current(), new.size());
    let counted @ [rows, cols] = without_padding(history.edges, history.reached_without((0, slot)));
    let cut_off = lane_bits(history.masked & 1 << slot);
    for (lane, marks) in marks.iter_mut().enumerate() {
        let (row, col, is_others_gap) = (lane / width, lane % width, marks.is_gap && !old.is_gap(lane));
        let is_inside = row < rows && col < cols;
        let is_taken = is_inside && !is_others_gap && new.lane(lane).is_some();
        if !is_taken {
            new.set_lane(lane, old.lane(lane).filter(|_| marks.blocked & cut_off == 0));
        }
        let held_data = row < before.reached[0] && col < before.reached[1];
        let is_new_gap = history.is_product && is_inside && !is_taken && !held_data;
        marks.is_gap = marks.is_gap && !is_others_gap || is_new_gap;
        history.has_gaps |= marks.is_gap;
    }
    history.reached = [0, 1].map(|axis| {
        let grown = history.reached[axis].min(counted[axis]);
        let has_no_padding = before.is_patterned && before.reached[axis] == 0 && grown != 0;
        if has_no_padding { size[axis] } else { before.reached[axis].max(grown) }
    });
    history.edges = max_each(before.edges, counted);
    // A variable that started as a copy of another holds the other's values where no update reaches. Those lanes must
    // still count when the copy is assigned back.
    for origin in before.origins() {
        let (was, is) = (before.reached_without(origin), history.reached_without(origin));
        history.set_reached_without(origin, [0, 1].map(|axis| if was[axis] == 0 { 0 } else { is[axis] }));
    }
}

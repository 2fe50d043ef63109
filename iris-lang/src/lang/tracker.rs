//! Tracks the assignments to a variable on the reference device.

use crate::reference::TileSlots;
use crate::stage::Data;

/// The macros declare one beside each variable that is assigned to, in the function that `reference` runs.
pub struct Tracker<T> {
    /// A copy of the variable, which itself cannot be read before its first assignment.
    held: Option<T>,
    slots: TileSlots,
}

impl<T> Tracker<T> {
    #[allow(clippy::new_without_default, missing_docs)]
    pub fn new() -> Self {
        Self { held: None, slots: TileSlots::EMPTY }
    }

    /// Call this after each assignment. If the new value was computed from the old one, its dead lanes get their old
    /// values back.
    #[inline(never)]
    pub fn assigned(&mut self, variable: &mut T)
    where
        T: Data,
    {
        self.slots.visited = 0;
        variable.assigned(self.held.as_ref(), &mut self.slots);
        self.held = Some(*variable);
    }

    /// Starts an iteration of a loop that assigns to the variable. Nothing computed earlier counts as an update.
    pub fn start_iteration(&mut self, variable: &mut T)
    where
        T: Data,
    {
        self.held = None;
        self.assigned(variable);
    }
}

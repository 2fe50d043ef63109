//! Follows the assignments to a variable when a kernel runs as plain Rust.

use crate::reference::history::{Trace, TraceMut, free_place, take_place};
use crate::stage::Data;

/// Stands beside each variable that a kernel assigns to, when the kernel runs as plain Rust.
#[doc(hidden)]
pub struct Assigned<T> {
    /// A copy, since the variable itself cannot be read before its first assignment.
    held: Option<T>,
    places: Places,
}

/// The place of each of a variable's tiles among all that are in variables.
struct Places(Vec<usize>);

impl Drop for Places {
    fn drop(&mut self) {
        self.0.iter().copied().for_each(free_place);
    }
}

impl<T> Default for Assigned<T> {
    fn default() -> Self {
        Self { held: None, places: Places(Vec::new()) }
    }
}

impl<T> Assigned<T> {
    /// Follows each assignment to the variable.
    pub fn to(&mut self, variable: &mut T)
    where
        T: Data,
    {
        variable.assigned(self.held.as_ref(), &mut Assignment { places: &mut self.places.0, tiles: 0 });
        self.held = Some(*variable);
    }

    /// Starts a round of a loop that assigns to the variable. Nothing computed before counts as its update.
    pub fn start_round(&mut self, variable: &mut T)
    where
        T: Data,
    {
        self.held = None;
        self.to(variable);
    }
}

/// One assignment to a variable, which visits its tiles in order.
#[doc(hidden)]
pub struct Assignment<'a> {
    places: &'a mut Vec<usize>,
    tiles: usize,
}

impl Assignment<'_> {
    /// Visits the next tile, as [`TraceMut::assign`] does.
    pub(super) fn tile(
        &mut self,
        old: Option<Trace<'_>>,
        new: TraceMut<'_>,
        width: usize,
        choose: &mut dyn FnMut(usize, bool, bool) -> bool,
    ) {
        if self.places.len() == self.tiles {
            self.places.push(take_place());
        }
        new.assign(self.places[self.tiles], old, width, choose);
        self.tiles += 1;
    }
}

//! Hands out the work of a kernel whose programs wait for each other.
//!
//! The work is a list of items, and each program draws the next item's number, its *ticket*, from a counter. An item
//! waits only for items with lower tickets. Programs that have started hold all of those, so the kernel finishes however
//! few of its programs run at once, and in whatever order they start.

use iris::prelude::*;

/// The most tickets that one program draws. With no bound, its loop would get the checks of a spin loop.
#[iris_fn]
pub(super) fn max_draws(items: usize) -> usize {
    items + 1
}

/// Draws a ticket from the counter `next[0]`, which is zero between launches. A program stops drawing at its first ticket
/// that is not below `items`.
///
/// A draw orders no memory, so it does not wait for the program's stores.
#[iris_fn]
pub(super) fn draw(next: View<u64>, items: usize) -> usize {
    let ticket = atomic(next.at(0)).ordering(Relaxed).scope(Scope::Device).fetch_add(1) as usize;
    if ticket + 1 == items + program_count() {
        atomic(next.at(0)).ordering(Relaxed).scope(Scope::Device).store(0);
    }
    ticket
}

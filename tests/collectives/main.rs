//! The collectives, on every device.

mod agreement;
mod bits;
mod checks;
mod counts;
mod disagreement;
mod extremes;
mod groups;
mod logging;
mod reductions;
mod sharing;
mod steps;
mod stress;
mod transfers;

use iris::prelude::*;
use iris::{AsSpan, Result, Span};

use checks::*;

const ALGORITHMS: [Algorithm; 4] =
    [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Ring, Algorithm::Atomic];

/// A buffer of either kind.
#[derive(Debug)]
struct AnyBuffer<'a, T: Element>(Span<'a, T>);

impl<T: Element> AsSpan<T> for AnyBuffer<'_, T> {
    fn span(&self) -> Result<Span<'_, T>> {
        Ok(self.0)
    }
}

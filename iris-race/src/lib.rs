//! The race checker of the `reference` device.
//!
//! Each rank's [`Observer`] turns what its host, streams and programs do into [events](event). The
//! [checker] follows them with [vector clocks](clock), and keeps each buffer's latest accesses in its [shadow]. Two
//! accesses race if they conflict and the second's clock does not cover the first, however far apart they ran.
//!
//! Ranks that are threads share one checker. Ranks that are processes each keep a copy, and apply the same events
//! in the same order from a shared [journal].

mod access;
mod checker;
mod clock;
mod event;
mod flag;
mod journal;
mod launch;
mod observer;
mod program;
mod report;
mod shadow;
mod signal;
#[cfg(test)]
mod tests;

pub use event::{Allocation, Atomic, Effect, Holder, Id, Kind};
pub use launch::{Actor, Footprint, Running};
pub use observer::{Mark, Observer, Supervisor};
pub use report::Race;

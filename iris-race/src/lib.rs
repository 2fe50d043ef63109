//! The race checker of the `reference` device.
//!
//! Each rank's [`Observer`] turns what its host, streams and programs do into events. The checker applies them to
//! vector clocks, and keeps each buffer's latest accesses in shadow memory. Two accesses race if they conflict and the
//! second one's clock does not cover the first, however far apart in time they ran.
//!
//! Ranks that are threads share one checker. Ranks that are processes each keep a copy, and apply the same events in
//! the same order from a shared journal.
//!
//! | Module, lowest first | Job |
//! |---|---|
//! | `clock`, `event` | vector clocks, and what the checker is told |
//! | `access` | accesses, and which pairs conflict |
//! | `report` | the text of a race |
//! | `packet` | who has read a packet, and so whether it may be overwritten |
//! | `signal`, `flag` | what atomic operations and waits pass from releases to acquires |
//! | `shadow` | the latest accesses to each buffer |
//! | `program`, `checker` | the state of one program, and of a whole world |
//! | `journal` | the file of events that processes share |
//! | `observer`, `launch` | how a rank, its launches and their programs post events |

mod access;
mod checker;
mod clock;
mod event;
mod flag;
mod journal;
mod launch;
mod observer;
mod packet;
mod program;
mod report;
mod shadow;
mod signal;
#[cfg(test)]
mod tests;

pub use event::{AccessKind, Allocation, Atomic, ClockOwner, Effect, Id};
pub use launch::{AtomicLanes, Footprint, LaunchObserver, ProgramObserver};
pub use observer::{Observer, Snapshot, Supervisor};
pub use report::Race;

//! Log lines, hooks, artifacts and the timeline.
//!
//! It knows a rank only as the [`Origin`](log::Origin) of a line or an event.

// The macros' paths start with `::iris`.
extern crate self as iris;

pub mod artifacts;
pub mod log;
mod options;
pub mod timeline;

pub use options::Options;

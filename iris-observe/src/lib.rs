//! Log lines, hooks, artifacts and the timeline.
//!
//! This crate knows a rank only as the [`Origin`](log::Origin) of a line or an event.
//!
//! | Module, lowest first | Job |
//! |---|---|
//! | [`log`] | levels, lines and their outputs, and each rank's history of calls |
//! | [`timeline`] | ranges and events, in the trace file and in the vendors' profilers |
//! | [`hooks`] | what a launch or another entry point reports to those two |
//! | [`kernel`] | lines and events from inside kernels |
//! | `options` | the settings, and how they take effect |
//! | [`artifacts`] | the compiler's stages of each kernel |

pub mod artifacts;
pub mod hooks;
pub mod kernel;
pub mod log;
mod options;
pub mod timeline;

pub use options::Options;

//! The diagnosis of long waits.
//!
//! Each rank publishes in the control block what it waits for, and [`WaitGraph::read`] collects that. Nobody reads the
//! graph until a wait is long. Then it answers every question:
//!
//! | When | Outcome | Who asks |
//! |---|---|---|
//! | a kernel holds up a rank | an error, if ranks wait in a cycle or for one that has left | [`HangMonitor`] |
//! | after a minute, or half the timeout | a warning that names the late ranks | [`HangMonitor`], or a host collective |
//! | after a timeout | a report of every rank, from its [`Statement`] | [`HangReport`] |

mod graph;
mod monitor;
mod report;
mod statement;

pub(crate) use graph::WaitGraph;
pub(crate) use monitor::{HangMonitor, watch_period};
pub(crate) use report::HangReport;
pub(crate) use statement::{Activity, Statement};

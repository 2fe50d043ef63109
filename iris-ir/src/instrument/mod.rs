//! How a running kernel tells the host things: log lines, and the timeline's remote operations and waits.
//!
//! A program appends a record, which is a site's number and raw values, to a ring in host memory. The host knows
//! what each site means. Appending is ordinary tile IR, so it works on every target with no help from a lowering.

mod probe;
mod record;
mod ring;

pub use probe::{Operation, Probe, Sample, insert_probes};
pub use record::{Field, Record, append, window};
pub use ring::{RING_BYTES, Reader, RingMemory};

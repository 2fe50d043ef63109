//! How a running kernel sends log lines and timeline events to the host.
//!
//! A program appends a record to a ring buffer in host memory. A record holds the number of the site that wrote it and
//! raw values, which only the host knows how to format. Appending is ordinary IR, so no lowering needs to support it.

mod probe;
mod record;
mod ring;

pub use probe::{Operation, Probe, Sample, insert_probes};
pub use record::{Field, Record, append, window};
pub use ring::{RING_BYTES, Reader, RingMemory};

//! Worlds that span hosts, under real mpirun. `scripts/test-multi-host` runs these, and makes the hosts of each.

mod collectives;
mod command;
mod communicator;
#[allow(dead_code, reason = "the tests of devices use the rest")]
#[path = "../devices/support.rs"]
mod devices;
mod failures;
mod job;
mod messages;
mod observe;
#[allow(dead_code, reason = "the tests of ranks use the rest")]
#[path = "../ranks/support.rs"]
mod support;
mod world;

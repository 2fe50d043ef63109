//! Software pipelining.

mod policy;

pub use policy::{Candidate, Policy, Schedule};

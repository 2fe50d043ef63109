//! How a compiler tells the pass which loops to pipeline, and how.

use crate::ir::{Dot, Slot};

/// Decides how to pipeline a loop on one target. `None` leaves the loop as it is.
pub type Policy<'a> = &'a dyn Fn(&Candidate) -> Option<Schedule>;

/// A loop that can be pipelined.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The tiles that each stage would hold.
    pub slots: Vec<Slot>,
    /// The products of one round, as they would be in the pipeline. Their values mean nothing to a policy.
    pub dots: Vec<Dot>,
    /// Whether the loop can take the producer form: it only reads memory, and each slot walks along one matrix.
    pub allows_producer: bool,
}

/// How to pipeline a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// How many stages are filled ahead of the current one. At least one.
    pub lead: u32,
    /// Whether to use the producer form. It is ignored unless the candidate allows it.
    pub has_producer: bool,
}

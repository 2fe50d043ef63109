//! What can go wrong between ranks, and the limits that the errors name.

use std::io;
use std::time::Duration;

use iris_base::{Failure, name_ranks};
use iris_ir::abi::MAX_RANKS;
use serde::{Deserialize, Serialize};

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// The most bytes that one rank may give to a host collective.
pub const MAX_PAYLOAD: usize = 8 << 20;

/// Each rank takes two mappings for every rank's heap, and Linux gives a process 65,530 by default.
pub(crate) const MAX_THREAD_RANKS: usize = 128;

/// Fails unless a host can have this many ranks.
pub(crate) fn check_size(requested: usize) -> Result<(), WorldError> {
    if (1..=MAX_RANKS).contains(&requested) { Ok(()) } else { Err(WorldError::Size { requested }) }
}

/// The ranks could not meet, or disagreed, or one of them was lost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum WorldError {
    /// A world was asked for with no ranks, or too many.
    #[error("a world has 1 to {MAX_RANKS} ranks, not {requested}")]
    Size {
        /// The number of ranks asked for.
        requested: usize,
    },
    /// A world of threads was asked for with more ranks than one process can hold.
    #[error(
        "at most {MAX_THREAD_RANKS} ranks can be threads of one process, not {requested}; start them as processes"
    )]
    TooManyThreads {
        /// The number of ranks asked for.
        requested: usize,
    },
    /// An integer is not one of this world's ranks.
    #[error("there is no rank {rank} in a world of {world_size}")]
    NoSuchRank {
        /// The integer.
        rank: usize,
        /// The number of ranks.
        world_size: usize,
    },
    /// A rank's memory was asked for, and it is on another host.
    #[error(
        "rank {rank} is on another host ({host}), and only the memory of `ctx.host_ranks()` can be reached"
    )]
    OnAnotherHost {
        /// The rank.
        rank: usize,
        /// The name of its host.
        host: String,
    },
    /// A launcher's variables make no sense.
    #[error("cannot join the ranks that {launcher} started: {problem}")]
    Launcher {
        /// The launcher's name.
        launcher: String,
        /// What is wrong, and what to do.
        problem: String,
    },
    /// Rank 0 turned this rank away, or gave up on the start.
    #[error("the ranks could not start: {reason}")]
    Start {
        /// Why.
        reason: String,
    },
    /// Some ranks did not arrive before the deadline.
    #[error(
        "{} did not reach {operation} within {} (IRIS_TIMEOUT sets the limit)",
        name_ranks(missing),
        humantime::format_duration(*timeout)
    )]
    Timeout {
        /// The ranks that did not arrive.
        missing: Vec<usize>,
        /// What the others were waiting in.
        operation: String,
        /// How long they waited.
        timeout: Duration,
    },
    /// A rank of another host did not answer before the deadline.
    #[error(
        "rank {rank} on host {host} did not answer rank {waiter} in {operation} within {}: a rank there is late, \
         dead or in another call, or the link is down (IRIS_TIMEOUT sets the limit)",
        humantime::format_duration(*timeout)
    )]
    Silent {
        /// The rank that did not answer.
        rank: usize,
        /// The name of its host.
        host: String,
        /// The rank that waited.
        waiter: usize,
        /// What it waited in.
        operation: String,
        /// How long it waited.
        timeout: Duration,
    },
    /// MPI refused a call, or a message between hosts went wrong.
    #[error("cannot use MPI: {cause}")]
    Mpi {
        /// What went wrong.
        cause: String,
    },
    /// Two ranks made different calls where all must make the same.
    #[error(
        "ranks disagree at collective call {sequence}: rank {} is in {}, but rank {} is in {}; \
         every rank must make the same calls in the same order{}",
        ranks[0], operations[0], ranks[1], operations[1], advice_on_shapes(operations)
    )]
    Mismatch {
        /// How many collective calls each had made, `init` and this one included.
        sequence: u64,
        /// The two ranks.
        ranks: [usize; 2],
        /// The call that each made.
        operations: [String; 2],
    },
    /// Two members of a group, on different hosts, made different calls.
    #[error(
        "ranks disagree: rank {} is in {}, but rank {} is in {}; \
         the members of a group must make the same calls in the same order",
        ranks[0], calls[0], ranks[1], calls[1]
    )]
    Disagreement {
        /// The two ranks.
        ranks: [usize; 2],
        /// The call that each made.
        calls: [String; 2],
    },
    /// Each of some ranks is in a collective call that the next has not made.
    #[error(
        "ranks disagree, and wait for each other: {}; they must make the same calls in the same order. A group whose \
         calls are to run beside the host's, or on another thread, needs a stream of its own",
        name_cycle(ranks, calls)
    )]
    Deadlock {
        /// Each waits for the next, and the last for the first.
        ranks: Vec<usize>,
        /// The call that each is in, for the first sixteen.
        calls: Vec<String>,
    },
    /// A list of ranks does not make a group.
    #[error("cannot make a group: {problem}")]
    Group {
        /// What is wrong.
        problem: String,
    },
    /// A constructor's closure made a collective call.
    #[error("a collective call cannot be made inside another; make it before the constructor")]
    Nested,
    /// A stream was asked for a barrier after its context had gone.
    #[error("this stream's context has been dropped, so it has no peers to wait for")]
    Closed,
    /// A rank's process ended without leaving the world.
    #[error("rank {rank} died: its process was killed, or crashed")]
    Died {
        /// The rank.
        rank: usize,
    },
    /// A rank panicked.
    #[error("rank {rank} panicked{}{message}", if message.is_empty() { "" } else { ": " })]
    Panicked {
        /// The rank.
        rank: usize,
        /// The panic's message, where it is known.
        message: String,
    },
    /// A rank dropped its context while another still waited for something.
    #[error(
        "rank {rank} left while rank {waiter} was waiting in {operation}; \
         every rank must make the same calls, and end with a barrier"
    )]
    Left {
        /// The rank that left.
        rank: usize,
        /// The rank that waited.
        waiter: usize,
        /// What it waited in.
        operation: String,
    },
    /// Another rank met an error that ends the world.
    #[error("rank {rank} failed: {}", headline(cause))]
    Failed {
        /// The rank.
        rank: usize,
        /// Its error's message. Only the first line is displayed: that rank logs the whole.
        cause: String,
    },
    /// A host value is too large to broadcast or gather.
    #[error(
        "rank {rank}'s value takes {bytes} bytes, and a host value may take {MAX_PAYLOAD}; \
         put larger data in a buffer"
    )]
    ValueTooLarge {
        /// The rank that gave the value.
        rank: usize,
        /// Its size, serialised.
        bytes: usize,
    },
    /// A host value could not be serialised, or read back.
    #[error("cannot pass a {type_name} between ranks: {cause}")]
    Value {
        /// The value's type.
        type_name: String,
        /// What the serialiser answered.
        cause: String,
    },
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What Iris was doing.
        action: String,
        /// What the system answered.
        cause: String,
    },
}

impl From<WorldError> for Failure {
    fn from(error: WorldError) -> Self {
        Self::new(error)
    }
}

impl WorldError {
    /// For `map_err`: a system call failed while Iris tried to do `action`.
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { action: action.into(), cause: cause.into().to_string() }
    }

    /// A [`Mismatch`](Self::Mismatch), from each side's rank and call in either order.
    pub(crate) fn mismatch(sequence: u64, mut sides: [(usize, String); 2]) -> Self {
        sides.sort();
        Self::Mismatch {
            sequence,
            ranks: sides.each_ref().map(|side| side.0),
            operations: sides.map(|side| side.1),
        }
    }

    pub(crate) fn left(rank: usize, waiter: usize, operation: impl ToString) -> Self {
        Self::Left { rank, waiter, operation: operation.to_string() }
    }

    /// The rank whose failure this reports, if it is one rank's.
    pub fn culprit(&self) -> Option<usize> {
        match self {
            Self::Died { rank }
            | Self::Panicked { rank, .. }
            | Self::Left { rank, .. }
            | Self::Failed { rank, .. } => Some(*rank),
            _ => None,
        }
    }

    /// Whether the message names the ranks that it is about, and so reads the same on every rank.
    pub(crate) fn names_its_ranks(&self) -> bool {
        use WorldError::*;
        let is_about_several = matches!(
            self,
            Timeout { .. } | Silent { .. } | Mismatch { .. } | Deadlock { .. } | Disagreement { .. }
        );
        is_about_several || matches!(self, Start { .. }) || self.culprit().is_some()
    }
}

/// Advice for two calls of one constructor that differ only in their shapes, or nothing.
fn advice_on_shapes(operations: &[String; 2]) -> &'static str {
    let [one, other] = operations.each_ref().map(|operation| operation.split_once(">(").map(|parts| parts.0));
    let is_allocation = one.is_some_and(|name| !name.starts_with("broadcast"));
    if is_allocation && one == other {
        ". For uneven data, allocate the largest shape and `slice` it"
    } else {
        ""
    }
}

fn name_cycle(ranks: &[usize], calls: &[String]) -> String {
    let waits = ranks.iter().zip(calls).zip(ranks.iter().cycle().skip(1));
    let waits = waits.map(|((rank, call), next)| format!("rank {rank} is in {call} and needs rank {next}"));
    waits.chain((ranks.len() > calls.len()).then(|| "and so on".into())).collect::<Vec<_>>().join(", ")
}

/// The first line of `message`. Every rank prints its error, so a long report would otherwise come once from each.
fn headline(message: &str) -> String {
    message.split_once('\n').map_or(message.into(), |(first, _)| format!("{first} (that rank has the rest)"))
}

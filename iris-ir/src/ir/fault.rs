//! Why a kernel can fault.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::LocationId;

/// One way in which one line of a kernel can fault.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FaultSite {
    /// What went wrong.
    pub cause: Cause,
    /// Where.
    pub location: LocationId,
}

/// What went wrong. Each cause comes with two `u64` details, which [`Cause::describe`] puts into words.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// An integer was divided by zero.
    DivisionByZero,
    /// The least value of a signed type was divided by -1.
    DivisionOverflow,
    /// Details: the index and the view's length.
    IndexOutOfRange,
    /// Like `IndexOutOfRange`, where the index is an `i64`.
    SignedIndexOutOfRange,
    /// Details: the end of the range asked for and the view's length.
    SliceOutOfRange,
    /// A tile has lanes on both sides of its view's start. Details: the number of lanes before the start.
    TileBeforeStart,
    /// Details: the rank and the world size.
    RankOutOfRange,
    /// The rank is in the world, but not on this host. The host reports this in place of `RankOutOfRange`.
    RankOnAnotherHost,
    /// Details: the slot and the number of slots.
    SignalOutOfRange,
    /// A transfer had more to write than its destination holds. Details: the live lanes of each.
    Overrun,
    /// A range had a step of zero.
    ZeroStep,
    /// A wait passed its deadline. Details: the bits last seen, and the bits they were compared with.
    Timeout,
    /// A loop that polls memory read nothing new until its deadline.
    Stalled,
    /// An assertion failed, or the function panicked on the reference device, with this message.
    Assertion(String),
    /// A fault that a library defines, with its own message.
    Described(Description),
    /// The operation of this name needs atomic updates, and the link to a peer's GPU lacks them. Details: that rank.
    LinkWithoutAtomics(&'static str),
    /// Like `Timeout`, for a wait whose details tell what was missing, such as the ranks that a barrier lacks.
    DescribedTimeout(Description),
    /// A wait that has no deadline was told to stop. Details: as for `Timeout`.
    WaitAborted,
}

/// A kind of fault that a library defines.
#[derive(Clone, Copy)]
pub struct Description {
    /// Identifies the kind in the IR and in the kernel cache, so each kind needs its own name.
    pub name: &'static str,
    /// Makes the message from the two details.
    pub describe: fn([u64; 2]) -> String,
}

// A function's address changes from run to run, so only the name counts.
impl PartialEq for Description {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Description {}

impl Hash for Description {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl Cause {
    /// The variants without a field, among which the parser looks for a name.
    pub(super) const FIELDLESS: [Self; 14] = [
        Self::DivisionByZero,
        Self::DivisionOverflow,
        Self::IndexOutOfRange,
        Self::SignedIndexOutOfRange,
        Self::SliceOutOfRange,
        Self::TileBeforeStart,
        Self::RankOutOfRange,
        Self::RankOnAnotherHost,
        Self::SignalOutOfRange,
        Self::Overrun,
        Self::ZeroStep,
        Self::Timeout,
        Self::Stalled,
        Self::WaitAborted,
    ];

    /// Whether a wait or a spin gave up, at its deadline or on an abort.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Timeout | Self::Stalled | Self::DescribedTimeout(_) | Self::WaitAborted)
    }

    /// Whether a wait with this cause has a deadline. If not, only an abort ends it early.
    pub fn has_deadline(&self) -> bool {
        *self != Self::WaitAborted
    }

    /// The cause in words.
    pub fn describe(&self, [first, second]: [u64; 2]) -> String {
        match self {
            Self::DivisionByZero => "division by zero".into(),
            Self::DivisionOverflow => "division of the type's least value by -1 overflows".into(),
            Self::IndexOutOfRange => format!("index {first} is out of range for a view of length {second}"),
            Self::SignedIndexOutOfRange => {
                format!("index {} is out of range for a view of length {second}", first.cast_signed())
            }
            Self::SliceOutOfRange => {
                format!("a slice ending at {first} does not fit a view of length {second}")
            }
            Self::TileBeforeStart => format!(
                "a tile starts at -{first}, before its view; start it at 0 or later, or use `indexed` with a mask"
            ),
            Self::RankOutOfRange => format!("rank {first} is out of range for a world of {second}"),
            Self::RankOnAnotherHost => format!(
                "rank {first} is on another host, and kernels reach only the ranks of their own; \
                 use `ctx.host_ranks()`, or a collective"
            ),
            Self::LinkWithoutAtomics(operation) => format!(
                "`{operation}` cannot update the memory of rank {first}: the link between the GPUs is not known to \
                 carry atomics, so an update could be lost. Pick GPUs that NVLink or xGMI joins (`iris info` shows the \
                 links), or use packets, a barrier, or flags that have one writer"
            ),
            Self::SignalOutOfRange => format!("signal slot {first} is out of range for {second} slots"),
            Self::Overrun => {
                format!("the source tile has {first} elements but the destination has room for {second}")
            }
            Self::ZeroStep => "a range has a step of zero".into(),
            Self::Timeout => format!(
                "a wait timed out: it compared with {second} and last saw {first} (IRIS_TIMEOUT sets the limit)"
            ),
            Self::Stalled => {
                "a loop timed out: the memory that it polls did not change (IRIS_TIMEOUT sets the limit)"
                    .into()
            }
            Self::DescribedTimeout(description) => format!(
                "a wait timed out: {} (IRIS_TIMEOUT sets the limit)",
                (description.describe)([first, second])
            ),
            Self::WaitAborted => {
                format!("a wait was told to stop: it compared with {second} and last saw {first}")
            }
            Self::Assertion(message) => message.clone(),
            Self::Described(description) => (description.describe)([first, second]),
        }
    }
}

//! What the checker is told. Events hold no address of any process, so that every rank can apply them.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::panic::Location;

use iris_ir::ir::{Ordering, Scope};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// A new buffer takes the place of whatever was in its range.
    Allocate {
        space: Space,
        range: Range<u64>,
        allocation: Allocation,
    },
    /// The application has a pointer into this buffer, through which it may write unseen.
    Expose {
        space: Space,
        offset: u64,
    },
    /// All that `from` has seen happens before what `to` does next.
    Order {
        from: Holder,
        to: Holder,
    },
    /// Nothing will name this mark again.
    Forget(Id),
    Begin {
        launch: Id,
        stream: Id,
        work: Work,
    },
    Step {
        launch: Id,
        program: u64,
        step: Step,
    },
    End {
        launch: Id,
    },
    /// One of this rank's programs has faulted.
    Fault {
        rank: usize,
    },
}

/// Names a stream, a launch or a mark.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    pub(super) rank: usize,
    pub(super) number: u64,
}

/// What has a clock, apart from programs and flags.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holder {
    /// All the threads of a rank's host.
    Host(usize),
    Stream(Id),
    Mark(Id),
    /// Where the hosts meet. Two are used in turn, since a rank can be one collective step ahead of another.
    Meeting {
        is_odd: bool,
    },
}

/// One rank's memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Space {
    pub rank: usize,
    /// Offsets are from the start of the heap if so, and otherwise addresses.
    pub is_heap: bool,
}

/// What a report says of a buffer.
#[derive(Serialize, Deserialize)]
pub struct Allocation {
    /// Its constructor: `zeros::<f32>(1024)`.
    pub(super) name: String,
    pub(super) element_bytes: u64,
    /// Set for a matrix.
    pub(super) cols: Option<u64>,
    /// Whether it has values that the checker did not see written.
    pub(super) is_written: bool,
    pub(super) site: Site,
}

impl Allocation {
    pub fn of<T>(name: impl fmt::Display, cols: Option<usize>, caller: &'static Location<'static>) -> Self {
        Self::new(name, cols, size_of::<T>(), caller)
    }

    pub fn new(
        name: impl fmt::Display,
        cols: Option<usize>,
        element_bytes: usize,
        caller: &'static Location<'static>,
    ) -> Self {
        let cols = cols.map(|cols| cols as u64);
        let (name, element_bytes) = (name.to_string(), element_bytes as u64);
        Self { name, element_bytes, cols, is_written: false, site: caller.into() }
    }

    pub fn written(self) -> Self {
        Self { is_written: true, ..self }
    }
}

/// What a stream does in one go.
#[derive(Serialize, Deserialize)]
pub enum Work {
    /// A copy to or from the host, or a fill.
    Copy,
    Kernel {
        name: Cow<'static, str>,
        grid: [u32; 3],
        site: Site,
        /// The name of each parameter that points into the heap, and its offset.
        views: Vec<(Cow<'static, str>, u64)>,
    },
}

/// What a program does.
#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    Access { space: Space, runs: Vec<Range<u64>>, kind: Kind, word: Word, site: Site },
    Fence(#[serde(with = "OrderingDef")] Ordering, #[serde(with = "ScopeDef")] Scope),
    Finish,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Read,
    Write,
    Atomic(Atomic),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Atomic {
    pub effect: Effect,
    #[serde(with = "OrderingDef")]
    pub ordering: Ordering,
    #[serde(with = "ScopeDef")]
    pub scope: Scope,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    Load,
    Store,
    Update,
    /// A compare-and-swap that found another value. It releases nothing, but with other timing it would have written.
    Miss,
}

/// What an atomic operation on a single element did to its value.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Word {
    Unknown,
    Changed {
        old: u64,
        new: u64,
    },
    /// A wait read the value that is this many versions old.
    Seen {
        age: usize,
    },
    /// A wait took this much from a signal.
    Took {
        count: u64,
    },
}

/// A line of source.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Site {
    line: u32,
    file: Cow<'static, str>,
}

impl From<&'static Location<'static>> for Site {
    fn from(location: &'static Location<'static>) -> Self {
        Self { line: location.line(), file: location.file().into() }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

impl Kind {
    pub(super) fn reads(self) -> bool {
        !matches!(self, Self::Write | Self::Atomic(Atomic { effect: Effect::Store, .. }))
    }

    pub(super) fn may_write(self) -> bool {
        !matches!(self, Self::Read | Self::Atomic(Atomic { effect: Effect::Load, .. }))
    }

    /// `None` unless it is atomic.
    pub(super) fn scope(self) -> Option<Scope> {
        match self {
            Self::Atomic(atomic) => Some(atomic.scope),
            _ => None,
        }
    }
}

pub(super) fn acquires(ordering: Ordering) -> bool {
    matches!(ordering, Ordering::Acquire | Ordering::AcqRel)
}

pub(super) fn releases(ordering: Ordering) -> bool {
    matches!(ordering, Ordering::Release | Ordering::AcqRel)
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Ordering")]
enum OrderingDef {
    Relaxed,
    Acquire,
    Release,
    AcqRel,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Scope")]
enum ScopeDef {
    Program,
    Device,
    System,
}

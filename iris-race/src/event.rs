//! The events that the checker applies. They hold no address of a heap, so every rank's process can apply them.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::panic::Location;

use iris_ir::ir::{Ordering, Scope};
use serde::{Deserialize, Serialize};

pub(super) type Caller = &'static Location<'static>;

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// A new buffer replaces whatever was in its range.
    Allocate { space: Space, range: Range<u64>, allocation: Allocation },
    /// The application has a pointer into this buffer, through which it may write unobserved.
    Expose { space: Space, offset: u64 },
    /// All that `from` has seen happens before what `to` does next.
    Order { from: ClockOwner, to: ClockOwner },
    /// No later event names this snapshot.
    Forget(Id),
    /// A stream starts a launch or a copy.
    Begin { launch: Id, stream: Id, work: Work },
    /// A program of a running launch acts.
    Action { launch: Id, program: u64, action: Action },
    /// All the programs of a launch have ended.
    End { launch: Id },
    /// One of this rank's programs has faulted.
    Fault { rank: usize },
}

/// Identifies a stream, a launch or a snapshot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    pub(super) rank: usize,
    pub(super) number: u64,
}

/// Something other than a program that has a vector clock.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ClockOwner {
    /// All the host threads of a rank.
    Host(usize),
    /// A stream.
    Stream(Id),
    /// A [`Snapshot`](crate::Snapshot).
    Snapshot(Id),
    /// A collective call of the ranks' hosts.
    Collective {
        /// Two clocks alternate, since a rank can be one call ahead of another.
        is_odd: bool,
    },
}

/// One rank's heap, or the rest of its memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Space {
    pub rank: usize,
    /// In the heap, offsets count from its start. Elsewhere they are addresses.
    pub is_heap: bool,
}

/// What a report says about a buffer.
#[derive(Serialize, Deserialize)]
pub struct Allocation {
    /// Its constructor, such as `zeros::<f32>(1024)`.
    pub(super) name: String,
    pub(super) element_bytes: u64,
    /// Set for a matrix.
    pub(super) cols: Option<u64>,
    /// Whether it may hold values that the checker did not see written.
    pub(super) is_written: bool,
    pub(super) site: SourceLine,
}

impl Allocation {
    /// As [`new`](Self::new), for elements of type `T`.
    pub fn of<T>(name: impl fmt::Display, cols: Option<usize>, caller: Caller) -> Self {
        Self::new(name, cols, size_of::<T>(), caller)
    }

    /// A buffer that nothing has written. `name` is its constructor, and `cols` is set for a matrix.
    pub fn new(name: impl fmt::Display, cols: Option<usize>, element_bytes: usize, caller: Caller) -> Self {
        let (name, cols) = (name.to_string(), cols.map(|cols| cols as u64));
        Self { name, element_bytes: element_bytes as u64, cols, is_written: false, site: caller.into() }
    }

    /// The same buffer, with every element already written.
    pub fn written(self) -> Self {
        Self { is_written: true, ..self }
    }
}

/// One operation on a stream.
#[derive(Serialize, Deserialize)]
pub(super) enum Work {
    /// A copy to or from the host, or a fill.
    Copy,
    /// A launch. `views` has the name and offset of each parameter that points into the heap.
    Kernel { name: Cow<'static, str>, grid: [u32; 3], site: SourceLine, views: Vec<(Cow<'static, str>, u64)> },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Action {
    Access(AccessEvent),
    Fence(Ordering, Scope),
    Finish,
}

#[derive(Serialize, Deserialize)]
pub(super) struct AccessEvent {
    pub space: Space,
    /// The ranges of bytes that the lanes touched.
    pub runs: Vec<Range<u64>>,
    pub kind: AccessKind,
    pub value: AtomicValue,
    pub site: SourceLine,
}

/// How memory is accessed.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum AccessKind {
    Read,
    Write,
    Atomic(Atomic),
}

impl AccessKind {
    pub(super) fn reads(self) -> bool {
        !matches!(self, Self::Write | Self::Atomic(Atomic { effect: Effect::Store | Effect::Send, .. }))
    }

    pub(super) fn may_write(self) -> bool {
        !matches!(self, Self::Read | Self::Atomic(Atomic { effect: Effect::Load | Effect::Receive, .. }))
    }

    /// `None` unless the access is atomic.
    pub(super) fn scope(self) -> Option<Scope> {
        if let Self::Atomic(atomic) = self { Some(atomic.scope) } else { None }
    }
}

/// An atomic operation.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Atomic {
    pub effect: Effect,
    pub ordering: Ordering,
    pub scope: Scope,
}

/// Whether an atomic operation reads, writes or does both.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Effect {
    Load,
    Store,
    Update,
    /// A failed compare-and-swap. It releases nothing, but conflicts as a write: with other timing it would be one.
    Miss,
    /// A store of packets.
    Send,
    /// The load that ends a wait for packets.
    Receive,
}

/// What an atomic operation did with the value of a single element.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) enum AtomicValue {
    /// The access is plain, or touches several elements.
    #[default]
    Unknown,
    /// The operation replaced the value.
    Changed { old: u64, new: u64 },
    /// A wait read the value that is `age` writes old.
    Seen { age: usize },
    /// A wait took `count` from a signal.
    Took { count: u64 },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SourceLine {
    line: u32,
    file: Cow<'static, str>,
}

impl From<Caller> for SourceLine {
    fn from(location: Caller) -> Self {
        Self { line: location.line(), file: location.file().into() }
    }
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

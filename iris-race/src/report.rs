//! The text that reports a race.

use std::fmt::{self, Write};
use std::sync::Arc;

use iris_ir::ir::Scope;

use super::access::Access;
use super::event::{AccessKind, Allocation, Atomic, Effect, Space, Work};

/// Two accesses to one element that nothing orders, or a read of an element that nothing has written.
///
/// The `reference` device finds it. Its message names the element, the accesses and what would order them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Race(String);

/// An atomic write and a read that saw it, whose orderings were too weak to synchronize them.
pub(super) struct WeakHandoff {
    pub write: Arc<Access>,
    pub read: Arc<Access>,
}

impl Race {
    pub(super) fn of_unwritten(element: Element<'_>, read: &Access) -> Self {
        Self(format!(
            "nothing has written {element}\n{}\nWrite it first, or make the buffer with `zeros`. If a peer is to \
             write it, wait for its signal or pass a barrier first",
            element.describe(read)
        ))
    }

    pub(super) fn of_unordered(
        at: Element,
        earlier: &Access,
        later: &Access,
        handoff: Option<&WeakHandoff>,
    ) -> Self {
        Self(format!("{}\n{}", at.race(earlier, later), remedy(earlier, later, handoff)))
    }

    /// `send` overwrites a packet, and nothing makes it come after the `wait` for the old one.
    pub(super) fn of_early_reuse(at: Element, wait: &Access, send: &Access) -> Self {
        Self(format!(
            "{}\nThe new packet could replace the old one before it is read. Send it only after a packet or a flag \
             that the reader has sent since its wait, or alternate between two slots",
            at.race(wait, send)
        ))
    }

    /// `wait` orders the two `accesses`, but `signal` could have ended the wait without ordering them.
    pub(super) fn of_wrong_signal(accesses: &str, wait: &Access, signal: &Access) -> Self {
        Self(format!(
            "{accesses}\nOnly the wait at {} orders the two, and it can take the signal that rank {}, {}, adds at {} in \
             place of the one that it needs. Give each sender its own slot, or wait for all that can come",
            wait.site,
            signal.rank(),
            program_of(signal),
            signal.site
        ))
    }
}

/// The element that a report is about.
pub(super) struct Element<'a> {
    pub space: Space,
    pub allocation: &'a Allocation,
    pub buffer_start: u64,
    pub offset: u64,
}

impl fmt::Display for Element<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let allocation = self.allocation;
        let index = (self.offset - self.buffer_start) / allocation.element_bytes;
        match allocation.cols {
            Some(cols) => write!(f, "element ({}, {})", index / cols, index % cols)?,
            None => write!(f, "element {index}")?,
        }
        write!(f, " of rank {}'s {}, made at {}", self.space.rank, allocation.name, allocation.site)
    }
}

impl Element<'_> {
    /// Describes two racing accesses, with the same text whichever ran first.
    pub fn race(&self, one: &Access, other: &Access) -> String {
        let mut both = [one, other];
        both.sort_by_key(|access| (!access.kind.may_write(), access.rank(), access.epoch.program));
        let [first, second] = both.map(|access| self.describe(access));
        format!("data race on {self}\n{first}\n{second}")
    }

    fn describe(&self, access: &Access) -> String {
        let verb = match access.kind {
            AccessKind::Read => "read",
            AccessKind::Write => "written",
            AccessKind::Atomic(Atomic { effect: Effect::Load, .. }) => "read atomically",
            AccessKind::Atomic(Atomic { effect: Effect::Store, .. }) => "written atomically",
            AccessKind::Atomic(Atomic { effect: Effect::Receive, .. }) => "read as a packet",
            AccessKind::Atomic(Atomic { effect: Effect::Send, .. }) => "written as a packet",
            AccessKind::Atomic(_) => "updated atomically",
        };
        let mut text = format!("  {verb} by rank {}", access.rank());
        let Work::Kernel { name, site, views, .. } = &*access.program.work else {
            return format!("{text}'s host at {}", access.site);
        };
        let _ = write!(text, ", {}, at {}\n    in `{name}`", program_of(access), access.site);
        // Name the kernel's views of this buffer that start closest before the element.
        let starts = views.iter().map(|(_, start)| *start);
        let nearest = starts.filter(|start| (self.buffer_start..=self.offset).contains(start)).max();
        let names = views.iter().filter(|(_, start)| self.space.is_heap && Some(*start) == nearest);
        for (position, (name, _)) in names.enumerate() {
            let _ = write!(text, " {} `{name}`", if position == 0 { "through" } else { "or" });
        }
        format!("{text}, launched at {site}")
    }
}

fn program_of(access: &Access) -> String {
    let Work::Kernel { grid, .. } = *access.program.work else { return "the host".into() };
    let (number, [width, height, depth]) = (access.epoch.program, grid.map(u64::from));
    match (height, depth) {
        (1, 1) => format!("program {number}"),
        (_, 1) => format!("program {:?}", (number % width, number / width)),
        _ => format!("program {:?}", (number % width, number / width % height, number / width / height)),
    }
}

/// Advice on how to order the two accesses. `earlier` is the one that ran first.
fn remedy(earlier: &Access, later: &Access, handoff: Option<&WeakHandoff>) -> String {
    let is_one_rank = earlier.rank() == later.rank();
    let (needed, parties) = if is_one_rank { (Scope::Device, "programs") } else { (Scope::System, "ranks") };
    if let (Some(one), Some(other)) = (earlier.kind.scope(), later.kind.scope()) {
        let narrow = if one == Scope::Program || other == Scope::System { one } else { other };
        return format!(
            "`Scope::{narrow:?}` does not reach between {parties}. Give both operations `Scope::{needed:?}`"
        );
    }
    if let Some(WeakHandoff { write, read }) = handoff
        && (write.epoch.launch, write.serial) > (earlier.epoch.launch, earlier.serial)
        && let (AccessKind::Atomic(writing), AccessKind::Atomic(reading)) = (write.kind, read.kind)
    {
        if writing.effect == Effect::Send {
            return format!(
                "A packet passes between them, from {} to {}, but a packet orders only its own data. Send this data \
                 in packets too, or follow it with a signal or a `Release` store. A small collective is packets, \
                 so follow it with `group.barrier()`",
                write.site, read.site
            );
        }
        return format!(
            "A flag passes between them but orders nothing: it is written `{:?}` at {}, and read `{:?}` at {}. Write \
             it with `Release` and read it with `Acquire`, or use fences at `Scope::{needed:?}`",
            writing.ordering, write.site, reading.ordering, read.site
        );
    }
    let by_host = [earlier, later].iter().any(|access| matches!(*access.program.work, Work::Copy));
    let is_one_launch = Arc::ptr_eq(&earlier.program.work, &later.program.work);
    let order = match (is_one_rank, by_host) {
        (false, true) => "put `ctx.barrier()` between them on every rank",
        (false, false) => {
            "signal after one and wait for that signal before the other, or put a barrier between the launches"
        }
        (true, true) => "synchronize the kernel's stream before the copy, or launch the kernel after it",
        (true, false) if is_one_launch => {
            "make them two launches, or pass a `Barrier` or a signal between them: programs run in any order"
        }
        (true, false) => {
            "record an event on one stream after its launch, and make the other stream wait for it"
        }
    };
    let apart = if earlier.kind.may_write() && later.kind.may_write() && !by_host {
        ". If both values are wanted, give each writer its own elements"
    } else {
        ""
    };
    format!("Nothing orders the two. To order them, {order}{apart}")
}

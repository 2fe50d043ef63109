//! The members of a group that are on this host, and the workspace through which their kernels meet.

use std::fmt;

use iris::Result;
use iris::deadlock::CallCounter;
use iris::kernel::{Argument, Binding, Queue};
use iris::log::{Origin, Source, line};
use iris::prelude::*;

use super::call::Call;
use super::channel::{awaited_barrier, workspace_bytes};
use super::members::TABLE_WORDS;
use super::tuning::Tuning;
use super::{Members, Protocol};

/// Its methods launch the collectives' kernels, on buffers that have been checked.
pub(super) struct Local {
    pub size: usize,
    pub index: usize,
    pub stream: Stream,
    pub workspace: Buffer<u128>,
    /// Kernels touch only those parts of it that a member has posted as its buffers, during that member's call.
    pub heap: Buffer<u128>,
    pub tuning: Tuning,
    pub protocol: Option<Protocol>,
    pub calls: CallCounter,
}

impl Local {
    /// The bytes of workspace that `size` members need.
    pub fn bytes(size: usize, tuning: Tuning) -> usize {
        workspace_bytes(size, tuning.channels, tuning.capacity)
    }

    /// `ranks` has this rank, and `workspace` is zeroed.
    pub fn new(ctx: &Context, ranks: &[Rank], workspace: Buffer<u128>, tuning: Tuning) -> Result<Self> {
        let size = ranks.len();
        let mut table = vec![0; size * TABLE_WORDS / 2];
        let rows = table.iter_mut().step_by(TABLE_WORDS / 2);
        rows.zip(ranks).for_each(|(row, rank)| *row = rank.index() as u128);
        workspace.slice(..table.len())?.copy_from_slice(&table)?;

        let readable = (!ctx.device().is_gpu()).then(|| workspace.slice(..)).transpose()?;
        let uncounted = move |member| {
            // SAFETY: it is the workspace, and on these devices the host's own memory.
            unsafe { awaited_barrier(readable.as_ref()?.as_ptr().cast(), size, tuning.capacity, member) }
        };
        Ok(Self {
            size,
            index: ranks.iter().position(|rank| *rank == ctx.rank()).expect("this rank is a member"),
            stream: ctx.default_stream().clone(),
            // SAFETY: as the field says, only live buffers are reached through it.
            heap: unsafe { workspace.whole_heap() },
            workspace,
            tuning,
            protocol: None,
            calls: ctx.call_counter(ranks, Call::describe, uncounted)?,
        })
    }

    /// Whether `bytes` for each of `peers` are to go through the workspace in one round, wherever they are. All members
    /// decide alike.
    #[inline]
    pub fn is_small(&self, bytes: usize, peers: usize) -> bool {
        self.protocol != Some(Protocol::Direct) && self.tuning.is_small(bytes, peers)
    }

    /// Whether peers may read this member's symmetric buffers where they are, if each of them takes `bytes`.
    #[inline]
    pub fn may_go_directly(&self, bytes: usize, peers: usize) -> bool {
        self.protocol != Some(Protocol::Staged) && !self.is_small(bytes, peers)
    }

    #[inline]
    pub fn log_choice(&self, operation: &str, bytes: usize, is_direct: bool) {
        line!(DEBUG, self, Collective, "{operation} of {bytes} bytes: {}", way(is_direct));
    }
}

pub(super) fn way(is_direct: bool) -> &'static str {
    if is_direct { "direct" } else { "through the workspace" }
}

// SAFETY: it binds for this queue, and keeps nothing.
unsafe impl Argument<Members> for &Local {
    #[inline]
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<Members> {
        let Tuning { collective_programs: max_programs, capacity, grain, .. } = self.tuning;
        let workspace = (&self.workspace).bind(queue, binding)?;
        Ok(Members { workspace, size: self.size, index: self.index, max_programs, capacity, grain })
    }
}

impl fmt::Debug for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "member {} of {}", self.index, self.size)
    }
}

impl Source for Local {
    #[inline]
    fn origin(&self) -> Origin {
        self.stream.origin()
    }
}

//! The members of a group that are on this host, and the workspace through which their kernels communicate.

use std::fmt;

use iris::Result;
use iris::deadlock::CallCounter;
use iris::kernel::{Argument, Binding, Queue};
use iris::log::line;
use iris::prelude::*;

use super::call::{CallWord, IS_SMALL};
use super::channel::awaited_barrier;
use super::members::HAS_LINKS;
use super::packets::PacketSlots;
use super::tuning::Tuning;
use super::workspace::Layout;
use super::{Members, Protocol};

/// The members on this host, as a group of their own. Its methods launch the collectives' kernels, and expect arguments
/// that have been checked.
pub(crate) struct LocalGroup {
    pub size: usize,
    pub index: usize,
    pub stream: Stream,
    pub workspace: Buffer<u128>,
    /// The whole heap. A kernel accesses only the buffers whose offsets the members send it during a call.
    pub heap: Buffer<u128>,
    pub tuning: Tuning,
    layout: Layout,
    pub protocol: Option<Protocol>,
    /// Lets the world detect a deadlock that involves this group's calls.
    pub calls: CallCounter,
}

impl LocalGroup {
    /// `ranks` includes this rank, and `workspace` is zeroed.
    pub fn new(ctx: &Context, ranks: &[Rank], workspace: Buffer<u128>, tuning: Tuning) -> Result<Self> {
        let size = ranks.len();
        let pack = |pair: &[Rank]| pair.iter().rfold(0, |word, rank| word << 64 | rank.index() as u128);
        let table: Vec<_> = ranks.chunks(2).map(pack).collect();
        workspace.slice(..table.len())?.copy_from_slice(&table)?;

        // No host counts `Members::barrier`, so the deadlock detector looks for it in the workspace.
        let readable = (!ctx.device().is_gpu()).then(|| workspace.slice(..)).transpose()?;
        let uncounted = move |member| {
            // SAFETY: `readable` is the workspace, which on these devices is host memory.
            unsafe { awaited_barrier(readable.as_ref()?.as_ptr().cast(), size, member) }
        };
        Ok(Self {
            size,
            index: ranks.iter().position(|rank| *rank == ctx.rank()).expect("this rank is a member"),
            stream: ctx.default_stream().clone(),
            // SAFETY: kernels reach only live buffers through it, as the field's comment says.
            heap: unsafe { workspace.whole_heap() },
            workspace,
            tuning,
            layout: Layout::new(size, &tuning),
            protocol: None,
            calls: ctx.call_counter(ranks, |word| CallWord(word).to_string(), uncounted)?,
        })
    }

    /// The memory of the staged data. Between an `agree` and the group's next barrier no peer writes it, so this member's
    /// kernels may use it for anything.
    pub fn scratch(&self) -> Result<Buffer<u128>> {
        self.workspace.slice(self.layout.data / 2..self.layout.end / 2)
    }

    pub(super) fn packet_slots(&self) -> PacketSlots {
        PacketSlots { start: self.layout.packets, capacity: self.tuning.packet_capacity }
    }

    /// Whether a call with no root sends its `bytes` for each peer as packets.
    #[inline]
    pub fn sends_packets(&self, bytes: usize) -> bool {
        self.tuning.fits_packets(bytes) && self.protocol != Some(Protocol::Direct)
    }

    /// Notes in `call` whether its `bytes` for each peer are small, on the devices where that picks the kernel.
    #[inline]
    pub(super) fn sized(&self, call: CallWord, bytes: usize) -> CallWord {
        call.with_flag(IS_SMALL, self.tuning.hardware.has_links() && self.is_small(bytes, self.size - 1))
    }

    /// Whether `bytes` for each of `peers` go through the workspace in one round. The answer does not depend on where
    /// the buffers are, so it is the same on all members.
    #[inline]
    pub fn is_small(&self, bytes: usize, peers: usize) -> bool {
        self.protocol != Some(Protocol::Direct) && self.tuning.is_small(bytes, peers)
    }

    /// Whether each of `peers` is to access its `bytes` directly in this member's buffers. Logs the choice.
    #[inline]
    pub fn chooses_direct(&self, operation: &str, is_symmetric: bool, bytes: usize, peers: usize) -> bool {
        let is_direct =
            is_symmetric && self.protocol != Some(Protocol::Staged) && !self.is_small(bytes, peers);
        line!(DEBUG, self.stream, Collective, "{operation} of {bytes} bytes: {}", protocol_name(is_direct));
        is_direct
    }
}

pub(super) fn protocol_name(is_direct: bool) -> &'static str {
    if is_direct { "direct" } else { "through the workspace" }
}

// SAFETY: every view is bound for the given queue, and neither a view nor the binding is kept.
unsafe impl Argument<Members> for &LocalGroup {
    #[inline]
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<Members> {
        let Tuning { collective_programs: max_programs, capacity, grain, .. } = self.tuning;
        let workspace = (&self.workspace).bind(queue, binding)?;
        let (size, index, data_start) = (self.size, self.index, self.layout.data);
        let tuning = grain | if self.tuning.hardware.has_links() { HAS_LINKS } else { 0 };
        Ok(Members { workspace, size, index, max_programs, data_start, capacity, tuning })
    }
}

impl fmt::Debug for LocalGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "member {} of {}", self.index, self.size)
    }
}

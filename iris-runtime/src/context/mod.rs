//! A rank's handle on its world, its device and its heap.

mod log;
mod start;
mod values;
mod watched;

use std::collections::HashMap;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use iris_device::DeviceKind;
use iris_lang::lang::Rank;
use iris_macros::entry;
use iris_observe::log::{History, Origin, Source};
use iris_world::{Operation, World, WorldError};
use parking_lot::Mutex;

#[cfg(feature = "mpi")]
pub use start::init_with_communicator;
pub use start::{init, init_with};

use crate::error::Result;
use crate::heap::{Heap, HeapUsage};
use crate::settings::Settings;
use crate::staging::Pool;
use crate::stream::{Queue, Sealed, Stream};

/// One rank of a world, with its device and its symmetric heap.
///
/// Allocations, barriers, broadcasts and gathers are *collective*: every rank makes the same ones in the same
/// order, or all get an error that shows the difference. After such an error, a kernel's fault or the loss of a
/// rank, every launch and every call that waits returns that first cause.
///
/// Dropping the context leaves the world. End with a [`barrier`](Self::barrier), so that no peer still needs this
/// rank. If a kernel has failed and no call has returned that, the process exits with 1 in place of 0.
pub struct Context {
    /// `drop` frees it by hand, so that a user's crate does not compile the drop code of every field.
    state: ManuallyDrop<Box<ContextState>>,
}

struct ContextState {
    /// It comes first, so that it leaves the world and finishes the device's work before the heap is dropped.
    world: World,
    heap: Arc<Heap>,
    stream: Stream,
    host_ranks: Vec<Rank>,
    settings: Settings,
    staging: Arc<Pool>,
    choices: Choices,
}

/// What the autotuner has chosen, by the numbers of the candidates' kernels and by the key.
type Choices = Mutex<HashMap<[Vec<usize>; 2], usize>>;

impl Drop for Context {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: nothing uses the state after this.
        unsafe { ManuallyDrop::drop(&mut self.state) }
    }
}

impl Context {
    #[inline]
    pub(crate) fn world(&self) -> &World {
        &self.state.world
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.state.heap
    }

    pub(crate) fn staging(&self) -> &Arc<Pool> {
        &self.state.staging
    }

    pub(crate) fn choices(&self) -> &Choices {
        &self.state.choices
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        Rank::new(self.world().rank())
    }

    /// The number of ranks.
    #[inline]
    pub fn world_size(&self) -> usize {
        self.world().size()
    }

    /// The rank after this one, in a ring.
    pub fn next_rank(&self) -> Rank {
        Rank::new((self.world().rank() + 1) % self.world_size())
    }

    /// The rank before this one, in a ring.
    pub fn previous_rank(&self) -> Rank {
        Rank::new((self.world().rank() + self.world_size() - 1) % self.world_size())
    }

    /// Every rank, this one included, in order.
    pub fn ranks(&self) -> impl DoubleEndedIterator<Item = Rank> + ExactSizeIterator + Clone + use<> {
        (0..self.world_size()).map(Rank::new)
    }

    /// The rank with this number, if the world has one.
    pub fn rank_at(&self, index: usize) -> Result<Rank> {
        match self.world_size() {
            world_size if index < world_size => Ok(Rank::new(index)),
            world_size => Err(WorldError::NoSuchRank { rank: index, world_size }.into()),
        }
    }

    /// The number of hosts that the world's ranks are on.
    pub fn host_count(&self) -> usize {
        self.world().hosts().count()
    }

    /// The number of this rank's host. Hosts are in the order of their lowest ranks.
    pub fn host_index(&self) -> usize {
        self.world().hosts().host_of(self.world().rank())
    }

    /// The number of `rank`'s host, if the world has that rank.
    pub fn host_of(&self, rank: Rank) -> Result<usize> {
        Ok(self.world().hosts().host_of(self.rank_at(rank.index())?.index()))
    }

    /// The ranks of this host, whose memory this rank's kernels can reach. They ascend, but may have gaps.
    pub fn host_ranks(&self) -> &[Rank] {
        &self.state.host_ranks
    }

    /// What this context was started with.
    pub fn settings(&self) -> &Settings {
        &self.state.settings
    }

    /// What runs this rank's kernels.
    pub fn device(&self) -> DeviceKind {
        self.state.stream.device.kind()
    }

    /// How much of the heap is taken.
    pub fn heap_usage(&self) -> HeapUsage {
        self.heap().usage()
    }

    /// The stream of launches on the context itself, and of copies to and from the host.
    #[inline]
    pub fn default_stream(&self) -> &Stream {
        &self.state.stream
    }

    /// Another stream, whose launches run beside those of the others.
    pub fn new_stream(&self) -> Result<Stream> {
        self.world().check()?;
        self.state.stream.sibling()
    }

    /// Waits for all that this rank has queued, on every stream.
    #[entry(module = Device)]
    pub fn synchronize(&self) -> Result<()> {
        self.finish_queued_work()?;
        Ok(self.world().check()?)
    }

    /// Waits until every rank has come here and finished all that it had queued. What any rank wrote before the
    /// barrier, every rank can read after it.
    #[entry(module = Collective)]
    pub fn barrier(&self) -> Result<()> {
        self.finish_queued_work()?;
        Ok(self.world().begin_collective()?.barrier(Operation::new("barrier"))?)
    }

    /// Where each rank was, its last calls and the likely culprit, if the world has ended by a timeout. The first rank
    /// to time out logs the same at ERROR.
    pub fn hang_report(&self) -> Option<String> {
        self.world().hang_report()
    }

    fn finish_queued_work(&self) -> Result<()> {
        self.state.stream.device.synchronize().map_err(|error| self.world().fail(error).into())
    }
}

impl Sealed for Context {}

impl Queue for Context {
    #[inline]
    fn as_stream(&self) -> &Stream {
        &self.state.stream
    }
}

impl Source for Context {
    #[inline]
    fn origin(&self) -> Origin {
        self.world().origin()
    }

    #[inline]
    fn history(&self) -> Option<&History> {
        self.state.stream.history()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("rank", &self.world().rank())
            .field("world_size", &self.world_size())
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}

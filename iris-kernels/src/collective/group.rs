//! A set of ranks, with the workspace through which its collectives run.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use iris::Result;
use iris::kernel::{Argument, Binding, Queue};
use iris::log::{Origin, Source, entry};
use iris::prelude::*;

use super::Members;
use super::arguments::refusal;
use super::lists::check_lists;
use super::local::Local;
use super::multi_host::{Across, Spread};
use super::tuning::Tuning;

/// Makes [`Group`]s. Each call allocates in the symmetric heap, so every rank of the world makes it.
pub trait Groups: Queue {
    /// A group of all ranks, in their order.
    fn world_group(&self) -> Result<Group>;

    /// A group of the ranks of this host, in their order. Kernels and fused products take no group that spans hosts.
    fn host_group(&self) -> Result<Group>;

    /// A group of `ranks`, in that order, or `None` if this rank is not among them.
    ///
    /// All members must give the same list. Other ranks may give any, so one call can make several disjoint groups.
    fn group(&self, ranks: &[Rank]) -> Result<Option<Group>>;
}

/// Ranks that make collective calls together: NCCL's communicator. [`Groups`] makes one.
///
/// All members make the same calls in the same order. A call is queued on the group's [`stream`](Self::stream), like
/// a launch. It allocates nothing, has no host barrier, and may follow another at once. If members
/// disagree, the next call that waits returns an error with both sides.
///
/// If the members are on several hosts, a call instead returns once this rank's messages have been sent and received.
///
/// `src` and `dst` are each a contiguous [`Buffer`] or a [`ForeignBuffer`](iris::ForeignBuffer), and need not be the
/// same ones on every rank. A group belongs to one thread at a time.
pub struct Group {
    ranks: Vec<Rank>,
    index: usize,
    pub(super) local: Local,
    /// If some members are on other hosts.
    pub(super) across: Option<Box<Across>>,
    one_thread: PhantomData<Cell<()>>,
}

/// How data gets from one member of a host to another. [`Group::set_protocol`] forces one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// Peers read and write symmetric buffers where they are, between two rounds of signals.
    Direct,
    /// Each round carries a chunk through the group's workspace.
    Staged,
}

impl Groups for Context {
    #[track_caller]
    fn world_group(&self) -> Result<Group> {
        Ok(self.group(&self.ranks().collect::<Vec<_>>())?.expect("every rank is in the world"))
    }

    #[track_caller]
    fn host_group(&self) -> Result<Group> {
        Ok(self.group(self.host_ranks())?.expect("every rank is on its own host"))
    }

    #[entry(module = Collective)]
    fn group(&self, ranks: &[Rank]) -> Result<Option<Group>> {
        check_lists(self, ranks)?;
        let programs =
            self.all_gather_named("group", Tuning::programs_at_once(self)?)?.into_iter().min().unwrap_or(1);
        let index = ranks.iter().position(|rank| *rank == self.rank());
        let own = [self.rank()];
        let spread = Spread::of(self, if index.is_some() { ranks } else { &own })?;
        let neighbours = spread.neighbours();
        let tuning = Tuning::new(self.device(), neighbours.len(), programs);

        // Every rank allocates what the neediest does.
        let needs =
            self.all_gather_named("group", [Local::bytes(neighbours.len(), tuning), spread.staging_bytes()])?;
        let [bytes, staging] = [0, 1].map(|which| needs.iter().map(|need| need[which]).max().unwrap_or(0));
        let workspace = self.zeros::<u128>(bytes / size_of::<u128>())?.into_scratch();
        let staging = (staging > 0).then(|| self.empty::<u128>(staging / size_of::<u128>())).transpose()?;
        let staging = staging.map(Buffer::into_scratch);
        let network = self.network();
        let Some(index) = index else { return Ok(None) };

        iris::log::line!(
            DEBUG,
            self,
            Collective,
            "group of {ranks:?}: {bytes} bytes of workspace, {tuning:?}"
        );
        let local = Local::new(self, &neighbours, workspace, tuning)?;
        let across = match network.zip(staging).filter(|_| spread.spans_hosts()) {
            Some((network, staging)) => Some(Box::new(Across::new(self, spread, network, staging)?)),
            None => None,
        };
        Ok(Some(Group { ranks: ranks.to_vec(), index, local, across, one_thread: PhantomData }))
    }
}

impl Group {
    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// This rank's place among the members, which is also that of its block in a gather or a scatter.
    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    /// The members, in order.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// The largest grid on which [`Members::barrier`] works. It is the same on every member.
    pub fn max_programs(&self) -> usize {
        self.local.tuning.channels
    }

    /// The stream on which calls are queued: at first, the context's default one.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.local.stream
    }

    /// Queues later calls on `stream`, which first waits for what is on the present one.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        if stream.origin() != self.local.stream.origin() {
            return Err(refusal("set_stream", format_args!("the stream belongs to another context")));
        }
        stream.wait(&self.local.stream.record()?)?;
        self.local.stream = stream.clone();
        self.local.calls.set_stream(stream);
        Ok(())
    }

    /// Makes later calls use `protocol` wherever they can, or with `None` choose one by size. All members must set the
    /// same. Foreign buffers, an `all_to_all` in place and every [`Algorithm`](super::Algorithm) but `TwoShot` are
    /// always staged.
    pub fn set_protocol(&mut self, protocol: Option<Protocol>) {
        self.local.protocol = protocol;
    }

    /// The members as XLA's annotations write them: `{{0,2}}`.
    pub(crate) fn replica_groups(&self) -> impl fmt::Debug {
        let ranks: Vec<_> = self.ranks.iter().map(Rank::to_string).collect();
        fmt::from_fn(move |f| write!(f, "{{{{{}}}}}", ranks.join(",")))
    }

    /// Tells it from this rank's other groups. It is the same on every member.
    pub(crate) fn id(&self) -> u64 {
        self.local.workspace.heap_offset()
    }

    /// The whole heap, through which a kernel reaches the buffers whose offsets the members have told it.
    pub(crate) fn heap(&self) -> &Buffer<u128> {
        &self.local.heap
    }

    /// Refuses `operation` if the members are on several hosts.
    #[inline]
    pub(crate) fn require_one_host(&self, operation: &'static str) -> Result<()> {
        let Some(across) = &self.across else { return Ok(()) };
        Err(refusal(
            operation,
            format_args!(
                "the group spans {} hosts, and a kernel reaches only the ranks of its own; use `ctx.host_group()`",
                across.hosts()
            ),
        ))
    }

    /// The place of `rank`, which the caller knows as its `role`.
    #[inline]
    pub(super) fn place_of(&self, operation: &'static str, role: &str, rank: Rank) -> Result<usize> {
        let place = self.ranks.iter().position(|member| *member == rank);
        place.ok_or_else(|| refusal(operation, format_args!("the {role}, rank {rank}, is not in {self:?}")))
    }
}

// SAFETY: it binds for this queue, and keeps nothing.
unsafe impl Argument<Members> for &Group {
    #[inline]
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<Members> {
        self.require_one_host("pass a group to a kernel")?;
        let members = (&self.local).bind(queue, binding)?;
        // Two kernels that ran at once would take each other's rounds.
        if queue.as_stream() != self.stream() {
            return Err(refusal(
                "pass a group to a kernel",
                format_args!(
                    "the launch is on another stream than {self:?}'s; launch on `group.stream()`, move the group with \
                     `set_stream`, or make a group for each stream"
                ),
            ));
        }
        Ok(Members { max_programs: self.max_programs(), ..members })
    }
}

impl Source for Group {
    #[inline]
    fn origin(&self) -> Origin {
        self.local.stream.origin()
    }

    #[inline]
    fn history(&self) -> Option<&iris::log::__private::History> {
        self.local.stream.history()
    }
}

/// `Group[0, 2]`
impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Group")?;
        f.debug_list().entries(self.ranks.iter().map(|rank| rank.index())).finish()
    }
}

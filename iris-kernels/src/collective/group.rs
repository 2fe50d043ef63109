//! A set of ranks, with the workspace through which its collectives run.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use iris::Result;
use iris::kernel::{Argument, Binding, Queue};
use iris::log::{History, Origin, Source, entry, line};
use iris::prelude::*;

use super::Members;
use super::lists::check_lists;
use super::local::LocalGroup;
use super::multi_host::{MultiHost, Topology};
use super::tuning::Tuning;
use super::workspace::Layout;
use crate::error::{bad_arguments, bail, ensure};

/// Makes [`Group`]s. Each method allocates in the symmetric heap, so every rank of the world must call it.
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
/// a launch. It allocates nothing, has no host barrier, and may follow another at once. If two members
/// disagree, the next call that waits returns an error that shows what each of them called.
///
/// If the members are on several hosts, a call instead returns once this rank's messages have been sent and received.
///
/// `src` and `dst` are each a contiguous [`Buffer`] or a [`ForeignBuffer`](iris::ForeignBuffer), and need not be the
/// same ones on every rank. A group belongs to one thread at a time.
pub struct Group {
    ranks: Vec<Rank>,
    index: usize,
    pub(crate) local: LocalGroup,
    /// Present if some members are on other hosts.
    pub(super) multi_host: Option<Box<MultiHost>>,
    not_sync: PhantomData<Cell<()>>,
}

/// How data gets from one member of a host to another. [`Group::set_protocol`] forces one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// Peers read and write symmetric buffers where they are, between two rounds of signals.
    Direct,
    /// Each round carries a chunk through the group's workspace. Between GPUs, small data carries its own flags.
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
        let programs = self.all_gather_named("group", Tuning::programs_at_once(self)?)?;
        let index = ranks.iter().position(|rank| *rank == self.rank());
        // A rank that is no member still takes part in the allocations, as a group of one.
        let alone = [self.rank()];
        let topology = Topology::of(self, if index.is_some() { ranks } else { &alone })?;
        let local_ranks = topology.local_ranks();
        let tuning = Tuning::new(self.device(), local_ranks.len(), programs.into_iter().min().unwrap_or(1));

        // Allocations are symmetric, so every rank allocates the most that any rank needs.
        let needs =
            [Layout::new(local_ranks.len(), &tuning).end * size_of::<u64>(), topology.staging_bytes()];
        let needs = self.all_gather_named("group", needs)?;
        let [bytes, staging] = [0, 1].map(|which| needs.iter().map(|need| need[which]).max().unwrap_or(0));
        let workspace = self.zeros::<u128>(bytes / size_of::<u128>())?.into_scratch();
        let staging = (staging > 0).then(|| self.empty::<u128>(staging / size_of::<u128>())).transpose()?;
        let network = self.network();
        let Some(index) = index else { return Ok(None) };

        line!(DEBUG, self, Collective, "group of {ranks:?}: {bytes} bytes of workspace, {tuning:?}");
        let (local, mut multi_host) = (LocalGroup::new(self, &local_ranks, workspace, tuning)?, None);
        if let Some((network, staging)) = network.zip(staging).filter(|_| topology.hosts.len() > 1) {
            let (staging, second_stream) = (staging.into_scratch(), self.new_stream()?);
            multi_host = Some(Box::new(MultiHost { topology, network, staging, second_stream }));
        }
        Ok(Some(Group { ranks: ranks.to_vec(), index, local, multi_host, not_sync: PhantomData }))
    }
}

impl Group {
    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// This rank's index among the members, which is also the index of its block in a gather or a scatter.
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

    /// Queues later calls on `stream`, which first waits for the work on the current stream.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        ensure!(stream.origin() == self.origin(), "set_stream", "the stream belongs to another context");
        stream.wait(&self.local.stream.record()?)?;
        self.local.stream = stream.clone();
        self.local.calls.set_stream(stream);
        Ok(())
    }

    /// Makes later calls use `protocol` wherever they can. With `None` they choose by size. All members must set the
    /// same protocol. Foreign buffers, an `all_to_all` in place and every [`Algorithm`](super::Algorithm) but `TwoShot`
    /// are always staged.
    pub fn set_protocol(&mut self, protocol: Option<Protocol>) {
        self.local.protocol = protocol;
    }

    /// The members as XLA's annotations write them: `{{0,2}}`.
    pub(crate) fn replica_groups(&self) -> impl fmt::Debug {
        let ranks: Vec<_> = self.ranks.iter().map(Rank::to_string).collect();
        fmt::from_fn(move |f| write!(f, "{{{{{}}}}}", ranks.join(",")))
    }

    /// Refuses `operation` if the members are on several hosts.
    #[inline]
    pub(crate) fn require_one_host(&self, operation: &'static str) -> Result<()> {
        let Some(hosts) = self.multi_host.as_ref().map(|it| it.topology.hosts.len()) else { return Ok(()) };
        bail!(
            operation,
            "the group spans {hosts} hosts, and a kernel reaches only the ranks of its own; use `ctx.host_group()`"
        )
    }

    /// The index of the member `rank`. If it is no member, the error calls it by its `role`.
    #[inline]
    pub(super) fn index_of(&self, operation: &'static str, role: &str, rank: Rank) -> Result<usize> {
        let index = self.ranks.iter().position(|member| *member == rank);
        index.ok_or_else(|| {
            bad_arguments(operation, format_args!("the {role}, rank {rank}, is not in {self:?}"))
        })
    }
}

// SAFETY: every view is bound for the given queue, and neither a view nor the binding is kept.
unsafe impl Argument<Members> for &Group {
    #[inline]
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<Members> {
        self.require_one_host("pass a group to a kernel")?;
        let members = (&self.local).bind(queue, binding)?;
        // Two kernels that ran at once would receive each other's posts.
        ensure!(
            queue.as_stream() == self.stream(),
            "pass a group to a kernel",
            "the launch is on another stream than {self:?}'s; launch on `group.stream()`, move the group with \
             `set_stream`, or make a group for each stream"
        );
        Ok(Members { max_programs: self.max_programs(), ..members })
    }
}

impl Source for Group {
    #[inline]
    fn origin(&self) -> Origin {
        self.local.stream.origin()
    }

    #[inline]
    fn history(&self) -> Option<&History> {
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

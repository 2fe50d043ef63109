//! A rank's handle on its world, its device and its heap.

use std::any::type_name;
use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::device::{Device, DeviceKind, DeviceOptions, Sharing};
use crate::heap::{Heap, HeapUsage};
use crate::kernel::{Launch, Queue};
use crate::lang::Rank;
use crate::log::{self, History, Origin, Source, entry};
use crate::race::Observer;
use crate::tune::Choices;
use crate::world::{self, Operation, Seat, Turn, World};
use crate::{Result, Settings, Stream, WorldError, encoding};

/// Joins the world that this process's launcher started, with the settings of the environment.
///
/// The launcher may be `iris run`, torchrun, mpirun, srun, Flux, PALS or any that speaks PMIx. With none, the world has
/// one rank. It returns when every rank has called it and mapped the heaps of its host.
///
/// Ranks on several hosts need the cargo feature `mpi`, and mpirun or srun. Unless the application has initialised MPI,
/// this does, and finalises it when the process exits.
pub fn init() -> Result<Context> {
    init_with(Settings::from_env()?)
}

/// As [`init`], with `settings` in place of the environment's.
pub fn init_with(settings: Settings) -> Result<Context> {
    let launch = world::Launch::detect()?;
    if let world::Launch::SeveralHosts { .. } = launch {
        log::start_lines(&settings)
    } else {
        log::start(&settings)
    }?;
    Context::new(Seat::for_process(launch, settings.timeout)?, settings, thread::current().id())
}

/// As [`init_with`], for an application that has initialised MPI: the world is the ranks of `communicator`, in its
/// order. All of them call this.
///
/// Iris works on a copy, so its messages never meet the application's. Drop the context before MPI is finalised. Unless
/// MPI has [`Threading::Multiple`](mpi::Threading::Multiple), only this thread can make calls that cross hosts.
#[cfg(feature = "mpi")]
pub fn init_with_communicator(
    settings: Settings,
    communicator: &impl mpi::traits::Communicator,
) -> Result<Context> {
    log::start_lines(&settings)?;
    Context::new(Seat::for_communicator(communicator, settings.timeout)?, settings, thread::current().id())
}

/// One rank of a world, with its device and its symmetric heap.
///
/// Allocations, barriers, broadcasts and gathers are *collective*: every rank makes the same ones in the same
/// order, or all get an error that shows the difference. After such an error, a kernel's fault or the loss of a
/// rank, every launch and every call that waits returns that first cause.
///
/// Dropping the context leaves the world. End with a [`barrier`](Self::barrier), so that no peer still needs this
/// rank. If a kernel has failed and no call has returned that, the process exits with 1 in place of 0.
pub struct Context {
    // It leaves, and finishes the device's work, before the rest is dropped.
    world: World,
    heap: Arc<Heap>,
    device: Device,
    stream: Stream,
    settings: Settings,
    choices: Choices,
}

impl Context {
    /// `starter` is the thread that started this process's ranks.
    pub(crate) fn new(seat: Seat, settings: Settings, starter: ThreadId) -> Result<Self> {
        let starts_timeline = seat.is_from_mpi;
        let world = World::new(seat, settings.timeout)?;
        log::warn_of_idle_settings(&settings, world.origin());
        let (device, heap) =
            open(&world, &settings, starts_timeline, starter).map_err(|error| world.fail(error))?;
        Ok(Self {
            world,
            heap,
            stream: device.default_stream(),
            device,
            settings,
            choices: Choices::default(),
        })
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        Rank::new(self.world.rank())
    }

    /// The number of ranks.
    #[inline]
    pub fn world_size(&self) -> usize {
        self.world.size()
    }

    /// The rank after this one, in a ring.
    pub fn next_rank(&self) -> Rank {
        Rank::new((self.world.rank() + 1) % self.world_size())
    }

    /// The rank before this one, in a ring.
    pub fn previous_rank(&self) -> Rank {
        Rank::new((self.world.rank() + self.world_size() - 1) % self.world_size())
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
        self.world.hosts().count()
    }

    /// The number of this rank's host. Hosts are in the order of their lowest ranks.
    pub fn host_index(&self) -> usize {
        self.world.host()
    }

    /// The number of `rank`'s host, if the world has that rank.
    pub fn host_of(&self, rank: Rank) -> Result<usize> {
        Ok(self.world.hosts().host_of(self.rank_at(rank.index())?.index()))
    }

    /// The ranks of this host, whose memory this rank's kernels can reach. They ascend, but may have gaps.
    pub fn host_ranks(&self) -> &[Rank] {
        self.world.host_ranks()
    }

    /// What this context was started with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// What runs this rank's kernels.
    pub fn device(&self) -> DeviceKind {
        self.device.kind()
    }

    /// How much of the heap is taken.
    pub fn heap_usage(&self) -> HeapUsage {
        self.heap.usage()
    }

    /// The stream of launches on the context itself, and of copies to and from the host.
    #[inline]
    pub fn default_stream(&self) -> &Stream {
        &self.stream
    }

    /// Another stream, whose launches run beside those of the others.
    pub fn new_stream(&self) -> Result<Stream> {
        self.world.check()?;
        Ok(self.device.new_stream()?)
    }

    /// Waits for all that this rank has queued, on every stream.
    #[entry(module = Device)]
    pub fn synchronize(&self) -> Result<()> {
        self.finish_queued_work()?;
        self.world.check()
    }

    /// Waits until every rank has come here and finished all that it had queued. What any rank wrote before the
    /// barrier, every rank can read after it.
    #[entry(module = Collective)]
    pub fn barrier(&self) -> Result<()> {
        self.finish_queued_work()?;
        self.world.turn()?.barrier(Operation::new("barrier"))
    }

    /// Where each rank was, its last calls and the likely culprit, if the world has ended by a timeout. The first rank
    /// to time out logs the same at ERROR.
    pub fn hang_report(&self) -> Option<String> {
        self.world.hang_report()
    }

    fn finish_queued_work(&self) -> Result<()> {
        self.device.synchronize().map_err(|error| self.world.fail(error))
    }

    /// Gives every rank the `value` of `root`; the others' are ignored. Collective.
    ///
    /// A value may take 8 MiB, serialised. This does not wait for queued kernels.
    #[entry(module = Collective, skip(value), fields(value = type_name::<T>()))]
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T, root: Rank) -> Result<T> {
        self.broadcast_in(World::turn, value, root)
    }

    /// As [`broadcast`](Self::broadcast), where `root` may take any time to call it, as a server's first rank does
    /// between requests. Until then the others have no deadline and log no warning. They still hear at once of a rank
    /// that fails or leaves. Collective.
    ///
    /// ```
    /// # extern crate iris_runtime as iris;
    /// # iris::run_ranks(2, |ctx| {
    /// # let (front, mut requests) = (ctx.rank_at(0)?, ["a", "b"].map(String::from).into_iter());
    /// loop {
    ///     let request = if ctx.rank() == front { requests.next() } else { None };
    ///     let Some(request) = ctx.broadcast_without_deadline(request, front)? else { break };
    ///     // Serve it, with the usual deadlines.
    /// }
    /// # Ok(()) })?;
    /// # Ok::<(), iris::Error>(())
    /// ```
    #[entry(module = Collective, skip(value), fields(value = type_name::<T>()))]
    pub fn broadcast_without_deadline<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        root: Rank,
    ) -> Result<T> {
        self.broadcast_in(|world| Ok(world.turn()?.without_deadline_for(root.index())), value, root)
    }

    fn broadcast_in<T: Serialize + DeserializeOwned>(
        &self,
        turn: impl FnOnce(&World) -> Result<Turn<'_>>,
        value: T,
        root: Rank,
    ) -> Result<T> {
        let operation = Operation::new("broadcast").of(type_name::<T>()).rooted(root.index());
        let payload = if root == self.rank() { self.encode(&value)? } else { Vec::new() };
        let payloads = turn(&self.world)?.all_gather(operation, &payload)?;
        decode(&payloads[self.rank_at(root.index())?.index()])
    }

    /// Gives every rank the `value` of each, in order of rank. Collective.
    ///
    /// A value may take 8 MiB, serialised. This does not wait for queued kernels.
    #[entry(module = Collective, skip(value), fields(value = type_name::<T>()))]
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.gather_values(Operation::new("all_gather").of(type_name::<T>()), value)
    }

    /// As [`all_gather`](Self::all_gather), for a library whose users know the call by another name.
    #[doc(hidden)]
    pub fn all_gather_in<T: Serialize + DeserializeOwned>(
        &self,
        call: &'static str,
        value: T,
    ) -> Result<Vec<T>> {
        self.gather_values(Operation::new(call), value)
    }

    fn gather_values<T: Serialize + DeserializeOwned>(
        &self,
        operation: Operation,
        value: T,
    ) -> Result<Vec<T>> {
        let payload = self.encode(&value)?;
        let payloads = self.world.turn()?.all_gather(operation, &payload)?;
        payloads.iter().map(|payload| decode(payload)).collect()
    }

    /// The peers are about to wait for this value, so a failure is theirs too.
    fn encode<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<u8>> {
        encoding::encode(value).map_err(|error| self.world.fail(bad_value::<T>(error)))
    }

    pub(crate) fn world(&self) -> &World {
        &self.world
    }

    pub(crate) fn device_name(&self) -> String {
        self.device.name()
    }

    pub(crate) fn choices(&self) -> &Choices {
        &self.choices
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }
}

/// Opens the device and makes the heap, once the ranks are known to want the same ones.
fn open(
    world: &World,
    settings: &Settings,
    starts_timeline: bool,
    starter: ThreadId,
) -> Result<(Device, Arc<Heap>)> {
    let kind = settings.device.unwrap_or_else(DeviceKind::detect);
    let mut turn = world.turn()?;
    let mut wanted = format!(
        "IRIS_DEVICE={kind} IRIS_ALLOCATOR={} IRIS_HEAP_SIZE={}",
        settings.allocator, settings.heap_size
    );
    let mut hint = "";
    if world.hosts().count() > 1 {
        wanted += if settings.trace.is_some() { " and IRIS_TRACE" } else { " and no IRIS_TRACE" };
        hint = " (mpirun passes a variable to other hosts only with `-x NAME`)";
    }
    let all = turn.all_gather(Operation::new("init"), wanted.as_bytes())?;
    if let Some(rank) = all.iter().position(|other| *other != all[0]) {
        let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(&all[rank]));
        let reason =
            format!("rank 0 has {first}, but rank {rank} has {other}; all ranks need the same{hint}");
        return Err(WorldError::Start { reason }.into());
    }

    if starts_timeline {
        turn.start_timeline(settings)?;
    }

    let is_checked = kind == DeviceKind::Reference;
    let observer = is_checked.then(|| Observer::join(&mut turn, settings.timeout)).transpose()?;
    let device = Device::open(DeviceOptions {
        kind,
        origin: world.origin(),
        local_rank: world.place(),
        cores: turn.share_of_cores()?,
        process_ranks: if world.sharing() == Sharing::Threads { world.host_ranks().len() } else { 1 },
        starter,
        settings: settings.clone().with_timeout(world.kernel_timeout()),
        observer,
    })?;
    world.watch(&device);
    log::info!(world, Device, "opened {}", device.name());
    let heap = Heap::create(&mut turn, &device, settings)?;
    turn.barrier(Operation::new("init"))?;
    Ok((device, heap))
}

fn decode<T: DeserializeOwned>(payload: &[u8]) -> Result<T> {
    encoding::decode(payload).map_err(|error| bad_value::<T>(error).into())
}

fn bad_value<T>(error: encoding::Error) -> WorldError {
    WorldError::Value { type_name: type_name::<T>().into(), cause: error.to_string() }
}

impl Queue for Context {
    fn rank(&self) -> Rank {
        self.rank()
    }

    fn device(&self) -> DeviceKind {
        self.device()
    }

    fn threads(&self) -> usize {
        self.stream.threads()
    }

    #[inline]
    fn owner(&self) -> u64 {
        self.stream.owner()
    }

    #[inline]
    fn submit(&self, launch: Launch<'_>) -> Result<()> {
        self.stream.submit(launch)
    }
}

impl Source for Context {
    #[inline]
    fn origin(&self) -> Origin {
        self.world.origin()
    }

    #[inline]
    fn history(&self) -> Option<&History> {
        self.stream.history()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("rank", &self.world.rank())
            .field("world_size", &self.world_size())
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}

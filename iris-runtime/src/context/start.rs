//! Starts a rank: it joins the world, opens its device and makes its heap.

use std::io;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use iris_base::{Handle, Sharing};
use iris_device::{BundleRequest, Device, DeviceError, DeviceKind, DeviceOptions};
use iris_lang::lang::Rank;
use iris_observe::log::{self, Source};
use iris_race::Observer;
use iris_world::{Launch, Operation, Seat, Turn, World, WorldError};

use super::Context;
use super::watched::WatchedDevice;
use crate::error::Result;
use crate::heap::Heap;
use crate::settings::Settings;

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
    let launch = Launch::detect()?;
    if let Launch::SeveralHosts { .. } = launch {
        log::start_lines(&settings.observe())
    } else {
        log::start(&settings.observe())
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
    log::start_lines(&settings.observe())?;
    Context::new(Seat::for_communicator(communicator, settings.timeout)?, settings, thread::current().id())
}

impl Context {
    /// `starter` is the thread that started this process's ranks.
    pub(crate) fn new(seat: Seat, settings: Settings, starter: ThreadId) -> Result<Self> {
        let starts_timeline = seat.is_from_mpi;
        let world = World::new(seat, settings.timeout)?;
        log::warn_of_idle_settings(&settings.observe(), world.origin());
        let heap = open(&world, &settings, starts_timeline, starter).map_err(|error| world.fail(error))?;
        let host_ranks = world.host_ranks().iter().copied().map(Rank::new).collect();
        Ok(Self {
            world,
            stream: heap.stream.clone(),
            heap,
            host_ranks,
            settings,
            staging: Arc::default(),
            choices: Default::default(),
        })
    }
}

/// Opens the device and makes the heap.
fn open(world: &World, settings: &Settings, starts_timeline: bool, starter: ThreadId) -> Result<Arc<Heap>> {
    let kind = settings.device.unwrap_or_else(DeviceKind::detect);
    let mut turn = world.turn()?;
    require_same_settings(&mut turn, kind, settings)?;
    if starts_timeline {
        turn.start_timeline(&settings.observe())?;
    }
    let observer = (kind == DeviceKind::Reference)
        .then(|| start_race_checker(&mut turn, settings.timeout))
        .transpose()?;
    let device = Device::open(DeviceOptions {
        kind,
        origin: world.origin(),
        local_rank: world.place(),
        cores: turn.share_of_cores()?,
        process_ranks: if world.sharing() == Sharing::Threads { world.host_ranks().len() } else { 1 },
        starter,
        threads: settings.threads,
        timeout: world.kernel_timeout(),
        observe: settings.observe(),
        bundle: settings.bundle.clone(),
        recorder: BundleRequest::from_env(),
        first_failure: world.first_failure(),
        observer,
    })?;
    device.on_failure(world.watch(Box::new(WatchedDevice(device.clone()))));
    log::info!(world, Device, "opened {}", device.name());
    let heap = Heap::create(&mut turn, &device, settings)?;
    turn.barrier(Operation::new("init"))?;
    Ok(heap)
}

/// Fails unless all ranks want the same device, heap and timeline. Collective.
fn require_same_settings(turn: &mut Turn, kind: DeviceKind, settings: &Settings) -> Result<()> {
    let mut wanted = format!(
        "IRIS_DEVICE={kind} IRIS_ALLOCATOR={} IRIS_HEAP_SIZE={}",
        settings.allocator, settings.heap_size
    );
    let mut hint = "";
    if turn.world.hosts().count() > 1 {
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
    Ok(())
}

/// Collective. Ranks that are processes share a journal, which the host's first rank makes.
fn start_race_checker(turn: &mut Turn, timeout: Duration) -> Result<Arc<Observer>> {
    let (world, cannot_share) = (turn.world, DeviceError::system("share the race checker between ranks"));
    let (place, size, mut journal) = (world.place(), world.host_ranks().len(), None);
    if size > 1 && world.sharing() == Sharing::Processes {
        journal = (place == 0).then(Observer::create_journal).transpose().map_err(&cannot_share)?;
        let descriptor = journal.as_ref().map(|file| file.try_clone()).transpose().map_err(&cannot_share)?;
        turn.exchange(Handle { bytes: Vec::new(), descriptor }, |_, handle| {
            journal = journal.take().or(handle.descriptor);
            Ok(())
        })?;
        journal.as_ref().ok_or_else(|| cannot_share(io::ErrorKind::NotFound.into()))?;
    }
    Ok(Observer::new(world.origin(), place, size, journal, timeout).map_err(cannot_share)?)
}

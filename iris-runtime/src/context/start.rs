//! Starts a rank: it joins the world, opens its device and makes its heap.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use iris_base::{Handle, Sharing};
use iris_device::{Device, DeviceKind, DeviceOptions, Recorder, system_error};
use iris_lang::lang::Rank;
use iris_observe::log::{self, Source};
use iris_race::Observer;
use iris_world::{CollectiveGuard, Launch, Membership, Operation, World, WorldError};

use super::watched::WatchedDevice;
use super::{Context, ContextState};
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
        settings.observe().start_lines()
    } else {
        settings.observe().start()
    }?;
    Context::new(Membership::for_process(launch, settings.timeout)?, settings, thread::current().id())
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
    settings.observe().start_lines()?;
    Context::new(
        Membership::for_communicator(communicator, settings.timeout)?,
        settings,
        thread::current().id(),
    )
}

impl Context {
    /// `starter` is the thread that started this process's ranks.
    pub(crate) fn new(membership: Membership, settings: Settings, starter: ThreadId) -> Result<Self> {
        let starts_timeline = membership.is_from_mpi();
        let world = World::new(membership, settings.timeout)?;
        settings.observe().warn_if_ineffective(world.origin());
        let heap = open(&world, &settings, starts_timeline, starter).map_err(|error| world.fail(error))?;
        let host_ranks = world.host_ranks().iter().copied().map(Rank::new).collect();
        let state = ContextState {
            world,
            stream: heap.stream.clone(),
            heap,
            host_ranks,
            settings,
            staging: Arc::default(),
            choices: Default::default(),
        };
        Ok(Self { state: ManuallyDrop::new(Box::new(state)) })
    }
}

/// Opens the device and makes the heap.
fn open(world: &World, settings: &Settings, starts_timeline: bool, starter: ThreadId) -> Result<Arc<Heap>> {
    let kind = settings.device.unwrap_or_else(DeviceKind::detect);
    let mut guard = world.begin_collective()?;
    require_same_settings(&mut guard, kind, settings)?;
    if starts_timeline {
        guard.start_timeline(&settings.observe())?;
    }
    let observer = (kind == DeviceKind::Reference)
        .then(|| start_race_checker(&mut guard, settings.timeout))
        .transpose()?;
    let device = Device::open(DeviceOptions {
        kind,
        origin: world.origin(),
        local_rank: world.local_rank(),
        cores: guard.share_of_cores()?,
        process_ranks: if world.sharing() == Sharing::Threads { world.host_ranks().len() } else { 1 },
        starter,
        threads: settings.threads,
        timeout: world.kernel_timeout(),
        observe: settings.observe(),
        bundle: settings.bundle.clone(),
        recorder: Recorder::from_env(),
        first_failure: world.first_failure(),
        observer,
    })?;
    device.monitor().on_failure(world.watch(Box::new(WatchedDevice(device.clone()))));
    log::info!(world, Device, "opened {}", device.name());
    let heap = Heap::create(&mut guard, &device, settings)?;
    guard.barrier(Operation::new("init"))?;
    Ok(heap)
}

/// Fails unless all ranks want the same device, heap and timeline. Collective.
fn require_same_settings(guard: &mut CollectiveGuard, kind: DeviceKind, settings: &Settings) -> Result<()> {
    let mut wanted = format!(
        "IRIS_DEVICE={kind} IRIS_ALLOCATOR={} IRIS_HEAP_SIZE={}",
        settings.allocator, settings.heap_size
    );
    let mut hint = "";
    if guard.world.hosts().count() > 1 {
        wanted += if settings.trace.is_some() { " and IRIS_TRACE" } else { " and no IRIS_TRACE" };
        hint = " (mpirun passes a variable to other hosts only with `-x NAME`)";
    }
    let all = guard.all_gather(Operation::new("init"), wanted.as_bytes())?;
    if let Some(rank) = all.iter().position(|other| *other != all[0]) {
        let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(&all[rank]));
        let reason =
            format!("rank 0 has {first}, but rank {rank} has {other}; all ranks need the same{hint}");
        return Err(WorldError::Start { reason }.into());
    }
    Ok(())
}

/// Starts the race checker. Ranks that are processes share its journal, which the host's first rank makes. Collective.
fn start_race_checker(guard: &mut CollectiveGuard, timeout: Duration) -> Result<Arc<Observer>> {
    let (world, cannot_share) = (guard.world, system_error("share the race checker between ranks"));
    let (local_rank, size, mut journal) = (world.local_rank(), world.host_ranks().len(), None);
    if size > 1 && world.sharing() == Sharing::Processes {
        journal = (local_rank == 0).then(Observer::create_journal).transpose().map_err(&cannot_share)?;
        let descriptor = journal.as_ref().map(|file| file.try_clone()).transpose().map_err(&cannot_share)?;
        guard.exchange(Handle { bytes: Vec::new(), descriptor }, |_, handle| {
            journal = journal.take().or(handle.descriptor);
            Ok(())
        })?;
        journal.as_ref().ok_or_else(|| cannot_share(io::ErrorKind::NotFound.into()))?;
    }
    Ok(Observer::new(world.origin(), local_rank, size, journal, timeout).map_err(cannot_share)?)
}

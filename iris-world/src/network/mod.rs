//! Messages between the ranks of different hosts, for the library of collectives. They travel by MPI.
//!
//! The hosts find each other in `join`, and each rank then has a `fabric`. On it go the data of groups (here), the
//! `meeting`s of the world's collective calls, `notices` of failures and departures, and `traces`.

mod fabric;
mod join;
mod meeting;
mod message;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;
mod notices;
mod staging;
mod traces;
mod wait;

use std::fmt::{self, Display};
use std::panic::resume_unwind;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;
use std::time::Instant;

#[cfg(feature = "mpi")]
pub(super) use self::mpi::Communicator;
pub(super) use fabric::Fabric;
pub(super) use join::Joined;
pub(crate) use meeting::Envoy;
pub(super) use meeting::{join, split};
pub(super) use staging::Pool;

use super::health::Health;
use crate::heap::Heap;
use crate::kernel::{Argument, Binding};
use crate::lang::{Element, Rank, View};
use crate::{Context, DeviceKind, Error, KernelError, Result, Span, Stream};
use fabric::Ticket;
use message::{Memory, Message};
use staging::Staged;
use wait::{Purpose, Waiter};

/// Whether this build can have a [`Network`].
pub const IS_BUILT: bool = cfg!(feature = "mpi");

/// How much past the timeout a rank waits for one of its own host, which may be waiting for the others.
pub(super) const LEADER_GRACE: Duration = Waiter::GRACE.saturating_mul(4);

/// A private channel to the ranks of other hosts, from [`Context::network`]. An error of any call ends the world.
pub struct Network {
    health: Arc<Health>,
    fabric: Arc<Fabric>,
    heap: Arc<Heap>,
    pool: Arc<Pool>,
    first_tag: usize,
}

/// A message that has been started. [`Network::wait`] finishes it.
#[must_use]
pub struct Transfer {
    message: (Message<Place>, Ticket),
    delivery: Delivery,
}

/// Where MPI finds a message, or leaves it.
enum Place {
    /// Only on the `cpu` device.
    Heap {
        _mapped: Arc<Heap>,
        address: u64,
        len: usize,
    },
    Staged(Staged),
    Bytes(Vec<u8>),
}

// SAFETY: a heap stays mapped while it is held, and the other two own memory that does not move.
unsafe impl Memory for Place {
    fn bytes(&mut self) -> *mut [u8] {
        match self {
            Self::Heap { address, len, .. } => {
                ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(*address as usize), *len)
            }
            Self::Staged(staged) => staged.bytes(),
            Self::Bytes(bytes) => bytes.bytes(),
        }
    }
}

/// What is left to do when a message has ended.
enum Delivery {
    Nothing,
    ToCaller,
    ToDevice { stream: Stream, address: u64 },
}

impl Context {
    /// A new channel, unless the world has one host. It is local, but every rank must ask equally often.
    #[doc(hidden)]
    pub fn network(&self) -> Option<Network> {
        let (health, pool) = (self.world().health.clone(), self.world().staging.clone());
        let fabric = health.fabric.clone()?;
        Some(Network { first_tag: fabric.open_channel(), health, fabric, heap: self.heap().clone(), pool })
    }
}

impl Network {
    /// Messages of one sender, receiver and lane match in the order in which they were started.
    pub const LANES: usize = 8;

    /// The most bytes of one message.
    pub const MAX_BYTES: usize = 1 << 30;

    /// Waits for what is queued on `stream`, and starts to send `data`, which must not change until the transfer's end.
    #[track_caller]
    pub fn send<T: Element>(
        &self,
        stream: &Stream,
        data: Span<'_, T>,
        to: Rank,
        lane: usize,
    ) -> Result<Transfer> {
        let mut place = self.place(stream, data).map_err(|error| self.fail(error))?;
        match &mut place {
            // SAFETY: the span is this device's memory, and nothing else has the staged bytes.
            Place::Staged(staged) => unsafe { stream.read(data.addresses().start, &mut *staged.bytes()) },
            _ => stream.synchronize(),
        }
        .map_err(|error| self.fail(error))?;
        self.start(Fabric::send, place, to, lane, Delivery::Nothing)
    }

    /// Starts to receive exactly the elements of `into`. They may land at any time until the transfer's end, so nothing
    /// that is queued may use them, and a foreign buffer's memory must last until then. Later work on `stream` sees them.
    pub fn receive<T: Element>(
        &self,
        stream: &Stream,
        into: Span<'_, T>,
        from: Rank,
        lane: usize,
    ) -> Result<Transfer> {
        let place = self.place(stream, into).map_err(|error| self.fail(error))?;
        let delivery = Delivery::ToDevice { stream: stream.clone(), address: into.addresses().start };
        self.start(Fabric::receive, place, from, lane, delivery)
    }

    /// Starts to send a copy of `bytes`.
    pub fn send_bytes(&self, bytes: &[u8], to: Rank, lane: usize) -> Result<Transfer> {
        self.start(Fabric::send, Place::Bytes(bytes.into()), to, lane, Delivery::Nothing)
    }

    /// Starts to receive exactly `len` bytes, which [`wait`](Self::wait) returns.
    pub fn receive_bytes(&self, len: usize, from: Rank, lane: usize) -> Result<Transfer> {
        require_length(len).map_err(|error| self.fail(error))?;
        self.start(Fabric::receive, Place::Bytes(vec![0; len]), from, lane, Delivery::ToCaller)
    }

    /// Waits for one transfer, and moves all others on meanwhile. `operation` names the call in errors.
    ///
    /// It gives the bytes of a [`receive_bytes`](Self::receive_bytes), and otherwise none.
    #[track_caller]
    pub fn wait(&self, transfer: Transfer, operation: &dyn Display) -> Result<Vec<u8>> {
        let waiter =
            Waiter { health: &self.health, fabric: &self.fabric, operation, purpose: Purpose::Transfer };
        match (waiter.finish(transfer.message).map_err(|error| self.fail(error))?, transfer.delivery) {
            (Place::Bytes(bytes), Delivery::ToCaller) => return Ok(bytes),
            (Place::Staged(mut staged), Delivery::ToDevice { stream, address }) => {
                // SAFETY: MPI has finished with the staged bytes, and the span that had their length is still mapped.
                unsafe { stream.write(address, &*staged.bytes()) }.map_err(|error| self.fail(error))?;
            }
            _ => {}
        }
        Ok(Vec::new())
    }

    /// Lets MPI move data, without waiting.
    pub fn progress(&self) {
        self.health.listen();
    }

    /// Runs `queue`, whose launches on `stream` wait for other ranks of this host.
    ///
    /// Those ranks may be waiting for a host that needs this one's MPI to run, if only for the last word of a message
    /// that has ended here. The watcher sees to that, unless MPI is this thread's alone. Then another thread waits.
    pub fn with_neighbours(&self, stream: &Stream, queue: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        if self.fabric.communicator.takes_any_thread() {
            return queue();
        }
        thread::scope(|scope| {
            let (work, start) = (scope.spawn(|| queue().and_then(|()| stream.synchronize())), Instant::now());
            while !work.is_finished() {
                self.progress();
                wait::pause(start.elapsed());
            }
            work.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    /// Ends the world on every host unless it has ended already, and gives this rank's first cause.
    pub fn fail(&self, error: impl Into<Error>) -> Error {
        self.health.fail(error.into())
    }

    /// The first cause, if this rank or any other is known to have failed.
    pub fn check(&self) -> Result<()> {
        self.health.check()
    }

    /// The race checker must see every access, so only `cpu` lets MPI into the heap.
    fn place<T: Element>(&self, stream: &Stream, span: Span<'_, T>) -> Result<Place> {
        // Both must be this rank's.
        let _: [View<T>; 2] = [span.bind(stream, Binding(()))?, span.bind(&self.heap.stream, Binding(()))?];
        let (address, len) = (span.addresses().start, span.len() * size_of::<T>());
        require_length(len)?;
        if self.heap.device_kind() == DeviceKind::Cpu && span.heap_offset().is_some() {
            return Ok(Place::Heap { _mapped: self.heap.clone(), address, len });
        }
        Ok(Place::Staged(self.pool.take(self.heap.device(), len)?))
    }

    fn start(
        &self,
        start: impl FnOnce(&Fabric, Place, usize, usize) -> Result<(Message<Place>, Ticket), crate::WorldError>,
        place: Place,
        peer: Rank,
        lane: usize,
        delivery: Delivery,
    ) -> Result<Transfer> {
        self.check()?;
        let (hosts, peer) = (&self.fabric.hosts, peer.index());
        if lane >= Self::LANES || peer >= hosts.world_size() || hosts.host_of(peer) == self.fabric.host() {
            return Err(
                self.fail(refusal(format!("there is no lane {lane} to a rank {peer} on another host")))
            );
        }
        let message =
            start(&self.fabric, place, peer, self.first_tag + lane).map_err(|error| self.fail(error))?;
        Ok(Transfer { message, delivery })
    }
}

fn require_length(bytes: usize) -> Result<()> {
    let too_long = || refusal(format!("it has {bytes} bytes, and may have {}", Network::MAX_BYTES));
    if bytes <= Network::MAX_BYTES { Ok(()) } else { Err(too_long()) }
}

fn refusal(cause: String) -> Error {
    KernelError::Arguments { operation: "a message between hosts", cause }.into()
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("first_tag", &self.first_tag).finish_non_exhaustive()
    }
}

/// Nothing under these locks panics half way through a change.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

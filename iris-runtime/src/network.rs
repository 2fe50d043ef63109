//! Messages between the ranks of different hosts, for libraries of collectives. They travel by MPI.

use std::fmt::{self, Display};
use std::ptr;
use std::sync::Arc;

use iris_device::DeviceKind;
use iris_lang::lang::{Element, Rank, View};
use iris_world::{Channel, Memory, Pending};

use crate::buffer::Span;
use crate::context::Context;
use crate::error::{Error, KernelError, Result};
use crate::heap::Heap;
use crate::staging::{Pool, Staged};
use crate::stream::{Argument, Binding, Queue, Stream};

/// Whether this build has the feature `mpi`, and so can have a [`Network`].
pub const IS_AVAILABLE: bool = cfg!(feature = "mpi");

/// A private channel to the ranks of other hosts, from [`Context::network`]. An error of any call ends the world.
pub struct Network {
    channel: Channel,
    heap: Arc<Heap>,
    pool: Arc<Pool>,
}

/// A message that has been started. [`Network::wait`] finishes it.
#[must_use]
pub struct Transfer {
    message: Pending<Payload>,
    delivery: Delivery,
}

/// Where MPI finds a message, or leaves it.
enum Payload {
    /// In the heap itself, which only the `cpu` device allows.
    Heap {
        _mapped: Arc<Heap>,
        address: u64,
        len: usize,
    },
    Staged(Staged),
    Bytes(Vec<u8>),
}

// SAFETY: a heap stays mapped while it is held, and the other two own memory that does not move.
unsafe impl Memory for Payload {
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
    /// A new channel, unless the world has one host. The call waits for nobody, but every rank must make it equally often.
    pub fn network(&self) -> Option<Network> {
        Some(Network {
            channel: self.world().channel()?,
            heap: self.heap().clone(),
            pool: self.staging().clone(),
        })
    }
}

impl Network {
    /// Messages of one sender, receiver and lane match in the order in which they were started.
    pub const LANES: usize = Channel::LANES;

    /// The most bytes of one message.
    pub const MAX_BYTES: usize = 1 << 30;

    /// Waits for what is queued on `stream`, and starts to send `data`, which must not change until the transfer's end.
    ///
    /// # Safety
    /// The memory of `data` must stay allocated until [`wait`](Self::wait) has returned, or the world has failed.
    #[track_caller]
    pub unsafe fn send<T: Element>(
        &self,
        stream: &Stream,
        data: Span<'_, T>,
        to: Rank,
        lane: usize,
    ) -> Result<Transfer> {
        let mut payload = self.payload(stream, data).map_err(|error| self.fail(error))?;
        match &mut payload {
            // SAFETY: the span is this device's memory, and nothing else has the staged bytes.
            Payload::Staged(staged) => unsafe { stream.read(data.addresses().start, &mut *staged.bytes()) },
            _ => stream.synchronize(),
        }
        .map_err(|error| self.fail(error))?;
        self.start(Channel::send, payload, to, lane, Delivery::Nothing)
    }

    /// Starts to receive exactly the elements of `into`. They may land at any time until the transfer's end, so nothing
    /// that is queued may use them. Later work on `stream` sees them.
    ///
    /// # Safety
    /// The memory of `into` must stay allocated until [`wait`](Self::wait) has returned, or the world has failed.
    pub unsafe fn receive<T: Element>(
        &self,
        stream: &Stream,
        into: Span<'_, T>,
        from: Rank,
        lane: usize,
    ) -> Result<Transfer> {
        let payload = self.payload(stream, into).map_err(|error| self.fail(error))?;
        let delivery = Delivery::ToDevice { stream: stream.clone(), address: into.addresses().start };
        self.start(Channel::receive, payload, from, lane, delivery)
    }

    /// Starts to send a copy of `bytes`.
    pub fn send_bytes(&self, bytes: &[u8], to: Rank, lane: usize) -> Result<Transfer> {
        self.start(Channel::send, Payload::Bytes(bytes.into()), to, lane, Delivery::Nothing)
    }

    /// Starts to receive exactly `len` bytes, which [`wait`](Self::wait) returns.
    pub fn receive_bytes(&self, len: usize, from: Rank, lane: usize) -> Result<Transfer> {
        require_length(len).map_err(|error| self.fail(error))?;
        self.start(Channel::receive, Payload::Bytes(vec![0; len]), from, lane, Delivery::ToCaller)
    }

    /// Waits for one transfer, while MPI makes progress on all. `operation` names the call in errors.
    ///
    /// It gives the bytes of a [`receive_bytes`](Self::receive_bytes), and otherwise none.
    #[track_caller]
    pub fn wait(&self, transfer: Transfer, operation: &dyn Display) -> Result<Vec<u8>> {
        match (self.channel.wait(transfer.message, operation)?, transfer.delivery) {
            (Payload::Bytes(bytes), Delivery::ToCaller) => return Ok(bytes),
            (Payload::Staged(mut staged), Delivery::ToDevice { stream, address }) => {
                // SAFETY: MPI has finished with the staged bytes, and the span that had their length is still mapped.
                unsafe { stream.write(address, &*staged.bytes()) }.map_err(|error| self.fail(error))?;
            }
            _ => {}
        }
        Ok(Vec::new())
    }

    /// Runs `queue`, whose launches on `stream` wait for other ranks of this host.
    ///
    /// Those ranks may be waiting for another host, which in turn needs this rank's MPI to make progress. If only this
    /// thread may call MPI, `queue` runs on another, and this call returns when `stream` has finished.
    pub fn with_progress(&self, stream: &Stream, queue: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        if self.channel.progresses_by_itself() {
            return queue();
        }
        self.channel.progress_during(|| queue().and_then(|()| stream.synchronize()))
    }

    /// Ends the world on every host unless it has ended already, and gives this rank's first failure.
    pub fn fail(&self, error: impl Into<Error>) -> Error {
        self.channel.fail(error.into()).into()
    }

    /// The race checker must see every access, so only `cpu` lets MPI into the heap.
    fn payload<T: Element>(&self, stream: &Stream, span: Span<'_, T>) -> Result<Payload> {
        // Binding checks that the span and the stream are this rank's.
        let _: [View<T>; 2] = [span.bind(stream, Binding(()))?, span.bind(&self.heap.stream, Binding(()))?];
        let (address, len) = (span.addresses().start, span.len() * size_of::<T>());
        require_length(len)?;
        if stream.device() == DeviceKind::Cpu && span.heap_offset().is_some() {
            return Ok(Payload::Heap { _mapped: self.heap.clone(), address, len });
        }
        Ok(Payload::Staged(self.pool.take(&stream.device, len)?))
    }

    fn start(
        &self,
        start: impl FnOnce(&Channel, Payload, usize, usize) -> Result<Pending<Payload>, iris_base::Failure>,
        payload: Payload,
        peer: Rank,
        lane: usize,
        delivery: Delivery,
    ) -> Result<Transfer> {
        let peer = peer.index();
        if !self.channel.reaches(peer, lane) {
            return Err(
                self.fail(refusal(format!("there is no lane {lane} to a rank {peer} on another host")))
            );
        }
        Ok(Transfer { message: start(&self.channel, payload, peer, lane)?, delivery })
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
        f.debug_struct("Network").finish_non_exhaustive()
    }
}

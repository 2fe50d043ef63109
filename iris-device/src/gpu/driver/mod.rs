//! The calls that CUDA and HIP have in common. The rules for using them are in the rest of this module, once.

pub(super) mod kfd;
mod library;
mod queues;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use iris_compiler::Target;

pub(super) use library::Library;
pub(super) use queues::{Queues, RawLaunch};

use crate::{DeviceKind, DriverError};

pub(super) type Call<T = ()> = Result<T, DriverError>;

/// A GPU's number among those that this process can see.
pub(super) type Ordinal = i32;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) struct $name(pub usize);
    )*};
}

handles! {
    /// CUDA's primary context, or HIP's device number.
    RawContext,
    RawStream,
    RawEvent,
    RawFunction,
    /// Memory that has no address until it is mapped.
    RawMemory,
}

pub(super) type IpcHandle = [u8; 64];

/// The same for one GPU in every process, whatever each can see: its UUID, then its PCI address. Partitions share
/// the second, and some cards lack the first.
pub(super) type Identity = [u8; 32];

/// The PCI address in an identity, such as `0000:3b:00.0`.
pub(super) fn pci_address(identity: &Identity) -> String {
    text(&identity[16..])
}

/// Why a vendor's driver did not start.
#[derive(Clone)]
pub(super) struct StartError {
    pub cause: String,
    pub remedy: &'static str,
    /// Whether it is installed, and is too old or broken. Otherwise the machine may simply have no such GPU.
    pub is_driver_at_fault: bool,
}

impl StartError {
    /// There is no driver, or it sees no GPU.
    pub(super) fn absent(cause: impl ToString, remedy: &'static str) -> Self {
        Self { cause: cause.to_string(), remedy, is_driver_at_fault: false }
    }

    pub(super) fn unusable(cause: impl ToString, remedy: &'static str) -> Self {
        Self { is_driver_at_fault: true, ..Self::absent(cause, remedy) }
    }
}

pub(super) struct Properties {
    pub name: String,
    /// Or the architecture, if Iris does not compile for it.
    pub target: Result<Target, String>,
    pub multiprocessors: u32,
    pub cooperative: bool,
    /// Ticks of the clock that waits read, in a millisecond.
    pub clock_khz: u64,
}

/// An initialised driver that sees at least one GPU.
///
/// A method that takes no [`Ordinal`] needs a context to have been bound to the thread. Handles must come from this
/// driver and be alive. The `unsafe` methods end a handle's life, or touch memory by address: nothing may use the
/// handle afterwards, and the range must be mapped.
pub(super) trait Driver: Queues + Send + Sync {
    fn kind(&self) -> DeviceKind;
    fn count(&self) -> Ordinal;
    fn identity(&self, gpu: Ordinal) -> Call<Identity>;
    fn properties(&self, gpu: Ordinal) -> Call<Properties>;
    /// The most programs along axis 0 for blocks of `threads`.
    fn max_programs(&self, threads: u32) -> u32;

    /// The context that the GPU's other users in this process have too. It is kept until the process ends.
    fn retain_context(&self, gpu: Ordinal) -> Call<RawContext>;
    fn bind(&self, context: RawContext) -> Call;

    fn can_access(&self, gpu: Ordinal, peer: Ordinal) -> Call<bool>;
    fn has_peer_atomics(&self, gpu: Ordinal, peer: Ordinal) -> Call<bool>;
    /// As [`has_peer_atomics`](Self::has_peer_atomics), where this process cannot see `peer`. The error says why the
    /// answer is unknown.
    fn has_hidden_peer_atomics(&self, gpu: &Identity, peer: &Identity) -> Result<bool, String>;
    /// Lets the bound context reach what `peer` has from [`allocate`](Self::allocate). Doing it twice is fine.
    fn enable_peer(&self, peer: RawContext) -> Call;

    /// Whether the GPU has memory that stays coherent with other GPUs while kernels run.
    fn has_fine_grained_memory(&self, gpu: Ordinal) -> Call<bool>;
    /// Such memory. AMD's runtime gives other memory, and no error, on a GPU that has none.
    fn allocate(&self, bytes: usize) -> Call<u64>;
    /// Memory that only this GPU's kernels use, and may cache.
    fn allocate_private(&self, bytes: usize) -> Call<u64>;
    unsafe fn free(&self, address: u64) -> Call;
    fn export_ipc(&self, address: u64) -> Call<IpcHandle>;
    fn open_ipc(&self, handle: IpcHandle) -> Call<u64>;
    unsafe fn close_ipc(&self, address: u64) -> Call;

    /// Page-locked host memory that running kernels and the host both see at once.
    fn allocate_host(&self, bytes: usize) -> Call<NonNull<u8>>;
    fn device_address(&self, host: NonNull<u8>) -> Call<u64>;
    unsafe fn free_host(&self, host: NonNull<u8>) -> Call;

    /// Why the calls from here to [`unmap`](Self::unmap) must not be tried, if so.
    fn lacks_vmm(&self, gpu: Ordinal) -> Call<Option<String>>;
    /// Whether a fixed heap should use those calls too.
    fn prefers_vmm(&self) -> bool;
    /// Whether those calls give fine-grained memory.
    fn is_vmm_fine_grained(&self) -> bool;
    fn granularity(&self, gpu: Ordinal) -> Call<usize>;
    fn reserve(&self, bytes: usize, alignment: usize) -> Call<u64>;
    unsafe fn unreserve(&self, address: u64, bytes: usize) -> Call;
    fn create(&self, gpu: Ordinal, bytes: usize) -> Call<RawMemory>;
    unsafe fn release(&self, memory: RawMemory) -> Call;
    fn export_descriptor(&self, memory: RawMemory) -> Call<OwnedFd>;
    fn import_descriptor(&self, descriptor: BorrowedFd<'_>) -> Call<RawMemory>;
    fn map(&self, address: u64, bytes: usize, memory: RawMemory) -> Call;
    /// Lets `gpu` read and write the last `bytes` that were mapped, at `offset` in the reservation at `base`.
    fn grant(&self, gpu: Ordinal, base: u64, offset: usize, bytes: usize) -> Call;
    unsafe fn unmap(&self, address: u64, bytes: usize) -> Call;
}

// The two drivers number these errors alike.
pub(super) const OUT_OF_MEMORY: u32 = 2;
pub(super) const NO_DEVICE: u32 = 100;
const NOT_READY: u32 = 600;
const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;

/// Whether the answer to a query was other than "not ready". It is asked often, so that case builds no error.
pub(super) fn readiness(code: u32, check: impl FnOnce(u32) -> Call) -> Call<bool> {
    if code == NOT_READY { Ok(false) } else { check(code).map(|()| true) }
}

pub(super) fn allow_enabled(outcome: Call) -> Call {
    outcome.or_else(|error| if error.code == PEER_ACCESS_ALREADY_ENABLED { Ok(()) } else { Err(error) })
}

/// The text in a buffer that a driver filled.
pub(super) fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).trim().into()
}

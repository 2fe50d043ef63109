//! CUDA's driver API and HIP's runtime, behind one type.
//!
//! HIP copies CUDA's functions, so most methods of [`Driver`] are written once and name both vendors' function. The
//! modules `cuda` and `hip` have what differs.

#[macro_use]
mod call;

pub(super) mod cuda;
pub(super) mod hardware_queues;
#[cfg(feature = "hip")]
mod hip;
pub(super) mod kfd;
mod library;
mod memory;
mod nvml;
mod streams;

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use iris_compiler::Target;
use iris_ir::abi::MAX_GRID;

use crate::error::DriverError;
use crate::kind::DeviceKind;
use hardware_queues::QueueVariable;

/// The outcome of a driver call.
pub(super) type Call<T = ()> = Result<T, DriverError>;

/// A GPU's number among those that this process can see.
pub(super) type Ordinal = i32;

// The two drivers number these errors alike.
pub(super) const OUT_OF_MEMORY: u32 = 2;
const NO_DEVICE: u32 = 100;
const NOT_READY: u32 = 600;
const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) struct $name(pub usize);
    )*};
}

handles! {
    /// A CUDA context, or HIP's device number.
    RawContext,
    RawStream,
    RawEvent,
    RawFunction,
    /// Physical memory, which has no address until it is mapped.
    RawMemory,
}

pub(super) type IpcHandle = [u8; 64];

/// Identifies a GPU across processes, whichever GPUs each can see: its UUID, then its PCI address. Neither is enough
/// alone, since some GPUs have no UUID and the partitions of a GPU share an address.
pub(super) type Identity = [u8; 32];

/// The PCI address in an identity, such as `0000:3b:00.0`.
pub(super) fn pci_address(identity: &Identity) -> String {
    text(&identity[16..])
}

pub(super) struct Properties {
    pub name: String,
    /// The error is the name of an architecture that Iris does not compile for.
    pub target: Result<Target, String>,
    pub multiprocessors: u32,
    pub cooperative: bool,
    /// The rate of the clock that kernels read for their deadlines.
    pub clock_khz: u64,
}

pub(super) struct RawLaunch<'a> {
    pub grid: [u32; 3],
    pub threads: u32,
    /// The dynamic shared memory of each block.
    pub shared_bytes: u32,
    /// The address of each argument.
    pub parameters: &'a [*mut c_void],
}

/// Why a vendor's driver did not start.
#[derive(Clone)]
pub(super) struct StartError {
    pub cause: String,
    pub remedy: &'static str,
    /// Whether the driver is installed, but too old or broken. Otherwise the machine may simply have no such GPU.
    pub is_driver_at_fault: bool,
}

impl StartError {
    /// There is no driver, or it sees no GPU.
    fn absent(cause: impl ToString, remedy: &'static str) -> Self {
        Self { cause: cause.to_string(), remedy, is_driver_at_fault: false }
    }

    fn unusable(cause: impl ToString, remedy: &'static str) -> Self {
        Self { is_driver_at_fault: true, ..Self::absent(cause, remedy) }
    }
}

/// An initialised driver that sees at least one GPU.
///
/// A method that takes no [`Ordinal`] needs a context to be bound to the thread. Handles must come from this driver
/// and be alive. An `unsafe` method either destroys a handle, which nothing may use afterwards, or accesses a range of
/// addresses, which must be mapped.
pub(super) struct Driver {
    pub kind: DeviceKind,
    /// The driver's handle for each ordinal.
    devices: Vec<c_int>,
    /// Why this release of the driver is too old for virtual memory management (VMM), if it is.
    too_old_for_vmm: Option<String>,
    /// Whether loading a kernel or creating a stream may wait for every kernel of the context.
    pub loads_synchronize: bool,
    /// Whether a fixed heap should use VMM too.
    pub prefers_vmm: bool,
    /// Whether VMM memory stays coherent between GPUs while kernels run.
    pub is_vmm_fine_grained: bool,
    pub queue_variable: QueueVariable,
}

impl Driver {
    /// Starts the vendor's driver, once in a process.
    pub(super) fn get(kind: DeviceKind) -> Result<&'static Self, StartError> {
        static CUDA: LazyLock<Result<Driver, StartError>> = LazyLock::new(cuda::start);
        #[cfg(feature = "hip")]
        static HIP: LazyLock<Result<Driver, StartError>> = LazyLock::new(hip::start);
        match kind {
            DeviceKind::Cuda => CUDA.as_ref().map_err(Clone::clone),
            #[cfg(feature = "hip")]
            DeviceKind::Hip => HIP.as_ref().map_err(Clone::clone),
            _ => Err(StartError::absent(
                "this program was built without the feature `hip`",
                "Build with `--features hip`, or set IRIS_DEVICE=cpu",
            )),
        }
    }

    /// The number of GPUs that this process can see.
    pub(super) fn count(&self) -> Ordinal {
        self.devices.len() as Ordinal
    }

    fn device(&self, gpu: Ordinal) -> c_int {
        self.devices[gpu as usize]
    }

    pub(super) fn identity(&self, gpu: Ordinal) -> Call<Identity> {
        let (device, mut identity) = (self.device(gpu), Identity::default());
        call!(self, cuDeviceGetUuid_v2 | hipDeviceGetUuid(identity.as_mut_ptr().cast(), device))?;
        let address = identity[16..].as_mut_ptr();
        call!(self, cuDeviceGetPCIBusId | hipDeviceGetPCIBusId(address.cast(), 16, device))?;
        Ok(identity)
    }

    pub(super) fn properties(&self, gpu: Ordinal) -> Call<Properties> {
        by_vendor!(self, cuda::properties(self.device(gpu)), hip::properties(gpu))
    }

    /// The largest grid along axis 0, for blocks of `threads`. HIP counts a grid's threads in 32 bits.
    pub(super) fn max_programs(&self, threads: u32) -> u32 {
        if self.kind == DeviceKind::Hip { MAX_GRID[0].min(u32::MAX / threads) } else { MAX_GRID[0] }
    }

    /// The context that every user of the GPU in this process shares. It is kept until the process ends.
    pub(super) fn retain_primary_context(&self, gpu: Ordinal) -> Call<RawContext> {
        let device = self.device(gpu);
        by_vendor!(self, cuda!(cuDevicePrimaryCtxRetain(out, device)).map(|raw| raw as _), Ok(device as _))
            .map(RawContext)
    }

    /// Binds `context` to this thread.
    #[inline]
    pub(super) fn bind(&self, context: RawContext) -> Call {
        if self.kind == DeviceKind::Cuda && cuda!(cuCtxGetCurrent(out))? == context.0 as _ {
            return Ok(());
        }
        call!(self, cuCtxSetCurrent | hipSetDevice(context.0 as _))
    }

    pub(super) fn can_access(&self, gpu: Ordinal, peer: Ordinal) -> Call<bool> {
        let (device, peer) = (self.device(gpu), self.device(peer));
        call!(self, cuDeviceCanAccessPeer | hipDeviceCanAccessPeer(out, device, peer)).map(|it: i32| it != 0)
    }

    pub(super) fn has_peer_atomics(&self, gpu: Ordinal, peer: Ordinal) -> Call<bool> {
        let (device, peer) = (self.device(gpu), self.device(peer));
        call!(self, cuDeviceGetP2PAttribute | hipDeviceGetP2PAttribute(out, NATIVE_ATOMICS, device, peer))
            .map(|answer: i32| answer != 0)
    }

    /// As [`has_peer_atomics`](Self::has_peer_atomics), where this process cannot see `peer`. The error says why the
    /// answer is unknown.
    pub(super) fn has_hidden_peer_atomics(&self, gpu: &Identity, peer: &Identity) -> Result<bool, String> {
        let (from, to) = (pci_address(gpu), pci_address(peer));
        by_vendor!(
            self,
            nvml::has_atomics(&from, &to),
            kfd::has_atomics("/".as_ref(), &from, &to).ok_or("/sys/class/kfd does not list it".into())
        )
    }

    /// Lets the bound context access what the context `peer` has allocated. A second call does nothing.
    pub(super) fn enable_peer(&self, peer: RawContext) -> Call {
        match call!(self, cuCtxEnablePeerAccess | hipDeviceEnablePeerAccess(peer.0 as _, 0)) {
            Err(error) if error.code == PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            outcome => outcome,
        }
    }
}

/// Turns a driver's code into a result. `describe` gives the driver's words for an error.
#[inline]
fn check(call: &'static str, code: u32, describe: impl FnOnce() -> String) -> Call {
    match code {
        0 => Ok(()),
        // Queries often get this code and never show it, so it is not worth describing.
        NOT_READY => Err(DriverError { call, code, text: String::new() }),
        _ => Err(DriverError { call, code, text: describe() }),
    }
}

/// The C string in a buffer that a driver filled.
fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).trim().into()
}

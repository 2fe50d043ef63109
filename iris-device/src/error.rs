//! What can go wrong on a device.

use std::error::Error;
use std::sync::Arc;
use std::{fmt, io};

use bytesize::ByteSize;
use iris_base::Failure;
use iris_ir::ir::{Cause, Location};

use crate::kind::DeviceKind;

pub(crate) type Result<T, E = DeviceError> = std::result::Result<T, E>;

/// A device is absent, refused something, or ran a kernel that faulted.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// No device or allocator has this name.
    #[error("unknown {what} {given:?}; the {what}s are {}", valid.join(", "))]
    UnknownName {
        /// `device` or `allocator`.
        what: &'static str,
        /// The name that was given.
        given: String,
        /// The names that exist.
        valid: Vec<&'static str>,
    },
    /// The device that was asked for is absent, or cannot do what the job needs.
    #[error("cannot use the {device} device: {cause}. {remedy}")]
    Unavailable {
        /// The device.
        device: DeviceKind,
        /// What is missing.
        cause: String,
        /// What to do about it.
        remedy: &'static str,
    },
    /// A kernel did what would make Rust panic, or waited past its deadline.
    #[error(transparent)]
    Fault(Arc<Fault>),
    /// The `reference` device found a data race, or a read of memory that nothing had written.
    #[error(transparent)]
    Race(iris_race::Race),
    /// A kernel waited for a rank that had already left.
    #[error(
        "{reason}: the wait at {} of kernel `{}` on rank {} was cut short",
        fault.place(), fault.kernel, fault.rank
    )]
    Interrupted {
        /// Which rank left, and how.
        reason: Arc<dyn Error + Send + Sync>,
        /// The wait.
        fault: Arc<Fault>,
    },
    /// The job ended for a cause outside this device.
    #[error(transparent)]
    Aborted(Arc<dyn Error + Send + Sync>),
    /// A kernel could not be compiled or loaded.
    #[error(transparent)]
    Compile(#[from] iris_compiler::Error),
    /// The bundle lacks a kernel, and there is no LLVM to compile it.
    #[error("the bundle {} lacks `{kernel}` for {target}, and there is no LLVM here. {hint}", bundle.display())]
    NotBundled {
        /// The kernel, with its generic arguments.
        kernel: String,
        /// The device's target.
        target: iris_compiler::Target,
        /// The file.
        bundle: std::path::PathBuf,
        /// The likely reason, and the remedy.
        hint: String,
    },
    /// A grid is larger than this GPU can launch. On AMD the limit is below [`MAX_GRID`](iris_ir::abi::MAX_GRID).
    #[error(
        "cannot launch `{kernel}` on a grid of {grid:?}: the limit is {limit:?}. Give each program more to do"
    )]
    GridTooLarge {
        /// The kernel's name.
        kernel: String,
        /// The grid.
        grid: [u32; 3],
        /// The largest grid.
        limit: [u32; 3],
    },
    /// The programs of a cooperative launch cannot all run at once.
    #[error(
        "cannot launch `{kernel}` cooperatively with {programs} programs: this device runs at most {limit} of them \
         at once. Launch fewer, and let each loop over the work"
    )]
    CooperativeTooLarge {
        /// The kernel's name.
        kernel: String,
        /// How many were asked for.
        programs: u64,
        /// How many fit.
        limit: u64,
    },
    /// The device has too little memory or address space.
    #[error(
        "cannot get {} of {device} memory: {cause}. Lower IRIS_HEAP_SIZE, or set IRIS_ALLOCATOR=vmem to take memory \
         only as it is used",
        ByteSize(*bytes)
    )]
    OutOfMemory {
        /// The device.
        device: DeviceKind,
        /// How much was asked for.
        bytes: u64,
        /// What the system or the driver answered.
        cause: String,
    },
    /// A `vmem` heap cannot get the memory for an allocation. If that happens on every rank, the world can go on.
    #[error(
        "the heap cannot grow to {} of {device} memory: {cause}. Allocate less, or drop buffers on every rank",
        ByteSize(*bytes)
    )]
    CannotGrow {
        /// The device.
        device: DeviceKind,
        /// How large the heap had to be.
        bytes: u64,
        /// What the system or the driver answered.
        cause: String,
    },
    /// A peer's heap cannot be mapped from what it sent.
    #[error("cannot map the heap of rank {peer}: {problem}")]
    Import {
        /// The peer.
        peer: usize,
        /// What is wrong.
        problem: String,
    },
    /// An event was used with a stream or an event of another device.
    #[error("the event was recorded on another device")]
    ForeignEvent,
    /// A call was given up, because the GPU's driver could have blocked it for ever behind a waiting kernel.
    #[error(
        "cannot {action} while a kernel on the same GPU is waiting, since the driver could block behind it. If that \
         kernel waits for this one, prepare kernels and make streams before launching it"
    )]
    BehindWait {
        /// What Iris tried to do.
        action: String,
    },
    /// A call had to wait for a stream that is being captured into a graph.
    #[error("cannot wait for a stream while it is being captured. Allocate before the capture begins")]
    Capturing,
    /// A GPU's driver refused a call.
    #[error(transparent)]
    Driver(DriverError),
    /// A kernel's artifacts could not be written.
    #[error(transparent)]
    Artifacts(#[from] iris_observe::log::Error),
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What Iris was doing.
        action: &'static str,
        /// What the system answered.
        cause: Arc<io::Error>,
    },
}

/// For `map_err`: a system call failed while Iris tried to do `action`.
pub fn system_error<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> DeviceError {
    move |cause| DeviceError::System { action, cause: Arc::new(cause.into()) }
}

impl From<DeviceError> for Failure {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::Aborted(cause) => Self(cause),
            own => Self::new(own),
        }
    }
}

impl From<Failure> for DeviceError {
    fn from(failure: Failure) -> Self {
        failure.downcast_ref().cloned().unwrap_or(Self::Aborted(failure.0))
    }
}

/// A failed call to CUDA or HIP.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {text}")]
#[non_exhaustive]
pub struct DriverError {
    /// The function's name.
    pub call: &'static str,
    /// Its `CUresult` or `hipError_t`.
    pub code: u32,
    /// The driver's own words.
    pub text: String,
}

/// The error of a `call` that went through cudarc's safe interface.
pub fn cudarc_error(call: &'static str, error: cudarc::driver::DriverError) -> DeviceError {
    DeviceError::Driver(DriverError { call, code: error.0 as u32, text: error.to_string() })
}

/// The first fault of a rank's kernels: what would be a panic in Rust, or a wait that timed out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The rank that ran the kernel.
    pub rank: usize,
    /// The kernel's name.
    pub kernel: String,
    /// The line of the kernel's source.
    pub location: Location,
    /// What went wrong.
    pub cause: Cause,
    /// The values that [`Cause::describe`] puts into words.
    pub details: [u64; 2],
}

impl Fault {
    fn place(&self) -> String {
        format!("{}:{}", self.location.file, self.location.line)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = self.cause.describe(self.details);
        let (kernel, rank, place) = (&self.kernel, self.rank, self.place());
        match self.cause {
            // A library's own message comes first: it tells the user more than the name and line of its kernel.
            Cause::Described(_) => {
                write!(f, "{cause} (found on rank {rank} by kernel `{kernel}` at {place})")
            }
            _ => write!(f, "kernel `{kernel}` faulted on rank {rank} at {place}: {cause}"),
        }
    }
}

impl Error for Fault {}

//! The one error type of the host API.

mod buffer;
mod heap;
mod kernel;

use std::fmt;

use iris_base::Failure;
use iris_device::DeviceError;
use iris_observe::log;
use iris_world::WorldError;

pub use buffer::BufferError;
pub use heap::HeapFull;
pub use kernel::KernelError;

/// The result of a call that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It is `Clone` because a context answers every call after a fault with the first cause.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The ranks could not meet, disagreed, or lost a rank.
    #[error(transparent)]
    World(#[from] WorldError),
    /// A device is absent, refused something, or ran a kernel that faulted.
    #[error(transparent)]
    Device(DeviceError),
    /// The heap has no room for an allocation.
    #[error(transparent)]
    HeapFull(#[from] HeapFull),
    /// A buffer was asked for something that its shape, or its place, does not allow.
    #[error(transparent)]
    Buffer(#[from] BufferError),
    /// A kernel cannot be instantiated or launched.
    #[error(transparent)]
    Kernel(#[from] KernelError),
    /// A setting has a value that Iris cannot use.
    #[error(transparent)]
    Settings(#[from] crate::settings::Error),
    /// A string is not the name of any target or stage of the compiler.
    #[error(transparent)]
    UnknownName(#[from] iris_compiler::UnknownName),
    /// Logs, artifacts or the timeline cannot be written.
    #[error(transparent)]
    Log(#[from] log::Error),
    /// The application's own failure, from [`Error::other`].
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// Wraps the application's own failure, so that a rank's closure or a test can return it.
    pub fn other(cause: impl fmt::Display) -> Self {
        Self::Other(cause.to_string())
    }
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        Failure::from(error).into()
    }
}

/// A `Failure` hides its error's type, so this tries each type that a layer can report.
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let own = failure.downcast_ref().cloned();
        own.or_else(|| failure.downcast_ref().cloned().map(Self::World))
            .or_else(|| failure.downcast_ref().cloned().map(Self::Log))
            .unwrap_or_else(|| Self::Device(failure.into()))
    }
}

/// Unwraps a world's or a device's error, because those layers downcast a `Failure` to their own type.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::World(error) => error.into(),
            Error::Device(error) => error.into(),
            other => Self::new(other),
        }
    }
}

/// The message, because this is what `unwrap` and a failed `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

//! The one error type of the host API.

use std::fmt;

use crate::world::WorldError;

/// The result of a call that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It is `Clone` because a context answers every call after a fault with the first cause.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The ranks could not meet, disagreed, or lost one of their number.
    #[error(transparent)]
    World(#[from] WorldError),
    /// A device is absent, refused something, or ran a kernel that faulted.
    #[error(transparent)]
    Device(crate::device::DeviceError),
    /// The heap has no room for an allocation.
    #[error(transparent)]
    HeapFull(#[from] crate::HeapFull),
    /// A buffer was asked for something that its shape, or its place, does not allow.
    #[error(transparent)]
    Buffer(#[from] crate::BufferError),
    /// A kernel cannot be instantiated or launched.
    #[error(transparent)]
    Kernel(#[from] crate::kernel::KernelError),
    /// A setting has a value that Iris cannot use.
    #[error(transparent)]
    Settings(#[from] crate::settings::Error),
    /// Text names no target or stage of the compiler.
    #[error(transparent)]
    UnknownName(#[from] iris_compiler::UnknownName),
    /// Logs, artifacts or the timeline cannot be written.
    #[error(transparent)]
    Log(#[from] crate::log::Error),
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

/// The message, because this is what `unwrap` and a failed `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

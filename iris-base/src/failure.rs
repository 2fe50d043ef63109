//! A rank's first failure.

use std::error::Error;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// An error of any layer. The layer that defines its type gets it back with [`downcast_ref`](Self::downcast_ref).
#[derive(Clone, Debug)]
pub struct Failure(pub Arc<dyn Error + Send + Sync>);

impl Failure {
    /// Wraps `error`.
    pub fn new(error: impl Error + Send + Sync + 'static) -> Self {
        Self(Arc::new(error))
    }

    /// The error, if it is an `E`.
    pub fn downcast_ref<E: Error + 'static>(&self) -> Option<&E> {
        self.0.downcast_ref()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The first thing that went wrong on a rank. Every later call returns it, because later errors only follow from it.
///
/// The rank's world owns it, and the rank's device reports into it.
#[derive(Debug, Default)]
pub struct FirstFailure {
    failure: OnceLock<Failure>,
    is_returned: AtomicBool,
}

impl FirstFailure {
    /// The failure, if there has been one.
    #[inline]
    pub fn get(&self) -> Option<&Failure> {
        self.failure.get()
    }

    /// Keeps `failure` unless an earlier one is here, and gives the one that is kept.
    pub fn report(&self, failure: Failure) -> &Failure {
        self.failure.get_or_init(|| failure)
    }

    /// Records that a call is returning the failure to the application.
    pub fn mark_returned(&self) {
        self.is_returned.store(true, Relaxed);
    }

    /// Whether a call has returned the failure to the application.
    pub fn is_returned(&self) -> bool {
        self.is_returned.load(Relaxed)
    }
}

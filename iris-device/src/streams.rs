//! All the streams of one rank.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Result;
use crate::executor::{Executor, StreamEvent};

/// A rank's streams, the default one first. A stream that its user has dropped stays here, to finish its work and then
/// be used again.
pub struct Streams(Mutex<Vec<Arc<dyn Executor>>>);

impl Streams {
    pub(crate) fn new(default: Arc<dyn Executor>) -> Self {
        Self(Mutex::new(vec![default]))
    }

    /// The default stream.
    pub fn first(&self) -> Arc<dyn Executor> {
        self.0.lock()[0].clone()
    }

    /// Whether any stream but the default one is in use.
    pub fn has_others(&self) -> bool {
        self.0.lock()[1..].iter().any(|stream| Arc::strong_count(stream) > 1)
    }

    /// Reuses a stream that was dropped and is idle, or else calls `create`. A loop that makes a stream in each round
    /// therefore keeps only a few.
    pub(crate) fn reuse_or(
        &self,
        create: impl FnOnce() -> Result<Arc<dyn Executor>>,
    ) -> Result<Arc<dyn Executor>> {
        let is_free = |stream: &&Arc<dyn Executor>| Arc::strong_count(stream) == 1 && stream.is_idle();
        let free = self.0.lock()[1..].iter().find(is_free).cloned();
        free.map_or_else(|| create().inspect(|stream| self.0.lock().push(stream.clone())), Ok)
    }

    /// Waits for every stream, even after one has failed, and gives the first error.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // The lock is not held while waiting: another thread may need a new stream to end the wait.
        let streams = (0..).map_while(|index| self.0.lock().get(index).cloned());
        streams.map(|stream| stream.synchronize()).fold(Ok(()), Result::and)
    }

    /// Records an event on each busy stream. It never waits, and allocates nothing if all streams are idle.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let streams = self.0.lock();
        let busy = streams.iter().filter(|stream| !stream.is_idle());
        busy.map(|stream| stream.clone().checkpoint()).collect::<Result<_>>().map(Checkpoint)
    }
}

/// The work that all of a rank's streams had queued at one moment.
#[derive(Default)]
pub struct Checkpoint(Vec<Arc<dyn StreamEvent>>);

impl Checkpoint {
    /// Whether that work has finished. On a device that has failed it never does.
    pub fn is_reached(&self) -> bool {
        self.0.iter().all(|event| event.is_reached().unwrap_or(false))
    }

    /// Waits until that work has finished.
    pub fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(|event| event.wait())
    }
}

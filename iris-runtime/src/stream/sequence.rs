//! Orders the launches that share some state, whichever streams and threads they come from.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use iris_lang::kernel::Launch;
use parking_lot::Mutex;

use super::{Event, Stream};
use crate::error::Result;

thread_local! {
    /// The sequences of the launch whose arguments this thread is binding, in the order in which all threads lock them.
    static JOINED: RefCell<Vec<Arc<Sequence>>> = const { RefCell::new(Vec::new()) };
    /// Whether that list has any. This flag has no destructor, so a launch reads it with one load.
    static HAS_JOINED: Cell<bool> = const { Cell::new(false) };
}

/// Launches that run one after another, in the order in which the host queued them.
#[derive(Default)]
pub(crate) struct Sequence {
    /// The stream of the latest launch, and that launch's end unless it was captured into a graph.
    latest: Mutex<Option<(Stream, Option<Event>)>>,
}

impl Sequence {
    /// Adds the launch whose arguments this thread is binding.
    pub(crate) fn join(self: &Arc<Self>) {
        JOINED.with_borrow_mut(|joined| {
            if let Err(place) = joined.binary_search_by_key(&Arc::as_ptr(self), Arc::as_ptr) {
                joined.insert(place, self.clone());
            }
        });
        HAS_JOINED.set(true);
    }

    /// Takes the sequences that the current launch has joined. Every launch ends with this, even a refused one.
    #[cold]
    pub(crate) fn take_joined() -> Vec<Arc<Self>> {
        if HAS_JOINED.replace(false) { JOINED.take() } else { Vec::new() }
    }

    /// Queues `launch`, after the earlier launches of each sequence that it has joined.
    #[inline(always)]
    pub(crate) fn submit(stream: &Stream, launch: Launch<'_>) -> Result<()> {
        if HAS_JOINED.get() { Self::submit_joined(stream, launch) } else { stream.submit(launch) }
    }

    #[inline(never)]
    fn submit_joined(stream: &Stream, launch: Launch<'_>) -> Result<()> {
        Self::submit_in(&Self::take_joined(), stream, launch)
    }

    fn submit_in(sequences: &[Arc<Self>], stream: &Stream, launch: Launch<'_>) -> Result<()> {
        match sequences {
            [] => stream.submit(launch),
            [first, rest @ ..] => first.append(stream, || Self::submit_in(rest, stream, launch)),
        }
    }

    /// Has `queue` put work on `stream`. That work starts once the sequence's earlier work has finished.
    pub(crate) fn append(&self, stream: &Stream, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        let is_captured = stream.is_capturing()?;
        let mut latest = self.latest.lock();
        // No event may lead into a capture or out of one. The application synchronises before it begins one.
        match latest.as_ref().filter(|(earlier, _)| earlier != stream) {
            Some((_, Some(end))) if !is_captured => stream.wait(end)?,
            // The launch is earlier in this capture, or in a graph that its stream may be replaying.
            Some((earlier, None)) if earlier.is_capturing()? == is_captured => {
                stream.wait(&earlier.record()?)?
            }
            _ => {}
        }
        queue()?;
        *latest = Some((stream.clone(), (!is_captured).then(|| stream.record()).transpose()?));
        Ok(())
    }
}

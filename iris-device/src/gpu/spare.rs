//! Spare contexts, which run the launches that would get stuck in the primary context of an NVIDIA GPU.
//!
//! A load waits only for the kernels of its own context, and the GPU gives each context time slices on all its
//! multiprocessors. So a kernel in a spare context runs no matter what the primary context is waiting for. Two events
//! keep the launch in its place in its stream. A context costs memory and time slices are slow, so this is the last
//! resort.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use iris_observe::log;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::GpuBackend;
use super::driver::cuda::{self, in_context};
use super::driver::{Call, Driver, RawContext, RawFunction, RawLaunch, RawStream};
use super::module::Module;
use super::retry::{LONG_DELAY, Retry, SHORT_DELAY};
use super::scheduler::TrackedStream;
use super::session::Session;

/// The most spare contexts on one GPU.
const MAX_SPARES: usize = 16;

/// While this many are busy, a launch that is behind its own stream's waiting kernel gets no spare context. Such a
/// launch keeps its context until the wait ends, so a slow peer could otherwise cost one context for each new kernel.
const MAX_BUSY_SPARES: usize = 4;

/// A GPU's spare contexts. Each has its own lock, since a launch can block in the driver.
#[derive(Default)]
pub(super) struct SpareContexts([Mutex<Option<SpareContext>>; MAX_SPARES]);

pub(super) struct SpareContext {
    queue: Queue,
    /// The stream of the primary context whose launch ran here last. Only it may use the context while that is busy.
    client: Option<RawStream>,
    /// The kernels that are loaded here, by [`Module::key`].
    functions: HashMap<usize, RawFunction>,
}

/// A stream, and the context that it belongs to.
#[derive(Clone, Copy)]
struct Queue {
    context: RawContext,
    stream: RawStream,
}

impl Queue {
    /// Makes `calls` in the stream's context. The primary context is bound already, and is never pushed.
    fn call<T>(self, session: Session, calls: impl FnOnce() -> Call<T>) -> Call<T> {
        if self.context == session.primary_context { calls() } else { in_context(self.context, calls) }
    }
}

impl SpareContext {
    fn create(session: Session) -> Call<Self> {
        let context = cuda::create_context(session.driver, session.ordinal)?;
        let stream = in_context(context, || session.driver.create_stream()).inspect_err(|_| {
            // SAFETY: nothing else knows of the context.
            drop(session.free_on_drop(move |_| unsafe { cuda::destroy_context(context) }));
        })?;
        log::info!(session, Device, "made a spare context on {}", session.name);
        Ok(Self { queue: Queue { context, stream }, client: None, functions: HashMap::new() })
    }

    fn is_idle(&self, driver: &Driver) -> bool {
        in_context(self.queue.context, || driver.is_idle(self.queue.stream)).unwrap_or(false)
    }

    /// Loads `module`, unless it is loaded. A load needs the context to be idle.
    pub(super) fn load(&mut self, driver: &Driver, module: &Module) -> Call<RawFunction> {
        if let Some(&function) = self.functions.get(&module.key()) {
            return Ok(function);
        }
        let function = in_context(self.queue.context, || module.load(driver))?;
        self.functions.insert(module.key(), function);
        Ok(function)
    }
}

impl SpareContexts {
    /// Destroys all but `keep` of the idle contexts. As for any free, no kernel of the primary context may be waiting.
    pub(super) fn trim(&self, driver: &Driver, keep: usize) -> Call {
        let idle = self.unlocked().filter(|slot| slot.as_ref().is_some_and(|spare| spare.is_idle(driver)));
        // SAFETY: the context has left its slot, so nothing else knows of it.
        let destroy = |spare: SpareContext| unsafe { cuda::destroy_context(spare.queue.context) };
        idle.skip(keep).filter_map(|mut slot| slot.take()).map(destroy).fold(Ok(()), Result::and)
    }

    fn count_busy(&self, driver: &Driver) -> usize {
        let available =
            self.unlocked().filter(|slot| slot.as_ref().is_none_or(|spare| spare.is_idle(driver)));
        MAX_SPARES - available.count()
    }

    fn find(
        &self,
        is_suitable: impl Fn(&SpareContext) -> bool,
    ) -> Option<MappedMutexGuard<'_, SpareContext>> {
        let mut spares = self.unlocked().filter_map(|slot| MutexGuard::try_map(slot, Option::as_mut).ok());
        spares.find(|spare| is_suitable(spare))
    }

    /// Locks, one by one, the slots that no other thread is using.
    fn unlocked(&self) -> impl Iterator<Item = MutexGuard<'_, Option<SpareContext>>> {
        self.0.iter().filter_map(Mutex::try_lock)
    }
}

impl GpuBackend {
    /// A spare context that can take `module` for `stream`, if the call has been retried for long enough. The
    /// primary context must be bound.
    pub(super) fn find_spare_context(
        &self,
        module: &Module,
        retry: &mut Retry<'_>,
        stream: Option<&TrackedStream>,
    ) -> Option<MappedMutexGuard<'_, SpareContext>> {
        let (session, driver, spares) = (&self.session, self.session.driver, &self.session.spare_contexts);
        if !self.can_use_spare_contexts {
            retry.no_spare.get_or_insert_with(|| "this GPU cannot share a heap between contexts".into());
        }
        if retry.no_spare.is_some() || !retry.has_lasted(SHORT_DELAY) {
            return None;
        }
        let client = stream.map(|stream| stream.raw);
        let is_ready = |spare: &SpareContext| {
            spare.functions.contains_key(&module.key()) && (spare.client == client || spare.is_idle(driver))
        };
        if let Some(spare) = spares.find(is_ready) {
            return Some(spare);
        }
        // A launch that is only behind its own stream's waiting kernel could not have started yet, so it can wait longer.
        let can_wait =
            |stream| session.ranks.load(Relaxed) == 1 && !session.scheduler.is_another_waiting(stream);
        if !retry.has_lasted(LONG_DELAY) || !retry.has_stalled() && stream.is_some_and(can_wait) {
            return None;
        }
        spares.find(|spare| spare.is_idle(driver)).or_else(|| {
            let slot = spares.unlocked().find(|slot| slot.is_none())?;
            let spare =
                SpareContext::create(*session).map_err(|error| retry.no_spare = Some(error.to_string()));
            spare.ok().map(|spare| MutexGuard::map(slot, |slot| slot.insert(spare)))
        })
    }

    /// Makes `launch` in a spare context, in its place in `stream`. Gives false if there is no context for it yet.
    ///
    /// # Safety
    /// As for [`Driver::launch`]. `arguments` are the values of the launch's parameters.
    pub(super) unsafe fn launch_in_spare_context(
        &self,
        module: &Module,
        retry: &mut Retry<'_>,
        stream: &TrackedStream,
        launch: &RawLaunch<'_>,
        arguments: &[u64],
    ) -> Call<bool> {
        let (session, driver) = (self.session, self.session.driver);
        if session.spare_contexts.count_busy(driver) >= MAX_BUSY_SPARES && stream.may_be_waiting() {
            return Ok(false);
        }
        let Some(mut spare) = self.find_spare_context(module, retry, Some(stream)) else { return Ok(false) };
        let (own, other) = (Queue { context: session.primary_context, stream: stream.raw }, spare.queue);
        // Heaps belong to the GPU, but memory that the application allocated may belong to the primary context.
        for &word in arguments {
            if cuda::is_accessible(word)? && !in_context(other.context, || cuda::is_accessible(word))? {
                retry.no_spare = Some("an argument is memory of the primary context".into());
                return Ok(false);
            }
        }
        let function = spare.load(driver, module)?;
        spare.client = Some(stream.raw);

        let _admission = session.scheduler.admit_foreign_wait(stream);
        let _alone = stream.queuing.write();
        order(session, own, other)?;
        // SAFETY: the caller's promise is the same.
        in_context(other.context, || unsafe { driver.launch(function, other.stream, launch) })?;
        order(session, other, own).map(|()| true)
    }
}

/// Makes later work on `then` wait for what is queued on `first`. The primary context must be bound.
fn order(session: Session, first: Queue, then: Queue) -> Call {
    let driver = session.driver;
    let event = first.call(session, || driver.create_event(false))?;
    let recorded = first.call(session, || driver.record(event, first.stream));
    let ordered = recorded.and_then(|()| then.call(session, || driver.wait(then.stream, event)));
    // SAFETY: nothing else has the handle.
    ordered.and(first.call(session, || unsafe { driver.destroy_event(event) }))
}

//! Spare contexts, which run the launches that would get stuck in a GPU's primary context.
//!
//! A load waits only for the kernels of its own context, and the GPU gives each context time slices on all its
//! multiprocessors. So a kernel in a spare context runs whatever the primary one is waiting for. Two events keep it in
//! its place in its stream. A spare context costs memory and its time slices are slow, so it is the last resort.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use super::Gpu;
use super::contexts::Contexts;
use super::driver::{Call, Driver, RawContext, RawFunction, RawLaunch, RawStream};
use super::module::Module;
use super::retry::Hold;
use super::scheduler::stream::Tracked;
use super::session::Session;
use crate::error::Result;
use crate::log;

/// The most spare contexts on one card.
const MAX_SPARES: usize = 16;

/// A launch behind its own stream's waiting kernel gets no spare context while this many are busy. It would keep the
/// context until that wait ends, so a slow peer could otherwise cost one for each new kernel.
const MAX_BUSY_SPARES: usize = 4;

/// How long a launch is held before it goes to a spare context that has its kernel.
pub(super) const SHORT_HOLD: Duration = Duration::from_millis(2);

/// How long it is held before a spare context loads the kernel, or is made: about what making one takes.
pub(super) const LONG_HOLD: Duration = Duration::from_millis(300);

/// A card's spare contexts. Each has its own lock, since a launch can block in the driver.
#[derive(Default)]
pub(super) struct Spares([Mutex<Option<Spare>>; MAX_SPARES]);

struct Spare {
    context: RawContext,
    stream: RawStream,
    /// The stream of the primary context whose launch it ran last. Until it is idle it serves no other.
    client: Option<RawStream>,
    /// By the address of the compiled code.
    functions: HashMap<usize, RawFunction>,
}

type Slot = MutexGuard<'static, Option<Spare>>;

fn key(module: &Module) -> usize {
    std::ptr::from_ref(module.compiled).addr()
}

impl Spare {
    fn create(session: Session, contexts: &dyn Contexts) -> Call<Self> {
        let context = contexts.create_context(session.card.ordinal)?;
        let stream = session.attempt_in(context, |driver| driver.create_stream()).inspect_err(|_| {
            // SAFETY: nothing else knows of it.
            session.free(move |driver| unsafe { destroy(driver, context) });
        })?;
        log::info!(session, Device, "made a spare context on {}", session.card.name());
        Ok(Self { context, stream, client: None, functions: HashMap::new() })
    }

    fn is_idle(&self, session: Session) -> bool {
        session.attempt_in(self.context, |driver| driver.is_idle(self.stream)).unwrap_or(false)
    }

    /// It must be idle unless it has the kernel.
    fn function(&mut self, session: Session, module: &Module) -> Result<RawFunction> {
        if let Some(&function) = self.functions.get(&key(module)) {
            return Ok(function);
        }
        let function = session.call_in(self.context, |driver| module.load(driver))?;
        self.functions.insert(key(module), function);
        Ok(function)
    }
}

/// # Safety
/// Nothing may use the context afterwards.
unsafe fn destroy(driver: &dyn Driver, context: RawContext) -> Call {
    // SAFETY: the caller's promise is the same.
    driver.contexts().map_or(Ok(()), |contexts| unsafe { contexts.destroy_context(context) })
}

impl Spares {
    /// Destroys all but `keep` of those that are idle. The primary context must be clear, as for any free.
    pub(super) fn trim(&'static self, session: Session, keep: usize) {
        for mut slot in self.idle(session).skip(keep) {
            if let Some(Spare { context, .. }) = slot.take() {
                // SAFETY: it has left its slot, so nothing else knows of it. A failure is only logged.
                let _ = session.call(|driver| unsafe { destroy(driver, context) });
            }
        }
    }

    fn idle(&'static self, session: Session) -> impl Iterator<Item = Slot> {
        self.unlocked().filter(move |slot| slot.as_ref().is_some_and(|spare| spare.is_idle(session)))
    }

    fn count_busy(&'static self, session: Session) -> usize {
        let is_available = |slot: &Slot| slot.as_ref().is_none_or(|spare| spare.is_idle(session));
        MAX_SPARES - self.unlocked().filter(is_available).count()
    }

    fn unlocked(&'static self) -> impl Iterator<Item = Slot> {
        self.0.iter().filter_map(|slot| match slot.try_lock() {
            Ok(slot) => Some(slot),
            Err(TryLockError::Poisoned(slot)) => Some(slot.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        })
    }
}

impl Gpu {
    /// A spare context that can take `module` for `stream`, if the call has been held long enough to need one.
    fn find_spare(&self, module: &Module, hold: &mut Hold<'_>, stream: Option<&Tracked>) -> Option<Slot> {
        let (session, card) = (self.session, self.session.card);
        if hold.no_spare.is_some() {
            return None;
        }
        let Some(contexts) = card.driver.contexts().filter(|_| self.environment.is_vmm()) else {
            hold.no_spare = Some("this GPU cannot share a heap between contexts".into());
            return None;
        };
        if !hold.has_lasted(SHORT_HOLD) {
            return None;
        }
        let client = stream.map(|stream| stream.raw);
        let is_ready = |spare: &Spare| {
            spare.functions.contains_key(&key(module)) && (spare.client == client || spare.is_idle(session))
        };
        if let Some(slot) = card.spares.unlocked().find(|slot| slot.as_ref().is_some_and(is_ready)) {
            return Some(slot);
        }
        // A launch behind its own stream's waiting kernel could not have started yet, so holding it loses little.
        let is_only_behind_its_stream = |stream| {
            card.ranks.load(Relaxed) == 1
                && session.attempt(|driver| Ok(!card.gate.waits_beside(driver, stream))).unwrap_or(false)
        };
        if !hold.has_lasted(LONG_HOLD) || !hold.has_stalled() && stream.is_some_and(is_only_behind_its_stream)
        {
            return None;
        }
        if let Some(slot) = card.spares.idle(session).next() {
            return Some(slot);
        }
        let mut slot = card.spares.unlocked().find(|slot| slot.is_none())?;
        *slot = Spare::create(session, contexts)
            .inspect_err(|error| hold.no_spare = Some(error.to_string()))
            .ok();
        slot.is_some().then_some(slot)
    }

    /// Loads `module` into a spare context. Gives false if there is none yet.
    pub(super) fn load_in_spare_context(
        &self,
        module: &Module,
        hold: &mut Hold<'_>,
        stream: Option<&Tracked>,
    ) -> Result<bool> {
        let mut slot = self.find_spare(module, hold, stream);
        let Some(spare) = slot.as_deref_mut().and_then(Option::as_mut) else { return Ok(false) };
        spare.function(self.session, module).map(|_| true)
    }

    /// Makes `launch` in a spare context, in its place in `stream`. Gives false if there is none yet.
    ///
    /// # Safety
    /// As for [`Queues::launch`](super::driver::Queues::launch). `arguments` are the values of its parameters.
    pub(super) unsafe fn launch_in_spare_context(
        &self,
        module: &Module,
        hold: &mut Hold<'_>,
        stream: &Tracked,
        launch: &mut RawLaunch<'_>,
        arguments: &[u64],
    ) -> Result<bool> {
        let session = self.session;
        if session.card.spares.count_busy(session) >= MAX_BUSY_SPARES
            && session.call(|driver| Ok(stream.may_be_waiting(driver)))?
        {
            return Ok(false);
        }
        let mut slot = self.find_spare(module, hold, Some(stream));
        let Some(spare) = slot.as_deref_mut().and_then(Option::as_mut) else { return Ok(false) };
        // Heaps belong to the GPU, but memory that the application allocated may belong to the primary context.
        let reaches = |context, address| {
            session.call_in(context, |driver| driver.contexts().map_or(Ok(false), |it| it.reaches(address)))
        };
        for &word in arguments {
            if reaches(session.card.context, word)? && !reaches(spare.context, word)? {
                hold.no_spare = Some("an argument is memory of the primary context".into());
                return Ok(false);
            }
        }
        let function = spare.function(session, module)?;
        spare.client = Some(stream.raw);

        let _admission = session.card.gate.admit_foreign_wait(stream);
        let _alone = stream.queuing_alone();
        let (own, other) = ((session.card.context, stream.raw), (spare.context, spare.stream));
        order(session, own, other)?;
        // SAFETY: the caller's promise is the same.
        session.call_in(spare.context, |driver| unsafe { driver.launch(function, spare.stream, launch) })?;
        order(session, other, own).map(|()| true)
    }
}

/// Makes later work on the stream `then` wait for what is queued on `first`. Each comes with its context.
fn order(session: Session, first: (RawContext, RawStream), then: (RawContext, RawStream)) -> Result<()> {
    let event = session.call_in(first.0, |driver| driver.create_event(false))?;
    let outcome = session
        .call_in(first.0, |driver| driver.record(event, first.1))
        .and_then(|()| session.call_in(then.0, |driver| driver.wait(then.1, event)));
    // SAFETY: nothing else holds the handle. The driver keeps the event until it is reached.
    outcome.and(session.call_in(first.0, |driver| unsafe { driver.destroy_event(event) }))
}

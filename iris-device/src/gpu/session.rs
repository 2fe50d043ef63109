//! One GPU, as all the ranks of this process share it.

use std::sync::atomic::AtomicU64;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use iris_compiler::Target;

use super::driver::{self, Call, Driver, Identity, Ordinal, Properties, RawContext};
use super::module::Module;
use super::retry::Hold;
use super::scheduler::{Deferred, Gate};
use super::spare::Spares;
use crate::code::OnceMap;
use crate::error::Result;
use crate::log::{self, Origin, Source};
use crate::monitor::Monitor;
use crate::{DeviceError, DeviceKind, DriverError, lock};

/// A long wait is reported again and again while it lasts, much more often than this.
const LONG_WAIT_IS_OVER_AFTER: Duration = Duration::from_millis(500);

/// It lives as long as the process, with its context, streams and modules: a context is slow to make.
pub(super) struct Card {
    pub driver: &'static dyn Driver,
    pub ordinal: Ordinal,
    pub identity: Identity,
    pub properties: Properties,
    /// The primary one.
    pub context: RawContext,
    pub gate: Gate,
    pub spares: Spares,
    /// How many ranks have it open, of any world.
    pub ranks: AtomicU64,
    /// By the address of the code.
    pub modules: OnceMap<usize, &'static Module>,
    /// When a rank last found that one of its kernels was in a long wait.
    last_long_wait: Mutex<Option<Instant>>,
}

/// A card in the hands of one rank, which its errors are logged for.
#[derive(Clone, Copy)]
pub(super) struct Session {
    pub card: &'static Card,
    pub origin: Origin,
}

impl Source for Session {
    fn origin(&self) -> Origin {
        self.origin
    }
}

impl Session {
    pub(super) fn open(driver: &'static dyn Driver, ordinal: Ordinal, origin: Origin) -> Result<Self> {
        static CARDS: LazyLock<OnceMap<(DeviceKind, Ordinal), &'static Card>> =
            LazyLock::new(OnceMap::default);
        let open = || {
            let properties = driver.properties(ordinal)?;
            Ok(Card {
                driver,
                ordinal,
                identity: driver.identity(ordinal)?,
                context: driver.retain_context(ordinal)?,
                gate: Gate::new(properties.multiprocessors, driver.queue_variable().queues()),
                properties,
                spares: Spares::default(),
                ranks: AtomicU64::new(0),
                modules: OnceMap::default(),
                last_long_wait: Mutex::default(),
            })
        };
        let card = CARDS.get_or_try_make((driver.kind(), ordinal), || {
            open().map(|card| &*Box::leak(Box::new(card))).map_err(|error| report(origin, error))
        })?;
        Ok(Self { card, origin })
    }

    /// Makes driver calls in the card's context, which stays bound to the thread.
    #[inline]
    pub(super) fn call<T>(&self, calls: impl FnOnce(&dyn Driver) -> Call<T>) -> Result<T> {
        self.attempt(calls).map_err(|error| report(self.origin, error))
    }

    /// As [`call`](Self::call), where a failure is an answer and is not logged as an error.
    #[inline]
    pub(super) fn attempt<T>(&self, calls: impl FnOnce(&dyn Driver) -> Call<T>) -> Call<T> {
        self.card.driver.bind(self.card.context)?;
        calls(self.card.driver)
    }

    /// As [`call`](Self::call), in any context of the card. The primary one is bound again afterwards.
    pub(super) fn call_in<T>(
        &self,
        context: RawContext,
        calls: impl FnOnce(&dyn Driver) -> Call<T>,
    ) -> Result<T> {
        self.attempt_in(context, calls).map_err(|error| report(self.origin, error))
    }

    /// As [`call_in`](Self::call_in), where a failure is not logged.
    pub(super) fn attempt_in<T>(
        &self,
        context: RawContext,
        calls: impl FnOnce(&dyn Driver) -> Call<T>,
    ) -> Call<T> {
        self.attempt(|driver| match driver.contexts().filter(|_| context != self.card.context) {
            None => calls(driver),
            Some(contexts) => {
                contexts.push_context(context)?;
                let outcome = calls(driver);
                contexts.pop_context().and(outcome)
            }
        })
    }

    /// As [`call`](Self::call), for calls that take `bytes` of memory or of addresses.
    pub(super) fn allocate<T>(&self, bytes: u64, calls: impl FnOnce(&dyn Driver) -> Call<T>) -> Result<T> {
        self.call(calls).map_err(|error| match error {
            DeviceError::Driver(error) if error.code == driver::OUT_OF_MEMORY => {
                DeviceError::OutOfMemory { device: self.card.driver.kind(), bytes, cause: error.to_string() }
            }
            error => error,
        })
    }

    /// Runs `load`, which loads a kernel or makes a stream, unless the driver could block it behind a waiting kernel.
    pub(super) fn when_safe_to_load<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        if !self.card.driver.loads_synchronize() {
            return load().map(Some);
        }
        self.call(|driver| Ok(self.card.gate.if_clear(driver, load)))?.transpose()
    }

    /// Makes calls that free something, now or later. A failure is only logged.
    pub(super) fn free(self, calls: impl FnOnce(&dyn Driver) -> Call + Send + 'static) {
        self.free_when(|| true, calls);
    }

    pub(super) fn free_when(
        self,
        is_due: impl Fn() -> bool + Send + 'static,
        calls: impl FnOnce(&dyn Driver) -> Call + Send + 'static,
    ) {
        let free = Deferred { is_due: Box::new(is_due), run: Box::new(move || drop(self.call(calls))) };
        let _ = self.call(|driver| {
            self.card.gate.free(driver, free);
            Ok(())
        });
    }

    pub(super) fn add_stream(&self, monitor: &Monitor) -> Result<()> {
        let mut hold = Hold::new(monitor);
        loop {
            if let Some(raw) = self.when_safe_to_load(|| self.call(|driver| driver.create_stream()))? {
                self.card.gate.add_stream(raw);
                return Ok(());
            }
            hold.wait_to("create a stream")?;
        }
    }

    pub(super) fn target(&self) -> Result<Target> {
        let device = self.card.driver.kind();
        self.card.properties.target.clone().map_err(|architecture| DeviceError::Unavailable {
            device,
            cause: format!("{} is {architecture}, which Iris does not compile for", self.card.name()),
            remedy: match device {
                DeviceKind::Cuda => "Use a GPU of sm_80 or later, or set IRIS_DEVICE=cpu",
                _ => "Use gfx90a, gfx942, gfx950, gfx1100 or gfx1201, or set IRIS_DEVICE=cpu",
            },
        })
    }
}

impl Card {
    pub(super) fn name(&self) -> String {
        format!("{}:{} ({})", self.driver.kind(), self.ordinal, self.properties.name)
    }

    pub(super) fn note_long_wait(&self) {
        *lock(&self.last_long_wait) = Some(Instant::now());
    }

    /// Whether a kernel on this GPU has been at one wait for a long time, and still is.
    pub(super) fn has_long_wait(&self) -> bool {
        lock(&self.last_long_wait).is_some_and(|seen| seen.elapsed() < LONG_WAIT_IS_OVER_AFTER)
    }
}

#[cold]
fn report(origin: Origin, error: DriverError) -> DeviceError {
    log::error!(origin, Device, "{error}");
    DeviceError::Driver(error)
}

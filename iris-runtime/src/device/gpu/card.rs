//! One GPU, as all the ranks of this process share it.

use std::ffi::CString;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use iris_compiler::{Compiled, Target};

use super::driver::{self, Call, Driver, Identity, Ordinal, Properties, RawContext, RawFunction};
use super::gate::{Free, Gate};
use crate::device::code::Shelf;
use crate::device::error::Result;
use crate::device::monitor::Monitor;
use crate::device::{DeviceError, DeviceKind, DriverError};
use crate::log::{self, Origin, Source};

/// It lives as long as the process, with its context, streams and modules: a context is slow to make.
pub(super) struct Card {
    pub driver: &'static dyn Driver,
    pub ordinal: Ordinal,
    pub identity: Identity,
    pub properties: Properties,
    pub context: RawContext,
    pub gate: Gate,
    /// How many ranks have it open.
    pub ranks: AtomicU64,
    has_warned: AtomicBool,
    /// By the address of the code.
    functions: Shelf<usize, Function>,
}

/// A kernel that is loaded on a card.
#[derive(Clone, Copy)]
pub(super) struct Function {
    pub raw: RawFunction,
    /// The shared memory that each launch asks for.
    pub shared_bytes: u32,
    /// The programs that the whole card holds at once.
    pub resident: u64,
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
        static CARDS: LazyLock<Shelf<(DeviceKind, Ordinal), &'static Card>> = LazyLock::new(Shelf::default);
        let open = || {
            Ok(Card {
                driver,
                ordinal,
                identity: driver.identity(ordinal)?,
                properties: driver.properties(ordinal)?,
                context: driver.retain_context(ordinal)?,
                gate: Gate::default(),
                ranks: AtomicU64::new(0),
                has_warned: AtomicBool::new(false),
                functions: Shelf::default(),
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

    /// As [`call`](Self::call), for calls that take `bytes` of memory or of addresses.
    pub(super) fn allocate<T>(&self, bytes: u64, calls: impl FnOnce(&dyn Driver) -> Call<T>) -> Result<T> {
        self.call(calls).map_err(|error| match error {
            DeviceError::Driver(error) if error.code == driver::OUT_OF_MEMORY => {
                DeviceError::OutOfMemory { device: self.card.driver.kind(), bytes, cause: error.to_string() }
            }
            error => error,
        })
    }

    /// As [`call`](Self::call), for calls that must not start behind a waiting kernel.
    pub(super) fn when_clear<T>(
        &self,
        monitor: &Monitor,
        action: &str,
        calls: impl FnOnce(&dyn Driver) -> Call<T>,
    ) -> Result<T> {
        self.call(|_| Ok(()))?;
        self.card.gate.when_clear(self.card.driver, monitor, action, || self.call(calls))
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
        let free = Free { is_due: Box::new(is_due), run: Box::new(move || drop(self.call(calls))) };
        let _ = self.call(|driver| {
            self.card.gate.free(driver, free);
            Ok(())
        });
    }

    pub(super) fn add_stream(&self, monitor: &Monitor) -> Result<()> {
        let raw = self.when_clear(monitor, "create a stream", |driver| driver.create_stream())?;
        self.card.gate.add_stream(raw);
        Ok(())
    }

    /// Streams on one hardware queue hold each other up, so a kernel may wait for one that is stuck behind it.
    pub(super) fn warn_of_shared_queues(&self) {
        let (variable, default) = self.card.driver.hardware_queues();
        let queues =
            std::env::var(variable).ok().and_then(|value| value.trim().parse().ok()).unwrap_or(default);
        let (streams, _) = self.card.gate.count_streams();
        if streams > queues && !self.card.has_warned.swap(true, Relaxed) {
            log::warn!(
                self,
                Device,
                "{streams} streams share {queues} hardware queues on {}, so kernels that wait for each other may \
                 time out. Set {variable}={streams}",
                self.card.name()
            );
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

    /// Loads `compiled`, unless a rank of this process has.
    pub(super) fn load(
        &self,
        monitor: &Monitor,
        name: &str,
        compiled: &'static Compiled,
    ) -> Result<Function> {
        self.card.functions.get_or_try_make(std::ptr::from_ref(compiled).addr(), || {
            let entry = CString::new(&*compiled.entry)
                .map_err(|error| iris_compiler::Error::Load(error.to_string()))?;
            self.when_clear(monitor, &format!("load kernel `{name}`"), |driver| {
                let shared_bytes = compiled.dynamic_shared_bytes() as u32;
                let raw = driver.load(&compiled.code, &entry, shared_bytes)?;
                let Properties { multiprocessors, cooperative, .. } = self.card.properties;
                let each =
                    if cooperative { driver.occupancy(raw, compiled.threads, shared_bytes)? } else { 0 };
                Ok(Function { raw, shared_bytes, resident: u64::from(each) * u64::from(multiprocessors) })
            })
        })
    }
}

impl Card {
    pub(super) fn name(&self) -> String {
        format!("{}:{} ({})", self.driver.kind(), self.ordinal, self.properties.name)
    }
}

#[cold]
fn report(origin: Origin, error: DriverError) -> DeviceError {
    log::error!(origin, Device, "{error}");
    DeviceError::Driver(error)
}

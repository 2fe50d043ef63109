//! A kernel's code on one card.

use std::ffi::CString;
use std::sync::OnceLock;

use iris_compiler::Compiled;

use super::Gpu;
use super::driver::{Call, Driver, RawFunction};
use super::retry::Hold;
use super::scheduler::stream::Tracked;
use super::session::Session;
use super::spare::LONG_HOLD;
use crate::DeviceError;
use crate::error::Result;

/// Why a kernel is being loaded.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    Launch {
        grid: [u32; 3],
        stream: &'a Tracked,
    },
    Prepare,
    /// A peer may need it. That is worth a short wait, but no spare context.
    EmptyLaunch,
}

/// It lives as long as the process, and all ranks on the card share it.
pub(super) struct Module {
    pub compiled: &'static Compiled,
    entry: CString,
    /// The blocks that one multiprocessor holds at once. Known from the first load, into whichever context.
    occupancy: OnceLock<u32>,
    /// The kernel in the primary context. Waiting kernels can put that load off.
    primary: OnceLock<RawFunction>,
}

impl Module {
    /// Loads `compiled`, unless a rank of this process has.
    pub(super) fn get(
        gpu: &Gpu,
        name: &str,
        compiled: &'static Compiled,
        purpose: Purpose<'_>,
    ) -> Result<&'static Self> {
        let session = gpu.session;
        session.card.modules.get_or_try_make(std::ptr::from_ref(compiled).addr(), || {
            let entry = CString::new(&*compiled.entry)
                .map_err(|error| iris_compiler::Error::Load(error.to_string()))?;
            let module = Self { compiled, entry, occupancy: OnceLock::new(), primary: OnceLock::new() };
            let mut hold = Hold::new(&gpu.monitor);
            while module.load_if_clear(session)?.is_none() {
                let stream = match purpose {
                    Purpose::Launch { stream, .. } => Some(stream),
                    Purpose::Prepare => None,
                    Purpose::EmptyLaunch if hold.has_lasted(LONG_HOLD) => {
                        return Err(DeviceError::BehindWait { action: format!("load kernel `{name}`") });
                    }
                    Purpose::EmptyLaunch => {
                        hold.pause()?;
                        continue;
                    }
                };
                if gpu.load_in_spare_context(&module, &mut hold, stream)? {
                    let module = &*Box::leak(Box::new(module));
                    session.card.gate.defer_load(move || {
                        // A failure is logged here, and returned by the kernel's next launch.
                        let _ = module.load_in_primary(session);
                        session.card.spares.trim(session, 1);
                    });
                    return Ok(module);
                }
                hold.wait_to(format_args!("load kernel `{name}`"))?;
            }
            Ok(Box::leak(Box::new(module)))
        })
    }

    #[inline]
    pub(super) fn primary(&self) -> Option<RawFunction> {
        self.primary.get().copied()
    }

    /// At least 1: a kernel that fits nowhere is the driver's to refuse.
    pub(super) fn occupancy(&self) -> u32 {
        self.occupancy.get().map_or(1, |&blocks| blocks.max(1))
    }

    /// The kernel in the primary context, unless loading it now could block behind a waiting kernel.
    pub(super) fn load_if_clear(&self, session: Session) -> Result<Option<RawFunction>> {
        session.when_safe_to_load(|| self.load_in_primary(session))
    }

    fn load_in_primary(&self, session: Session) -> Result<RawFunction> {
        if let Some(function) = self.primary() {
            return Ok(function);
        }
        let function = session.call(|driver| self.load(driver))?;
        Ok(*self.primary.get_or_init(|| function))
    }

    /// Loads it into the context that is bound, which must have no waiting kernel.
    pub(super) fn load(&self, driver: &dyn Driver) -> Call<RawFunction> {
        let shared_bytes = self.compiled.dynamic_shared_bytes() as u32;
        let function = driver.load(&self.compiled.code, &self.entry, shared_bytes)?;
        if self.occupancy.get().is_none() {
            let blocks = driver.occupancy(function, self.compiled.threads, shared_bytes)?;
            self.occupancy.get_or_init(|| blocks);
        }
        Ok(function)
    }
}

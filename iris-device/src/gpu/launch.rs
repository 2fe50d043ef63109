//! Gets a launch to the driver so that it cannot be stuck behind a kernel that waits for it.
//!
//! A launch that the [gate](super::scheduler) does not admit is held on the host for a moment, since most waits are short.
//! Then it goes to a [spare context](super::spare). Where there can be none, the conflict decides: see
//! [`Gpu::without_spare_context`].

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, ptr};

use iris_ir::abi::MAX_GRID;

use super::driver::{RawFunction, RawLaunch};
use super::hardware_queues::MAX_QUEUES;
use super::module::Purpose;
use super::retry::Hold;
use super::scheduler::Conflict;
use super::scheduler::residency::Blocks;
use super::scheduler::stream::{Admission, Tracked};
use super::spare::{LONG_HOLD, SHORT_HOLD};
use super::{Entry, Gpu};
use crate::DeviceError;
use crate::error::Result;
use crate::executor::programs;
use crate::log;
use iris_lang::kernel::Launch;

/// A launch with up to this many parameters allocates nothing.
const INLINE_PARAMETERS: usize = 32;

impl Gpu {
    /// A cooperative grid is an ordinary launch too. A driver may run its own cooperative launches one at a time, and
    /// kernels need nothing from it but room for all their blocks, which the gate sees to.
    ///
    /// # Safety
    /// As for [`Executor::launch`](crate::stream::Executor::launch).
    #[inline]
    pub(super) unsafe fn launch(&self, stream: &Tracked, launch: &Launch<'_>) -> Result<()> {
        let entry = self.entry(launch.kernel, Purpose::Launch { grid: launch.grid, stream })?;
        if launch.grid[0] > entry.max_programs {
            let (kernel, limit) =
                (launch.kernel.ir().name.clone(), [entry.max_programs, MAX_GRID[1], MAX_GRID[2]]);
            return Err(DeviceError::GridTooLarge { kernel, grid: launch.grid, limit });
        }
        if launch.cooperative && programs(launch.grid) > self.cooperative_limit(entry) {
            return Err(DeviceError::cooperative_too_large(launch, self.cooperative_limit(entry)));
        }

        let (mut inline, mut spilled) = ([ptr::null_mut::<c_void>(); INLINE_PARAMETERS], Vec::new());
        let parameters = inline.get_mut(..=launch.args.len()).unwrap_or_else(|| {
            spilled.resize(launch.args.len() + 1, ptr::null_mut());
            &mut spilled
        });
        // The driver reads each parameter's own size, which is the low bytes of its word.
        for (parameter, word) in
            parameters.iter_mut().zip([&self.environment.address].into_iter().chain(launch.args))
        {
            *parameter = ptr::from_ref(word).cast_mut().cast();
        }
        let raw = &mut RawLaunch {
            grid: launch.grid,
            threads: entry.threads,
            shared_bytes: entry.shared_bytes,
            parameters,
        };

        let gate = &self.session.card.gate;
        let waits = entry.can_wait || launch.cooperative;
        if !waits {
            stream.note_occupancy(entry.occupancy);
        }
        if let Some(function) = entry.module.primary() {
            let is_launched = self.session.call(|driver| {
                let unhindered = (!waits).then(|| stream.queuing()).filter(|_| !gate.is_contended());
                let _guards = match unhindered {
                    Some(queuing) => (queuing, None),
                    None => match gate.admit(driver, stream, self.blocks(entry, launch), waits) {
                        Ok(admission) => (stream.queuing(), Some(admission)),
                        Err(_) => return Ok(false),
                    },
                };
                // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
                unsafe { driver.launch(function, stream.raw, raw) }.map(|()| true)
            })?;
            if is_launched {
                return Ok(());
            }
        }
        // SAFETY: as above.
        unsafe { self.launch_with_care(stream, launch, entry, raw) }
    }

    /// The blocks of a launch that can be resident at once.
    #[inline]
    fn blocks(&self, entry: &Entry, launch: &Launch<'_>) -> Blocks {
        Blocks { count: programs(launch.grid).min(entry.resident), occupancy: entry.occupancy }
    }

    /// Tries until the launch is made in one context or another, or refused.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), which made `raw`.
    #[inline(never)]
    unsafe fn launch_with_care(
        &self,
        stream: &Tracked,
        launch: &Launch<'_>,
        entry: &Entry,
        raw: &mut RawLaunch<'_>,
    ) -> Result<()> {
        let (session, module, gate) = (self.session, entry.module, &self.session.card.gate);
        let (blocks, waits) = (self.blocks(entry, launch), entry.can_wait || launch.cooperative);
        let submit = |function: RawFunction, _admission: Admission<'_>, raw: &mut RawLaunch<'_>| {
            let _queuing = stream.queuing();
            // SAFETY: the caller's promise is the same.
            session.call(|driver| unsafe { driver.launch(function, stream.raw, raw) })
        };
        let mut hold = None;
        loop {
            let function = match module.primary() {
                None => module.load_if_clear(session)?,
                loaded => loaded,
            };
            let mut conflict = None;
            if let Some(function) = function {
                match session.call(|driver| Ok(gate.admit(driver, stream, blocks, waits)))? {
                    Ok(admission) => return submit(function, admission, raw),
                    Err(found) => conflict = Some((function, found)),
                }
            }

            let hold = hold.get_or_insert_with(|| Hold::new(&self.monitor));
            if matches!(conflict, Some((_, Conflict::SharedQueue))) {
                // The events that lead to a spare context would be stuck in the same queue.
                self.without_spare_context(launch, entry, Conflict::SharedQueue, hold)?;
                continue;
            }
            if conflict.is_none() && session.call(|driver| stream.is_capturing(driver))? {
                hold.no_spare = Some("the stream is being captured".into());
            }
            // Read first, so that a spare context is tried once after the stall.
            let has_stalled = hold.has_stalled();
            // SAFETY: the caller's promise is the same.
            if unsafe { self.launch_in_spare_context(module, hold, stream, raw, launch.args) }? {
                return Ok(());
            }
            match conflict {
                None => hold.wait_to(format_args!("load kernel `{}`", launch.kernel.ir().name))?,
                Some(_) if hold.no_spare.is_none() && !has_stalled => hold.pause()?,
                Some((function, conflict)) => {
                    if self.without_spare_context(launch, entry, conflict, hold)? {
                        return submit(function, gate.force(stream, waits.then_some(blocks)), raw);
                    }
                }
            }
        }
    }

    /// Refuses a held launch, pauses it, or gives true if it should go to the primary context in spite of `conflict`.
    ///
    /// The gate assumes the worst about where blocks go, and the waiting kernel may need nothing from this launch. So
    /// a launch is refused only if it cannot run as promised while a wait on this GPU is getting nowhere.
    fn without_spare_context(
        &self,
        launch: &Launch<'_>,
        entry: &Entry,
        conflict: Conflict,
        hold: &Hold<'_>,
    ) -> Result<bool> {
        let may_go = match conflict {
            Conflict::SharedQueue => false,
            Conflict::Crowded => !launch.cooperative,
            // A rank on another GPU may yet end the wait.
            Conflict::Full => {
                !launch.cooperative && self.world_lock.ranks_on_gpu() < self.monitor.world_size() as u64
            }
        };
        if may_go && hold.has_lasted(if entry.was_forced.load(Relaxed) { SHORT_HOLD } else { LONG_HOLD }) {
            if !entry.was_forced.swap(true, Relaxed) {
                let name = &launch.kernel.ir().name;
                log::debug!(self.monitor, Device, "`{name}` may find no room beside the waiting kernels");
            }
            return Ok(true);
        }
        if self.is_hopeless(hold) {
            return Err(self.refusal(format_args!("`{}`", launch.kernel.ir().name), conflict));
        }
        hold.pause().map(|()| false)
    }

    /// Holds a copy or a fill while another stream's waiting kernel is ahead of it in their hardware queue.
    pub(super) fn wait_for_hardware_queue(&self, stream: &Tracked) -> Result<()> {
        let gate = &self.session.card.gate;
        if !gate.is_contended() {
            return Ok(());
        }
        let hold = Hold::new(&self.monitor);
        while self.session.call(|driver| Ok(gate.is_queue_blocked(driver, stream)))? {
            if self.is_hopeless(&hold) {
                return Err(self.refusal("a copy", Conflict::SharedQueue));
            }
            hold.pause()?;
        }
        Ok(())
    }

    fn is_hopeless(&self, hold: &Hold<'_>) -> bool {
        hold.has_expired() || hold.has_stalled() && self.session.card.has_long_wait()
    }

    fn refusal(&self, work: impl fmt::Display, conflict: Conflict) -> DeviceError {
        let card = self.session.card;
        let (cause, remedy) = match conflict {
            Conflict::SharedQueue => {
                let (streams, queues) = (card.gate.count_streams().0, card.gate.hardware_queues());
                let variable = card.driver.queue_variable().name;
                let cause = format!(
                    "{work} would be stuck behind a waiting kernel, since {streams} streams share the {queues} \
                     hardware queues that {variable} gives {}",
                    card.name()
                );
                let remedy = match queues < MAX_QUEUES {
                    true => "Set that variable to 32",
                    false => "Use fewer streams or ranks on one GPU, or start the ranks as processes",
                };
                (cause, remedy)
            }
            Conflict::Crowded | Conflict::Full => (
                format!("waiting kernels of other streams leave no room for {work} on {}", card.name()),
                "Launch kernels that wait with fewer programs, and let each loop over the work",
            ),
        };
        DeviceError::Unavailable { device: card.driver.kind(), cause, remedy }
    }
}

//! Submits a launch to the driver so that it cannot get stuck behind a kernel that waits for it.
//!
//! A launch that the [scheduler](super::scheduler) does not admit is retried for a moment, since most waits are short.
//! Then it goes to a [spare context](super::spare). If it can have none, the kind of conflict decides whether it is
//! made anyway or refused.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, ptr};

use iris_ir::abi::MAX_GRID;
use iris_lang::kernel::Launch;
use iris_observe::log;

use super::GpuBackend;
use super::driver::RawLaunch;
use super::driver::hardware_queues::MAX_QUEUES;
use super::module::{PreparedVariant, Purpose};
use super::retry::{LONG_DELAY, Retry, SHORT_DELAY};
use super::scheduler::{Blocks, Conflict, TrackedStream};
use crate::code::FastArguments;
use crate::error::{DeviceError, Result};
use crate::executor::{check_cooperative, programs};

/// A launch with up to this many parameters allocates nothing.
const INLINE_PARAMETERS: usize = 32;

/// A kernel reports a long wait again and again. The wait counts as over after this long without a report.
const LONG_WAIT_EXPIRY: Duration = Duration::from_millis(500);

impl GpuBackend {
    /// Queues a kernel. Even a cooperative grid uses the driver's ordinary launch, because a driver may run its
    /// cooperative launches one at a time. The scheduler makes sure that all the blocks have room.
    ///
    /// # Safety
    /// As for [`Executor::launch`](crate::executor::Executor::launch).
    #[inline]
    pub(super) unsafe fn launch(&self, stream: &TrackedStream, launch: &Launch<'_>) -> Result<()> {
        let kernel = self.prepared(launch.kernel, Purpose::Launch(stream))?;
        if launch.grid[0] > kernel.general.max_programs {
            let limit = [kernel.general.max_programs, MAX_GRID[1], MAX_GRID[2]];
            let kernel = launch.kernel.ir().name.clone();
            return Err(DeviceError::GridTooLarge { kernel, grid: launch.grid, limit });
        }
        if launch.cooperative {
            check_cooperative(launch, self.cooperative_limit(&kernel.general))?;
        }
        let mut arguments = FastArguments::new();
        let fast = kernel.fast.as_ref().filter(|fast| self.can_run(fast, launch));
        let fast =
            fast.and_then(|fast| Some((fast, arguments.fit(launch, &fast.code.ir, &self.peers.read())?)));
        let (variant, launch) = fast.unwrap_or((&kernel.general, *launch));
        self.note_use(launch.kernel, variant, Some(launch.grid))?;
        // SAFETY: the caller vouches for its own arguments, and the fast variant's facts hold for them.
        unsafe { self.launch_variant(stream, &launch, variant) }
    }

    /// Whether the `fast` variant is loaded, and can have the grid of `launch`. Its limits may be below the general one's.
    #[inline]
    fn can_run(&self, fast: &PreparedVariant, launch: &Launch<'_>) -> bool {
        fast.module.primary().is_some()
            && launch.grid[0] <= fast.max_programs
            && (!launch.cooperative || programs(launch.grid) <= self.cooperative_limit(fast))
    }

    /// # Safety
    /// As for [`launch`](Self::launch), with the arguments of this variant.
    #[inline]
    unsafe fn launch_variant(
        &self,
        stream: &TrackedStream,
        launch: &Launch<'_>,
        kernel: &PreparedVariant,
    ) -> Result<()> {
        let (mut inline, mut spilled) = ([ptr::null_mut::<c_void>(); INLINE_PARAMETERS], Vec::new());
        let parameters = inline.get_mut(..=launch.args.len()).unwrap_or_else(|| {
            spilled.resize(launch.args.len() + 1, ptr::null_mut());
            &mut spilled
        });
        // The driver reads only as many bytes as each parameter has, which are the low bytes of its word.
        for (parameter, word) in parameters.iter_mut().zip([&self.environment].into_iter().chain(launch.args))
        {
            *parameter = ptr::from_ref(word).cast_mut().cast();
        }
        let PreparedVariant { threads, shared_bytes, .. } = *kernel;
        let raw = RawLaunch { grid: launch.grid, threads, shared_bytes, parameters };

        let session = &self.session;
        session.bind()?;
        if !kernel.can_wait && !launch.cooperative {
            stream.note_occupancy(kernel.module.occupancy());
            let _queuing = stream.queuing.read();
            if let Some(function) = kernel.module.primary().filter(|_| !session.scheduler.is_contended()) {
                // SAFETY: the caller vouches for the arguments.
                return session.checked(unsafe { session.driver.launch(function, stream.raw, &raw) });
            }
        }
        // SAFETY: as above.
        unsafe { self.launch_when_admitted(stream, launch, kernel, &raw) }
    }

    /// Tries until the launch is made in one context or another, or is refused.
    ///
    /// # Safety
    /// As for [`launch_variant`](Self::launch_variant), which made `raw` and bound the primary context.
    #[inline(never)]
    unsafe fn launch_when_admitted(
        &self,
        stream: &TrackedStream,
        launch: &Launch<'_>,
        kernel: &PreparedVariant,
        raw: &RawLaunch<'_>,
    ) -> Result<()> {
        let (session, module, scheduler) = (&self.session, kernel.module, &self.session.scheduler);
        let blocks =
            Blocks { count: programs(launch.grid).min(self.resident(kernel)), occupancy: module.occupancy() };
        let waits = kernel.can_wait || launch.cooperative;
        let mut retry = None;
        let (function, _admission) = loop {
            // `None` means that the primary context cannot load the kernel yet.
            let conflict = match module.try_load_primary(session)? {
                Some(function) => match scheduler.admit(stream, blocks, waits) {
                    Ok(admission) => break (function, admission),
                    Err(conflict) => Some((function, conflict)),
                },
                None => None,
            };
            let name = &launch.kernel.ir().name;
            let retry = retry.get_or_insert_with(|| Retry::new(&self.monitor));
            if let Some((_, conflict @ Conflict::SharedQueue)) = conflict {
                // The events that lead to a spare context would be stuck in the same hardware queue.
                self.pause_or_refuse(retry, format_args!("`{name}`"), conflict)?;
                continue;
            }
            if conflict.is_none() && session.checked(stream.is_capturing())? {
                retry.no_spare = Some("the stream is being captured".into());
            }
            // Read this first, so that a spare context is tried once more after the stall.
            let has_stalled = retry.has_stalled();
            // SAFETY: the caller's promise is the same.
            let launched = unsafe { self.launch_in_spare_context(module, retry, stream, raw, launch.args) };
            if session.checked(launched)? {
                return Ok(());
            }
            match conflict {
                None => retry.pause_or_give_up(format_args!("load kernel `{name}`"))?,
                Some(_) if retry.no_spare.is_none() && !has_stalled => retry.pause()?,
                Some((function, conflict)) if self.should_force(launch, kernel, conflict, retry) => {
                    if !kernel.was_forced.swap(true, Relaxed) {
                        log::debug!(session, Device, "`{name}` may find no room beside the waiting kernels");
                    }
                    break (function, scheduler.force(stream, waits.then_some(blocks)));
                }
                Some((_, conflict)) => self.pause_or_refuse(retry, format_args!("`{name}`"), conflict)?,
            }
        };
        let _queuing = stream.queuing.read();
        // SAFETY: the caller's promise is the same.
        session.checked(unsafe { session.driver.launch(function, stream.raw, raw) })
    }

    /// Whether a launch that finds no room and no spare context should go to the primary context anyway. It usually
    /// should: the scheduler assumes the worst placement of blocks, and the waiting kernel may not need this launch.
    fn should_force(
        &self,
        launch: &Launch<'_>,
        kernel: &PreparedVariant,
        conflict: Conflict,
        retry: &Retry<'_>,
    ) -> bool {
        // A rank on another GPU may yet end the wait of a kernel that fills this one.
        let has_other_gpus = self.world_lock.ranks_on_gpu() < self.monitor.world_size() as u64;
        !launch.cooperative
            && (conflict == Conflict::Crowded || has_other_gpus)
            && retry.has_lasted(if kernel.was_forced.load(Relaxed) { SHORT_DELAY } else { LONG_DELAY })
    }

    /// Delays a copy or a fill while another stream's waiting kernel is ahead of it in their hardware queue.
    pub(super) fn wait_for_hardware_queue(&self, stream: &TrackedStream) -> Result<()> {
        if self.session.scheduler.is_contended() {
            self.session.bind()?;
            let retry = Retry::new(&self.monitor);
            while self.session.scheduler.is_queue_blocked(stream) {
                self.pause_or_refuse(&retry, "a copy", Conflict::SharedQueue)?;
            }
        }
        Ok(())
    }

    /// Pauses before the next try. It refuses `work` instead if the retry has expired, or has stalled while a kernel on
    /// this GPU is in a long wait.
    fn pause_or_refuse(&self, retry: &Retry<'_>, work: impl fmt::Display, conflict: Conflict) -> Result<()> {
        let gpu = self.session.gpu;
        let has_long_wait =
            || gpu.last_long_wait.lock().is_some_and(|seen| seen.elapsed() < LONG_WAIT_EXPIRY);
        if !(retry.has_expired() || retry.has_stalled() && has_long_wait()) {
            return retry.pause();
        }
        if conflict != Conflict::SharedQueue {
            return Err(gpu.unavailable(
                format!("waiting kernels of other streams leave no room for {work} on {}", gpu.name),
                "Launch kernels that wait with fewer programs, and let each loop over the work",
            ));
        }
        let (streams, queues) = (gpu.scheduler.count_streams().0, gpu.scheduler.hardware_queues);
        let cause = format!(
            "{work} would be stuck behind a waiting kernel, since {streams} streams share the {queues} hardware \
             queues that {} gives {}",
            gpu.driver.queue_variable.name, gpu.name
        );
        let remedy = match queues < MAX_QUEUES {
            true => "Set that variable to 32",
            false => "Use fewer streams or ranks on one GPU, or start the ranks as processes",
        };
        Err(gpu.unavailable(cause, remedy))
    }
}

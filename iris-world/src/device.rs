//! What a world needs from the device of a rank. The runtime implements it.

use iris_base::Failure;
use iris_ir::ir::{Cause, Location};
use iris_observe::log::History;

/// A rank's device, as its world sees it.
pub trait Device: Send + Sync {
    /// Reports a kernel's fault into the rank's first failure, if there has been one. It does not wait.
    fn poll(&self);

    /// Makes every waiting kernel leave, because the rank has failed with `cause`.
    fn abort(&self, cause: Failure);

    /// Makes every waiting kernel leave. The rank fails only if one is waiting, or waits later.
    fn interrupt_waits(&self, reason: String);

    /// Waits for all queued work, and reports a failure of it as [`poll`](Self::poll) does.
    fn finish(&self);

    /// What made this rank's work fail, if no call has returned it.
    fn unreturned_failure(&self) -> Option<Failure>;

    /// Whether the rank's first failure is a kernel's wait that passed its deadline.
    fn has_timed_out(&self) -> bool;

    /// Whether `failure` is a kernel's wait that [`interrupt_waits`](Self::interrupt_waits) ended.
    fn is_interruption(&self, failure: &Failure) -> bool;

    /// The first wait that timed out or was aborted, unless a fault came before it.
    fn abandoned_wait(&self) -> Option<KernelWait>;

    /// Whether a kernel has been in a long wait since the last call.
    fn take_long_wait(&self) -> bool;

    /// Whether a kernel has been in a wait that deserves a warning, since the last call.
    fn take_overdue_wait(&self) -> bool;

    /// Whether the last thread to launch or to synchronise is still blocked there.
    fn holds_up_host(&self) -> bool;

    /// Whether a kernel is being compiled for this rank.
    fn is_compiling(&self) -> bool;

    /// Whether any stream but the default one is in use.
    fn has_other_streams(&self) -> bool;

    /// Returns a function that tells whether the work that is queued now has finished.
    fn checkpoint(&self) -> Box<dyn Fn() -> bool>;

    /// The rank's latest calls.
    fn history(&self) -> &History;

    /// Says that the rank enters this step of a host collective. The race checker orders accesses by such steps.
    fn enter_step(&self, step: u64);

    /// Says that every rank of the host has entered this step.
    fn leave_step(&self, step: u64);
}

/// A wait that a kernel gave up.
pub struct KernelWait {
    /// The kernel's name.
    pub kernel: String,
    /// Where the wait is in the kernel's source.
    pub location: Location,
    /// Why the kernel gave up.
    pub cause: Cause,
    /// The two values that the cause's message shows: usually the one that was seen, and the one that was awaited.
    pub details: [u64; 2],
}

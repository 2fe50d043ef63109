//! The first cause of a world's failure, and how it spreads.

use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError};

use iris_base::FirstFailure;

use super::WorldError;
use super::control::Control;
use super::exit::Unheard;
use super::group_calls::Registry;
use super::hang::HangReport;
use super::network::Fabric;
use super::operation::clip;
use super::report::Reporter;
use super::statement::{Activity, Statement};
use crate::Device;
use crate::log::{self, Origin};
use crate::{Error, Result};

/// The most bytes of a message that reach the peers.
const MAX_MESSAGE: usize = 3000;

/// Whether this rank may go on. The first failure is sticky, stops this rank's kernels, and reaches every peer.
pub(super) struct Health {
    pub(super) rank: usize,
    pub(super) origin: Origin,
    pub(super) control: Arc<Control>,
    /// Set once the device is open, which is after the ranks have met: they must hear if it does not open.
    pub(super) device: OnceLock<Box<dyn Device>>,
    pub(super) groups: Registry,
    pub(super) reporter: Option<Reporter>,
    /// Set if the world has other hosts.
    pub(super) fabric: Option<Arc<Fabric>>,
    pub(super) first_failure: Arc<FirstFailure>,
    /// Runs when the peers are told of the first failure. No call returns the failure before that is done.
    pub(super) publication: Once,
    /// Whether it has made its statement about a timeout, which is its last. Held while it writes any.
    pub(super) has_answered: Mutex<bool>,
}

impl Health {
    pub(super) fn device(&self) -> Option<&dyn Device> {
        self.device.get().map(|device| &**device)
    }

    /// The first cause, if this rank or any other has failed. For a call that returns it to the application.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.first_cause().map_or(Ok(()), |cause| Err(self.fail(cause)))
    }

    /// As [`check`](Self::check), for Iris's own threads.
    #[inline]
    pub(super) fn first_cause(&self) -> Option<Error> {
        let failure =
            self.first_failure.get().cloned().or_else(|| Some(self.control.first_failure()?.1.into()));
        failure.map(|failure| self.end(failure))
    }

    /// Ends the world if another host has said that it failed.
    pub(super) fn listen(&self) {
        if let Some(failure) = self.fabric.as_ref().and_then(|fabric| fabric.listen()) {
            self.end(failure.into());
        }
    }

    /// Ends the world if one of this rank's kernels has faulted.
    pub(super) fn check_device(&self) {
        self.device().inspect(|device| device.poll());
        self.first_failure.get().inspect(|&failure| drop(self.end(failure.clone())));
    }

    /// As [`end`](Self::end), for a call that returns the cause to the application.
    #[cold]
    pub(super) fn fail(&self, error: Error) -> Error {
        self.first_failure.mark_returned();
        self.end(error)
    }

    /// What made work of this rank's fail, if no call has returned it.
    pub(super) fn unheard_failure(&self) -> Option<Unheard> {
        self.device()?.unreturned_failure().map(|_| self.first_failure.clone())
    }

    /// Ends the world with `error` unless it has ended already, and returns this rank's first cause.
    #[cold]
    pub(super) fn end(&self, error: Error) -> Error {
        self.publication.call_once(|| {
            let device = self.device().inspect(|device| device.poll());
            let (cause, is_first) = self.publish(self.first_failure.get().unwrap_or(&error).clone());
            let cause = self.first_failure.report(cause);
            device.inspect(|device| device.abort(cause.clone()));
            // No thread of this rank gets the error, and so can end the process, before this is done.
            if self.control.has_timed_out() {
                let has_finished = self.control.has_finished(self.rank);
                let activity = || device.map_or(Activity::OnHost, Activity::of);
                self.make_statement(Some(if has_finished { Activity::Left } else { activity() }));
                if is_first {
                    // Even with logs off, so that the peers answer before this rank's end can move them.
                    let report = HangReport::gather(&self.control, self.rank);
                    log::error!(self.origin, World, "{report}");
                }
            }
        });
        self.first_failure.report(error).clone()
    }

    /// Tells the peers of this rank's last calls and, after a timeout, of what it was doing.
    pub(super) fn make_statement(&self, activity: Option<Activity>) {
        let mut has_answered = self.has_answered.lock().unwrap_or_else(PoisonError::into_inner);
        if !*has_answered {
            *has_answered = activity.is_some();
            self.control.statements(self.rank).write(&Statement::of(self.device(), activity));
        }
    }

    /// Tells the peers that this rank, which has left, has no kernel that could still signal.
    pub(super) fn finish(&self) {
        self.make_statement(None);
        let Some(fabric) = &self.fabric else { return self.control.finish(self.rank) };
        // The host's leader sends the timeline on as soon as all have finished.
        crate::timeline::flush();
        self.control.finish(self.rank);
        fabric.leave();
        fabric.merge_timelines(self);
    }

    /// The application may have turned a kernel's timeout into a panic, or into an error of its own.
    fn is_timeout(&self, error: &Error) -> bool {
        matches!(error.downcast_ref(), Some(WorldError::Timeout { .. } | WorldError::Silent { .. }))
            || self.device().is_some_and(Device::has_timed_out)
    }

    /// Gives this rank's first cause, and whether it is the world's.
    fn publish(&self, error: Error) -> (Error, bool) {
        let failure = match error.downcast_ref() {
            Some(WorldError::Panicked { rank, message }) => {
                WorldError::Panicked { rank: *rank, message: clip(message, MAX_MESSAGE).into() }
            }
            Some(failure) if failure.is_about_the_world() => failure.clone(),
            _ if let Some(device) = self.device().filter(|device| device.is_interruption(&error))
                && let Some(fault) = device.abandoned_wait()
                && let Some(rank) = self.control.first_to_leave() =>
            {
                let place =
                    format!("kernel `{}` at {}:{}", fault.kernel, fault.location.file, fault.location.line);
                WorldError::Left { rank, waiter: self.rank, operation: clip(&place, MAX_MESSAGE).into() }
            }
            _ => WorldError::Failed { rank: self.rank, cause: clip(&error.to_string(), MAX_MESSAGE).into() },
        };
        let is_first = self.control.publish_failure(self.rank, &failure, self.is_timeout(&error));
        if let Some(fabric) = &self.fabric {
            fabric.fail(&failure, is_first);
        }
        if is_first {
            if let Some(reporter) = &self.reporter {
                reporter.send(&failure);
            }
            log::error!(self.origin, World, "{error}");
            return (error, true);
        }
        // What this rank saw of the world may be an echo of the first failure; an error of its own is not.
        match (error.downcast_ref::<WorldError>(), self.control.first_failure()) {
            (Some(seen), Some((_, first))) if seen.is_about_the_world() => (first.into(), false),
            _ => (error, false),
        }
    }
}

impl WorldError {
    /// Whether the message names its ranks, and so reads the same on all of them.
    fn is_about_the_world(&self) -> bool {
        self.culprit().is_some()
            || matches!(
                self,
                Self::Timeout { .. }
                    | Self::Silent { .. }
                    | Self::Mismatch { .. }
                    | Self::Deadlock { .. }
                    | Self::Disagreement { .. }
                    | Self::Start { .. }
            )
    }
}

//! The end of a rank, and the hook that runs when its process exits.
//!
//! A process that exits without dropping its context has left the world. It has not died. Nor has it succeeded, if a
//! kernel failed and no call told the application, so the hook then changes a status of 0 to 1. A panic in `drop`
//! cannot do that job: `process::exit` drops nothing, and a panic would hide the error that `main` may be returning.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::sync::{Arc, Once, Weak};
use std::{mem, process, ptr};

use iris_base::FirstFailure;
use parking_lot::Mutex;

use crate::health::Health;
use crate::network;

/// The ranks that may still be in a world, each with the id of its process. A forked child inherits the list, and its
/// exit means nothing.
static RANKS: Mutex<Vec<(u32, Weak<Health>)>> = Mutex::new(Vec::new());

static UNREPORTED: Mutex<Vec<UnreportedError>> = Mutex::new(Vec::new());

/// A failure that no call had returned when its rank left. A stream that outlives the context may still return it.
struct UnreportedError {
    process: u32,
    rank: usize,
    failure: Arc<FirstFailure>,
}

unsafe extern "C" {
    safe fn on_exit(callback: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Makes this rank leave when the process exits. Call it once the device is open: hooks run in reverse order, so this
/// one then runs before the driver shuts down and before the timeline closes.
pub(crate) fn leave_at_exit(health: &Arc<Health>) {
    static REGISTER: Once = Once::new();
    // If this fails, the peers report the exit as a death.
    REGISTER.call_once(|| _ = on_exit(hook, ptr::null_mut()));
    let mut ranks = RANKS.lock();
    ranks.retain(|(_, health)| health.strong_count() > 0);
    ranks.push((process::id(), Arc::downgrade(health)));
}

/// If work of this rank has failed and no call has returned that, remembers it for the hook and returns true.
pub(crate) fn note_unreported_error(health: &Health) -> bool {
    let is_unreported = health.device().is_some_and(|device| device.unreturned_failure().is_some());
    if is_unreported {
        let failure = health.first_failure.clone();
        UNREPORTED.lock().push(UnreportedError { process: process::id(), rank: health.rank, failure });
    }
    is_unreported
}

/// Tells the peers that this rank, which has left, has no kernel that could still signal.
pub(crate) fn finish(health: &Health) {
    health.make_statement(None);
    let status = health.control.status(health.rank);
    let Some(fabric) = &health.fabric else { return status.finish() };
    // The host's leader sends the timeline to rank 0 as soon as all its ranks have finished.
    iris_observe::timeline::flush();
    status.finish();
    fabric.leave();
    network::merge_timelines(health, fabric);
}

extern "C" fn hook(status: c_int, _: *mut c_void) {
    let ranks = RANKS.try_lock().map(|mut ranks| mem::take(&mut *ranks)).unwrap_or_default();
    let own = ranks.iter().filter(|(process, _)| *process == process::id());
    let ranks: Vec<_> = own.filter_map(|(_, health)| health.upgrade()).collect();
    for health in &ranks {
        note_unreported_error(health);
    }
    for health in ranks {
        health.control.leave(health.rank);
        finish(&health);
        // As the last owner this would close the device, whose driver may have shut down already.
        mem::forget(health);
    }

    let mut unreported = mem::take(&mut *UNREPORTED.lock());
    unreported.retain(|error| error.process == process::id() && !error.failure.is_returned());
    if status == 0
        && let Some(UnreportedError { rank, failure, .. }) = unreported.first()
        && let Some(failure) = failure.get()
    {
        let advice =
            "No call returned this error, so the exit status is 1. End with `ctx.barrier()?` to get it";
        // With stderr closed, the status still tells.
        let _ = io::stderr().write_all(format!("error: rank {rank}: {failure}\n{advice}\n").as_bytes());
        // SAFETY: glibc, whose `on_exit` this hook needs anyway, lets a hook call `exit`. It goes on with the remaining
        // hooks, flushes C's streams and uses the new status. Rust's `process::exit` would abort here.
        unsafe { libc::exit(1) }
    }
}

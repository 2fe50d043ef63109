//! A process that exits without dropping its context has left the world. It has not died.
//!
//! Nor has it succeeded, if a kernel failed and no call told the application. A panic in `drop` would say so sooner,
//! but would hide the error that `main` may be returning.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::{process, ptr};

use super::health::Health;

struct Membership {
    health: Weak<Health>,
    /// A forked child inherits the list, and its exit means nothing.
    process: u32,
}

static MEMBERSHIPS: Mutex<Vec<Membership>> = Mutex::new(Vec::new());

/// A failure that no call had returned when its rank left. A stream that outlives the context may return it yet.
pub(super) type Unheard = Arc<iris_base::FirstFailure>;

/// Each with the id of its process, and its rank.
static UNHEARD: Mutex<Vec<(u32, usize, Unheard)>> = Mutex::new(Vec::new());

unsafe extern "C" {
    safe fn on_exit(callback: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn fflush(stream: *mut c_void) -> c_int;
    safe fn _exit(status: c_int) -> !;
    safe fn atexit(callback: extern "C" fn()) -> c_int;
}

pub(super) fn leave_at_exit(health: &Arc<Health>) {
    static REGISTER: Once = Once::new();
    // If this fails, the peers report the exit as a death.
    REGISTER.call_once(|| _ = atexit(leave_all));
    let mut memberships = MEMBERSHIPS.lock().unwrap_or_else(PoisonError::into_inner);
    memberships.retain(|membership| membership.health.strong_count() > 0);
    memberships.push(Membership { health: Arc::downgrade(health), process: process::id() });
}

/// Follows the opening of a device, so that the check runs before its driver shuts down.
pub(super) fn watch_status() {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| _ = on_exit(check_status, ptr::null_mut()));
}

/// If `rank` has a failure that no call has returned, the process will not exit with zero.
pub(super) fn refuse_success(rank: usize, unheard: Option<Unheard>) {
    let mut all = UNHEARD.lock().unwrap_or_else(PoisonError::into_inner);
    all.extend(unheard.map(|unheard| (process::id(), rank, unheard)));
}

/// Of Iris's handlers this one runs first, so ranks leave here, while the timeline is still open.
extern "C" fn check_status(status: c_int, _: *mut c_void) {
    for_each_membership(|health| refuse_success(health.rank, health.unheard_failure()));
    leave_all();
    let all = UNHEARD.lock().unwrap_or_else(PoisonError::into_inner);
    let first = all.iter().find(|(id, _, unheard)| *id == process::id() && !unheard.is_returned());
    let Some((_, rank, first)) = first.filter(|_| status == 0) else { return };
    let Some(failure) = first.get() else { return };
    let message = format!(
        "error: rank {rank}: {failure}\nNo call returned this error, so the exit status is 1. End with `ctx.barrier()?` to get it\n"
    );
    // With stderr closed, the status still tells.
    let _ = io::stderr().write_all(message.as_bytes());
    // SAFETY: a null stream stands for all of C's, which `_exit` does not flush.
    unsafe { fflush(ptr::null_mut()) };
    _exit(1)
}

extern "C" fn leave_all() {
    for_each_membership(|health| {
        health.control.leave(health.rank);
        health.finish();
    });
}

fn for_each_membership(visit: impl Fn(&Health)) {
    let Ok(memberships) = MEMBERSHIPS.try_lock() else { return };
    for membership in memberships.iter().filter(|membership| membership.process == process::id()) {
        if let Some(health) = membership.health.upgrade() {
            visit(&health);
            // As the last owner this would close the device, whose driver may have shut down already.
            std::mem::forget(health);
        }
    }
}

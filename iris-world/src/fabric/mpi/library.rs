//! The start and the end of MPI, for an application that leaves them to Iris.
//!
//! Both wait for every rank with no limit, and must be on one thread. That thread is Iris's own, so that the start can
//! time out.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{mem, process, ptr};

use iris_base::{Deadline, MAX_SLEEP};
use iris_observe::log::Origin;
use parking_lot::Mutex;

use crate::deadline::warn_if_due;
use crate::error::WorldError;

/// The thread that has started MPI, or is starting it.
struct Owner {
    /// A forked child inherits this, and its exit means nothing.
    process: u32,
    finalize: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

static OWNER: Mutex<Option<Owner>> = Mutex::new(None);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe fn on_exit(callback: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Initialises MPI unless it has been, and has it finalised when the process exits with 0.
pub(super) fn start(timeout: Duration) -> Result<(), WorldError> {
    let mut owner = OWNER.lock();
    if mpi::environment::is_initialized() {
        return Ok(());
    }
    let refuse = |reason: String| Err(WorldError::Start { reason });
    if owner.is_some() {
        return refuse("MPI did not start when it was first asked to".into());
    }
    let ((started, has_started), (finalize, may_finalize)) = (mpsc::channel(), mpsc::channel());
    let thread = thread::Builder::new().name("iris mpi".into()).spawn(move || {
        let Some((universe, threading)) = mpi::initialize_with_threading(mpi::Threading::Multiple) else {
            return;
        };
        // Nobody listens after a timeout.
        let _ = started.send(threading);
        if may_finalize.recv().is_err() {
            mem::forget(universe);
        }
    });
    let thread = thread.map_err(WorldError::system("start a thread"))?;
    *owner = Some(Owner { process: process::id(), finalize, thread });
    let mut deadline = Deadline::after(timeout);
    let outcome = loop {
        match has_started.recv_timeout(MAX_SLEEP) {
            Err(RecvTimeoutError::Timeout) if !deadline.has_passed(Duration::ZERO) => {
                warn_if_due(&mut deadline, Origin::UNKNOWN, || "every rank to reach init() and start MPI");
            }
            outcome => break outcome,
        }
    };
    match outcome {
        Ok(threading) if threading >= mpi::Threading::Serialized => {
            // If this fails, the launcher reports that MPI was not finalised.
            on_exit(finalize_on_success, ptr::null_mut());
            Ok(())
        }
        Ok(_) => refuse("this MPI supports no threads; initialise it, and pass its communicator".into()),
        Err(RecvTimeoutError::Disconnected) => refuse("another thread was initialising MPI".into()),
        Err(RecvTimeoutError::Timeout) => refuse(format!(
            "MPI did not start within {}: some rank has not reached init(), or its host cannot be reached \
             (IRIS_TIMEOUT sets the limit)",
            humantime::format_duration(timeout)
        )),
    }
}

pub(super) fn never_finalize() {
    HAS_FAILED.store(true, Relaxed);
}

/// After a failure the other ranks may never reach `MPI_Finalize`. Exiting without it makes the launcher end them.
extern "C" fn finalize_on_success(status: c_int, _: *mut c_void) {
    let Some(owner) = OWNER.try_lock().and_then(|mut owner| owner.take()) else { return };
    let is_success = status == 0 && !HAS_FAILED.load(Relaxed) && owner.process == process::id();
    if is_success && !mpi::environment::is_finalized() && owner.finalize.send(()).is_ok() {
        // A panic in it has been printed already.
        let _ = owner.thread.join();
    } else {
        mem::forget(owner);
    }
}

//! Each thread's working memory for compiled kernels.

use std::cell::{Cell, UnsafeCell};
use std::ptr;

use iris_compiler::host::Scratch;

struct Owner(UnsafeCell<Scratch>);

thread_local! {
    static OWNER: Owner = const { Owner(UnsafeCell::new(Scratch::new())) };
    /// Points into `OWNER` while that lives. It has no destructor, so reading it takes one load.
    static CURRENT: Cell<*mut Scratch> = const { Cell::new(ptr::null_mut()) };
}

impl Drop for Owner {
    fn drop(&mut self) {
        CURRENT.set(ptr::null_mut());
    }
}

/// Runs `work` with this thread's scratch memory.
///
/// # Safety
/// `work` must not call this function.
#[inline(always)]
pub(super) unsafe fn with_scratch(work: impl FnOnce(&mut Scratch)) {
    // SAFETY: it is null or this thread's, and the caller promises that nothing else borrows it.
    match unsafe { CURRENT.get().as_mut() } {
        Some(scratch) => work(scratch),
        // SAFETY: the caller's promise is the same.
        None => unsafe { with_new_scratch(work) },
    }
}

/// # Safety
/// As for [`with_scratch`].
#[cold]
#[inline(never)]
unsafe fn with_new_scratch(work: impl FnOnce(&mut Scratch)) {
    match OWNER.try_with(|owner| owner.0.get()) {
        Ok(scratch) => {
            CURRENT.set(scratch);
            // SAFETY: it is this thread's, and the caller promises that nothing else borrows it.
            work(unsafe { &mut *scratch });
        }
        // The launch comes from another thread-local's destructor.
        Err(_) => work(&mut Scratch::new()),
    }
}

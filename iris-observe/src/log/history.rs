//! Each rank's last few calls, for the report of a hang. It is always on, so noting a call takes only a few stores.

use std::cell::Cell;
use std::panic::Location;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::{Module, Source};

const MAX_CALLS: u64 = 8;

/// One rank's last calls of Iris's entry points, which the report of a hang shows.
///
/// Calls that two threads of a rank make at the same moment may overwrite each other. The report then lacks a line.
#[derive(Default)]
pub struct History {
    count: AtomicU64,
    /// A ring of names and callers. Each pointer is null, or came from a `&'static`.
    calls: [(AtomicPtr<&'static str>, AtomicPtr<Location<'static>>); MAX_CALLS as usize],
}

thread_local! {
    /// Whether this thread is inside a noted call. The launches that such a call makes are not noted.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Notes a call in its rank's history, unless it is part of another noted call or is the application's own entry point.
#[inline(always)]
#[track_caller]
pub fn note_call(module: Module, source: &impl Source, name: &'static &'static str) -> CallGuard {
    if matches!(module, Module::App | Module::Compile) || IS_INSIDE.get() {
        return CallGuard { is_noted: false };
    }
    let Some(history) = source.history() else { return CallGuard { is_noted: false } };
    let count = history.count.load(Relaxed) + 1;
    let (name_slot, caller_slot) = &history.calls[(count % MAX_CALLS) as usize];
    name_slot.store(ptr::from_ref(name).cast_mut(), Relaxed);
    caller_slot.store(ptr::from_ref(Location::caller()).cast_mut(), Relaxed);
    history.count.store(count, Release);
    IS_INSIDE.set(true);
    CallGuard { is_noted: true }
}

/// Ends a call when dropped.
#[must_use]
pub struct CallGuard {
    is_noted: bool,
}

impl Drop for CallGuard {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_noted {
            IS_INSIDE.set(false);
        }
    }
}

/// How many calls have been noted.
pub fn call_count(history: &History) -> u64 {
    history.count.load(Acquire)
}

/// The number, name and caller of the last `limit` calls, oldest first. Calls are numbered from one.
pub fn latest_calls(
    history: &History,
    limit: u64,
) -> impl Iterator<Item = (u64, &'static str, &'static Location<'static>)> {
    let count = call_count(history);
    (count.saturating_sub(limit.min(MAX_CALLS)) + 1..=count).filter_map(|number| {
        let (name, caller) = &history.calls[(number % MAX_CALLS) as usize];
        // SAFETY: both are null, or came from references to constants.
        unsafe { Some((number, *name.load(Relaxed).as_ref()?, caller.load(Relaxed).as_ref()?)) }
    })
}

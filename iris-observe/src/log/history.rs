//! Each rank's last few operations, for the report of a hang. It is always on, so noting one takes a few stores.

use std::cell::Cell;
use std::panic::Location;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::{Module, Source};

const KEPT: u64 = 8;

/// One rank's last calls.
///
/// Threads of one rank that make calls at the same moment may overwrite each other's, which costs a line of a report.
#[derive(Default)]
pub struct History {
    count: AtomicU64,
    entries: [Entry; KEPT as usize],
}

/// Each is null, or a `&'static`.
#[derive(Default)]
struct Entry {
    name: AtomicPtr<&'static str>,
    caller: AtomicPtr<Location<'static>>,
}

thread_local! {
    /// Only the application's own calls are noted, and not the launches that they make.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Notes the caller's call, unless it is part of another or the application's own entry point.
#[inline(always)]
#[track_caller]
pub fn note(module: Module, source: &impl Source, name: &'static &'static str) -> Noted {
    if matches!(module, Module::App | Module::Compile) || IS_INSIDE.get() {
        return Noted(false);
    }
    let Some(history) = source.history() else { return Noted(false) };
    let count = history.count.load(Relaxed) + 1;
    let entry = &history.entries[(count % KEPT) as usize];
    entry.name.store(ptr::from_ref(name).cast_mut(), Relaxed);
    entry.caller.store(ptr::from_ref(Location::caller()).cast_mut(), Relaxed);
    history.count.store(count, Release);
    IS_INSIDE.set(true);
    Noted(true)
}

/// Ends a call when dropped.
#[must_use]
pub struct Noted(bool);

impl Drop for Noted {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0 {
            IS_INSIDE.set(false);
        }
    }
}

impl History {
    /// How many calls have been noted.
    pub fn count(&self) -> u64 {
        self.count.load(Acquire)
    }

    /// The number, name and place of up to `most` calls, oldest first. They are counted from one.
    pub fn latest(&self, most: u64) -> impl Iterator<Item = (u64, &'static str, &'static Location<'static>)> {
        let count = self.count();
        (count.saturating_sub(most.min(KEPT)) + 1..=count).filter_map(|number| {
            let Entry { name, caller } = &self.entries[(number % KEPT) as usize];
            // SAFETY: both are null, or came from references to constants.
            unsafe { Some((number, *name.load(Relaxed).as_ref()?, caller.load(Relaxed).as_ref()?)) }
        })
    }
}

//! Reports launches, and the actions of their programs, to the checker.

use std::ops::Range;

use iris_ir::ir::{Kernel, Ordering, Scalar, Scope};

use super::event::{AccessEvent, AccessKind, Action, Atomic, AtomicValue, Caller, Effect, Event, Id, Work};
use super::observer::{Observer, Transaction};

/// A launch or a copy that its stream is running. Dropping this reports its end.
pub struct LaunchObserver<'a> {
    observer: &'a Observer,
    id: Id,
}

/// One program of a running launch.
#[derive(Clone, Copy)]
pub struct ProgramObserver<'a> {
    launch: &'a LaunchObserver<'a>,
    program: u64,
}

/// The addresses that one operation touches, all within one view.
#[derive(Default)]
pub struct Footprint {
    earlier: Vec<Range<u64>>,
    /// The run that is growing. It is outside the vector, because [`add`](Self::add) must be fast in debug builds.
    last: Range<u64>,
}

impl Footprint {
    /// Adds one lane's element.
    #[inline(always)]
    pub fn add(&mut self, address: usize, bytes: usize) {
        if address as u64 != self.last.end {
            self.start_run(address as u64);
        }
        self.last.end = (address + bytes) as u64;
    }

    fn start_run(&mut self, address: u64) {
        let ended = std::mem::replace(&mut self.last, address..address);
        if ended.start < ended.end {
            self.earlier.push(ended);
        }
    }

    fn of((address, bytes): (u64, u64)) -> Self {
        Self { earlier: Vec::new(), last: address..address + bytes }
    }
}

/// What the lanes of one atomic operation did.
#[derive(Default)]
pub struct AtomicLanes {
    /// The lanes that took effect.
    pub made: Footprint,
    /// The lanes whose compare-and-swap failed.
    pub missed: Footprint,
    value: AtomicValue,
}

impl AtomicLanes {
    /// Notes the values, for an operation on a single element.
    pub fn changed(&mut self, old: u64, new: u64) {
        self.value = AtomicValue::Changed { old, new };
    }

    /// Notes that the operation is a wait's, and took `count` from its signal.
    pub fn took(&mut self, count: u64) {
        self.value = AtomicValue::Took { count };
    }
}

impl Observer {
    /// Reports that `stream` starts a launch of `ir`.
    pub fn launch(
        &self,
        stream: Id,
        ir: &'static Kernel,
        args: &[u64],
        grid: [u32; 3],
        caller: Caller,
    ) -> LaunchObserver<'_> {
        let views = ir.params.iter().zip(args).filter_map(|(param, &address)| {
            let (param, (space, offset)) = (&ir.values[param.index()], self.locate(address));
            let name = param.name.as_deref()?.split('.').next()?;
            (param.ty == Scalar::Ptr.into() && space.is_heap).then_some((name.into(), offset))
        });
        let (name, site) = (ir.name.as_str().into(), caller.into());
        self.begin(stream, Work::Kernel { name, grid, site, views: views.collect() })
    }

    /// Reports a copy or a fill on `stream`.
    pub fn copy(&self, stream: Id, kind: AccessKind, address: u64, bytes: usize, caller: Caller) {
        self.begin(stream, Work::Copy).program(0).access(
            kind,
            Footprint::of((address, bytes as u64)),
            caller,
        );
    }

    fn begin(&self, stream: Id, work: Work) -> LaunchObserver<'_> {
        let id = self.new_id();
        self.post(Event::Begin { launch: id, stream, work });
        LaunchObserver { observer: self, id }
    }
}

impl LaunchObserver<'_> {
    /// The program with this linear index in the grid.
    pub fn program(&self, program: u64) -> ProgramObserver<'_> {
        ProgramObserver { launch: self, program }
    }
}

impl Drop for LaunchObserver<'_> {
    fn drop(&mut self) {
        self.observer.post(Event::End { launch: self.id });
    }
}

impl ProgramObserver<'_> {
    /// Reports a plain read or write.
    pub fn access(self, kind: AccessKind, footprint: Footprint, caller: Caller) {
        if let Some(event) = self.access_event(kind, AtomicValue::Unknown, footprint, caller) {
            self.launch.observer.post(event);
        }
    }

    /// Runs and reports an atomic operation, as one step. `operate` carries it out, and notes each lane.
    pub fn atomic<T>(self, atomic: Atomic, caller: Caller, operate: impl FnOnce(&mut AtomicLanes) -> T) -> T {
        self.launch.observer.transact(|transaction| {
            let mut lanes = AtomicLanes::default();
            let outcome = operate(&mut lanes);
            let miss = AccessKind::Atomic(Atomic { effect: Effect::Miss, ..atomic });
            let missed = self.access_event(miss, AtomicValue::Unknown, lanes.missed, caller);
            let made = self.access_event(AccessKind::Atomic(atomic), lanes.value, lanes.made, caller);
            missed.into_iter().chain(made).for_each(|event| transaction.post(event));
            outcome
        })
    }

    /// Ends a wait if the value that `load` reads `satisfies` it, and returns the value that the wait sees. `element`
    /// is an address and a size.
    pub fn end_wait(
        self,
        ordering: Ordering,
        element: (u64, u64),
        load: &dyn Fn() -> u64,
        satisfies: &dyn Fn(u64) -> bool,
        caller: Caller,
    ) -> Option<u64> {
        let atomic = Atomic { effect: Effect::Load, ordering, scope: Scope::System };
        self.launch.observer.transact(|transaction| {
            let newest = Some(load()).filter(|value| satisfies(*value))?;
            Some(self.load_oldest(transaction, atomic, element, newest, satisfies, caller))
        })
    }

    /// The atomic load of a spin loop, which read `last` before. Successive calls return the values that the program
    /// may read, oldest first, so that a spin which starts late ends at the same value as an early one.
    pub fn load_next(
        self,
        atomic: Atomic,
        element: (u64, u64),
        load: &dyn Fn() -> u64,
        last: Option<u64>,
        caller: Caller,
    ) -> u64 {
        let (observer, is_new) = (self.launch.observer, |value| Some(value) != last);
        observer
            .transact(|transaction| self.load_oldest(transaction, atomic, element, load(), &is_new, caller))
    }

    /// Reads the oldest value that `satisfies` and that the program may read, or else `newest`.
    fn load_oldest(
        self,
        transaction: &mut Transaction<'_>,
        atomic: Atomic,
        element: (u64, u64),
        newest: u64,
        satisfies: &dyn Fn(u64) -> bool,
        caller: Caller,
    ) -> u64 {
        let (program, place) = ((self.launch.id, self.program), self.launch.observer.locate(element.0));
        let (age, value) = transaction.checker.oldest_value(program, place, satisfies).unwrap_or((0, newest));
        let (kind, seen) = (AccessKind::Atomic(atomic), AtomicValue::Seen { age });
        let event = self.access_event(kind, seen, Footprint::of(element), caller);
        event.into_iter().for_each(|event| transaction.post(event));
        value
    }

    /// Reports a fence.
    pub fn fence(self, ordering: Ordering, scope: Scope) {
        self.launch.observer.post(self.event(Action::Fence(ordering, scope)));
    }

    /// Reports that the program has run to its end.
    pub fn finish(self) {
        self.launch.observer.post(self.event(Action::Finish));
    }

    /// Reports that the program has faulted, and so will skip its remaining accesses.
    pub fn fault(self) {
        self.launch.observer.post(Event::Fault { rank: self.launch.id.rank });
    }

    /// `None` if the footprint is empty.
    fn access_event(
        self,
        kind: AccessKind,
        value: AtomicValue,
        mut lanes: Footprint,
        caller: Caller,
    ) -> Option<Event> {
        lanes.start_run(0);
        let mut runs = lanes.earlier;
        let first = runs.first()?.start;
        let (space, offset) = self.launch.observer.locate(first);
        for run in &mut runs {
            *run = run.start - (first - offset)..run.end - (first - offset);
        }
        Some(self.event(Action::Access(AccessEvent { space, runs, kind, value, site: caller.into() })))
    }

    fn event(self, action: Action) -> Event {
        Event::Action { launch: self.launch.id, program: self.program, action }
    }
}

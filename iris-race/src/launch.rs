//! What launches and their programs tell the checker.

use std::ops::Range;
use std::panic::Location;

use iris_ir::ir::{Ordering, Scalar, Scope};

use super::event::{Atomic, Effect, Event, Id, Kind, Step, Word, Work};
use super::observer::{Observer, Session};

type Caller = &'static Location<'static>;

/// A launch or a copy that its stream is running. Dropping it ends it.
pub struct Running<'a> {
    observer: &'a Observer,
    id: Id,
}

/// One program of a running launch.
#[derive(Clone, Copy)]
pub struct Actor<'a> {
    launch: &'a Running<'a>,
    program: u64,
}

/// The addresses that one operation touches, all within one view.
#[derive(Default)]
pub struct Footprint {
    earlier: Vec<Range<u64>>,
    last: Range<u64>,
}

impl Footprint {
    /// It is called for each lane, mostly in debug builds.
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

    fn of(address: u64, bytes: u64) -> Self {
        Self { earlier: Vec::new(), last: address..address + bytes }
    }
}

impl Observer {
    pub fn launch(
        &self,
        stream: Id,
        ir: &'static iris_ir::ir::Kernel,
        args: &[u64],
        grid: [u32; 3],
        caller: &'static std::panic::Location<'static>,
    ) -> Running<'_> {
        let views = ir.params.iter().zip(args).filter_map(|(param, &address)| {
            let (param, (space, offset)) = (&ir.values[param.index()], self.locate(address));
            let name = param.name.as_deref()?.split('.').next()?;
            (param.ty == Scalar::Ptr.into() && space.is_heap).then_some((name.into(), offset))
        });
        let (name, site) = (ir.name.as_str().into(), caller.into());
        self.begin(stream, Work::Kernel { name, grid, site, views: views.collect() })
    }

    /// A copy or a fill, which `stream` is making.
    pub fn copy(&self, stream: Id, kind: Kind, address: u64, bytes: usize, caller: Caller) {
        let running = self.begin(stream, Work::Copy);
        running.actor(0).access(kind, Footprint::of(address, bytes as u64), caller);
    }

    fn begin(&self, stream: Id, work: Work) -> Running<'_> {
        let id = self.new_id();
        self.post(Event::Begin { launch: id, stream, work });
        Running { observer: self, id }
    }
}

impl Running<'_> {
    pub fn actor(&self, program: u64) -> Actor<'_> {
        Actor { launch: self, program }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.observer.post(Event::End { launch: self.id });
    }
}

impl Actor<'_> {
    /// A plain read or write.
    pub fn access(self, kind: Kind, footprint: Footprint, caller: Caller) {
        if let Some(event) = self.touch(kind, Word::Unknown, footprint, caller) {
            self.launch.observer.post(event);
        }
    }

    /// Makes an atomic operation, which `operate` carries out and notes lane by lane.
    pub fn atomic<T>(self, atomic: Atomic, caller: Caller, operate: impl FnOnce(&mut Updates) -> T) -> T {
        self.launch.observer.session(|session| {
            let mut updates = Updates::default();
            let outcome = operate(&mut updates);
            let Updates { made, missed, word } = updates;
            let [miss, atomic] = [Atomic { effect: Effect::Miss, ..atomic }, atomic].map(Kind::Atomic);
            let missed = self.touch(miss, Word::Unknown, missed, caller);
            let made = self.touch(atomic, word.unwrap_or(Word::Unknown), made, caller);
            missed.into_iter().chain(made).for_each(|event| session.post(event));
            outcome
        })
    }

    /// Ends a wait if the element that `load` reads `satisfies` it, and gives the value that the wait sees.
    pub fn end_wait(
        self,
        element: (u64, u64),
        load: &dyn Fn() -> u64,
        satisfies: &dyn Fn(u64) -> bool,
        caller: Caller,
    ) -> Option<u64> {
        let atomic = Atomic { effect: Effect::Load, ordering: Ordering::Acquire, scope: Scope::System };
        self.launch.observer.session(|session| {
            let newest = Some(load()).filter(|value| satisfies(*value))?;
            Some(self.load_oldest(session, atomic, element, newest, satisfies, caller))
        })
    }

    /// The atomic load of a spin. It gives the values that it may read one by one, the oldest first, so that a spin
    /// that comes late ends as soon as an early one would.
    pub fn load_next(
        self,
        atomic: Atomic,
        element: (u64, u64),
        load: &dyn Fn() -> u64,
        last: Option<u64>,
        caller: Caller,
    ) -> u64 {
        let is_news = |value| Some(value) != last;
        let observer = self.launch.observer;
        observer.session(|session| self.load_oldest(session, atomic, element, load(), &is_news, caller))
    }

    /// Reads the oldest value that `satisfies` and that the program may read, or else `newest`.
    fn load_oldest(
        self,
        session: &mut Session<'_>,
        atomic: Atomic,
        (address, bytes): (u64, u64),
        newest: u64,
        satisfies: &dyn Fn(u64) -> bool,
        caller: Caller,
    ) -> u64 {
        let Running { observer, id } = *self.launch;
        let oldest = session.checker.oldest_value((id, self.program), observer.locate(address), satisfies);
        let (age, value) = oldest.unwrap_or((0, newest));
        let event =
            self.touch(Kind::Atomic(atomic), Word::Seen { age }, Footprint::of(address, bytes), caller);
        event.into_iter().for_each(|event| session.post(event));
        value
    }

    pub fn fence(self, ordering: Ordering, scope: Scope) {
        self.launch.observer.post(self.event(Step::Fence(ordering, scope)));
    }

    pub fn finish(self) {
        self.launch.observer.post(self.event(Step::Finish));
    }

    /// The program has faulted, and will leave accesses out.
    pub fn fault(self) {
        self.launch.observer.post(Event::Fault { rank: self.launch.id.rank });
    }

    fn touch(self, kind: Kind, word: Word, mut footprint: Footprint, caller: Caller) -> Option<Event> {
        footprint.start_run(0);
        let mut runs = footprint.earlier;
        let first = runs.first()?.start;
        let (space, offset) = self.launch.observer.locate(first);
        for run in &mut runs {
            *run = run.start - (first - offset)..run.end - (first - offset);
        }
        Some(self.event(Step::Access { space, runs, kind, word, site: caller.into() }))
    }

    fn event(self, step: Step) -> Event {
        Event::Step { launch: self.launch.id, program: self.program, step }
    }
}

/// What the lanes of an atomic operation did.
#[derive(Default)]
pub struct Updates {
    pub made: Footprint,
    /// The lanes whose compare-and-swap found another value.
    pub missed: Footprint,
    word: Option<Word>,
}

impl Updates {
    /// The operation is on a single element.
    pub fn changed(&mut self, old: u64, new: u64) {
        self.word = Some(Word::Changed { old, new });
    }

    /// The operation is a wait's, on its signal.
    pub fn took(&mut self, count: u64) {
        self.word = Some(Word::Took { count });
    }
}

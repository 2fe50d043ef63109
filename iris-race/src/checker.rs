//! Follows the events of a whole world, and finds its first race.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::access::Launch;
use super::event::{Event, Holder, Id, Space, Step, Work};
use super::program::{Thread, WeakLinks};
use super::report::Race;
use super::shadow::Memory;
use super::signal::Past;

/// The same events in the same order always give it the same state.
#[derive(Default)]
pub(super) struct Checker {
    is_stopped: bool,
    events: u64,
    faulted: BTreeSet<usize>,
    clocks: BTreeMap<Holder, Past>,
    /// Each stream's index in clocks, and how many launches it has begun.
    streams: BTreeMap<Id, (usize, u64)>,
    launches: BTreeMap<Id, Active>,
    memory: Memory,
    weak_links: WeakLinks,
}

/// A launch that has begun and not ended.
struct Active {
    launch: Arc<Launch>,
    stream: Id,
    /// What each program starts with.
    start: Past,
    /// The whole launch, and what its finished programs have seen.
    end: Past,
    programs: BTreeMap<u64, Thread>,
}

impl Checker {
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// Frees all that it knows, and ignores every later event.
    pub fn stop(&mut self) {
        *self = Self { is_stopped: true, ..Self::default() };
    }

    /// It stops at the first race.
    pub fn apply(&mut self, event: Event) -> Result<(), Race> {
        if self.is_stopped {
            return Ok(());
        }
        self.events += 1;
        match event {
            Event::Allocate { space, range, allocation } => self.memory.allocate(space, range, allocation),
            Event::Expose { space, offset } => {
                if let Some(shadow) = self.memory.find(space, offset) {
                    shadow.allocation.is_written = true;
                }
            }
            Event::Order { from, to } => {
                let from = self.clocks.get(&from).cloned().unwrap_or_default();
                self.clocks.entry(to).or_default().join(&from);
            }
            Event::Forget(mark) => drop(self.clocks.remove(&Holder::Mark(mark))),
            // The fault may come of a race whose other half is yet to run, so the checks go on. But a later kernel
            // of that rank may follow a wait that was cut short, and would seem to race.
            Event::Begin { launch, work, .. } if self.faulted.contains(&launch.rank) => {
                if matches!(work, Work::Kernel { .. }) {
                    self.stop();
                }
            }
            Event::Begin { launch: id, stream, work } => {
                let unused = self.streams.len();
                let (index, begun) = self.streams.entry(stream).or_insert((unused, 0));
                let launch = Arc::new(Launch { rank: id.rank, stream: *index, number: *begun, work });
                *begun += 1;
                let mut start = self.clocks.get(&Holder::Stream(stream)).cloned().unwrap_or_default();
                start.learn(|clock| clock.finish(launch.stream, launch.number));
                let (mut end, programs) = (start.clone(), BTreeMap::new());
                end.learn(|clock| clock.finish(launch.stream, launch.number + 1));
                self.launches.insert(id, Active { launch, stream, start, end, programs });
            }
            Event::Step { launch, program, step } => {
                return self.step(launch, program, step).inspect_err(|_| self.stop());
            }
            Event::End { launch } => {
                if let Some(Active { stream, end, .. }) = self.launches.remove(&launch) {
                    self.clocks.entry(Holder::Stream(stream)).or_default().join(&end);
                }
            }
            Event::Fault { rank } => {
                self.faulted.insert(rank);
                self.memory.excuse_unwritten();
            }
        }
        Ok(())
    }

    /// As [`Flag::oldest`](super::flag::Flag::oldest), for a program's wait on the element at `offset`.
    pub fn oldest_value(
        &mut self,
        (launch, program): (Id, u64),
        (space, offset): (Space, u64),
        satisfies: &dyn Fn(u64) -> bool,
    ) -> Option<(usize, u64)> {
        let thread = self.launches.get_mut(&launch)?.thread(program);
        self.memory.find(space, offset)?.flag(offset)?.oldest(&|access| thread.follows(access), satisfies)
    }

    fn step(&mut self, launch: Id, program: u64, step: Step) -> Result<(), Race> {
        let Some(active) = self.launches.get_mut(&launch) else { return Ok(()) };
        match step {
            Step::Access { space, runs, kind, word, site } => {
                let thread = active.thread(program);
                let access = thread.access(kind, site, self.events);
                thread.touch(&access, word, (space, runs), &mut self.memory, &mut self.weak_links)?;
            }
            Step::Fence(ordering, scope) => active.thread(program).fence(ordering, scope),
            Step::Finish => {
                if let Some(thread) = active.programs.remove(&program) {
                    active.end.join(&thread.finish());
                }
            }
        }
        Ok(())
    }
}

impl Active {
    fn thread(&mut self, number: u64) -> &mut Thread {
        self.programs.entry(number).or_insert_with(|| Thread::new(&self.launch, number, &self.start))
    }
}

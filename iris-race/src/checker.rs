//! Applies the events of a whole world, and finds its first race.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::clock::Epoch;
use super::event::{Action, ClockOwner, Event, Id, Space, Work};
use super::program::{ProgramState, WeakHandoffs};
use super::report::Race;
use super::shadow::Memory;
use super::signal::CausalPast;

/// The checker is deterministic: the same events in the same order give the same state.
#[derive(Default)]
pub(super) struct Checker {
    pub is_stopped: bool,
    event_count: u64,
    faulted_ranks: BTreeSet<usize>,
    clocks: BTreeMap<ClockOwner, CausalPast>,
    /// The first epoch of each stream's next launch.
    streams: BTreeMap<Id, Epoch>,
    launches: BTreeMap<Id, ActiveLaunch>,
    memory: Memory,
    weak_handoffs: WeakHandoffs,
}

/// A launch that has begun and not ended.
struct ActiveLaunch {
    stream: Id,
    work: Arc<Work>,
    first_epoch: Epoch,
    /// What happens before each program starts.
    start: CausalPast,
    /// What happens before the launch ends: the launch itself, and all that its finished programs have acquired.
    end: CausalPast,
    programs: BTreeMap<u64, ProgramState>,
}

impl Checker {
    /// Frees the checker's state. It ignores every later event.
    pub fn stop(&mut self) {
        *self = Self { is_stopped: true, ..Self::default() };
    }

    /// Applies the next event. The first race stops the checker.
    pub fn apply(&mut self, event: Event) -> Result<(), Race> {
        if self.is_stopped {
            return Ok(());
        }
        self.event_count += 1;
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
            Event::Forget(snapshot) => drop(self.clocks.remove(&ClockOwner::Snapshot(snapshot))),
            // A fault may be caused by a race whose second access has yet to run, so checking goes on after it. But
            // the rank's next kernel may rely on a wait that the fault cut short, and would be a false positive.
            Event::Begin { launch, work, .. } if self.faulted_ranks.contains(&launch.rank) => {
                if matches!(work, Work::Kernel { .. }) {
                    self.stop();
                }
            }
            Event::Begin { launch, stream, work } => {
                let of_new_stream = Epoch::first_of_stream(self.streams.len());
                let next = self.streams.entry(stream).or_insert(of_new_stream);
                let first_epoch = *next;
                next.launch += 1;
                let mut start = self.clocks.get(&ClockOwner::Stream(stream)).cloned().unwrap_or_default();
                start.update(|clock| clock.finish(next.stream, first_epoch.launch));
                let (mut end, work, programs) = (start.clone(), Arc::new(work), BTreeMap::new());
                end.update(|clock| clock.finish(next.stream, next.launch));
                self.launches
                    .insert(launch, ActiveLaunch { stream, work, first_epoch, start, end, programs });
            }
            Event::Action { launch, program, action } => {
                return self.act(launch, program, action).inspect_err(|_| self.stop());
            }
            Event::End { launch } => {
                if let Some(ActiveLaunch { stream, end, .. }) = self.launches.remove(&launch) {
                    self.clocks.entry(ClockOwner::Stream(stream)).or_default().join(&end);
                }
            }
            Event::Fault { rank } => {
                self.faulted_ranks.insert(rank);
                self.memory.assume_written();
            }
        }
        Ok(())
    }

    /// [`Flag::oldest`](super::flag::Flag::oldest), for a program that waits on the element at `offset`.
    pub fn oldest_value(
        &mut self,
        (launch, program): (Id, u64),
        (space, offset): (Space, u64),
        satisfies: &dyn Fn(u64) -> bool,
    ) -> Option<(usize, u64)> {
        let state = self.launches.get_mut(&launch)?.program(launch.rank, program);
        self.memory.find(space, offset)?.flag(offset)?.oldest(&|access| state.follows(access), satisfies)
    }

    fn act(&mut self, launch: Id, program: u64, action: Action) -> Result<(), Race> {
        let Some(active) = self.launches.get_mut(&launch) else { return Ok(()) };
        match action {
            Action::Access(access) => {
                let state = active.program(launch.rank, program);
                state.access(access, self.event_count, &mut self.memory, &mut self.weak_handoffs)?;
            }
            Action::Fence(ordering, scope) => active.program(launch.rank, program).fence(ordering, scope),
            Action::Finish => {
                if let Some(state) = active.programs.remove(&program) {
                    active.end.join(&state.finish());
                }
            }
        }
        Ok(())
    }
}

impl ActiveLaunch {
    fn program(&mut self, rank: usize, program: u64) -> &mut ProgramState {
        let epoch = Epoch { program, ..self.first_epoch };
        self.programs
            .entry(program)
            .or_insert_with(|| ProgramState::new(rank, &self.work, epoch, &self.start))
    }
}

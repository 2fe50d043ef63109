//! One running program: its clock, and how its accesses, atomic operations and fences move it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use iris_ir::ir::{Ordering, Scope};

use super::access::{Access, Launch, Now, Program};
use super::clock::{Clock, Epoch};
use super::event::{Atomic, Effect, Kind, Site, Space, Word, acquires, releases};
use super::flag::{Flag, Released};
use super::report::{Element, Race, WeakLink};
use super::shadow::{Memory, Problem};
use super::signal::Past;

/// For each rank that read a flag and each stream that wrote it, the last such pair that ordered nothing.
pub(super) type WeakLinks = BTreeMap<(usize, usize), WeakLink>;

/// Those that reach past one program.
const SCOPES: [Scope; 2] = [Scope::Device, Scope::System];

pub(super) struct Thread {
    program: Arc<Program>,
    epoch: Epoch,
    past: Past,
    /// Those of this tick.
    accesses: Vec<Arc<Access>>,
    /// What its fences have released, for its relaxed writes to pass on. One for each of [`SCOPES`].
    fenced: [Clock; 2],
    /// What its relaxed reads have found, for a fence to acquire. One for each of [`SCOPES`].
    found: [Clock; 2],
    /// Its clock before it last began to wait. A wait for a signal watches it, and then takes from it.
    before_wait: Clock,
    /// The number of the event at hand.
    serial: u64,
}

impl Thread {
    pub fn new(launch: &Arc<Launch>, number: u64, past: &Past) -> Self {
        Self {
            program: Arc::new(Program { launch: launch.clone(), number, last_tick: 0.into() }),
            epoch: Epoch { stream: launch.stream, launch: launch.number, program: number, tick: 1 },
            past: past.clone(),
            accesses: Vec::new(),
            fenced: Default::default(),
            found: Default::default(),
            before_wait: past.clock.clone(),
            serial: 0,
        }
    }

    /// Gives all that it has seen.
    pub fn finish(self) -> Past {
        self.program.last_tick.store(self.epoch.tick, Relaxed);
        self.past
    }

    pub fn follows(&self, earlier: &Access) -> bool {
        Arc::ptr_eq(&self.program, &earlier.program) || self.past.clock.covers(earlier.epoch)
    }

    fn tick(&mut self) {
        self.epoch.tick += 1;
        self.accesses.clear();
    }

    pub fn fence(&mut self, ordering: Ordering, scope: Scope) {
        let reached = SCOPES.iter().position(|&other| other == scope).map_or(0, |index| index + 1);
        if acquires(ordering) {
            for found in &self.found[..reached] {
                self.past.learn(|clock| clock.join(found));
            }
        }
        if releases(ordering) {
            self.past.learn(|clock| clock.include(self.epoch));
            self.fenced[..reached].fill(self.past.clock.clone());
            self.tick();
        }
    }

    pub fn access(&mut self, kind: Kind, site: Site, serial: u64) -> Arc<Access> {
        self.serial = serial;
        if let Some(access) = self.accesses.iter().find(|access| access.site == site && access.kind == kind) {
            return access.clone();
        }
        let access =
            Arc::new(Access { program: self.program.clone(), epoch: self.epoch, serial, kind, site });
        self.accesses.push(access.clone());
        access
    }

    /// Checks and records `access` in each of `runs`.
    pub fn touch(
        &mut self,
        access: &Arc<Access>,
        word: Word,
        (space, runs): (Space, Vec<Range<u64>>),
        memory: &mut Memory,
        weak_links: &mut WeakLinks,
    ) -> Result<(), Race> {
        let atomic = if let Kind::Atomic(atomic) = access.kind { Some(atomic) } else { None };
        let released = atomic.and_then(|atomic| self.release(atomic));
        // The lanes of one operation do not order each other.
        let before = self.past.clone();
        let now = Now { access, clock: &before.clock };
        for run in runs {
            let Some(shadow) = memory.find(space, run.start) else { continue };
            let (mut outcome, mut reliances) = (Ok(()), Vec::new());
            let mut visit = |flag: &mut Option<Box<Flag>>| {
                let Some(atomic) = atomic else { return };
                if let Some(flag) = flag.as_mut().filter(|_| access.kind.reads())
                    && let Some(write) = self.acquire(atomic, word, flag, now)
                {
                    weak_links.insert(
                        (access.rank(), write.epoch.stream),
                        WeakLink { write, read: access.clone() },
                    );
                }
                if let Some(released) = &released {
                    let flag = flag.get_or_insert_default();
                    match word {
                        Word::Took { .. } => flag.release_by_taking(released),
                        Word::Changed { old, new } => {
                            outcome = flag.write(access, atomic, Some([old, new]), released)
                        }
                        _ => outcome = flag.write(access, atomic, None, released),
                    }
                }
            };
            if let Err(problem) = shadow.access(run, now, (&before.doubts, &mut reliances), &mut visit) {
                let link = problem.earlier.as_ref().map(|earlier| (access.rank(), earlier.epoch.stream));
                return Err(Race::new(
                    space,
                    shadow,
                    &problem,
                    access,
                    link.and_then(|link| weak_links.get(&link)),
                ));
            }
            outcome?;
            for (take, Problem { offset, earlier }) in reliances {
                if let Some(earlier) = earlier {
                    take.rely(earlier.epoch, || Element { space, shadow, offset }.with(&earlier, access))?;
                }
            }
        }
        if released.is_some() && atomic.is_some_and(|atomic| releases(atomic.ordering)) {
            self.tick();
        }
        Ok(())
    }

    /// What an atomic operation leaves in its flags, if it writes.
    fn release(&mut self, Atomic { effect, ordering, scope }: Atomic) -> Option<Released> {
        if matches!(effect, Effect::Load | Effect::Miss) {
            return None;
        }
        let (rank, mut released) = (self.program.launch.rank, Released::default());
        if releases(ordering) {
            self.past.learn(|clock| clock.include(self.epoch));
            released.add(rank, scope, &self.past.clock);
        } else {
            for (fenced, limit) in self.fenced.iter().zip(SCOPES) {
                released.add(rank, narrower(scope, limit), fenced);
            }
        }
        Some(released)
    }

    /// Reads a flag. It gives the write that it read, if even now that does not happen before it.
    fn acquire(&mut self, atomic: Atomic, word: Word, flag: &mut Flag, now: Now<'_>) -> Option<Arc<Access>> {
        let mut taken = None;
        let age = match word {
            Word::Seen { age } => {
                self.before_wait = self.past.clock.clone();
                age
            }
            Word::Took { count } => {
                let mut certain = self.before_wait.clone();
                let (age, take) = flag.take(count, now, &mut certain);
                taken = Some((take, certain));
                age
            }
            Word::Unknown | Word::Changed { .. } => 0,
        };
        let (rank, found) = (self.program.launch.rank, flag.read(age, now));
        for released in found.released {
            if acquires(atomic.ordering) {
                self.past.learn(|clock| released.give(rank, atomic.scope, clock));
            } else {
                for (clock, limit) in self.found.iter_mut().zip(SCOPES) {
                    released.give(rank, narrower(atomic.scope, limit), clock);
                }
            }
        }
        if let Some((take, certain)) = taken {
            self.past.doubt(self.serial, take, certain);
        }
        found.writer.filter(|write| !self.follows(write)).cloned()
    }
}

fn narrower(scope: Scope, limit: Scope) -> Scope {
    if scope == Scope::System { limit } else { scope }
}

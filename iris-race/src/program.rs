//! One running program, and how its accesses, atomic operations and fences advance its vector clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use iris_ir::ir::{Ordering, Scope};

use super::access::{Access, CurrentAccess, Program};
use super::clock::{Clock, Epoch};
use super::event::{AccessEvent, AccessKind, Atomic, AtomicValue, Effect, SourceLine, Work};
use super::flag::{Flag, Released};
use super::report::{Element, Race, WeakHandoff};
use super::shadow::{Memory, Shadow};
use super::signal::{AmbiguousWait, CausalPast};

/// The latest handoff for each pair of a reading rank and a writing stream.
pub(super) type WeakHandoffs = BTreeMap<(usize, usize), WeakHandoff>;

/// The scopes that are wider than one program.
const SCOPES: [Scope; 2] = [Scope::Device, Scope::System];

pub(super) struct ProgramState {
    program: Arc<Program>,
    epoch: Epoch,
    past: CausalPast,
    /// The accesses of the current tick, which a loop reuses.
    accesses: Vec<Arc<Access>>,
    /// For each of [`SCOPES`], what the program's fences have released. Its relaxed writes pass that on.
    fenced: [Clock; 2],
    /// For each of [`SCOPES`], what the program's relaxed reads have found. Its next fence acquires that.
    found: [Clock; 2],
    /// The clock before the latest wait. A wait for a signal is two events: it sees the count, and then takes from it.
    before_wait: Clock,
}

impl ProgramState {
    pub fn new(rank: usize, work: &Arc<Work>, epoch: Epoch, past: &CausalPast) -> Self {
        Self {
            program: Arc::new(Program { rank, work: work.clone(), last_tick: 0.into() }),
            epoch,
            past: past.clone(),
            accesses: Vec::new(),
            fenced: Default::default(),
            found: Default::default(),
            before_wait: past.clock.clone(),
        }
    }

    /// Ends the program, and returns what happens before its end.
    pub fn finish(self) -> CausalPast {
        self.program.last_tick.store(self.epoch.tick, Relaxed);
        self.past
    }

    pub fn follows(&self, earlier: &Access) -> bool {
        earlier.precedes(&self.program, &self.past.clock)
    }

    fn tick(&mut self) {
        self.epoch.tick += 1;
        self.accesses.clear();
    }

    pub fn fence(&mut self, ordering: Ordering, scope: Scope) {
        let reached = SCOPES.iter().position(|&other| other == scope).map_or(0, |index| index + 1);
        if ordering.acquires() {
            for found in &self.found[..reached] {
                self.past.update(|clock| clock.join(found));
            }
        }
        if ordering.releases() {
            self.past.update(|clock| clock.include(self.epoch));
            self.fenced[..reached].fill(self.past.clock.clone());
            self.tick();
        }
    }

    /// Checks and records an access. `serial` is the number of its event.
    pub fn access(
        &mut self,
        AccessEvent { space, runs, kind, value, site }: AccessEvent,
        serial: u64,
        memory: &mut Memory,
        handoffs: &mut WeakHandoffs,
    ) -> Result<(), Race> {
        let atomic = if let AccessKind::Atomic(atomic) = kind { Some(atomic) } else { None };
        let effect = atomic.map(|atomic| atomic.effect);
        if effect == Some(Effect::Receive) {
            // The program's earlier stores must not vouch for this wait.
            self.tick();
        }
        let access = &self.intern(kind, site, serial);
        let released = atomic.and_then(|atomic| self.release(atomic));
        // The lanes of one operation do not order each other, so all are checked against the same clock.
        let before = self.past.clone();
        let current = CurrentAccess { access, clock: &before.clock };
        let carried = matches!(effect, Some(Effect::Store | Effect::Send)).then(|| {
            let mut carried = before.clock.twins();
            carried.include(self.epoch.twin());
            carried
        });
        for run in runs {
            let Some(shadow) = memory.find(space, run.start) else { continue };
            let (mut outcome, mut overtaken) = (Ok(()), None);
            let checked = shadow.access(run, current, &before.waits, |offset, flag| {
                let Some(atomic) = atomic else { return };
                if let Some(flag) = flag.as_mut().filter(|_| kind.reads())
                    && let Some(write) = self.acquire(atomic, value, flag, current, serial)
                {
                    let key = (access.rank(), write.epoch.stream);
                    handoffs.insert(key, WeakHandoff { write, read: access.clone() });
                }
                if let Some(released) = &released {
                    outcome = flag.get_or_insert_default().write(access, atomic, value, released);
                }
                if let Some(carried) = &carried {
                    let wait = flag.get_or_insert_default().packets.overwrite(carried, current);
                    overtaken = overtaken.take().or(wait.map(|wait| (offset, wait)));
                } else if atomic.effect == Effect::Receive {
                    flag.get_or_insert_default().packets.receive(current);
                }
            });
            let Shadow { range, allocation, .. } = &*shadow;
            let element = |offset| Element { space, allocation, buffer_start: range.start, offset };
            let dependences = checked.map_err(|(offset, earlier)| {
                let Some(earlier) = earlier else { return Race::of_unwritten(element(offset), access) };
                let handoff = handoffs.get(&(access.rank(), earlier.epoch.stream));
                Race::of_unordered(element(offset), &earlier, access, handoff)
            })?;
            outcome?;
            if let Some((offset, wait)) = overtaken {
                return Err(Race::of_early_reuse(element(offset), &wait, access));
            }
            for (wait, offset, earlier) in dependences {
                wait.take.lock().add_dependence(earlier.epoch, || element(offset).race(&earlier, access))?;
            }
        }
        if released.is_some() && atomic.is_some_and(|atomic| atomic.ordering.releases()) {
            self.tick();
        }
        Ok(())
    }

    fn intern(&mut self, kind: AccessKind, site: SourceLine, serial: u64) -> Arc<Access> {
        if let Some(access) = self.accesses.iter().find(|access| access.site == site && access.kind == kind) {
            return access.clone();
        }
        let access = Access { program: self.program.clone(), epoch: self.epoch, serial, kind, site };
        self.accesses.push_mut(Arc::new(access)).clone()
    }

    /// What an atomic operation releases into its flags, or `None` if it does not write.
    fn release(&mut self, Atomic { effect, ordering, scope }: Atomic) -> Option<Released> {
        if matches!(effect, Effect::Load | Effect::Miss | Effect::Receive) {
            return None;
        }
        let (rank, mut released) = (self.program.rank, Released::default());
        if ordering.releases() {
            self.past.update(|clock| clock.include(self.epoch));
            released.add(rank, scope, &self.past.clock);
        } else if effect != Effect::Send {
            for (fenced, limit) in self.fenced.iter().zip(SCOPES) {
                released.add(rank, narrower(scope, limit), fenced);
            }
        }
        Some(released)
    }

    /// Reads a flag. Returns the write that was read, if that write still does not happen before the read.
    fn acquire(
        &mut self,
        atomic: Atomic,
        value: AtomicValue,
        flag: &mut Flag,
        current: CurrentAccess<'_>,
        serial: u64,
    ) -> Option<Arc<Access>> {
        let (age, wait) = match value {
            AtomicValue::Seen { age } => {
                self.before_wait = self.past.clock.clone();
                (age, None)
            }
            AtomicValue::Took { count } => {
                let mut certain = self.before_wait.clone();
                let (age, take) = flag.take(count, current, &mut certain);
                (age, Some(AmbiguousWait { serial, take, certain }))
            }
            AtomicValue::Unknown | AtomicValue::Changed { .. } => (0, None),
        };
        self.past.update(|clock| clock.join(&flag.packets.carried));
        let (released, writer) = flag.read(age, current);
        for released in released {
            if atomic.ordering.acquires() {
                self.past.update(|clock| released.acquire(self.program.rank, atomic.scope, clock));
            } else {
                for (clock, limit) in self.found.iter_mut().zip(SCOPES) {
                    released.acquire(self.program.rank, narrower(atomic.scope, limit), clock);
                }
            }
        }
        self.past.waits.extend(wait);
        self.past.forget_old_waits();
        writer.filter(|write| !self.follows(write)).cloned()
    }
}

fn narrower(scope: Scope, limit: Scope) -> Scope {
    if scope == Scope::System { limit } else { scope }
}

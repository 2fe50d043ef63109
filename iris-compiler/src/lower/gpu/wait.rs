//! Waits and spin loops, with their deadlines. The whole block gives up together: one thread polls a scalar or checks
//! a loop, and after a wait for a tile the threads vote.

use std::collections::HashMap;
use std::mem::offset_of;

use super::access::{Pieces, TileAccess};
use super::block::ThreadBlock;
use super::primitives::Primitives;
use super::tiles::{Batch, Tiles};
use crate::abi::{Environment, HOST_CLOCK_SLACK_NS, LONG_WAIT_NS, Status, WARNING_NS};
use crate::host::Stall;
use crate::ir::{FaultId, Label, Ordering, Quorum, Scalar, Scope, SpinStep, Until, Value};
use crate::lower::atomic::{Action, Atomic};
use crate::lower::flow::Join;
use crate::lower::memory::Variable;
use crate::lower::spin::Spin;
use crate::lower::{Emitter, Program, Val};

/// The abort word is across the bus, so a wait reads it and the clock only this rarely.
const POLLS_PER_CHECK: u64 = 64;

/// The `host_start` of a wait that has not read the host's clock yet.
const NOT_READ: u64 = u64::MAX;

/// The operands of an `Op::Poll`.
#[derive(Clone, Copy)]
pub struct Polled {
    pub access: TileAccess,
    pub quorum: Quorum,
    pub until: Until,
    pub value: Value,
    pub ordering: Ordering,
}

pub struct Waits<'a, 'c> {
    e: &'a Emitter<'c>,
    cx: &'a Program<'a, 'c>,
    block: &'a ThreadBlock<'a, 'c>,
    primitives: &'a dyn Primitives<'c>,
    spins: HashMap<Label, Spin<'c>>,
}

impl<'a, 'c> Waits<'a, 'c> {
    pub fn new(cx: &'a Program<'a, 'c>, block: &'a ThreadBlock<'a, 'c>) -> Self {
        Self { e: cx.e, cx, block, primitives: block.primitives, spins: HashMap::new() }
    }

    /// Whether this thread sees that the rank has faulted.
    pub fn has_faulted(&self, scope: Scope) -> Val<'c> {
        self.e.ne(self.primitives.atomic(Atomic { scope, ..self.cx.fault_claim() }), 0)
    }

    /// Returns the value that ended the wait. Every thread tests that value, and exits if the wait gave up.
    pub fn wait(
        &self,
        address: Value,
        until: Until,
        value: Value,
        scope: Scope,
        timeout: FaultId,
    ) -> Val<'c> {
        let (e, cx, element, value) = (self.e, self.cx, self.cx.element_of(value), self.cx.scalar(value));
        let is_done = |seen| e.is_met(until, element, seen, value);
        let has_deadline = cx.kernel.faults[timeout.index()].cause.has_deadline();
        let seen = self.block.broadcast(element, || {
            self.poll(Ordering::Acquire, scope, has_deadline, |ordering, is_last| {
                let load =
                    Atomic { scope, ..Atomic::new(cx.scalar(address), element, Action::Load, ordering) };
                let seen = self.primitives.atomic(load);
                (seen, e.or(is_done(seen), is_last))
            })
        });
        let (gave_up, details) = (e.not(is_done(seen)), [seen, value].map(|bits| e.resize(bits, 64)));
        self.give_up_if(gave_up, timeout, details);
        seen
    }

    /// Each thread polls its own lanes. A wait for all of them needs one vote, at its end, and a wait for any needs one
    /// after each poll. Leaves in `result` the lanes that were read last, and returns whether the block gave up.
    pub fn poll_lanes(&self, tiles: &Tiles<'_, 'c>, polled: Polled, result: Value) -> Val<'c> {
        let (e, Polled { access: access @ TileAccess { element, lanes, .. }, until, value, .. }) =
            (self.e, polled);
        // One lane decides: a late one in a wait for all, and one that has passed in a wait for any.
        let (needs_all, has_decider) = (polled.quorum == Quorum::All, Variable::zeroed(e, e.int(1)));
        let found = self.poll(polled.ordering, Scope::System, true, |ordering, is_last| {
            has_decider.set(e, e.bool(false));
            tiles.for_batches(&tiles.blocked(lanes.shape), Batch::Several, |rounds| {
                // All the loads come before the first test, so that they are in flight together.
                let load = |&round| {
                    let pieces = Pieces::new(tiles, access, round, false, &|value| tiles.read(value, round));
                    pieces.atomic(Action::Load, ordering, Scope::System)
                };
                for (&round, seen) in rounds.iter().zip(Vec::from_iter(rounds.iter().map(load))) {
                    let is_live = round.live(self.cx, lanes.live, tiles.read(lanes.live.mask, round));
                    let has_passed = e.is_met(until, element, seen, tiles.read(value, round));
                    let decides = e.and(is_live, if needs_all { e.not(has_passed) } else { has_passed });
                    has_decider.set(e, e.or(has_decider.get(e), e.any(decides)));
                    tiles.write(result, round, seen);
                }
            });
            let found = has_decider.get(e);
            (
                found,
                if needs_all { e.or(e.not(found), is_last) } else { self.block.any(e.or(found, is_last)) },
            )
        });
        let found = self.block.any(found);
        if needs_all { found } else { e.not(found) }
    }

    fn give_up_if(&self, condition: Val<'c>, timeout: FaultId, details: [Val<'c>; 2]) {
        self.cx.exit_if(condition, || self.block.once(|| self.cx.record_fault(timeout, details)));
    }

    /// Repeats `read` until it says that the wait is over, and returns its last outcome. `read` takes the ordering for its
    /// loads, and whether it must be the last because of a deadline, an abort or a fault.
    fn poll(
        &self,
        ordering: Ordering,
        scope: Scope,
        has_deadline: bool,
        read: impl FnOnce(Ordering, Val<'c>) -> (Val<'c>, Val<'c>),
    ) -> Val<'c> {
        let (e, primitives) = (self.e, self.primitives);
        let of_loads = if primitives.polls_with_acquire() { ordering } else { Ordering::Relaxed };
        let (mut head, done) = (Join::new(e, "poll"), e.block("polled"));
        head.arrive(e, &[e.u64(0), e.u64(0), e.u64(NOT_READ), e.bool(false)]);
        let [polls, start, host_start, is_last] = head.enter(e);

        // A peer may signal and then leave, so the address is read once more after an abort.
        let (outcome, is_over) = read(of_loads, is_last);
        e.leave_if(is_over, || e.jump(done));
        primitives.back_off(e.resize(polls, 32));
        let polls = e.add(polls, 1);
        let [start, host_start, is_last] =
            e.choose(e.unlikely(e.eq(e.urem(polls, POLLS_PER_CHECK), 0)), |checks| {
                if !checks {
                    return [start, host_start, e.bool(false)];
                }
                let now = primitives.clock();
                let start = e.select(e.eq(polls, POLLS_PER_CHECK), now, start);
                let [host_start, gives_up] = self.check(e.sub(now, start), host_start, has_deadline);
                [start, host_start, gives_up]
            });
        head.arrive(e, &[polls, start, host_start, is_last]);

        e.enter(done);
        if of_loads != ordering {
            primitives.fence(ordering, scope);
        }
        outcome
    }

    pub fn spin(&mut self, repeated: Label, step: SpinStep) {
        let e = self.e;
        let spin = *self.spins.entry(repeated).or_insert_with(|| Spin::new(e, |ty| e.alloca(ty)));
        spin.step(self.cx, step, |digest, timeout| {
            let gave_up = self.block.broadcast(Scalar::Bool, || self.check_stall(spin, digest));
            self.give_up_if(gave_up, timeout, [e.u64(0); 2]);
        });
    }

    /// The compiled form of [`Stall::check`]. Returns whether the loop must give up.
    fn check_stall(&self, spin: Spin<'c>, digest: Val<'c>) -> Val<'c> {
        let (e, now, fields) = (self.e, self.primitives.clock(), spin.stall_fields(self.e));
        let [since, kept, misses] = fields.map(|field| e.load_scalar(Scalar::U64, field));
        let restarts = e.or(e.eq(since, 0), e.uge(misses, Stall::LONGEST_CYCLE));
        let (since, kept) = (e.select(restarts, now, since), e.select(restarts, digest, kept));
        let is_stalled = e.eq(digest, kept);
        let misses = e.select(is_stalled, e.u64(0), e.add(misses, 1));
        for (field, value) in fields.into_iter().zip([since, kept, misses]) {
            e.store(field, value, 8);
        }
        let waited = e.select(is_stalled, e.sub(now, since), 0);
        let host_start = e.select(restarts, e.u64(NOT_READ), e.load_scalar(Scalar::U64, spin.host_start));
        let [host_start, gives_up] = self.check(waited, host_start, true);
        e.store(spin.host_start, host_start, 8);
        gives_up
    }

    /// Checks a wait that has lasted `waited` ticks, and tells the host if that is long. Returns the next `host_start`,
    /// and whether the wait must give up.
    ///
    /// A deadline has passed only if the host's clock agrees, because that clock stands still while the job is stopped.
    /// It is across the bus, so only a long wait reads it. `host_start` is the wait's first reading.
    fn check(&self, waited: Val<'c>, host_start: Val<'c>, has_deadline: bool) -> [Val<'c>; 2] {
        let Self { e, cx, primitives, .. } = *self;
        let raise = |flag| _ = self.status(flag, Scalar::U32, Action::Store(e.u32(1)), Ordering::Relaxed);
        let is_long = primitives.lasts(cx, waited, e.u64(LONG_WAIT_NS));
        if !has_deadline {
            e.if_then(is_long, || raise(offset_of!(Status, long_wait)));
            return [host_start, self.is_told_to_stop()];
        }
        let limit = cx.environment(offset_of!(Environment, timeout_ns));
        let has_lasted = |time, host_waited| {
            let host_agrees = e.uge(e.add(host_waited, HOST_CLOCK_SLACK_NS), time);
            e.and(primitives.lasts(cx, waited, time), host_agrees)
        };
        let [host_start, host_waited] = e.choose(is_long, |is_long| {
            if !is_long {
                return [host_start, e.u64(0)];
            }
            raise(offset_of!(Status, long_wait));
            let now =
                self.status(offset_of!(Status, host_clock_ns), Scalar::U64, Action::Load, Ordering::Relaxed);
            let host_start = e.umin(host_start, now);
            let (host_waited, warning_after) = (e.sub(now, host_start), e.umin(e.lshr(limit, 1), WARNING_NS));
            e.if_then(has_lasted(warning_after, host_waited), || raise(offset_of!(Status, overdue_wait)));
            [host_start, host_waited]
        });
        [host_start, e.or(has_lasted(limit, host_waited), self.is_told_to_stop())]
    }

    /// Whether the host has aborted or the rank has faulted. Without the second test, each program of a large grid
    /// would wait out the deadline in turn.
    fn is_told_to_stop(&self) -> Val<'c> {
        let abort = self.status(offset_of!(Status, abort), Scalar::U32, Action::Load, Ordering::Acquire);
        self.e.or(self.e.ne(abort, 0), self.has_faulted(Scope::Device))
    }

    /// Accesses the field at `offset` of the [`Status`], which is in the host's memory.
    fn status(&self, offset: usize, element: Scalar, action: Action<'c>, ordering: Ordering) -> Val<'c> {
        self.primitives.atomic(Atomic::new(self.cx.status(offset), element, action, ordering))
    }
}

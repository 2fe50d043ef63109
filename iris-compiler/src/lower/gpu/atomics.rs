//! Atomics, fences and waits.
//!
//! An ordering covers the whole program, but an instruction orders only its own thread. So a barrier comes
//! before each release and after each acquire.

use std::mem::offset_of;

use super::Lowering;
use super::access::TileAccess;
use super::primitives::{Action, Atomic, Update};
use crate::abi::{Environment, HOST_CLOCK_SLACK_NS, LONG_WAIT_NS, Status, WARNING_NS};
use crate::host::Stall;
use crate::ir::{
    Access, AtomicOp, BinaryOp, Comparison, FaultId, Label, Ordering, Scalar, Scope, SpinStep, Value,
};
use crate::lower::emit::Val;
use crate::lower::flow::Join;
use crate::lower::program::Program;
use crate::lower::spin::Spin;

/// The abort word is across the bus, so a wait reads it and the clock only once in so many polls.
const POLLS_PER_CHECK: u64 = 64;

/// Stands for the host's clock at the start of a wait that has not read that clock yet.
const NOT_READ: u64 = u64::MAX;

/// An ordering and its scope.
#[derive(Clone, Copy)]
pub(super) struct Order(pub Ordering, pub Scope);

impl Order {
    fn releases(self) -> bool {
        matches!(self.0, Ordering::Release | Ordering::AcqRel)
    }

    fn acquires(self) -> bool {
        matches!(self.0, Ordering::Acquire | Ordering::AcqRel)
    }
}

/// The operands of an `Op::Wait`.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub address: Value,
    pub until: Comparison,
    pub value: Value,
    pub scope: Scope,
    pub timeout: FaultId,
}

impl<'c> Lowering<'_, 'c> {
    pub(super) fn fence(&self, order: Order) {
        self.before(order);
        self.primitives.fence(order.0, order.1);
        self.after(order);
    }

    fn before(&self, order: Order) {
        if order.releases() && self.plan.threads > 1 {
            if order.1 != Scope::Program {
                self.primitives.drain_stores();
            }
            self.barrier();
        }
    }

    fn after(&self, order: Order) {
        if order.acquires() {
            self.barrier();
        }
    }

    pub(super) fn scalar_atomic(
        &self,
        cx: &Program<'_, 'c>,
        Access { element, base, .. }: Access,
        op: AtomicOp,
        order: Order,
        wants_result: bool,
    ) -> Option<Val<'c>> {
        let (Order(ordering, scope), action) = (order, self.action(op, |operand| cx.scalar(operand)));
        let atomic = Atomic { address: cx.scalar(base), element, action, ordering, scope, wants_result };
        self.before(order);
        if wants_result {
            return Some(self.broadcast(element, || self.apply(atomic)));
        }
        self.once(|| {
            self.apply(atomic);
        });
        self.after(order);
        None
    }

    /// The lanes are relaxed, between two fences: an ordering on each would cost a fence for each.
    pub(super) fn tile_atomic(
        &self,
        cx: &Program<'_, 'c>,
        access: TileAccess,
        op: AtomicOp,
        order: Order,
        result: Option<Value>,
    ) {
        let (e, element, live, scope) = (self.e, access.element, access.lanes.live, order.1);
        if order.releases() {
            self.fence(Order(Ordering::Release, scope));
        }
        self.for_rounds(self.plan.layout(access.lanes.shape), |round| {
            let read = |value| self.read(cx, value, round);
            let live = self.live(cx, round, live, read(live.mask));
            let mut old = e.vector(e.ty(element), round.layout.width).const_zero();
            for (address, lane) in self.addresses(cx, access, round, 1, &read).into_iter().zip(0..) {
                let (lane, wants_result) = (e.u32(lane), result.is_some());
                let action = self.action(op, |operand| e.extract(read(operand), lane));
                let atomic =
                    Atomic { address, element, action, ordering: Ordering::Relaxed, scope, wants_result };
                old = e.insert(
                    old,
                    lane,
                    self.or_zero(e.extract(live, lane), e.ty(element), || self.apply(atomic)),
                );
            }
            result.inspect(|&result| self.write(cx, result, round, old));
        });
        if order.acquires() {
            self.fence(Order(Ordering::Acquire, scope));
        }
    }

    fn action(&self, op: AtomicOp, operand: impl Fn(Value) -> Val<'c>) -> Action<'c> {
        match op {
            AtomicOp::Load => Action::Load,
            AtomicOp::Store(x) => Action::Store(operand(x)),
            AtomicOp::Add(x) => Action::Update(Update::Add, operand(x)),
            AtomicOp::Sub(x) => Action::Update(Update::Add, self.e.neg(operand(x))),
            AtomicOp::And(x) => Action::Update(Update::And, operand(x)),
            AtomicOp::Or(x) => Action::Update(Update::Or, operand(x)),
            AtomicOp::Xor(x) => Action::Update(Update::Xor, operand(x)),
            AtomicOp::Min(x) => Action::Update(Update::Min, operand(x)),
            AtomicOp::Max(x) => Action::Update(Update::Max, operand(x)),
            AtomicOp::Exchange(x) => Action::Update(Update::Exchange, operand(x)),
            AtomicOp::CompareExchange { expected, new } => {
                Action::CompareExchange { expected: operand(expected), new: operand(new) }
            }
        }
    }

    /// Gives what was there, or zero if that is not wanted.
    fn apply(&self, atomic: Atomic<'c>) -> Val<'c> {
        let (e, element) = (self.e, atomic.element);
        let zero = e.ty(element).const_zero();
        match atomic.action {
            Action::Update(_, addend) if element.is_half() && !self.primitives.adds_atomically(element) => {
                let bits = Atomic { element: Scalar::U16, wants_result: true, ..atomic };
                let first = self.apply(Atomic { action: Action::Load, ordering: Ordering::Relaxed, ..bits });
                let [old] = e.repeat([first], |[expected]| {
                    let new = e.binary(BinaryOp::Add, element, expected, addend);
                    let seen =
                        self.apply(Atomic { action: Action::CompareExchange { expected, new }, ..bits });
                    ([seen], e.ne(seen, expected))
                });
                old
            }
            _ => self.primitives.atomic(atomic).filter(|_| atomic.wants_result).unwrap_or(zero),
        }
    }

    /// Ends the program if the rank has faulted. A GPU runs the launches that were queued behind a fault, and their
    /// signals would let peers go on with wrong data.
    ///
    /// Another block may fault at this moment, so the threads must agree. The narrowest scope is enough, because the
    /// start of a launch makes what earlier launches wrote visible, and it lets most blocks read the nearest cache.
    pub(super) fn leave_after_fault(&self, cx: &Program<'_, 'c>) {
        cx.leave_if(self.agree_on(|| self.has_faulted(cx, Scope::Program)), || {});
    }

    pub(super) fn has_faulted(&self, cx: &Program<'_, 'c>, scope: Scope) -> Val<'c> {
        let claim = self.e.field(cx.env, offset_of!(Environment, fault_claim));
        self.e.ne(self.load_word(claim, Scalar::U32, Ordering::Relaxed, scope), 0)
    }

    /// One thread polls. All then test what it last saw, and so leave together if it gave up.
    pub(super) fn wait(&self, cx: &Program<'_, 'c>, wait: Wait) -> Val<'c> {
        let (e, element, value) = (self.e, cx.scalar_of(wait.value), cx.scalar(wait.value));
        let seen = self.broadcast(element, || self.poll(cx, wait));
        let gave_up = e.not(e.compare(wait.until, element, seen, value));
        let details = [seen, value].map(|bits| e.resize(bits, 64));
        cx.leave_if(gave_up, || self.once(|| cx.record_fault(wait.timeout, details)));
        seen
    }

    /// Gives the first value that satisfies the wait, or the last one read after a deadline, an abort or a fault.
    fn poll(&self, cx: &Program<'_, 'c>, Wait { address, until, value, scope, timeout }: Wait) -> Val<'c> {
        let (e, element, value) = (self.e, cx.scalar_of(value), cx.scalar(value));
        let ordering =
            if self.primitives.polls_with_acquire() { Ordering::Acquire } else { Ordering::Relaxed };
        let (mut head, mut done) = (Join::new(e, "poll"), Join::new(e, "polled"));
        let has_deadline = cx.kernel.faults[timeout.index()].cause.has_deadline();
        let initial = [e.u64(0), e.u64(0), e.u64(NOT_READ), e.bool(false)];
        head.arrive(e, &initial);
        let [polls, start, host_start, is_last] =
            head.enter(e).and_then(|state| state.try_into().ok()).unwrap_or(initial);

        // A peer may signal and then leave, so the address is read once more after an abort.
        let seen = self.load_word(cx.scalar(address), element, ordering, scope);
        let (finished, unfinished) = (e.block("finished"), e.block("unfinished"));
        e.branch(e.or(e.compare(until, element, seen, value), is_last), finished, unfinished);
        e.enter(finished);
        done.arrive(e, &[]);

        e.enter(unfinished);
        self.primitives.back_off(e.resize(polls, 32));
        let polls = e.add(polls, 1);
        let checked = e.choose(e.unlikely(e.eq(e.urem(polls, POLLS_PER_CHECK), 0)), |checks| {
            if !checks {
                return vec![start, host_start, e.bool(false)];
            }
            let now = self.primitives.clock();
            let start = e.select(e.eq(polls, POLLS_PER_CHECK), now, start);
            let [host_start, gives_up] = self.check_wait(cx, e.sub(now, start), host_start, has_deadline);
            vec![start, host_start, gives_up]
        });
        head.arrive(e, &[polls, checked[0], checked[1], checked[2]]);

        done.enter(e);
        if ordering == Ordering::Relaxed {
            self.primitives.fence(Ordering::Acquire, scope);
        }
        seen
    }

    /// Every thread counts the rounds. One checks, so that all leave together.
    pub(super) fn spin(&self, cx: &Program<'_, 'c>, repeated: Label, step: SpinStep) {
        let e = self.e;
        let spin =
            *self.spins.borrow_mut().entry(repeated).or_insert_with(|| Spin::new(e, |ty| self.reserve(ty)));
        spin.step(cx, step, |digest, timeout| {
            let gave_up = self.broadcast(Scalar::Bool, || self.check_stall(cx, spin, digest));
            cx.leave_if(gave_up, || self.once(|| cx.record_fault(timeout, [e.u64(0); 2])));
        });
    }

    /// Whether a spin must give up: [`Stall::check`] in generated code.
    fn check_stall(&self, cx: &Program<'_, 'c>, spin: Spin<'c>, digest: Val<'c>) -> Val<'c> {
        let (e, now) = (self.e, self.primitives.clock());
        let fields = [offset_of!(Stall, since), offset_of!(Stall, digest), offset_of!(Stall, misses)]
            .map(|offset| e.field(spin.stall, offset));
        let [since, kept, misses] = fields.map(|field| e.load(e.int(64), field, 8));
        let starts_over = e.or(e.eq(since, 0), e.uge(misses, Stall::LONGEST_CYCLE));
        let (since, kept) = (e.select(starts_over, now, since), e.select(starts_over, digest, kept));
        let is_stalled = e.eq(digest, kept);
        let misses = e.select(is_stalled, e.u64(0), e.add(misses, 1));
        for (field, value) in fields.into_iter().zip([since, kept, misses]) {
            e.store(field, value, 8);
        }
        let waited = e.select(is_stalled, e.sub(now, since), 0);
        let host_start = e.select(starts_over, e.u64(NOT_READ), e.load(e.int(64), spin.host_start, 8));
        let [host_start, gives_up] = self.check_wait(cx, waited, host_start, true);
        e.store(spin.host_start, host_start, 8);
        gives_up
    }

    /// Checks a wait that has lasted `waited` ticks, and tells the host if that is long. Gives the next `host_start`,
    /// and whether the deadline has passed or there is an abort or a fault.
    ///
    /// A time has passed only when the host's clock agrees, since that one stands still while the job is stopped. It
    /// is across the bus, so only a long wait reads it; `host_start` is the first reading.
    fn check_wait(
        &self,
        cx: &Program<'_, 'c>,
        waited: Val<'c>,
        host_start: Val<'c>,
        has_deadline: bool,
    ) -> [Val<'c>; 2] {
        let e = self.e;
        let is_long = self.primitives.lasts(cx, waited, e.u64(LONG_WAIT_NS));
        if !has_deadline {
            e.if_then(is_long, || self.raise_flag(cx, offset_of!(Status, long_wait)));
            return [host_start, self.is_told_to_stop(cx)];
        }
        let limit = cx.environment(offset_of!(Environment, timeout_ns));
        let has_lasted = |time, host_waited| {
            let host_agrees = e.uge(e.add(host_waited, HOST_CLOCK_SLACK_NS), time);
            e.and(self.primitives.lasts(cx, waited, time), host_agrees)
        };
        let host = e.choose(is_long, |is_long| {
            if !is_long {
                return vec![host_start, e.u64(0)];
            }
            self.raise_flag(cx, offset_of!(Status, long_wait));
            let clock = cx.status(offset_of!(Status, host_clock_ns));
            let host_now = self.load_word(clock, Scalar::U64, Ordering::Relaxed, Scope::System);
            let host_start = e.umin(host_start, host_now);
            let host_waited = e.sub(host_now, host_start);
            let warning_after = e.umin(e.lshr(limit, 1), WARNING_NS);
            e.if_then(has_lasted(warning_after, host_waited), || {
                self.raise_flag(cx, offset_of!(Status, overdue_wait));
            });
            vec![host_start, host_waited]
        });
        [host[0], e.or(has_lasted(limit, host[1]), self.is_told_to_stop(cx))]
    }

    /// Sets the word that is `offset` bytes into the [`Status`].
    fn raise_flag(&self, cx: &Program<'_, 'c>, offset: usize) {
        self.apply(Atomic {
            address: cx.status(offset),
            element: Scalar::U32,
            action: Action::Store(self.e.u32(1)),
            ordering: Ordering::Relaxed,
            scope: Scope::System,
            wants_result: false,
        });
    }

    /// Whether the host has aborted, or the rank has faulted.
    fn is_told_to_stop(&self, cx: &Program<'_, 'c>) -> Val<'c> {
        let e = self.e;
        let abort = self.load_word(
            cx.status(offset_of!(Status, abort)),
            Scalar::U32,
            Ordering::Acquire,
            Scope::System,
        );
        // Or each program of a large grid would wait out the deadline in its turn.
        e.or(e.ne(abort, 0), self.has_faulted(cx, Scope::Device))
    }

    fn load_word(&self, address: Val<'c>, element: Scalar, ordering: Ordering, scope: Scope) -> Val<'c> {
        self.apply(Atomic { address, element, action: Action::Load, ordering, scope, wants_result: true })
    }
}

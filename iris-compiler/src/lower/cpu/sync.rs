//! Atomics, fences and waits on the CPU. The caches are coherent, so every scope is the whole machine.

use std::collections::HashMap;
use std::mem::offset_of;

use inkwell::AtomicRMWBinOp;
use inkwell::basic_block::BasicBlock;
use inkwell::values::BasicValue;

use super::access::is_nontemporal;
use super::scratch::Scratch;
use super::sweep::each_row;
use crate::host::{Backoff, Services};
use crate::ir::{
    Access, Addressing, AtomicOp, FaultId, Label, Lanes, Op, Ordering, Quorum, Scalar, SpinStep, Until, Value,
};
use crate::lower::atomic::{self, Action, Atomic, SYSTEM_SCOPE};
use crate::lower::flow::Join;
use crate::lower::memory::Variable;
use crate::lower::spin::Spin;
use crate::lower::{Emitter, Program, Val, reject};

/// Lowers the operations that order memory or call the host.
pub struct Synchronizer<'a, 'c> {
    e: &'a Emitter<'c>,
    cx: &'a Program<'a, 'c>,
    scratch: &'a Scratch<'a, 'c>,
    /// The address of the library's [`Services`], which the loader fills in.
    services: Val<'c>,
    has_nontemporal_stores: bool,
    spins: HashMap<Label, Spin<'c>>,
    /// The end of the entry function. A wait that gives up jumps there, past all the remaining programs.
    finish: BasicBlock<'c>,
}

impl<'a, 'c> Synchronizer<'a, 'c> {
    pub fn new(scratch: &'a Scratch<'a, 'c>) -> Self {
        let (cx, e) = (scratch.cx, scratch.cx.e);
        let ty = e.context.i64_type().array_type((size_of::<Services>() / size_of::<u64>()) as u32);
        let services = e.module.add_global(ty, None, Services::SYMBOL);
        services.set_initializer(&ty.const_zero());
        let has_nontemporal_stores =
            cx.kernel.contains(|op| matches!(*op, Op::Store { cache, .. } if is_nontemporal(cache)));
        let (services, finish) = (services.as_basic_value_enum(), e.block("finish"));
        Self { e, cx, scratch, services, has_nontemporal_stores, spins: HashMap::new(), finish }
    }

    /// Ends the entry function.
    pub fn finish(self) {
        self.e.jump(self.finish);
        self.e.enter(self.finish);
        self.drain_stores(Ordering::Release);
        self.e.ret(None);
    }

    /// Before a release, waits for the non-temporal stores. No other instruction orders them before a later store.
    fn drain_stores(&self, ordering: Ordering) {
        if self.has_nontemporal_stores && ordering.releases() {
            self.e.intrinsic("llvm.x86.sse.sfence", &[]);
        }
    }

    pub fn fence(&self, ordering: Ordering) {
        self.drain_stores(ordering);
        atomic::fence(self.e, ordering, SYSTEM_SCOPE);
    }

    /// Returns the old value of a scalar access. A tile access goes lane by lane, and leaves the old values in
    /// `result`.
    pub fn atomic(
        &self,
        access: Access,
        op: AtomicOp,
        ordering: Ordering,
        result: Option<Value>,
    ) -> Option<Val<'c>> {
        let (e, cx, element, base) = (self.e, self.cx, access.element, self.cx.scalar(access.base));
        let apply = |address, operand: &dyn Fn(Value) -> Val<'c>| {
            let atomic = Atomic::new(address, element, Action::new(op, element, operand), ordering);
            match atomic.action {
                Action::Update(AtomicRMWBinOp::FAdd, addend) => {
                    atomic.add_in_loop(e, addend, |it| it.emit(e))
                }
                _ => atomic.emit(e),
            }
        };
        self.drain_stores(ordering);
        if access.lanes.is_none() {
            return Some(apply(base, &|value| cx.scalar(value)));
        }
        self.each_live_lane(access, result, apply);
        None
    }

    /// Calls `visit` with the address of each live lane, and with a function that gives a value's element in that lane.
    /// What it returns is the lane of `result`.
    fn each_live_lane(
        &self,
        Access { element, base, lanes }: Access,
        result: Option<Value>,
        visit: impl FnOnce(Val<'c>, &dyn Fn(Value) -> Val<'c>) -> Val<'c>,
    ) {
        let (e, cx) = (self.e, self.cx);
        let Lanes { shape, addressing, live } = lanes.unwrap_or_else(|| reject("the lanes of a scalar"));
        each_row(e, shape, cx.scalar(live.rows), |row| {
            e.for_range(e.u64(0), cx.scalar(live.cols), 1, |col| {
                let lane = e.add(e.mul(row, shape.cols), col);
                let in_slot = |tile| e.offset(self.scratch.slot(tile), cx.element_of(tile), lane);
                let operand = |value| match cx.is_tile(value) {
                    true => e.load_scalar(cx.element_of(value), in_slot(value)),
                    false => cx.scalar(value),
                };
                e.if_then(operand(live.mask), || {
                    let index = match addressing {
                        Addressing::Rows { stride } => e.add(e.mul(row, cx.scalar(stride)), col),
                        Addressing::Indexed { indices } => operand(indices),
                    };
                    let found = visit(e.offset(cx.scalar(base), element, index), &operand);
                    result.map(|result| e.store(in_slot(result), found, element.bytes()));
                });
            });
        });
    }

    /// Returns the value that ended the wait.
    pub fn wait(&self, address: Value, until: Until, value: Value, timeout: FaultId) -> Val<'c> {
        let (e, cx, element, wanted) = (self.e, self.cx, self.cx.element_of(value), self.cx.scalar(value));
        let mut done = Join::new(e, "waited");
        let last_seen = self.keep_polling(cx.kernel.faults[timeout.index()].cause.has_deadline(), || {
            let seen = Atomic::new(cx.scalar(address), element, Action::Load, Ordering::Acquire).emit(e);
            e.leave_if(e.is_met(until, element, seen, wanted), || done.arrive(e, &[seen]));
            seen
        });
        self.give_up(timeout, [last_seen, wanted].map(|bits| e.resize(bits, 64)));
        self.end_wait(&done)
    }

    /// Leaves in `result` the lanes that it read last, and returns whether it gave up. An acquiring load costs no more
    /// than a relaxed one, so it always acquires.
    pub fn poll(&self, access: Access, quorum: Quorum, until: Until, value: Value, result: Value) -> Val<'c> {
        let (e, element) = (self.e, access.element);
        let (mut done, is_over) = (Join::new(e, "polled"), Variable::zeroed(e, e.int(1)));
        let gave_up = self.keep_polling(true, || {
            is_over.set(e, e.bool(quorum == Quorum::All));
            self.each_live_lane(access, Some(result), |address, operand| {
                let seen = Atomic::new(address, element, Action::Load, Ordering::Acquire).emit(e);
                let (so_far, passes) = (is_over.get(e), e.is_met(until, element, seen, operand(value)));
                is_over
                    .set(e, if quorum == Quorum::All { e.and(so_far, passes) } else { e.or(so_far, passes) });
                seen
            });
            e.leave_if(is_over.get(e), || done.arrive(e, &[e.bool(false)]));
            e.bool(true)
        });
        done.arrive(e, &[gave_up]);
        self.end_wait(&done)
    }

    /// The compiled form of [`Backoff::wait_until`]. `poll` jumps away once the wait is over, so the code after this runs
    /// only if the wait gives up. Returns what the last `poll` did.
    fn keep_polling(&self, has_deadline: bool, mut poll: impl FnMut() -> Val<'c>) -> Val<'c> {
        let e = self.e;
        e.repeat([e.u32(iris_base::Pace::MEMORY.spins)], |[spins]| {
            poll();
            e.intrinsic("llvm.x86.sse2.pause", &[]);
            let spins = e.sub(spins, 1);
            ([spins], e.likely(e.ne(spins, 0)))
        });

        let (backoff, mut last) = (self.scratch.temporary(Scalar::U64, 1), e.bool(false));
        e.store(backoff, e.u64(Backoff::new(has_deadline).state), 8);
        e.repeat([], |[]| {
            let may_continue = self.call_service(offset_of!(Services, pause), 8, &[backoff, self.cx.env]);
            last = poll();
            ([], e.resize(may_continue, 1))
        });
        last
    }

    /// Continues in `done`, and returns the value that arrives there.
    fn end_wait(&self, done: &Join<'c>) -> Val<'c> {
        let [outcome] = done.enter(self.e);
        if self.cx.kernel.contains(|op| *op == Op::Clock) {
            // Without this the CPU could read the clock ahead of the load, and the wait would seem to end too early.
            self.e.intrinsic("llvm.x86.sse2.lfence", &[]);
        }
        outcome
    }

    pub fn spin(&mut self, repeated: Label, step: SpinStep) {
        let (e, allocate) = (self.e, |ty| Variable::zeroed(self.e, ty).address);
        let spin = *self.spins.entry(repeated).or_insert_with(|| Spin::new(e, allocate));
        spin.step(self.cx, step, |digest, timeout| {
            let args = [spin.stall, digest, self.cx.env];
            let may_continue = e.resize(self.call_service(offset_of!(Services, check_stall), 8, &args), 1);
            e.leave_if(e.unlikely(e.not(may_continue)), || self.give_up(timeout, [e.u64(0); 2]));
        });
    }

    fn give_up(&self, timeout: FaultId, details: [Val<'c>; 2]) {
        self.cx.record_fault(timeout, details);
        self.e.jump(self.finish);
    }

    /// The host's monotonic clock, in nanoseconds.
    pub fn clock(&self) -> Val<'c> {
        self.call_service(offset_of!(Services, clock), 64, &[])
    }

    /// Calls the function at `offset` of the [`Services`], which returns an integer of `bits`.
    fn call_service(&self, offset: usize, bits: u32, args: &[Val<'c>]) -> Val<'c> {
        let e = self.e;
        e.call_pointer(e.load_scalar(Scalar::Ptr, e.field(self.services, offset)), Some(e.int(bits)), args)
    }
}

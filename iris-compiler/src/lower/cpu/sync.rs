//! Waits, and the calls to the host that they make: [`crate::host::wait_until`] in generated code.

use std::mem::offset_of;

use inkwell::AtomicOrdering;
use inkwell::values::{BasicValue, GlobalValue};

use super::Cpu;
use crate::host::{Backoff, Services};
use crate::ir::{Comparison, FaultId, Label, Op, Scalar, SpinStep, Value, walk};
use crate::lower::emit::{Emitter, Ty, Val};
use crate::lower::flow::Join;
use crate::lower::program::Program;
use crate::lower::spin::Spin;

impl<'c> Cpu<'_, 'c> {
    /// Gives the value that ended the wait. A wait that gives up ends the whole call.
    pub(super) fn wait(
        &mut self,
        cx: &Program<'_, 'c>,
        address: Value,
        until: Comparison,
        value: Value,
        timeout: FaultId,
    ) -> Val<'c> {
        let (e, element, wanted) = (cx.e, cx.scalar_of(value), cx.scalar(value));
        let mut done = Join::new(e, "waited");
        let mut poll = || {
            let seen =
                e.load_atomic(e.ty(element), cx.scalar(address), element.bytes(), AtomicOrdering::Acquire);
            let (ready, not_yet) = (e.block("ready"), e.block("not_yet"));
            e.branch(e.compare(until, element, seen, wanted), ready, not_yet);
            e.enter(ready);
            done.arrive(e, &[seen]);
            e.enter(not_yet);
            seen
        };

        e.repeat([e.u32(iris_base::Pace::MEMORY.spins)], |[spins]| {
            poll();
            e.intrinsic("llvm.x86.sse2.pause", &[], &[]);
            let spins = e.sub(spins, 1);
            ([spins], e.likely(e.ne(spins, 0)))
        });

        let has_deadline = cx.kernel.faults[timeout.index()].cause.has_deadline();
        let backoff = self.spare(e, Scalar::U64, 1);
        e.store(backoff, e.u64(Backoff::new(has_deadline).state), 8);
        let [last_seen] = e.repeat([wanted], |_| {
            let may_go_on = call_service(e, offset_of!(Services, pause), e.int(8), &[backoff, cx.env]);
            ([poll()], e.resize(may_go_on, 1))
        });
        cx.record_fault(timeout, [last_seen, wanted].map(|bits| e.resize(bits, 64)));
        e.jump(self.finish);
        let seen = done.enter(e).map_or(wanted, |seen| seen[0]);
        let mut is_timed = false;
        walk(&cx.kernel.body, &mut |inst| is_timed |= inst.op == Op::Clock);
        if is_timed {
            // Or the clock could be read ahead of the load, and the wait would seem to end before its signal.
            e.intrinsic("llvm.x86.sse2.lfence", &[], &[]);
        }
        seen
    }

    /// As with a wait, giving up ends the whole call.
    pub(super) fn spin(&mut self, cx: &Program<'_, 'c>, repeated: Label, step: SpinStep) {
        let e = cx.e;
        let spin = *self.spins.entry(repeated).or_insert_with(|| Spin::new(e, |ty| e.variable(ty)));
        spin.step(cx, step, |digest, timeout| {
            let args = [spin.stall, digest, cx.env];
            let may_go_on = call_service(e, offset_of!(Services, check_stall), e.int(8), &args);
            let (stay, leave) = (e.block("stay"), e.block("leave"));
            e.branch(e.likely(e.resize(may_go_on, 1)), stay, leave);
            e.enter(leave);
            cx.record_fault(timeout, [e.u64(0); 2]);
            e.jump(self.finish);
            e.enter(stay);
        });
    }
}

/// The nanoseconds of the host's monotonic clock.
pub fn clock<'c>(e: &Emitter<'c>) -> Val<'c> {
    call_service(e, offset_of!(Services, clock), e.int(64), &[])
}

/// Calls the function that is `offset` bytes into the library's [`Services`].
fn call_service<'c>(e: &Emitter<'c>, offset: usize, result: Ty<'c>, args: &[Val<'c>]) -> Val<'c> {
    let function = e.load(e.ptr(0), e.field(declare_services(e).as_basic_value_enum(), offset), 8);
    e.call_pointer(function, Some(result), args).unwrap_or_else(|| e.poison(result))
}

/// The variable that the loader fills.
pub fn declare_services<'c>(e: &Emitter<'c>) -> GlobalValue<'c> {
    e.module.get_global(Services::SYMBOL).unwrap_or_else(|| {
        let ty = e.context.i64_type().array_type((size_of::<Services>() / size_of::<u64>()) as u32);
        let services = e.module.add_global(ty, None, Services::SYMBOL);
        services.set_initializer(&ty.const_zero());
        services
    })
}

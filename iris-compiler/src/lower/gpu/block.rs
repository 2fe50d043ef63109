//! How the threads of a block cooperate: barriers, broadcasts and shuffles.

use std::cell::Cell;
use std::rc::Rc;

use super::hopper::{WARPGROUP, takes_wgmma};
use super::plan::{KernelPlan, WIDE_BYTES};
use super::primitives::Primitives;
use super::shared_memory::SharedAllocator;
use crate::ir::Scalar;
use crate::lower::emit::instruction;
use crate::lower::vector::width_of;
use crate::lower::{Emitter, Val, ok};

#[derive(Clone)]
pub struct ThreadBlock<'a, 'c> {
    pub e: &'a Emitter<'c>,
    pub primitives: &'a dyn Primitives<'c>,
    pub plan: &'a KernelPlan,
    /// This thread's number, as an `i32`.
    pub thread: Val<'c>,
    /// The number of its warpgroup, as a value that the target knows to be the same in the whole warp.
    pub warpgroup: Val<'c>,
    pub shared: Rc<SharedAllocator<'c>>,
    /// The private memory of each thread that the code so far needs.
    pub private_bytes: Rc<Cell<usize>>,
}

impl<'a, 'c> ThreadBlock<'a, 'c> {
    pub fn new(e: &'a Emitter<'c>, primitives: &'a dyn Primitives<'c>, plan: &'a KernelPlan) -> Self {
        // The mask changes nothing, but it tells LLVM the range.
        let thread = e.and(primitives.thread(), plan.threads - 1);
        let shared = Rc::new(SharedAllocator::new(e, primitives.shared(), plan.features.shared_bytes));
        let is_needed =
            plan.threads > WARPGROUP && plan.products.dots.iter().any(|it| takes_wgmma(&plan.features, it));
        let warpgroup = if is_needed { primitives.first_lane(e.udiv(thread, WARPGROUP)) } else { e.u32(0) };
        Self { e, primitives, plan, thread, warpgroup, shared, private_bytes: Rc::default() }
    }

    /// The same block, for code whose addresses must not be hoisted. LLVM would move them out of the enclosing loops,
    /// into registers that an accumulator needs.
    pub fn unhoisted(&self) -> Self {
        Self {
            thread: self.e.and(self.primitives.opaque(self.thread), self.plan.threads - 1),
            ..self.clone()
        }
    }

    pub fn barrier(&self) {
        if self.plan.producer_threads > 0 {
            self.primitives.barrier_among(0, self.plan.threads);
        } else if self.plan.threads > 1 {
            self.primitives.barrier();
        }
    }

    /// Runs `body` once for the program, on its first thread.
    pub fn once(&self, body: impl FnOnce()) {
        if self.plan.threads > 1 { self.e.if_then(self.e.eq(self.thread, 0), body) } else { body() }
    }

    /// Runs `compute` on the first thread, and gives its result to every thread. A barrier follows `compute`.
    pub fn broadcast(&self, element: Scalar, compute: impl FnOnce() -> Val<'c>) -> Val<'c> {
        if self.plan.threads == 1 {
            return compute();
        }
        let value = self.broadcast_through(self.shared.mailbox(self.e, element.bytes()), element, compute);
        // Products need the vector registers, so the value and all that follows from it go to the warp's scalar ones.
        if self.plan.products.dots.is_empty() {
            self.uniform(element, value)
        } else {
            self.first_lane(element, value)
        }
    }

    /// `value`, which all threads have. If the kernel is short of registers, a target that has scalar ones is told so.
    /// Otherwise it would treat every branch and loop that depends on the value as divergent.
    pub fn uniform(&self, element: Scalar, value: Val<'c>) -> Val<'c> {
        if self.saves_registers() && self.plan.features.has_scalar_registers {
            self.first_lane(element, value)
        } else {
            value
        }
    }

    /// Whether to spend shuffles on saving registers. On simt there are none to save, and each shuffle is slow.
    pub fn saves_registers(&self) -> bool {
        self.plan.is_short_of_registers() && !self.e.is_host()
    }

    fn first_lane(&self, element: Scalar, value: Val<'c>) -> Val<'c> {
        self.by_words(element, value, |word| self.primitives.first_lane(self.primitives.opaque(word)))
    }

    fn broadcast_through(
        &self,
        slot: Val<'c>,
        element: Scalar,
        compute: impl FnOnce() -> Val<'c>,
    ) -> Val<'c> {
        let e = self.e;
        self.once(|| _ = e.store(slot, e.stored(element, compute()), element.bytes()));
        self.barrier();
        e.load_scalar(element, slot)
    }

    /// Gives every thread the same answer to a `condition` that may change while they test it.
    pub fn agree_on(&self, condition: impl Fn() -> Val<'c>) -> Val<'c> {
        let vote = if self.plan.threads > 1 { self.primitives.vote_any(&condition) } else { None };
        vote.unwrap_or_else(|| {
            if self.plan.products.dots.is_empty() {
                return self.broadcast(Scalar::Bool, condition);
            }
            // A product's tiles often take exactly half of shared memory, and a mailbox would keep a second block out.
            let answer = self.broadcast_through(self.shared.window(self.e, 1), Scalar::Bool, condition);
            self.barrier();
            answer
        })
    }

    /// A barrier that tells every thread whether `condition` holds for any of them.
    pub fn any(&self, condition: Val<'c>) -> Val<'c> {
        self.primitives.vote_any(&|| condition).unwrap_or_else(|| {
            let (e, slot) = (self.e, self.shared.mailbox(self.e, 1));
            let set = |truth| _ = e.store(slot, e.stored(Scalar::Bool, e.bool(truth)), 1);
            self.once(|| set(false));
            self.barrier();
            e.if_then(e.unlikely(condition), || set(true));
            self.barrier();
            self.uniform(Scalar::Bool, e.load_scalar(Scalar::Bool, slot))
        })
    }

    /// Passes a scalar or a short vector through `shuffle`, one `i32` at a time.
    pub fn by_words(&self, element: Scalar, value: Val<'c>, shuffle: impl Fn(Val<'c>) -> Val<'c>) -> Val<'c> {
        let (e, value) = (self.e, self.e.stored(element, value));
        let bits = 8 * element.bytes() * width_of(value);
        let whole = e.resize(e.bitcast(value, e.int(bits)), bits.max(32));
        let words = e.bitcast(whole, e.vector(e.int(32), bits.div_ceil(32)));
        let shuffled = e.bitcast(e.each_lane([words], |[word]| shuffle(word)), whole.get_type());
        e.loaded(element, e.bitcast(e.resize(shuffled, bits), value.get_type()))
    }

    /// The address of a new array in the thread's private memory, aligned for a wide access.
    pub fn private_memory(&self, bytes: u32) -> Val<'c> {
        self.private_bytes.update(|total| total + bytes as usize);
        let array = self.e.alloca(self.e.context.i8_type().array_type(bytes).into());
        ok(instruction(array).set_alignment(WIDE_BYTES));
        array
    }
}

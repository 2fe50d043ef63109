//! Splits a block into *consumers*, which run the kernel's body, and one warpgroup of *producers*.
//!
//! The producers sleep at a barrier until the consumers reach a pipeline that has a producer. The consumers then pass
//! them that pipeline's number and the scalars that it uses. Both meet again at the pipeline's end. The last thing that
//! the consumers pass is [`EXIT`].

use std::cell::RefCell;
use std::collections::HashSet;

use inkwell::basic_block::BasicBlock;
use itertools::Itertools;

use super::Hopper;
use super::primitives::{Fenced, RegisterChange, TensorMap, WARP, WARPGROUP};
use super::producer::Producer;
use super::queue::{Cursor, QUEUE_BYTES, Queue, wait};
use super::swizzle::ALIGNMENT;
use super::tensor_maps::Seat;
use crate::ir::{Block, Kernel, Op, Scalar, Value, instructions};
use crate::lower::memory::Variable;
use crate::lower::{Program, Val};

/// The barrier at which both roles meet. The consumers' own has number 0.
const MEETING: u32 = 1;

/// The command that ends the producers. Any other is the number of a pipeline.
const EXIT: u32 = u32::MAX;

/// The registers that a producer keeps. The consumers get the rest.
const PRODUCER_REGISTERS: u32 = 40;

/// The roles' shared memory starts with the draft of a tensor map. These are the offsets of its other parts.
const QUEUE: u32 = TensorMap::BYTES;
const COMMAND: u32 = QUEUE + QUEUE_BYTES;
const SCALARS: u32 = (COMMAND + 4).next_multiple_of(SCALAR_BYTES);
const SCALAR_BYTES: u32 = 16;

pub struct Roles<'a, 'c> {
    hopper: Hopper<'a, 'c>,
    cx: &'a Program<'a, 'c>,
    /// The address of the roles' shared memory.
    control: Val<'c>,
    /// Where the producers start. Their code is built last, once all the pipelines are known.
    producers: BasicBlock<'c>,
    /// Whether the producers are running a pipeline.
    is_producing: Variable<'c>,
    pipelines: RefCell<Vec<Dispatched>>,
}

/// Where a pipeline's tiles lie in shared memory.
pub struct StageLayout {
    /// The offset of each slot in a stage.
    pub slots: Vec<u32>,
    /// The size of a stage, and how many there are.
    pub bytes: u32,
    pub count: u32,
}

/// A pipeline that the producers must be able to run.
struct Dispatched {
    producer: Block,
    stages: StageLayout,
    ahead: u32,
}

/// The consumers' side of the pipeline that is running.
#[derive(Clone, Copy)]
pub struct Consumer<'a, 'c> {
    roles: &'a Roles<'a, 'c>,
    queue: Queue<'a, 'c>,
    head: Cursor<'c>,
}

/// The producer of each pipeline that has one.
pub fn producers(kernel: &Kernel) -> impl Iterator<Item = &Block> {
    instructions(&kernel.body).filter_map(|inst| match &inst.op {
        Op::Pipeline { producer, .. } if !producer.is_empty() => Some(producer),
        _ => None,
    })
}

/// Whether a program may run one pipeline more than once.
fn has_looped_pipeline(kernel: &Kernel) -> bool {
    let loops = instructions(&kernel.body).filter(|inst| matches!(inst.op, Op::Loop { .. }));
    loops.flat_map(|inst| inst.with_nested()).any(|inst| matches!(inst.op, Op::Pipeline { .. }))
}

/// The scalars that `producer` needs from the consumers. They include the kernel's parameters, or else all that is
/// computed from those would be hoisted out of the producers' loop, into registers that they lack.
fn captured(kernel: &Kernel, producer: &Block) -> Vec<Value> {
    let defined = instructions(producer).flat_map(|inst| inst.results.iter().chain(inst.op.params()));
    let known: HashSet<_> = defined.collect();
    let used = instructions(producer).flat_map(|inst| inst.op.operands());
    used.filter(|value| !known.contains(value) && kernel.constant_of(*value).is_none()).unique().collect()
}

impl<'a, 'c> Roles<'a, 'c> {
    /// Branches on the thread's role, if the kernel has producers, and continues as a consumer. It comes before any
    /// other use of shared memory. ptxas honours a change of registers only right after such a branch.
    pub fn split(hopper: Hopper<'a, 'c>, cx: &'a Program<'a, 'c>) -> Option<Self> {
        let Hopper { e, block, primitives } = hopper;
        let scalars = producers(cx.kernel).map(|it| captured(cx.kernel, it).len() as u32).max()?;
        let control = block.shared.reserve(e, (SCALARS + scalars * SCALAR_BYTES).next_multiple_of(ALIGNMENT));
        let (producers, consumers) = (e.block("producers"), e.block("consumers"));
        let is_producing = Variable::new(e, e.bool(false));
        let roles = Self { hopper, cx, control, producers, is_producing, pipelines: RefCell::default() };
        e.branch(e.ult(roles.warp(), block.plan.threads / WARP), consumers, producers);
        e.enter(consumers);

        // Registers are handed out in eights.
        let (threads, in_eights) = (block.plan.threads, |registers: u32| registers / 8 * 8);
        let of_block = block.plan.features.multiprocessor_registers / roles.blocks_per_multiprocessor();
        let each = in_eights(of_block / (threads + WARPGROUP));
        primitives.start_with_registers(each);
        let spare = (each - PRODUCER_REGISTERS) * WARPGROUP;
        primitives.change_registers(RegisterChange::GrowTo(in_eights(each + spare / threads)));
        Some(roles)
    }

    /// The most blocks that the registers leave room for. One warpgroup of consumers cannot keep the tensor cores busy.
    fn blocks_per_multiprocessor(&self) -> u32 {
        if self.hopper.block.plan.threads == WARPGROUP { 2 } else { 1 }
    }

    /// The number of this warp among those of both roles.
    fn warp(&self) -> Val<'c> {
        let primitives = self.hopper.block.primitives;
        primitives.first_lane(self.hopper.e.udiv(primitives.thread(), WARP))
    }

    /// The roles reach this barrier at different instructions. It is still the aligned kind, as in CUTLASS: after the
    /// other kind, ptxas no longer keeps a warp's scalars in uniform registers, and the producers spill.
    fn meet(&self) {
        let block = self.hopper.block;
        block.primitives.barrier_among(MEETING, block.plan.threads + WARPGROUP);
    }

    fn field(&self, offset: u32) -> Val<'c> {
        self.hopper.e.field(self.control, offset as usize)
    }

    /// Each scalar that `producer` needs, with its type and the address at which it is passed.
    fn scalars(&self, producer: &Block) -> impl Iterator<Item = (Value, Scalar, Val<'c>)> {
        let offsets = (SCALARS..).step_by(SCALAR_BYTES as usize);
        let values = captured(self.cx.kernel, producer).into_iter().zip(offsets);
        values.map(|(value, offset)| (value, self.cx.element_of(value), self.field(offset)))
    }

    fn queue(&self, stages: u32) -> Queue<'a, 'c> {
        let Hopper { e, primitives, .. } = self.hopper;
        Queue { e, start: primitives.shared_address(self.field(QUEUE)), stages }
    }

    /// Starts the producers on a pipeline, whose `stages` come right after the roles' shared memory. They may fill
    /// `ahead` stages past the one that the consumers wait for, and that is at least one.
    pub fn begin(&'a self, producer: &Block, stages: StageLayout, ahead: u32) -> Consumer<'a, 'c> {
        let (Hopper { e, block, primitives }, queue) = (self.hopper, self.queue(stages.count));
        let pipelines = &mut self.pipelines.borrow_mut();
        pipelines.push(Dispatched { producer: producer.clone(), stages, ahead });
        block.once(|| {
            queue
                .barriers(block.plan.threads / WARP)
                .for_each(|(it, arrivals)| primitives.init(it, arrivals));
            e.store(self.field(COMMAND), e.u32(pipelines.len() as u32 - 1), 4);
            for (value, element, place) in self.scalars(producer) {
                e.store(place, e.stored(element, self.cx.scalar(value)), element.bytes());
            }
        });
        // TMA must see the new barriers, and all that the program has written or acquired so far.
        primitives.fence_proxy(Fenced::All);
        self.meet();
        self.is_producing.set(e, e.bool(true));
        Consumer { roles: self, queue, head: queue.cursor(0) }
    }

    /// Ends the consumers' code, which has reached the program's exit, and builds that of the producers.
    pub fn finish(&self) {
        let Hopper { e, block, primitives } = self.hopper;
        e.if_then(self.is_producing.get(e), || {
            primitives.arrive(self.queue(0).abandoned(), 0, primitives.elect());
            self.meet();
        });
        block.once(|| _ = e.store(self.field(COMMAND), e.u32(EXIT), 4));
        self.meet();
        e.ret(None);

        e.enter(self.producers);
        self.serve();
    }

    /// The producers' code: runs each pipeline that the consumers name, until they pass [`EXIT`].
    fn serve(&self) {
        let (hopper @ Hopper { e, block, primitives }, cx) = (self.hopper, self.cx);
        primitives.change_registers(RegisterChange::ShrinkTo(PRODUCER_REGISTERS));
        let (is_first_warp, pipelines) =
            (e.eq(self.warp(), block.plan.threads / WARP), self.pipelines.borrow());
        let maps = pipelines.iter().map(|it| it.stages.slots.len() as u32).sum();
        let seat = &Seat::take(hopper, maps, self.blocks_per_multiprocessor(), is_first_warp);
        let leave_seat = || e.if_then(is_first_warp, || seat.leave());
        let idle = e.block("idle");
        e.jump(idle);

        e.enter(idle);
        self.meet();
        let command = block.primitives.first_lane(e.load_scalar(Scalar::U32, self.field(COMMAND)));
        let mut first_map = 0;
        for (Dispatched { producer, stages, ahead }, number) in pipelines.iter().zip(0_u32..) {
            // Tests for equality would become a table of jumps, which is slower for so few cases.
            e.leave_if(e.ult(command, number + 1), || {
                for (value, element, place) in self.scalars(producer) {
                    cx.define(value, e.load_scalar(element, place));
                }
                let (queue, draft, start) =
                    (self.queue(stages.count), self.control, block.shared.window(e, 0));
                Producer { hopper, cx, stages, start, queue, seat, first_map, draft, is_first_warp }
                    .run(producer, *ahead);
                self.meet();
                if first_map + stages.slots.len() as u32 == maps && !has_looped_pipeline(cx.kernel) {
                    // The release is slow, and here it overlaps the consumers' epilogue.
                    leave_seat();
                    self.meet();
                    return e.ret(None);
                }
                e.jump(idle);
            });
            first_map += stages.slots.len() as u32;
        }
        leave_seat();
    }
}

impl<'c> Consumer<'_, 'c> {
    /// Lets the producers refill a stage, waits for the next one, and returns its number. `had_loads` says that threads
    /// have read stages with ordinary loads, and not only with `wgmma`.
    pub fn await_stage(&self, had_loads: bool) -> Val<'c> {
        let (Hopper { e, primitives, .. }, [stage, parity]) =
            (self.roles.hopper, self.queue.advance(self.head));
        if had_loads {
            primitives.fence_proxy(Fenced::Shared);
            primitives.sync_warp();
        }
        primitives.arrive(self.queue.requested(stage), 0, primitives.elect());
        wait(e, primitives, self.queue.filled(stage), parity);
        stage
    }

    /// Ends the pipeline. Afterwards no thread uses its stages.
    pub fn end(self) {
        let Hopper { e, block, primitives } = self.roles.hopper;
        self.roles.meet();
        self.roles.is_producing.set(e, e.bool(false));
        block.once(|| self.queue.barriers(0).for_each(|(barrier, _)| primitives.invalidate(barrier)));
    }
}

//! Lowers the producer of a pipeline, which holds only scalars and fetches.
//!
//! A stage is filled either with boxes or with plain fetches. Boxes take one thread, so only the first warp stays in
//! their loop. Plain fetches take the whole warpgroup.

use inkwell::basic_block::BasicBlock;

use super::Hopper;
use super::fetch::fetch;
use super::primitives::{Fenced, Mbarrier, WARPGROUP};
use super::queue::{Cursor, Queue, wait};
use super::roles::StageLayout;
use super::swizzle::SwizzledTile;
use super::tensor_maps::{Seat, is_describable};
use crate::ir::{Block, Inst, Op, Scalar, Slot, Value, instructions};
use crate::lower::control::{Backend, lower_block};
use crate::lower::memory::Variable;
use crate::lower::{Program, Val, reject};

/// The barrier of the producers alone.
const PRODUCERS: u32 = 2;

/// Stands for the number of a stage, where there is none.
const NO_STAGE: u32 = u32::MAX;

/// What the producer of one pipeline works with.
#[derive(Clone, Copy)]
pub struct Producer<'a, 'c> {
    pub hopper: Hopper<'a, 'c>,
    pub cx: &'a Program<'a, 'c>,
    pub stages: &'a StageLayout,
    /// The address of the first stage.
    pub start: Val<'c>,
    pub queue: Queue<'a, 'c>,
    pub seat: &'a Seat<'a, 'c>,
    /// The seat's map for the first slot.
    pub first_map: u32,
    /// Shared memory in which to build a tensor map.
    pub draft: Val<'c>,
    pub is_first_warp: Val<'c>,
}

struct Lowering<'a, 'c> {
    producer: Producer<'a, 'c>,
    /// The round to fill next, and the round that the consumers must have requested before that.
    tail: Cursor<'c>,
    awaited: Cursor<'c>,
    /// The stage whose plain fetches are committed, and of which the consumers have not been told yet.
    unannounced: Variable<'c>,
    /// Where a thread goes when it has nothing more to fetch.
    done: BasicBlock<'c>,
    /// For each `Reserve` that is still to be lowered, whether its stage is filled with boxes.
    by_boxes: std::vec::IntoIter<bool>,
    /// The stage that is reserved, and its boxes so far with their corners.
    stage: Val<'c>,
    boxes: Vec<(Slot, [Val<'c>; 2])>,
}

impl<'c> Producer<'_, 'c> {
    /// Runs `body`, or as much of it as the consumers ask for. Afterwards no copy is in flight.
    pub fn run(self, body: &Block, ahead: u32) {
        let (Hopper { e, block, primitives }, queue) = (self.hopper, self.queue);
        let mut by_boxes = Vec::new();
        for inst in instructions(body) {
            match (&inst.op, by_boxes.last_mut()) {
                (Op::Reserve, _) => by_boxes.push(false),
                (Op::FetchBox { .. }, Some(last)) => *last = true,
                _ => {}
            }
        }
        let (tail, awaited) = (queue.cursor(0), queue.cursor(ahead));
        let (unannounced, done) = (Variable::new(e, e.u32(NO_STAGE)), e.block("produced"));
        let (by_boxes, stage, boxes) = (by_boxes.into_iter(), e.u32(0), Vec::new());
        let mut lowering =
            Lowering { producer: self, tail, awaited, unannounced, done, by_boxes, stage, boxes };
        lower_block(self.cx, &mut lowering, body);
        e.jump(done);

        e.enter(done);
        block.primitives.await_copies(0);
        self.announce(unannounced.get(e));
        // The consumers may have left without waiting for the last stages.
        e.if_then(self.is_first_warp, || {
            e.for_range(e.u32(0), queue.stages, 1, |_| {
                primitives.keep_rolled();
                let [stage, parity] = queue.advance(tail);
                wait(e, primitives, queue.filled(stage), e.xor(parity, 1));
            });
        });
    }

    /// This thread's number among the producers.
    fn thread(&self) -> Val<'c> {
        self.hopper.e.urem(self.hopper.block.unhoisted().thread, WARPGROUP)
    }

    /// Tells the consumers of a stage whose plain fetches every producer has awaited.
    fn announce(&self, stage: Val<'c>) {
        let Hopper { e, block, primitives } = self.hopper;
        primitives.fence_proxy(Fenced::Shared);
        block.primitives.barrier_among(PRODUCERS, WARPGROUP);
        primitives.arrive(self.queue.filled(stage), 0, e.and(e.eq(self.thread(), 0), e.ne(stage, NO_STAGE)));
    }

    /// The address of `slot` in `stage`.
    fn address(&self, slot: Slot, stage: Val<'c>) -> Val<'c> {
        let e = self.hopper.e;
        let stage = e.offset(self.start, Scalar::U8, e.mul(stage, self.stages.bytes));
        e.field(stage, self.stages.slots[slot.index as usize] as usize)
    }

    /// Starts to copy a tile, with one box for each of its panels. Returns the bytes that will land.
    fn copy_tile(&self, slot: Slot, stage: Val<'c>, [row, col]: [Val<'c>; 2], filled: Mbarrier<'c>) -> u32 {
        let (Hopper { e, primitives, .. }, tile) = (self.hopper, SwizzledTile { shape: slot.shape });
        let (start, map) = (
            primitives.shared_address(self.address(slot, stage)),
            self.seat.map(self.first_map + slot.index),
        );
        let mut bytes = 0;
        for left in (0..slot.shape.cols).step_by(tile.panel_cols() as usize) {
            // A column that overflows is negative to TMA, and so still outside the matrix.
            let col = e.add(col, left);
            primitives.copy_box(e.add(start, tile.panel(left)), map, [row, col], filled);
            bytes += slot.shape.rows * tile.row_bytes();
        }
        bytes
    }
}

impl<'c> Lowering<'_, 'c> {
    /// Waits until the tail stage is free, or leaves if it never will be.
    fn reserve(&mut self) {
        let Producer { hopper: Hopper { e, primitives, .. }, queue, is_first_warp, .. } = self.producer;
        if self.by_boxes.next() == Some(true) {
            e.leave_if(e.not(is_first_warp), || e.jump(self.done));
        }
        let [stage, parity] = queue.advance(self.awaited);
        let requested = queue.requested(stage);
        e.repeat([], |[]| {
            let is_busy = e.not(primitives.try_wait(requested, parity));
            e.if_then(e.unlikely(is_busy), || {
                // Once the consumers have left, `requested` stays as it is. So all the producers stop in the same
                // round.
                let has_left = primitives.has_ended(queue.abandoned(), e.u32(0));
                let is_final = e.and(has_left, e.not(primitives.has_ended(requested, parity)));
                e.leave_if(is_final, || e.jump(self.done));
            });
            ([], is_busy)
        });
        [self.stage, _] = queue.advance(self.tail);
    }

    fn commit(&mut self) {
        let producer @ Producer { hopper: Hopper { e, block, primitives }, queue, .. } = self.producer;
        if self.boxes.is_empty() {
            // The consumers hear of a stage one round late, so that the copies of two are in flight.
            block.primitives.commit_copies();
            block.primitives.await_copies(1);
            producer.announce(self.unannounced.get(e));
            return self.unannounced.set(e, self.stage);
        }
        e.if_then(primitives.elect(), || {
            let filled = queue.filled(self.stage);
            let copies = self
                .boxes
                .drain(..)
                .map(|(slot, corner)| producer.copy_tile(slot, self.stage, corner, filled));
            primitives.arrive(filled, copies.sum(), e.bool(true));
        });
    }
}

impl<'c> Backend<'c> for Lowering<'_, 'c> {
    fn program_id(&self, axis: u8) -> Val<'c> {
        self.producer.hopper.e.resize(self.producer.hopper.block.primitives.block_id(axis), 64)
    }

    fn program_count(&self, axis: u8) -> Val<'c> {
        self.producer.hopper.e.resize(self.producer.hopper.block.primitives.block_count(axis), 64)
    }

    fn instruction(&mut self, inst: &Inst) -> Option<Val<'c>> {
        let producer @ Producer { hopper: hopper @ Hopper { e, .. }, cx, seat, .. } = self.producer;
        match inst.op {
            Op::Describe { slot, matrix } => {
                let (is_describable, tile) =
                    (is_describable(hopper, cx, matrix), SwizzledTile { shape: slot.shape });
                e.if_then(e.and(is_describable, producer.is_first_warp), || {
                    seat.describe(cx, producer.first_map + slot.index, matrix, tile, producer.draft);
                });
                return Some(is_describable);
            }
            Op::Reserve => self.reserve(),
            Op::FetchBox { slot, row, col } => self.boxes.push((slot, [row, col].map(|it| cx.scalar(it)))),
            Op::Fetch { slot, access, cache, .. } => {
                fetch(hopper, cx, producer.thread(), producer.address(slot, self.stage), access, cache)
            }
            Op::Commit => self.commit(),
            ref other => reject(format!("{other:?} in a producer")),
        }
        None
    }

    fn has_faulted(&self) -> Val<'c> {
        reject("a test for faults in a producer")
    }

    fn send(&mut self, _: &[(Value, Value)]) -> Vec<Val<'c>> {
        Vec::new()
    }
}

//! The stages of a software pipeline, and how deep a target's pipelines are.
//!
//! With asynchronous copies, `lead + 1` stages take turns in shared memory. Without them the lead is one: the next
//! stage waits in registers, and an `Await` stores it over the current one. On Hopper, [other warps](Roles) may fill
//! the stages.

use itertools::Itertools;

use super::block::ThreadBlock;
use super::dot::{self, MAX_DEPTH, Product, Side};
use super::fetch::{self, Fetch};
use super::hopper::{self, Consumer, Fenced, Hopper, InFlight, Roles, StageLayout, takes_wgmma};
use super::plan::{MAX_THREADS, WIDE_BYTES};
use super::primitives::word;
use super::shared_memory::SPARE_BYTES;
use super::shared_tile::{BANKS_BYTES, SharedTile};
use super::tiles::Tiles;
use crate::features::{Features, SharedFill};
use crate::ir::{
    Access, Addressing, Block, Inst, Kernel, Op, Scalar, Shape, Slot, Source, Value, instructions,
};
use crate::layout::Layout;
use crate::lower::memory::Variable;
use crate::lower::{Val, reject};
use crate::passes::{Candidate, Schedule};

/// The most bytes of a stage that one thread holds in registers.
const MAX_HELD_BYTES: u32 = 256;

/// How to pipeline a loop of `kernel` on a GPU with these features. It takes a fourth stage if two programs then still fit.
pub fn schedule(
    features: &Features,
    kernel: &Kernel,
    candidate @ Candidate { slots, dots, .. }: &Candidate,
) -> Option<Schedule> {
    let bytes = slots.iter().map(|&slot| slot_bytes(features, slot)).sum::<u32>().max(1);
    let window = dots.iter().map(|dot| dot::least_window_bytes(dot, features)).max().unwrap_or(0);
    let fitting = features.shared_bytes.saturating_sub(window + SPARE_BYTES) / bytes;
    let lead = match features.shared_fill {
        SharedFill::AsyncCopy => (fitting / 2).clamp(3, 4).min(fitting).saturating_sub(1),
        // A barrier waits for every direct load, so a longer lead would gain nothing.
        SharedFill::DirectLoad => fitting.min(2).saturating_sub(1),
        SharedFill::ThroughRegisters => fitting.min(MAX_HELD_BYTES * MAX_THREADS / bytes).min(1),
    };
    let is_shallow = dots.iter().all(|dot| dot.a.shape.cols <= 2 * MAX_DEPTH);
    let schedule = hopper::schedule(features, kernel, candidate, fitting)
        .unwrap_or(Schedule { lead, has_producer: false });
    (schedule.lead > 0 && is_shallow).then_some(schedule)
}

fn slot_bytes(features: &Features, slot: Slot) -> u32 {
    (fetch::shared_shape(slot.element, slot.shape).lanes() * slot.element.bytes())
        .next_multiple_of(if features.has_wgmma { hopper::ALIGNMENT } else { BANKS_BYTES })
}

/// The pipeline that is being lowered.
pub struct Stages<'a, 'c> {
    tiles: &'a Tiles<'a, 'c>,
    /// The block from which addresses in the pipeline are computed. Where a stage takes registers and there are no
    /// AGPRs, too few are left to keep those addresses through the loops around the pipeline.
    pub block: ThreadBlock<'a, 'c>,
    lead: u32,
    slots: Vec<StagedTile<'c>>,
    /// The address of the first stage, the size of each, and how many there are.
    start: Val<'c>,
    bytes: u32,
    count: u32,
    /// The offsets of the current stage and of the tail stage.
    current: Variable<'c>,
    tail: Variable<'c>,
    /// Whether `wgmma` reads the stages, and whether ordinary loads do.
    has_wgmma: bool,
    has_loads: bool,
    pub in_flight: InFlight,
    /// In the producer form, the queue to the producers.
    consumer: Option<Consumer<'a, 'c>>,
}

struct StagedTile<'c> {
    tile: SharedTile,
    /// Its shape in shared memory, and the layout in which the threads fetch it.
    shape: Shape,
    writer: Layout,
    /// Its offset in a stage.
    offset: u32,
    /// Where copies are not asynchronous, the words of the tail stage.
    held: Vec<Variable<'c>>,
}

impl<'a, 'c> Stages<'a, 'c> {
    pub fn enter(
        tiles: &'a Tiles<'a, 'c>,
        lead: u32,
        slots: &[Slot],
        producer: Option<(&'a Roles<'a, 'c>, &Block)>,
        body: &Block,
    ) -> Self {
        let (&Tiles { e, block, .. }, mut bytes) = (tiles, 0);
        let features = &block.plan.features;
        let is_asynchronous = fetch::is_asynchronous(features);
        let stage = |&slot: &Slot| {
            let (shape, writer) =
                (fetch::shared_shape(slot.element, slot.shape), fetch::slot_layout(block.plan, slot));
            let reader =
                instructions(body).find_map(|inst| reader(tiles, inst, slot)).unwrap_or(writer.clone());
            let words =
                if is_asynchronous { 0 } else { writer.registers.size() * slot.element.bytes() / WIDE_BYTES };
            let held = (0..words).map(|_| Variable::new(e, word(e, WIDE_BYTES).const_zero())).collect();
            let tile = dot::shared_tile(block.plan, slot.element, shape, &writer, &reader);
            bytes += slot_bytes(features, slot);
            StagedTile { tile, shape, writer, offset: bytes - slot_bytes(features, slot), held }
        };
        let slots = slots.iter().map(stage).collect_vec();
        let dots =
            instructions(body).filter_map(|inst| if let Op::Dot(dot) = &inst.op { Some(dot) } else { None });
        let dots = dots.collect_vec();
        let has_wgmma = dots.iter().any(|dot| dot.reads_stage() && takes_wgmma(features, dot));
        let has_loads = instructions(body).any(|inst| matches!(inst.op, Op::Take(_)));

        // A product in flight holds on to its stage. That stage is one of the lead where producers fill them.
        let window = dots.iter().map(|dot| dot::window_bytes(dot, dot.a.shape.cols)).max().unwrap_or(0);
        let has_spare_stage = match producer {
            Some(_) => lead > 1,
            None => (lead + 2) * bytes + window + SPARE_BYTES <= block.shared.available(),
        };
        let in_flight = if has_spare_stage {
            InFlight::find(tiles.cx.kernel, features, body)
        } else {
            InFlight::default()
        };
        let held = u32::from(!in_flight.is_empty());
        let count = match producer {
            Some(_) => lead + 1,
            None if is_asynchronous => lead + 1 + held,
            None => 1,
        };
        let consumer = producer.map(|(roles, producer)| {
            let layout = StageLayout { slots: slots.iter().map(|it| it.offset).collect(), bytes, count };
            roles.begin(producer, layout, lead - held)
        });
        let [current, tail] = [(count - 1) * bytes, 0].map(|offset| Variable::new(e, e.u32(offset)));
        let start = block.shared.reserve(e, count * bytes);
        Self {
            tiles,
            block: if is_asynchronous || block.plan.features.has_agprs {
                block.clone()
            } else {
                block.unhoisted()
            },
            lead,
            slots,
            start,
            bytes,
            count,
            current,
            tail,
            has_wgmma,
            has_loads,
            in_flight,
            consumer,
        }
    }

    /// Gives the shared memory back. `is_reached` is false if the pipeline only ends with the program.
    pub fn leave(self, is_reached: bool) {
        if is_reached {
            self.consumer.map_or_else(|| self.tiles.block.barrier(), Consumer::end);
        }
        self.tiles.cx.way_out.set(self.tiles.cx.exit);
        self.tiles.block.shared.release(self.count * self.bytes);
    }

    /// A tile of the current stage, and its address.
    pub fn current(&self, slot: Slot) -> (SharedTile, Val<'c>) {
        let staged = &self.slots[slot.index as usize];
        (staged.tile.clone(), self.address(self.current, staged))
    }

    fn address(&self, stage: Variable<'c>, staged: &StagedTile<'c>) -> Val<'c> {
        let e = self.tiles.e;
        let stage = if self.count == 1 { e.u32(0) } else { stage.get(e) };
        e.field(e.offset(self.start, Scalar::U8, stage), staged.offset as usize)
    }

    fn advance(&self, stage: Variable<'c>) {
        let (e, end) = (self.tiles.e, self.count * self.bytes);
        let next = e.add(stage.get(e), self.bytes);
        stage.set(
            e,
            if end.is_power_of_two() { e.and(next, end - 1) } else { e.select(e.ne(next, end), next, 0) },
        );
    }

    pub fn fetch(&self, slot: Slot, access: Access, is_whole: bool) {
        let (&Tiles { e, cx, .. }, staged) = (self.tiles, &self.slots[slot.index as usize]);
        let Some(lanes @ crate::ir::Lanes { addressing: Addressing::Rows { stride }, live, .. }) =
            access.lanes
        else {
            reject("a fetch that is not by rows")
        };
        let (shape, layout) = (staged.shape, staged.writer.clone());
        let mask = (!cx.is_true(live.mask))
            .then(|| self.tiles.share(live.mask, lanes.shape, || layout.clone()).lanes);
        let stride = if lanes.shape.rows > 1 { cx.scalar(stride) } else { e.u64(0) };
        let live = [live.rows, live.cols].map(|count| cx.scalar(count));
        let mut fetch =
            Fetch::new(&self.block, slot.element, shape, layout, [cx.scalar(access.base), stride], live);
        (fetch.mask, fetch.is_whole) = (mask, is_whole);
        if staged.held.is_empty() {
            return fetch.fill(&staged.tile, self.address(self.tail, staged));
        }
        staged.held.iter().zip(fetch.load()).for_each(|(held, word)| held.set(e, word));
    }

    pub fn commit(&self) {
        self.tiles.block.primitives.commit_copies();
        self.tiles.block.primitives.keep_loads_ahead();
        self.advance(self.tail);
    }

    pub fn await_head(&self) {
        let &Tiles { e, block, .. } = self.tiles;
        if let Some(consumer) = self.consumer {
            return self.current.set(e, e.mul(consumer.await_stage(self.has_loads), self.bytes));
        }
        block.primitives.await_copies(self.lead - 1);
        Hopper::of(block).filter(|_| self.has_wgmma).inspect(|it| it.primitives.fence_proxy(Fenced::Shared));
        // After this barrier, only a product in flight still reads the current stage.
        block.barrier();
        if self.in_flight.is_empty() {
            self.tail.set(e, self.current.get(e));
        }
        self.advance(self.current);
        if self.count == 1 {
            for staged @ StagedTile { tile, shape, writer, held, .. } in &self.slots {
                let words = held.iter().map(|word| word.get(e)).collect_vec();
                // A round that fetches nothing would otherwise keep the old words alive beside the new ones.
                held.iter().for_each(|held| held.set(e, word(e, WIDE_BYTES).const_zero()));
                fetch::store(&self.block, tile, self.address(self.current, staged), (*shape, writer), &words);
            }
            block.barrier();
        }
    }

    pub fn drain(&self) {
        fetch::complete_all(self.tiles.block);
        self.tiles.block.barrier();
    }

    pub fn take(&self, slot: Slot, result: Value) {
        let (tiles, (tile, start)) = (self.tiles, self.current(slot));
        tiles.define(result, &tile.load(&self.block, start, &tiles.layouts[&result], (0, None)));
    }
}

/// The layout in which `inst` reads `slot`, if it does.
fn reader(tiles: &Tiles<'_, '_>, inst: &Inst, slot: Slot) -> Option<Layout> {
    match &inst.op {
        Op::Take(taken) if *taken == slot => Some(tiles.layouts[&inst.results[0]].clone()),
        Op::Dot(dot) => {
            let (_, side) = [(dot.a, Side::A), (dot.b, Side::B)]
                .into_iter()
                .find(|it| it.0.source == Source::Shared(slot))?;
            Some(Product::new(tiles.block, tiles.layouts, dot).reader(side))
        }
        _ => None,
    }
}

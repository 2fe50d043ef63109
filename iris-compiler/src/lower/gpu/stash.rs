//! Keeps a kernel's long-lived scalars in the lanes of a few registers.
//!
//! Every thread has the same scalars, so a register that holds one wastes all but one of its warp's lanes. AMD has scalar
//! registers for them. NVIDIA's assembler does not use its own in a kernel that polls, and a collective's scalars alone
//! then take 50 to 70 registers. So in a kernel that limits its registers, each word of a scalar that outlives a loop or
//! an operation on tiles goes into one lane of a *bank*. A shuffle fetches it for its next use.

use std::collections::{BTreeMap, HashMap, HashSet};

use inkwell::values::InstructionOpcode;

use super::block::ThreadBlock;
use crate::ir::{Block, Class, Inst, Kernel, Op, Scalar, Value};
use crate::lower::memory::Variable;
use crate::lower::{Program, Val};

pub struct Stash<'a, 'c> {
    cx: &'a Program<'a, 'c>,
    block: &'a ThreadBlock<'a, 'c>,
    /// For each word of each stashed scalar, its lane, counted through all the banks.
    lanes: HashMap<Value, Vec<u32>>,
    banks: Vec<Variable<'c>>,
    /// The stashed scalars that are also in a register of their own at this point.
    at_hand: HashSet<Value>,
}

impl<'a, 'c> Stash<'a, 'c> {
    pub fn new(cx: &'a Program<'a, 'c>, block: &'a ThreadBlock<'a, 'c>) -> Self {
        let lanes = assign_lanes(cx.kernel);
        let count = lanes.values().flatten().max().map_or(0, |last| last / block.plan.warp + 1);
        let banks = (0..count).map(|_| Variable::new(cx.e, cx.e.u32(0))).collect();
        Self { cx, block, lanes, banks, at_hand: HashSet::new() }
    }

    /// Stashes those of `values` that need it. They have just been defined.
    pub fn put(&mut self, values: &[Value]) {
        let (cx, e, warp) = (self.cx, self.cx.e, self.block.plan.warp);
        for (&value, lanes) in values.iter().filter_map(|value| Some((value, self.lanes.get(value)?))) {
            let (element, scalar) = (cx.element_of(value), cx.scalar(value));
            let bits = match element {
                Scalar::Ptr => e.address(scalar),
                _ => e.bitcast(e.stored(element, scalar), e.int(8 * element.bytes())),
            };
            let (bits, own) =
                (e.resize(bits, 32 * lanes.len() as u32), e.urem(self.block.unhoisted().thread, warp));
            for (&lane, shift) in lanes.iter().zip((0_u32..).step_by(32)) {
                let (bank, word) = (self.banks[(lane / warp) as usize], e.resize(e.lshr(bits, shift), 32));
                bank.set(e, e.select(e.eq(own, lane % warp), word, bank.get(e)));
            }
            self.at_hand.insert(value);
        }
    }

    /// Fetches the stashed operands of `inst`, which is about to be lowered. All threads are together here.
    pub fn fetch_for(&mut self, inst: &Inst) {
        for value in operands(inst) {
            if self.lanes.contains_key(&value) && self.at_hand.insert(value) {
                self.cx.define(value, self.fetch(value));
            }
        }
        // Past a jump, a fetch from before it may not have run.
        if is_demanding(inst) || inst.op.label().is_some() || inst.op.is_terminator() {
            self.at_hand.clear();
        }
    }

    fn fetch(&self, value: Value) -> Val<'c> {
        let (e, warp, element, lanes) =
            (self.cx.e, self.block.plan.warp, self.cx.element_of(value), &self.lanes[&value]);
        let word = |lane: &u32| {
            self.block.primitives.shuffle_from(self.banks[(lane / warp) as usize].get(e), e.u32(lane % warp))
        };
        let words =
            e.bitcast(e.gather(&Vec::from_iter(lanes.iter().map(word))), e.int(32 * lanes.len() as u32));
        match (element, e.resize(words, 8 * element.bytes())) {
            (Scalar::Ptr, bits) => e.convert(InstructionOpcode::IntToPtr, bits, e.ty(element)),
            (_, bits) => e.loaded(element, e.bitcast(bits, e.stored_ty(element))),
        }
    }
}

/// The operands of `inst`. Those of a fused group include its body's.
fn operands(inst: &Inst) -> Vec<Value> {
    match inst.op {
        Op::Fused { .. } => inst.with_nested().flat_map(|inner| inner.op.operands()).collect(),
        _ => inst.op.operands(),
    }
}

/// Whether `inst` needs many registers of its own, or repeats other instructions that may.
fn is_demanding(Inst { op, .. }: &Inst) -> bool {
    let effects = op.effects();
    let is_tile_atomic = matches!(op, Op::Atomic { access, .. } if access.lanes.is_some());
    matches!(op, Op::Loop { .. } | Op::Fused { .. })
        || effects.waits
        || effects.class == Class::CrossLane
        || is_tile_atomic
}

/// Gives lanes to each scalar that is live across a demanding instruction, by linear scan.
fn assign_lanes(kernel: &Kernel) -> HashMap<Value, Vec<u32>> {
    let mut ranges = LiveRanges::default();
    ranges.walk(kernel, &kernel.body);
    let mut scalars = Vec::from_iter(ranges.of.iter().map(|(&value, &[start, end])| (start, end, value)));
    scalars.retain(|&(start, end, _)| ranges.has_demand_between(start, end));
    scalars.sort();

    let (mut busy_until, mut lanes) = (Vec::new(), HashMap::new());
    for (start, end, value) in scalars {
        let take = |_| {
            let lane = busy_until.iter().position(|&last| last < start).unwrap_or(busy_until.len());
            busy_until.resize(busy_until.len().max(lane + 1), 0);
            busy_until[lane] = end;
            lane as u32
        };
        lanes.insert(value, (0..kernel.type_of(value).scalar.bytes().div_ceil(4)).map(take).collect());
    }
    lanes
}

/// When each scalar is defined and last needed, in the order in which instructions are lowered. The kernel's parameters
/// are left out, because they stay in constant memory.
#[derive(Default)]
struct LiveRanges {
    now: usize,
    of: BTreeMap<Value, [usize; 2]>,
    /// The times of the demanding instructions, in order.
    demands: Vec<usize>,
}

impl LiveRanges {
    fn walk(&mut self, kernel: &Kernel, block: &Block) {
        for inst in block {
            self.now += 1;
            let start = self.now;
            for operand in operands(inst) {
                self.of.entry(operand).and_modify(|[_, end]| *end = start);
            }
            self.demands.extend(is_demanding(inst).then_some(start));
            if inst.op.label().is_some() {
                self.define(kernel, inst.op.params());
                inst.op.blocks().into_iter().for_each(|inner| self.walk(kernel, inner));
            }
            if let Op::Loop { .. } = inst.op {
                // What a loop reads from outside stays live for all its rounds.
                let read_inside = self.of.values_mut().filter(|[from, to]| *from < start && start < *to);
                read_inside.for_each(|[_, end]| *end = self.now);
            }
            self.define(kernel, &inst.results);
        }
    }

    fn define(&mut self, kernel: &Kernel, values: &[Value]) {
        self.now += 1;
        let scalars = values.iter().filter(|&&value| !kernel.is_tile(value));
        self.of.extend(scalars.map(|&value| (value, [self.now; 2])));
    }

    fn has_demand_between(&self, start: usize, end: usize) -> bool {
        self.demands.get(self.demands.partition_point(|&time| time <= start)).is_some_and(|&time| time < end)
    }
}

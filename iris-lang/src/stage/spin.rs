//! Finds the `while` and `loop` loops that only another program can end, and gives them a deadline.
//!
//! Such a loop *spins*: its exit depends on a read that *polls* memory. The following reads do not count as polling:
//!
//! * Adding a constant to a counter that the loop never decrements, since each iteration gets a new ticket.
//! * A compare-and-swap that expects what was last seen, since it fails only if another succeeded.
//! * A plain load in a loop that acquires nothing and marks a variable, since that is a search.

use std::collections::{HashMap, HashSet};

use iris_ir::ir::{AtomicOp, Block, Builder, Cause, Inst, Kernel, Label, LoadCache, Location};
use iris_ir::ir::{Op, Reduction, Scalar, SpinStep, Value, walk};

use super::Recorder;
use crate::reference::spin::SpinLines;

impl Recorder {
    /// Gives the loop that was just closed a deadline, if it spins.
    pub(super) fn bound_spin(&mut self) {
        let Some(mut repeat) = self.builder.kernel.body.pop() else { return };
        if let Some(marks) = Dependences::of(&repeat).marks(&repeat, &self.builder.kernel)
            && let Op::Loop { label, body, .. } = &mut repeat.op
        {
            let (builder, repeated) = (&mut self.builder, *label);
            let mut lines = SpinLines::new(builder.kernel.locations[repeat.location.index()].clone());
            let timeout = builder.fault_site(Cause::Stalled);
            builder.effect(Op::Spin { repeated, step: SpinStep::Enter });
            SpinInserter { builder, repeated, marks, lines: &mut lines }.block(body);
            let op = Op::Spin { repeated, step: SpinStep::Repeat(timeout) };
            body.insert(body.len() - 1, Inst { op, results: Vec::new(), location: repeat.location });
            self.builder.location = repeat.location;
            self.spins.push(lines);
        }
        self.builder.kernel.body.push(repeat);
    }
}

/// What an operation means to the deadline of the loop around it.
#[derive(Clone, Copy)]
enum SpinEvent {
    /// The deadline restarts if the value that it reads has changed.
    Read,
    /// The deadline restarts.
    Progress,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Dependence {
    Value(Value),
    /// Which way control goes through a construct.
    Path(Label),
}

/// The data and control dependences inside one loop.
#[derive(Default)]
struct Dependences<'a> {
    inputs: HashMap<Dependence, Vec<Dependence>>,
    /// For each result or parameter of a construct, the values that jumps pass to it.
    passed: HashMap<Value, Vec<Value>>,
    /// The operations that read memory, by their results.
    reads: HashMap<Value, &'a Op>,
    /// The constructs around the current instruction, starting with the loop itself.
    open: Vec<&'a Inst>,
}

impl<'a> Dependences<'a> {
    fn of(repeat: &'a Inst) -> Self {
        let mut dependences = Self::default();
        dependences.visit(repeat);
        dependences
    }

    fn visit(&mut self, inst: &'a Inst) {
        match &inst.op {
            Op::Break { label, values } | Op::Continue { label, values } => {
                let depth = self.open.iter().position(|construct| construct.op.label() == Some(*label));
                match (depth.map(|depth| self.open[depth]), &inst.op) {
                    (Some(target), Op::Break { .. }) => self.pass(values, &target.results),
                    (Some(Inst { op: Op::Loop { params, .. }, .. }), _) => self.pass(values, params),
                    _ => {}
                }
                self.jump(depth.unwrap_or(0));
            }
            Op::Return => self.jump(0),
            op if let Some(label) = op.label() => {
                for &result in &inst.results {
                    self.depend(Dependence::Value(result), [Dependence::Path(label)]);
                }
                match op {
                    Op::Loop { params, inits, .. } => self.pass(inits, params),
                    _ => {
                        self.depend(Dependence::Path(label), op.operands().into_iter().map(Dependence::Value))
                    }
                }
                self.open.push(inst);
                op.blocks().into_iter().flatten().for_each(|inner| self.visit(inner));
                self.open.pop();
            }
            op => {
                let Some(&result) = inst.results.first() else { return };
                self.depend(Dependence::Value(result), op.operands().into_iter().map(Dependence::Value));
                if matches!(op, Op::Atomic { .. } | Op::Load { .. } | Op::Wait { .. } | Op::Poll { .. }) {
                    self.reads.insert(result, op);
                }
            }
        }
    }

    fn depend(&mut self, item: Dependence, on: impl IntoIterator<Item = Dependence>) {
        self.inputs.entry(item).or_default().extend(on);
    }

    fn pass(&mut self, values: &[Value], targets: &[Value]) {
        for (&value, &target) in values.iter().zip(targets) {
            self.passed.entry(target).or_default().push(value);
            self.depend(Dependence::Value(target), [Dependence::Value(value)]);
        }
    }

    /// Notes a jump out of the construct at `depth`. Its path depends on the path through every construct that is left.
    fn jump(&mut self, depth: usize) {
        let paths: Vec<_> =
            self.open[depth..].iter().filter_map(|c| c.op.label().map(Dependence::Path)).collect();
        self.depend(paths[0], paths);
    }

    /// The operations to mark, by their results, or `None` if the loop does not spin.
    fn marks(&self, repeat: &Inst, kernel: &Kernel) -> Option<HashMap<Value, SpinEvent>> {
        let Op::Loop { label, params, body, .. } = &repeat.op else { return None };
        body.last().filter(|last| matches!(last.op, Op::Continue { .. }))?;
        let deciders = closure(Dependence::Path(*label), &self.inputs);
        let decides = |value: Value| deciders.contains(&Dependence::Value(value));

        let (mut directions, mut acquires) = (HashSet::new(), false);
        walk(body, &mut |inst| match inst.op {
            Op::Atomic { access, op, ordering, .. } if !self.is_retry(inst.results.first(), op) => {
                acquires |= ordering.acquires();
                if access.lanes.is_none() && op != AtomicOp::Load {
                    directions.insert(counts_up(op, kernel));
                }
            }
            Op::Fence { ordering, .. } => acquires |= ordering.acquires(),
            _ => {}
        });
        let is_search = !acquires && params.iter().copied().any(decides);
        let polls = |result: Value, op: &Op| match *op {
            Op::Atomic { op, .. } => {
                let is_ticket = counts_up(op, kernel).is_some() && directions.len() <= 1;
                !is_ticket && !self.is_retry(Some(&result), op)
            }
            Op::Load { cache, .. } => !is_search || cache == LoadCache::Volatile,
            _ => false,
        };
        self.reads.iter().find(|&(&result, op)| decides(result) && polls(result, op))?;

        let mark = |(&result, op): (&Value, &&Op)| match **op {
            Op::Atomic { op: AtomicOp::CompareExchange { expected, .. }, .. } if self.is_wait(expected) => {
                Some((result, SpinEvent::Progress))
            }
            _ => (self.is_wait(result) || decides(result)).then_some((result, SpinEvent::Read)),
        };
        Some(self.reads.iter().filter_map(mark).collect())
    }

    fn is_wait(&self, value: Value) -> bool {
        matches!(self.reads.get(&value), Some(Op::Wait { .. } | Op::Poll { .. }))
    }

    /// Whether `op` is a compare-and-swap that expects either its own previous `result` or the result of a wait.
    fn is_retry(&self, result: Option<&Value>, op: AtomicOp) -> bool {
        let (AtomicOp::CompareExchange { expected, .. }, Some(result)) = (op, result) else { return false };
        self.is_wait(expected) || closure(expected, &self.passed).contains(result)
    }
}

/// The nodes that `edges` reach from `start`, including `start`.
fn closure<T: Copy + Eq + std::hash::Hash>(start: T, edges: &HashMap<T, Vec<T>>) -> HashSet<T> {
    let (mut reached, mut frontier) = (HashSet::new(), vec![start]);
    while let Some(next) = frontier.pop() {
        if reached.insert(next) {
            frontier.extend(edges.get(&next).into_iter().flatten());
        }
    }
    reached
}

/// Whether `op` raises or lowers its counter, or `None` if it does not change it by a constant.
fn counts_up(op: AtomicOp, kernel: &Kernel) -> Option<bool> {
    let (AtomicOp::Add(amount) | AtomicOp::Sub(amount)) = op else { return None };
    let amount = kernel.constant_of(amount).filter(|amount| amount.bits != 0)?;
    let is_negative = amount.bits >> (8 * amount.scalar.bytes() - 1) & 1 != 0;
    Some(matches!(op, AtomicOp::Add(_)) != is_negative)
}

/// Inserts an `Op::Spin` after each marked operation.
struct SpinInserter<'a> {
    builder: &'a mut Builder,
    repeated: Label,
    marks: HashMap<Value, SpinEvent>,
    lines: &'a mut SpinLines,
}

impl SpinInserter<'_> {
    fn block(&mut self, block: &mut Block) {
        self.builder.open_block();
        for mut inst in std::mem::take(block) {
            inst.op.blocks_mut().into_iter().for_each(|inner| self.block(inner));
            let mark = inst.results.first().and_then(|result| self.marks.get(result)).copied();
            let marked = mark.map(|mark| (mark, inst.clone()));
            self.builder.kernel.body.push(inst);
            marked.inspect(|(mark, inst)| self.mark(*mark, inst));
        }
        *block = self.builder.close_block();
    }

    fn mark(&mut self, mark: SpinEvent, inst: &Inst) {
        self.builder.location = inst.location;
        let line: Location = self.builder.kernel.locations[inst.location.index()].clone();
        let (lines, step) = match mark {
            SpinEvent::Read => (&mut self.lines.reads, SpinStep::Read(digest(self.builder, inst))),
            SpinEvent::Progress => (&mut self.lines.takes, SpinStep::Progress),
        };
        lines.push(line);
        self.builder.effect(Op::Spin { repeated: self.repeated, step });
    }
}

/// Records a `u64` that changes when the result of `read` does.
fn digest(builder: &mut Builder, read: &Inst) -> Value {
    let mut value = read.results[0];
    let scalar = builder.scalar_of(value);
    if scalar.is_float() {
        let bits = [Scalar::U16, Scalar::U32, Scalar::U64][scalar.bytes().ilog2() as usize - 1];
        value = builder.lanewise(Op::Bitcast(value), bits);
    }
    let tile = builder.cast(value, Scalar::U64);
    match read.op {
        Op::Atomic { access, .. } | Op::Load { access, .. } | Op::Poll { access, .. }
            if let Some(lanes) = access.lanes =>
        {
            let (reduction, shape, live) = (Reduction::Sum, lanes.shape, lanes.live);
            builder.value(Op::Reduce { reduction, along: None, tile, shape, live }, Scalar::U64)
        }
        _ => tile,
    }
}

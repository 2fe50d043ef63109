//! Makes a kernel record each of its remote operations, waits and matrix products.
//!
//! Reading the clock between a load and a store would keep them from being fused, which would change what is measured.
//! So the clock is read around each straight run of operations, and all remote accesses of the run share those two
//! times. For the same reason, a loop whose only events are products is timed as a whole, and stays pipelined.

use std::collections::HashSet;
use std::mem;

use super::{Field, Record, append};
use crate::ir::{self, Access, AtomicOp, BinaryOp, Block, Builder, Comparison, Inst, Kernel, Location, Op};
use crate::ir::{Ordering, Reduction, Scalar, Type, Value};

/// What a kernel did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Operation {
    /// A store to a peer.
    Put,
    /// A load from a peer.
    Get,
    /// An atomic operation on a peer, other than a signal.
    Atomic,
    /// An atomic write of one integer, on any rank, whose ordering is exactly `Release`.
    Signal,
    /// A wait.
    Wait,
    /// A matrix product, or a loop of them. Its bytes are those of its accumulator.
    Dot,
}

impl Operation {
    /// Its name on the timeline.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A place in a kernel that writes a record, with what the host needs to decode that record.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    /// The kernel's name.
    pub kernel: String,
    /// The operations that the record covers. The flag says whether one has a [`Sample::value`].
    operations: Vec<(Operation, Location, bool)>,
}

/// One operation, as a program recorded it.
#[derive(Debug)]
pub struct Sample<'a> {
    /// Its kind.
    pub operation: Operation,
    /// Where the user wrote it.
    pub location: &'a Location,
    /// The device's clock before and after.
    pub times: [u64; 2],
    /// The first address, after translation. Zero for a product.
    pub address: u64,
    /// The size of its live lanes.
    pub bytes: u64,
    /// The integer that an atomic write left in memory, or that a wait saw.
    pub value: Option<u64>,
}

impl Probe {
    /// The operations in a record of this probe.
    pub fn read(&self, mut record: Record<'_>) -> impl Iterator<Item = Sample<'_>> {
        let mut next = move || record.scalar(Scalar::U64) as u64;
        let times = [next(), next()];
        self.operations.iter().map(move |(operation, location, has_value)| Sample {
            operation: *operation,
            location,
            times,
            address: next(),
            bytes: next(),
            value: has_value.then(&mut next),
        })
    }
}

/// Adds probes to a kernel that no pass has run on. `register` returns the site number for each.
pub fn insert_probes(kernel: Kernel, register: &mut dyn FnMut(Probe) -> u64) -> Kernel {
    let remote = derived_addresses(&kernel, |op| matches!(op, Op::Translate { .. }));
    let ring = derived_addresses(&kernel, |op| matches!(op, Op::Ring));
    let (builder, body) = Builder::reopen(kernel);
    let mut prober = Prober { builder, remote, ring, register };
    Kernel { body: prober.rewrite(body), ..prober.builder.kernel }
}

/// The addresses that may be derived from an operation for which `is_source` holds.
fn derived_addresses(kernel: &Kernel, is_source: fn(&Op) -> bool) -> HashSet<Value> {
    let (mut sources, mut edges) = (Vec::new(), ir::copies(&kernel.body));
    for Inst { op, results, .. } in ir::instructions(&kernel.body) {
        match *op {
            _ if is_source(op) => sources.extend(results),
            Op::Offset { address, .. } => edges.push((address, results[0])),
            Op::Select { then, otherwise, .. } => edges.extend([(then, results[0]), (otherwise, results[0])]),
            _ => {}
        }
    }
    ir::reachable(sources, edges)
}

struct Prober<'a> {
    builder: Builder,
    /// The addresses that may point into a peer's heap.
    remote: HashSet<Value>,
    /// The addresses that may point into the ring.
    ring: HashSet<Value>,
    register: &'a mut dyn FnMut(Probe) -> u64,
}

impl Prober<'_> {
    fn rewrite(&mut self, block: Block) -> Block {
        self.builder.open_block();
        let mut run = Vec::new();
        for mut inst in block {
            if self.dot_loop(&inst).is_none() {
                inst.op.map_blocks(|inner| self.rewrite(inner));
            }
            if inst.op.is_terminator() || !inst.op.blocks().is_empty() || inst.op.effects().ordering.is_some()
            {
                self.emit(mem::take(&mut run));
                self.emit(vec![inst]);
            } else {
                run.push(inst);
            }
        }
        self.emit(run);
        self.builder.close_block()
    }

    /// Appends `run`. If it has events, the clock is read around it and one record follows.
    fn emit(&mut self, run: Vec<Inst>) {
        let insts = run.iter().map(|inst| self.dot_loop(inst).unwrap_or(inst));
        let events: Vec<_> =
            insts.filter_map(|inst| Some((self.classify(&inst.op)?, inst.clone()))).collect();
        let b = &mut self.builder;
        let Some((_, first)) = events.first() else { return b.kernel.body.extend(run) };
        b.location = first.location;
        let start = b.value(Op::Clock, Scalar::U64);
        b.kernel.body.extend(run);
        let mut values = vec![start, b.value(Op::Clock, Scalar::U64)];
        let mut probe = Probe { kernel: b.kernel.name.clone(), operations: Vec::new() };
        for ((operation, access), inst) in events {
            let value =
                access.and_then(|it| value_after(b, &inst, it)).map(|value| b.cast(value, Scalar::U64));
            if let Some(access) = access {
                values.extend([b.cast(access.base, Scalar::U64), live_bytes(b, access)]);
            } else if let Op::Dot(dot) = inst.op {
                values.extend(
                    [0, dot.shape().lanes() * Scalar::F32.bytes()].map(|it| b.constant(u64::from(it))),
                );
            }
            values.extend(value);
            let location = b.kernel.locations[inst.location.index()].clone();
            probe.operations.push((operation, location, value.is_some()));
        }
        let fields: Vec<_> = values.into_iter().map(Field::Scalar).collect();
        append(b, (self.register)(probe), &fields);
    }

    /// The first product in `inst`, if that is the innermost construct around a loop that can be timed as a whole.
    fn dot_loop<'k>(&self, inst: &'k Inst) -> Option<&'k Inst> {
        let is_innermost = || inst.with_nested().skip(1).all(|inner| self.timeable_dot(inner).is_none());
        self.timeable_dot(inst).filter(|_| is_innermost())
    }

    /// The first product in `construct`, if that has one loop, no other event, and no exit but its own end.
    fn timeable_dot<'k>(&self, construct: &'k Inst) -> Option<&'k Inst> {
        let (mut labels, mut dot, mut loops) = (HashSet::from([construct.op.label()?]), None, 0);
        for inst in construct.with_nested() {
            labels.extend(inst.op.label());
            match &inst.op {
                Op::Dot(_) => dot = dot.or(Some(inst)),
                Op::Loop { body, .. } => loops += usize::from(!self.counts_drop(body)),
                Op::Break { label, .. } | Op::Continue { label, .. } if !labels.contains(label) => {
                    return None;
                }
                op if *op == Op::Return || self.classify(op).is_some() => return None,
                _ => {}
            }
        }
        dot.filter(|_| loops == 1)
    }

    /// Whether `body` belongs to the loop that counts a dropped log line. That loop starts with a store to the ring.
    fn counts_drop(&self, body: &Block) -> bool {
        matches!(body[0].op, Op::Atomic { access, op: AtomicOp::Store(_), .. } if self.ring.contains(&access.base))
    }

    /// The event that `op` is, if any, and the memory that it accesses. A product has no access.
    fn classify(&self, op: &Op) -> Option<(Operation, Option<Access>)> {
        let (operation, access) = match *op {
            Op::Dot(_) => return Some((Operation::Dot, None)),
            Op::Load { access, .. } => (Operation::Get, access),
            Op::Store { access, .. } => (Operation::Put, access),
            Op::Atomic { access, ordering: Ordering::Release, .. } if is_one_integer(access) => {
                return (!self.ring.contains(&access.base)).then_some((Operation::Signal, Some(access)));
            }
            Op::Atomic { access, .. } => (Operation::Atomic, access),
            Op::Wait { address, value, .. } => {
                let element = self.builder.scalar_of(value);
                return Some((Operation::Wait, Some(Access { element, base: address, lanes: None })));
            }
            Op::Poll { access, .. } => return Some((Operation::Wait, Some(access))),
            _ => return None,
        };
        self.remote.contains(&access.base).then_some((operation, Some(access)))
    }
}

fn is_one_integer(access: Access) -> bool {
    access.lanes.is_none() && access.element.is_integer()
}

/// Appends the size of the live lanes of `access`.
fn live_bytes(b: &mut Builder, access: Access) -> Value {
    let size = b.constant(u64::from(access.element.bytes()));
    let Some(lanes) = access.lanes else { return size };
    let count = if b.kernel.constant_of(lanes.live.mask) == Some(true.into()) {
        b.binary(BinaryOp::Mul, lanes.live.rows, lanes.live.cols)
    } else {
        let (shape, live) = (lanes.shape, lanes.live);
        let tile = b.value(Op::Cast(live.mask), Type { scalar: Scalar::U32, shape: Some(shape) });
        let count =
            b.value(Op::Reduce { reduction: Reduction::Sum, along: None, tile, shape, live }, Scalar::U32);
        b.cast(count, Scalar::U64)
    };
    b.binary(BinaryOp::Mul, count, size)
}

/// Appends the integer that the atomic `inst` leaves in memory. For a wait, returns the integer that it saw.
fn value_after(b: &mut Builder, inst: &Inst, access: Access) -> Option<Value> {
    let result = inst.results.first().copied();
    let op = match inst.op {
        Op::Wait { .. } => return result,
        Op::Atomic { op, .. } if is_one_integer(access) => op,
        _ => return None,
    };
    let (op, operand) = match op {
        AtomicOp::Load => return None,
        AtomicOp::Store(value) | AtomicOp::Exchange(value) => return Some(value),
        AtomicOp::CompareExchange { expected, new } => {
            let swapped = b.compare(Comparison::Eq, result?, expected);
            return Some(b.select(swapped, new, result?));
        }
        AtomicOp::Add(operand) => (BinaryOp::Add, operand),
        AtomicOp::Sub(operand) => (BinaryOp::Sub, operand),
        AtomicOp::And(operand) => (BinaryOp::And, operand),
        AtomicOp::Or(operand) => (BinaryOp::Or, operand),
        AtomicOp::Xor(operand) => (BinaryOp::Xor, operand),
        AtomicOp::Min(operand) => (BinaryOp::Min, operand),
        AtomicOp::Max(operand) => (BinaryOp::Max, operand),
    };
    Some(b.binary(op, result?, operand))
}

//! Makes a kernel record each of its remote operations, waits and matrix products.
//!
//! A clock read between a load and a store would keep them from being fused, and so change what is measured. So the
//! clock is read around each straight run of operations, and the run's remote accesses share those two times.
//! Likewise a loop that does nothing else of note than multiply is timed as a whole, and so stays pipelined.

use std::collections::{HashMap, HashSet};
use std::mem;

use super::{Field, Record, append};
use crate::ir::{
    Access, AtomicOp, BinaryOp, Block, Builder, Comparison, Inst, Kernel, Label, Location, Op, Ordering,
    Reduction, Scalar, Shape, Type, Value, walk,
};

/// What a kernel did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A store to a peer.
    Put,
    /// A load from a peer.
    Get,
    /// An atomic operation on a peer, other than a signal.
    Atomic,
    /// An atomic write of one integer, on any rank, whose ordering is release alone.
    Signal,
    /// A wait.
    Wait,
    /// A matrix product, or a loop of them. Its bytes are those of its tile of sums.
    Dot,
}

impl Operation {
    /// Its name on the timeline.
    pub fn name(self) -> &'static str {
        match self {
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomic => "atomic",
            Self::Signal => "signal",
            Self::Wait => "wait",
            Self::Dot => "dot",
        }
    }
}

/// A place in a kernel that writes a record: what it takes to read that record.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    /// The kernel's name.
    pub kernel: String,
    /// Each with whether it has a [`Sample::value`].
    operations: Vec<(Operation, Location, bool)>,
}

/// One operation, as a program recorded it.
#[derive(Debug)]
pub struct Sample<'a> {
    /// What it was.
    pub operation: Operation,
    /// Where the user wrote it.
    pub location: &'a Location,
    /// The device's clock before and after.
    pub times: [u64; 2],
    /// The first address, after translation. Zero for a product.
    pub address: u64,
    /// The size of its live lanes.
    pub bytes: u64,
    /// The integer that an atomic write left, or that a wait saw.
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

/// Adds the probes to a kernel that no pass has seen. `register` gives each its site's number.
pub fn insert_probes(mut kernel: Kernel, register: &mut dyn FnMut(Probe) -> u64) -> Kernel {
    let remote = derived_addresses(&kernel, |op| matches!(op, Op::Translate { .. }));
    let ring = derived_addresses(&kernel, |op| matches!(op, Op::Ring));
    let body = mem::take(&mut kernel.body);
    let mut builder = Builder::new(&kernel.name, kernel.locations[0].clone());
    builder.kernel = kernel;
    let mut prober = Prober { builder, remote, ring, register };
    prober.builder.kernel.body = prober.rewrite(body);
    prober.builder.kernel
}

/// The addresses that can come from an operation for which `is_source` holds.
fn derived_addresses(kernel: &Kernel, is_source: fn(&Op) -> bool) -> HashSet<Value> {
    #[derive(Default)]
    struct Flow<'a> {
        sources: Vec<Value>,
        users: HashMap<Value, Vec<Value>>,
        /// The results and the loop parameters of each construct.
        targets: HashMap<Label, [&'a [Value]; 2]>,
    }

    fn visit<'a>(block: &'a Block, is_source: fn(&Op) -> bool, flow: &mut Flow<'a>) {
        for Inst { op, results, .. } in block {
            let mut link = |from: &[Value], to: &[Value]| {
                from.iter().zip(to).for_each(|(from, to)| flow.users.entry(*from).or_default().push(*to));
            };
            match op {
                op if is_source(op) => flow.sources.extend(results),
                Op::Offset { address, .. } => link(&[*address], results),
                Op::Select { then, otherwise, .. } => {
                    [then, otherwise].iter().for_each(|x| link(&[**x], results))
                }
                Op::Scope { label, .. } | Op::If { label, .. } => {
                    flow.targets.insert(*label, [results, &[]]);
                }
                Op::Loop { label, params, inits, .. } => {
                    link(inits, params);
                    flow.targets.insert(*label, [results, params]);
                }
                Op::Break { label, values } => link(values, flow.targets.get(label).map_or(&[], |to| to[0])),
                Op::Continue { label, values } => {
                    link(values, flow.targets.get(label).map_or(&[], |to| to[1]))
                }
                _ => {}
            }
            op.blocks().into_iter().for_each(|block| visit(block, is_source, flow));
        }
    }

    let mut flow = Flow::default();
    visit(&kernel.body, is_source, &mut flow);
    let mut reached = HashSet::new();
    while let Some(value) = flow.sources.pop() {
        if reached.insert(value) {
            flow.sources.extend(flow.users.remove(&value).unwrap_or_default());
        }
    }
    reached
}

/// What an operation works on.
enum Subject {
    Memory(Access),
    Sums(Shape),
}

struct Prober<'a> {
    builder: Builder,
    remote: HashSet<Value>,
    ring: HashSet<Value>,
    register: &'a mut dyn FnMut(Probe) -> u64,
}

impl Prober<'_> {
    fn rewrite(&mut self, block: Block) -> Block {
        self.builder.open_block();
        let mut run = Vec::new();
        for mut inst in block {
            if self.product_loop(&inst.op).is_none() {
                for inner in inst.op.blocks_mut() {
                    *inner = self.rewrite(mem::take(inner));
                }
            }
            let stands_alone = inst.op.is_terminator()
                || !inst.op.blocks().is_empty()
                || matches!(inst.op, Op::Atomic { .. } | Op::Wait { .. } | Op::Fence { .. });
            if stands_alone {
                self.emit(mem::take(&mut run));
                self.emit(vec![inst]);
            } else {
                run.push(inst);
            }
        }
        self.emit(run);
        self.builder.close_block()
    }

    fn emit(&mut self, run: Vec<Inst>) {
        let probed: Vec<_> = run
            .iter()
            .map(|inst| self.product_loop(&inst.op).unwrap_or(inst))
            .filter_map(|inst| Some((self.classify(&inst.op)?, inst.clone())))
            .collect();
        let b = &mut self.builder;
        let Some((_, first)) = probed.first() else { return b.kernel.body.extend(run) };
        b.location = first.location;
        let start = b.value(Op::Clock, Scalar::U64);
        b.kernel.body.extend(run);
        let mut values = vec![start, b.value(Op::Clock, Scalar::U64)];
        let mut probe = Probe { kernel: b.kernel.name.clone(), operations: Vec::new() };
        for ((operation, subject), inst) in probed {
            let (place, value) = match subject {
                Subject::Memory(access) => {
                    let value = value_after(b, &inst, access).map(|value| b.cast(value, Scalar::U64));
                    ([b.cast(access.base, Scalar::U64), live_bytes(b, access)], value)
                }
                Subject::Sums(shape) => {
                    ([0, u64::from(shape.lanes() * Scalar::F32.bytes())].map(|word| b.constant(word)), None)
                }
            };
            values.extend(place.into_iter().chain(value));
            probe.operations.push((
                operation,
                b.kernel.locations[inst.location.index()].clone(),
                value.is_some(),
            ));
        }
        let fields: Vec<_> = values.into_iter().map(Field::Scalar).collect();
        append(b, (self.register)(probe), &fields);
    }

    /// The first product of `op`, if that is the least construct around a loop of products that can be timed.
    fn product_loop<'k>(&self, op: &'k Op) -> Option<&'k Inst> {
        let product = self.timeable_product(op)?;
        let mut has_lesser = false;
        for block in op.blocks() {
            walk(block, &mut |inst| has_lesser |= self.timeable_product(&inst.op).is_some());
        }
        (!has_lesser).then_some(product)
    }

    /// The first product of `op`, if that has one loop, nothing else to record, and no way out but its own end.
    fn timeable_product<'k>(&self, op: &'k Op) -> Option<&'k Inst> {
        let mut labels = vec![op.label()?];
        let (mut product, mut loops, mut is_plain) = (None, usize::from(matches!(op, Op::Loop { .. })), true);
        for block in op.blocks() {
            walk(block, &mut |inst| {
                labels.extend(inst.op.label());
                match &inst.op {
                    Op::Dot(_) => product = product.or(Some(inst)),
                    Op::Loop { body, .. } => loops += usize::from(!self.counts_drop(body)),
                    Op::Break { label, .. } | Op::Continue { label, .. } => {
                        is_plain &= labels.contains(label)
                    }
                    op => is_plain &= *op != Op::Return && self.classify(op).is_none(),
                }
            });
        }
        product.filter(|_| is_plain && loops == 1)
    }

    /// Whether `body` is that of the loop in which a log line counts its drop. It starts with a store to the ring.
    fn counts_drop(&self, body: &Block) -> bool {
        let first = body.first().map(|inst| &inst.op);
        matches!(first, Some(Op::Atomic { access, op: AtomicOp::Store(_), .. }) if self.ring.contains(&access.base))
    }

    fn classify(&self, op: &Op) -> Option<(Operation, Subject)> {
        match op {
            Op::Dot(dot) => Some((Operation::Dot, Subject::Sums(dot.shape()))),
            _ => self.classify_access(op).map(|(operation, access)| (operation, Subject::Memory(access))),
        }
    }

    fn classify_access(&self, op: &Op) -> Option<(Operation, Access)> {
        let (operation, access) = match *op {
            Op::Load { access, .. } => (Operation::Get, access),
            Op::Store { access, .. } => (Operation::Put, access),
            Op::Atomic { access, ordering: Ordering::Release, .. } if is_one_integer(access) => {
                return (!self.ring.contains(&access.base)).then_some((Operation::Signal, access));
            }
            Op::Atomic { access, .. } => (Operation::Atomic, access),
            Op::Wait { address, value, .. } => {
                let element = self.builder.scalar_of(value);
                return Some((Operation::Wait, Access { element, base: address, lanes: None }));
            }
            _ => return None,
        };
        self.remote.contains(&access.base).then_some((operation, access))
    }
}

fn is_one_integer(access: Access) -> bool {
    access.lanes.is_none() && access.element.is_integer()
}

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

/// The integer that `inst` leaves in memory, or sees there if it is a wait.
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

//! Walks one program: control flow, scalars and faults here, tiles and memory in a [`Backend`].

use std::collections::HashMap;
use std::mem::offset_of;

use inkwell::AtomicOrdering;
use inkwell::basic_block::BasicBlock;

use super::emit::{Emitter, Val};
use super::flow::Join;
use super::lines::Lines;
use crate::abi::{Environment, MAX_WORLD_SIZE, Peer, Status};
use crate::ir::{Block, Fault, FaultId, Inst, Kernel, Label, LocationId, Op, Query, Scalar, Value, walk};

/// What differs between targets.
pub trait Backend<'c> {
    /// The `u64` for a `ProgramId` or a `ProgramCount`.
    fn grid(&mut self, cx: &mut Program<'_, 'c>, query: Query) -> Val<'c>;

    /// Lowers a `Fused`, `Permute`, `Reduce`, `Load`, `Store`, `Atomic`, `Fence`, `Wait`, `Spin`, `Clock` or `Barrier`.
    fn instruction(&mut self, cx: &mut Program<'_, 'c>, inst: &Inst);

    /// Whether the rank has recorded a fault, counting those of every lane so far. All lanes get the same answer.
    fn has_faulted(&mut self, cx: &Program<'_, 'c>) -> Val<'c>;

    /// The address of a `bool` of each thread's own, which starts as false.
    fn flag(&mut self, cx: &Program<'_, 'c>) -> Val<'c>;

    /// Before a jump, sets each tile to its source (a tile or a scalar), all at once. The pairs are
    /// `(tile, source)`. The registers given back reach [`Backend::receive`] through phis.
    fn send(&mut self, cx: &mut Program<'_, 'c>, moves: &[(Value, Value)]) -> Vec<Val<'c>>;

    /// After a jump, defines `tiles` from what [`Backend::send`] gave.
    fn receive(&mut self, cx: &mut Program<'_, 'c>, tiles: &[Value], registers: Vec<Val<'c>>);
}

/// The state of lowering one program.
pub struct Program<'a, 'c> {
    pub e: &'a Emitter<'c>,
    pub kernel: &'a Kernel,
    /// The address of the [`Environment`].
    pub env: Val<'c>,
    fingerprint: u64,
    lines: Lines,
    exit: BasicBlock<'c>,
    /// The address of a flag that each failed scalar `Report` sets, if a `LeaveIfFaulted` reads it.
    scalar_fault: Option<Val<'c>>,
    has_lane_reports: bool,
    scalars: Vec<Option<Val<'c>>>,
    destinations: HashMap<(Label, Edge), (&'a [Value], Join<'c>)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Edge {
    Break,
    Continue,
}

impl<'a, 'c> Program<'a, 'c> {
    /// Call it inside the entry function, then [`Program::define`] the parameters and [`Program::run`].
    pub fn new(e: &'a Emitter<'c>, kernel: &'a Kernel, fingerprint: u64, env: Val<'c>) -> Self {
        let scalars = vec![None; kernel.values.len()];
        let exit = e.block("exit");
        let lines = exit.get_parent().map(|function| Lines::new(e, function, kernel)).unwrap_or_default();
        lines.set(e, LocationId(0));
        let has_lane_reports = contains(kernel, |op| matches!(op, Op::Report { lanes: Some(_), .. }));
        let destinations = HashMap::new();
        Self {
            e,
            kernel,
            env,
            fingerprint,
            lines,
            exit,
            scalar_fault: None,
            has_lane_reports,
            scalars,
            destinations,
        }
    }

    /// Lowers the kernel's body, and carries on where every way out of it leads.
    pub fn run(&mut self, backend: &mut impl Backend<'c>) {
        if contains(self.kernel, |op| *op == Op::LeaveIfFaulted) {
            self.scalar_fault = Some(backend.flag(self));
        }
        self.block(backend, &self.kernel.body);
        self.e.enter(self.exit);
        self.locate(LocationId(0));
    }

    /// The element type of `value`.
    pub fn scalar_of(&self, value: Value) -> Scalar {
        self.kernel.type_of(value).scalar
    }

    pub fn is_tile(&self, value: Value) -> bool {
        self.kernel.type_of(value).shape.is_some()
    }

    /// The register or constant for a scalar.
    pub fn scalar(&self, value: Value) -> Val<'c> {
        self.known(value).unwrap_or_else(|| {
            self.e.unexpected(
                format!("{value:?}, which is no scalar in scope"),
                self.e.ty(self.scalar_of(value)),
            )
        })
    }

    /// As [`Program::scalar`], or `None` if its instruction has not been lowered yet.
    pub fn known(&self, value: Value) -> Option<Val<'c>> {
        self.scalars[value.index()].or_else(|| Some(self.e.constant(self.kernel.constant_of(value)?)))
    }

    pub fn define(&mut self, value: Value, register: Val<'c>) {
        self.scalars[value.index()] = Some(register);
    }

    /// Attributes the instructions that follow to a line of the kernel.
    pub fn locate(&self, location: LocationId) {
        self.lines.set(self.e, location);
    }

    /// The [`Peer`] of `rank`. A rank out of range gives some other's.
    fn peer(&self, rank: Val<'c>) -> Val<'c> {
        let e = self.e;
        let start = e.mul(e.and(e.resize(rank, 64), MAX_WORLD_SIZE as u64 - 1), size_of::<Peer>() as u64);
        let word = e.field(e.offset(self.env, e.int(8), start), offset_of!(Environment, peers));
        e.load_invariant(e.int(64), word, 8)
    }

    /// Lowers `inst` if it is pure and needs no lane numbers. `operand` gives each operand as a scalar or a
    /// vector, and the result is a scalar if they all are.
    pub fn pure(&self, inst: &Inst, mut operand: impl FnMut(Value) -> Val<'c>) -> Option<Val<'c>> {
        let (e, to) = (self.e, self.scalar_of(*inst.results.first()?));
        Some(match inst.op {
            Op::Unary(op, x) => e.unary(op, to, operand(x)),
            Op::Binary(op, x, y) => e.binary(op, to, operand(x), operand(y)),
            Op::Compare(comparison, x, y) => e.compare(comparison, self.scalar_of(x), operand(x), operand(y)),
            Op::Fma(x, y, z) => e.fma(to, [x, y, z].map(operand)),
            Op::Cast(x) => e.cast(self.scalar_of(x), to, operand(x)),
            Op::Bitcast(x) => e.reinterpret(operand(x), e.ty(to)),
            Op::Select { condition, then, otherwise } => {
                e.select(operand(condition), operand(then), operand(otherwise))
            }
            Op::Query(Query::Rank) => self.environment(offset_of!(Environment, rank)),
            Op::Query(Query::WorldSize) => self.environment(offset_of!(Environment, world_size)),
            Op::Ring => e.load_invariant(e.ty(to), e.field(self.env, offset_of!(Environment, ring)), 8),
            Op::RingCounters => e.field(self.env, offset_of!(Environment, ring_counters)),
            Op::Reach(rank) => e.mul(e.and(self.peer(operand(rank)), Peer::IS_HERE), MAX_WORLD_SIZE as u64),
            // Ranks that run on the host share its memory.
            Op::LacksAtomics(_) if e.target.cpu_level().is_some() => e.bool(false),
            Op::LacksAtomics(rank) => e.ne(e.and(self.peer(operand(rank)), Peer::LACKS_ATOMICS), 0),
            Op::Translate { address, rank } => {
                let distance = e.and(self.peer(operand(rank)), !Peer::FLAGS);
                e.offset(operand(address), e.int(8), distance)
            }
            Op::Offset { address, element, index } => {
                let index = e.cast(self.scalar_of(index), Scalar::U64, operand(index));
                e.offset(operand(address), e.stored_ty(element), index)
            }
            Op::Disjoint(ranges) => {
                let [(a, a_bytes), (b, b_bytes)] =
                    ranges.map(|(start, bytes)| (e.address(operand(start)), operand(bytes)));
                let neither_starts_inside = e.and(e.uge(e.sub(b, a), a_bytes), e.uge(e.sub(a, b), b_bytes));
                e.or(neither_starts_inside, e.or(e.eq(a_bytes, 0), e.eq(b_bytes, 0)))
            }
            _ => return None,
        })
    }

    /// The `u64` field of the [`Environment`] that is `offset` bytes in.
    pub fn environment(&self, offset: usize) -> Val<'c> {
        self.e.load_invariant(self.e.int(64), self.e.field(self.env, offset), 8)
    }

    /// The address of the field of the [`Status`] that is `offset` bytes in.
    pub fn status(&self, offset: usize) -> Val<'c> {
        self.e.field(status_address(self.e, self.env), offset)
    }

    /// Records a fault, unless one came before. Any number of threads may do so at once.
    pub fn record_fault(&self, site: FaultId, [first, second]: [Val<'c>; 2]) {
        let e = self.e;
        // On a GPU, a call reserves registers and a stack even if it is never made.
        let is_cpu = e.target.cpu_level().is_some();
        let attributes: &[_] = if is_cpu { &["cold", "noinline"] } else { &["alwaysinline"] };
        let args = [self.env, e.u32(site.0 + 1), first, second];
        e.call_helper("iris_record_fault", attributes, None, args, |[env, number, first, second]| {
            let claim = e.field(env, offset_of!(Environment, fault_claim));
            let earlier = e.compare_exchange(claim, e.u32(0), e.u32(1), AtomicOrdering::Monotonic);
            e.if_then(e.eq(earlier, 0), || {
                let (status, details) = (status_address(e, env), offset_of!(Status, details));
                let kernel = (offset_of!(Status, kernel), e.u64(self.fingerprint));
                for (offset, word) in [kernel, (details, first), (details + size_of::<u64>(), second)] {
                    e.store_atomic(e.field(status, offset), word, 8, AtomicOrdering::Monotonic);
                }
                e.store_atomic(
                    e.field(status, offset_of!(Status, fault)),
                    number,
                    4,
                    AtomicOrdering::Release,
                );
            });
            None
        });
    }

    /// If `condition` holds, which is rare, runs `last` and ends the program.
    pub fn leave_if(&self, condition: Val<'c>, last: impl FnOnce()) {
        let (e, leave, stay) = (self.e, self.e.block("leave"), self.e.block("stay"));
        e.branch(e.unlikely(condition), leave, stay);
        e.enter(leave);
        last();
        e.jump(self.exit);
        e.enter(stay);
    }

    /// Lowers a scalar `Report`.
    pub fn report(&self, failed: Value, fault: Fault) {
        self.e.if_then(self.e.unlikely(self.scalar(failed)), || {
            self.record_scalar_fault(fault);
            if let Some(flag) = self.scalar_fault {
                self.e.store(flag, self.e.bool(true), 1);
            }
        });
    }

    fn record_scalar_fault(&self, Fault { site, details }: Fault) {
        self.record_fault(site, details.map(|detail| self.scalar(detail)));
    }

    fn block(&mut self, backend: &mut impl Backend<'c>, block: &'a Block) {
        for inst in block {
            self.locate(inst.location);
            let e = self.e;
            match &inst.op {
                Op::Scope { label, body } => {
                    self.open(*label, Edge::Break, &inst.results);
                    self.block(backend, body);
                }
                Op::If { label, condition, then, otherwise } => {
                    self.open(*label, Edge::Break, &inst.results);
                    let arms = [(e.block("if"), then), (e.block("else"), otherwise)];
                    e.branch(self.scalar(*condition), arms[0].0, arms[1].0);
                    for (start, body) in arms {
                        e.enter(start);
                        self.block(backend, body);
                    }
                }
                Op::Loop { label, params, inits, body } => {
                    self.open(*label, Edge::Break, &inst.results);
                    self.open(*label, Edge::Continue, params);
                    self.jump(backend, *label, Edge::Continue, inits);
                    self.land(backend, *label, Edge::Continue);
                    self.block(backend, body);
                }
                Op::Break { label, values } => self.jump(backend, *label, Edge::Break, values),
                Op::Continue { label, values } => self.jump(backend, *label, Edge::Continue, values),
                Op::Return => e.jump(self.exit),
                _ => self.straight(backend, inst),
            }
            if let Op::Scope { label, .. } | Op::If { label, .. } | Op::Loop { label, .. } = inst.op {
                self.locate(inst.location);
                if !self.land(backend, label, Edge::Break) {
                    return;
                }
            }
        }
    }

    /// Lowers an instruction that is not control flow.
    fn straight(&mut self, backend: &mut impl Backend<'c>, inst: &Inst) {
        match inst.op {
            Op::Query(query @ (Query::ProgramId(_) | Query::ProgramCount(_))) => {
                let answer = backend.grid(self, query);
                self.define(inst.results[0], answer);
            }
            Op::Check { failed, fault } => {
                self.leave_if(self.scalar(failed), || self.record_scalar_fault(fault))
            }
            Op::Report { failed, lanes: None, fault } => self.report(failed, fault),
            Op::LeaveIfFaulted if self.has_lane_reports => self.leave_if(backend.has_faulted(self), || {}),
            Op::LeaveIfFaulted => {
                self.scalar_fault.inspect(|&flag| self.leave_if(self.e.load(self.e.int(1), flag, 1), || {}));
            }
            _ => match self.pure(inst, |operand| self.scalar(operand)) {
                Some(result) => self.define(inst.results[0], result),
                None => backend.instruction(self, inst),
            },
        }
    }

    fn open(&mut self, label: Label, edge: Edge, defines: &'a [Value]) {
        let name = if edge == Edge::Break { "end" } else { "round" };
        self.destinations.insert((label, edge), (defines, Join::new(self.e, name)));
    }

    fn jump(&mut self, backend: &mut impl Backend<'c>, label: Label, edge: Edge, values: &[Value]) {
        let Some(&(defines, _)) = self.destinations.get(&(label, edge)) else {
            return self.e.reject(format!("a jump to {label:?} from outside it"));
        };
        let pairs = defines.iter().copied().zip(values.iter().copied());
        let (tiles, scalars): (Vec<_>, Vec<_>) = pairs.partition(|&(defined, _)| self.is_tile(defined));
        let mut registers: Vec<_> = scalars.iter().map(|&(_, source)| self.scalar(source)).collect();
        registers.extend(backend.send(self, &tiles));
        self.destinations.entry((label, edge)).and_modify(|(_, join)| join.arrive(self.e, &registers));
    }

    /// Carries on where the jumps of one kind to `label` lead. False if there is none.
    fn land(&mut self, backend: &mut impl Backend<'c>, label: Label, edge: Edge) -> bool {
        let (defines, join) = &self.destinations[&(label, edge)];
        let Some(mut registers) = join.enter(self.e) else { return false };
        let (tiles, scalars): (Vec<_>, Vec<_>) = defines.iter().partition(|&&defined| self.is_tile(defined));
        let tile_registers = registers.split_off(scalars.len().min(registers.len()));
        scalars.into_iter().zip(registers).for_each(|(value, register)| self.define(value, register));
        backend.receive(self, &tiles, tile_registers);
        true
    }
}

fn status_address<'c>(e: &Emitter<'c>, env: Val<'c>) -> Val<'c> {
    e.load_invariant(e.ty(Scalar::Ptr), e.field(env, offset_of!(Environment, status)), 8)
}

fn contains(kernel: &Kernel, is_wanted: impl Fn(&Op) -> bool) -> bool {
    let mut found = false;
    walk(&kernel.body, &mut |inst| found |= is_wanted(&inst.op));
    found
}

//! Walks a kernel's body. Lowers its control flow and its scalar checks, and hands the rest to a [`Backend`].

use std::collections::HashMap;

use super::flow::Join;
use super::memory::Variable;
use super::{Emitter, Program, Val, reject};
use crate::ir::{Block, Fault, Inst, Label, LocationId, Op, Query, Value};

/// The part of the lowering that differs between CPUs and GPUs.
pub trait Backend<'c> {
    /// The program's position and the grid's size along `axis`, as `u64`s.
    fn program_id(&self, axis: u8) -> Val<'c>;
    fn program_count(&self, axis: u8) -> Val<'c>;

    /// Lowers an instruction that works on tiles, accesses memory or synchronises. Returns its result if that is a
    /// scalar.
    fn instruction(&mut self, inst: &Inst) -> Option<Val<'c>>;

    /// Whether the rank has recorded a fault, counting those of every lane so far. All lanes get the same answer.
    fn has_faulted(&self) -> Val<'c>;

    /// Comes before each instruction, control flow included.
    fn before(&mut self, _inst: &Inst) {}

    /// Comes after the results of an instruction, or the parameters of a loop, have been defined.
    fn defined(&mut self, _values: &[Value]) {}

    /// Ends the `Pipeline` that [`Backend::instruction`] was given before its body. `is_reached` is false if no path
    /// leads here.
    fn leave_pipeline(&mut self, _is_reached: bool) {}

    /// Before a jump, assigns all the `(tile, source)` pairs in parallel. A source is a tile or a scalar. The registers
    /// that it returns reach [`Backend::receive`] through phis.
    fn send(&mut self, moves: &[(Value, Value)]) -> Vec<Val<'c>>;

    /// After a jump, defines `tiles` from the registers that [`Backend::send`] returned.
    fn receive(&mut self, _tiles: &[Value], _registers: Vec<Val<'c>>) {}
}

/// Lowers the kernel's body, and continues in the program's exit block. `new_flag` makes a variable that starts as
/// false.
pub fn lower_body<'c>(
    cx: &Program<'_, 'c>,
    backend: &mut dyn Backend<'c>,
    new_flag: fn(&Emitter<'c>) -> Variable<'c>,
) {
    let scalar_fault = cx.kernel.contains(|op| *op == Op::LeaveIfFaulted).then(|| new_flag(cx.e));
    let has_lane_reports = cx.kernel.contains(|op| matches!(op, Op::Report { lanes: Some(_), .. }));
    Walker { cx, backend, scalar_fault, has_lane_reports, targets: HashMap::new() }.block(&cx.kernel.body);
    cx.e.enter(cx.exit);
    cx.locate(LocationId(0));
}

/// Lowers a block that has no terminator and reports no fault, and that no jump leaves.
pub fn lower_block<'c>(cx: &Program<'_, 'c>, backend: &mut dyn Backend<'c>, block: &Block) {
    Walker { cx, backend, scalar_fault: None, has_lane_reports: false, targets: HashMap::new() }.block(block);
}

struct Walker<'a, 'c> {
    cx: &'a Program<'a, 'c>,
    backend: &'a mut dyn Backend<'c>,
    /// Each scalar `Report` that fails sets it. `None` if no `LeaveIfFaulted` would read it.
    scalar_fault: Option<Variable<'c>>,
    has_lane_reports: bool,
    /// The block that each kind of jump to each label leads to, and the values that such a jump defines.
    targets: HashMap<(Label, Edge), (&'a [Value], Join<'c>)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Edge {
    Break,
    Continue,
}

impl<'a, 'c> Walker<'a, 'c> {
    fn block(&mut self, block: &'a Block) {
        let (cx, e) = (self.cx, self.cx.e);
        for inst in block {
            cx.locate(inst.location);
            self.backend.before(inst);
            if let Some(label) = inst.op.label() {
                self.targets.insert((label, Edge::Break), (&inst.results, Join::new(e, "end")));
            }
            match &inst.op {
                Op::Scope { body, .. } => self.block(body),
                Op::Pipeline { body, .. } => {
                    self.backend.instruction(inst);
                    self.block(body);
                }
                Op::If { condition, then, otherwise, .. } => {
                    let arms = [(e.block("if"), then), (e.block("else"), otherwise)];
                    e.branch(cx.scalar(*condition), arms[0].0, arms[1].0);
                    for (start, body) in arms {
                        e.enter(start);
                        self.block(body);
                    }
                }
                Op::Loop { label, params, inits, body } => {
                    self.targets.insert((*label, Edge::Continue), (params, Join::new(e, "round")));
                    self.jump(*label, Edge::Continue, inits);
                    self.land(*label, Edge::Continue);
                    self.block(body);
                }
                Op::Break { label, values } => self.jump(*label, Edge::Break, values),
                Op::Continue { label, values } => self.jump(*label, Edge::Continue, values),
                Op::Return => e.jump(cx.way_out.get()),
                _ => self.instruction(inst),
            }
            if let Some(label) = inst.op.label() {
                cx.locate(inst.location);
                let is_reached = self.land(label, Edge::Break);
                if let Op::Pipeline { .. } = inst.op {
                    self.backend.leave_pipeline(is_reached);
                }
                if !is_reached {
                    return;
                }
            }
        }
    }

    /// Lowers an instruction that is not control flow.
    fn instruction(&mut self, inst: &Inst) {
        let (cx, e) = (self.cx, self.cx.e);
        let record = |Fault { site, details }| cx.record_fault(site, details.map(|detail| cx.scalar(detail)));
        match inst.op {
            Op::Query(Query::ProgramId(axis)) => cx.define(inst.results[0], self.backend.program_id(axis)),
            Op::Query(Query::ProgramCount(axis)) => {
                cx.define(inst.results[0], self.backend.program_count(axis))
            }
            Op::Check { failed, fault } => cx.exit_if(cx.scalar(failed), || record(fault)),
            Op::Report { failed, lanes: None, fault } => e.if_then(e.unlikely(cx.scalar(failed)), || {
                record(fault);
                self.scalar_fault.inspect(|flag| flag.set(e, e.bool(true)));
            }),
            Op::LeaveIfFaulted => match self.scalar_fault {
                Some(flag) if !self.has_lane_reports => cx.exit_if(flag.get(e), || {}),
                _ => cx.exit_if(self.backend.has_faulted(), || {}),
            },
            _ => {
                let pure = cx.pure(inst, |operand| cx.scalar(operand));
                let register = pure.or_else(|| self.backend.instruction(inst));
                inst.results.iter().zip(register).for_each(|(&result, register)| cx.define(result, register));
            }
        }
        self.backend.defined(&inst.results);
    }

    fn jump(&mut self, label: Label, edge: Edge, values: &[Value]) {
        let (cx, target) = (self.cx, self.targets.get_mut(&(label, edge)));
        let (defines, join) =
            target.unwrap_or_else(|| reject(format!("a jump to {label:?} from outside it")));
        let pairs = defines.iter().copied().zip(values.iter().copied());
        let (tiles, scalars): (Vec<_>, Vec<_>) = pairs.partition(|&(defined, _)| cx.is_tile(defined));
        let mut registers: Vec<_> = scalars.iter().map(|&(_, source)| cx.scalar(source)).collect();
        registers.extend(self.backend.send(&tiles));
        join.arrive(cx.e, &registers);
    }

    /// Continues where the jumps of one kind to `label` lead. Returns false if there is no such jump.
    fn land(&mut self, label: Label, edge: Edge) -> bool {
        let (cx, (defines, join)) = (self.cx, &self.targets[&(label, edge)]);
        let Some(mut registers) = join.try_enter(cx.e) else { return false };
        let (tiles, scalars): (Vec<_>, Vec<_>) = defines.iter().partition(|&&defined| cx.is_tile(defined));
        let tile_registers = registers.split_off(scalars.len());
        scalars.into_iter().zip(registers).for_each(|(value, register)| cx.define(value, register));
        self.backend.receive(&tiles, tile_registers);
        self.backend.defined(defines);
        true
    }
}

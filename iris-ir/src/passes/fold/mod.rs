//! Constant folding and common subexpression elimination (CSE).
//!
//! Both passes copy the kernel in one walk, so each instruction sees the simplified form of those before it. They
//! leave unused instructions for [`dce`](super::dce) to remove.

mod control;
mod evaluate;
mod facts;
mod identities;
mod simplifier;

use std::collections::HashMap;

use super::Multiples;
use crate::ir::{BinaryOp, Builder, Constant, Fault, FaultId, Inst, Kernel, Label, Live, Op, Type, Value};
use control::{Branches, LoopParams};
pub(super) use simplifier::Simplifier;

/// Folds constants, applies identities, and removes branches and checks whose outcome is known.
pub(super) fn fold(kernel: &Kernel) -> Kernel {
    Folder::run(kernel, false)
}

/// Folds, and also reuses each pure operation that dominates an equal one. Repeated checks and reports are dropped.
pub(super) fn cse(kernel: &Kernel) -> Kernel {
    Folder::run(kernel, true)
}

struct Folder<'a> {
    source: &'a Kernel,
    /// Whether the source can record a fault and keep running.
    has_reports: bool,
    /// `None` for a kernel with no facts, where little is known to be a multiple of anything.
    multiples: Option<Multiples>,
    out: Simplifier,
    /// For each value of the source, its replacement in the copy.
    copies: Vec<Value>,
    branches: HashMap<Label, Branches>,
    loops: HashMap<Label, LoopParams>,
}

impl<'a> Folder<'a> {
    fn run(source: &'a Kernel, does_cse: bool) -> Kernel {
        let (builder, _) = Builder::reopen(Kernel {
            name: source.name.clone(),
            specialization: source.specialization.clone(),
            facts: source.facts.clone(),
            bounds: source.bounds,
            locations: source.locations.clone(),
            faults: source.faults.clone(),
            labels: source.labels,
            ..Kernel::default()
        });
        let mut folder = Folder {
            source,
            has_reports: source.contains(|op| op.effects().faults && !op.effects().exits),
            multiples: (!source.facts.is_empty()).then(|| Multiples::new(source)),
            out: Simplifier::new(builder, does_cse),
            copies: vec![Value(u32::MAX); source.values.len()],
            branches: HashMap::new(),
            loops: HashMap::new(),
        };
        folder.out.builder.kernel.params = source.params.iter().map(|&param| folder.fresh(param)).collect();
        folder.block(&source.body);
        folder.out.builder.finish()
    }

    /// Appends the folded `block`, without any unreachable instructions at its end.
    fn block(&mut self, block: &[Inst]) {
        for inst in block {
            self.out.builder.location = inst.location;
            match &inst.op {
                Op::Scope { label, body } => self.fold_scope(inst, *label, body),
                Op::If { label, condition, then, otherwise } => {
                    self.fold_if(inst, *label, *condition, [then, otherwise])
                }
                Op::Loop { label, params, inits, body } => self.fold_loop(inst, *label, params, inits, body),
                Op::Pipeline { label, lead, slots, producer, body } => {
                    self.fold_pipeline(inst, *label, *lead, slots, [producer, body])
                }
                Op::Break { label, values } => self.fold_break(*label, values),
                Op::Continue { label, values } => self.fold_continue(*label, values),
                _ => self.flat(inst),
            }
            if self.out.builder.is_terminated() {
                return;
            }
        }
    }

    /// Folds an instruction that is not control flow.
    fn flat(&mut self, inst: &Inst) {
        let mut op = inst.op.clone();
        op.for_each_operand_mut(|operand| *operand = self.copy_of(*operand));
        match op {
            Op::Check { failed, fault } => self.check(failed, fault),
            Op::Report { failed, lanes, fault } => {
                let failed = self.out.resolve(failed);
                // Only the first fault is kept, so the site and the details of a later one do not matter.
                let anywhere = Fault { site: FaultId(0), details: [failed; 2] };
                let never_fails = self.out.is(failed, 0) || lanes.is_some_and(|(_, live)| self.is_dead(live));
                if !never_fails && !self.out.is_repeated(Op::Report { failed, lanes, fault: anywhere }) {
                    self.out.builder.effect(Op::Report { failed, lanes, fault });
                }
            }
            Op::LeaveIfFaulted if !self.has_reports => {}
            Op::Store { access, .. } if access.lanes.is_some_and(|lanes| self.is_dead(lanes.live)) => {}
            Op::Binary(..) if self.is_known_remainder(&inst.op) => {
                let zero =
                    self.out.builder.constant(Constant::new(self.source.type_of(inst.results[0]).scalar, 0));
                self.replace(inst.results[0], zero);
            }
            op if op.is_pure() => {
                let copy = self.out.pure(op, self.source.type_of(inst.results[0]));
                self.replace(inst.results[0], copy);
            }
            op => {
                let results = inst.results.iter().map(|&result| self.fresh(result)).collect();
                self.out.builder.push(op, results);
            }
        }
    }

    fn check(&mut self, failed: Value, fault: Fault) {
        let failed = self.out.resolve(failed);
        if self.out.is(failed, 0) {
            return;
        }
        self.out.builder.effect(Op::Check { failed, fault });
        self.out.assume(failed, false);
        if self.out.is(failed, 1) {
            self.out.builder.effect(Op::Return);
        }
    }

    /// Whether the source's `op` takes only low bits that are known to be zero, as a test of alignment does.
    fn is_known_remainder(&self, op: &Op) -> bool {
        let (Some(multiples), &Op::Binary(op, a, b)) = (&self.multiples, op) else { return false };
        let divisor = u128::from(multiples.of(a));
        match (op, self.source.constant_of(b)) {
            _ if divisor == 1 => false,
            (BinaryOp::And, Some(mask)) => mask.bits < divisor,
            (BinaryOp::Rem, Some(modulus)) => modulus.bits.is_power_of_two() && modulus.bits <= divisor,
            _ => false,
        }
    }

    /// Whether no lane is live.
    fn is_dead(&self, live: Live) -> bool {
        [live.rows, live.cols, live.mask].into_iter().any(|value| self.out.is(value, 0))
    }

    fn copy_of(&mut self, original: Value) -> Value {
        match self.source.constant_of(original) {
            Some(constant) => self.out.builder.constant(constant),
            None => self.copies[original.index()],
        }
    }

    /// Replaces `original` with a new value, which the caller must define.
    fn fresh(&mut self, original: Value) -> Value {
        self.fresh_as(original, self.source.type_of(original))
    }

    fn fresh_as(&mut self, original: Value, ty: Type) -> Value {
        let copy = self.out.builder.kernel.new_value(ty);
        self.replace(original, copy);
        copy
    }

    fn replace(&mut self, original: Value, copy: Value) {
        self.copies[original.index()] = copy;
        if let Some(name) = &self.source.values[original.index()].name {
            self.out.builder.name(copy, name);
        }
    }
}

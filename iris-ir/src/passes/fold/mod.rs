//! Folds constants, applies identities, settles branches and checks, and, if asked, shares repeated work.
//!
//! It copies the kernel in one walk, so each step sees the results of those before it. What it leaves unused is
//! for [`dce`](super::dce) to remove.

mod control;
mod evaluate;
mod identities;
mod simplifier;

use std::collections::HashMap;

use crate::ir::{Builder, Fault, FaultId, Inst, Kernel, Label, Live, Op, Type, Value, walk};
use control::{Branches, LoopParams};
pub(super) use simplifier::Values;

/// Folds each operation on its own.
pub(super) fn fold(kernel: &Kernel) -> Kernel {
    Folder::run(kernel, false)
}

/// Also reuses pure operations that every path has done, and drops the checks and reports that then repeat.
pub(super) fn share(kernel: &Kernel) -> Kernel {
    Folder::run(kernel, true)
}

struct Folder<'a> {
    source: &'a Kernel,
    /// Whether the source has a fault that lets the program carry on.
    has_reports: bool,
    values: Values,
    /// What each value of the source has become.
    copies: Vec<Value>,
    branches: HashMap<Label, Branches>,
    loops: HashMap<Label, LoopParams>,
}

impl<'a> Folder<'a> {
    fn run(source: &'a Kernel, shares: bool) -> Kernel {
        let (builder, _) = Builder::reopen(Kernel {
            name: source.name.clone(),
            specialization: source.specialization.clone(),
            params: Vec::new(),
            body: Vec::new(),
            values: Vec::new(),
            locations: source.locations.clone(),
            faults: source.faults.clone(),
            labels: source.labels,
        });
        let mut has_reports = false;
        walk(&source.body, &mut |inst| has_reports |= matches!(inst.op, Op::Report { .. }));
        let mut folder = Folder {
            source,
            has_reports,
            values: Values::new(builder, shares),
            copies: vec![Value(u32::MAX); source.values.len()],
            branches: HashMap::new(),
            loops: HashMap::new(),
        };
        folder.values.builder.kernel.params =
            source.params.iter().map(|&param| folder.fresh(param)).collect();
        folder.block(&source.body);
        folder.values.builder.finish()
    }

    /// Appends `block`, up to the first point that nothing reaches.
    fn block(&mut self, block: &[Inst]) {
        for inst in block {
            self.values.builder.location = inst.location;
            match &inst.op {
                Op::Scope { label, body } => self.scope(inst, *label, body),
                Op::If { label, condition, then, otherwise } => {
                    self.branch(inst, *label, *condition, [then, otherwise])
                }
                Op::Loop { label, params, inits, body } => self.repeat(inst, *label, params, inits, body),
                Op::Break { label, values } => self.leave(*label, values),
                Op::Continue { label, values } => self.next_round(*label, values),
                _ => self.flat(inst),
            }
            if self.values.builder.is_terminated() {
                return;
            }
        }
    }

    fn flat(&mut self, inst: &Inst) {
        let mut op = inst.op.clone();
        op.for_each_operand_mut(|operand| *operand = self.copy_of(*operand));
        match op {
            Op::Check { failed, fault } => self.check(failed, fault),
            Op::Report { failed, lanes, fault } => {
                let failed = self.values.settled(failed);
                // Only the first fault is kept, so the site and the details of a later one do not matter.
                let anywhere = Fault { site: FaultId(0), details: [failed; 2] };
                let is_moot = self.values.is(failed, 0) || lanes.is_some_and(|(_, live)| self.is_dead(live));
                if !is_moot && !self.values.is_repeated(Op::Report { failed, lanes, fault: anywhere }) {
                    self.values.builder.effect(Op::Report { failed, lanes, fault });
                }
            }
            Op::LeaveIfFaulted if !self.has_reports => {}
            Op::Store { access, .. } if access.lanes.is_some_and(|lanes| self.is_dead(lanes.live)) => {}
            op if op.is_pure() => {
                let copy = self.values.pure(op, self.source.type_of(inst.results[0]));
                self.replace(inst.results[0], copy);
            }
            op => {
                let results = inst.results.iter().map(|&result| self.fresh(result)).collect();
                self.values.builder.push(op, results);
            }
        }
    }

    fn check(&mut self, failed: Value, fault: Fault) {
        let failed = self.values.settled(failed);
        if self.values.is(failed, 0) {
            return;
        }
        self.values.builder.effect(Op::Check { failed, fault });
        self.values.assume(failed, false);
        if self.values.is(failed, 1) {
            self.values.builder.effect(Op::Return);
        }
    }

    fn is_dead(&self, live: Live) -> bool {
        [live.rows, live.cols, live.mask].into_iter().any(|value| self.values.is(value, 0))
    }

    fn copy_of(&mut self, original: Value) -> Value {
        match self.source.constant_of(original) {
            Some(constant) => self.values.builder.constant(constant),
            None => self.copies[original.index()],
        }
    }

    fn fresh(&mut self, original: Value) -> Value {
        self.fresh_as(original, self.source.type_of(original))
    }

    fn fresh_as(&mut self, original: Value, ty: Type) -> Value {
        let copy = self.values.builder.kernel.new_value(ty);
        self.replace(original, copy);
        copy
    }

    fn replace(&mut self, original: Value, copy: Value) {
        self.copies[original.index()] = copy;
        if let Some(name) = &self.source.values[original.index()].name {
            self.values.builder.name(copy, name);
        }
    }
}

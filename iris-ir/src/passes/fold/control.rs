//! Folds scopes, branches and loops.
//!
//! The front end passes every mutable variable through every construct, so most results and parameters are redundant.
//! A result that is the same outer value at every `Break` becomes that value. Loop parameters are optimistically
//! assumed to keep their initial values. If a `Continue` disproves that, the body is folded again.

use super::Folder;
use crate::ir::{Block, Cost, Inst, Label, Op, Slot, Type, Value};

/// How often one loop is folded again before all its parameters are assumed to vary. The limit keeps the pass linear.
const MAX_RETRIES: u32 = 12;
/// The most operations in an arm of an `If` that is converted to a `Select`.
const MAX_SPECULATED: usize = 4;

/// The branches to one label in the copy: the values that each `Break` passes, and the number of `Continue`s.
#[derive(Clone, Default)]
pub(super) struct Branches {
    breaks: Vec<Vec<Value>>,
    continues: usize,
}

/// What is known about a loop's parameters. It is kept when an enclosing loop is folded again.
pub(super) struct LoopParams {
    inits: Vec<Value>,
    /// Which parameters the current attempt keeps as parameters.
    kept: Vec<bool>,
    /// Which parameters a `Continue` has been seen to change.
    varying: Vec<bool>,
    retries: u32,
}

impl Folder<'_> {
    pub(super) fn fold_scope(&mut self, inst: &Inst, label: Label, body: &[Inst]) {
        let (first_inner, mark) = (self.next_value(), self.out.mark());
        let body = self.nested(body);
        let breaks = self.branches.remove(&label).unwrap_or_default().breaks;
        if is_straight(&body, label, &breaks) {
            return self.splice(inst, label, body);
        }
        self.out.forget(mark);
        self.construct(inst, Op::Scope { label, body }, &breaks, first_inner);
    }

    pub(super) fn fold_pipeline(
        &mut self,
        inst: &Inst,
        label: Label,
        lead: u32,
        slots: &[Slot],
        blocks: [&Block; 2],
    ) {
        let (first_inner, mark) = (self.next_value(), self.out.mark());
        let [producer, body] = blocks.map(|block| {
            let block = self.nested(block);
            self.out.forget(mark);
            block
        });
        let breaks = self.branches.remove(&label).unwrap_or_default().breaks;
        self.construct(
            inst,
            Op::Pipeline { label, lead, slots: slots.to_vec(), producer, body },
            &breaks,
            first_inner,
        );
    }

    pub(super) fn fold_if(&mut self, inst: &Inst, label: Label, condition: Value, arms: [&Block; 2]) {
        let condition = self.copy_of(condition);
        let condition = self.out.resolve(condition);
        if let Some(known) = self.out.constant_of(condition) {
            return self.fold_scope(inst, label, arms[usize::from(known.bits == 0)]);
        }
        let (first_inner, mark) = (self.next_value(), self.out.mark());
        let mut arms = [(arms[0], true), (arms[1], false)].map(|(arm, holds)| {
            self.out.assume(condition, holds);
            let arm = self.nested(arm);
            self.out.forget(mark);
            arm
        });
        let breaks = self.branches.remove(&label).unwrap_or_default().breaks;
        self.out.builder.location = inst.location;

        if let (Some(open), 1) = (arms.iter().position(|arm| ends_at(arm, label)), breaks.len()) {
            // Only one arm falls through, so its code can move after the `If`, where later code can reuse its values.
            let leave = Inst { op: Op::Break { label, values: Vec::new() }, results: Vec::new(), ..*inst };
            let rest = std::mem::replace(&mut arms[open], vec![leave]);
            let [then, otherwise] = arms;
            self.out.builder.effect(Op::If { label, condition, then, otherwise });
            self.out.assume(condition, open == 0);
            self.splice(inst, label, rest);
        } else if arms.iter().all(|arm| self.is_cheap(arm, label)) && self.are_selectable(&breaks) {
            for mut arm in arms {
                arm.pop();
                self.out.builder.kernel.body.extend(arm);
            }
            for (index, &result) in inst.results.iter().enumerate() {
                let select = Op::Select { condition, then: breaks[0][index], otherwise: breaks[1][index] };
                let copy = self.out.pure(select, self.source.type_of(result));
                self.replace(result, copy);
            }
        } else {
            let [then, otherwise] = arms;
            self.construct(inst, Op::If { label, condition, then, otherwise }, &breaks, first_inner);
        }
    }

    pub(super) fn fold_loop(
        &mut self,
        inst: &Inst,
        label: Label,
        params: &[Value],
        inits: &[Value],
        body: &[Inst],
    ) {
        let inits: Vec<_> = inits.iter().map(|&init| self.copy_of(init)).collect();
        let (first_inner, mark) = (self.next_value(), self.out.mark());
        let (mut varying, mut retries) = match self.loops.remove(&label) {
            Some(known) => (known.varying, known.retries),
            None => (vec![false; params.len()], 0),
        };
        let (params, inits, body, branches) = loop {
            let (mut kept_params, mut kept_inits) = (Vec::new(), Vec::new());
            for ((&param, &init), &varies) in params.iter().zip(&inits).zip(&varying) {
                if varies {
                    kept_params.push(self.fresh(param));
                    kept_inits.push(init);
                } else {
                    self.replace(param, init);
                }
            }
            self.loops
                .insert(label, LoopParams { inits: inits.clone(), kept: varying.clone(), varying, retries });
            let outer_branches = self.branches.clone();
            let body = self.nested(body);
            let branches = self.branches.remove(&label).unwrap_or_default();
            let attempt = &self.loops[&label];
            if attempt.kept == attempt.varying {
                break (kept_params, kept_inits, body, branches);
            }
            retries += 1;
            varying = attempt.varying.iter().map(|&varies| varies || retries >= MAX_RETRIES).collect();
            self.out.forget(mark);
            self.branches = outer_branches;
        };

        let runs_once = branches.continues == 0 && params.is_empty();
        if runs_once && is_straight(&body, label, &branches.breaks) {
            return self.splice(inst, label, body);
        }
        self.out.forget(mark);
        let op = if runs_once { Op::Scope { label, body } } else { Op::Loop { label, params, inits, body } };
        self.construct(inst, op, &branches.breaks, first_inner);
    }

    pub(super) fn fold_break(&mut self, label: Label, values: &[Value]) {
        let values: Vec<_> = values.iter().map(|&value| self.copy_of(value)).collect();
        self.branches.entry(label).or_default().breaks.push(values.clone());
        self.out.builder.effect(Op::Break { label, values });
    }

    pub(super) fn fold_continue(&mut self, label: Label, values: &[Value]) {
        let mut values: Vec<_> = values.iter().map(|&value| self.copy_of(value)).collect();
        if let Some(LoopParams { inits, kept, varying, .. }) = self.loops.get_mut(&label) {
            for ((varies, init), value) in varying.iter_mut().zip(inits).zip(&values) {
                *varies |= value != init;
            }
            let mut kept = kept.iter();
            values.retain(|_| kept.next() == Some(&true));
        }
        self.branches.entry(label).or_default().continues += 1;
        self.out.builder.effect(Op::Continue { label, values });
    }

    /// Appends a construct and defines its results. The values from `first_inner` on are defined inside it.
    fn construct(&mut self, inst: &Inst, op: Op, breaks: &[Vec<Value>], first_inner: Value) {
        let mut results = Vec::new();
        for (index, &result) in inst.results.iter().enumerate() {
            let passed = || breaks.iter().map(|values| values[index]);
            let shape = passed().find_map(|value| self.out.type_of(value).shape);
            results.push(self.fresh_as(result, Type { shape, ..self.source.type_of(result) }));
            let is_outer = |value: &Value| *value < first_inner || self.out.constant_of(*value).is_some();
            if let Some(only) =
                passed().next().filter(is_outer).filter(|&first| passed().all(|value| value == first))
            {
                self.replace(result, only);
            }
        }
        self.out.builder.location = inst.location;
        self.out.builder.push(op, results);
        if breaks.is_empty() {
            self.out.builder.effect(Op::Return);
        }
    }

    /// Appends `body` in place of its construct. Only its last instruction may break to `label`.
    fn splice(&mut self, inst: &Inst, label: Label, mut body: Block) {
        if ends_at(&body, label)
            && let Some(Inst { op: Op::Break { values, .. }, .. }) = body.pop()
        {
            inst.results.iter().zip(values).for_each(|(&result, value)| self.replace(result, value));
        }
        self.out.builder.kernel.body.extend(body);
    }

    fn nested(&mut self, block: &[Inst]) -> Block {
        self.out.builder.open_block();
        self.block(block);
        self.out.builder.close_block()
    }

    /// Whether `arm` is cheap enough to run even when it is not taken.
    fn is_cheap(&self, arm: &[Inst], label: Label) -> bool {
        let is_cheap =
            |inst: &Inst| inst.op.effects().cost == Cost::Trivial && !self.out.is_tile(inst.results[0]);
        ends_at(arm, label) && arm.len() <= MAX_SPECULATED + 1 && arm[..arm.len() - 1].iter().all(is_cheap)
    }

    /// Whether the arms' results differ only in scalars. Selecting between tiles costs a loop that a branch avoids.
    fn are_selectable(&self, breaks: &[Vec<Value>]) -> bool {
        let is_scalar = |value: &Value| !self.out.is_tile(*value);
        breaks[0].iter().zip(&breaks[1]).all(|(a, b)| a == b || is_scalar(a) && is_scalar(b))
    }

    fn next_value(&self) -> Value {
        Value(self.out.builder.kernel.values.len() as u32)
    }
}

/// Whether `block` ends with a `Break` to `target`.
fn ends_at(block: &[Inst], target: Label) -> bool {
    matches!(block.last(), Some(Inst { op: Op::Break { label, .. }, .. }) if *label == target)
}

/// Whether no instruction of `body` but the last breaks to `label`.
fn is_straight(body: &[Inst], label: Label, breaks: &[Vec<Value>]) -> bool {
    breaks.len() == usize::from(ends_at(body, label))
}

//! Folds scopes, branches and loops.
//!
//! The front end passes every mutable variable through every construct. A result that is the same outer value on
//! each way out becomes that value. A loop's parameters are taken to keep their first values until a `Continue`
//! shows otherwise, and then the body is folded again.

use super::Folder;
use crate::ir::{BinaryOp, Block, Inst, Label, Op, Type, Value};

/// How often one loop is folded again before all its parameters are taken to vary. It keeps the pass linear.
const MAX_RETRIES: u32 = 12;
/// The most operations that an arm may have, for both arms to be run in place of a branch.
const MAX_SPECULATED: usize = 4;

/// The branches to one label in the copy.
#[derive(Default)]
pub(super) struct Branches {
    breaks: Vec<Vec<Value>>,
    continues: usize,
}

/// What is known of a loop's parameters. It lasts when an outer loop is folded again.
pub(super) struct LoopParams {
    inits: Vec<Value>,
    /// Those that the current attempt keeps.
    kept: Vec<bool>,
    /// Those seen to change.
    varying: Vec<bool>,
    retries: u32,
}

impl Folder<'_> {
    pub(super) fn scope(&mut self, inst: &Inst, label: Label, body: &[Inst]) {
        let (first_inner, mark) = (self.next_value(), self.values.mark());
        let body = self.nested(body);
        let breaks = self.branches.remove(&label).unwrap_or_default().breaks;
        if is_straight(&body, label, &breaks) {
            return self.splice(inst, label, body);
        }
        self.values.forget(mark);
        self.construct(inst, Op::Scope { label, body }, &breaks, first_inner);
    }

    pub(super) fn branch(&mut self, inst: &Inst, label: Label, condition: Value, arms: [&Block; 2]) {
        let condition = self.copy_of(condition);
        let condition = self.values.settled(condition);
        if let Some(known) = self.values.constant_of(condition) {
            return self.scope(inst, label, arms[usize::from(known.bits == 0)]);
        }
        let (first_inner, mark) = (self.next_value(), self.values.mark());
        let mut arms = [(arms[0], true), (arms[1], false)].map(|(arm, holds)| {
            self.values.assume(condition, holds);
            let arm = self.nested(arm);
            self.values.forget(mark);
            arm
        });
        let breaks = self.branches.remove(&label).unwrap_or_default().breaks;
        self.values.builder.location = inst.location;

        if let (Some(open), 1) = (arms.iter().position(|arm| ends_at(arm, label)), breaks.len()) {
            // Only one arm comes back, so it can follow the branch, where later code can share its values.
            let leave = Inst { op: Op::Break { label, values: Vec::new() }, results: Vec::new(), ..*inst };
            let rest = std::mem::replace(&mut arms[open], vec![leave]);
            let [then, otherwise] = arms;
            self.values.builder.effect(Op::If { label, condition, then, otherwise });
            self.values.assume(condition, open == 0);
            self.splice(inst, label, rest);
        } else if arms.iter().all(|arm| self.is_cheap(arm, label)) && self.are_selectable(&breaks) {
            for mut arm in arms {
                arm.pop();
                self.values.builder.kernel.body.extend(arm);
            }
            for (index, &result) in inst.results.iter().enumerate() {
                let select = Op::Select { condition, then: breaks[0][index], otherwise: breaks[1][index] };
                let copy = self.values.pure(select, self.source.type_of(result));
                self.replace(result, copy);
            }
        } else {
            let [then, otherwise] = arms;
            self.construct(inst, Op::If { label, condition, then, otherwise }, &breaks, first_inner);
        }
    }

    pub(super) fn repeat(
        &mut self,
        inst: &Inst,
        label: Label,
        params: &[Value],
        inits: &[Value],
        body: &[Inst],
    ) {
        let inits: Vec<_> = inits.iter().map(|&init| self.copy_of(init)).collect();
        let (first_inner, mark) = (self.next_value(), self.values.mark());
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
            let counts = self.branch_counts();
            let body = self.nested(body);
            let branches = self.branches.remove(&label).unwrap_or_default();
            let attempt = &self.loops[&label];
            if attempt.kept == attempt.varying {
                break (kept_params, kept_inits, body, branches);
            }
            retries += 1;
            varying = attempt.varying.iter().map(|&varies| varies || retries >= MAX_RETRIES).collect();
            self.values.forget(mark);
            self.rewind_branches(&counts);
        };

        let runs_once = branches.continues == 0 && params.is_empty();
        if runs_once && is_straight(&body, label, &branches.breaks) {
            return self.splice(inst, label, body);
        }
        self.values.forget(mark);
        let op = if runs_once { Op::Scope { label, body } } else { Op::Loop { label, params, inits, body } };
        self.construct(inst, op, &branches.breaks, first_inner);
    }

    pub(super) fn leave(&mut self, label: Label, values: &[Value]) {
        let values: Vec<_> = values.iter().map(|&value| self.copy_of(value)).collect();
        self.branches.entry(label).or_default().breaks.push(values.clone());
        self.values.builder.effect(Op::Break { label, values });
    }

    pub(super) fn next_round(&mut self, label: Label, values: &[Value]) {
        let mut values: Vec<_> = values.iter().map(|&value| self.copy_of(value)).collect();
        if let Some(LoopParams { inits, kept, varying, .. }) = self.loops.get_mut(&label) {
            for ((varies, init), value) in varying.iter_mut().zip(inits).zip(&values) {
                *varies |= value != init;
            }
            let mut kept = kept.iter();
            values.retain(|_| kept.next() == Some(&true));
        }
        self.branches.entry(label).or_default().continues += 1;
        self.values.builder.effect(Op::Continue { label, values });
    }

    /// Appends a construct. Values from `first_inner` on are defined inside it.
    fn construct(&mut self, inst: &Inst, op: Op, breaks: &[Vec<Value>], first_inner: Value) {
        let mut results = Vec::new();
        for (index, &result) in inst.results.iter().enumerate() {
            let passed = || breaks.iter().map(|values| values[index]);
            let shape = passed().find_map(|value| self.values.type_of(value).shape);
            results.push(self.fresh_as(result, Type { shape, ..self.source.type_of(result) }));
            let is_outer = |value: &Value| *value < first_inner || self.values.constant_of(*value).is_some();
            if let Some(only) =
                passed().next().filter(is_outer).filter(|&first| passed().all(|value| value == first))
            {
                self.replace(result, only);
            }
        }
        self.values.builder.location = inst.location;
        self.values.builder.push(op, results);
        if breaks.is_empty() {
            self.values.builder.effect(Op::Return);
        }
    }

    /// Appends `body` in place of its construct. Only its end can break to `label`.
    fn splice(&mut self, inst: &Inst, label: Label, mut body: Block) {
        if ends_at(&body, label)
            && let Some(Inst { op: Op::Break { values, .. }, .. }) = body.pop()
        {
            inst.results.iter().zip(values).for_each(|(&result, value)| self.replace(result, value));
        }
        self.values.builder.kernel.body.extend(body);
    }

    fn nested(&mut self, block: &[Inst]) -> Block {
        self.values.builder.open_block();
        self.block(block);
        self.values.builder.close_block()
    }

    fn is_cheap(&self, arm: &[Inst], label: Label) -> bool {
        let is_cheap = |inst: &Inst| match inst.op {
            Op::Binary(BinaryOp::Div | BinaryOp::Rem, ..) | Op::Unary(..) => false,
            Op::Query(_) | Op::Offset { .. } => true,
            _ => inst.op.is_arithmetic() && self.values.type_of(inst.results[0]).shape.is_none(),
        };
        ends_at(arm, label) && arm.len() <= MAX_SPECULATED + 1 && arm[..arm.len() - 1].iter().all(is_cheap)
    }

    /// Choosing between two tiles costs a pass over them, which a branch may spare.
    fn are_selectable(&self, breaks: &[Vec<Value>]) -> bool {
        let is_scalar = |value: &Value| self.values.type_of(*value).shape.is_none();
        breaks[0].iter().zip(&breaks[1]).all(|(a, b)| a == b || is_scalar(a) && is_scalar(b))
    }

    fn next_value(&self) -> Value {
        Value(self.values.builder.kernel.values.len() as u32)
    }

    /// How many branches of each kind the enclosing constructs have.
    fn branch_counts(&self) -> Vec<(Label, usize, usize)> {
        self.branches
            .iter()
            .map(|(label, branches)| (*label, branches.breaks.len(), branches.continues))
            .collect()
    }

    /// Forgets the branches of an attempt that was given up.
    fn rewind_branches(&mut self, counts: &[(Label, usize, usize)]) {
        let mut all = std::mem::take(&mut self.branches);
        for &(label, breaks, continues) in counts {
            let mut kept = all.remove(&label).unwrap_or_default().breaks;
            kept.truncate(breaks);
            self.branches.insert(label, Branches { breaks: kept, continues });
        }
    }
}

fn ends_at(block: &[Inst], target: Label) -> bool {
    matches!(block.last(), Some(Inst { op: Op::Break { label, .. }, .. }) if *label == target)
}

/// Whether nothing but the end of `body` breaks to `label`.
fn is_straight(body: &[Inst], label: Label, breaks: &[Vec<Value>]) -> bool {
    breaks.len() == usize::from(ends_at(body, label))
}

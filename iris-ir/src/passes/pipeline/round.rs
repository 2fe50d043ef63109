//! A round of a loop as a straight list of steps.

use std::collections::HashSet;

use itertools::{Itertools, izip};

use crate::ir::{self, Block, Inst, Label, Op, SpinStep, Value};

/// A round of a loop, or the part of one that the producer or the consumer runs.
#[derive(Clone)]
pub struct Round {
    pub variables: Vec<Variable>,
    pub steps: Vec<Step>,
}

/// A parameter of the loop, with its value in the first round and in the next.
#[derive(Clone, Copy)]
pub struct Variable {
    pub param: Value,
    pub init: Value,
    pub next: Value,
}

#[derive(Clone)]
pub enum Step {
    /// An instruction that no branch leaves, unless to end the program.
    Run(Inst),
    /// The loop ends if `condition` equals `when`. `number` counts the loop's exits.
    Exit { condition: Value, when: bool, number: usize },
}

impl Round {
    /// The round of the loop `inst`, and the block that each of its exits runs. Returns `None` unless one path leads
    /// through the body to its only `Continue`, and only tests on that path leave it.
    pub fn of(inst: &Inst) -> Option<(Self, Vec<Block>)> {
        let Op::Loop { label, params, inits, body } = &inst.op else { return None };
        let repeats = |op: &Op| matches!(op, Op::Continue { label: target, .. } if target == label);
        let continues = ir::instructions(body).filter(|inst| repeats(&inst.op));
        let Op::Continue { values: nexts, .. } = &continues.exactly_one().ok()?.op else { return None };
        if !can_be_split(body) {
            return None;
        }
        let (mut rest, mut steps, mut exits) = (&body[..], Vec::new(), Vec::new());
        while let Some((inst, after)) = rest.split_first().filter(|(inst, _)| !repeats(&inst.op)) {
            rest = after;
            if let Some((condition, mut when, mut exit)) = one_way_branch(inst) {
                if ir::contains(exit, repeats) {
                    (rest, exit, when) = (exit, after, !when);
                }
                steps.push(Step::Exit { condition, when, number: exits.len() });
                exits.push(exit.to_vec());
            } else if branches_out(inst) {
                return None;
            } else {
                steps.push(Step::Run(inst.clone()));
            }
        }
        let variables =
            izip!(params, inits, nexts).map(|(&param, &init, &next)| Variable { param, init, next });
        Some((Self { variables: variables.collect(), steps }, exits))
    }

    /// The instructions of the steps, without those inside them.
    pub fn insts(&self) -> impl Iterator<Item = &Inst> {
        self.steps.iter().filter_map(Step::inst)
    }

    /// The operations of the steps and of the blocks inside them.
    pub fn operations(&self) -> impl Iterator<Item = &Op> {
        self.insts().flat_map(Inst::with_nested).map(|inst| &inst.op)
    }

    /// The parameters, and the results of the steps and of the instructions inside them.
    pub fn defined(&self) -> HashSet<Value> {
        let results = self.insts().flat_map(Inst::with_nested).flat_map(|inst| inst.results.iter().copied());
        self.variables.iter().map(|variable| variable.param).chain(results).collect()
    }

    /// Removes the variables and the pure steps that neither `roots`, an exit's test nor a step with an effect depends
    /// on. Returns the values that those do depend on.
    pub fn slice(&mut self, mut roots: Vec<Value>) -> HashSet<Value> {
        let mut edges = self.variables.iter().map(|it| (it.param, it.next)).collect_vec();
        for step in &self.steps {
            match step {
                Step::Exit { condition, .. } => roots.push(*condition),
                Step::Run(inst) if has_effect(inst) => roots.extend(inputs(inst)),
                Step::Run(inst) => edges.extend(itertools::iproduct!(inst.results.clone(), inputs(inst))),
            }
        }
        let needed = ir::reachable(roots, edges);
        let is_needed = |inst: &Inst| has_effect(inst) || inst.results.iter().any(|it| needed.contains(it));
        self.variables.retain(|variable| needed.contains(&variable.param));
        self.steps.retain(|step| step.inst().is_none_or(is_needed));
        needed
    }
}

impl Step {
    pub fn inst(&self) -> Option<&Inst> {
        if let Self::Run(inst) = self { Some(inst) } else { None }
    }
}

/// Whether `inst` or anything inside it reads global memory, has a side effect, or may never end.
pub fn has_effect(inst: &Inst) -> bool {
    inst.with_nested().any(|Inst { op, .. }| match op {
        Op::Scope { .. } | Op::If { .. } | Op::Break { .. } => false,
        _ => op.has_side_effect() || op.effects().reads.is_some_and(|region| region != ir::Region::Stage),
    })
}

/// The operands of `inst` and of the instructions inside it.
pub fn inputs(inst: &Inst) -> Vec<Value> {
    inst.with_nested().flat_map(|inner| inner.op.operands()).collect()
}

/// A reading of the clock should time the work as it was written, and a spin loop must be copied whole or not at all.
fn can_be_split(body: &[Inst]) -> bool {
    let mut entered = HashSet::new();
    ir::instructions(body).all(|inst| match inst.op {
        Op::Clock | Op::Pipeline { .. } => false,
        Op::Spin { repeated, step } => {
            entered.extend((step == SpinStep::Enter).then_some(repeated));
            entered.contains(&repeated)
        }
        _ => true,
    })
}

/// If `inst` either does nothing or runs a block that never comes back, returns its condition, the condition's value
/// that runs the block, and the block.
fn one_way_branch(inst: &Inst) -> Option<(Value, bool, &[Inst])> {
    let Op::If { label, condition, then, otherwise } = &inst.op else { return None };
    let comes_back = |op: &Op| *op == Op::Break { label: *label, values: Vec::new() };
    let is_empty = |arm: &Block| matches!(&arm[..], [only] if comes_back(&only.op));
    let (when, arm) =
        if is_empty(otherwise) { (true, then) } else { is_empty(then).then_some((false, otherwise))? };
    (!ir::contains(arm, comes_back)).then_some((*condition, when, arm))
}

/// Whether `inst` is or holds a branch to a construct around it.
fn branches_out(inst: &Inst) -> bool {
    let inner: HashSet<Label> = inst.with_nested().filter_map(|inner| inner.op.label()).collect();
    inst.with_nested().any(|inst| {
        matches!(inst.op, Op::Break { label, .. } | Op::Continue { label, .. } if !inner.contains(&label))
    })
}

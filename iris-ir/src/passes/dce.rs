//! Removes what no effect needs: pure operations, loads, branches, results and loop parameters.
//!
//! Loops stay, since one that never ends is an effect.

use std::collections::HashMap;

use crate::ir::{Block, Inst, Kernel, Label, Op, Value};

pub(super) fn run(mut kernel: Kernel) -> Kernel {
    let mut graph = Graph { inputs: vec![Vec::new(); kernel.values.len()], ..Graph::default() };
    graph.block(&kernel.body, 0);
    let mut needed = vec![false; kernel.values.len()];
    while let Some(value) = graph.roots.pop() {
        if !std::mem::replace(&mut needed[value.index()], true) {
            graph.roots.append(&mut graph.inputs[value.index()]);
        }
    }
    sweep(&mut kernel.body, &graph.constructs, &needed);
    kernel
}

#[derive(Default)]
struct Graph {
    /// What each value is made from.
    inputs: Vec<Vec<Value>>,
    /// What effects read.
    roots: Vec<Value>,
    constructs: HashMap<Label, Construct>,
}

struct Construct {
    results: Vec<Value>,
    params: Vec<Value>,
    /// How many constructs are around its blocks, itself included.
    depth: usize,
    /// Whether it must run even if its results are unused.
    has_effect: bool,
}

impl Graph {
    /// Gives the depth of the outermost construct that `block` can leave, or zero if it has an effect.
    fn block(&mut self, block: &[Inst], depth: usize) -> usize {
        block.iter().map(|inst| self.inst(inst, depth)).min().unwrap_or(usize::MAX)
    }

    fn inst(&mut self, inst: &Inst, depth: usize) -> usize {
        match &inst.op {
            Op::Break { label, values } | Op::Continue { label, values } => {
                let target = &self.constructs[label];
                let takers =
                    if matches!(inst.op, Op::Break { .. }) { &target.results } else { &target.params };
                takers.iter().zip(values).for_each(|(taker, value)| self.inputs[taker.index()].push(*value));
                target.depth
            }
            op if is_removable(op) => {
                self.inputs[inst.results[0].index()] = op.operands();
                usize::MAX
            }
            op => match op.label() {
                Some(label) => self.construct(inst, label, depth + 1),
                None => {
                    self.roots.extend(op.operands());
                    0
                }
            },
        }
    }

    fn construct(&mut self, inst: &Inst, label: Label, depth: usize) -> usize {
        let (mut reach, mut params) = (usize::MAX, Vec::new());
        if let Op::Loop { params: all, inits, .. } = &inst.op {
            all.iter().zip(inits).for_each(|(param, init)| self.inputs[param.index()].push(*init));
            (reach, params) = (0, all.clone());
        }
        self.constructs
            .insert(label, Construct { results: inst.results.clone(), params, depth, has_effect: false });
        for block in inst.op.blocks() {
            reach = reach.min(self.block(block, depth));
        }
        let has_effect = reach < depth;
        self.constructs.entry(label).and_modify(|construct| construct.has_effect = has_effect);
        if let Op::If { condition, .. } = inst.op {
            inst.results.iter().for_each(|result| self.inputs[result.index()].push(condition));
            self.roots.extend(has_effect.then_some(condition));
        }
        if has_effect { reach } else { usize::MAX }
    }
}

fn is_removable(op: &Op) -> bool {
    op.is_pure() || matches!(op, Op::Load { .. })
}

fn sweep(block: &mut Block, constructs: &HashMap<Label, Construct>, needed: &[bool]) {
    // Keeps the values whose takers are needed.
    let keep = |values: &mut Vec<Value>, takers: &[Value]| {
        let mut takers = takers.iter();
        values.retain(|_| takers.next().is_some_and(|taker| needed[taker.index()]));
    };
    block.retain_mut(|inst| {
        let is_needed = inst.results.iter().any(|result| needed[result.index()]);
        match &mut inst.op {
            Op::Break { label, values } => keep(values, &constructs[label].results),
            Op::Continue { label, values } => keep(values, &constructs[label].params),
            Op::Loop { label, params, inits, .. } => {
                keep(params, &constructs[label].params);
                keep(inits, &constructs[label].params);
            }
            _ => {}
        }
        let Some(label) = inst.op.label() else { return is_needed || !is_removable(&inst.op) };
        keep(&mut inst.results, &constructs[&label].results);
        inst.op.blocks_mut().into_iter().for_each(|inner| sweep(inner, constructs, needed));
        is_needed || constructs[&label].has_effect
    });
}

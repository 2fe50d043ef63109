//! Dead code elimination: removes the pure operations, loads, branches, results and loop parameters that no side
//! effect depends on.
//!
//! Loops always stay, because a loop may never end.

use std::collections::{HashMap, HashSet};

use crate::ir::{self, Block, Inst, Kernel, Label, Op, Value};

pub(super) fn run(mut kernel: Kernel) -> Kernel {
    // An edge leads from a value to one that it is computed from.
    let mut edges: Vec<_> = ir::copies(&kernel.body).into_iter().map(|(from, to)| (to, from)).collect();
    let mut roots = Vec::new();
    for inst in ir::instructions(&kernel.body) {
        match inst.op {
            // Their operands are copies, which are live only if their targets are.
            Op::Loop { .. } | Op::Break { .. } | Op::Continue { .. } => {}
            _ if must_run(inst) => roots.extend(inst.op.operands()),
            _ => edges.extend(itertools::iproduct!(inst.results.iter().copied(), inst.op.operands())),
        }
    }
    sweep(&mut kernel.body, &ir::reachable(roots, edges), &mut HashMap::new());
    kernel
}

/// Whether `inst` or anything inside it has a side effect, or branches to a construct around `inst`.
fn must_run(inst: &Inst) -> bool {
    let mut inner_labels = HashSet::new();
    inst.with_nested().any(|Inst { op, .. }| {
        inner_labels.extend(op.label());
        match op {
            Op::Scope { .. } | Op::If { .. } => false,
            Op::Break { label, .. } => !inner_labels.contains(label),
            _ => op.has_side_effect(),
        }
    })
}

/// Removes what is dead. `targets` holds the original results and parameters of each construct seen so far.
fn sweep(block: &mut Block, live: &HashSet<Value>, targets: &mut HashMap<Label, (Vec<Value>, Vec<Value>)>) {
    let keep_if_live = |values: &mut Vec<Value>, targets: &[Value]| {
        let mut targets = targets.iter();
        values.retain(|_| targets.next().is_some_and(|target| live.contains(target)));
    };
    block.retain(|inst| inst.results.iter().any(|result| live.contains(result)) || must_run(inst));
    for Inst { op, results, .. } in block {
        if let Some(label) = op.label() {
            targets.insert(label, (results.clone(), op.params().to_vec()));
            results.retain(|result| live.contains(result));
        }
        match op {
            Op::Break { label, values } => keep_if_live(values, &targets[label].0),
            Op::Continue { label, values } => keep_if_live(values, &targets[label].1),
            Op::Loop { params, inits, .. } => {
                keep_if_live(inits, params);
                params.retain(|param| live.contains(param));
            }
            _ => {}
        }
        op.blocks_mut().into_iter().for_each(|inner| sweep(inner, live, targets));
    }
}

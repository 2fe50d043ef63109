//! Searches over nested blocks, and the flow of values through them.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::{Inst, Kernel, Op, Value};

/// Every instruction of `block` and of the blocks inside it, in the order in which they are printed.
pub fn instructions(block: &[Inst]) -> impl Iterator<Item = &Inst> {
    let mut stack = vec![block.iter()];
    std::iter::from_fn(move || {
        loop {
            if let Some(inst) = stack.last_mut()?.next() {
                stack.extend(inst.op.blocks().into_iter().rev().map(|inner| inner.iter()));
                return Some(inst);
            }
            stack.pop();
        }
    })
}

/// Calls `visit` on each of the [`instructions`] of `block`.
pub fn walk<'a>(block: &'a [Inst], visit: &mut impl FnMut(&'a Inst)) {
    instructions(block).for_each(visit);
}

/// Whether `block`, at any depth, has an operation for which `is_wanted` holds.
pub fn contains(block: &[Inst], is_wanted: impl Fn(&Op) -> bool) -> bool {
    instructions(block).any(|inst| is_wanted(&inst.op))
}

/// Each `(from, to)` where control flow inside `block` passes a value to a loop parameter or to a construct's result.
pub fn copies(block: &[Inst]) -> Vec<(Value, Value)> {
    let (mut constructs, mut copies) = (HashMap::new(), Vec::new());
    for inst in instructions(block) {
        constructs.extend(inst.op.label().map(|label| (label, inst)));
        let (from, to) = match &inst.op {
            Op::Loop { inits, params, .. } => (inits, &params[..]),
            Op::Break { label, values } if let Some(target) = constructs.get(label) => {
                (values, &target.results[..])
            }
            Op::Continue { label, values } if let Some(target) = constructs.get(label) => {
                (values, target.op.params())
            }
            _ => continue,
        };
        copies.extend(from.iter().copied().zip(to.iter().copied()));
    }
    copies
}

impl Inst {
    /// This instruction, then all the instructions inside it.
    pub fn with_nested(&self) -> impl Iterator<Item = &Inst> {
        instructions(std::slice::from_ref(self))
    }
}

impl Kernel {
    /// Whether the kernel has an operation for which `is_wanted` holds.
    pub fn contains(&self, is_wanted: impl Fn(&Op) -> bool) -> bool {
        contains(&self.body, is_wanted)
    }

    /// How often each value is an operand, indexed by [`Value`].
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.values.len()];
        instructions(&self.body)
            .flat_map(|inst| inst.op.operands())
            .for_each(|value| counts[value.index()] += 1);
        counts
    }
}

/// The values that are among `roots`, or to which a path of `(from, to)` edges leads from one of them.
pub fn reachable(mut roots: Vec<Value>, edges: Vec<(Value, Value)>) -> HashSet<Value> {
    let (mut next, mut reached) = (edges.into_iter().into_group_map(), HashSet::new());
    while let Some(value) = roots.pop() {
        reached.insert(value);
        roots.extend(next.remove(&value).unwrap_or_default());
    }
    reached
}

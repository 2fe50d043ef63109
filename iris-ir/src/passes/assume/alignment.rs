//! Chooses the facts that would align a kernel's tiles for wide accesses.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use super::multiples::{Multiples, divisor_of, is_whole_number};
use super::{Definitions, accesses};
use crate::ir::{self, Addressing, BinaryOp, Fact, Kernel, Lanes, Op, Param, Value, ViewParams};

/// Works backwards from each tile's address and stride to the parameters that they are computed from.
pub(super) fn facts(kernel: &Kernel, definitions: &Definitions<'_>, views: &[ViewParams]) -> Vec<Fact> {
    let sources = ir::copies(&kernel.body).into_iter().map(|(from, to)| (to, from)).into_group_map();
    let strides = views.iter().filter_map(|view| Some(kernel.params[view.rows?[1].0])).collect();
    let search = Search { kernel, definitions, sources, strides, known: Multiples::new(kernel) };
    let has_dot = kernel.contains(|op| matches!(op, Op::Dot(_)));

    let mut goals = Vec::new();
    for (access, _) in accesses(kernel) {
        let Some(Lanes { shape, addressing: Addressing::Rows { stride }, live }) = access.lanes else {
            continue;
        };
        let size = access.element.bytes();
        let bytes = divisor_of((shape.cols * size).into());
        if bytes > size {
            goals.push((access.base, bytes));
            goals.extend((shape.rows > 1).then_some((stride, bytes / size)));
            // A factor's asynchronous copies move whole pieces, at its edge too.
            goals.extend((shape.rows > 1 && has_dot).then_some((live.cols, bytes / size)));
        }
    }
    let mut steps = BTreeMap::new();
    for (param, step) in goals.into_iter().unique().filter_map(|goal| search.needs(goal)).flatten() {
        steps.entry(param).and_modify(|most| *most = step.max(*most)).or_insert(step);
    }
    steps.into_iter().map(|(param, step)| Fact::MultipleOf(param, step)).collect()
}

/// A value, and the power of two that should divide it.
type Goal = (Value, u32);

struct Search<'a> {
    kernel: &'a Kernel,
    definitions: &'a Definitions<'a>,
    /// The values that jumps pass to each loop parameter and to each result of a branch.
    sources: HashMap<Value, Vec<Value>>,
    /// The parameters that are strides of matrices.
    strides: HashSet<Value>,
    known: Multiples,
}

impl Search<'_> {
    /// What must divide each parameter for `goal` to hold. `None` if no such facts would be enough.
    fn needs(&self, goal: Goal) -> Option<Vec<(Param, u32)>> {
        let (mut pending, mut seen, mut needs) = (vec![goal], HashSet::new(), Vec::new());
        while let Some(goal @ (value, step)) = pending.pop() {
            if self.known.of(value) >= step || !seen.insert(goal) {
                continue;
            }
            match self.kernel.param_of(value) {
                _ if !is_whole_number(self.kernel, value) => return None,
                Some(param) => needs.push((param, step)),
                None => pending.extend(self.subgoals(goal)?),
            }
        }
        Some(needs)
    }

    fn subgoals(&self, (value, step): Goal) -> Option<Vec<Goal>> {
        use BinaryOp::*;
        if let Some(sources) = self.sources.get(&value) {
            return Some(sources.iter().map(|&source| (source, step)).collect());
        }
        Some(match **self.definitions.get(&value)? {
            Op::Binary(Add | Sub | Min | Max | SaturatingSub, a, b)
            | Op::Select { then: a, otherwise: b, .. } => vec![(a, step), (b, step)],
            Op::Binary(Mul, a, b) => {
                let [factor, other] = self.aligning_factor([a, b])?;
                vec![(factor, step / self.known.of(other))]
            }
            Op::Offset { address, element, index } => vec![(address, step), (index, step / element.bytes())],
            Op::Cast(a) | Op::Translate { address: a, .. } => vec![(a, step)],
            _ => return None,
        })
    }

    /// Puts first the factor that is likelier to be a length of rows, as opposed to the number of a row.
    fn aligning_factor(&self, [a, b]: [Value; 2]) -> Option<[Value; 2]> {
        let likelihood = |value| match self.kernel.constant_of(value) {
            Some(_) => 0,
            None => 1 + u8::from(self.is_param(value)) + u8::from(self.strides.contains(&value)),
        };
        (likelihood(a) != likelihood(b)).then(|| if likelihood(a) > likelihood(b) { [a, b] } else { [b, a] })
    }

    /// Whether `value` is a parameter, or a cast of one.
    fn is_param(&self, value: Value) -> bool {
        let uncast = if let Some(&&Op::Cast(inner)) = self.definitions.get(&value) { inner } else { value };
        self.kernel.param_of(uncast).is_some()
    }
}

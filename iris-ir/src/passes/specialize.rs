//! Gives code that handles ragged edges a second copy for full tiles, in which that work folds away.
//!
//! The lowerings already make a ragged load, store or fill free on a full tile. Other uses of `Within` are not: those
//! that keep a variable's lanes, or follow the arms of a `select`. A stretch of code with one becomes
//! `if every tile is full { a copy with constant counts } else { the stretch }`. Loops are never copied.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{dce, fold};
use crate::ir::{BinaryOp, Block, Builder, Comparison, Inst, Kernel, Label, Op, Value, walk};

/// `None` if nothing gains.
pub(super) fn run(kernel: &Kernel) -> Option<Kernel> {
    let (mut minima, mut carried, mut uses) = (HashMap::new(), HashSet::new(), vec![0; kernel.values.len()]);
    walk(&kernel.body, &mut |inst| {
        inst.op.operands().iter().for_each(|operand| uses[operand.index()] += 1);
        match &inst.op {
            &Op::Binary(BinaryOp::Min, a, b) => _ = minima.insert(inst.results[0], [a, b]),
            Op::Loop { params, .. } => carried.extend(params.iter().copied()),
            _ => {}
        }
    });
    let (builder, body) = Builder::reopen(kernel.clone());
    let mut pass = Specializer { builder, minima, carried, uses, renamed: HashMap::new(), has_copied: false };
    pass.block(body);
    pass.has_copied.then(|| dce::run(fold::share(&pass.builder.finish())))
}

struct Specializer {
    builder: Builder,
    minima: HashMap<Value, [Value; 2]>,
    /// The parameters of loops.
    carried: HashSet<Value>,
    /// How often the source reads each value.
    uses: Vec<usize>,
    /// The values that code after a copied stretch takes from its `If`.
    renamed: HashMap<Value, Value>,
    has_copied: bool,
}

impl Specializer {
    fn block(&mut self, block: Block) {
        let mut stretch = Block::new();
        for mut inst in block {
            let mut is_copyable = true;
            walk(std::slice::from_ref(&inst), &mut |inner| {
                is_copyable &= !matches!(inner.op, Op::Loop { .. } | Op::Spin { .. });
            });
            if is_copyable && (!stretch.is_empty() || self.gives_a_tile(&inst)) {
                stretch.push(inst);
                continue;
            }
            self.stretch(std::mem::take(&mut stretch));
            inst.op.for_each_operand_mut(|operand| *operand = *self.renamed.get(operand).unwrap_or(operand));
            for inner in inst.op.blocks_mut() {
                self.builder.open_block();
                self.block(std::mem::take(inner));
                *inner = self.builder.close_block();
            }
            self.builder.kernel.body.push(inst);
        }
        self.stretch(stretch);
    }

    fn gives_a_tile(&self, inst: &Inst) -> bool {
        inst.results.iter().any(|&result| self.builder.kernel.type_of(result).shape.is_some())
    }

    fn stretch(&mut self, mut stretch: Block) {
        let original = stretch.clone();
        // The counts are needed first, so whatever scalars can be computed before the stretch move there.
        let mut late = HashSet::new();
        let early: Block = stretch
            .extract_if(.., |inst| {
                let is_scalar_work =
                    inst.op.is_pure() && !matches!(inst.op, Op::Reduce { .. }) && !self.gives_a_tile(inst);
                let is_early =
                    is_scalar_work && inst.op.operands().iter().all(|operand| !late.contains(operand));
                if !is_early {
                    walk(std::slice::from_ref(inst), &mut |inner| late.extend(inner.results.iter().copied()));
                }
                is_early
            })
            .collect();
        let counts = self.counts(&early, &stretch, &late);
        if counts.is_empty() {
            return self.append(original);
        }
        self.append(early.clone());
        self.builder.location = stretch[0].location;
        let (mut condition, mut full) = (self.builder.constant(true), self.renamed.clone());
        for (count, size) in counts {
            let (size, current) =
                (self.builder.constant(u64::from(size)), *self.renamed.get(&count).unwrap_or(&count));
            let is_full = self.builder.compare(Comparison::Eq, current, size);
            condition = self.builder.binary(BinaryOp::And, condition, is_full);
            full.insert(count, size);
        }

        let (label, outputs) = (self.builder.kernel.new_label(), self.outputs(&stretch));
        let ends_block = stretch.last().is_some_and(|inst| inst.op.is_terminator());
        if !ends_block {
            let leave = Op::Break { label, values: outputs.clone() };
            stretch.push(Inst { op: leave, results: Vec::new(), location: self.builder.location });
        }
        // The copy computes the early scalars again, from the constants.
        let recomputed = early.into_iter().filter(|inst| !full.contains_key(&inst.results[0]));
        let source: Block = recomputed.chain(stretch.iter().cloned()).collect();
        let then = self.copy(&source, &mut full, &mut HashMap::new());
        self.builder.open_block();
        self.append(stretch);
        let otherwise = self.builder.close_block();
        let results: Vec<_> = outputs.iter().map(|&output| self.like(output)).collect();
        self.renamed.extend(outputs.into_iter().zip(results.iter().copied()));
        self.builder.push(Op::If { label, condition, then, otherwise }, results);
        if ends_block {
            self.builder.effect(Op::Return);
        }
        self.has_copied = true;
    }

    /// The counts to assume full, each with its size. There are none unless the stretch has a `Within` that costs.
    fn counts(&self, early: &[Inst], stretch: &[Inst], late: &HashSet<Value>) -> BTreeMap<Value, u32> {
        let kernel = &self.builder.kernel;
        // A count that a loop carries starts as zero, and would keep the first round from the copy.
        let is_known = |count| !late.contains(&count) && !self.carried.contains(&count);
        let (mut withins, mut loaded, mut is_worth_it) = (BTreeMap::new(), HashSet::new(), false);
        walk(stretch, &mut |inst| {
            let is_free = |within: &Value| match inst.op {
                Op::Select { condition, otherwise, .. } if condition == *within => {
                    kernel.type_of(otherwise).shape.is_none() || loaded.contains(&withins[within])
                }
                _ => false,
            };
            is_worth_it |=
                inst.op.operands().iter().any(|operand| withins.contains_key(operand) && !is_free(operand));
            match inst.op {
                Op::Load { access, .. } => {
                    loaded.extend(access.lanes.map(|lanes| [lanes.live.rows, lanes.live.cols]))
                }
                Op::Within { rows, cols } if is_known(rows) && is_known(cols) => {
                    withins.insert(inst.results[0], [rows, cols]);
                }
                _ => {}
            }
        });
        let mut counts = BTreeMap::new();
        for (&within, &[rows, cols]) in withins.iter().filter(|_| is_worth_it) {
            if let Some(shape) = kernel.type_of(within).shape {
                self.assume_full(rows, shape.rows, early, &mut counts);
                self.assume_full(cols, shape.cols, early, &mut counts);
            }
        }
        counts
    }

    /// The lesser of two counts is full if both are. Those two are what loads and stores test anyway.
    fn assume_full(&self, count: Value, size: u32, early: &[Inst], counts: &mut BTreeMap<Value, u32>) {
        let constant_of = |value| self.builder.kernel.constant_of(value);
        let is_recomputed = early.iter().any(|inst| inst.results == [count]);
        let is_count = |value: &Value| {
            self.minima
                .get(value)
                .is_some_and(|&[_, limit]| constant_of(limit) == Some(u64::from(size).into()))
        };
        match self.minima.get(&count) {
            _ if constant_of(count).is_some() => {}
            Some(both) if both.iter().all(is_count) && is_recomputed => {
                counts.extend(both.map(|count| (count, size)))
            }
            _ => _ = counts.insert(count, size),
        }
    }

    /// The results in `stretch` that code after it reads.
    fn outputs(&self, stretch: &[Inst]) -> Vec<Value> {
        let mut inner_uses = HashMap::<_, usize>::new();
        walk(stretch, &mut |inst| {
            inst.op.operands().into_iter().for_each(|used| *inner_uses.entry(used).or_default() += 1)
        });
        let results = stretch.iter().flat_map(|inst| inst.results.iter().copied());
        results
            .filter(|result| self.uses[result.index()] > inner_uses.get(result).copied().unwrap_or(0))
            .collect()
    }

    /// Appends instructions of the source as they are.
    fn append(&mut self, mut block: Block) {
        fn rename(block: &mut Block, renamed: &HashMap<Value, Value>) {
            for Inst { op, .. } in block {
                op.for_each_operand_mut(|operand| *operand = *renamed.get(operand).unwrap_or(operand));
                op.blocks_mut().into_iter().for_each(|inner| rename(inner, renamed));
            }
        }
        rename(&mut block, &self.renamed);
        self.builder.kernel.body.extend(block);
    }

    /// `block` with new results and labels, reading `values` in place of its operands.
    fn copy(
        &mut self,
        block: &[Inst],
        values: &mut HashMap<Value, Value>,
        labels: &mut HashMap<Label, Label>,
    ) -> Block {
        let mut copy = block.to_vec();
        for Inst { op, results, .. } in &mut copy {
            op.for_each_operand_mut(|operand| *operand = *values.get(operand).unwrap_or(operand));
            match op {
                Op::Scope { label, .. } | Op::If { label, .. } => {
                    *label = *labels.entry(*label).or_insert(self.builder.kernel.new_label());
                }
                Op::Break { label, .. } => *label = *labels.get(label).unwrap_or(label),
                _ => {}
            }
            op.blocks_mut().into_iter().for_each(|inner| *inner = self.copy(inner, values, labels));
            for result in results {
                *result = *values.entry(*result).or_insert(self.like(*result));
            }
        }
        copy
    }

    /// A new value of the same type and name.
    fn like(&mut self, value: Value) -> Value {
        let values = &mut self.builder.kernel.values;
        values.push(values[value.index()].clone());
        Value(values.len() as u32 - 1)
    }
}

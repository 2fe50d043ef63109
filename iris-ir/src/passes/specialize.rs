//! Duplicates code that handles partial tiles, so that the copy for full tiles can fold that handling away.
//!
//! The lowerings already make a partial load, store or fill cost nothing on a full tile. Other uses of `Within` do
//! cost, such as those that keep a variable's old lanes or track the live lanes through a `select`. A run of
//! instructions with such a use becomes `if every tile is full { a copy with constant counts } else { the run }`.
//! Loops are never duplicated. Pipelines are left alone, because their steady state is their copy for full tiles.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use super::copy::Copier;
use super::{dce, fold};
use crate::ir::{self, BinaryOp, Block, Builder, Class, Comparison, Inst, Kernel, Op, Value};

/// Returns `None` if there is nothing worth duplicating.
pub(super) fn run(kernel: &Kernel) -> Option<Kernel> {
    let (builder, body) = Builder::reopen(kernel.clone());
    let mut pass = Specializer { builder, uses: kernel.use_counts(), ..Specializer::default() };
    for inst in ir::instructions(&kernel.body) {
        pass.loop_params.extend(inst.op.params());
        if let Op::Binary(BinaryOp::Min, a, b) = inst.op {
            pass.minima.insert(inst.results[0], [a, b]);
        }
    }
    pass.builder.kernel.body = pass.block(body);
    pass.has_copied.then(|| dce::run(fold::cse(&pass.builder.finish())))
}

#[derive(Default)]
struct Specializer {
    builder: Builder,
    /// The operands of each `Min`, by its result.
    minima: HashMap<Value, [Value; 2]>,
    loop_params: HashSet<Value>,
    /// How often the original kernel uses each value.
    uses: Vec<usize>,
    /// For each value that a duplicated run defines, the result of the `If` that replaces it in later code.
    renamed: HashMap<Value, Value>,
    has_copied: bool,
}

impl Specializer {
    /// Splits `block` into runs, each of which starts at a tile and ends before an instruction that cannot be copied.
    fn block(&mut self, block: Block) -> Block {
        self.builder.open_block();
        let mut run = Block::new();
        for mut inst in block {
            let is_copyable = !inst.with_nested().any(|inner| inner.op.effects().is_unique);
            if is_copyable && (!run.is_empty() || self.defines_tile(&inst)) {
                run.push(inst);
                continue;
            }
            self.specialize(std::mem::take(&mut run));
            if let Op::Pipeline { .. } = inst.op {
                self.append(vec![inst]);
                continue;
            }
            inst.op.replace_operands(&self.renamed);
            inst.op.map_blocks(|inner| self.block(inner));
            self.builder.kernel.body.push(inst);
        }
        self.specialize(run);
        self.builder.close_block()
    }

    fn defines_tile(&self, inst: &Inst) -> bool {
        inst.results.iter().any(|&result| self.builder.kernel.is_tile(result))
    }

    /// Appends `original`, behind a test for full tiles if that pays.
    fn specialize(&mut self, original: Block) {
        // The test needs the counts first, so every scalar that can be computed before the run moves there.
        let mut late = HashSet::new();
        let (early, mut run): (Block, Block) = original.iter().cloned().partition(|inst| {
            let is_scalar = inst.op.effects().class != Class::CrossLane && !self.defines_tile(inst);
            let is_early =
                is_scalar && inst.op.is_pure() && !inst.op.operands().iter().any(|it| late.contains(it));
            if !is_early {
                late.extend(inst.with_nested().flat_map(|inner| &inner.results));
            }
            is_early
        });
        let counts = self.counts(&early, &run, &late);
        if counts.is_empty() {
            return self.append(original);
        }
        self.append(early.clone());
        self.builder.location = run[0].location;
        let (mut condition, mut full) = (self.builder.constant(true), self.renamed.clone());
        for (count, size) in counts {
            let size = self.builder.constant(u64::from(size));
            let is_full =
                self.builder.compare(Comparison::Eq, *self.renamed.get(&count).unwrap_or(&count), size);
            condition = self.builder.binary(BinaryOp::And, condition, is_full);
            full.insert(count, size);
        }

        let (label, outputs) = (self.builder.kernel.new_label(), self.outputs(&run));
        let ends_block = run.last().is_some_and(|inst| inst.op.is_terminator());
        if !ends_block {
            run.extend(self.builder.block(|b| b.effect(Op::Break { label, values: outputs.clone() })));
        }
        // The copy computes the early scalars again, from the constant counts.
        let recomputed = early.into_iter().filter(|inst| !full.contains_key(&inst.results[0]));
        let copied = recomputed.chain(run.clone()).collect();
        let then = Copier::new(full).block(&mut self.builder.kernel, copied);
        let otherwise = rename(run, &self.renamed);
        let results = outputs.iter().map(|&output| self.builder.kernel.new_value_like(output)).collect_vec();
        self.renamed.extend(outputs.into_iter().zip(results.iter().copied()));
        self.builder.push(Op::If { label, condition, then, otherwise }, results);
        if ends_block {
            self.builder.effect(Op::Return);
        }
        self.has_copied = true;
    }

    /// The counts of live rows and columns to test, each with its value for a full tile. The map is empty unless
    /// `run` has a costly use of a `Within`. `late` holds the values that are not available before the run.
    fn counts(&self, early: &[Inst], run: &[Inst], late: &HashSet<Value>) -> BTreeMap<Value, u32> {
        let kernel = &self.builder.kernel;
        // A count that is a loop parameter starts as zero, so testing it would keep the first round out of the copy.
        let is_known = |count| !late.contains(&count) && !self.loop_params.contains(&count);
        let (mut withins, mut loaded, mut is_worth_it) = (BTreeMap::new(), HashSet::new(), false);
        for inst in ir::instructions(run) {
            let is_free = |within: &Value| match inst.op {
                Op::Select { condition, otherwise, .. } if condition == *within => {
                    !kernel.is_tile(otherwise) || loaded.contains(&withins[within])
                }
                _ => false,
            };
            is_worth_it |= inst.op.operands().iter().any(|it| withins.contains_key(it) && !is_free(it));
            match inst.op {
                Op::Load { access, .. } => loaded.extend(access.lanes.map(|it| [it.live.rows, it.live.cols])),
                Op::Within { rows, cols } if is_known(rows) && is_known(cols) => {
                    withins.insert(inst.results[0], [rows, cols]);
                }
                _ => {}
            }
        }
        let mut counts = BTreeMap::new();
        for (&within, &[rows, cols]) in withins.iter().filter(|_| is_worth_it) {
            if let Some(shape) = kernel.type_of(within).shape {
                self.assume_full(rows, shape.rows, early, &mut counts);
                self.assume_full(cols, shape.cols, early, &mut counts);
            }
        }
        counts
    }

    /// Adds `count` to `counts`. For the minimum of two counts it adds those two, which loads and stores test anyway.
    fn assume_full(&self, count: Value, size: u32, early: &[Inst], counts: &mut BTreeMap<Value, u32>) {
        let constant_of = |value| self.builder.kernel.constant_of(value);
        let is_recomputed = early.iter().any(|inst| inst.results == [count]);
        let limit = |value: &Value| constant_of(self.minima.get(value)?[1]);
        match self.minima.get(&count) {
            _ if constant_of(count).is_some() => {}
            Some(both)
                if is_recomputed && both.iter().all(|it| limit(it) == Some(u64::from(size).into())) =>
            {
                counts.extend(both.map(|count| (count, size)))
            }
            _ => _ = counts.insert(count, size),
        }
    }

    /// The values that `run` defines and that later code uses.
    fn outputs(&self, run: &[Inst]) -> Vec<Value> {
        let inner_uses = ir::instructions(run).flat_map(|inst| inst.op.operands()).counts();
        let results = run.iter().flat_map(|inst| inst.results.iter().copied());
        results.filter(|result| self.uses[result.index()] > *inner_uses.get(result).unwrap_or(&0)).collect()
    }

    /// Appends instructions of the original kernel without specializing them.
    fn append(&mut self, block: Block) {
        self.builder.kernel.body.extend(rename(block, &self.renamed));
    }
}

fn rename(mut block: Block, renamed: &HashMap<Value, Value>) -> Block {
    for Inst { op, .. } in &mut block {
        op.replace_operands(renamed);
        op.map_blocks(|inner| rename(inner, renamed));
    }
    block
}

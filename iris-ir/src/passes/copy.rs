//! Copies instructions, giving the copies values and labels of their own.

use std::collections::HashMap;

use crate::ir::{Block, Inst, Kernel, Label, Op, Value};

/// Maps the values and labels of the originals to those of the copies. What it lacks stays as it is.
#[derive(Clone, Default)]
pub(super) struct Copier {
    values: HashMap<Value, Value>,
    labels: HashMap<Label, Label>,
    /// The labels that pair up the steps of each spin loop. Its first step comes before the loop itself.
    spins: HashMap<Label, Label>,
}

impl Copier {
    /// Starts with these replacements, each of an original by another value.
    pub fn new(values: impl IntoIterator<Item = (Value, Value)>) -> Self {
        Self { values: values.into_iter().collect(), ..Self::default() }
    }

    /// What the copies use in place of `original`.
    pub fn value(&self, original: Value) -> Value {
        self.values.get(&original).copied().unwrap_or(original)
    }

    pub fn replaces(&self, original: Value) -> bool {
        self.values.contains_key(&original)
    }

    pub fn block(&mut self, kernel: &mut Kernel, block: Block) -> Block {
        block.into_iter().map(|inst| self.inst(kernel, inst)).collect()
    }

    /// `inst` must hold no pipeline and no fused group.
    pub fn inst(&mut self, kernel: &mut Kernel, mut inst: Inst) -> Inst {
        inst.op.replace_operands(&self.values);
        match &mut inst.op {
            Op::Scope { label, .. } | Op::If { label, .. } | Op::Loop { label, .. } => {
                let copy = kernel.new_label();
                self.labels.insert(std::mem::replace(label, copy), copy);
            }
            Op::Break { label, .. } | Op::Continue { label, .. } => {
                *label = *self.labels.get(label).unwrap_or(label)
            }
            Op::Spin { repeated, .. } => {
                *repeated = *self.spins.entry(*repeated).or_insert_with(|| kernel.new_label())
            }
            _ => {}
        }
        if let Op::Loop { params, .. } = &mut inst.op {
            self.define(kernel, params);
        }
        inst.op.map_blocks(|inner| self.block(kernel, inner));
        self.define(kernel, &mut inst.results);
        inst
    }

    fn define(&mut self, kernel: &mut Kernel, values: &mut [Value]) {
        for value in values {
            let copy = kernel.new_value_like(*value);
            self.values.insert(std::mem::replace(value, copy), copy);
        }
    }
}

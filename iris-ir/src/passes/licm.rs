//! Moves scalar work that is the same in every round out of loops, and translations as far out as they go, so
//! that sharing can make one of many.
//!
//! A check leaves a loop only if the first round does nothing that shows before reaching it. If that round may
//! end the loop first, as the test of a `for` does, the check fails only where the round would have gone on.

use std::collections::HashMap;

use crate::ir::{BinaryOp, Block, Builder, Inst, Kernel, Label, Op, UnaryOp, Value};

pub(super) fn run(kernel: Kernel) -> Kernel {
    let (builder, body) = Builder::reopen(kernel);
    let mut hoister = Hoister { builder, depths: HashMap::new(), open: Vec::new() };
    hoister.builder.kernel.body = hoister.block(body, false);
    hoister.builder.finish()
}

struct Hoister {
    /// Its body is only a place to build instructions in.
    builder: Builder,
    /// The position in `open` of the block that defines each value. Parameters and constants have none.
    depths: HashMap<Value, usize>,
    /// The blocks being rebuilt, outermost first. What is appended to one lands in front of the next one.
    open: Vec<OpenBlock>,
}

struct OpenBlock {
    insts: Block,
    is_loop: bool,
}

impl Hoister {
    fn block(&mut self, block: Block, is_loop: bool) -> Block {
        self.open.push(OpenBlock { insts: Block::new(), is_loop });
        for mut inst in block {
            if let Op::Loop { params, .. } = &inst.op {
                self.depths.extend(params.iter().map(|&param| (param, self.open.len())));
            }
            let is_loop = matches!(inst.op, Op::Loop { .. });
            for inner in inst.op.blocks_mut() {
                *inner = self.block(std::mem::take(inner), is_loop);
            }
            if let Op::Loop { label, params, inits, body } = &mut inst.op {
                self.hoist_checks(*label, params.iter().copied().zip(inits.iter().copied()).collect(), body);
            }
            self.place(inst);
        }
        self.open.pop().map(|block| block.insts).unwrap_or_default()
    }

    fn place(&mut self, inst: Inst) {
        let here = self.open.len() - 1;
        let outermost = inst.op.operands().into_iter().map(|operand| self.depth(operand)).max().unwrap_or(0);
        let depth = match inst.op {
            Op::Translate { .. } | Op::Reach(_) | Op::LacksAtomics(_) | Op::Query(_) => outermost,
            _ if self.is_scalar_work(&inst) => {
                (outermost..here).find(|&at| self.open[at + 1].is_loop).unwrap_or(here)
            }
            _ => here,
        };
        self.depths.extend(inst.results.iter().map(|&result| (result, depth)));
        self.open[depth].insts.push(inst);
    }

    fn depth(&self, value: Value) -> usize {
        self.depths.get(&value).copied().unwrap_or(0)
    }

    /// Whether `value` is defined outside the loop that has just been rebuilt.
    fn is_invariant(&self, value: Value) -> bool {
        self.depth(value) < self.open.len()
    }

    fn is_scalar_work(&self, inst: &Inst) -> bool {
        let is_whole_tile = matches!(inst.op, Op::Reduce { .. } | Op::Permute { .. } | Op::Dot(_));
        inst.op.is_pure() && !is_whole_tile && self.builder.kernel.lanewise_shape(inst).is_none()
    }

    /// Follows the first round in front of the loop. `first` holds the values that vary, as they are in that round.
    fn hoist_checks(&mut self, label: Label, mut first: HashMap<Value, Value>, body: &mut Block) {
        let mut goes_on = self.builder.constant(true);
        let mut hoisted = Vec::new();
        // What only the following needed is dropped after the last check.
        let mut useful = 0;
        for (index, inst) in body.iter().enumerate() {
            self.builder.location = inst.location;
            let in_first_round =
                |value| first.get(&value).copied().or(self.is_invariant(value).then_some(value));
            match &inst.op {
                &Op::Check { failed, fault }
                    if inst.op.operands().into_iter().all(|value| self.is_invariant(value)) =>
                {
                    let failed = self.builder.binary(BinaryOp::And, goes_on, failed);
                    self.builder.effect(Op::Check { failed, fault });
                    hoisted.push(index);
                    useful = self.builder.kernel.body.len();
                }
                Op::If { condition, .. } => {
                    let (Some(condition), Some(stays_if)) =
                        (in_first_round(*condition), exit_test(&inst.op, label))
                    else {
                        break;
                    };
                    let stays =
                        if stays_if { condition } else { self.builder.unary(UnaryOp::Not, condition) };
                    goes_on = self.builder.binary(BinaryOp::And, goes_on, stays);
                }
                _ if self.is_scalar_work(inst) => {
                    let (mut op, mut is_known) = (inst.op.clone(), true);
                    op.for_each_operand_mut(|operand| match in_first_round(*operand) {
                        Some(value) => *operand = value,
                        None => is_known = false,
                    });
                    if is_known {
                        let ty = self.builder.kernel.type_of(inst.results[0]);
                        first.insert(inst.results[0], self.builder.value(op, ty));
                    }
                }
                op if op.is_pure() || matches!(op, Op::Load { .. }) => {}
                _ => break,
            }
        }
        for inst in std::mem::take(&mut self.builder.kernel.body).into_iter().take(useful) {
            self.place(inst);
        }
        let mut indices = 0..;
        body.retain(|_| indices.next().is_none_or(|index| hoisted.binary_search(&index).is_err()));
    }
}

/// If `op` only tests whether to end the loop `repeated`, gives the condition's value on which the round goes on.
fn exit_test(op: &Op, repeated: Label) -> Option<bool> {
    let Op::If { label: own, then, otherwise, .. } = op else { return None };
    let stays = |arm: &Block| match arm.as_slice() {
        [Inst { op: Op::Break { label, .. }, .. }] => Some(label == own),
        [Inst { op: Op::Continue { label, .. }, .. }] => (*label != repeated).then_some(false),
        [Inst { op: Op::Return, .. }] => Some(false),
        _ => None,
    };
    let stays_if_true = stays(then)?;
    (stays_if_true != stays(otherwise)?).then_some(stays_if_true)
}

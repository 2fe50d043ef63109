//! Loop-invariant code motion, for scalar arithmetic and checks. Translations and other lookups move out of branches
//! too, as far as their operands allow, so that CSE can merge them.
//!
//! A check moves out of a loop only if the first round has no side effect before it. If that round may exit the loop
//! before the check, as the test of a `for` loop does, the moved check fails only if the round would not have exited.

use std::collections::HashMap;

use crate::ir::{BinaryOp, Block, Builder, Class, Inst, Kernel, Label, Op, UnaryOp, Value};

pub(super) fn run(kernel: Kernel) -> Kernel {
    let (builder, body) = Builder::reopen(kernel);
    let mut hoister = Hoister { builder, depths: HashMap::new(), open: Vec::new() };
    Kernel { body: hoister.block(body, false), ..hoister.builder.kernel }
}

struct Hoister {
    /// Its body is scratch space for the instructions that `hoist_checks` creates.
    builder: Builder,
    /// The position in `open` of the block that defines each value. Parameters and constants have none.
    depths: HashMap<Value, usize>,
    /// The blocks being rebuilt, outermost first. An instruction appended to one lands before the next block.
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
            self.depths.extend(inst.op.params().iter().map(|&param| (param, self.open.len())));
            let is_loop = matches!(inst.op, Op::Loop { .. });
            inst.op.map_blocks(|inner| self.block(inner, is_loop));
            if let Op::Loop { label, params, inits, body } = &mut inst.op {
                self.hoist_checks(*label, params.iter().copied().zip(inits.iter().copied()).collect(), body);
            }
            self.place(inst);
        }
        self.open.pop().map(|block| block.insts).unwrap_or_default()
    }

    /// Appends `inst` to the outermost open block to which it should move.
    fn place(&mut self, inst: Inst) {
        let here = self.open.len() - 1;
        let outermost = inst.op.operands().into_iter().map(|operand| self.depth(operand)).max().unwrap_or(0);
        let depth = match inst.op.effects().class {
            Class::Lookup => outermost,
            _ if self.is_pure_scalar(&inst) => {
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

    fn is_pure_scalar(&self, inst: &Inst) -> bool {
        let is_cross_lane = inst.op.effects().class == Class::CrossLane;
        inst.op.is_pure() && !is_cross_lane && self.builder.kernel.lanewise_shape(inst).is_none()
    }

    /// Moves invariant checks in front of the loop, by replaying the scalar work of its first round there. `first` maps
    /// each value that varies to its value in the first round.
    fn hoist_checks(&mut self, label: Label, mut first: HashMap<Value, Value>, body: &mut Block) {
        let mut goes_on = self.builder.constant(true);
        let mut hoisted = Vec::new();
        // The length of the replay up to the last moved check. The rest of the replay is dropped.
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
                _ if self.is_pure_scalar(inst) => {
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
                op if op.has_side_effect() => break,
                _ => {}
            }
        }
        for inst in std::mem::take(&mut self.builder.kernel.body).into_iter().take(useful) {
            self.place(inst);
        }
        let mut indices = 0..;
        body.retain(|_| indices.next().is_none_or(|index| hoisted.binary_search(&index).is_err()));
    }
}

/// If `op` does nothing but test whether to exit the loop `repeated`, returns the condition's value that stays in it.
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

//! Gathers runs of lane-wise tile operations into groups, each of which becomes one loop over the lanes.
//!
//! The pass reads a block in order, with at most one group open. A lane-wise operation joins that group if it can.
//! Any other operation moves in front of the group if that cannot be observed, is deferred until after the group if
//! it is pure and uses the group's values, and otherwise closes the group.

mod guard;

use std::collections::{HashMap, HashSet};

use super::fold::Simplifier;
use super::{Optimize, Origins};
use crate::ir::{self, Block, Builder, Cost, Inst, Kernel, Op, Region, Shape, Value};
use guard::{Admission, Guard};

/// The most operations that a group repeats in order to avoid storing one tile between groups.
const MAX_REMATERIALIZED: u32 = 8;

pub(super) fn run(kernel: Kernel, optimize: Optimize) -> Kernel {
    let ungrouped = ir::instructions(&kernel.body).filter(|inst| kernel.lanewise_shape(inst).is_none());
    let (needed_whole, uses) = (ungrouped.flat_map(|inst| inst.op.operands()).collect(), kernel.use_counts());
    let origins = Origins::new(&kernel);
    let (builder, body) = Builder::reopen(kernel);
    let out = Simplifier::new(builder, true);
    let mut fuser = Fuser { out, optimize, origins, uses, needed_whole, ..Fuser::default() };
    let mut kernel = Kernel { body: fuser.block(body), ..fuser.out.builder.kernel };
    list_results(&mut kernel.body, &mut vec![false; kernel.values.len()]);
    kernel
}

#[derive(Default)]
struct Fuser {
    /// What is appended here lands in front of the open group.
    out: Simplifier,
    optimize: Optimize,
    origins: Origins,
    /// How often each value is used.
    uses: Vec<usize>,
    /// The operands of the operations that are in no group.
    needed_whole: HashSet<Value>,
    /// The tiles that are cheaper to recompute in each group than to store: the instruction that defines each, and
    /// the number of operations that recomputing it takes.
    rematerialized: HashMap<Value, (Inst, u32)>,
    /// The shape and the contents of the open group.
    open: Option<(Shape, Group)>,
}

#[derive(Default)]
struct Group {
    body: Block,
    /// Maps each tile that is available in the body to its value there: itself, or its rematerialized copy.
    tiles: HashMap<Value, Value>,
    /// How many uses of the tiles that the body defines are still to come.
    pending_uses: usize,
    guard: Guard,
    can_fault: bool,
    /// Pure operations that must follow the group, and their results.
    deferred: Block,
    deferred_values: HashSet<Value>,
}

impl Fuser {
    fn block(&mut self, block: Block) -> Block {
        let mark = self.out.mark();
        self.out.builder.open_block();
        for inst in block {
            match self.out.builder.kernel.lanewise_shape(&inst) {
                Some(shape) => self.lanewise(inst, shape),
                None => self.ungrouped(inst),
            }
        }
        self.out.forget(mark);
        self.out.builder.close_block()
    }

    fn lanewise(&mut self, inst: Inst, shape: Shape) {
        if self.optimize == Optimize::Off {
            self.join(inst, shape);
            return self.close();
        }
        if let Some(cost) = self.rematerialization_cost(&inst) {
            self.rematerialized.insert(inst.results[0], (inst.clone(), cost));
            if !self.needed_whole.contains(&inst.results[0]) {
                return;
            }
        }
        if self.open.as_ref().is_some_and(|(open, group)| *open != shape || !self.fits(group, &inst)) {
            self.close();
        }
        self.join(inst, shape);
    }

    /// The cost of recomputing the result of `inst` from scalars, if that is cheap.
    fn rematerialization_cost(&self, inst: &Inst) -> Option<u32> {
        if inst.op.effects().cost > Cost::Cheap {
            return None;
        }
        let tiles = inst.op.operands().into_iter().filter(|&value| self.out.is_tile(value));
        let cost = 1 + tiles.map(|tile| Some(self.rematerialized.get(&tile)?.1)).sum::<Option<u32>>()?;
        (cost <= MAX_REMATERIALIZED).then_some(cost)
    }

    fn fits(&self, group: &Group, inst: &Inst) -> bool {
        let is_admitted = match group.guard.admission(&self.origins, &inst.op) {
            Admission::Free => true,
            // A run-time test pays only if closing the group would mean storing a tile.
            Admission::Tested | Admission::AfterBarrier => group.pending_uses > 0,
            Admission::Refused => false,
        };
        is_admitted && !self.uses_deferred(group, inst)
    }

    fn uses_deferred(&self, group: &Group, inst: &Inst) -> bool {
        inst.op.operands().iter().any(|operand| match self.rematerialized.get(operand) {
            Some((definition, _)) => self.uses_deferred(group, definition),
            None => group.deferred_values.contains(operand),
        })
    }

    fn join(&mut self, inst: Inst, shape: Shape) {
        let (_, mut group) = self.open.take().unwrap_or((shape, Group::default()));
        self.out.builder.location = inst.location;
        if group.guard.admit(&mut self.out, &self.origins, &inst.op) == Admission::AfterBarrier {
            group.body.push(Inst { op: Op::Barrier, results: Vec::new(), location: inst.location });
        }
        group.can_fault |= inst.op.effects().faults;
        group.pending_uses -= inst.op.operands().iter().filter(|operand| group.defines(**operand)).count();
        group.pending_uses += inst.results.iter().map(|result| self.uses[result.index()]).sum::<usize>();
        group.tiles.extend(inst.results.iter().map(|&result| (result, result)));
        self.append(&mut group, inst);
        self.open = Some((shape, group));
    }

    /// Appends `inst` to `group`, after rematerializing those of its operands that the group lacks.
    fn append(&mut self, group: &mut Group, mut inst: Inst) {
        inst.op.for_each_operand_mut(|operand| {
            if let Some(&local) = group.tiles.get(operand) {
                *operand = local;
            } else if let Some((definition, _)) = self.rematerialized.get(operand) {
                let copy = self.out.builder.kernel.new_value_like(*operand);
                self.append(group, Inst { results: vec![copy], ..definition.clone() });
                group.tiles.insert(std::mem::replace(operand, copy), copy);
            }
        });
        group.body.push(inst);
    }

    /// Places an instruction that belongs in no group.
    fn ungrouped(&mut self, mut inst: Inst) {
        if let Some((_, group)) = &mut self.open {
            let is_from_group =
                |value: &Value| group.defines(*value) || group.deferred_values.contains(value);
            let depends = inst.op.operands().iter().any(is_from_group);
            if depends && inst.op.is_pure() {
                group.deferred_values.extend(&inst.results);
                return group.deferred.push(inst);
            }
            if depends || !group.commutes_with(&inst.op) {
                self.close();
            }
        }
        inst.op.map_blocks(|inner| self.block(inner));
        self.out.builder.kernel.body.push(inst);
    }

    fn close(&mut self) {
        let Some((shape, Group { body, guard, deferred, .. })) = self.open.take() else { return };
        let independent = guard.independent.unwrap_or_else(|| self.out.builder.constant(true));
        self.out.builder.location = body[0].location;
        self.out.builder.effect(Op::Fused { shape, independent, body });
        self.out.builder.kernel.body.extend(deferred);
    }
}

impl Group {
    /// Whether the group has the original definition of `tile`, as opposed to a rematerialized copy.
    fn defines(&self, tile: Value) -> bool {
        self.tiles.get(&tile) == Some(&tile)
    }

    /// Whether `op`, which follows the group and uses none of its values, may run before it.
    fn commutes_with(&self, op: &Op) -> bool {
        let effects = op.effects();
        let conflicts = effects.is_pinned
            || effects.reads == Some(Region::Unknown)
            || effects.writes.is_some() && !self.guard.is_empty()
            || (effects.reads.is_some() || effects.exits) && self.guard.writes()
            || effects.faults && self.can_fault;
        !conflicts
    }
}

/// Sets the results of each group to the values that later code uses. It walks backwards, to see the uses first.
fn list_results(block: &mut Block, used_later: &mut [bool]) {
    for inst in block.iter_mut().rev() {
        if let Op::Fused { body, .. } = &inst.op {
            let defined = body.iter().flat_map(|inner| inner.results.iter().copied());
            inst.results = defined.filter(|value| used_later[value.index()]).collect();
        }
        for inner in inst.op.blocks_mut() {
            list_results(inner, used_later);
        }
        inst.op.for_each_operand_mut(|operand| used_later[operand.index()] = true);
    }
}

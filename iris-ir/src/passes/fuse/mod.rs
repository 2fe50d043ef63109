//! Gathers runs of lane-wise tile operations into groups, each of which is one pass over the lanes.
//!
//! A block is read in order, with one group open. A lane-wise operation joins it if it can. Any other moves in
//! front of it if nobody could tell, waits behind it if it is pure and needs its values, or else closes it.

mod guard;

use std::collections::{HashMap, HashSet};

use super::Optimize;
use super::fold::Values;
use crate::ir::{self, BinaryOp, Block, Builder, Inst, Kernel, Op, Shape, UnaryOp, Value};
use guard::{Admission, Guard};

/// The most operations that a group repeats to spare keeping one tile.
const MAX_RECIPE_COST: u32 = 8;

pub(super) fn run(kernel: Kernel, optimize: Optimize) -> Kernel {
    let (mut uses, mut needed_whole) = (vec![0; kernel.values.len()], HashSet::new());
    ir::walk(&kernel.body, &mut |inst| {
        let operands = inst.op.operands();
        operands.iter().for_each(|operand| uses[operand.index()] += 1);
        if kernel.lanewise_shape(inst).is_none() {
            needed_whole.extend(operands);
        }
    });
    let (builder, body) = Builder::reopen(kernel);
    let mut fuser = Fuser {
        values: Values::new(builder, true),
        optimize,
        uses,
        needed_whole,
        recipes: HashMap::new(),
        open: None,
    };
    fuser.block(body);
    let mut kernel = fuser.values.builder.finish();
    let mut used_later = vec![false; kernel.values.len()];
    list_results(&mut kernel.body, &mut used_later);
    kernel
}

struct Fuser {
    /// Appends in front of the open group.
    values: Values,
    optimize: Optimize,
    /// How often each value is read.
    uses: Vec<usize>,
    /// The operands of operations that are in no group.
    needed_whole: HashSet<Value>,
    recipes: HashMap<Value, Recipe>,
    open: Option<Group>,
}

/// How to make a tile from scalars and other such tiles, more cheaply than keeping it.
struct Recipe {
    inst: Inst,
    cost: u32,
}

struct Group {
    shape: Shape,
    body: Block,
    /// The tiles that the body has, each under the name that it has there.
    tiles: HashMap<Value, Value>,
    /// How many reads of those tiles are still to come.
    awaited: usize,
    guard: Guard,
    reports: bool,
    /// Pure operations that follow the group, and their results.
    behind: Block,
    behind_values: HashSet<Value>,
}

impl Fuser {
    fn block(&mut self, block: Block) {
        for inst in block {
            match self.values.builder.kernel.lanewise_shape(&inst) {
                Some(shape) => self.lanewise(inst, shape),
                None => self.whole(inst),
            }
        }
    }

    fn lanewise(&mut self, inst: Inst, shape: Shape) {
        if self.optimize == Optimize::Off {
            self.join(inst, shape);
            return self.close();
        }
        if let Some(cost) = self.recipe_cost(&inst) {
            let result = inst.results[0];
            self.recipes.insert(result, Recipe { inst: inst.clone(), cost });
            if !self.needed_whole.contains(&result) {
                return;
            }
        }
        if self.open.as_ref().is_some_and(|group| !self.fits(group, &inst, shape)) {
            self.close();
        }
        self.join(inst, shape);
    }

    fn recipe_cost(&self, inst: &Inst) -> Option<u32> {
        let is_slow =
            matches!(inst.op, Op::Binary(BinaryOp::Div | BinaryOp::Rem, ..) | Op::Unary(UnaryOp::Sqrt, _));
        if is_slow || !inst.op.is_arithmetic() {
            return None;
        }
        let tiles = inst
            .op
            .operands()
            .into_iter()
            .filter(|&value| self.values.builder.kernel.type_of(value).shape.is_some());
        let cost = 1 + tiles.map(|tile| Some(self.recipes.get(&tile)?.cost)).sum::<Option<u32>>()?;
        (cost <= MAX_RECIPE_COST).then_some(cost)
    }

    fn fits(&self, group: &Group, inst: &Inst, shape: Shape) -> bool {
        let is_admitted = match group.guard.admission(&inst.op) {
            Admission::Free => true,
            // A test is worth its cost only where it spares keeping a tile.
            Admission::Tested | Admission::AfterBarrier => group.awaited > 0,
            Admission::Refused => false,
        };
        group.shape == shape && is_admitted && !self.needs_behind(group, inst)
    }

    fn needs_behind(&self, group: &Group, inst: &Inst) -> bool {
        inst.op.operands().iter().any(|operand| match self.recipes.get(operand) {
            Some(recipe) => self.needs_behind(group, &recipe.inst),
            None => group.behind_values.contains(operand),
        })
    }

    fn join(&mut self, inst: Inst, shape: Shape) {
        let mut group = self.open.take().unwrap_or_else(|| Group {
            shape,
            body: Block::new(),
            tiles: HashMap::new(),
            awaited: 0,
            guard: Guard::default(),
            reports: false,
            behind: Block::new(),
            behind_values: HashSet::new(),
        });
        self.values.builder.location = inst.location;
        if group.guard.admit(&mut self.values, &inst.op) == Admission::AfterBarrier {
            group.body.push(Inst { op: Op::Barrier, results: Vec::new(), location: inst.location });
        }
        group.reports |= matches!(inst.op, Op::Report { .. });
        group.awaited -= inst.op.operands().iter().filter(|operand| group.defines(**operand)).count();
        group.awaited += inst.results.iter().map(|result| self.uses[result.index()]).sum::<usize>();
        group.tiles.extend(inst.results.iter().map(|&result| (result, result)));
        self.append(&mut group, inst);
        self.open = Some(group);
    }

    /// Appends `inst`, after the recipes for those of its operands that the group lacks.
    fn append(&mut self, group: &mut Group, mut inst: Inst) {
        inst.op.for_each_operand_mut(|operand| {
            if let Some(&local) = group.tiles.get(operand) {
                *operand = local;
            } else if let Some(recipe) = self.recipes.get(operand) {
                let values = &mut self.values.builder.kernel.values;
                let copy = Value(values.len() as u32);
                values.push(values[operand.index()].clone());
                self.append(group, Inst { results: vec![copy], ..recipe.inst.clone() });
                group.tiles.insert(std::mem::replace(operand, copy), copy);
            }
        });
        group.body.push(inst);
    }

    /// Places an instruction that belongs in no group.
    fn whole(&mut self, mut inst: Inst) {
        if let Some(group) = &mut self.open {
            let is_from_group = |value: &Value| group.defines(*value) || group.behind_values.contains(value);
            let depends = inst.op.operands().iter().any(is_from_group);
            if depends && inst.op.is_pure() {
                group.behind_values.extend(&inst.results);
                return group.behind.push(inst);
            }
            if depends || !group.lets_pass(&inst.op) {
                self.close();
            }
        }
        for inner in inst.op.blocks_mut() {
            let mark = self.values.mark();
            self.values.builder.open_block();
            self.block(std::mem::take(inner));
            *inner = self.values.builder.close_block();
            self.values.forget(mark);
        }
        self.values.builder.kernel.body.push(inst);
    }

    fn close(&mut self) {
        let Some(Group { shape, body, guard, behind, .. }) = self.open.take() else { return };
        let independent = guard.independent().unwrap_or_else(|| self.values.builder.constant(true));
        self.values.builder.location = body[0].location;
        self.values.builder.effect(Op::Fused { shape, independent, body });
        self.values.builder.kernel.body.extend(behind);
    }
}

impl Group {
    /// Whether the one definition of `tile` is here, and not a copy of its recipe.
    fn defines(&self, tile: Value) -> bool {
        self.tiles.get(&tile) == Some(&tile)
    }

    /// Whether `op`, which comes after the group and needs none of its values, may run before it.
    fn lets_pass(&self, op: &Op) -> bool {
        match op {
            Op::Load { .. } => !self.guard.writes(),
            Op::Store { .. } => self.guard.is_empty(),
            Op::Report { .. } => !self.reports,
            Op::Check { .. } => !self.reports && !self.guard.writes(),
            op => op.is_pure(),
        }
    }
}

/// Gives each group its results. Going backwards, every use is seen before the definition.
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

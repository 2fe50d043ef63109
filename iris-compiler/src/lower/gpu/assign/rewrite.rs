//! Makes each operand arrive in the layout that its operation needs, and cuts fused groups where the layout changes.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::{Layouts, Need, Rules};
use crate::ir::{
    Block, Builder, Class, Constant, Cost, Dot, Inst, Kernel, LocationId, Op, Permutation, Scalar,
};
use crate::ir::{Shape, Source, Type, Value, instructions};
use crate::layout::Layout;
use crate::lower::gpu::dot::{Side, Tiling};
use crate::lower::gpu::permute::AxisMap;

/// The most operations that are repeated in another layout in order to avoid a conversion.
const MAX_REPEATED: u32 = 16;

pub(super) fn run(rules: &Rules<'_>, layouts: Layouts) -> (Kernel, Layouts) {
    let (builder, body) = Builder::reopen(rules.kernel.clone());
    let (open, depths, recipes) = Default::default();
    let (uses, abandoned) = (rules.kernel.use_counts(), abandoned_layouts(rules, &layouts));
    let mut rewriter = Rewriter { rules, builder, layouts, uses, abandoned, open, depths, recipes };
    let body = rewriter.block(body, false);
    (Kernel { body, ..rewriter.builder.kernel }, rewriter.layouts)
}

/// The tiles that no use takes in their own layout.
fn abandoned_layouts(rules: &Rules<'_>, layouts: &Layouts) -> HashSet<Value> {
    let mut abandoned: HashSet<_> = layouts.keys().copied().collect();
    for inst in instructions(&rules.kernel.body) {
        for (operand, need) in inst.op.operands().into_iter().zip(rules.needs(inst, layouts)) {
            if !matches!(need, Some((layout, Need::Required)) if layouts.get(&operand) != Some(&layout)) {
                abandoned.remove(&operand);
            }
        }
    }
    abandoned
}

struct Rewriter<'a> {
    rules: &'a Rules<'a>,
    /// It only makes values. Instructions go to the `open` blocks.
    builder: Builder,
    layouts: Layouts,
    uses: Vec<usize>,
    abandoned: HashSet<Value>,
    /// The blocks around the current instruction, outermost first.
    open: Vec<OpenBlock>,
    /// For each value, the index of the open block that defines it.
    depths: HashMap<Value, usize>,
    /// The tiles that are cheaper to compute again than to convert, with how many operations that takes.
    recipes: HashMap<Value, (Inst, u32)>,
}

#[derive(Default)]
struct OpenBlock {
    body: Block,
    /// Whether it is the body of a loop or of a pipeline.
    repeats: bool,
    /// The tiles that it has made available in other layouts.
    converted: HashMap<(Value, Layout), Value>,
    /// By a factor's tile, live rows and live columns, its copy with zeros in the dead lanes.
    zeroed: HashMap<[Value; 3], Value>,
}

impl Rewriter<'_> {
    fn block(&mut self, block: Block, repeats: bool) -> Block {
        self.open.push(OpenBlock { repeats, ..OpenBlock::default() });
        for mut inst in block {
            self.builder.location = inst.location;
            if let Op::Fused { shape, independent, body } = inst.op {
                self.group(shape, independent, body, inst.location);
                continue;
            }
            self.meet_needs(&mut inst);
            if let Op::Dot(dot) = &mut inst.op {
                self.hoist_first_factor(dot);
            }
            self.depths.extend(inst.op.params().iter().map(|&param| (param, self.open.len())));
            let repeats = matches!(inst.op, Op::Loop { .. } | Op::Pipeline { .. });
            for inner in inst.op.blocks_mut() {
                *inner = self.block(std::mem::take(inner), repeats);
            }
            self.note(&inst);
            self.append(self.open.len() - 1, inst);
        }
        self.open.pop().unwrap_or_default().body
    }

    /// Appends one group for each run of `body` that works in one layout.
    fn group(&mut self, shape: Shape, independent: Value, body: Block, location: LocationId) {
        let mut layout = None;
        let runs = body.into_iter().map(|inst| {
            // A barrier stays with the operations before it.
            layout = self.rules.working_layout(&inst, &self.layouts).or(layout.take());
            (layout.clone(), inst)
        });
        let runs = runs.collect_vec().into_iter().chunk_by(|(layout, _)| layout.clone());
        for (_, run) in &runs {
            let mut body = run.map(|(_, inst)| inst).collect_vec();
            let inner_uses = body.iter().flat_map(|inst| inst.op.operands()).counts();
            let defined = body.iter().flat_map(|inst| inst.results.iter().copied());
            let results =
                defined.filter(|it| self.uses[it.index()] > *inner_uses.get(it).unwrap_or(&0)).collect();
            for inst in &mut body {
                self.meet_needs(inst);
                self.note(inst);
            }
            let op = Op::Fused { shape, independent, body };
            self.append(self.open.len() - 1, Inst { op, results, location });
        }
    }

    /// Records where `inst` defines its results, and how to compute them again if that is cheap.
    fn note(&mut self, inst: &Inst) {
        self.depths.extend(inst.results.iter().map(|&result| (result, self.open.len() - 1)));
        let Some(&result) = inst.results.first().filter(|&&result| self.builder.kernel.is_tile(result))
        else {
            return;
        };
        let (effects, operands) = (inst.op.effects(), inst.op.operands().into_iter());
        let cost = match inst.op {
            _ if self.rules.broadcast_loads.contains(&result) => None,
            Op::Permute { from, by, .. } => AxisMap::of(from, by, self.rules.shape_of(result))
                .filter(|axes| axes.is_broadcast())
                .map(|_| 0),
            _ if matches!(effects.class, Class::Arithmetic | Class::Position)
                && effects.cost <= Cost::Cheap =>
            {
                let tiles = operands.filter(|&operand| self.builder.kernel.is_tile(operand));
                tiles.map(|tile| Some(self.recipes.get(&tile)?.1)).sum()
            }
            _ => None,
        };
        if let Some(cost) = cost.filter(|&cost| cost < MAX_REPEATED) {
            self.recipes.insert(result, (inst.clone(), cost + 1));
        }
    }

    fn meet_needs(&mut self, inst: &mut Inst) {
        let mut needs = self.rules.needs(inst, &self.layouts).into_iter();
        inst.op.for_each_operand_mut(|operand| {
            if let Some((layout, Need::Required)) = needs.next().flatten() {
                *operand = self.in_layout(*operand, &layout);
            }
        });
    }

    /// Returns `tile`, or a new value with the same lanes, in `layout`.
    fn in_layout(&mut self, tile: Value, layout: &Layout) -> Value {
        if self.layouts.get(&tile).is_none_or(|had| had == layout) {
            return tile;
        }
        let key = (tile, layout.clone());
        if let Some(&known) = self.open.iter().find_map(|block| block.converted.get(&key)) {
            return known;
        }
        let (ty, innermost) = (self.builder.kernel.type_of(tile), self.open.len() - 1);
        let (op, depth) = match self.recipes.get(&tile).map(|(inst, _)| inst.op.clone()) {
            Some(op @ Op::Permute { .. }) => (op, innermost),
            Some(mut op) => {
                op.for_each_operand_mut(|operand| *operand = self.in_layout(*operand, layout));
                (op, innermost)
            }
            None => {
                let from = ty.shape.unwrap_or(Shape::line(1));
                let by = Permutation { offset: 0, row_step: from.cols, col_step: 1 };
                // A conversion before any branch frees the old registers, and serves all the branches.
                let early = self.depths.get(&tile).copied().filter(|_| self.abandoned.contains(&tile));
                (Op::Permute { tile, from, by }, early.unwrap_or_else(|| self.outside_loops(&[tile])))
            }
        };
        let value = self.define(depth, op, ty, layout);
        self.open[depth].converted.insert(key, value);
        value
    }

    /// Prepares a product's first factor before the loop, if it is the same in every round. Attention's queries are.
    fn hoist_first_factor(&mut self, dot: &mut Dot) {
        let (factor, tiling) = (dot.a, Tiling::new(dot, self.rules.plan));
        let Source::Tile(mut tile) = factor.source else { return };
        let Some((layout, had)) =
            tiling.preferred_layout(factor, Side::A).zip(self.layouts.get(&tile).cloned())
        else {
            return;
        };
        let depth = self.outside_loops(&[tile, factor.rows, factor.cols]);
        if depth == self.open.len() - 1 || factor.shape.cols == 1 {
            return;
        }
        let (ty, [rows, cols]) = (self.builder.kernel.type_of(tile), factor.source_extent());
        let key = [tile, rows, cols];
        tile = self.open[depth].zeroed.get(&key).copied().unwrap_or_else(|| {
            let inside =
                self.define(depth, Op::Within { rows, cols }, Type { scalar: Scalar::Bool, ..ty }, &had);
            let zero = self.builder.constant(Constant::new(ty.scalar, 0));
            self.define(depth, Op::Select { condition: inside, then: tile, otherwise: zero }, ty, &had)
        });
        self.open[depth].zeroed.insert(key, tile);
        dot.a.source = Source::Tile(self.in_layout(tile, &layout));
        [dot.a.rows, dot.a.cols] =
            [factor.shape.rows, factor.shape.cols].map(|size| self.builder.constant(u64::from(size)));
    }

    /// The open block in which to compute something from `operands`. If a loop lies between, that is the block that
    /// defines them, where later loops can share the result. Otherwise it is the innermost.
    fn outside_loops(&self, operands: &[Value]) -> usize {
        let defined =
            operands.iter().filter_map(|operand| self.depths.get(operand)).copied().max().unwrap_or(0);
        let is_invariant = self.open[defined + 1..].iter().any(|block| block.repeats);
        if is_invariant { defined } else { self.open.len() - 1 }
    }

    /// Appends `op` to an open block, in a group of its own if it works lane by lane. Returns its result.
    fn define(&mut self, depth: usize, op: Op, ty: Type, layout: &Layout) -> Value {
        let (value, location) = (self.builder.kernel.new_value(ty), self.builder.location);
        let mut inst = Inst { op, results: vec![value], location };
        if let Some(shape) = self.builder.kernel.lanewise_shape(&inst) {
            let op = Op::Fused { shape, independent: self.builder.constant(true), body: vec![inst] };
            inst = Inst { op, results: vec![value], location };
        }
        self.layouts.insert(value, layout.clone());
        self.depths.insert(value, depth);
        self.append(depth, inst);
        value
    }

    fn append(&mut self, depth: usize, inst: Inst) {
        self.open[depth].body.push(inst);
    }
}

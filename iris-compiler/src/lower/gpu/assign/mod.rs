//! The layout pass. It gives every tile a layout, and inserts a conversion wherever an operation needs another.
//!
//! After it, all the tiles of a fused group have one layout, and so have both ends of a jump. A conversion is a
//! `Permute` that leaves every lane at its position.

mod broadcast;
mod describe;
mod infer;
mod rewrite;

use std::collections::{HashMap, HashSet};

use super::convert::ANYWHERE;
use super::dot::{Side, Tiling};
use super::fetch;
use super::permute::AxisMap;
use super::plan::{KernelPlan, MAX_UNROLLED_LANES};
use crate::ir::{Class, Inst, Kernel, Label, Op, Permutation, Shape, Source, Value, instructions};
use crate::layout::{Layout, extent};
pub use describe::describe_layouts;

/// The most loads that a thread makes of a row that it broadcasts. A conversion is shorter than more of them.
const MAX_BROADCAST_LOADS: u32 = 8;

/// The layout of each tile.
pub type Layouts = HashMap<Value, Layout>;

pub fn run(kernel: &Kernel, plan: &KernelPlan) -> (Kernel, Layouts) {
    let labelled = instructions(&kernel.body).filter_map(|inst| Some((inst.op.label()?, inst)));
    let targets = labelled.map(|(label, inst)| (label, [inst.results.clone(), inst.op.params().to_vec()]));
    let rules = &Rules {
        kernel,
        plan,
        targets: targets.collect(),
        broadcast_loads: broadcast::broadcast_loads(kernel),
    };
    rewrite::run(rules, infer::run(rules))
}

/// What each operation asks of its operands' layouts.
struct Rules<'a> {
    kernel: &'a Kernel,
    plan: &'a KernelPlan,
    /// For each construct, the values that a `Break` defines and those that a `Continue` does.
    targets: HashMap<Label, [Vec<Value>; 2]>,
    /// The loads that need not have the blocked layout, and the values up to their [`broadcast`]s.
    broadcast_loads: HashSet<Value>,
}

/// How much an operation needs an operand to have a layout.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Required,
    /// Its lowering converts the operand if it must, but this layout costs least.
    Preferred,
}

impl Rules<'_> {
    fn shape_of(&self, tile: Value) -> Shape {
        self.kernel.type_of(tile).shape.unwrap_or(Shape::line(1))
    }

    /// The layout in which a lane-wise operation, an atomic or a reduction works, if that is known yet.
    fn working_layout(&self, inst: &Inst, layouts: &Layouts) -> Option<Layout> {
        let known = |value: &Value| layouts.get(value).cloned();
        match inst.op {
            Op::Load { .. } if self.broadcast_loads.contains(&inst.results[0]) => known(&inst.results[0]),
            Op::Load { access, .. }
            | Op::Store { access, .. }
            | Op::Atomic { access, .. }
            | Op::Poll { access, .. } => Some(self.plan.blocked(access.shape()?)),
            Op::Report { lanes: Some((shape, _)), .. } | Op::Reduce { shape, .. } => {
                Some(inst.op.operands().iter().find_map(known).unwrap_or_else(|| self.plan.blocked(shape)))
            }
            _ if matches!(inst.op.effects().class, Class::Arithmetic | Class::Position) => {
                known(inst.results.first()?)
            }
            _ => None,
        }
    }

    /// The layout of its source in which a permutation whose `result` has `layout` moves nothing, if the source can have
    /// it.
    fn free_source(&self, result: Value, layout: &Layout, from: Shape, by: Permutation) -> Option<Layout> {
        let sources = AxisMap::of(from, by, self.shape_of(result))?.sources(layout);
        let source = sources.then(|bit| if bit == ANYWHERE { 0 } else { bit }).without_copies();
        let (lanes, has_copies) = (source.registers.size(), layout.threads.bases.contains(&0));
        let is_loadable = !has_copies && lanes / source.run_length() <= MAX_BROADCAST_LOADS;
        let is_usable = source.span() == extent(from) && lanes <= MAX_UNROLLED_LANES;
        (is_usable && (is_loadable || !self.broadcast_loads.contains(&result))).then_some(source)
    }

    /// For each operand of `inst`, in order, the layout that it should have, if that is known yet. Scalars have none.
    fn needs(&self, inst: &Inst, layouts: &Layouts) -> Vec<Option<(Layout, Need)>> {
        let required = |layout: Option<Layout>| layout.map(|layout| (layout, Need::Required));
        let like =
            |values: &[Value]| values.iter().map(|value| required(layouts.get(value).cloned())).collect();
        let operands = inst.op.operands();
        let all = |need| vec![need; operands.len()];
        let needs = match inst.op {
            Op::Loop { ref params, .. } => like(params),
            Op::Break { label, .. } => like(&self.targets[&label][0]),
            Op::Continue { label, .. } => like(&self.targets[&label][1]),
            Op::Fetch { slot, .. } => all(Some((fetch::slot_layout(self.plan, slot), Need::Required))),
            Op::Permute { from, by, .. } => {
                let source = layouts
                    .get(&inst.results[0])
                    .and_then(|it| self.free_source(inst.results[0], it, from, by));
                all(source.map(|layout| (layout, Need::Preferred)))
            }
            Op::Dot(dot) => {
                let tiling = Tiling::new(&dot, self.plan);
                let factors = [(dot.a, Side::A), (dot.b, Side::B)];
                let preferred = |value| {
                    let &(factor, side) = factors.iter().find(|it| it.0.source == Source::Tile(value))?;
                    Some((tiling.preferred_layout(factor, side)?, Need::Preferred))
                };
                // The accumulator is the last operand.
                let mut needs = Vec::from_iter(operands[..operands.len() - 1].iter().copied().map(preferred));
                needs.push(required(Some(tiling.result_layout())));
                needs
            }
            _ => all(required(self.working_layout(inst, layouts))),
        };
        operands
            .iter()
            .zip(needs)
            .map(|(&operand, need)| need.filter(|_| self.kernel.is_tile(operand)))
            .collect()
    }
}

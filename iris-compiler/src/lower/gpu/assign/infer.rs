//! Chooses the layouts.
//!
//! Loads and products fix the layouts of their results, and those flow forwards. Where two meet, the one that is costlier
//! to leave wins. A tile that neither reaches, such as a broadcast or an iota, takes the layout that its last use wants.

use std::collections::{HashMap, HashSet};

use super::{Layouts, Rules};
use crate::ir::{Class, Inst, Op, Value, copies, instructions, reachable};
use crate::layout::{Layout, transposed};
use crate::lower::gpu::dot::{Tiling, tile_flow};
use crate::lower::gpu::permute::AxisMap;
use crate::lower::gpu::plan::MAX_UNROLLED_LANES;
use crate::lower::gpu::reduce::result_layout;

/// Where a layout comes from. A later one wins over an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Access,
    Reduction,
    Product,
    /// A product's result has met a loaded tile, and no product needs the outcome. The outcome will be stored in the
    /// load's layout, so converting the product's result now saves converting twice.
    Epilogue,
}

pub(super) fn run(rules: &Rules<'_>) -> Layouts {
    let mut layouts = forwards(rules);
    let all: Vec<_> = instructions(&rules.kernel.body).collect();
    // The first sweep only follows what is known, so that a loop's parameter learns from its uses before a `Continue`
    // asks about it.
    for is_final in [false, true] {
        for &inst in all.iter().rev() {
            if is_final {
                default_results(rules, inst, &mut layouts);
            }
            for (operand, need) in inst.op.operands().into_iter().zip(rules.needs(inst, &layouts)) {
                if let Some((layout, _)) = need {
                    layouts.entry(operand).or_insert(layout);
                }
            }
        }
    }
    layouts
}

/// Gives the blocked layout to each tile that `inst` defines and that has none yet.
fn default_results(rules: &Rules<'_>, inst: &Inst, layouts: &mut Layouts) {
    for &value in inst.results.iter().chain(inst.op.params()) {
        if let Some(shape) = rules.kernel.type_of(value).shape {
            layouts.entry(value).or_insert_with(|| rules.plan.blocked(shape));
        }
    }
}

/// The layouts that flow from loads and products. Each tile changes at most once for each [`Origin`], so this ends.
fn forwards(rules: &Rules<'_>) -> Layouts {
    let (mut chosen, copies) = (HashMap::<Value, (Origin, Layout)>::new(), copies(&rules.kernel.body));
    let factors = instructions(&rules.kernel.body).filter(|inst| matches!(inst.op, Op::Dot(_)));
    let backwards = tile_flow(rules.kernel).into_iter().map(|(from, to)| (to, from)).collect();
    let multiplied = &reachable(factors.flat_map(|inst| inst.op.operands()).collect(), backwards);
    let offer = |chosen: &mut HashMap<_, (Origin, _)>, tile, offered: Option<(Origin, Layout)>| {
        let wins = |it: &(Origin, _)| chosen.get(&tile).is_none_or(|had| it.0 > had.0);
        offered.filter(wins).map(|offered| chosen.insert(tile, offered)).is_some()
    };
    loop {
        let mut has_changed = false;
        for inst in instructions(&rules.kernel.body) {
            if let Some(&result) = inst.results.first().filter(|&&result| rules.kernel.is_tile(result)) {
                let offered = of_result(rules, inst, &chosen, multiplied);
                has_changed |= offer(&mut chosen, result, offered);
            }
        }
        for (from, to) in &copies {
            let offered = chosen.get(from).cloned();
            has_changed |= offer(&mut chosen, *to, offered);
        }
        if !has_changed {
            return chosen.into_iter().map(|(tile, (_, layout))| (tile, layout)).collect();
        }
    }
}

/// The layout in which `inst` makes its result at the least cost. `multiplied` has the tiles that lead to a product.
fn of_result(
    rules: &Rules<'_>,
    inst: &Inst,
    chosen: &HashMap<Value, (Origin, Layout)>,
    multiplied: &HashSet<Value>,
) -> Option<(Origin, Layout)> {
    match inst.op {
        _ if rules.broadcast_loads.contains(&inst.results[0]) => None,
        Op::Load { access, .. } | Op::Atomic { access, .. } | Op::Poll { access, .. } => {
            Some((Origin::Access, rules.plan.blocked(access.shape()?)))
        }
        Op::Dot(dot) => Some((Origin::Product, Tiling::new(&dot, rules.plan).result_layout())),
        Op::Reduce { along: Some(axis), tile, .. } => {
            let (origin, source) = chosen.get(&tile)?;
            let layout = result_layout(source, axis);
            (layout.registers.size() <= MAX_UNROLLED_LANES).then(|| (Origin::Reduction.max(*origin), layout))
        }
        // The transpose of an accumulator is free. Any other goes straight to the layout that its uses want.
        Op::Permute { tile, from, by } => {
            let (shape, (origin, source)) = (rules.shape_of(inst.results[0]), chosen.get(&tile)?);
            let is_free = *origin == Origin::Product && shape == from.transposed();
            let axes = AxisMap::of(from, by, shape).filter(|axes| is_free && !axes.is_broadcast())?;
            axes.is_transposed().then(|| (*origin, source.then(transposed)))
        }
        _ if inst.op.effects().class == Class::Arithmetic => {
            let operands = inst.op.operands();
            let known = || operands.iter().rev().filter_map(|operand| chosen.get(operand));
            let best = known().max_by_key(|(origin, _)| *origin)?;
            let is_epilogue = best.0 == Origin::Product && !multiplied.contains(&inst.results[0]);
            let loaded = known().find(|(origin, _)| is_epilogue && *origin == Origin::Access);
            Some(loaded.map_or(best.clone(), |(_, layout)| (Origin::Epilogue, layout.clone())))
        }
        _ => None,
    }
}

//! The text of the `layouts` stage.

use itertools::Itertools;

use crate::Target;
use crate::ir::{Kernel, instructions};
use crate::layout::split;
use crate::lower::gpu::plan::KernelPlan;

/// Prints `kernel` after the layout pass. Each tile's name ends with the number of its layout, and a list of those
/// layouts comes first.
pub fn describe_layouts(kernel: &Kernel, target: Target) -> String {
    let plan = KernelPlan::new(kernel, target.stands_for());
    let (mut kernel, layouts) = super::run(kernel, &plan);
    let defined = instructions(&kernel.body).flat_map(|inst| inst.op.params().iter().chain(&inst.results));
    let tiles = defined.copied().filter(|value| layouts.contains_key(value)).unique().collect_vec();
    let distinct = tiles.iter().map(|tile| &layouts[tile]).unique().collect_vec();
    for tile in tiles {
        let (number, name) = (
            distinct.iter().take_while(|&&it| *it != layouts[&tile]).count(),
            &mut kernel.values[tile.index()].name,
        );
        *name = Some(format!("{}_L{number}", name.as_deref().unwrap_or("tile")));
    }
    let legend = distinct.iter().enumerate().map(|(number, layout)| {
        let (in_warp, warps) = layout.threads.bases.split_at(plan.warp.ilog2() as usize);
        let [registers, in_warp, warps] = [&layout.registers.bases[..], in_warp, warps].map(positions);
        format!("// L{number}: registers [{registers}], threads [{in_warp}], warps [{warps}]\n")
    });
    format!("{}{kernel}", String::from_iter(legend))
}

fn positions(bases: &[u32]) -> String {
    let name = |&basis: &u32| match split(basis) {
        [0, 0] => "copy".into(),
        [0, col] => format!("col {col}"),
        [row, _] => format!("row {row}"),
    };
    bases.iter().map(name).join(", ")
}

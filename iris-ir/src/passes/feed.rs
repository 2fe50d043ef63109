//! Moves the loads of a matrix product's factors into the product, so that a lowering can load them straight into
//! shared memory or a packed buffer.
//!
//! A load by rows moves if only the product uses its tile, and nothing between the two can change the memory.
//! For a lowering that reads factors either way round, a transposed tile first becomes a transposed factor.

use std::collections::HashMap;

use super::dce;
use crate::ir::{
    self, Access, Addressing, Block, Builder, Factor, Inst, Kernel, Live, LoadCache, Op, Source, Value,
};

pub(super) fn run(kernel: Kernel) -> Kernel {
    let uses = kernel.use_counts();
    let (mut builder, mut body) = Builder::reopen(kernel);
    feed(&mut body, &uses, builder.constant(true));
    Kernel { body, ..builder.kernel }
}

/// Replaces each factor that is the transpose of a tile with that tile, and sets its `is_transposed`.
pub(super) fn fold_transposes(mut kernel: Kernel) -> Kernel {
    let transposed = |inst: &Inst| {
        let Op::Permute { tile, from, by } = inst.op else { return None };
        by.transposes(from, kernel.type_of(inst.results[0]).shape?).then_some((inst.results[0], tile))
    };
    let originals: HashMap<_, _> = ir::instructions(&kernel.body).filter_map(transposed).collect();
    if originals.is_empty() {
        return kernel;
    }
    use_originals(&mut kernel.body, &originals);
    dce::run(kernel)
}

/// `originals` maps each transposed tile to the tile that it was made from.
fn use_originals(block: &mut Block, originals: &HashMap<Value, Value>) {
    for Inst { op, .. } in block {
        op.blocks_mut().into_iter().for_each(|inner| use_originals(inner, originals));
        let Op::Dot(dot) = op else { continue };
        for factor in [&mut dot.a, &mut dot.b] {
            if let Source::Tile(tile) = factor.source
                && let Some(&original) = originals.get(&tile)
            {
                (factor.source, factor.is_transposed) = (Source::Tile(original), !factor.is_transposed);
            }
        }
    }
}

/// `no_mask` is the constant `true`.
fn feed(block: &mut Block, uses: &[usize], no_mask: Value) {
    // `movable` holds the loads that would return the same tile if they were repeated at this point.
    let (mut movable, mut moved) = (HashMap::new(), Vec::new());
    for inst in block.iter_mut() {
        inst.op.blocks_mut().into_iter().for_each(|inner| feed(inner, uses, no_mask));
        let effects = inst.op.effects();
        match &mut inst.op {
            Op::Load { access, cache } => _ = movable.insert(inst.results[0], (*access, *cache)),
            Op::Dot(dot) => {
                for factor in [&mut dot.a, &mut dot.b] {
                    if let Source::Tile(tile) = factor.source
                        && uses[tile.index()] == 1
                        && let Some(&(access, cache)) = movable.get(&tile)
                        && let Some(source) = as_source(access, cache, factor, no_mask)
                    {
                        factor.source = source;
                        moved.push(tile);
                    }
                }
            }
            _ if effects.writes.is_some() || effects.is_pinned => movable.clear(),
            _ => {}
        }
    }
    block.retain(|inst| !inst.results.first().is_some_and(|result| moved.contains(result)));
}

/// `access` as the source of `factor`, if it loads exactly the factor's live lanes.
fn as_source(access: Access, cache: LoadCache, factor: &Factor, no_mask: Value) -> Option<Source> {
    let lanes = access.lanes?;
    let Addressing::Rows { stride } = lanes.addressing else { return None };
    let [rows, cols] = factor.source_extent();
    let wanted = Live { rows, cols, mask: no_mask };
    // A product may load a lane early or more than once, which a volatile load does not allow.
    let fits = lanes.shape == factor.source_shape() && lanes.live == wanted && cache != LoadCache::Volatile;
    fits.then_some(Source::Memory { base: access.base, stride, cache })
}

//! Lets a matrix product load its own factors, so that a lowering can bring them straight to where it wants them.
//!
//! A load by rows moves into the product if nothing else reads its tile, and nothing between the two can change
//! what it would load.

use std::collections::HashMap;

use crate::ir::{self, Access, Addressing, Block, Factor, Kernel, Live, LoadCache, Op, Source, Value};

pub(super) fn run(mut kernel: Kernel) -> Kernel {
    let mut uses = vec![0; kernel.values.len()];
    ir::walk(&kernel.body, &mut |inst| inst.op.operands().iter().for_each(|value| uses[value.index()] += 1));
    let everywhere = kernel.constant(true.into());
    Feeder { uses, everywhere }.block(&mut kernel.body);
    kernel
}

struct Feeder {
    /// How often each value is read.
    uses: Vec<usize>,
    /// The mask that kills no lane.
    everywhere: Value,
}

impl Feeder {
    fn block(&self, block: &mut Block) {
        // The loads that would still give the same here, and those that have moved.
        let (mut fresh, mut moved) = (HashMap::new(), Vec::new());
        for inst in block.iter_mut() {
            inst.op.blocks_mut().into_iter().for_each(|inner| self.block(inner));
            match &mut inst.op {
                Op::Load { access, cache } => drop(fresh.insert(inst.results[0], (*access, *cache))),
                Op::Dot(dot) => {
                    for factor in [&mut dot.a, &mut dot.b] {
                        if let Source::Tile(tile) = factor.source
                            && self.uses[tile.index()] == 1
                            && let Some(&(access, cache)) = fresh.get(&tile)
                            && let Some(source) = self.source(factor, access, cache)
                        {
                            factor.source = source;
                            moved.push(tile);
                        }
                    }
                }
                Op::Check { .. } | Op::Report { .. } => {}
                op if op.is_pure() => {}
                _ => fresh.clear(),
            }
        }
        block.retain(|inst| !inst.results.first().is_some_and(|result| moved.contains(result)));
    }

    /// `access` as a source, if it loads exactly the live lanes of `factor`.
    fn source(&self, factor: &Factor, access: Access, cache: LoadCache) -> Option<Source> {
        let lanes = access.lanes?;
        let Addressing::Rows { stride } = lanes.addressing else { return None };
        let wanted = Live { rows: factor.rows, cols: factor.cols, mask: self.everywhere };
        // A product may load a lane early, or more than once.
        let fits = lanes.shape == factor.shape && lanes.live == wanted && cache != LoadCache::Volatile;
        fits.then_some(Source::Memory { base: access.base, stride, cache })
    }
}

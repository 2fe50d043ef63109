//! Finds the products that may still be running when their loop starts its next round.
//!
//! The tensor cores then never pause between rounds. It is safe where both factors are in a pipeline's stage, and the
//! loop does nothing with the accumulator but carry it. The stage must be kept for one more round, and a `Break` that
//! takes the accumulator out of the loop must wait for it.

use std::collections::HashMap;

use itertools::Itertools;

use super::Hopper;
use super::product::takes_wgmma;
use crate::features::Features;
use crate::ir::{Block, Dot, Inst, Kernel, Label, Op, Source, Value, instructions};
use crate::lower::Val;
use crate::lower::gpu::block::ThreadBlock;
use crate::lower::gpu::plan::padded;
use crate::lower::gpu::tiles::Tiles;

/// Maps each value that a running product may be writing to the loop's parameter that carries it.
#[derive(Default)]
pub struct InFlight(HashMap<Value, Value>);

impl InFlight {
    /// Looks through the `body` of a pipeline.
    pub fn find(kernel: &Kernel, features: &Features, body: &Block) -> Self {
        let (mut values, uses) = (HashMap::new(), kernel.use_counts());
        for inst in instructions(body) {
            let Op::Loop { label, ref params, ref body, .. } = inst.op else { continue };
            if instructions(body).filter(|inst| inst.op == Op::Await).count() != 1 {
                continue;
            }
            for (index, inst) in body.iter().enumerate().skip_while(|(_, inst)| inst.op != Op::Await) {
                let Op::Dot(dot) = inst.op else { continue };
                let Some(place) = params.iter().position(|&param| param == dot.acc) else { continue };
                let ((before, after), result) = (body.split_at(index), inst.results[0]);
                // The product itself is the accumulator's one other use.
                let is_only_carried = jumps_with(dot.acc, None, before) == Some(uses[dot.acc.index()] - 1)
                    && jumps_with(result, Some((label, place)), after) == Some(uses[result.index()]);
                if is_only_carried && can_run_on(features, &dot) {
                    values.extend([dot.acc, result].map(|value| (value, dot.acc)));
                }
            }
        }
        Self(values)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, value: Value) -> bool {
        self.0.contains_key(&value)
    }

    /// At the start of a loop with these `params`, makes the program wait for its products if it ends there. A wait at
    /// the common exit would make ptxas serialise all the products, because paths on which none has started lead there
    /// too.
    pub fn guard_exits(&self, &Tiles { e, cx, block, .. }: &Tiles<'_, '_>, params: &[Value]) {
        let carries = params.iter().any(|&param| self.contains(param));
        let Some(hopper) = Hopper::of(block).filter(|_| carries) else { return };
        let (round, way_out) = (e.current_block(), e.block("finish_products"));
        e.builder.position_at_end(way_out);
        hopper.primitives.finish_products(&[]);
        e.jump(cx.exit);
        e.builder.position_at_end(round);
        cx.way_out.set(way_out);
    }

    /// The `chunks` that a jump takes from `source` to `tile`. It waits for them first if they leave their loop.
    pub fn finish<'c>(
        &self,
        block: &ThreadBlock<'_, 'c>,
        (tile, source): (Value, Value),
        chunks: Vec<Val<'c>>,
    ) -> Vec<Val<'c>> {
        let leaves = self.0.get(&source).is_some_and(|&carrier| carrier != tile);
        let Some(Hopper { e, primitives, .. }) = Hopper::of(block).filter(|_| leaves) else { return chunks };
        let lanes =
            primitives.finish_products(&chunks.iter().flat_map(|&chunk| e.lanes(chunk)).collect_vec());
        lanes.chunks(lanes.len() / chunks.len()).map(|lanes| e.gather(lanes)).collect()
    }
}

/// An accumulator with padding would not do, because a jump leaves out the registers that hold only padding.
fn can_run_on(features: &Features, dot: &Dot) -> bool {
    let is_staged = [dot.a, dot.b].iter().all(|factor| matches!(factor.source, Source::Shared(_)));
    takes_wgmma(features, dot) && is_staged && padded(dot.shape()) == dot.shape()
}

/// Counts the jumps that leave `code`, if each takes `value` along. A `Continue` must go to the label of `next_round`,
/// and pass the value at that place.
fn jumps_with(value: Value, next_round: Option<(Label, usize)>, code: &[Inst]) -> Option<usize> {
    let inner = instructions(code).filter_map(|inst| inst.op.label()).collect_vec();
    let takes_it_along = |inst: &Inst| match &inst.op {
        Op::Continue { label, values } if !inner.contains(label) => {
            Some(next_round.is_some_and(|(to, place)| to == *label && values[place] == value))
        }
        Op::Break { label, values } if !inner.contains(label) => Some(values.contains(&value)),
        _ => None,
    };
    instructions(code).filter_map(takes_it_along).map(|does| does.then_some(1)).sum()
}

//! What only Hopper has: `wgmma`, with which four warps multiply factors in shared memory, and the tensor memory
//! accelerator (TMA), which copies whole tiles while the threads do other work.
//!
//! | Module | Job |
//! |---|---|
//! | [`primitives`], [`ptx`], [`simt`] | the instructions, for NVIDIA and for simt |
//! | [`product`], [`in_flight`] | a product by `wgmma`, and when it may run on into the loop's next round |
//! | [`roles`], [`queue`] | the extra warps that fill a pipeline's stages, and how they keep in step with the others |
//! | [`producer`], [`tensor_maps`], [`fetch`] | the code of those warps, with TMA and without it |
//! | [`bulk`] | a copy from device memory to device memory |

mod bulk;
mod fetch;
mod in_flight;
mod primitives;
mod producer;
mod product;
mod ptx;
mod queue;
mod roles;
mod simt;
mod swizzle;
mod tensor_maps;

use super::block::ThreadBlock;
use super::dot::ProductPlan;
use crate::features::Features;
use crate::ir::{Kernel, Slot};
use crate::lower::{Emitter, Val};
use crate::passes::{Candidate, Schedule};
pub use bulk::BulkCopy;
pub use in_flight::InFlight;
pub use primitives::{Fenced, HopperPrimitives, WARPGROUP};
pub use product::{fewest_threads, takes_wgmma, warp_positions};
pub use roles::{Consumer, Roles, StageLayout, producers};
pub use swizzle::ALIGNMENT;

/// A block of threads on a GPU that has Hopper's instructions.
#[derive(Clone, Copy)]
pub struct Hopper<'a, 'c> {
    e: &'a Emitter<'c>,
    block: &'a ThreadBlock<'a, 'c>,
    pub primitives: &'a dyn HopperPrimitives<'c>,
}

impl<'a, 'c> Hopper<'a, 'c> {
    pub fn of(block: &'a ThreadBlock<'a, 'c>) -> Option<Self> {
        let primitives = block.primitives.hopper().filter(|_| block.plan.features.has_tma)?;
        Some(Self { e: block.e, block, primitives })
    }

    fn is_first_lane(&self) -> Val<'c> {
        self.e.eq(self.e.urem(self.block.thread, primitives::WARP), 0)
    }
}

/// How to pipeline a loop whose products all take `wgmma`, if `fitting` stages fit in shared memory.
pub fn schedule(
    features: &Features,
    kernel: &Kernel,
    candidate: &Candidate,
    fitting: u32,
) -> Option<Schedule> {
    let Candidate { slots, dots, allows_producer } = candidate;
    if fitting < 2 || dots.is_empty() || !dots.iter().all(|dot| takes_wgmma(features, dot)) {
        return None;
    }
    // A producer leaves a tile's padding as it is, so no instruction may read any of it along K.
    let has_whole_steps = dots.iter().all(|dot| dot.a.shape.cols.is_multiple_of(product::DEPTH));
    if *allows_producer && has_whole_steps && slots.iter().all(suits_tma) && !needs_all_registers(kernel) {
        // The registers leave room for two programs of one warpgroup, and those are worth more than a fourth stage.
        let is_small = dots.iter().all(|dot| fewest_threads(features, dot) == WARPGROUP);
        let stages = if is_small && fitting >= 6 { fitting / 2 } else { fitting };
        return Some(Schedule { lead: stages.min(queue::MAX_STAGES) - 1, has_producer: true });
    }
    // This leaves room for the stage of a product that is still in flight.
    (fitting >= 4).then_some(Schedule { lead: (fitting / 2).clamp(4, 5) - 2, has_producer: false })
}

/// Whether the kernel waits for its peers' results and loads whole tiles of them beside its own. It would spill if
/// producers took some of its registers.
fn needs_all_registers(kernel: &Kernel) -> bool {
    kernel.contains(|op| op.effects().waits) && ProductPlan::new(kernel).loads_results
}

/// Whether each panel of the slot is one box.
fn suits_tma(&Slot { element, shape, .. }: &Slot) -> bool {
    const MAX_BOX_ROWS: u32 = 256;
    element.is_half()
        && shape.rows <= MAX_BOX_ROWS
        && shape.rows.is_multiple_of(8)
        && shape.cols.is_multiple_of(16)
}

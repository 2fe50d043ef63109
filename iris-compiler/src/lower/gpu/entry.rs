//! The check with which a program starts: whether its rank has faulted.
//!
//! A GPU runs the launches that were queued behind a fault, and their signals would let peers go on with wrong data. So
//! such a launch must write nothing. Another block may fault at this very moment, so the threads of a block may read
//! different answers, and a thread cannot just leave: the others might wait for it, or use its share of a result.
//!
//! | Kernel | What a block does |
//! |---|---|
//! | [can be muted](can_be_muted) | Every thread runs to the end, and one that saw the fault skips its writes. |
//! | any other | The threads vote, at the cost of a barrier, and all leave or none does. |

use super::block::ThreadBlock;
use crate::ir::{Inst, Kernel, Op, Scope, instructions};
use crate::lower::atomic::Atomic;
use crate::lower::{Program, Val};

/// Keeps the program from writing if its rank has faulted.
pub fn stop_after_fault<'c>(cx: &Program<'_, 'c>, block: &ThreadBlock<'_, 'c>) {
    // The narrowest scope is enough, because the start of a launch makes earlier launches' writes visible, and it lets
    // most blocks read their nearest cache.
    let has_faulted = || has_faulted(cx, block, Scope::Program);
    if block.plan.threads > 1 && can_be_muted(cx.kernel) {
        cx.mute_if(has_faulted());
    } else {
        cx.exit_if(block.agree_on(has_faulted), || {});
    }
}

/// Makes the scalar `write` on the first thread, unless a thread was muted before the last barrier.
///
/// The write may tell a peer that the block's data is ready. A fault is permanent, so a fresh look finds any that another
/// thread has seen.
pub fn write_once<'c>(cx: &Program<'_, 'c>, block: &ThreadBlock<'_, 'c>, write: impl FnOnce()) {
    block.once(|| match cx.may_be_muted() {
        true => cx.e.if_then(cx.e.likely(cx.e.not(has_faulted(cx, block, Scope::Device))), write),
        false => write(),
    });
}

fn has_faulted<'c>(cx: &Program<'_, 'c>, block: &ThreadBlock<'_, 'c>, scope: Scope) -> Val<'c> {
    cx.e.ne(block.primitives.atomic(Atomic { scope, ..cx.fault_claim() }), 0)
}

/// Whether the kernel soon ends, and computes the same values, if some of its threads skip their writes.
///
/// A thread that starts late may also see a fault of its own block. That must not cost the block a write which comes
/// before the fault, or which goes ahead in spite of it, as after a `Report`.
fn can_be_muted(kernel: &Kernel) -> bool {
    let use_counts = kernel.use_counts();
    let needs_vote = |inst: &Inst| match inst.op {
        Op::Atomic { access, .. } => {
            access.lanes.is_some() || inst.results.iter().any(|it| use_counts[it.index()] > 0)
        }
        Op::Loop { .. } | Op::Pipeline { .. } | Op::Report { .. } => true,
        ref other => other.effects().waits,
    };
    !instructions(&kernel.body).any(needs_vote) && has_written(&kernel.body, false).is_some()
}

/// Whether memory may have been written by the end of `block`, which has no loop. `None` if a load or a fault may follow
/// a write.
fn has_written(block: &[Inst], at_start: bool) -> Option<bool> {
    block.iter().try_fold(at_start, |before, inst| {
        let effects = inst.op.effects();
        if before && (effects.faults || effects.reads.is_some() && effects.writes.is_none()) {
            return None;
        }
        let mut inner = inst.op.blocks().into_iter();
        inner.try_fold(before || effects.writes.is_some(), |any, inner| {
            Some(has_written(inner, before)? || any)
        })
    })
}

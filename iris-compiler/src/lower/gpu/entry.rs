//! The check with which a program starts: whether its rank has faulted.

use super::block::ThreadBlock;
use super::wait::Waits;
use crate::ir::Scope;
use crate::lower::Program;

/// A GPU runs the launches that were queued behind a fault, and their signals would let peers go on with wrong data. So
/// a program exits at once if its rank has faulted.
pub fn exit_after_fault<'c>(cx: &Program<'_, 'c>, block: &ThreadBlock<'_, 'c>, waits: &Waits<'_, 'c>) {
    // The narrowest scope is enough, because the start of a launch makes earlier launches' writes visible, and it lets
    // most blocks read their nearest cache. Another block may fault at this very moment, so the threads must agree.
    cx.exit_if(block.agree_on(|| waits.has_faulted(Scope::Program)), || {});
}

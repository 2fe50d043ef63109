//! The checks of a collective's buffers that each rank makes by itself.

use iris::Result;

use super::call::MAX_COUNT;
use super::span::DynSpan;
use crate::error::{bail, ensure};

/// Checks that `src` consists of `blocks[0]` blocks and `dst` of `blocks[1]`, all of one length. Returns that length.
#[inline]
pub(super) fn block_len(
    operation: &'static str,
    src: DynSpan,
    dst: DynSpan,
    blocks: [usize; 2],
) -> Result<usize> {
    // Only the last arm needs a division instruction.
    let count = match blocks {
        [1, _] => src.len(),
        [_, 1] => dst.len(),
        [2, _] => src.len() / 2,
        [size, _] => src.len() / size,
    };
    check_count(operation, count)?;
    if [src.len(), dst.len()] == blocks.map(|blocks| blocks * count) {
        return Ok(count);
    }
    let rule = match blocks {
        [1, 1] => "they must have the same number".into(),
        [1, size] => format!("the destination must have {size} times as many, one block for each member"),
        [size, 1] => format!("the source must have {size} times as many, one block for each member"),
        [size, _] => format!("they must have the same multiple of {size}, one block for each member"),
    };
    bail!(operation, "the source has {} elements and the destination {}; {rule}", src.len(), dst.len())
}

#[inline]
pub(super) fn check_count(operation: &'static str, count: usize) -> Result<()> {
    ensure!(count <= MAX_COUNT, operation, "{count} elements are more than the {MAX_COUNT} of one call");
    Ok(())
}

/// Whether the call is in place: `inner` is the part of `outer` that starts at element `start`. Any other overlap is an
/// error.
#[inline]
pub(super) fn is_in_place(
    operation: &'static str,
    inner: DynSpan,
    outer: DynSpan,
    start: usize,
) -> Result<bool> {
    let overlaps = inner.overlaps(outer);
    ensure!(
        !overlaps || inner.address() == outer.address() + outer.bytes_of(start) as u64,
        operation,
        "{inner:?} and {outer:?} overlap; in place, the first must start at element {start} of the second"
    );
    Ok(overlaps)
}

/// Checks that `src` and `dst` have one length, and are either the same or disjoint.
#[inline]
pub(super) fn check_same_len(operation: &'static str, src: DynSpan, dst: DynSpan) -> Result<()> {
    block_len(operation, src, dst, [1, 1])?;
    is_in_place(operation, src, dst, 0).map(drop)
}

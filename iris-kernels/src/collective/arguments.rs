//! The checks of a collective's buffers, on one rank.

use std::fmt::Arguments;

use iris::{Error, KernelError, Result};

use super::call::MAX_COUNT;
use super::span::Data;

#[cold]
pub(super) fn refusal(operation: &'static str, cause: Arguments<'_>) -> Error {
    KernelError::Arguments { operation, cause: cause.to_string() }.into()
}

/// The count of a call whose `src` has `blocks[0]` blocks of it, and whose `dst` has `blocks[1]`.
#[inline]
pub(super) fn count_of(operation: &'static str, src: Data, dst: Data, blocks: [usize; 2]) -> Result<usize> {
    let count = match blocks {
        [1, _] => src.len(),
        [_, 1] => dst.len(),
        [2, _] => src.len() / 2,
        [size, _] => src.len() / size,
    };
    require_count(operation, count)?;
    if [src.len(), dst.len()] == blocks.map(|blocks| blocks * count) {
        return Ok(count);
    }
    let rule = match blocks {
        [1, 1] => "they must have the same number".into(),
        [1, size] => format!("the destination must have {size} times as many, one block for each member"),
        [size, 1] => format!("the source must have {size} times as many, one block for each member"),
        [size, _] => format!("they must have the same multiple of {size}, one block for each member"),
    };
    Err(refusal(
        operation,
        format_args!("the source has {} elements and the destination {}; {rule}", src.len(), dst.len()),
    ))
}

#[inline]
pub(super) fn require_count(operation: &'static str, count: usize) -> Result<()> {
    if count > MAX_COUNT {
        return Err(refusal(
            operation,
            format_args!("{count} elements are more than the {MAX_COUNT} of one call"),
        ));
    }
    Ok(())
}

/// Whether `inner` is the part of `outer` that starts `skipped` elements in. Any other overlap is refused.
#[inline]
pub(super) fn is_in_place(operation: &'static str, inner: Data, outer: Data, skipped: usize) -> Result<bool> {
    let (part, whole) = (inner.bytes.addresses(), outer.bytes.addresses());
    if !inner.overlaps(outer) {
        return Ok(false);
    }
    if part.start == whole.start + outer.bytes_of(skipped) as u64 {
        return Ok(true);
    }
    Err(refusal(
        operation,
        format_args!(
            "{inner:?} and {outer:?} overlap; in place, the first must start at element {skipped} of the second"
        ),
    ))
}

//! Divides an array among programs or members.

use iris::prelude::*;

/// The start and the length of part `index`, when `len` elements are cut into `parts`. Parts start at multiples of a
/// cache line, so the last ones may be short or empty.
#[iris_fn]
pub(super) fn part<T: Element>(len: usize, parts: usize, index: usize) -> (usize, usize) {
    // A 64-bit division takes many of a GPU's registers. So this counts lines, or groups of lines past 2^31 of them.
    let lines = len.div_ceil(64 / size_of::<T>());
    let shift = if lines >> 31 == 0 { 0_u32 } else { 16 };
    let units = ((lines + (1 << shift) - 1) >> shift) as u32;
    let even = if parts == 2 { units.div_ceil(2) } else { units.div_ceil(parts as u32) };
    let each = ((even as usize) << shift) * (64 / size_of::<T>());
    let start = (index * each).min(len);
    (start, each.min(len - start))
}

/// The part of `len` elements that `member` handles, if all members but `root` take one. Data then enters and leaves
/// each member, the root included, only once.
#[iris_fn]
pub(super) fn part_beside_root<T: Element>(
    len: usize,
    size: usize,
    root: usize,
    member: usize,
) -> (usize, usize) {
    let (start, len) = part::<T>(len, size - 1, if member > root { member - 1 } else { member });
    (start, if member == root { 0 } else { len })
}

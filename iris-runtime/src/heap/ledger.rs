//! Which parts of the heap are in use. Every rank keeps a copy and makes the same calls on it, so all get the same
//! offsets.

use std::collections::{BTreeMap, BTreeSet, HashMap};

/// What every block's offset and length are multiples of: two cache lines on a GPU, and more than any access needs.
pub(super) const ALIGNMENT: u64 = 256;

pub(super) struct Ledger {
    world_size: usize,
    /// The length at each offset. No two of them touch.
    gaps: BTreeMap<u64, u64>,
    /// The same gaps, as length and offset.
    gaps_by_length: BTreeSet<(u64, u64)>,
    blocks: HashMap<u64, Allocation>,
    used: u64,
}

struct Allocation {
    length: u64,
    /// The ranks that have not yet released it.
    holders: usize,
}

impl Ledger {
    pub(super) fn new(capacity: u64, world_size: usize) -> Self {
        let (gaps, gaps_by_length, blocks) = Default::default();
        let mut ledger = Self { world_size, gaps, gaps_by_length, blocks, used: 0 };
        ledger.add_gap(0, capacity);
        ledger
    }

    /// The offset of a new block of `bytes`, in the smallest gap that holds it.
    pub(super) fn allocate(&mut self, bytes: u64) -> Option<u64> {
        let length = bytes.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let &(gap, offset) = self.gaps_by_length.range((length, 0)..).next()?;
        self.remove_gap(offset, gap);
        self.add_gap(offset + length, gap - length);
        self.blocks.insert(offset, Allocation { length, holders: self.world_size });
        self.used += length;
        Some(offset)
    }

    /// One rank has finished with the block at `offset`. When the last has, the block is free.
    pub(super) fn release(&mut self, offset: u64) {
        let Some(block) = self.blocks.get_mut(&offset) else { return };
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        let (mut start, mut end) = (offset, offset + block.length);
        self.used -= block.length;
        self.blocks.remove(&offset);
        if let Some((&before, &length)) = self.gaps.range(..start).next_back()
            && before + length == start
        {
            self.remove_gap(before, length);
            start = before;
        }
        if let Some(&length) = self.gaps.get(&end) {
            self.remove_gap(end, length);
            end += length;
        }
        self.add_gap(start, end - start);
    }

    pub(super) fn used(&self) -> u64 {
        self.used
    }

    pub(super) fn largest_gap(&self) -> u64 {
        self.gaps_by_length.last().map_or(0, |&(length, _)| length)
    }

    /// The bytes of blocks that some ranks have released and others have not.
    pub(super) fn partly_released(&self) -> u64 {
        self.blocks.values().filter(|block| block.holders < self.world_size).map(|block| block.length).sum()
    }

    fn add_gap(&mut self, offset: u64, length: u64) {
        if length > 0 {
            self.gaps.insert(offset, length);
            self.gaps_by_length.insert((length, offset));
        }
    }

    fn remove_gap(&mut self, offset: u64, length: u64) {
        self.gaps.remove(&offset);
        self.gaps_by_length.remove(&(length, offset));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_gaps_merge_back_into_one() {
        const CAPACITY: u64 = 1 << 20;
        let mut ledger = Ledger::new(CAPACITY, 1);
        let mut live: Vec<(u64, u64)> = Vec::new();
        let mut state = 1_u64;
        for _ in 0..20_000 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let bytes = (state >> 33) % 50_000;
            match ledger.allocate(bytes) {
                Some(offset) => {
                    let end = offset + bytes.max(1);
                    assert!(offset % ALIGNMENT == 0 && end <= CAPACITY);
                    assert!(live.iter().all(|&(start, stop)| end <= start || stop <= offset));
                    live.push((offset, end));
                }
                None => {
                    assert!(ledger.largest_gap() < bytes.max(1));
                    ledger.release(live.swap_remove(bytes as usize % live.len()).0);
                }
            }
        }
        live.into_iter().for_each(|(offset, _)| ledger.release(offset));
        assert_eq!((ledger.used(), ledger.largest_gap()), (0, CAPACITY));
    }
}

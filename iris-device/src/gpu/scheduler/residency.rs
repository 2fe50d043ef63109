//! Whether the blocks of several kernels fit on a GPU's multiprocessors at once.
//!
//! A kernel's *occupancy* is the number of its blocks that one multiprocessor holds. The GPU chooses where blocks go, so
//! these sums assume the worst: one small block on a multiprocessor keeps out a block that needs all of it.

/// Some blocks of one kernel.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    pub count: u64,
    /// The kernel's occupancy, which is at least 1.
    pub occupancy: u32,
}

impl Blocks {
    /// How many blocks of another kernel, which has `occupancy`, these blocks can keep off the GPU at worst.
    pub fn displaced(self, occupancy: u32) -> u64 {
        self.count * u64::from(occupancy.div_ceil(self.occupancy))
    }

    /// Whether the blocks fit, when other kernels take the room of `displaced` blocks of this size.
    pub fn fit(self, multiprocessors: u64, displaced: u64) -> bool {
        self.count + displaced <= multiprocessors * u64::from(self.occupancy)
    }
}

/// The waiting kernels of one stream: the largest grid of each occupancy. Only one of them runs at a time.
#[derive(Default)]
pub struct Residents(Vec<Blocks>);

impl Residents {
    pub fn add(&mut self, blocks: Blocks) {
        match self.0.iter_mut().find(|known| known.occupancy == blocks.occupancy) {
            Some(known) => known.count = known.count.max(blocks.count),
            None => self.0.push(blocks),
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Blocks> {
        self.0.iter().copied()
    }

    /// As [`Blocks::displaced`], for the kernel that displaces most.
    pub fn displaced(&self, occupancy: u32) -> u64 {
        self.iter().map(|blocks| blocks.displaced(occupancy)).max().unwrap_or(0)
    }

    /// How many multiprocessors the largest grid takes if every block gets its own.
    pub fn multiprocessors(&self) -> u64 {
        self.iter().map(|blocks| blocks.count).max().unwrap_or(0)
    }

    /// Whether one of the kernels takes the whole GPU, wherever its blocks go.
    pub fn fill(&self, multiprocessors: u64) -> bool {
        self.iter().any(|blocks| !blocks.fit(multiprocessors, 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_of_one_size_share_exactly() {
        let half = Blocks { count: 32, occupancy: 4 };
        assert!(half.fit(16, half.displaced(4)));
        assert!(!Blocks { count: 33, ..half }.fit(16, half.displaced(4)));
    }

    #[test]
    fn each_small_block_can_spoil_a_multiprocessor() {
        let (small, large) = (Blocks { count: 16, occupancy: 32 }, Blocks { count: 1, occupancy: 1 });
        assert!(!large.fit(16, small.displaced(1)));
        assert!(small.fit(16, large.displaced(32)));
    }

    #[test]
    fn a_stream_counts_as_its_worst_kernel() {
        let mut residents = Residents::default();
        for (count, occupancy) in [(2, 1), (8, 32), (1, 1)] {
            residents.add(Blocks { count, occupancy });
        }
        assert_eq!([residents.displaced(1), residents.displaced(32)], [8, 64]);
        assert!(residents.fill(2) && !residents.fill(3));
    }
}

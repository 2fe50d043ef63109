//! Layouts: which lane of a tile each register of each thread holds.
//!
//! A lane's *position* is its row and its column in one word. A layout is a linear map over bits, from the number of a
//! register and the number of a thread to a position. So it is described by one position for each bit of those numbers,
//! and a register holds the lane at the XOR of the positions of all the bits that are set.
//!
//! Take the accumulator of NVIDIA's `mma`, which spreads 16 rows of 8 columns over 4 registers of 32 threads:
//!
//! | Bit | 0 | 1 | 2 | 3 | 4 |
//! |---|---|---|---|---|---|
//! | of the register | column 1 | row 8 | | | |
//! | of the thread | column 2 | column 4 | row 1 | row 2 | row 4 |
//!
//! Register 3 of thread 5 has bits 0 and 1 of the register, and bits 0 and 2 of the thread. It holds row 9, column 3.
//!
//! A bit whose position is zero makes copies: the registers or threads that differ in it hold the same lanes. A
//! position outside the tile is padding, which is how sizes that are no power of two fit.

use std::ops::Range;

use crate::ir::Shape;

/// A position has the column in its low half, and the row in its high half.
pub const ROW_SHIFT: u32 = 16;

/// The bits of a position that hold the column, and those that hold the row.
pub const COLS: u32 = (1 << ROW_SHIFT) - 1;
pub const ROWS: u32 = !COLS;

/// The position of a lane.
pub const fn at(row: u32, col: u32) -> u32 {
    row << ROW_SHIFT | col
}

/// The row and the column of a position.
pub const fn split(position: u32) -> [u32; 2] {
    [position >> ROW_SHIFT, position & COLS]
}

/// The position with its row and its column exchanged.
pub const fn transposed(position: u32) -> u32 {
    position.rotate_left(ROW_SHIFT)
}

/// The positions of these bits of the row number.
pub fn row_bits(bits: Range<u32>) -> impl DoubleEndedIterator<Item = u32> + Clone {
    bits.map(|bit| at(1 << bit, 0))
}

/// The positions of these bits of the column number.
pub fn col_bits(bits: Range<u32>) -> impl DoubleEndedIterator<Item = u32> + Clone {
    bits.map(|bit| at(0, 1 << bit))
}

/// How many bits it takes to number `count` things.
pub const fn bits_for(count: u32) -> u32 {
    count.next_power_of_two().ilog2()
}

/// Every bit that a position in a tile of `shape` can have.
pub const fn extent(shape: Shape) -> u32 {
    at(shape.rows.next_power_of_two() - 1, shape.cols.next_power_of_two() - 1)
}

/// Whether `position` is that of a lane of the tile, and not padding.
pub const fn is_inside(position: u32, shape: Shape) -> bool {
    let [row, col] = split(position);
    row < shape.rows && col < shape.cols
}

/// A map from numbers to numbers that is linear over bits: it gives the XOR of the *bases* of its argument's set bits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LinearMap {
    /// The image of each bit, lowest first.
    pub bases: Vec<u32>,
}

impl FromIterator<u32> for LinearMap {
    fn from_iter<I: IntoIterator<Item = u32>>(bases: I) -> Self {
        Self { bases: bases.into_iter().collect() }
    }
}

impl LinearMap {
    /// The image of `number`. Bits that have no basis are ignored.
    pub fn apply(&self, number: u32) -> u32 {
        let chosen = self.iter().zip(0..).filter(|(_, bit)| number >> bit & 1 == 1);
        chosen.fold(0, |image, (basis, _)| image ^ basis)
    }

    /// The bases, lowest bit first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = u32> + ExactSizeIterator + Clone {
        self.bases.iter().copied()
    }

    /// How many numbers it maps.
    pub fn size(&self) -> u32 {
        1 << self.bases.len()
    }

    /// Every bit that an image can have.
    pub fn span(&self) -> u32 {
        self.iter().fold(0, |all, basis| all | basis)
    }

    /// This map, followed by the linear function `next`.
    pub fn then(&self, next: impl Fn(u32) -> u32) -> Self {
        self.iter().map(next).collect()
    }

    /// The number whose image has those bits of `image` that the map can give. No basis may have several bits.
    pub fn invert(&self, image: u32) -> u32 {
        self.iter().zip(0..).filter(|(basis, _)| image & basis != 0).map(|(_, bit)| 1 << bit).sum()
    }
}

/// How a tile is distributed over the threads of a block or of a warp.
///
/// Each basis is zero or one bit of a position, and no such bit occurs twice.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    /// Here a register holds one lane, whatever its size.
    pub registers: LinearMap,
    /// The low bits of a thread's number are its place in its warp, and the others are the warp's number.
    pub threads: LinearMap,
}

impl Layout {
    pub fn new(registers: impl IntoIterator<Item = u32>, threads: impl IntoIterator<Item = u32>) -> Self {
        Self { registers: registers.into_iter().collect(), threads: threads.into_iter().collect() }
    }

    /// Every bit that one of its positions can have.
    pub fn span(&self) -> u32 {
        self.registers.span() | self.threads.span()
    }

    /// The layout in which each register holds the lane at `moved(position)`. `moved` must be linear.
    pub fn then(&self, moved: impl Fn(u32) -> u32) -> Self {
        Self { registers: self.registers.then(&moved), threads: self.threads.then(&moved) }
    }

    /// The same layout, less the registers that would only repeat others.
    pub fn without_copies(mut self) -> Self {
        self.registers.bases.retain(|&basis| basis != 0);
        self
    }

    /// How many of a thread's first registers hold adjacent lanes of one row.
    pub fn run_length(&self) -> u32 {
        1 << self.registers.iter().zip(col_bits(0..ROW_SHIFT)).take_while(|(basis, bit)| basis == bit).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accumulator() -> Layout {
        Layout::new([at(0, 1), at(8, 0)], col_bits(1..3).chain(row_bits(0..3)))
    }

    #[test]
    fn a_register_holds_the_xor_of_its_bits_positions() {
        let Layout { registers, threads } = accumulator();
        assert_eq!(split(registers.apply(3) ^ threads.apply(5)), [9, 3]);
        assert_eq!(accumulator().span(), extent(Shape { rows: 16, cols: 8 }));
    }

    #[test]
    fn inverting_finds_the_holder_of_a_lane() {
        let (layout, lane) = (accumulator(), at(9, 3));
        assert_eq!([layout.registers.invert(lane), layout.threads.invert(lane)], [3, 5]);
    }

    #[test]
    fn dropping_an_axis_leaves_copies_only_in_threads() {
        let rows = accumulator().then(|position| position & ROWS).without_copies();
        assert_eq!(rows, Layout::new([at(8, 0)], [0, 0].into_iter().chain(row_bits(0..3))));
        assert_eq!([accumulator().run_length(), rows.run_length()], [2, 1]);
    }
}

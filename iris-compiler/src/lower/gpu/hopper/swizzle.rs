//! How TMA and `wgmma` are told of a [swizzled](SharedTile::swizzled) tile of 16-bit elements in shared memory.

use crate::ir::{Scalar, Shape};
use crate::layout::{LinearMap, ROW_SHIFT, at};
use crate::lower::gpu::plan::padded;
use crate::lower::gpu::share::apply;
use crate::lower::gpu::shared_tile::{BANKS_BYTES, SharedTile};
use crate::lower::{Emitter, Val};

/// The bytes after which every swizzle repeats. The hardware swizzles by the bits of the address itself, so a tile must
/// start at a multiple of this.
pub const ALIGNMENT: u32 = 1024;

pub const ELEMENT_BYTES: u32 = 2;

/// What a swizzle moves as a whole.
pub const CHUNK_BYTES: u32 = 16;

/// The rows that `wgmma` reads as one piece.
const CORE_ROWS: u32 = 8;

/// A tile of 8 or more rows and 16 or more columns. It is cut into *panels* whose rows have 32, 64 or 128 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SwizzledTile {
    pub shape: Shape,
}

/// Which of a factor's dimensions has adjacent elements in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Major {
    K,
    /// M of the factor A, or N of the factor B.
    Mn,
}

impl SwizzledTile {
    pub fn panel_cols(self) -> u32 {
        padded(self.shape).cols.min(BANKS_BYTES / ELEMENT_BYTES)
    }

    /// The bytes in each row of a panel.
    pub fn row_bytes(self) -> u32 {
        self.panel_cols() * ELEMENT_BYTES
    }

    /// From a position to an offset in bytes. In every eighth row it is also the offset before the swizzle, which is
    /// how TMA and `wgmma` are told where to start.
    pub fn offsets(self) -> LinearMap {
        let tile = SharedTile::swizzled(Scalar::U16, padded(self.shape));
        (0..u32::BITS).map(|bit| tile.offset(1 << bit)).collect()
    }

    /// The offset of a lane whose row and column are only known at run time.
    pub fn locate<'c>(self, e: &Emitter<'c>, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        apply(e, &self.offsets(), e.or(e.shl(row, ROW_SHIFT), col))
    }

    /// `wgmma`'s matrix descriptor for this tile, less the address in its low 14 bits. All its lengths count chunks.
    pub fn descriptor(self, major: Major) -> u64 {
        // An instruction's 16 lanes of K never cross a panel, so only M and N need the distance between panels.
        let panel_bytes = padded(self.shape).rows * self.row_bytes();
        let leading = if major == Major::Mn { panel_bytes / CHUNK_BYTES } else { 1 };
        let stride = CORE_ROWS * self.row_bytes() / CHUNK_BYTES;
        let mode = 8 - self.row_bytes().ilog2();
        u64::from(leading) << 16 | u64::from(stride) << 32 | u64::from(mode) << 62
    }

    /// The offset of the panel that starts at `col`.
    pub fn panel(self, col: u32) -> u32 {
        self.offsets().apply(at(0, col))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The numbers are from Triton's PTX for a product of 128 by 256 by 64.
    #[test]
    fn descriptors_are_those_of_triton() {
        let tile = |rows, cols| SwizzledTile { shape: Shape { rows, cols } };
        assert_eq!(tile(64, 256).descriptor(Major::Mn), 0x4000_0040_0200_0000);
        assert_eq!(tile(64, 256).offsets().apply(at(16, 0)) / CHUNK_BYTES, 128);
        assert_eq!(tile(128, 64).descriptor(Major::K) >> 32, 0x4000_0040);
        assert_eq!(tile(128, 64).offsets().apply(at(0, 16)) / CHUNK_BYTES, 2);
    }
}

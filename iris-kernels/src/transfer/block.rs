//! Transfers of a block of a matrix, whose rows have gaps between them. Each is one launch.
//!
//! The kernel moves unsigned words of the elements' size, so that rustc compiles it here and not for each of a user's types.

use iris::kernel::{Kernel, Queue};
use iris::prelude::*;
use iris::{Result, Stream, lang};

use super::{Caching, GPU_TILE_BYTES};
use crate::error::ensure;

/// A buffer, and the rank whose copy of it is meant.
pub(super) type End<'a, T> = (&'a Buffer<T>, Rank);

/// Copies each program's tile of `src` on `src_rank` to `dst` on `dst_rank`. A row of tiles has `across` programs.
#[iris_kernel]
pub(crate) fn copy_block<T: Element, const R: usize, const C: usize>(
    src: SymmetricMatrix<T>,
    src_rank: Rank,
    dst: SymmetricMatrix<T>,
    dst_rank: Rank,
    across: u32,
    #[comptime] load: LoadCache,
    #[comptime] store: StoreCache,
) {
    let program = program_id() as u32;
    let (row, col) = ((program / across) as usize * R, (program % across) as usize * C);
    let (src, dst) = (src.on(src_rank), dst.on(dst_rank));
    lang::copy(src.tile::<R, C>(row, col).cache(load), dst.tile::<R, C>(row, col).cache(store));
}

/// One instantiation of [`copy_block()`].
struct Tiling<T> {
    /// The rows and the columns of a tile.
    tile: [usize; 2],
    kernel: fn(LoadCache, StoreCache) -> Result<&'static Kernel>,
    launch: Launcher<T>,
}

type Launcher<T> = fn(&Stream, usize, End<'_, T>, End<'_, T>, u32, (LoadCache, StoreCache)) -> Result<()>;

/// The tilings for words of this type, the widest first. All have [`GPU_TILE_BYTES`], so a narrow one has more rows.
macro_rules! tilings {
    ($word:ty) => {
        &tilings!($word, 4096 512 128 32 16)
    };
    ($word:ty, $($row_bytes:literal)*) => {
        [$({
            const R: usize = GPU_TILE_BYTES / $row_bytes;
            const C: usize = $row_bytes / size_of::<$word>();
            Tiling::<$word> {
                tile: [R, C],
                kernel: copy_block::kernel::<$word, R, C>,
                launch: |stream, programs, (src, from), (dst, to), across, (load, store)| {
                    copy_block::launch::<$word, R, C>(stream, programs, src, from, dst, to, across, load, store)
                },
            }
        }),*]
    };
}

/// Copies the elements of `src` to `dst`, row by row. At least one of them has gaps, and `dst` has room.
#[inline]
pub(super) fn transfer<T: Element>(
    stream: &Stream,
    operation: &'static str,
    (src, src_rank): End<'_, T>,
    (dst, dst_rank): End<'_, T>,
    caching: Caching,
) -> Result<()> {
    let cols = if src.is_contiguous() { dst.cols() } else { src.cols() };
    let fits = |buffer: &Buffer<T>| buffer.is_contiguous() || buffer.cols() == cols;
    ensure!(
        fits(dst) && src.len().is_multiple_of(cols),
        operation,
        "the rows of {src:?} and {dst:?} do not match; a block with gaps moves only in whole rows of its own length"
    );
    let (rows, size) = (src.len() / cols, size_of::<T>());
    let [from, to] = [src, dst].map(|buffer| as_rows(as_words(buffer), rows, cols * size));
    let (from, to) = (from?, to?);
    let overlap = src_rank == dst_rank && partly_overlap(&from, &to);
    ensure!(!overlap, operation, "{src:?} and {dst:?} overlap; go by way of a third buffer");
    transfer_bytes(stream, size, (&from, src_rank), (&to, dst_rank), caching)
}

fn transfer_bytes(
    stream: &Stream,
    element_bytes: usize,
    src: End<'_, u8>,
    dst: End<'_, u8>,
    caching: Caching,
) -> Result<()> {
    match element_bytes {
        1 => launch(stream, tilings!(u8), src, dst, caching),
        2 => launch(stream, tilings!(u16), src, dst, caching),
        4 => launch(stream, tilings!(u32), src, dst, caching),
        _ => launch(stream, tilings!(u64), src, dst, caching),
    }
}

fn launch<W: Element>(
    stream: &Stream,
    tilings: &[Tiling<W>],
    (src, src_rank): End<'_, u8>,
    (dst, dst_rank): End<'_, u8>,
    caching: Caching,
) -> Result<()> {
    let modifiers @ (load, store) = caching.or(Default::default());
    stream.include_kernels(|bundle| {
        tilings.iter().try_for_each(|tiling| (tiling.kernel)(load, store).map(|kernel| bundle.push(kernel)))
    })?;
    let (src, dst) = (as_words::<_, W>(src), as_words(dst));
    let tiles =
        |tiling: &Tiling<W>| [src.rows().div_ceil(tiling.tile[0]), src.cols().div_ceil(tiling.tile[1])];
    let programs = |tiling| tiles(tiling).iter().product::<usize>();
    // Fewer programs have fuller warps. Longer rows coalesce better, which is worth a quarter more programs.
    let fewest = tilings.iter().map(programs).min().unwrap_or_default();
    let tiling = tilings.iter().find(|tiling| programs(tiling) <= fewest + fewest / 4).unwrap_or(&tilings[0]);
    // A count that `u32` cannot hold makes a grid that the launch refuses.
    let across = tiles(tiling)[1] as u32;
    (tiling.launch)(stream, programs(tiling), (&src, src_rank), (&dst, dst_rank), across, modifiers)
}

fn as_words<T: Element, W: Element>(buffer: &Buffer<T>) -> Buffer<W> {
    buffer.reinterpret().expect("an element is a whole number of aligned words")
}

/// The start of `bytes` as a matrix of this size. If it has gaps, its rows already have that length.
fn as_rows(bytes: Buffer<u8>, rows: usize, cols: usize) -> Result<Buffer<u8>> {
    if bytes.is_contiguous() {
        bytes.slice(..rows * cols)?.reshape([rows, cols])
    } else {
        bytes.slice_rows(..rows)
    }
}

/// Whether two matrices of one shape share a byte, and are not the same. Blocks that lie side by side share none.
fn partly_overlap(a: &Buffer<u8>, b: &Buffer<u8>) -> bool {
    let (first, second) = if a.heap_offset() <= b.heap_offset() { (a, b) } else { (b, a) };
    let (distance, rows, cols) = ((second.heap_offset() - first.heap_offset()) as usize, a.rows(), a.cols());
    let (stride, other_stride) = (first.row_stride(), second.row_stride());
    if distance == 0 && (stride == other_stride || rows == 1) {
        return false;
    }
    // With equal strides, each later row of `second` lies among the rows of `first` as its first row does.
    let starts =
        (0..if stride == other_stride { rows.min(1) } else { rows }).map(|row| distance + row * other_stride);
    starts.take_while(|start| start / stride < rows).any(|start| {
        let (row, col) = (start / stride, start % stride);
        col < cols || row + 1 < rows && col + cols > stride
    })
}

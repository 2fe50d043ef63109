//! `all_gather_matmul` across links: each row of `a` is fetched once, however many tiles of the result need it.
//!
//! A *panel* is the rows of the whole `a` that one row of tiles needs. Some programs copy the next panels from the members
//! to a ring of slots in the group's workspace, while the others multiply those that have arrived. Which program does
//! which follows from its [ticket](super::tickets), so as many programs copy as the links keep waiting.
//!
//! The kernel only reads its peers' memory. Its counters are its own, and start each call as zeros.

use iris::Result;
use iris::kernel::{Argument, Binding, Queue, record};
use iris::prelude::*;

use super::bias::biases;
use super::gather::store_sum;
use super::tickets::{draw, max_draws};
use super::tiles::{product, share};
use super::tiling::Tiling;
use super::{Split, Style};
use crate::collective::Members;

/// One item copies this many columns of a panel.
const PIECE_COLS: usize = 256;

/// It copies them in tiles of this size. The usual shapes fill those, and only full tiles have all their loads in flight.
const COPY_ROWS: usize = 32;
const COPY_COLS: usize = 128;

const MAX_SLOTS: usize = 127;

/// The next ticket, and then two counters for each slot: [`COPIED`] and [`MULTIPLIED`].
const COUNTERS: usize = 2 * (1 + MAX_SLOTS);
/// Counts the pieces that have been copied to a slot.
const COPIED: usize = 0;
/// Counts the tiles that have finished reading a slot.
const MULTIPLIED: usize = 1;

/// The rows of a slot start at multiples of this many bytes.
const ROW_ALIGNMENT: usize = 128;

/// The ring of slots, in the memory that a group lends to one call.
#[derive(Debug)]
pub(super) struct Staging<T: Factor> {
    counters: Buffer<u64>,
    slots: Buffer<T>,
    height: usize,
}

impl<T: Factor> Staging<T> {
    /// Cuts `scratch` into slots for rows of `depth` elements. Gives `None` if it cannot hold one row.
    pub fn new(scratch: &Buffer<u128>, tiling: Tiling, depth: usize) -> Result<Option<Self>> {
        let header = COUNTERS * size_of::<u64>() / size_of::<u128>();
        let pitch = depth.next_multiple_of(ROW_ALIGNMENT / size_of::<T>());
        let room = scratch.len().saturating_sub(header) * size_of::<u128>() / size_of::<T>();
        let rows = room.checked_div(pitch).unwrap_or(0);
        if rows == 0 {
            return Ok(None);
        }
        // Very long rows get panels that are lower than a tile, so that one can arrive while another is in use.
        let height = tiling.size()[0].min(rows.div_ceil(2));
        let rows = (rows / height).min(MAX_SLOTS) * height;
        let counters = scratch.slice(..header)?.reinterpret().expect("a `u128` is two `u64`s");
        let elements = scratch.slice(header..)?.reinterpret::<T>().expect("a `u128` is whole factors");
        let slots = elements.slice(..rows * pitch)?.reshape([rows, pitch])?.block(.., ..depth)?;
        Ok(Some(Self { counters, slots, height }))
    }

    /// Queues the zeroing of the counters, which must come before each launch.
    #[track_caller]
    pub fn clear(&self, stream: &Stream) -> Result<()> {
        clear_counters::launch(stream, 1, &self.counters)
    }
}

/// A [`Staging`] in a kernel. Each slot is `height` rows of `slots`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ring<T> {
    counters: View<u64>,
    slots: Matrix<T>,
    height: usize,
}

record!([T: Factor] Ring<T> { counters, slots, height });

// SAFETY: every view is bound for the given queue, and neither a view nor the binding is kept.
unsafe impl<T: Factor> Argument<Ring<T>> for &Staging<T> {
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<Ring<T>> {
        let (counters, slots) = ((&self.counters).bind(queue, binding)?, (&self.slots).bind(queue, binding)?);
        Ok(Ring { counters, slots, height: self.height })
    }
}

#[iris_kernel(level = "trace")]
pub(crate) fn clear_counters(counters: View<u64>) {
    store(counters.tile::<COUNTERS>(0), Tile::splat(0));
}

/// Sets `out` to the product of the whole `a` and `b`.
///
/// The tickets come in *steps*. A step copies one panel, and then multiplies the one that was copied `lead` steps earlier.
#[iris_kernel]
#[allow(clippy::too_many_arguments)]
pub(crate) fn all_gather_staged_matmul<
    T: Factor,
    U: Factor,
    const M: usize,
    const N: usize,
    const K: usize,
>(
    members: Members,
    ring: Ring<T>,
    a: SymmetricMatrix<T>,
    b: Matrix<T>,
    bias: View<U>,
    heap: Symmetric<u128>,
    out: Matrix<U>,
    #[comptime] split: Split,
    #[comptime] style: Style,
) {
    let (down, across) = (a.rows().div_ceil(ring.height), a.cols().div_ceil(PIECE_COLS));
    let (panels, pieces) = match split {
        Split::Rows => (down * members.size(), across),
        Split::Columns => (down, across * members.size()),
    };
    let tiles = out.cols().div_ceil(N);
    // A copy has as long as two items of each program take, unless more than half of the slots would be filling.
    let lead = (2 * program_count()).div_ceil(pieces + tiles).min(ring.len() / 2);
    let items = (panels + lead) * (pieces + tiles);
    // Looking for another member's bias takes a load for each member, so do it for each tile only if there is one.
    let biases = biases::<U>(members, heap, b.cols());
    let has_any_bias = biases.any();
    for _ in 0..max_draws(items) {
        let ticket = draw(ring.counters, items);
        if ticket >= items {
            break;
        }
        let (step, item) = (ticket / (pieces + tiles), ticket % (pieces + tiles));
        let (is_copy, number) = (item < pieces, if item < pieces { step } else { step.wrapping_sub(lead) });
        // The first steps have nothing to multiply, and the last nothing to copy.
        if number >= panels {
            continue;
        }
        let (panel, earlier) = (locate(members, ring, number, down, out.rows(), split), number / ring.len());
        let (kind, count) =
            if is_copy { (MULTIPLIED, earlier * tiles) } else { (COPIED, (earlier + 1) * pieces) };
        watch(ring.counter(kind, number).at(0), Comparison::Ge, count as u64);
        if is_copy {
            copy_piece::<T, M>(members, ring, a, panel, item, split);
            ring.count(COPIED, number);
        } else {
            let col = (item - pieces) * N;
            let bias = if has_any_bias { biases.for_gather::<N>(bias, col, style) } else { bias };
            let sum = panel_product::<T, M, N, K>(ring, panel, b, col);
            ring.count(MULTIPLIED, number);
            store_sum(out.block(0..panel.row + panel.rows, 0..out.cols()), panel.row, col, sum, bias, style);
        }
    }
}

#[derive(Clone, Copy)]
struct Panel {
    /// The member that holds it. With shares of columns all hold a part, and this is the caller.
    holder: usize,
    /// Its first row in the holder's `a`, in the whole `a`, and in the ring.
    top: usize,
    row: usize,
    slot: usize,
    /// A panel of spare rows has none.
    rows: usize,
}

/// Panel `number` of a whole `a` of `len` rows. A member's `a` is `down` panels high.
///
/// This member's own rows come first. After them, successive panels come from different peers, so all links are busy.
#[iris_fn]
fn locate<T: Factor>(
    members: Members,
    ring: Ring<T>,
    number: usize,
    down: usize,
    len: usize,
    #[comptime] split: Split,
) -> Panel {
    let (own, size) = (members.index(), members.size());
    let (holder, index) = if number < down {
        (own, number)
    } else {
        ((own + 1 + (number - down) % (size - 1)) % size, (number - down) / (size - 1))
    };
    let held = match split {
        Split::Rows => share(len, size, holder),
        Split::Columns => 0..len,
    };
    let (top, slot) = (index * ring.height, number % ring.len() * ring.height);
    let row = held.end.min(held.start + top);
    Panel { holder, top, row, slot, rows: ring.height.min(held.end - row) }
}

/// Copies one piece of `panel` to its slot. With shares of columns, successive pieces come from different members.
#[iris_fn]
fn copy_piece<T: Factor, const M: usize>(
    members: Members,
    ring: Ring<T>,
    a: SymmetricMatrix<T>,
    panel: Panel,
    piece: usize,
    #[comptime] split: Split,
) {
    let (size, depth) = (members.size(), ring.slots.cols());
    let (member, col, cols) = match split {
        Split::Rows => (panel.holder, piece * PIECE_COLS, 0..depth),
        Split::Columns => {
            let member = (panel.holder + 1 + piece) % size;
            (member, piece / size * PIECE_COLS, share(depth, size, member))
        }
    };
    let from = a.on(members.rank(member)).block(panel.top..panel.top + panel.rows, 0..cols.end - cols.start);
    let to = ring.slots.block(panel.slot..panel.slot + panel.rows, cols);
    for col in (col..to.cols().min(col + PIECE_COLS)).step_by(COPY_COLS) {
        copy_column(from, to, col, comptime!(M / COPY_ROWS));
    }
}

/// Copies the first `tiles` tiles of a column of them. All the loads come before the first store, so together they take one
/// round trip.
#[iris_fn]
fn copy_column<T: Factor>(from: Matrix<T>, to: Matrix<T>, col: usize, #[comptime] tiles: usize) {
    let row = comptime!((tiles - 1) * COPY_ROWS);
    let tile = load(from.tile::<COPY_ROWS, COPY_COLS>(row, col));
    if comptime!(tiles > 1) {
        copy_column(from, to, col, comptime!(tiles - 1));
    }
    store(to.tile::<COPY_ROWS, COPY_COLS>(row, col), tile);
}

/// A tile of the product of `panel` and `b`. All full tiles come from the same two matrices, so Hopper keeps its tensor
/// maps.
#[iris_fn]
fn panel_product<T: Factor, const M: usize, const N: usize, const K: usize>(
    ring: Ring<T>,
    panel: Panel,
    b: Matrix<T>,
    col: usize,
) -> Tile<f32, M, N> {
    let end = if panel.rows == M { ring.slots.rows() } else { panel.slot + panel.rows };
    let depth = if panel.rows == 0 { 0 } else { ring.slots.cols() };
    product::<T, M, N, K>(ring.slots.block(0..end, 0..depth), b, panel.slot, col)
}

#[iris_fn]
impl<T: Factor> Ring<T> {
    /// The number of slots.
    fn len(self) -> usize {
        self.slots.rows() / self.height
    }

    /// A counter of the slot of panel `number`. It counts on from one of the slot's panels to the next.
    fn counter(self, kind: usize, number: usize) -> View<u64> {
        let at = 2 * (1 + number % self.len()) + kind;
        self.counters.slice(at..at + 1)
    }

    /// Adds one to that counter.
    fn count(self, kind: usize, number: usize) {
        atomic(self.counter(kind, number).at(0)).ordering(Release).scope(Scope::Device).fetch_add(1);
    }
}

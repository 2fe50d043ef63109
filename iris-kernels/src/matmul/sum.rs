//! The products that are summed over a group.
//!
//! Each tile of the result has an owner. Every member computes its partial sum of the tile, and stores it in the owner's
//! [inbox](super::inbox). The owner computes its own last, and then adds them all in the order of the members. So a partial
//! sum crosses one link, and programs that run side by side send to different peers.
//!
//! On a GPU, a release waits until the program's stores have arrived. So a program stores a partial sum, computes its next
//! product while that travels, and only then tells the owner.

use iris::prelude::*;

use super::bias::biases;
use super::inbox::{Inbox, Workspace};
use super::shallow::have_all_posted;
use super::tickets::{draw, max_draws};
use super::tiles::{corner, product, share, write_result};
use super::{PartialSums, Split, Style};
use crate::collective::Members;

const NO_OWNER: usize = usize::MAX;

/// Leaves the sum in every member's `out`. The inbox has `rows` rows of slots.
#[iris_kernel]
#[allow(clippy::too_many_arguments)]
pub(crate) fn matmul_all_reduce<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    workspace: Workspace,
    rows: usize,
    a: Matrix<T>,
    b: Matrix<T>,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    #[comptime] style: Style,
) {
    sum_products::<T, U, M, N, K>(members, workspace, rows, a, b, heap, out, None, style);
}

/// Leaves each member's share of the sum in its `out`. The inbox has `rows` rows of slots.
#[iris_kernel]
#[allow(clippy::too_many_arguments)]
pub(crate) fn matmul_reduce_scatter<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    workspace: Workspace,
    rows: usize,
    a: Matrix<T>,
    b: Matrix<T>,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    #[comptime] split: Split,
    #[comptime] style: Style,
) {
    sum_products::<T, U, M, N, K>(members, workspace, rows, a, b, heap, out, comptime!(Some(split)), style);
}

/// With a `split`, each member owns the tiles of its share, and keeps their sums. With none, each owns a run of the
/// whole result's tiles, and writes their sums to all members. Tiles then stay whole, however few rows there are.
#[iris_fn]
#[allow(clippy::too_many_arguments)]
fn sum_products<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    members: Members,
    workspace: Workspace,
    rows: usize,
    a: Matrix<T>,
    b: Matrix<T>,
    heap: Symmetric<u128>,
    out: SymmetricMatrix<U>,
    #[comptime] split: Option<Split>,
    #[comptime] style: Style,
) {
    if style.has_posted && have_all_posted(members, workspace) {
        return;
    }
    let (size, biases) = (members.size(), biases::<U>(members, heap, b.cols()));
    let has_bias = biases.any();
    let tiles = out.rows().div_ceil(M) * out.cols().div_ceil(N);
    let rounds = if comptime!(split.is_some()) { tiles } else { tiles.div_ceil(size) };
    // Owners read this member's bias, so the launch must outlast all their rounds. A barrier follows an all-reduce.
    let reported = if comptime!(split.is_some()) && has_bias { rounds } else { rounds.saturating_sub(rows) };
    let inbox = Inbox { members, workspace, rows, rounds, reported };
    let keeps_own = comptime!(!style.has_links && style.partial_sums == PartialSums::F32);

    // The partial sum that is on its way, and that its owner has not been told of.
    let (mut sent_round, mut sent_to) = (0, NO_OWNER);
    for _ in 0..max_draws(rounds * size) {
        let ticket = draw(workspace.words.local(), rounds * size);
        if ticket >= rounds * size {
            break;
        }
        let (round, owner) = item(inbox, ticket);
        let tile = locate::<T, U, M, N>(a, b, out, (round, rounds), (owner, size), split, style);
        let sum = partial_sum::<T, M, N, K>(a, b, tile);
        // This comes before every wait, so no program waits while a peer waits for its report.
        if sent_to != NO_OWNER {
            inbox.report_filled(sent_round, sent_to);
            sent_to = NO_OWNER;
        }
        inbox.await_room(round, owner);
        if keeps_own && size == 2 && owner == members.index() && !has_bias {
            finish_pair::<U, M, N>(inbox, round, tile, sum, out, comptime!(split.is_none()), style);
            continue;
        }
        match style.partial_sums {
            PartialSums::F32 => send::<f32, M, N>(inbox, round, owner, tile, sum),
            PartialSums::Rounded => send::<U, M, N>(inbox, round, owner, tile, sum),
        }
        if owner == members.index() {
            let bias = if has_bias { biases.for_sum::<N>(tile.left + tile.col) } else { Tile::splat(0.0) };
            let (bias, is_for_all) = ((has_bias, bias), comptime!(split.is_none()));
            // A GPU waits for each strip's loads, so its large tile takes two strips. On `cpu` a strip fits the L1 cache.
            if comptime!(M == 128) {
                finish::<U, M, N, 64>(inbox, round, tile, bias, out, is_for_all, style);
            } else {
                finish::<U, M, N, 32>(inbox, round, tile, bias, out, is_for_all, style);
            }
        } else if style.has_links {
            sent_round = round;
            sent_to = owner;
        } else {
            inbox.report_filled(round, owner);
        }
    }
    if sent_to != NO_OWNER {
        inbox.report_filled(sent_round, sent_to);
    }
    inbox.await_last_reports();
}

/// The round and the owner of the tile that has this `ticket`.
///
/// A member computes a round's partial sums for its peers some rounds before its own, so that theirs have arrived by
/// then. That lead is less than the inbox's rows, so the round that last used a row has lower tickets than the next.
#[iris_fn]
fn item(inbox: Inbox, ticket: usize) -> (usize, usize) {
    let (own, size) = (inbox.members.index(), inbox.members.size());
    let (peers, lead) = (size - 1, (inbox.rows * 5 / 8).min(inbox.rounds));
    let (head, tail) = (lead * peers, inbox.rounds * size - lead);
    let (round, step) = if ticket < head {
        (ticket / peers, ticket % peers)
    } else if ticket < tail {
        let (round, step) = ((ticket - head) / size, (ticket - head) % size);
        (if step < peers { round + lead } else { round }, step)
    } else {
        (inbox.rounds - lead + ticket - tail, peers)
    };
    (round, (own + 1 + step) % size)
}

/// Where a tile lies.
#[derive(Clone, Copy)]
struct Location {
    /// The first row and column of the owner's `out` in the whole product.
    top: usize,
    left: usize,
    /// The tile's first row and column in the owner's `out`.
    row: usize,
    col: usize,
    /// How many of its rows and columns the owner needs. If the tiles do not divide evenly, that may be none.
    rows: usize,
    cols: usize,
}

#[iris_fn]
fn locate<T: Factor, U: Factor, const M: usize, const N: usize>(
    a: Matrix<T>,
    b: Matrix<T>,
    out: SymmetricMatrix<U>,
    (round, rounds): (usize, usize),
    (owner, size): (usize, usize),
    #[comptime] split: Option<Split>,
    #[comptime] style: Style,
) -> Location {
    let (number, down, across) = match split {
        None => (owner * rounds + round, 0..a.rows(), 0..b.cols()),
        Some(Split::Rows) => (round, share(a.rows(), size, owner), 0..b.cols()),
        Some(Split::Columns) => (round, 0..a.rows(), share(b.cols(), size, owner)),
    };
    let (row, col) = corner::<M, N>(number, out.rows(), out.cols(), style);
    let rows = down.end.saturating_sub(down.start + row).min(M);
    let cols = across.end.saturating_sub(across.start + col).min(N);
    Location { top: down.start, left: across.start, row, col, rows, cols }
}

/// This member's product for `tile`. All full tiles come from the same two matrices, so Hopper keeps its tensor maps.
#[iris_fn]
fn partial_sum<T: Factor, const M: usize, const N: usize, const K: usize>(
    a: Matrix<T>,
    b: Matrix<T>,
    tile: Location,
) -> Tile<f32, M, N> {
    let (row, col) = (tile.top + tile.row, tile.left + tile.col);
    let rows = if tile.rows == M { a.rows() } else { a.rows().min(row + tile.rows) };
    let cols = if tile.cols == N { b.cols() } else { b.cols().min(col + tile.cols) };
    let depth = if tile.rows * tile.cols == 0 { 0 } else { a.cols() };
    product::<T, M, N, K>(a.block(0..rows, 0..depth), b.block(0..b.rows(), 0..cols), row, col)
}

/// Stores a partial sum in the owner's inbox, as elements of type `P`.
#[iris_fn]
fn send<P: Factor, const M: usize, const N: usize>(
    inbox: Inbox,
    round: usize,
    owner: usize,
    tile: Location,
    sum: Tile<f32, M, N>,
) {
    let slot = inbox.slot::<P, M, N>(round, inbox.members.index(), (tile.rows, tile.cols));
    store(
        slot.on(inbox.members.rank(owner)).tile::<M, N>(0, 0).cache(StoreCache::WriteBack),
        sum.cast::<P>(),
    );
}

/// Adds the partial sums of a tile that this member owns, and writes the result to its `out`, or to every member's.
///
/// It takes `STRIP` rows at a time. A kernel that loaded whole tiles would need more registers, and Hopper would give it
/// no producers.
#[iris_fn]
fn finish<U: Factor, const M: usize, const N: usize, const STRIP: usize>(
    inbox: Inbox,
    round: usize,
    tile: Location,
    (has_bias, bias): (bool, Tile<f32, N>),
    out: SymmetricMatrix<U>,
    #[comptime] is_for_all: bool,
    #[comptime] style: Style,
) {
    let members = inbox.members;
    inbox.await_filled(round);
    for top in (0..tile.rows).step_by(STRIP) {
        let mut sum = match style.partial_sums {
            PartialSums::F32 => total::<f32, M, N, STRIP>(inbox, round, tile, top),
            PartialSums::Rounded => total::<U, M, N, STRIP>(inbox, round, tile, top),
        };
        if has_bias {
            sum += bias.broadcast_rows::<STRIP>();
        }
        let corner = (tile.row + top, tile.col);
        write_result::<U, STRIP, N>(members, out, corner, sum, is_for_all && !style.has_links, style);
    }
    inbox.report_emptied(round);
    // Before that report, these stores would delay its fence. After it, they travel during the next product.
    if is_for_all && style.has_links {
        for row in (tile.row..tile.row + tile.rows).step_by(STRIP) {
            let strip = load(out.tile::<STRIP, N>(row, tile.col));
            for step in 1..members.size() {
                let peer = members.rank((members.index() + step) % members.size());
                store(out.on(peer).tile::<STRIP, N>(row, tile.col).cache(style.store), strip);
            }
        }
    }
}

/// As [`finish`], for two members on `cpu`. Either order of two terms gives the same bits, so this member's `own` needs
/// no slot, and one loop adds and stores.
#[iris_fn]
fn finish_pair<U: Factor, const M: usize, const N: usize>(
    inbox: Inbox,
    round: usize,
    tile: Location,
    own: Tile<f32, M, N>,
    out: SymmetricMatrix<U>,
    #[comptime] is_for_all: bool,
    #[comptime] style: Style,
) {
    inbox.await_filled(round);
    let sum = own + strip::<f32, M, N, M>(inbox, (round, tile, 0), 1 - inbox.members.index());
    write_result::<U, M, N>(inbox.members, out, (tile.row, tile.col), sum, is_for_all, style);
    inbox.report_emptied(round);
}

/// The sum, in the members' order, of their strips that start at row `top`. It loads two at a time, to wait less.
#[iris_fn]
fn total<P: Factor, const M: usize, const N: usize, const STRIP: usize>(
    inbox: Inbox,
    round: usize,
    tile: Location,
    top: usize,
) -> Tile<f32, STRIP, N> {
    let (size, at) = (inbox.members.size(), (round, tile, top));
    let mut sum = strip::<P, M, N, STRIP>(inbox, at, 0) + strip::<P, M, N, STRIP>(inbox, at, 1);
    for sender in (3..size).step_by(2) {
        sum =
            sum + strip::<P, M, N, STRIP>(inbox, at, sender - 1) + strip::<P, M, N, STRIP>(inbox, at, sender);
    }
    if size % 2 == 1 {
        sum += strip::<P, M, N, STRIP>(inbox, at, size - 1);
    }
    sum
}

#[iris_fn]
fn strip<P: Factor, const M: usize, const N: usize, const STRIP: usize>(
    inbox: Inbox,
    (round, tile, top): (usize, Location, usize),
    sender: usize,
) -> Tile<f32, STRIP, N> {
    let slot = inbox.slot::<P, M, N>(round, sender, (tile.rows, tile.cols));
    load(slot.tile::<STRIP, N>(top, 0).cache(LoadCache::Streaming)).cast()
}

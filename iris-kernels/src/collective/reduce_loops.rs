//! The loops that reduce one view of each member.
//!
//! Every loop merges an element's values one at a time, in the members' order. That is why its bits depend neither on
//! its position nor on the algorithm.

use iris::DType;
use iris::prelude::*;

use super::channel::Channel;
use super::loops::{BLOCK, Views};
use super::total::{Accumulation, Total, finish, merge, total_of};
use super::tuning::{Hardware, Style};
use super::{ReduceOp, Reducible};

/// What a reduction's kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ReduceConfig {
    pub op: ReduceOp,
    /// The group has two members, so the kernel needs no loop over the members.
    pub is_pair: bool,
    pub style: Style,
}

impl ReduceConfig {
    /// See [`Style::cached`].
    pub fn cached(self) -> Self {
        Self { style: self.style.cached(), ..self }
    }

    /// How many tiles of each of two members are loaded before any is used, for elements of `bytes`.
    fn tiles_in_flight(self, bytes: usize) -> usize {
        if self.style.hardware == Hardware::Gpu && bytes == 2 { 2 } else { 1 }
    }
}

/// How many members' tiles a GPU loads before it uses any. More would not fit the registers. A tile of 16-byte elements
/// takes twice the usual number, and so does a total of single bytes, or of halves with a scaled sum.
fn members_in_flight(dtype: DType, op: ReduceOp) -> usize {
    if (2 * Accumulation::new(op, dtype).width()..16).contains(&dtype.bytes()) { 4 } else { 2 }
}

/// Reduces the `parts` of two or more members. Writes the result to this member's view of `results`, or if
/// `is_for_all` to every member's.
#[iris_fn]
pub(super) fn reduce_all<T: Reducible>(
    channel: Channel,
    parts: impl Views<T>,
    results: impl Views<T>,
    #[comptime] is_for_all: bool,
    #[comptime] config: ReduceConfig,
) {
    if comptime!(config.is_pair || config.style.hardware != Hardware::Gpu) {
        let members = channel.members;
        let (first, second) = (parts.of(0), parts.of(1));
        let (own, next) = (results.of(members.index), results.of(members.after(1)));
        let tiles = comptime!(config.tiles_in_flight(size_of::<T>()));
        for at in (0..first.len()).step_by(tiles * BLOCK) {
            reduce_in_turn(
                channel,
                (first, second, parts),
                (own, next, results),
                at,
                tiles,
                is_for_all,
                config,
            );
        }
    } else if comptime!(size_of::<T>() <= 2) {
        reduce_at_once::<T, BLOCK>(channel, parts, results, is_for_all, config);
    } else {
        reduce_at_once::<T, 2048>(channel, parts, results, is_for_all, config);
    }
}

/// Reduces `tiles` tiles from `at` on, one member after the other. The first two views of the parts and of the results
/// have been looked up already.
#[iris_fn]
fn reduce_in_turn<T: Reducible>(
    channel: Channel,
    (first, second, parts): (View<T>, View<T>, impl Views<T>),
    (own, next, results): (View<T>, View<T>, impl Views<T>),
    at: usize,
    #[comptime] tiles: usize,
    #[comptime] is_for_all: bool,
    #[comptime] config: ReduceConfig,
) {
    let (members, cache) = (channel.members, config.style.store);
    let method = comptime!(Accumulation::new(config.op, T::DTYPE));
    let (a, b) = (load(first.tile::<BLOCK>(at)), load(second.tile::<BLOCK>(at)));
    if tiles > 1 {
        let (parts, results) = ((first, second, parts), (own, next, results));
        reduce_in_turn(channel, parts, results, at + BLOCK, tiles - 1, is_for_all, config);
    }
    let mut total = merge(total_of(a, method), total_of(b, method), method);
    if !config.is_pair {
        for member in 2..members.size {
            total = merge(total, total_of(load(parts.of(member).tile::<BLOCK>(at)), method), method);
        }
    }
    let result = finish(total, if config.is_pair { 2 } else { members.size }, method).cast::<T>();
    store(own.tile::<BLOCK>(at).cache(cache), result);
    if is_for_all {
        store(next.tile::<BLOCK>(at).cache(cache), result);
        if !config.is_pair {
            for step in 2..members.size {
                store(results.of(members.after(step)).tile::<BLOCK>(at).cache(cache), result);
            }
        }
    }
}

/// Reduces with several members' loads in flight, so that their links are busy together.
#[iris_fn]
fn reduce_at_once<T: Reducible, const N: usize>(
    channel: Channel,
    parts: impl Views<T>,
    results: impl Views<T>,
    #[comptime] is_for_all: bool,
    #[comptime] config: ReduceConfig,
) {
    let (members, method) = (channel.members, comptime!(Accumulation::new(config.op, T::DTYPE)));
    let (own, batch) = (results.of(members.index), comptime!(members_in_flight(T::DTYPE, config.op)));
    for at in (0..own.len()).step_by(N) {
        let mut total = total_of(Tile::<T, N>::splat(T::ZERO), method);
        for first in (0..members.size).step_by(batch) {
            total = merge_members(channel, total, parts, at, first, batch, method);
        }
        let result = finish(total, members.size, method).cast::<T>();
        if is_for_all {
            for step in 1..members.size {
                store(results.of(channel.peer(step)).tile::<N>(at).cache(config.style.store), result);
            }
        }
        store(own.tile::<N>(at).cache(config.style.store), result);
    }
}

/// Merges into `total` the tiles of `count` members from `first` on. The recursion makes all loads before the first
/// merge. Member 0 replaces the total, and members past the group's end leave it as it is.
#[iris_fn]
fn merge_members<T: Reducible, const N: usize>(
    channel: Channel,
    total: Total<T::Accumulator, N>,
    parts: impl Views<T>,
    at: usize,
    first: usize,
    #[comptime] count: usize,
    #[comptime] method: Accumulation,
) -> Total<T::Accumulator, N> {
    let last = first + (count - 1);
    let exists = last < channel.members.size;
    // The mask also puts each load in a branch of its own, so ptxas cannot move it down between the merges.
    let values = load(parts.of(if exists { last } else { first }).tile::<N>(at).mask(exists));
    let before =
        if count > 1 { merge_members(channel, total, parts, at, first, count - 1, method) } else { total };
    let own = total_of(values.fill(T::ZERO), method);
    let merged = merge(before, own, method);
    if count > 1 { choose(exists, merged, before) } else { choose(first == 0, own, merged) }
}

#[iris_fn]
fn choose<A: Element, const N: usize>(condition: bool, a: Total<A, N>, b: Total<A, N>) -> Total<A, N> {
    (select(condition, a.0, b.0), select(condition, a.1, b.1))
}

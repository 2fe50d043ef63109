//! Put, get and copy, with values that depend on the rank and the index.

use std::time::Duration;

use iris::Result;
use iris::prelude::*;

use crate::{POISON, by_speed, poisoned};

const COLS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exchange {
    Get,
    Put,
    LocalCopy,
    CopyOut,
    CopyIn,
    RemoteLoad,
    RemoteStore,
}

#[iris_kernel]
fn exchange_rows<T: Element>(
    data: SymmetricMatrix<T>,
    results: SymmetricMatrix<T>,
    #[comptime] exchange: Exchange,
    #[comptime] load_cache: LoadCache,
    #[comptime] store_cache: StoreCache,
) {
    let me = rank().index();
    for peer in ranks() {
        let other = peer.index();
        let own_row = data.row(me).tile::<COLS>(0).cache(load_cache);
        let other_row = data.row(other).tile::<COLS>(0).cache(load_cache);
        let from_me = results.row(me).tile::<COLS>(0).cache(store_cache);
        let from_other = results.row(other).tile::<COLS>(0).cache(store_cache);
        match exchange {
            Exchange::Get => get(own_row, from_other, peer),
            Exchange::Put => put(own_row, from_me, peer),
            Exchange::LocalCopy => copy(other_row, from_other),
            Exchange::CopyOut => copy(own_row, from_me.on(peer)),
            Exchange::CopyIn => copy(other_row.on(peer), from_other),
            Exchange::RemoteLoad => store(from_other, load(own_row.on(peer))),
            Exchange::RemoteStore => store(from_me.on(peer), load(own_row)),
        }
    }
}

fn check_exchange<T: Element>(
    ctx: &Context,
    exchange: Exchange,
    load: LoadCache,
    store: StoreCache,
) -> Result<()> {
    let (n, r) = (ctx.world_size(), ctx.rank().index());
    let data = ctx.from_fn([n, COLS], |i| ((r + n) * (i / COLS + 1)).cast::<T>())?;
    let results = poisoned::<T>(ctx, [n, COLS])?;
    exchange_rows::launch(ctx, 1, &data, &results, exchange, load, store)?;
    ctx.barrier()?;
    let row = |j: usize| match exchange {
        Exchange::Get | Exchange::RemoteLoad => (j + n) * (r + 1),
        Exchange::LocalCopy => (r + n) * (j + 1),
        _ => (j + n) * (j + 1),
    };
    let expected: Vec<T> = (0..n * COLS).map(|i| row(i / COLS).cast()).collect();
    assert_eq!(results.to_vec()?, expected, "{exchange:?} with {load:?} and {store:?}");
    Ok(())
}

#[iris::test(ranks = [1, 2, 3, 4, 8], devices = all)]
fn rows_reach_every_rank_in_every_type(ctx: &Context) -> Result<()> {
    use Exchange::*;
    for exchange in [Get, Put, LocalCopy, CopyOut, CopyIn] {
        let (load, store) = ("".parse().unwrap(), "".parse().unwrap());
        assert_eq!((load, store), (LoadCache::Default, StoreCache::Default));
        check_exchange::<i8>(ctx, exchange, load, store)?;
        check_exchange::<f16>(ctx, exchange, load, store)?;
        check_exchange::<bf16>(ctx, exchange, load, store)?;
        check_exchange::<f32>(ctx, exchange, load, store)?;
    }
    Ok(())
}

#[iris::test(ranks = [1, 2, 3, 4, 8], devices = all)]
fn copies_work_with_every_pair_of_modifiers(ctx: &Context) -> Result<()> {
    for &load in LoadCache::ALL {
        for &store in StoreCache::ALL {
            check_exchange::<f32>(ctx, Exchange::CopyOut, load, store)?;
            check_exchange::<f32>(ctx, Exchange::CopyIn, load, store)?;
        }
    }
    Ok(())
}

#[iris::test(ranks = [3], devices = all, run_as = all)]
fn every_operation_works_with_each_modifier(ctx: &Context) -> Result<()> {
    use Exchange::*;
    for (&load, &store) in LoadCache::ALL.iter().zip(StoreCache::ALL) {
        for exchange in [Get, Put, LocalCopy, RemoteLoad, RemoteStore] {
            check_exchange::<bf16>(ctx, exchange, load, store)?;
        }
    }
    Ok(())
}

#[iris::test(ranks = [4], devices = all, run_as = all)]
fn a_late_rank_does_not_zero_what_has_arrived(ctx: &Context) -> Result<()> {
    let (n, r) = (ctx.world_size(), ctx.rank().index());
    let data = ctx.from_fn([n, COLS], |i| ((r + n) * (i / COLS + 1)) as f32)?;
    if r == 2 {
        std::thread::sleep(Duration::from_millis(200));
    }
    let results = ctx.zeros::<f32>([n, COLS])?;
    exchange_rows::launch(
        ctx,
        1,
        &data,
        &results,
        Exchange::CopyOut,
        LoadCache::Default,
        StoreCache::Default,
    )?;
    ctx.barrier()?;
    let expected: Vec<_> = (0..n * COLS).map(|i| ((i / COLS + n) * (i / COLS + 1)) as f32).collect();
    assert_eq!(results.to_vec()?, expected);
    Ok(())
}

#[test]
fn thirty_heaps_in_one_process_each_take_puts() -> Result<()> {
    for _ in 0..30 {
        let mut settings = iris::Settings::from_env()?;
        (settings.heap_size, settings.log_level) = (4 << 20, tracing::level_filters::LevelFilter::WARN);
        iris::run_ranks_with(settings, 2, |ctx| {
            check_exchange::<f32>(ctx, Exchange::Put, LoadCache::Default, StoreCache::Default)
        })?;
    }
    Ok(())
}

fn pattern(rank: Rank, index: usize) -> u32 {
    (index * 8 + rank.index()) as u32
}

#[iris::test(ranks = [3, 4], devices = all)]
fn a_third_rank_copies_between_two_at_different_offsets(ctx: &Context) -> Result<()> {
    let (from, to) = (ctx.rank_at(1)?, ctx.rank_at(2)?);
    let (src, dst) = (ctx.from_fn(5000, |i| pattern(ctx.rank(), i))?, poisoned::<u32>(ctx, 5000)?);
    if ctx.rank().index() == 0 {
        ctx.copy(&src.slice(7..3007)?, from, &dst.slice(1001..)?, to)?;
    }
    ctx.barrier()?;
    let is_written = |i: usize| ctx.rank() == to && (1001..4001).contains(&i);
    let expected: Vec<_> =
        (0..5000).map(|i| if is_written(i) { pattern(from, i - 994) } else { POISON.cast() }).collect();
    assert_eq!(dst.to_vec()?, expected);
    Ok(())
}

#[iris::test(ranks = [1, 2], devices = all)]
fn ragged_lengths_at_odd_offsets_leave_their_neighbours_alone(ctx: &Context) -> Result<()> {
    use iris::kernels::transfer::{GPU_TILE_BYTES, HOST_BLOCK};
    const GPU_BLOCK: usize = GPU_TILE_BYTES / size_of::<u32>();
    for len in [0, 1, GPU_BLOCK - 1, GPU_BLOCK + 1, HOST_BLOCK - 1, HOST_BLOCK + 1, 1_000_003] {
        let src = ctx.from_fn(len + 3, |i| pattern(ctx.rank(), i))?;
        let (put_to, got) = (poisoned::<u32>(ctx, len + 9)?, poisoned::<u32>(ctx, len + 9)?);
        let streaming = Caching::default().store(StoreCache::Streaming);
        ctx.put_with(&src.slice(3..)?, &put_to.slice(5..5 + len)?, ctx.next_rank(), streaming)?;
        ctx.get(&src.slice(3..)?, &got.slice(5..)?, ctx.previous_rank())?;
        ctx.barrier()?;
        let element = |i: usize| {
            if (5..5 + len).contains(&i) { pattern(ctx.previous_rank(), i - 2) } else { POISON.cast() }
        };
        let expected: Vec<_> = (0..len + 9).map(element).collect();
        assert!(put_to.to_vec()? == expected, "a put of {len}");
        assert!(got.to_vec()? == expected, "a get of {len}");
    }
    Ok(())
}

#[iris::test(ranks = [1])]
fn whole_buffers_that_do_not_fit_or_that_overlap_are_refused(ctx: &Context) -> Result<()> {
    let buffer = ctx.arange::<u16>(100)?;
    let short = ctx.put(&buffer.slice(..60)?, &buffer.slice(60..)?, ctx.rank()).unwrap_err();
    assert!(short.to_string().contains("has 60 elements but the destination has room for 40"), "{short}");
    let overlap = ctx.get(&buffer.slice(..60)?, &buffer.slice(40..)?, ctx.rank()).unwrap_err();
    assert!(overlap.to_string().contains("overlap"), "{overlap}");
    assert_eq!(buffer.to_vec()?, Vec::from_iter(0..100));
    Ok(())
}

#[iris_kernel]
fn put_to_self<const N: usize>(data: Symmetric<i32>, from: usize, to: usize) {
    put(data.tile::<N>(from), data.tile::<N>(to), rank());
}

#[iris::test(ranks = [1, 2], devices = all)]
fn tiles_may_overlap_by_all_but_one_lane(ctx: &Context) -> Result<()> {
    const N: usize = 1024;
    for (from, to) in [(0, 1), (1, 0), (1, 1)] {
        let data = ctx.arange::<i32>(N + 1)?;
        put_to_self::launch::<N>(ctx, 1, &data, from, to)?;
        let mut expected = Vec::from_iter(0..=N as i32);
        expected.copy_within(from..from + N, to);
        assert_eq!(data.to_vec()?, expected, "from {from} to {to}");
    }
    Ok(())
}

#[iris_kernel]
fn masked_transfers(src: Symmetric<i32>, out: SymmetricMatrix<i32>, peer: Rank) {
    let is_even = (iota::<u32, 8>() % 2).eq(0);
    let evens = src.tile::<8>(0).mask(is_even);
    store(out.row(0).tile::<8>(0), load(evens.fill(-1)));
    store(out.row(1).tile::<8>(0), load(evens.on(peer).fill(-1)));
    get(evens, out.row(2).tile::<8>(0), peer);
    get(evens.fill(-1), out.row(3).tile::<8>(0), peer);
    put(src.tile::<8>(0).fill(-1), out.row(4).tile::<8>(0).mask(!is_even), rank());
    copy(src.tile::<8>(2), out.row(5).tile::<8>(0).mask(is_even));
}

#[iris::test(ranks = [1, 2], devices = all)]
fn masks_leave_lanes_out_and_a_fill_value_stands_in(ctx: &Context) -> Result<()> {
    const X: i32 = POISON as i32;
    let (me, peer) = (100 * ctx.rank().index() as i32, 100 * ctx.next_rank().index() as i32);
    let (src, out) = (ctx.from_fn(6, |i| me + i as i32)?, poisoned::<i32>(ctx, [6, 8])?);
    masked_transfers::launch(ctx, 1, &src, &out, ctx.next_rank())?;
    let expected = [
        [me, -1, me + 2, -1, me + 4, -1, -1, -1],
        [peer, -1, peer + 2, -1, peer + 4, -1, -1, -1],
        [peer, X, peer + 2, X, peer + 4, X, X, X],
        [peer, -1, peer + 2, -1, peer + 4, -1, -1, -1],
        [X, me + 1, X, me + 3, X, me + 5, X, -1],
        [me + 2, X, me + 4, X, X, X, X, X],
    ];
    assert_eq!(out.to_vec()?, expected.concat());
    ctx.barrier()
}

#[iris_kernel]
fn put_last_tile(data: Symmetric<u8>, peer: Rank) {
    put(data.tile::<64>(0).mask(iota::<u32, 64>().lt(3)), data.tile::<64>(data.len() - 3), peer);
}

fn check_last_byte(ctx: &Context, len: usize) -> Result<()> {
    let data = ctx.empty::<u8>(len)?;
    let own = ctx.rank().index() as u8;
    data.slice(..3)?.copy_from_slice(&[own + 1, own + 2, own + 3])?;
    data.slice(len - 4..)?.copy_from_slice(&[99; 4])?;
    ctx.barrier()?;
    put_last_tile::launch(ctx, 1, &data, ctx.next_rank())?;
    ctx.barrier()?;
    let sender = ctx.previous_rank().index() as u8;
    assert_eq!(data.slice(len - 4..)?.to_vec()?, [99, sender + 1, sender + 2, sender + 3]);
    Ok(())
}

#[iris::test(ranks = [2], devices = all, heap_size = "2100M")]
#[ignore = "needs 5 GiB of memory"]
fn the_last_byte_past_two_gibibytes_is_reached(ctx: &Context) -> Result<()> {
    check_last_byte(ctx, (1 << 31) + 1)
}

#[iris::test(ranks = [2], devices = all, heap_size = "4200M")]
#[ignore = "needs 9 GiB of memory; run on request"]
fn the_last_byte_past_four_gibibytes_is_reached(ctx: &Context) -> Result<()> {
    check_last_byte(ctx, (1 << 32) + 1)
}

/// `cpu` has a separate code path for long tiles with these modifiers.
#[iris::test(ranks = [2], devices = all)]
fn long_transfers_with_the_modifiers_of_large_ones_are_exact(ctx: &Context) -> Result<()> {
    let len = by_speed(ctx, 40_001, 2_001);
    let src = ctx.from_fn(len, |index| pattern(ctx.rank(), index))?;
    for (load, store) in [
        (LoadCache::Default, StoreCache::Global),
        (LoadCache::Streaming, StoreCache::Default),
        (LoadCache::Streaming, StoreCache::Streaming),
    ] {
        let (dst, caching) = (poisoned::<u32>(ctx, len + 6)?, Caching::default().load(load).store(store));
        ctx.put_with(&src, &dst.slice(3..)?, ctx.next_rank(), caching)?;
        ctx.barrier()?;
        ctx.put_with(&dst, &dst, ctx.rank(), caching)?;
        let sent: Vec<_> = (0..len).map(|index| pattern(ctx.previous_rank(), index)).collect();
        let guard = [POISON.cast(); 3];
        assert!(dst.to_vec()? == [&guard[..], &sent, &guard].concat(), "{caching:?}");
    }
    Ok(())
}

//! A program's accesses of one element take effect in order, whatever their cache modifiers.
//!
//! Each kernel uses what it loaded only behind a branch. A compiler that overlooks a write moves the load down to
//! that use.

use iris::Result;
use iris::prelude::*;

#[iris_kernel]
fn replace_element(
    read: View<u32>,
    written: View<u32>,
    out: View<u32>,
    keep: bool,
    #[comptime] load_cache: LoadCache,
    #[comptime] store_cache: StoreCache,
) {
    let before = load(read.at(0).cache(load_cache));
    store(written.at(0).cache(store_cache), 7u32);
    let after = load(read.at(0).cache(load_cache));
    store(written.at(0).cache(store_cache), 9u32);
    if keep {
        out[0] = before;
        out[1] = after;
    }
}

#[iris_kernel]
fn replace_tile(
    data: View<u32>,
    out: View<u32>,
    keep: bool,
    #[comptime] load_cache: LoadCache,
    #[comptime] store_cache: StoreCache,
) {
    let before = load(data.tile::<LANES>(0).cache(load_cache));
    store(data.tile::<LANES>(0).cache(store_cache), 7u32);
    if keep {
        store(out.tile(0), before);
    }
}

const LANES: usize = 128;

/// Pairs each modifier with a plain access, and with another modifier.
fn modifier_pairs() -> impl Iterator<Item = (LoadCache, StoreCache)> {
    let (loads, stores) = (LoadCache::ALL.iter().copied(), StoreCache::ALL.iter().copied());
    let plain_loads = stores.clone().map(|store| (LoadCache::Default, store));
    let plain_stores = loads.clone().skip(1).map(|load| (load, StoreCache::Default));
    plain_loads.chain(plain_stores).chain(loads.zip(stores).skip(1))
}

#[iris::test(ranks = [1], devices = all)]
fn a_scalar_load_stays_between_the_stores_around_it(ctx: &Context) -> Result<()> {
    for (load, store) in modifier_pairs() {
        let (data, out) = (ctx.ones::<u32>(1)?, ctx.zeros::<u32>(2)?);
        replace_element::launch(ctx, 1, &data, &data, &out, true, load, store)?;
        assert_eq!((out.to_vec()?, data.to_vec()?), (vec![1, 7], vec![9]), "{load:?} and {store:?}");
    }
    Ok(())
}

#[iris::test(ranks = [1], devices = all)]
fn a_tile_load_stays_before_a_later_store(ctx: &Context) -> Result<()> {
    for (load, store) in modifier_pairs() {
        let (data, out) = (ctx.arange::<u32>(LANES)?, ctx.zeros::<u32>(LANES)?);
        replace_tile::launch(ctx, 1, &data, &out, true, load, store)?;
        assert_eq!(out.to_vec()?, Vec::from_iter(0..LANES as u32), "{load:?} and {store:?}");
        assert_eq!(data.to_vec()?, [7; LANES], "{load:?} and {store:?}");
    }
    Ok(())
}

#[iris_kernel]
fn replace_then_fill(data: View<u32>, out: View<u32>, #[comptime] cache: StoreCache) {
    let before = load(data.tile::<LANES>(0));
    store(data.tile::<LANES>(0).cache(cache), 7u32);
    store(out.tile(0), before.fill(5));
}

/// A compiler may merge a masked load with a later choice by the same mask, but not below the store between them.
#[iris::test(ranks = [1], devices = all)]
fn a_ragged_load_stays_before_a_later_store(ctx: &Context) -> Result<()> {
    for cache in [StoreCache::Default, StoreCache::Streaming] {
        for length in [1, 13, LANES - 3] {
            let (data, out) = (ctx.arange::<u32>(length)?, ctx.zeros::<u32>(LANES)?);
            replace_tile::launch(ctx, 1, &data, &out, true, LoadCache::Default, cache)?;
            assert_eq!(out.to_vec()?[..length], Vec::from_iter(0..length as u32), "{length} with {cache:?}");

            let data = ctx.arange::<u32>(length)?;
            replace_then_fill::launch(ctx, 1, &data, &out, cache)?;
            let expected = (0..LANES).map(|lane| if lane < length { lane as u32 } else { 5 });
            assert_eq!(out.to_vec()?, Vec::from_iter(expected), "{length} filled, with {cache:?}");
        }
    }
    Ok(())
}

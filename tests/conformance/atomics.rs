//! Atomic operations, from every rank on every rank.

use iris::Result;
use iris::lang::markers::{LoadOrdering, MemoryOrdering, StoreOrdering};
use iris::prelude::*;

use crate::poisoned;

/// One row of `cells` for each operation. Column 0 is updated as a scalar, and the rest as a masked tile.
#[iris_kernel]
fn update_cells<T: AtomicInteger, Order: MemoryOrdering + Default>(
    cells: SymmetricMatrix<T>,
    seen: Matrix<T>,
    #[comptime] scope: Scope,
) {
    let order = comptime!(Order::default());
    // The contenders depend on the scope: the ranks, the programs of one rank, or the rounds of one program.
    let rounds = if scope == Scope::Program { world_size() } else { 1 };
    for round in 0..rounds {
        let contender = if scope == Scope::System { rank().index() } else { program_id() + round };
        let (own, bit) = ((contender + 1).cast::<T>(), T::ONE << contender as u32);
        let targets = if scope == Scope::System { 0..world_size() } else { 0..1 };
        for target in targets {
            let cells = cells.on(if scope == Scope::System { Rank::new(target) } else { rank() });
            let report = seen.row(if scope == Scope::System { target } else { contender });
            for row in comptime!(0..9) {
                let one = atomic(cells.at(row, 0)).ordering(order).scope(scope);
                let lanes = cells.row(row).tile::<8>(1).mask(iota::<u32, 8>().ne(1));
                let many = atomic(lanes).ordering(order).scope(scope);
                let (old, old_lanes) = match row {
                    0 => (one.fetch_add(T::ONE), many.fetch_add(T::ONE)),
                    1 => (one.fetch_sub(T::ONE), many.fetch_sub(Tile::splat(T::ONE))),
                    2 => (one.fetch_or(bit), many.fetch_or(bit)),
                    3 => (one.fetch_and(!bit), many.fetch_and(!bit)),
                    4 => (one.fetch_xor(bit), many.fetch_xor(bit)),
                    5 => (one.fetch_min(own), many.fetch_min(own)),
                    6 => (one.fetch_max(own), many.fetch_max(own)),
                    7 => (one.swap(own), many.swap(own)),
                    _ => (one.compare_exchange(T::ZERO, own), many.compare_exchange(T::ZERO, own)),
                };
                report[2 * row] = old;
                store(report.slice(2 * row + 1..2 * row + 2).tile::<8>(0), old_lanes);
            }
        }
    }
}

fn check_updates<T: AtomicInteger, Order: MemoryOrdering + Default + 'static>(
    ctx: &Context,
    scope: Scope,
) -> Result<()> {
    let n = ctx.world_size() as i64;
    let initial = [0, 100, 0, 0x1ff, 1, 100, 0, 0, 0];
    let cells = ctx.from_fn([9, 5], |i| initial[i / 5].cast::<T>())?;
    let seen = poisoned::<T>(ctx, [ctx.world_size(), 18])?;
    let programs = if scope == Scope::Device { ctx.world_size() } else { 1 };
    update_cells::launch::<T, Order>(ctx, programs, &cells, &seen, scope)?;
    ctx.barrier()?;

    let numbers =
        |buffer: &Buffer<T>| Ok::<Vec<i64>, iris::Error>(buffer.to_vec()?.into_iter().map(T::cast).collect());
    let (cells, mut seen) = (numbers(&cells)?, numbers(&seen)?);
    if scope == Scope::System {
        let mine = ctx.rank().index() * 18;
        seen = ctx.all_gather(seen)?.iter().flat_map(|theirs| theirs[mine..mine + 18].to_vec()).collect();
    }
    let all_bits = (1 << n) - 1;
    for (col, report) in [(0, Some(0)), (1, Some(1)), (3, None), (4, None)] {
        let cell = |row: usize| cells[row * 5 + col];
        let expected = [n, 100 - n, all_bits, 0x1ff & !all_bits, 1 ^ all_bits, 1, n];
        assert_eq!(Vec::from_iter((0..7).map(cell)), expected, "column {col} at {scope:?}");
        let Some(report) = report else { continue };
        let old =
            |row: usize| Vec::from_iter(seen.chunks(18).map(|of_contender| of_contender[2 * row + report]));
        let sorted = |mut values: Vec<i64>| {
            values.sort_unstable();
            values
        };
        assert_eq!(sorted(old(0)), Vec::from_iter(0..n), "each add sees another count");
        assert_eq!(sorted([old(7), vec![cell(7)]].concat()), Vec::from_iter(0..=n), "swaps lose nothing");
        let winners =
            Vec::from_iter((1..).zip(old(8)).filter(|(_, old)| *old == 0).map(|(contender, _)| contender));
        assert_eq!(winners, [cell(8)], "one exchange wins");
    }
    assert_eq!(
        Vec::from_iter(cells.iter().skip(2).step_by(5).copied()),
        initial,
        "masked lanes are left alone"
    );
    Ok(())
}

#[iris::test(ranks = [1, 2, 3, 4, 8], devices = all)]
fn every_update_works_with_every_ordering_and_scope(ctx: &Context) -> Result<()> {
    for scope in [Scope::System, Scope::Device, Scope::Program] {
        check_updates::<i32, Relaxed>(ctx, scope)?;
        check_updates::<u32, Acquire>(ctx, scope)?;
        check_updates::<i64, Release>(ctx, scope)?;
        check_updates::<u64, AcqRel>(ctx, scope)?;
    }
    Ok(())
}

#[iris_kernel]
fn add_floats<T: AtomicNumber>(sums: Symmetric<T>, seen: View<T>) {
    for peer in ranks() {
        seen[peer.index()] = atomic(sums.on(peer).at(0)).fetch_add(0.5.cast::<T>());
        atomic(sums.on(peer).tile::<4>(1)).fetch_add(iota::<T, 4>());
    }
}

fn check_floats<T: AtomicNumber>(ctx: &Context) -> Result<()> {
    let (sums, seen, n) =
        (ctx.zeros::<T>(5)?, poisoned::<T>(ctx, ctx.world_size())?, ctx.world_size() as f32);
    add_floats::launch(ctx, 1, &sums.slice(..4)?, &seen)?;
    ctx.barrier()?;
    assert_eq!(sums.to_vec()?, [n / 2.0, 0.0, n, 2.0 * n, 0.0].map(f32::cast::<T>));
    let seen_by_all = ctx.all_gather(seen.to_vec()?[0].cast::<f32>())?;
    assert_eq!(seen_by_all.iter().sum::<f32>(), n * (n - 1.0) / 4.0);
    Ok(())
}

#[iris::test(ranks = [1, 3, 8], devices = all)]
fn floats_of_every_width_add(ctx: &Context) -> Result<()> {
    check_floats::<f16>(ctx)?;
    check_floats::<bf16>(ctx)?;
    check_floats::<f32>(ctx)?;
    check_floats::<f64>(ctx)
}

#[iris_kernel]
fn store_then_load<Store: StoreOrdering + Default, Load: LoadOrdering + Default>(
    cells: Symmetric<i64>,
    out: View<i64>,
) {
    let (cells, storing, loading) =
        (cells.on(next_rank()), comptime!(Store::default()), comptime!(Load::default()));
    atomic(cells.at(0)).ordering(storing).store(-7);
    atomic(cells.tile::<4>(1)).ordering(storing).store(iota::<i64, 4>() + rank().index() as i64);
    fence(AcqRel, Scope::System);
    out[0] = atomic(cells.at(0)).ordering(loading).load();
    store(out.tile::<4>(1), atomic(cells.tile::<4>(1)).ordering(loading).load());
}

#[iris::test(ranks = [1, 2], devices = all)]
fn atomic_loads_see_atomic_stores(ctx: &Context) -> Result<()> {
    let own = ctx.rank().index() as i64;
    for is_relaxed in [true, false] {
        let (cells, out) = (ctx.zeros::<i64>(4)?, ctx.zeros::<i64>(5)?);
        match is_relaxed {
            true => store_then_load::launch::<Relaxed, Relaxed>(ctx, 1, &cells, &out)?,
            false => store_then_load::launch::<Release, Acquire>(ctx, 1, &cells, &out)?,
        }
        assert_eq!(out.to_vec()?, [-7, own, own + 1, own + 2, 0]);
    }
    Ok(())
}

#[iris_kernel]
fn histogram(values: View<i32>, bins: Symmetric<u32>) {
    let values = load(values.tile::<64>(program_id() * 64));
    atomic(bins.on(Rank::new(0)).indexed(values)).fetch_add(1);
}

#[iris::test(ranks = [1, 3], devices = all)]
fn lanes_that_share_an_element_all_count(ctx: &Context) -> Result<()> {
    let (values, bins) = (ctx.from_fn(1000, |i| (i % 3) as i32)?, ctx.zeros::<u32>(3)?);
    histogram::launch(ctx, 1000usize.div_ceil(64), &values, &bins)?;
    ctx.barrier()?;
    let ranks = if ctx.rank().index() == 0 { ctx.world_size() as u32 } else { 0 };
    assert_eq!(bins.to_vec()?, [334 * ranks, 333 * ranks, 333 * ranks]);
    Ok(())
}

#[iris_kernel]
fn increment_under_lock(lock: Symmetric<u32>, data: Symmetric<u32>, rounds: u32) {
    let (lock, data) = (lock.on(Rank::new(0)).at(0), data.on(Rank::new(0)));
    for _ in 0..rounds {
        while atomic(lock).compare_exchange(0, 1) != 0 {
            watch(lock, Comparison::Eq, 0);
        }
        let tile = load(data.tile::<512>(0));
        assert!(tile.reduce(Reduction::Min) == tile.reduce(Reduction::Max), "the last holder's tile is torn");
        store(data.tile::<512>(0).cache(StoreCache::Streaming), tile + 1);
        atomic(lock).store(0);
    }
}

#[iris::test(ranks = [1, 4], devices = all)]
fn the_next_holder_of_a_lock_sees_the_whole_tile(ctx: &Context) -> Result<()> {
    let (lock, data) = (ctx.zeros::<u32>(1)?, ctx.zeros::<u32>(512)?);
    increment_under_lock::launch(ctx, Grid::cooperative(2), &lock, &data, 25)?;
    ctx.barrier()?;
    let expected = if ctx.rank().index() == 0 { 50 * ctx.world_size() as u32 } else { 0 };
    assert_eq!(data.to_vec()?, [expected; 512]);
    Ok(())
}

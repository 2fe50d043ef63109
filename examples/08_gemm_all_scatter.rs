//! Each rank computes some columns of a matrix product, and sends them to every rank. It does so in three ways: in two
//! steps, fused, and with producer and consumer programs. The autotuner picks the tile size of the fused kernel.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/08_gemm_all_scatter
//! ```

use iris::prelude::*;
use iris::{Candidate, Result};

const ROWS: usize = 72;
const DEPTH: usize = 56;
const COLS_PER_RANK: usize = 40;

const TILE: usize = 32;
const PAIRS: usize = 2;

/// The tile of `a × b` at `row` and `col`. Tiles that hang over an edge need no care: their dead lanes count as zero.
#[iris_fn]
fn product<const M: usize, const N: usize>(
    a: Matrix<bf16>,
    b: Matrix<bf16>,
    row: usize,
    col: usize,
) -> Tile<f32, M, N> {
    let mut sums = Tile::<f32, M, N>::splat(0.0);
    for k in (0..a.cols()).step_by(32) {
        sums = dot(load(a.tile::<M, 32>(row, k)), load(b.tile::<32, N>(k, col)), sums);
    }
    sums
}

/// Copies a finished tile to the other ranks.
#[iris_fn]
fn send(c: SymmetricMatrix<f32>, row: usize, col: usize) {
    for peer in ranks() {
        if peer != rank() {
            put(c.tile::<TILE, TILE>(row, col), c.tile::<TILE, TILE>(row, col), peer);
        }
    }
}

// The first way: nothing travels until the last tile is computed.

#[iris_kernel]
fn gemm(a: Matrix<bf16>, b: Matrix<bf16>, c: Matrix<f32>) {
    let (row, col) = (program_ids().0 * TILE, program_ids().1 * TILE);
    store(c.tile(row, col), product::<TILE, TILE>(a, b, row, col));
}

#[iris_kernel]
fn all_scatter(c: SymmetricMatrix<f32>) {
    send(c, program_ids().0 * TILE, program_ids().1 * TILE);
}

// The second way: each tile goes to every rank straight from the registers that it was computed in.

#[iris_kernel]
fn fused<const M: usize, const N: usize>(a: Matrix<bf16>, b: Matrix<bf16>, c: SymmetricMatrix<f32>) {
    let (row, col) = (program_ids().0 * M, program_ids().1 * N);
    let tile = product::<M, N>(a, b, row, col);
    for peer in ranks() {
        store(c.on(peer).tile(row, col), tile);
    }
}

fn fused_with<'a, const M: usize, const N: usize>(
    ctx: &'a Context,
    [a, b]: [&'a Buffer<bf16>; 2],
    c: &'a Buffer<f32>,
) -> Result<Candidate<'a>> {
    let grid = [ROWS.div_ceil(M), COLS_PER_RANK.div_ceil(N)];
    Ok(Candidate::new(fused::kernel::<M, N>()?, move || fused::launch::<M, N>(ctx, grid, a, b, c)))
}

// The third way: half of the programs only compute, so that a slow link never holds them up. The rest only send.

#[iris_kernel]
fn specialised(a: Matrix<bf16>, b: Matrix<bf16>, c: SymmetricMatrix<f32>, ready: Signals) {
    let (pairs, across) = (program_count() / 2, c.cols().div_ceil(TILE));
    let pair = program_id() % pairs;
    for number in (pair..c.rows().div_ceil(TILE) * across).step_by(pairs) {
        let (row, col) = (number / across * TILE, number % across * TILE);
        if program_id() < pairs {
            store(c.tile(row, col), product::<TILE, TILE>(a, b, row, col));
            signal_add(ready.at(pair), 1, rank());
        } else {
            wait(ready.at(pair), 1);
            send(c, row, col);
        }
    }
}

/// An element of the whole of A (0) or B (1). They are small integers, so every sum is exact.
fn element(matrix: usize, row: usize, col: usize) -> f32 {
    ((row * 131 + col * 71 + row * col + matrix * 5) % 17) as f32 - 8.0
}

fn main() -> Result<()> {
    let ctx = iris::init()?;
    let (cols, first) = (COLS_PER_RANK * ctx.world_size(), COLS_PER_RANK * ctx.rank().index());
    let a = ctx.from_fn([ROWS, DEPTH], |i| bf16::from_f32(element(0, i / DEPTH, i % DEPTH)))?;
    let b = ctx.from_fn([DEPTH, COLS_PER_RANK], |i| {
        bf16::from_f32(element(1, i / COLS_PER_RANK, first + i % COLS_PER_RANK))
    })?;
    let sum = |i: usize| (0..DEPTH).map(|k| element(0, i / cols, k) * element(1, k, i % cols)).sum();
    let expected: Vec<f32> = (0..ROWS * cols).map(sum).collect();

    // Each way gets this rank's columns of a fresh C. After `.on(peer)`, that view is the same columns of the peer's C.
    let check = |name: &str, way: &dyn Fn(&Buffer<f32>) -> Result<()>| -> Result<()> {
        let c = ctx.full([ROWS, cols], f32::NAN)?;
        way(&c.block(.., first..first + COLS_PER_RANK)?)?;
        ctx.barrier()?;
        assert!(c.to_vec()? == expected, "{name} gave a wrong product");
        ctx.info(format_args!("{name}: all {ROWS} by {cols} elements are right"));
        Ok(())
    };
    check("one after the other", &|c| {
        let grid = [ROWS.div_ceil(TILE), COLS_PER_RANK.div_ceil(TILE)];
        gemm::launch(&ctx, grid, &a, &b, c)?;
        all_scatter::launch(&ctx, grid, c)
    })?;
    check("fused", &|c| {
        let candidates = [fused_with::<32, 32>(&ctx, [&a, &b], c)?, fused_with::<64, 64>(&ctx, [&a, &b], c)?];
        ctx.autotune(&[ROWS, COLS_PER_RANK, DEPTH], &candidates)?.launch()
    })?;
    let ready = ctx.signals(PAIRS)?;
    check("producers and consumers", &|c| {
        specialised::launch(&ctx, Grid::cooperative(2 * PAIRS), &a, &b, c, &ready)
    })?;
    ctx.barrier()
}

//! Matmul loops that hold more than two loads and a `dot`. Each program computes one tile of `out`.

use iris::prelude::*;

/// The rows and the columns of a result's tile.
pub const SIDE: usize = 64;
/// How many columns of `a` one round of a loop multiplies.
pub const DEPTH: usize = 32;

type Accumulator = Tile<f32, SIDE, SIDE>;

#[iris_fn]
fn corner() -> (usize, usize) {
    (program_ids().0 * SIDE, program_ids().1 * SIDE)
}

/// The lower triangle of `a`, times `b`.
#[iris_kernel]
pub fn masked(a: Matrix<bf16>, b: Matrix<bf16>, out: Matrix<f32>) {
    let (row, col) = corner();
    let rows = Tile::<u32, SIDE, DEPTH>::row_numbers() + row as u32;
    let mut acc = Accumulator::splat(0.0);
    for k in (0..a.cols()).step_by(DEPTH) {
        let keep = (Tile::<u32, SIDE, DEPTH>::column_numbers() + k as u32).le(rows);
        acc = dot(load(a.tile::<SIDE, DEPTH>(row, k).mask(keep)), load(b.tile::<DEPTH, SIDE>(k, col)), acc);
    }
    store(out.tile(row, col), acc);
}

/// `a` times weights that are stored as bytes.
#[iris_kernel]
pub fn cast(a: Matrix<bf16>, b: Matrix<i8>, out: Matrix<f32>) {
    let (row, col) = corner();
    let mut acc = Accumulator::splat(0.0);
    for k in (0..a.cols()).step_by(DEPTH) {
        acc =
            dot(load(a.tile::<SIDE, DEPTH>(row, k)), load(b.tile::<DEPTH, SIDE>(k, col)).cast::<bf16>(), acc);
    }
    store(out.tile(row, col), acc);
}

/// `a` times the transpose of `b`.
#[iris_kernel]
pub fn transposed(a: Matrix<bf16>, b: Matrix<bf16>, out: Matrix<f32>) {
    let (row, col) = corner();
    let mut acc = Accumulator::splat(0.0);
    for k in (0..a.cols()).step_by(DEPTH) {
        acc = dot(load(a.tile::<SIDE, DEPTH>(row, k)), load(b.tile::<SIDE, DEPTH>(col, k)).transpose(), acc);
    }
    store(out.tile(row, col), acc);
}

/// The `a` of `peer`, times this rank's `b`.
#[iris_kernel]
pub fn remote(a: SymmetricMatrix<bf16>, b: Matrix<bf16>, out: Matrix<f32>, peer: Rank) {
    let (row, col) = corner();
    let mut acc = Accumulator::splat(0.0);
    for k in (0..b.rows()).step_by(DEPTH) {
        acc = dot(load(a.on(peer).tile::<SIDE, DEPTH>(row, k)), load(b.tile::<DEPTH, SIDE>(k, col)), acc);
    }
    store(out.tile(row, col), acc);
}

/// `a` times `b`, where a peer's [`send`] is still writing `a`. Each program has a signal of its own.
#[iris_kernel]
pub fn waiting(a: Matrix<bf16>, b: Matrix<bf16>, out: Matrix<f32>, arrived: Signals) {
    let (row, col) = corner();
    let mut acc = Accumulator::splat(0.0);
    for k in (0..a.cols()).step_by(DEPTH) {
        wait(arrived.at(program_ids().0 * program_counts().1 + program_ids().1), 1);
        acc = dot(load(a.tile::<SIDE, DEPTH>(row, k)), load(b.tile::<DEPTH, SIDE>(k, col)), acc);
    }
    store(out.tile(row, col), acc);
}

/// Each program sends one row of tiles to `peer`, and announces each tile to the `readers` programs that multiply it.
#[iris_kernel]
pub fn send(src: Matrix<bf16>, dst: SymmetricMatrix<bf16>, arrived: Signals, readers: usize, peer: Rank) {
    let row = program_id() * SIDE;
    for k in (0..src.cols()).step_by(DEPTH) {
        put(src.tile::<SIDE, DEPTH>(row, k), dst.tile::<SIDE, DEPTH>(row, k), peer);
        for reader in 0..readers {
            signal_add(arrived.at(program_id() * readers + reader), 1, peer);
        }
    }
}

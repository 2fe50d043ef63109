//! A halo exchange: Jacobi sweeps over a plate whose rows are divided among the ranks.
//!
//! Each rank holds a strip, with one row of each neighbour above and below it. The kernel that computes the strip's
//! first and last rows also stores them in the neighbours' halos, and the host waits for nothing until the end.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/06_jacobi
//! ```

use iris::prelude::*;

/// The rows of a strip, not counting its two halo rows.
const ROWS: usize = 10;
const COLS: usize = 100;
const TILE_ROWS: usize = 4;
const TILE_COLS: usize = 64;
const SWEEPS: usize = 20;

/// Sets each inner point of `new` to the mean of its four neighbours in `old`.
#[iris_kernel]
fn sweep(old: Matrix<f32>, new: SymmetricMatrix<f32>) {
    let (down, across, _) = program_ids();
    let (row, col) = (1 + down * TILE_ROWS, 1 + across * TILE_COLS);
    // `below` and `right` are dead past the last inner row and column, so the mean is dead there too.
    let above = load(old.tile::<TILE_ROWS, TILE_COLS>(row - 1, col));
    let below = load(old.tile(row + 1, col));
    let left = load(old.tile(row, col - 1));
    let right = load(old.tile(row, col + 1));
    store(new.tile(row, col), (above + below + left + right) * 0.25);

    if row == 1 && rank().index() > 0 {
        send_halo(new, 1, ROWS + 1, col, previous_rank());
    }
    if row + TILE_ROWS > ROWS && rank().index() + 1 < world_size() {
        send_halo(new, ROWS, 0, col, next_rank());
    }
}

#[iris_fn]
fn send_halo(strip: SymmetricMatrix<f32>, edge: usize, halo: usize, col: usize, peer: Rank) {
    put(strip.row(edge).tile::<TILE_COLS>(col), strip.row(halo).tile::<TILE_COLS>(col), peer);
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let plate: Vec<_> =
        (0..(ROWS * ctx.world_size() + 2) * COLS).map(|point| (point * 37 % 101) as f32).collect();
    let first = ctx.rank().index() * ROWS * COLS;
    let strip = || ctx.from_fn([ROWS + 2, COLS], |point| plate[first + point]);
    let (mut old, mut new) = (strip()?, strip()?);

    let grid = [ROWS.div_ceil(TILE_ROWS), (COLS - 2).div_ceil(TILE_COLS)];
    for _ in 0..SWEEPS {
        sweep::launch(&ctx, grid, &old, &new)?;
        // After this, the new halos have arrived, and no neighbour still reads those that the next sweep overwrites.
        ctx.default_stream().barrier()?;
        (old, new) = (new, old);
    }

    assert_eq!(old.to_vec()?, sweep_on_the_host(plate)[first..][..old.len()]);
    ctx.info(format_args!("after {SWEEPS} sweeps, the strip has the bits of one undivided plate"));
    ctx.barrier()
}

fn sweep_on_the_host(mut plate: Vec<f32>) -> Vec<f32> {
    for _ in 0..SWEEPS {
        let old = plate.clone();
        for at in (COLS..old.len() - COLS).filter(|at| (1..COLS - 1).contains(&(at % COLS))) {
            plate[at] = (old[at - COLS] + old[at + COLS] + old[at - 1] + old[at + 1]) * 0.25;
        }
    }
    plate
}

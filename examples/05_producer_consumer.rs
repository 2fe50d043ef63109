//! A cooperative launch: in one grid, producers compute tiles while consumers send the finished ones to the next rank.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/05_producer_consumer
//! ```

use iris::prelude::*;

const BLOCK: usize = 512;
const COUNT: usize = 10_000;
const PAIRS: usize = 2;

/// The first half of the programs produce, and each has one consumer in the second half.
#[iris_kernel]
fn square_and_send(input: View<i64>, squares: View<i64>, output: Symmetric<i64>, ready: Signals) {
    let pairs = program_count() / 2;
    let pair = program_id() % pairs;
    for at in (pair * BLOCK..input.len()).step_by(pairs * BLOCK) {
        if program_id() < pairs {
            let x = load(input.tile::<BLOCK>(at));
            store(squares.tile::<BLOCK>(at), x * x);
            signal_add(ready.at(pair), 1, rank());
        } else {
            // The signal is a counter, so a producer may run any number of tiles ahead.
            wait(ready.at(pair), 1);
            put(squares.tile::<BLOCK>(at), output.tile::<BLOCK>(at), next_rank());
        }
    }
}

fn value(rank: Rank, index: usize) -> i64 {
    (rank.index() * COUNT + index) as i64
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let input = ctx.from_fn(COUNT, |index| value(ctx.rank(), index))?;
    let (squares, output, ready) = (ctx.empty::<i64>(COUNT)?, ctx.full(COUNT, -1)?, ctx.signals(PAIRS)?);

    // The grid must be cooperative. In a plain grid, a waiting consumer could keep its producer from starting.
    square_and_send::launch(&ctx, Grid::cooperative(2 * PAIRS), &input, &squares, &output, &ready)?;
    ctx.barrier()?;

    let expected: Vec<_> = (0..COUNT).map(|index| value(ctx.previous_rank(), index).pow(2)).collect();
    assert_eq!(output.to_vec()?, expected);
    ctx.info(format_args!("received {COUNT} squares from rank {}", ctx.previous_rank()));
    Ok(())
}

//! Signals: messages go round the ring with no barrier, through an inbox that is used again in every round.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/04_message_passing
//! ```

use iris::prelude::*;

const LENGTH: usize = 1000;
const BLOCK: usize = 1024;
const ROUNDS: usize = 50;

/// Raised by the rank before this one: a message is in the inbox.
const DELIVERED: usize = 0;
/// Raised by the next rank: it has read its inbox, which may be written again.
const COLLECTED: usize = 1;

/// Sends `message` to the next rank, and replaces it with the previous rank's, plus one.
#[iris_kernel]
fn pass_on(message: View<u32>, inbox: Symmetric<u32>, signals: Signals) {
    put_signal(message.tile::<BLOCK>(0), inbox.tile::<BLOCK>(0), signals.at(DELIVERED), next_rank());
    // A wait subtracts what it waited for from the signal, so the next launch finds no stale signal.
    wait(signals.at(DELIVERED), 1);
    store(message.tile::<BLOCK>(0), load(inbox.tile::<BLOCK>(0)) + 1);

    signal_add(signals.at(COLLECTED), 1, previous_rank());
    wait(signals.at(COLLECTED), 1);
}

fn first_message(rank: usize) -> Vec<u32> {
    (0..LENGTH).map(|index| (rank * LENGTH + index) as u32).collect()
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let message = ctx.from_slice(&first_message(ctx.rank().index()))?;
    let (inbox, signals) = (ctx.zeros_like(&message)?, ctx.signals(2)?);

    for _ in 0..ROUNDS {
        pass_on::launch(&ctx, 1, &message, &inbox, &signals)?;
    }

    let origin = (ctx.rank().index() + ROUNDS * (ctx.world_size() - 1)) % ctx.world_size();
    let expected: Vec<_> = first_message(origin).iter().map(|value| value + ROUNDS as u32).collect();
    assert_eq!(message.to_vec()?, expected);
    ctx.info(format_args!("after {ROUNDS} rounds, holds the message of rank {origin}"));
    ctx.barrier()
}

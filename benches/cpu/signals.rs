//! A token passed round the ranks, beside the same loop on `std`'s atomics.

use std::cell::Cell;
use std::sync::atomic::{self, AtomicU64};
use std::time::Instant;
use std::{hint, slice, thread};

use iris::prelude::*;

use crate::timing::Implementation;
use crate::{Result, compare};

/// Laps cycle through this many slots to average out their latency, which depends on a cache line's address.
const SLOTS: usize = 64;

/// Each flag has two cache lines to itself, as each of Iris's signals does.
const WORDS_PER_FLAG: usize = 16;

#[iris_kernel]
fn pass_signal(signals: Signals, laps: u32) {
    let starts = rank().index() == 0;
    for lap in 0..laps as usize {
        let token = signals.at(lap % SLOTS);
        if starts {
            signal_add(token, 1, next_rank());
        }
        wait(token, 1);
        if !starts {
            signal_add(token, 1, next_rank());
        }
    }
}

/// With two ranks, a lap is one round trip.
pub fn ping_pong(ctx: &Context) -> Result<()> {
    laps(ctx, "signal ping-pong", hint::spin_loop)
}

/// The baseline yields here. With more ranks than cores, spinning would keep the rank with the token from running.
pub fn ring(ctx: &Context) -> Result<()> {
    laps(ctx, &format!("a signal's lap of {} ranks", ctx.world_size()), thread::yield_now)
}

fn laps(ctx: &Context, name: &str, pause: impl Fn()) -> Result<()> {
    let (signals, flags) = (ctx.signals(SLOTS)?, ctx.zeros::<u64>(SLOTS * WORDS_PER_FLAG)?);
    let with_iris = |laps| {
        let start = Instant::now();
        pass_signal::launch(ctx, 1, &signals, laps)?;
        ctx.synchronize()?;
        Ok(start.elapsed())
    };

    let [mine, next] = [flags.as_ptr(), flags.as_ptr_on(ctx.next_rank())?]
        // SAFETY: the words are aligned, outlive the references, and are accessed only through them.
        .map(|words| unsafe { slice::from_raw_parts(words.cast::<AtomicU64>(), flags.len()) });
    let (done, starts) = (Cell::new(0), ctx.rank().index() == 0);
    let by_hand = |laps| {
        let (start, first) = (Instant::now(), done.replace(done.get() + u64::from(laps)) + 1);
        for lap in first..=done.get() {
            let [mine, next] = [mine, next].map(|flags| &flags[lap as usize % SLOTS * WORDS_PER_FLAG]);
            if starts {
                next.store(lap, atomic::Ordering::Release);
            }
            while mine.load(atomic::Ordering::Acquire) < lap {
                pause();
            }
            if !starts {
                next.store(lap, atomic::Ordering::Release);
            }
        }
        Ok(start.elapsed())
    };
    let implementations = [
        Implementation { name, time: Box::new(with_iris) },
        Implementation { name: "std", time: Box::new(by_hand) },
    ];
    compare(ctx, &implementations)
}

//! The thread that runs the queued work of all the process's GPUs, while the host goes on.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use serde_json::json;

use super::trace::TRACE;
use super::{settings, state, stop};
use crate::machine::{Gpu, Grid};

/// New work is delayed this long unless the host asks about it. A host that forgets to wait then reads too early.
const DELAY: Duration = Duration::from_millis(1);

/// After this many rounds in which kernels only polled, the thread pauses between rounds. That frees the core for the
/// thread or process that the kernels wait for.
const MAX_BUSY_POLL_ROUNDS: u32 = 16;
const PAUSE: Duration = Duration::from_micros(20);

static WORKER: LazyLock<Thread> = LazyLock::new(|| {
    let body = || {
        // A panic would otherwise leave the host waiting for ever.
        let _ = std::panic::catch_unwind(work);
        stop(format_args!("has a bug"))
    };
    thread::Builder::new()
        .name("virtual-gpu".into())
        .spawn(body)
        .expect("a thread can start")
        .thread()
        .clone()
});

static IS_URGENT: AtomicBool = AtomicBool::new(false);

/// Tells the worker that work has been queued.
pub fn notify() {
    WORKER.unpark();
}

/// Tells the worker that the host is waiting, so that it skips its delay.
pub fn hurry() {
    IS_URGENT.store(true, Relaxed);
    notify();
}

fn work() {
    let (mut gpus, mut idle_rounds) = (BTreeMap::new(), 0);
    loop {
        let mut state = state();
        let memory = state.memory.address_space();
        state.advance(&memory);
        let (starting, is_drained) = (std::mem::take(&mut state.queues.starting), state.queues.are_empty());
        if is_drained {
            IS_URGENT.store(false, Relaxed);
            drop((state, memory));
            wait_for_work();
            continue;
        }
        drop(state);

        for (number, grid) in starting {
            let new = || Gpu::new(number as usize, settings::arch(), settings::seed());
            gpus.entry(number).or_insert_with(new).start(grid);
        }
        idle_rounds += 1;
        for (&number, gpu) in gpus.iter_mut().filter(|(_, gpu)| gpu.is_busy()) {
            let round = gpu.run_round(&memory, TRACE.lock().unwrap().as_mut());
            let round = round.unwrap_or_else(|error| stop(format_args!("stops {error}")));
            if !round.is_idle {
                idle_rounds = 0;
            }
            for grid in round.ended {
                record_counts(number, &grid);
                grid.done.get_or_init(|| grid.end);
            }
        }
        if idle_rounds > MAX_BUSY_POLL_ROUNDS {
            idle_rounds = MAX_BUSY_POLL_ROUNDS;
            thread::sleep(PAUSE);
        }
    }
}

fn wait_for_work() {
    while state().queues.are_empty() {
        thread::park();
    }
    let start = Instant::now();
    while !IS_URGENT.load(Relaxed)
        && let Some(left) = DELAY.checked_sub(start.elapsed())
    {
        thread::park_timeout(left);
    }
}

fn record_counts(gpu: i32, Grid { kernel, launch, counts, .. }: &Grid) {
    let Some(path) = settings::text("COUNTS") else { return };
    let links =
        counts.link_bytes.iter().map(|((from, to), bytes)| json!({ "from": from, "to": to, "bytes": bytes }));
    let line = json!({
        "version": 1,
        "kernel": kernel.name,
        "process": std::process::id(),
        "gpu": gpu,
        "grid": launch.grid,
        "block": launch.block,
        "instructions": counts.instructions,
        "barriers": counts.barriers,
        "system_fences": counts.system_fences,
        "links": links.collect::<Vec<_>>(),
    });
    // Append the line in one write, so that the lines of several processes do not mix.
    let append = |mut file: File| file.write_all(format!("{line}\n").as_bytes());
    let written = File::options().create(true).append(true).open(&path).and_then(append);
    written.unwrap_or_else(|error| stop(format_args!("cannot write its counts to {path}: {error}")));
}

//! Hand-written loops that poll memory end as waits do. Loops that get somewhere are left alone.

use std::thread;
use std::time::Duration;

use iris::Result;
use iris::prelude::*;
use rustix::process::Signal;

use crate::support::{Running, assert_refused, program, say, settings};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Flag,
    Lock,
    Semaphore,
    FlagsInTurn,
    Tile,
    UnderALock,
    Plain,
}

/// The line that is marked with the style's name.
fn line_of(style: Style) -> String {
    let index = include_str!("spins.rs").lines().position(|line| line.ends_with(&format!("// {style:?}")));
    format!("{}:{}:", file!(), index.unwrap() + 2)
}

/// `words` starts as 0, 1, 2 and so on, and nothing ends any of these.
#[iris_kernel]
fn spin(words: View<i32>, out: View<i32>, #[comptime] style: Style) {
    let mut rounds = 0_usize;
    match style {
        Style::Flag => {
            // Flag
            while atomic(words.at(0)).load() == 0 {
                rounds += 1;
            }
        }
        Style::Lock => {
            // Lock
            while atomic(words.at(1)).compare_exchange(0, 1) != 0 {}
        }
        Style::Semaphore => {
            // Semaphore
            while atomic(words.at(0)).fetch_sub(1) <= 0 {
                atomic(words.at(0)).fetch_add(1);
            }
        }
        Style::FlagsInTurn => {
            // FlagsInTurn
            loop {
                rounds += 1;
                if atomic(words.at(rounds % 3)).load() >= 0 {
                    continue;
                }
                break;
            }
        }
        Style::Tile => {
            // Tile
            while any(atomic(words.tile::<4>(0)).load().eq(0)) {}
        }
        Style::UnderALock => {
            // UnderALock
            while rounds == 0 {
                while atomic(words.at(0)).swap(1) != 0 {}
                rounds = words[2] as usize - 2;
                atomic(words.at(0)).store(0);
            }
        }
        Style::Plain => {
            // Plain
            while words[0] == 0 {}
        }
    }
    // On a GPU this gives the program several threads, which must leave together.
    store(out.tile::<64>(0), rounds as i32);
}

fn launch(ctx: &Context, style: Style) -> Result<()> {
    spin::launch(ctx, 1, &ctx.arange::<i32>(4)?, &ctx.zeros::<i32>(64)?, style)?;
    ctx.synchronize()
}

#[test]
fn every_kind_of_spin_times_out_at_its_line_on_every_device() {
    use Style::*;
    for device in ["reference", "cpu", "simt32"] {
        for style in [Flag, Lock, Semaphore, FlagsInTurn, Tile, UnderALock, Plain] {
            let timeout = Duration::from_millis(20);
            let settings = settings().with_device(device.parse().ok()).with_timeout(timeout);
            let outcome = iris::run_ranks_with(settings, 1, |ctx| launch(ctx, style));
            assert_refused(outcome, &["`spin`", &line_of(style), "a loop timed out"]);
        }
    }
}

#[test]
fn a_spin_stops_when_its_peer_is_killed() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        let (words, out) = (ctx.arange::<i32>(4)?, ctx.zeros::<i32>(64)?);
        ctx.default_stream().prepare(spin::kernel(Style::Lock)?)?;
        say("ready");
        while ctx.rank().index() == 1 {
            thread::park();
        }
        spin::launch(&ctx, 1, &words, &out, Style::Lock)?;
        ctx.synchronize()
    });
    for device in ["reference", "cpu", "simt64"] {
        let [mut survivor, victim] =
            [0, 1].map(|rank| Running::start(program.rank(rank, 2).env("IRIS_DEVICE", device)));
        survivor.read_after("ready");
        thread::sleep(Duration::from_millis(50));
        victim.signal(Signal::KILL);
        survivor.expect(1, &["error: rank 1 died"]);
    }
}

#[iris::test(ranks = 2, devices = all)]
#[should_panic(expected = "rank 0 left")]
fn a_spin_stops_when_its_peer_returns(ctx: &Context) -> Result<()> {
    let (words, out) = (ctx.arange::<i32>(4)?, ctx.zeros::<i32>(64)?);
    if ctx.rank().index() == 1 {
        spin::launch(ctx, 1, &words, &out, Style::Lock)?;
    }
    ctx.synchronize()
}

/// Each loop runs for many checks, and reads something new in each round, or starts anew.
#[iris_kernel]
fn advance(words: Symmetric<u32>, signals: Signals, rounds: u32) {
    while atomic(words.at(0)).load() < rounds {
        atomic(words.at(0)).fetch_add(1);
        while atomic(words.at(1)).swap(1) != 0 {}
        atomic(words.at(1)).store(0);
    }
    let mut served = 0;
    while atomic(words.at(2)).load() == 0 {
        signal_add(signals.at(0), 1, rank());
        wait(signals.at(0), 1);
        served += 1;
        atomic(words.at(2)).store(u32::from(served == rounds));
    }
}

/// The deadline is shorter than any round, so a loop that seemed stalled for two checks would fault.
#[iris::test(ranks = 1, devices = all, timeout = "1ns")]
fn a_loop_that_gets_somewhere_has_no_deadline(ctx: &Context) -> Result<()> {
    let words = ctx.zeros::<u32>(3)?;
    advance::launch(ctx, 1, &words, &ctx.signals(1)?, 2000_u32)?;
    assert_eq!(words.to_vec()?, [2000, 0, 1]);
    Ok(())
}

#[iris_kernel]
fn never_spin(words: Symmetric<u32>, signals: Signals) {
    while atomic(words.at(0)).fetch_add(1) < 100 {
        wait(signals.at(0), 1);
    }
    let mut expected = atomic(words.at(1)).load();
    loop {
        let seen = atomic(words.at(1)).compare_exchange(expected, expected * 3);
        if seen == expected {
            break;
        }
        expected = seen;
    }
    let mut at = 0;
    while words[at] != 7 {
        at += 1;
    }
}

#[test]
fn tickets_retries_searches_and_waits_get_no_checks() -> Result<()> {
    let has_checks = |kernel: &iris::kernel::Kernel| kernel.ir().to_string().contains("spin.");
    assert!(has_checks(spin::kernel(Style::Flag)?) && !has_checks(never_spin::kernel()?));
    Ok(())
}

#[test]
fn a_spin_reads_the_clock_of_each_kind_of_gpu() -> Result<()> {
    for (target, clock) in [("sm_90", "%globaltimer"), ("gfx942", "s_memrealtime")] {
        let code = spin::kernel(Style::Lock)?.dump(target.parse()?, "asm".parse()?)?;
        assert!(code.contains(clock), "{code}");
    }
    Ok(())
}

#[test]
fn no_library_kernel_needs_checks() -> Result<()> {
    use iris::kernels::catalog::{self, Variant};
    let mut variant = Variant::usual("sm_90".parse()?);
    // An atomic maximum of floats retries a compare-and-swap.
    variant.op = ReduceOp::Max;
    for (name, kernel) in [catalog::for_numbers::<f32>(), catalog::for_factors::<f32, f32>()].concat() {
        assert!(!kernel(variant)?.ir().to_string().contains("spin."), "{name}");
    }
    Ok(())
}

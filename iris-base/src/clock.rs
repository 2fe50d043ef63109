//! The clocks of host code. All derive from `CLOCK_MONOTONIC`, which the processes of a host share.

use std::arch::x86_64::_rdtsc;
use std::cell::Cell;
use std::ffi::c_int;
use std::fs;
use std::sync::LazyLock;

/// How many ticks of the processor's counter may pass before the system's clock is read again: some 10 µs.
const HORIZON: u64 = 1 << 15;

/// A reading of the system's clock that took more ticks was interrupted, so it cannot be paired with the counter.
const MAX_READING_TICKS: u64 = 1 << 10;

/// The counter's rate is measured over at least this long.
const BASELINE_NS: u64 = 1_000_000;

/// The system's monotonic clock, in nanoseconds.
pub fn monotonic_ns() -> u64 {
    const CLOCK_MONOTONIC: c_int = 1;
    // The C library's, because rustix's own search for the vDSO crashes under valgrind.
    unsafe extern "C" {
        safe fn clock_gettime(clock: c_int, seconds_and_nanoseconds: &mut [u64; 2]) -> c_int;
    }
    let mut time = [0; 2];
    clock_gettime(CLOCK_MONOTONIC, &mut time);
    time[0] * 1_000_000_000 + time[1]
}

/// The most that [`running_ns`] advances between two readings.
const MAX_STEP_NS: u64 = 250_000_000;

/// This thread's clock for deadlines, which stands still while the process is stopped.
///
/// No system clock does that, but a stop shows as a long gap between two readings, and a gap counts for at most a
/// quarter of a second. So a wait must read the clock more often than that.
pub fn running_ns() -> u64 {
    thread_local! {
        /// The latest reading of the system's clock, and the running time at that moment.
        static LATEST: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
    }
    let (now, (then, shown)) = (monotonic_ns(), LATEST.get());
    let running = shown + now.saturating_sub(then).min(MAX_STEP_NS);
    LATEST.set((now, running));
    running
}

/// The system's clock and the processor's counter at one moment.
#[derive(Clone, Copy)]
struct Reading {
    ns: u64,
    ticks: u64,
}

/// What one thread needs to turn the processor's counter into the system's time.
struct Estimate {
    latest: Cell<Reading>,
    /// For how many ticks after `latest` the estimate holds: [`HORIZON`], or zero.
    horizon: Cell<u64>,
    /// In units of 2^-32.
    ns_per_tick: Cell<u64>,
    /// Where the next measurement of the counter's rate starts.
    baseline: Cell<Option<Reading>>,
}

thread_local! {
    static ESTIMATE: Estimate = const {
        Estimate {
            latest: Cell::new(Reading { ns: 0, ticks: 0 }),
            horizon: Cell::new(0),
            ns_per_tick: Cell::new(0),
            baseline: Cell::new(None),
        }
    };
}

/// As [`monotonic_ns`], but up to a few tens of nanoseconds behind, in less than half the time. A traced kernel reads
/// it twice for each event.
pub extern "C" fn estimated_ns() -> u64 {
    ESTIMATE.with(|estimate| {
        let latest = estimate.latest.get();
        match ticks().wrapping_sub(latest.ticks) {
            elapsed if elapsed < estimate.horizon.get() => {
                latest.ns + (elapsed.wrapping_mul(estimate.ns_per_tick.get()) >> 32)
            }
            _ => estimate.renew(),
        }
    })
}

impl Estimate {
    #[cold]
    fn renew(&self) -> u64 {
        /// Linux uses the counter only if it is steady, and the same on every core.
        static IS_TRUSTED: LazyLock<bool> = LazyLock::new(|| {
            fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource")
                .is_ok_and(|name| name == b"tsc\n")
        });

        let (is_trusted, before) = (*IS_TRUSTED, ticks());
        let now = Reading { ns: monotonic_ns(), ticks: ticks() };
        self.horizon.set(0);
        if !is_trusted || now.ticks.wrapping_sub(before) > MAX_READING_TICKS {
            return now.ns;
        }
        match self.baseline.get() {
            Some(start) if now.ns - start.ns < BASELINE_NS => {}
            start => {
                let rate = start.and_then(|start| {
                    (u128::from(now.ns - start.ns) << 32)
                        .checked_div(now.ticks.checked_sub(start.ticks)?.into())
                });
                self.ns_per_tick.set(rate.unwrap_or(0) as u64);
                self.baseline.set(Some(now));
            }
        }
        self.latest.set(now);
        self.horizon.set(if self.ns_per_tick.get() == 0 { 0 } else { HORIZON });
        now.ns
    }
}

fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { _rdtsc() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_keeps_to_the_systems_clock() {
        const TOLERANCE_NS: u64 = 1000;
        let start = monotonic_ns();
        while monotonic_ns() < start + 20 * BASELINE_NS {
            let (before, estimate, after) = (monotonic_ns(), estimated_ns(), monotonic_ns());
            assert!(
                (before - TOLERANCE_NS..after + TOLERANCE_NS).contains(&estimate),
                "{before} {estimate} {after}"
            );
        }
    }
}

//! Turns the records that kernels write into log lines and timeline events.

use std::ptr::NonNull;

use iris_ir::instrument::{Reader, RingMemory};
use parking_lot::Mutex;

use super::{RecordSource, SOURCES};
use crate::log::{self, Origin};
use crate::timeline::{self, Event, KernelEvent};

/// The clock that a device's `Op::Clock` reads.
#[derive(Clone, Copy, Debug)]
pub enum DeviceClock {
    /// The host's monotonic clock, in nanoseconds.
    Host,
    /// A clock of the device's own.
    Ticks {
        /// Ticks in a millisecond.
        khz: u64,
    },
}

/// The host's end of one rank's ring.
pub struct Ring {
    memory: NonNull<RingMemory>,
    origin: Origin,
    clock: DeviceClock,
    state: Mutex<RingState>,
}

#[derive(Default)]
struct RingState {
    reader: Reader,
    /// Each rank whose heap is mapped, and the heap's address.
    heap_bases: Vec<(usize, u64)>,
    /// The host's time minus the device's, and the host's time when that was estimated.
    skew: Option<(i64, u64)>,
}

// SAFETY: the memory is all atomics, and outlives the ring.
unsafe impl Send for Ring {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ring {}

impl Ring {
    /// # Safety
    /// `memory` must be [`RING_BYTES`](iris_ir::instrument::RING_BYTES) of zeros, aligned to 16 bytes, and stay
    /// mapped until the last call of a method. No other `Ring` may use it.
    pub unsafe fn new(memory: NonNull<u8>, origin: Origin, clock: DeviceClock) -> Self {
        Self { memory: memory.cast(), origin, clock, state: Mutex::default() }
    }

    /// Sets where each rank's heap is mapped, so that an event can name the peer that an address belongs to.
    pub fn set_heap_bases(&self, bases: &[Option<u64>]) {
        let mapped = bases.iter().enumerate().filter_map(|(rank, base)| Some((rank, (*base)?)));
        self.state.lock().heap_bases = mapped.collect();
    }

    /// Logs or traces every record that kernels have finished writing.
    #[inline]
    pub fn drain(&self) {
        // SAFETY: `new`'s caller vouched for the memory.
        let memory = unsafe { self.memory.as_ref() };
        if !memory.is_quiet() {
            self.read(memory);
        }
    }

    #[cold]
    fn read(&self, memory: &RingMemory) {
        let mut state = self.state.lock();
        let RingState { reader, heap_bases, skew } = &mut *state;
        let (mut events, mut last_source) = (Vec::new(), None);
        let dropped = reader.drain(memory, |record| {
            let (number, program) = (record.site(), record.program());
            if last_source.is_none_or(|(known, _)| known != number) {
                last_source = SOURCES.lock().get(&number).map(|&source| (number, source));
            }
            match last_source {
                Some((_, RecordSource::Line(line))) => line.log(self.origin, record),
                Some((_, RecordSource::Probe(probe))) => {
                    for sample in probe.read(record).filter(|sample| sample.bytes != 0) {
                        let target = locate(sample.address, heap_bases);
                        events.push(KernelEvent { sample, kernel: &probe.kernel, program, target });
                    }
                }
                None => {}
            }
        });
        if let DeviceClock::Ticks { khz } = self.clock {
            let times = events.iter_mut().map(|event| &mut event.sample.times).collect();
            to_host_time(times, khz, skew, iris_base::monotonic_ns());
        }
        drop(state);
        events.into_iter().for_each(|event| timeline::record(self.origin, Event::Kernel(event)));
        if dropped != 0 {
            timeline::mark_dropped(self.origin, dropped);
            log::warn!(
                self.origin,
                Kernel,
                "the ring was full, and kernels dropped {dropped} log lines or timeline events. Log less, or \
                 synchronise more often"
            );
        }
    }
}

/// The rank whose heap starts closest before `address`, and the offset in that heap.
fn locate(address: u64, heap_bases: &[(usize, u64)]) -> Option<(usize, u64)> {
    let offsets = heap_bases.iter().filter_map(|&(rank, base)| Some((rank, address.checked_sub(base)?)));
    offsets.min_by_key(|&(_, offset)| offset)
}

/// Converts the start and end of each event from the device's ticks to the host's nanoseconds.
///
/// Every event ended before `now`, which gives an upper bound on the skew. The estimate is the lowest bound so far,
/// raised by as much as the two clocks can have drifted apart since then.
fn to_host_time(times: Vec<&mut [u64; 2]>, khz: u64, skew: &mut Option<(i64, u64)>, now: u64) {
    /// The clocks drift apart by at most one part in this many.
    const DRIFT_DIVISOR: u64 = 20_000;
    let nanoseconds = |ticks: u64| (u128::from(ticks) * 1_000_000 / u128::from(khz.max(1))) as u64;
    let Some(last) = times.iter().map(|[_, end]| *end).max() else { return };
    let bound = now.wrapping_sub(nanoseconds(last)) as i64;
    let earlier = skew.map(|(known, then)| known.saturating_add_unsigned((now - then) / DRIFT_DIVISOR));
    let estimate = earlier.map_or(bound, |known| known.min(bound));
    *skew = Some((estimate, now));
    times.into_iter().flatten().for_each(|time| *time = nanoseconds(*time).wrapping_add_signed(estimate));
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_late_drain_does_not_move_a_gpus_events() {
        let mut skew = None;
        let mut convert = |start, end, now| {
            let mut times = [start, end];
            super::to_host_time(vec![&mut times], 100_000, &mut skew, now);
            times
        };
        // Ticks of 10 ns, on a clock that is far ahead of the host's.
        assert_eq!(convert(1 << 50, (1 << 50) + 100, 5_000), [4_000, 5_000]);
        assert_eq!(convert((1 << 50) + 200, (1 << 50) + 300, 1_005_000), [6_050, 7_050]);
    }
}

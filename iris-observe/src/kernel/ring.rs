//! Turns the records that kernels write into log lines and timeline events.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ptr::NonNull;
use std::sync::{LazyLock, Mutex, PoisonError};

use iris_ir::instrument::{Probe, Reader, Record, RingMemory, insert_probes};
use iris_ir::ir;

use super::Origin;
use super::config::Variant;
use super::kernel_line::KernelLine;
use crate::timeline::{self, DeviceEvent, Event};

/// What a record's site stands for.
pub(super) enum Site {
    Line(KernelLine),
    Probe(Probe),
}

/// Sites are never freed, as kernels are not.
static SITES: LazyLock<Mutex<HashMap<u64, &'static Site>>> = LazyLock::new(Mutex::default);

/// Gives a site its number. That is a hash, so that a kernel's IR, which keys its cache entry, is the same in every
/// run. `identity` must cover all that tells this site from others.
pub(super) fn register(identity: impl Hash, site: Site) -> u64 {
    let number = Record::site_number(BuildHasherDefault::<DefaultHasher>::default().hash_one(identity));
    SITES
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .entry(number)
        .or_insert_with(|| Box::leak(site.into()));
    number
}

/// Adds what the timeline wants to a kernel that was staged as `variant`. One that writes records names the variant
/// among its specializations, which is how `recompiles` and `metadata.json` know of it.
pub fn finish_staging(mut kernel: ir::Kernel, variant: u32) -> ir::Kernel {
    fn writes_records(block: &ir::Block) -> bool {
        block.iter().any(|inst| inst.op == ir::Op::Ring || inst.op.blocks().into_iter().any(writes_records))
    }

    let variant = Variant(variant);
    if writes_records(&kernel.body) {
        kernel.specialization.push(("log_level".into(), variant.level().to_string()));
    }
    if variant.has_probes() {
        let mut probed = false;
        kernel = insert_probes(kernel, &mut |probe| {
            probed = true;
            register(probe.clone(), Site::Probe(probe))
        });
        kernel.specialization.extend(probed.then(|| ("annotation_level".into(), "1".into())));
    }
    kernel
}

/// What a device's `Op::Clock` reads.
#[derive(Clone, Copy, Debug)]
pub enum DeviceClock {
    /// The host's monotonic clock, in nanoseconds.
    Host,
    /// A clock of its own, with this many ticks in a millisecond.
    Ticks { khz: u64 },
}

/// The host's end of one rank's ring.
pub struct Ring {
    memory: NonNull<RingMemory>,
    origin: Origin,
    clock: DeviceClock,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    reader: Reader,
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

    /// Tells where each rank's heap is mapped, so that an address gives its peer.
    pub fn set_heap_bases(&self, bases: &[Option<u64>]) {
        let mapped = bases.iter().enumerate().filter_map(|(rank, base)| Some((rank, (*base)?)));
        self.state.lock().unwrap_or_else(PoisonError::into_inner).heap_bases = mapped.collect();
    }

    /// Logs and traces all that kernels have finished writing.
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
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let State { reader, heap_bases, .. } = &mut *state;
        let mut events = Vec::new();
        let mut last: Option<(u64, &'static Site)> = None;
        let dropped = reader.drain(memory, |record| {
            let number = record.site();
            if last.is_none_or(|(known, _)| known != number) {
                last = SITES
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .get(&number)
                    .map(|site| (number, *site));
            }
            match last {
                Some((_, Site::Line(line))) => line.log(self.origin, record),
                Some((_, Site::Probe(probe))) => events.extend(events_of(probe, record, heap_bases)),
                None => {}
            }
        });
        if let DeviceClock::Ticks { khz } = self.clock {
            to_host_time(&mut events, khz, &mut state.skew, timeline::now());
        }
        drop(state);
        events.into_iter().for_each(|event| timeline::record(self.origin, Event::Device(event)));
        if dropped != 0 {
            timeline::mark_dropped(self.origin, dropped);
            super::warn!(
                self.origin,
                Kernel,
                "the ring was full, and kernels dropped {dropped} log lines or timeline events. Log less, or \
                 synchronise more often"
            );
        }
    }
}

fn events_of(
    probe: &'static Probe,
    record: Record<'_>,
    bases: &[(usize, u64)],
) -> impl Iterator<Item = DeviceEvent> {
    let program = record.program();
    probe.read(record).filter(|sample| sample.bytes != 0).map(move |sample| {
        let offsets =
            bases.iter().filter_map(|&(rank, base)| Some((rank, sample.address.checked_sub(base)?)));
        DeviceEvent {
            start: sample.times[0],
            end: sample.times[1],
            operation: sample.operation,
            kernel: &probe.kernel,
            location: sample.location,
            program,
            place: offsets.min_by_key(|&(_, offset)| offset),
            bytes: sample.bytes,
            value: sample.value,
        }
    })
}

/// Every event ended before `now`, which bounds the skew from above. The least bound so far is the estimate, loosened
/// by as much as the two clocks can have drifted apart since.
fn to_host_time(events: &mut [DeviceEvent], khz: u64, skew: &mut Option<(i64, u64)>, now: u64) {
    const NANOSECONDS_FOR_ONE_OF_DRIFT: u64 = 20_000;
    let nanoseconds = |ticks: u64| (u128::from(ticks) * 1_000_000 / u128::from(khz.max(1))) as u64;
    let Some(last) = events.iter().map(|event| event.end).max() else { return };
    let bound = now.wrapping_sub(nanoseconds(last)) as i64;
    let loosened =
        skew.map(|(known, then)| known.saturating_add_unsigned((now - then) / NANOSECONDS_FOR_ONE_OF_DRIFT));
    let estimate = loosened.map_or(bound, |known| known.min(bound));
    *skew = Some((estimate, now));
    for time in events.iter_mut().flat_map(|event| [&mut event.start, &mut event.end]) {
        *time = nanoseconds(*time).wrapping_add_signed(estimate);
    }
}

#[cfg(test)]
mod tests {
    use iris_ir::instrument::Operation;

    use super::*;

    #[test]
    fn a_late_drain_does_not_move_a_gpus_events() {
        let location = Box::leak(Box::new(ir::Location { file: "a.rs".into(), line: 1 }));
        let mut skew = None;
        let mut convert = |start, end, now| {
            let (operation, kernel, program) = (Operation::Put, "k", [0; 3]);
            let mut events = [DeviceEvent {
                start,
                end,
                operation,
                kernel,
                location,
                program,
                place: None,
                bytes: 8,
                value: None,
            }];
            to_host_time(&mut events, 100_000, &mut skew, now);
            [events[0].start, events[0].end]
        };
        // Ticks of 10 ns, on a clock that is far ahead of the host's.
        assert_eq!(convert(1 << 50, (1 << 50) + 100, 5_000), [4_000, 5_000]);
        assert_eq!(convert((1 << 50) + 200, (1 << 50) + 300, 1_005_000), [6_050, 7_050]);
    }
}

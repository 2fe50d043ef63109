//! The autotuner's undo log, which restores what a candidate writes during a trial.
//!
//! Before a candidate first hands some memory to a launch or a copy, its rank saves that memory on the host. A kernel can
//! write symmetric memory on any rank of the host, so there the rank saves every rank's copy.
//!
//! Ranks run their candidates at their own pace, so a rank may save bytes that a peer has already changed. That peer saved
//! the bytes before changing them. So the earliest save of a byte has its original value, and only that save is written back.

mod lineage;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytesize::ByteSize;
use iris_base::monotonic_ns;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, KernelError, Result};
use crate::heap::Heap;
use crate::stream::Stream;
use lineage::Lineage;

/// The logs whose candidates are running. A rank has several if a candidate itself tunes something.
static RECORDING: Mutex<Vec<Arc<UndoLog>>> = Mutex::new(Vec::new());
/// Whether that list has any, so that a launch finds out with one load.
static IS_RECORDING: AtomicBool = AtomicBool::new(false);

const MAKES_FOREIGN: &str = "a candidate makes a foreign buffer, whose memory may be gone before its values can be put \
     back; call `ctx.foreign` before `autotune`";
/// The writes that initialise such a buffer cannot be told apart from those of a trial.
const KEEPS_BUFFER: &str = "a candidate allocates a buffer and keeps it for a later run, so it has no earlier values to \
     put back; allocate it before `autotune`";

/// What is about to happen to some memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    /// This rank's copy may be written.
    Local,
    /// The copy of any rank of this host may be written.
    Symmetric,
    /// It has been allocated just now, so it has no earlier values.
    Allocated,
    /// It becomes a foreign buffer.
    Adopted,
}

/// Whether any thread is running a candidate.
#[inline]
pub(crate) fn is_recording() -> bool {
    IS_RECORDING.load(Ordering::Relaxed)
}

/// Saves `addresses` before a candidate uses them, on the device of the rank with this [`Stream::owner`]. It does nothing unless this thread
/// is running a candidate of that rank, or was started by one.
#[inline]
pub(crate) fn save(owner: u64, addresses: Range<u64>, usage: Use) -> Result<()> {
    if is_recording() { save_in_logs(owner, addresses, usage) } else { Ok(()) }
}

#[cold]
fn save_in_logs(owner: u64, addresses: Range<u64>, usage: Use) -> Result<()> {
    let is_concerned = |log: &&Arc<UndoLog>| {
        log.stream.owner() == owner && !addresses.is_empty() && log.lineage.has_this_thread()
    };
    let logs: Vec<_> = RECORDING.lock().iter().filter(is_concerned).cloned().collect();
    logs.iter().try_for_each(|log| log.note(addresses.clone(), usage))
}

pub(crate) fn refusal(cause: String) -> Error {
    KernelError::Arguments { operation: "autotune", cause }.into()
}

/// The memory that one rank's candidates have used, with its earlier values.
pub(crate) struct UndoLog {
    heap: Arc<Heap>,
    rank: usize,
    host_ranks: Vec<usize>,
    /// For the copies. A candidate's own streams may be held up by kernels that wait.
    stream: Stream,
    lineage: Lineage,
    saves: Mutex<Vec<Save>>,
    new_buffers: Mutex<NewBuffers>,
}

/// The buffers that candidates have made themselves.
#[derive(Default)]
struct NewBuffers {
    foreign: Vec<Range<u64>>,
    in_this_run: Vec<Range<u64>>,
    in_earlier_runs: Vec<Range<u64>>,
    /// Why the use of one was refused. It fails the run even if the candidate has dropped the error, as `as_ptr` does.
    refusal: Option<&'static str>,
}

struct Save {
    extent: Extent,
    /// Empty if there is nothing to write back.
    bytes: Vec<u8>,
}

/// What was saved, and when.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Extent {
    space: Space,
    range: Range<u64>,
    /// The host's clock when the save ended. `None` for new memory.
    time: Option<u64>,
}

/// The origin of a range's offsets.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Space {
    /// The start of this rank's heap.
    Heap(usize),
    /// Address zero of this rank's device.
    Foreign(usize),
}

impl UndoLog {
    pub(crate) fn new(heap: Arc<Heap>, rank: usize, host_ranks: &[usize]) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            stream: heap.stream.sibling()?,
            heap,
            rank,
            host_ranks: host_ranks.into(),
            lineage: Lineage::of_this_thread(),
            saves: Mutex::default(),
            new_buffers: Mutex::default(),
        }))
    }

    /// Runs `work`, and saves the memory that it uses, on this thread and on those that it starts.
    pub(crate) fn record(self: &Arc<Self>, work: impl FnOnce() -> Result<()>) -> Result<()> {
        struct StopRecording<'a>(&'a Arc<UndoLog>);
        impl Drop for StopRecording<'_> {
            fn drop(&mut self) {
                self.0.lineage.mark(false);
                let mut logs = RECORDING.lock();
                logs.retain(|log| !Arc::ptr_eq(log, self.0));
                IS_RECORDING.store(!logs.is_empty(), Ordering::Relaxed);
            }
        }
        RECORDING.lock().push(self.clone());
        IS_RECORDING.store(true, Ordering::Relaxed);
        self.lineage.mark(true);
        let _stop = StopRecording(self);
        work()?;
        let new_buffers = &mut *self.new_buffers.lock();
        new_buffers.in_earlier_runs.append(&mut new_buffers.in_this_run);
        new_buffers.refusal.map_or(Ok(()), |cause| Err(refusal(cause.into())))
    }

    /// Writes the original values back. Every rank must have finished its queued work, and `all_gather` gives what all of
    /// them have saved.
    pub(crate) fn restore(&self, all_gather: impl FnOnce(Vec<Extent>) -> Result<Vec<Extent>>) -> Result<()> {
        let mut saves = self.saves.lock();
        let extents: Vec<_> = saves.iter().map(|save| save.extent.clone()).collect();
        let all = all_gather(extents)?;
        for Save { extent, bytes } in saves.iter_mut().filter(|save| !save.bytes.is_empty()) {
            let earlier = all.iter().filter(|other| other.space == extent.space && other.time < extent.time);
            let parts = without(extent.range.clone(), earlier.map(|other| &other.range));
            if parts.is_empty() {
                *bytes = Vec::new();
            }
            for part in parts {
                let [from, to] = [part.start, part.end].map(|at| (at - extent.range.start) as usize);
                // SAFETY: the range was a buffer's when it was saved. The heaps stay mapped, and the maker of a foreign
                // buffer keeps its memory until `autotune` returns.
                unsafe { self.stream.write(self.base_of(extent.space)? + part.start, &bytes[from..to]) }?;
            }
        }
        Ok(())
    }

    fn note(&self, addresses: Range<u64>, usage: Use) -> Result<()> {
        let base = self.heap.base;
        let is_foreign = !(base..base + self.heap.usage().capacity).contains(&addresses.start);
        self.new_buffers.lock().note(&addresses, usage, is_foreign)?;
        if usage == Use::Adopted {
            return Ok(());
        }
        if is_foreign {
            return self.save(Space::Foreign(self.rank), addresses, usage);
        }
        let ranks = if usage == Use::Local { &[self.rank][..] } else { &self.host_ranks };
        let offsets = addresses.start - base..addresses.end - base;
        ranks.iter().try_for_each(|&rank| self.save(Space::Heap(rank), offsets.clone(), usage))
    }

    fn save(&self, space: Space, range: Range<u64>, usage: Use) -> Result<()> {
        let mut saves = self.saves.lock();
        // New memory may lie where a buffer was that has been saved and dropped since.
        let is_new = usage == Use::Allocated;
        let extents = saves.iter().map(|save| &save.extent);
        let known = extents.filter(|extent| extent.space == space && (!is_new || extent.time.is_none()));
        for range in without(range, known.map(|extent| &extent.range)) {
            let bytes = if is_new { Vec::new() } else { self.read(space, &range)? };
            let time = (!is_new).then(monotonic_ns);
            saves.push(Save { extent: Extent { space, range, time }, bytes });
        }
        Ok(())
    }

    fn read(&self, space: Space, range: &Range<u64>) -> Result<Vec<u8>> {
        let (mut bytes, len) = (Vec::new(), range.end - range.start);
        bytes.try_reserve_exact(len as usize).map_err(|_| {
            refusal(format!("the host has no room to save {} that a candidate may write", ByteSize(len)))
        })?;
        bytes.resize(len as usize, 0);
        // SAFETY: the range lies within a live buffer, or within a peer's copy of it.
        unsafe { self.stream.read(self.base_of(space)? + range.start, &mut bytes) }?;
        Ok(bytes)
    }

    fn base_of(&self, space: Space) -> Result<u64> {
        match space {
            Space::Heap(rank) => self.heap.base_on(rank),
            Space::Foreign(_) => Ok(0),
        }
    }
}

impl NewBuffers {
    /// Records a new buffer, or refuses the use of one that cannot be restored.
    fn note(&mut self, addresses: &Range<u64>, usage: Use, is_foreign: bool) -> Result<()> {
        let mut refuse = |cause| Err(refusal((*self.refusal.insert(cause)).into()));
        match usage {
            Use::Adopted => self.foreign.push(addresses.clone()),
            Use::Allocated => {
                // What lay there has been dropped.
                self.in_earlier_runs.retain(|other| !overlap(other, addresses));
                self.in_this_run.push(addresses.clone());
            }
            // Its memory may be freed as soon as the candidate's launches have finished.
            _ if is_foreign && without(addresses.clone(), self.foreign.iter()).is_empty() => {
                return refuse(MAKES_FOREIGN);
            }
            _ if self.in_earlier_runs.iter().any(|kept| overlap(kept, addresses)) => {
                return refuse(KEEPS_BUFFER);
            }
            Use::Local | Use::Symmetric => {}
        }
        Ok(())
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// The parts of `range` that lie in none of `holes`.
fn without<'a>(range: Range<u64>, holes: impl Iterator<Item = &'a Range<u64>>) -> Vec<Range<u64>> {
    let mut holes: Vec<_> = holes.filter(|hole| overlap(hole, &range)).collect();
    holes.sort_unstable_by_key(|hole| hole.start);
    let (mut parts, mut start) = (Vec::new(), range.start);
    for hole in holes {
        parts.push(start..hole.start);
        start = start.max(hole.end);
    }
    parts.push(start..range.end);
    parts.retain(|part| !part.is_empty());
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_may_overlap_each_other_and_the_ends() {
        let holes = [40..45, 0..12, 20..30, 25..27, 28..33, 48..99, 70..80];
        assert_eq!(without(10..50, holes.iter()), [12..20, 33..40, 45..48]);
        assert_eq!(without(21..33, holes.iter()), []);
    }
}

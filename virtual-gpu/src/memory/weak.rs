//! Weak memory: which stores a block can see.
//!
//! A store changes memory at once. But its 32-byte line also keeps the old bytes, the block that stored, and the times
//! at which the store was released to the GPU and to the system. A load from another block gets the old bytes unless
//! the store was released before the reader's latest acquire, both at a scope that includes the two blocks. The history
//! is in the allocation's file and the clock is system-wide, so the rule holds between processes too.
//!
//! Bulk copies go through the *async proxy*, which lags behind ordinary accesses. A bulk load sees what its block could
//! see at the block's latest `fence.proxy.async`, and the block's own bulk stores.
//!
//! Ordinary accesses never get a value that PTX forbids. The model misses some values that PTX allows, for two
//! reasons. A line remembers only one writer. A release or an acquire covers its whole block, and is not paired with
//! one flag.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use rustix::time::{ClockId, clock_gettime};

use super::pages::{Owner, PAGE_BYTES, Pages};
use crate::ptx::Scope;

/// The size of the widest access, so every aligned access is within one line.
pub(super) const LINE_BYTES: usize = 32;

/// The time of a release that has not happened.
const NEVER: u64 = u64::MAX;

/// The epoch of a bulk store. Its completion is followed by a proxy fence, so it counts as older than any.
const ALREADY_FENCED: u32 = 0;

/// A killed process may still hold a line's lock, so a waiter takes the lock anyway after this many nanoseconds.
const LOCK_TIMEOUT_NS: u64 = 5_000_000_000;

/// Nanoseconds, on a clock that all processes share.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The history of a line. A line of all zeros means that every block sees the latest bytes.
#[repr(C)]
pub(super) struct Line {
    /// The bytes before the writer's first store since its last release.
    old_bytes: [AtomicU64; LINE_BYTES / 8],
    is_locked: AtomicBool,
    context: AtomicU32,
    block: AtomicU32,
    /// The writer's [`BlockView::epoch`] when it stored.
    epoch: AtomicU32,
    released_to_gpu: AtomicU64,
    released_to_system: AtomicU64,
}

impl Line {
    fn locked<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut deadline = None;
        while self.is_locked.swap(true, Acquire)
            && now() < *deadline.get_or_insert_with(|| now() + LOCK_TIMEOUT_NS)
        {
            std::thread::yield_now();
        }
        let outcome = work();
        self.is_locked.store(false, Release);
        outcome
    }

    fn was_written_by(&self, writer: Writer) -> bool {
        self.context.load(Acquire) == writer.context && self.block.load(Acquire) == writer.block
    }

    fn old_bytes_at(&self, offset: usize) -> *mut u8 {
        self.old_bytes.as_ptr().cast::<u8>().cast_mut().wrapping_add(offset % LINE_BYTES)
    }
}

#[derive(Clone, Copy)]
struct Writer {
    context: u32,
    block: u32,
}

/// The lines that one block has stored to and not yet released.
pub struct Stores {
    writer: Writer,
    /// For each allocation, an offset into each of those lines.
    lines: Vec<(Arc<Pages>, Vec<usize>)>,
}

impl Stores {
    fn add(&mut self, Location { pages, offset }: Location<'_>) {
        match self.lines.iter_mut().find(|(known, _)| Arc::ptr_eq(known, pages)) {
            Some((_, offsets)) => offsets.push(offset),
            None => self.lines.push((pages.clone(), vec![offset])),
        }
    }

    /// Visits the lines that this block was the last to write. In its other lines, its stores are already visible.
    fn for_each_line(&self, visit: impl Fn(&Line)) {
        for line in
            self.lines.iter().flat_map(|(pages, offsets)| offsets.iter().map(|&offset| pages.line(offset)))
        {
            line.locked(|| line.was_written_by(self.writer).then(|| visit(line)));
        }
    }
}

/// One GPU in one process: the threads that the scope `.gpu` includes.
pub struct GpuScope {
    id: u32,
    blocks: u32,
    /// The time of the latest system-scope acquire that a block has passed on to this GPU by a release.
    acquired: u64,
    /// The stores that have been released to this GPU but not to the system, with the time of each release.
    unpublished: Vec<(u64, Stores)>,
}

impl GpuScope {
    pub fn new(gpu: usize) -> Self {
        Self { id: std::process::id() << 6 | gpu as u32, blocks: 0, acquired: 0, unpublished: Vec::new() }
    }

    /// The view of a new block, whose kernel began at `launched`.
    pub fn new_view(&mut self, launched: u64) -> BlockView {
        self.blocks = self.blocks.wrapping_add(1);
        let stores = Stores { writer: Writer { context: self.id, block: self.blocks }, lines: Vec::new() };
        let (acquired, epoch) = (Acquired { from_gpu: launched, from_system: launched }, ALREADY_FENCED + 1);
        BlockView {
            launched,
            acquired,
            acquired_by_async: acquired,
            epoch,
            async_epoch: epoch,
            map_epoch: epoch,
            stores,
        }
    }

    /// Releases a finished kernel's stores to the system, along with all other stores that its blocks may have seen.
    pub fn end_kernel(&mut self, stores: Vec<Stores>) {
        let time = now();
        stores.into_iter().for_each(|stores| self.release_to_gpu(stores, time));
        self.publish(time, |_, _| true);
    }

    fn release_to_gpu(&mut self, stores: Stores, time: u64) {
        if !stores.lines.is_empty() {
            stores.for_each_line(|line| line.released_to_gpu.store(time, Release));
            self.unpublished.push((time, stores));
        }
    }

    fn publish(&mut self, time: u64, is_covered: impl Fn(u64, &Stores) -> bool) {
        for (_, stores) in self.unpublished.extract_if(.., |(released, stores)| is_covered(*released, stores))
        {
            stores.for_each_line(|line| {
                if line.released_to_gpu.load(Relaxed) != NEVER {
                    line.released_to_system.fetch_min(time, Release);
                }
            });
        }
    }
}

/// The times of a block's latest acquires at each scope.
#[derive(Clone, Copy)]
struct Acquired {
    from_gpu: u64,
    from_system: u64,
}

/// What one block sees of memory, and what it has stored.
pub struct BlockView {
    launched: u64,
    acquired: Acquired,
    /// What the block had acquired at its latest `fence.proxy.async`.
    acquired_by_async: Acquired,
    /// Counts the block's proxy fences, so that a store can be placed before or after one.
    epoch: u32,
    /// The epochs that the latest `fence.proxy.async`, and the latest release of tensor maps, began.
    async_epoch: u32,
    map_epoch: u32,
    stores: Stores,
}

impl BlockView {
    pub fn acquire(&mut self, context: &GpuScope, scope: Scope) {
        match scope {
            Scope::Block => return,
            Scope::Gpu => self.acquired.from_system = self.acquired.from_system.max(context.acquired),
            Scope::System => self.acquired.from_system = now(),
        }
        self.acquired.from_gpu = now();
    }

    pub fn release(&mut self, context: &mut GpuScope, scope: Scope) {
        if scope == Scope::Block {
            return;
        }
        let (time, writer) = (now(), self.stores.writer);
        context.acquired = context.acquired.max(self.acquired.from_system);
        context.release_to_gpu(Stores { writer, lines: std::mem::take(&mut self.stores.lines) }, time);
        if scope == Scope::System {
            // A release also covers the stores of other blocks that this one has acquired.
            let is_covered = |released, stores: &Stores| {
                released <= self.acquired.from_gpu || stores.writer.block == writer.block
            };
            context.publish(time, is_covered);
        }
    }

    pub fn fence_async_proxy(&mut self) {
        self.epoch += 1;
        (self.async_epoch, self.acquired_by_async) = (self.epoch, self.acquired);
    }

    pub fn release_maps(&mut self) {
        self.epoch += 1;
        self.map_epoch = self.epoch;
    }

    /// Whether the block has released tensor maps since its latest store to these `bytes`.
    pub fn has_released_map(&self, at: Location<'_>, bytes: usize) -> bool {
        let offsets = (at.offset..at.offset + bytes).step_by(LINE_BYTES);
        let mut lines = offsets.filter_map(|offset| Location { offset, ..at }.history());
        lines
            .all(|line| !line.was_written_by(self.stores.writer) || line.epoch.load(Acquire) < self.map_epoch)
    }

    /// Ends the block, and returns any stores that it has not released. The end of its kernel releases those.
    pub fn finish(self) -> Option<Stores> {
        Some(self.stores).filter(|stores| !stores.lines.is_empty())
    }

    /// The narrowest scope that includes both this block and the line's writer.
    fn distance(&self, line: &Line) -> Scope {
        match line.was_written_by(self.stores.writer) {
            true => Scope::Block,
            false if line.context.load(Acquire) == self.stores.writer.context => Scope::Gpu,
            false => Scope::System,
        }
    }

    fn sees(&self, line: &Line) -> bool {
        match self.distance(line) {
            Scope::Block => true,
            Scope::Gpu => line.released_to_gpu.load(Acquire) <= self.acquired.from_gpu,
            Scope::System => line.released_to_system.load(Acquire) <= self.acquired.from_system,
        }
    }

    /// A weak load of `values`, each of `bytes`. It gives stale bytes whenever the memory model allows.
    #[inline]
    pub fn load(&self, at: Location<'_>, bytes: usize, values: &mut [u64]) {
        at.load(at.history().filter(|line| !self.sees(line)), bytes, values);
    }

    /// A bulk copy's load of part of one line.
    pub fn load_async(&self, at: Location<'_>, to: &mut [u8]) {
        let is_hidden = |line: &&Line| match self.distance(line) {
            Scope::Block => line.epoch.load(Acquire) >= self.async_epoch,
            Scope::Gpu => line.released_to_gpu.load(Acquire) > self.acquired_by_async.from_gpu,
            Scope::System => line.released_to_system.load(Acquire) > self.acquired_by_async.from_system,
        };
        let (element, mut values) = (widest_element(to.len()), [0; LINE_BYTES]);
        at.load(at.history().filter(is_hidden), element, &mut values[..to.len() / element]);
        for (bytes, value) in to.chunks_mut(element).zip(values) {
            bytes.copy_from_slice(&value.to_le_bytes()[..element]);
        }
    }

    /// A bulk copy's store to part of one line.
    pub fn store_async(&mut self, at: Location<'_>, from: &[u8]) {
        let (element, mut values) = (widest_element(from.len()), [0; LINE_BYTES]);
        for (bytes, value) in from.chunks(element).zip(&mut values) {
            *value = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        }
        self.store_in_epoch(at, element, &values[..from.len() / element], ALREADY_FENCED);
    }

    /// A load that sees no store made since its kernel began.
    pub fn load_non_coherent(&self, at: Location<'_>, bytes: usize, values: &mut [u64]) {
        at.load(
            at.history().filter(|line| line.released_to_gpu.load(Acquire) > self.launched),
            bytes,
            values,
        );
    }

    /// A strong load, which must see each store eventually. A vector is atomic only element by element: one is stale if
    /// its bit of `late` is set and the memory model allows.
    pub fn load_strong(&self, at: Location<'_>, bytes: usize, values: &mut [u64], late: u8) {
        // The page's first store may be in progress, so even a page with no history needs the lock.
        let Some(line) = at.start_history() else { return at.load(None, bytes, values) };
        line.locked(|| {
            if self.sees(line) {
                return at.load(None, bytes, values);
            }
            for (index, value) in values.chunks_mut(1).enumerate() {
                let at = Location { offset: at.offset + index * bytes, ..at };
                at.load((late >> index & 1 == 1).then_some(line), bytes, value);
                // No later load may go back to an older value.
                at.store_in(line.old_bytes_at(at.offset), bytes, value);
            }
        });
    }

    #[inline]
    pub fn store(&mut self, at: Location<'_>, bytes: usize, values: &[u64]) {
        self.store_in_epoch(at, bytes, values, self.epoch);
    }

    #[inline]
    fn store_in_epoch(&mut self, at: Location<'_>, bytes: usize, values: &[u64], epoch: u32) {
        let Some(line) = at.start_history() else { return at.store_in(at.latest(), bytes, values) };
        line.locked(|| {
            self.become_writer(at, line, epoch);
            at.store_in(at.latest(), bytes, values);
        });
    }

    /// An atomic update, which returns the old value. It is atomic only among the threads of its `scope`. It can miss
    /// an update from outside that scope, and so undo it.
    pub fn update(
        &mut self,
        at: Location<'_>,
        bytes: usize,
        scope: Scope,
        update: impl Fn(u64) -> u64,
    ) -> u64 {
        let mut old = [0];
        let Some(line) = at.start_history() else {
            at.load(None, bytes, &mut old);
            at.store_in(at.latest(), bytes, &[update(old[0])]);
            return old[0];
        };
        line.locked(|| {
            at.load((self.distance(line) > scope && !self.sees(line)).then_some(line), bytes, &mut old);
            self.become_writer(at, line, self.epoch);
            at.store_in(at.latest(), bytes, &[update(old[0])]);
        });
        old[0]
    }

    /// Makes this block the writer of `line`, which must be locked. The previous writer's stores become visible to
    /// every block, and so do this block's stores of another epoch.
    #[inline]
    fn become_writer(&mut self, at: Location<'_>, line: &Line, epoch: u32) {
        let writer = self.stores.writer;
        if line.was_written_by(writer)
            && line.released_to_gpu.load(Relaxed) == NEVER
            && line.epoch.load(Relaxed) == epoch
        {
            return;
        }
        let (start, mut words) =
            (Location { offset: at.offset / LINE_BYTES * LINE_BYTES, ..at }, [0; LINE_BYTES / 8]);
        start.load(None, 8, &mut words);
        // Weak loads take no lock, so save the old bytes before the new times direct a load to them.
        start.store_in(line.old_bytes_at(0), 8, &words);
        line.released_to_gpu.store(NEVER, Release);
        line.released_to_system.store(NEVER, Release);
        line.context.store(writer.context, Release);
        line.block.store(writer.block, Release);
        line.epoch.store(epoch, Release);
        self.stores.add(at);
    }
}

/// The size of the elements in which to access this many aligned bytes.
fn widest_element(bytes: usize) -> usize {
    if bytes.is_multiple_of(8) { 8 } else { 1 }
}

/// A byte of an allocation.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub pages: &'a Arc<Pages>,
    pub offset: usize,
}

impl<'a> Location<'a> {
    pub fn latest(self) -> *mut u8 {
        self.pages.data().wrapping_add(self.offset)
    }

    /// The latest value of the aligned 8 bytes around this one.
    pub fn latest_word(self) -> u64 {
        let mut word = [0];
        Self { offset: self.offset / 8 * 8, ..self }.load(None, 8, &mut word);
        word[0]
    }

    #[inline]
    fn history(self) -> Option<&'a Line> {
        self.pages.has_history(self.offset).load(Acquire).then(|| self.pages.line(self.offset))
    }

    #[inline]
    fn start_history(self) -> Option<&'a Line> {
        (self.pages.owner != Owner::Host).then(|| {
            self.pages.has_history(self.offset).store(true, Release);
            self.pages.line(self.offset)
        })
    }

    /// Loads the old bytes that the line `stale` keeps, or the latest bytes if there is no such line.
    #[inline]
    fn load(self, stale: Option<&Line>, bytes: usize, values: &mut [u64]) {
        self.check_within_line(bytes, values.len());
        let start = stale.map_or(self.latest(), |line| line.old_bytes_at(self.offset));
        for (index, value) in values.iter_mut().enumerate() {
            // SAFETY: the element is aligned, and within a line of the mapped file.
            *value = unsafe {
                let element = start.add(index * bytes);
                match bytes {
                    1 => AtomicU8::from_ptr(element).load(Acquire).into(),
                    2 => AtomicU16::from_ptr(element.cast()).load(Acquire).into(),
                    4 => AtomicU32::from_ptr(element.cast()).load(Acquire).into(),
                    _ => AtomicU64::from_ptr(element.cast()).load(Acquire),
                }
            };
        }
    }

    /// Stores `values` at `start`, which points to this location in either the latest bytes or the line's old bytes.
    #[inline]
    fn store_in(self, start: *mut u8, bytes: usize, values: &[u64]) {
        self.check_within_line(bytes, values.len());
        for (index, &value) in values.iter().enumerate() {
            // SAFETY: the element is aligned, and within a line of the mapped file.
            unsafe {
                let element = start.add(index * bytes);
                match bytes {
                    1 => AtomicU8::from_ptr(element).store(value as u8, Release),
                    2 => AtomicU16::from_ptr(element.cast()).store(value as u16, Release),
                    4 => AtomicU32::from_ptr(element.cast()).store(value as u32, Release),
                    _ => AtomicU64::from_ptr(element.cast()).store(value, Release),
                }
            }
        }
    }

    #[inline]
    fn check_within_line(self, bytes: usize, count: usize) {
        assert!(self.offset & (bytes - 1) == 0 && self.offset % LINE_BYTES + bytes * count <= LINE_BYTES);
    }

    pub fn copy_to(self, to: &mut [u8]) {
        assert!(self.offset + to.len() <= self.pages.len());
        // SAFETY: the range is mapped. If a kernel stores to it meanwhile, any mix of the bytes will do.
        unsafe { self.latest().copy_to(to.as_mut_ptr(), to.len()) };
    }

    /// Stores bytes that every block must see at once, so it also replaces the old bytes that the lines keep.
    pub(super) fn copy_from(self, mut from: &[u8]) {
        assert!(self.offset + from.len() <= self.pages.len());
        let mut at = self;
        while !from.is_empty() {
            let line = at.history();
            let unit = if line.is_some() { LINE_BYTES } else { PAGE_BYTES };
            let (piece, rest) = from.split_at(from.len().min(unit - at.offset % unit));
            // SAFETY: the piece is within the allocation, and within the line if that is its destination.
            let copy = |to: *mut u8| unsafe { to.copy_from(piece.as_ptr(), piece.len()) };
            match line {
                Some(line) => {
                    line.locked(|| [line.old_bytes_at(at.offset), at.latest()].into_iter().for_each(copy))
                }
                None => copy(at.latest()),
            }
            (from, at.offset) = (rest, at.offset + piece.len());
        }
    }
}

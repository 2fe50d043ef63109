//! Executes `cp.async`. A copy poisons its destination when it starts. It *lands*, which writes the data, only when
//! something waits for it. Its source is read at one of those two moments, at random.

use std::collections::VecDeque;

use super::access::GLOBAL;
use super::block::POISON;
use super::execute::{Executor, LaneResult};
use super::warp::lanes;
use crate::ptx::{AsyncCopy, Extent, Instruction, Strength, WARP_SIZE};

/// The copies of a block that have not landed.
#[derive(Default)]
pub struct Copies {
    threads: Vec<CopyQueue>,
    /// The arrivals on `mbarrier`s that follow copies.
    pub arrivals: Vec<DeferredArrival>,
}

pub struct DeferredArrival {
    /// The `mbarrier`'s offset in shared memory.
    pub barrier: usize,
    pub thread: usize,
    /// The arrival happens once this many of the thread's copies have landed.
    pub after: usize,
}

/// One thread's copies, which are numbered from 0 as they start.
#[derive(Default)]
struct CopyQueue {
    landed: usize,
    pending: VecDeque<PendingCopy>,
    /// For each committed group, the number of the first copy after it.
    groups: VecDeque<usize>,
}

struct PendingCopy {
    to: usize,
    from: u64,
    bytes: usize,
    /// How many of `bytes` are read. The rest become zeros.
    read: usize,
    /// The data, if it was read when the copy started.
    early: Option<[u8; MAX_BYTES]>,
}

impl Copies {
    fn of(&mut self, thread: usize) -> &mut CopyQueue {
        if self.threads.len() <= thread {
            self.threads.resize_with(thread + 1, CopyQueue::default);
        }
        &mut self.threads[thread]
    }

    /// How many copies the thread has started.
    pub fn started(&mut self, thread: usize) -> usize {
        let queue = self.of(thread);
        queue.landed + queue.pending.len()
    }
}

const MAX_BYTES: usize = 16;

impl Executor<'_, '_> {
    pub fn thread(&self, lane: usize) -> usize {
        self.warp.index * WARP_SIZE + lane
    }

    pub fn start_copies(&mut self, instruction: &Instruction, copy: AsyncCopy, enabled: u32) -> LaneResult {
        let bytes = copy.bytes;
        for lane in lanes(enabled, 0) {
            let operand = |index| self.operand(instruction, index)[lane];
            let read = match copy.extent {
                Extent::Whole => bytes,
                Extent::Counted => operand(2) as u32 as usize,
                Extent::IgnoredIf(value) => bytes * usize::from((operand(2) & 1 == 1) != value),
            };
            if read > bytes {
                return Err((lane, format!("it reads {read} bytes for a copy of {bytes}")));
            }
            let (to, from) = (
                self.shared_offset(lane, operand(0), copy.to, bytes)?,
                operand(1).wrapping_add(copy.from.offset),
            );
            if read > 0 {
                self.trace_copy(lane, self.place(lane, from, GLOBAL, read, bytes)?, read);
            }
            let mut copy = PendingCopy { to, from, bytes, read, early: None };
            copy.early = self.env.random.bool().then(|| self.fetch(lane, &copy)).transpose()?;
            self.block.hazards.start_copy(to, bytes).map_err(|problem| (lane, problem))?;
            self.block.shared[to..][..bytes].fill(POISON);
            self.block.copies.of(self.thread(lane)).pending.push_back(copy);
        }
        Ok(())
    }

    pub fn commit_copies(&mut self, enabled: u32) {
        for lane in lanes(enabled, 0) {
            let (thread, copies) = (self.thread(lane), &mut self.block.copies);
            let end = copies.started(thread);
            copies.of(thread).groups.push_back(end);
        }
    }

    /// Lands all groups of copies except the `latest` ones. With `None`, it lands every copy.
    pub fn await_copies(&mut self, latest: Option<usize>, enabled: u32) -> LaneResult {
        if latest.is_none() {
            self.commit_copies(enabled);
        }
        for lane in lanes(enabled, 0) {
            let thread = self.thread(lane);
            let groups = &mut self.block.copies.of(thread).groups;
            let end = groups.drain(..groups.len().saturating_sub(latest.unwrap_or(0))).next_back();
            self.land_copies(lane, thread, end.unwrap_or(0))?;
        }
        Ok(())
    }

    /// Lands the copies of `thread` that come before number `end`, because `lane` waits for them.
    pub fn land_copies(&mut self, lane: usize, thread: usize, end: usize) -> LaneResult {
        while let queue = self.block.copies.of(thread)
            && queue.landed < end
            && let Some(copy) = queue.pending.pop_front()
        {
            queue.landed += 1;
            let data = copy.early.map_or_else(|| self.fetch(lane, &copy), Ok)?;
            self.block.hazards.end_copy(copy.to, copy.bytes);
            self.block.shared[copy.to..][..copy.bytes].copy_from_slice(&data[..copy.bytes]);
        }
        Ok(())
    }

    /// Reads the copy's source as it is now, and pads it with zeros.
    fn fetch(
        &mut self,
        lane: usize,
        &PendingCopy { from, bytes, read, .. }: &PendingCopy,
    ) -> LaneResult<[u8; MAX_BYTES]> {
        if read == 0 {
            return Ok([0; MAX_BYTES]);
        }
        let (source, mut words) = (self.place(lane, from, GLOBAL, read, bytes)?, [0; MAX_BYTES]);
        let element = if read.is_multiple_of(4) { 4 } else { 1 };
        let words = &mut words[..read / element];
        self.read(source, Strength::Weak, element, words);
        Ok(words.iter().rev().fold(0, |all, &word| all << (8 * element) | u128::from(word)).to_le_bytes())
    }
}

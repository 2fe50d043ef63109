//! Executes `cp.async.bulk`, with or without a tensor map.
//!
//! A *load* goes to shared memory. Like a `cp.async`, it poisons its destination when it starts, and lands only when
//! a thread polls its `mbarrier`, which waits for nothing else. A *store* goes to global memory, and holds its
//! source until its thread waits for it. Either kind accesses global memory at its start or at its end, at random.

use std::collections::HashMap;

use super::access::{Place, first};
use super::block::POISON;
use super::execute::{Executor, LaneResult};
use super::tensor_maps::MapInUse;
use super::warp::lanes;
use crate::arch::RESERVED_SHARED_BYTES;
use crate::ptx::{Address, BulkCopy, Instruction, Scope, Space};
use crate::tensor_map::{CHUNK_BYTES, Chunk};

/// The alignment of a tensor's box in shared memory.
const BOX_ALIGNMENT: usize = 128;

const SHARED: Address = Address { space: Space::Shared, offset: 0 };

/// The bulk copies of a block that are not complete.
#[derive(Default)]
pub struct BulkCopies {
    pending: Vec<PendingCopy>,
    /// How many groups each thread has committed.
    groups: HashMap<usize, usize>,
}

struct PendingCopy {
    thread: usize,
    pc: u32,
    /// The number of its group, among those of its thread.
    group: usize,
    /// For a load, the offset of its `mbarrier` in shared memory.
    barrier: Option<usize>,
    /// The map in global memory that the copy may still read.
    map: Option<MapInUse>,
    chunks: Vec<Chunk>,
    holds_shared: bool,
    /// Data that has been read and not yet written.
    data: Option<Vec<[u8; CHUNK_BYTES]>>,
}

impl BulkCopies {
    /// The thread and the instruction of a copy that still uses the block's shared memory.
    pub fn holder_of_shared(&self) -> Option<(usize, u32)> {
        self.pending.iter().find(|copy| copy.holds_shared).map(|copy| (copy.thread, copy.pc))
    }

    pub fn has_stores(&self) -> bool {
        self.pending.iter().any(|copy| copy.barrier.is_none())
    }

    pub fn has_loads_for(&self, barrier: usize) -> bool {
        self.pending.iter().any(|copy| copy.barrier == Some(barrier))
    }
}

fn offset_of(chunk: &Chunk) -> usize {
    chunk.shared - RESERVED_SHARED_BYTES as usize
}

impl Executor<'_, '_> {
    pub fn start_bulk_copies(
        &mut self,
        instruction: &Instruction,
        copy: BulkCopy,
        pc: u32,
        enabled: u32,
    ) -> LaneResult {
        for lane in lanes(enabled, 0) {
            let ((chunks, map), thread) = (self.chunks(instruction, copy, lane)?, self.thread(lane));
            let locate = |address| {
                let base = self.operand(instruction, 2 + copy.rank.unwrap_or(1))[lane];
                self.initialised_mbarrier(lane, base, address)
            };
            let barrier = copy.barrier.map(locate).transpose()?;
            for chunk in &chunks {
                self.shared_offset(lane, chunk.shared as u64, SHARED, CHUNK_BYTES)?;
                let hazards = &mut self.block.hazards;
                match barrier {
                    Some(_) => hazards.start_fill(offset_of(chunk)),
                    None => hazards.start_read(offset_of(chunk)),
                }
                .map_err(|problem| (lane, problem))?;
            }
            if self.warp.trace.is_some() {
                self.trace_bulk_copy(lane, &chunks, barrier)?;
            }

            let group = self.block.bulk.groups.get(&thread).copied().unwrap_or(0);
            let mut copy =
                PendingCopy { thread, pc, group, barrier, map, chunks, holds_shared: true, data: None };
            let (is_early, shared) = (self.env.random.bool(), &mut self.block.shared);
            if barrier.is_some() {
                copy.chunks.iter().for_each(|chunk| shared[offset_of(chunk)..][..CHUNK_BYTES].fill(POISON));
                copy.data = is_early.then(|| self.read_global(lane, &copy.chunks)).transpose()?;
            } else {
                copy.data =
                    Some(copy.chunks.iter().map(|chunk| first(&shared[offset_of(chunk)..])).collect());
                self.block.released_to = Scope::Block;
                if is_early {
                    self.write_global(lane, &mut copy)?;
                }
            }
            self.block.bulk.pending.push(copy);
        }
        Ok(())
    }

    fn trace_bulk_copy(&mut self, lane: usize, chunks: &[Chunk], barrier: Option<usize>) -> LaneResult {
        let mut landed = self.warp.depth(1 << lane);
        for &Chunk { global, live_bytes, .. } in chunks.iter().filter(|chunk| chunk.live_bytes > 0) {
            let at = self.global_location(lane, global, live_bytes, CHUNK_BYTES)?;
            match barrier {
                Some(_) => landed.join(self.trace_bulk_load(lane, at, live_bytes)),
                None => self.trace_bulk_store(lane, at, live_bytes),
            }
        }
        barrier.map_or(Ok(()), |at| self.delay_phase(lane, at, landed))
    }

    /// The chunks that a lane copies, and its tensor map if that is in global memory.
    fn chunks(
        &self,
        instruction: &Instruction,
        copy: BulkCopy,
        lane: usize,
    ) -> LaneResult<(Vec<Chunk>, Option<MapInUse>)> {
        let operand = |index| self.operand(instruction, index)[lane];
        let start = |bytes, alignment| match self.place(lane, operand(0), copy.shared, bytes, alignment)? {
            Place::Shared(offset) => Ok(offset + RESERVED_SHARED_BYTES as usize),
            _ => Err((lane, "the address is not in shared memory".to_owned())),
        };
        let Some(rank) = copy.rank else {
            let bytes = operand(2) as u32 as usize;
            if !bytes.is_multiple_of(CHUNK_BYTES) {
                return Err((lane, format!("its size, {bytes}, is not a multiple of 16")));
            }
            let (shared, global) = (start(bytes, CHUNK_BYTES)?, operand(1).wrapping_add(copy.global.offset));
            let chunk = |at| Chunk {
                shared: shared + at,
                global: global.wrapping_add(at as u64),
                live_bytes: CHUNK_BYTES,
            };
            return self
                .check_global(lane, (0..bytes).step_by(CHUNK_BYTES).map(chunk).collect())
                .map(|it| (it, None));
        };
        let corner: Vec<_> = (2..2 + rank).map(|index| i64::from(operand(index) as i32)).collect();
        if copy.barrier.is_none() && corner.iter().any(|&coordinate| coordinate < 0) {
            return Err((lane, format!("a store cannot start at {corner:?}")));
        }
        let (map, in_use) = self.use_map(lane, operand(1), copy.global)?;
        let chunks = map.chunks(&corner, start(0, BOX_ALIGNMENT)?, self.block.shared.len());
        Ok((self.check_global(lane, chunks.map_err(|problem| (lane, problem))?)?, in_use))
    }

    /// Checks the addresses in global memory now, so that a fault names the copy and not the wait for it.
    fn check_global(&self, lane: usize, chunks: Vec<Chunk>) -> LaneResult<Vec<Chunk>> {
        for chunk in chunks.iter().filter(|chunk| chunk.live_bytes > 0) {
            self.global_location(lane, chunk.global, chunk.live_bytes, CHUNK_BYTES)?;
        }
        Ok(chunks)
    }

    fn read_global(&mut self, lane: usize, chunks: &[Chunk]) -> LaneResult<Vec<[u8; CHUNK_BYTES]>> {
        let read = |&Chunk { global, live_bytes, .. }: &Chunk| {
            let mut data = [0; CHUNK_BYTES];
            if live_bytes > 0 {
                let at = self.global_location(lane, global, live_bytes, CHUNK_BYTES)?;
                self.count_transfer(at, false, live_bytes);
                self.block.view.load_async(at, &mut data[..live_bytes]);
            }
            Ok(data)
        };
        chunks.iter().map(read).collect()
    }

    /// Writes a store's data, unless that has been done.
    fn write_global(&mut self, lane: usize, copy: &mut PendingCopy) -> LaneResult {
        let chunks = copy.chunks.iter().zip(copy.data.take().unwrap_or_default());
        for (&Chunk { global, live_bytes, .. }, data) in chunks.filter(|(chunk, _)| chunk.live_bytes > 0) {
            let at = self.global_location(lane, global, live_bytes, CHUNK_BYTES)?;
            self.count_transfer(at, true, live_bytes);
            self.block.view.store_async(at, &data[..live_bytes]);
            self.block.has_progressed = true;
        }
        Ok(())
    }

    /// Lands one of the loads that report to `barrier`, chosen at random, and returns its bytes.
    pub fn land_bulk_load(&mut self, lane: usize, barrier: usize) -> LaneResult<Option<usize>> {
        let pending = &mut self.block.bulk.pending;
        let loads: Vec<_> =
            (0..pending.len()).filter(|&index| pending[index].barrier == Some(barrier)).collect();
        let Some(index) = self.env.random.choice(loads) else { return Ok(None) };
        let PendingCopy { map, chunks, data, .. } = pending.remove(index);
        self.end_map_use(lane, map)?;
        for (chunk, data) in chunks.iter().zip(data.map_or_else(|| self.read_global(lane, &chunks), Ok)?) {
            self.block.shared[offset_of(chunk)..][..CHUNK_BYTES].copy_from_slice(&data);
            self.block.hazards.end_fill(offset_of(chunk));
        }
        Ok(Some(chunks.len() * CHUNK_BYTES))
    }

    pub fn commit_bulk_copies(&mut self, enabled: u32) {
        for lane in lanes(enabled, 0) {
            *self.block.bulk.groups.entry(self.thread(lane)).or_default() += 1;
        }
    }

    /// Waits for each thread's groups except the `latest` ones. With `only_reads`, a store has read its source but need
    /// not have written its destination. A load has only read its tensor map.
    pub fn await_bulk_copies(&mut self, latest: usize, only_reads: bool, enabled: u32) -> LaneResult {
        for lane in lanes(enabled, 0) {
            let (thread, BulkCopies { pending, groups }) = (self.thread(lane), &mut self.block.bulk);
            let is_due = |copy: &mut PendingCopy| {
                copy.thread == thread && groups.get(&thread).is_some_and(|count| count - copy.group > latest)
            };
            for mut copy in pending.extract_if(.., is_due).collect::<Vec<_>>() {
                self.end_map_use(lane, copy.map.take())?;
                let is_store = copy.barrier.is_none();
                if is_store && std::mem::take(&mut copy.holds_shared) {
                    copy.chunks.iter().for_each(|chunk| self.block.hazards.end_read(offset_of(chunk)));
                }
                if is_store && !only_reads {
                    self.write_global(lane, &mut copy)?;
                } else {
                    self.block.bulk.pending.push(copy);
                }
            }
        }
        Ok(())
    }

    /// Completes the stores of a block that has ended.
    pub fn finish_bulk_stores(&mut self) -> LaneResult {
        std::mem::take(&mut self.block.bulk.pending)
            .iter_mut()
            .try_for_each(|copy| self.write_global(0, copy))
    }
}

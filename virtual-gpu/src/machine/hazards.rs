//! Finds conflicts between asynchronous operations and other accesses to shared memory. Such an operation holds its
//! memory from its start until something has waited for it.
//!
//! `wgmma` and bulk copies also go through the *async proxy*. They may not start on a chunk that has had an ordinary
//! write, which includes a `cp.async`, since the block's latest `fence.proxy.async`. A fence by any thread counts. But
//! threads run in a random order, so a fence that nothing orders after the write soon comes too early.

use crate::tensor_map::CHUNK_BYTES;

/// The state of each chunk of a block's shared memory. It is empty if the kernel has no asynchronous operation.
pub struct Hazards {
    chunks: Vec<ChunkState>,
    /// The number of proxy fences so far, plus one.
    epoch: u32,
}

#[derive(Clone, Copy, Default)]
struct ChunkState {
    /// The epoch of the latest ordinary write, or 0.
    written_in: u32,
    /// The asynchronous reads in flight.
    readers: u32,
    /// Whether a bulk copy into the chunk is in flight.
    is_filling: bool,
    /// A bit for each byte that a `cp.async` in flight will write.
    copying: u16,
}

impl ChunkState {
    fn check_not_filling(self) -> Result<(), &'static str> {
        if self.is_filling {
            Err("is the destination of a bulk copy that nothing has waited for")
        } else {
            Ok(())
        }
    }

    fn check_idle(self) -> Result<(), &'static str> {
        self.check_not_filling()?;
        if self.readers > 0 { Err("is still being read by a `wgmma` or a bulk copy") } else { Ok(()) }
    }

    fn check_not_copying(self, bytes: u16) -> Result<(), &'static str> {
        match self.copying & bytes {
            0 => Ok(()),
            _ => Err("is the destination of a `cp.async` that nothing has waited for"),
        }
    }

    fn check_fenced(self, epoch: u32) -> Result<(), &'static str> {
        self.check_not_copying(u16::MAX)?;
        match self.written_in == epoch {
            true => Err("has had a store or a `cp.async` with no `fence.proxy.async` after it"),
            false => Ok(()),
        }
    }
}

/// The bits of a chunk's bytes for an aligned access.
#[inline]
fn byte_mask(offset: usize, bytes: usize) -> u16 {
    u16::MAX >> CHUNK_BYTES.saturating_sub(bytes) << (offset % CHUNK_BYTES)
}

#[cold]
fn describe(offset: usize, problem: &str) -> String {
    format!("shared memory at offset {offset} {problem}")
}

impl Hazards {
    pub fn new(tracked_bytes: usize) -> Self {
        Self { chunks: vec![ChunkState::default(); tracked_bytes.div_ceil(CHUNK_BYTES)], epoch: 1 }
    }

    pub fn fence(&mut self) {
        self.epoch += 1;
    }

    /// Records an ordinary write.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: usize) -> Result<(), String> {
        let range = offset / CHUNK_BYTES..(offset + bytes).div_ceil(CHUNK_BYTES);
        for chunk in self.chunks.get_mut(range).into_iter().flatten() {
            chunk
                .check_idle()
                .and(chunk.check_not_copying(byte_mask(offset, bytes)))
                .map_err(|problem| describe(offset, problem))?;
            chunk.written_in = self.epoch;
        }
        Ok(())
    }

    pub fn start_copy(&mut self, offset: usize, bytes: usize) -> Result<(), String> {
        self.write(offset, bytes)?;
        self.chunks[offset / CHUNK_BYTES].copying |= byte_mask(offset, bytes);
        Ok(())
    }

    /// Ends a `cp.async`, which counts as an ordinary write at this moment.
    pub fn end_copy(&mut self, offset: usize, bytes: usize) {
        let chunk = &mut self.chunks[offset / CHUNK_BYTES];
        chunk.copying &= !byte_mask(offset, bytes);
        chunk.written_in = self.epoch;
    }

    /// Starts an asynchronous read of the chunk at `offset`.
    pub fn start_read(&mut self, offset: usize) -> Result<(), String> {
        let chunk = &mut self.chunks[offset / CHUNK_BYTES];
        chunk.check_not_filling().and(chunk.check_fenced(self.epoch)).map_err(|it| describe(offset, it))?;
        chunk.readers += 1;
        Ok(())
    }

    pub fn end_read(&mut self, offset: usize) {
        self.chunks[offset / CHUNK_BYTES].readers -= 1;
    }

    /// Starts a bulk copy into the chunk at `offset`.
    pub fn start_fill(&mut self, offset: usize) -> Result<(), String> {
        let chunk = &mut self.chunks[offset / CHUNK_BYTES];
        chunk.check_idle().and(chunk.check_fenced(self.epoch)).map_err(|it| describe(offset, it))?;
        chunk.is_filling = true;
        Ok(())
    }

    pub fn end_fill(&mut self, offset: usize) {
        self.chunks[offset / CHUNK_BYTES].is_filling = false;
    }
}

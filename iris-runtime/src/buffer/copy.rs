//! Copies between a buffer and the host. Each follows what is queued on the default stream, and waits.
//!
//! A peer may write the buffer meanwhile: the values are then unspecified, and nothing worse happens.

use std::slice;

use iris_ir::ir::Scalar;

use super::{Buffer, Shape};
use crate::Result;
use crate::undo::Use;
use iris_lang::lang::Element;
use iris_observe::log::entry;

/// How much of a buffer the host computes at a time. It stays in the second-level cache.
const CHUNK_BYTES: usize = 256 << 10;

impl<T: Element> Buffer<T> {
    /// This rank's elements, row by row, once the default stream has finished.
    ///
    /// What a peer writes is certain to be there only after a barrier or a signal.
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.len()];
        self.copy_to_slice(&mut values)?;
        Ok(values)
    }

    /// As [`to_vec`](Self::to_vec), into a slice of the same length.
    #[entry(module = Transfer, skip(values), fields(buffer = self))]
    pub fn copy_to_slice(&self, values: &mut [T]) -> Result<()> {
        self.require_len(Shape::Vector(values.len()))?;
        if T::SCALAR == Scalar::Bool {
            // A kernel or a peer may have stored any byte.
            let mut bytes = vec![0; values.len()];
            self.read_bytes(&mut bytes)?;
            values.iter_mut().zip(bytes).for_each(|(value, byte)| *value = T::from_raw(byte.into()));
            return Ok(());
        }
        // SAFETY: every other element type is a number, which has no padding and for which any bits are valid.
        self.read_bytes(unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) })
    }

    /// Overwrites this rank's elements, row by row, once the default stream has finished.
    ///
    /// It is not collective: a barrier must come between it and a peer's use of the buffer.
    #[entry(module = Transfer, skip(values), fields(buffer = self))]
    pub fn copy_from_slice(&self, values: &[T]) -> Result<()> {
        self.require_len(Shape::Vector(values.len()))?;
        self.announce(Use::Local)?;
        let stream = &self.block.heap.stream;
        if self.is_empty() {
            return stream.synchronize();
        }
        for (address, run) in self.run_addresses().zip(as_bytes(values).chunks(self.run_bytes())) {
            // SAFETY: the run is inside the block, which is committed.
            unsafe { stream.write(address, run) }?;
        }
        Ok(())
    }

    #[track_caller]
    fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        let stream = &self.block.heap.stream;
        if self.is_empty() {
            return stream.synchronize();
        }
        for (address, run) in self.run_addresses().zip(bytes.chunks_mut(self.run_bytes())) {
            // SAFETY: the run is inside the block, which is committed.
            unsafe { stream.read(address, run) }?;
        }
        Ok(())
    }

    /// The length of each unbroken run of elements: the whole buffer, or one row.
    fn run_bytes(&self) -> usize {
        size_of::<T>() * if self.is_contiguous() { self.len() } else { self.shape.cols() }
    }

    fn run_addresses(&self) -> impl Iterator<Item = u64> {
        let runs = if self.is_contiguous() { 1 } else { self.shape.rows() };
        (0..runs).map(|row| self.address + (row * self.stride * size_of::<T>()) as u64)
    }

    /// Fills a contiguous buffer a chunk at a time. `prepare` gets the index of the chunk's first element, and the
    /// chunk as it left it the time before.
    #[track_caller]
    pub(super) fn write_chunks(&self, prepare: &mut dyn FnMut(usize, &mut [T])) -> Result<()> {
        let chunk_len = CHUNK_BYTES / size_of::<T>();
        let mut chunk = vec![T::default(); chunk_len.min(self.len())];
        for start in (0..self.len()).step_by(chunk_len) {
            chunk.truncate(self.len() - start);
            prepare(start, &mut chunk);
            let address = self.address + (start * size_of::<T>()) as u64;
            // SAFETY: the chunk ends at or before the buffer's last element.
            unsafe { self.block.heap.stream.write(address, as_bytes(&chunk)) }?;
        }
        Ok(())
    }
}

fn as_bytes<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: no element type has padding.
    unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

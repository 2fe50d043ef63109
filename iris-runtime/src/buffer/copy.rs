//! Copies between a buffer and the host. Each follows what is queued on the default stream, and waits.
//!
//! A peer may write the buffer meanwhile: the values are then unspecified, and nothing worse happens.

use std::ops::Range;
use std::slice;

use super::{Buffer, Shape};
use crate::Result;
use crate::undo::Use;
use iris_lang::lang::{DType, Element};
use iris_macros::entry;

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
        if T::DTYPE == DType::Bool {
            // A kernel or a peer may have stored any byte, and only 0 and 1 are valid in a `bool`.
            let mut bytes = vec![0; values.len()];
            self.bytes().read(&mut bytes)?;
            values.iter_mut().zip(bytes).for_each(|(value, byte)| *value = (byte != 0).cast());
            return Ok(());
        }
        // SAFETY: every other element type is a number, which has no padding and for which any bits are valid.
        self.bytes()
            .read(unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) })
    }

    /// Overwrites this rank's elements, row by row, once the default stream has finished.
    ///
    /// It is not collective: a barrier must come between it and a peer's use of the buffer.
    #[entry(module = Transfer, skip(values), fields(buffer = self))]
    pub fn copy_from_slice(&self, values: &[T]) -> Result<()> {
        self.require_len(Shape::Vector(values.len()))?;
        self.save_for_undo(Use::Local)?;
        self.bytes().write(as_bytes(values))
    }

    /// Fills a contiguous buffer, one chunk at a time. `prepare` gets the index of the chunk's first element, and the
    /// chunk, which still has the previous chunk's values.
    #[track_caller]
    pub(super) fn write_chunks(&self, prepare: &mut dyn FnMut(usize, &mut [T])) -> Result<()> {
        let chunk_len = CHUNK_BYTES / size_of::<T>();
        let mut chunk = vec![T::default(); chunk_len.min(self.len())];
        for start in (0..self.len()).step_by(chunk_len) {
            chunk.truncate(self.len() - start);
            prepare(start, &mut chunk);
            let bytes = as_bytes(&chunk);
            self.part::<u8>(start, Shape::Vector(bytes.len()), bytes.len()).write(bytes)?;
        }
        Ok(())
    }

    /// The same memory as bytes. The copies work on that, so that they are compiled once and not for each type.
    pub(super) fn bytes(&self) -> Buffer<u8> {
        let (rows, cols) = if self.is_contiguous() { (1, self.len()) } else { (self.rows(), self.cols()) };
        let stride = if self.is_contiguous() { cols } else { self.stride };
        self.part(0, Shape::Matrix(rows, cols * size_of::<T>()), stride * size_of::<T>())
    }
}

impl Buffer<u8> {
    #[track_caller]
    fn read(self, to: &mut [u8]) -> Result<()> {
        for row in 0..self.rows() {
            let (address, bytes) = self.row_in_copy(row);
            // SAFETY: the row is inside the block, which is committed.
            unsafe { self.block.heap.stream.read(address, &mut to[bytes]) }?;
        }
        Ok(())
    }

    #[track_caller]
    fn write(self, from: &[u8]) -> Result<()> {
        for row in 0..self.rows() {
            let (address, bytes) = self.row_in_copy(row);
            // SAFETY: the row is inside the block, which is committed.
            unsafe { self.block.heap.stream.write(address, &from[bytes]) }?;
        }
        Ok(())
    }

    /// The address of a row, and its place in the host's copy, which has no gaps.
    fn row_in_copy(&self, row: usize) -> (u64, Range<usize>) {
        (self.address + (row * self.stride) as u64, row * self.cols()..(row + 1) * self.cols())
    }
}

fn as_bytes<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: no element type has padding.
    unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

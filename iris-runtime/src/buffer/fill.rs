//! The ways to fill a buffer. Each returns when it is filled.

use super::Buffer;
use crate::stream::Queue;
use crate::undo::Use;
use crate::{DeviceKind, Result, iris_kernel};
use iris_lang::lang::{Element, Number, View, iota, program_id, store};
use iris_observe::log::entry;

const BLOCK: usize = 4096;

/// Below this, a copy from the host takes less time than compiling and loading a kernel ever would.
const MIN_KERNEL_BYTES: usize = 1 << 20;

#[iris_kernel]
fn fill_value<T: Element>(out: View<T>, value: T) {
    store(out.tile::<BLOCK>(program_id() * BLOCK), value);
}

#[iris_kernel]
fn fill_indices<T: Number>(out: View<T>) {
    let start = program_id() * BLOCK;
    store(out.tile::<BLOCK>(start), (iota::<u64, BLOCK>() + start as u64).cast::<T>());
}

impl<T: Element> Buffer<T> {
    /// Sets this rank's elements to `value`, once the default stream has finished.
    ///
    /// It is not collective: a barrier must come between it and a peer's use of the buffer.
    #[entry(module = Transfer, fields(buffer = self))]
    pub fn fill(&self, value: T) -> Result<()> {
        self.save_for_undo(Use::Local)?;
        if self.is_contiguous() {
            return self.set_all(value);
        }
        for row in 0..self.rows() {
            self.row(row)?.set_all(value)?;
        }
        Ok(())
    }

    pub(super) fn clear(&self) -> Result<()> {
        let stream = &self.block.heap.stream;
        // SAFETY: the range is the buffer, which outlives the wait below.
        unsafe { stream.zero(self.address, self.len() * size_of::<T>()) }?;
        stream.synchronize()
    }

    #[track_caller]
    pub(super) fn set_all(&self, value: T) -> Result<()> {
        if self.is_filled_by(fill_value::kernel::<T>)? {
            let stream = &self.block.heap.stream;
            fill_value::launch::<T>(stream, self.len().div_ceil(BLOCK), self, value)?;
            return stream.synchronize();
        }
        self.write_chunks(&mut |start, chunk| {
            if start == 0 {
                chunk.fill(value);
            }
        })
    }

    pub(super) fn set_indices(&self) -> Result<()>
    where
        T: Number,
    {
        if self.is_filled_by(fill_indices::kernel::<T>)? {
            let stream = &self.block.heap.stream;
            fill_indices::launch::<T>(stream, self.len().div_ceil(BLOCK), self)?;
            return stream.synchronize();
        }
        self.set_each(|index| (index as u64).cast())
    }

    pub(super) fn set_each(&self, mut value: impl FnMut(usize) -> T) -> Result<()> {
        self.write_chunks(&mut |start, chunk| {
            (start..).zip(chunk).for_each(|(index, slot)| *slot = value(index))
        })
    }

    /// Whether to fill it with `kernel`. On a GPU that saves a copy over the bus, and `simt` imitates a GPU. On the other
    /// devices the host writes the memory itself, which needs no compiler.
    fn is_filled_by(&self, kernel: fn() -> Result<&'static crate::instances::Kernel>) -> Result<bool> {
        let stream = &self.block.heap.stream;
        let has_kernels = stream.device().is_gpu() || matches!(stream.device(), DeviceKind::Simt(_));
        if has_kernels {
            stream.include_kernels(|kernels| kernel().map(|kernel| kernels.push(kernel)))?;
        }
        Ok(has_kernels && self.len() * size_of::<T>() >= MIN_KERNEL_BYTES)
    }
}

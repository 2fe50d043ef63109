//! The ways to fill a buffer. Each returns when the buffer is filled.
//!
//! The functions that launch a kernel are not generic, so a user's crate does not compile these kernels again.

use half::{bf16, f16};
use iris_ir::ir::Scalar;
use iris_lang::lang::{Element, Matrix, Number, View, iota, program_id, store};
use iris_macros::entry;
use iris_macros::iris_kernel;

use super::Buffer;
use crate::error::Result;
use crate::instances::Kernel;
use crate::stream::{Queue, Stream};
use crate::undo::Use;

const BLOCK: usize = 4096;

/// A smaller buffer is filled by a copy from the host, which takes less time than compiling and loading a kernel.
const MIN_KERNEL_BYTES: usize = 1 << 20;

/// The side of the square tiles with which a block of a matrix is filled.
const SIDE: usize = 32;

/// A block of fewer rows is filled one row at a time. Each row is a copy or a launch, and a wait.
const MIN_KERNEL_ROWS: usize = 16;

#[iris_kernel]
fn fill_block<T: Element>(out: Matrix<T>, across: usize, value: T) {
    store(out.tile::<SIDE, SIDE>(program_id() / across * SIDE, program_id() % across * SIDE), value);
}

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
        self.set_all(value)
    }

    pub(super) fn clear(&self) -> Result<()> {
        // SAFETY: the range is the buffer, which outlives the wait below.
        unsafe { self.stream().zero(self.address, self.len() * size_of::<T>()) }?;
        self.stream().synchronize()
    }

    #[track_caller]
    pub(super) fn set_all(&self, value: T) -> Result<()> {
        self.bytes().repeat_bits(value.to_raw(), size_of::<T>())
    }

    pub(super) fn set_each(&self, mut value: impl FnMut(usize) -> T) -> Result<()> {
        self.write_chunks(&mut |start, chunk| {
            (start..).zip(chunk).for_each(|(index, slot)| *slot = value(index))
        })
    }

    /// Whether a large buffer is filled with `kernel`. On a GPU that saves a copy over the bus, and `simt` imitates a GPU. On
    /// the other devices the host writes the memory itself, which needs no compiler.
    fn can_be_filled_by(&self, kernel: fn() -> Result<&'static Kernel>) -> Result<bool> {
        let device = self.stream().device();
        let has_kernels = device.is_gpu() || device.is_simt();
        if has_kernels {
            self.stream().include_kernels(|kernels| kernel().map(|kernel| kernels.push(kernel)))?;
        }
        Ok(has_kernels)
    }

    /// Whether to fill this contiguous buffer with `kernel`.
    fn is_filled_by(&self, kernel: fn() -> Result<&'static Kernel>) -> Result<bool> {
        Ok(self.can_be_filled_by(kernel)? && self.len() * size_of::<T>() >= MIN_KERNEL_BYTES)
    }

    fn stream(&self) -> &Stream {
        &self.block.heap.stream
    }
}

impl Buffer<u8> {
    /// Fills each row with the low `size` bytes of `bits`.
    #[track_caller]
    fn repeat_bits(&self, bits: u128, size: usize) -> Result<()> {
        match size {
            1 => self.repeat_in_rows(bits as u8),
            2 => self.repeat_in_rows(bits as u16),
            4 => self.repeat_in_rows(bits as u32),
            8 => self.repeat_in_rows(bits as u64),
            _ => self.repeat_in_rows(bits),
        }
    }

    #[track_caller]
    fn repeat_in_rows<T: Element>(&self, value: T) -> Result<()> {
        if !self.is_contiguous()
            && self.can_be_filled_by(fill_block::kernel::<T>)?
            && self.rows() >= MIN_KERNEL_ROWS
        {
            let block = self.reinterpret::<T>().expect("these are the bytes of elements of that size");
            let [down, across] = [block.rows(), block.cols()].map(|count| count.div_ceil(SIDE));
            self.stream().include_kernels(|kernels| fill_value::kernel::<T>().map(|it| kernels.push(it)))?;
            fill_block::launch::<T>(self.stream(), down * across, &block, across, value)?;
            return self.stream().synchronize();
        }
        for row in 0..self.rows() {
            self.row(row)?.repeat(value)?;
        }
        Ok(())
    }

    #[track_caller]
    fn repeat<T: Element>(&self, value: T) -> Result<()> {
        let buffer = self.as_elements::<T>();
        if buffer.is_filled_by(fill_value::kernel::<T>)? {
            fill_value::launch::<T>(self.stream(), buffer.len().div_ceil(BLOCK), &buffer, value)?;
            return self.stream().synchronize();
        }
        // Each chunk keeps the values of the one before it.
        buffer.write_chunks(&mut |start, chunk| {
            if start == 0 {
                chunk.fill(value);
            }
        })
    }

    /// Fills a contiguous buffer with the numbers 0, 1, 2 and so on, of type `scalar`.
    pub(super) fn set_indices(&self, scalar: Scalar) -> Result<()> {
        // An integer wraps, so its sign makes no difference to the bits.
        match scalar {
            Scalar::F16 => self.count::<f16>(),
            Scalar::BF16 => self.count::<bf16>(),
            Scalar::F32 => self.count::<f32>(),
            Scalar::F64 => self.count::<f64>(),
            Scalar::I8 | Scalar::U8 => self.count::<u8>(),
            Scalar::I16 | Scalar::U16 => self.count::<u16>(),
            Scalar::I32 | Scalar::U32 => self.count::<u32>(),
            Scalar::I64 | Scalar::U64 => self.count::<u64>(),
            Scalar::I128 | Scalar::U128 => self.count::<u128>(),
            Scalar::Bool | Scalar::Ptr => unreachable!("`arange` takes only numbers"),
        }
    }

    fn count<T: Number>(&self) -> Result<()> {
        let buffer = self.as_elements::<T>();
        if buffer.is_filled_by(fill_indices::kernel::<T>)? {
            fill_indices::launch::<T>(self.stream(), buffer.len().div_ceil(BLOCK), &buffer)?;
            return self.stream().synchronize();
        }
        buffer.set_each(|index| (index as u64).cast())
    }

    /// The contiguous bytes of a buffer whose elements have the size of `T`, as a vector of `T`.
    fn as_elements<T: Element>(&self) -> Buffer<T> {
        let len = self.len() / size_of::<T>();
        self.part(0, len.into(), len)
    }
}

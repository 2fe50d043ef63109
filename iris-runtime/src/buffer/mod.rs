//! Typed, shaped memory in the symmetric heap, as the host sees it.

mod argument;
mod construct;
mod copy;
mod cudarc;
mod fill;
mod foreign;
mod random;
mod signals;
mod span;

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

pub use foreign::ForeignBuffer;
pub use signals::{KernelBarrier, SignalBuffer};
pub use span::{AsSpan, Span};

use crate::error::{BufferError, Result};
use crate::heap::Block;
use crate::shape::Shape;
use crate::undo::{self, Use};
use iris_lang::lang::{Element, Rank};
use iris_observe::log::{History, Origin, Source};

/// Elements in the symmetric heap: every rank has a buffer like it at the same offset.
///
/// A kernel takes `&buffer` for a `View`, a `Symmetric`, a `Matrix` or a `SymmetricMatrix`. A sub-view is another
/// `Buffer` over the same memory, which lives until the last of them is dropped. Dropping is local and never waits:
/// the memory is used again once every rank has dropped it and finished the kernels that it had queued by then.
pub struct Buffer<T> {
    block: Arc<Block>,
    /// The `Stream::owner` of the rank.
    owner: u64,
    /// Every element lies within `block`.
    address: u64,
    shape: Shape,
    /// The elements from one row to the next. It equals the columns if there is no gap between elements.
    stride: usize,
    /// See [`into_scratch`](Self::into_scratch).
    is_scratch: bool,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// `block` must be large enough for `shape`.
    fn new(block: Arc<Block>, shape: Shape) -> Self {
        let (owner, address) = (block.heap.stream.owner(), block.address());
        Self { block, owner, address, shape, stride: shape.cols(), is_scratch: false, element: PhantomData }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.rows() * self.shape.cols()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its extent.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The number of rows. A vector has one.
    pub fn rows(&self) -> usize {
        self.shape.rows()
    }

    /// The number of elements in a row.
    pub fn cols(&self) -> usize {
        self.shape.cols()
    }

    /// The number of elements from the start of one row to the start of the next.
    pub fn row_stride(&self) -> usize {
        self.stride
    }

    /// Whether its rows follow each other with no gap, so that it can be a `View`.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.stride == self.shape.cols()
    }

    /// The bytes from the start of the heap to its first element.
    pub fn heap_offset(&self) -> u64 {
        self.address - self.block.heap.base
    }

    /// The device's address of its first element, for other libraries.
    ///
    /// The host can use it only on the host devices. Peers may write there at any time.
    pub fn as_ptr(&self) -> *mut T {
        // This call cannot fail. A failure of the device comes back from the next call that waits.
        let _ = self.save_for_undo(Use::Local);
        self.expose(self.address)
    }

    /// The address at which this rank's device reaches the first element of `rank`'s copy, for other libraries.
    pub fn as_ptr_on(&self, rank: Rank) -> Result<*mut T> {
        let address = self.block.heap.base_on(rank.index())? + self.heap_offset();
        self.save_for_undo(Use::Symmetric)?;
        Ok(self.expose(address))
    }

    fn expose(&self, address: u64) -> *mut T {
        if let Some(observer) = self.block.heap.observer() {
            observer.expose(address);
        }
        std::ptr::with_exposed_provenance_mut(address as usize)
    }

    /// Marks it as a library's own state, such as a counter that must keep its value from one call to the next. The
    /// autotuner does not restore such a buffer after a trial.
    pub fn into_scratch(self) -> Self {
        Self { is_scratch: true, ..self }
    }

    /// Lets the autotuner save the elements, and the gaps between their rows, before a candidate writes them.
    #[inline]
    fn save_for_undo(&self, usage: Use) -> Result<()> {
        if undo::is_recording() { self.save_for_recording(usage) } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn save_for_recording(&self, usage: Use) -> Result<()> {
        if self.is_scratch || self.is_empty() {
            return Ok(());
        }
        let bytes = ((self.rows() - 1) * self.stride + self.cols()) * size_of::<T>();
        undo::save(self.owner, self.address..self.address + bytes as u64, usage)
    }

    /// A range of its elements, counted row by row, as a vector. The buffer must be contiguous.
    pub fn slice(&self, elements: impl RangeBounds<usize>) -> Result<Self> {
        self.require_contiguous()?;
        let (start, len) = self.resolve("elements", elements, self.len())?;
        Ok(self.part(start, Shape::Vector(len), len))
    }

    /// One row, as a vector.
    pub fn row(&self, row: usize) -> Result<Self> {
        let (row, _) = self.resolve("rows", row..=row, self.shape.rows())?;
        Ok(self.part(row * self.stride, Shape::Vector(self.shape.cols()), self.shape.cols()))
    }

    /// A range of rows, as a matrix.
    pub fn slice_rows(&self, rows: impl RangeBounds<usize>) -> Result<Self> {
        self.block(rows, ..)
    }

    /// A rectangle, as a matrix with this one's row stride.
    pub fn block(&self, rows: impl RangeBounds<usize>, cols: impl RangeBounds<usize>) -> Result<Self> {
        let (row, rows) = self.resolve("rows", rows, self.shape.rows())?;
        let (col, cols) = self.resolve("columns", cols, self.shape.cols())?;
        let shape = Shape::Matrix(rows, cols);
        Ok(match (rows, cols) {
            (0, _) | (_, 0) => self.part(0, shape, cols),
            (1, _) => self.part(row * self.stride + col, shape, cols),
            _ => self.part(row * self.stride + col, shape, self.stride),
        })
    }

    /// The same elements in another shape. The buffer must be contiguous.
    pub fn reshape(&self, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        self.require_contiguous()?;
        self.require_len(shape)?;
        Ok(self.part(0, shape, shape.cols()))
    }

    /// The same bytes as elements of another type, if each row is aligned for that type and makes a whole number of them.
    pub fn reinterpret<U: Element>(&self) -> Option<Buffer<U>> {
        let [cols, stride] = [self.cols(), self.stride].map(|count| count * size_of::<T>());
        let fits = (self.address as usize | cols | stride).is_multiple_of(size_of::<U>());
        let shape = match self.shape {
            Shape::Vector(_) => Shape::Vector(cols / size_of::<U>()),
            Shape::Matrix(rows, _) => Shape::Matrix(rows, cols / size_of::<U>()),
        };
        fits.then(|| self.part(0, shape, stride / size_of::<U>()))
    }

    /// The sub-view that starts `skip` elements in, as elements of `U`. The caller has checked that it fits.
    fn part<U>(&self, skip: usize, shape: Shape, stride: usize) -> Buffer<U> {
        let Self { owner, is_scratch, .. } = *self;
        let address = self.address + (skip * size_of::<T>()) as u64;
        Buffer { block: self.block.clone(), owner, address, shape, stride, is_scratch, element: PhantomData }
    }

    /// The start and the length of `range`, if it lies within `0..extent`.
    fn resolve(
        &self,
        axis: &'static str,
        range: impl RangeBounds<usize>,
        extent: usize,
    ) -> Result<(usize, usize)> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => extent as u128,
        };
        if start > end || end > extent as u128 {
            return Err(BufferError::OutOfRange { axis, start, end, shape: self.shape }.into());
        }
        Ok((start as usize, (end - start) as usize))
    }

    #[inline]
    fn require_contiguous(&self) -> Result<()> {
        if self.is_contiguous() { Ok(()) } else { Err(self.not_contiguous()) }
    }

    #[cold]
    fn not_contiguous(&self) -> crate::Error {
        BufferError::NotContiguous { shape: self.shape, stride: self.stride }.into()
    }

    fn require_len(&self, other: Shape) -> Result<()> {
        if other.checked_len() != Some(self.len()) {
            return Err(BufferError::Length { shape: self.shape, other }.into());
        }
        Ok(())
    }
}

/// `Buffer<f32>[4, 16] at heap+0x100`, with the row stride if there are gaps. It reads no element.
impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stride = (!self.is_contiguous()).then_some(self.stride);
        describe(f, element_name::<T>(), self.shape, stride, self.heap_offset())
    }
}

fn describe(
    f: &mut fmt::Formatter<'_>,
    element: &str,
    shape: Shape,
    stride: Option<usize>,
    offset: u64,
) -> fmt::Result {
    write!(f, "Buffer<{element}>{shape:?}")?;
    stride.map_or(Ok(()), |stride| write!(f, " stride {stride}"))?;
    write!(f, " at heap+{offset:#x}")
}

impl<T> Source for Buffer<T> {
    fn origin(&self) -> Origin {
        self.block.heap.origin()
    }

    #[inline]
    fn history(&self) -> Option<&History> {
        self.block.heap.stream.history()
    }
}

/// The type's name with no path: `bf16`.
fn element_name<T: Element>() -> &'static str {
    #[inline(never)]
    fn last_segment(path: &str) -> &str {
        path.rsplit_once("::").map_or(path, |(_, name)| name)
    }
    last_segment(type_name::<T>())
}

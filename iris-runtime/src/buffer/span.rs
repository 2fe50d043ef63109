//! Consecutive elements on the device, wherever they were allocated, for operations that take either kind.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use super::argument::require_owner;
use super::{Buffer, ForeignBuffer, Shape, element_name};
use crate::stream::{Argument, Binding, Queue};
use crate::undo::{self, Use};
use crate::{Result, Stream};
use iris_lang::kernel::raw;
use iris_lang::lang::{Element, View};

/// The elements of a contiguous [`Buffer`] or of a [`ForeignBuffer`], borrowed. A kernel takes it for a `View`.
#[derive(Clone, Copy)]
pub struct Span<'a, T> {
    owner: u64,
    address: u64,
    len: usize,
    heap_offset: Option<u64>,
    is_scratch: bool,
    memory: PhantomData<&'a T>,
}

/// A [`Buffer`] or a [`ForeignBuffer`].
pub trait AsSpan<T>: fmt::Debug {
    /// Its elements, row by row. It is an error if there are gaps between the rows.
    fn span(&self) -> Result<Span<'_, T>>;
}

impl<T: Element> AsSpan<T> for Buffer<T> {
    #[inline]
    fn span(&self) -> Result<Span<'_, T>> {
        self.require_contiguous()?;
        // A collective between hosts can write a span without a launch, so the autotuner must save it now.
        self.save_for_undo(Use::Local)?;
        let (owner, address, heap_offset) = (self.owner, self.address, Some(self.heap_offset()));
        Ok(Span {
            owner,
            address,
            len: self.len(),
            heap_offset,
            is_scratch: self.is_scratch,
            memory: PhantomData,
        })
    }
}

impl<T: Element> AsSpan<T> for ForeignBuffer<T> {
    #[inline]
    fn span(&self) -> Result<Span<'_, T>> {
        self.save_for_undo(Use::Local)?;
        let (owner, address, len) = (self.owner, self.address, self.shape.rows() * self.shape.cols());
        Ok(Span { owner, address, len, heap_offset: None, is_scratch: false, memory: PhantomData })
    }
}

impl<'a, T: Element> Span<'a, T> {
    /// The number of elements.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The device's addresses of its bytes.
    #[inline]
    pub fn addresses(self) -> Range<u64> {
        self.address..self.address + (self.len * size_of::<T>()) as u64
    }

    /// The bytes from the start of the heap to its first element, if it is in the heap.
    #[inline]
    pub fn heap_offset(self) -> Option<u64> {
        self.heap_offset
    }

    /// Some of its elements, if `range` is within it.
    #[inline]
    pub fn get(self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len).then(|| {
            let skipped = (range.start * size_of::<T>()) as u64;
            let heap_offset = self.heap_offset.map(|offset| offset + skipped);
            Self { address: self.address + skipped, len: range.len(), heap_offset, ..self }
        })
    }

    /// The same bytes as elements of another type, if they are aligned for it and make a whole number of them.
    #[inline]
    pub fn reinterpret<U: Element>(self) -> Option<Span<'a, U>> {
        let (Self { owner, address, heap_offset, is_scratch, .. }, bytes) = (self, self.len * size_of::<T>());
        let span = Span {
            owner,
            address,
            len: bytes / size_of::<U>(),
            heap_offset,
            is_scratch,
            memory: PhantomData,
        };
        (address as usize | bytes).is_multiple_of(size_of::<U>()).then_some(span)
    }
}

impl Span<'_, u8> {
    /// A copy of the bytes, once `stream` has finished what is queued on it.
    #[track_caller]
    pub fn to_vec_after(self, stream: &Stream) -> Result<Vec<u8>> {
        require_owner(&self, self.owner, stream)?;
        let mut bytes = vec![0; self.len];
        // SAFETY: these are the bytes of a buffer of the stream's device, which is still borrowed.
        unsafe { stream.read(self.address, &mut bytes) }?;
        Ok(bytes)
    }
}

impl<T: Element> Buffer<T> {
    /// The whole heap that this buffer is in, as a vector. With it a kernel reaches a peer's buffer at an offset that
    /// the peer has sent.
    ///
    /// # Safety
    /// Only the elements of live buffers may be accessed through it, by kernels or by the host. The rest of the heap
    /// may not be mapped.
    pub unsafe fn whole_heap(&self) -> Self {
        let heap = &self.block.heap;
        let len = heap.usage().capacity as usize / size_of::<T>();
        Self {
            block: self.block.clone(),
            address: heap.base,
            shape: Shape::Vector(len),
            stride: len,
            is_scratch: true,
            ..*self
        }
    }
}

// SAFETY: the view is made for this launch alone, once the queue is known to be its rank's.
unsafe impl<T: Element> Argument<View<T>> for Span<'_, T> {
    #[inline]
    fn bind(&self, queue: &impl Queue, _: Binding) -> Result<View<T>> {
        require_owner(self, self.owner, queue)?;
        if !self.is_scratch {
            undo::save(self.owner, self.addresses(), Use::Local)?;
        }
        // SAFETY: these are the aligned bytes of a buffer that is still borrowed, and could be passed itself.
        Ok(unsafe { raw::view(self.address, self.len) })
    }
}

impl<T: Element> fmt::Debug for Span<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Span<{}>[{}] at ", element_name::<T>(), self.len)?;
        match self.heap_offset {
            Some(offset) => write!(f, "heap+{offset:#x}"),
            None => write!(f, "{:#x}", self.address),
        }
    }
}

//! A collective's buffers, with their element type as a value, so that rustc compiles the host's code only once.

use std::fmt;
use std::ops::Range;

use iris::lang::Element;
use iris::{AsSpan, DType, Result, Span};

/// A [`Span`] whose element type is known only at run time.
#[derive(Clone, Copy)]
pub(super) struct DynSpan<'a> {
    pub bytes: Span<'a, u8>,
    pub dtype: DType,
    /// The base-2 logarithm of an element's size in bytes.
    shift: u32,
}

impl<'a> DynSpan<'a> {
    #[inline]
    pub fn of<T: Element>(buffer: &'a impl AsSpan<T>) -> Result<Self> {
        let bytes = buffer.span()?.reinterpret().expect("anything can be seen as bytes");
        Ok(Self { bytes, dtype: T::DTYPE, shift: size_of::<T>().ilog2() })
    }

    #[inline]
    pub fn len(self) -> usize {
        self.bytes.len() >> self.shift
    }

    /// The size in bytes of `count` elements.
    #[inline]
    pub fn bytes_of(self, count: usize) -> usize {
        count << self.shift
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.bytes.addresses().start
    }

    /// The offset from the start of the heap, in elements. A foreign buffer has none.
    #[inline]
    pub fn offset(self) -> Option<usize> {
        self.bytes.heap_offset().map(|bytes| bytes as usize >> self.shift)
    }

    /// The span to pass to a kernel. `U` must be no wider than the elements.
    #[inline]
    pub fn typed<U: Element>(self) -> Span<'a, U> {
        self.bytes.reinterpret().expect("an element is a whole number of aligned words")
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        let bytes = self.bytes.get(self.bytes_of(range.start)..self.bytes_of(range.end));
        Self { bytes: bytes.expect("the lengths have been checked"), ..self }
    }

    /// The same bytes as elements of `dtype`, for which they must be aligned.
    pub fn retyped(self, dtype: DType) -> Self {
        Self { dtype, shift: dtype.bytes().ilog2(), ..self }
    }

    /// The same bytes, with every `width` elements counted as one. `width` is a power of two.
    pub fn grouped(self, width: usize) -> Self {
        Self { shift: self.shift + width.ilog2(), ..self }
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        let (a, b) = (self.bytes.addresses(), other.bytes.addresses());
        a.start.max(b.start) < a.end.min(b.end)
    }
}

/// Prints what a [`Span`] of the element type prints.
impl fmt::Debug for DynSpan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Span<{}>[{}] at ", self.dtype, self.len())?;
        match self.bytes.heap_offset() {
            Some(offset) => write!(f, "heap+{offset:#x}"),
            None => write!(f, "{:#x}", self.address()),
        }
    }
}

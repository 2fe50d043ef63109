//! A collective's buffers, with their type as a value, so that the host's code is compiled once for all types.

use std::fmt;
use std::ops::Range;

use iris::compiler::ir::Scalar;
use iris::lang::Element;
use iris::{AsSpan, Result, Span};

/// Consecutive elements on the device.
#[derive(Clone, Copy)]
pub(super) struct Data<'a> {
    pub bytes: Span<'a, u8>,
    pub element: Scalar,
    /// The logarithm of an element's bytes.
    shift: u32,
}

impl<'a> Data<'a> {
    #[inline]
    pub fn of<T: Element>(buffer: &'a impl AsSpan<T>) -> Result<Self> {
        let bytes = buffer.span()?.reinterpret().expect("anything can be seen as bytes");
        Ok(Self { bytes, element: T::SCALAR, shift: size_of::<T>().ilog2() })
    }

    #[inline]
    pub fn len(self) -> usize {
        self.bytes.len() >> self.shift
    }

    /// The size of `count` of its elements.
    #[inline]
    pub fn bytes_of(self, count: usize) -> usize {
        count << self.shift
    }

    /// Where it is in the heap, in elements, if it is there.
    #[inline]
    pub fn offset(self) -> Option<usize> {
        self.bytes.heap_offset().map(|bytes| bytes as usize >> self.shift)
    }

    /// `U` must be no wider than its elements.
    #[inline]
    pub fn typed<U: Element>(self) -> Span<'a, U> {
        self.bytes.reinterpret().expect("an element is a whole number of aligned words")
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        let bytes = self.bytes.get(self.bytes_of(range.start)..self.bytes_of(range.end));
        Self { bytes: bytes.expect("the lengths have been checked"), ..self }
    }

    /// The same bytes, which must be aligned for `element`.
    pub fn retyped(self, element: Scalar) -> Self {
        Self { element, shift: element.bytes().ilog2(), ..self }
    }

    /// The same bytes, of which `width` consecutive elements count as one. `width` is a power of two.
    pub fn grouped(self, width: usize) -> Self {
        Self { shift: self.shift + width.ilog2(), ..self }
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        let (a, b) = (self.bytes.addresses(), other.bytes.addresses());
        a.start.max(b.start) < a.end.min(b.end)
    }
}

/// As a [`Span`] of its type.
impl fmt::Debug for Data<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Span<{}>[{}] at ", self.element, self.len())?;
        match self.bytes.heap_offset() {
            Some(offset) => write!(f, "heap+{offset:#x}"),
            None => write!(f, "{:#x}", self.bytes.addresses().start),
        }
    }
}

//! The constructors of buffers.

use std::ops::RangeInclusive;
use std::panic::Location;
use std::sync::Arc;

use super::{Buffer, BufferError, Shape, element_name};
use crate::heap::Block;
use crate::stream::Queue;
use crate::undo::{self, Use};
use crate::{Context, Result};
use iris_lang::lang::{Element, Float, Number};
use iris_macros::entry;
use iris_race::Allocation;
use iris_world::Operation;

/// Constructors. Each is collective, and returns only when every rank's copy is filled, so a peer may write to it
/// at once. Ranks must agree on the constructor, the type and the shape; the values may differ.
impl Context {
    /// A buffer whose values are unspecified. The `reference` device reports a read of one that is not written yet.
    #[track_caller]
    pub fn empty<T: Element>(&self, shape: impl Into<Shape>) -> Result<Buffer<T>> {
        self.allocate("empty", shape.into(), |_| Ok(()))
    }

    /// A buffer of zeros.
    #[track_caller]
    pub fn zeros<T: Element>(&self, shape: impl Into<Shape>) -> Result<Buffer<T>> {
        self.allocate("zeros", shape.into(), Buffer::clear)
    }

    /// A buffer of zeros with the type and shape of `other`.
    #[track_caller]
    pub fn zeros_like<T: Element>(&self, other: &Buffer<T>) -> Result<Buffer<T>> {
        self.zeros(other.shape())
    }

    /// A buffer of ones.
    #[track_caller]
    pub fn ones<T: Element>(&self, shape: impl Into<Shape>) -> Result<Buffer<T>> {
        self.allocate("ones", shape.into(), |buffer| buffer.set_all(1_u8.cast()))
    }

    /// A buffer with `value` in every element.
    #[track_caller]
    pub fn full<T: Element>(&self, shape: impl Into<Shape>, value: T) -> Result<Buffer<T>> {
        self.allocate("full", shape.into(), |buffer| buffer.set_all(value))
    }

    /// 0, 1, 2 and so on, row by row, each converted as by `as`.
    #[track_caller]
    pub fn arange<T: Number>(&self, shape: impl Into<Shape>) -> Result<Buffer<T>> {
        self.allocate("arange", shape.into(), |buffer| buffer.bytes().set_indices(T::SCALAR))
    }

    /// Evenly spaced values, row by row. The first is exactly the start of `range` and, if there are several, the last
    /// is its end, which may be the lesser.
    #[track_caller]
    pub fn linspace<T: Float>(&self, shape: impl Into<Shape>, range: RangeInclusive<T>) -> Result<Buffer<T>> {
        let (shape, (start, end)) = (shape.into(), range.into_inner());
        let len = shape.checked_len().unwrap_or_default();
        let value = |index| match index {
            0 => start,
            _ if index == len - 1 => end,
            _ => interpolate(start.cast(), end.cast(), index as f64 / (len - 1) as f64).cast(),
        };
        self.allocate("linspace", shape, |buffer| buffer.set_each(value))
    }

    /// A copy of `values`, as a vector. [`Buffer::reshape`] makes it a matrix.
    #[track_caller]
    pub fn from_slice<T: Element>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.allocate("from_slice", values.len().into(), |buffer| buffer.copy_from_slice(values))
    }

    /// A buffer with `value(index)` in each element, counted row by row. `value` must make no collective call.
    #[track_caller]
    pub fn from_fn<T: Element>(
        &self,
        shape: impl Into<Shape>,
        value: impl FnMut(usize) -> T,
    ) -> Result<Buffer<T>> {
        self.allocate("from_fn", shape.into(), |buffer| buffer.set_each(value))
    }

    #[track_caller]
    pub(super) fn allocate<T: Element>(
        &self,
        constructor: &'static str,
        shape: Shape,
        fill: impl FnOnce(&Buffer<T>) -> Result<()>,
    ) -> Result<Buffer<T>> {
        let element = ElementType { name: element_name::<T>(), bytes: size_of::<T>() };
        let fill = Box::new(|block: &Arc<Block>| fill(&Buffer::new(block.clone(), shape)));
        Ok(Buffer::new(self.allocate_block(constructor, shape, element, fill)?, shape))
    }

    #[entry(module = Heap, name = "allocate", skip(element, fill), fields(element = element.name))]
    fn allocate_block(
        &self,
        constructor: &'static str,
        shape: Shape,
        element: ElementType,
        fill: Fill<'_>,
    ) -> Result<Arc<Block>> {
        let rows = matches!(shape, Shape::Matrix(..)).then_some(shape.rows());
        let operation = Operation::new(constructor).of(element.name).sized(rows, shape.cols());
        let mut guard = self.world().begin_collective()?;
        let Some(bytes) = shape.checked_len().and_then(|len| len.checked_mul(element.bytes)) else {
            // Peers that asked for something else must not be left waiting.
            guard.barrier(operation)?;
            return Err(BufferError::TooLarge { shape, element: element.name }.into());
        };
        let caller = Location::caller();
        self.heap().allocate(&mut guard, operation, bytes as u64, |block| {
            if let Some(observer) = block.heap.observer() {
                let allocation = Allocation::new(operation, shape.matrix_cols(), element.bytes, caller);
                observer.allocate(block.address(), bytes as u64, allocation);
            }
            undo::save(
                self.as_stream().owner(),
                block.address()..block.address() + bytes as u64,
                Use::Allocated,
            )?;
            fill(block)
        })
    }
}

type Fill<'a> = Box<dyn FnOnce(&Arc<Block>) -> Result<()> + 'a>;

/// What an allocation needs to know of its element type. With this it is not generic, and is compiled only once.
struct ElementType {
    name: &'static str,
    bytes: usize,
}

/// The point `fraction` of the way from `start` to `end`, even where their distance overflows.
pub(super) fn interpolate(start: f64, end: f64, fraction: f64) -> f64 {
    match end - start {
        distance if distance.is_finite() => start + distance * fraction,
        _ => start * (1.0 - fraction) + end * fraction,
    }
}

//! Device memory that Iris did not allocate.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;

use super::argument::require_owner;
use super::{Shape, element_name};
use crate::stream::{Argument, Binding, Queue};
use crate::undo::{self, Use};
use crate::{Context, Result};
use iris_lang::kernel::raw;
use iris_lang::lang::{Element, Matrix, View};
use iris_race::Allocation;

/// Device memory that Iris did not allocate, from [`Context::foreign`].
///
/// A kernel takes `&foreign` for a `View` or a `Matrix`. Peers cannot reach it.
pub struct ForeignBuffer<T> {
    pub(super) owner: u64,
    pub(super) address: u64,
    pub(super) shape: Shape,
    element: PhantomData<T>,
}

impl Context {
    /// Lets this rank's kernels use the contiguous elements at `pointer`. It is local, and takes no ownership.
    ///
    /// # Safety
    /// `pointer` must be aligned, and valid on this context's device for reads and writes of all of `shape`, until
    /// every launch that is given the result has finished, and any [`autotune`](Self::autotune) whose candidates use it
    /// has returned. Nothing else may use that memory while one runs. Memory that the host will read as `bool` must come to
    /// hold only 0 and 1.
    #[track_caller]
    pub unsafe fn foreign<T: Element>(&self, pointer: *mut T, shape: impl Into<Shape>) -> ForeignBuffer<T> {
        let address = pointer.expose_provenance() as u64;
        let shape = shape.into();
        if let Some(observer) = self.heap().observer() {
            let name = format_args!("foreign::<{}>({shape:?})", element_name::<T>());
            let bytes = shape.rows() * shape.cols() * size_of::<T>();
            observer.adopt(
                address,
                bytes as u64,
                Allocation::of::<T>(name, shape.matrix_cols(), Location::caller()).written(),
            );
        }
        let foreign = ForeignBuffer { owner: self.as_stream().owner(), address, shape, element: PhantomData };
        // Adopting memory saves none of it, and so cannot fail.
        let _ = foreign.save_for_undo(Use::Adopted);
        foreign
    }
}

impl<T> ForeignBuffer<T> {
    /// Lets the autotuner save the elements before a candidate writes them.
    #[inline]
    pub(super) fn save_for_undo(&self, usage: Use) -> Result<()> {
        let bytes = self.shape.rows() * self.shape.cols() * size_of::<T>();
        undo::save(self.owner, self.address..self.address + bytes as u64, usage)
    }
}

// SAFETY: the view is made for this launch alone, once the queue is known to be its rank's.
unsafe impl<T: Element> Argument<View<T>> for &ForeignBuffer<T> {
    #[inline]
    fn bind(&self, queue: &impl Queue, _: Binding) -> Result<View<T>> {
        require_owner(self, self.owner, queue)?;
        self.save_for_undo(Use::Local)?;
        // SAFETY: the caller of `foreign` vouched for these elements on this device.
        Ok(unsafe { raw::view(self.address, self.shape.rows() * self.shape.cols()) })
    }
}

// SAFETY: the view is made for this launch alone, once the queue is known to be its rank's.
unsafe impl<T: Element> Argument<Matrix<T>> for &ForeignBuffer<T> {
    #[inline]
    fn bind(&self, queue: &impl Queue, _: Binding) -> Result<Matrix<T>> {
        require_owner(self, self.owner, queue)?;
        self.save_for_undo(Use::Local)?;
        // SAFETY: as for a view.
        Ok(unsafe { raw::matrix(self.address, self.shape.rows(), self.shape.cols(), self.shape.cols()) })
    }
}

impl<T: Element> fmt::Debug for ForeignBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ForeignBuffer<{}>{:?} at {:#x}", element_name::<T>(), self.shape, self.address)
    }
}

//! Buffers as the arguments of kernels.

use std::any::TypeId;
use std::fmt::Debug;

use super::{Buffer, BufferError};
use crate::stream::{Argument, Binding, Queue};
use crate::undo::Use;
use crate::{Error, Result};
use iris_lang::kernel::raw;
use iris_lang::lang::markers::Heap;
use iris_lang::lang::{Element, Matrix, View};

// SAFETY: the view is made for this launch alone, once the queue is known to be its rank's.
unsafe impl<T: Element, Home: 'static> Argument<View<T, Home>> for &Buffer<T> {
    #[inline]
    fn bind(&self, queue: &impl Queue, _: Binding) -> Result<View<T, Home>> {
        require_owner(self, self.owner, queue)?;
        self.require_contiguous()?;
        self.save_for_undo(use_as::<Home>())?;
        // SAFETY: the elements are in this rank's heap, and their block is not reused or unmapped until the launches
        // queued before its drop have finished.
        Ok(unsafe { raw::view(self.address, self.len()) })
    }
}

// SAFETY: the view is made for this launch alone, once the queue is known to be its rank's.
unsafe impl<T: Element, Home: 'static> Argument<Matrix<T, Home>> for &Buffer<T> {
    #[inline]
    fn bind(&self, queue: &impl Queue, _: Binding) -> Result<Matrix<T, Home>> {
        require_owner(self, self.owner, queue)?;
        self.save_for_undo(use_as::<Home>())?;
        // SAFETY: as for a view.
        Ok(unsafe { raw::matrix(self.address, self.shape.rows(), self.shape.cols(), self.stride) })
    }
}

/// What a kernel can write through a view or a matrix with this `Home`.
#[inline]
fn use_as<Home: 'static>() -> Use {
    if TypeId::of::<Home>() == TypeId::of::<Heap>() { Use::Symmetric } else { Use::Local }
}

/// Another rank's addresses would translate to nonsense, and its streams would not keep the memory alive.
#[inline]
pub(super) fn require_owner(argument: &dyn Debug, owner: u64, queue: &impl Queue) -> Result<()> {
    if owner == queue.as_stream().owner() { Ok(()) } else { Err(other_context(argument)) }
}

#[cold]
fn other_context(argument: &dyn Debug) -> Error {
    BufferError::OtherContext { buffer: format!("{argument:?}") }.into()
}

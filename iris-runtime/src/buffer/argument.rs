//! Buffers as the arguments of kernels.

use std::fmt::Debug;

use super::{Buffer, BufferError};
use crate::kernel::{Argument, Binding, Queue};
use crate::lang::{Element, Matrix, View};
use crate::{Error, Result};

// SAFETY: the view is made for this launch alone, once the queue is known to be its rank's.
unsafe impl<T: Element, Home> Argument<View<T, Home>> for &Buffer<T> {
    #[inline]
    fn bind(&self, queue: &impl Queue, _: Binding) -> Result<View<T, Home>> {
        require_owner(self, self.owner, queue)?;
        self.require_contiguous()?;
        // SAFETY: the elements are in this rank's heap, and their block is not reused or unmapped until the launches
        // queued before its drop have finished.
        Ok(unsafe { View::from_raw_parts(self.address, self.len()) })
    }
}

// SAFETY: the view is made for this launch alone, once the queue is known to be its rank's.
unsafe impl<T: Element, Home> Argument<Matrix<T, Home>> for &Buffer<T> {
    #[inline]
    fn bind(&self, queue: &impl Queue, _: Binding) -> Result<Matrix<T, Home>> {
        require_owner(self, self.owner, queue)?;
        // SAFETY: as for a view.
        Ok(unsafe { Matrix::from_raw_parts(self.address, self.shape.rows(), self.shape.cols(), self.stride) })
    }
}

/// Another rank's addresses would translate to nonsense, and its streams would not keep the memory alive.
#[inline]
pub(super) fn require_owner(argument: &dyn Debug, owner: u64, queue: &impl Queue) -> Result<()> {
    if owner == queue.owner() { Ok(()) } else { Err(other_context(argument)) }
}

#[cold]
fn other_context(argument: &dyn Debug) -> Error {
    BufferError::OtherContext { buffer: format!("{argument:?}") }.into()
}

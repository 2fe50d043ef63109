//! How the host's values become the arguments of a launch.

use std::fmt::Debug;
use std::mem::MaybeUninit;
use std::panic::Location;

use iris_lang::kernel::{ByValue, Launch, ParameterFns};

use super::{Extents, Queue, Sequence};
use crate::error::{KernelError, Result};
use crate::instances::Kernel;

/// The most words of one parameter, which only a [`record!`](crate::kernel::record) can reach.
const MAX_WORDS: usize = 8;

/// What the host can pass for a kernel parameter of type `P`: a number or a rank for itself, and a reference to a
/// buffer for a view or a matrix.
///
/// Implement it to pass a [`record!`](crate::kernel::record): bind each of its views from a buffer that `self` borrows.
///
/// # Safety
/// A view is valid only for the launch that it was bound for. So [`bind`](Self::bind) must give `queue` to every
/// `bind` that it calls, and must keep neither their results nor the [`Binding`].
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be passed for a kernel parameter of type `{P}`")]
pub unsafe trait Argument<P>: Debug {
    /// The parameter's value for a launch on `queue`.
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<P>;
}

/// Permission to call [`Argument::bind`]. Only a launch can make one, so safe host code never holds a view.
#[derive(Clone, Copy, Debug)]
pub struct Binding(pub(crate) ());

// SAFETY: it holds no view.
#[diagnostic::do_not_recommend]
unsafe impl<T: ByValue> Argument<T> for T {
    #[inline]
    fn bind(&self, _: &impl Queue, _: Binding) -> Result<T> {
        Ok(*self)
    }
}

/// The arguments of one launch.
///
/// It borrows its storage. The device gets a pointer to the storage, and would force a `len` beside it into memory.
pub struct Words<'a> {
    words: &'a mut [MaybeUninit<u64>],
    len: usize,
}

impl<'a> Words<'a> {
    /// The storage for one parameter.
    pub const SLOT: [MaybeUninit<u64>; MAX_WORDS] = [MaybeUninit::uninit(); MAX_WORDS];

    /// Starts with no arguments. `storage` has a [`SLOT`](Self::SLOT) for each parameter.
    #[inline(always)]
    pub fn new(storage: &'a mut [[MaybeUninit<u64>; MAX_WORDS]]) -> Self {
        Self { words: storage.as_flattened_mut(), len: 0 }
    }

    /// Binds the next argument for `queue`, and appends its words.
    #[inline(always)]
    pub fn push<P>(
        &mut self,
        fns: ParameterFns<P>,
        queue: &impl Queue,
        argument: &impl Argument<P>,
    ) -> Result<()> {
        let value = argument.bind(queue, Binding(())).inspect_err(|_| abandon_launch())?;
        fns.write(value, self.words, &mut self.len);
        Ok(())
    }

    /// # Safety
    /// The words must be those of `kernel`'s parameters, in order, bound for `queue`.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn launch(&self, queue: &impl Queue, kernel: &'static Kernel, grid: Extents) -> Result<()> {
        let kernel = &kernel.0;
        if kernel.needs_cooperation()
            && !grid.is_cooperative
            && grid.programs().iter().any(|count| *count > 1)
        {
            return refuse_uncooperative(kernel);
        }
        // SAFETY: `WordWriter::push` has written every word below `len`.
        let args = unsafe { self.words[..self.len].assume_init_ref() };
        let (cooperative, caller) = (grid.is_cooperative, Location::caller());
        Sequence::submit(
            queue.as_stream(),
            Launch { kernel, grid: grid.programs(), cooperative, args, caller },
        )
    }
}

/// Leaves the sequences that the arguments have joined. This is out of line, to keep it out of every `launch`.
#[cold]
fn abandon_launch() {
    drop(Sequence::take_joined());
}

#[cold]
fn refuse_uncooperative(kernel: &iris_lang::kernel::Kernel) -> Result<()> {
    abandon_launch();
    Err(KernelError::NotCooperative { kernel: kernel.ir().name.clone() }.into())
}

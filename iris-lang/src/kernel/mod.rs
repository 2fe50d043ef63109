//! A kernel as the devices see it: its IR, its plain function and its launches.

mod comptime;
mod definition;
mod parameter;

use std::any::Any;
use std::fmt::{self, Debug};
use std::panic::Location;

use iris_ir::ir;

pub use crate::reference::ReferenceFault;
pub use definition::{Definition, Function, StagingError};
pub(crate) use parameter::Supply;
pub use parameter::{ByValue, Parameter, WordReader, WordWriter};

#[doc(inline)]
pub use crate::__iris_record as record;
use crate::log;
use crate::reference::spin;

/// What the expansion of `#[iris_kernel]` uses.
pub(crate) mod expansion {
    pub use super::comptime::{Comptime, WithoutEq};
    pub use super::parameter::{Passing, Supply, passing};
    pub use crate::reference::spin::Rounds;
}

/// One instantiation of an `#[iris_kernel]` function: its generic arguments and comptime values are fixed.
/// `NAME::kernel` gives it.
pub struct Kernel {
    id: usize,
    pub(crate) ir: ir::Kernel,
    variant: log::Variant,
    needs_cooperation: bool,
    pub(crate) spins: Vec<spin::SpinLines>,
    pub(crate) definition: Definition,
}

impl Kernel {
    /// Stages `definition`. `number` gets the IR, and gives the kernel's [`id`](Self::id) or `None` to drop it.
    pub fn stage(
        definition: Definition,
        variant: log::Variant,
        number: impl FnOnce(&ir::Kernel) -> Option<usize>,
    ) -> Result<Option<Self>, StagingError> {
        let crate::stage::Staged { ir, needs_cooperation, spins } = definition.stage(variant)?;
        Ok(number(&ir).map(|id| Self { id, ir, variant, needs_cooperation, spins, definition }))
    }

    /// Whether its programs wait for each other, and so must all run at once.
    #[inline]
    pub fn needs_cooperation(&self) -> bool {
        self.needs_cooperation
    }

    /// Its number among this process's kernels, counted from zero with no gaps.
    #[inline]
    pub fn id(&self) -> usize {
        self.id
    }

    /// What it does, before any pass has run.
    #[doc(hidden)]
    pub fn ir(&self) -> &ir::Kernel {
        &self.ir
    }

    /// Whether it has a hand-written loop that only another program can end.
    pub fn spins(&self) -> bool {
        !self.spins.is_empty()
    }

    /// The log lines and probes that it was staged with.
    pub fn variant(&self) -> log::Variant {
        self.variant
    }

    /// What it would be with other log settings.
    pub fn staged_as(&self, variant: log::Variant) -> Result<ir::Kernel, StagingError> {
        Ok(self.definition.stage(variant)?.ir)
    }
}

impl Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.ir.name).field(&self.ir.specialization).finish()
    }
}

/// Native tiles are arrays, and a debug build copies them freely. Pages that are never touched cost nothing.
pub const STACK_BYTES: usize = 1 << 30;

/// A kernel with its grid and arguments, ready to be queued.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub kernel: &'static Kernel,
    /// Within [`MAX_GRID`](iris_ir::abi::MAX_GRID). It may be empty.
    pub grid: [u32; 3],
    pub cooperative: bool,
    /// One word for each of the IR's parameters.
    pub args: &'a [u64],
    /// The line that launched it.
    pub caller: &'static Location<'static>,
}

/// Leaves a twin or a native program for the `catch_unwind` around it, without the noise of a panic.
pub(crate) fn unwind(cause: String) -> ! {
    if cfg!(panic = "abort") {
        panic!("{cause}");
    }
    std::panic::resume_unwind(Box::new(cause))
}

pub fn panic_message(payload: &(dyn Any + Send)) -> String {
    let text = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or_else(|| payload.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic").into()
}

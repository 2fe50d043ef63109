//! Kernels as the host sees them: their instantiations, grids, arguments and launches.

mod comptime;
mod grid;
mod instances;
mod parameter;
pub(crate) mod reference;
pub(crate) mod spin;

use std::any::Any;
use std::fmt::{self, Debug};
use std::panic::Location;

use iris_compiler::{Stage, Target, ir};
use iris_ir::abi::MAX_GRID;

pub use grid::Grid;
pub use parameter::{Argument, Binding};
#[doc(hidden)]
pub use parameter::{Parameter, WordReader, WordWriter};
pub(crate) use reference::ReferenceFault;

#[doc(inline)]
pub use crate::__iris_record as record;
use crate::lang::Rank;
use crate::{DeviceKind, Result, Settings, Stream, log};

/// What the expansion of `#[iris_kernel]` uses.
pub(crate) mod expansion {
    pub use super::comptime::{Comptime, WithoutEq};
    pub use super::grid::Extents;
    pub use super::instances::{Instances, TypeName, specialization};
    pub use super::parameter::{Passing, Supply, Words, passing};
    pub use super::spin::Rounds;
}

/// One instantiation of an `#[iris_kernel]` function: its generic arguments and comptime values are fixed.
/// `NAME::kernel` gives it.
pub struct Kernel {
    id: usize,
    ir: ir::Kernel,
    variant: log::Variant,
    needs_cooperation: bool,
    spins: Vec<spin::SpinLines>,
    definition: instances::Definition,
}

impl Kernel {
    /// Its number among this process's kernels, counted from zero with no gaps.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        self.id
    }

    /// What it does, before any pass has run.
    #[doc(hidden)]
    pub fn ir(&self) -> &ir::Kernel {
        &self.ir
    }

    /// Its text at one stage of compiling it for `target`, which need not be present.
    pub fn dump(&self, target: Target, stage: Stage) -> Result<String> {
        Ok(Settings::from_env()?.compiler().dump(&self.ir, target, stage).map_err(KernelError::Compile)?)
    }

    /// Whether it has a hand-written loop that only another program can end.
    pub(crate) fn spins(&self) -> bool {
        !self.spins.is_empty()
    }

    /// The log lines and probes that it was staged with.
    pub(crate) fn variant(&self) -> log::Variant {
        self.variant
    }

    /// What it would be with other log settings.
    pub(crate) fn staged_as(&self, variant: log::Variant) -> Result<ir::Kernel> {
        Ok(self.definition.stage(variant)?.ir)
    }
}

impl Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.ir.name).field(&self.ir.specialization).finish()
    }
}

/// Native tiles are arrays, and a debug build copies them freely. Pages that are never touched cost nothing.
pub(crate) const STACK_BYTES: usize = 1 << 30;

/// A kernel with its grid and arguments, ready to be queued.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub(crate) kernel: &'static Kernel,
    /// Within [`MAX_GRID`]. It may be empty.
    pub(crate) grid: [u32; 3],
    pub(crate) cooperative: bool,
    /// One word for each of the IR's parameters.
    pub(crate) args: &'a [u64],
    /// The line that launched it.
    pub(crate) caller: &'static Location<'static>,
}

/// Where a kernel can be launched: a stream, or a context for its default stream.
pub trait Queue: log::Source + sealed::Sealed {
    /// The rank whose queue this is.
    fn rank(&self) -> Rank;

    /// The device that runs its launches.
    fn device(&self) -> DeviceKind;

    /// How many of the host's threads share the programs of a launch. On a GPU, none.
    fn threads(&self) -> usize;

    /// The stream that its launches go to.
    #[inline]
    fn as_stream(&self) -> &Stream {
        sealed::Sealed::sealed_stream(self)
    }

    /// Tells the ranks of this process from each other, so that none is handed another's buffer.
    #[doc(hidden)]
    fn owner(&self) -> u64;

    /// Queues a launch.
    #[doc(hidden)]
    fn submit(&self, launch: Launch<'_>) -> Result<()>;
}

/// A queue of the application's own could hand one rank's addresses to another's device.
mod sealed {
    use crate::{Context, Stream};

    pub trait Sealed {
        fn sealed_stream(&self) -> &Stream;
    }

    impl Sealed for Context {
        #[inline]
        fn sealed_stream(&self) -> &Stream {
            self.default_stream()
        }
    }

    impl Sealed for Stream {
        #[inline]
        fn sealed_stream(&self) -> &Stream {
            self
        }
    }
}

/// Why a kernel cannot be instantiated or launched.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum KernelError {
    /// The function is Rust, but not a kernel with these generic arguments and comptime values.
    #[error("cannot compile `{kernel}` at {}:{}: {cause}", .location.file, .location.line)]
    Staging { kernel: &'static str, location: ir::Location, cause: String },
    /// The compiler failed.
    #[error(transparent)]
    Compile(iris_compiler::Error),
    /// No device could launch so many programs.
    #[error(
        "cannot launch `{kernel}` on a grid of {grid:?}: the limit is {MAX_GRID:?}. Give each program more to do"
    )]
    GridTooLarge { kernel: &'static str, grid: [usize; 3] },
    /// The arguments of a library operation do not go together.
    #[error("cannot {operation}: {cause}")]
    Arguments { operation: &'static str, cause: String },
    /// The programs would wait for each other, with no promise that they all run.
    #[error(
        "`{kernel}` has a barrier, so its programs must all run at once: launch it on `Grid::cooperative(…)`"
    )]
    NotCooperative { kernel: String },
}

/// Leaves a twin or a native program for the `catch_unwind` around it, without the noise of a panic.
pub(crate) fn unwind(cause: String) -> ! {
    if cfg!(panic = "abort") {
        panic!("{cause}");
    }
    std::panic::resume_unwind(Box::new(cause))
}

pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> String {
    let text = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or_else(|| payload.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic").into()
}

//! How a kernel can be misused.

use iris_ir::abi::MAX_GRID;
use iris_ir::ir;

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

//! Kernels compiled ahead of time, so that a program runs where there is no Rust and no LLVM.
//!
//! `iris bundle` runs the program once, and compiles each kernel that it launches or prepares for the target.
//! `IRIS_BUNDLE` then names the file. Most programs need nothing from this module.

use iris_device::Recorder;

use crate::error::Result;
use crate::instances::Kernel;

/// Whether `iris bundle` is running this program.
#[inline]
pub fn is_recording() -> bool {
    Recorder::from_env().is_some()
}

/// Puts `kernel` in the bundle that is being made, though this run does not launch it. Otherwise it does nothing.
///
/// ```
/// # extern crate iris_runtime as iris;
/// use iris::prelude::*;
///
/// #[iris_kernel]
/// fn clear<T: Number>(out: View<T>) {
///     store(out.tile::<1024>(program_id() * 1024), T::ZERO);
/// }
///
/// # fn main() -> iris::Result<()> {
/// if iris::bundle::is_recording() {
///     iris::bundle::include(clear::kernel::<bf16>()?)?;
/// }
/// # Ok(())
/// # }
/// ```
pub fn include(kernel: &Kernel) -> Result<()> {
    Ok(Recorder::from_env().map_or(Ok(()), |recorder| recorder.record(&kernel.0))?)
}

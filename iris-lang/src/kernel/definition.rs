//! Records the IR of one instantiation of a kernel.

use std::thread;

use iris_ir::ir::{Builder, Location};

use super::STACK_BYTES;
use super::parameter::Supply;
use crate::log::{self, Variant};
use crate::stage::{Staged, record_kernel};

/// Calls a kernel's function with the arguments that it is supplied.
pub type Function = Box<dyn Fn(&mut Supply<'_>) + Send + Sync>;

/// The function is valid Rust, but not a valid kernel with these generic arguments and comptime values.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct StagingError {
    pub kernel: &'static str,
    pub location: Location,
    pub cause: String,
}

/// A kernel's function with its generic and comptime arguments fixed.
#[allow(missing_docs)]
pub struct Definition {
    pub name: &'static str,
    pub location: Location,
    pub specialization: Vec<(String, String)>,
    pub function: Function,
}

impl Definition {
    /// Records its IR, with the log lines and probes of `variant`.
    pub(super) fn stage(&self, Variant(variant): Variant) -> Result<Staged, StagingError> {
        let mut builder = Builder::new(self.name, self.location.clone());
        builder.kernel.specialization = self.specialization.clone();
        let staged = thread::scope(|scope| {
            let record = || record_kernel(builder, variant, || (self.function)(&mut { Supply::DUMMIES }));
            let thread = thread::Builder::new()
                .name("iris-stage".into())
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, record);
            let thread = thread
                .map_err(|error| (self.location.clone(), format!("no thread to stage it on: {error}")))?;
            thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
        });
        let staged =
            staged.map_err(|(location, cause)| StagingError { kernel: self.name, location, cause })?;
        Ok(Staged { ir: log::finish_staging(staged.ir, variant), ..staged })
    }
}

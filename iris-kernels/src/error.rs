//! The error for an operation whose arguments do not go together.

use std::fmt::Arguments;

use iris::{Error, KernelError};

#[cold]
pub(crate) fn bad_arguments(operation: &'static str, cause: Arguments<'_>) -> Error {
    KernelError::Arguments { operation, cause: cause.to_string() }.into()
}

/// `bail!(operation, "format", arguments…)` returns that error from the function.
macro_rules! bail {
    ($operation:expr, $($cause:tt)+) => {
        return Err($crate::error::bad_arguments($operation, format_args!($($cause)+)))
    };
}

/// `ensure!(condition, operation, "format", arguments…)` returns that error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure};

//! Finds out whether this machine has a GPU, and why it cannot be used.

mod hardware;

use std::env;
use std::path::Path;

use super::driver::{Driver, StartError};
use crate::error::{DeviceError, Result};
use crate::kind::DeviceKind;

/// Whether a job that names no device should take a GPU of this kind. A GPU that cannot be used counts, so that opening
/// it fails with the cause, unless the other vendor's driver works.
pub(crate) fn is_present(kind: DeviceKind) -> bool {
    let Err(error) = Driver::get(kind) else { return true };
    let other = if kind == DeviceKind::Cuda { DeviceKind::Hip } else { DeviceKind::Cuda };
    !hardware::are_hidden(kind, |name| env::var(name).ok())
        && (error.is_driver_at_fault || hardware::find(kind, Path::new("/")).is_some())
        && Driver::get(other).is_err()
}

/// The vendor's driver. If it does not start, the error also names any GPU that the machine has.
pub(super) fn driver(kind: DeviceKind) -> Result<&'static Driver> {
    Driver::get(kind).map_err(|StartError { cause, remedy, .. }| {
        let cause = match hardware::find(kind, Path::new("/")) {
            Some(gpu) => format!("this machine has {gpu}, but {cause}"),
            None => cause,
        };
        DeviceError::Unavailable { device: kind, cause, remedy }
    })
}

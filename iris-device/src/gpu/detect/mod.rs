//! Finds a vendor's driver, and the GPU that a rank takes.

mod hardware;

use std::env;
use std::path::Path;

use super::cuda;
use super::driver::{Driver, Ordinal, StartError};
#[cfg(feature = "hip")]
use super::hip;
use super::session::Session;
use crate::error::Result;
use crate::{DeviceError, DeviceKind, DeviceOptions};

/// Whether a job that names no device should take a GPU of this kind. One that cannot be used counts, so that opening
/// it fails with the cause, unless the other vendor's driver works.
pub(crate) fn is_present(kind: DeviceKind) -> bool {
    let Err(error) = start(kind) else { return true };
    let other = if kind == DeviceKind::Cuda { DeviceKind::Hip } else { DeviceKind::Cuda };
    !is_hidden(kind) && (error.is_driver_at_fault || find_card(kind).is_some()) && start(other).is_err()
}

fn is_hidden(kind: DeviceKind) -> bool {
    hardware::are_hidden(kind, |name| env::var(name).ok())
}

fn find_card(kind: DeviceKind) -> Option<String> {
    hardware::find(kind, Path::new("/"))
}

fn start(kind: DeviceKind) -> Result<&'static dyn Driver, StartError> {
    match kind {
        DeviceKind::Cuda => cuda::driver(),
        #[cfg(feature = "hip")]
        DeviceKind::Hip => hip::driver(),
        _ => Err(StartError::absent(
            "this program was built without the feature `hip`",
            "Build with `--features hip`, or set IRIS_DEVICE=cpu",
        )),
    }
}

pub(super) fn driver(kind: DeviceKind) -> Result<&'static dyn Driver> {
    start(kind).map_err(|StartError { cause, remedy, .. }| {
        let cause = match find_card(kind) {
            Some(card) => format!("this machine has {card}, but {cause}"),
            None => cause,
        };
        DeviceError::Unavailable { device: kind, cause, remedy }
    })
}

/// Opens the rank's GPU, if Iris can use it.
pub(super) fn open(options: &DeviceOptions) -> Result<Session> {
    let driver = driver(options.kind)?;
    let ordinal = (options.local_rank % driver.count() as usize) as Ordinal;
    let session = Session::open(driver, ordinal, options.origin)?;
    session.target()?;
    Ok(session)
}

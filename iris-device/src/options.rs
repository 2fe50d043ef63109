//! What a rank opens its device with, and the parsing of the names by which users choose it.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::Duration;

use iris_base::FirstFailure;
use iris_compiler::{Gpu, Warp};
use iris_observe::log::Origin;
use iris_race::Observer;

use crate::code::Recorder;
use crate::error::{DeviceError, Result};
use crate::kind::{Allocator, DeviceKind};

/// What a rank opens its device with.
#[derive(Clone)]
pub struct DeviceOptions {
    /// The kind of device.
    pub kind: DeviceKind,
    /// The rank and its world.
    pub origin: Origin,
    /// The rank's index among the ranks of its host, which selects its GPU.
    pub local_rank: usize,
    /// The rank's share of the host's cores.
    pub cores: usize,
    /// How many of the world's ranks are in this process.
    pub process_ranks: usize,
    /// The thread that started those ranks.
    pub starter: ThreadId,
    /// The number of threads of the `cpu` device. The default is `cores`.
    pub threads: Option<NonZeroUsize>,
    /// How long a kernel may wait.
    pub timeout: Duration,
    /// The compiler's options, and which artifacts to write.
    pub observe: iris_observe::Options,
    /// A file of kernels that were compiled ahead of time.
    pub bundle: Option<PathBuf>,
    /// Set while `iris bundle` collects the program's kernels.
    pub recorder: Option<&'static Recorder>,
    /// Where the device reports a fault, and learns that the rank has failed for another cause.
    pub first_failure: Arc<FirstFailure>,
    /// The race checker, on the reference device.
    pub observer: Option<Arc<Observer>>,
}

impl FromStr for DeviceKind {
    type Err = DeviceError;

    /// Ignores letter case. `simt` means `simt32`.
    fn from_str(text: &str) -> Result<Self, DeviceError> {
        let kinds = Self::ALL.iter().map(|&kind| (kind.name(), kind));
        let stand_ins = Gpu::all().map(Self::SimtAs).map(|kind| (kind.name(), kind));
        // The error lists only the usual kinds.
        choose("device", text, stand_ins.collect())
            .or_else(|_| choose("device", text, kinds.chain([("simt", Self::Simt(Warp::W32))]).collect()))
    }
}

impl FromStr for Allocator {
    type Err = DeviceError;

    fn from_str(text: &str) -> Result<Self, DeviceError> {
        choose("allocator", text, Self::ALL.iter().map(|&allocator| (allocator.name(), allocator)).collect())
    }
}

fn choose<T: Copy>(what: &'static str, text: &str, choices: Vec<(&'static str, T)>) -> Result<T> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    let valid = choices.iter().map(|choice| choice.0).collect();
    chosen.map(|choice| choice.1).ok_or_else(|| DeviceError::UnknownName { what, given: text.into(), valid })
}

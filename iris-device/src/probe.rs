//! What a machine's devices can do, found by trying.

use iris_compiler::Target;

use super::{DeviceError, DeviceKind, gpu, host};

/// One device of this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The hardware.
    pub name: String,
    /// What its kernels are compiled for, if they are.
    pub target: Option<Target>,
    /// Its capabilities.
    pub probes: Vec<Probe>,
}

/// One capability, and what came of using it. It prints as the line that a rank logs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probe {
    /// The capability.
    pub name: String,
    /// The cause, if it is missing.
    pub outcome: Result<(), String>,
}

impl Probe {
    pub(super) fn new<T>(name: impl Into<String>, outcome: Result<T, impl ToString>) -> Self {
        Self { name: name.into(), outcome: outcome.map(drop).map_err(|cause| cause.to_string()) }
    }
}

impl std::fmt::Display for Probe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.outcome {
            Ok(()) => write!(f, "{} is supported", self.name),
            Err(cause) => write!(f, "{} is unavailable: {cause}", self.name),
        }
    }
}

/// Each device of a kind that this process can see, or why there is none.
pub fn probe(kind: DeviceKind) -> Result<Vec<Report>, DeviceError> {
    match kind {
        DeviceKind::Reference | DeviceKind::Cpu | DeviceKind::Simt(_) => Ok(vec![host::report(kind)]),
        DeviceKind::Cuda | DeviceKind::Hip => gpu::reports(kind),
    }
}

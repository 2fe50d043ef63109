//! What a machine's devices can do, found by trying.

use iris_compiler::Target;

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

/// One capability, and the outcome of trying it. It prints as the line that a rank logs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probe {
    /// The capability.
    pub name: String,
    /// The cause, if it is missing.
    pub outcome: Result<(), String>,
}

impl Probe {
    pub(crate) fn new<T>(name: impl Into<String>, outcome: Result<T, impl ToString>) -> Self {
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

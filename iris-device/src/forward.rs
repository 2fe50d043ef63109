//! The methods by which the runtime reaches the parts of a device.

use std::sync::Arc;

use iris_base::Failure;

use crate::error::Result;
use crate::{Checkpoint, Device, DeviceError, Executor, Fault, HostMemory};

#[allow(missing_docs)]
impl Device {
    pub fn default_executor(&self) -> Arc<dyn Executor> {
        self.streams().first()
    }
    pub fn has_other_streams(&self) -> bool {
        self.streams().has_others()
    }
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        self.streams().checkpoint()
    }
    pub fn take_overdue_wait(&self) -> bool {
        self.monitor().take_overdue_wait()
    }
    pub fn abandoned_wait(&self) -> Option<Arc<Fault>> {
        self.monitor().abandoned_wait()
    }
    pub fn conclude(&self, outcome: Result<()>) -> Result<()> {
        self.monitor().conclude(outcome)
    }
    pub fn unreturned_failure(&self) -> Option<Failure> {
        self.monitor().unreturned_failure()
    }
    pub fn on_failure(&self, tell: impl Fn() + Send + Sync + 'static) {
        self.monitor().on_failure(tell)
    }
    pub fn check(&self) -> Result<()> {
        self.monitor().check()
    }
    pub fn abort(&self, cause: Failure) {
        self.monitor().fail(cause)
    }
    pub fn interrupt_waits(&self, reason: Box<dyn std::error::Error + Send + Sync>) {
        self.monitor().interrupt_waits(reason)
    }
    pub fn allocate_host(&self, bytes: usize) -> Result<Box<dyn SharedBlock>> {
        Ok(Box::new(self.host_memory(bytes)?))
    }
}

#[allow(missing_docs)]
impl DeviceError {
    pub fn system<E: Into<std::io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        crate::system_error(action)
    }
}

#[allow(missing_docs)]
pub trait SharedBlock: Send + Sync {
    fn host_address(&self) -> std::ptr::NonNull<u8>;
}

impl SharedBlock for HostMemory {
    fn host_address(&self) -> std::ptr::NonNull<u8> {
        self.start
    }
}

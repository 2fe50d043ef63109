//! What each kind of device implements.

use std::sync::Arc;

use iris_compiler::Target;
use iris_ir::abi::Peer;
use iris_lang::kernel::Kernel;

use crate::error::Result;
use crate::executor::Executor;
use crate::kind::Allocator;
use crate::memory::{HostMemory, Mapping};
use crate::monitor::Monitor;

/// One kind of device, opened for one rank.
pub(crate) trait Backend: Send + Sync {
    fn monitor(&self) -> &Arc<Monitor>;

    /// Describes the hardware, for logs and reports.
    fn name(&self) -> String;

    /// What kernels are compiled for. The reference device compiles nothing.
    fn target(&self) -> Option<Target>;

    /// The number of host threads that run programs.
    fn threads(&self) -> usize {
        0
    }

    fn default_stream(self: Arc<Self>) -> Arc<dyn Executor>;

    fn new_stream(self: Arc<Self>) -> Result<Arc<dyn Executor>>;

    /// Compiles and loads `kernel`, and returns how many programs a cooperative launch of it may have.
    fn prepare(&self, kernel: &'static Kernel) -> Result<u64>;

    /// Called when one of the rank's programs is found in a long wait.
    fn note_long_wait(&self) {}

    /// The length and the offset of every chunk of a heap must be multiples of this.
    fn granularity(&self, allocator: Allocator) -> Result<u64>;

    /// A heap's mapping, which has no memory yet and can grow to `capacity` bytes.
    fn new_mapping(&self, allocator: Allocator, capacity: u64) -> Result<Box<dyn Mapping>>;

    fn allocate_host(&self, bytes: usize) -> Result<HostMemory>;

    /// Writes the table of peers into the environment, which is every kernel's hidden argument.
    ///
    /// # Safety
    /// No kernel may be queued or running, and `peers` must fit the table.
    unsafe fn set_peers(&self, peers: &[Peer]) -> Result<()>;
}

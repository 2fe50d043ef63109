//! The driver's calls for contexts beside the primary one.

use super::driver::{Call, Ordinal, RawContext};

/// Part of a [`Driver`](super::driver::Driver) that has such contexts, under the same rules.
pub(super) trait Contexts {
    /// It is not left bound to the thread.
    fn create_context(&self, gpu: Ordinal) -> Call<RawContext>;
    /// Its streams and modules go with it.
    unsafe fn destroy_context(&self, context: RawContext) -> Call;
    /// Binds `context` to the thread until the next [`pop_context`](Self::pop_context).
    fn push_context(&self, context: RawContext) -> Call;
    fn pop_context(&self) -> Call;
    /// Whether kernels of the bound context can use `address`, which may be any number.
    fn reaches(&self, address: u64) -> Call<bool>;
}

//! Finds out whether an average needs its scaled sums, which double the bytes that cross the network.

use iris::{DType, Result};

use super::Session;
use crate::collective::ReduceOp;
use crate::collective::local_reduce::{KernelsFor, Reduction};
use crate::collective::span::DynSpan;

/// The bytes at the end of the staging buffer that hold the flags of `flag_outliers`.
pub(super) const FLAG_BYTES: usize = 256;

impl Session<'_> {
    /// Returns `job`, with no scaled sums if no member has a value that could make the plain sum overflow. All members
    /// get the same answer.
    #[track_caller]
    pub fn drop_needless_scaling<'j>(&self, job: &Reduction<'j>) -> Result<Reduction<'j>> {
        // For little data, finding out takes longer than sending twice as much.
        if !job.method.has_scaled_sum || job.src.bytes.len() <= self.topology.chunk / 8 {
            return Ok(*job);
        }
        let flags =
            Reduction::of_flags(self.staging.slice(self.staging.len() - FLAG_BYTES..self.staging.len()));
        job.total_kernels().flag_outliers(self, job.src, flags.src)?;
        self.all_reduce_by_doubling(&flags)?;
        let may_overflow = flags.dst.bytes.to_vec_after(self.stream)?.iter().any(|&byte| byte != 0);
        Ok(Reduction { method: if may_overflow { job.method } else { job.method.unscaled() }, ..*job })
    }
}

impl<'a> Reduction<'a> {
    /// The reduction in place that sets each of `flags` that any member has set.
    pub(in crate::collective) fn of_flags(flags: DynSpan<'a>) -> Self {
        let flags = flags.retyped(DType::U32);
        Self::new(flags, flags, ReduceOp::Max, KernelsFor::<u32>::ERASED)
    }
}

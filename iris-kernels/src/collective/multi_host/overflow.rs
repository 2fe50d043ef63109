//! Finds out whether an average needs its scaled sums, which would double the totals that cross the network.

use std::marker::PhantomData;

use iris::Result;
use iris::prelude::*;

use super::Session;
use crate::collective::ReduceOp;
use crate::collective::local_reduce::{Reduction, Usual};
use crate::collective::span::Data;

/// The bytes at the end of the staging buffer in which members say that they have large values.
pub(super) const FLAG_BYTES: usize = 256;

impl Session<'_> {
    /// `job`, with no scaled sums if every member's values leave room for the plain ones. All members decide alike.
    #[track_caller]
    pub fn lighten<'j>(&self, job: &Reduction<'j>) -> Result<Reduction<'j>> {
        // For little data, asking takes longer than sending twice as much.
        if !job.method.has_scaled_sum || job.src.bytes.len() <= self.spread.chunk / 8 {
            return Ok(*job);
        }
        let staging = self.staging()?;
        let flags = staging.slice(staging.len() - FLAG_BYTES..staging.len()).retyped(u32::SCALAR);
        job.folder().flag_large_values(self.local, job.src, flags, self.spread.ranks.len())?;
        self.all_reduce_by_doubling(&Reduction::of_flags(flags))?;
        let has_room = flags.bytes.to_vec_after(self.stream)?.iter().all(|&byte| byte == 0);
        Ok(Reduction { method: if has_room { job.method.unscaled() } else { job.method }, ..*job })
    }
}

impl<'a> Reduction<'a> {
    /// Sets each of `flags` that any member has set.
    pub(in crate::collective) fn of_flags(flags: Data<'a>) -> Self {
        let flags = flags.retyped(u32::SCALAR);
        Self::new(flags, flags, ReduceOp::Max, &Usual::<u32>(PhantomData))
    }
}

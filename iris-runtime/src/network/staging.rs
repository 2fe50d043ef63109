//! Host memory through which data passes when MPI cannot reach it where it is.

use std::ptr;
use std::sync::{Arc, Mutex};

use super::lock;
use crate::Result;
use crate::device::{Device, SharedBlock};

const SMALLEST: usize = 64 << 10;

/// The most bytes that a pool keeps while nothing uses them.
const MAX_IDLE: usize = 128 << 20;

/// One rank's blocks that are not in use, with their sizes. Pinning memory takes far longer than a copy into it.
#[derive(Default)]
pub(in crate::world) struct Pool(Mutex<Vec<(usize, Box<dyn SharedBlock>)>>);

/// Part of a block, which goes back to its pool when this is dropped.
pub(super) struct Staged {
    block: Option<(usize, Box<dyn SharedBlock>)>,
    len: usize,
    pool: Arc<Pool>,
}

impl Pool {
    pub(super) fn take(self: &Arc<Self>, device: &Device, len: usize) -> Result<Staged> {
        let size = len.next_power_of_two().max(SMALLEST);
        let idle = lock(&self.0).extract_if(.., |(idle, _)| *idle == size).next();
        let block = match idle {
            Some(block) => block,
            None => (size, device.allocate_host(size)?),
        };
        Ok(Staged { block: Some(block), len, pool: self.clone() })
    }
}

impl Staged {
    pub(super) fn bytes(&mut self) -> *mut [u8] {
        let start = self.block.as_ref().map_or(ptr::null_mut(), |(_, block)| block.host_address().as_ptr());
        ptr::slice_from_raw_parts_mut(start, self.len)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let mut idle = lock(&self.pool.0);
        idle.extend(self.block.take());
        // The oldest go first, so that the pool follows the sizes in use.
        while idle.iter().map(|(size, _)| size).sum::<usize>() > MAX_IDLE {
            idle.remove(0);
        }
    }
}

//! Host memory through which data passes when MPI cannot reach it where it is.

use std::ptr;
use std::sync::Arc;

use iris_device::{Device, HostMemory};
use parking_lot::Mutex;

use crate::error::Result;

const MIN_BLOCK_BYTES: usize = 64 << 10;

/// The most bytes that a pool keeps while nothing uses them.
const MAX_IDLE_BYTES: usize = 128 << 20;

/// One rank's blocks that are not in use, with their sizes. Pinning memory takes far longer than a copy into it.
#[derive(Default)]
pub(crate) struct Pool(Mutex<Vec<(usize, HostMemory)>>);

/// Part of a block, which goes back to its pool when this is dropped.
pub(crate) struct Staged {
    block: Option<(usize, HostMemory)>,
    len: usize,
    pool: Arc<Pool>,
}

impl Pool {
    pub(crate) fn take(self: &Arc<Self>, device: &Device, len: usize) -> Result<Staged> {
        let size = len.next_power_of_two().max(MIN_BLOCK_BYTES);
        let idle = self.0.lock().extract_if(.., |(idle, _)| *idle == size).next();
        let block = match idle {
            Some(block) => block,
            None => (size, device.host_memory(size)?),
        };
        Ok(Staged { block: Some(block), len, pool: self.clone() })
    }
}

impl Staged {
    pub(crate) fn bytes(&mut self) -> *mut [u8] {
        let start = self.block.as_ref().map_or(ptr::null_mut(), |(_, block)| block.host_address().as_ptr());
        ptr::slice_from_raw_parts_mut(start, self.len)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let mut idle = self.pool.0.lock();
        idle.extend(self.block.take());
        // The oldest go first, so that the pool follows the sizes in use.
        while idle.iter().map(|(size, _)| size).sum::<usize>() > MAX_IDLE_BYTES {
            idle.remove(0);
        }
    }
}

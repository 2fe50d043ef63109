//! Memory on a GPU, and pinned memory on the host.

mod allocation;
mod heap;
mod link;
mod vmm;

pub(super) use heap::GpuHeap;
pub(super) use vmm::AddressRange;

use super::session::Session;
use crate::error::Result;
use crate::memory::HostMemory;

/// Allocates pinned host memory. The caller must wait for the kernels and copies that use it before dropping it.
pub(super) fn allocate_pinned(session: Session, bytes: usize) -> Result<HostMemory> {
    session.call(|driver| {
        let start = driver.allocate_host(bytes)?;
        let address = start.as_ptr().expose_provenance();
        // SAFETY: nothing uses the memory once it has been dropped.
        let _owner = Box::new(session.free_on_drop(move |driver| unsafe { driver.free_host(address) }));
        // SAFETY: the memory has that size, and nothing else knows of it yet.
        unsafe { start.write_bytes(0, bytes) };
        Ok(HostMemory { start, device_address: driver.device_address(start)?, _owner })
    })
}

/// Allocates GPU memory for one rank's kernels. Returns its address, and an owner that must outlive those kernels. With
/// a `granularity` it allocates VMM memory, which spare contexts can use too.
pub(super) fn allocate_private(
    session: Session,
    bytes: u64,
    granularity: Option<u64>,
) -> Result<(u64, Box<dyn Send + Sync>)> {
    session.allocate(bytes, |driver| {
        if let Some(granularity) = granularity {
            let range = AddressRange::allocate(session, bytes.next_multiple_of(granularity), granularity)?;
            return Ok((range.address, Box::new(range) as _));
        }
        let address = driver.allocate(bytes as usize)?;
        // SAFETY: no kernel uses the memory once its owner has been dropped.
        Ok((address, Box::new(session.free_on_drop(move |driver| unsafe { driver.free(address) })) as _))
    })
}

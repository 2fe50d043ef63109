//! Memory that only one rank's kernels use.

use super::driver::{Call, Driver};
use super::session::Session;
use crate::error::Result;

type Undo = Box<dyn FnOnce(&dyn Driver) -> Call + Send + Sync>;

pub(super) struct PrivateMemory {
    session: Session,
    pub address: u64,
    is_vmm: bool,
    /// What frees it, last step first.
    undo: Vec<Undo>,
}

impl PrivateMemory {
    /// With a `granularity` it is VMM memory, which belongs to the GPU and so serves spare contexts too.
    pub(super) fn new(session: Session, bytes: usize, granularity: Option<u64>) -> Result<Self> {
        let mut memory = Self { session, address: 0, is_vmm: granularity.is_some(), undo: Vec::new() };
        let undo = &mut memory.undo;
        memory.address = session.allocate(bytes as u64, |driver| {
            let Some(granularity) = granularity else {
                let address = driver.allocate_private(bytes)?;
                // SAFETY: this and the three below run when the rank's streams have finished, in the right order.
                undo.push(Box::new(move |driver| unsafe { driver.free(address) }));
                return Ok(address);
            };
            let (gpu, bytes) = (session.card.ordinal, bytes.next_multiple_of(granularity as usize));
            let address = driver.reserve(bytes, granularity as usize)?;
            // SAFETY: as above.
            undo.push(Box::new(move |driver| unsafe { driver.unreserve(address, bytes) }));
            let physical = driver.create(gpu, bytes)?;
            // SAFETY: as above.
            undo.push(Box::new(move |driver| unsafe { driver.release(physical) }));
            driver.map(address, bytes, physical)?;
            // SAFETY: as above.
            undo.push(Box::new(move |driver| unsafe { driver.unmap(address, bytes) }));
            driver.grant(gpu, address, 0, bytes).map(|()| address)
        })?;
        Ok(memory)
    }

    pub(super) fn is_vmm(&self) -> bool {
        self.is_vmm
    }
}

impl Drop for PrivateMemory {
    fn drop(&mut self) {
        self.undo.drain(..).rev().for_each(|undo| self.session.free(undo));
    }
}

//! A heap that is one plain allocation, shared between processes by IPC handle.
//!
//! The owner must not free the memory while another process has it open, but a rank that leaves waits for nobody. So
//! each handle travels with a *lease*: the writing end of a pipe. The importer closes the lease after the handle, or by
//! dying, and the owner frees the memory once all of its pipes have hung up.

use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::{Result, system_error};
use crate::gpu::driver::{Call, IpcHandle};
use crate::gpu::session::{Release, Session};

/// GPU memory that this process allocated or imported. No kernel may use it once this is dropped.
pub(super) struct Allocation {
    pub session: Session,
    pub address: u64,
    /// The reading end of each lease that has been given out.
    leases: Arc<Mutex<Vec<PipeReader>>>,
    _release: Release,
}

impl Allocation {
    pub(super) fn new(session: Session, bytes: usize) -> Call<Self> {
        let address = match session.driver.has_fine_grained_memory(session.ordinal)? {
            true => session.driver.allocate_fine_grained(bytes)?,
            // Coarse-grained memory is enough for ranks on one GPU. `GpuHeap` refuses peers on other GPUs.
            false => session.driver.allocate(bytes)?,
        };
        let leases = Arc::new(Mutex::new(Vec::new()));
        let watched = leases.clone();
        let is_unused = move || watched.lock().iter().all(has_hung_up);
        // SAFETY: no rank of this process has the memory by then, and no other process has it open.
        let _release = session.free_on_drop_if(is_unused, move |driver| unsafe { driver.free(address) });
        Ok(Self { session, address, leases, _release })
    }

    /// The handle and the lease for one other process.
    pub(super) fn export(&self) -> Result<(IpcHandle, OwnedFd)> {
        let handle = self.session.call(|driver| driver.export_ipc(self.address))?;
        let (watched, lease) = io::pipe().map_err(system_error("share the heap"))?;
        self.leases.lock().push(watched);
        Ok((handle, lease.into()))
    }

    pub(super) fn import(session: Session, handle: IpcHandle, lease: Option<OwnedFd>) -> Call<Self> {
        let address = session.driver.open_ipc(handle)?;
        let _release = session.free_on_drop(move |driver| {
            let _closed_after_the_handle = lease;
            // SAFETY: the allocation has been dropped, so no kernel uses it.
            unsafe { driver.close_ipc(address) }
        });
        Ok(Self { session, address, leases: Arc::default(), _release })
    }
}

fn has_hung_up(pipe: &PipeReader) -> bool {
    let mut watched = [PollFd::new(pipe, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().contains(PollFlags::HUP)
}

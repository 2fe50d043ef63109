//! Global memory: allocations, the addresses at which GPUs reach them, and when a store becomes visible.

mod pages;
mod weak;

use std::sync::Arc;

pub use pages::{Owner, Pages};
pub use weak::{BlockView, GpuScope, Location, Stores, now};

/// An allocation at an address.
#[derive(Clone)]
pub struct Mapping {
    pub start: u64,
    pub pages: Arc<Pages>,
    /// One bit for each GPU that may access it.
    pub reachable_from: u64,
}

/// All that the GPUs of a process can address.
#[derive(Clone, Default)]
pub struct AddressSpace {
    /// The mappings, sorted by address.
    pub mappings: Vec<Mapping>,
    /// Whether the links between GPUs lack atomic updates, as PCIe's do.
    pub lacks_peer_atomics: bool,
}

impl AddressSpace {
    /// Translates `address` for `gpu`. At least `bytes` of the allocation must follow it.
    #[inline]
    pub fn locate(&self, gpu: usize, address: u64, bytes: usize) -> Result<Location<'_>, String> {
        let before = &self.mappings[..self.mappings.partition_point(|mapping| mapping.start <= address)];
        let mapping = before.last().filter(|it| address - it.start < it.pages.len() as u64);
        let Some(Mapping { start, pages, reachable_from }) = mapping else {
            return Err(format!("nothing is mapped at {address:#x}"));
        };
        let offset = (address - start) as usize;
        if reachable_from >> gpu & 1 == 0 {
            Err(format!("GPU {gpu} has no access to {address:#x}"))
        } else if bytes > pages.len() - offset {
            Err(format!("{bytes} bytes at {address:#x} go past the end of an allocation of {}", pages.len()))
        } else {
            Ok(Location { pages, offset })
        }
    }

    /// Reads for the host or a copy engine, which sees every store at once.
    pub fn read(&self, gpu: usize, address: u64, to: &mut [u8]) -> Result<(), String> {
        self.pieces(gpu, address, to.len(), |at, location, length| location.copy_to(&mut to[at..][..length]))
    }

    /// Writes for the host or a copy engine. Every kernel sees the bytes at once.
    pub fn write(&self, gpu: usize, address: u64, from: &[u8]) -> Result<(), String> {
        self.pieces(gpu, address, from.len(), |at, location, length| {
            location.copy_from(&from[at..][..length])
        })
    }

    /// Splits a range at the boundaries of mappings, and visits each piece with its offset in the range and its length.
    fn pieces(
        &self,
        gpu: usize,
        address: u64,
        length: usize,
        mut visit: impl FnMut(usize, Location<'_>, usize),
    ) -> Result<(), String> {
        let mut done = 0;
        while done < length {
            let location = self.locate(gpu, address + done as u64, 1)?;
            let piece = (location.pages.len() - location.offset).min(length - done);
            visit(done, location, piece);
            done += piece;
        }
        Ok(())
    }
}

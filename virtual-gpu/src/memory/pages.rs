//! One allocation, in a memfd that other processes can map.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};

use super::weak::{LINE_BYTES, Line};

pub(super) const PAGE_BYTES: usize = 4096;

/// New memory is filled with a pattern, so that nothing can rely on zeros. Only this many bytes are filled, so that a
/// large heap costs nothing until it is used.
const POISONED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Gpu(usize),
    /// Pinned memory, which the host accesses directly. It has no history, so stores to it are never late.
    Host,
}

/// An allocation's file. It holds, in order: the data; a [`Line`] of history for each line of the data; a flag for each
/// page that has any history; and the data's length and owner.
pub struct Pages {
    pub file: File,
    pub owner: Owner,
    /// The same for every mapping of the allocation.
    pub identity: u64,
    map: MmapRaw,
    length: usize,
    /// Where the history and the flags start.
    lines: usize,
    flags: usize,
}

impl Pages {
    pub fn create(length: usize, owner: Owner) -> io::Result<Arc<Self>> {
        let pages = Self::zeroed(length, owner)?;
        pages.file.write_all_at(&vec![0xa5; length.min(POISONED_BYTES)], 0)?;
        Ok(pages)
    }

    pub fn zeroed(length: usize, owner: Owner) -> io::Result<Arc<Self>> {
        let file = File::from(memfd_create(c"virtual-gpu", MemfdFlags::CLOEXEC)?);
        let gpu = match owner {
            Owner::Gpu(gpu) => gpu,
            Owner::Host => usize::MAX,
        };
        let [_, _, trailer] = layout(length);
        file.write_all_at([length, gpu].map(usize::to_le_bytes).as_flattened(), trailer as u64)?;
        Self::open(file)
    }

    /// Maps the file of an allocation, which may be another process's.
    pub fn open(file: File) -> io::Result<Arc<Self>> {
        let mut trailer = [[0; size_of::<usize>()]; 2];
        let start = file.metadata()?.len().saturating_sub(size_of_val(&trailer) as u64);
        file.read_exact_at(trailer.as_flattened_mut(), start)?;
        let [length, gpu] = trailer.map(usize::from_le_bytes);
        let owner = if gpu == usize::MAX { Owner::Host } else { Owner::Gpu(gpu) };
        let [lines, flags, end] = layout(length.min(start as usize));
        if end as u64 != start {
            return Err(io::Error::other("the file is not an allocation of the virtual GPU"));
        }
        let identity = file.metadata()?.ino();
        Ok(Arc::new(Self { map: MmapRaw::map_raw(&file)?, file, owner, identity, length, lines, flags }))
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// The host's address of the data.
    pub fn data(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// The history of the line that has the byte at `offset`.
    pub(super) fn line(&self, offset: usize) -> &Line {
        assert!(offset < self.length);
        // SAFETY: the file has a `Line` there, which is made of atomics for which any bits are valid.
        unsafe { &*self.data().add(self.lines).cast::<Line>().add(offset / LINE_BYTES) }
    }

    /// Whether a kernel has stored to the page of `offset`. Testing this first avoids faulting in the history of other
    /// pages.
    pub(super) fn has_history(&self, offset: usize) -> &AtomicBool {
        assert!(offset < self.length);
        // SAFETY: the file has a flag there, which starts as zero and is only written as a `bool`.
        unsafe { &*self.data().add(self.flags + offset / PAGE_BYTES).cast() }
    }
}

/// Where the history, the flags and the trailer start.
fn layout(length: usize) -> [usize; 3] {
    let lines = length.next_multiple_of(PAGE_BYTES);
    let flags = lines + lines / LINE_BYTES * size_of::<Line>();
    [lines, flags, flags + lines / PAGE_BYTES]
}

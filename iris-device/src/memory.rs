//! The memory that each kind of device supplies: mappings for heaps, and host memory that kernels can reach.

use std::any::Any;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use iris_base::{Handle, Sharing};
use parking_lot::Mutex;

use crate::error::Result;

/// A range of addresses for one heap, and the chunks of memory that are mapped into it. The heap is either this
/// rank's, which it commits and exports, or a peer's, which it imports.
pub(crate) trait Mapping: Send + Sync {
    /// The device's address of the first byte. It is known once there is a chunk.
    fn address(&self) -> u64;

    /// Allocates memory and maps it at `chunk`. Returns the name of the memory's handle, for the log.
    fn commit(&self, chunk: Chunk) -> Result<String>;

    /// What a peer needs to map the chunk that was committed last.
    fn export(&self, sharing: Sharing) -> Result<Handle>;

    /// Maps the peer's memory at `chunk`.
    fn import(&self, peer: usize, chunk: Chunk, handle: Handle) -> Result<()>;

    /// Whether this is a peer's memory, behind a link that could lose an atomic update.
    fn lacks_atomics(&self) -> bool {
        false
    }

    /// Takes the page faults of a committed range now, so that the first accesses are as fast as later ones.
    fn prefault(&self, _range: Chunk) {}
}

/// A range of a heap, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Chunk {
    pub offset: u64,
    pub length: u64,
}

impl Chunk {
    pub fn end(self) -> u64 {
        self.offset + self.length
    }
}

/// The memory that ranks have offered to the other ranks of this process, by number. Those ranks map nothing: they use
/// the owner's addresses, and keep its memory alive.
static OFFERED: Mutex<BTreeMap<u64, Weak<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());

/// Registers `memory` under a new number, and returns the number's bytes for [`find_offered`].
pub(crate) fn offer(memory: Arc<dyn Any + Send + Sync>) -> Vec<u8> {
    static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
    let (number, mut offered) = (NEXT_NUMBER.fetch_add(1, Relaxed), OFFERED.lock());
    offered.retain(|_, memory| memory.strong_count() > 0);
    offered.insert(number, Arc::downgrade(&memory));
    number.to_le_bytes().into()
}

/// The memory that was offered under `number`, unless it has been dropped or is not a `T`.
pub(crate) fn find_offered<T: Any + Send + Sync>(number: &[u8]) -> Option<Arc<T>> {
    let memory = OFFERED.lock().get(&u64::from_le_bytes(number.try_into().ok()?))?.upgrade()?;
    memory.downcast().ok()
}

/// Host memory that kernels can access, and that the device copies at full speed: on a GPU it is pinned. It starts
/// zeroed, and is aligned to a page.
pub struct HostMemory {
    pub(crate) start: NonNull<u8>,
    pub(crate) device_address: u64,
    /// Frees the memory when it is dropped.
    pub(crate) _owner: Box<dyn Send + Sync>,
}

// SAFETY: the memory belongs to no thread, and this type makes no access to it.
unsafe impl Send for HostMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// The host's address of the first byte.
    pub fn host_address(&self) -> NonNull<u8> {
        self.start
    }
}

//! Chooses a transfer's cache modifiers from its size and the processor.

use std::arch::x86_64::__cpuid;
use std::sync::LazyLock;

use iris::kernel::Kernel;
use iris::lang::{LoadCache, StoreCache};
use iris::{DeviceKind, Result};

/// From this size on, source and destination together overflow a core's L2.
const NEAR_BYTES: usize = 512 << 10;

/// From this size on, hardly any of the source or the destination stays in L2.
const FAR_BYTES: usize = 2 << 20;

/// From this size on, cached stores would only evict what the transfer has just written.
const STREAMING_BYTES: usize = 8 << 20;

type Modifiers = (LoadCache, StoreCache);

/// The fastest modifiers from each of those three sizes on.
type BySize = [Modifiers; 3];

/// Measured on a Xeon, whose string moves write whole lines without reading them.
const INTEL: BySize = [
    (LoadCache::Default, StoreCache::Global),
    (LoadCache::Streaming, StoreCache::Default),
    (LoadCache::Streaming, StoreCache::Streaming),
];

/// Measured on an EPYC, where a loop that prefetches beats string moves, but prefetching slows streaming stores.
const AMD: BySize = [
    (LoadCache::Streaming, StoreCache::Default),
    (LoadCache::Streaming, StoreCache::Default),
    (LoadCache::Default, StoreCache::Streaming),
];

static THIS_PROCESSOR: LazyLock<BySize> =
    LazyLock::new(|| if __cpuid(0).ecx.to_le_bytes() == *b"cAMD" { AMD } else { INTEL });

/// The cache modifiers of a transfer. The default lets Iris choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caching {
    load: Option<LoadCache>,
    store: Option<StoreCache>,
}

impl Caching {
    /// Reads with `modifier`, whatever the size.
    pub fn load(self, modifier: LoadCache) -> Self {
        Self { load: Some(modifier), ..self }
    }

    /// Writes with `modifier`, whatever the size.
    pub fn store(self, modifier: StoreCache) -> Self {
        Self { store: Some(modifier), ..self }
    }

    #[inline]
    pub(super) fn choose(self, device: DeviceKind, bytes: usize) -> Modifiers {
        self.or(match bytes {
            _ if device != DeviceKind::Cpu => Modifiers::default(),
            ..NEAR_BYTES => Modifiers::default(),
            NEAR_BYTES..FAR_BYTES => THIS_PROCESSOR[0],
            FAR_BYTES..STREAMING_BYTES => THIS_PROCESSOR[1],
            STREAMING_BYTES.. => THIS_PROCESSOR[2],
        })
    }

    /// Adds the kernel for every size and processor, because the bundle may be deployed on another machine.
    #[cold]
    pub(super) fn bundle_all(
        self,
        bundle: &mut Vec<&'static Kernel>,
        device: DeviceKind,
        kernel: fn(LoadCache, StoreCache) -> Result<&'static Kernel>,
    ) -> Result<()> {
        let choices = INTEL.into_iter().chain(AMD).filter(|_| device == DeviceKind::Cpu);
        let mut choices = choices.chain([Modifiers::default()]).map(|choice| self.or(choice));
        choices.try_for_each(|(load, store)| kernel(load, store).map(|kernel| bundle.push(kernel)))
    }

    #[inline]
    pub(super) fn or(self, (load, store): Modifiers) -> Modifiers {
        (self.load.unwrap_or(load), self.store.unwrap_or(store))
    }
}

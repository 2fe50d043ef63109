//! Tables whose values are made once and never change.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher, Hash};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::error::Result;

/// A value for each key, made once. Making one value blocks only the threads that want that value.
pub(crate) struct OnceMap<K, V>(Mutex<HashMap<K, Arc<Slot<V>>, BuildHasherDefault<DefaultHasher>>>);

/// The lock is held while the value is being made.
type Slot<V> = (Mutex<()>, OnceLock<V>);

impl<K: Hash + Eq, V: Copy> OnceMap<K, V> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(HashMap::with_hasher(BuildHasherDefault::new())))
    }

    /// A failure is not kept, since its cause may be put right.
    pub(crate) fn get_or_try_make(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let slot = self.0.lock().entry(key).or_default().clone();
        let (_making, value) = (slot.0.lock(), &slot.1);
        value.get().copied().map_or_else(|| make().map(|made| *value.get_or_init(|| made)), Ok)
    }

    /// Searches the values that have been made, without waiting for those that are being made.
    pub(crate) fn find(&self, is_wanted: impl Fn(&V) -> bool) -> Option<V> {
        self.0.lock().values().filter_map(|slot| slot.1.get().copied()).find(is_wanted)
    }
}

/// What a rank needs to launch each kernel that it has prepared, by the kernel's id. Every launch reads this table, so
/// reading takes no lock and no hash. Entries never move.
pub(crate) struct KernelTable<T> {
    /// Page `n` has `2^n` slots, for the ids from `2^n - 1` up.
    pages: [OnceLock<Box<[OnceLock<T>]>>; usize::BITS as usize],
}

impl<T> Default for KernelTable<T> {
    fn default() -> Self {
        Self { pages: std::array::from_fn(|_| OnceLock::new()) }
    }
}

impl<T> KernelTable<T> {
    #[inline]
    pub(crate) fn get(&self, id: usize) -> Option<&T> {
        let (page, index) = Self::place(id);
        self.pages[page].get()?.get(index)?.get()
    }

    /// Keeps the first value, if two threads race.
    pub(crate) fn insert(&self, id: usize, value: T) -> &T {
        let (page, index) = Self::place(id);
        self.pages[page].get_or_init(|| (0..1_usize << page).map(|_| OnceLock::new()).collect())[index]
            .get_or_init(|| value)
    }

    #[inline]
    fn place(id: usize) -> (usize, usize) {
        let number = std::num::NonZeroUsize::MIN.saturating_add(id);
        let page = number.ilog2() as usize;
        (page, number.get() ^ (1 << page))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;
    use crate::DeviceError;

    #[test]
    fn a_table_keeps_each_kernel_apart() {
        let table = KernelTable::default();
        for id in (0..2000).step_by(3) {
            table.insert(id, id);
        }
        assert!((0..2000).all(|id| table.get(id) == (id % 3 == 0).then_some(&id)));
        assert_eq!(table.get(1 << 40), None);
    }

    #[test]
    fn a_once_map_makes_a_value_once_and_forgets_a_failure() {
        let (map, made) = (OnceMap::new(), AtomicU32::new(0));
        assert!(map.get_or_try_make(1, || Err(DeviceError::ForeignEvent)).is_err());
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    assert_eq!(map.get_or_try_make(1, || Ok(made.fetch_add(1, Relaxed))).unwrap(), 0)
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }
}

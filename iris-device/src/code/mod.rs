//! Finds a kernel's code: compiled once in a process, then looked up by the kernel's number.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::Hash;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use iris_compiler::{Compiled, Compiler, Target, ir};

use super::error::Result;
use super::lock;
use super::monitor::Monitor;
use crate::bundle;
use crate::kernel::Kernel;
use crate::log::Source;

/// A kernel's machine code.
pub(super) struct Code {
    pub compiled: Compiled,
    /// What it was made from, which may log less than the kernel if it is from a bundle.
    pub ir: Cow<'static, ir::Kernel>,
}

/// The code of `kernel`. It is never freed, as kernels are not.
pub(super) fn compile(monitor: &Monitor, kernel: &'static Kernel, target: Target) -> Result<&'static Code> {
    type Key = (usize, Target, Compiler, Option<PathBuf>);
    static COMPILED: LazyLock<Shelf<Key, &'static Code>> = LazyLock::new(Shelf::default);
    let (compiler, bundle) = (monitor.settings().compiler(), monitor.settings().bundle.clone());
    monitor.compiling.fetch_add(1, Relaxed);
    let code = COMPILED.get_or_try_make((kernel.id(), target, compiler.clone(), bundle), || {
        Ok(&*Box::leak(Box::new(run_compiler(monitor, &compiler, kernel, target)?)))
    });
    monitor.compiling.fetch_sub(1, Relaxed);
    code
}

#[iris::log::entry(
    module = Compile,
    name = "compile",
    skip(compiler, kernel, target),
    fields(kernel = format_args!("{}", kernel.ir().name), target = format_args!("{target}")),
)]
fn run_compiler(
    monitor: &Monitor,
    compiler: &Compiler,
    kernel: &'static Kernel,
    target: Target,
) -> Result<Code> {
    let (compiled, ir) = match &monitor.settings().bundle {
        Some(path) => bundle::code_for(kernel, target, path, compiler, monitor.origin())?,
        None => (compiler.compile(kernel.ir(), target)?, Cow::Borrowed(kernel.ir())),
    };
    Ok(Code { compiled, ir })
}

/// Values that are made once. A thread that wants one that is being made waits for it, and for no other. A failure
/// is not kept, since its cause may be put right.
pub(crate) struct Shelf<K, V>(Mutex<HashMap<K, Slot<V>>>);

type Slot<V> = Arc<Mutex<Option<V>>>;

impl<K, V> Default for Shelf<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Clone> Shelf<K, V> {
    pub(crate) fn get_or_try_make(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let slot = lock(&self.0).entry(key).or_default().clone();
        let mut slot = lock(&slot);
        match &*slot {
            Some(value) => Ok(value.clone()),
            None => Ok(slot.insert(make()?).clone()),
        }
    }
}

/// A value for each kernel that a rank has prepared. Reading takes no lock and no hash, and entries never move.
pub(super) struct KernelTable<T> {
    /// Page `n` has the kernels whose number plus one has `n` as its highest bit.
    pages: [OnceLock<Box<[OnceLock<T>]>>; usize::BITS as usize],
}

impl<T> Default for KernelTable<T> {
    fn default() -> Self {
        Self { pages: std::array::from_fn(|_| OnceLock::new()) }
    }
}

impl<T> KernelTable<T> {
    #[inline]
    pub(super) fn get(&self, id: usize) -> Option<&T> {
        let (page, index) = Self::place(id);
        self.pages[page].get()?.get(index)?.get()
    }

    /// Keeps the first value, if two threads race.
    pub(super) fn insert(&self, id: usize, value: T) -> &T {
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
    use std::sync::atomic::AtomicU32;

    use super::*;
    use crate::device::DeviceError;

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
    fn a_shelf_makes_a_value_once_and_forgets_a_failure() {
        let (shelf, made) = (Shelf::default(), AtomicU32::new(0));
        assert!(shelf.get_or_try_make(1, || Err(DeviceError::ForeignEvent)).is_err());
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    assert_eq!(shelf.get_or_try_make(1, || Ok(made.fetch_add(1, Relaxed))).unwrap(), 0)
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }
}

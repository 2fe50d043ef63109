//! Each kernel's table of instantiations. Finding one takes no lock, no hash and no allocation.

use std::any::{Any, type_name};
use std::fmt::{self, Debug};
use std::iter;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use iris_compiler::{Stage, Target};
use iris_ir::ir::{self, Location};
use iris_lang::kernel::{Definition, Function, StagingError};
use iris_lang::stage::Supply;
use iris_observe::log::{self, Variant};
use parking_lot::Mutex;

use crate::error::{KernelError, Result};
use crate::settings::Settings;

/// One instantiation of an `#[iris_kernel]` function: its generic arguments and comptime values are fixed.
/// `NAME::kernel` gives it.
pub struct Kernel(pub(crate) iris_lang::kernel::Kernel);

impl Kernel {
    /// What it does, before any pass has run.
    #[doc(hidden)]
    pub fn ir(&self) -> &ir::Kernel {
        self.0.ir()
    }

    /// Its text at one stage of compiling it for `target`, which need not be present.
    pub fn dump(&self, target: Target, stage: Stage) -> Result<String> {
        Ok(Settings::from_env()?.compiler().dump(self.ir(), target, stage).map_err(KernelError::Compile)?)
    }
}

impl Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One `static` serves all of a kernel's generic arguments.
#[doc(hidden)]
pub struct Instances {
    name: &'static str,
    file: &'static str,
    line: u32,
    first: Link,
    /// Held while staging, so that ranks that are threads stage an instantiation once.
    adding: Mutex<()>,
}

type Link = OnceLock<Box<Instance>>;

struct Instance {
    key: Box<dyn Any + Send + Sync>,
    kernel: Kernel,
    next: Link,
}

/// `F` is a closure in the kernel's generic code, so its type tells the generic arguments apart.
type Key<F, Values> = (PhantomData<F>, u32, Values);

impl Instances {
    pub const fn new(name: &'static str, file: &'static str, line: u32) -> Self {
        Self { name, file, line, first: Link::new(), adding: Mutex::new(()) }
    }

    #[inline]
    pub fn get<F, Values>(
        &'static self,
        comptime: Values,
        function: F,
        specialization: impl FnOnce() -> Vec<(String, String)>,
    ) -> Result<&'static Kernel>
    where
        F: Fn(&mut Supply<'_>) + Send + Sync + 'static,
        Values: PartialEq + Send + Sync + 'static,
    {
        let key: Key<F, Values> = (PhantomData, log::variant(), comptime);
        match self.find(&key) {
            Some(kernel) => Ok(kernel),
            None => {
                std::hint::cold_path();
                self.add(Box::new(key), Box::new(function), specialization())
            }
        }
    }

    #[inline]
    fn find<K: PartialEq + 'static>(&'static self, key: &K) -> Option<&'static Kernel> {
        let mut link = &self.first;
        while let Some(instance) = link.get() {
            if is_key(key, &*instance.key) {
                return Some(&instance.kernel);
            }
            link = &instance.next;
        }
        None
    }

    #[cold]
    fn add(
        &'static self,
        key: Box<dyn AnyKey>,
        function: Function,
        specialization: Vec<(String, String)>,
    ) -> Result<&'static Kernel> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);

        let _adding = self.adding.lock();
        if let Some(instance) = self.instances().find(|instance| key.is(&*instance.key)) {
            return Ok(&instance.kernel);
        }
        let (location, variant) = (Location { file: self.file.into(), line: self.line }, key.variant());
        let definition = Definition { name: self.name, location, specialization, function };
        // Some keys never equal themselves, such as one that holds a NaN. The staged IR then shows that it is known.
        let (ty, mut known) = ((&*key as &dyn Any).type_id(), None);
        let staged = iris_lang::kernel::Kernel::stage(definition, variant, |ir| {
            known = self.instances().find(|Instance { key, kernel, .. }| {
                (**key).type_id() == ty && kernel.0.variant().0 == variant.0 && kernel.ir() == ir
            });
            known.is_none().then(|| COUNT.fetch_add(1, Relaxed))
        });
        let staged = staged.map_err(|StagingError { kernel, location, cause }| KernelError::Staging {
            kernel,
            location,
            cause,
        })?;
        let end = self.instances().last().map_or(&self.first, |last| &last.next);
        let added = staged.map(|kernel| {
            &**end.get_or_init(|| Box::new(Instance { key, kernel: Kernel(kernel), next: Link::new() }))
        });
        Ok(&added.or(known).expect("a kernel is either new or known").kernel)
    }

    #[inline]
    fn instances(&self) -> impl Iterator<Item = &Instance> {
        iter::successors(self.first.get(), |instance| instance.next.get()).map(|instance| &**instance)
    }
}

/// A [`Key`] of any type, so that adding one is compiled once and not for each instantiation.
trait AnyKey: Any + Send + Sync {
    fn is(&self, other: &dyn Any) -> bool;

    fn variant(&self) -> Variant;
}

impl<F: Send + Sync + 'static, Values: PartialEq + Send + Sync + 'static> AnyKey for Key<F, Values> {
    fn is(&self, other: &dyn Any) -> bool {
        is_key(self, other)
    }

    fn variant(&self) -> Variant {
        Variant(self.1)
    }
}

#[inline]
fn is_key<K: PartialEq + 'static>(key: &K, other: &dyn Any) -> bool {
    other.downcast_ref() == Some(key)
}

/// Prints as a type's name, without its module.
#[doc(hidden)]
pub struct TypeName(&'static str);

impl TypeName {
    pub fn of<T: ?Sized>() -> Self {
        Self(type_name::<T>())
    }
}

impl Debug for TypeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut paths = self.0.split_inclusive(|c: char| !(c.is_alphanumeric() || c == '_' || c == ':'));
        paths.try_for_each(|path| f.write_str(path.rsplit("::").next().unwrap_or(path)))
    }
}

#[doc(hidden)]
pub fn specialization(arguments: &[(&str, &dyn Debug)]) -> Vec<(String, String)> {
    arguments.iter().map(|(name, value)| (name.to_string(), format!("{value:?}"))).collect()
}

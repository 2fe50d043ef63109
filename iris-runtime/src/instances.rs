//! Each kernel's table of instantiations. Finding one takes no lock, no hash and no allocation.

use std::any::{Any, type_name};
use std::fmt::{self, Debug};
use std::iter;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use iris_ir::ir::{Builder, Location};

use super::parameter::Supply;
use super::{Kernel, KernelError, STACK_BYTES};
use crate::log::Variant;
use crate::stage::{Staged, record_kernel};
use crate::{Result, log};

type Function = Box<dyn Fn(&mut Supply<'_>) + Send + Sync>;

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

        let _adding = self.adding.lock().unwrap_or_else(PoisonError::into_inner);
        let mut link = &self.first;
        while let Some(instance) = link.get() {
            if key.is(&*instance.key) {
                return Ok(&instance.kernel);
            }
            link = &instance.next;
        }
        let (location, variant) = (Location { file: self.file.into(), line: self.line }, key.variant());
        let definition = Definition { name: self.name, location, specialization, function };
        let Staged { ir, needs_cooperation, spins } = definition.stage(variant)?;
        // Some keys cannot tell that they are the same, such as two that hold a NaN. Their kernels can.
        let mut instances = iter::successors(self.first.get(), |instance| instance.next.get());
        let ty = (&*key as &dyn Any).type_id();
        if let Some(same) = instances.find(|other| {
            (*other.key).type_id() == ty && other.kernel.variant.0 == variant.0 && other.kernel.ir == ir
        }) {
            return Ok(&same.kernel);
        }
        let kernel =
            Kernel { id: COUNT.fetch_add(1, Relaxed), ir, variant, needs_cooperation, spins, definition };
        Ok(&link.get_or_init(|| Box::new(Instance { key, kernel, next: Link::new() })).kernel)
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

/// A kernel's function with its generic and comptime arguments fixed.
pub(super) struct Definition {
    name: &'static str,
    location: Location,
    specialization: Vec<(String, String)>,
    pub function: Function,
}

impl Definition {
    /// Records its IR, with the log lines and probes of `variant`.
    pub fn stage(&self, Variant(variant): Variant) -> Result<Staged> {
        let mut builder = Builder::new(self.name, self.location.clone());
        builder.kernel.specialization = self.specialization.clone();
        let staged = thread::scope(|scope| {
            let record = || record_kernel(builder, variant, || (self.function)(&mut { Supply::DUMMIES }));
            let thread = thread::Builder::new()
                .name("iris-stage".into())
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, record);
            let thread = thread
                .map_err(|error| (self.location.clone(), format!("no thread to stage it on: {error}")))?;
            thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
        });
        let staged = staged.map_err(|(location, cause)| KernelError::Staging {
            kernel: self.name,
            location,
            cause,
        })?;
        Ok(Staged { ir: log::finish_staging(staged.ir, variant), ..staged })
    }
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

//! Each kernel's table of instantiations. Finding one takes no lock, no hash and no allocation.

use std::any::{Any, type_name};
use std::fmt::{self, Debug};
use std::marker::PhantomData;
use std::sync::OnceLock;

use iris_compiler::{Stage, Target};
use iris_ir::ir::{self, Location};
use iris_lang::kernel::{ArgumentSource, Definition, Function, StagingError};
use iris_observe::log::{self, Variant};
use parking_lot::Mutex;

use crate::error::{KernelError, Result};
use crate::settings::Settings;

/// One instantiation of an `#[iris_kernel]` function: its generic arguments and comptime values are fixed.
/// `NAME::kernel` returns it.
pub struct Kernel(pub(crate) iris_lang::kernel::Kernel);

impl Kernel {
    /// The IR, before any pass has run.
    #[doc(hidden)]
    pub fn ir(&self) -> &ir::Kernel {
        self.0.ir()
    }

    /// As [`ir`](Self::ir), for the fast variant if the kernel has one.
    #[doc(hidden)]
    pub fn fast_ir(&self) -> &ir::Kernel {
        self.0.fast_ir().unwrap_or(self.ir())
    }

    /// Its text at one stage of compiling it for `target`, which need not be present. This is the general variant, which
    /// takes any arguments.
    pub fn dump(&self, target: Target, stage: Stage) -> Result<String> {
        Ok(Settings::from_env()?.compiler().dump(self.ir(), target, stage).map_err(KernelError::Compile)?)
    }

    /// As [`dump`](Self::dump), for the code that runs when the arguments are aligned and disjoint. On a GPU that is the
    /// kernel's fast variant, whose `assume` lines in the tile IR say what it asks of them. A CPU has only one variant.
    pub fn dump_fast(&self, target: Target, stage: Stage) -> Result<String> {
        let compiler = Settings::from_env()?.compiler();
        let ir = if compiler.makes_fast_variants(target) { self.fast_ir() } else { self.ir() };
        Ok(compiler.dump(ir, target, stage).map_err(KernelError::Compile)?)
    }
}

impl Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The instantiations of one kernel, for all its generic arguments, as a linked list that only grows.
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
    /// An empty table, for the kernel that is defined at this line.
    pub const fn new(name: &'static str, file: &'static str, line: u32) -> Self {
        Self { name, file, line, first: Link::new(), adding: Mutex::new(()) }
    }

    /// The instantiation for `function`'s generic arguments and these comptime values. The first call stages it.
    #[inline]
    pub fn get<F, Values>(
        &'static self,
        comptime: Values,
        function: F,
        specialization: impl FnOnce() -> Vec<(String, String)>,
    ) -> Result<&'static Kernel>
    where
        F: Fn(&mut ArgumentSource<'_>) + Send + Sync + 'static,
        Values: PartialEq + Send + Sync + 'static,
    {
        let key: Key<F, Values> = (PhantomData, log::variant(), comptime);
        self.find(|instance| instance.key.downcast_ref() == Some(&key)).or_else(|_| {
            std::hint::cold_path();
            let (variant, is_same) = (Variant(key.1), |a: &dyn Any, b: &dyn Any| {
                a.downcast_ref::<Key<F, Values>>() == b.downcast_ref()
            });
            self.add(Box::new(key), is_same, variant, Box::new(function), specialization())
        })
    }

    /// The first kernel whose instance matches, or else the empty link at the end of the list.
    #[inline]
    fn find(&self, matches: impl Fn(&Instance) -> bool) -> Result<&Kernel, &Link> {
        let mut link = &self.first;
        while let Some(instance) = link.get() {
            if matches(instance) {
                return Ok(&instance.kernel);
            }
            link = &instance.next;
        }
        Err(link)
    }

    /// Stages a new instantiation. It is not generic, so that it is compiled only once.
    #[cold]
    fn add(
        &self,
        key: Box<dyn Any + Send + Sync>,
        is_same: fn(&dyn Any, &dyn Any) -> bool,
        variant: Variant,
        function: Function,
        specialization: Vec<(String, String)>,
    ) -> Result<&Kernel> {
        let _adding = self.adding.lock();
        if let Ok(kernel) = self.find(|other| is_same(&*key, &*other.key)) {
            return Ok(kernel);
        }
        let location = Location { file: self.file.into(), line: self.line };
        let definition = Definition { name: self.name, location, specialization, function };
        let staged = iris_lang::kernel::Kernel::stage(definition, variant).map_err(
            |StagingError { kernel, location, cause }| KernelError::Staging { kernel, location, cause },
        )?;
        // Some keys never equal themselves, such as one that holds a NaN. The staged IR then shows that it is known.
        let known = self.find(|Instance { key: other, kernel: Kernel(kernel), .. }| {
            (**other).type_id() == (*key).type_id()
                && kernel.variant().0 == variant.0
                && kernel.ir() == staged.ir()
        });
        let new = || Box::new(Instance { key, kernel: Kernel(staged.numbered()), next: Link::new() });
        Ok(known.unwrap_or_else(|end| &end.get_or_init(new).kernel))
    }
}

/// Prints as a type's name, without its module.
pub struct TypeName(&'static str);

impl TypeName {
    /// The name of `T`.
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

/// Prints the generic and comptime arguments of an instantiation.
pub fn specialization(arguments: &[(&str, &dyn Debug)]) -> Vec<(String, String)> {
    arguments.iter().map(|(name, value)| (name.to_string(), format!("{value:?}"))).collect()
}

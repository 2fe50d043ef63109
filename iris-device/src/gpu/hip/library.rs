//! Finds libamdhip64 and its functions at run time. hip-sys gives only their types, so nothing links to the library.

use std::env;
use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};

use crate::gpu::driver::Library;

const FILES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

/// From the ROCm that a variable names, or by the loader's own search, or from ROCm's usual folder, which installers
/// often leave out of that search.
pub(super) static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| {
    let named = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let named = named.filter(|root| root.is_absolute()).map(|root| root.join("lib"));
    let folders = named.chain([PathBuf::new(), "/opt/rocm/lib".into()]);
    let files: Vec<_> = folders.flat_map(|folder| FILES.map(|file| folder.join(file))).collect();
    Library::open("hipGetErrorName", &files)
});

/// One function of the library, looked up at its first call.
pub(super) struct Symbol {
    name: &'static str,
    address: OnceLock<Option<unsafe extern "C" fn()>>,
}

impl Symbol {
    pub(super) const fn new(name: &'static str) -> Self {
        Self { name, address: OnceLock::new() }
    }

    /// The function, if the library has it. `binding` gives its type, and is never called: a call would link it.
    ///
    /// # Safety
    /// `binding` must return the declaration of the function that has this name.
    #[inline]
    pub(super) unsafe fn typed_as<F: Binding>(&self, _binding: impl FnOnce() -> F) -> Option<F::Raw> {
        // SAFETY: the address is only called with its true type, below.
        let address = self.address.get_or_init(|| unsafe { LIBRARY.as_ref().ok()?.function(self.name) });
        // SAFETY: both are pointers to functions, and C returns an enum as it does an integer.
        address.map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// The type of a function that returns `hipError_t`.
pub(super) trait Binding {
    /// The same with an integer for a result, since newer releases have codes that the enum lacks.
    type Raw: Copy;
}

/// Implements [`Binding`] for each number of parameters, up to as many as it is given.
macro_rules! bindings {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first, $($rest),*)?> Binding for unsafe extern "C" fn($($first, $($rest),*)?) -> super::sys::hipError_t {
            type Raw = unsafe extern "C" fn($($first, $($rest),*)?) -> u32;
        }
        $(bindings!($($rest)*);)?
    };
}

bindings!(A B C D E F G H I J K);

//! Ranges for AMD's profilers. `rocprofv3 --marker-trace` preloads ROCTx, so its presence is the sign of a profiler.

use std::borrow::Cow;
use std::ffi::{c_char, c_int};
use std::sync::LazyLock;

use libloading::os::unix::Library;

use super::annotation::{Annotation, Memo, plain, terminated};

pub(super) struct Roctx {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
    names: Memo<&'static str, &'static [u8]>,
}

pub(super) fn attached() -> Option<&'static Roctx> {
    static ROCTX: LazyLock<Option<Roctx>> = LazyLock::new(|| {
        let process = Library::this();
        // SAFETY: these are the signatures in roctx.h, and a preloaded library is never unloaded.
        let (push, pop) =
            unsafe { (*process.get(b"roctxRangePushA\0").ok()?, *process.get(b"roctxRangePop\0").ok()?) };
        Some(Roctx { push, pop, names: Memo::new() })
    });
    ROCTX.as_ref()
}

impl Roctx {
    pub fn push(&self, annotation: &Annotation) {
        let name = self.name(annotation);
        // SAFETY: `name` is a C string, which ROCTx copies.
        unsafe { (self.push)(name.as_ptr().cast()) };
    }

    pub fn pop(&self) {
        // SAFETY: it has no preconditions.
        unsafe { (self.pop)() };
    }

    /// ROCTx takes only a string, so the details go into it.
    fn name(&self, annotation: &Annotation) -> Cow<'static, [u8]> {
        match annotation.name {
            _ if !annotation.details.is_empty() => terminated(&annotation.parseable()).into(),
            Cow::Borrowed(name) => self.names.get(name, |name| terminated(name).leak()).into(),
            Cow::Owned(ref name) => terminated(&plain(name).collect::<String>()).into(),
        }
    }
}

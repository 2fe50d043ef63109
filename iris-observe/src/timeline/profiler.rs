//! The vendors' profilers that are attached to this process.

use std::ffi::{c_char, c_int};
use std::sync::LazyLock;

use libloading::os::unix::Library;

use super::annotation::Annotation;
use super::nvtx::Nvtx;

/// A profiler's stack of open ranges on the calling thread.
pub(super) trait Profiler: Send + Sync {
    fn push(&self, annotation: &Annotation);

    fn pop(&self);
}

pub(super) static PROFILERS: LazyLock<Vec<Box<dyn Profiler>>> =
    LazyLock::new(|| [Nvtx::attach(), Roctx::attach()].into_iter().flatten().collect());

/// `text` as a C string. A NUL inside it becomes a space.
pub(super) fn c_string(text: &str) -> Vec<u8> {
    text.bytes().map(|byte| if byte == 0 { b' ' } else { byte }).chain([0]).collect()
}

/// AMD's marker API. It takes only a name, so the details go into the name.
struct Roctx {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: extern "C" fn() -> c_int,
}

impl Roctx {
    /// `rocprofv3 --marker-trace` preloads ROCTx, so its symbols show that a profiler is attached.
    fn attach() -> Option<Box<dyn Profiler>> {
        let process = Library::this();
        // SAFETY: these are the signatures in roctx.h, and a preloaded library is never unloaded.
        let (push, pop) =
            unsafe { (*process.get(b"roctxRangePushA\0").ok()?, *process.get(b"roctxRangePop\0").ok()?) };
        Some(Box::new(Self { push, pop }))
    }
}

impl Profiler for Roctx {
    fn push(&self, annotation: &Annotation) {
        // SAFETY: the name is a C string, which ROCTx copies.
        unsafe { (self.push)(c_string(&annotation.to_xla_string()).as_ptr().cast()) };
    }

    fn pop(&self) {
        (self.pop)();
    }
}

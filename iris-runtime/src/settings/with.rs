//! Setters that chain.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use iris_compiler::Target;

use super::Settings;
use iris_device::{Allocator, DeviceKind};
use iris_observe::log::{LevelFilter, Logs, RankFilter};
use iris_observe::timeline::AnnotationLevel;

macro_rules! setters {
    ($($setter:ident($field:ident: $ty:ty) => $value:expr;)*) => {
        impl Settings {$(
            #[doc = concat!("These settings, with another [`", stringify!($field), "`](Self::", stringify!($field), ").")]
            #[must_use]
            pub fn $setter(self, $field: $ty) -> Self {
                Self { $field: $value, ..self }
            }
        )*}
    };
}

setters! {
    with_device(device: impl Into<Option<DeviceKind>>) => device.into();
    with_threads(threads: impl Into<Option<NonZeroUsize>>) => threads.into();
    with_heap_size(heap_size: usize) => heap_size;
    with_allocator(allocator: Allocator) => allocator;
    with_timeout(timeout: Duration) => timeout;
    with_cache_dir(cache_dir: impl Into<PathBuf>) => Some(cache_dir.into());
    with_cache_size(cache_size: usize) => cache_size;
    with_llvm(llvm: impl Into<PathBuf>) => Some(llvm.into());
    with_lld(lld: impl Into<PathBuf>) => Some(lld.into());
    with_bundle(bundle: impl Into<PathBuf>) => Some(bundle.into());
    with_optimize(optimize: bool) => optimize;
    with_log_level(log_level: LevelFilter) => log_level;
    with_logs(logs: Logs) => logs;
    with_log_ranks(log_ranks: RankFilter) => log_ranks;
    with_log_dir(log_dir: impl Into<PathBuf>) => Some(log_dir.into());
    with_kernel_artifacts_dir(kernel_artifacts_dir: impl Into<PathBuf>) => Some(kernel_artifacts_dir.into());
    with_dump_targets(dump_targets: impl Into<Vec<Target>>) => dump_targets.into();
    with_trace(trace: impl Into<PathBuf>) => Some(trace.into());
    with_trace_annotation_level(trace_annotation_level: AnnotationLevel) => trace_annotation_level;
}

//! Log lines and timeline events that come from inside kernels.
//!
//! Compiled kernels write raw records to a [`Ring`]. Each record starts with a number that identifies its source.

mod line;
mod ring;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use iris_ir::instrument::{Probe, Record, insert_probes};
use iris_ir::ir;
use parking_lot::Mutex;

pub use line::{ProgramLocation, stage_kernel_line, write_kernel_line};
pub use ring::{DeviceClock, Ring};

use crate::log::Variant;

/// The code in a kernel that wrote a record.
enum RecordSource {
    Line(line::KernelLine),
    Probe(Probe),
}

/// Sources are never freed, because kernels never are.
static SOURCES: Mutex<BTreeMap<u64, &'static RecordSource>> = Mutex::new(BTreeMap::new());

/// Returns the number for a source's records. It is a hash of `identity`, so that the kernel's IR and hence its cache
/// key are the same in every run. `identity` must include everything that distinguishes this source from others.
fn register(identity: impl Hash, source: RecordSource) -> u64 {
    let number = Record::site_number(BuildHasherDefault::<DefaultHasher>::default().hash_one(identity));
    SOURCES.lock().entry(number).or_insert_with(|| Box::leak(source.into()));
    number
}

/// Adds the timeline's probes to a kernel that was staged as `variant`, if that variant has them.
///
/// A kernel that writes records lists the variant among its specializations, for `recompiles` and `metadata.json`.
pub fn finish_staging(mut kernel: ir::Kernel, variant: u32) -> ir::Kernel {
    let variant = Variant(variant);
    if kernel.contains(|op| *op == ir::Op::Ring) {
        kernel.specialization.push(("log_level".into(), variant.level().to_string()));
    }
    if variant.has_probes() {
        let mut is_probed = false;
        kernel = insert_probes(kernel, &mut |probe| {
            is_probed = true;
            register(probe.clone(), RecordSource::Probe(probe))
        });
        kernel.specialization.extend(is_probed.then(|| ("annotation_level".into(), "1".into())));
    }
    kernel
}

//! Explains why a rank needed another version of a kernel.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;

use iris_ir::ir::{Kernel, Location};
use parking_lot::Mutex;

use crate::log::Origin;

type Specialization = Vec<(String, String)>;
type Function = (Origin, String, Location);

/// The versions of each function that each rank has prepared while this artifact was on.
static HISTORY: LazyLock<Mutex<HashMap<Function, Vec<Specialization>>>> = LazyLock::new(Mutex::default);

/// Says how `kernel` differs from its most similar earlier version, if it has one.
pub(super) fn explain(origin: Origin, kernel: &Kernel) -> Option<String> {
    let mut history = HISTORY.lock();
    let Location { file, line } = kernel.locations.first()?;
    let versions = history.entry((origin, kernel.name.clone(), kernel.locations[0].clone())).or_default();
    if versions.contains(&kernel.specialization) {
        return None;
    }
    let nearest = versions.iter().rev().map(|old| changes(old, &kernel.specialization)).min_by_key(Vec::len);
    versions.push(kernel.specialization.clone());
    let (name, count) = (&kernel.name, versions.len());
    Some(format!("recompiling {name} ({file}:{line}), version {count}: {}", nearest?.join("; ")))
}

fn changes(old: &Specialization, new: &Specialization) -> Vec<String> {
    fn value<'a>(of: &'a Specialization, name: &str) -> &'a str {
        of.iter().find(|(known, _)| known == name).map_or("none", |(_, value)| value)
    }
    let names: BTreeSet<_> = old.iter().chain(new).map(|(name, _)| name).collect();
    let changed = names.into_iter().filter(|name| value(old, name) != value(new, name));
    changed.map(|name| format!("{name} changed from {} to {}", value(old, name), value(new, name))).collect()
}

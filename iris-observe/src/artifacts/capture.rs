//! Artifacts as strings, for tests.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::log::{Artifact, Origin, Source};

struct Capture {
    origin: Origin,
    texts: Mutex<Vec<(Artifact, String)>>,
}

static CAPTURES: Mutex<Vec<Arc<Capture>>> = Mutex::new(Vec::new());

/// Runs `work`, and gives each artifact of the kernels that `rank` first launched in it as a string of its own, with
/// no prefixes. Other ranks, and so other tests, add nothing to them.
///
/// ```
/// # use iris_runtime as iris;
/// use iris::artifacts::{Artifact, capture};
///
/// # fn test(ctx: &impl iris::log::Source, launch: impl FnOnce() -> iris::Result<()>) -> iris::Result<()> {
/// let [before, after] = capture(ctx, [Artifact::IrPreFusion, Artifact::IrPostFusion], launch)?;
/// assert!(before.starts_with("BEFORE FUSION") && after.contains("fused"));
/// # Ok(())
/// # }
/// ```
pub fn capture<const N: usize, E>(
    rank: &impl Source,
    artifacts: [Artifact; N],
    work: impl FnOnce() -> Result<(), E>,
) -> Result<[String; N], E> {
    /// Ends the capture even if `work` panics.
    struct Active(Arc<Capture>);

    impl Drop for Active {
        fn drop(&mut self) {
            lock(&CAPTURES).retain(|capture| !Arc::ptr_eq(capture, &self.0));
        }
    }

    let texts = Mutex::new(artifacts.map(|artifact| (artifact, String::new())).into());
    let active = Active(Arc::new(Capture { origin: rank.origin(), texts }));
    lock(&CAPTURES).push(Arc::clone(&active.0));
    work()?;
    let mut texts = lock(&active.0.texts);
    Ok(std::array::from_fn(|index| std::mem::take(&mut texts[index].1)))
}

pub(super) fn wants(origin: Origin, artifact: Artifact) -> bool {
    let mut found = false;
    for_each_text(origin, artifact, |_| found = true);
    found
}

pub(super) fn add(origin: Origin, artifact: Artifact, more: &str) {
    for_each_text(origin, artifact, |text| text.extend([more.trim_end(), "\n"]));
}

fn for_each_text(origin: Origin, artifact: Artifact, mut visit: impl FnMut(&mut String)) {
    for capture in lock(&CAPTURES).iter().filter(|capture| capture.origin == origin) {
        lock(&capture.texts)
            .iter_mut()
            .filter(|(wanted, _)| *wanted == artifact)
            .for_each(|(_, text)| visit(text));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Artifacts as strings, for tests.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::log::{Artifact, Origin, Source};

/// One artifact of one rank, and its text so far. The reference dies when the capture ends, even by a panic.
type Capture = (Origin, Artifact, Weak<Mutex<String>>);

static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());

/// Runs `work`, and returns a string for each of `artifacts`, with no log prefixes. The strings cover the kernels that
/// `rank` first launched during `work`. Other ranks, and so other tests, add nothing to them.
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
    let (origin, texts) = (rank.origin(), artifacts.map(|artifact| (artifact, Arc::default())));
    CAPTURES.lock().extend(texts.iter().map(|(artifact, text)| (origin, *artifact, Arc::downgrade(text))));
    work()?;
    Ok(texts.map(|(_, text)| std::mem::take(&mut *text.lock())))
}

/// The texts of the running captures that want `artifact` from the rank.
pub(super) fn texts(origin: Origin, artifact: Artifact) -> Vec<Arc<Mutex<String>>> {
    let mut captures = CAPTURES.lock();
    captures.retain(|(.., text)| text.strong_count() > 0);
    let matching = captures.iter().filter(|(rank, wanted, _)| (*rank, *wanted) == (origin, artifact));
    matching.filter_map(|(.., text)| text.upgrade()).collect()
}

//! Counts a stream's unfinished tasks, and holds back a caller that is too far ahead of the stream.
//!
//! A fixed limit could deadlock: the running kernel may be waiting for something that the caller does after its next
//! launches. So the limit rises while the stream makes no progress. It rises ever more slowly, because the usual cause
//! is a late peer, and then more tasks only cost memory. At the ceiling the caller blocks as it would in `synchronize`,
//! until the stream moves or the kernel's wait times out.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use iris_base::Pace;
use parking_lot::Mutex;

/// The limit on the unfinished tasks of a stream that is making progress. A task takes about 200 bytes.
const MAX_TASKS: u64 = 16_384;

/// What one second without progress adds to the limit. The addition grows as the square root of the time.
const EXTRA_AFTER_A_SECOND: f64 = 65_536.0;

/// The highest limit, which is reached after a minute without progress.
const CEILING: u64 = 524_288;

/// The longest sleep of a caller that waits for room. A full queue takes longer to drain, so the stream never idles.
const POLL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Backlog {
    queued: AtomicU64,
    finished: AtomicU64,
    /// The count of finished tasks that a caller last saw on a full queue, and when it first saw that count.
    last_progress: Mutex<Option<(u64, Instant)>>,
}

impl Backlog {
    pub(super) fn count_queued(&self) {
        self.queued.fetch_add(1, Relaxed);
    }

    pub(super) fn count_finished(&self) {
        self.finished.fetch_add(1, Release);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.finished.load(Acquire) == self.queued.load(Relaxed)
    }

    /// Returns when there is room for one more task, or when `has_failed` gives true.
    pub(super) fn wait_for_room(&self, has_failed: impl Fn() -> bool) {
        Pace::sleeping(POLL).wait_at_most(Duration::MAX, || self.has_room(Instant::now) || has_failed());
    }

    fn has_room(&self, now: impl Fn() -> Instant) -> bool {
        let finished = self.finished.load(Acquire);
        let Some(excess) = (self.queued.load(Relaxed) - finished).checked_sub(MAX_TASKS) else { return true };
        let mut last_progress = self.last_progress.lock();
        last_progress.take_if(|(seen, _)| *seen != finished);
        let (_, since) = *last_progress.get_or_insert_with(|| (finished, now()));
        let extra = EXTRA_AFTER_A_SECOND * (now() - since).as_secs_f64().sqrt();
        excess < (extra as u64).min(CEILING - MAX_TASKS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_rises_only_while_the_stream_stands_still() {
        let (backlog, start) = (Backlog::default(), Instant::now());
        let fill_at = |seconds| {
            while backlog.has_room(|| start + Duration::from_secs(seconds)) {
                backlog.count_queued();
            }
            backlog.queued.load(Relaxed) - backlog.finished.load(Relaxed)
        };
        assert_eq!(fill_at(0), 16_384);
        backlog.count_finished();
        assert_eq!(fill_at(100), 16_384);
        assert_eq!(fill_at(101), 16_384 + 65_536);
        assert_eq!(fill_at(104), 16_384 + 131_072);
        backlog.count_finished();
        assert_eq!(fill_at(200), 16_384 + 131_072 - 1);
    }

    #[test]
    fn the_limit_has_a_ceiling() {
        let (backlog, start) = (Backlog { queued: 524_287.into(), ..Backlog::default() }, Instant::now());
        let next_day = || start + Duration::from_secs(86_400);
        assert!(!backlog.has_room(|| start));
        assert!(backlog.has_room(next_day));
        backlog.count_queued();
        assert!(!backlog.has_room(next_day));
    }

    #[test]
    fn a_failure_ends_the_wait_for_room() {
        let backlog = Backlog { queued: u64::MAX.into(), ..Backlog::default() };
        let start = Instant::now();
        backlog.wait_for_room(|| start.elapsed() >= 3 * POLL);
        assert!(start.elapsed() >= 3 * POLL);
    }
}

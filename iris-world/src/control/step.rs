//! The barrier of a host's ranks, which also checks that they are all in the same operation. One round is a *step*.
//!
//! Each rank adds its *share* to one word: 1 in the low bits, and a hash of its operation above them. The step is
//! complete when the word has grown by that share times the number of ranks. If it has grown by anything other than a
//! multiple of the share, two ranks disagree. So a step costs a rank the same in a world of any size, and a rank reads
//! its peers' [`Post`]s only for their payloads or for an error's message.
//!
//! Even and odd steps use different words and posts. Two sets are enough, because no rank can start step n + 2 before
//! every peer has finished with step n.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use iris_base::MAX_SLEEP;
use iris_ir::abi::MAX_RANKS;
use rustix::thread::futex;

use super::Control;
use super::cells::{Bytes, words};
use crate::operation::{MAX_ENCODED, Operation};

/// The most bytes of payload that a rank can post in one step.
pub(crate) const MAX_POST_PAYLOAD: usize = 4096;

/// The low bits of a sum of shares, which count its ranks.
const COUNT_BITS: u32 = MAX_RANKS.ilog2() + 1;

/// The words that all ranks write in a step, on a cache line of their own.
#[repr(C, align(128))]
pub(super) struct StepWords {
    /// The sums of all shares so far. They wrap around, and are never reset.
    sums: [AtomicU64; 2],
    /// The latest steps in which some rank had a payload.
    steps_with_payload: [AtomicU64; 2],
    /// The futex on which waiting ranks sleep.
    wakeups: AtomicU32,
    sleepers: AtomicU32,
}

/// What one rank brings to one step.
#[repr(C, align(128))]
pub(super) struct Post {
    /// The length of the rank's whole payload, which may take several steps.
    total: AtomicUsize,
    payload: Bytes<{ MAX_POST_PAYLOAD / 8 }>,
    operation: Bytes<{ MAX_ENCODED / 8 }>,
}

/// A rank's private count of its steps. It is the same on all ranks that agree.
#[derive(Default)]
pub(crate) struct StepCounter {
    steps: u64,
    /// What [`StepWords::sums`] are when those steps are complete.
    sums: [u64; 2],
}

/// A step at which this rank has arrived.
pub(crate) struct Step<'a> {
    control: &'a Control,
    number: u64,
    share: u64,
    sum: &'a AtomicU64,
    /// The values of `sum` before the first rank arrives, and after the last.
    start: u64,
    end: u64,
}

impl StepCounter {
    /// The number of the next step.
    pub fn next(&self) -> u64 {
        self.steps + 1
    }

    /// Arrives at the next step, with `part` of a payload of `total` bytes. The previous step must be complete.
    pub fn arrive<'a>(
        &mut self,
        control: &'a Control,
        rank: usize,
        operation: Operation,
        total: usize,
        part: &[u8],
    ) -> Step<'a> {
        self.steps += 1;
        let (number, parity, shared) = (self.steps, self.steps as usize % 2, &control.header().steps);
        let mut buffer = [0; MAX_ENCODED];
        let (encoded, post) = (operation.encode(&mut buffer), control.post(rank, number));
        post.operation.store(encoded);
        post.total.store(total, Relaxed);
        if total > 0 {
            post.payload.store(part);
            shared.steps_with_payload[parity].store(number, Relaxed);
        }

        let (sum, share, start) = (&shared.sums[parity], hash(encoded) << COUNT_BITS | 1, self.sums[parity]);
        let end = start.wrapping_add(share.wrapping_mul(control.ranks().len() as u64));
        self.sums[parity] = end;
        let is_last = sum.fetch_add(share, SeqCst).wrapping_add(share) == end;
        // This comes second, so that a rank that is stopped in between counts as late, and a timeout can name it.
        control.status(rank).step.store(number, Release);
        if is_last {
            shared.wake_sleepers();
        }
        Step { control, number, share, sum, start, end }
    }
}

/// Mixes in each word with the finaliser of SplitMix64. A weaker hash could give three sizes a sum that looks like
/// three times the middle one.
fn hash(bytes: &[u8]) -> u64 {
    words(bytes).fold(bytes.len() as u64, |hash, word| {
        let mixed = hash ^ word;
        let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    })
}

impl Step<'_> {
    /// Whether every rank has arrived with this rank's operation.
    pub fn is_complete(&self) -> bool {
        self.sum.load(SeqCst) == self.end
    }

    pub fn has_arrived(&self, rank: usize) -> bool {
        self.control.status(rank).step() >= self.number
    }

    pub fn missing_ranks(&self) -> Vec<usize> {
        self.control.ranks().iter().copied().filter(|&rank| !self.has_arrived(rank)).collect()
    }

    /// A rank that has arrived with another operation than rank `own`, and that operation in words.
    pub fn disagreeing_rank(&self, own: usize) -> Option<(usize, String)> {
        let added = self.sum.load(SeqCst).wrapping_sub(self.start);
        if added == self.share.wrapping_mul(added % (1 << COUNT_BITS)) {
            return None;
        }
        let posted = |rank| self.control.post(rank, self.number).operation.to_vec();
        let differs = |&&rank: &&usize| self.has_arrived(rank) && posted(rank) != posted(own);
        let &rank = self.control.ranks().iter().find(differs)?;
        Some((rank, self.control.posted_operation(rank, self.number)))
    }

    /// A rank that has left the world without arriving.
    pub fn departed_rank(&self) -> Option<usize> {
        self.control.first_to_leave()?;
        // A rank may arrive and then leave at any time, so the two are read in the other order.
        let has_departed = |&rank: &usize| self.control.status(rank).has_left() && !self.has_arrived(rank);
        self.control.ranks().iter().copied().find(has_departed)
    }

    /// Sleeps until the step is complete or a rank has failed or left, but for at most [`MAX_SLEEP`].
    pub fn sleep(&self) {
        let StepWords { wakeups, sleepers, .. } = &self.control.header().steps;
        let seen = wakeups.load(SeqCst);
        sleepers.fetch_add(1, SeqCst);
        if !self.is_complete() && self.departed_rank().is_none() && self.control.first_to_fail().is_none() {
            // The caller polls again however the sleep ends.
            let _ = futex::wait(wakeups, futex::Flags::empty(), seen, MAX_SLEEP.try_into().ok().as_ref());
        }
        sleepers.fetch_sub(1, SeqCst);
    }

    /// Whether any rank came to this complete step with a payload.
    pub fn has_payload(&self) -> bool {
        self.control.header().steps.steps_with_payload[self.number as usize % 2].load(Relaxed) == self.number
    }

    /// Appends `rank`'s part to `received`, and returns the length of its whole payload. The step must be complete.
    pub fn read_payload(&self, rank: usize, received: &mut Vec<u8>) -> usize {
        let post = self.control.post(rank, self.number);
        let total = post.total.load(Relaxed);
        if received.len() < total {
            post.payload.append_to(received);
        }
        total
    }
}

impl Control {
    /// In words, the operation with which `rank` arrived at `step`, which must be one of its last two.
    pub fn posted_operation(&self, rank: usize, step: u64) -> String {
        Operation::describe(&self.post(rank, step).operation.to_vec())
    }
}

impl StepWords {
    /// Ends every [`Step::sleep`]. The news must have been stored with sequential consistency before this.
    pub fn wake_sleepers(&self) {
        if self.sleepers.load(SeqCst) != 0 {
            self.wakeups.fetch_add(1, SeqCst);
            // It can fail only for a bad address.
            let _ = futex::wake(&self.wakeups, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_host_completes_a_step_only_if_all_ranks_agree() {
        let ranks = Vec::from_iter(0..MAX_RANKS);
        let control = Control::create(&ranks).unwrap();
        let mut counters = Vec::from_iter(ranks.iter().map(|_| StepCounter::default()));
        let mut arrive = |rank: usize, size| {
            counters[rank].arrive(&control, rank, Operation::new("zeros").sized(None, size), 0, &[])
        };
        for size in 0..5 {
            let completions = ranks.iter().filter(|&&rank| arrive(rank, size).is_complete());
            assert!(completions.eq([&(MAX_RANKS - 1)]));
        }
        // The sizes have the same sum as if all were 2.
        let steps = Vec::from_iter(ranks.iter().map(|&rank| arrive(rank, *[1, 3].get(rank).unwrap_or(&2))));
        assert!(!steps.iter().any(Step::is_complete));
        assert_eq!(steps[9].disagreeing_rank(9), Some((0, "zeros(1)".into())));
    }
}

//! A barrier across ranks, inside a kernel.

use iris_base::name_ranks;
use iris_ir::abi::MAX_RANKS;
use iris_macros::{builtin, primitive};

use super::signal::{Deadline, poll};
use super::{
    Comparison, Description, Rank, Relaxed, Release, Scope, Symmetric, atomic, program_counts, rank,
};
use crate::stage::{record, staged};

/// A barrier for all programs of all ranks of a host. `Context::kernel_barrier` allocates it.
///
/// It can be used any number of times, in any number of launches.
#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    data: Symmetric<u64>,
}

record!([] Barrier { data });

impl Barrier {
    /// Two words, which alternate between rounds. In each round every rank adds its [`mark`] to one of them. They wrap
    /// around, so they need no reset. With a single word, a rank that is one round ahead would release its next writes
    /// to a slow rank, and the race checker would miss races between the two.
    const RANKS_ARRIVED: usize = 0;
    /// The words from here on are this rank's own, so they avoid the cache line that peers write.
    const PROGRAMS_ARRIVED: usize = 16;
    const ROUNDS_DONE: usize = 17;
    /// The sum of all ranks' marks.
    const ALL_MARKS: usize = 18;
    /// The list of the host's ranks, which takes all the remaining words.
    const RANKS: usize = 32;
}

/// The most words that a barrier needs.
pub const BARRIER_WORDS: usize = Barrier::RANKS + MAX_RANKS;

/// The initial words of a barrier among `ranks`.
pub fn barrier_initial_words(ranks: &[Rank]) -> Vec<u64> {
    let ranks = ranks.iter().map(|rank| rank.index() as u64);
    let mut words = [0; Barrier::RANKS];
    words[Barrier::ALL_MARKS] = ranks.clone().map(mark).sum();
    words.into_iter().chain(ranks).collect()
}

/// The barrier in `words`, which must start as [`barrier_initial_words`] on every rank.
#[inline]
pub fn barrier(words: Symmetric<u64>) -> Barrier {
    Barrier { data: words }
}

#[builtin]
impl Barrier {
    /// Waits until every program of every rank of this host has arrived. Each then sees all their earlier writes.
    ///
    /// A grid of more than one program must be cooperative, or the launch is refused. Past the deadline, the program
    /// faults and names the late ranks.
    pub fn wait(self) {
        require_cooperation();
        let (x, y, z) = program_counts();
        let rounds_done = atomic(self.data.at(Self::ROUNDS_DONE)).scope(Scope::Device).ordering(Relaxed);
        let programs_arrived = atomic(self.data.at(Self::PROGRAMS_ARRIVED)).scope(Scope::Device);

        let round = rounds_done.load() + 1;
        let ranks_arrived = self.data.at(Self::RANKS_ARRIVED + round as usize % 2);
        if programs_arrived.fetch_add(1) + 1 == (x * y * z) as u64 {
            programs_arrived.ordering(Relaxed).store(0);
            rounds_done.store(round);
            for place in Self::RANKS..self.data.len() {
                let theirs = ranks_arrived.on(Rank::new(self.data[place] as usize));
                theirs.window.base.require_atomics("Barrier::wait");
                atomic(theirs).ordering(Release).fetch_add(mark(rank().index() as u64));
            }
        }
        // The word cannot pass this value before the program has seen it: no rank can be two rounds ahead.
        let complete = ((round + 1) >> 1).wrapping_mul(self.data[Self::ALL_MARKS]);
        poll(ranks_arrived, complete, Comparison::Eq, NAMES_LATE_RANKS);
    }
}

/// The low bits of a sum of marks count its ranks.
const COUNT_BITS: u64 = MAX_RANKS.ilog2() as u64 + 1;

/// Above the count, each rank below this has a bit of its own. The numbers of higher ranks are summed above those bits.
const RANKS_WITH_A_BIT: u64 = 32;

const NAMES_LATE_RANKS: Deadline =
    Deadline::Described(Description { name: "barrier", describe: name_late_ranks });

/// The number that a rank adds when it arrives. Marks differ, so after a timeout the amount that is missing from the
/// barrier's word identifies the late ranks. A barrier that succeeds pays nothing for this.
#[builtin]
fn mark(rank: u64) -> u64 {
    let identity = if rank < RANKS_WITH_A_BIT { 1_u64 << rank } else { rank << RANKS_WITH_A_BIT };
    (identity << COUNT_BITS) + 1
}

fn name_late_ranks([seen, complete]: [u64; 2]) -> String {
    let lacking = complete.wrapping_sub(seen);
    let (count, identities) = (lacking as usize % (1 << COUNT_BITS), lacking >> COUNT_BITS);
    let mut late: Vec<_> =
        (0..RANKS_WITH_A_BIT as usize).filter(|rank| identities >> rank & 1 != 0).collect();
    if count == late.len() + 1 {
        late.push((identities >> RANKS_WITH_A_BIT) as usize);
    }
    let who = match count.saturating_sub(late.len()) {
        0 => name_ranks(&late),
        others if late.is_empty() => format!("{others} ranks"),
        others => format!("{} and {others} others", name_ranks(&late)),
    };
    format!("{who} did not reach the barrier")
}

#[primitive]
fn require_cooperation() {
    staged!(|recorder| recorder.needs_cooperation = true);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_word_lacks_names_the_late_ranks() {
        let named = |late: &[u64]| {
            // The word has just wrapped around.
            let (complete, lacking) = (5_u64, late.iter().copied().map(mark).sum());
            name_late_ranks([complete.wrapping_sub(lacking), complete])
                .replace(" did not reach the barrier", "")
        };
        assert_eq!(named(&[0]), "rank 0");
        assert_eq!(named(&[16_383]), "rank 16383");
        assert_eq!(named(&[1, 2, 3, 31, 32]), "ranks 1-3, 31, 32");
        assert_eq!(named(&[4, 40, 41]), "rank 4 and 2 others");
        assert_eq!(named(&Vec::from_iter(16_128..16_384)), "256 ranks");
    }
}

//! A barrier across ranks, inside a kernel.

use iris_base::name_ranks;
use iris_ir::abi::MAX_RANKS;
use iris_ir::ir::Cause;
use iris_macros::{builtin, primitive};

use super::check::check;
use super::poll::{Wait, try_poll};
use super::{
    Comparison, Description, Rank, Relaxed, Release, Scope, Symmetric, Tile, atomic, fence, load,
    program_counts, select, sum,
};
use crate::stage::{record, staged};

/// A barrier for all programs of all ranks of a host. `Context::kernel_barrier` allocates it.
///
/// It can be used any number of times, in any number of launches, and over links that lack atomics.
#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    data: Symmetric<u32>,
}

record!([] Barrier { data });

impl Barrier {
    /// The first words are this rank's own, so they avoid the cache lines that peers write.
    const PROGRAMS_ARRIVED: usize = 0;
    const ROUNDS_DONE: usize = 1;
    /// This rank's place in the list.
    const OWN_PLACE: usize = 2;
    /// Two rows of flags, which alternate between rounds. Each rank writes the round's number to its own flag on every
    /// rank. With a single row, a rank that is one round ahead would release its next writes to a slow rank, and the race
    /// checker would miss races between the two.
    const FLAGS: usize = 32;
    /// The list of the host's ranks, which takes all the remaining words.
    const RANKS: usize = Self::FLAGS + 2 * MAX_RANKS;
}

/// The most words that a barrier needs.
pub const BARRIER_WORDS: usize = Barrier::RANKS + MAX_RANKS;

/// How many flags are polled at once: one for each thread of a warp.
const FLAGS_AT_ONCE: usize = 32;

/// The initial words that rank `own` has for a barrier among `ranks`.
pub fn barrier_initial_words(ranks: &[Rank], own: Rank) -> Vec<u32> {
    let mut words = vec![0; Barrier::RANKS];
    words[Barrier::OWN_PLACE] = ranks.iter().take_while(|&&rank| rank != own).count() as u32;
    words.extend(ranks.iter().map(|rank| rank.index() as u32));
    words
}

/// The barrier in `words`, which must start as [`barrier_initial_words`] on every rank.
#[inline]
pub fn barrier(words: Symmetric<u32>) -> Barrier {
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
        let ranks = self.data.slice(Self::RANKS..self.data.len());

        let round = rounds_done.load().wrapping_add(1);
        let row = Self::FLAGS + round as usize % 2 * MAX_RANKS;
        let flags = self.data.slice(row..row + ranks.len());
        if x * y * z == 1 || programs_arrived.fetch_add(1) as usize + 1 == x * y * z {
            programs_arrived.ordering(Relaxed).store(0);
            rounds_done.store(round);
            let own_flag = flags.at(self.data[Self::OWN_PLACE] as usize);
            fence(Release, Scope::System);
            for place in 0..ranks.len() {
                atomic(own_flag.on(Rank::new(ranks[place] as usize))).ordering(Relaxed).store(round);
            }
        }
        // A flag keeps this value until the program has seen it: no rank can be two rounds ahead.
        for first in (0..flags.len()).step_by(FLAGS_AT_ONCE) {
            let (seen, gave_up) =
                try_poll(flags.tile::<FLAGS_AT_ONCE>(first), round, comptime!(Wait::new(Comparison::Eq)));
            if gave_up {
                let mut late = 0_u64;
                for at in (first..flags.len()).step_by(FLAGS_AT_ONCE) {
                    let now = atomic(flags.tile::<FLAGS_AT_ONCE>(at)).ordering(Relaxed).load();
                    let is_late = select(at == first, seen, now).ne(round);
                    late += sum(marks(load(ranks.tile::<FLAGS_AT_ONCE>(at))).mask(is_late));
                }
                check(true, late as usize, 0_usize, RANKS_ARE_LATE);
            }
        }
    }
}

/// The low bits of a sum of marks count its ranks.
const COUNT_BITS: u32 = MAX_RANKS.ilog2() + 1;

/// Above the count, each rank below this has a bit of its own. The numbers of higher ranks are summed above those bits.
const RANKS_WITH_A_BIT: u32 = 32;

const RANKS_ARE_LATE: Cause =
    Cause::DescribedTimeout(Description { name: "barrier", describe: name_late_ranks });

/// A number for each rank. A fault has room for only two numbers, so it gives the sum of the late ranks' marks.
#[builtin]
fn marks<const N: usize>(ranks: Tile<u32, N>) -> Tile<u64, N> {
    let own_bit = Tile::<u64, N>::splat(1) << (ranks % RANKS_WITH_A_BIT);
    let identity = select(ranks.lt(RANKS_WITH_A_BIT), own_bit, ranks.cast::<u64>() << RANKS_WITH_A_BIT);
    (identity << COUNT_BITS) + 1
}

fn name_late_ranks([lacking, _]: [u64; 2]) -> String {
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
    fn a_sum_of_marks_names_the_late_ranks() {
        let named = |late: &[u32]| {
            let lacking = late.iter().map(|&rank| sum(marks(Tile::<u32, 1>::splat(rank)))).sum();
            name_late_ranks([lacking, 0]).replace(" did not reach the barrier", "")
        };
        assert_eq!(named(&[0]), "rank 0");
        assert_eq!(named(&[16_383]), "rank 16383");
        assert_eq!(named(&[1, 2, 3, 31, 32]), "ranks 1-3, 31, 32");
        assert_eq!(named(&[4, 40, 41]), "rank 4 and 2 others");
        assert_eq!(named(&Vec::from_iter(16_128..16_384)), "256 ranks");
    }
}

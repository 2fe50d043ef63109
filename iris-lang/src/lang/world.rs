//! Ranks, as kernels and the host name them.

use std::fmt;

use iris_ir::ir::{Cause, Op, Query, Scalar, Type};
use iris_macros::{builtin, primitive};

use super::check::check;
use super::program::query;
use crate::reference::{AnyOperand, Program};
use crate::stage::{Computed, LoopRange, Parameter, WordReader, WordWriter, staged};

/// One member of the world. It is a distinct type, so that an index or a count cannot be passed by mistake.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Rank(usize);

#[primitive]
impl Rank {
    /// The rank with this number. A kernel that accesses a rank outside the world, or on another host, faults.
    #[inline]
    pub fn new(index: usize) -> Self {
        staged!(|_recorder, index| index);
        Self(index)
    }

    /// The rank's number, from zero.
    #[inline]
    pub fn index(self) -> usize {
        let rank = self;
        staged!(|_recorder, rank| rank);
        rank.0
    }
}

/// The rank that runs this program.
#[builtin]
pub fn rank() -> Rank {
    Rank::new(query(Query::Rank))
}

/// The number of ranks.
#[builtin]
pub fn world_size() -> usize {
    query(Query::WorldSize)
}

/// Whether `rank` is on this host, so that kernels can reach its memory.
#[builtin]
pub fn is_on_this_host(rank: Rank) -> bool {
    rank.index() < reach(rank.index())
}

/// A number that is greater than `rank` if, and only if, that rank is on this host.
#[primitive]
pub(super) fn reach(rank: usize) -> usize {
    staged!(|recorder, rank| recorder.builder.value(Op::Reach(rank.data), Scalar::U64));
    Program::current().environment().peers.get(rank).map_or(0, |peer| peer.reach())
}

/// Whether atomic updates and signals work on the memory of `peer`, a rank of this host. Over a link that lacks them,
/// such as PCIe between two GPUs, they fault. Atomic loads and stores, packets and watches work over any link.
#[builtin]
pub fn has_atomics(peer: Rank) -> bool {
    check(peer.index() >= reach(peer.index()), peer.index(), 0_usize, Cause::RankOutOfRange);
    !lacks_atomics(peer.index())
}

/// Host memory supports every atomic operation.
#[primitive]
fn lacks_atomics(rank: usize) -> bool {
    staged!(|recorder, rank| recorder.builder.value(Op::LacksAtomics(rank.data), Scalar::Bool));
    false
}

/// The rank after this one, in a ring.
#[builtin]
pub fn next_rank() -> Rank {
    let next = rank().index() + 1;
    Rank::new(if next == world_size() { 0 } else { next })
}

/// The rank before this one, in a ring.
#[builtin]
pub fn previous_rank() -> Rank {
    let own = rank().index();
    Rank::new(if own == 0 { world_size() } else { own } - 1)
}

/// Every rank in order, for a `for` loop.
#[builtin]
pub fn ranks() -> Ranks {
    Ranks { start: 0, end: world_size() }
}

/// The result of [`ranks()`].
#[derive(Clone, Debug)]
pub struct Ranks {
    start: usize,
    end: usize,
}

impl Iterator for Ranks {
    type Item = Rank;

    fn next(&mut self) -> Option<Rank> {
        (self.start..self.end).next().inspect(|_| self.start += 1).map(Rank)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.start..self.end).size_hint()
    }
}

impl DoubleEndedIterator for Ranks {
    fn next_back(&mut self) -> Option<Rank> {
        (self.start..self.end).next_back().inspect(|_| self.end -= 1).map(Rank)
    }
}

impl ExactSizeIterator for Ranks {}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rank({})", self.0)
    }
}

impl LoopRange for Ranks {
    type Item = Rank;

    fn ends(&self) -> [&dyn AnyOperand; 2] {
        [&self.start, &self.end]
    }
}

impl AnyOperand for Rank {
    fn erased_type(&self) -> Type {
        self.0.erased_type()
    }

    fn lane(&self, number: usize) -> Option<u128> {
        self.0.lane(number)
    }

    fn set_lane(&mut self, number: usize, bits: Option<u128>) {
        self.0.set_lane(number, bits);
    }
}

// SAFETY: a rank is a `usize`.
unsafe impl Computed for Rank {}

impl Parameter for Rank {
    #[inline]
    fn write(self, words: &mut WordWriter<'_>) {
        self.0.write(words);
    }

    fn read(words: &mut WordReader<'_>) -> Self {
        Self(usize::read(words))
    }
}

//! Ranks, as kernels and the host name them.

use std::fmt;

use iris_ir::ir::{Op, Query, Scalar};
use iris_macros::{iris_fn, primitive};

use super::program::query;
use crate::kernel::{Parameter, WordReader, WordWriter};
use crate::reference::Program;
use crate::stage::{Computed, Data, Node, Recorder, staged};

/// One member of the world. It is a type of its own so that an index or a count cannot be taken for one.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Rank(usize);

#[primitive]
impl Rank {
    /// The rank with this number. A kernel that reaches for a rank outside the world, or on another host, faults.
    #[inline]
    #[track_caller]
    pub fn new(index: usize) -> Self {
        staged!(|_recorder, index| index);
        Self(index)
    }

    /// Its number, from zero.
    #[inline]
    #[track_caller]
    pub fn index(self) -> usize {
        let rank = self;
        staged!(|_recorder, rank| rank);
        rank.0
    }
}

/// The rank that runs this program.
#[iris_fn]
#[track_caller]
pub fn rank() -> Rank {
    Rank::new(query(Query::Rank))
}

/// The number of ranks.
#[iris_fn]
#[track_caller]
pub fn world_size() -> usize {
    query(Query::WorldSize)
}

/// Whether `rank` is on this host, so that kernels can reach its memory.
#[iris_fn]
#[track_caller]
pub fn is_on_this_host(rank: Rank) -> bool {
    rank.index() < reach(rank.index())
}

/// A number that is greater than `rank` only if that is on this host.
#[primitive]
#[track_caller]
pub(super) fn reach(rank: usize) -> usize {
    staged!(|recorder, rank| recorder.builder.value(Op::Reach(rank.data), Scalar::U64));
    Program::current().environment().peers.get(rank).map_or(0, |peer| peer.reach())
}

/// The rank after this one, in a ring.
#[iris_fn]
#[track_caller]
pub fn next_rank() -> Rank {
    let next = rank().index() + 1;
    Rank::new(if next == world_size() { 0 } else { next })
}

/// The rank before this one, in a ring.
#[iris_fn]
#[track_caller]
pub fn previous_rank() -> Rank {
    let own = rank().index();
    Rank::new(if own == 0 { world_size() } else { own } - 1)
}

/// Every rank in order, for a `for` loop.
#[iris_fn]
#[track_caller]
pub fn ranks() -> Ranks {
    Ranks { start: 0, end: world_size() }
}

/// What [`ranks()`] gives.
#[derive(Clone, Debug)]
pub struct Ranks {
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Iterator for Ranks {
    type Item = Rank;

    fn next(&mut self) -> Option<Rank> {
        (self.start < self.end).then(|| {
            self.start += 1;
            Rank(self.start - 1)
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.start..self.end).size_hint()
    }
}

impl DoubleEndedIterator for Ranks {
    fn next_back(&mut self) -> Option<Rank> {
        (self.start < self.end).then(|| {
            self.end -= 1;
            Rank(self.end)
        })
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

impl Data for Rank {
    fn dummy() -> Self {
        Self(0)
    }

    fn settle(&self, node: Node, recorder: &mut Recorder) -> Node {
        self.0.settle(node, recorder)
    }
}

impl Computed for Rank {
    const ELEMENT: Scalar = Scalar::U64;
}

impl Parameter for Rank {
    fn declare(&self, name: &str, recorder: &mut Recorder) -> Node {
        self.0.declare(name, recorder)
    }

    #[inline]
    fn write(self, words: &mut WordWriter<'_>) {
        self.0.write(words);
    }

    fn read(words: &mut WordReader<'_>) -> Self {
        Self(usize::read(words))
    }
}

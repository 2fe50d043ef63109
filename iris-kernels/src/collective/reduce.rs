//! `all_reduce`, `reduce_scatter` and `reduce`, and the checks of their arguments.

use std::marker::PhantomData;

use iris::log::entry;
use iris::prelude::*;
use iris::{AsSpan, Result};

use super::arguments::{count_of, is_in_place, refusal, require_count};
use super::call::Kind;
use super::local_reduce::{All, Reducer, Reduction, Usual};
use super::span::Data;
use super::{Group, ReduceOp, Reducible};

/// A way to all-reduce. But for `Atomic`, each gives every member the same bits on every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Each member sends all its values to every other, and reduces them all. It has the least latency.
    OneShot,
    /// Each member reduces one shard, and writes it to all. It moves the least data, and gives `OneShot`'s bits.
    TwoShot,
    /// Shards pass from each member to the next, so data crosses only the links of a ring.
    Ring,
    /// Members combine their values into each shard's owner with atomic operations, in any order. All get the same
    /// bits, but for floats those may differ from run to run. It takes no 128-bit integers.
    Atomic,
}

impl Algorithm {
    pub(super) const ALL: [Self; 4] = [Self::OneShot, Self::TwoShot, Self::Ring, Self::Atomic];
}

impl Group {
    /// Sets every member's `dst` to the reduction of all members' `src`, element by element. In place, they are the same.
    #[inline]
    #[track_caller]
    pub fn all_reduce<T: Reducible>(
        &self,
        src: &impl AsSpan<T>,
        dst: &impl AsSpan<T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.all_reduce_data(Data::of(src)?, Data::of(dst)?, op, None, &Usual::<T>(PhantomData))
    }

    /// [`all_reduce`](Self::all_reduce) by this algorithm, which all members must give.
    #[track_caller]
    pub fn all_reduce_with<T: Reducible>(
        &self,
        src: &impl AsSpan<T>,
        dst: &impl AsSpan<T>,
        op: ReduceOp,
        algorithm: Algorithm,
    ) -> Result<()> {
        self.all_reduce_data(Data::of(src)?, Data::of(dst)?, op, Some(algorithm), &All::<T>(PhantomData))
    }

    /// Reduces as [`all_reduce`](Self::all_reduce) does, and gives each member one block of the result. `src` has a block
    /// of `dst`'s length for each member. In place, `dst` is this member's block of `src`.
    #[inline]
    #[track_caller]
    pub fn reduce_scatter<T: Reducible>(
        &self,
        src: &impl AsSpan<T>,
        dst: &impl AsSpan<T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.reduce_scatter_data(Data::of(src)?, Data::of(dst)?, op, &Usual::<T>(PhantomData))
    }

    /// Reduces as [`all_reduce`](Self::all_reduce) does, but only into `root`'s `dst`. The other members' is left alone,
    /// and may have any length.
    #[track_caller]
    pub fn reduce<T: Reducible>(
        &self,
        src: &impl AsSpan<T>,
        dst: &impl AsSpan<T>,
        op: ReduceOp,
        root: Rank,
    ) -> Result<()> {
        self.reduce_data(Data::of(src)?, Data::of(dst)?, op, root, &Usual::<T>(PhantomData))
    }

    #[entry(module = Collective, name = "all_reduce", source = self.stream(), skip(forced, kernels), fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst), algorithm = self.algorithm_for(src, forced)))]
    fn all_reduce_data(
        &self,
        src: Data,
        dst: Data,
        op: ReduceOp,
        forced: Option<Algorithm>,
        kernels: &'static dyn Reducer,
    ) -> Result<()> {
        count_of("all_reduce", src, dst, [1, 1])?;
        is_in_place("all_reduce", src, dst, 0)?;
        let (job, algorithm) = (Reduction::new(src, dst, op, kernels), self.algorithm_for(src, forced));
        if algorithm == Algorithm::Atomic && src.element.bytes() > 8 {
            return Err(refusal("all_reduce", format_args!("128-bit integers have no atomic operations")));
        }
        let Some(across) = &self.across else { return self.local.all_reduce(&job, algorithm) };
        if matches!(algorithm, Algorithm::Ring | Algorithm::Atomic) {
            return Err(refusal(
                "all_reduce",
                format_args!(
                    "{algorithm:?} works within one host, and the group spans {}; use OneShot or TwoShot",
                    across.hosts()
                ),
            ));
        }
        let session = across.start(&self.local, job.call(Kind::AllReduce, src.len()).by(algorithm))?;
        if algorithm == Algorithm::OneShot {
            session.all_reduce_by_doubling(&job)
        } else {
            session.all_reduce(&job)
        }
    }

    #[entry(module = Collective, name = "reduce_scatter", source = self.stream(), skip(kernels), fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn reduce_scatter_data(
        &self,
        src: Data,
        dst: Data,
        op: ReduceOp,
        kernels: &'static dyn Reducer,
    ) -> Result<()> {
        let count = count_of("reduce_scatter", src, dst, [self.size(), 1])?;
        is_in_place("reduce_scatter", dst, src, self.index() * count)?;
        let job = Reduction::new(src, dst, op, kernels);
        let Some(across) = &self.across else { return self.local.reduce_scatter(&job) };
        across.start(&self.local, job.call(Kind::ReduceScatter, count))?.reduce_scatter(&job)
    }

    #[entry(module = Collective, name = "reduce", source = self.stream(), skip(kernels), fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn reduce_data(
        &self,
        src: Data,
        dst: Data,
        op: ReduceOp,
        root: Rank,
        kernels: &'static dyn Reducer,
    ) -> Result<()> {
        let place = self.place_of("reduce", "root", root)?;
        require_count("reduce", src.len())?;
        if place == self.index() {
            count_of("reduce", src, dst, [1, 1])?;
            is_in_place("reduce", src, dst, 0)?;
        }
        let job = Reduction::new(src, dst, op, kernels);
        let Some(across) = &self.across else { return self.local.reduce(&job, place, root) };
        across.start(&self.local, job.call(Kind::Reduce, src.len()).rooted(root))?.reduce(&job, place)
    }

    #[inline]
    fn algorithm_for(&self, src: Data, forced: Option<Algorithm>) -> Algorithm {
        forced.unwrap_or_else(|| match &self.across {
            None => self.local.algorithm_for(src.bytes.len()),
            Some(across) => across.algorithm_for(src.bytes.len()),
        })
    }
}

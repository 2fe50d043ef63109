//! `all_reduce`, `reduce_scatter` and `reduce`, and the checks of their arguments.

use iris::log::entry;
use iris::prelude::*;
use iris::{AsSpan, Result};

use super::arguments::{block_len, check_count, check_same_len, is_in_place};
use super::call::Kind;
use super::local_reduce::{KernelsFor, Reduction};
use super::multi_host::Collective;
use super::span::DynSpan;
use super::{Group, ReduceOp, Reducible};
use crate::error::ensure;

/// An all-reduce algorithm. Each gives all members the same bits, and except for `Atomic` the same on every run.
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
    /// bits, but for floats those may differ from run to run. It takes no 128-bit integers. If a link between two
    /// members carries no atomics, all members run `TwoShot` in its place.
    Atomic,
}

impl Algorithm {
    pub(super) const ALL: [Self; 4] = [Self::OneShot, Self::TwoShot, Self::Ring, Self::Atomic];
}

impl Group {
    /// Sets every member's `dst` to the reduction of all members' `src`, element by element. In place, `src` is `dst`.
    #[inline]
    #[track_caller]
    pub fn all_reduce<T: Reducible>(
        &self,
        src: &impl AsSpan<T>,
        dst: &impl AsSpan<T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.all_reduce_dyn(&Reduction::of(src, dst, op)?, None)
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
        let job = Reduction::new(DynSpan::of(src)?, DynSpan::of(dst)?, op, KernelsFor::<T, true>::ERASED);
        self.all_reduce_dyn(&job, Some(algorithm))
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
        self.reduce_scatter_dyn(&Reduction::of(src, dst, op)?)
    }

    /// Reduces as [`all_reduce`](Self::all_reduce) does, but only into `root`'s `dst`. The other members' `dst` is not
    /// written, and may have any length.
    #[track_caller]
    pub fn reduce<T: Reducible>(
        &self,
        src: &impl AsSpan<T>,
        dst: &impl AsSpan<T>,
        op: ReduceOp,
        root: Rank,
    ) -> Result<()> {
        self.reduce_dyn(&Reduction::of(src, dst, op)?, root)
    }

    #[entry(module = Collective, name = "all_reduce", skip(job, forced), fields(src = job.src, dst = job.dst, op = job.method.op, replica_groups = self.replica_groups(), in_place = job.src.overlaps(job.dst), algorithm = self.algorithm_for(job.src, forced)))]
    fn all_reduce_dyn(&self, job: &Reduction, forced: Option<Algorithm>) -> Result<()> {
        const NAME: &str = "all_reduce";
        check_same_len(NAME, job.src, job.dst)?;
        let (local, count, algorithm) = (&self.local, job.src.len(), self.algorithm_for(job.src, forced));
        let is_atomic = algorithm == Algorithm::Atomic;
        ensure!(!is_atomic || job.src.dtype.bytes() <= 8, NAME, "128-bit integers have no atomic operations");
        let call = job.call(Kind::AllReduce, count).with_algorithm(algorithm);
        let Some(multi_host) = &self.multi_host else { return local.all_reduce(job, call, algorithm) };
        ensure!(
            matches!(algorithm, Algorithm::OneShot | Algorithm::TwoShot),
            NAME,
            "{algorithm:?} works within one host, and the group spans {}; use OneShot or TwoShot",
            multi_host.topology.hosts.len()
        );
        let session = multi_host.start(local, call)?;
        match algorithm {
            Algorithm::OneShot => session.all_reduce_by_doubling(job),
            _ => session.pipeline(Collective::AllReduce, Some(job), job.dst, count),
        }
    }

    #[entry(module = Collective, name = "reduce_scatter", skip(job), fields(src = job.src, dst = job.dst, op = job.method.op, replica_groups = self.replica_groups(), in_place = job.src.overlaps(job.dst)))]
    fn reduce_scatter_dyn(&self, job: &Reduction) -> Result<()> {
        let count = block_len("reduce_scatter", job.src, job.dst, [self.size(), 1])?;
        is_in_place("reduce_scatter", job.dst, job.src, self.index() * count)?;
        let call = job.call(Kind::ReduceScatter, count);
        let Some(multi_host) = &self.multi_host else { return self.local.reduce_scatter(job, call) };
        multi_host.start(&self.local, call)?.pipeline(Collective::ReduceScatter, Some(job), job.dst, count)
    }

    #[entry(module = Collective, name = "reduce", skip(job, root), fields(src = job.src, dst = job.dst, op = job.method.op, root = root, replica_groups = self.replica_groups(), in_place = job.src.overlaps(job.dst)))]
    fn reduce_dyn(&self, job: &Reduction, root: Rank) -> Result<()> {
        let (index, count) = (self.index_of("reduce", "root", root)?, job.src.len());
        check_count("reduce", count)?;
        if index == self.index() {
            check_same_len("reduce", job.src, job.dst)?;
        }
        let Some(multi_host) = &self.multi_host else { return self.local.reduce(job, index, root) };
        let call = job.call(Kind::Reduce, count).with_root(root);
        multi_host.start(&self.local, call)?.pipeline(Collective::Reduce(index), Some(job), job.dst, count)
    }

    /// The choice does not depend on where the buffers are, so all members make the same one.
    #[inline]
    fn algorithm_for(&self, src: DynSpan, forced: Option<Algorithm>) -> Algorithm {
        let is_small = match &self.multi_host {
            None => self.local.is_small(src.bytes.len(), self.local.size - 1),
            Some(multi_host) => src.bytes.len() <= multi_host.topology.max_doubling_bytes(),
        };
        forced.unwrap_or(if is_small { Algorithm::OneShot } else { Algorithm::TwoShot })
    }
}

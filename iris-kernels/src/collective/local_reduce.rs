//! Chooses and launches the kernel of a reduction among the members of one host.

use std::marker::PhantomData;

use iris::deadlock::Peers;
use iris::kernel::{Kernel, Queue};
use iris::log::line;
use iris::prelude::*;
use iris::{AsSpan, Result, network};

use super::Algorithm::{self, Atomic, OneShot, Ring, TwoShot};
use super::call::{CallWord, Kind};
use super::local::{LocalGroup, protocol_name};
use super::local_exchange::CopyKernel;
use super::loops::ReduceConfig;
use super::multi_host::kernels::TotalKernels;
use super::reduce_kernels::{Delivery, Shares, all_reduce_two_shot, reduce_direct, reduce_one_shot};
use super::ring_kernels::{all_reduce_atomic, all_reduce_ring};
use super::span::DynSpan;
use super::total::Accumulation;
use super::{Protocol, ReduceOp, Reducible};
use KernelChoice::{Direct, Staged};

/// The arguments of one reduction, with their element type erased.
#[derive(Clone, Copy)]
pub(super) struct Reduction<'a> {
    pub src: DynSpan<'a>,
    pub dst: DynSpan<'a>,
    /// The kernels within a host use only `method.op`, because they always keep the scaled sum if the type needs one.
    pub method: Accumulation,
    pub kernels: &'static dyn ReduceKernels,
}

impl<'a> Reduction<'a> {
    #[inline]
    pub fn new(
        src: DynSpan<'a>,
        dst: DynSpan<'a>,
        op: ReduceOp,
        kernels: &'static dyn ReduceKernels,
    ) -> Self {
        Self { src, dst, method: Accumulation::new(op, src.dtype), kernels }
    }

    #[inline]
    pub fn of<T: Reducible>(src: &'a impl AsSpan<T>, dst: &'a impl AsSpan<T>, op: ReduceOp) -> Result<Self> {
        Ok(Self::new(DynSpan::of(src)?, DynSpan::of(dst)?, op, KernelsFor::<T>::ERASED))
    }

    #[inline]
    pub fn call(&self, kind: Kind, count: usize) -> CallWord {
        CallWord::new(kind, self.src.dtype, count).with_op(self.method.op)
    }
}

/// Which kernel a reduction runs, for each [`Protocol`].
#[derive(Clone, Copy)]
pub(super) enum KernelChoice {
    Direct(Delivery),
    Staged(Algorithm),
}

/// What a launch needs besides its [`Reduction`].
pub(super) struct ReduceLaunch {
    kernel: KernelChoice,
    grid: usize,
    call: u64,
    shares: Shares,
    config: ReduceConfig,
}

/// The reduction kernels for one element type. Only this part of a reduction is compiled again for each type.
pub(super) trait ReduceKernels: Sync {
    fn instantiate(&self, kernel: KernelChoice, config: ReduceConfig) -> Result<&'static Kernel>;

    #[track_caller]
    fn launch(&self, local: &LocalGroup, job: &Reduction, launch: &ReduceLaunch) -> Result<()>;

    /// The further kernels of a group that spans hosts. A build with no network does not compile them.
    fn for_totals(&self) -> Option<&'static dyn TotalKernels>;
}

/// The kernels for `T`. The ring and atomic algorithms are never chosen automatically, so rustc compiles them only if
/// `ALL_ALGORITHMS` is set.
pub(super) struct KernelsFor<T, const ALL_ALGORITHMS: bool = false>(PhantomData<fn() -> T>);

impl<T: Reducible, const ALL_ALGORITHMS: bool> KernelsFor<T, ALL_ALGORITHMS> {
    pub const ERASED: &dyn ReduceKernels = &Self(PhantomData);
}

impl<T: Reducible, const ALL_ALGORITHMS: bool> ReduceKernels for KernelsFor<T, ALL_ALGORITHMS> {
    fn instantiate(&self, kernel: KernelChoice, config: ReduceConfig) -> Result<&'static Kernel> {
        match kernel {
            Direct(delivery) => reduce_direct::kernel::<T>(delivery, config),
            Staged(Ring) if const { ALL_ALGORITHMS } => all_reduce_ring::kernel::<T>(config.op),
            Staged(Atomic) if const { ALL_ALGORITHMS } => all_reduce_atomic::kernel::<T>(config.op),
            Staged(TwoShot) => all_reduce_two_shot::kernel::<T>(config),
            Staged(_) => reduce_one_shot::kernel::<T>(config),
        }
    }

    fn launch(&self, local: &LocalGroup, job: &Reduction, launch: &ReduceLaunch) -> Result<()> {
        let ReduceLaunch { kernel, grid, call, shares, config } = *launch;
        let (stream, heap, src, dst) =
            (&local.stream, &local.heap, job.src.typed::<T>(), job.dst.typed::<T>());
        match kernel {
            Direct(delivery) => {
                let [src_offset, dst_offset] = [job.src, job.dst].map(|span| span.offset().unwrap_or(0));
                reduce_direct::launch::<T>(
                    stream, grid, local, call, heap, src_offset, dst_offset, src, dst, shares, delivery,
                    config,
                )
            }
            Staged(Ring) if const { ALL_ALGORITHMS } => {
                all_reduce_ring::launch::<T>(stream, grid, local, call, src, dst, config.op)
            }
            Staged(Atomic) if const { ALL_ALGORITHMS } => {
                all_reduce_atomic::launch::<T>(stream, grid, local, call, src, dst, config.op)
            }
            Staged(TwoShot) => all_reduce_two_shot::launch::<T>(stream, grid, local, call, src, dst, config),
            Staged(_) => reduce_one_shot::launch::<T>(stream, grid, local, call, src, dst, shares, config),
        }
    }

    fn for_totals(&self) -> Option<&'static dyn TotalKernels> {
        if const { network::IS_AVAILABLE } { Some(&KernelsFor::<T>(PhantomData)) } else { None }
    }
}

impl LocalGroup {
    #[inline]
    #[track_caller]
    pub(super) fn all_reduce(&self, job: &Reduction, call: CallWord, algorithm: Algorithm) -> Result<()> {
        let is_symmetric = job.src.offset().and(job.dst.offset()).is_some();
        let is_direct = algorithm == TwoShot && self.protocol != Some(Protocol::Staged) && is_symmetric;
        let (bytes, protocol) = (job.src.bytes.len(), protocol_name(is_direct));
        line!(DEBUG, self.stream, Collective, "all_reduce of {bytes} bytes: {algorithm:?}, {protocol}");
        self.launch_reduction(job, call, Shares::whole(job.src.len()), Delivery::ToAll, algorithm, is_direct)
    }

    #[inline]
    #[track_caller]
    pub(super) fn reduce_scatter(&self, job: &Reduction, call: CallWord) -> Result<()> {
        let count = job.dst.len();
        let is_direct = self.sends_directly("reduce_scatter", job.src, count, self.size - 1);
        let shares = Shares { stride: count, ..Shares::whole(count) };
        self.launch_reduction(job, call, shares, Delivery::Scattered, OneShot, is_direct)
    }

    /// Reduces into the `dst` of the member at index `root`, whose rank is `root_rank`.
    #[track_caller]
    pub(super) fn reduce(&self, job: &Reduction, root: usize, root_rank: Rank) -> Result<()> {
        let is_symmetric = job.src.offset().is_some() && (root != self.index || job.dst.offset().is_some());
        let is_direct = self.chooses_direct("reduce", is_symmetric, job.src.bytes.len(), self.size - 1);
        let call = job.call(Kind::Reduce, job.src.len()).with_root(root_rank);
        let shares = Shares { root, ..Shares::whole(job.src.len()) };
        self.launch_reduction(job, call, shares, Delivery::ToRoot, OneShot, is_direct)
    }

    /// Launches the direct kernel for `delivery`, or else the staged kernel of `algorithm`.
    #[inline]
    #[track_caller]
    fn launch_reduction(
        &self,
        job: &Reduction,
        call: CallWord,
        shares: Shares,
        delivery: Delivery,
        algorithm: Algorithm,
        is_direct: bool,
    ) -> Result<()> {
        self.stream.include_kernels(|bundle| self.bundle_reduction(bundle, job, delivery, algorithm))?;
        let kernel = match algorithm {
            _ if self.size == 1 => return self.copy(job.src, job.dst),
            _ if is_direct => Direct(delivery),
            // Between two members, two shots through the workspace move as much data as one shot.
            TwoShot if self.size == 2 => Staged(OneShot),
            _ => Staged(algorithm),
        };
        self.calls.count(Peers::All, call.0);
        let (bytes, call) = (job.src.bytes_of(shares.count), call.direct_if(is_direct).0);
        let config =
            ReduceConfig { op: job.method.op, is_pair: self.size == 2, store: self.tuning.store(bytes) };
        let grid = self.tuning.programs(bytes);
        job.kernels.launch(self, job, &ReduceLaunch { kernel, grid, call, shares, config })
    }

    /// Adds every kernel that this call could launch with other counts, buffers, members or hosts.
    #[cold]
    fn bundle_reduction(
        &self,
        bundle: &mut Vec<&'static Kernel>,
        job: &Reduction,
        delivery: Delivery,
        algorithm: Algorithm,
    ) -> Result<()> {
        let mut reductions = vec![(*job, delivery, algorithm)];
        if let Some(kernels) = job.kernels.for_totals() {
            bundle.extend(kernels.variants(job.method)?);
            reductions.push((job.of_totals(), Delivery::ToRoot, OneShot));
            if job.method.has_scaled_sum {
                self.bundle_reduction(bundle, &Reduction::of_flags(job.src), Delivery::ToRoot, OneShot)?;
            }
        }
        for ((job, delivery, algorithm), store, is_pair) in
            itertools::iproduct!(reductions, self.tuning.stores(), [false, true])
        {
            let config = ReduceConfig { op: job.method.op, is_pair, store };
            let for_large_data = if delivery == Delivery::ToAll && !is_pair { TwoShot } else { algorithm };
            for kernel in [Staged(OneShot), Staged(for_large_data), Staged(algorithm), Direct(delivery)] {
                bundle.push(job.kernels.instantiate(kernel, config)?);
            }
        }
        self.bundle_copies(job.src.dtype, &[CopyKernel::WithinRank])
    }
}

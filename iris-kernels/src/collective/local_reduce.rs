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
use super::multi_host::kernels::TotalKernels;
use super::packet_kernels::reduce_packets;
use super::reduce_kernels::{Delivery, Shares, reduce_direct, reduce_one_shot, reduce_two_shot};
use super::reduce_loops::ReduceConfig;
use super::ring_kernels::{all_reduce_atomic, all_reduce_ring};
use super::span::DynSpan;
use super::total::Accumulation;
use super::{Protocol, ReduceOp, Reducible};
use KernelChoice::{Direct, Packets, Staged};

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
    Staged(Algorithm, Delivery),
    Packets,
}

impl KernelChoice {
    /// Replaces two shots through the workspace by one, where that is no worse.
    #[inline]
    fn under(self, config: ReduceConfig) -> Self {
        match self {
            Staged(TwoShot, delivery) if !delivery.is_staged_in_shards(config) => Staged(OneShot, delivery),
            _ => self,
        }
    }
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
            Staged(Ring, _) if const { ALL_ALGORITHMS } => {
                all_reduce_ring::kernel::<T>(config.op, config.style.cached())
            }
            Staged(Atomic, _) if const { ALL_ALGORITHMS } => {
                all_reduce_atomic::kernel::<T>(config.op, config.style.cached())
            }
            Packets => reduce_packets::kernel::<T>(config.op),
            Staged(TwoShot, delivery) => reduce_two_shot::kernel::<T>(delivery, config),
            Staged(..) => reduce_one_shot::kernel::<T>(config),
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
            Staged(Ring, _) if const { ALL_ALGORITHMS } => all_reduce_ring::launch::<T>(
                stream,
                grid,
                local,
                call,
                src,
                dst,
                config.op,
                config.style.cached(),
            ),
            Staged(Atomic, _) if const { ALL_ALGORITHMS } => all_reduce_atomic::launch::<T>(
                stream,
                grid,
                local,
                call,
                src,
                dst,
                config.op,
                config.style.cached(),
            ),
            Packets => {
                let slots = local.packet_slots();
                reduce_packets::launch::<T>(
                    stream,
                    grid,
                    local,
                    slots,
                    call,
                    src,
                    shares.stride,
                    dst,
                    config.op,
                )
            }
            Staged(TwoShot, delivery) => reduce_two_shot::launch::<T>(
                stream,
                grid,
                local,
                call,
                src,
                dst,
                shares.root,
                delivery,
                config,
            ),
            Staged(..) => reduce_one_shot::launch::<T>(stream, grid, local, call, src, dst, shares, config),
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
        let kernel = match algorithm {
            _ if is_direct => Direct(Delivery::ToAll),
            OneShot if self.tuning.fits_packets(bytes) => Packets,
            _ => Staged(algorithm, Delivery::ToAll),
        };
        self.launch_reduction(job, call, Shares::whole(job.src.len()), kernel, Delivery::ToAll, algorithm)
    }

    #[inline]
    #[track_caller]
    pub(super) fn reduce_scatter(&self, job: &Reduction, call: CallWord) -> Result<()> {
        let (count, bytes) = (job.dst.len(), job.dst.bytes.len());
        let kernel = match self.sends_directly("reduce_scatter", job.src, count, self.size - 1) {
            true => Direct(Delivery::Scattered),
            false if self.sends_packets(bytes) => Packets,
            false => Staged(OneShot, Delivery::Scattered),
        };
        let shares = Shares { stride: count, ..Shares::whole(count) };
        self.launch_reduction(job, self.sized(call, bytes), shares, kernel, Delivery::Scattered, OneShot)
    }

    /// Reduces into the `dst` of the member at index `root`, whose rank is `root_rank`.
    #[track_caller]
    pub(super) fn reduce(&self, job: &Reduction, root: usize, root_rank: Rank) -> Result<()> {
        let is_symmetric = job.src.offset().is_some() && (root != self.index || job.dst.offset().is_some());
        let (bytes, peers) = (job.src.bytes.len(), self.size - 1);
        let kernel = match self.chooses_direct("reduce", is_symmetric, bytes, peers) {
            true => Direct(Delivery::ToRoot),
            false => Staged(if self.is_small(bytes, peers) { OneShot } else { TwoShot }, Delivery::ToRoot),
        };
        let call = self.sized(job.call(Kind::Reduce, job.src.len()).with_root(root_rank), bytes);
        let shares = Shares { root, ..Shares::whole(job.src.len()) };
        self.launch_reduction(job, call, shares, kernel, Delivery::ToRoot, OneShot)
    }

    /// Launches `kernel`. `delivery` and `algorithm` tell which other kernels a bundle needs.
    #[inline]
    #[track_caller]
    fn launch_reduction(
        &self,
        job: &Reduction,
        call: CallWord,
        shares: Shares,
        kernel: KernelChoice,
        delivery: Delivery,
        algorithm: Algorithm,
    ) -> Result<()> {
        self.stream.include_kernels(|bundle| self.bundle_reduction(bundle, job, delivery, algorithm))?;
        if self.size == 1 {
            return self.copy(job.src, job.dst);
        }
        self.calls.count(Peers::All, call.0);
        let (bytes, call) = (job.src.bytes_of(shares.count), call.direct_if(matches!(kernel, Direct(_))).0);
        let config =
            ReduceConfig { op: job.method.op, is_pair: self.size == 2, style: self.tuning.style(bytes) };
        let grid = match kernel {
            Packets => self.tuning.packet_programs(bytes),
            _ => self.tuning.programs(bytes),
        };
        job.kernels.launch(
            self,
            job,
            &ReduceLaunch { kernel: kernel.under(config), grid, call, shares, config },
        )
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
        for ((job, delivery, algorithm), style, is_pair) in
            itertools::iproduct!(reductions, self.tuning.styles(), [false, true])
        {
            let config = ReduceConfig { op: job.method.op, is_pair, style };
            let staged = [OneShot, TwoShot, algorithm].map(|algorithm| Staged(algorithm, delivery));
            let packets = (style.hardware.has_links() && delivery != Delivery::ToRoot).then_some(Packets);
            for kernel in itertools::chain!(staged, [Direct(delivery)], packets) {
                bundle.push(job.kernels.instantiate(kernel.under(config), config)?);
            }
        }
        self.bundle_copies(job.src.dtype, &[CopyKernel::WithinRank])
    }
}

//! Reductions among the members of one host: choose a kernel and launch it.

use std::marker::PhantomData;

use iris::compiler::ir::Scalar;
use iris::deadlock::Peers;
use iris::kernel::Kernel;
use iris::log::line;
use iris::network::IS_AVAILABLE;
use iris::prelude::*;
use iris::{Result, bundle};

use super::call::{Call, IS_DIRECT, Kind};
use super::catalog::Mover;
use super::local::{Local, way};
use super::loops::Recipe;
use super::multi_host::{flag_outliers, fold, widen};
use super::reduce_kernels::{Delivery, Shares, all_reduce_two_shot, reduce_direct, reduce_one_shot};
use super::ring_kernels::{all_reduce_atomic, all_reduce_ring};
use super::span::Data;
use super::total::Method;
use super::{Accumulator, Algorithm, Protocol, ReduceOp, Reducible};

/// One reduction, with its buffers checked.
#[derive(Clone, Copy)]
pub(super) struct Reduction<'a> {
    pub src: Data<'a>,
    pub dst: Data<'a>,
    /// Kernels within a host take only its operation, and are right for any values.
    pub method: Method,
    pub kernels: &'static dyn Reducer,
}

/// The kernels for one type. They are all of a reduction that rustc compiles again for each.
pub(super) trait Reducer: Sync {
    #[track_caller]
    fn launch(&self, local: &Local, launch: &Launch<'_>) -> Result<()>;

    fn kernel(&self, choice: Choice, recipe: Recipe) -> Result<&'static Kernel>;

    /// Those for groups that span hosts, which only a build that has them compiles.
    fn across(&self) -> Option<&'static dyn Folder>;
}

/// The kernels for one type that work on running totals.
pub(super) trait Folder: Sync {
    fn element(&self) -> Scalar;

    /// The same for the type of its running totals.
    fn accumulator(&self) -> &'static dyn Reducer;

    #[track_caller]
    fn widen(&self, local: &Local, src: Data, totals: Data, method: Method) -> Result<()>;

    /// Sets some of `flags` if the sum of `members` values like those of `src` could overflow, and clears the rest.
    #[track_caller]
    fn flag_large_values(&self, local: &Local, src: Data, flags: Data, members: usize) -> Result<()>;

    /// The second of `parts` has one or more blocks of the first one's length.
    #[track_caller]
    fn fold(
        &self,
        local: &Local,
        parts: [Data; 2],
        results: Data,
        members: usize,
        method: Method,
    ) -> Result<()>;

    fn include(&self, method: Method) -> Result<()>;
}

/// The kernels that any call may choose.
pub(super) struct Usual<T>(pub PhantomData<fn() -> T>);

/// Those too that only run if they are asked for.
pub(super) struct All<T>(pub PhantomData<fn() -> T>);

pub(super) struct Launch<'a> {
    kernel: Choice,
    grid: usize,
    call: u64,
    src: Data<'a>,
    dst: Data<'a>,
    shares: Shares,
    recipe: Recipe,
}

#[derive(Clone, Copy)]
pub(super) enum Choice {
    Direct(Delivery),
    Staged(Algorithm),
}

impl<T: Reducible> Reducer for Usual<T> {
    fn across(&self) -> Option<&'static dyn Folder> {
        if const { IS_AVAILABLE } { Some(&Self(PhantomData)) } else { None }
    }

    fn kernel(&self, choice: Choice, recipe: Recipe) -> Result<&'static Kernel> {
        match choice {
            Choice::Direct(delivery) => reduce_direct::kernel::<T>(delivery, recipe),
            Choice::Staged(Algorithm::TwoShot) => all_reduce_two_shot::kernel::<T>(recipe),
            Choice::Staged(_) => reduce_one_shot::kernel::<T>(recipe),
        }
    }

    fn launch(&self, local: &Local, launch: &Launch<'_>) -> Result<()> {
        let Launch { grid, call, shares, recipe, .. } = *launch;
        let (stream, src, dst) = (&local.stream, launch.src.typed::<T>(), launch.dst.typed::<T>());
        match launch.kernel {
            Choice::Direct(delivery) => reduce_direct::launch::<T>(
                stream,
                grid,
                local,
                call,
                &local.heap,
                launch.src.offset().unwrap_or(0),
                launch.dst.offset().unwrap_or(0),
                src,
                dst,
                shares,
                delivery,
                recipe,
            ),
            Choice::Staged(Algorithm::TwoShot) => {
                all_reduce_two_shot::launch::<T>(stream, grid, local, call, src, dst, recipe)
            }
            Choice::Staged(_) => {
                reduce_one_shot::launch::<T>(stream, grid, local, call, src, dst, shares, recipe)
            }
        }
    }
}

impl<T: Reducible> Reducer for All<T> {
    fn across(&self) -> Option<&'static dyn Folder> {
        Usual::<T>(PhantomData).across()
    }

    fn kernel(&self, choice: Choice, recipe: Recipe) -> Result<&'static Kernel> {
        match choice {
            Choice::Staged(Algorithm::Ring) => all_reduce_ring::kernel::<T>(recipe.op),
            Choice::Staged(Algorithm::Atomic) => all_reduce_atomic::kernel::<T>(recipe.op),
            _ => Usual::<T>(PhantomData).kernel(choice, recipe),
        }
    }

    fn launch(&self, local: &Local, launch: &Launch<'_>) -> Result<()> {
        let Launch { grid, call, recipe: Recipe { op, .. }, .. } = *launch;
        let (stream, src, dst) = (&local.stream, launch.src.typed::<T>(), launch.dst.typed::<T>());
        match launch.kernel {
            Choice::Staged(Algorithm::Ring) => {
                all_reduce_ring::launch::<T>(stream, grid, local, call, src, dst, op)
            }
            Choice::Staged(Algorithm::Atomic) => {
                all_reduce_atomic::launch::<T>(stream, grid, local, call, src, dst, op)
            }
            _ => Usual::<T>(PhantomData).launch(local, launch),
        }
    }
}

impl<T: Reducible> Folder for Usual<T> {
    fn element(&self) -> Scalar {
        T::SCALAR
    }

    fn accumulator(&self) -> &'static dyn Reducer {
        &Usual::<T::Accumulator>(PhantomData)
    }

    fn widen(&self, local: &Local, src: Data, totals: Data, method: Method) -> Result<()> {
        let grid = local.tuning.programs(totals.bytes.len());
        widen::launch::<T>(&local.stream, grid, src.typed::<T>(), totals.typed::<T::Accumulator>(), method)
    }

    fn flag_large_values(&self, local: &Local, src: Data, flags: Data, members: usize) -> Result<()> {
        // Half of the range, which leaves room for rounding.
        let limit = <T::Accumulator>::GREATEST_FINITE.cast::<f64>() / (2 * members) as f64;
        let [least, greatest] = [-limit, limit].map(f64::cast::<T::Accumulator>);
        let grid = local.tuning.programs(src.bytes.len()).min(flags.len());
        flag_outliers::launch::<T>(
            &local.stream,
            grid,
            src.typed::<T>(),
            least,
            greatest,
            flags.typed::<u32>(),
        )
    }

    fn fold(
        &self,
        local: &Local,
        parts: [Data; 2],
        results: Data,
        members: usize,
        method: Method,
    ) -> Result<()> {
        let (grid, [first, others]) =
            (local.tuning.programs(parts[1].bytes.len()), parts.map(Data::typed::<T::Accumulator>));
        fold::launch::<T>(&local.stream, grid, first, others, results.typed::<T>(), members, method)
    }

    fn include(&self, method: Method) -> Result<()> {
        let mut kernels = vec![fold::kernel::<T::Accumulator>(method.running())];
        for method in [method, method.unscaled()] {
            kernels.extend([widen::kernel::<T>(method), fold::kernel::<T>(method)]);
        }
        kernels.extend(method.has_scaled_sum.then(flag_outliers::kernel::<T>));
        kernels.into_iter().try_for_each(|kernel| bundle::include(kernel?))
    }
}

impl<'a> Reduction<'a> {
    #[inline]
    pub fn new(src: Data<'a>, dst: Data<'a>, op: ReduceOp, kernels: &'static dyn Reducer) -> Self {
        Self { src, dst, method: Method::new(op, src.element), kernels }
    }

    /// For a group that spans hosts.
    pub fn folder(&self) -> &'static dyn Folder {
        self.kernels.across().expect("only a build with a network has such groups")
    }

    /// The same reduction of running totals, which it does not finish.
    pub fn of_totals(&self) -> Self {
        Self { method: self.method.running(), kernels: self.folder().accumulator(), ..*self }
    }

    #[inline]
    pub fn call(&self, kind: Kind, count: usize) -> Call {
        Call::new(kind, self.element(), count).reducing(self.method.op)
    }

    #[inline]
    pub fn element(&self) -> Scalar {
        self.src.element
    }
}

impl Local {
    /// It does not depend on where the buffers are, so all members choose alike.
    #[inline]
    pub(super) fn algorithm_for(&self, bytes: usize) -> Algorithm {
        if self.is_small(bytes, self.size - 1) { Algorithm::OneShot } else { Algorithm::TwoShot }
    }

    #[inline]
    #[track_caller]
    pub(super) fn all_reduce(&self, job: &Reduction<'_>, algorithm: Algorithm) -> Result<()> {
        let (count, bytes) = (job.src.len(), job.src.bytes.len());
        let is_direct = algorithm == Algorithm::TwoShot
            && self.protocol != Some(Protocol::Staged)
            && job.src.offset().and(job.dst.offset()).is_some();
        line!(DEBUG, self, Collective, "all_reduce of {bytes} bytes: {algorithm:?}, {}", way(is_direct));
        if bundle::is_recording() {
            self.include_for_every_size(job, Delivery::ToAll, algorithm)?;
        }
        let kernel = match algorithm {
            _ if is_direct => Choice::Direct(Delivery::ToAll),
            // Between two members, two shots through the workspace would move as much as one does.
            Algorithm::TwoShot if self.size == 2 => Choice::Staged(Algorithm::OneShot),
            _ => Choice::Staged(algorithm),
        };
        self.launch_reduction(
            job,
            job.call(Kind::AllReduce, count).by(algorithm),
            kernel,
            Shares::whole(count),
        )
    }

    #[inline]
    #[track_caller]
    pub(super) fn reduce_scatter(&self, job: &Reduction<'_>) -> Result<()> {
        let (count, is_symmetric) = (job.dst.len(), job.src.offset().is_some());
        let kernel = self.choose("reduce_scatter", job, count, is_symmetric, Delivery::Scattered)?;
        let shares = Shares { stride: count, ..Shares::whole(count) };
        self.launch_reduction(job, job.call(Kind::ReduceScatter, count), kernel, shares)
    }

    /// Only the `dst` of the member at the place `root` is used. `rank` names it in errors.
    #[track_caller]
    pub(super) fn reduce(&self, job: &Reduction<'_>, root: usize, rank: Rank) -> Result<()> {
        let is_symmetric = job.src.offset().is_some() && (root != self.index || job.dst.offset().is_some());
        let count = job.src.len();
        let kernel = self.choose("reduce", job, count, is_symmetric, Delivery::ToRoot)?;
        let shares = Shares { root, ..Shares::whole(count) };
        self.launch_reduction(job, job.call(Kind::Reduce, count).rooted(rank), kernel, shares)
    }

    #[inline]
    fn choose(
        &self,
        name: &str,
        job: &Reduction<'_>,
        count: usize,
        is_symmetric: bool,
        delivery: Delivery,
    ) -> Result<Choice> {
        let bytes = job.src.bytes_of(count);
        let is_direct = is_symmetric && self.may_go_directly(bytes, self.size - 1);
        self.log_choice(name, bytes, is_direct);
        if bundle::is_recording() {
            self.include_for_every_size(job, delivery, Algorithm::OneShot)?;
        }
        Ok(if is_direct { Choice::Direct(delivery) } else { Choice::Staged(Algorithm::OneShot) })
    }

    /// Adds to the bundle what this call could launch with other counts, buffers and members.
    #[cold]
    pub(super) fn include_for_every_size(
        &self,
        job: &Reduction<'_>,
        delivery: Delivery,
        algorithm: Algorithm,
    ) -> Result<()> {
        self.include_reductions(job, delivery, algorithm)?;
        if job.kernels.across().is_some() {
            job.folder().include(job.method)?;
            self.include_reductions(&job.of_totals(), Delivery::ToRoot, Algorithm::OneShot)?;
            if job.method.has_scaled_sum {
                self.include_for_every_size(
                    &Reduction::of_flags(job.src),
                    Delivery::ToRoot,
                    Algorithm::OneShot,
                )?;
            }
        }
        self.include(job.element(), &[Mover::Copy])
    }

    fn include_reductions(
        &self,
        job: &Reduction<'_>,
        delivery: Delivery,
        algorithm: Algorithm,
    ) -> Result<()> {
        for (store, is_pair) in
            self.tuning.stores().into_iter().flat_map(|store| [(store, false), (store, true)])
        {
            let two_shot =
                if delivery == Delivery::ToAll && !is_pair { Algorithm::TwoShot } else { algorithm };
            let staged = [Algorithm::OneShot, two_shot, algorithm].map(Choice::Staged);
            for choice in staged.into_iter().chain([Choice::Direct(delivery)]) {
                bundle::include(job.kernels.kernel(choice, Recipe { op: job.method.op, is_pair, store })?)?;
            }
        }
        Ok(())
    }

    #[inline]
    #[track_caller]
    fn launch_reduction(
        &self,
        job: &Reduction<'_>,
        call: Call,
        kernel: Choice,
        shares: Shares,
    ) -> Result<()> {
        let Reduction { src, dst, method: Method { op, .. }, kernels } = *job;
        if self.size == 1 {
            return self.copy(src, dst);
        }
        self.calls.count(Peers::All, call.0);
        let (bytes, call) =
            (src.bytes_of(shares.count), call.flagged(IS_DIRECT, matches!(kernel, Choice::Direct(_))).0);
        let recipe = Recipe { op, is_pair: self.size == 2, store: self.tuning.store(bytes) };
        kernels.launch(
            self,
            &Launch { kernel, grid: self.tuning.programs(bytes), call, src, dst, shares, recipe },
        )
    }
}

//! The collectives' part of the [catalog](crate::catalog).

use iris::compiler::ir::Scalar;
use iris::kernel::Kernel;
use iris::lang::StoreCache;
use iris::network::IS_AVAILABLE;
use iris::{Result, bundle};

use super::Reducible;
use super::barrier::{agree, group_barrier};
use super::exchange_kernels::{Pattern, copy_words, exchange, exchange_short, set_routes};
use super::local::Local;
use super::local_exchange::with_word;
use super::loops::Recipe;
use super::multi_host::{flag_outliers, fold, widen};
use super::reduce_kernels::{Delivery, all_reduce_two_shot, reduce_direct, reduce_one_shot};
use super::ring_kernels::{all_reduce_atomic, all_reduce_ring};
use super::total::Method;
use super::transfer_kernel::transfer;
use crate::catalog::{Entry, Variant};

/// An operation's own name goes to the kernel that it runs on large buffers in the heap.
pub(crate) fn entries<T: Reducible>() -> Vec<Entry> {
    vec![
        ("all_reduce", |variant| reduce_direct::kernel::<T>(Delivery::ToAll, recipe(variant))),
        ("all_reduce_one_shot", |variant| reduce_one_shot::kernel::<T>(recipe(variant))),
        ("all_reduce_two_shot", |variant| all_reduce_two_shot::kernel::<T>(recipe(variant))),
        ("all_reduce_ring", |variant| all_reduce_ring::kernel::<T>(variant.op)),
        ("all_reduce_atomic", |variant| all_reduce_atomic::kernel::<T>(variant.op)),
        ("reduce_scatter", |variant| reduce_direct::kernel::<T>(Delivery::Scattered, recipe(variant))),
        ("reduce", |variant| reduce_direct::kernel::<T>(Delivery::ToRoot, recipe(variant))),
        ("all_gather", |variant| moving(T::SCALAR, Mover::Exchange(Pattern::Regular), variant.store)),
        ("all_to_all", |variant| moving(T::SCALAR, Mover::Exchange(Pattern::Regular), variant.store)),
        ("broadcast", |variant| moving(T::SCALAR, Mover::Exchange(Pattern::Regular), variant.store)),
        ("exchange_short", |variant| moving(T::SCALAR, Mover::Short, variant.store)),
        ("all_to_all_v", |variant| moving(T::SCALAR, Mover::Exchange(Pattern::Table), variant.store)),
        ("set_routes", |_| set_routes::kernel()),
        ("send_receive", |variant| moving(T::SCALAR, Mover::Transfer, variant.store)),
        ("copy_words", |variant| moving(T::SCALAR, Mover::Copy, variant.store)),
        ("widen", |variant| widen::kernel::<T>(Method::new(variant.op, T::SCALAR))),
        ("fold", |variant| fold::kernel::<T>(Method::new(variant.op, T::SCALAR))),
        ("flag_outliers", |_| flag_outliers::kernel::<T>()),
        ("barrier", |_| group_barrier::kernel()),
        ("agree", |_| agree::kernel()),
    ]
}

fn recipe(Variant { op, is_pair, store, .. }: Variant) -> Recipe {
    Recipe { op, is_pair, store }
}

/// The kernels that only move data.
#[derive(Clone, Copy)]
pub(super) enum Mover {
    Exchange(Pattern),
    Short,
    Transfer,
    Copy,
}

fn moving(element: Scalar, mover: Mover, store: StoreCache) -> Result<&'static Kernel> {
    with_word!(
        element,
        match mover {
            Mover::Exchange(pattern) => exchange::kernel::<W>(pattern, store),
            Mover::Short => exchange_short::kernel::<W>(),
            Mover::Transfer => transfer::kernel::<W>(store),
            Mover::Copy => copy_words::kernel::<W>(store),
        }
    )
}

impl Local {
    /// While a bundle is made, adds `movers` for every size of data.
    #[inline]
    pub(super) fn include(&self, element: Scalar, movers: &[Mover]) -> Result<()> {
        if !bundle::is_recording() {
            return Ok(());
        }
        // A group that spans hosts runs these besides.
        let across =
            [Mover::Short, Mover::Exchange(Pattern::Regular), Mover::Exchange(Pattern::Table), Mover::Copy];
        if IS_AVAILABLE {
            [agree::kernel()?, set_routes::kernel()?].into_iter().try_for_each(bundle::include)?;
        }
        let mut variants = movers
            .iter()
            .chain(across.iter().filter(|_| IS_AVAILABLE))
            .flat_map(|&mover| self.tuning.stores().map(|store| (mover, store)));
        variants.try_for_each(|(mover, store)| bundle::include(moving(element, mover, store)?))
    }
}

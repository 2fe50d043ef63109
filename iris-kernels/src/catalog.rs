//! Every kernel of the library by name, to read its IR or its instructions with no device. `iris dump` uses it.
//!
//! A name such as `all_reduce` stands for the kernel that this operation runs on large buffers in the heap, split by
//! rows. The other names belong to the library's internal kernels, and may change between releases.

use iris::compiler::Target;
use iris::kernel::Kernel;
use iris::prelude::*;
use iris::{DeviceKind, Result};

use crate::collective::barrier::{agree, group_barrier};
use crate::collective::exchange_kernels::{Pattern, set_routes};
use crate::collective::local_exchange::CopyKernel;
use crate::collective::multi_host::kernels::{flag_outliers, fold, widen};
use crate::collective::packet_kernels::reduce_packets;
use crate::collective::reduce_kernels::{Delivery, reduce_direct, reduce_one_shot, reduce_two_shot};
use crate::collective::reduce_loops::ReduceConfig;
use crate::collective::ring_kernels::{all_reduce_atomic, all_reduce_ring};
use crate::collective::total::Accumulation;
use crate::collective::tuning::{self, Hardware};
use crate::collective::{ReduceOp, Reducible};
use crate::matmul::tiling::{HUGE, Tiling, with_tile};
use crate::matmul::{PartialSums, Split, Style, gather, matmul, shallow, staged, sum};
use crate::transfer::{block, copy, get, put, with_block};

/// A kernel's name, and the function that instantiates it.
pub type NamedKernel = (&'static str, fn(Variant) -> Result<&'static Kernel>);

/// The choices, apart from element types, that select one instantiation of a kernel. A kernel ignores the fields that do
/// not apply to it. Start from [`Variant::usual`]. This is unrelated to the variant for a log level.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    /// The target, which decides the tile sizes.
    pub target: Target,
    /// The cache modifier of a transfer's loads.
    pub load: LoadCache,
    /// The cache modifier with which the result is stored.
    pub store: StoreCache,
    /// What a reduction computes.
    pub op: ReduceOp,
    /// Whether a reduction's group has exactly two members.
    pub is_pair: bool,
    /// Whether a product is too small for the device's usual tile.
    pub is_small: bool,
    /// Whether a product adds a bias.
    pub has_bias: bool,
}

impl Variant {
    /// A large sum or product on `target`, with no cache modifier and no bias.
    pub fn usual(target: Target) -> Self {
        let (load, store) = Default::default();
        Self { target, load, store, op: ReduceOp::Sum, is_pair: false, is_small: false, has_bias: false }
    }

    fn device(self) -> DeviceKind {
        DeviceKind::of(self.target)
    }

    fn config(self) -> ReduceConfig {
        ReduceConfig { op: self.op, is_pair: self.is_pair, style: self.loops() }
    }

    fn hardware(self) -> Hardware {
        Hardware::of(self.device())
    }

    fn loops(self) -> tuning::Style {
        tuning::Style { hardware: self.hardware(), store: self.store }
    }

    fn tiling(self) -> Tiling {
        if self.is_small { Tiling::Small } else { Tiling::largest(self.device()) }
    }

    fn style(self) -> Style {
        Style { store: self.store, ..Style::new(self.device(), 0, self.has_bias) }
    }
}

/// The transfers and the collectives, for elements of type `T`.
pub fn for_numbers<T: Reducible>() -> Vec<NamedKernel> {
    vec![
        ("put", |v| with_block!(v.device(), put::kernel::<T, BLOCK>(v.load, v.store))),
        ("get", |v| with_block!(v.device(), get::kernel::<T, BLOCK>(v.load, v.store))),
        ("copy", |v| with_block!(v.device(), copy::kernel::<T, BLOCK>(v.load, v.store))),
        // The library launches it for unsigned words of the elements' size, and picks the tile by the length of a row.
        ("copy_block", |v| block::copy_block::kernel::<T, 32, 32>(v.load, v.store)),
        ("all_reduce", |v| reduce_direct::kernel::<T>(Delivery::ToAll, v.config())),
        ("all_reduce_one_shot", |v| reduce_one_shot::kernel::<T>(v.config())),
        ("all_reduce_two_shot", |v| reduce_two_shot::kernel::<T>(Delivery::ToAll, v.config())),
        ("reduce_two_shot", |v| reduce_two_shot::kernel::<T>(Delivery::ToRoot, v.config())),
        ("reduce_packets", |v| reduce_packets::kernel::<T>(v.op)),
        ("all_reduce_ring", |v| all_reduce_ring::kernel::<T>(v.op, v.loops())),
        ("all_reduce_atomic", |v| all_reduce_atomic::kernel::<T>(v.op, v.loops())),
        ("reduce_scatter", |v| reduce_direct::kernel::<T>(Delivery::Scattered, v.config())),
        ("reduce", |v| reduce_direct::kernel::<T>(Delivery::ToRoot, v.config())),
        ("all_gather", |v| CopyKernel::for_blocks(v.hardware())[0].instantiate(T::DTYPE, v.loops())),
        ("all_to_all", |v| CopyKernel::for_blocks(v.hardware())[0].instantiate(T::DTYPE, v.loops())),
        ("broadcast", |v| CopyKernel::for_broadcast(v.hardware())[0].instantiate(T::DTYPE, v.loops())),
        ("exchange_packets", |v| CopyKernel::ExchangePackets.instantiate(T::DTYPE, v.loops())),
        ("exchange_short", |v| CopyKernel::ShortExchange.instantiate(T::DTYPE, v.loops())),
        ("all_to_all_v", |v| CopyKernel::Exchange(Pattern::Table).instantiate(T::DTYPE, v.loops())),
        ("set_routes", |_| set_routes::kernel()),
        ("send_receive", |v| CopyKernel::Transfer.instantiate(T::DTYPE, v.loops())),
        ("copy_words", |v| CopyKernel::WithinRank.instantiate(T::DTYPE, v.loops())),
        ("widen", |v| widen::kernel::<T>(Accumulation::new(v.op, T::DTYPE))),
        ("fold", |v| fold::kernel::<T>(Accumulation::new(v.op, T::DTYPE))),
        ("flag_outliers", |_| flag_outliers::kernel::<T>()),
        ("barrier", |_| group_barrier::kernel()),
        ("agree", |_| agree::kernel()),
    ]
}

/// The products, for factors of type `T` and a result of type `U`.
pub fn for_factors<T: Factor, U: Factor>() -> Vec<NamedKernel> {
    macro_rules! tiled {
        ($($kernel:ident)::+ $(, $split:expr)?) => {
            |v| with_tile!(v.tiling(), $($kernel)::+::kernel($($split,)? v.style()))
        };
    }
    vec![
        ("matmul", |v| {
            let tiling = v.tiling().widened::<T>(v.device(), v.target.gpu(), HUGE);
            with_tile!(on_one_rank tiling, matmul::kernel(v.style()))
        }),
        ("matmul_all_reduce", tiled!(sum::matmul_all_reduce)),
        ("matmul_reduce_scatter", tiled!(sum::matmul_reduce_scatter, Split::Rows)),
        ("matmul_reduce_scatter_columns", tiled!(sum::matmul_reduce_scatter, Split::Columns)),
        ("matmul_all_reduce_rounded", |v| {
            let style = Style { partial_sums: PartialSums::Rounded, ..v.style() };
            with_tile!(v.tiling(), sum::matmul_all_reduce::kernel(style))
        }),
        ("all_gather_matmul", |v| match v.style().has_links {
            true => staged_gather::<T, U>(v, Split::Rows),
            false => with_tile!(v.tiling(), gather::all_gather_rows_matmul::kernel(v.style())),
        }),
        ("all_gather_columns_matmul", |v| match v.style().has_links {
            true => staged_gather::<T, U>(v, Split::Columns),
            false => with_tile!(v.tiling(), gather::all_gather_columns_matmul::kernel(v.style())),
        }),
        ("all_gather_matmul_direct", tiled!(gather::all_gather_rows_matmul)),
        ("all_gather_columns_matmul_direct", tiled!(gather::all_gather_columns_matmul)),
        ("matmul_clear_counters", |_| staged::clear_counters::kernel()),
        ("matmul_all_gather", tiled!(gather::matmul_all_gather)),
        ("matmul_post_depth", |_| shallow::post_depth::kernel()),
        ("matmul_post_factor", |_| shallow::post_factor::kernel::<T>()),
        (
            "matmul_sum_of_posted",
            |v| with_tile!(on_host v.tiling(), shallow::sum_of_posted::kernel(v.style())),
        ),
    ]
}

fn staged_gather<T: Factor, U: Factor>(variant: Variant, split: Split) -> Result<&'static Kernel> {
    with_tile!(with_links variant.tiling(), staged::all_gather_staged_matmul::kernel(split, variant.style()))
}

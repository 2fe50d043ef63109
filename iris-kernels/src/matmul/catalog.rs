//! The products' part of the [catalog](crate::catalog).

use iris::prelude::*;

use super::tiling::{Tiling, with_tile};
use super::{Split, Style, gather, ring, shallow, tiles};
use crate::catalog::{Entry, Variant};

/// An operation's own name goes to the kernel that splits by rows.
pub(crate) fn entries<T: Factor, U: Factor>() -> Vec<Entry> {
    macro_rules! tiled {
        ($module:ident::$kernel:ident $(, $split:expr)?) => {
            |variant| with_tile!(tiling(variant), $module::$kernel::kernel::<T, U, M, N, K>($($split,)? style(variant)))
        };
    }
    vec![
        ("matmul", tiled!(tiles::matmul)),
        ("matmul_all_reduce", tiled!(ring::matmul_all_reduce)),
        ("matmul_reduce_scatter", tiled!(ring::matmul_reduce_scatter, Split::Rows)),
        ("matmul_reduce_scatter_columns", tiled!(ring::matmul_reduce_scatter, Split::Columns)),
        ("all_gather_matmul", tiled!(gather::all_gather_rows_matmul)),
        ("all_gather_columns_matmul", tiled!(gather::all_gather_columns_matmul)),
        ("matmul_all_gather", tiled!(gather::matmul_all_gather)),
        ("matmul_post_depth", |_| shallow::post_depth::kernel()),
        ("matmul_post_factor", |_| shallow::post_factor::kernel::<T>()),
        (
            "matmul_sum_of_posted",
            |variant| with_tile!(on_host tiling(variant), shallow::sum_of_posted::kernel::<T, U, M, N, K>(style(variant))),
        ),
    ]
}

fn tiling(variant: Variant) -> Tiling {
    if variant.is_small { Tiling::Small } else { Tiling::largest(variant.device()) }
}

fn style(variant: Variant) -> Style {
    Style { store: variant.store, ..Style::new(variant.device(), 0, variant.has_bias) }
}

//! The names that mean something to the translator.

use quote::format_ident;
use syn::Ident;

/// Methods of Rust's own numbers that kernels have. `iris::__private::Operation` has a variant of each name.
#[rustfmt::skip]
const NUMBER_METHODS: &[&str] = &[
    "abs", "abs_diff", "bitcast", "cast", "ceil", "clamp", "count_ones", "div_ceil", "div_euclid", "floor",
    "is_finite", "is_infinite", "is_multiple_of", "is_nan", "is_power_of_two", "leading_zeros", "max", "min",
    "mul_add", "next_multiple_of", "recip", "rem_euclid", "rotate_left", "rotate_right", "saturating_add",
    "saturating_sub", "sqrt", "to_bits", "to_f32", "trailing_zeros", "trunc", "unsigned_abs", "wrapping_add",
    "wrapping_mul", "wrapping_neg", "wrapping_shl", "wrapping_shr", "wrapping_sub",
];

/// The associated functions of numbers that kernels have. `Operation` has these too.
const NUMBER_CONSTRUCTORS: &[&str] = &["from", "from_bits", "from_f32"];

#[rustfmt::skip]
const NUMBER_TYPES: &[&str] = &[
    "i8", "i16", "i32", "i64", "i128", "isize", "u8", "u16", "u32", "u64", "u128", "usize", "f16", "bf16", "f32",
    "f64", "bool",
];

/// Host methods and functions that a kernel may call without `comptime!` if every argument is a comptime value.
const COMPTIME_ONLY: &[&str] = &["align_of", "ilog2", "len", "next_power_of_two", "pow", "size_of"];

/// Names from the prelude and of common crates, which a user's function may shadow. Calls of these are checked only
/// while staging: the compile-time check imports the name, and rustc refuses that if a macro's item shadows another.
#[rustfmt::skip]
const SHADOWED: &[&str] = &[
    "abs", "all", "any", "atomic", "copy", "dot", "exp", "fence", "fma", "gather", "get", "half", "iota", "iris",
    "ln", "load", "log", "max", "min", "next_rank", "previous_rank", "program_count", "program_counts", "program_id",
    "program_ids", "put", "put_signal", "rand", "rank", "ranks", "rsqrt", "scatter", "select", "signal_add",
    "signal_set", "sqrt", "store", "sum", "tanh", "test", "wait", "wait_until", "watch", "world_size",
    "has_atomics", "limit_registers", "packets_for", "set_threads", "store_packets", "watch_all", "watch_any",
    "watch_packets",
];

fn is_in(names: &[&str], name: &Ident) -> bool {
    names.iter().any(|listed| name == listed)
}

pub fn is_number_method(name: &Ident) -> bool {
    is_in(NUMBER_METHODS, name)
}

pub fn is_number_function(name: &Ident) -> bool {
    is_number_method(name) || is_in(NUMBER_CONSTRUCTORS, name)
}

pub fn is_number_type(name: &Ident) -> bool {
    is_in(NUMBER_TYPES, name)
}

pub fn is_comptime_only(name: &Ident) -> bool {
    is_in(COMPTIME_ONLY, name)
}

pub fn may_be_shadowed(name: &Ident) -> bool {
    is_in(SHADOWED, name)
}

/// By Rust's conventions, whether `name` is a type's or a variant's.
pub fn is_capitalized(name: &Ident) -> bool {
    name.to_string().starts_with(char::is_uppercase)
}

/// The hidden method that marks `method` as a device method. The names of numbers' methods are refused.
pub fn method_marker(method: &Ident) -> syn::Result<Ident> {
    if is_number_method(method) {
        let message =
            format!("in a kernel, `{method}` always means the method of numbers; choose another name");
        return Err(syn::Error::new(method.span(), message));
    }
    Ok(format_ident!("__device_method_{method}"))
}

/// The hidden function through which a twin calls `Type::function`. Its name explains rustc's error if it is missing.
pub fn associated_marker(function: &Ident) -> Ident {
    format_ident!("{function}_marked_with_iris_fn")
}

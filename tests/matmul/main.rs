//! `dot`, and the library's matrix products, against sums in `f64`.

mod bias;
mod dot;
mod fused;
mod host;
mod local;
mod misuse;
mod rounding;
mod threads;

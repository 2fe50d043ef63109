//! One suite for every device. `IRIS_DEVICE=cuda` moves all of it to a GPU.

mod aliasing;
mod atomics;
mod blocks;
mod bounds;
mod comptime;
mod control_flow;
mod faults;
mod flags;
mod functions;
mod host_code;
mod layers;
mod lints;
mod matrices;
mod numbers;
mod packets;
mod ragged;
mod scalars;
mod signals;
mod tiles;
mod transfers;
mod variants;

use iris::Result;
use iris::prelude::*;

/// A buffer of values that no test expects, so that a write which never lands is seen.
fn poisoned<T: Element>(ctx: &Context, shape: impl Into<iris::Shape>) -> Result<Buffer<T>> {
    ctx.full(shape, POISON.cast())
}

const POISON: i8 = -99;

/// Picks the size of a test: `reduced` on the slow devices that check kernels, and `full` on the others.
fn by_speed(ctx: &Context, full: usize, reduced: usize) -> usize {
    match ctx.device() {
        iris::DeviceKind::Reference | iris::DeviceKind::Simt(_) | iris::DeviceKind::SimtAs(_) => reduced,
        _ => full,
    }
}

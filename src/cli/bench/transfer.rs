//! Times put, get and copy. The ranks of each host form a ring, and all transfer at once.

use iris::prelude::*;

use super::baseline::{self, CopyArgs};
use super::data::{count_wrong, pattern, poison};
use super::timing::{Implementation, compare};
use super::{Measurement, Result};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Transfer {
    /// Every rank writes to the next
    Put,
    /// Every rank reads from the one before
    Get,
    /// Every rank copies from the one before to the next
    Copy,
}

impl Transfer {
    pub fn measure<T: Number>(self, ctx: &Context, count: usize, caching: Caching) -> Result<Measurement> {
        let src = ctx.from_fn(count, |index| pattern::<T>(ctx.rank(), index))?;
        let dst = ctx.empty::<T>(count)?;
        let ring = ctx.host_ranks();
        let place = ring.partition_point(|&rank| rank < ctx.rank());
        let behind = |hops: usize| ring[(place + hops * (ring.len() - 1)) % ring.len()];
        let (previous, next) = (behind(1), ring[(place + 1) % ring.len()]);
        // `origin` is the rank whose data ends up in this rank's `dst`.
        let (from, to, origin) = match self {
            Self::Put => (ctx.rank(), next, previous),
            Self::Get => (previous, ctx.rank(), previous),
            Self::Copy => (previous, next, behind(2)),
        };
        let mut implementations = vec![Implementation::on_stream(ctx, "Iris", || {
            Ok(match self {
                Self::Put => ctx.put_with(&src, &dst, to, caching),
                Self::Get => ctx.get_with(&src, &dst, from, caching),
                Self::Copy => ctx.copy_with(&src, from, &dst, to, caching),
            }?)
        })];
        let copy = CopyArgs {
            src: src.as_ptr_on(from)?.expose_provenance(),
            dst: dst.as_ptr_on(to)?.expose_provenance(),
            bytes: count * size_of::<T>(),
            ranks: [from.index(), to.index()],
        };
        // SAFETY: the buffers are disjoint, and outlive the implementations. No rank writes `src`. Each `dst` has one
        // writer, and barriers separate those writes from the owner's accesses.
        implementations.extend(unsafe { baseline::copies(ctx, copy) }?);

        let check = |implementation: &Implementation| -> Result<usize> {
            poison(ctx, &dst)?;
            (implementation.time)(0)?;
            Ok(count_wrong(ctx, &dst, |index| pattern(origin, index))?)
        };
        for other in &implementations[1..] {
            if check(other)? > 0 {
                return Err(format!("the baseline, {}, gave a wrong result", other.name).into());
            }
        }
        let times = compare(ctx, &implementations)?;
        Ok(Measurement { count, times, bus_factor: 1.0, wrong: check(&implementations[0])?, product: None })
    }
}

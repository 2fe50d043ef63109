//! Put, get and copy around the ring of each host's ranks, all ranks at once.

use iris::prelude::*;

use super::baseline::{self, Route};
use super::data::{count_wrong, pattern, poison};
use super::timing::{Contender, race};
use super::{Measurement, Result};

#[derive(Clone, Copy)]
pub enum Transfer {
    Put,
    Get,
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
        let (from, to, origin) = match self {
            Self::Put => (ctx.rank(), next, previous),
            Self::Get => (previous, ctx.rank(), previous),
            Self::Copy => (previous, next, behind(2)),
        };
        let mut contenders = vec![Contender::on_stream(ctx, "Iris", || {
            Ok(match self {
                Self::Put => ctx.put_with(&src, &dst, to, caching),
                Self::Get => ctx.get_with(&src, &dst, from, caching),
                Self::Copy => ctx.copy_with(&src, from, &dst, to, caching),
            }?)
        })];
        let route = Route {
            src: src.as_ptr_on(from)?.expose_provenance(),
            dst: dst.as_ptr_on(to)?.expose_provenance(),
            bytes: count * size_of::<T>(),
            ranks: [from.index(), to.index()],
        };
        // SAFETY: the buffers are apart, and outlive the contenders. No rank writes `src`, each `dst` has one writer,
        // and barriers separate its writes from the owner's accesses.
        contenders.extend(unsafe { baseline::copies(ctx, route) }?);

        let check = |contender: &Contender| -> Result<usize> {
            poison(ctx, &dst)?;
            (contender.time)(0)?;
            Ok(count_wrong(ctx, &dst, |index| pattern(origin, index))?)
        };
        for rival in &contenders[1..] {
            if check(rival)? > 0 {
                return Err(format!("the baseline, {}, gave a wrong result", rival.name).into());
            }
        }
        let seconds = race(ctx, &contenders)?;
        let fastest = (1..contenders.len()).min_by(|&a, &b| seconds[a].total_cmp(&seconds[b]));
        Ok(Measurement {
            seconds: seconds[0],
            bus_factor: 1.0,
            wrong: check(&contenders[0])?,
            baseline: fastest.map(|index| (contenders[index].name.clone(), seconds[index])),
        })
    }
}

//! A put from a rank to itself, beside `cuMemcpyDtoD` and Triton. It measures one card's memory, not a link.

use iris::kernels::transfer::put;
use iris::prelude::*;

use crate::report::{Aim, Contest, Report, Rival};
use crate::timing::{Clock, Contender};
use crate::triton::{self, Arguments, Candidate};
use crate::{Bench, Result};

pub fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let (ctx, bytes) = (bench.ctx, if bench.is_virtual { 128 << 10 } else { 512 << 20 });
    let len = bytes / size_of::<u32>();
    let (src, dst) = (ctx.arange::<u32>(len)?, ctx.empty::<u32>(len)?);

    let driver = bench.card.as_ref().map(|card| Contender::new("cuMemcpyDtoD", || card.copy(&src, &dst)));
    let driver = Rival {
        name: "cuMemcpyDtoD",
        contender: driver.map_err(Clone::clone),
        aim: Some(Aim::AtLeast(0.95)),
    };
    // The rank is its own peer, so any base translates an address to itself.
    let heap_bases = ctx.zeros::<u64>(1)?;
    let scalars = [src.as_ptr() as usize, dst.as_ptr() as usize, len, 0, 0, heap_bases.as_ptr() as usize];
    let grid = |candidate: &Candidate| Some([len.div_ceil(candidate.tile[0]), 1]);
    // SAFETY: these are the parameters of `put` in kernels.py, which moves 4-byte elements.
    let triton = unsafe {
        triton::autotuned(bench, "put", &Arguments { matrices: &[], scalars: &scalars }, grid, None)
    }?;

    let contest = Contest {
        title: format!("a put of {}", bytesize::ByteSize(bytes as u64)),
        clock: Clock::Device,
        work: ("GB/s copied", bytes as f64 / 1e9),
        iris: Contender::new("Iris, `ctx.put`", || Ok(ctx.put(&src, &dst, ctx.rank())?)),
        // On Hopper, large tiles are bulk copies and small ones are plain accesses.
        others: [with_tile::<1024>, with_tile::<2048>, with_tile::<4096>, with_tile::<8192>]
            .map(|with_tile| with_tile(ctx, &src, &dst))
            .into(),
        rivals: vec![driver, triton],
        poison: &|| Ok(dst.fill(u32::MAX)?),
        check: &|| match dst.to_vec()?.iter().zip(0..).find(|&(&found, index)| found != index) {
            Some((found, index)) => Err(format!("element {index} is {found}").into()),
            None => Ok(()),
        },
    };
    report.run(&bench.timer, &contest)
}

fn with_tile<'a, const BLOCK: usize>(
    ctx: &'a Context,
    src: &'a Buffer<u32>,
    dst: &'a Buffer<u32>,
) -> Contender<'a> {
    Contender::new(format!("Iris, tiles of {} KiB", BLOCK * size_of::<u32>() / 1024), move || {
        let (grid, (load, store)) = (src.len().div_ceil(BLOCK), Default::default());
        Ok(put::launch::<u32, BLOCK>(ctx, grid, src, dst, ctx.rank(), load, store)?)
    })
}

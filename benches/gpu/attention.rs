//! Causal `bf16` attention, beside Triton's. Each side gets its fastest tile.

use iris::prelude::*;

use crate::kernels::{Exponential, attention};
use crate::reference::{self, Host};
use crate::report::{Aim, Contest, Report};
use crate::timing::{Clock, Contender};
use crate::triton::{self, Arguments, Candidate};
use crate::{Bench, Result};

/// A speed within 2% of Triton's counts as level with it.
const LEVEL: Aim = Aim::AtLeast(0.98);

pub fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    run_at::<64>(bench, report)?;
    run_at::<128>(bench, report)
}

fn run_at<const D: usize>(bench: &Bench, report: &mut Report) -> Result<()> {
    let (ctx, (heads, len)) = (bench.ctx, if bench.is_virtual { (2, 128) } else { (64, 4096) });
    let random = |seed| ctx.uniform([heads * len, D], bf16::from_f32(-2.0)..bf16::from_f32(2.0), seed);
    let matrices @ [q, k, v, out] = [&random(1)?, &random(2)?, &random(3)?, &ctx.empty([heads * len, D])?];

    let inputs = [Host::read(q)?, Host::read(k)?, Host::read(v)?];
    let rows = (0..heads * len).step_by(len / 4 + 1).chain([heads * len - 1]);
    let expected: Vec<_> = rows.map(|row| (row, reference::attention(&inputs, len, row))).collect();

    let grid = |candidate: &Candidate| (candidate.tile[2] == D).then(|| [len / candidate.tile[0], heads]);
    let arguments = Arguments { matrices: &matrices, scalars: &[len] };
    // SAFETY: these are the parameters of `attention` in kernels.py, and the rows of each tile divide `len`.
    let triton = unsafe { triton::autotuned(bench, "attention", &arguments, grid, Some(LEVEL)) }?;

    let tiles = [with_tile::<128, 64, D>, with_tile::<128, 128, D>, with_tile::<64, 64, D>];
    // Each costs a compile, which is most of a run's time on the virtual GPU.
    let tiles = if bench.is_virtual { &tiles[..1] } else { &tiles };
    let tuned = |kind| -> Result<_> {
        let candidates = tiles.iter().map(|with_tile| with_tile(ctx, matrices, len, kind)).collect();
        Ok(bench.timer.fastest(candidates)?.expect("there are tiles"))
    };
    let contest = Contest {
        title: format!("attention of {heads} heads of size {D}, over {len} tokens"),
        clock: Clock::Device,
        // Two products, of which the mask leaves half.
        work: ("TFLOP/s", 2e-12 * (heads * len * len * D) as f64),
        iris: tuned(Exponential::Approximate)?,
        others: vec![tuned(Exponential::Accurate)?],
        rivals: vec![triton],
        poison: &|| Ok(out.fill(bf16::NAN)?),
        check: &|| Ok(Host::read(out)?.check(&expected, reference::BF16_TOLERANCE)?),
    };
    report.run(&bench.timer, &contest)
}

fn with_tile<'a, const M: usize, const N: usize, const D: usize>(
    ctx: &'a Context,
    [q, k, v, out]: [&'a Buffer<bf16>; 4],
    len: usize,
    kind: Exponential,
) -> Contender<'a> {
    let function = if kind == Exponential::Accurate { "exp" } else { "approx_exp2" };
    Contender::new(format!("Iris with `{function}`, {:?}", [M, N, D]), move || {
        Ok(attention::launch::<M, N, D>(ctx, [len.div_ceil(M), q.rows() / len], q, k, v, out, len, kind)?)
    })
}

//! The square `bf16` matmul, beside cuBLAS and Triton.

use iris::kernels::matmul::{Style, matmul};
use iris::prelude::*;

use crate::cublas::Cublas;
use crate::reference::{self, Host};
use crate::report::{Aim, Contest, Report, Rival};
use crate::timing::{Clock, Contender};
use crate::triton::{self, Arguments, Candidate};
use crate::{Bench, Peer, Result};

pub fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let cublas = match &bench.card {
        Ok(_) if bench.is_virtual => Err("the virtual GPU cannot run it".into()),
        Ok(card) => Cublas::open(card).map_err(|error| error.to_string()),
        Err(reason) => Err(reason.clone()),
    };
    let sides: &[usize] = if bench.is_virtual { &[128] } else { &[4096, 8192] };
    sides.iter().try_for_each(|&side| run_at(bench, report, &cublas, side))
}

fn run_at(bench: &Bench, report: &mut Report, cublas: &Peer<Cublas>, side: usize) -> Result<()> {
    let ctx = bench.ctx;
    // Zeros would draw less power than real data, and so run at a higher clock.
    let random = |seed| ctx.uniform([side, side], -bf16::ONE..bf16::ONE, seed);
    let (a, b, out) = (&random(1)?, &random(2)?, &ctx.empty::<bf16>([side, side])?);

    // The rows to check are an odd distance apart, so that they fall on different rows of their tiles.
    let (host_a, host_b) = (Host::read(a)?, Host::read(b)?);
    let rows = (0..side).step_by(side / 8 + 1).chain([side - 1]);
    let expected: Vec<_> = rows.map(|row| (row, host_b.weighted_rows(host_a.row(row)))).collect();

    let cublas = cublas.as_ref().map_err(Clone::clone);
    let cublas = cublas.map(|it| Contender::new(format!("cuBLAS {}", it.version), || it.matmul(a, b, out)));
    let grid = |candidate: &Candidate| {
        Some([side.div_ceil(candidate.tile[0]) * side.div_ceil(candidate.tile[1]), 1])
    };
    let arguments = Arguments { matrices: &[a, b, out], scalars: &[side; 3] };
    // SAFETY: these are the parameters of `matmul` in kernels.py, and the depth of each tile divides `side`.
    let triton = unsafe { triton::autotuned(bench, "matmul", &arguments, grid, Some(Aim::Ahead)) }?;

    let no_bias = &out.row(0)?.slice(..0)?;
    let contest = Contest {
        title: format!("the bf16 matmul at {side}³"),
        clock: Clock::Device,
        work: ("TFLOP/s", 2e-12 * (side as f64).powi(3)),
        iris: Contender::new("Iris, `ctx.matmul`", || Ok(ctx.matmul(a, b, None, out)?)),
        others: [with_tile::<64, 64, 32>, with_tile::<128, 128, 64>, with_tile::<128, 256, 64>]
            .map(|with_tile| with_tile(ctx, [a, b, no_bias, out]))
            .into(),
        rivals: vec![Rival { name: "cuBLAS", contender: cublas, aim: Some(Aim::AtLeast(0.9)) }, triton],
        poison: &|| Ok(out.fill(bf16::NAN)?),
        check: &|| Ok(Host::read(out)?.check(&expected, reference::BF16_TOLERANCE)?),
    };
    report.run(&bench.timer, &contest)
}

fn with_tile<'a, const M: usize, const N: usize, const K: usize>(
    ctx: &'a Context,
    [a, b, bias, out]: [&'a Buffer<bf16>; 4],
) -> Contender<'a> {
    let style = Style::new(ctx.device(), out.len() * size_of::<bf16>(), false);
    let grid = out.rows().div_ceil(M) * out.cols().div_ceil(N);
    Contender::new(format!("Iris, {:?}", [M, N, K]), move || {
        Ok(matmul::launch::<bf16, bf16, M, N, K>(ctx, grid, a, b, bias, out, style)?)
    })
}

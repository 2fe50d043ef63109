//! Prints results as a table with the columns of nccl-tests, or as JSON.

use std::io::{self, Write};

use iris::Context;
use serde::Serialize;

use super::timing::Times;
use super::{Args, Shape, name_of};

/// The result for one size of one operation. It is the same on every rank.
pub struct Measurement {
    /// The number of elements in the whole array.
    pub count: usize,
    pub times: Times,
    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it for the operation.
    pub bus_factor: f64,
    /// The number of wrong elements, on all ranks together.
    pub wrong: usize,
    /// For a matrix product, its shape and the floating-point operations of the busiest rank.
    pub product: Option<(Shape, f64)>,
}

/// One line of output. The fields are the keys of its JSON form, and bandwidths are in GB/s.
#[derive(Serialize)]
struct Row<'a> {
    version: u32,
    op: String,
    device: &'static str,
    ranks: usize,
    /// Whether the ranks are threads of one process.
    threads: bool,
    bytes: usize,
    count: usize,
    dtype: String,
    time_us: f64,
    algbw: f64,
    busbw: f64,
    wrong: usize,
    baseline: Option<&'a str>,
    baseline_time_us: Option<f64>,
    #[serde(flatten)]
    product: Option<ProductColumns>,
}

#[derive(Serialize)]
struct ProductColumns {
    shape: String,
    /// The rate of one rank.
    gflops: f64,
}

/// Prints one row, after the table's heading if it is the first.
pub fn print(ctx: &Context, args: &Args, measurement: Measurement, is_first: bool) -> io::Result<()> {
    let Measurement { count, times: Times { seconds, baseline }, bus_factor, wrong, product } = measurement;
    let bytes = count * args.dtype.bytes();
    let algbw = bytes as f64 / seconds / 1e9;
    let row = Row {
        version: 1,
        op: name_of(args.operation),
        device: ctx.device().name(),
        ranks: ctx.world_size(),
        threads: args.threads,
        bytes,
        count,
        dtype: name_of(args.dtype),
        time_us: seconds * 1e6,
        algbw,
        busbw: algbw * bus_factor,
        wrong,
        baseline: baseline.as_ref().map(|(name, _)| name.as_str()),
        baseline_time_us: baseline.as_ref().map(|(_, seconds)| seconds * 1e6),
        product: product
            .map(|(shape, flops)| ProductColumns { shape: shape.to_string(), gflops: flops / seconds / 1e9 }),
    };
    let mut out = io::stdout().lock();
    if args.json {
        return writeln!(out, "{}", serde_json::to_string(&row)?);
    }
    if is_first {
        row.write_heading(&mut out)?;
    }
    row.write(&mut out)
}

impl Row<'_> {
    fn write_heading(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { op, device, ranks, .. } = self;
        let plural = if *ranks == 1 { "" } else { "s" };
        let form = if self.threads { " in one process" } else { "" };
        writeln!(out, "# {op} on {device}, {ranks} rank{plural}{form}; median time of the slowest rank")?;
        if cfg!(debug_assertions) {
            writeln!(out, "# This is a debug build, which slows the baselines: build with --release")?;
        }
        let [names, units] = match self.product {
            Some(_) => ["            shape       rate", "          (MxNxK)  (GFLOP/s)"],
            None => [""; 2],
        };
        writeln!(
            out,
            "#{names}       size       count  type        time    algbw    busbw  #wrong    baseline   speed"
        )?;
        writeln!(
            out,
            "#{units}        (B)  (elements)              (us)   (GB/s)   (GB/s)                (us)   ratio"
        )
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { bytes, count, dtype, time_us, algbw, busbw, wrong, .. } = self;
        if let Some(ProductColumns { shape, gflops }) = &self.product {
            write!(out, "{shape:>18} {gflops:10.1}")?;
        }
        write!(out, "{bytes:12} {count:11} {dtype:>5} {time_us:11.3} {algbw:8.2} {busbw:8.2} {wrong:7}")?;
        match self.baseline.zip(self.baseline_time_us) {
            Some((name, their_us)) => writeln!(out, " {their_us:11.3} {:7.2}  {name}", their_us / time_us),
            None => writeln!(out, " {:>11} {:>7}", "-", "-"),
        }
    }
}

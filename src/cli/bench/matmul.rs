//! Times the matrix products. The baseline of a fused product is `matmul` and the collective as two calls.

use std::fmt;
use std::str::FromStr;

use iris::prelude::*;
use iris_ir::abi::MAX_RANKS;

use super::data::{count_wrong, hash, poison};
use super::timing::{Implementation, compare};
use super::{Dtype, Measurement, Result};

const MAX_LENGTH: usize = 1 << 20;

/// Up to this many terms, the sums that are checked are exact in `f32`.
const MAX_TERMS: usize = 1 << 22;

/// The heap for a group and a matmul workspace on the largest GPU.
const WORKSPACES: usize = 80 << 20;
/// What the matmul workspace takes for each thread of a CPU.
const WORKSPACE_PER_THREAD: usize = 520 << 10;

/// A product has `m` rows and `n` columns, and each rank's `b` has `k` rows.
#[derive(Clone, Copy)]
pub struct Shape {
    m: usize,
    n: usize,
    k: usize,
}

impl Shape {
    pub const DEFAULTS: [Self; 2] = [Self { m: 1024, n: 1024, k: 1024 }, Self { m: 4096, n: 4096, k: 64 }];

    /// The heap that a product of this shape needs. If the number of `ranks` is unknown, it assumes the most.
    pub fn heap_bytes(self, dtype: Dtype, ranks: Option<usize>) -> usize {
        let Self { m, n, k } = self;
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let elements = 2 * (m + ranks.unwrap_or(MAX_RANKS).min(MAX_RANKS)) * (k + n) + k * n;
        elements * dtype.bytes() + WORKSPACES + threads * WORKSPACE_PER_THREAD
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let length = |part: &str| part.parse().ok().filter(|length| (1..=MAX_LENGTH).contains(length));
        match text.split(['x', 'X']).map(length).collect::<Vec<_>>()[..] {
            [Some(m), Some(n), Some(k)] => Ok(Self { m, n, k }),
            _ => Err(format!("a shape is MxNxK, such as 4096x4096x64, with each from 1 to {MAX_LENGTH}")),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.m, self.n, self.k)
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Product {
    /// Every rank multiplies two matrices of its own
    Matmul,
    /// Every rank gets the sum of all products
    MatmulAllReduce,
    /// Every rank gets some rows of the sum of all products
    MatmulReduceScatter,
    /// Every rank multiplies a matrix of which each has some rows
    AllGatherMatmul,
    /// Every rank computes some rows of a product, and gets all
    MatmulAllGather,
}

impl Product {
    /// Times and checks one shape. Collective.
    pub fn measure(self, ctx: &Context, shape: Shape, dtype: Dtype) -> Result<Measurement> {
        match dtype {
            Dtype::F32 => self.measure_as::<f32>(ctx, shape),
            Dtype::F16 => self.measure_as::<f16>(ctx, shape),
            Dtype::Bf16 => self.measure_as::<bf16>(ctx, shape),
            _ => unreachable!("`Args::validate` refuses other types"),
        }
    }

    fn measure_as<T: Factor + Reducible>(self, ctx: &Context, shape: Shape) -> Result<Measurement> {
        let Shape { m, n, k } = shape;
        let group = ctx.host_group()?;
        let (own, ranks) = (group.index(), group.size());
        // A buffer must have the same size on every rank of the world, and these sizes depend on the group's size.
        if ctx.all_gather(ranks)?.iter().any(|&other| other != ranks) {
            return Err("each host multiplies among its own ranks, so all hosts need the same number".into());
        }
        let each = m.div_ceil(ranks);
        // `summed` is the ranks whose `b` contributes to this rank's result.
        let (summed, first_row, rows_of_a, rows_of_out) = match self {
            Self::Matmul => (own..own + 1, 0, m, m),
            Self::MatmulAllReduce => (0..ranks, 0, m, m),
            Self::MatmulReduceScatter => (0..ranks, 0, m, each),
            Self::AllGatherMatmul => (own..own + 1, own * each, each, m),
            Self::MatmulAllGather => (0..1, own * each, each, m),
        };
        if summed.len() * k > MAX_TERMS {
            return Err(format!("--shape: a sum of more than {MAX_TERMS} terms cannot be checked").into());
        }
        let source = if self == Self::MatmulAllGather { 0 } else { own };
        let a = ctx.from_fn([rows_of_a, k], |i| (scale(first_row + i / k) * term(0, i % k)).cast::<T>())?;
        let b = ctx.from_fn([k, n], |i| (term(1 + source, i / n) * scale(!(i % n))).cast::<T>())?;
        // The baseline's collectives need whole shares, so pad the output.
        let padded = ctx.empty::<T>([rows_of_out.next_multiple_of(ranks), n])?;
        let out = padded.slice_rows(..rows_of_out)?;
        let workspace = MatmulWorkspace::new(ctx)?;
        let scratch = ctx.zeros::<T>(match self {
            Self::MatmulReduceScatter => [ranks * each, n],
            Self::AllGatherMatmul => [ranks * each, k],
            _ => [0, 0],
        })?;

        let mut implementations = vec![Implementation::on_stream(ctx, "Iris", || {
            Ok(match self {
                Self::Matmul => ctx.matmul(&a, &b, None, &out),
                Self::MatmulAllReduce => group.matmul_all_reduce(&a, &b, None, &out, &workspace),
                Self::MatmulReduceScatter => {
                    group.matmul_reduce_scatter(&a, &b, None, &out, Split::Rows, &workspace)
                }
                Self::AllGatherMatmul => group.all_gather_matmul(&a, &b, None, &out, Split::Rows),
                Self::MatmulAllGather => group.matmul_all_gather(&a, &b, None, &out, Split::Rows),
            }?)
        })];
        let apart = || {
            if self == Self::AllGatherMatmul {
                group.all_gather(&a, &scratch)?;
                return Ok(ctx.matmul(&scratch.slice_rows(..m)?, &b, None, &out)?);
            }
            let product = match self {
                Self::MatmulReduceScatter => scratch.slice_rows(..m)?,
                _ => padded.slice_rows(first_row..first_row + rows_of_a)?,
            };
            ctx.matmul(&a, &b, None, &product)?;
            Ok(match self {
                Self::MatmulAllReduce => group.all_reduce(&out, &out, ReduceOp::Sum),
                Self::MatmulReduceScatter => group.reduce_scatter(&scratch, &out, ReduceOp::Sum),
                _ => group.all_gather(&product, &padded),
            }?)
        };
        implementations
            .extend((self != Self::Matmul).then(|| Implementation::on_stream(ctx, "apart", apart)));
        let times = compare(ctx, &implementations)?;

        poison(ctx, &out)?;
        (implementations[0].time)(0)?;
        let total: f32 = summed.flat_map(|rank| (0..k).map(move |i| term(0, i) * term(1 + rank, i))).sum();
        let rows = if self == Self::MatmulReduceScatter { group.share(m) } else { 0..rows_of_out };
        let expected = |i: usize| (scale(rows.start + i / n) * scale(!(i % n)) * total).cast::<T>();
        let to_peers = (ranks - 1) as f64 / ranks as f64;
        let rows_computed = if self == Self::MatmulAllGather { each } else { m };
        Ok(Measurement {
            count: m * n,
            times,
            // The bytes that a rank sends, divided by the bytes of the whole product.
            bus_factor: match self {
                Self::Matmul => 0.0,
                Self::MatmulAllReduce => 2.0 * to_peers,
                Self::MatmulReduceScatter | Self::MatmulAllGather => to_peers,
                Self::AllGatherMatmul => to_peers * k as f64 / n as f64,
            },
            wrong: count_wrong(ctx, &out.slice_rows(..rows.len())?, expected)?,
            product: Some((shape, 2.0 * (rows_computed * n) as f64 * k as f64)),
        })
    }
}

/// The factor of one row of `a` or column of `b`: a small power of two, of either sign. Each row and column is a fixed
/// vector of [`term`]s times its factor, so the host can compute any element of the product exactly and cheaply.
fn scale(line: usize) -> f32 {
    let bits = hash(line);
    [0.25, -0.25][bits & 1] / (1 << (bits >> 1 & 3)) as f32
}

/// Element `index` of one of the fixed vectors: 1 or 2, with no period.
fn term(vector: usize, index: usize) -> f32 {
    (1 + hash(vector * MAX_LENGTH + index) % 2) as f32
}

//! Matrix products: `matmul` alone, and each fused one beside `matmul` and its collective run apart.

use std::fmt;
use std::str::FromStr;

use iris::compiler::abi::MAX_RANKS;
use iris::prelude::*;

use super::data::{count_wrong, poison};
use super::timing::{Contender, race};
use super::{Dtype, Measurement, Result};

pub const NOT_A_FACTOR: &str = "--dtype: a matrix product takes f32, f16 or bf16";

const MAX_LENGTH: usize = 1 << 20;

/// Up to this many terms, the sums that are checked are exact in `f32`.
const MAX_TERMS: usize = 1 << 22;

/// Heap for a group and a workspace on the largest GPU, and what the workspace takes for each thread of a CPU.
const WORKSPACES: usize = 80 << 20;
const WORKSPACE_PER_THREAD: usize = 520 << 10;

/// A product of `m` rows and `n` columns, to which each rank brings `k` rows of its `b`.
#[derive(Clone, Copy)]
pub struct Shape {
    m: usize,
    n: usize,
    k: usize,
}

impl Shape {
    pub const DEFAULTS: [Self; 2] = [Self { m: 1024, n: 1024, k: 1024 }, Self { m: 4096, n: 4096, k: 64 }];

    /// The elements of the product.
    pub fn count(self) -> usize {
        self.m * self.n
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

/// The fused ones split rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    Local,
    AllReduce,
    ReduceScatter,
    GatherFactor,
    GatherResult,
}

impl Product {
    /// The heap that [`measure`](Self::measure) needs on at most so many `ranks`.
    pub fn heap_bytes(Shape { m, n, k }: Shape, dtype: Dtype, ranks: usize) -> usize {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let elements = 2 * (m + ranks.min(MAX_RANKS)) * (k + n) + k * n;
        elements * dtype.bytes() + WORKSPACES + threads * WORKSPACE_PER_THREAD
    }

    /// The multiplications and additions of the busiest of `ranks`.
    pub fn flops(self, Shape { m, n, k }: Shape, ranks: usize) -> f64 {
        let rows = if self == Self::GatherResult { m.div_ceil(ranks) } else { m };
        2.0 * (rows * n) as f64 * k as f64
    }

    /// Times and checks one shape. Collective.
    pub fn measure(self, ctx: &Context, shape: Shape, dtype: Dtype) -> Result<Measurement> {
        match dtype {
            Dtype::F32 => self.measure_as::<f32>(ctx, shape),
            Dtype::F16 => self.measure_as::<f16>(ctx, shape),
            Dtype::Bf16 => self.measure_as::<bf16>(ctx, shape),
            _ => Err(NOT_A_FACTOR.into()),
        }
    }

    fn measure_as<T: Factor + Reducible>(
        self,
        ctx: &Context,
        Shape { m, n, k }: Shape,
    ) -> Result<Measurement> {
        let group = ctx.group(ctx.host_ranks())?.expect("a rank is on its own host");
        let (own, ranks) = (group.index(), group.size());
        // Buffers have one size in the whole world, and here it follows from the group's.
        if ctx.all_gather(ranks)?.iter().any(|&other| other != ranks) {
            return Err("each host multiplies among its own ranks, so all hosts need the same number".into());
        }
        let each = m.div_ceil(ranks);
        let (summed, first_row, rows_of_a, rows_of_out) = match self {
            Self::Local => (own..own + 1, 0, m, m),
            Self::AllReduce => (0..ranks, 0, m, m),
            Self::ReduceScatter => (0..ranks, 0, m, each),
            Self::GatherFactor => (own..own + 1, own * each, each, m),
            Self::GatherResult => (0..1, own * each, each, m),
        };
        if summed.len() * k > MAX_TERMS {
            return Err(format!("--shape: a sum of more than {MAX_TERMS} terms cannot be checked").into());
        }
        let source = if self == Self::GatherResult { 0 } else { own };
        let a = ctx.from_fn([rows_of_a, k], |i| (scale(first_row + i / k) * term(0, i % k)).cast::<T>())?;
        let b = ctx.from_fn([k, n], |i| (term(1 + source, i / n) * scale(!(i % n))).cast::<T>())?;
        // The collectives that run apart take whole shares.
        let padded = ctx.empty::<T>([rows_of_out.next_multiple_of(ranks), n])?;
        let out = padded.slice_rows(..rows_of_out)?;
        let workspace = MatmulWorkspace::new(ctx)?;
        let between = ctx.zeros::<T>(match self {
            Self::ReduceScatter => [ranks * each, n],
            Self::GatherFactor => [ranks * each, k],
            _ => [0, 0],
        })?;

        let mut contenders = vec![Contender::on_stream(ctx, "Iris", || {
            Ok(match self {
                Self::Local => ctx.matmul(&a, &b, None, &out),
                Self::AllReduce => group.matmul_all_reduce(&a, &b, None, &out, &workspace),
                Self::ReduceScatter => {
                    group.matmul_reduce_scatter(&a, &b, None, &out, Split::Rows, &workspace)
                }
                Self::GatherFactor => group.all_gather_matmul(&a, &b, None, &out, Split::Rows),
                Self::GatherResult => group.matmul_all_gather(&a, &b, None, &out, Split::Rows),
            }?)
        })];
        let apart = || {
            if self == Self::GatherFactor {
                group.all_gather(&a, &between)?;
                return Ok(ctx.matmul(&between.slice_rows(..m)?, &b, None, &out)?);
            }
            let product = match self {
                Self::ReduceScatter => between.slice_rows(..m)?,
                _ => padded.slice_rows(first_row..first_row + rows_of_a)?,
            };
            ctx.matmul(&a, &b, None, &product)?;
            Ok(match self {
                Self::AllReduce => group.all_reduce(&out, &out, ReduceOp::Sum),
                Self::ReduceScatter => group.reduce_scatter(&between, &out, ReduceOp::Sum),
                _ => group.all_gather(&product, &padded),
            }?)
        };
        contenders.extend((self != Self::Local).then(|| Contender::on_stream(ctx, "apart", apart)));
        let seconds = race(ctx, &contenders)?;

        poison(ctx, &out)?;
        (contenders[0].time)(0)?;
        let total: f32 = summed.flat_map(|rank| (0..k).map(move |i| term(0, i) * term(1 + rank, i))).sum();
        let rows = if self == Self::ReduceScatter { group.share(m) } else { 0..rows_of_out };
        let expected = |i: usize| (scale(rows.start + i / n) * scale(!(i % n)) * total).cast::<T>();
        let to_peers = (ranks - 1) as f64 / ranks as f64;
        Ok(Measurement {
            seconds: seconds[0],
            // The bytes that a rank sends, over those of the whole product.
            bus_factor: match self {
                Self::Local => 0.0,
                Self::AllReduce => 2.0 * to_peers,
                Self::ReduceScatter | Self::GatherResult => to_peers,
                Self::GatherFactor => to_peers * k as f64 / n as f64,
            },
            wrong: count_wrong(ctx, &out.slice_rows(..rows.len())?, expected)?,
            baseline: contenders.get(1).map(|rival| (rival.name.clone(), seconds[1])),
        })
    }
}

/// A row of `a`, or a column of `b`, is one vector of [`term`]s times this: a small power of two, of either sign. So
/// the host can tell every element of the product exactly, without multiplying the matrices.
fn scale(line: usize) -> f32 {
    let bits = scramble(line);
    [0.25, -0.25][bits & 1] / (1 << (bits >> 1 & 3)) as f32
}

/// One or two, with no period.
fn term(vector: usize, index: usize) -> f32 {
    (1 + scramble(vector * MAX_LENGTH + index) % 2) as f32
}

fn scramble(index: usize) -> usize {
    index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40
}

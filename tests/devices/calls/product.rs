//! The fused products on `bf16`, split by rows, and the separate calls that give the same results.

use iris::Result;
use iris::prelude::*;

use super::{Call, POISON, count_differences, extend_cyclically, noise};

/// The rows of `a` and the columns of `b` repeat after this many. They are primes, so that a misplaced tile shows.
const ROW_PERIOD: usize = 29;
const COLUMN_PERIOD: usize = 23;

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Product {
    MatmulAllReduce,
    MatmulReduceScatter,
    AllGatherMatmul,
    MatmulAllGather,
}

impl Product {
    pub fn is_sum(self) -> bool {
        matches!(self, Self::MatmulAllReduce | Self::MatmulReduceScatter)
    }

    pub fn fused_forms(self) -> &'static [Form] {
        if self.is_sum() { &[Form::Fused, Form::Rounded] } else { &[Form::Fused] }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Form {
    Fused,
    /// A fused sum whose partial sums travel as `bf16`.
    Rounded,
    /// `matmul` and a collective.
    Separate,
}

pub struct ProductCall<'a> {
    ctx: &'a Context,
    product: Product,
    form: Form,
    a: Buffer<bf16>,
    b: Buffer<bf16>,
    out: Buffer<bf16>,
    /// What the first of the separate calls gives the second.
    between: Buffer<bf16>,
    workspace: MatmulWorkspace,
}

impl<'a> ProductCall<'a> {
    /// The whole result is `m` by `n`, and each rank's factors have the depth `k`. The world's size must divide `m`.
    pub fn new(ctx: &'a Context, product: Product, form: Form, [m, n, k]: [usize; 3]) -> Result<Self> {
        let share = m / ctx.world_size();
        let (a_rows, between, out_rows) = match product {
            Product::MatmulAllReduce => (m, [m, n], m),
            Product::MatmulReduceScatter => (m, [m, n], share),
            Product::AllGatherMatmul => (share, [m, k], m),
            Product::MatmulAllGather => (share, [share, n], m),
        };
        let (a, b, out) = (ctx.empty([a_rows, k])?, ctx.empty([k, n])?, ctx.empty([out_rows, n])?);
        let partial_sums = if form == Form::Rounded { PartialSums::Rounded } else { PartialSums::F32 };
        let workspace = MatmulWorkspace::new(ctx)?.with_partial_sums(partial_sums);
        Ok(Self { ctx, product, form, a, b, out, between: ctx.empty(between)?, workspace })
    }

    /// Element `[row, depth]` of a rank's `a`.
    fn a(rank: usize, round: usize, row: usize, depth: usize) -> f32 {
        noise([2 * round, rank, depth * ROW_PERIOD + row % ROW_PERIOD], 1)
    }

    fn b(rank: usize, round: usize, depth: usize, column: usize) -> f32 {
        noise([2 * round + 1, rank, depth * COLUMN_PERIOD + column], 1)
    }

    /// One period of the product of one rank's `a` and another's `b`, row after row.
    fn term(&self, [a_rank, b_rank]: [usize; 2], round: usize) -> Vec<f32> {
        let mut sums = vec![0.0; ROW_PERIOD * COLUMN_PERIOD];
        for depth in 0..self.a.cols() {
            let b: [_; COLUMN_PERIOD] = std::array::from_fn(|column| Self::b(b_rank, round, depth, column));
            for (row, sums) in sums.chunks_mut(COLUMN_PERIOD).enumerate() {
                let a = Self::a(a_rank, round, row, depth);
                sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
            }
        }
        sums
    }
}

/// Appends `rows` of a matrix whose rows repeat those of `period`, with each row repeated until it has `columns`.
fn extend_rows(values: &mut Vec<bf16>, period: &[f32], rows: std::ops::Range<usize>, columns: usize) {
    let period: Vec<_> = period.iter().copied().map(bf16::from_f32).collect();
    for row in period.chunks(COLUMN_PERIOD).cycle().skip(rows.start).take(rows.len()) {
        extend_cyclically(values, row, 0, columns);
    }
}

impl Call for ProductCall<'_> {
    fn prepare(&self, round: usize) -> Result<()> {
        let (own, k) = (self.ctx.rank().index(), self.a.cols());
        let rows = (0..ROW_PERIOD * k).map(|at| bf16::from_f32(Self::a(own, round, at / k, at % k)));
        let columns =
            (0..k * COLUMN_PERIOD).map(|at| Self::b(own, round, at / COLUMN_PERIOD, at % COLUMN_PERIOD));
        let (mut a, mut b) = (Vec::new(), Vec::new());
        extend_cyclically(&mut a, &rows.collect::<Vec<_>>(), 0, self.a.len());
        extend_rows(&mut b, &columns.collect::<Vec<_>>(), 0..k, self.b.cols());
        self.a.copy_from_slice(&a)?;
        self.b.copy_from_slice(&b)?;
        self.out.copy_from_slice(&[POISON].repeat(self.out.len()))
    }

    fn queue(&self, group: &Group) -> Result<()> {
        let Self { ctx, a, b, out, between, workspace, .. } = self;
        match (self.product, self.form) {
            (Product::AllGatherMatmul, Form::Separate) => {
                group.all_gather(a, between)?;
                ctx.matmul(between, b, None, out)
            }
            (product, Form::Separate) => {
                ctx.matmul(a, b, None, between)?;
                match product {
                    Product::MatmulAllReduce => group.all_reduce(between, out, ReduceOp::Sum),
                    Product::MatmulReduceScatter => group.reduce_scatter(between, out, ReduceOp::Sum),
                    _ => group.all_gather(between, out),
                }
            }
            (Product::MatmulAllReduce, _) => group.matmul_all_reduce(a, b, None, out, workspace),
            (Product::MatmulReduceScatter, _) => {
                group.matmul_reduce_scatter(a, b, None, out, Split::Rows, workspace)
            }
            (Product::AllGatherMatmul, _) => group.all_gather_matmul(a, b, None, out, Split::Rows),
            (Product::MatmulAllGather, _) => group.matmul_all_gather(a, b, None, out, Split::Rows),
        }
    }

    fn count_wrong(&self, round: usize) -> Result<usize> {
        let (own, ranks, mut expected) = (self.ctx.rank().index(), 0..self.ctx.world_size(), Vec::new());
        let (rows, columns) = (self.out.rows(), self.out.cols());
        if self.product.is_sum() {
            let add = |sums: Vec<f32>, term: Vec<f32>| sums.iter().zip(term).map(|(a, b)| a + b).collect();
            let total =
                ranks.map(|rank| self.term([rank; 2], round)).reduce(add).expect("a world has a rank");
            let first = if self.product == Product::MatmulReduceScatter { own * rows } else { 0 };
            extend_rows(&mut expected, &total, first..first + rows, columns);
        } else {
            for rank in ranks {
                let b_rank = if self.product == Product::AllGatherMatmul { own } else { rank };
                extend_rows(&mut expected, &self.term([rank, b_rank], round), 0..self.a.rows(), columns);
            }
        }
        count_differences(&self.out, &expected)
    }
}

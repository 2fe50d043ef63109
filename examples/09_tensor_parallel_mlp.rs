//! A transformer's MLP layer, `x + gelu(x × W₁ + b₁) × W₂ + b₂`, with tensor and sequence parallelism. Each rank has
//! some of the tokens, some columns of W₁ and the same rows of W₂. Both collectives are fused with their products.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/09_tensor_parallel_mlp
//! ```

use iris::prelude::*;

const TOKENS: usize = 29;
const MODEL: usize = 32;
const HIDDEN_PER_RANK: usize = 24;
const BLOCK: usize = 512;

/// √(2/π) and the cubic's factor, in GELU's approximation by `tanh`.
const SCALE: f32 = 0.797_884_6;
const CUBIC: f32 = 0.044_715;

#[iris_kernel]
fn gelu(sums: View<f32>, hidden: View<bf16>) {
    let at = program_id() * BLOCK;
    let x = load(sums.tile::<BLOCK>(at));
    store(hidden.tile(at), (x * 0.5 * (tanh((x + x * x * x * CUBIC) * SCALE) + 1.0)).cast());
}

#[iris_kernel]
fn add_residual(y: View<f32>, x: View<bf16>) {
    let at = program_id() * BLOCK;
    store(y.tile(at), load(y.tile::<BLOCK>(at)) + load(x.tile::<BLOCK>(at)).cast::<f32>());
}

/// The layer's inputs. Any rank can compute any element of them.
#[derive(Clone, Copy)]
enum Input {
    X,
    W1,
    B1,
    W2,
    B2,
}

impl Input {
    /// Noise between -0.5 and 0.5.
    fn at(self, row: usize, col: usize) -> bf16 {
        let seed = (self as u64) << 40 | (row as u64) << 20 | col as u64;
        let mixed = (seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bf16::from_f64(
            (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) as f64 / u64::MAX as f64 - 0.5,
        )
    }

    /// The block of `rows` by `cols` elements that starts at row `top` and column `left`.
    fn block(
        self,
        ctx: &Context,
        [top, left]: [usize; 2],
        [rows, cols]: [usize; 2],
    ) -> iris::Result<Buffer<bf16>> {
        ctx.from_fn([rows, cols], |i| self.at(top + i / cols, left + i % cols))
    }
}

/// The whole layer for one token, in `f64` and on one rank.
fn reference(token: usize, hidden: usize) -> impl Iterator<Item = f64> {
    let at = |input: Input, row, col| input.at(row, col).to_f64();
    let activation = |unit| {
        let x = at(Input::B1, 0, unit)
            + (0..MODEL).map(|k| at(Input::X, token, k) * at(Input::W1, k, unit)).sum::<f64>();
        0.5 * x * (1.0 + (f64::from(SCALE) * (x + f64::from(CUBIC) * x.powi(3))).tanh())
    };
    let activations: Vec<_> = (0..hidden).map(activation).collect();
    (0..MODEL).map(move |col| {
        let sum: f64 = activations.iter().enumerate().map(|(unit, h)| h * at(Input::W2, unit, col)).sum();
        at(Input::X, token, col) + sum + at(Input::B2, 0, col)
    })
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(&ctx)?);
    // The tokens need not divide evenly among the ranks. The last ranks then have spare rows, which stay untouched.
    let (tokens, rows) = (group.share(TOKENS), TOKENS.div_ceil(group.size()));
    let first_unit = group.index() * HIDDEN_PER_RANK;

    let x = Input::X.block(&ctx, [tokens.start, 0], [rows, MODEL])?;
    let w1 = Input::W1.block(&ctx, [0, first_unit], [MODEL, HIDDEN_PER_RANK])?;
    let w2 = Input::W2.block(&ctx, [first_unit, 0], [HIDDEN_PER_RANK, MODEL])?;
    let b1 = ctx.from_fn(HIDDEN_PER_RANK, |i| Input::B1.at(0, first_unit + i).to_f32())?;
    let b2 = ctx.from_fn(MODEL, |i| Input::B2.at(0, i).to_f32())?;
    let (sums, hidden) = (ctx.empty([TOKENS, HIDDEN_PER_RANK])?, ctx.empty([TOKENS, HIDDEN_PER_RANK])?);
    let y = ctx.full([rows, MODEL], f32::NAN)?;

    group.all_gather_matmul(&x, &w1, Some(&b1), &sums, Split::Rows)?;
    gelu::launch(&ctx, sums.len().div_ceil(BLOCK), &sums, &hidden)?;
    group.matmul_reduce_scatter(&hidden, &w2, Some(&b2), &y, Split::Rows, &workspace)?;
    add_residual::launch(&ctx, y.len().div_ceil(BLOCK), &y, &x)?;

    let expected = tokens.clone().flat_map(|token| reference(token, group.size() * HIDDEN_PER_RANK));
    let (mut error, mut norm) = (0.0, f64::MIN_POSITIVE);
    for (expected, got) in expected.zip(y.to_vec()?) {
        error += (f64::from(got) - expected).powi(2);
        norm += expected.powi(2);
    }
    // The hidden activations are rounded to the 8 bits of a bf16.
    let error = (error / norm).sqrt();
    assert!(error < 1.0 / 256.0, "the relative error is {error:.1e}");
    ctx.info(format_args!("tokens {tokens:?} match the f64 reference, with a relative error of {error:.1e}"));
    ctx.barrier()
}

//! The products that a group makes together. Every rank knows the whole of `a` and `b`, and gives only its share.

use iris::Result;
use iris::prelude::*;

use crate::host::{Framed, Host, Rows, on_threads};

/// One product, on the ranks of `group`. A rank outside it only allocates.
struct Case<'a> {
    ctx: &'a Context,
    group: Option<&'a Group>,
    members: usize,
    a: Host,
    b: Host,
    bias: Option<Host>,
    product: Host,
    /// How the factors' rows are aligned.
    rows: Rows,
}

impl<'a> Case<'a> {
    fn new<T: Factor>(ctx: &'a Context, group: &'a Group, [m, n, k]: [usize; 3], has_bias: bool) -> Self {
        let seed = m + n + k + group.ranks()[0].index();
        let (a, b) = (Host::random::<T>(m, k, seed), Host::random::<T>(k, n, seed + 1));
        let bias = has_bias.then(|| Host::random::<T>(1, n, seed + 2));
        Self {
            ctx,
            group: Some(group),
            members: group.size(),
            product: a.times(&b, bias.as_ref()),
            a,
            b,
            bias,
            rows: Rows::AtOddPlaces,
        }
    }

    fn run_all<T: Factor>(&self, workspace: &MatmulWorkspace) -> Result<()> {
        self.all_reduce::<T>(workspace)?;
        for split in [Split::Rows, Split::Columns] {
            self.reduce_scatter::<T>(split, workspace)?;
            self.gather_factor::<T>(split)?;
            self.gather_result::<T>(split)?;
        }
        self.ctx.barrier()
    }

    fn all_reduce<T: Factor>(&self, workspace: &MatmulWorkspace) -> Result<()> {
        let ([a, b], bias) = (self.shares_of_depth::<T>()?, self.bias::<T>(None)?);
        let out = Framed::<T>::poisoned(self.ctx, self.a.rows, self.b.cols)?;
        let Some(group) = self.group else { return Ok(()) };
        group.matmul_all_reduce(&a, &b, bias.as_ref(), &out.block, workspace)?;
        out.check(&self.product, &self.name("matmul_all_reduce", None))
    }

    fn reduce_scatter<T: Factor>(&self, split: Split, workspace: &MatmulWorkspace) -> Result<()> {
        let ([a, b], bias) = (self.shares_of_depth::<T>()?, self.bias::<T>(None)?);
        let expected = self.share(&self.product, split);
        let out = Framed::<T>::poisoned(self.ctx, expected.rows, expected.cols)?;
        let Some(group) = self.group else { return Ok(()) };
        group.matmul_reduce_scatter(&a, &b, bias.as_ref(), &out.block, split, workspace)?;
        out.check(&expected, &self.name("matmul_reduce_scatter", Some(split)))
    }

    fn gather_factor<T: Factor>(&self, split: Split) -> Result<()> {
        let (a, b, bias) = (self.load(&self.share(&self.a, split))?, self.load(&self.b)?, self.bias(None)?);
        let out = Framed::<T>::poisoned(self.ctx, self.a.rows, self.b.cols)?;
        let Some(group) = self.group else { return Ok(()) };
        group.all_gather_matmul::<T, T>(&a, &b, bias.as_ref(), &out.block, split)?;
        // No peer may still be reading.
        a.copy_from_slice(&vec![T::ZERO; a.len()])?;
        out.check(&self.product, &self.name("all_gather_matmul", Some(split)))
    }

    fn gather_result<T: Factor>(&self, split: Split) -> Result<()> {
        let (a, b, bias) = match split {
            Split::Rows => (self.load(&self.share(&self.a, split))?, self.load(&self.b)?, self.bias(None)?),
            Split::Columns => {
                (self.load(&self.a)?, self.load(&self.share(&self.b, split))?, self.bias(Some(split))?)
            }
        };
        let out = Framed::<T>::poisoned(self.ctx, self.a.rows, self.b.cols)?;
        let Some(group) = self.group else { return Ok(()) };
        group.matmul_all_gather::<T, T>(&a, &b, bias.as_ref(), &out.block, split)?;
        out.check(&self.product, &self.name("matmul_all_gather", Some(split)))
    }

    /// This member's part of `0..len`, computed without the library.
    fn range(&self, len: usize) -> std::ops::Range<usize> {
        let (index, each) = (self.group.map_or(0, Group::index), len.div_ceil(self.members));
        len.min(index * each)..len.min((index + 1) * each)
    }

    /// This member's share, with NaNs in its spare lines.
    fn share(&self, whole: &Host, split: Split) -> Host {
        let Host { rows, cols, .. } = *whole;
        match split {
            Split::Rows => {
                whole.block(self.range(rows), 0..cols).padded(rows.div_ceil(self.members), cols, f64::NAN)
            }
            Split::Columns => {
                whole.block(0..rows, self.range(cols)).padded(rows, cols.div_ceil(self.members), f64::NAN)
            }
        }
    }

    /// The factors of this member's term of the sum.
    fn shares_of_depth<T: Factor>(&self) -> Result<[Buffer<T>; 2]> {
        let depth = self.range(self.a.cols).len();
        let (a, b) = (self.share(&self.a, Split::Columns), self.share(&self.b, Split::Rows));
        Ok([self.load(&a)?.block(.., ..depth)?, self.load(&b)?.slice_rows(..depth)?])
    }

    fn bias<T: Factor>(&self, split: Option<Split>) -> Result<Option<Buffer<T>>> {
        let load = |bias: &Host| self.load(&split.map_or(bias.clone(), |split| self.share(bias, split)));
        self.bias.as_ref().map(load).transpose()
    }

    fn load<T: Factor>(&self, matrix: &Host) -> Result<Buffer<T>> {
        Ok(Framed::with(self.ctx, matrix, self.rows)?.block)
    }

    fn name(&self, operation: &str, split: Option<Split>) -> String {
        format!("{operation} of {}x{}x{}, split {split:?}", self.a.rows, self.b.cols, self.a.cols)
    }
}

fn check<T: Factor>(ctx: &Context, shapes: &[[usize; 3]], has_bias: bool) -> Result<()> {
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    shapes.iter().try_for_each(|&shape| Case::new::<T>(ctx, &group, shape, has_bias).run_all::<T>(&workspace))
}

#[iris::test(ranks = [1, 2, 3, 4, 5, 6, 7, 8])]
fn shapes_that_the_world_does_not_divide_match_f64(ctx: &Context) -> Result<()> {
    check::<f32>(ctx, &[[1, 1, 1], [67, 70, 75], [3, 0, 5], [0, 3, 5], [9, 3, 0]], true)
}

#[iris::test(ranks = 3, run_as = processes)]
fn ranks_may_be_processes(ctx: &Context) -> Result<()> {
    check::<f32>(ctx, &[[127, 257, 65]], true)
}

#[iris::test(ranks = 3, devices = [reference, simt32, simt64])]
fn the_slow_devices_agree(ctx: &Context) -> Result<()> {
    check::<f32>(ctx, &[[1, 1, 1], [35, 67, 17]], true)
}

#[iris::test(ranks = 8, devices = [reference, simt32])]
fn eight_ranks_agree_on_the_slow_devices(ctx: &Context) -> Result<()> {
    check::<f32>(ctx, &[[9, 5, 11]], true)
}

#[iris::test(ranks = [1, 2, 3, 4, 5, 6, 7, 8], devices = all, timeout = "10m")]
#[ignore = "needs several minutes; run on request"]
fn every_world_multiplies_a_ragged_shape_on_every_device(ctx: &Context) -> Result<()> {
    check::<f32>(ctx, &[[127, 257, 65]], true)
}

/// Each member owns 11 tiles, and its inbox has room for 5.
#[iris::test(ranks = 6, devices = [reference])]
fn slots_are_used_again(ctx: &Context) -> Result<()> {
    check_sums(ctx, [1, 4200, 6])
}

/// Each member owns 44 tiles, and its inbox has room for 10.
#[iris::test(ranks = 3, devices = [simt32])]
fn slots_are_used_again_by_blocks_of_threads(ctx: &Context) -> Result<()> {
    check_sums(ctx, [1, 8400, 3])
}

/// A slot for each member leaves one row of slots, so every round waits for the one before.
#[test]
fn a_group_may_have_as_many_members_as_the_inbox_has_slots() -> Result<()> {
    on_threads(17, 1, |ctx| check_sums(ctx, [1, 9000, 17]))
}

#[test]
fn large_slots_are_used_again() -> Result<()> {
    on_threads(3, 1, |ctx| check_sums(ctx, [1, 9000, 3]))?;
    // With no bias, a pair has a path of its own.
    on_threads(2, 2, |ctx| check::<f32>(ctx, &[[2, 9000, 4]], false))
}

fn check_sums(ctx: &Context, shape: [usize; 3]) -> Result<()> {
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    let case = Case::new::<f32>(ctx, &group, shape, true);
    case.all_reduce::<f32>(&workspace)?;
    case.reduce_scatter::<f32>(Split::Columns, &workspace)?;
    ctx.barrier()
}

/// With two columns of tiles, the rows of `a` are copied, and they are more than the group's workspace holds at once.
#[iris::test(ranks = 3, devices = [reference, simt32])]
fn gathered_rows_take_turns_in_the_groups_workspace(ctx: &Context) -> Result<()> {
    check_gathers::<f32>(ctx, [400, 65, 70])
}

/// On a GPU the group's workspace has at most 127 slots, and these rows need 130.
#[iris::test(ranks = 2)]
fn gathered_rows_take_turns_on_a_gpu(ctx: &Context) -> Result<()> {
    check_gathers::<f32>(ctx, [8300, 65, 2])
}

/// The workspace holds two of these rows, and not a tile's worth.
#[iris::test(ranks = 2, devices = [simt32])]
fn long_rows_are_gathered_a_few_at_a_time(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    Case::new::<bf16>(ctx, &group, [3, 65, 8000], false).gather_factor::<bf16>(Split::Rows)?;
    ctx.barrier()
}

#[iris::test(ranks = 2, devices = [simt32], timeout = "10m")]
#[ignore = "needs a minute; run on request"]
fn rows_that_outgrow_the_workspace_are_read_where_they_are(ctx: &Context) -> Result<()> {
    check_gathers::<bf16>(ctx, [2, 65, 34000])
}

fn check_gathers<T: Factor>(ctx: &Context, shape: [usize; 3]) -> Result<()> {
    let group = ctx.world_group()?;
    let case = Case::new::<T>(ctx, &group, shape, true);
    case.gather_factor::<T>(Split::Rows)?;
    case.gather_factor::<T>(Split::Columns)?;
    ctx.barrier()
}

/// The members decide each for itself whether to copy `a`. Here only the first does.
#[iris::test(ranks = 3, devices = [reference, cpu])]
fn members_of_a_gather_may_differ_in_the_columns_of_b(ctx: &Context) -> Result<()> {
    let (group, own) = (ctx.world_group()?, ctx.rank().index());
    let (a, cols) = (ctx.full([2, 3], own as f32)?, [70, 5, 0][own]);
    let (b, out) =
        (ctx.ones::<f32>([3, 70])?.block(.., ..cols)?, ctx.zeros::<f32>([6, 70])?.block(.., ..cols)?);
    group.all_gather_matmul(&a, &b, None, &out, Split::Rows)?;
    assert_eq!(out.to_vec()?, Vec::from_iter((0..6 * cols).map(|index| (index / cols / 2 * 3) as f32)));
    ctx.barrier()
}

/// The first shape is shallow enough for members to exchange factors in place of sums, and the second is not.
#[test]
fn large_tiles_match_f64() -> Result<()> {
    on_threads(2, 2, |ctx| check::<bf16>(ctx, &[[270, 270, 5], [10, 1030, 5]], false))
}

/// On a GPU, each member's share has tiles of 128 by 128, and its factors are copied asynchronously.
#[iris::test(ranks = 2, heap_size = "128M")]
fn aligned_factors_of_a_gpus_large_tiles_match_f64(ctx: &Context) -> Result<()> {
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    let case = Case::new::<bf16>(ctx, &group, [264, 4112, 48], true);
    Case { rows: Rows::Aligned, ..case }.run_all::<bf16>(&workspace)
}

/// The tiles do not divide evenly among the members, nor a member's tiles among its threads.
#[test]
fn several_threads_of_a_rank_pass_sums_on_at_once() -> Result<()> {
    on_threads(3, 3, |ctx| check::<f32>(ctx, &[[3, 700, 4]], true))
}

/// A member posts its factors if its depth is at most 4. All do so for the first product, and only the last for the second.
#[iris::test(ranks = 3, devices = [reference, cpu, simt32])]
fn shallow_products_match_f64_whoever_posts_factors(ctx: &Context) -> Result<()> {
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    for depth in [8, 13] {
        let case = Case::new::<f32>(ctx, &group, [34, 37, depth], true);
        case.all_reduce::<f32>(&workspace)?;
        case.reduce_scatter::<f32>(Split::Rows, &workspace)?;
        case.reduce_scatter::<f32>(Split::Columns, &workspace)?;
    }
    ctx.barrier()
}

#[iris::test(ranks = 3)]
fn partial_sums_are_not_rounded(ctx: &Context) -> Result<()> {
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    for large in 0..3 {
        let a = ctx.full([1, 1], bf16::from_f32(if ctx.rank().index() == large { 256.0 } else { 1.0 }))?;
        let out = ctx.zeros::<bf16>([1, 1])?;
        group.matmul_all_reduce(&a, &ctx.ones([1, 1])?, None, &out, &workspace)?;
        assert_eq!(out.to_vec()?, [bf16::from_f32(258.0)]);
    }
    ctx.barrier()
}

#[iris::test(ranks = 4, devices = [reference, cpu])]
fn one_workspace_serves_any_group(ctx: &Context) -> Result<()> {
    let (world, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    let own = ctx.rank().index();
    let halves = ctx.group(&[own % 2 + 2, own % 2].map(Rank::new))?.expect("it lists itself");
    Case::new::<f32>(ctx, &halves, [5, 7, 3], true).run_all::<f32>(&workspace)?;

    let three = ctx.group(&[3, 0, 1].map(Rank::new))?;
    let case = Case::new::<f32>(ctx, three.as_ref().unwrap_or(&world), [5, 7, 3], true);
    Case { group: three.as_ref(), members: 3, ..case }.run_all::<f32>(&workspace)
}

/// The race checker would report a slot, a factor or a result that one call touched while another still needed it.
#[iris::test(ranks = 3, devices = [reference, cpu])]
fn calls_may_follow_each_other_at_once_on_two_streams(ctx: &Context) -> Result<()> {
    let (first, mut second, workspace) = (ctx.world_group()?, ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    second.set_stream(&ctx.new_stream()?)?;
    let (half, bias) = (ctx.full([2, 2], 0.5_f32)?, ctx.ones::<f32>(2)?);
    let chains = [[ctx.ones::<f32>([2, 2])?, ctx.ones([2, 2])?], [ctx.ones([2, 2])?, ctx.ones([2, 2])?]];
    for round in 0..6 {
        if round % 3 == ctx.rank().index() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        for (group, chain) in [&first, &second].into_iter().zip(&chains) {
            group.matmul_all_reduce(
                &chain[round % 2],
                &half,
                Some(&bias),
                &chain[1 - round % 2],
                &workspace,
            )?;
        }
    }
    ctx.barrier()?;
    let expected = (0..6).fold(1.0, |value, _| 3.0 * value + 1.0);
    for [last, _] in &chains {
        assert_eq!(last.to_vec()?, [expected; 4]);
    }
    Ok(())
}

#[iris::test(ranks = 3)]
fn every_member_gets_the_same_bits_every_time(ctx: &Context) -> Result<()> {
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    let seed = ctx.rank().index() as u64;
    let (a, b) = (ctx.normal([70, 40], 0.0_f32, 1.0, seed)?, ctx.normal([40, 130], 0.0, 1.0, seed + 10)?);
    let (bias, out) = (ctx.ones::<f32>(130)?, ctx.empty::<f32>([70, 130])?);
    let mut results = Vec::new();
    for _ in 0..2 {
        group.matmul_all_reduce(&a, &b, Some(&bias), &out, &workspace)?;
        results.extend(ctx.all_gather(Vec::from_iter(out.to_vec()?.into_iter().map(f32::to_bits)))?);
    }
    assert!(results.iter().all(|bits| *bits == results[0]));
    ctx.barrier()
}

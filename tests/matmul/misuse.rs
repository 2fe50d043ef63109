//! Arguments that do not go together, on one rank or between ranks.

use iris::prelude::*;
use iris::{Result, Settings};

#[track_caller]
fn assert_refused(outcome: Result<()>, message: &str) {
    assert_eq!(outcome.unwrap_err().to_string(), message);
}

#[iris::test(ranks = 2)]
fn shapes_that_do_not_fit_are_shown(ctx: &Context) -> Result<()> {
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    let (a, b, out) = (ctx.ones::<f32>([5, 3])?, ctx.ones::<f32>([3, 4])?, ctx.zeros::<f32>([5, 4])?);
    assert_refused(
        ctx.matmul(&a, &a, None, &out),
        "cannot matmul: `a` is [5, 3], `b` is [5, 3] and `out` is [5, 4], but `b` must be [3, 3], with a row for each \
         column of `a`",
    );
    assert_refused(
        ctx.matmul(&a, &b, Some(&a.row(0)?), &out),
        "cannot matmul: `a` is [5, 3], `b` is [3, 4], `bias` is [3] and `out` is [5, 4], but `bias` must be [4], \
         with an element for each column of `b`",
    );
    assert_refused(
        ctx.matmul(&a, &a.row(0)?, None, &out),
        "cannot matmul: `a` is [5, 3], `b` is [3] and `out` is [5, 4], but `b` must be [3, 3], with a row for each \
         column of `a`; a vector counts as one row",
    );
    assert_refused(
        group.matmul_all_reduce(&a, &b, None, &out.slice_rows(..4)?, &workspace),
        "cannot matmul_all_reduce: `a` is [5, 3], `b` is [3, 4] and `out` is [4, 4], but `out` must be [5, 4], the \
         size of the product",
    );
    assert_refused(
        group.matmul_reduce_scatter(&a, &b, None, &out, Split::Rows, &workspace),
        "cannot matmul_reduce_scatter: `a` is [5, 3], `b` is [3, 4] and `out` is [5, 4], but `out` must be [3, 4], \
         one of 2 shares of the rows of [5, 4]",
    );
    assert_refused(
        group.all_gather_matmul(&a, &b, None, &out, Split::Columns),
        "cannot all_gather_matmul: `a` is [5, 3], `b` is [3, 4] and `out` is [5, 4], but `a` must be [5, 2], one of 2 \
         shares of the columns of [5, 3]",
    );
    assert_refused(
        group.matmul_all_gather(&a, &b, None, &out, Split::Columns),
        "cannot matmul_all_gather: `a` is [5, 3], `b` is [3, 4] and `out` is [5, 4], but `b` must be [3, 2], so that \
         the product is one of 2 shares of the columns of [5, 4]",
    );
    // None of the refused calls was queued.
    group.matmul_all_reduce(&a, &b, None, &out, &workspace)?;
    assert_eq!(out.to_vec()?, [6.0; 20]);
    ctx.barrier()
}

#[iris::test(ranks = 1)]
fn a_result_may_lie_beside_a_factor_but_not_on_it(ctx: &Context) -> Result<()> {
    let (all, b) = (ctx.ones::<f32>([6, 6])?, ctx.ones::<f32>([2, 2])?);
    let a = all.block(2..4, 2..4)?;
    for (row, col) in (0..5).flat_map(|row| (0..5).map(move |col| (row, col))) {
        let outcome = ctx.matmul(&a, &b, None, &all.block(row..row + 2, col..col + 2)?);
        let is_refused = outcome.is_err_and(|error| error.to_string().contains("`out` overlaps `a`"));
        assert_eq!(is_refused, (1..4).contains(&row) && (1..4).contains(&col), "at {row}, {col}");
    }
    let error = ctx.matmul(&a, &a, Some(&b.row(1)?), &b).unwrap_err();
    assert!(error.to_string().contains("`out` overlaps `bias`"), "{error}");
    Ok(())
}

type Call = fn(&Context, &Group, &MatmulWorkspace, [Buffer<f32>; 2]) -> Result<()>;

/// Both ranks run `call`, and must get an error that contains all of `expected`.
#[track_caller]
fn check_disagreement(call: Call, expected: &[&str]) {
    check_disagreement_of(2, call, expected);
}

#[track_caller]
fn check_disagreement_of(ranks: usize, call: Call, expected: &[&str]) {
    let settings = Settings::default().with_heap_size(64 << 20).with_log_level(iris::log::LevelFilter::OFF);
    let outcome = iris::run_ranks_with(settings.with_env().unwrap(), ranks, |ctx| {
        let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
        call(ctx, &group, &workspace, [ctx.ones([4, 4])?, ctx.zeros([8, 4])?])?;
        ctx.barrier()
    });
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("disagree") && expected.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn ranks_that_disagree_hear_both_sides() {
    check_disagreement(
        |ctx, group, workspace, [x, out]| {
            let rank = ctx.rank().index();
            group.matmul_all_reduce(
                &x.slice_rows(..3 + rank)?,
                &x,
                None,
                &out.slice_rows(..3 + rank)?,
                workspace,
            )
        },
        &["matmul_all_reduce", "rows = 3", "rows = 4"],
    );
    check_disagreement(
        |ctx, group, workspace, [x, out]| {
            let rank = ctx.rank().index();
            group.matmul_all_reduce(&x, &x, None, &out.slice_rows(rank..rank + 4)?, workspace)
        },
        &["heap offset of out"],
    );
    check_disagreement(
        |ctx, group, workspace, [x, out]| {
            let bias = ctx.from_slice(&[f32::NAN, 1.0, 2.0 + ctx.rank().index() as f32, 0.0])?;
            group.matmul_all_reduce(&x, &x, Some(&bias), &out.slice_rows(..4)?, workspace)
        },
        &["in column 2, rank 1 has another `bias`"],
    );
    check_disagreement(
        |ctx, group, workspace, [x, out]| match ctx.rank().index() {
            0 => group.matmul_reduce_scatter(&x, &x, None, &out.slice_rows(..2)?, Split::Rows, workspace),
            _ => group.matmul_all_gather(&x, &x, None, &out, Split::Rows),
        },
        &["matmul_reduce_scatter", "matmul_all_gather"],
    );
    check_disagreement(
        |ctx, group, workspace, [x, _]| {
            let (half, brain) = (ctx.ones::<f16>([4, 4])?, ctx.ones::<bf16>([4, 4])?);
            match ctx.rank().index() {
                0 => group.matmul_all_reduce(&half, &half, None, &x, workspace),
                _ => group.matmul_all_reduce(&brain, &brain, None, &x, workspace),
            }
        },
        &["bits of precision in a factor = 11", "bits of precision in a factor = 8"],
    );
}

#[test]
fn ranks_must_agree_on_the_type_of_partial_sums() {
    check_disagreement(
        |ctx, group, _, [x, _]| {
            let choice = [PartialSums::F32, PartialSums::Rounded][group.index()];
            let workspace = MatmulWorkspace::new(ctx)?.with_partial_sums(choice);
            group.matmul_all_reduce(&x, &x, None, &ctx.zeros::<bf16>([4, 4])?, &workspace)
        },
        &["bits of precision in a partial sum = 24", "bits of precision in a partial sum = 8"],
    );
}

#[test]
fn a_member_of_a_gather_with_no_bias_is_refused_if_no_one_bias_fits() {
    check_disagreement_of(
        3,
        |ctx, group, _, [x, out]| {
            let bias = ctx.from_slice(&[f32::NAN, 1.0, group.index() as f32, 0.0])?;
            let bias = (group.index() < 2).then_some(&bias);
            group.matmul_all_gather(&x.slice_rows(..3)?, &x, bias, &out, Split::Rows)
        },
        &["`None` for `bias`", "in column 2 rank 1 has another"],
    );
    check_disagreement(
        |_, group, _, [x, out]| {
            let (bias, cols) = (x.row(0)?, 4 - group.index());
            let (b, out) = (x.block(.., ..cols)?, out.block(.., ..cols)?);
            group.all_gather_matmul(&x, &b, (group.index() == 0).then_some(&bias), &out, Split::Rows)
        },
        &["a member with 3 columns gives `None` for `bias`", "that of rank 0"],
    );
}

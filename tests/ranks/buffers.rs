//! Constructors, sub-views and copies.

use iris::lang::{Element, Number};
use iris::{Context, Result, Shape, bf16, f16};

use crate::support::assert_refused;

fn check_constructors<T: Number>(ctx: &Context) -> Result<()> {
    for len in [0, 1, 127, 70_001] {
        // The next buffer takes this one's place, so zeros must be written.
        drop(ctx.full::<T>(len, 9_u8.cast())?);
        assert!(ctx.zeros::<T>(len)?.to_vec()? == vec![T::ZERO; len]);
        assert!(ctx.ones::<T>(len)?.to_vec()? == vec![T::ONE; len]);
        let value = (ctx.rank().index() as u8 + 2).cast();
        assert!(ctx.full::<T>(len, value)?.to_vec()? == vec![value; len]);
        let counted: Vec<T> = (0..len as u64).map(Element::cast).collect();
        assert!(ctx.arange::<T>(len)?.to_vec()? == counted);
        assert!(ctx.from_slice(&counted)?.to_vec()? == counted);
    }
    Ok(())
}

#[iris::test(ranks = [2], devices = all)]
fn constructors_fill_every_type(ctx: &Context) -> Result<()> {
    check_constructors::<i8>(ctx)?;
    check_constructors::<f16>(ctx)?;
    check_constructors::<bf16>(ctx)?;
    check_constructors::<f32>(ctx)?;
    check_constructors::<u64>(ctx)?;
    check_constructors::<i128>(ctx)?;
    assert_eq!(ctx.ones::<bool>(2)?.to_vec()?, [true, true]);
    assert_eq!(ctx.from_fn(3, |index| index == 1)?.to_vec()?, [false, true, false]);
    let like = ctx.zeros_like(&ctx.ones::<f64>([4, 5])?.block(1..3, 2..)?)?;
    assert_eq!((like.shape(), like.to_vec()?), (Shape::Matrix(2, 3), vec![0.0; 6]));
    Ok(())
}

fn check_large<T: Number>(ctx: &Context) -> Result<()> {
    let len = (1 << 20) / size_of::<T>() + 3;
    // The guard is in place before the buffer that ends just short of it is filled.
    let (space, guard) = (ctx.empty::<T>(len)?, ctx.full::<u8>(256, 7)?);
    drop(space);
    assert!(ctx.full::<T>(len, 3_u8.cast())?.to_vec()? == vec![3_u8.cast(); len]);
    assert!(ctx.arange::<T>(len)?.to_vec()?.into_iter().eq((0..len as u64).map(Element::cast::<T>)));
    assert_eq!(guard.to_vec()?, [7; 256]);
    Ok(())
}

/// On a GPU and on `simt`, kernels fill these.
#[iris::test(ranks = [1], devices = [cpu, simt32, simt64])]
fn large_buffers_get_the_same_values(ctx: &Context) -> Result<()> {
    check_large::<i8>(ctx)?;
    check_large::<f16>(ctx)?;
    check_large::<bf16>(ctx)?;
    check_large::<f64>(ctx)?;
    check_large::<u128>(ctx)?;
    assert!(ctx.ones::<bool>(1 << 20)?.to_vec()? == vec![true; 1 << 20]);
    Ok(())
}

#[iris::test(ranks = [1])]
fn any_byte_reads_back_as_a_valid_bool(ctx: &Context) -> Result<()> {
    drop(ctx.from_slice(&[0_u8, 1, 2, 255])?);
    let flags = ctx.empty::<bool>(4)?.to_vec()?;
    assert_eq!(flags.into_iter().map(u8::from).collect::<Vec<_>>(), [0, 1, 1, 1]);
    Ok(())
}

#[iris::test(ranks = [1])]
fn linspace_reaches_both_ends(ctx: &Context) -> Result<()> {
    assert_eq!(ctx.linspace(5, 1.0_f32..=-1.0)?.to_vec()?, [1.0, 0.5, 0.0, -0.5, -1.0]);
    assert_eq!(ctx.linspace(7, 0.1_f64..=0.7)?.to_vec()?[6], 0.7);
    assert_eq!(ctx.linspace(3, f64::MIN..=f64::MAX)?.to_vec()?, [f64::MIN, 0.0, f64::MAX]);
    assert_eq!(ctx.linspace(1, 3.0_f32..=9.0)?.to_vec()?, [3.0]);
    assert!(ctx.linspace(0, 3.0_f32..=9.0)?.is_empty());
    Ok(())
}

fn mean_and_deviation(values: &[f64]) -> (f64, f64) {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt())
}

#[iris::test(ranks = [1])]
fn random_values_have_their_distributions(ctx: &Context) -> Result<()> {
    let (mean, deviation) = mean_and_deviation(&ctx.uniform(100_000, -1.0..5.0, 1)?.to_vec()?);
    assert!((mean - 2.0).abs() < 0.03 && (deviation - 3_f64.sqrt()).abs() < 0.02, "{mean} {deviation}");

    let normal = ctx.normal(100_000, 10.0, 2.0, 1)?.to_vec()?;
    let (mean, deviation) = mean_and_deviation(&normal);
    assert!((mean - 10.0).abs() < 0.03 && (deviation - 2.0).abs() < 0.02, "{mean} {deviation}");
    let within_one = normal.iter().filter(|value| (8.0..12.0).contains(*value)).count();
    assert!((67_600..68_900).contains(&within_one), "{within_one}");

    let dice = ctx.random_integers::<i8>(60_000, -2..=3, 1)?.to_vec()?;
    let counts: Vec<_> = (-2..=3).map(|face| dice.iter().filter(|&&value| value == face).count()).collect();
    assert!(counts.iter().all(|count| (9_600..10_400).contains(count)), "{counts:?}");
    assert_eq!(counts.iter().sum::<usize>(), dice.len());

    // In bf16, one value in 500 rounds up to the end.
    let narrow = ctx.uniform(10_000, bf16::ZERO..bf16::ONE, 1)?.to_vec()?;
    assert!(narrow.iter().all(|value| (bf16::ZERO..bf16::ONE).contains(value)));
    let wide = ctx.random_integers::<i128>(64, .., 1)?.to_vec()?;
    assert!(wide.iter().any(|&value| value < -(1 << 120)) && wide.iter().any(|&value| value > 1 << 120));
    assert_eq!(ctx.random_integers::<u8>(2, 255.., 1)?.to_vec()?, [255; 2]);
    Ok(())
}

#[iris::test(ranks = [2], devices = all)]
fn random_values_depend_on_the_seed_alone(ctx: &Context) -> Result<()> {
    assert_eq!(ctx.random_integers::<u64>(2, .., 0)?.to_vec()?, [0xa706dd2f4d197e6f, 0xb382a305f4414f5e]);
    let own = ctx.all_gather(ctx.normal(4, 0.0_f32, 1.0, ctx.rank().index() as u64)?.to_vec()?)?;
    assert_ne!(own[0], own[1]);
    assert_eq!(ctx.normal([2, 2], 0.0_f32, 1.0, 1)?.to_vec()?, own[1]);
    Ok(())
}

#[iris::test(ranks = [2])]
fn impossible_requests_are_refused_and_the_world_goes_on(ctx: &Context) -> Result<()> {
    assert_refused(ctx.zeros::<f64>(usize::MAX / 4), &["f64", "overflows"]);
    assert_refused(ctx.zeros::<u8>([1 << 40, 1 << 40]), &["[1099511627776, 1099511627776]", "overflows"]);
    assert_refused(ctx.signals(usize::MAX), &["overflows"]);
    assert_refused(ctx.uniform(1, 1.0_f32..1.0, 0), &["1.0..1.0 is empty"]);
    assert_refused(ctx.uniform(1, 0.0..f32::NAN, 0), &["not finite"]);
    assert_refused(ctx.normal(1, 0.0_f32, -1.0, 0), &["deviation (-1)"]);
    assert_refused(ctx.random_integers::<u8>(1, ..0, 0), &["empty"]);
    ctx.barrier()
}

#[iris::test(ranks = [1])]
fn sub_views_read_and_write_their_own_elements(ctx: &Context) -> Result<()> {
    let matrix = ctx.arange::<i16>([4, 5])?;
    assert_eq!(matrix.row(2)?.to_vec()?, [10, 11, 12, 13, 14]);
    assert_eq!(matrix.slice_rows(3..)?.to_vec()?, [15, 16, 17, 18, 19]);
    assert_eq!(matrix.slice(3..=6)?.slice(1..)?.to_vec()?, [4, 5, 6]);
    assert_eq!(matrix.reshape([10, 2])?.block(..3, 1..)?.to_vec()?, [1, 3, 5]);
    assert!(matrix.block(4.., 5..)?.to_vec()?.is_empty() && matrix.block(.., 2..2)?.row(3)?.is_empty());

    let block = matrix.block(1..3, 2..4)?;
    assert_eq!((block.to_vec()?, block.row_stride(), block.is_contiguous()), (vec![7, 8, 12, 13], 5, false));
    assert_eq!(block.block(1.., ..)?.slice(1..)?.to_vec()?, [13]);
    block.copy_from_slice(&[-1, -2, -3, -4])?;
    assert_eq!(matrix.slice_rows(1..3)?.to_vec()?, [5, 6, -1, -2, 9, 10, 11, -3, -4, 14]);
    block.fill(0)?;
    assert_eq!(matrix.slice_rows(1..3)?.to_vec()?, [5, 6, 0, 0, 9, 10, 11, 0, 0, 14]);
    Ok(())
}

#[iris::test(ranks = [1])]
fn sub_views_and_copies_that_do_not_fit_are_refused(ctx: &Context) -> Result<()> {
    let matrix = ctx.zeros::<f32>([4, 5])?;
    let (start, end) = (3, 2);
    assert_refused(matrix.slice(..21), &["elements 0..21", "[4, 5]"]);
    assert_refused(matrix.slice(start..end), &["elements 3..2"]);
    assert_refused(matrix.slice(..=usize::MAX), &["out of range"]);
    assert_refused(matrix.row(usize::MAX), &["rows", "out of range"]);
    assert_refused(matrix.block(.., 3..6), &["columns 3..6"]);
    assert_refused(matrix.reshape([3, 7]), &["[4, 5]", "[3, 7]"]);
    assert_refused(matrix.reshape([(1 << 63) + 10, 2]), &["as many elements"]);
    assert_refused(matrix.block(.., 1..)?.slice(..), &["not contiguous"]);
    assert_refused(matrix.copy_from_slice(&[0.0; 19]), &["[4, 5]", "[19]"]);
    assert_refused(matrix.copy_to_slice(&mut [0.0; 21]), &["[4, 5]", "[21]"]);
    Ok(())
}

#[iris::test(ranks = [1])]
fn debug_gives_type_shape_and_offset(ctx: &Context) -> Result<()> {
    let (vector, matrix, signals) = (ctx.zeros::<u8>(3)?, ctx.zeros::<bf16>([4, 8])?, ctx.signals(2)?);
    assert_eq!(format!("{vector:?}"), "Buffer<u8>[3] at heap+0x0");
    assert_eq!(format!("{:?}", matrix.block(1.., 2..4)?), "Buffer<bf16>[3, 2] stride 8 at heap+0x114");
    assert_eq!(
        (format!("{signals:?}").as_str(), signals.to_vec()?),
        ("SignalBuffer[2] at heap+0x200", vec![0, 0])
    );
    Ok(())
}

#[iris::test(ranks = [1, 3], run_as = all, allocators = all)]
fn a_pointer_on_a_peer_reaches_its_copy(ctx: &Context) -> Result<()> {
    let value = |rank: iris::lang::Rank, index: usize| (100 * rank.index() + index) as u32;
    let part = ctx.from_fn(8, |index| value(ctx.rank(), index))?.slice(3..5)?;
    assert_eq!(part.as_ptr_on(ctx.rank())?, part.as_ptr());
    let (peer, seen) = (ctx.next_rank(), ctx.zeros::<u32>(2)?);
    // SAFETY: the peer's two elements stay mapped until the barrier, and nothing writes them.
    let theirs = unsafe { ctx.foreign(part.as_ptr_on(peer)?, 2) };
    read_two::launch(ctx, 1, &theirs, &seen)?;
    assert_eq!(seen.to_vec()?, [value(peer, 3), value(peer, 4)]);
    ctx.barrier()
}

#[iris::iris_kernel]
fn read_two(src: iris::lang::View<u32>, dst: iris::lang::View<u32>) {
    iris::lang::copy(src.tile::<2>(0), dst.tile::<2>(0));
}

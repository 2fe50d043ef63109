//! Put, get, copy and fill of blocks of matrices, whose rows have gaps between them.

use iris::artifacts::{Artifact, capture};
use iris::prelude::*;
use iris::{Result, Shape};

use crate::{POISON, poisoned};

fn numbered<T: Number>(ctx: &Context, shape: impl Into<Shape>) -> Result<Buffer<T>> {
    ctx.from_fn(shape, |index| value(ctx.rank(), index))
}

fn value<T: Number>(rank: Rank, index: usize) -> T {
    ((index + 50 * rank.index()) as u64 % 101).cast()
}

/// Puts a block that starts `skip` columns into its matrix. Returns the IR of the kernel, if this was its first launch.
fn check_put<T: Number + PartialEq>(ctx: &Context, [rows, cols]: [usize; 2], skip: usize) -> Result<String> {
    let (from, to) = ((cols + skip).next_multiple_of(16) + 16, cols.next_multiple_of(16) + 32);
    let (src, dst) = (numbered::<T>(ctx, [rows, from])?, poisoned::<T>(ctx, [rows + 2, to])?);
    let (part, room) = (src.block(.., skip..skip + cols)?, dst.block(1.., 16..16 + cols)?);
    let [ir] = capture(ctx, [Artifact::IrPreFusion], || ctx.put(&part, &room, ctx.next_rank()))?;
    ctx.barrier()?;
    let mut expected = vec![POISON.cast(); dst.len()];
    for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
        expected[(row + 1) * to + 16 + col] = value::<T>(ctx.previous_rank(), row * from + skip + col);
    }
    assert!(dst.to_vec()? == expected, "{part:?}");
    Ok(ir)
}

#[iris::test(ranks = [2], devices = [reference, cpu, simt32])]
fn a_block_moves_in_tiles_that_suit_its_rows_and_leaves_the_gaps_alone(ctx: &Context) -> Result<()> {
    for (size, tile) in
        [([300, 3], "R = 256, C = 4"), ([64, 63], "R = 32, C = 32"), ([2, 2048], "R = 1, C = 1024")]
    {
        let ir = check_put::<f32>(ctx, size, 0)?;
        assert!(ir.contains(&format!("kernel copy_block<T = u32, {tile},")), "{size:?}: {ir}");
    }
    check_put::<f32>(ctx, [300, 3], 1)?;
    check_put::<u8>(ctx, [130, 31], 0)?;
    check_put::<u128>(ctx, [5, 1], 1).map(drop)
}

#[iris::test(ranks = [2])]
fn a_block_is_packed_into_a_vector_and_unpacked_from_one(ctx: &Context) -> Result<()> {
    let (matrix, vector) = (numbered::<i16>(ctx, [3, 5])?, poisoned::<i16>(ctx, 7)?);
    let (peer, unpacked) = (ctx.next_rank(), ctx.zeros::<i16>([4, 3])?);
    let [a, b, c, d, e, f] = [1, 2, 6, 7, 11, 12].map(|index| value(peer, index));
    ctx.get(&matrix.block(.., 1..3)?, &vector, peer)?;
    assert_eq!(vector.to_vec()?, [a, b, c, d, e, f, POISON.cast()]);
    ctx.copy(&vector.slice(..6)?, ctx.rank(), &unpacked.block(.., 1..)?, ctx.rank())?;
    ctx.put(&vector.slice(..0)?, &unpacked.block(.., ..2)?, ctx.rank())?;
    assert_eq!(unpacked.to_vec()?, [0, a, b, 0, c, d, 0, e, f, 0, 0, 0]);
    ctx.barrier()
}

#[iris::test(ranks = [1])]
fn blocks_whose_rows_do_not_match_are_refused(ctx: &Context) -> Result<()> {
    let (a, b) = (ctx.zeros::<i16>([4, 5])?, ctx.zeros::<i16>([4, 5])?);
    for (src, dst, cause) in [
        (a.block(.., ..2)?, b.block(.., ..3)?, "do not match"),
        (a.slice(..7)?, b.block(.., ..3)?, "do not match"),
        (a.block(.., ..2)?, b.block(..3, ..2)?, "has 8 elements but the destination has room for 6"),
    ] {
        let error = ctx.put(&src, &dst, ctx.rank()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}

#[iris::test(ranks = [1])]
fn blocks_of_one_buffer_are_refused_exactly_if_they_share_some_but_not_all_elements(
    ctx: &Context,
) -> Result<()> {
    let memory = ctx.arange::<i16>(40)?;
    let places = (0..9).flat_map(|start| [2, 3, 5].map(|stride| (start, stride)));
    let block = |(start, stride): (usize, usize)| {
        memory.slice(start..start + 3 * stride)?.reshape([3, stride])?.block(.., ..2)
    };
    let indices = |(start, stride): (usize, usize)| {
        [0, 1, 2].map(|row| [0, 1].map(|col| start + row * stride + col)).concat()
    };
    for (from, to) in places.clone().flat_map(|from| places.clone().map(move |to| (from, to))) {
        let (mut expected, sources, targets) = (memory.to_vec()?, indices(from), indices(to));
        let overlap = from != to && sources.iter().any(|index| targets.contains(index));
        match ctx.put(&block(from)?, &block(to)?, ctx.rank()) {
            Ok(()) if !overlap => {
                sources.iter().zip(targets).for_each(|(&from, to)| expected[to] = expected[from])
            }
            Err(error) if overlap => assert!(error.to_string().contains("overlap"), "{error}"),
            outcome => panic!("{from:?} to {to:?}: {outcome:?}"),
        }
        assert_eq!(memory.to_vec()?, expected, "{from:?} to {to:?}");
    }
    Ok(())
}

#[iris::test(ranks = [1], devices = all)]
fn a_tall_block_is_filled_and_its_gaps_are_not(ctx: &Context) -> Result<()> {
    let matrix = ctx.zeros::<i16>([70, 40])?;
    let [ir] = capture(ctx, [Artifact::IrPreFusion], || matrix.block(1..68, 3..38)?.fill(-5))?;
    assert_eq!(ir.contains("kernel fill_block"), ctx.device().is_simt() || ctx.device().is_gpu(), "{ir}");
    let is_inside = |index: usize| (1..68).contains(&(index / 40)) && (3..38).contains(&(index % 40));
    assert!(matrix.to_vec()?.into_iter().eq((0..70 * 40).map(|index| if is_inside(index) { -5 } else { 0 })));
    Ok(())
}

#[iris::test(ranks = [1])]
fn a_block_is_reinterpreted_only_where_each_row_is_aligned(ctx: &Context) -> Result<()> {
    let bytes = ctx.arange::<u8>([2, 6])?;
    let words = bytes.block(.., 2..)?.reinterpret::<u16>().unwrap();
    assert_eq!((words.to_vec()?, words.row_stride()), (vec![0x302, 0x504, 0x908, 0xb0a], 3));
    for misfit in [bytes.block(.., 1..3)?, bytes.block(.., ..3)?, bytes.reshape([4, 3])?.block(.., ..2)?] {
        assert!(misfit.reinterpret::<u16>().is_none(), "{misfit:?}");
    }
    Ok(())
}

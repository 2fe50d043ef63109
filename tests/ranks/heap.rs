//! Freeing, reuse, growth and exhaustion.

use iris::{Context, DeviceError, Error, Result};

use crate::support::{assert_mentions, assert_refused, run};

const MIB: usize = 1 << 20;

#[iris::test(ranks = [1, 3], allocators = all)]
fn blocks_are_aligned_disjoint_and_at_one_offset_on_all_ranks(ctx: &Context) -> Result<()> {
    let lens = [1, 0, 255, 257, 0, 70_001];
    let buffers: Vec<_> =
        (1..).zip(lens).map(|(value, len)| ctx.full::<u8>(len, value)).collect::<Result<_>>()?;
    for ((value, len), buffer) in (1..).zip(lens).zip(&buffers) {
        assert_eq!(buffer.as_ptr().addr() % 256, 0);
        assert_eq!(ctx.all_gather(buffer.heap_offset())?, vec![buffer.heap_offset(); ctx.world_size()]);
        assert!(buffer.to_vec()? == vec![value; len]);
    }
    Ok(())
}

#[iris::test(ranks = [2, 3])]
fn a_block_is_reused_only_when_every_rank_has_dropped_it(ctx: &Context) -> Result<()> {
    let first = ctx.full::<u32>(1000, 7)?;
    let offset = first.heap_offset();
    let kept = (ctx.rank().index() != 0).then_some(first);
    let second = ctx.zeros::<u32>(1000)?;
    assert_ne!(second.heap_offset(), offset);
    if let Some(kept) = kept {
        assert_eq!(kept.to_vec()?, [7; 1000]);
    }
    let third = ctx.zeros::<u32>(1000)?;
    assert_eq!((third.heap_offset(), third.to_vec()?), (offset, vec![0; 1000]));
    Ok(())
}

#[iris::test(ranks = [2])]
fn a_sub_view_keeps_its_block(ctx: &Context) -> Result<()> {
    let tail = ctx.arange::<i32>(10)?.slice(8..)?;
    let _next = ctx.zeros::<i32>(10)?;
    assert_eq!(tail.to_vec()?, [8, 9]);
    Ok(())
}

#[iris::test(ranks = [2, 4], run_as = all, heap_size = "4M")]
fn ranks_drop_in_different_orders_and_then_fill_the_heap(ctx: &Context) -> Result<()> {
    let mut buffers: Vec<_> = (1..=8).map(|size| ctx.empty::<u8>(size * 100_000)).collect::<Result<_>>()?;
    buffers.rotate_left(ctx.rank().index() * 3 % 8);
    while buffers.pop().is_some() {
        let offsets = ctx.all_gather(ctx.empty::<u8>(150_000)?.heap_offset())?;
        assert!(offsets.iter().all(|&offset| offset == offsets[0]));
    }
    assert_eq!(ctx.empty::<u8>(4 * MIB)?.heap_offset(), 0);
    Ok(())
}

#[iris::test(ranks = [2], heap_size = "4M")]
fn a_hundred_thousand_cycles_leave_the_use_flat(ctx: &Context) -> Result<()> {
    for cycle in 0..100_000 {
        let _buffer = ctx.empty::<f32>(1000 + cycle % 24)?;
        assert_eq!(ctx.heap_usage().used, 4096);
    }
    Ok(())
}

#[iris::test(ranks = [1, 3], allocators = all, heap_size = "1M")]
fn a_full_heap_says_what_is_free_and_the_world_goes_on(ctx: &Context) -> Result<()> {
    let held = ctx.empty::<u8>(MIB - 1024)?;
    let error = ctx.zeros::<f32>(1000).unwrap_err();
    assert!(matches!(&error, Error::HeapFull(full) if (full.requested, full.free) == (4000, 1024)));
    assert_mentions(error, &["4000 bytes", "1024 bytes", "IRIS_HEAP_SIZE"]);
    assert_refused(ctx.empty::<u8>(usize::MAX), &["heap is full"]);
    drop(held);
    assert_eq!(ctx.zeros::<f32>(1000)?.to_vec()?, [0.0; 1000]);
    Ok(())
}

#[iris::test(ranks = [2], heap_size = "1M")]
fn a_full_heap_points_at_buffers_that_only_some_ranks_dropped(ctx: &Context) -> Result<()> {
    let _kept = Some(ctx.empty::<u8>(MIB)?).filter(|_| ctx.rank().index() == 1);
    assert_refused(ctx.empty::<u8>(1), &["1048576 more are in buffers that only some ranks have dropped"]);
    Ok(())
}

#[iris::test(ranks = [1, 3], run_as = all, allocators = vmem, heap_size = "64G")]
fn vmem_commits_as_the_heap_fills(ctx: &Context) -> Result<()> {
    let mut buffers = Vec::new();
    for value in 0..6 {
        buffers.push(ctx.full::<u8>(3 * MIB, value)?);
        let usage = ctx.heap_usage();
        assert!(usage.used <= usage.committed && usage.committed <= 3 * usage.used, "{usage:?}");
    }
    for (value, buffer) in (0..).zip(&buffers) {
        assert!(buffer.to_vec()? == vec![value; 3 * MIB]);
    }
    assert_eq!(ctx.heap_usage().capacity, 64 << 30);
    Ok(())
}

#[iris::test(ranks = [1, 3], run_as = all, allocators = vmem, heap_size = "4T")]
fn vmem_refuses_more_than_the_device_has_and_the_world_goes_on(ctx: &Context) -> Result<()> {
    let error = ctx.empty::<u8>(4 << 40).unwrap_err();
    assert!(matches!(error, Error::Device(DeviceError::CannotGrow { .. })), "{error}");
    assert_mentions(error, &["4.0 TiB", "Allocate less"]);
    let later = ctx.full::<u8>(5 * MIB, 7)?;
    assert_eq!((later.heap_offset(), ctx.heap_usage().used), (0, 5 << 20));
    assert!(later.to_vec()? == vec![7; 5 * MIB]);
    Ok(())
}

#[test]
fn a_buffer_outlives_its_context() {
    let buffers = run(2, |ctx| ctx.full(3, ctx.rank().index() as u32)).unwrap();
    assert_eq!(buffers[0].to_vec().unwrap(), [0; 3]);
    assert_eq!(buffers[1].to_vec().unwrap(), [1; 3]);
}

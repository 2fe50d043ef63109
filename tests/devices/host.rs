//! What is particular to the devices that run on the host.

use std::num::NonZeroUsize;

use iris::compiler::Warp;
use iris::kernel::Grid;
use iris::prelude::*;
use iris::{Allocator, DeviceKind, Result, init_with, run_ranks_with};

use crate::kernels::{mark, meet, mock_put};
use crate::support::{Child, assert_fails, assert_logs_the_heap, assert_says, settings};

/// Each grid is launched three times: the first launch uses the pool, and later short ones stay on one thread.
#[test]
fn every_program_runs_once_on_any_number_of_threads() -> Result<()> {
    for device in [DeviceKind::Reference, DeviceKind::Cpu, DeviceKind::Simt(Warp::W32)] {
        for threads in [1, 2, 5] {
            let ctx = init_with(settings(device).with_threads(NonZeroUsize::new(threads)))?;
            for grid in [[2, 1, 1], [7, 3, 5], [1, 1, 9], [5003, 1, 1]] {
                let programs: usize = grid.iter().product();
                let marks = ctx.zeros::<u32>(programs + 1)?;
                (0..3).try_for_each(|_| mark::launch(&ctx, grid, &marks))?;
                let expected: Vec<u32> = (1..=programs as u32).map(|mark| 3 * mark).chain([0]).collect();
                assert_eq!(marks.to_vec()?, expected, "{grid:?} on {threads} threads of {device}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_cooperative_grid_at_the_limit_runs() -> Result<()> {
    let ctx = init_with(settings(DeviceKind::Cpu))?;
    let arrived = ctx.zeros::<u32>(1)?;
    meet::launch(&ctx, Grid::cooperative(1024), &arrived)?;
    assert_eq!(arrived.to_vec()?, [1024]);
    Ok(())
}

#[iris_kernel]
fn double_largest_tile(values: View<f64>) {
    let tile = load(values.tile::<65_536>(0));
    store(values.tile::<65_536>(0), tile + tile);
}

#[test]
fn the_reference_device_needs_no_llvm_and_has_room_for_large_tiles() -> Result<()> {
    let ctx = init_with(settings(DeviceKind::Reference).with_llvm("/nonexistent").with_lld("/nonexistent"))?;
    let values = ctx.ones::<f64>(65_536)?;
    double_largest_tile::launch(&ctx, 1, &values)?;
    ctx.synchronize()?;
    double_largest_tile::launch(ctx.new_stream().as_ref().unwrap(), 1, &values)?;
    ctx.synchronize()?;
    assert!(values.to_vec()?.iter().all(|&value| value == 4.0));
    Ok(())
}

#[test]
fn a_kernel_that_cannot_be_compiled_fails_its_launch_on_any_stream() -> Result<()> {
    let ctx = init_with(settings(DeviceKind::Cpu).with_llvm("/nonexistent"))?;
    let marks = ctx.zeros::<u32>(1)?;
    for stream in [ctx.default_stream().clone(), ctx.new_stream()?] {
        assert_fails(mark::launch(&stream, 1, &marks), &["/nonexistent", "IRIS_LLVM"]);
    }
    ctx.synchronize()
}

#[test]
fn ranks_and_worlds_share_one_compilation() {
    let child =
        Child::new(concat!(module_path!(), "::ranks_and_worlds_share_one_compilation"), DeviceKind::Cpu);
    let log = child.set("IRIS_LOG_LEVEL", "debug").run(|settings| {
        let prepare =
            |ctx: &iris::Context| ctx.default_stream().prepare(mock_put::kernel()?).and(ctx.barrier());
        (0..2).try_for_each(|_| run_ranks_with(settings.clone(), 4, prepare).map(drop))
    });
    let is_compile = |line: &&str| line.contains("[compile] compile(") && line.contains("mock_put");
    assert_eq!(log.lines().filter(is_compile).count(), 1, "{log}");
    assert_says(&log, &["mapped the heap of rank 3"]);
    assert_logs_the_heap(&log, DeviceKind::Cpu, "memfd");
}

#[test]
fn a_heap_cannot_commit_more_than_the_machine_has() -> Result<()> {
    let large = settings(DeviceKind::Cpu).with_heap_size(16 << 40).with_allocator(Allocator::Fixed);
    assert_fails(init_with(large.clone()), &["16.0 TiB", "this machine has", "IRIS_ALLOCATOR=vmem"]);
    assert_fails(init_with(large.clone().with_heap_size(usize::MAX)), &["a heap is at most"]);

    let ctx = init_with(large.with_allocator(Allocator::Vmem))?;
    assert_eq!(ctx.full(3, 5_u8)?.to_vec()?, [5; 3]);
    assert_fails(ctx.empty::<u8>(15 << 40), &["this machine has"]);
    Ok(())
}

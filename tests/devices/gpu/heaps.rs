//! Every way of sharing a heap: each allocator, between threads and between processes, on one GPU and on several.

mod links;

use iris::{Allocator, Context, DeviceKind, Result, init_with, run_ranks_with};

use crate::kernels::{mock_put, mock_wait, prepare_all};
use crate::support::{Child, assert_fails, assert_says};

for_each_vendor!(
    threads_on_one_gpu,
    threads_on_several_gpus,
    threads_without_vmm,
    processes_on_one_gpu,
    processes_on_several_gpus,
    processes_without_vmm,
    a_block_is_not_reused_before_its_kernel_has_run,
    growth_that_no_gpu_has_room_for_is_refused,
);

for_each_vendor!(@module cuda_only_needs_cargo Cuda growth_that_one_gpu_lacks_room_for_ends_the_world);

#[cfg(feature = "hip")]
for_each_vendor!(@module hip_only_needs_cargo Hip
    vmem_stays_on_one_gpu
    one_gpu_needs_no_fine_grained_memory
    several_gpus_need_fine_grained_memory
);

on_a_card!(
    threads_share_each_kind_of_heap,
    processes_share_each_kind_of_heap,
    a_block_is_not_reused_before_its_kernel_has_run
);

/// The allocators whose heaps can be on several GPUs.
fn across_gpus(child: &Child) -> &'static [Allocator] {
    if child.device == DeviceKind::Cuda { Allocator::ALL } else { &[Allocator::Fixed] }
}

/// The buffers span several chunks of a `vmem` heap.
fn pass_around_the_ring(ctx: &Context) -> Result<()> {
    let value = |rank: usize, index: usize| (index * 8 + rank) as u32;
    let (rank, previous) = (ctx.rank().index(), ctx.previous_rank().index());
    let mut kept = Vec::new();
    for len in [5, 1_200_000] {
        let (from, to) = (ctx.from_fn(len, |index| value(rank, index))?, ctx.zeros::<u32>(len)?);
        mock_put::launch(ctx, 1, &from, &to, ctx.next_rank())?;
        ctx.barrier()?;
        assert!(to.to_vec()?.iter().enumerate().all(|(index, &got)| got == value(previous, index)));
        kept.push((from, to));
    }
    ctx.barrier()
}

fn as_threads(child: Child, allocators: &[Allocator]) -> String {
    child.set("VIRTUAL_GPU_TRACE", 1).run(|settings| {
        allocators.iter().try_for_each(|&allocator| {
            run_ranks_with(settings.clone().with_allocator(allocator), 3, pass_around_the_ring).map(drop)
        })
    })
}

fn as_processes(child: Child, allocators: &[Allocator]) -> String {
    child.set("VIRTUAL_GPU_TRACE", 1).processes(3).run(|settings| {
        let world =
            |&allocator| pass_around_the_ring(&init_with(settings.clone().with_allocator(allocator))?);
        allocators.iter().try_for_each(world)
    })
}

fn threads_share_each_kind_of_heap(child: Child) {
    as_threads(child, Allocator::ALL);
}

fn processes_share_each_kind_of_heap(child: Child) {
    as_processes(child, Allocator::ALL);
}

/// The driver checks that no GPU has two addresses for one allocation.
fn threads_on_one_gpu(child: Child) {
    let calls = as_threads(child, Allocator::ALL);
    assert!(!calls.contains("MemImport") && !calls.contains("Ipc"), "threads share memory directly");
    assert_eq!(calls.matches("ModuleLoadData").count(), 2, "ranks and worlds share each variant's module");
}

fn threads_on_several_gpus(child: Child) {
    let allocators = across_gpus(&child);
    assert_eq!(as_threads(child.set("VIRTUAL_GPU_GPUS", 2), allocators).matches("ModuleLoadData").count(), 4);
}

fn threads_without_vmm(child: Child) {
    let calls = as_threads(child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_VMM", 0), &[Allocator::Fixed]);
    assert_says(&calls, &["EnablePeerAccess"]);
}

fn processes_on_one_gpu(child: Child) {
    assert_says(&as_processes(child, Allocator::ALL), &["MemImportFromShareableHandle"]);
}

fn processes_on_several_gpus(child: Child) {
    let allocators = across_gpus(&child);
    assert_says(&as_processes(child.set("VIRTUAL_GPU_GPUS", 3), allocators), &["DeviceCanAccessPeer"]);
}

/// The virtual GPU checks that no rank frees its heap while another process has it open.
fn processes_without_vmm(child: Child) {
    let calls =
        as_processes(child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_VMM", 0), &[Allocator::Fixed; 2]);
    assert_eq!(calls.matches("IpcOpenMemHandle").count(), 2 * 3 * 2);
    assert_eq!(calls.matches("IpcCloseMemHandle").count(), 2 * 3 * 2);
}

fn a_block_is_not_reused_before_its_kernel_has_run(child: Child) {
    child.run(|settings| {
        let ctx = init_with(settings)?;
        let (flag, from, to) = (ctx.zeros::<u32>(1)?, ctx.from_slice(&[7_u32; 4])?, ctx.zeros::<u32>(4)?);
        let (stream, offset) = (ctx.new_stream()?, from.heap_offset());
        prepare_all(&ctx)?;
        mock_wait::launch(&stream, 1, &flag)?;
        mock_put::launch(&stream, 1, &from, &to, ctx.rank())?;
        drop(from);
        let other = ctx.from_slice(&[9_u32; 4])?;
        assert_ne!(other.heap_offset(), offset);

        flag.copy_from_slice(&[1])?;
        stream.synchronize()?;
        assert_eq!(to.to_vec()?, [7; 4]);
        assert_eq!(ctx.empty::<u32>(4)?.heap_offset(), offset);
        Ok(())
    });
}

/// Runs `body` with `vmem` heaps, on two GPUs if the vendor allows that.
fn with_vmem(child: Child, body: fn(&Context) -> Result<()>) {
    let gpus = if across_gpus(&child).contains(&Allocator::Vmem) { 2 } else { 1 };
    child.set("VIRTUAL_GPU_GPUS", gpus).run(|settings| {
        run_ranks_with(settings.with_allocator(Allocator::Vmem).with_heap_size(8 << 30), 2, body).map(drop)
    });
}

fn growth_that_no_gpu_has_room_for_is_refused(child: Child) {
    with_vmem(child, |ctx| {
        assert_fails(ctx.empty::<u8>(2 << 30), &["cannot grow to 2.0 GiB", "OUT_OF_MEMORY"]);
        pass_around_the_ring(ctx)
    });
}

fn growth_that_one_gpu_lacks_room_for_ends_the_world(child: Child) {
    with_vmem(child, |ctx| {
        assert_fails(ctx.empty::<u8>(600 << 20), &["cannot grow to 600.0 MiB"]);
        assert_fails(ctx.barrier(), &["cannot grow to 600.0 MiB"]);
        Ok(())
    });
}

#[cfg(feature = "hip")]
fn vmem_stays_on_one_gpu(child: Child) {
    child.set("VIRTUAL_GPU_GPUS", 2).run(|settings| {
        let outcome = run_ranks_with(settings.with_allocator(Allocator::Vmem), 2, |_| Ok(()));
        assert_fails(outcome, &["may not be coherent between GPUs", "IRIS_ALLOCATOR=fixed"]);
        Ok(())
    });
}

#[cfg(feature = "hip")]
fn one_gpu_needs_no_fine_grained_memory(child: Child) {
    let calls = as_processes(child.set("VIRTUAL_GPU_FINE_GRAINED", 0), &[Allocator::Fixed]);
    assert!(!calls.contains("hipExtMallocWithFlags"), "before ROCm 6.3 it would fail");
}

#[cfg(feature = "hip")]
fn several_gpus_need_fine_grained_memory(child: Child) {
    child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_FINE_GRAINED", 0).processes(2).run(|settings| {
        assert_fails(
            init_with(settings),
            &["fine-grained memory is unavailable", "HSA_FORCE_FINE_GRAIN_PCIE=1"],
        );
        Ok(())
    });
}

//! Opening a GPU, and the errors when that fails.

use std::path::Path;

use iris::device::probe;
use iris::{Allocator, DeviceKind, init_with, run_ranks_with};

use crate::support::{Child, assert_fails, assert_logs_the_heap, assert_says};

for_each_vendor!(
    a_gpu_is_the_default,
    ranks_take_gpus_in_turn,
    a_driver_with_no_gpu_is_an_error,
    an_old_driver_is_no_reason_to_use_the_cpu,
    a_broken_driver_is_no_reason_to_use_the_cpu,
    an_unusable_gpu_that_is_hidden_leaves_the_cpu,
    an_old_card_is_refused,
    gpus_that_are_not_peers_are_refused,
    vmem_names_what_it_lacks,
    a_heap_that_does_not_fit_names_the_remedy,
    a_driver_error_is_logged_and_returned,
    probes_say_supported_after_success,
    a_probe_that_fails_gives_the_cause,
);

for_each_vendor!(@module cuda_only_needs_cargo Cuda an_old_driver_is_refused);

#[cfg(feature = "hip")]
for_each_vendor!(@module hip_only_needs_cargo Hip
    vmem_needs_uncached_memory
    the_probe_finds_no_fine_grained_memory
    a_gpu_that_works_comes_before_one_that_does_not
);

fn a_gpu_is_the_default(child: Child) {
    child.run(|settings| {
        // The virtual GPU is both vendors' driver, and CUDA is asked first.
        assert_eq!(init_with(settings.with_device(None))?.device(), DeviceKind::Cuda);
        Ok(())
    });
}

fn ranks_take_gpus_in_turn(child: Child) {
    let device = child.device;
    let child = child.set("VIRTUAL_GPU_GPUS", 2).set("IRIS_LOG_LEVEL", "debug");
    let log = child.run(|settings| run_ranks_with(settings, 3, |ctx| ctx.barrier()).map(drop));
    for (rank, gpu) in [(0, 0), (1, 1), (2, 0)] {
        assert_says(&log, &[&format!("[{rank}/3] [device] opened {device}:{gpu} (Virtual GPU)")]);
    }
    assert_says(&log, &[&format!("[1/3] [device] peer access to {device}:0 is supported")]);
    assert_says(&log, &["[2/3] [device] virtual memory management is supported"]);
    assert_logs_the_heap(&log, device, "0x");
}

fn a_driver_with_no_gpu_is_an_error(child: Child) {
    let call = child.call("cuInit failed", "hipGetDeviceCount failed");
    // A real GPU in this machine would count as a GPU that the driver fails to see.
    let has_card = ["/dev/nvidiactl", "/dev/kfd"].iter().any(|file| Path::new(file).exists());
    let child = if has_card { hiding_gpus(child) } else { child };
    child.set("VIRTUAL_GPU_GPUS", 0).run(|settings| {
        assert_fails(init_with(settings), &[call, "NO_DEVICE", "_VISIBLE_DEVICES", "IRIS_DEVICE=cpu"]);
        assert_eq!(DeviceKind::detect(), DeviceKind::Cpu);
        Ok(())
    });
}

fn an_old_driver_is_refused(child: Child) {
    child.set("VIRTUAL_GPU_VERSION", 11_080).run(|settings| {
        assert_fails(init_with(settings), &["CUDA 11.8", "CUDA 12.0 or later"]);
        Ok(())
    });
}

fn hiding_gpus(child: Child) -> Child {
    child.set("CUDA_VISIBLE_DEVICES", "").set("HIP_VISIBLE_DEVICES", -1)
}

/// Makes both vendors' drivers too old, and hides the other vendor's GPUs.
fn with_old_drivers(child: Child) -> Child {
    let shown = child.call("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES");
    hiding_gpus(child).set(shown, 0).set("VIRTUAL_GPU_VERSION", 11_080)
}

fn assert_needs_cpu_by_name(child: Child, parts: &[&str]) {
    child.run(|settings| {
        assert_fails(init_with(settings.clone().with_device(None)), &[parts, &["IRIS_DEVICE=cpu"]].concat());
        init_with(settings.with_device(DeviceKind::Cpu)).map(drop)
    });
}

fn an_old_driver_is_no_reason_to_use_the_cpu(child: Child) {
    let remedy = child.call("CUDA 12.0 or later", "ROCm 6 or later");
    assert_needs_cpu_by_name(with_old_drivers(child), &[remedy]);
}

fn a_broken_driver_is_no_reason_to_use_the_cpu(child: Child) {
    let (call, remedy) = (child.call("cuInit", "hipGetDeviceCount"), child.call("nvidia-smi", "rocminfo"));
    assert_needs_cpu_by_name(with_old_drivers(child).set("VIRTUAL_GPU_FAIL", call), &[call, remedy]);
}

fn an_unusable_gpu_that_is_hidden_leaves_the_cpu(child: Child) {
    hiding_gpus(with_old_drivers(child)).run(|settings| {
        assert_eq!(init_with(settings.with_device(None))?.device(), DeviceKind::Cpu);
        Ok(())
    });
}

fn an_old_card_is_refused(child: Child) {
    let parts = [child.call("sm_75", "gfx75"), child.call("sm_80 or later", "gfx942")];
    child.set("VIRTUAL_GPU_CAPABILITY", 75).run(|settings| {
        assert_fails(init_with(settings), &parts);
        Ok(())
    });
}

fn gpus_that_are_not_peers_are_refused(child: Child) {
    child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_PEER", 0).run(|settings| {
        let outcome = run_ranks_with(settings, 2, |_| Ok(()));
        assert_fails(outcome, &["cannot reach the heap of rank", "peer access to", "CUDA_VISIBLE_DEVICES"]);
        Ok(())
    });
}

fn vmem_names_what_it_lacks(child: Child) {
    child.set("VIRTUAL_GPU_VMM", 0).run(|settings| {
        let outcome = init_with(settings.with_allocator(Allocator::Vmem));
        assert_fails(outcome, &["virtual memory management", " is 0", "IRIS_ALLOCATOR=fixed"]);
        Ok(())
    });
}

#[cfg(feature = "hip")]
fn vmem_needs_uncached_memory(child: Child) {
    child.set("VIRTUAL_GPU_VERSION", 60_443_482).run(|settings| {
        init_with(settings.clone())?;
        let outcome = init_with(settings.with_allocator(Allocator::Vmem));
        assert_fails(outcome, &["needs ROCm 7.1", "this is ROCm 6.4", "IRIS_ALLOCATOR=fixed"]);
        Ok(())
    });
}

#[cfg(feature = "hip")]
fn the_probe_finds_no_fine_grained_memory(child: Child) {
    child.set("VIRTUAL_GPU_FINE_GRAINED", 0).run(|_| {
        assert_says(&probes(DeviceKind::Hip)?.join("\n"), &["fine-grained memory is unavailable"]);
        Ok(())
    });
}

#[cfg(feature = "hip")]
fn a_gpu_that_works_comes_before_one_that_does_not(child: Child) {
    child.set("VIRTUAL_GPU_FAIL", "cuInit").run(|settings| {
        assert_eq!(init_with(settings.with_device(None))?.device(), DeviceKind::Hip);
        Ok(())
    });
}

/// If the program were linked to the library, it could not start on a machine that lacks it.
#[cfg(feature = "hip")]
#[test]
fn libamdhip64_is_opened_from_rocm_path_at_run_time_needs_cargo() {
    let rocm = tempfile::tempdir().unwrap();
    let library = rocm.path().join("lib/libamdhip64.so.7");
    std::fs::create_dir(library.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(crate::support::DRIVER.join("libamdhip64.so"), library).unwrap();
    let test = concat!(module_path!(), "::libamdhip64_is_opened_from_rocm_path_at_run_time_needs_cargo");
    Child::new(test, DeviceKind::Hip).set("ROCM_PATH", rocm.path().display()).run(|_| {
        let mapped = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!mapped.contains("libamdhip64"), "{mapped}");
        assert_eq!(probe(DeviceKind::Hip)?[0].name, "hip:0 (Virtual GPU)");
        Ok(())
    });
}

fn a_heap_that_does_not_fit_names_the_remedy(child: Child) {
    child.run(|settings| {
        let large = settings.with_heap_size(8 << 30);
        assert_fails(init_with(large.clone()), &["8.0 GiB", "OUT_OF_MEMORY", "IRIS_HEAP_SIZE"]);
        init_with(large.with_allocator(Allocator::Vmem)).map(drop)
    });
}

/// The virtual GPU also checks that what was made before the failure is freed.
fn a_driver_error_is_logged_and_returned(child: Child) {
    let call = child.call("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync");
    let message = format!("{call} failed: the virtual GPU refuses the call (UNKNOWN)");
    let log = child.set("VIRTUAL_GPU_FAIL", call).run(|settings| {
        assert_fails(init_with(settings), &[&message]);
        Ok(())
    });
    assert_says(&log, &[&format!("ERROR [Iris] [0/1] [device] {message}")]);
}

fn probes(device: DeviceKind) -> iris::Result<Vec<String>> {
    Ok(probe(device)?.iter().flat_map(|report| &report.probes).map(ToString::to_string).collect())
}

fn probes_say_supported_after_success(child: Child) {
    let device = child.device;
    let log = child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_TRACE", 1).run(|_| {
        let lines = probes(device)?;
        assert!(lines.iter().all(|line| line.ends_with(" is supported")), "{lines:?}");
        assert_says(&lines.join("\n"), &["virtual memory", &format!("peer access to {device}:1")]);
        Ok(())
    });
    assert_eq!(log.matches("MemSetAccess").count(), 2, "{log}");
}

fn a_probe_that_fails_gives_the_cause(child: Child) {
    let (device, call) = (child.device, child.call("cuMemSetAccess", "hipMemSetAccess"));
    let log = child.set("VIRTUAL_GPU_FAIL", call).run(|settings| {
        let line = format!("virtual memory management is unavailable: {call} failed");
        assert_says(&probes(device)?.join("\n"), &[&line]);
        // A fixed heap does without it.
        init_with(settings).map(drop)
    });
    assert!(!log.contains("ERROR"), "{log}");
}

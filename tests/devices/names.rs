//! Naming a device, and asking for one that is not there.

use iris::compiler::{Gpu, Sm, Warp};
use iris::device::probe;
use iris::{Allocator, DeviceKind};

use crate::support::{Child, assert_fails};

#[test]
fn names_parse_as_people_type_them() {
    for kind in DeviceKind::ALL.iter().copied().chain(Gpu::all().map(DeviceKind::SimtAs)) {
        assert_eq!(kind.to_string().parse::<DeviceKind>().unwrap(), kind);
    }
    assert_eq!(" CUDA ".parse::<DeviceKind>().unwrap(), DeviceKind::Cuda);
    assert_eq!("simt".parse::<DeviceKind>().unwrap(), DeviceKind::Simt(Warp::W32));
    assert_eq!("simt_sm_90".parse::<DeviceKind>().unwrap(), DeviceKind::SimtAs(Gpu::Nvidia(Sm::Sm90)));
    assert_eq!("VMem".parse::<Allocator>().unwrap(), Allocator::Vmem);
}

#[test]
fn a_wrong_name_lists_the_good_ones() {
    assert_fails("gpu".parse::<DeviceKind>(), &["\"gpu\"", "reference, cpu, simt32, simt64, cuda, hip"]);
    assert_fails("".parse::<Allocator>(), &["fixed, vmem"]);
}

/// Whatever drivers this machine has, they see no GPU.
fn without_gpus(test: &'static str, device: DeviceKind) -> Child {
    Child::new(test, device).set("CUDA_VISIBLE_DEVICES", -1).set("HIP_VISIBLE_DEVICES", -1)
}

#[test]
fn an_absent_cuda_device_is_an_error() {
    let test = concat!(module_path!(), "::an_absent_cuda_device_is_an_error");
    without_gpus(test, DeviceKind::Cuda).run(|settings| {
        let parts = ["cannot use the cuda device", "IRIS_DEVICE=cpu"];
        assert_fails(iris::run_ranks_with(settings, 2, |_| Ok(())), &parts);
        assert_fails(probe(DeviceKind::Cuda), &parts);
        Ok(())
    });
}

#[test]
fn an_absent_hip_device_is_an_error() {
    let test = concat!(module_path!(), "::an_absent_hip_device_is_an_error");
    without_gpus(test, DeviceKind::Hip).run(|settings| {
        let cause = if cfg!(feature = "hip") { "hipErrorNoDevice" } else { "--features hip" };
        let parts = ["cannot use the hip device", cause, "IRIS_DEVICE=cpu"];
        assert_fails(iris::init_with(settings), &parts);
        assert_fails(probe(DeviceKind::Hip), &parts);
        Ok(())
    });
}

#[test]
fn with_no_gpu_the_default_is_cpu() {
    let test = concat!(module_path!(), "::with_no_gpu_the_default_is_cpu");
    without_gpus(test, DeviceKind::Cpu).run(|settings| {
        assert_eq!(iris::init_with(settings.with_device(None))?.device(), DeviceKind::Cpu);
        Ok(())
    });
}

#[test]
fn the_host_reports_its_shared_memory() {
    let [report] = &probe(DeviceKind::Cpu).unwrap()[..] else { panic!("there is one host") };
    assert_eq!(report.probes[0].to_string(), "shared memory is supported");
}

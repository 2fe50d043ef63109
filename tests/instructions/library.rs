//! Every library kernel passes the vendors' assemblers and linkers, with no spills.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, panic, thread};

use iris::compiler::{Sm, Target, Warp};
use iris::kernel::Kernel;
use iris::kernels::catalog::{NamedKernel, Variant, for_factors, for_numbers};
use iris::prelude::*;
use iris::{DeviceKind, Result, Settings};
use iris_ir::ir;
use itertools::Itertools;

use crate::assembly::{Listing, NVIDIA, Stack, amd, assemble, gpus};
use crate::assembly::{check_code_object, check_code_objects, check_with_ptxas};
use crate::signals;

/// The kernels that the library launches on every GPU.
fn usual() -> Variant {
    Variant::usual(Target::Nvidia(Sm::Sm86))
}

/// Each kernel once, though several operations may share it.
fn instantiate(entries: &[Vec<NamedKernel>], variants: &[Variant]) -> Result<Vec<&'static Kernel>> {
    let mut kernels: Vec<&Kernel> = Vec::new();
    for (_, instantiate) in entries.concat() {
        for &variant in variants {
            let kernel = instantiate(variant)?;
            if !kernels.iter().any(|known| std::ptr::eq(*known, kernel)) {
                kernels.push(kernel);
            }
        }
    }
    Ok(kernels)
}

/// Every kernel, for one type.
fn one_of_each() -> Result<Vec<&'static Kernel>> {
    instantiate(
        &[for_numbers::<bf16>(), for_factors::<bf16, bf16>()],
        &[Variant { has_bias: true, ..usual() }],
    )
}

/// Every kernel, for `f32`.
fn wide_ones() -> Result<Vec<&'static Kernel>> {
    instantiate(&[for_numbers::<f32>(), for_factors::<f32, f32>()], &[Variant { has_bias: true, ..usual() }])
}

/// The IR to compile, and its target.
type Case = (&'static ir::Kernel, Target);

/// Every kernel on each of `targets`, in the general variant for `bf16`. The other variants and `f32` each take one
/// target in turn.
fn usual_cases(targets: &[Target]) -> Result<Vec<Case>> {
    let (narrow, wide) = (one_of_each()?, wide_ones()?);
    let general = on_each(narrow.clone(), targets.to_vec()).map(|(kernel, target)| (kernel.ir(), target));
    let fast = narrow.into_iter().filter(|kernel| kernel.fast_ir() != kernel.ir()).map(Kernel::fast_ir);
    let others = fast.chain(wide.into_iter().map(Kernel::ir)).zip(targets.iter().copied().cycle());
    Ok(general.chain(others).collect())
}

/// Checks them all, on all cores, before it fails, and names those that did.
fn check_all(cases: Vec<Case>) {
    let check = |ir, target| match target {
        Target::Amd(_) => check_code_object(ir, target, Stack::Forbidden),
        _ => assemble(&crate::common::compiler().compile(ir, target).unwrap().code, target, Stack::Forbidden),
    };
    let next = AtomicUsize::new(0);
    let work = || {
        let own = std::iter::from_fn(|| cases.get(next.fetch_add(1, Relaxed)));
        let failed = own.filter(|&&(ir, target)| panic::catch_unwind(|| check(ir, target)).is_err());
        Vec::from_iter(failed.map(|(ir, target)| format!("{target}: {}", ir.title())))
    };
    let failed: Vec<_> = thread::scope(|scope| {
        let cores = thread::available_parallelism().unwrap().get();
        let workers = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}

fn on_each(
    kernels: Vec<&'static Kernel>,
    targets: impl IntoIterator<Item = Target> + Clone,
) -> impl Iterator<Item = (&'static Kernel, Target)> {
    kernels
        .into_iter()
        .flat_map(move |kernel| targets.clone().into_iter().map(move |target| (kernel, target)))
}

/// The names of the `#[iris_kernel]` functions under `path`.
fn declared(path: &Path) -> BTreeSet<String> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| declared(&entry.unwrap().path())).collect();
    }
    let name = |item: &str| item.split_once("fn ").unwrap().1.split(['<', '(']).next().unwrap().to_owned();
    fs::read_to_string(path).unwrap().split("\n#[iris_kernel").skip(1).map(name).collect()
}

#[test]
fn the_catalog_has_every_kernel_in_cargos_sources() -> Result<()> {
    let listed: BTreeSet<_> = one_of_each()?.iter().map(|kernel| kernel.ir().name.clone()).collect();
    assert_eq!(listed, declared(&Path::new(env!("CARGO_MANIFEST_DIR")).join("iris-kernels/src")));
    Ok(())
}

#[test]
fn transfers_move_sixteen_bytes_at_a_time() -> Result<()> {
    let mut entries =
        [for_numbers::<i8>(), for_numbers::<bf16>(), for_numbers::<f32>(), for_numbers::<u64>()];
    entries.iter_mut().for_each(|entries| entries.retain(|(name, _)| ["put", "get", "copy"].contains(name)));
    for (kernel, target) in on_each(instantiate(&entries, &[usual()])?, Vec::from_iter(gpus())) {
        let listing = Listing::new(kernel.ir(), target);
        assert!(listing.has_wide_copy("", ""), "{kernel:?} on {target}:\n{listing}");
    }
    Ok(())
}

#[test]
fn each_links_for_one_of_amds_targets() -> Result<()> {
    check_all(one_of_each()?.into_iter().map(Kernel::fast_ir).zip(amd().cycle()).collect());
    Ok(())
}

#[test]
#[ignore = "needs a few minutes"]
fn each_links_for_all_of_amds_targets() -> Result<()> {
    check_all(usual_cases(&Vec::from_iter(amd()))?);
    Ok(())
}

#[test]
#[ignore = "needs ptxas"]
fn each_assembles_for_nvidia() -> Result<()> {
    check_all(usual_cases(&NVIDIA)?);
    Ok(())
}

#[test]
#[ignore = "needs ptxas"]
fn the_wide_matmul_assembles() -> Result<()> {
    let mut entries = for_factors::<bf16, bf16>();
    entries.retain(|&(name, _)| name == "matmul");
    let kernel = instantiate(&[entries], &[Variant { has_bias: true, ..Variant::usual(NVIDIA[0]) }])?[0];
    assert!(kernel.ir().title().contains("256"), "{kernel:?}");
    let targets = [Sm::Sm80, Sm::Sm90, Sm::Sm100].map(Target::Nvidia);
    check_all(itertools::iproduct!([kernel.ir(), kernel.fast_ir()], targets).collect());
    Ok(())
}

#[test]
#[ignore = "needs ptxas and half an hour; run on request"]
fn the_other_variants_stay_in_registers() -> Result<()> {
    let entries =
        [for_numbers::<i8>(), for_numbers::<f16>(), for_numbers::<f64>(), for_factors::<f16, f32>()];
    let variants = [usual(), Variant { op: ReduceOp::Max, is_pair: true, is_small: true, ..usual() }];
    let kernels = [instantiate(&entries, &variants)?, one_of_each()?, wide_ones()?].concat();
    let cases = on_each(kernels, Vec::from_iter(gpus()));
    check_all(
        cases
            .flat_map(|(kernel, target)| [(kernel.ir(), target), (kernel.fast_ir(), target)])
            .dedup()
            .collect(),
    );
    Ok(())
}

#[iris_kernel]
fn meet(barrier: Barrier) {
    barrier.wait();
}

/// The kernels that use the language's own signals and waits.
fn signalling() -> Result<[&'static Kernel; 3]> {
    Ok([signals::send::kernel()?, signals::receive::kernel()?, meet::kernel()?])
}

#[test]
fn signals_and_barriers_link_for_amd() -> Result<()> {
    signalling()?.iter().for_each(|kernel| check_code_objects(kernel.ir(), Stack::Forbidden));
    Ok(())
}

#[test]
#[ignore = "needs ptxas"]
fn signals_and_barriers_assemble_for_nvidia() -> Result<()> {
    signalling()?.iter().for_each(|kernel| check_with_ptxas(kernel.ir(), Stack::Forbidden));
    Ok(())
}

/// The assembly of the runtime's own kernels, which have no public name, from the artifacts of a run.
fn runtime_kernels(targets: &[Target], file: &str) -> Result<Vec<(Target, String)>> {
    let folder = tempfile::tempdir().unwrap();
    let mut settings = Settings::from_env()?;
    settings.device = Some(DeviceKind::Simt(Warp::W32));
    settings.heap_size = 64 << 20;
    settings.kernel_artifacts_dir = Some(folder.path().into());
    settings.dump_targets = targets.into();
    iris::run_ranks_with(settings, 2, |ctx| {
        let _ = (ctx.full(1 << 20, 3_u8)?, ctx.arange::<bf16>(1 << 20)?, ctx.arange::<f64>(1 << 17)?);
        ctx.default_stream().barrier()?;
        ctx.synchronize()
    })?;
    let kernels = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let kernels: Vec<_> = kernels.filter(|kernel| kernel.join("simt32").exists()).collect();
    assert_eq!(kernels.len(), 4, "{kernels:?}");
    let read = |kernel: &std::path::PathBuf, target: Target| {
        fs::read_to_string(kernel.join(target.name()).join(file))
    };
    Ok(kernels
        .iter()
        .flat_map(|kernel| targets.iter().map(|&target| (target, read(kernel, target).unwrap())))
        .collect())
}

#[test]
fn fills_and_the_barrier_stay_in_registers_on_amd() -> Result<()> {
    for (target, text) in runtime_kernels(&amd().collect::<Vec<_>>(), "asm.s")? {
        assert!(text.contains(".private_segment_fixed_size: 0\n"), "{target}:\n{text}");
    }
    Ok(())
}

#[test]
#[ignore = "needs ptxas"]
fn fills_and_the_barrier_assemble_for_nvidia() -> Result<()> {
    for (target, ptx) in runtime_kernels(&NVIDIA, "asm.ptx")? {
        assemble(ptx.as_bytes(), target, Stack::Forbidden);
    }
    Ok(())
}

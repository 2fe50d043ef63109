//! Loading code from memory.

use std::fs;

use iris_compiler::host::Module;
use iris_compiler::ir::Kernel;
use iris_compiler::{Compiled, CpuLevel, Sm, Target};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{Runner, at, kernel};

fn storing(number: u64) -> Kernel {
    kernel(|k, [out], []| {
        let number = k.number(number);
        k.store(out, None, number);
    })
}

#[test]
fn kernels_of_one_name_stay_apart_as_others_come_and_go() {
    let mut kept = Vec::new();
    for number in 0..6 {
        kept.push((number, Runner::new(&storing(number), CpuLevel::Host)));
        if number % 2 == 1 {
            kept.remove(0);
        }
        for (number, runner) in &kept {
            let mut out = [u64::MAX];
            runner.run(&[at(&mut out)]);
            assert_eq!(out, [*number]);
        }
    }
}

/// The later kernels are all loaded through the same descriptor number.
#[test]
fn more_modules_than_descriptors_stay_apart() {
    let limit = getrlimit(Resource::Nofile);
    let descriptors = limit.current.unwrap_or(u64::MAX).min(512);
    setrlimit(Resource::Nofile, Rlimit { current: Some(descriptors), ..limit }).unwrap();
    let compiled =
        [0, 1].map(|number| crate::common::compiler().compile(&storing(number), Target::HOST).unwrap());
    let runners: Vec<_> =
        (0..=descriptors).map(|index| Runner::load(&compiled[index as usize % 2])).collect();
    for (index, runner) in (0..).zip(&runners) {
        let mut out = [u64::MAX];
        runner.run(&[at(&mut out)]);
        assert_eq!(out, [index % 2]);
    }
}

#[test]
fn a_module_for_profilers_is_mapped_from_a_file_that_stays() {
    let (root, compiled) =
        (tempfile::tempdir().unwrap(), crate::common::compiler().compile(&storing(1), Target::HOST).unwrap());
    let folder = root.path().join("not yet made");
    // SAFETY: the compiler made it.
    let modules = [(); 2].map(|()| unsafe { Module::load_through(&compiled, &folder) }.unwrap());
    let files: Vec<_> =
        fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path().canonicalize().unwrap()).collect();
    let [file] = &files[..] else { panic!("{files:?}") };
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.lines().any(|line| line.ends_with(file.to_str().unwrap())), "{maps}");
    drop(modules);
    assert_eq!(fs::read(file).unwrap(), compiled.code);

    // SAFETY: the compiler made it.
    let message = unsafe { Module::load_through(&compiled, file) }.unwrap_err().to_string();
    assert!(message.contains("cannot write it to") && message.contains("not yet made"), "{message}");
}

#[test]
fn any_kernel_name_will_do() {
    for name in ["memcpy", "größe", "a b\"\n", ""] {
        let mut out = [0u64];
        Runner::new(&Kernel { name: name.into(), ..storing(3) }, CpuLevel::Host).run(&[at(&mut out)]);
        assert_eq!(out, [3]);
    }
}

#[test]
fn what_cannot_be_loaded_is_an_error() {
    let good = crate::common::compiler().compile(&storing(1), Target::HOST).unwrap();
    let cases = [
        (Compiled { target: Target::Nvidia(Sm::Sm90), ..good.clone() }, "cannot run code for sm_90"),
        (Compiled { code: vec![0; 4096], ..good.clone() }, "ELF"),
        (Compiled { entry: "absent".into(), ..good }, "absent"),
    ];
    for (compiled, cause) in cases {
        // SAFETY: each is refused before any of it runs.
        let message = unsafe { Module::load(&compiled) }.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

//! Random kernels must do the same in plain Rust, after the passes, and compiled for each target that runs here.
//! That includes PTX, on the virtual GPU.
//!
//! `PROPERTY_CASES` sets how many kernels each test tries, and `PROPERTY_SEED` the first one's seed:
//!
//! ```sh
//! PROPERTY_CASES=1000 PROPERTY_SEED=5000 cargo test -p iris-rma-compiler --test property -- --nocapture
//! ```
//!
//! A kernel that fails is shrunk and printed. One that never finishes ends the process, naming its seed.

// The casts are in macros that cover every pair of types, like and unlike.
#![allow(clippy::unnecessary_cast)]

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/rounding.rs"]
mod rounding;

mod case;
mod device;
mod generate;
mod interpret;
mod random;
mod shrink;
mod watchdog;

use std::process::Command;

// So that `common` also compiles in the root package's tests.
use ::iris_compiler;
use case::Case;
use interpret::{Expected, Quirks};
use iris_compiler::passes::{self, Model, Optimize};
use iris_compiler::{Compiler, Sm, Target};

#[test]
fn passes_for_loops() {
    check_passes(Model::Loops, 0);
}

#[test]
fn passes_for_threads() {
    check_passes(Model::Threads, 1_000_000);
}

#[test]
fn cpu_host() {
    check_target("host", 2_000_000);
}

#[test]
fn cpu_v2() {
    check_target("x86-64-v2", 3_000_000);
}

#[test]
fn cpu_v3() {
    check_target("x86-64-v3", 4_000_000);
}

#[test]
fn simt_32() {
    check_target("simt32", 5_000_000);
}

#[test]
fn simt_64() {
    check_target("simt64", 6_000_000);
}

#[test]
fn virtual_sm_80() {
    check_on_virtual_gpu(Sm::Sm80, 7_000_000);
}

#[test]
fn virtual_sm_90() {
    check_on_virtual_gpu(Sm::Sm90, 7_500_000);
}

#[test]
fn gfx90a_compiles() {
    check_compiles("gfx90a", 8_000_000);
}

#[test]
fn gfx942_compiles() {
    check_compiles("gfx942", 8_200_000);
}

#[test]
fn gfx950_compiles() {
    check_compiles("gfx950", 8_400_000);
}

#[test]
fn gfx1100_compiles() {
    check_compiles("gfx1100", 8_600_000);
}

#[test]
fn gfx1201_compiles() {
    check_compiles("gfx1201", 9_000_000);
}

/// With vectors of one lane, LLVM never finishes these.
#[test]
fn casts_of_one_lane_compile_for_amd() {
    for seed in [900_102, 900_155, 900_221] {
        let case = generate::generate_from(seed, generate::Mix::Tiles);
        for (target, optimize) in [("gfx90a", Optimize::On), ("gfx1201", Optimize::Off)] {
            watchdog::guard(&format!("{target}, seed {seed}"), || compile(&case, target, optimize)).unwrap();
        }
    }
}

#[test]
#[ignore = "needs ptxas"]
fn ptx_assembles() {
    check("ptxas", 10_000_000, 6, Target::Nvidia(Sm::Sm90), |case, _, optimize| {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("random.ptx"), compile(case, "sm_90", optimize)?).unwrap();
        let ptxas = Command::new("ptxas")
            .args(["-arch=sm_90", "random.ptx"])
            .current_dir(&folder)
            .output()
            .expect("ptxas is on PATH");
        if ptxas.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&ptxas.stderr).into()) }
    });
}

/// Nothing here can run this code, but LLVM must be able to make it.
fn check_compiles(target: &str, first_seed: u64) {
    check(target, first_seed, 4, target.parse().unwrap(), |case, _, optimize| {
        compile(case, target, optimize).map(drop)
    });
}

fn compile(case: &Case, target: &str, optimize: Optimize) -> Result<Vec<u8>, String> {
    let compiled =
        Compiler { optimize, ..crate::common::compiler() }.compile(&case.kernel, target.parse().unwrap());
    compiled.map(|compiled| compiled.code).map_err(|error| error.to_string())
}

fn check_passes(model: Model, first_seed: u64) {
    check(&format!("{model:?}"), first_seed, 150, Target::HOST, |case, expected, optimize| {
        let kernel =
            passes::run(&case.kernel, model, optimize, &mut |_, _| {}).map_err(|error| error.to_string())?;
        let outcome = interpret::run_lowerable(case, &kernel, model);
        outcome
            .and_then(|outcome| expected.check(&outcome, false))
            .map_err(|error| format!("{error}\n{kernel}"))
    });
}

fn check_target(name: &str, first_seed: u64) {
    let target: Target = name.parse().unwrap();
    check(name, first_seed, 6, target, |case, expected, optimize| {
        expected.check(&device::run(case, target, optimize).map_err(|error| error.to_string())?, true)
    });
}

fn check_on_virtual_gpu(sm: Sm, first_seed: u64) {
    check(sm.name(), first_seed, 12, Target::Nvidia(sm), |case, expected, optimize| {
        let outcome = device::run_on_virtual_gpu(case, sm, optimize).map_err(|error| error.to_string())?;
        expected.check(&outcome, true)
    });
}

/// `run` is given each case with the outcome that `target` should have.
fn check(
    name: &str,
    first_seed: u64,
    cases: u64,
    target: Target,
    run: impl Fn(&Case, &Expected, Optimize) -> Result<(), String>,
) {
    let (first_seed, cases) = (setting("PROPERTY_SEED", first_seed), setting("PROPERTY_CASES", cases));
    let (quirks, mut compared, mut faulting) = (Quirks::of(target), 0, 0);
    for seed in first_seed..first_seed + cases {
        let mut case = generate::generate(seed);
        if target.cpu_level().is_none() {
            // A case's programs write the same places, and a GPU would run them side by side.
            case.grid = [1; 3];
        }
        iris_compiler::ir::verify(&case.kernel).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        let Ok(expected) = interpret::expect(&case, quirks) else { continue };
        // Wrong code can crash the process, and then this line is all that is left.
        println!("{name}: seed {seed}");
        for optimize in [Optimize::On, Optimize::Off] {
            let what = format!("{name}, seed {seed}, passes {optimize:?}");
            if watchdog::guard(&what, || run(&case, &expected, optimize)).is_err() {
                let failure = |case: &Case| run(case, &interpret::expect(case, quirks).ok()?, optimize).err();
                let case = shrink::shrink(case, |case| failure(case).is_some());
                let Case { kernel, args, grid, .. } = &case;
                let failure = failure(&case).unwrap_or("it failed once, but not again".into());
                panic!("{what}, grid {grid:?}, args {args:?}\n{kernel}{failure}");
            }
        }
        compared += 1;
        faulting += u64::from(expected.faults());
    }
    println!(
        "{name}: {compared} of {cases} kernels have a specified outcome and pass; {faulting} of those fault"
    );
    assert!(2 * compared >= cases, "too few kernels have a specified outcome: {compared} of {cases}");
}

fn setting(name: &str, default: u64) -> u64 {
    match std::env::var(name).unwrap_or_default().trim() {
        "" => default,
        text => text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")),
    }
}

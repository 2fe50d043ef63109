//! Random kernels must do the same in plain Rust, after the passes, and compiled for each target that runs here.
//! That includes PTX, on the virtual GPU and on a card.
//!
//! `PROPERTY_CASES` sets how many kernels each test tries, and `PROPERTY_SEED` the first one's seed:
//!
//! ```sh
//! PROPERTY_CASES=1000 PROPERTY_SEED=5000 cargo test -p iris-rma-compiler --test property -- --nocapture
//! ```
//!
//! A kernel that fails is shrunk, and printed in the form that [`regressions`] reads. One that never finishes ends the
//! process, naming its seed.

// The casts are in macros that cover every pair of types, like and unlike.
#![allow(clippy::unnecessary_cast)]

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/rounding.rs"]
mod rounding;

mod card;
mod case;
mod device;
mod generate;
mod interpret;
mod random;
mod regressions;
mod shrink;
mod watchdog;

use std::cell::Cell;
use std::process::Command;

// So that `common` also compiles in the root package's tests.
use ::iris_compiler;
use card::Card;
use case::Case;
use generate::{generate, generate_products};
use interpret::{Expected, Quirks};
use iris_compiler::ir::{Kernel, Op};
use iris_compiler::passes::{self, Model, Optimize, Schedule};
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
    check_target("host", 2_000_000, 6);
}

#[test]
fn cpu_v2() {
    check_target("x86-64-v2", 3_000_000, 6);
}

#[test]
fn cpu_v3() {
    check_target("x86-64-v3", 4_000_000, 6);
}

#[test]
fn simt_32() {
    check_target("simt32", 5_000_000, 6);
}

#[test]
fn simt_64() {
    check_target("simt64", 6_000_000, 6);
}

#[test]
fn virtual_sm_80() {
    check_target("sm_80", 7_000_000, 12);
}

#[test]
fn virtual_sm_90() {
    check_target("sm_90", 7_500_000, 12);
}

#[test]
fn gfx90a_compiles() {
    check_target("gfx90a", 8_000_000, 4);
}

#[test]
fn gfx942_compiles() {
    check_target("gfx942", 8_200_000, 4);
}

#[test]
fn gfx950_compiles() {
    check_target("gfx950", 8_400_000, 4);
}

#[test]
fn gfx1100_compiles() {
    check_target("gfx1100", 8_600_000, 4);
}

#[test]
fn gfx1201_compiles() {
    check_target("gfx1201", 9_000_000, 4);
}

/// Each lead and each form gets a share of the kernels. The text must hold all of a pipeline too.
#[test]
fn pipelined_products() {
    let counts = [(); 3].map(|()| Cell::new(0));
    check("pipelines", generate_products, 12_000_000, 50, Target::HOST, |case, expected, optimize| {
        if optimize == Optimize::Off {
            return Ok(());
        }
        let choice = case.pattern.seed;
        let schedule = Schedule { lead: 1 + (choice % 3) as u32, has_producer: choice % 2 == 0 };
        let kernel = passes::run_pipelined(&case.kernel, optimize, &|_| Some(schedule), &mut |_, _| {})
            .map_err(|error| error.to_string())?;
        let kinds: [fn(&Op) -> bool; 3] = [
            |op| matches!(op, Op::Fetch { is_whole: true, .. }),
            |op| matches!(op, Op::FetchBox { .. }),
            |op| matches!(op, Op::Drain),
        ];
        counts
            .iter()
            .zip(kinds)
            .for_each(|(count, kind)| count.update(|it| it + u32::from(kernel.contains(kind))));
        round_trip(&kernel).and_then(|_| interpret(Model::Threads, case, &kernel, expected))
    });
    let is_default = std::env::var_os("PROPERTY_CASES").is_none();
    assert!(
        !is_default || counts.iter().all(|count| count.get() >= 3),
        "too few pipelines of some kind: {counts:?}"
    );
}

#[test]
fn products_on_cpu() {
    check_products("host", 13_000_000, 3);
}

#[test]
fn products_on_simt() {
    check_products("simt_gfx942", 14_000_000, 2);
    check_products("simt_gfx1100", 14_500_000, 2);
}

#[test]
fn products_on_virtual_sm_80() {
    check_products("sm_80", 15_000_000, 3);
}

#[test]
fn products_on_virtual_sm_90() {
    check_products("sm_90", 16_000_000, 3);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn kernels_on_a_card() {
    check_card(generate, 18_000_000, 50);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn products_on_a_card() {
    check_card(generate_products, 19_000_000, 10);
}

#[test]
fn products_compile_for_amd() {
    check_products("gfx950", 17_000_000, 2);
    check_products("gfx1201", 17_500_000, 2);
}

/// The text must hold all of a kernel: it prints the same after parsing, and runs to the same outcome.
#[test]
fn text_round_trips() {
    check("text", generate, 11_000_000, 60, Target::HOST, |case, expected, optimize| {
        let mut results = vec![round_trip(&case.kernel)];
        let kernel = passes::run(&results[0].clone()?, Model::Threads, optimize, &mut |pass, kernel| {
            results.push(round_trip(kernel).map_err(|error| format!("after {pass}: {error}")));
        });
        kernel.map_err(|error| error.to_string())?;
        let parsed = results.into_iter().collect::<Result<Vec<_>, _>>()?;
        let last = &parsed[parsed.len() - 1];
        let mut outcome = interpret::run_lowerable(case, last, Model::Threads)?;
        if let Some((site, _)) = &mut outcome.fault {
            // The parser numbers the sites of faults anew.
            let describe = |kernel: &Kernel, site: usize| {
                (
                    kernel.faults[site].cause.clone(),
                    kernel.locations[kernel.faults[site].location.index()].clone(),
                )
            };
            let found = describe(last, *site as usize);
            let original = (0..case.kernel.faults.len()).find(|&site| describe(&case.kernel, site) == found);
            *site = original.ok_or(format!("the kernel has no fault {found:?}"))? as u32;
        }
        expected.check(&outcome, false)
    });
}

#[test]
#[ignore = "needs ptxas"]
fn ptx_assembles() {
    check("ptxas", generate, 10_000_000, 6, Target::Nvidia(Sm::Sm90), |case, _, optimize| {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("random.ptx"), compile(case, Target::Nvidia(Sm::Sm90), optimize)?)
            .unwrap();
        let ptxas = Command::new("ptxas")
            .args(["-arch=sm_90", "random.ptx"])
            .current_dir(&folder)
            .output()
            .expect("ptxas is on PATH");
        if ptxas.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&ptxas.stderr).into()) }
    });
}

fn compile(case: &Case, target: Target, optimize: Optimize) -> Result<Vec<u8>, String> {
    let compiled = Compiler { optimize, ..crate::common::compiler() }.compile(&case.kernel, target);
    compiled.map(|compiled| compiled.code).map_err(|error| error.to_string())
}

/// Checks that both text forms of `kernel` print the same after parsing. Returns what the exact form parses to.
fn round_trip(kernel: &Kernel) -> Result<Kernel, String> {
    let reparse = |print: fn(&Kernel) -> String| {
        let text = print(kernel);
        let parsed: Kernel = text.parse().map_err(|error| {
            format!(
                "{error}
{text}"
            )
        })?;
        iris_compiler::ir::verify(&parsed).map_err(|error| {
            format!(
                "{error}
{text}"
            )
        })?;
        if print(&parsed) == text {
            Ok(parsed)
        } else {
            Err(format!(
                "{text}became
{}",
                print(&parsed)
            ))
        }
    };
    reparse(|kernel| format!("{kernel}")).and(reparse(|kernel| format!("{kernel:#}")))
}

fn check_passes(model: Model, first_seed: u64) {
    check(&format!("{model:?}"), generate, first_seed, 150, Target::HOST, |case, expected, optimize| {
        run_passes(model, case, expected, optimize)
    });
}

/// Interprets what the passes make of the case.
fn run_passes(model: Model, case: &Case, expected: &Expected, optimize: Optimize) -> Result<(), String> {
    let kernel =
        passes::run(&case.kernel, model, optimize, &mut |_, _| {}).map_err(|error| error.to_string())?;
    interpret(model, case, &kernel, expected)
}

/// Checks the outcome of `kernel`, which the passes have made of the case.
fn interpret(model: Model, case: &Case, kernel: &Kernel, expected: &Expected) -> Result<(), String> {
    let outcome = interpret::run_lowerable(case, kernel, model);
    outcome.and_then(|outcome| expected.check(&outcome, false)).map_err(|error| {
        format!(
            "{error}
{kernel}"
        )
    })
}

fn check_target(name: &str, first_seed: u64, cases: u64) {
    let target = name.parse().unwrap();
    check(name, generate, first_seed, cases, target, |case, expected, optimize| {
        run_on(target, case, expected, optimize)
    });
}

fn check_products(name: &str, first_seed: u64, cases: u64) {
    let target = name.parse().unwrap();
    check(name, generate_products, first_seed, cases, target, |case, expected, optimize| {
        run_on(target, case, expected, optimize)
    });
}

fn check_card(generate: fn(u64) -> Case, first_seed: u64, cases: u64) {
    let card = Card::open();
    for target in card.targets() {
        check(&target.to_string(), generate, first_seed, cases, target, |case, expected, optimize| {
            expected.check(&card.run(case, target, optimize).map_err(|error| error.to_string())?, true)
        });
    }
}

/// Compiles the case for `target`, and runs it if this machine can.
fn run_on(target: Target, case: &Case, expected: &Expected, optimize: Optimize) -> Result<(), String> {
    let outcome = match target {
        // Nothing here can run AMD code, but LLVM must be able to make it.
        Target::Amd(_) => return compile(case, target, optimize).map(drop),
        Target::Nvidia(sm) => {
            device::run_on_virtual_gpu(case, sm, optimize).map_err(|error| error.to_string())
        }
        _ => device::run(case, target, optimize).map_err(|error| error.to_string()),
    };
    expected.check(&outcome?, true)
}

/// `run` is given each case with the outcome that `target` should have.
fn check(
    name: &str,
    generate: fn(u64) -> Case,
    first_seed: u64,
    cases: u64,
    target: Target,
    run: impl Fn(&Case, &Expected, Optimize) -> Result<(), String>,
) {
    let (first_seed, cases) = (setting("PROPERTY_SEED", first_seed), setting("PROPERTY_CASES", cases));
    let (quirks, mut compared, mut faulting) = (Quirks::of(target), 0, 0);
    for seed in first_seed..first_seed + cases {
        let mut case = generate(seed);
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
                let failure = failure(&case).unwrap_or("it failed once, but not again".into());
                panic!("{what}\n{case}{failure}");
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

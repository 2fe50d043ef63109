//! Runs the kernels in `regressions/`, each of which once found a bug.
//!
//! A file holds a [`Case`] as a failing test prints it, and the targets on which it failed: `optimized:` lists those to
//! try with the passes on, and `unoptimized:` those with the passes off. Every file also runs on the interpreter,
//! before and after the passes.

use std::fs;
use std::path::Path;

use iris_compiler::Target;
use iris_compiler::passes::{Model, Optimize};

use crate::card::Card;
use crate::case::{Case, field};
use crate::interpret::{self, Quirks};
use crate::{run_on, run_passes, watchdog};

#[test]
fn each_file_passes() {
    for_each_file(check);
}

/// Some mistakes are ptxas's own, and only a card shows those.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_file_passes_on_a_card() {
    let card = Card::open();
    for_each_file(|_, text| {
        let (case, [target, _]): (Case, _) = (text.parse()?, card.targets());
        let expected = interpret::expect(&case, Quirks::of(target))?;
        // A file for the CPU may have programs that write the same places.
        let ways = if case.grid == [1; 3] { &[Optimize::On, Optimize::Off][..] } else { &[] };
        ways.iter().try_for_each(|&optimize| {
            expected.check(&card.run(&case, target, optimize).map_err(|error| error.to_string())?, true)
        })
    });
}

fn for_each_file(check: impl Fn(&str, &str) -> Result<(), String>) {
    let folder = Path::new("tests/property/regressions");
    let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty(), "no regression was found");
    for path in paths {
        let name = path.display().to_string();
        check(&name, &fs::read_to_string(&path).unwrap()).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}

fn check(name: &str, text: &str) -> Result<(), String> {
    let case: Case = text.parse()?;
    iris_compiler::ir::verify(&case.kernel).map_err(|error| error.to_string())?;
    let expected = interpret::expect(&case, Quirks::default())?;
    for (key, optimize) in [("optimized", Optimize::On), ("unoptimized", Optimize::Off)] {
        for model in [Model::Loops, Model::Threads] {
            run_passes(model, &case, &expected, optimize)
                .map_err(|error| format!("{model:?}, {key}: {error}"))?;
        }
        for target in field::<Target>(text, key)? {
            let expected = interpret::expect(&case, Quirks::of(target))?;
            watchdog::guard(&format!("{name}, {target}, {key}"), || {
                run_on(target, &case, &expected, optimize)
            })
            .map_err(|error| format!("{target}, {key}: {error}"))?;
        }
    }
    Ok(())
}

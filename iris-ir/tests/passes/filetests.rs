//! Runs the cases in `files/*.ir`. A file holds comments, then any number of cases like this one:
//!
//! ```text
//! === an unused load
//! run: fold prune
//! count: 0 load
//! --- input
//! kernel example(%a: ptr) {  // example.rs:1
//!     %0: u64 = load u64 at %a
//!     return
//! }
//! --- output
//! kernel example(%a: ptr) {  // example.rs:1
//!     return
//! }
//! ```
//!
//! | Directive | Meaning |
//! |---|---|
//! | `run: fold prune` | runs these passes, by the names that dumps use |
//! | `run: all for loops`, `run: all for threads` | runs every pass, for a CPU or for a GPU |
//! | `run: pipeline 2`, `run: pipeline 2 with a producer` | runs the passes up to `pipeline`, with a policy that picks this lead and form |
//! | `run: all with pipelines 2` | runs every pass for a GPU, with such a policy |
//! | `run: required for loops` | runs only the passes that a lowering needs |
//! | `run: verify`, `run: verify lowerable` | only verifies |
//! | `outline: check [load store]` | the output has this [`outline`] |
//! | `count: 2 load` | the output has this text that many times |
//! | `contains: a ... b` | the output has these texts, in this order |
//!
//! The output is the resulting kernel, `unchanged` if that prints as the input, or the first error. Several `run` lines
//! must all give it. The kernel must also survive printing and parsing after every pass.
//!
//! `INSTA_UPDATE=always` rewrites each output, and adds those that are missing. It never rewrites a directive, so state
//! the point of a case in one.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use iris_ir::ir::{self, Block, Kernel, Op, VerifyError};
use iris_ir::passes::{self, Model, Optimize, Pass, Schedule};

const CASE: &str = "\n=== ";
const INPUT: &str = "\n--- input\n";
const OUTPUT: &str = "\n--- output\n";

#[test]
fn each_case_gives_its_output() {
    let folder = Path::new("tests/passes/files");
    let updates = env::var("INSTA_UPDATE").is_ok_and(|value| value == "always");
    let (mut failures, mut cases) = (Vec::new(), 0);
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        let mut pieces = text.split(CASE);
        let mut rewritten = pieces.next().unwrap().to_string();
        assert!(rewritten.lines().all(|line| line.starts_with("//")), "{path:?} must start with comments");
        for piece in pieces {
            let (case, expected) = piece.split_once(OUTPUT).unwrap_or((piece.trim_end(), ""));
            let name = format!("{}: {}", path.display(), case.lines().next().unwrap_or_default());
            let (output, mut problems) = run_case(case);
            if !updates && output != expected {
                problems.push(format!("expected:\n{expected}"));
            }
            if !problems.is_empty() {
                failures.push(format!("{name}\n{}\nfound:\n{output}", problems.join("\n")));
            }
            rewritten += &format!("{CASE}{case}{OUTPUT}{output}");
            cases += 1;
        }
        if updates && rewritten != text {
            fs::write(&path, rewritten).unwrap();
        }
    }
    assert!(cases > 0, "no case was found");
    assert!(failures.is_empty(), "{} of {cases} cases fail\n\n{}", failures.len(), failures.join("\n"));
}

/// Returns the output of a case, and the directives that it breaks.
fn run_case(case: &str) -> (String, Vec<String>) {
    let (header, input) = case.split_once(INPUT).unwrap_or_else(|| panic!("this case has no input:\n{case}"));
    let directives = header.lines().skip(1).filter(|line| !line.starts_with("//"));
    let first_run = header.lines().find_map(|line| line.strip_prefix("run: "));
    let result = run(first_run.unwrap_or_else(|| panic!("this case has no `run`:\n{case}")), input);
    let text = print(&result);

    let holds = |directive: &str| match directive.split_once(':').map(|(key, value)| (key, value.trim())) {
        Some(("run", what)) => print(&run(what, input)) == text,
        Some(("outline", expected)) => result.as_ref().is_ok_and(|kernel| outline(&kernel.body) == expected),
        Some(("count", value)) if let Some((count, wanted)) = value.split_once(' ') => {
            count.parse() == Ok(text.matches(wanted).count())
        }
        Some(("contains", pattern)) => {
            pattern.split(" ... ").try_fold(&*text, |rest, wanted| Some(rest.split_once(wanted)?.1)).is_some()
        }
        _ => panic!("`{directive}` is no directive"),
    };
    let broken =
        directives.filter(|line| !holds(line)).map(|line| format!("does not hold: {line}")).collect();
    (if text.trim_end() == input { "unchanged\n".into() } else { text }, broken)
}

fn print(result: &Result<Kernel, Box<dyn Error>>) -> String {
    match result {
        Ok(kernel) => format!("{kernel:#}"),
        Err(error) => format!("{error}\n"),
    }
}

fn run(what: &str, input: &str) -> Result<Kernel, Box<dyn Error>> {
    let kernel: Kernel = input.parse()?;
    let observe = &mut |_, kernel: &Kernel| check_round_trip(kernel);
    Ok(match what {
        "verify" => ir::verify(&kernel).inspect(|()| check_round_trip(&kernel)).map(|()| kernel),
        "verify lowerable" => ir::verify_lowerable(&kernel).map(|()| kernel),
        "all for loops" => passes::run(&kernel, Model::Loops, Optimize::On, observe),
        "all for threads" => passes::run(&kernel, Model::Threads, Optimize::On, observe),
        "required for loops" => passes::run(&kernel, Model::Loops, Optimize::Off, observe),
        _ if let Some(schedule) = what.strip_prefix("all with pipelines ") => {
            pipelined(&kernel, schedule, observe)
        }
        _ if let Some(schedule) = what.strip_prefix("pipeline ") => {
            let mut result = kernel.clone();
            let keep = &mut |pass, after: &Kernel| {
                observe(pass, after);
                if pass == Pass::Pipeline {
                    result = after.clone();
                }
            };
            pipelined(&kernel, schedule, keep).map(|_| result)
        }
        names => {
            let pass = |name: &str| name.parse::<Pass>().unwrap_or_else(|_| panic!("`{name}` is no pass"));
            passes::run_passes(&kernel, names.split(' ').map(pass), Optimize::On, observe)
        }
    }?)
}

/// `schedule` is a lead, which may be followed by `with a producer`.
fn pipelined(
    kernel: &Kernel,
    schedule: &str,
    observe: &mut dyn FnMut(Pass, &Kernel),
) -> Result<Kernel, VerifyError> {
    let lead = schedule.trim_end_matches(" with a producer");
    let schedule = Schedule { lead: lead.parse().expect("a lead"), has_producer: lead != schedule };
    passes::run_pipelined(kernel, Optimize::On, &|_| Some(schedule), observe)
}

/// Checks that both text forms of `kernel` parse to a kernel that prints the same.
pub fn check_round_trip(kernel: &Kernel) {
    let parse = |text: &str| text.parse::<Kernel>().unwrap_or_else(|error| panic!("{error}\n{text}"));
    let (plain, exact) = (format!("{kernel}"), format!("{kernel:#}"));
    assert_eq!(format!("{}", parse(&plain)), plain);
    assert_eq!(format!("{:#}", parse(&exact)), exact);
}

/// The effects and the structure of `block`, without its arithmetic. A fused group is in square brackets, and a
/// barrier is `|`. A producer comes before its pipeline's body, and a whole fetch is `whole`.
fn outline(block: &Block) -> String {
    let word = |op: &Op| {
        Some(match op {
            Op::Fused { body, .. } => format!("[{}]", outline(body)),
            Op::Loop { body, .. } => format!("loop({})", outline(body)),
            Op::Scope { body, .. } => format!("scope({})", outline(body)),
            Op::If { then, otherwise, .. } => match [then, otherwise].map(outline) {
                [then, otherwise] if then.is_empty() && otherwise.is_empty() => return None,
                [then, otherwise] => format!("if({then}; {otherwise})"),
            },
            Op::Pipeline { producer, body, .. } if producer.is_empty() => {
                format!("pipeline({})", outline(body))
            }
            Op::Pipeline { producer, body, .. } => {
                format!("pipeline({}; {})", outline(producer), outline(body))
            }
            Op::Fetch { is_whole, .. } => if *is_whole { "whole" } else { "fetch" }.into(),
            Op::Describe { .. } => "describe".into(),
            Op::FetchBox { .. } => "box".into(),
            Op::Reserve => "reserve".into(),
            Op::Commit => "commit".into(),
            Op::Await => "await".into(),
            Op::Drain => "drain".into(),
            Op::Take(_) => "take".into(),
            Op::Barrier => "|".into(),
            Op::Load { .. } => "load".into(),
            Op::Store { .. } => "store".into(),
            Op::Atomic { .. } => "atomic".into(),
            Op::Fence { .. } => "fence".into(),
            Op::Wait { .. } => "wait".into(),
            Op::Poll { .. } => "poll".into(),
            Op::Clock => "clock".into(),
            Op::Check { .. } => "check".into(),
            Op::Report { .. } => "report".into(),
            Op::Reduce { .. } => "reduce".into(),
            Op::Translate { .. } => "translate".into(),
            _ => return None,
        })
    };
    block.iter().filter_map(|inst| word(&inst.op)).collect::<Vec<_>>().join(" ")
}

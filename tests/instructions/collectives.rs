//! A collective's block takes at most 64 registers a thread on NVIDIA, and the same share of the registers on AMD. It
//! spills nothing, and moves 16 bytes at a time.

use std::fs;
use std::process::Command;

use iris::Result;
use iris::compiler::{Sm, Target};
use iris::kernel::Kernel;
use iris::kernels::catalog::{Variant, for_numbers};
use iris::prelude::*;

use crate::assembly::Listing;

const MAX_REGISTERS: u32 = 64;

/// The catalog's kernels that are no collectives, or that only `cpu` launches.
const OTHERS: [&str; 5] = ["put", "get", "copy", "copy_block", "exchange_short"];

/// The kernels that move no bulk data.
const SMALL: [&str; 3] = ["barrier", "agree", "set_routes"];

/// The collectives' kernels for `T`, each once.
fn kernels<T: Reducible>(target: Target, op: ReduceOp) -> Result<Vec<(&'static str, &'static Kernel)>> {
    let mut kernels: Vec<(_, &Kernel)> = Vec::new();
    for (name, instantiate) in for_numbers::<T>().into_iter().filter(|(name, _)| !OTHERS.contains(name)) {
        // A pair never takes two shots through the workspace.
        for is_pair in [false, !name.ends_with("two_shot")] {
            let kernel = instantiate(Variant { op, is_pair, ..Variant::usual(target) })?;
            if !kernels.iter().any(|(_, known)| std::ptr::eq(*known, kernel)) {
                kernels.push((name, kernel));
            }
        }
    }
    Ok(kernels)
}

fn number_after(text: &str, label: &str) -> u32 {
    let rest = text.split_once(label).unwrap_or_else(|| panic!("no `{label}` in {text}")).1;
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// The registers that each thread takes, how much it spills, and the assembly.
fn resources(kernel: &Kernel, target: Target) -> (u32, u32, Listing) {
    let code = crate::common::compiler().compile(kernel.ir(), target).unwrap().code;
    if let Target::Amd(_) = target {
        // The notes are MessagePack, in which a number below 128 is one byte, and any other starts with a higher one.
        let note =
            |key: &[u8]| code[code.windows(key.len()).position(|it| it == key).unwrap() + key.len()].into();
        return (note(b".vgpr_count"), note(b".vgpr_spill_count"), Listing::new(kernel.ir(), target));
    }
    let (folder, ptx) = (tempfile::tempdir().unwrap(), code);
    fs::write(folder.path().join("kernel.ptx"), &ptx).unwrap();
    let mut ptxas = Command::new("ptxas");
    let output =
        ptxas.current_dir(&folder).args(["-v", "-arch", target.name(), "kernel.ptx"]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}");
    let frame = report.lines().find(|line| line.contains("bytes stack frame")).unwrap();
    (number_after(&report, "Used"), number_after(frame, ""), Listing::parse(&String::from_utf8_lossy(&ptx)))
}

/// Checks all the kernels before it fails.
fn check<T: Reducible>(target: Target, op: ReduceOp) -> Result<()> {
    let mut failures = Vec::new();
    for (name, kernel) in kernels::<T>(target, op)? {
        let (registers, spilled, listing) = resources(kernel, target);
        let has_wide = |is_store| listing.transfers().any(|it| it.bytes == 16 && it.is_store == is_store);
        let is_wide = SMALL.contains(&name) || has_wide(false) && (has_wide(true) || name == "flag_outliers");
        let line =
            format!("{}: {registers} registers, {spilled} spilled, wide: {is_wide}", kernel.ir().title());
        println!("{line}");
        let limit = MAX_REGISTERS << u32::from(name == "all_reduce_atomic" && op != ReduceOp::Sum);
        let limit = if let Target::Amd(_) = target { 2 * limit } else { limit };
        if registers > limit || spilled > 0 || !is_wide {
            failures.push(line);
        }
    }
    assert!(failures.is_empty(), "on {target}:\n{}", failures.join("\n"));
    Ok(())
}

const H100: Target = Target::Nvidia(Sm::Sm90);

#[test]
#[ignore = "needs half a minute of compiling"]
fn they_move_sixteen_bytes_at_a_time_in_registers_on_amd() -> Result<()> {
    check::<bf16>("gfx942".parse().unwrap(), ReduceOp::Sum)
}

#[test]
#[ignore = "needs ptxas"]
fn they_move_sixteen_bytes_at_a_time_in_registers_on_nvidia() -> Result<()> {
    check::<bf16>(H100, ReduceOp::Sum)
}

#[test]
#[ignore = "needs ptxas and minutes; run on request"]
fn so_they_do_for_other_types_and_operations() {
    let checks: [(fn(_, _) -> _, _); _] = [
        (check::<f32>, ReduceOp::Sum),
        (check::<f32>, ReduceOp::Average),
        (check::<bf16>, ReduceOp::Average),
        (check::<i8>, ReduceOp::Max),
        (check::<f64>, ReduceOp::Sum),
    ];
    let passed = checks.map(|(check, op)| std::panic::catch_unwind(|| check(H100, op).unwrap()).is_ok());
    assert_eq!(passed, [true; 5]);
}

use std::process::Command;

use super::MatrixInstruction::*;
use super::*;
use crate::layout::{COLS, ROWS};

/// The fragments that Triton has for an instruction. The script explains the `arguments`.
fn tritons(arguments: &str) -> Fragments {
    let mut python = Command::new("python3");
    let output = python.args(["-B", "tests/triton/layouts.py"]).args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let layouts: [[Vec<[u32; 2]>; 2]; 3] = serde_json::from_slice(&output.stdout).unwrap();
    let positions = |bases: Vec<[u32; 2]>| bases.into_iter().map(|[row, col]| at(row, col));
    let [a, b, c] = layouts.map(|[registers, threads]| Layout::new(positions(registers), positions(threads)));
    Fragments { a, b, c }
}

#[test]
#[ignore = "needs Triton"]
fn amds_fragments_are_tritons_with_the_columns_renumbered() {
    for (instructions, arguments) in [
        (&[Mfma16x16x4F32][..], "mfma 3 16 4 1"),
        (&[Mfma16x16x16F16, Mfma16x16x16Bf16], "mfma 3 16 16 4"),
        (&[Mfma16x16x32F16, Mfma16x16x32Bf16], "mfma 4 16 32 8"),
        (&[Mfma32x32x8F16, Mfma32x32x8Bf16], "mfma 3 32 8 4"),
        (&[Mfma32x32x16F16, Mfma32x32x16Bf16], "mfma 4 32 16 8"),
        (&[WmmaRdna3F16, WmmaRdna3Bf16], "wmma 1 16 16 16"),
        (&[WmmaRdna4F16, WmmaRdna4Bf16], "wmma 2 16 16 8"),
    ] {
        let Fragments { a, b, c } = tritons(arguments);
        for instruction in instructions {
            let ours = instruction.fragments();
            // Our number for a column is that of the column which the same register of the same thread holds in C.
            let renumber = |position: u32| {
                let col = position & COLS;
                let held = ours.c.registers.apply(c.registers.invert(col))
                    ^ ours.c.threads.apply(c.threads.invert(col));
                position & ROWS | held & COLS
            };
            let theirs = Fragments { a: a.clone(), b: b.then(renumber), c: c.then(renumber) };
            assert_eq!(ours, theirs, "{instruction:?}");
        }
    }
}

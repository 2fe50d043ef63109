//! Registers and spills of NVIDIA code. PTX does not state them, because the assembler chooses them.

use std::process::{Command, Stdio};

use iris_compiler::Target;

/// Runs the `ptxas` on the `PATH`. Spills are counted in registers, as on AMD. The result is `None` if there is no
/// `ptxas`, or if it does not know the target.
pub(super) fn registers_and_spills(ptx: &str, target: Target) -> Option<(u32, u32)> {
    let folder = tempfile::tempdir().ok()?;
    let input = folder.path().join("kernel.ptx");
    iris_base::write_atomically(&input, ptx.as_bytes(), 0o600).ok()?;
    let mut ptxas = Command::new("ptxas");
    ptxas.args(["--verbose", "--gpu-name", target.name(), "--output-file"]);
    ptxas.arg(input.with_extension("cubin")).arg(input);
    let output = ptxas.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    let text = String::from_utf8_lossy(&output.stderr);
    let number_before = |words: &str| text.split_once(words)?.0.rsplit(' ').next()?.parse::<u32>().ok();
    Some((number_before(" registers")?, number_before(" bytes spill stores")?.div_ceil(4)))
}

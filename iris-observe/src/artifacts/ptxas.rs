//! Registers and spills of NVIDIA code. PTX does not hold them: they are chosen as it is assembled.

use std::fs;
use std::process::{Command, Stdio};

use iris_base::check_file_size;
use iris_compiler::Target;

/// What the `ptxas` on the `PATH` makes of one kernel.
pub(super) struct Usage {
    pub registers: u32,
    /// Counted in registers, as on AMD.
    pub spills: u32,
}

/// `None` if there is no `ptxas`, or it does not know the target.
pub(super) fn usage(ptx: &str, target: Target) -> Option<Usage> {
    check_file_size(ptx.len() as u64).ok()?;
    let folder = tempfile::tempdir().ok()?;
    let input = folder.path().join("kernel.ptx");
    fs::write(&input, ptx).ok()?;
    let mut ptxas = Command::new("ptxas");
    ptxas.args(["--verbose", "--gpu-name", target.name(), "--output-file"]);
    ptxas.arg(input.with_extension("cubin")).arg(input);
    let output = ptxas.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    let text = String::from_utf8_lossy(&output.stderr);
    let number_before = |words: &str| text.split_once(words)?.0.rsplit(' ').next()?.parse::<u32>().ok();
    Some(Usage {
        registers: number_before(" registers")?,
        spills: number_before(" bytes spill stores")?.div_ceil(4),
    })
}

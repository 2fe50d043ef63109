//! What the compiler made of each kernel: in the log, in a folder, or in strings for a test.
//!
//! When a rank first launches a kernel, the kernel is compiled once more and each stage is printed. So artifacts also
//! appear on a cache hit and on the reference device, and they cost nothing unless they are asked for.

mod capture;
mod folder;
mod ptxas;
mod recompiles;

use std::sync::Once;

use iris_base::check_file_size;
use iris_compiler::{Compiled, Compiler, Provenance, Stage, Target};
use iris_ir::ir::Kernel;

pub use capture::capture;

use crate::Options;
use crate::log::{self, Artifact, Origin};

/// Emits the artifacts of a kernel that a rank has just prepared for its first launch. `compiled` is `None` on the
/// reference device, which shows the artifacts of the host target.
///
/// A stage that cannot be compiled is only a warning, since the kernel still runs. For a [`capture()`] it is an error,
/// because a test would mistake the empty text for the kernel's.
pub fn prepared(
    options: &Options,
    origin: Origin,
    kernel: &Kernel,
    grid: Option<[u32; 3]>,
    compiled: Option<&Compiled>,
) -> Result<(), log::Error> {
    if let Some(Compiled { target, provenance, code, .. }) = compiled {
        let outcome = match provenance {
            Provenance::Compiler => "compiled",
            Provenance::Cache => "cache hit",
            Provenance::Bundle => "from the bundle",
        };
        log::debug!(origin, Compile, "{outcome}: {} for {target}, {} bytes", kernel.title(), code.len());
        if matches!(provenance, Provenance::Compiler)
            && options.compiler.cache_dir.is_some()
            && let Err(error) = check_file_size(code.len() as u64)
        {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| log::warn!(origin, Compile, "cannot cache {}: {error}", kernel.title()));
        }
    }
    let is_captured = |artifact| !capture::texts(origin, artifact).is_empty();
    let wanted = |artifact| log::prints_artifact(artifact) || is_captured(artifact);
    let emit = |artifact, text: &str| {
        capture::texts(origin, artifact).iter().for_each(|all| all.lock().extend([text.trim_end(), "\n"]));
        log::write_artifact(artifact, origin, text);
    };
    if wanted(Artifact::Recompiles) {
        recompiles::explain(origin, kernel).inspect(|reason| emit(Artifact::Recompiles, reason));
    }

    let own = compiled.map_or(Target::HOST, |compiled| compiled.target);
    let stages: Vec<_> = Stage::all().filter(|&stage| wanted(artifact_of(stage))).collect();
    for &target in [&own].into_iter().chain(options.dump_targets.iter().filter(|&&target| target != own)) {
        if !stages.is_empty() {
            match print(&options.compiler, kernel, target, &stages) {
                Ok(texts) => texts.into_iter().for_each(|(stage, text)| {
                    emit(artifact_of(stage), &with_heading(stage, kernel, target, &text));
                }),
                Err(error) if stages.iter().any(|&stage| is_captured(artifact_of(stage))) => {
                    return Err(log::Error::NotCaptured { kernel: kernel.title(), cause: error.to_string() });
                }
                Err(error) => warn_of_failure(origin, kernel, target, &error),
            }
        }
        if let Some(root) = &options.kernel_artifacts_dir {
            folder::write(root, &options.compiler, origin, kernel, target, grid)?;
        }
    }
    Ok(())
}

/// The text of each of `stages`. LLVM is loaded only if one of them needs it.
fn print(
    compiler: &Compiler,
    kernel: &Kernel,
    target: Target,
    stages: &[Stage],
) -> iris_compiler::Result<Vec<(Stage, String)>> {
    if stages.iter().any(|stage| matches!(stage, Stage::LlvmIr | Stage::Asm | Stage::After(_))) {
        let all = compiler.artifacts(kernel, target)?.stages;
        return Ok(all.into_iter().filter(|(stage, _)| stages.contains(stage)).collect());
    }
    stages.iter().map(|&stage| Ok((stage, compiler.dump(kernel, target, stage)?))).collect()
}

fn artifact_of(stage: Stage) -> Artifact {
    match stage {
        Stage::IrPreFusion => Artifact::IrPreFusion,
        Stage::IrPostFusion => Artifact::IrPostFusion,
        Stage::LlvmIr => Artifact::LlvmIr,
        Stage::Asm => Artifact::Asm,
        _ => Artifact::Passes,
    }
}

/// Adds a comment that names the kernel and the target. In tile IR it goes after the stage's own heading.
fn with_heading(stage: Stage, kernel: &Kernel, target: Target, text: &str) -> String {
    let subject = format!("{} for {target}", kernel.title());
    match (stage, text.split_once('\n')) {
        (Stage::LlvmIr | Stage::Asm, _) | (_, None) => format!("// {subject}\n{text}"),
        (_, Some((first, rest))) => format!("{first}\n// {subject}\n{rest}"),
    }
}

fn warn_of_failure(origin: Origin, kernel: &Kernel, target: Target, error: &iris_compiler::Error) {
    log::warn!(origin, Compile, "no artifacts of {} for {target}: {error}", kernel.title());
}

//! What the compiler made of each kernel: in the log, in a folder, or in strings for a test.
//!
//! Artifacts are made when a rank first launches a kernel, by compiling it once more and printing each stage. So they
//! appear on a cache hit and on the reference device too, and cost nothing unless asked for.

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
pub use crate::log::Artifact;
use crate::log::{self, Origin};

/// Called when a rank first prepares a kernel. `compiled` is `None` on the reference device, whose artifacts are the
/// host's.
///
/// A stage that cannot be made is a warning, since the kernel runs all the same. For a [`capture`] it is an error: a
/// test would take the empty text for the kernel's.
pub fn prepared(
    settings: &Options,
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
            && settings.compiler.cache_dir.is_some()
            && let Err(error) = check_file_size(code.len() as u64)
        {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| log::warn!(origin, Compile, "cannot cache {}: {error}", kernel.title()));
        }
    }
    let wanted = |artifact| log::prints_artifact(artifact) || capture::wants(origin, artifact);
    let emit = |artifact, text: &str| {
        capture::add(origin, artifact, text);
        log::write_artifact(artifact, origin, text);
    };
    if wanted(Artifact::Recompiles) {
        recompiles::explain(origin, kernel).inspect(|reason| emit(Artifact::Recompiles, reason));
    }

    let own = compiled.map_or(Target::HOST, |compiled| compiled.target);
    for &target in [&own].into_iter().chain(settings.dump_targets.iter().filter(|&&target| target != own)) {
        let stages: Vec<_> = Stage::all().filter(|&stage| wanted(artifact_of(stage))).collect();
        if !stages.is_empty() {
            match print(&settings.compiler, kernel, target, &stages) {
                Ok(texts) => texts.into_iter().for_each(|(stage, text)| {
                    emit(artifact_of(stage), &with_heading(stage, kernel, target, &text));
                }),
                Err(error) if stages.iter().any(|&stage| capture::wants(origin, artifact_of(stage))) => {
                    return Err(log::Error::NotCaptured { kernel: kernel.title(), cause: error.to_string() });
                }
                Err(error) => warn_of_failure(origin, kernel, target, &error),
            }
        }
        if let Some(root) = &settings.kernel_artifacts_dir {
            folder::write(root, &settings.compiler, origin, kernel, target, grid)?;
        }
    }
    Ok(())
}

/// Opens LLVM only if a stage needs it.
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

/// Says which kernel and target the text is of. Tile IR keeps its own first line.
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

//! `IRIS_KERNEL_ARTIFACTS_DIR`: a folder for each kernel, and in it one for each target.
//!
//! Each file appears atomically, and `metadata.json` appears last. Processes that race write the same text.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::{fs, io};

use iris_compiler::{Artifacts, Compiler, Stage, Target};
use iris_ir::ir::Kernel;
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::json;

use crate::log::{self, Origin};

const METADATA_VERSION: u32 = 1;
const METADATA: &str = "metadata.json";

pub(super) fn write(
    root: &Path,
    compiler: &Compiler,
    origin: Origin,
    kernel: &Kernel,
    target: Target,
    grid: Option<[u32; 3]>,
) -> Result<(), log::Error> {
    /// Ranks that are threads write each folder once. The lock is held meanwhile, so none goes on before it exists.
    static WRITTEN: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    static WARNING: Once = Once::new();

    let folder = root.join(folder_name(kernel)).join(target.name());
    let mut written = WRITTEN.lock();
    if written.contains(&folder) && folder.join(METADATA).exists() {
        return Ok(());
    }
    let artifacts = compiler.artifacts(kernel, target);
    match artifacts.map(|artifacts| write_files(&folder, kernel, target, grid, &artifacts)) {
        Err(error) => super::warn_of_failure(origin, kernel, target, &error),
        Ok(Err(error)) if error.kind() == io::ErrorKind::FileTooLarge => WARNING.call_once(|| {
            log::warn!(origin, Compile, "artifacts are missing from {}: {error}", root.display())
        }),
        Ok(outcome) => {
            outcome.map_err(log::Error::unwritable("IRIS_KERNEL_ARTIFACTS_DIR", &folder))?;
            log::debug!(origin, Compile, "wrote the artifacts of {} to {}", kernel.name, folder.display());
            written.insert(folder);
        }
    }
    Ok(())
}

fn write_files(
    folder: &Path,
    kernel: &Kernel,
    target: Target,
    grid: Option<[u32; 3]>,
    artifacts: &Artifacts,
) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let put =
        |name: &str, text: &str| iris_base::write_atomically(&folder.join(name), text.as_bytes(), 0o666);
    let (mut files, mut resources) = (Vec::new(), artifacts.resources);
    for (index, (stage, text)) in artifacts.stages.iter().enumerate() {
        let name = match (stage, target) {
            (Stage::After(_), _) => format!("pass_{index:02}_{stage}.txt"),
            (Stage::LlvmIr, _) => format!("{stage}.ll"),
            (Stage::Asm, Target::Nvidia(_)) => format!("{stage}.ptx"),
            (Stage::Asm, _) => format!("{stage}.s"),
            _ => format!("{stage}.txt"),
        };
        if let (Stage::Asm, Target::Nvidia(_)) = (stage, target)
            && let Some((registers, spills)) = super::ptxas::registers_and_spills(text, target)
        {
            (resources.registers, resources.spills) = (Some(registers), Some(spills));
        }
        put(&name, text)?;
        files.push(name);
    }
    let generics: serde_json::Map<_, _> =
        kernel.specialization.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
    let mut metadata = json!({
        "version": METADATA_VERSION,
        "iris": env!("CARGO_PKG_VERSION"),
        "kernel": kernel.name,
        "source_file": kernel.locations.first().map(|location| &location.file),
        "source_line": kernel.locations.first().map(|location| location.line),
        "generics": generics,
        "target": target.name(),
        "grid": grid,
        "files": files,
    });
    for (key, value) in json!(resources).as_object().into_iter().flatten() {
        metadata[key] = value.clone();
    }
    put(METADATA, &format!("{metadata:#}\n"))
}

/// `send-f32-1024-1b2c3d4e`: one short path component, whatever the names contain. The hash makes it unique.
fn folder_name(kernel: &Kernel) -> String {
    let parts = [&kernel.name].into_iter().chain(kernel.specialization.iter().map(|(_, value)| value));
    let words = parts.flat_map(|part| part.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let readable = words.filter(|word| !word.is_empty()).chain([""]).join("-");
    format!("{}{:08x}", &readable[..readable.floor_char_boundary(100)], kernel.fingerprint() as u32)
}

#[cfg(test)]
mod tests {
    use iris_ir::ir::{Builder, Location};

    use super::*;

    #[test]
    fn any_name_gives_one_short_path_component() {
        let name = |name: &str, value: &str| {
            let mut kernel = Builder::new(name, Location { file: "a.rs".into(), line: 1 }).finish();
            kernel.specialization.push(("T".into(), value.into()));
            folder_name(&kernel)
        };
        assert!(name("../up", "half::f16").starts_with("up-half-f16-"));
        assert!(name("größe", "Some(\"a/b\n\")").starts_with("größe-Some-a-b-"));
        assert!(name("k", &"é".repeat(500)).len() <= 108);
        assert_ne!(name("k", "1"), name("k", "-1"));
    }
}

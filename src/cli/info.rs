//! `iris info`: what this machine and this build can do.

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use iris::compiler::{Bundle, Target};
use iris::device::probe;
use iris::{DeviceKind, Settings};
use tracing::level_filters::STATIC_MAX_LEVEL;

use super::Outcome;

pub const EXAMPLES: &str = "\
Examples:
  iris info
  IRIS_DEVICE=cuda iris info     fails, with the cause, unless CUDA can be used";

/// What would stop a kernel from running with these settings.
type Problems = Vec<Box<dyn Error>>;

/// Prints all that it can, and then fails with the first problem.
pub fn run() -> Outcome {
    let settings = Settings::from_env()?;
    let (out, mut problems) = (&mut io::stdout().lock(), Problems::new());

    writeln!(out, "Iris {}", env!("CARGO_PKG_VERSION"))?;
    row(out, "profile", if cfg!(debug_assertions) { "debug" } else { "release" })?;
    row(out, "feature hip", if cfg!(feature = "hip") { "on" } else { "off" })?;
    row(out, "feature mpi", &mpi())?;
    row(out, "logs built in", &format!("up to {STATIC_MAX_LEVEL}"))?;
    devices(out, settings.device.unwrap_or_else(DeviceKind::detect), &mut problems)?;
    compiler(out, &settings, &mut problems)?;
    writeln!(out, "\nSettings")?;
    for (variable, value) in settings.variables() {
        writeln!(out, "  {variable}={value}")?;
    }
    problems.into_iter().next().map_or(Ok(ExitCode::SUCCESS), Err)
}

/// With the first line of the library's own account of itself, which needs no launcher.
fn mpi() -> String {
    #[cfg(feature = "mpi")]
    {
        let version = iris::mpi::environment::library_version().unwrap_or_default();
        format!("on, {}", version.split([',', '\n', '\0']).next().unwrap_or_default().trim())
    }
    #[cfg(not(feature = "mpi"))]
    "off, so all ranks must be on one host".into()
}

fn devices(out: &mut impl Write, chosen: DeviceKind, problems: &mut Problems) -> io::Result<()> {
    writeln!(out, "\nDevices")?;
    row(out, "selected", chosen.name())?;
    for &kind in DeviceKind::ALL {
        let reports = match probe(kind) {
            Ok(reports) => reports,
            Err(error) => {
                row(out, kind.name(), &format!("unavailable: {error}"))?;
                problems.extend((kind == chosen).then(|| error.into()));
                continue;
            }
        };
        for (ordinal, report) in reports.iter().enumerate() {
            let label = if kind.is_gpu() { format!("{kind} {ordinal}") } else { kind.to_string() };
            let target = report.target.map(|target| format!(", target {target}")).unwrap_or_default();
            row(out, &label, &format!("{}{target}", report.name))?;
            report.probes.iter().try_for_each(|probe| row(out, "", &format!("- {probe}")))?;
        }
    }
    Ok(())
}

fn compiler(out: &mut impl Write, settings: &Settings, problems: &mut Problems) -> io::Result<()> {
    let compiler = settings.compiler();
    writeln!(out, "\nCompiler")?;
    let cache = compiler.cache_dir.as_ref().map_or("none".into(), |folder| folder.display().to_string());
    let checks = [
        ("LLVM", compiler.open_llvm().map(|(path, version)| format!("{version}, {}", path.display()))),
        ("linker", compiler.check_linker().map(|(path, version)| format!("{version}, {}", path.display()))),
        ("kernel cache", compiler.check_cache().map(|()| cache)),
    ];
    for (label, outcome) in checks {
        row(out, label, &outcome.as_ref().map_or_else(|error| format!("unusable: {error}"), String::clone))?;
        // A bundle makes them optional.
        problems.extend(outcome.err().filter(|_| settings.bundle.is_none()).map(Box::from));
    }
    match settings.bundle.as_deref().map(Bundle::read) {
        Some(Ok(bundle)) => {
            let mut kernels: Vec<_> =
                bundle.listings().map(|it| format!("{}: {}", it.target, it.title)).collect();
            kernels.sort();
            row(out, "bundle", &format!("{} kernels", kernels.len()))?;
            kernels.iter().try_for_each(|kernel| row(out, "", &format!("- {kernel}")))?;
        }
        Some(Err(error)) => {
            row(out, "bundle", &format!("unusable: {error}"))?;
            problems.push(error.into());
        }
        None => {}
    }
    row(out, "targets", &Target::all().map(Target::name).collect::<Vec<_>>().join(" "))
}

fn row(out: &mut impl Write, label: &str, text: &str) -> io::Result<()> {
    writeln!(out, "  {label:<14} {text}")
}

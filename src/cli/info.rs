//! `iris info`: shows what this machine and this build can do.

use std::fmt::Display;
use std::io::{self, Write};

use iris::device::probe;
use iris::{DeviceKind, Settings};
use iris_compiler::{Bundle, Target};
use itertools::Itertools;
use tracing::level_filters::STATIC_MAX_LEVEL;

use super::Result;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iris info
  IRIS_DEVICE=cuda iris info     fails, with the cause, unless CUDA can be used")]
pub struct Args {}

/// Prints the whole report, and only then fails with the first problem that would stop a kernel from running.
pub fn run() -> Result {
    let settings = Settings::from_env()?;
    let mut problems = Vec::new();

    writeln!(io::stdout(), "Iris {}", env!("CARGO_PKG_VERSION"))?;
    row("profile", if cfg!(debug_assertions) { "debug" } else { "release" })?;
    row("feature hip", if cfg!(feature = "hip") { "on" } else { "off" })?;
    row("feature mpi", describe_mpi())?;
    row("logs built in", format!("up to {STATIC_MAX_LEVEL}"))?;
    print_devices(settings.device.unwrap_or_else(DeviceKind::detect), &mut problems)?;
    print_compiler(&settings, &mut problems)?;
    writeln!(io::stdout(), "\nSettings")?;
    for (variable, value) in settings.variables() {
        writeln!(io::stdout(), "  {variable}={value}")?;
    }
    problems.into_iter().next().map_or(Ok(()), |problem| Err(problem.into()))
}

/// Whether this build has MPI, and the start of the library's version string. Asking for that needs no launcher.
fn describe_mpi() -> String {
    #[cfg(feature = "mpi")]
    {
        let version = iris::mpi::environment::library_version().unwrap_or_default();
        format!("on, {}", version.split([',', '\n', '\0']).next().unwrap_or_default().trim())
    }
    #[cfg(not(feature = "mpi"))]
    "off, so all ranks must be on one host".into()
}

fn print_devices(selected: DeviceKind, problems: &mut Vec<String>) -> io::Result<()> {
    writeln!(io::stdout(), "\nDevices")?;
    row("selected", selected)?;
    for &kind in DeviceKind::ALL {
        let reports = probe(kind);
        if let Err(error) = &reports {
            row(kind.name(), format!("unavailable: {error}"))?;
            problems.extend((kind == selected).then(|| error.to_string()));
        }
        for (ordinal, report) in reports.iter().flatten().enumerate() {
            let label = if kind.is_gpu() { format!("{kind} {ordinal}") } else { kind.to_string() };
            let target = report.target.map(|target| format!(", target {target}")).unwrap_or_default();
            row(&label, format!("{}{target}", report.name))?;
            report.probes.iter().try_for_each(|probe| row("", format!("- {probe}")))?;
        }
    }
    Ok(())
}

fn print_compiler(settings: &Settings, problems: &mut Vec<String>) -> io::Result<()> {
    let compiler = settings.compiler();
    writeln!(io::stdout(), "\nCompiler")?;
    let cache = compiler.cache_dir.as_ref().map_or("none".into(), |folder| folder.display().to_string());
    let checks = [
        ("LLVM", compiler.open_llvm().map(|(path, version)| format!("{version}, {}", path.display()))),
        ("linker", compiler.check_linker().map(|(path, version)| format!("{version}, {}", path.display()))),
        ("kernel cache", compiler.check_cache().map(|()| cache)),
    ];
    for (label, outcome) in checks {
        row(label, outcome.as_ref().map_or_else(|error| format!("unusable: {error}"), String::clone))?;
        // A program that has a bundle runs without these three.
        problems.extend(outcome.err().filter(|_| settings.bundle.is_none()).map(|error| error.to_string()));
    }
    match settings.bundle.as_deref().map(Bundle::read) {
        Some(Ok(bundle)) => {
            let mut kernels = bundle.listings().map(|it| format!("- {}: {}", it.target, it.title)).sorted();
            row("bundle", format!("{} kernels", kernels.len()))?;
            kernels.try_for_each(|kernel| row("", kernel))?;
        }
        Some(Err(error)) => {
            row("bundle", format!("unusable: {error}"))?;
            problems.push(error.to_string());
        }
        None => {}
    }
    row("targets", Target::all().format(" "))
}

fn row(label: &str, text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "  {label:<14} {text}")
}

//! How long a user's crate takes to build, in debug and in release, once its dependencies are built.
//!
//! `cargo bench --bench build_time`
//!
//! It makes a package of its own under `target/tmp`, with Cargo's default profiles. The first run therefore builds Iris
//! twice more, which is not timed.

// The programs are modules too, so that `cargo check` covers them.
#[allow(dead_code)]
mod nine_kernels;
#[allow(dead_code)]
mod one_kernel;

use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{fs, io};

const ROUNDS: usize = 3;

const PROGRAMS: [(&str, &str); 3] = [
    ("no_kernel", "fn main() -> iris::Result<()> { iris::init()?.barrier() }"),
    ("one_kernel", include_str!("one_kernel.rs")),
    ("nine_kernels", include_str!("nine_kernels.rs")),
];

fn main() -> io::Result<()> {
    let package = Path::new(env!("CARGO_TARGET_TMPDIR")).join("build_time");
    create_package(&package)?;
    println!("| Program | Debug (s) | Release (s) | Release / debug |\n|---|---|---|---|");
    for (name, source) in PROGRAMS {
        let debug = best_time(&package, name, source, "dev")?;
        let release = best_time(&package, name, source, "release")?;
        println!("| `{name}` | {debug:.2} | {release:.2} | {:.2} |", release / debug);
    }
    Ok(())
}

fn create_package(package: &Path) -> io::Result<()> {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manifest = format!(
        r#"
        [package]
        name = "build-time"
        edition = "2024"

        [dependencies]
        iris-rma = {{ path = {repository:?}, default-features = false }}

        [workspace]
        "#
    );
    fs::create_dir_all(package.join("src/bin"))?;
    fs::write(package.join("Cargo.toml"), manifest)?;
    fs::copy(repository.join("Cargo.lock"), package.join("Cargo.lock")).map(drop)
}

/// The seconds that the fastest of several builds takes, including the link.
fn best_time(package: &Path, name: &str, source: &str, profile: &str) -> io::Result<f64> {
    let build = || {
        // A newer source file makes Cargo build the program again.
        fs::write(package.join(format!("src/bin/{name}.rs")), source)?;
        let start = Instant::now();
        let status = Command::new(env!("CARGO"))
            .args(["build", "--quiet", "--bin", name, "--profile", profile, "--target-dir", "target"])
            .env("CARGO_INCREMENTAL", "0")
            .current_dir(package)
            .status()?;
        if !status.success() {
            return Err(io::Error::other(format!("`{name}` does not build: {status}")));
        }
        Ok(start.elapsed().as_secs_f64())
    };
    // This one also builds the dependencies.
    build()?;
    (0..ROUNDS).try_fold(f64::INFINITY, |best, _| Ok(best.min(build()?)))
}

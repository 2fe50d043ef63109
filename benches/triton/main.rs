//! Iris's side of `compare.py`: compiles kernels on request.
//!
//! Each line of input is `KERNEL TARGET`. Each line of output is a [`Reply`] in JSON.

#[path = "../../tests/models/kernels.rs"]
mod models;

use std::collections::BTreeMap;
use std::error::Error;
use std::time::Instant;

use iris::compiler::{Stage, Target};
use iris::kernel::Kernel;
use iris::kernels::catalog::{self, Variant};
use iris::kernels::transfer::GPU_TILE_BYTES;
use iris::prelude::*;
use iris_compiler::Compiler;
use serde::Serialize;

use models::{Exponential, attention, rms_norm, rms_norm_rows, softmax, softmax_rows};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Serialize)]
struct Reply {
    /// The kernel's generic arguments, which give the size of its tiles.
    generics: BTreeMap<String, String>,
    /// The assembly of each variant. The last is the one that a launch picks for aligned, disjoint buffers.
    variants: Vec<String>,
    /// The time to record the kernel's IR, which a process does only once.
    staging_seconds: f64,
    /// The time to compile all variants with no cache.
    compile_seconds: f64,
}

#[iris_kernel]
fn put_and_signal<const BLOCK: usize>(src: View<f32>, dst: Symmetric<f32>, signals: Signals, peer: Rank) {
    let at = program_id() * BLOCK;
    put_signal(src.tile::<BLOCK>(at), dst.tile::<BLOCK>(at), signals.at(program_id()), peer);
}

fn reduction<T: Float>(name: &str, tile: &str) -> Result<&'static Kernel> {
    Ok(match (name, tile) {
        ("softmax", "1x1024") => softmax::kernel::<T, 1024>(),
        ("softmax", "1x4096") => softmax::kernel::<T, 4096>(),
        ("softmax", "32x128") => softmax_rows::kernel::<T, 32, 128>(),
        ("rms_norm", "1x1024") => rms_norm::kernel::<T, 1024>(),
        ("rms_norm", "1x4096") => rms_norm::kernel::<T, 4096>(),
        ("rms_norm", "32x128") => rms_norm_rows::kernel::<T, 32, 128>(),
        _ => return Err(format!("there is no kernel {name} with tiles of {tile}").into()),
    }?)
}

/// A kernel of the library has the tiles that the library gives it on `target`.
fn instantiate(name: &str, target: Target) -> Result<&'static Kernel> {
    let library = [catalog::for_numbers::<f32>(), catalog::for_factors::<bf16, bf16>()].concat();
    let exponential = |name| if name == "exp" { Exponential::Accurate } else { Exponential::Approximate };
    Ok(match name.split('-').collect::<Vec<_>>()[..] {
        ["put_signal"] => put_and_signal::kernel::<{ GPU_TILE_BYTES / size_of::<f32>() }>()?,
        ["attention", "64", function] => attention::kernel::<128, 64, 64>(exponential(function))?,
        ["attention", "128", function] => attention::kernel::<128, 64, 128>(exponential(function))?,
        [name, "f32", tile] => reduction::<f32>(name, tile)?,
        [name, "bf16", tile] => reduction::<bf16>(name, tile)?,
        _ => {
            let found = library.iter().find(|(known, _)| *known == name);
            found.ok_or(format!("there is no kernel {name}"))?.1(Variant::usual(target))?
        }
    })
}

fn compile(compiler: &Compiler, name: &str, target: Target) -> Result<Reply> {
    let start = Instant::now();
    let kernel = instantiate(name, target)?;
    let mut variants = vec![kernel.ir(), kernel.fast_ir()];
    let staging_seconds = start.elapsed().as_secs_f64();
    variants.dedup_by(|a, b| std::ptr::eq(*a, *b));

    // A first launch also compiles each variant on a thread of its own.
    let start = Instant::now();
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            variants.iter().map(|ir| scope.spawn(|| compiler.compile(ir, target))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("the compiler panicked").map(drop))
    })?;
    let compile_seconds = start.elapsed().as_secs_f64();

    let variants =
        variants.iter().map(|ir| Ok(compiler.dump(ir, target, Stage::Asm)?)).collect::<Result<_>>()?;
    let generics = kernel.ir().specialization.iter().cloned().collect();
    Ok(Reply { generics, variants, staging_seconds, compile_seconds })
}

fn main() -> Result<()> {
    if !std::env::args().any(|argument| argument == "--serve") {
        println!("To compare Iris with Triton: pip install triton && python benches/triton/compare.py");
        return Ok(());
    }
    let compiler = Compiler { cache_dir: None, ..iris::Settings::from_env()?.compiler() };
    for line in std::io::stdin().lines() {
        let line = line?;
        let (name, target) = line.split_once(' ').ok_or(format!("expected KERNEL TARGET, not {line:?}"))?;
        println!("{}", serde_json::to_string(&compile(&compiler, name, target.parse()?)?)?);
    }
    Ok(())
}

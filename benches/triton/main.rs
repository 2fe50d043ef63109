//! Iris's side of `compare.py`: the same four kernels, compiled on request.
//!
//! Each line of input is `KERNEL TARGET FILE`. The assembly goes to the file, and the seconds that a compile with
//! no cache took go to standard output.

use std::error::Error;
use std::time::Instant;

use iris::compiler::Stage;
use iris::kernels::transfer;
use iris::prelude::*;
use iris_compiler::Compiler;

const BLOCK: usize = 1024;

#[iris_kernel]
fn put_and_signal(src: View<f32>, dst: Symmetric<f32>, signals: Signals, peer: Rank) {
    let at = program_id() * BLOCK;
    put_signal(src.tile::<BLOCK>(at), dst.tile::<BLOCK>(at), signals.at(program_id()), peer);
}

fn main() -> Result<(), Box<dyn Error>> {
    if !std::env::args().any(|argument| argument == "--serve") {
        println!("To compare Iris with Triton: pip install triton && python benches/triton/compare.py");
        return Ok(());
    }
    let compiler = Compiler { cache_dir: None, ..iris::Settings::from_env()?.compiler() };
    let (load, store) = (LoadCache::Default, StoreCache::Default);
    for line in std::io::stdin().lines() {
        let line = line?;
        let [name, target, file] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            return Err(format!("expected KERNEL TARGET FILE, not {line:?}").into());
        };
        let kernel = match name {
            "put" => transfer::put::kernel::<f32, BLOCK>(load, store)?,
            "get" => transfer::get::kernel::<f32, BLOCK>(load, store)?,
            "copy" => transfer::copy::kernel::<f32, BLOCK>(load, store)?,
            "put_signal" => put_and_signal::kernel()?,
            _ => return Err(format!("there is no kernel {name:?}").into()),
        };
        let (target, start) = (target.parse()?, Instant::now());
        compiler.compile(kernel.ir(), target)?;
        let seconds = start.elapsed().as_secs_f64();
        std::fs::write(file, compiler.dump(kernel.ir(), target, Stage::Asm)?)?;
        println!("{seconds}");
    }
    Ok(())
}

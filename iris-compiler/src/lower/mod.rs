//! Lowers tile IR to LLVM IR.
//!
//! [`emit`], [`vector`], [`flow`], [`memory`], [`atomic`] and [`assembly`] wrap LLVM's builder. [`arithmetic`],
//! [`cast`] and [`division`] give the pure operations their exact meaning. [`program`] lowers scalars and faults, and
//! [`control`] walks the kernel. Tiles and memory are left to [`cpu`] or [`gpu`].

mod arithmetic;
mod assembly;
mod atomic;
mod cast;
mod control;
mod cpu;
mod division;
mod emit;
mod flow;
mod gpu;
mod lines;
mod memory;
mod program;
mod reducer;
mod spin;
mod vector;

use inkwell::context::Context;
use inkwell::module::Module;

use crate::ir::Kernel;
use crate::passes::Model;
use crate::{Compiled, Provenance, Result, Target};
use emit::{Emitter, Ty, Val, ok, reject};
pub use gpu::{describe_layouts, schedule};
use program::Program;

/// A kernel as an LLVM module.
pub struct Lowered<'c> {
    pub module: Module<'c>,
    /// Everything that the launcher must know. Its `code` is still empty.
    pub compiled: Compiled,
}

/// Lowers a kernel that has been through the passes. Its faults will carry `fingerprint`.
pub fn lower<'c>(
    context: &'c Context,
    kernel: &Kernel,
    fingerprint: u64,
    target: Target,
) -> Result<Lowered<'c>> {
    let e = Emitter::new(context, target)?;
    // The prefix avoids the symbols of libraries, and every assembler accepts these letters.
    let name = kernel.name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let mut compiled = Compiled {
        target,
        code: Vec::new(),
        entry: format!("iris_kernel_{name}"),
        fingerprint,
        threads: 1,
        scratch_bytes: 0,
        shared_bytes: 0,
        provenance: Provenance::Compiler,
    };
    match target.model() {
        Model::Threads => gpu::lower(&e, kernel, &mut compiled)?,
        Model::Loops => cpu::lower(&e, kernel, &mut compiled),
    }
    Ok(Lowered { module: e.module, compiled })
}

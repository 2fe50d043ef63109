//! Tile IR to LLVM IR.
//!
//! [`emit`], [`vector`], [`flow`], [`memory`] and [`assembly`] wrap LLVM's builder. [`arithmetic`], [`cast`] and
//! [`division`] give the pure operations their exact meaning. [`program`] walks a kernel, and leaves tiles and memory
//! to [`cpu`] or [`gpu`].

mod arithmetic;
mod assembly;
mod cast;
mod cpu;
mod division;
mod emit;
mod flow;
mod gpu;
mod lines;
mod memory;
mod program;
mod spin;
mod vector;

use inkwell::context::Context;
use inkwell::module::Module;

use crate::ir::Kernel;
use crate::{Compiled, Result, Target};

/// A kernel as an LLVM module.
pub struct Lowered<'c> {
    pub module: Module<'c>,
    /// All that the launcher must know. Its `code` is still empty.
    pub compiled: Compiled,
}

/// Lowers a kernel that has been through the passes. Its faults will carry `fingerprint`. `stands_for` differs from
/// `target` only for simt: it is the GPU whose instructions and limits simt takes.
pub fn lower<'c>(
    context: &'c Context,
    kernel: &Kernel,
    fingerprint: u64,
    target: Target,
    stands_for: Target,
) -> Result<Lowered<'c>> {
    match target.warp() {
        Some(warp) => gpu::lower(context, kernel, fingerprint, target, stands_for, warp.width()),
        None => cpu::lower(context, kernel, fingerprint, target),
    }
}

/// The kernel's name as a symbol that every assembler takes and no library defines.
fn entry_name(kernel: &Kernel) -> String {
    format!("iris_kernel_{}", kernel.name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_"))
}

//! LLVM, opened at run time: finding it, binding to it, and taking a module to machine code.

mod backend;
mod library;
mod link;
mod locate;
mod process;
mod symbols;
#[cfg(test)]
mod tests;

pub(crate) use backend::{Backend, abandon, create_module, run_isolated};
pub use library::LlvmVersion;
pub(crate) use library::open;
pub(crate) use link::Linker;
pub(crate) use locate::LibraryFile;

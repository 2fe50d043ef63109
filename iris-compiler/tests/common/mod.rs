//! What several test binaries share.

use crate::iris_compiler::Compiler;

/// A compiler with no cache, and with the LLVM that `IRIS_LLVM` names, so that the suite can try another.
pub fn compiler() -> Compiler {
    let llvm = std::env::var_os("IRIS_LLVM").filter(|path| !path.is_empty()).map(Into::into);
    Compiler { llvm, ..Default::default() }
}

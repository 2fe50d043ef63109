//! What can go wrong in compiling a kernel.

use std::path::PathBuf;

use crate::Target;

/// The oldest major version of LLVM that works: the one whose C API inkwell is built for.
pub(crate) const MIN_LLVM_VERSION: u32 = 22;

/// A result whose error is the compiler's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a kernel could not be compiled or loaded.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel breaks a rule of the IR.
    #[error(transparent)]
    Invalid(#[from] crate::ir::VerifyError),
    /// No libLLVM was named, and no Rust toolchain has one.
    #[error(
        "cannot find libLLVM: {cause}. Install Rust with rustup, whose toolchains have one, or set IRIS_LLVM to a \
         libLLVM.so of version {MIN_LLVM_VERSION} or later, or IRIS_BUNDLE to a file from `iris bundle`"
    )]
    LlvmNotFound {
        /// Where Iris looked.
        cause: String,
    },
    /// The library does not open, is too old, or lacks something.
    #[error(
        "cannot use {} as libLLVM: {cause}. Set IRIS_LLVM to a libLLVM.so of version {MIN_LLVM_VERSION} or later, or \
         unset it to use the one in rustup's toolchain",
        path.display()
    )]
    LlvmUnusable {
        /// The library.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The linker is absent, or did not make a library.
    #[error("cannot link the kernel: {cause}. Set IRIS_LLD to a working rust-lld or ld.lld")]
    Linker {
        /// What happened.
        cause: String,
    },
    /// Someone else could put code in the cache folder.
    #[error(
        "refusing the kernel cache {}: {cause}, who could make this program run their code. Run `chmod go-w` on it if \
         it is yours, or set IRIS_CACHE_DIR to a folder of your own",
        path.display()
    )]
    CacheNotPrivate {
        /// The folder.
        path: PathBuf,
        /// Who else can write it.
        cause: String,
    },
    /// A file of kernels that were compiled ahead of time is absent, damaged or out of reach.
    #[error("cannot {action} the bundle {}: {cause}", path.display())]
    Bundle {
        /// `read` or `write`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What is wrong.
        cause: String,
    },
    /// The kernel is valid, but asks for more than the target has.
    #[error("kernel `{kernel}` cannot be compiled for {target}: {cause}")]
    Unsupported {
        /// The kernel's name.
        kernel: String,
        /// What it was compiled for.
        target: Target,
        /// The limit, and the remedy.
        cause: String,
    },
    /// Compiled host code could not be mapped into this process.
    #[error("cannot load the compiled kernel: {0}")]
    Load(String),
    /// LLVM rejected what Iris gave it.
    #[error("internal compiler error, please report it: {0}")]
    Internal(String),
}

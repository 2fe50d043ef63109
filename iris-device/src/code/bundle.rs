//! Gets a kernel's code from the bundle that `IRIS_BUNDLE` names.

use std::borrow::Cow;
use std::path::Path;

use iris_compiler::{Bundle, Compiled, Compiler, Error, Target, ir};

use iris_lang::kernel::Kernel;
use iris_observe::log::{self, Origin};

use crate::error::DeviceError;

/// The code for `kernel`, and the IR that it was made from. A kernel that the bundle lacks is compiled if this
/// machine has LLVM. Otherwise the bundle's variant that logs less is used, if it has one.
pub(crate) fn code_for(
    kernel: &'static Kernel,
    target: Target,
    path: &Path,
    bundle: &Bundle,
    compiler: &Compiler,
    origin: Origin,
) -> Result<(Compiled, Cow<'static, ir::Kernel>), DeviceError> {
    let ir = kernel.ir();
    if let Some(compiled) = bundle.find(ir, target) {
        return Ok((compiled, Cow::Borrowed(ir)));
    }
    let (title, file) = (ir.title(), path.display());
    match compiler.compile(ir, target) {
        Err(Error::LlvmNotFound { .. } | Error::LlvmUnusable { .. } | Error::Linker { .. }) => {}
        outcome => {
            let compiled = outcome?;
            log::warn!(origin, Compile, "{file} lacks `{title}` for {target}, so it was compiled now");
            return Ok((compiled, Cow::Borrowed(ir)));
        }
    }
    for quieter in kernel.variant().and_quieter().skip(1).filter_map(|variant| kernel.staged_as(variant).ok())
    {
        if let Some(compiled) = bundle.find(&quieter, target) {
            log::warn!(
                origin,
                Compile,
                "{file} lacks `{title}`, so it runs without some of its log lines or timeline events. `iris bundle \
                 --all-logs` includes them"
            );
            return Ok((compiled, Cow::Owned(quieter)));
        }
    }
    Err(DeviceError::NotBundled {
        hint: hint(bundle, ir, target),
        kernel: title,
        target,
        bundle: path.into(),
    })
}

/// The likeliest reason why the bundle lacks `kernel`.
fn hint(bundle: &Bundle, kernel: &ir::Kernel, target: Target) -> String {
    let title = kernel.title();
    let mut targets: Vec<_> =
        bundle.listings().filter(|it| it.title == title).map(|it| &*it.target).collect();
    targets.sort_unstable();
    targets.dedup();
    if targets.is_empty() {
        "The run that made it did not launch this kernel: bundle a run that does, or call `iris::bundle::include`".into()
    } else {
        format!(
            "It has one of that name for {}, which is for another machine, or older than this program: bundle this \
             program again, with `--target {target}`",
            targets.join(" and ")
        )
    }
}

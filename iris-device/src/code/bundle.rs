//! Gets a kernel's code from the bundle that `IRIS_BUNDLE` names.

use std::borrow::Cow;
use std::path::PathBuf;

use iris_compiler::{Bundle, Compiled, Compiler, Error, Target};
use iris_ir::ir;
use iris_lang::kernel::Kernel;
use iris_observe::log::{self, Origin};
use itertools::Itertools;

use crate::error::{DeviceError, Result};

pub(super) struct BundleFile {
    path: PathBuf,
    bundle: Bundle,
}

impl BundleFile {
    pub fn read(path: PathBuf) -> Result<Self> {
        Ok(Self { bundle: Bundle::read(&path)?, path })
    }

    pub fn best_target(&self, device: Target) -> Option<Target> {
        self.bundle.best_target(device)
    }

    /// The bundle's code for exactly this IR.
    pub fn find(&self, ir: &ir::Kernel, target: Target) -> Option<Compiled> {
        self.bundle.find(ir, target)
    }

    /// The code for `kernel`, and the IR that it was made from. A kernel that the bundle lacks is compiled if this
    /// machine has LLVM. Otherwise a variant of the kernel that logs less is used, if the bundle has one.
    pub fn find_or_compile(
        &self,
        kernel: &'static Kernel,
        target: Target,
        compiler: &Compiler,
        origin: Origin,
    ) -> Result<(Compiled, Cow<'static, ir::Kernel>)> {
        let ir = kernel.ir();
        if let Some(compiled) = self.bundle.find(ir, target) {
            return Ok((compiled, Cow::Borrowed(ir)));
        }
        let (title, file) = (ir.title(), self.path.display());
        match compiler.compile(ir, target) {
            Err(Error::LlvmNotFound { .. } | Error::LlvmUnusable { .. } | Error::Linker { .. }) => {}
            outcome => {
                let compiled = outcome?;
                log::warn!(origin, Compile, "{file} lacks `{title}` for {target}, so it was compiled now");
                return Ok((compiled, Cow::Borrowed(ir)));
            }
        }
        let mut quieter = kernel.variant().and_quieter().skip(1).flat_map(|it| kernel.staged_as(it));
        let Some(found) = quieter.find_map(|ir| Some((self.bundle.find(&ir, target)?, Cow::Owned(ir))))
        else {
            let (hint, bundle) = (self.hint(&title, target), self.path.clone());
            return Err(DeviceError::NotBundled { kernel: title, target, bundle, hint });
        };
        log::warn!(
            origin,
            Compile,
            "{file} lacks `{title}`, so it runs without some of its log lines or timeline events. `iris bundle \
             --all-logs` includes them"
        );
        Ok(found)
    }

    /// The likeliest reason why the bundle lacks the kernel with this `title`.
    fn hint(&self, title: &str, target: Target) -> String {
        let namesakes = self.bundle.listings().filter(|it| it.title == title);
        match namesakes.map(|it| &it.target).sorted().dedup().join(" and ") {
            targets if targets.is_empty() => {
                "The run that made it did not launch this kernel: bundle a run that does, \
                                              or call `iris::bundle::include`"
                    .into()
            }
            targets => format!(
                "It has one of that name for {targets}, which is for another machine, or older than this program: \
                 bundle this program again, with `--target {target}`"
            ),
        }
    }
}

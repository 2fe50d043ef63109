//! The text of a kernel at each stage of its compilation.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::Serialize;

use crate::ir::Kernel;
use crate::lower::describe_layouts;
use crate::passes::Pass;
use crate::{Compiler, Result, Target, UnknownName};

/// A point in compilation. It parses from, and prints as, the name of its artifact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Stage {
    /// `ir_pre_fusion`: the tile IR as the kernel's function recorded it.
    IrPreFusion,
    /// The tile IR after one pass, under that pass's name.
    After(Pass),
    /// `ir_post_fusion`: the tile IR after all passes.
    IrPostFusion,
    /// `layouts`: for a GPU, that IR with the layout of each tile, and with the conversions between layouts.
    Layouts,
    /// `llvm_ir`: optimised LLVM IR.
    LlvmIr,
    /// `asm`: PTX, or AMD or x86 assembly.
    Asm,
}

/// Every stage of one compilation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Artifacts {
    /// In the order of compilation. A pass that runs twice is here twice.
    pub stages: Vec<(Stage, String)>,
    /// What the code needs to run.
    pub resources: Resources,
}

/// What one program takes from its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Resources {
    /// The threads in its block.
    pub threads: u32,
    /// The static shared memory of its block.
    pub shared_bytes: usize,
    /// The working memory that it needs from its launcher.
    pub scratch_bytes: usize,
    /// The vector registers of each thread. Known only for AMD: NVIDIA's driver allocates them when it loads the PTX.
    pub registers: Option<u32>,
    /// The scalar registers of each wavefront, on AMD.
    pub scalar_registers: Option<u32>,
    /// Spilled registers of both kinds, on AMD.
    pub spills: Option<u32>,
}

impl Compiler {
    /// The text of one stage. It needs no device, ignores the cache, and opens LLVM only for the last two stages.
    pub fn dump(&self, kernel: &Kernel, target: Target, stage: Stage) -> Result<String> {
        let (stages, fused) = self.tile_stages(kernel, target, |other| other == stage)?;
        match stage {
            Stage::LlvmIr | Stage::Asm => {
                self.with_module(kernel, fused, target, move |backend, lowered| match stage {
                    Stage::Asm => backend.assembly(lowered.module),
                    _ => Ok(lowered.module.to_string()),
                })
            }
            _ if stages.is_empty() => {
                Ok(format!("// {stage} does not run for {target} with these settings\n"))
            }
            _ => Ok(stages.into_iter().map(|(_, text)| text).join("\n")),
        }
    }

    /// Every stage, from one compilation.
    pub fn artifacts(&self, kernel: &Kernel, target: Target) -> Result<Artifacts> {
        let (mut stages, fused) = self.tile_stages(kernel, target, |_| true)?;
        self.with_module(kernel, fused, target, |backend, lowered| {
            stages.push((Stage::LlvmIr, lowered.module.to_string()));
            let assembly = backend.assembly(lowered.module)?;
            let note = |key| amd_note(&assembly, key);
            let resources = Resources {
                threads: lowered.compiled.threads,
                shared_bytes: lowered.compiled.shared_bytes,
                scratch_bytes: lowered.compiled.scratch_bytes,
                registers: note(".vgpr_count:"),
                scalar_registers: note(".sgpr_count:"),
                spills: note(".vgpr_spill_count:").zip(note(".sgpr_spill_count:")).map(|(v, s)| v + s),
            };
            stages.push((Stage::Asm, assembly));
            Ok(Artifacts { stages, resources })
        })
    }

    /// Runs the passes, printing the stages that are `wanted`.
    fn tile_stages(
        &self,
        kernel: &Kernel,
        target: Target,
        wanted: impl Fn(Stage) -> bool,
    ) -> Result<(Vec<(Stage, String)>, Kernel)> {
        let mut stages = Vec::new();
        let print = |stage, title: &str, kernel: &Kernel| {
            wanted(stage).then(|| (stage, format!("{title}\n{kernel}")))
        };
        let fused = self.run_passes(kernel, target, &mut |pass, kernel| {
            stages.extend(print(Stage::After(pass), &format!("AFTER PASS {pass}"), kernel));
        })?;
        // The input is printed last, because only the passes verify that it is well formed enough to print.
        stages.splice(..0, print(Stage::IrPreFusion, "BEFORE FUSION", kernel));
        stages.extend(print(Stage::IrPostFusion, "AFTER FUSION", &fused));
        if wanted(Stage::Layouts) && target.gpu().is_some() {
            stages.push((Stage::Layouts, format!("WITH LAYOUTS\n{}", describe_layouts(&fused, target))));
        }
        Ok((stages, fused))
    }
}

/// A number from the metadata at the end of AMD assembly.
fn amd_note(assembly: &str, key: &str) -> Option<u32> {
    assembly.lines().rev().find_map(|line| line.trim_start().strip_prefix(key)?.trim().parse().ok())
}

impl Stage {
    /// Every stage, in the order of compilation.
    pub fn all() -> impl Iterator<Item = Self> {
        let passes = Pass::ALL.iter().copied().map(Self::After);
        [Self::IrPreFusion].into_iter().chain(passes).chain([
            Self::IrPostFusion,
            Self::Layouts,
            Self::LlvmIr,
            Self::Asm,
        ])
    }

    /// The name that users type.
    pub fn name(self) -> &'static str {
        match self {
            Self::After(pass) => pass.name(),
            other => other.into(),
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Stage {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        UnknownName::find("stage", text, Self::all())
    }
}

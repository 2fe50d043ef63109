//! The modules and artifacts that `IRIS_LOGS` can name.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

use super::LevelFilter;

/// Declares an enum whose variants each have a name and a description, which is also their documentation.
macro_rules! registry {
    ($(#[$doc:meta])* $ty:ident with targets { $($variant:ident = $name:literal: $description:literal,)* }) => {
        registry! { $(#[$doc])* $ty { $($variant = $name: $description,)* } }

        impl $ty {
            /// The target of its `tracing` events.
            pub const fn target(self) -> &'static str {
                match self { $(Self::$variant => concat!("iris::", $name),)* }
            }
        }
    };
    ($(#[$doc:meta])* $ty:ident { $($variant:ident = $name:literal: $description:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum $ty { $(#[doc = $description] $variant,)* }

        impl $ty {
            /// All of them, in the order of their declaration.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in `IRIS_LOGS` and in log lines.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// What `IRIS_LOGS=help` says of it.
            pub const fn description(self) -> &'static str {
                match self { $(Self::$variant => $description,)* }
            }
        }
    };
}

registry! {
    /// A part of Iris that has a log level of its own.
    Module with targets {
        World = "world": "how ranks meet and part",
        Heap = "heap": "the symmetric heap, peers' mappings, allocation and freeing",
        Device = "device": "devices, their memory and capabilities, and driver errors",
        Compile = "compile": "compiles and cache hits",
        Launch = "launch": "each launch, with its grid and arguments",
        Kernel = "kernel": "lines written inside kernels",
        Transfer = "transfer": "put, get and copy of whole buffers",
        Collective = "collective": "barriers, collectives and fused operations",
        Timeline = "timeline": "the trace file and profilers",
        App = "app": "the application's own lines and entry points",
    }
}

registry! {
    /// Something that can be logged about each kernel, at its first launch on a rank.
    Artifact {
        IrPreFusion = "ir_pre_fusion": "the tile IR before fusion",
        IrPostFusion = "ir_post_fusion": "the tile IR that is lowered to LLVM",
        Passes = "passes": "the tile IR after each pass",
        LlvmIr = "llvm_ir": "the optimised LLVM IR",
        Asm = "asm": "PTX, AMD assembly or host assembly",
        Recompiles = "recompiles": "why a kernel was compiled again",
    }
}

/// Which artifacts are logged, and which modules have a level of their own. It parses from `IRIS_LOGS`'s syntax.
///
/// ```
/// use iris_runtime::log::{Artifact, Level, Logs, Module};
///
/// let logs = Logs::new().artifact(Artifact::Asm).module(Module::Heap, Level::DEBUG);
/// assert_eq!("asm,+heap".parse(), Ok(logs));
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Logs {
    // Arrays, indexed by the enums. Every user's crate would compile the code that drops a set or a map in `Settings`.
    pub(super) artifacts: [bool; Artifact::ALL.len()],
    pub(super) levels: [Option<LevelFilter>; Module::ALL.len()],
}

impl Logs {
    /// No artifact, and every module at the general level.
    pub const fn new() -> Self {
        Self { artifacts: [false; _], levels: [None; _] }
    }

    /// Also logs `artifact`, whatever the levels are.
    #[must_use]
    pub fn artifact(mut self, artifact: Artifact) -> Self {
        self.artifacts[artifact as usize] = true;
        self
    }

    /// Gives `module` a level of its own.
    #[must_use]
    pub fn module(mut self, module: Module, level: impl Into<LevelFilter>) -> Self {
        self.levels[module as usize] = Some(level.into());
        self
    }

    /// Adds one item of the comma-separated list.
    fn with_item(self, item: &str) -> Result<Self, ParseLogsError> {
        let (name, level) = if let Some((name, level)) = item.split_once('=') {
            (name, Some(parse_level(level).map_err(ParseLogsError)?))
        } else if let Some(name) = item.strip_prefix('+') {
            (name, Some(LevelFilter::DEBUG))
        } else if let Some(name) = item.strip_prefix('-') {
            (name, Some(LevelFilter::ERROR))
        } else {
            (item, None)
        };
        let name = name.trim();
        let module_level = level.unwrap_or(LevelFilter::INFO);
        let module = Module::ALL.iter().copied().find(|module| module.name() == name);
        match (name, module, Artifact::ALL.iter().copied().find(|artifact| artifact.name() == name)) {
            ("all", ..) => {
                Ok(Module::ALL.iter().fold(self, |logs, &module| logs.module(module, module_level)))
            }
            (_, Some(module), _) => Ok(self.module(module, module_level)),
            (_, _, Some(artifact)) if level.is_none() || item.starts_with('+') => Ok(self.artifact(artifact)),
            (_, _, Some(_)) => Err(ParseLogsError(format!(
                "the artifact {name} has no level, and is on or off: write `{name}`, or leave it out"
            ))),
            ("help", ..) => Err(ParseLogsError(help())),
            _ => Err(ParseLogsError(format!("unknown artifact or module {name:?}; {}", help()))),
        }
    }
}

/// Text that is not in `IRIS_LOGS`'s syntax, or that asks for `help`. The message lists the valid names.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseLogsError(String);

impl FromStr for Logs {
    type Err = ParseLogsError;

    fn from_str(text: &str) -> Result<Self, ParseLogsError> {
        let text = text.to_ascii_lowercase();
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).try_fold(Self::new(), Self::with_item)
    }
}

impl fmt::Display for Logs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let artifacts = Artifact::ALL.iter().filter(|&&artifact| self.artifacts[artifact as usize]);
        let levels = Module::ALL.iter().filter_map(|&module| Some((module, self.levels[module as usize]?)));
        let modules = levels.map(|(module, level)| match level {
            LevelFilter::DEBUG => format!("+{}", module.name()),
            LevelFilter::INFO => module.name().into(),
            LevelFilter::ERROR => format!("-{}", module.name()),
            _ => format!("{}={level}", module.name()),
        });
        f.write_str(&artifacts.map(|artifact| artifact.name().to_owned()).chain(modules).join(","))
    }
}

impl fmt::Debug for Logs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Logs({self})")
    }
}

fn help() -> String {
    let row = |name: &str, description: &str| format!("\n  {name:16}{description}");
    format!(
        "give a comma list of these names, such as `ir_post_fusion,asm,+heap`.\n\nArtifacts:{}\n\n\
         Modules (`+name` is DEBUG, `name` INFO, `-name` ERROR; or `name=LEVEL`):{}{}",
        Artifact::ALL.iter().map(|artifact| row(artifact.name(), artifact.description())).join(""),
        Module::ALL.iter().map(|module| row(module.name(), module.description())).join(""),
        row("all", "every module")
    )
}

/// Parses a level as users type it. The error lists the valid names.
pub fn parse_level(text: &str) -> Result<LevelFilter, String> {
    match &*text.trim().to_ascii_lowercase() {
        "trace" => Ok(LevelFilter::TRACE),
        "debug" => Ok(LevelFilter::DEBUG),
        "info" => Ok(LevelFilter::INFO),
        "warn" | "warning" => Ok(LevelFilter::WARN),
        "error" => Ok(LevelFilter::ERROR),
        "off" => Ok(LevelFilter::OFF),
        _ => Err("unknown level; the levels are trace, debug, info, warn (or warning), error, off".into()),
    }
}

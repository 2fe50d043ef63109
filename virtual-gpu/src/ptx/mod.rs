//! Reads PTX text into kernels that the machine can run.
//!
//! `parser` reads directives and statements. `decode` turns each statement into an [`Instruction`], through one module
//! for each family of opcodes. To add an instruction, give it an arm in one of those; if it is more than arithmetic,
//! also give it an [`Op`] for the machine to execute.

mod access;
mod bulk;
mod calls;
mod convert;
mod decode;
mod float;
mod instruction;
mod integer;
mod lexer;
mod parser;
mod registers;
mod rounding;
mod symbols;
mod synchronize;
mod target;
mod types;
mod warpgroup;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

pub use instruction::*;
pub use rounding::Format;
use target::Target;

use crate::Error;

/// The kernels of one PTX text.
pub struct Module {
    /// The major and minor numbers of `.version`.
    pub(crate) version: (u32, u32),
    pub(crate) target: Target,
    kernels: Vec<Arc<Kernel>>,
}

impl Module {
    /// Reads every kernel of `ptx`. An instruction, modifier or directive that the interpreter does not know is an
    /// error.
    pub fn parse(ptx: &str) -> Result<Self, Error> {
        parser::parse(ptx)
    }

    /// The `.entry` of this name.
    pub fn kernel(&self, name: &str) -> Result<&Arc<Kernel>, Error> {
        let kernel = self.kernels.iter().find(|kernel| kernel.name == name);
        kernel.ok_or_else(|| Error::Launch(format!("the module has no entry `{name}`")))
    }
}

/// One `.entry`, decoded.
#[derive(Default)]
pub struct Kernel {
    pub(crate) name: String,
    pub(crate) target: Target,
    /// Where each parameter is in the parameter space.
    pub(crate) parameters: Vec<Range<usize>>,
    /// `.reqntid`.
    pub(crate) required_block: Option<[u32; 3]>,
    /// The product of `.maxntid`.
    pub(crate) max_threads: Option<u32>,
    /// Static shared memory, up to where the dynamic part starts.
    pub(crate) shared_bytes: u32,
    pub(crate) local_bytes: u32,
    /// An estimate of the 32-bit registers that ptxas would give a thread.
    pub(crate) registers: u32,
    /// Whether it has a `wgmma` or a `setmaxnreg`.
    pub(crate) uses_warpgroups: bool,
    /// Whether it has a `cp.async`, a bulk copy or a `wgmma`.
    pub(crate) has_async_accesses: bool,

    pub(crate) instructions: Vec<Instruction>,
    /// How many [`Slot::Register`]s a warp needs.
    pub(crate) slots: usize,
    pub(crate) constants: Vec<Lanes>,
    /// The registers that are filled before the first instruction.
    pub(crate) specials: Vec<(Special, Slot)>,
    /// The module's `.const` variables, and its `.global` ones that have initial values. Kernels may only read them.
    pub(crate) tables: Vec<u8>,
    /// The size of the module's other `.global` variables. Its kernels share this `Arc`, which identifies the module.
    pub(crate) variable_bytes: Arc<usize>,
    pub(crate) source: Arc<Source>,
}

/// What error messages quote.
#[derive(Default)]
pub struct Source {
    text: String,
    /// The paths of `.file`, by number.
    files: HashMap<u32, String>,
}

impl Kernel {
    /// Whether it has a `nanosleep`, as a kernel that waits for another one does.
    pub(crate) fn can_sleep(&self) -> bool {
        self.instructions.iter().any(|instruction| matches!(instruction.op, Op::Sleep))
    }

    /// The instruction's text and line, and the line that it was compiled from.
    pub(crate) fn describe(&self, pc: usize) -> String {
        let Instruction { line, origin, .. } = self.instructions[pc];
        let text = self.source.text.lines().nth(line as usize - 1).unwrap_or_default();
        let origin =
            origin.and_then(|(file, line)| Some(format!(", from {}:{line}", self.source.files.get(&file)?)));
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        format!("`{text}` (line {line} of the PTX{})", origin.unwrap_or_default())
    }
}

/// A problem with the text, before its line is known.
type Parsed<T = ()> = Result<T, String>;

//! Reads a module's directives, and the statements of its kernels.

use std::collections::HashMap;
use std::sync::Arc;

use super::calls::{self, Callee};
use super::decode::{self, Literal, Operand, Statement};
use super::lexer::{self, Lexer};
use super::symbols::{LabelUse, Symbols, Variable};
use super::types::Type;
use super::{
    Collective, Instruction, Kernel, Module, Op, Parsed, Source, Space, Target, VARIABLE_WINDOW, Warpgroup,
    registers,
};
use crate::Error;
use crate::arch::{MAX_BLOCK_THREADS, MAX_THREAD_REGISTERS, MULTIPROCESSOR_REGISTERS};

/// The registers that ptxas needs beside a kernel's own values: for addresses, the stack and the like.
const SPARE_REGISTERS: u32 = 8;

#[derive(Default)]
struct Parser<'a> {
    lexer: Lexer<'a>,
    version: (u32, u32),
    target: Target,
    /// The size of the `.global` variables that start as zeros.
    variable_bytes: usize,
    variables: Vec<(&'a str, Variable)>,
    functions: HashMap<&'a str, Callee<'a>>,
    kernels: Vec<Kernel>,
    /// The current kernel's branches, each with the index of its instruction.
    branches: Vec<(usize, LabelUse)>,
    source: Source,
}

pub fn parse(ptx: &str) -> Result<Module, Error> {
    let source = Source { text: ptx.into(), ..Source::default() };
    let mut parser = Parser { lexer: Lexer::new(ptx), source, ..Parser::default() };
    parser.module().map_err(|problem| Error::Ptx { line: parser.lexer.line, problem })?;
    let (source, variable_bytes) = (Arc::new(parser.source), Arc::new(parser.variable_bytes));
    let kernels = parser.kernels.into_iter().map(|kernel| {
        Arc::new(Kernel { source: source.clone(), variable_bytes: variable_bytes.clone(), ..kernel })
    });
    Ok(Module { version: parser.version, target: parser.target, kernels: kernels.collect() })
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Parsed {
        self.lexer.expect(".version")?;
        let version = self.lexer.take();
        let numbers =
            version.split_once('.').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        self.version = numbers.ok_or_else(|| format!("`{version}` is not a version"))?;
        self.lexer.expect(".target")?;
        let target = self.lexer.take();
        self.target = Target::named(target).ok_or_else(|| format!("the target `{target}` is not known"))?;
        if self.lexer.eat(",") {
            self.lexer.expect("debug")?;
        }
        self.lexer.expect(".address_size")?;
        self.lexer.expect("64")?;
        let mut entries = Vec::new();
        loop {
            match self.lexer.take() {
                "" => break,
                // Linkage means nothing within one module.
                ".visible" | ".weak" | ".extern" => {}
                ".entry" => {
                    entries.push(self.lexer.clone());
                    self.lexer.skip_declaration()?;
                }
                ".func" => self.functions.extend(calls::function(&mut self.lexer)?),
                // Sections hold debugging data.
                ".section" => self.lexer.skip_declaration()?,
                ".file" => {
                    self.source.files.insert(self.lexer.count()?, self.lexer.take().trim_matches('"').into());
                    self.lexer.skip_line();
                }
                space @ (".shared" | ".global" | ".const") => self.module_variable(space)?,
                other => return Err(format!("the directive `{other}` is not known")),
            }
        }
        // Read the kernels last, since a kernel may call a function that comes after it.
        entries.into_iter().try_for_each(|entry| {
            let name = entry.clone().take();
            self.lexer = entry;
            self.entry().map_err(|problem| format!("{problem} (in kernel `{name}`)"))
        })
    }

    fn module_variable(&mut self, directive: &str) -> Parsed {
        let space = if directive == ".shared" { Space::Shared } else { Space::Global };
        let (name, mut variable) = variable(&mut self.lexer, space)?;
        if directive == ".global" && variable.initial.is_empty() {
            let start = self.variable_bytes.next_multiple_of(variable.alignment as usize);
            self.variable_bytes = start + variable.bytes.unwrap_or(0) as usize;
            variable.address = Some(VARIABLE_WINDOW + start as u64);
        }
        self.variables.push((name, variable));
        self.lexer.expect(";")
    }

    fn entry(&mut self) -> Parsed {
        let kernel = Kernel { name: self.lexer.take().into(), target: self.target, ..Kernel::default() };
        let mut symbols = Symbols::new(kernel, &self.variables);
        if self.lexer.eat("(") {
            self.lexer.list(")", |lexer| {
                lexer.expect(".param")?;
                let (name, parameter) = variable(lexer, Space::Parameter)?;
                symbols.declare_variable(name, parameter)
            })?;
        }
        let max_registers = self.launch_bounds(&mut symbols.kernel)?;
        self.body(&mut symbols, 0)?;
        for (index, label) in self.branches.drain(..) {
            symbols.kernel.instructions[index].op = Op::Branch(symbols.targets(&label)?);
        }
        let line = self.lexer.line;
        let exit = Instruction { line, ..Instruction::new(Op::Exit, Vec::new(), Vec::new()) };
        symbols.kernel.instructions.push(exit);
        symbols.place_dynamic_shared();
        let Symbols { mut kernel, registers, .. } = symbols;
        let live = registers::allocate(&mut kernel, &registers);
        let sets_registers = kernel.instructions.iter().any(|instruction| {
            matches!(instruction.op, Op::Collective(Collective::Warpgroup(Warpgroup::SetRegisters { .. })))
        });
        // The warps of such a kernel share out what they start with, so they start with all that the bounds allow.
        kernel.registers =
            if sets_registers { max_registers } else { (live + SPARE_REGISTERS).min(max_registers) };
        self.kernels.push(kernel);
        Ok(())
    }

    /// Reads the directives before the body. Returns how many registers they allow a thread; ptxas would spill the
    /// rest.
    fn launch_bounds(&mut self, kernel: &mut Kernel) -> Parsed<u32> {
        let (mut blocks, mut registers) = (1, MAX_THREAD_REGISTERS);
        loop {
            match self.lexer.take() {
                ".reqntid" => kernel.required_block = Some(self.block_size()?),
                ".maxntid" => kernel.max_threads = Some(self.block_size()?.iter().product()),
                ".minnctapersm" => blocks = self.lexer.count()?.clamp(1, 32),
                ".maxnreg" => registers = self.lexer.count()?,
                "{" => break,
                other => return Err(format!("the directive `{other}` is not known")),
            }
        }
        let threads = kernel.required_block.map(|block| block.iter().product()).or(kernel.max_threads);
        let share = MULTIPROCESSOR_REGISTERS / (threads.unwrap_or(1).next_multiple_of(32) * blocks);
        Ok(registers.min(share / 8 * 8).max(SPARE_REGISTERS))
    }

    fn block_size(&mut self) -> Parsed<[u32; 3]> {
        let mut size = [self.lexer.count()?, 1, 1];
        for axis in &mut size[1..] {
            if self.lexer.eat(",") {
                *axis = self.lexer.count()?;
            }
        }
        match size.iter().fold(1_u32, |product, &axis| product.saturating_mul(axis)) {
            1..=MAX_BLOCK_THREADS => Ok(size),
            _ => Err(format!("no block has the size {size:?}")),
        }
    }

    /// Reads the statements of a kernel, or of a function that is `depth` calls below it.
    fn body(&mut self, symbols: &mut Symbols, depth: usize) -> Parsed {
        let mut origin = None;
        loop {
            match self.lexer.take() {
                "" => return Err("the text ends inside a kernel".into()),
                "{" => symbols.open_scope(),
                "}" if symbols.close_scope() => {}
                "}" => return Ok(()),
                ";" => {}
                ".loc" => {
                    origin = Some((self.lexer.count()?, self.lexer.count()?)).filter(|&(_, line)| line != 0);
                    self.lexer.skip_line();
                }
                // Advice to ptxas, such as "nounroll", which changes no result.
                ".pragma" => self.lexer.skip_declaration()?,
                ".reg" => {
                    let ty = self.lexer.take();
                    self.registers(ty, symbols)?;
                }
                word if word.starts_with(".reg.") => self.registers(&word[".reg".len()..], symbols)?,
                space @ (".shared" | ".local" | ".param") => {
                    let space = if space == ".shared" { Space::Shared } else { Space::Local };
                    let (name, variable) = variable(&mut self.lexer, space)?;
                    symbols.declare_variable(name, variable)?;
                }
                "call" | "call.uni" => self.call(symbols, depth + 1)?,
                word if word.starts_with('.') => return Err(format!("the directive `{word}` is not known")),
                label if self.lexer.eat(":") => match self.lexer.eat(".branchtargets") {
                    true => symbols.declare_branch_targets(
                        label,
                        self.lexer.list(";", |lexer| Ok(lexer.take().into()))?,
                    )?,
                    false => symbols.declare_label(label)?,
                },
                first => {
                    let (line, statement) = (self.lexer.line, self.statement(first)?);
                    let statement = if depth > 0 { calls::redirect_return(statement) } else { statement };
                    let (instruction, label) = decode::decode(statement, symbols)?;
                    let instructions = &mut symbols.kernel.instructions;
                    self.branches.extend(label.map(|label| (instructions.len(), label)));
                    instructions.push(Instruction { line, origin, ..instruction });
                }
            }
        }
    }

    fn call(&mut self, symbols: &mut Symbols, depth: usize) -> Parsed {
        let (name, actuals) = calls::call(&mut self.lexer)?;
        let callee = self.functions.get(name).cloned();
        let Callee { formals, body } =
            callee.ok_or_else(|| format!("the module does not define the function `{name}`"))?;
        if depth > calls::MAX_DEPTH {
            return Err(format!("`{name}` is recursive, which the virtual GPU cannot run"));
        }
        let (caller, rest) =
            (symbols.enter_callee(&formals, &actuals)?, std::mem::replace(&mut self.lexer, body));
        self.body(symbols, depth)?;
        symbols.declare_label(calls::RETURN)?;
        symbols.return_to(caller);
        self.lexer = rest;
        Ok(())
    }

    /// Reads names, and runs of names such as `%r<8>`.
    fn registers(&mut self, ty: &str, symbols: &mut Symbols) -> Parsed {
        let ty = ty
            .strip_prefix('.')
            .and_then(Type::named)
            .ok_or_else(|| format!("the type `{ty}` is not known"))?;
        let declare = |lexer: &mut Lexer<'a>| {
            let name = lexer.take();
            if !lexer.eat("<") {
                return symbols.declare_register(name.into(), ty);
            }
            (0..lexer.count()?)
                .try_for_each(|index| symbols.declare_register(format!("{name}{index}"), ty))?;
            lexer.expect(">")
        };
        self.lexer.list(";", declare).map(drop)
    }

    fn statement(&mut self, first: &'a str) -> Parsed<Statement<'a>> {
        let (guard, name) = match first {
            "@" => (Some(operand(&mut self.lexer)?), self.lexer.take()),
            _ => (None, first),
        };
        Ok(Statement { guard, name, operands: self.lexer.list(";", operand)? })
    }
}

/// Reads the part of a variable's declaration that follows its state space.
pub fn variable<'a>(lexer: &mut Lexer<'a>, space: Space) -> Parsed<(&'a str, Variable)> {
    let (mut ty, mut alignment, mut is_pointer) = (None, 1, false);
    let name = loop {
        match lexer.take() {
            ".align" if is_pointer => _ = lexer.count()?,
            ".align" => alignment = lexer.count()?.max(1),
            // What follows describes the memory that the parameter points to.
            ".ptr" => is_pointer = true,
            ".global" if is_pointer => {}
            word => match word.strip_prefix('.') {
                Some(name) => ty = Some(Type::named(name).ok_or_else(|| format!("`{word}` is not known"))?),
                None => break word,
            },
        }
    };
    let size = ty.ok_or_else(|| format!("`{name}` has no type"))?.bytes();
    let mut bytes = Some(size as u32);
    while lexer.eat("[") {
        if space == Space::Shared && lexer.eat("]") {
            bytes = None;
            break;
        }
        let length = lexer.count()?;
        bytes = bytes.and_then(|bytes| bytes.checked_mul(length)).filter(|&bytes| bytes <= 1 << 24);
        bytes.ok_or_else(|| format!("`{name}` is larger than 16 MiB"))?;
        lexer.expect("]")?;
    }
    let values = match lexer.eat("=") {
        true if lexer.eat("{") => lexer.list("}", literal)?,
        true => vec![literal(lexer)?],
        false => vec![],
    };
    let initial: Vec<u8> =
        values.iter().flat_map(|value| value.bits().to_le_bytes().into_iter().take(size)).collect();
    if initial.len() > bytes.unwrap_or(0) as usize {
        return Err(format!("`{name}` has too many initial values"));
    }
    Ok((name, Variable { space, alignment: alignment.max(size as u32), bytes, initial, address: None }))
}

fn operand<'a>(lexer: &mut Lexer<'a>) -> Parsed<Operand<'a>> {
    if lexer.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
        return literal(lexer).map(Operand::Literal);
    }
    Ok(match lexer.take() {
        "!" => Operand::Not(lexer.take()),
        "{" => Operand::Vector(lexer.list("}", operand)?),
        "[" => {
            let base = Box::new(operand(lexer)?);
            let offset = if lexer.eat("+") || lexer.peek() == "-" { literal(lexer)?.bits() } else { 0 };
            let address = match lexer.eat(",") {
                true => Operand::Tensor(base, offset, Box::new(operand(lexer)?)),
                false => Operand::Address(base, offset),
            };
            lexer.expect("]").map(|()| address)?
        }
        name if lexer.eat("|") => Operand::Pair(name, lexer.take()),
        name => Operand::Name(name),
    })
}

fn literal(lexer: &mut Lexer<'_>) -> Parsed<Literal> {
    let (is_negative, token) = (lexer.eat("-"), lexer.take());
    let literal = match token.as_bytes() {
        [b'0', b'f' | b'F', ..] => u32::from_str_radix(&token[2..], 16)
            .ok()
            .map(|bits| Literal::F32(bits ^ u32::from(is_negative) << 31)),
        [b'0', b'd' | b'D', ..] => u64::from_str_radix(&token[2..], 16)
            .ok()
            .map(|bits| Literal::F64(bits ^ u64::from(is_negative) << 63)),
        _ if token.contains('.') => {
            token.parse().ok().map(|value: f64| Literal::F64(value.to_bits() ^ u64::from(is_negative) << 63))
        }
        _ => lexer::integer(token).map(|n| Literal::Integer(if is_negative { n.wrapping_neg() } else { n })),
    };
    literal.ok_or_else(|| format!("expected a number, found `{token}`"))
}

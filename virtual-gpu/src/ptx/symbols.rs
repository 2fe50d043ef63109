//! The names that a kernel can use: registers, variables and labels, in nested scopes.

use std::collections::HashMap;

use super::types::Type;
use super::{Kernel, Parsed, Slot, Space, Special, TABLE_WINDOW, WARP_SIZE};
use crate::arch::RESERVED_SHARED_BYTES;

/// The outermost scope.
const MODULE: usize = 0;

/// A declaration in a state space.
#[derive(Clone)]
pub struct Variable {
    /// `Global` stands for `.const` too.
    pub space: Space,
    pub alignment: u32,
    /// None for the `.extern` array that is a block's dynamic shared memory.
    pub bytes: Option<u32>,
    pub initial: Vec<u8>,
    /// Where it is, if all the module's kernels share it.
    pub address: Option<u64>,
}

#[derive(Clone)]
enum Symbol {
    Register(u32),
    /// A variable with no address yet. It gets one at its first use, so that a kernel's memory holds only the variables
    /// that the kernel uses.
    Unplaced(Variable),
    Placed(Space, Slot),
    /// The index of an instruction.
    Label(u32),
    BranchTargets(Vec<String>),
}

#[derive(Clone, Default)]
struct Scope {
    parent: Option<usize>,
    symbols: HashMap<String, Symbol>,
}

/// A use of a label, which may be defined later.
pub struct LabelUse {
    scope: usize,
    name: String,
}

/// The names and the state of the kernel that is being parsed.
pub struct Symbols {
    pub kernel: Kernel,
    /// The declared type of each register.
    pub registers: Vec<Type>,
    scopes: Vec<Scope>,
    current: usize,
    constants: HashMap<u64, Slot>,
    /// The constant for the address of dynamic shared memory, and its alignment.
    dynamic_shared: Option<(u32, u32)>,
}

impl Symbols {
    pub fn new(kernel: Kernel, module_variables: &[(&str, Variable)]) -> Self {
        let mut symbols = Self {
            kernel,
            registers: Vec::new(),
            scopes: vec![Scope::default()],
            current: MODULE,
            constants: HashMap::new(),
            dynamic_shared: None,
        };
        for (name, variable) in module_variables {
            symbols.scopes[MODULE].symbols.insert((*name).into(), Symbol::Unplaced(variable.clone()));
        }
        symbols.open_scope();
        symbols
    }

    pub fn open_scope(&mut self) {
        self.scopes.push(Scope { parent: Some(self.current), symbols: HashMap::new() });
        self.current = self.scopes.len() - 1;
    }

    /// Closes the innermost scope. Returns false if that was the scope of the kernel or the callee itself.
    pub fn close_scope(&mut self) -> bool {
        match self.scopes[self.current].parent {
            None | Some(MODULE) => false,
            Some(parent) => {
                self.current = parent;
                true
            }
        }
    }

    /// Opens a callee's scope, in which each of its `formals` stands for one of the caller's variables. Gives the
    /// caller's scope.
    pub fn enter_callee(&mut self, formals: &[&str], actuals: &[&str]) -> Parsed<usize> {
        if formals.len() != actuals.len() {
            return Err(format!("the callee has {} parameters and results", formals.len()));
        }
        let mut symbols = HashMap::new();
        for (formal, actual) in formals.iter().zip(actuals) {
            let (space, address) =
                self.variable(actual).ok_or_else(|| format!("`{actual}` is not a parameter"))?;
            symbols.insert((*formal).into(), Symbol::Placed(space, address));
        }
        self.scopes.push(Scope { parent: Some(MODULE), symbols });
        Ok(std::mem::replace(&mut self.current, self.scopes.len() - 1))
    }

    pub fn return_to(&mut self, caller: usize) {
        self.current = caller;
    }

    fn define(&mut self, name: String, symbol: Symbol) -> Parsed {
        let symbols = &mut self.scopes[self.current].symbols;
        if symbols.contains_key(&name) {
            return Err(format!("`{name}` is declared twice"));
        }
        symbols.insert(name, symbol);
        Ok(())
    }

    /// The symbol, and the scope that has it.
    fn find(&self, scope: usize, name: &str) -> Option<(usize, &Symbol)> {
        let mut scopes = std::iter::successors(Some(scope), |&scope| self.scopes[scope].parent);
        scopes.find_map(|scope| Some((scope, self.scopes[scope].symbols.get(name)?)))
    }

    pub fn new_register(&mut self, ty: Type) -> u32 {
        self.registers.push(ty);
        self.registers.len() as u32 - 1
    }

    pub fn declare_register(&mut self, name: String, ty: Type) -> Parsed {
        let register = self.new_register(ty);
        self.define(name, Symbol::Register(register))
    }

    /// Declares a register for the whole kernel, unless it exists.
    pub fn declare_hidden_register(&mut self, name: &str, ty: Type) {
        if self.register(name).is_none() {
            let register = self.new_register(ty);
            self.scopes[MODULE].symbols.insert(name.into(), Symbol::Register(register));
        }
    }

    pub fn declare_variable(&mut self, name: &str, variable: Variable) -> Parsed {
        let symbol = match variable.space {
            Space::Parameter => Symbol::Placed(Space::Parameter, self.place(&variable)),
            _ => Symbol::Unplaced(variable),
        };
        self.define(name.into(), symbol)
    }

    pub fn declare_label(&mut self, name: &str) -> Parsed {
        self.define(name.into(), Symbol::Label(self.kernel.instructions.len() as u32))
    }

    pub fn declare_branch_targets(&mut self, name: &str, labels: Vec<String>) -> Parsed {
        self.define(name.into(), Symbol::BranchTargets(labels))
    }

    pub fn use_label(&self, name: &str) -> LabelUse {
        LabelUse { scope: self.current, name: name.into() }
    }

    /// The instruction that a label stands for, or those of a `.branchtargets`.
    pub fn targets(&self, LabelUse { scope, name }: &LabelUse) -> Parsed<Vec<u32>> {
        let target = |name: &String| match self.find(*scope, name) {
            Some((_, Symbol::Label(target))) => Ok(*target),
            _ => Err(format!("`{name}` is not a label")),
        };
        match self.find(*scope, name) {
            Some((_, Symbol::BranchTargets(labels))) => labels.iter().map(target).collect(),
            _ => Ok(vec![target(name)?]),
        }
    }

    pub fn register(&self, name: &str) -> Option<(Slot, Type)> {
        match self.find(self.current, name)? {
            (_, &Symbol::Register(index)) => Some((Slot::Register(index), self.registers[index as usize])),
            _ => None,
        }
    }

    /// The variable's state space, and its address there.
    pub fn variable(&mut self, name: &str) -> Option<(Space, Slot)> {
        match self.find(self.current, name)? {
            (_, &Symbol::Placed(space, address)) => Some((space, address)),
            (scope, Symbol::Unplaced(variable)) => {
                let variable = variable.clone();
                let address = self.place(&variable);
                self.scopes[scope].symbols.insert(name.into(), Symbol::Placed(variable.space, address));
                Some((variable.space, address))
            }
            _ => None,
        }
    }

    fn place(&mut self, &Variable { space, alignment, bytes, ref initial, address }: &Variable) -> Slot {
        if let Some(address) = address {
            return self.constant(address);
        }
        let Some(bytes) = bytes else {
            let (constant, most) = *self.dynamic_shared.get_or_insert_with(|| {
                self.kernel.constants.push([0; WARP_SIZE]);
                (self.kernel.constants.len() as u32 - 1, 16)
            });
            self.dynamic_shared = Some((constant, most.max(alignment)));
            return Slot::Constant(constant);
        };
        let append = |end: &mut u32| {
            let start = end.next_multiple_of(alignment);
            *end = start + bytes;
            start as usize
        };
        let kernel = &mut self.kernel;
        let address = match space {
            Space::Shared => u64::from(RESERVED_SHARED_BYTES) + append(&mut kernel.shared_bytes) as u64,
            Space::Local => append(&mut kernel.local_bytes) as u64,
            Space::Parameter => {
                let start = append(&mut kernel.parameters.last().map_or(0, |last| last.end as u32));
                kernel.parameters.push(start..start + bytes as usize);
                start as u64
            }
            Space::Global | Space::Generic => {
                let start = append(&mut (kernel.tables.len() as u32));
                kernel.tables.resize(start + bytes as usize, 0);
                kernel.tables[start..][..initial.len()].copy_from_slice(initial);
                TABLE_WINDOW + start as u64
            }
        };
        self.constant(address)
    }

    pub fn constant(&mut self, value: u64) -> Slot {
        *self.constants.entry(value).or_insert_with(|| {
            self.kernel.constants.push([value; WARP_SIZE]);
            Slot::Constant(self.kernel.constants.len() as u32 - 1)
        })
    }

    /// The register that stands for a special one, such as `%tid.x`.
    pub fn special(&mut self, name: &str) -> Option<Slot> {
        let (name, axis) = name.split_once('.').unwrap_or((name, ""));
        let special = match (name, ["x", "y", "z"].iter().position(|&known| known == axis)) {
            ("%tid", Some(axis)) => Special::Thread(axis),
            ("%ntid", Some(axis)) => Special::BlockSize(axis),
            ("%ctaid", Some(axis)) => Special::Block(axis),
            ("%nctaid", Some(axis)) => Special::GridSize(axis),
            _ if !axis.is_empty() => return None,
            ("%laneid", _) => Special::Lane,
            ("%warpid", _) => Special::Warp,
            ("%lanemask_lt", _) => Special::LaneMask([true, false, false]),
            ("%lanemask_le", _) => Special::LaneMask([true, true, false]),
            ("%lanemask_eq", _) => Special::LaneMask([false, true, false]),
            ("%lanemask_ge", _) => Special::LaneMask([false, true, true]),
            ("%lanemask_gt", _) => Special::LaneMask([false, false, true]),
            ("%smid", _) => Special::Multiprocessor,
            ("%dynamic_smem_size", _) => Special::DynamicSharedBytes,
            ("WARP_SZ", _) => return Some(self.constant(WARP_SIZE as u64)),
            _ => return None,
        };
        if let Some(&(_, slot)) = self.kernel.specials.iter().find(|(known, _)| *known == special) {
            return Some(slot);
        }
        let slot = Slot::Register(self.new_register(Type::U32));
        self.kernel.specials.push((special, slot));
        Some(slot)
    }

    /// Puts dynamic shared memory after the static variables, which are all known by now.
    pub fn place_dynamic_shared(&mut self) {
        if let Some((constant, alignment)) = self.dynamic_shared {
            let kernel = &mut self.kernel;
            kernel.shared_bytes = kernel.shared_bytes.next_multiple_of(alignment);
            kernel.constants[constant as usize].fill((RESERVED_SHARED_BYTES + kernel.shared_bytes).into());
        }
    }
}

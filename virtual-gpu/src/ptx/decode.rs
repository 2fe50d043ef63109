//! Turns a statement into an instruction. A decoder takes each modifier and operand that it understands. Anything left
//! over is an error, so nothing can be ignored by mistake.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::symbols::{LabelUse, Symbols};
use super::target::Reach;
use super::types::{Kind, Type};
use super::{Address, Format, Function, Instruction, Op, Parsed, Slot, Space, WARP_SIZE};
use super::{access, bulk, convert, float, integer, synchronize, warpgroup};

pub struct Statement<'a> {
    pub guard: Option<Operand<'a>>,
    /// The opcode with its modifiers.
    pub name: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Name(&'a str),
    /// `!p`.
    Not(&'a str),
    /// `d|p`.
    Pair(&'a str, &'a str),
    Literal(Literal),
    Vector(Vec<Operand<'a>>),
    /// `[base+offset]`.
    Address(Box<Operand<'a>>, u64),
    /// `[map+offset, {x, y}]`.
    Tensor(Box<Operand<'a>>, u64, Box<Operand<'a>>),
}

#[derive(Clone, Copy, Debug)]
pub enum Literal {
    Integer(u64),
    F32(u32),
    F64(u64),
}

impl Literal {
    pub fn bits(self) -> u64 {
        match self {
            Self::Integer(bits) | Self::F64(bits) => bits,
            Self::F32(bits) => bits.into(),
        }
    }
}

/// One statement, and what has been taken from it.
pub struct Decoder<'a, 's> {
    pub opcode: &'a str,
    pub symbols: &'s mut Symbols,
    modifiers: Vec<&'a str>,
    rest: VecDeque<Operand<'a>>,
    results: Vec<Slot>,
    operands: Vec<Slot>,
    label: Option<LabelUse>,
}

/// Decodes a statement. Also returns the label that it branches to, if any.
pub fn decode(statement: Statement<'_>, symbols: &mut Symbols) -> Parsed<(Instruction, Option<LabelUse>)> {
    let mut words = statement.name.split('.');
    let mut d = Decoder {
        opcode: words.next().unwrap_or_default(),
        symbols,
        modifiers: words.collect(),
        rest: statement.operands.into(),
        results: Vec::new(),
        operands: Vec::new(),
        label: None,
    };
    let guard = statement.guard.map(|guard| d.predicate_slot(guard)).transpose()?;
    let op = d.op().map_err(|problem| format!("`{}`: {problem}", statement.name))?;
    Ok((Instruction { guard, ..Instruction::new(op, d.results, d.operands) }, d.label))
}

/// Applies `function` to each lane's operands. Operands that the instruction lacks have unspecified values.
pub fn lanewise(function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Function {
    Box::new(move |[a, b, c, d], result| {
        for lane in 0..WARP_SIZE {
            result[lane] = function([a[lane], b[lane], c[lane], d[lane]]);
        }
    })
}

/// An instruction with one result, which is `function` of each lane's operands.
pub fn compute(function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Op {
    Op::Compute(vec![lanewise(function)])
}

pub fn unknown<T>() -> Parsed<T> {
    Err("the virtual GPU does not know this instruction".into())
}

impl<'a> Decoder<'a, '_> {
    fn op(&mut self) -> Parsed<Op> {
        let is_float =
            self.modifiers.iter().any(|name| Type::named(name).is_some_and(|ty| ty.format().is_some()));
        let op = match self.opcode {
            "bra" | "brx" => self.branch()?,
            "ret" | "exit" => {
                self.flag("uni");
                Op::Exit
            }
            "trap" => Op::Trap,
            "mov" | "selp" | "cvt" | "cvta" | "isspacep" => convert::decode(self)?,
            "ld" | "st" | "atom" | "red" | "fence" | "membar" | "cp" => access::decode(self)?,
            "bar" | "barrier" | "shfl" | "vote" | "redux" | "activemask" | "nanosleep" | "ldmatrix"
            | "stmatrix" | "mma" | "mbarrier" | "elect" => synchronize::decode(self)?,
            "wgmma" | "setmaxnreg" => warpgroup::decode(self)?,
            "tensormap" | "prefetch" => bulk::tensor_map(self)?,
            _ if is_float => float::decode(self)?,
            _ => integer::decode(self)?,
        };
        if let Some(modifier) = self.modifiers.first() {
            return Err(format!("the virtual GPU does not know the modifier `.{modifier}` here"));
        }
        if self.has_operand() { Err("it has too many operands".into()) } else { Ok(op) }
    }

    fn branch(&mut self) -> Parsed<Op> {
        self.flag("uni");
        if self.opcode == "brx" {
            self.require("idx")?;
            self.source(Type::U32)?;
        }
        let Operand::Name(label) = self.operand()? else { return Err("expected a label".into()) };
        self.label = Some(self.symbols.use_label(label));
        Ok(Op::Branch(Vec::new()))
    }

    /// Takes the modifier, if it is there.
    pub fn flag(&mut self, name: &str) -> bool {
        self.choice(&[(name, ())]).is_some()
    }

    pub fn require(&mut self, name: &str) -> Parsed {
        self.one_of(&[(name, ())])
    }

    /// Fails if the module's target is older than the compute capability that this form needs.
    pub fn require_target(&self, capability: u32) -> Parsed {
        match self.symbols.kernel.target {
            target if target.capability < capability => {
                Err(format!("it needs sm_{capability}, and the target is {target}"))
            }
            _ => Ok(()),
        }
    }

    /// Fails unless the module's target has one of these capabilities and a suffix, as `sm_90a` does.
    pub fn require_specific_target(&self, capabilities: RangeInclusive<u32>) -> Parsed {
        match self.symbols.kernel.target {
            target if target.reach != Reach::All && capabilities.contains(&target.capability) => Ok(()),
            target => Err(format!("it needs sm_{}a, and the target is {target}", capabilities.start())),
        }
    }

    /// Takes the first modifier that is among `options`.
    pub fn choice<T: Copy>(&mut self, options: &[(&str, T)]) -> Option<T> {
        self.take(|modifier| options.iter().find(|(name, _)| *name == modifier).map(|&(_, value)| value))
    }

    pub fn one_of<T: Copy>(&mut self, options: &[(&str, T)]) -> Parsed<T> {
        self.choice(options).ok_or_else(|| {
            let names: Vec<_> = options.iter().map(|(name, _)| format!("`.{name}`")).collect();
            format!("the virtual GPU knows it only with {}", names.join(" or "))
        })
    }

    /// Takes the first modifier that is a type.
    pub fn ty(&mut self) -> Parsed<Type> {
        let ty =
            self.take(Type::named).ok_or("the virtual GPU does not know this instruction or its type")?;
        if ty.kind == Kind::Pair(Format::F32) {
            self.require_target(100)?;
            if !matches!(self.opcode, "add" | "sub" | "mul" | "fma") || self.modifiers.contains(&"sat") {
                return unknown();
            }
        }
        Ok(ty)
    }

    /// Takes the first modifier that `read` accepts.
    pub fn take<T>(&mut self, read: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (index, value) =
            self.modifiers.iter().enumerate().find_map(|(index, name)| Some((index, read(name)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn has_operand(&self) -> bool {
        !self.rest.is_empty()
    }

    pub fn operands_left(&self) -> usize {
        self.rest.len()
    }

    pub fn peek(&self) -> Option<&Operand<'a>> {
        self.rest.front()
    }

    pub fn operand(&mut self) -> Parsed<Operand<'a>> {
        self.rest.pop_front().ok_or_else(|| "it has too few operands".into())
    }

    /// Makes `operand` the next to be taken.
    pub fn put_back(&mut self, operand: Operand<'a>) {
        self.rest.push_front(operand);
    }

    pub fn swap_next_operands(&mut self) {
        if self.rest.len() >= 2 {
            self.rest.swap(0, 1);
        }
    }

    /// The elements of a vector, or the one operand that is not a vector.
    fn elements(&mut self) -> Parsed<Vec<Operand<'a>>> {
        Ok(match self.operand()? {
            Operand::Vector(elements) => elements,
            single => vec![single],
        })
    }

    /// Takes a destination register.
    pub fn result(&mut self) -> Parsed {
        self.exactly(1, Self::results)
    }

    /// Takes a destination register or a vector of them, and gives their number.
    pub fn results(&mut self) -> Parsed<usize> {
        let elements = self.elements()?;
        for element in &elements {
            let Operand::Name(name) = element else { return Err(format!("{element:?} is not a register")) };
            self.push_result(name)?;
        }
        Ok(elements.len())
    }

    /// Takes `d` or `d|p`, and returns whether there was a predicate.
    pub fn result_and_predicate(&mut self) -> Parsed<bool> {
        let Some(&Operand::Pair(first, second)) = self.peek() else { return self.result().map(|()| false) };
        self.operand()?;
        self.push_result(first)?;
        self.push_result(second).map(|()| true)
    }

    /// Adds a result that the text does not list, or `_` for one that is dropped.
    pub fn push_result(&mut self, name: &str) -> Parsed {
        let slot = match self.symbols.register(name) {
            Some((slot, _)) => slot,
            None if name == "_" => Slot::Register(self.symbols.new_register(Type::PREDICATE)),
            None => return Err(format!("`{name}` is not a register")),
        };
        self.results.push(slot);
        Ok(())
    }

    /// Takes an operand of type `ty`.
    pub fn source(&mut self, ty: Type) -> Parsed {
        self.exactly(1, |d| d.source_vector(ty))
    }

    /// Takes a result and then operands of these types.
    pub fn signature(&mut self, types: &[Type]) -> Parsed {
        self.result()?;
        types.iter().try_for_each(|&ty| self.source(ty))
    }

    /// Takes an operand or a vector of them, and gives their number.
    pub fn source_vector(&mut self, ty: Type) -> Parsed<usize> {
        let elements = self.elements()?;
        elements.iter().try_for_each(|element| self.push_operand(element, ty))?;
        Ok(elements.len())
    }

    /// Takes a vector with `take`, and fails unless it has `count` elements.
    pub fn exactly(&mut self, count: usize, take: impl FnOnce(&mut Self) -> Parsed<usize>) -> Parsed {
        match take(self)? {
            found if found == count => Ok(()),
            found => Err(format!("expected {count} registers, found {found}")),
        }
    }

    /// Adds the results as operands, for an instruction that updates them in place.
    pub fn read_results(&mut self) {
        self.operands.extend(&self.results);
    }

    /// Adds an operand that the text leaves out.
    pub fn implied(&mut self, value: u64) {
        self.operands.push(self.symbols.constant(value));
    }

    pub fn push_operand(&mut self, operand: &Operand<'_>, ty: Type) -> Parsed {
        let slot = match *operand {
            Operand::Literal(literal) => self.symbols.constant(match (literal, ty.kind) {
                (Literal::F32(bits), Kind::Float(Format::F64)) => f64::from(f32::from_bits(bits)).to_bits(),
                (Literal::F64(bits), Kind::Float(Format::F32)) => {
                    (f64::from_bits(bits) as f32).to_bits().into()
                }
                (Literal::Integer(value), Kind::Predicate) => (value != 0).into(),
                (Literal::Integer(1..), Kind::Float(_)) => return Err("an integer stands for a float".into()),
                _ => literal.bits(),
            }),
            Operand::Name(name) => match self.symbols.register(name) {
                Some((_, declared)) if declared.bits < ty.bits => {
                    return Err(format!("`{name}` has fewer than {} bits", ty.bits));
                }
                Some((slot, _)) => slot,
                None => (self.symbols.variable(name).map(|(_, address)| address))
                    .or_else(|| self.symbols.special(name))
                    .ok_or_else(|| format!("the virtual GPU does not know `{name}`"))?,
            },
            _ => return Err(format!("{operand:?} is not a value")),
        };
        self.operands.push(slot);
        Ok(())
    }

    /// Takes `p` or `!p`, and returns whether it was negated.
    pub fn predicate(&mut self) -> Parsed<bool> {
        let operand = self.operand()?;
        let (slot, is_negated) = self.predicate_slot(operand)?;
        self.operands.push(slot);
        Ok(is_negated)
    }

    pub fn is_predicate_next(&self) -> bool {
        let Some(Operand::Name(name) | Operand::Not(name)) = self.peek() else { return false };
        self.symbols.register(name).is_some_and(|(_, ty)| ty == Type::PREDICATE)
    }

    fn predicate_slot(&mut self, operand: Operand<'_>) -> Parsed<(Slot, bool)> {
        match operand {
            Operand::Literal(Literal::Integer(value)) => {
                Ok((self.symbols.constant((value != 0).into()), false))
            }
            Operand::Name(name) | Operand::Not(name)
                if let Some((slot, Type::PREDICATE)) = self.symbols.register(name) =>
            {
                Ok((slot, matches!(operand, Operand::Not(_))))
            }
            _ => Err(format!("{operand:?} is not a predicate")),
        }
    }

    /// Takes an operand that must be a number in the text.
    pub fn immediate(&mut self) -> Parsed<u64> {
        match self.operand()? {
            Operand::Literal(Literal::Integer(value)) => Ok(value),
            other => Err(format!("{other:?} is not an integer")),
        }
    }

    /// Takes the modifier of a state space. With none, addresses are generic.
    pub fn space(&mut self) -> Space {
        let spaces = [
            ("global", Space::Global),
            ("const", Space::Global),
            ("shared", Space::Shared),
            ("shared::cta", Space::Shared),
            ("local", Space::Local),
            ("param", Space::Parameter),
            ("param::entry", Space::Parameter),
        ];
        self.choice(&spaces).unwrap_or(Space::Generic)
    }

    /// Takes `[base+offset]`.
    pub fn address(&mut self, mut space: Space) -> Parsed<Address> {
        let Operand::Address(base, offset) = self.operand()? else {
            return Err("expected an address".into());
        };
        if let Operand::Name(name) = *base
            && let Some((own, _)) = self.symbols.variable(name)
        {
            // The parameters of a call are kept in local memory.
            if space != own && space != Space::Generic && (space, own) != (Space::Parameter, Space::Local) {
                return Err(format!("`{name}` is in another state space"));
            }
            space = own;
        }
        let is_wide = matches!(space, Space::Global | Space::Generic);
        self.push_operand(&base, if is_wide { Type::U64 } else { Type::U32 })?;
        Ok(Address { space, offset })
    }
}

//! Appends instructions to a kernel, working out the types of their results.

use std::collections::HashMap;

use super::{BinaryOp, Block, Cause, Comparison, Constant, Fault, FaultId, FaultSite, Inst, Kernel};
use super::{Location, LocationId, Op, Scalar, Type, UnaryOp, Value, ValueInfo};

/// Builds a [`Kernel`]. It checks nothing: that is the verifier's job.
#[derive(Debug, Default)]
pub struct Builder {
    /// The kernel so far. Its `body` is the innermost open block.
    pub kernel: Kernel,
    /// The location that new instructions get.
    pub location: LocationId,
    /// The open blocks around the innermost one.
    enclosing: Vec<Block>,
    constants: HashMap<Constant, Value>,
}

impl Builder {
    /// Starts a kernel that is defined at `location`.
    pub fn new(name: &str, location: Location) -> Self {
        Self::reopen(Kernel { name: name.into(), locations: vec![location], ..Kernel::default() }).0
    }

    /// Takes the body out of `kernel`, so that a new one can be built with the same values.
    pub fn reopen(mut kernel: Kernel) -> (Self, Block) {
        let body = std::mem::take(&mut kernel.body);
        // In reverse, so that the first value wins if a constant has several.
        let values = kernel.values.iter().enumerate().rev();
        let constants =
            values.filter_map(|(index, info)| Some((info.constant?, Value(index as u32)))).collect();
        (Self { kernel, constants, ..Self::default() }, body)
    }

    /// Returns the kernel, after ending its body with a `Return` if it has no terminator.
    pub fn finish(mut self) -> Kernel {
        if !self.is_terminated() {
            self.effect(Op::Return);
        }
        self.kernel
    }

    /// Attributes the instructions that follow to this line.
    pub fn locate(&mut self, file: &str, line: u32) {
        self.location = LocationId(intern(&mut self.kernel.locations, Location { file: file.into(), line }));
    }

    /// Adds a parameter.
    pub fn param(&mut self, name: &str, scalar: Scalar) -> Value {
        let value = self.kernel.new_value(scalar.into());
        self.name(value, name);
        self.kernel.params.push(value);
        value
    }

    /// Names `value`, unless it is a constant or has a name.
    pub fn name(&mut self, value: Value, name: &str) {
        let info = &mut self.kernel.values[value.index()];
        if info.constant.is_none() {
            info.name.get_or_insert_with(|| name.into());
        }
    }

    /// The value of a constant.
    pub fn constant(&mut self, constant: impl Into<Constant>) -> Value {
        let constant = constant.into();
        let info = ValueInfo { ty: constant.scalar.into(), name: None, constant: Some(constant) };
        *self.constants.entry(constant).or_insert_with(|| self.kernel.push_value(info))
    }

    /// The site for `cause` at the current line.
    pub fn fault_site(&mut self, cause: Cause) -> FaultId {
        FaultId(intern(&mut self.kernel.faults, FaultSite { cause, location: self.location }))
    }

    /// A fault at the current line.
    pub fn fault(&mut self, cause: Cause, details: [Value; 2]) -> Fault {
        Fault { site: self.fault_site(cause), details }
    }

    /// Appends an instruction that defines `results`.
    pub fn push(&mut self, op: Op, results: Vec<Value>) {
        self.kernel.body.push(Inst { op, results, location: self.location });
    }

    /// Appends an instruction with no result.
    pub fn effect(&mut self, op: Op) {
        self.push(op, Vec::new());
    }

    /// Appends an instruction with one result.
    pub fn value(&mut self, op: Op, ty: impl Into<Type>) -> Value {
        let result = self.kernel.new_value(ty.into());
        self.push(op, vec![result]);
        result
    }

    /// Appends a lane-wise instruction: its result is a tile if any operand is one.
    pub fn lanewise(&mut self, op: Op, scalar: Scalar) -> Value {
        let shape = op.operands().into_iter().find_map(|operand| self.kernel.type_of(operand).shape);
        self.value(op, Type { scalar, shape })
    }

    /// The element type of `value`.
    pub fn scalar_of(&self, value: Value) -> Scalar {
        self.kernel.type_of(value).scalar
    }

    /// Appends an [`Op::Unary`].
    pub fn unary(&mut self, op: UnaryOp, operand: Value) -> Value {
        self.lanewise(Op::Unary(op, operand), self.scalar_of(operand))
    }

    /// Appends an [`Op::Binary`].
    pub fn binary(&mut self, op: BinaryOp, left: Value, right: Value) -> Value {
        self.lanewise(Op::Binary(op, left, right), self.scalar_of(left))
    }

    /// Appends an [`Op::Compare`].
    pub fn compare(&mut self, comparison: Comparison, left: Value, right: Value) -> Value {
        self.lanewise(Op::Compare(comparison, left, right), Scalar::Bool)
    }

    /// Appends an [`Op::Select`].
    pub fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Value {
        self.lanewise(Op::Select { condition, then, otherwise }, self.scalar_of(then))
    }

    /// Converts `value`, unless it has that element type already.
    pub fn cast(&mut self, value: Value, to: Scalar) -> Value {
        if self.scalar_of(value) == to { value } else { self.lanewise(Op::Cast(value), to) }
    }

    /// Sends the instructions that follow to a new block, until [`Builder::close_block`].
    pub fn open_block(&mut self) {
        self.enclosing.push(std::mem::take(&mut self.kernel.body));
    }

    /// Returns the innermost open block, and resumes the block around it.
    pub fn close_block(&mut self) -> Block {
        std::mem::replace(&mut self.kernel.body, self.enclosing.pop().unwrap_or_default())
    }

    /// Returns the instructions that `fill` appends, as a block.
    pub fn block(&mut self, fill: impl FnOnce(&mut Self)) -> Block {
        self.open_block();
        fill(self);
        self.close_block()
    }

    /// Whether the innermost block has its terminator.
    pub fn is_terminated(&self) -> bool {
        self.kernel.body.last().is_some_and(|inst| inst.op.is_terminator())
    }
}

/// The index of `entry` in `table`, to which it is added if it is missing.
fn intern<T: PartialEq>(table: &mut Vec<T>, entry: T) -> u32 {
    let index = table.iter().rposition(|known| *known == entry).unwrap_or_else(|| {
        table.push(entry);
        table.len() - 1
    });
    index as u32
}

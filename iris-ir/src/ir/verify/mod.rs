//! The verifier. It checks these invariants, and never panics:
//!
//! * Every handle is in its table. Tiles have from one to [`MAX_TILE_LANES`] lanes and hold no addresses.
//!   Parameters are scalars of at most 64 bits.
//! * A value that is not a constant is defined once, and used only later in that block or in blocks inside it.
//!   The results of a fused group are values of its body, which thereby stay in scope.
//! * A block ends with its only terminator. A fused body has none, and holds only barriers and lane-wise
//!   operations of the group's shape.
//! * A label names one construct. `Break` names an enclosing construct and passes its results; `Continue` names
//!   an enclosing loop and passes its parameters.
//! * The operations of a pipeline are inside it, each in the part where it belongs, and name its slots. Pipelines do
//!   not nest, and no branch leaves one but to its own label. A producer has no terminator.
//! * Operands and results have the types that [`Op`] documents. A scalar may stand for a tile, never the reverse.
//!
//! [`verify_lowerable`] adds what the lowerings rely on:
//!
//! * Every lane-wise operation on tiles is in a fused group.
//! * No `Exp`, `Log` or `Tanh` is left.

mod pipeline;
mod types;

use std::collections::HashSet;

use super::text::{Names, escaped};
use super::{Constant, Inst, Kernel, Label, Op, Scalar, Shape, Slot, UnaryOp, Value};
use crate::abi::MAX_TILE_LANES;

/// The first broken invariant of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("kernel `{kernel}` is not valid{place}: {problem}")]
pub struct VerifyError {
    kernel: String,
    place: String,
    problem: String,
}

impl VerifyError {
    pub(crate) fn new(kernel: &Kernel, problem: String) -> Self {
        Self { kernel: escaped(&kernel.name), place: String::new(), problem }
    }

    /// Adds that `pass` broke a kernel that was valid before it ran.
    pub(crate) fn after(mut self, pass: impl std::fmt::Display) -> Self {
        self.problem += &format!(" (after the pass `{pass}`: this is a bug in Iris, please report it)");
        self
    }
}

/// Checks that `kernel` is well formed, at any stage.
pub fn verify(kernel: &Kernel) -> Result<(), VerifyError> {
    Verifier::run(kernel, false)
}

/// Checks that `kernel` is well formed, and in the form that the passes leave and the lowerings accept.
pub fn verify_lowerable(kernel: &Kernel) -> Result<(), VerifyError> {
    Verifier::run(kernel, true)
}

/// The error is the description of the problem.
type Checked<T = ()> = Result<T, String>;

macro_rules! ensure {
    ($condition:expr, $($problem:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($problem)*));
        }
    };
}
use ensure;

#[derive(Clone, Copy, PartialEq)]
enum Visibility {
    Undefined,
    InScope,
    OutOfScope,
}

struct Verifier<'a> {
    kernel: &'a Kernel,
    /// Whether to check the invariants of [`verify_lowerable`] too.
    lowerable: bool,
    /// Indexed by [`Value`].
    values: Vec<Visibility>,
    /// The values that are in scope, in the order of their definitions.
    in_scope: Vec<Value>,
    labels: HashSet<Label>,
    enclosing: Vec<&'a Inst>,
    /// The pipeline that is being checked, and which part of it.
    pipeline: Option<(&'a [Slot], pipeline::Part)>,
    /// The instruction that an error quotes.
    current: Option<&'a Inst>,
}

impl<'a> Verifier<'a> {
    fn run(kernel: &'a Kernel, lowerable: bool) -> Result<(), VerifyError> {
        let mut verifier = Verifier {
            kernel,
            lowerable,
            values: vec![Visibility::Undefined; kernel.values.len()],
            in_scope: Vec::new(),
            labels: HashSet::new(),
            enclosing: Vec::new(),
            pipeline: None,
            current: None,
        };
        verifier.kernel().map_err(|problem| {
            let mut error = VerifyError::new(kernel, problem);
            if let Some(inst) = verifier.current {
                if let Some(location) = kernel.locations.get(inst.location.index()) {
                    error.place = format!(" at {location}");
                }
                error.place += &format!(", in `{}`", Names::new(kernel).inst(inst));
            }
            error
        })
    }

    fn kernel(&mut self) -> Checked {
        let kernel = self.kernel;
        ensure!(!kernel.locations.is_empty(), "it has no location");
        for site in &kernel.faults {
            ensure!(site.location.index() < kernel.locations.len(), "a fault's location is not in the table");
        }
        for (constant, ty) in kernel.values.iter().filter_map(|info| Some((info.constant?, info.ty))) {
            let Constant { scalar, bits } = constant;
            let fits = constant == Constant::new(scalar, bits) && (scalar != Scalar::Bool || bits <= 1);
            ensure!(fits && ty == scalar.into(), "the constant {constant} is no {ty}");
        }
        for &param in &kernel.params {
            self.define(param)?;
            let ty = kernel.type_of(param);
            let fits = ty.shape.is_none() && ty.scalar.bytes() <= 8;
            ensure!(fits, "the parameter {} is a {ty}, not a scalar of at most 64 bits", self.name(param));
        }
        for (fact, number) in kernel.facts.iter().zip(1..) {
            ensure!(
                fact.is_well_formed(kernel),
                "fact {number} has a wrong parameter, or a number out of range"
            );
        }
        kernel.check_bounds()?;
        self.block(&kernel.body, &[])
    }

    fn block(&mut self, block: &'a [Inst], params: &[Value]) -> Checked {
        let ends = block.iter().position(|inst| inst.op.is_terminator());
        ensure!(ends.is_some_and(|at| at + 1 == block.len()), "a block must end with its only terminator");
        self.sequence(block, params)
    }

    fn sequence(&mut self, block: &'a [Inst], params: &[Value]) -> Checked {
        let outer = self.in_scope.len();
        params.iter().try_for_each(|param| self.define(*param))?;
        for inst in block {
            self.inst(inst)?;
            let loose = self.lowerable && self.kernel.lanewise_shape(inst).is_some();
            ensure!(!loose, "a lane-wise tile operation is outside any fused group");
        }
        self.leave(outer);
        Ok(())
    }

    fn inst(&mut self, inst: &'a Inst) -> Checked {
        self.current = Some(inst);
        ensure!(inst.location.index() < self.kernel.locations.len(), "its location is not in the table");
        for operand in inst.op.operands() {
            let known = self.kernel.values.get(operand.index()).is_some_and(|info| info.constant.is_some());
            let is_visible = self.values.get(operand.index()) == Some(&Visibility::InScope);
            ensure!(known || is_visible, "{} is not in scope", self.name(operand));
        }
        let params = inst.op.params();
        inst.results.iter().chain(params).try_for_each(|value| self.definable(*value))?;
        self.check_types(inst)?;
        self.check_part(inst)?;
        let is_expandable = matches!(inst.op, Op::Unary(UnaryOp::Exp | UnaryOp::Log | UnaryOp::Tanh, _));
        ensure!(!(self.lowerable && is_expandable), "it must be expanded before it is lowered");

        if let Op::Fused { shape, body, .. } = &inst.op {
            return self.fused(inst, *shape, body);
        }
        if let Some(label) = inst.op.label() {
            ensure!(label.0 < self.kernel.labels, "its label was never handed out");
            ensure!(self.labels.insert(label), "its label names another construct too");
            if let Op::Pipeline { slots, producer, body, .. } = &inst.op {
                self.pipeline(inst, slots, producer, body)?;
            } else {
                self.enclosing.push(inst);
                for block in inst.op.blocks() {
                    self.block(block, params)?;
                    self.current = Some(inst);
                }
                self.enclosing.pop();
            }
        }
        inst.results.iter().try_for_each(|result| self.define(*result))
    }

    fn fused(&mut self, group: &'a Inst, shape: Shape, body: &'a [Inst]) -> Checked {
        let outer = self.in_scope.len();
        for inst in body {
            self.inst(inst)?;
            let belongs = inst.op == Op::Barrier || self.kernel.lanewise_shape(inst) == Some(shape);
            ensure!(belongs, "it is in a fused group but is not a lane-wise operation on {shape}");
        }
        self.current = Some(group);
        let mut inner: HashSet<_> = self.in_scope[outer..].iter().copied().collect();
        self.leave(outer);
        for result in &group.results {
            ensure!(inner.remove(result), "{} is not one more value of its body", self.name(*result));
            self.values[result.index()] = Visibility::InScope;
            self.in_scope.push(*result);
        }
        Ok(())
    }

    fn definable(&self, value: Value) -> Checked {
        let info =
            self.kernel.values.get(value.index()).ok_or("it defines a value that is not in the table")?;
        let is_new = info.constant.is_none() && self.values[value.index()] == Visibility::Undefined;
        ensure!(is_new, "{} is defined twice", self.name(value));
        if let Some(shape) = info.ty.shape {
            check_shape(shape)?;
            ensure!(info.ty.scalar != Scalar::Ptr, "a tile cannot hold addresses");
        }
        Ok(())
    }

    fn define(&mut self, value: Value) -> Checked {
        self.definable(value)?;
        self.values[value.index()] = Visibility::InScope;
        self.in_scope.push(value);
        Ok(())
    }

    fn leave(&mut self, outer: usize) {
        for value in self.in_scope.drain(outer..) {
            self.values[value.index()] = Visibility::OutOfScope;
        }
    }

    fn target(&self, label: Label) -> Checked<&'a Inst> {
        let target = self.enclosing.iter().rev().find(|inst| inst.op.label() == Some(label));
        Ok(target.ok_or("its label names no enclosing construct")?)
    }

    /// The printed name of `value`. It names the whole kernel first, so call it only for an error.
    fn name(&self, value: Value) -> String {
        Names::new(self.kernel).value(value)
    }
}

fn check_shape(shape: Shape) -> Checked {
    let lanes = u64::from(shape.rows) * u64::from(shape.cols);
    ensure!(lanes > 0, "a tile must have at least one lane, and {shape} has none");
    ensure!(
        lanes <= MAX_TILE_LANES as u64,
        "a tile of {lanes} lanes is over the limit of {MAX_TILE_LANES}: use smaller tiles and more programs, or a loop"
    );
    Ok(())
}

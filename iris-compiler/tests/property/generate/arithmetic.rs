//! Random pure operations.

use iris_compiler::abi::MAX_REPACKED_BYTES;
use iris_compiler::ir::BinaryOp::*;
use iris_compiler::ir::Comparison::{self, Eq, Ge, Gt, Le, Lt, Ne};
use iris_compiler::ir::Scalar::{Bool, F32, I16, I32, U8, U32, U64, U128};
use iris_compiler::ir::UnaryOp::*;
use iris_compiler::ir::{Axis, Cause, Constant, Op, Permutation, Reduction, Shape, Type, Value};

use super::{Generator, NUMBERS, Variable};

pub const COMPARISONS: [Comparison; 6] = [Eq, Ne, Lt, Le, Gt, Ge];

impl Generator {
    pub(super) fn arithmetic(&mut self, ty: Type) -> Variable {
        let scalar = ty.scalar;
        match self.random.below(20) {
            0..3 => {
                let choices: &[_] = match scalar {
                    Bool => &[Not],
                    _ if scalar.is_float() => &[Neg, Abs, Floor, Ceil, Trunc, Sqrt, Exp, Log, Tanh],
                    _ => &[Neg, Abs, Not, CountOnes, LeadingZeros, TrailingZeros],
                };
                let op = self.random.pick(choices);
                self.apply(ty, [ty], |[a]| Op::Unary(op, a))
            }
            3 | 4 => self.comparison(ty.shape),
            5..8 => self.cast(ty),
            8 if scalar != Bool => {
                let sources: Vec<_> =
                    NUMBERS.into_iter().filter(|other| other.bytes() == scalar.bytes()).collect();
                let source = Type { scalar: self.random.pick(&sources), ..ty };
                self.apply(ty, [source], |[a]| Op::Bitcast(a))
            }
            9 | 10 => {
                let condition = Type { scalar: Bool, shape: ty.shape.filter(|_| self.random.percent(80)) };
                self.apply(ty, [condition, ty, ty], |[condition, then, otherwise]| Op::Select {
                    condition,
                    then,
                    otherwise,
                })
            }
            11 if scalar.is_float() => self.apply(ty, [ty; 3], |[a, b, c]| Op::Fma(a, b, c)),
            12 => {
                let partial = self.operand(ty);
                self.fill(partial)
            }
            13 if scalar.is_integer() => self.division(ty),
            _ => {
                let choices: &[_] = match scalar {
                    Bool => &[And, Or, Xor],
                    _ if scalar.is_float() => &[Add, Sub, Mul, Div, Rem, Min, Max],
                    _ => &[Add, Sub, Mul, And, Or, Xor, Shl, Shr, Min, Max, SaturatingAdd, SaturatingSub],
                };
                let op = self.random.pick(choices);
                self.apply(ty, [ty; 2], |[a, b]| Op::Binary(op, a, b))
            }
        }
    }

    fn apply<const N: usize>(
        &mut self,
        ty: Type,
        takes: [Type; N],
        op: impl FnOnce([Value; N]) -> Op,
    ) -> Variable {
        let operands = takes.map(|ty| self.operand(ty));
        let value = self.builder.value(op(operands.map(|operand| operand.value)), ty);
        Variable { value, ty, live: self.intersection(ty.shape, &operands) }
    }

    pub(super) fn comparison(&mut self, shape: Option<Shape>) -> Variable {
        let (scalar, comparison) = (self.any_scalar(), self.random.pick(&COMPARISONS));
        self.apply(Type { scalar: Bool, shape }, [Type { scalar, shape }; 2], |[a, b]| {
            Op::Compare(comparison, a, b)
        })
    }

    pub(super) fn cast(&mut self, ty: Type) -> Variable {
        let scalar = self.any_scalar();
        self.apply(ty, [Type { scalar, ..ty }], |[a]| Op::Cast(a))
    }

    /// Half of the divisions get a divisor that is never zero. The others report a zero divisor as a fault.
    fn division(&mut self, ty: Type) -> Variable {
        let [a, mut b] = [(); 2].map(|()| self.operand(ty));
        let live = self.intersection(ty.shape, &[a, b]);
        let [zero, one] = [0, 1].map(|bits| self.builder.constant(Constant::new(ty.scalar, bits)));
        if self.random.percent(50) {
            b.value = self.builder.binary(Or, b.value, one);
        }
        let (failed, detail) = (self.builder.compare(Eq, b.value, zero), self.number(0u32));
        let fault = self.builder.fault(Cause::DivisionByZero, [detail; 2]);
        self.builder.effect(Op::Report { failed, lanes: ty.shape.zip(live), fault });
        let value = self.builder.binary(self.random.pick(&[Div, Rem]), a.value, b.value);
        Variable { value, ty, live }
    }

    /// A value that follows from the lane's position, or for a scalar from an index.
    pub(super) fn position(&mut self, ty: Type) -> Variable {
        let scalar = if ty.scalar.is_integer() { ty.scalar } else { self.random.pick(&[U8, I32, U64]) };
        let index = self.index();
        let mut value = self.builder.cast(index, scalar);
        if ty.shape.is_some() {
            let axis = self.random.pick(&[Axis::Cols, Axis::Cols, Axis::Rows]);
            let iota = self.builder.value(Op::Iota(axis), Type { scalar, ..ty });
            value = if ty.scalar == Bool {
                self.builder.compare(Ge, iota, value)
            } else {
                self.builder.binary(Add, iota, value)
            };
        }
        let value = self.builder.cast(value, ty.scalar);
        self.whole(value, ty)
    }

    /// Gives the dead lanes a value.
    pub(super) fn fill(&mut self, variable: Variable) -> Variable {
        let Variable { value, ty, live: Some(live) } = variable else { return variable };
        let inside =
            self.builder.value(Op::Within { rows: live.rows, cols: live.cols }, Type { scalar: Bool, ..ty });
        let is_live = self.builder.binary(And, inside, live.mask);
        let fill = self.builder.constant(self.random.constant(ty.scalar));
        let filled = self.builder.select(is_live, value, fill);
        self.whole(filled, ty)
    }

    fn any_tile(&mut self) -> (Variable, Shape) {
        let ty = self.any_type();
        let shape = ty.shape.unwrap_or(self.shapes[0]);
        (self.operand(Type { shape: Some(shape), ..ty }), shape)
    }

    pub(super) fn reduce(&mut self) -> Variable {
        let (source, shape) = self.any_tile();
        let scalar =
            if source.ty.scalar == Bool || source.ty.scalar.is_half() { F32 } else { source.ty.scalar };
        let tile = self.builder.cast(source.value, scalar);
        let reduction = self.random.pick(&[Reduction::Sum, Reduction::Sum, Reduction::Min, Reduction::Max]);
        let along = self.random.pick(&[None, None, Some(Axis::Rows), Some(Axis::Cols)]);
        let kept = along.map(|axis| Shape::line(if axis == Axis::Cols { shape.rows } else { shape.cols }));
        let (ty, live) = (Type { scalar, shape: kept }, source.live.unwrap());
        let value = self.builder.value(Op::Reduce { reduction, along, tile, shape, live }, ty);
        self.whole(value, ty)
    }

    /// The bytes of a tile as integers of another size.
    pub(super) fn repack(&mut self) -> Variable {
        let (source, from) = self.any_tile();
        let bytes = from.lanes() * source.ty.scalar.bytes();
        if source.ty.scalar == Bool || bytes as usize > MAX_REPACKED_BYTES {
            return source;
        }
        let fitting = [U8, I16, U32, U64, U128].into_iter().filter(|it| bytes.is_multiple_of(it.bytes()));
        let scalar = self.random.pick(&Vec::from_iter(fitting));
        let lanes = bytes / scalar.bytes();
        let has_pairs = lanes.is_multiple_of(2) && self.random.percent(50);
        let shape = if has_pairs { Shape { rows: lanes / 2, cols: 2 } } else { Shape::line(lanes) };
        let (tile, ty) = (self.fill(source).value, Type { scalar, shape: Some(shape) });
        let value = self.builder.value(Op::Repack { tile, from }, ty);
        self.whole(value, ty)
    }

    pub(super) fn permute(&mut self) -> Variable {
        let (source, from) = self.any_tile();
        let tile = self.fill(source).value;
        let other = self.random.pick(&self.shapes);
        let cut = |this: &mut Self, count: u32| this.random.below(count.into()) as u32;
        let (to, offset, row_step, col_step) = match self.random.below(5) {
            0 if from.cols <= 32 => (Shape { rows: from.cols, cols: from.rows }, 0, 1, from.cols),
            1 if other.cols <= from.lanes() => (other, 0, 0, 1),
            2 if other.rows <= from.lanes() => (other, 0, 1, 0),
            3 => (other, cut(self, from.lanes()), 0, 0),
            _ => {
                let (row, col) = (cut(self, from.rows), cut(self, from.cols));
                (Shape { rows: from.rows - row, cols: from.cols - col }, row * from.cols + col, from.cols, 1)
            }
        };
        let ty = Type { shape: Some(to), ..source.ty };
        let value = self
            .builder
            .value(Op::Permute { tile, from, by: Permutation { offset, row_step, col_step } }, ty);
        self.whole(value, ty)
    }
}

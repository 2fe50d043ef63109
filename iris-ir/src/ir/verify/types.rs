//! The types that each operation takes and gives.

use super::{Checked, Verifier, check_shape, ensure};
use crate::abi::MAX_REPACKED_BYTES;
use crate::ir::Scalar::{Bool, Ptr, U64};
use crate::ir::{Access, Addressing, AtomicOp, Axis, BinaryOp, Fault, FaultId, Inst, Live, Op, Ordering};
use crate::ir::{Dot, Factor, Query, Scalar, Shape, Source, SpinStep, Type, UnaryOp, Value};

impl Verifier<'_> {
    /// Checks the types of the operands and the results. The caller has checked that they are all in the value table.
    pub(super) fn check_types(&self, inst: &Inst) -> Checked {
        if let Op::Poll { access, value, ordering, .. } = inst.op {
            let ty = self.access(access)?;
            ensure!(
                is_word(ty.scalar) && ty.shape.is_some(),
                "it polls a tile of 32- or 64-bit integers, not a {ty}"
            );
            ensure!(!ordering.releases(), "a poll cannot release");
            self.expect(value, ty.scalar, ty.shape)?;
            let results = inst.results.iter().map(|&result| self.kernel.type_of(result));
            ensure!(results.eq([ty, Bool.into()]), "its results must be a {ty} and a bool");
        } else if let Some(ty) = self.result_type(inst)? {
            ensure!(self.only_result(inst)? == ty, "its result must be a {ty}");
        } else {
            // The results of an operation with blocks are checked where those blocks pass them.
            ensure!(inst.results.is_empty() || !inst.op.blocks().is_empty(), "it must have no result");
        }
        Ok(())
    }

    /// Checks the operands, and returns the type of the one result that the operation must have.
    fn result_type(&self, inst: &Inst) -> Checked<Option<Type>> {
        let gives = |scalar: Scalar| move |()| Some(scalar.into());
        let nothing = |()| None;
        match inst.op {
            Op::Query(Query::ProgramId(axis) | Query::ProgramCount(axis)) if axis > 2 => {
                Err(format!("a grid has the axes 0, 1 and 2, and no axis {axis}"))
            }
            Op::Query(_) | Op::Clock => Ok(Some(U64.into())),
            Op::Ring | Op::RingCounters => Ok(Some(Ptr.into())),
            Op::Reach(rank) => self.scalars(&[(rank, U64)]).map(gives(U64)),
            Op::LacksAtomics(rank) => self.scalars(&[(rank, U64)]).map(gives(Bool)),
            Op::Translate { address, rank: index } | Op::Offset { address, index, .. } => {
                self.scalars(&[(address, Ptr), (index, U64)]).map(gives(Ptr))
            }
            Op::Disjoint([(a, a_bytes), (b, b_bytes)]) => {
                self.scalars(&[(a, Ptr), (a_bytes, U64), (b, Ptr), (b_bytes, U64)]).map(gives(Bool))
            }
            Op::Permute { tile, from, .. } => {
                let result = self.only_result(inst)?;
                check_shape(from)?;
                ensure!(result.shape.is_some(), "its result must be a tile");
                self.expect(tile, result.scalar, Some(from)).map(|()| Some(result))
            }
            Op::Repack { tile, from } => {
                let (result, source) = (self.only_result(inst)?, self.kernel.type_of(tile).scalar);
                check_shape(from)?;
                ensure!(source.is_number() && result.scalar.is_number(), "only numbers can be repacked");
                let bytes = from.lanes() * source.bytes();
                let fits = result.shape.is_some_and(|shape| shape.lanes() * result.scalar.bytes() == bytes);
                ensure!(fits, "its result must be a tile of {bytes} bytes");
                ensure!(bytes as usize <= MAX_REPACKED_BYTES, "{bytes} bytes are over {MAX_REPACKED_BYTES}");
                self.expect(tile, source, Some(from)).map(|()| Some(result))
            }
            Op::Reduce { along, tile, shape, live, .. } => {
                let scalar = self.only_result(inst)?.scalar;
                ensure!(scalar.is_number() && !scalar.is_half(), "{scalar} cannot be reduced");
                self.live(shape, live)?;
                self.expect(tile, scalar, Some(shape))?;
                let kept = along.map(|axis| if axis == Axis::Cols { shape.rows } else { shape.cols });
                Ok(Some(Type { scalar, shape: kept.map(Shape::line) }))
            }
            Op::Dot(dot) => self.dot(dot).map(Some),
            Op::Load { access, .. } => self.access(access).map(Some),
            Op::Store { access, value, .. } => {
                self.expect(value, access.element, self.access(access)?.shape).map(nothing)
            }
            Op::Atomic { access, op, ordering, .. } => self.atomic(access, op, ordering),
            Op::Fence { ordering: Ordering::Relaxed, .. } => Err("a fence must acquire or release".into()),
            Op::Wait { address, value, timeout, .. } => {
                let scalar = self.kernel.type_of(value).scalar;
                ensure!(is_word(scalar), "a wait takes a 32- or 64-bit integer, not {scalar}");
                self.scalars(&[(address, Ptr), (value, scalar)]).and(self.site(timeout)).map(gives(scalar))
            }
            Op::Spin { step: SpinStep::Read(value), .. } => self.scalars(&[(value, U64)]).map(nothing),
            Op::Spin { step: SpinStep::Repeat(timeout), .. } => self.site(timeout).map(nothing),
            Op::Check { failed, fault } => self.fault(failed, fault, None).map(nothing),
            Op::Report { failed, lanes, fault } => {
                lanes.map_or(Ok(()), |(shape, live)| self.live(shape, live))?;
                self.fault(failed, fault, lanes.map(|(shape, _)| shape)).map(nothing)
            }
            Op::If { condition, .. } => self.scalars(&[(condition, Bool)]).map(nothing),
            Op::Loop { ref params, ref inits, .. } => self.copies(inits, params).map(nothing),
            Op::Break { label, ref values } => self.copies(values, &self.target(label)?.results).map(nothing),
            Op::Continue { label, ref values } => match &self.target(label)?.op {
                Op::Loop { params, .. } => self.copies(values, params).map(nothing),
                _ => Err("its label does not name a loop".into()),
            },
            Op::Fused { shape, independent, .. } => {
                check_shape(shape).and(self.scalars(&[(independent, Bool)])).map(nothing)
            }
            Op::Pipeline { .. }
            | Op::Fetch { .. }
            | Op::Describe { .. }
            | Op::FetchBox { .. }
            | Op::Reserve
            | Op::Commit
            | Op::Await
            | Op::Drain
            | Op::Take(_) => self.pipelined(&inst.op),
            Op::Fence { .. }
            | Op::Spin { .. }
            | Op::LeaveIfFaulted
            | Op::Scope { .. }
            | Op::Return
            | Op::Barrier => Ok(None),
            // The arithmetic operations. One that `arithmetic` does not know is refused.
            ref op => self.arithmetic(op, self.only_result(inst)?).map(Some),
        }
    }

    fn arithmetic(&self, op: &Op, result: Type) -> Checked<Type> {
        let Type { scalar, shape } = result;
        let all =
            |values: &[Value], scalar| values.iter().try_for_each(|value| self.expect(*value, scalar, shape));
        let source = |value| self.kernel.type_of(value).scalar;
        let is_defined = match *op {
            Op::Unary(op, a) => all(&[a], scalar).map(|()| unary_takes(op, scalar))?,
            Op::Binary(op, a, b) => all(&[a, b], scalar).map(|()| binary_takes(op, scalar))?,
            Op::Compare(_, a, b) => all(&[a, b], source(a)).map(|()| scalar == Bool)?,
            Op::Fma(a, b, c) => all(&[a, b, c], scalar).map(|()| scalar.is_float())?,
            Op::Cast(a) => {
                all(&[a], source(a)).map(|()| scalar != Ptr && (source(a) != Ptr || result == U64.into()))?
            }
            Op::Bitcast(a) => {
                all(&[a], source(a))?;
                scalar.is_number() && source(a).is_number() && scalar.bytes() == source(a).bytes()
            }
            Op::Select { condition, then, otherwise } => {
                all(&[condition], Bool).and(all(&[then, otherwise], scalar)).map(|()| true)?
            }
            Op::Iota(_) => scalar.is_integer() && shape.is_some(),
            Op::Within { rows, cols } => {
                self.scalars(&[(rows, U64), (cols, U64)]).map(|()| scalar == Bool && shape.is_some())?
            }
            _ => false,
        };
        ensure!(is_defined, "this operation cannot give a {result} from these operands");
        Ok(result)
    }

    fn dot(&self, dot: Dot) -> Checked<Type> {
        let Dot { element, a, b, acc } = dot;
        ensure!(element == Scalar::F32 || element.is_half(), "tiles of {element} have no matrix product");
        for factor @ Factor { source, shape, rows, cols, is_transposed } in [a, b] {
            self.extent(shape, rows, cols)?;
            ensure!(
                !is_transposed || shape.rows.min(shape.cols) > 1,
                "a {shape} factor cannot be transposed"
            );
            match source {
                Source::Tile(tile) => self.expect(tile, element, Some(factor.source_shape().laid_out()))?,
                Source::Memory { base, stride, .. } => self.scalars(&[(base, Ptr), (stride, U64)])?,
                Source::Shared(slot) => self.shared_factor(slot, element, factor)?,
            }
        }
        ensure!(a.shape.cols == b.shape.rows, "a {} cannot be multiplied by a {}", a.shape, b.shape);
        let shape = Some(dot.shape().laid_out());
        self.expect(acc, Scalar::F32, shape).map(|()| Type { scalar: Scalar::F32, shape })
    }

    fn atomic(&self, access: Access, op: AtomicOp, ordering: Ordering) -> Checked<Option<Type>> {
        let ty = self.access(access)?;
        let is_defined = is_word(ty.scalar) || ty.scalar.is_float() && matches!(op, AtomicOp::Add(_));
        ensure!(is_defined, "this atomic operation is not defined on {}", ty.scalar);
        let is_store = matches!(op, AtomicOp::Store(_));
        ensure!(!(op == AtomicOp::Load && ordering.releases()), "an atomic load cannot release");
        ensure!(!(is_store && ordering.acquires()), "an atomic store cannot acquire");
        op.operands().into_iter().try_for_each(|operand| self.expect(operand, ty.scalar, ty.shape))?;
        Ok((!is_store).then_some(ty))
    }

    /// Returns the type of the value that is read or written.
    pub(super) fn access(&self, access: Access) -> Checked<Type> {
        ensure!(access.element != Ptr, "addresses cannot be loaded or stored");
        self.expect(access.base, Ptr, None)?;
        if let Some(lanes) = access.lanes {
            self.live(lanes.shape, lanes.live)?;
            match lanes.addressing {
                Addressing::Rows { stride } => self.expect(stride, U64, None)?,
                Addressing::Indexed { indices } => self.expect(indices, U64, Some(lanes.shape))?,
            }
        }
        Ok(Type { scalar: access.element, shape: access.shape() })
    }

    fn live(&self, shape: Shape, live: Live) -> Checked {
        self.extent(shape, live.rows, live.cols)?;
        self.expect(live.mask, Bool, Some(shape))
    }

    fn extent(&self, shape: Shape, rows: Value, cols: Value) -> Checked {
        check_shape(shape)?;
        for (count, size) in [(rows, shape.rows), (cols, shape.cols)] {
            self.expect(count, U64, None)?;
            let fits = self.kernel.constant_of(count).is_none_or(|count| count.bits <= size.into());
            ensure!(fits, "more lanes are live than {shape} has");
        }
        Ok(())
    }

    fn fault(&self, failed: Value, fault: Fault, shape: Option<Shape>) -> Checked {
        self.site(fault.site)?;
        self.expect(failed, Bool, shape)?;
        fault.details.iter().try_for_each(|detail| self.expect(*detail, U64, shape))
    }

    fn site(&self, site: FaultId) -> Checked {
        ensure!(site.index() < self.kernel.faults.len(), "its fault is not in the table");
        Ok(())
    }

    fn copies(&self, values: &[Value], to: &[Value]) -> Checked {
        ensure!(values.len() == to.len(), "its target takes {} values, not {}", to.len(), values.len());
        values.iter().zip(to).try_for_each(|(value, to)| {
            let Type { scalar, shape } = self.kernel.type_of(*to);
            self.expect(*value, scalar, shape)
        })
    }

    fn only_result(&self, inst: &Inst) -> Checked<Type> {
        ensure!(inst.results.len() == 1, "it must have one result");
        Ok(self.kernel.type_of(inst.results[0]))
    }

    pub(super) fn scalars(&self, operands: &[(Value, Scalar)]) -> Checked {
        operands.iter().try_for_each(|&(value, scalar)| self.expect(value, scalar, None))
    }

    /// Checks that `value` has this type, or is a scalar that can stand for it.
    fn expect(&self, value: Value, scalar: Scalar, shape: Option<Shape>) -> Checked {
        let found = self.kernel.type_of(value);
        let fits = found.scalar == scalar && (found.shape.is_none() || found.shape == shape);
        ensure!(fits, "{} is a {found} where a {} belongs", self.name(value), Type { scalar, shape });
        Ok(())
    }
}

fn is_word(scalar: Scalar) -> bool {
    scalar.is_integer() && matches!(scalar.bytes(), 4 | 8)
}

fn unary_takes(op: UnaryOp, scalar: Scalar) -> bool {
    use UnaryOp::*;
    match op {
        Neg | Abs => scalar.is_number(),
        Not => scalar.is_integer() || scalar == Bool,
        CountOnes | LeadingZeros | TrailingZeros => scalar.is_integer(),
        Floor | Ceil | Trunc | Sqrt | Exp | Log | Tanh => scalar.is_float(),
        ApproxExp2 => scalar == Scalar::F32,
    }
}

fn binary_takes(op: BinaryOp, scalar: Scalar) -> bool {
    use BinaryOp::*;
    match op {
        Add | Sub | Mul | Div | Rem | Min | Max => scalar.is_number(),
        And | Or | Xor => scalar.is_integer() || scalar == Bool,
        Shl | Shr | SaturatingAdd | SaturatingSub => scalar.is_integer(),
        Minimum | Maximum => scalar.is_float(),
        Scale => scalar.is_float() && !scalar.is_half(),
    }
}

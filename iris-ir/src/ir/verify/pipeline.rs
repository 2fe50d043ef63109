//! The rules of pipelines that do not depend on the order in which their operations run.

use super::{Checked, Verifier, check_shape, ensure};
use crate::ir::Scalar::{Bool, Ptr, U32, U64};
use crate::ir::{Addressing, Factor, Inst, Matrix, Op, Region, Scalar, Slot, Type, Value};

/// A part of a pipeline.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    /// The body of a pipeline that has no producer.
    Interleaved,
    Producer,
    /// The body of a pipeline that has a producer.
    Consumer,
}

impl<'a> Verifier<'a> {
    /// Checks both blocks of the pipeline `inst`.
    pub(super) fn pipeline(
        &mut self,
        inst: &'a Inst,
        slots: &'a [Slot],
        producer: &'a [Inst],
        body: &'a [Inst],
    ) -> Checked {
        ensure!(!producer.iter().any(|inst| inst.op.is_terminator()), "a producer must have no terminator");
        let outer = std::mem::take(&mut self.enclosing);
        self.pipeline = Some((slots, Part::Producer));
        self.sequence(producer, &[])?;
        self.current = Some(inst);
        self.enclosing.push(inst);
        self.pipeline = Some((slots, if producer.is_empty() { Part::Interleaved } else { Part::Consumer }));
        self.block(body, &[])?;
        (self.current, self.enclosing, self.pipeline) = (Some(inst), outer, None);
        Ok(())
    }

    /// Checks that `inst` may stand in the part of a pipeline that is being checked, or outside any.
    pub(super) fn check_part(&self, inst: &Inst) -> Checked {
        let (part, effects) = (self.pipeline.map(|(_, part)| part), inst.op.effects());
        let reads_stage = effects.reads == Some(Region::Stage);
        let belongs = match inst.op {
            Op::Pipeline { .. } => part.is_none(),
            Op::Describe { .. } | Op::FetchBox { .. } | Op::Reserve => part == Some(Part::Producer),
            Op::Fetch { .. } | Op::Commit => matches!(part, Some(Part::Interleaved | Part::Producer)),
            Op::Await => matches!(part, Some(Part::Interleaved | Part::Consumer)),
            Op::Drain => part == Some(Part::Interleaved),
            _ => match part {
                None | Some(Part::Interleaved) => true,
                Some(Part::Consumer) => (effects.reads.is_none() || reads_stage) && effects.writes.is_none(),
                Some(Part::Producer) => {
                    let is_control = inst.op.label().is_some() || inst.op.is_terminator();
                    (inst.op.is_pure() || is_control)
                        && !inst.results.iter().any(|it| self.kernel.is_tile(*it))
                }
            },
        };
        let place = match part {
            None => "outside a pipeline",
            Some(Part::Interleaved) => "in a pipeline without a producer",
            Some(Part::Producer) => "in a producer",
            Some(Part::Consumer) => "in the body of a pipeline with a producer",
        };
        ensure!(belongs, "it cannot stand {place}");
        Ok(())
    }

    /// Checks the operands of a pipeline or of one of its operations, and returns the type of its result.
    pub(super) fn pipelined(&self, op: &Op) -> Checked<Option<Type>> {
        match *op {
            Op::Pipeline { label, lead, ref slots, .. } => {
                ensure!(lead > 0, "a pipeline must fill at least one stage ahead");
                for (index, slot) in (0..).zip(slots) {
                    check_shape(slot.shape)?;
                    ensure!(slot.element != Ptr, "a slot cannot hold addresses");
                    ensure!((slot.pipeline, slot.index) == (label, index), "its slot {index} is misnumbered");
                }
            }
            Op::Fetch { slot, access, is_whole, .. } => {
                let ty = self.slot(slot)?;
                ensure!(self.access(access)? == ty, "its slot holds a {ty}");
                let lanes = access.lanes.filter(|lanes| matches!(lanes.addressing, Addressing::Rows { .. }));
                let mask = lanes.ok_or("a fetch must address its tile by rows")?.live.mask;
                ensure!(!is_whole || self.is(mask, 1), "a whole fetch cannot have a mask");
            }
            Op::Describe { slot, matrix: Matrix { base, stride, rows, cols } } => {
                self.slot(slot).and(self.scalars(&[(base, Ptr), (stride, U64), (rows, U64), (cols, U64)]))?;
                return Ok(Some(Bool.into()));
            }
            Op::FetchBox { slot, row, col } => {
                self.slot(slot).and(self.scalars(&[(row, U32), (col, U32)]))?
            }
            Op::Take(slot) => return self.slot(slot).map(Some),
            _ => {}
        }
        Ok(None)
    }

    pub(super) fn shared_factor(&self, slot: Slot, element: Scalar, factor: Factor) -> Checked {
        let ty = self.slot(slot)?;
        ensure!(ty == Type { scalar: element, shape: Some(factor.source_shape()) }, "its slot holds a {ty}");
        let is_full = self.is(factor.rows, factor.shape.rows) && self.is(factor.cols, factor.shape.cols);
        ensure!(is_full, "all lanes of a factor in a slot must be live");
        Ok(())
    }

    /// Returns the type of the slot's tile.
    fn slot(&self, slot: Slot) -> Checked<Type> {
        let declared = self.pipeline.and_then(|(slots, _)| slots.get(slot.index as usize));
        ensure!(declared == Some(&slot), "its slot is not one of an enclosing pipeline");
        Ok(Type { scalar: slot.element, shape: Some(slot.shape) })
    }

    fn is(&self, value: Value, bits: u32) -> bool {
        self.kernel.constant_of(value).is_some_and(|constant| constant.bits == bits.into())
    }
}

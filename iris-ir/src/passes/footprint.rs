//! Which lanes of two tile accesses can meet in memory.

use crate::ir::{Access, Addressing, Live, Op, Shape, Value};

/// The place of each lane of an access by rows. Where two accesses have equal footprints, a lane of one
/// overlaps no lane of the other but its namesake, so they may run lane by lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Footprint {
    base: Value,
    element_bytes: u32,
    shape: Shape,
    /// For several rows, the stride and the live lanes. Rows may be closer than the tile is wide, and then only
    /// the lanes that are live together are known to lie apart.
    rows: Option<(Value, Live)>,
}

impl Footprint {
    /// `None` for a scalar or indexed access.
    pub(super) fn of(access: &Access) -> Option<Self> {
        let lanes = access.lanes?;
        let Addressing::Rows { stride } = lanes.addressing else { return None };
        let rows = (lanes.shape.rows > 1).then_some((stride, lanes.live));
        Some(Self { base: access.base, element_bytes: access.element.bytes(), shape: lanes.shape, rows })
    }
}

/// What an access does to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    Read,
    Write,
}

/// The access of a load, a store or an atomic operation.
pub(super) fn access_of(op: &Op) -> Option<(&Access, Use)> {
    match op {
        Op::Load { access, .. } | Op::Atomic { access, op: crate::ir::AtomicOp::Load, .. } => {
            Some((access, Use::Read))
        }
        Op::Store { access, .. } | Op::Atomic { access, .. } => Some((access, Use::Write)),
        _ => None,
    }
}

//! The memory that a tile access by rows covers.

use crate::ir::{Access, Addressing, Live, Shape, Value};

/// The address of each lane of an access by rows.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Footprint {
    pub base: Value,
    pub element_bytes: u32,
    pub shape: Shape,
    /// `None` for a tile of one row.
    pub stride: Option<Value>,
    pub live: Live,
}

impl Footprint {
    /// Returns `None` for a scalar or indexed access.
    pub fn of(access: &Access) -> Option<Self> {
        let lanes = access.lanes?;
        let Addressing::Rows { stride } = lanes.addressing else { return None };
        let (shape, stride) = (lanes.shape, (lanes.shape.rows > 1).then_some(stride));
        Some(Self {
            base: access.base,
            element_bytes: access.element.bytes(),
            shape,
            stride,
            live: lanes.live,
        })
    }

    /// Whether each lane can overlap only the same lane of `other`, so that the two accesses may run lane by lane.
    pub fn coincides(self, other: Self) -> bool {
        // The stride may be less than the tile's width. Then only lanes that are live together are known to be
        // disjoint, so tiles of several rows must have the same live lanes.
        self == if self.stride.is_none() { Self { live: self.live, ..other } } else { other }
    }
}

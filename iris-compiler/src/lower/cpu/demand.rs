//! Finds the demanded lanes of each tile: those that something reads. A sweep can then stop at the end of a ragged
//! tile.

use std::collections::HashMap;

use crate::ir::{Block, Inst, Kernel, Live, Op, Value};
use crate::lower::program::access_of;
use crate::lower::{Program, Val};

/// The first `rows` rows and `cols` columns of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    pub rows: Value,
    pub cols: Value,
}

impl Extent {
    /// The lanes that `op` works on, if it ignores the rest.
    pub fn of(op: &Op) -> Option<Self> {
        let Live { rows, cols, .. } = match *op {
            Op::Reduce { live, .. } | Op::Report { lanes: Some((_, live)), .. } => live,
            _ => access_of(op)?.lanes?.live,
        };
        Some(Self { rows, cols })
    }
}

/// The lanes of a tile that must be computed.
#[derive(Clone, Debug)]
pub enum Demand {
    /// The union of these extents.
    Within(Vec<Extent>),
    All,
}

impl Demand {
    pub const NONE: Self = Self::Within(Vec::new());

    /// With more extents than this, computing their bounds costs more than it is likely to save.
    const MAX_EXTENTS: usize = 8;

    pub fn include(&mut self, other: &Self) {
        match (&mut *self, other) {
            (Self::Within(known), Self::Within(more)) if known.len() < Self::MAX_EXTENTS => {
                for extent in more {
                    if !known.contains(extent) {
                        known.push(*extent);
                    }
                }
            }
            _ => *self = Self::All,
        }
    }
}

/// The [`Demand`] on each tile of a kernel.
#[derive(Default)]
pub struct Demands<'k> {
    tiles: HashMap<Value, Demand>,
    use_counts: Vec<usize>,
    /// The pure instructions outside fused groups, by their results.
    definitions: HashMap<Value, &'k Inst>,
}

impl<'k> Demands<'k> {
    pub fn new(kernel: &'k Kernel) -> Self {
        let mut demands = Self { use_counts: kernel.use_counts(), ..Self::default() };
        demands.walk_backwards(kernel, &kernel.body, false);
        demands
    }

    pub fn on(&self, tile: Value) -> &Demand {
        static NONE: Demand = Demand::NONE;
        self.tiles.get(&tile).unwrap_or(&NONE)
    }

    /// How often `value` is an operand in the kernel.
    pub fn uses_of(&self, value: Value) -> usize {
        self.use_counts[value.index()]
    }

    /// Computes `scalar` here, ahead of its definition, if that takes only a few pure operations. A group needs this
    /// for the extent of a reader that comes later.
    pub fn compute_early<'c>(&self, cx: &Program<'_, 'c>, scalar: Value) -> Option<Val<'c>> {
        self.compute(cx, scalar, &mut 32)
    }

    fn compute<'c>(&self, cx: &Program<'_, 'c>, scalar: Value, budget: &mut u32) -> Option<Val<'c>> {
        // The scalar and the group both dominate the reader, so whichever was lowered first dominates the other.
        if let Some(known) = cx.known(scalar) {
            return Some(known);
        }
        *budget = budget.checked_sub(1)?;
        let inst = self.definitions.get(&scalar)?;
        let compute = |operand| Some((operand, self.compute(cx, operand, budget)?));
        let operands: HashMap<_, _> = inst.op.operands().into_iter().map(compute).collect::<Option<_>>()?;
        cx.pure(inst, |operand| operands[&operand])
    }

    fn walk_backwards(&mut self, kernel: &Kernel, block: &'k Block, is_fused: bool) {
        for inst in block.iter().rev() {
            for inner in inst.op.blocks() {
                self.walk_backwards(kernel, inner, matches!(inst.op, Op::Fused { .. }));
            }
            // A load demands its indices in all its live lanes, because a sweep may go further than the load's readers.
            let demand = match (Extent::of(&inst.op), inst.results.first()) {
                (Some(extent), _) => Demand::Within(vec![extent]),
                (None, Some(&result)) if is_fused => self.on(result).clone(),
                _ => Demand::All,
            };
            for operand in inst.op.operands().into_iter().filter(|&value| kernel.is_tile(value)) {
                self.tiles.entry(operand).or_insert(Demand::NONE).include(&demand);
            }
            if inst.op.is_pure() && !is_fused {
                self.definitions.extend(inst.results.first().map(|&result| (result, inst)));
            }
        }
    }
}

//! Finds which lanes of each tile anything reads, so that a sweep can stop at the end of a ragged tile.

use std::collections::HashMap;

use crate::ir::{Block, Inst, Kernel, Live, Op, Query, Value};
use crate::lower::emit::Val;
use crate::lower::program::Program;

/// The first `rows` rows and `cols` columns of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub rows: Value,
    pub cols: Value,
}

impl From<Live> for Extent {
    fn from(Live { rows, cols, .. }: Live) -> Self {
        Self { rows, cols }
    }
}

/// The lanes of a tile that must be computed.
#[derive(Clone, Debug)]
pub enum Demand {
    Within(Vec<Extent>),
    All,
}

impl Demand {
    pub const NONE: Self = Self::Within(Vec::new());

    /// Past this many extents, working out their bounds costs more than it is likely to save.
    const MOST_EXTENTS: usize = 8;

    pub fn is_none(&self) -> bool {
        matches!(self, Self::Within(extents) if extents.is_empty())
    }

    pub fn include(&mut self, other: &Self) {
        match (&mut *self, other) {
            (Self::Within(known), Self::Within(more)) if known.len() < Self::MOST_EXTENTS => {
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

/// The lanes that an operation works on, if it ignores the rest.
pub fn live_lanes(op: &Op) -> Option<Live> {
    match *op {
        Op::Load { access, .. } | Op::Store { access, .. } | Op::Atomic { access, .. } => {
            Some(access.lanes?.live)
        }
        Op::Reduce { live, .. } | Op::Report { lanes: Some((_, live)), .. } => Some(live),
        _ => None,
    }
}

pub struct Demands<'k> {
    tiles: HashMap<Value, Demand>,
    reads: HashMap<Value, usize>,
    /// The pure scalar instructions, by their results.
    definitions: HashMap<Value, &'k Inst>,
}

impl<'k> Demands<'k> {
    pub fn of(kernel: &'k Kernel) -> Self {
        let mut demands = Self { tiles: HashMap::new(), reads: HashMap::new(), definitions: HashMap::new() };
        demands.walk_backwards(kernel, &kernel.body, false);
        demands
    }

    pub fn on(&self, tile: Value) -> &Demand {
        static NONE: Demand = Demand::NONE;
        self.tiles.get(&tile).unwrap_or(&NONE)
    }

    /// How many operands in the kernel are `tile`.
    pub fn reads_of(&self, tile: Value) -> usize {
        self.reads.get(&tile).copied().unwrap_or(0)
    }

    /// A reader's extent may be defined after the group that computes its tile. This computes it now, if it
    /// takes only a few pure operations.
    pub fn early<'c>(&self, cx: &Program<'_, 'c>, scalar: Value) -> Option<Val<'c>> {
        self.compute(cx, scalar, &mut 32)
    }

    fn compute<'c>(&self, cx: &Program<'_, 'c>, scalar: Value, budget: &mut u32) -> Option<Val<'c>> {
        // The scalar and the group both dominate the reader, so whichever was lowered first dominates the other.
        if let Some(known) = cx.known(scalar) {
            return Some(known);
        }
        *budget = budget.checked_sub(1)?;
        let inst = self.definitions.get(&scalar)?;
        let operands =
            inst.op.operands().into_iter().map(|operand| Some((operand, self.compute(cx, operand, budget)?)));
        let operands: HashMap<_, _> = operands.collect::<Option<_>>()?;
        cx.pure(inst, |operand| operands[&operand])
    }

    fn walk_backwards(&mut self, kernel: &Kernel, block: &'k Block, is_fused: bool) {
        for inst in block.iter().rev() {
            for inner in inst.op.blocks() {
                self.walk_backwards(kernel, inner, matches!(inst.op, Op::Fused { .. }));
            }
            // A load's indices are needed wherever it is live, as a sweep may go further than its readers do.
            let demand = match (live_lanes(&inst.op), inst.results.first()) {
                (Some(live), _) => Demand::Within(vec![live.into()]),
                (None, Some(&result)) if is_fused => self.on(result).clone(),
                _ => Demand::All,
            };
            for operand in
                inst.op.operands().into_iter().filter(|&value| kernel.type_of(value).shape.is_some())
            {
                self.tiles.entry(operand).or_insert(Demand::NONE).include(&demand);
                *self.reads.entry(operand).or_default() += 1;
            }
            if let Op::Unary(..)
            | Op::Binary(..)
            | Op::Compare(..)
            | Op::Cast(_)
            | Op::Offset { .. }
            | Op::Reach(_)
            | Op::Translate { .. }
            | Op::Select { .. }
            | Op::Query(Query::Rank | Query::WorldSize) = inst.op
                && !is_fused
            {
                self.definitions.extend(inst.results.first().map(|&result| (result, inst)));
            }
        }
    }
}

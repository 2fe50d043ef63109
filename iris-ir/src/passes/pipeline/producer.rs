//! The part of a round that runs ahead: its effects, and what those depend on.

use std::collections::HashMap;

use super::round::{Round, Step};
use crate::ir::{Access, Addressing, Inst, Label, Lanes, Live, LoadCache, Op, Ordering, Slot, Value};

pub struct Producer {
    pub round: Round,
    /// The loads that have become fetches, in order.
    pub loads: Vec<FetchedLoad>,
}

/// A load by rows whose tile only the consumer uses.
#[derive(Clone, Copy)]
pub struct FetchedLoad {
    pub slot: Slot,
    /// The load's result.
    pub tile: Value,
    pub base: Value,
    pub stride: Value,
    pub live: Live,
}

impl Producer {
    /// Returns `None` if it would fetch nothing, or if an effect depends on a product.
    pub fn new(whole: &Round, pipeline: Label) -> Option<Self> {
        let (mut round, mut loads) = (whole.clone(), Vec::new());
        let needed = round.slice(Vec::new());
        for step in &mut round.steps {
            if let Step::Run(Inst { op, results, .. }) = step
                && let Op::Load { access: access @ Access { element, base, lanes }, cache } = *op
                && let Some(Lanes { shape, addressing: Addressing::Rows { stride }, live }) = lanes
                && cache != LoadCache::Volatile
                && !needed.contains(&results[0])
            {
                let slot = Slot { pipeline, index: loads.len() as u32, element, shape };
                loads.push(FetchedLoad { slot, tile: results.remove(0), base, stride, live });
                *op = Op::Fetch { slot, access, cache, is_whole: false };
            }
        }
        let multiplies = round.operations().any(|op| matches!(op, Op::Dot(_)));
        (!loads.is_empty() && !multiplies).then(|| Self { round: with_drains(round), loads })
    }

    pub fn slots(&self) -> Vec<Slot> {
        self.loads.iter().map(|load| load.slot).collect()
    }

    /// Each fetched load, by its result.
    pub fn loads_by_tile(&self) -> HashMap<Value, FetchedLoad> {
        self.loads.iter().map(|load| (load.tile, *load)).collect()
    }
}

/// Puts a `Drain` before each write that could change what a fetch in flight reads, and before each release, which
/// could tell a peer that it may.
fn with_drains(round: Round) -> Round {
    let (mut steps, mut is_in_flight) = (Vec::new(), true);
    for step in round.steps {
        match step {
            Step::Run(inst) => steps.extend(drained(inst, &mut is_in_flight).map(Step::Run)),
            exit => steps.push(exit),
        }
    }
    Round { steps, ..round }
}

/// `inst`, with a `Drain` before it if it needs one. `is_in_flight` tracks whether any fetch may be.
fn drained(mut inst: Inst, is_in_flight: &mut bool) -> impl Iterator<Item = Inst> + use<> {
    inst.op.map_blocks(|block| {
        let mut is_in_flight = *is_in_flight;
        block.into_iter().flat_map(|inner| drained(inner, &mut is_in_flight)).collect()
    });
    let effects = inst.op.effects();
    let conflicts = effects.writes.is_some() || effects.ordering.is_some_and(Ordering::releases);
    let drain = (conflicts && *is_in_flight).then(|| Inst { op: Op::Drain, results: Vec::new(), ..inst });
    *is_in_flight = matches!(inst.op, Op::Fetch { .. }) || *is_in_flight && !conflicts;
    drain.into_iter().chain([inst])
}

//! The part of a round that runs behind: the pure work that the loop's results depend on.

use std::collections::HashMap;

use super::Definitions;
use super::producer::{FetchedLoad, Producer};
use super::round::{Round, Step, has_effect};
use crate::ir::{BinaryOp, Builder, Dot, Factor, Inst, Live, Op, Shape, Slot, Source, Value};

pub struct Consumer {
    pub round: Round,
    /// The results of the producer's effects that the consumer uses. They are scalars.
    pub received: Vec<Value>,
    /// The round with the producer's checks and reports, and with an `Await` where the producer form needs it.
    pub with_faults: Round,
}

impl Consumer {
    /// The loop's exits use `outputs`. Returns `None` if it would have no product, or need a tile that the producer cannot fetch.
    pub fn new(
        builder: &mut Builder,
        definitions: &Definitions,
        whole: &Round,
        outputs: Vec<Value>,
        producer: &Producer,
    ) -> Option<Self> {
        let (loads, padded) = (producer.loads_by_tile(), HashMap::new());
        let mut reader = StageReader { builder, definitions, loads, padded };
        let mut round = whole.clone();
        for step in &mut round.steps {
            if let Step::Run(inst) = step {
                reader.rewrite(inst);
            }
        }
        let with_faults = with_faults(round.clone(), producer, &outputs);
        let of_effects = round.insts().filter(|inst| has_effect(inst)).flat_map(|inst| inst.results.clone());
        let mut received: Vec<_> = of_effects.collect();
        round.steps.retain(|step| !step.inst().is_some_and(has_effect));
        let needed = round.slice(outputs);
        received.retain(|value| needed.contains(value));

        let consumer = Self { round, received, with_faults };
        let needs_tile = consumer.received.iter().any(|&value| builder.kernel.is_tile(value));
        (!needs_tile && !consumer.dots().is_empty()).then_some(consumer)
    }

    pub fn dots(&self) -> Vec<Dot> {
        self.round
            .operations()
            .filter_map(|op| if let Op::Dot(dot) = op { Some(*dot) } else { None })
            .collect()
    }
}

/// A producer commits a stage only if the round reaches its last load. So the consumer awaits the stage at the first
/// load, but before that it does what the producer does up to the last load, which could end the program.
fn with_faults(mut round: Round, producer: &Producer, outputs: &[Value]) -> Round {
    let takes = |step: &Step| step.inst().is_some_and(|inst| matches!(inst.op, Op::Take(_)));
    if let (Some(first), Some(last)) =
        (round.steps.iter().position(takes), round.steps.iter().rposition(takes))
    {
        let produced = producer.round.defined();
        let is_early =
            |step: &Step| step.inst().is_none_or(|it| it.results.iter().all(|it| produced.contains(it)));
        let (early, late): (Vec<_>, Vec<_>) = round.steps.drain(first..=last).partition(is_early);
        let wait = late[0].inst().map(|take| Step::Run(Inst { op: Op::Await, results: Vec::new(), ..*take }));
        round.steps.splice(first..first, early.into_iter().chain(wait).chain(late));
    }
    round.slice(outputs.to_vec());
    round
}

/// Turns loads into `Take`s, and makes use of the zeros that a fetch puts in dead lanes.
struct StageReader<'a> {
    builder: &'a mut Builder,
    definitions: &'a Definitions,
    loads: HashMap<Value, FetchedLoad>,
    padded: HashMap<Value, Padded>,
}

/// A tile whose dead lanes are zeros.
#[derive(Clone, Copy)]
struct Padded {
    live: Live,
    /// The slot that holds this very tile, or its transpose.
    slot: Option<Slot>,
    is_transposed: bool,
}

impl StageReader<'_> {
    fn rewrite(&mut self, Inst { op, results, .. }: &mut Inst) {
        op.blocks_mut().into_iter().flatten().for_each(|inner| self.rewrite(inner));
        let Some(&result) = results.first() else { return };
        let shape = self.builder.kernel.type_of(result).shape;
        let padded = match *op {
            Op::Load { .. } if let Some(&FetchedLoad { slot, live, .. }) = self.loads.get(&result) => {
                *op = Op::Take(slot);
                Padded { live, slot: Some(slot), is_transposed: false }
            }
            Op::Cast(tile) if let Some(&padded) = self.padded.get(&tile) => Padded { slot: None, ..padded },
            Op::Select { condition, then, otherwise }
                if let Some((&padded, shape)) = self.padded.get(&then).zip(shape)
                    && self.is(otherwise, 0)
                    && self.holds_where_live(condition, padded.live, shape) =>
            {
                // A cast to the same type, which folds away.
                *op = Op::Cast(then);
                padded
            }
            Op::Permute { tile, from, by }
                if let Some(&padded) = self.padded.get(&tile)
                    && shape.is_some_and(|to| by.transposes(from, to)) =>
            {
                let live = Live {
                    rows: padded.live.cols,
                    cols: padded.live.rows,
                    mask: self.builder.constant(true),
                };
                Padded { live, is_transposed: !padded.is_transposed, ..padded }
            }
            Op::Dot(dot) => {
                return *op = Op::Dot(Dot { a: self.factor(dot.a), b: self.factor(dot.b), ..dot });
            }
            _ => return,
        };
        self.padded.insert(result, padded);
    }

    /// A factor whose dead lanes are zeros already needs no counts, and may be read where the fetch put it.
    fn factor(&mut self, factor: Factor) -> Factor {
        if let Source::Tile(tile) = factor.source
            && let Some(&Padded { live, slot, is_transposed }) = self.padded.get(&tile)
            && !factor.is_transposed
            && factor.shape == factor.shape.laid_out()
            && self.covers([factor.rows, factor.cols], live, factor.shape)
        {
            let [rows, cols] =
                [factor.shape.rows, factor.shape.cols].map(|it| self.builder.constant(u64::from(it)));
            let (source, is_transposed) =
                slot.map_or((factor.source, false), |it| (Source::Shared(it), is_transposed));
            return Factor { source, rows, cols, is_transposed, ..factor };
        }
        factor
    }

    /// Whether `condition` is certain to be true in each lane of `live`.
    fn holds_where_live(&self, condition: Value, live: Live, shape: Shape) -> bool {
        match self.definitions.get(&condition) {
            _ if condition == live.mask => true,
            Some(&Op::Within { rows, cols }) => self.covers([rows, cols], live, shape),
            Some(&Op::Binary(BinaryOp::And, a, b)) => {
                [a, b].iter().all(|&it| self.holds_where_live(it, live, shape))
            }
            _ => false,
        }
    }

    /// Whether the first `rows` rows and `cols` columns are certain to hold each lane of `live`.
    fn covers(&self, [rows, cols]: [Value; 2], live: Live, shape: Shape) -> bool {
        (rows == live.rows || self.is(rows, shape.rows)) && (cols == live.cols || self.is(cols, shape.cols))
    }

    fn is(&self, value: Value, bits: u32) -> bool {
        self.builder.kernel.constant_of(value).is_some_and(|constant| constant.bits == bits.into())
    }
}

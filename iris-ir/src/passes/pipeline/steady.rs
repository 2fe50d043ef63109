//! Works out how long a loop's steady state lasts, and what is constant in it.

use std::collections::HashMap;

use super::Definitions;
use super::affine::{Affine, Induction, are_aligned, in_bytes, or_zero};
use super::producer::{FetchedLoad, Producer};
use super::round::{Round, Step, inputs};
use crate::ir::BinaryOp::{And, Min};
use crate::ir::{Class, Comparison, Op, Scalar, Slot, Value, WHOLE_FETCH_ALIGNMENT, WHOLE_FETCH_SPAN};
use crate::passes::fold::Simplifier;

/// The first rounds of a loop: those that do not leave it, and whose tiles are full.
pub struct Steady {
    /// How many there are, as a `u64`.
    pub rounds: Value,
    /// What replaces some values in those rounds.
    pub known: HashMap<Value, Value>,
    /// The slots whose fetches are whole in those rounds, with their base addresses.
    pub whole: Vec<(Slot, Affine)>,
}

impl Steady {
    /// Returns `None` if the rounds before an exit cannot be counted.
    pub fn new(
        out: &mut Simplifier,
        induction: &mut Induction,
        producer: &Producer,
        consumer: &Round,
    ) -> Option<Self> {
        let mut steady =
            Self { rounds: out.builder.constant(u64::MAX), known: HashMap::new(), whole: Vec::new() };
        for step in &producer.round.steps {
            match *step {
                Step::Exit { condition, when, .. } => steady.assume(out, induction, condition, !when)?,
                // A check that cannot be foreseen stays in the steady state.
                Step::Run(ref inst) => {
                    if let Op::Check { failed, .. } | Op::Report { failed, lanes: None, .. } = inst.op {
                        steady.assume(out, induction, failed, false);
                    }
                }
            }
        }
        // A tile that is partial in every round costs little, unless the consumer must track its live lanes.
        let tracks = tracks_live_lanes(consumer);
        let loads = producer.loads.iter().map(|load| (load.slot.shape, [load.live.rows, load.live.cols]));
        let factors = consumer
            .operations()
            .flat_map(|op| if let Op::Dot(dot) = op { vec![dot.a, dot.b] } else { vec![] });
        for (shape, [rows, cols]) in loads.chain(factors.map(|it| (it.shape, [it.rows, it.cols]))) {
            for (count, size) in [(rows, shape.rows), (cols, shape.cols)] {
                if tracks || !induction.is_invariant(count) {
                    steady.assume_full(out, induction, count, size);
                }
            }
        }
        if tracks {
            for operand in consumer.insts().flat_map(inputs).filter(|&it| induction.is_invariant(it)) {
                steady.recomputed(out, induction.definitions, operand);
            }
        }
        Some(steady)
    }

    /// Makes the fetches whole that can be, and shortens the steady state to nothing if one of them is not aligned.
    pub fn require_whole_fetches(
        &mut self,
        out: &mut Simplifier,
        induction: &mut Induction,
        producer: &Producer,
    ) {
        for &FetchedLoad { slot, base, stride, live, .. } in &producer.loads {
            let cols = self.value(live.cols);
            let is_regular =
                out.is(live.mask, 1) && induction.is_invariant(stride) && induction.is_invariant(cols);
            let Some(base) = induction.affine(out, base).filter(|_| is_regular) else { continue };
            let bytes = u64::from(slot.element.bytes());
            if !(u64::from(slot.shape.cols) * bytes).is_multiple_of(WHOLE_FETCH_ALIGNMENT.into()) {
                continue;
            }
            let start = out.pure(Op::Cast(base.first), Scalar::U64.into());
            let [stride_bytes, row_bytes] = [stride, cols].map(|count| in_bytes(out, count, slot.element));
            let is_aligned = are_aligned(out, &[start, base.step, stride_bytes, row_bytes]);
            let too_far =
                out.builder.constant(WHOLE_FETCH_SPAN.div_ceil((u64::from(slot.shape.rows) + 1) * bytes));
            let is_near = out.compare(Comparison::Lt, stride, too_far);
            let is_whole = out.binary(And, is_aligned, is_near);
            if !out.is(is_whole, 0) {
                self.rounds = or_zero(out, is_whole, self.rounds);
                self.whole.push((slot, base));
            }
        }
    }

    /// Whether the steady state may have more rounds than this.
    pub fn may_outlast(&self, out: &Simplifier, rounds: u32) -> bool {
        upper_bound(&|value| out.definition(value), out, self.rounds).is_none_or(|most| most > rounds.into())
    }

    fn value(&self, value: Value) -> Value {
        self.known.get(&value).copied().unwrap_or(value)
    }

    /// Ends the steady state before `condition` can differ from `outcome`. Returns `None` if that cannot be foreseen.
    fn assume(
        &mut self,
        out: &mut Simplifier,
        induction: &mut Induction,
        condition: Value,
        outcome: bool,
    ) -> Option<()> {
        let rounds = induction.rounds_while(out, condition, outcome)?;
        self.rounds = out.binary(Min, self.rounds, rounds);
        self.known.insert(condition, out.builder.constant(outcome));
        Some(())
    }

    /// Ends the steady state before `count` can differ from `size`, if that can be foreseen.
    fn assume_full(&mut self, out: &mut Simplifier, induction: &mut Induction, count: Value, size: u32) {
        let is_open = out.constant_of(count).is_none() && !self.known.contains_key(&count);
        if is_open
            && upper_bound(&|value| induction.definitions.get(&value), out, count) == Some(size.into())
            && let Some(rounds) = induction.rounds_at_least(out, count, size)
        {
            self.rounds = out.binary(Min, self.rounds, rounds);
            self.known.insert(count, out.builder.constant(u64::from(size)));
        }
    }

    /// Computes the invariant `value` again if it is lane-wise arithmetic on a count that is now known.
    fn recomputed(&mut self, out: &mut Simplifier, definitions: &Definitions, value: Value) -> Value {
        let definition = definitions.get(&value).filter(|op| op.effects().class != Class::CrossLane);
        if let Some(original) = definition.filter(|_| !self.known.contains_key(&value)) {
            let mut op = original.clone();
            op.for_each_operand_mut(|operand| *operand = self.recomputed(out, definitions, *operand));
            let copy = if op == *original { value } else { out.pure(op, out.type_of(value)) };
            self.known.insert(value, copy);
        }
        self.value(value)
    }
}

/// Whether `round` does work that only partial tiles need.
pub fn tracks_live_lanes(round: &Round) -> bool {
    round.operations().any(|op| matches!(op, Op::Within { .. }))
}

/// The least constant among the numbers of which `count` is the minimum.
fn upper_bound<'a>(
    definition: &impl Fn(Value) -> Option<&'a Op>,
    out: &Simplifier,
    count: Value,
) -> Option<u128> {
    match definition(count) {
        Some(&Op::Binary(Min, a, b)) => {
            [a, b].into_iter().filter_map(|it| upper_bound(definition, out, it)).min()
        }
        _ => out.constant_of(count).map(|constant| constant.bits),
    }
}

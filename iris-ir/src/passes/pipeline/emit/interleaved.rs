//! The interleaved form, in which each round of a loop runs both the producer and the consumer.

use itertools::{Itertools, chain};

use super::loops::State;
use super::{Emitter, nexts, start};
use crate::ir::BinaryOp::SaturatingSub;
use crate::ir::{Inst, Op, Scalar, Value};
use crate::passes::copy::Copier;
use crate::passes::pipeline::affine::{Affine, Induction, advanced};
use crate::passes::pipeline::round::{Round, Step};
use crate::passes::pipeline::steady::{Steady, tracks_live_lanes};

impl Emitter<'_> {
    /// A prologue that fills the first stages, the steady state if there is one, and the general loop.
    pub(super) fn interleaved(&mut self, induction: &mut Induction) {
        let (producer, consumer) = (self.producer, self.consumer);
        let unused = consumer.received.iter().map(|&value| self.zero_like(value)).collect_vec();
        let mut state = State {
            consumer: self.initial(&consumer.round),
            producer: self.initial(&producer.round),
            queue: unused.repeat(self.lead as usize),
            addresses: Vec::new(),
            is_producing: Some(self.out.builder.constant(true)),
        };
        let stages = self.small(self.lead);
        state = self.repeat(stages, state, |this, state| this.produce(state).0);

        if let Some(mut steady) = Steady::new(self.out, induction, producer, &consumer.round)
            && steady.may_outlast(self.out, self.lead)
        {
            steady.require_whole_fetches(self.out, induction, producer);
            if !steady.whole.is_empty() || tracks_live_lanes(&consumer.round) {
                state = self.interleaved_steady(induction, &steady, state);
            }
        }
        self.endless(state, |this, state| {
            this.out.builder.effect(Op::Await);
            let (state, received) = this.produce(state);
            State { consumer: this.consume(&consumer.round, &state.consumer, received, None), ..state }
        });
    }

    /// The rounds in which both parts are steady. The producer is `lead` rounds ahead, so it leaves them first.
    fn interleaved_steady(&mut self, induction: &mut Induction, steady: &Steady, mut state: State) -> State {
        let (producer, consumer) = (&self.producer.round, &self.consumer.round);
        let lead = self.out.builder.constant(u64::from(self.lead));
        let rounds = self.out.binary(SaturatingSub, steady.rounds, lead);
        state.addresses = steady.whole.iter().map(|(_, base)| base.at(self.out, lead)).collect();
        let (mut after, rounds) = self.repeat_steady(rounds, state.clone(), |this, mut state| {
            this.out.builder.effect(Op::Await);
            let mut round = producer.clone();
            for step in &mut round.steps {
                if let Step::Run(Inst { op: Op::Fetch { slot, access, is_whole, .. }, .. }) = step
                    && let Some(index) = steady.whole.iter().position(|(whole, _)| whole == slot)
                {
                    (access.base, *is_whole) = (state.addresses[index], true);
                }
            }
            let mut copier = start(&round, &state.producer, Some(steady), []);
            this.steps(&round, &mut copier, None);
            this.out.builder.effect(Op::Commit);
            state.producer = nexts(&round, &copier);
            for (address, (_, base)) in state.addresses.iter_mut().zip(&steady.whole) {
                *address = advanced(this.out, *address, base.step);
            }
            let sent = this.consumer.received.iter().map(|&value| copier.value(value)).collect();
            let received = shift(&mut state.queue, sent);
            State { consumer: this.consume(consumer, &state.consumer, received, Some(steady)), ..state }
        });
        self.skip_counters(induction, producer, &state.producer, &mut after.producer, rounds);
        self.skip_counters(induction, consumer, &state.consumer, &mut after.consumer, rounds);
        State { addresses: Vec::new(), ..after }
    }

    /// A round of the producer, if it has not ended, and a `Commit`. Also returns what the oldest stage's round sent.
    fn produce(&mut self, state: State) -> (State, Vec<Value>) {
        let (round, received) = (&self.producer.round, &self.consumer.received);
        let (label, [no, yes]) =
            (self.out.builder.kernel.new_label(), [false, true].map(|it| self.out.builder.constant(it)));
        let leave = |this: &mut Self, copier: &Copier, variables: Vec<Value>, goes_on| {
            let sent = received.iter().map(|&value| this.copy_or_zero(copier, value));
            Op::Break { label, values: chain!(variables, sent, [goes_on]).collect() }
        };
        let then = self.block(|this| {
            let mut copier = start(round, &state.producer, None, []);
            this.steps(
                round,
                &mut copier,
                Some(&|this, copier, _| leave(this, copier, state.producer.clone(), no)),
            );
            let end = leave(this, &copier, nexts(round, &copier), yes);
            this.out.builder.effect(end);
        });
        let skip = leave(self, &Copier::default(), state.producer.clone(), no);
        let otherwise = self.out.builder.block(|builder| builder.effect(skip));
        let params = round.variables.iter().map(|variable| variable.param).collect_vec();
        let (producer, sent) = (self.like(&params), self.like(received));
        let is_producing = self.out.builder.kernel.new_value(Scalar::Bool.into());
        let results = chain!(producer.clone(), sent.clone(), [is_producing]).collect();
        self.out
            .builder
            .push(Op::If { label, condition: state.is_producing.unwrap_or(yes), then, otherwise }, results);
        self.out.builder.effect(Op::Commit);
        let mut state = State { producer, is_producing: Some(is_producing), ..state };
        let oldest = shift(&mut state.queue, sent);
        (state, oldest)
    }

    /// The copy of `value`, or a zero if the round has not come to it. Nothing then uses it.
    fn copy_or_zero(&mut self, copier: &Copier, value: Value) -> Value {
        if copier.replaces(value) { copier.value(value) } else { self.zero_like(value) }
    }

    /// Sets each counter in `after` to its value in `before` plus `rounds` steps, so that no loop need carry it.
    fn skip_counters(
        &mut self,
        induction: &mut Induction,
        round: &Round,
        before: &[Value],
        after: &mut [Value],
        rounds: Value,
    ) {
        for ((variable, &first), after) in round.variables.iter().zip(before).zip(after) {
            if let Some(counter) = induction.affine(self.out, variable.param) {
                *after = Affine { first, ..counter }.at(self.out, rounds);
            }
        }
    }
}

/// Appends `newest` to `queue`, and takes as many values from its front.
fn shift(queue: &mut Vec<Value>, newest: Vec<Value>) -> Vec<Value> {
    let count = newest.len();
    queue.extend(newest);
    queue.drain(..count).collect()
}

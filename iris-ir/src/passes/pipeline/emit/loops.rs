//! Builds the loops and branches of a pipeline.

use itertools::chain;

use super::Emitter;
use crate::ir::BinaryOp::{Min, Sub};
use crate::ir::{Block, Comparison, Constant, Op, Scalar, Value};
use crate::passes::pipeline::round::{Round, Variable};

/// What the loops of a pipeline carry from round to round.
#[derive(Clone, Default)]
pub(super) struct State {
    /// The consumer's variables.
    pub consumer: Vec<Value>,
    /// The producer's variables.
    pub producer: Vec<Value>,
    /// The consumer's received values, for each stage that is ahead of it, oldest first.
    pub queue: Vec<Value>,
    /// In the steady state, the base address of each whole fetch.
    pub addresses: Vec<Value>,
    /// Where the producer runs in the same loop, whether it has yet to reach an exit.
    pub is_producing: Option<Value>,
}

impl State {
    fn values(&self) -> Vec<Value> {
        chain!(&self.consumer, &self.producer, &self.queue, &self.addresses, &self.is_producing)
            .copied()
            .collect()
    }

    fn map(mut self, mut replace: impl FnMut(Value) -> Value) -> Self {
        let Self { consumer, producer, queue, addresses, is_producing } = &mut self;
        chain!(consumer, producer, queue, addresses, is_producing).for_each(|value| *value = replace(*value));
        self
    }
}

impl Emitter<'_> {
    /// Like [`repeat`](Self::repeat) for a `u64` count. It may run fewer rounds, and also returns how many it runs.
    pub(super) fn repeat_steady(
        &mut self,
        rounds: Value,
        state: State,
        round: impl FnOnce(&mut Self, State) -> State,
    ) -> (State, Value) {
        let most = self.out.builder.constant(u64::from(u32::MAX));
        let rounds = self.out.binary(Min, rounds, most);
        let count = self.out.pure(Op::Cast(rounds), Scalar::U32.into());
        (self.repeat(count, state, round), rounds)
    }

    /// Runs `round` as often as the `u32` `count` says. The loop's test is at its end: with one at its start, LLVM
    /// copies every carried register in each round.
    pub(super) fn repeat(
        &mut self,
        count: Value,
        state: State,
        round: impl FnOnce(&mut Self, State) -> State,
    ) -> State {
        if self.out.is(count, 1) {
            return round(self, state);
        }
        let [guard, label] = [(); 2].map(|()| self.out.builder.kernel.new_label());
        let [zero, one] = [0, 1].map(|number| self.small(number));
        let (params, results, left) = (self.fresh(&state), self.fresh(&state), self.like(&[one])[0]);
        self.out.builder.name(left, "left");
        let leave = |this: &mut Self, state: &State| {
            this.out
                .builder
                .block(|builder| builder.effect(Op::Break { label: guard, values: state.values() }))
        };
        let body = self.block(|this| {
            let (next, left) = (round(this, params.clone()), this.out.binary(Sub, left, one));
            let (is_done, done) = (this.out.compare(Comparison::Eq, left, zero), leave(this, &next));
            this.branch(is_done, done);
            this.out.builder.effect(Op::Continue { label, values: chain!(next.values(), [left]).collect() });
        });
        let then = self.out.builder.block(|builder| {
            let [params, inits] = [(&params, left), (&state, count)]
                .map(|(state, last)| chain!(state.values(), [last]).collect());
            builder.effect(Op::Loop { label, params, inits, body });
            builder.effect(Op::Return);
        });
        let (condition, otherwise) = (self.out.compare(Comparison::Ne, count, zero), leave(self, &state));
        self.out.builder.push(Op::If { label: guard, condition, then, otherwise }, results.values());
        results
    }

    /// Ends the block with a loop that runs `round` until that branches out.
    pub(super) fn endless(&mut self, state: State, round: impl FnOnce(&mut Self, State) -> State) {
        let (label, params) = (self.out.builder.kernel.new_label(), self.fresh(&state));
        let body = self.block(|this| {
            let values = round(this, params.clone()).values();
            this.out.builder.effect(Op::Continue { label, values });
        });
        self.out.builder.effect(Op::Loop { label, params: params.values(), inits: state.values(), body });
        self.out.builder.effect(Op::Return);
    }

    /// Runs `then` if `condition` holds. It must not come back.
    pub(super) fn branch(&mut self, condition: Value, then: Block) {
        let label = self.out.builder.kernel.new_label();
        let otherwise =
            self.out.builder.block(|builder| builder.effect(Op::Break { label, values: Vec::new() }));
        self.out.builder.effect(Op::If { label, condition, then, otherwise });
    }

    pub(super) fn block(&mut self, fill: impl FnOnce(&mut Self)) -> Block {
        self.out.builder.open_block();
        fill(self);
        self.out.builder.close_block()
    }

    /// The first values of the round's variables. Each has its parameter's type, even if a scalar stands for it.
    pub(super) fn initial(&mut self, round: &Round) -> Vec<Value> {
        let initial = |variable: &Variable| {
            let value = self.out.builder.kernel.new_value_like(variable.param);
            self.out.builder.push(Op::Cast(variable.init), vec![value]);
            value
        };
        round.variables.iter().map(initial).collect()
    }

    fn fresh(&mut self, state: &State) -> State {
        state.clone().map(|value| self.like(&[value])[0])
    }

    /// New values with the types and names of `values`.
    pub(super) fn like(&mut self, values: &[Value]) -> Vec<Value> {
        let kernel = &mut self.out.builder.kernel;
        let like = |&value: &Value| match kernel.constant_of(value) {
            Some(constant) => kernel.new_value(constant.scalar.into()),
            None => kernel.new_value_like(value),
        };
        values.iter().map(like).collect()
    }

    pub(super) fn small(&mut self, number: u32) -> Value {
        self.out.builder.constant(Constant::new(Scalar::U32, number.into()))
    }
}

//! Builds a pipeline from the two parts of a round. The result is full of values that never change or are never used,
//! which folding and DCE remove.

use itertools::{Itertools, chain};

use super::affine::{Affine, Induction, advanced};
use super::boxes::Boxes;
use super::consumer::Consumer;
use super::producer::Producer;
use super::round::{Round, Step, Variable};
use super::steady::{Steady, tracks_live_lanes};
use crate::ir::BinaryOp::{Min, SaturatingSub, Sub};
use crate::ir::{Block, Comparison, Constant, Inst, Label, Op, Scalar, UnaryOp, Value};
use crate::passes::copy::Copier;
use crate::passes::fold::Simplifier;

pub struct Emitter<'a> {
    pub out: &'a mut Simplifier,
    /// The pipeline's label.
    pub label: Label,
    pub lead: u32,
    /// The block that each exit of the loop runs.
    pub exits: &'a [Block],
    pub producer: &'a Producer,
    pub consumer: &'a Consumer,
}

/// What the loops of a pipeline carry from round to round.
#[derive(Clone, Default)]
struct State {
    /// The consumer's variables.
    consumer: Vec<Value>,
    /// The producer's variables.
    producer: Vec<Value>,
    /// The consumer's [received](Consumer::received) values, for each stage that is ahead of it, oldest first.
    queue: Vec<Value>,
    /// In the steady state, the base address of each whole fetch.
    addresses: Vec<Value>,
    /// Where the producer runs in the same loop, whether it has yet to reach an exit.
    is_producing: Option<Value>,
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
    /// Returns the pipeline, followed by the loop's exits. The pipeline's results are the number of the exit to take,
    /// and the consumer's outputs. It has the producer form if there are `boxes`.
    pub fn emit(mut self, mut induction: Induction, boxes: Option<Boxes>) -> Block {
        let (label, lead, slots) = (self.label, self.lead, self.producer.slots());
        self.out.builder.open_block();
        let has_producer = boxes.is_some();
        let producer = self.block(|this| boxes.into_iter().for_each(|boxes| this.separate_producer(boxes)));
        let body = self.block(|this| {
            if has_producer {
                this.separate_consumer(&mut induction)
            } else {
                this.interleaved(&mut induction)
            }
        });
        let outputs = &self.consumer.outputs;
        let (exit, results) = (self.out.builder.kernel.new_value(Scalar::U64.into()), self.like(outputs));
        let pipeline = Op::Pipeline { label, lead, slots, producer, body };
        self.out.builder.push(pipeline, chain!([exit], results.clone()).collect());

        for (number, block) in self.exits.iter().enumerate() {
            let mut copier = Copier::new(outputs.iter().copied().zip(results.clone()));
            let block = copier.block(&mut self.out.builder.kernel, block.clone());
            if number + 1 == self.exits.len() {
                self.out.builder.kernel.body.extend(block);
            } else {
                let number = self.out.builder.constant(number as u64);
                let is_taken = self.out.compare(Comparison::Eq, exit, number);
                self.branch(is_taken, block);
            }
        }
        self.out.builder.close_block()
    }

    /// A prologue that fills the first stages, the steady state if there is one, and the general loop.
    fn interleaved(&mut self, induction: &mut Induction) {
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

        if let Some(mut steady) = Steady::new(self.out, induction, producer, &consumer.round) {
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

    /// A round of the consumer. Returns its variables for the next.
    fn consume(
        &mut self,
        round: &Round,
        variables: &[Value],
        received: Vec<Value>,
        steady: Option<&Steady>,
    ) -> Vec<Value> {
        let mut copier =
            start(round, variables, steady, self.consumer.received.iter().copied().zip(received));
        let leave: Leave<'_, Self> = &|this, copier, number| {
            let number = this.out.builder.constant(number as u64);
            let outputs = this.consumer.outputs.iter().map(|&value| this.copy_or_zero(copier, value));
            Op::Break { values: chain!([number], outputs).collect(), label: this.label }
        };
        self.steps(round, &mut copier, steady.is_none().then_some(leave));
        nexts(round, &copier)
    }

    /// The producer of the producer form.
    fn separate_producer(&mut self, Boxes { setup, is_described, by_boxes, by_fetches }: Boxes) {
        self.out.builder.kernel.body.extend(setup);
        let label = self.out.builder.kernel.new_label();
        let [then, otherwise] = [by_boxes, by_fetches].map(|round| {
            self.block(|this| {
                let state = State { producer: this.initial(&round), ..State::default() };
                this.endless(state, |this, state| {
                    let mut copier = start(&round, &state.producer, None, []);
                    this.steps(&round, &mut copier, Some(&|_, _, _| Op::Break { label, values: Vec::new() }));
                    State { producer: nexts(&round, &copier), ..state }
                });
            })
        });
        self.out.builder.effect(Op::If { label, condition: is_described, then, otherwise });
    }

    /// The body of the producer form. It has a steady state only if that saves work on tiles.
    fn separate_consumer(&mut self, induction: &mut Induction) {
        let round = &self.consumer.with_faults;
        let mut state = State { consumer: self.initial(round), ..State::default() };
        let consume = |this: &mut Self, state: State, steady| State {
            consumer: this.consume(round, &state.consumer, Vec::new(), steady),
            ..state
        };
        let steady = tracks_live_lanes(round)
            .then(|| Steady::new(self.out, induction, self.producer, round))
            .flatten();
        if let Some(steady) = &steady {
            (state, _) =
                self.repeat_steady(steady.rounds, state, |this, state| consume(this, state, Some(steady)));
        }
        self.endless(state, |this, state| consume(this, state, None));
    }

    /// Appends a copy of each step. An exit branches as `leave` says, and is left out if there is no `leave`.
    fn steps(&mut self, round: &Round, copier: &mut Copier, leave: Option<Leave<'_, Self>>) {
        for step in &round.steps {
            match *step {
                Step::Run(ref inst) if inst.op.is_pure() && copier.replaces(inst.results[0]) => {}
                Step::Run(ref inst) => {
                    let copy = copier.inst(&mut self.out.builder.kernel, inst.clone());
                    self.out.builder.kernel.body.push(copy);
                }
                Step::Exit { condition, when, number } => {
                    let Some(leave) = leave else { continue };
                    let (branch, mut condition) = (leave(self, copier, number), copier.value(condition));
                    if !when {
                        condition = self.out.builder.unary(UnaryOp::Not, condition);
                    }
                    let block = self.out.builder.block(|builder| builder.effect(branch));
                    self.branch(condition, block);
                }
            }
        }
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

    /// Like [`repeat`](Self::repeat) for a `u64` count. It may run fewer rounds, and also returns how many it runs.
    fn repeat_steady(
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
    fn repeat(&mut self, count: Value, state: State, round: impl FnOnce(&mut Self, State) -> State) -> State {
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
    fn endless(&mut self, state: State, round: impl FnOnce(&mut Self, State) -> State) {
        let (label, params) = (self.out.builder.kernel.new_label(), self.fresh(&state));
        let body = self.block(|this| {
            let values = round(this, params.clone()).values();
            this.out.builder.effect(Op::Continue { label, values });
        });
        self.out.builder.effect(Op::Loop { label, params: params.values(), inits: state.values(), body });
        self.out.builder.effect(Op::Return);
    }

    /// Runs `then` if `condition` holds. It must not come back.
    fn branch(&mut self, condition: Value, then: Block) {
        let label = self.out.builder.kernel.new_label();
        let otherwise =
            self.out.builder.block(|builder| builder.effect(Op::Break { label, values: Vec::new() }));
        self.out.builder.effect(Op::If { label, condition, then, otherwise });
    }

    fn block(&mut self, fill: impl FnOnce(&mut Self)) -> Block {
        self.out.builder.open_block();
        fill(self);
        self.out.builder.close_block()
    }

    /// The first values of the round's variables. Each has its parameter's type, even if a scalar stands for it.
    fn initial(&mut self, round: &Round) -> Vec<Value> {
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
    fn like(&mut self, values: &[Value]) -> Vec<Value> {
        let kernel = &mut self.out.builder.kernel;
        let like = |&value: &Value| match kernel.constant_of(value) {
            Some(constant) => kernel.new_value(constant.scalar.into()),
            None => kernel.new_value_like(value),
        };
        values.iter().map(like).collect()
    }

    /// The copy of `value`, or a zero if the round has not come to it. Nothing then uses it.
    fn copy_or_zero(&mut self, copier: &Copier, value: Value) -> Value {
        if copier.replaces(value) { copier.value(value) } else { self.zero_like(value) }
    }

    fn zero_like(&mut self, value: Value) -> Value {
        self.out.builder.constant(Constant::new(self.out.type_of(value).scalar, 0))
    }

    fn small(&mut self, number: u32) -> Value {
        self.out.builder.constant(Constant::new(Scalar::U32, number.into()))
    }
}

/// Makes the branch that takes the exit with this number, from the copies made so far.
type Leave<'a, E> = &'a dyn Fn(&mut E, &Copier, usize) -> Op;

/// The copier for a round whose variables have these values.
fn start(
    round: &Round,
    variables: &[Value],
    steady: Option<&Steady>,
    more: impl IntoIterator<Item = (Value, Value)>,
) -> Copier {
    let known = steady.into_iter().flat_map(|steady| steady.known.clone());
    let params = round.variables.iter().map(|variable| variable.param).zip(variables.iter().copied());
    Copier::new(chain!(known, params, more))
}

fn nexts(round: &Round, copier: &Copier) -> Vec<Value> {
    round.variables.iter().map(|variable| copier.value(variable.next)).collect()
}

/// Appends `newest` to `queue`, and takes as many values from its front.
fn shift(queue: &mut Vec<Value>, newest: Vec<Value>) -> Vec<Value> {
    let count = newest.len();
    queue.extend(newest);
    queue.drain(..count).collect()
}

//! Builds a pipeline from the two parts of a round. The result is full of values that never change or are never used,
//! which folding and DCE remove.

mod interleaved;
mod loops;
mod separate;

use itertools::chain;

use super::affine::Induction;
use super::boxes::Boxes;
use super::consumer::Consumer;
use super::exits::{Exit, Exits};
use super::producer::Producer;
use super::round::{Round, Step};
use super::steady::Steady;
use crate::ir::{Block, Comparison, Constant, Label, Op, Scalar, UnaryOp, Value};
use crate::passes::copy::Copier;
use crate::passes::fold::Simplifier;

pub struct Emitter<'a> {
    pub out: &'a mut Simplifier,
    /// The pipeline's label.
    pub label: Label,
    pub lead: u32,
    pub exits: &'a Exits,
    pub producer: &'a Producer,
    pub consumer: &'a Consumer,
}

/// Makes the branch that takes the exit with this number, from the copies made so far.
type Leave<'a, E> = &'a dyn Fn(&mut E, &Copier, usize) -> Op;

impl Emitter<'_> {
    /// Returns the pipeline, followed by the loop's exits. The pipeline's first result is the number of the exit to
    /// take. It has the producer form if there are `boxes`.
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
        let exit = self.out.builder.kernel.new_value(Scalar::U64.into());
        let pipeline = Op::Pipeline { label, lead, slots, producer, body };
        self.out.builder.push(pipeline, chain!([exit], self.exits.results.clone()).collect());

        for (number, Exit { block, passed }) in self.exits.all.iter().enumerate() {
            let mut copier = Copier::new(passed.iter().map(|(&result, &value)| (value, result)));
            let block = copier.block(&mut self.out.builder.kernel, block.clone());
            if number + 1 == self.exits.all.len() {
                self.out.builder.kernel.body.extend(block);
            } else {
                let number = self.out.builder.constant(number as u64);
                let is_taken = self.out.compare(Comparison::Eq, exit, number);
                self.branch(is_taken, block);
            }
        }
        self.out.builder.close_block()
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
            let passed = &this.exits.all[number].passed;
            let number = this.out.builder.constant(number as u64);
            let outputs = this.exits.results.iter().map(|result| match passed.get(result) {
                Some(&value) => copier.value(value),
                None => this.zero_like(*result),
            });
            Op::Break { values: chain!([number], outputs).collect(), label: this.label }
        };
        self.steps(round, &mut copier, steady.is_none().then_some(leave));
        nexts(round, &copier)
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

    fn zero_like(&mut self, value: Value) -> Value {
        self.out.builder.constant(Constant::new(self.out.type_of(value).scalar, 0))
    }
}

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

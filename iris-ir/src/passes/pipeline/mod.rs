//! Software pipelining: a loop that multiplies tiles loads them some rounds before it needs them.
//!
//! The pass splits a round of the loop in two:
//!
//! * The **producer** is the round's effects in their original order, and what those depend on. Its loads of the
//!   consumer's tiles become fetches.
//! * The **consumer** is the pure work that the loop's results depend on. It reads those tiles from a stage.
//!
//! Both test whether the loop goes on, and the consumer runs some rounds behind. Only pure work is delayed, so no load
//! moves above the wait or the check that guards it, and nothing is loaded that the loop would not load.
//!
//! Most rounds of most loops have full, aligned tiles. Those run in a *steady state*: a loop with no test but a
//! counter, which comes before the general loop.

mod affine;
mod boxes;
mod consumer;
mod emit;
mod exits;
mod policy;
mod producer;
mod round;
mod steady;

use std::collections::HashMap;

use super::fold::{self, Simplifier};
use super::{dce, licm};
use crate::ir::{self, Block, Builder, Inst, Kernel, Op, Value};
use affine::Induction;
use boxes::Boxes;
use consumer::Consumer;
use emit::Emitter;
use exits::Exits;
pub use policy::{Candidate, Policy, Schedule};
use producer::Producer;
use round::Round;

/// The operation that defines each result of a pure operation.
type Definitions = HashMap<Value, Op>;

/// Returns `None` if it pipelines no loop.
pub(super) fn run(kernel: &Kernel, policy: Policy) -> Option<Kernel> {
    if !kernel.contains(is_loop_with_dot) {
        return None;
    }
    // The pass takes what is defined in a loop to vary, so invariants must leave the loops first.
    let kernel = dce::run(fold::cse(&licm::run(kernel.clone())));
    let pure = ir::instructions(&kernel.body).filter(|inst| inst.op.is_pure());
    let definitions = pure.map(|inst| (inst.results[0], inst.op.clone())).collect();
    let (builder, body) = Builder::reopen(kernel);
    let mut pass = Pipeliner { out: Simplifier::new(builder, false), definitions, policy };
    let kernel = Kernel { body: pass.block(body), ..pass.out.builder.kernel };
    kernel.contains(|op| matches!(op, Op::Pipeline { .. })).then(|| dce::run(fold::cse(&kernel)))
}

fn is_loop_with_dot(op: &Op) -> bool {
    matches!(op, Op::Loop { body, .. } if ir::contains(body, |op| matches!(op, Op::Dot(_))))
}

struct Pipeliner<'a> {
    out: Simplifier,
    definitions: Definitions,
    policy: Policy<'a>,
}

impl Pipeliner<'_> {
    /// Inner loops come first, and a loop around a pipeline stays as it is.
    fn block(&mut self, mut block: Block) -> Block {
        for inst in &mut block {
            inst.op.map_blocks(|inner| self.block(inner));
            if is_loop_with_dot(&inst.op)
                && let Some(pipelined) = self.pipeline(inst)
            {
                inst.op = pipelined;
            }
        }
        block
    }

    /// A scope that does what the loop `inst` does, and has its label.
    fn pipeline(&mut self, inst: &Inst) -> Option<Op> {
        let Self { out, definitions, policy } = self;
        out.builder.location = inst.location;
        let (round, exits) = Round::of(inst)?;
        let label = out.builder.kernel.new_label();
        let producer = Producer::new(&round, label)?;
        let exits = Exits::new(&mut out.builder.kernel, &round, exits);
        let consumer = Consumer::new(&mut out.builder, definitions, &round, exits.used(), &producer)?;
        let induction = || Induction::new(&round, definitions);
        let boxes = Boxes::new(out, induction(), &producer);

        let (slots, dots) = (producer.slots(), consumer.dots());
        let candidate = Candidate { slots, dots, allows_producer: boxes.is_some() };
        let Schedule { lead, has_producer } = policy(&candidate)?;
        let emitter = Emitter { out, label, lead, exits: &exits, producer: &producer, consumer: &consumer };
        let body = emitter.emit(induction(), boxes.filter(|_| has_producer));
        Some(Op::Scope { label: inst.op.label()?, body })
    }
}

//! The producer form, in which the producer and the consumer each have loops of their own.

use super::loops::State;
use super::{Emitter, nexts, start};
use crate::ir::Op;
use crate::passes::pipeline::affine::Induction;
use crate::passes::pipeline::boxes::Boxes;
use crate::passes::pipeline::steady::{Steady, tracks_live_lanes};

impl Emitter<'_> {
    /// The producer of the producer form.
    pub(super) fn separate_producer(&mut self, Boxes { setup, is_described, by_boxes, by_fetches }: Boxes) {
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
    pub(super) fn separate_consumer(&mut self, induction: &mut Induction) {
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
}

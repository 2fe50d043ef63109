//! Writes small kernels as the front end does, and runs the passes on them.

use std::ops::{Deref, DerefMut};

use iris_ir::ir::BinaryOp::{Add, Min, SaturatingSub};
use iris_ir::ir::Scalar::{F32, Ptr, U64};
use iris_ir::ir::{
    self, Access, Addressing, Block, Builder, Cause, Comparison, Kernel, Lanes, Live, Location,
};
use iris_ir::ir::{Op, Query, Scalar, Shape, Type, Value};
use iris_ir::passes::{self, Model, Optimize, Pass};

pub const LINE: Shape = Shape::line(64);

/// A kernel with the parameters `a`, `b`, `n` and `flag`.
pub struct Sketch {
    builder: Builder,
    pub a: Value,
    pub b: Value,
    pub n: Value,
    pub flag: Value,
}

pub fn sketch(body: impl FnOnce(&mut Sketch)) -> Kernel {
    let mut builder = Builder::new("sketch", Location { file: "sketch.rs".into(), line: 1 });
    let [a, b, n, flag] = [("a", Ptr), ("b", Ptr), ("n", U64), ("flag", Scalar::Bool)]
        .map(|(name, ty)| builder.param(name, ty));
    let mut sketch = Sketch { builder, a, b, n, flag };
    body(&mut sketch);
    sketch.builder.finish()
}

pub fn lowerable(kernel: &Kernel, model: Model) -> Kernel {
    passes::run(kernel, model, Optimize::On, &mut |_, _| {}).unwrap()
}

/// The kernel after the last run of `pass`.
pub fn after(pass: Pass, kernel: &Kernel) -> Kernel {
    let mut last = None;
    let mut observe = |seen, kernel: &Kernel| {
        if seen == pass {
            last = Some(kernel.clone());
        }
    };
    passes::run(kernel, Model::Threads, Optimize::On, &mut observe).unwrap();
    last.unwrap()
}

pub fn count(kernel: &Kernel, is_counted: impl Fn(&Op) -> bool) -> usize {
    let mut count = 0;
    ir::walk(&kernel.body, &mut |inst| count += usize::from(is_counted(&inst.op)));
    count
}

/// The effects and the structure alone. A group is in square brackets, and a barrier is `|`.
pub fn outline(block: &Block) -> String {
    let word = |op: &Op| {
        Some(match op {
            Op::Fused { body, .. } => format!("[{}]", outline(body)),
            Op::Loop { body, .. } => format!("loop({})", outline(body)),
            Op::Scope { body, .. } => format!("scope({})", outline(body)),
            Op::If { then, otherwise, .. } => match [then, otherwise].map(outline) {
                [then, otherwise] if then.is_empty() && otherwise.is_empty() => return None,
                [then, otherwise] => format!("if({then}; {otherwise})"),
            },
            Op::Barrier => "|".into(),
            Op::Load { .. } => "load".into(),
            Op::Store { .. } => "store".into(),
            Op::Atomic { .. } => "atomic".into(),
            Op::Fence { .. } => "fence".into(),
            Op::Wait { .. } => "wait".into(),
            Op::Clock => "clock".into(),
            Op::Check { .. } => "check".into(),
            Op::Report { .. } => "report".into(),
            Op::Reduce { .. } => "reduce".into(),
            Op::Translate { .. } => "translate".into(),
            _ => return None,
        })
    };
    block.iter().filter_map(|inst| word(&inst.op)).collect::<Vec<_>>().join(" ")
}

impl Sketch {
    pub fn number(&mut self, number: u64) -> Value {
        self.constant(number)
    }

    pub fn live(&mut self, shape: Shape) -> Live {
        Live {
            rows: self.number(shape.rows.into()),
            cols: self.number(shape.cols.into()),
            mask: self.constant(true),
        }
    }

    /// A whole tile of `f32`, whose rows are `n` apart.
    pub fn tile(&mut self, base: Value, shape: Shape) -> Access {
        let lanes = Lanes { shape, addressing: Addressing::Rows { stride: self.n }, live: self.live(shape) };
        Access { element: F32, base, lanes: Some(lanes) }
    }

    /// The tile at `at` in a view of `n` elements.
    pub fn part(&mut self, address: Value, at: Value) -> Access {
        let (n, width) = (self.n, self.number(LINE.cols.into()));
        let room = self.binary(SaturatingSub, n, at);
        let cols = self.binary(Min, room, width);
        let base = self.value(Op::Offset { address, element: F32, index: at }, Ptr);
        let mut access = self.tile(base, LINE);
        access.lanes.as_mut().unwrap().live.cols = cols;
        access
    }

    pub fn load(&mut self, access: Access) -> Value {
        let ty = Type { scalar: access.element, shape: access.lanes.map(|lanes| lanes.shape) };
        self.value(Op::Load { access, cache: Default::default() }, ty)
    }

    pub fn store(&mut self, access: Access, value: Value) {
        self.effect(Op::Store { access, value, cache: Default::default() });
    }

    pub fn load_line(&mut self, base: Value) -> Value {
        let access = self.tile(base, LINE);
        self.load(access)
    }

    /// Stores a scalar or a tile of any type.
    pub fn keep(&mut self, base: Value, value: Value) {
        let Type { scalar: element, shape } = self.kernel.type_of(value);
        let lanes = shape.and_then(|shape| self.tile(base, shape).lanes);
        self.store(Access { element, base, lanes }, value);
    }

    pub fn load_word(&mut self, base: Value) -> Value {
        self.load(Access { element: U64, base, lanes: None })
    }

    pub fn check(&mut self, failed: Value) {
        let details = [self.number(0); 2];
        let fault = self.fault(Cause::DivisionByZero, details);
        self.effect(Op::Check { failed, fault });
    }

    pub fn report(&mut self, failed: Value) {
        let details = [self.number(0); 2];
        let fault = self.fault(Cause::DivisionByZero, details);
        let lanes = self.kernel.type_of(failed).shape.map(|shape| (shape, self.live(shape)));
        self.effect(Op::Report { failed, lanes, fault });
    }

    pub fn translate(&mut self, address: Value, rank: Value) -> Value {
        let world = self.value(Op::Query(Query::WorldSize), U64);
        let (failed, fault) =
            (self.compare(Comparison::Ge, rank, world), self.fault(Cause::RankOutOfRange, [rank, world]));
        self.effect(Op::Check { failed, fault });
        self.value(Op::Translate { address, rank }, Ptr)
    }

    /// Copies the tile at `at` from `a` to `b` on `peer`.
    pub fn put(&mut self, at: Value, peer: Value) {
        let source = self.part(self.a, at);
        let tile = self.load(source);
        let remote = self.translate(self.b, peer);
        let mut target = self.part(remote, at);
        let (from, to) = (source.lanes.unwrap().live, &mut target.lanes.as_mut().unwrap().live);
        let (failed, fault) = (
            self.compare(Comparison::Gt, from.cols, to.cols),
            self.fault(Cause::Overrun, [from.cols, to.cols]),
        );
        self.effect(Op::Report { failed, lanes: None, fault });
        to.cols = self.binary(Min, from.cols, to.cols);
        self.store(target, tile);
    }

    /// Each arm gives the results.
    pub fn branch(
        &mut self,
        condition: Value,
        mut arm: impl FnMut(&mut Self, bool) -> Vec<Value>,
    ) -> Vec<Value> {
        let (label, mut results) = (self.kernel.new_label(), Vec::new());
        let [then, otherwise] = [true, false].map(|holds| {
            self.open_block();
            let values = arm(self, holds);
            results = self.fresh_like(&values);
            if !self.is_terminated() {
                self.effect(Op::Break { label, values });
            }
            self.close_block()
        });
        self.push(Op::If { label, condition, then, otherwise }, results.clone());
        results
    }

    /// `for round in 0..rounds`. The body takes the round and the carried values, and gives their next values.
    pub fn repeat(
        &mut self,
        rounds: Value,
        inits: &[Value],
        body: impl FnOnce(&mut Self, Value, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        let (label, carried, round) =
            (self.kernel.new_label(), self.fresh_like(inits), self.kernel.new_value(U64.into()));
        let [zero, one] = [0, 1].map(|number| self.number(number));
        self.name(round, "round");
        self.open_block();
        let is_done = self.compare(Comparison::Ge, round, rounds);
        self.branch(is_done, |k, is_done| {
            if is_done {
                k.effect(Op::Break { label, values: carried.clone() });
            }
            Vec::new()
        });
        let mut values = body(self, round, &carried);
        values.push(self.binary(Add, round, one));
        self.effect(Op::Continue { label, values });
        let (body, results) = (self.close_block(), self.fresh_like(inits));
        let (params, inits) = ([&carried[..], &[round]].concat(), [inits, &[zero]].concat());
        self.push(Op::Loop { label, params, inits, body }, results.clone());
        results
    }

    /// A loop of `n` rounds that carries nothing.
    pub fn each_round(&mut self, body: impl FnOnce(&mut Self, Value)) {
        self.repeat(self.n, &[], |k, round, _| {
            body(k, round);
            Vec::new()
        });
    }

    /// Runs `body` if `flag` is set.
    pub fn when_flagged(&mut self, body: impl Fn(&mut Self)) {
        self.branch(self.flag, |k, holds| {
            if holds {
                body(k);
            }
            Vec::new()
        });
    }

    fn fresh_like(&mut self, values: &[Value]) -> Vec<Value> {
        let kernel = &mut self.kernel;
        values.iter().map(|&value| kernel.new_value(kernel.type_of(value))).collect()
    }
}

impl Deref for Sketch {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Sketch {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}

/// Sketches each kernel, and compares the outline of what the passes make of it.
#[track_caller]
pub fn check_outlines(model: Model, cases: &[Case]) {
    for (name, body, expected) in cases {
        let kernel = lowerable(&sketch(body), model);
        assert_eq!(outline(&kernel.body), *expected, "{name}\n{kernel}");
    }
}

/// A name, a kernel's body and its outline.
pub type Case = (&'static str, fn(&mut Sketch), &'static str);

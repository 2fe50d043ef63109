//! Records structured control flow, and turns the variables that it assigns to into SSA values.

use std::marker::PhantomData;

use iris_ir::ir::{Block, Label, LocationId, Op, Type, Value};

use super::extent::ir_shape;
use super::origin::Variable;
use super::recorder::quietly;
use super::{Data, Node, Recorder, Source, with_recorder};

/// A scope, branch or loop that is being recorded.
pub(super) struct Construct {
    /// The register that names it and holds its value, if jumps can name it.
    name: Option<u32>,
    kind: Kind,
    label: Label,
    location: LocationId,
    /// The registers that differ by the path taken through it.
    slots: Vec<u32>,
    /// Their nodes on entry.
    entry: Vec<Node>,
    /// Their nodes at each `Break` to it, in order.
    exits: Vec<Vec<Node>>,
    /// The values before this one were defined outside it.
    first_value: usize,
    outer_calls: usize,
}

enum Kind {
    Scope,
    /// A branch on a constant is a scope with one arm.
    Decided {
        is_true: bool,
        has_run: bool,
    },
    Branch {
        condition: Value,
        arms: Vec<Block>,
        has_run: bool,
    },
    /// `carried` says which slots are loop parameters: those that have a value on entry.
    Loop {
        params: Vec<Value>,
        inits: Vec<Value>,
        carried: Vec<u32>,
        /// The keys of the origins that their tiles carry.
        origins: Vec<(Variable, bool)>,
    },
}

impl Recorder {
    fn open(&mut self, name: Option<u32>, assigned: &[u32], kind: Kind) {
        self.check_size();
        name.inspect(|result| self.set(*result, Node::Known));
        let slots: Vec<_> = assigned.iter().copied().chain(name).collect();
        let construct = Construct {
            name,
            kind,
            label: self.builder.kernel.new_label(),
            location: self.builder.location,
            entry: slots.iter().map(|slot| self.get(*slot)).collect(),
            slots,
            exits: Vec::new(),
            first_value: self.builder.kernel.values.len(),
            outer_calls: self.calls.len(),
        };
        self.constructs.push(construct);
        self.builder.open_block();
    }

    fn innermost(&mut self) -> &mut Construct {
        self.constructs.last_mut().expect("a twin closes only what it has opened")
    }

    pub(super) fn open_scope(&mut self, name: u32, assigned: &[u32]) {
        self.open(Some(name), assigned, Kind::Scope);
    }

    pub(super) fn open_branch(&mut self, name: u32, assigned: &[u32], condition: Value) {
        let kind = match self.builder.kernel.constant_of(condition) {
            Some(constant) => Kind::Decided { is_true: constant.bits != 0, has_run: false },
            None => Kind::Branch { condition, arms: Vec::new(), has_run: false },
        };
        self.open(Some(name), assigned, kind);
    }

    /// Ends the arm that has run, if any. Says whether the next is the `then` arm, or closes the branch.
    pub(super) fn next_arm(&mut self) -> Option<bool> {
        match &mut self.innermost().kind {
            Kind::Decided { is_true, has_run: has_run @ false } => {
                *has_run = true;
                Some(*is_true)
            }
            Kind::Branch { has_run: has_run @ false, .. } => {
                *has_run = true;
                Some(true)
            }
            Kind::Branch { arms, .. } if arms.is_empty() => {
                self.fall_through();
                let then = self.builder.close_block();
                self.builder.open_block();
                let Construct { kind, slots, entry, .. } = self.innermost();
                let restored: Vec<_> = slots.iter().copied().zip(entry.iter().cloned()).collect();
                if let Kind::Branch { arms, .. } = kind {
                    arms.push(then);
                }
                restored.into_iter().for_each(|(slot, node)| self.set(slot, node));
                Some(false)
            }
            _ => {
                self.close();
                None
            }
        }
    }

    pub(super) fn open_loop(&mut self, name: Option<u32>, assigned: &[u32]) {
        self.open(name, assigned, Kind::Scope);
        let (mut params, mut inits, mut carried) = (Vec::new(), Vec::new(), Vec::new());
        let origins = self.lasting_origins(assigned);
        for &slot in assigned {
            let mut node = self.get(slot);
            self.carry_origins(&mut node, &origins);
            carried.extend((node != Node::Known).then_some(slot));
            node.for_each_leaf("", &mut |_, value, shape| {
                inits.push(*value);
                *value = self.successor(*value, shape);
                params.push(*value);
            });
            self.set(slot, node);
        }
        self.renew(assigned);
        self.innermost().kind = Kind::Loop { params, inits, carried, origins };
    }

    /// A new value that takes the place, type and name of `value`.
    fn successor(&mut self, value: Value, shape: Option<iris_ir::ir::Shape>) -> Value {
        let ty = Type { scalar: self.builder.scalar_of(value), shape: shape.map(ir_shape) };
        let kernel = &mut self.builder.kernel;
        let successor = kernel.new_value(ty);
        kernel.values[successor.index()].name = kernel.values[value.index()].name.clone();
        successor
    }

    /// Records a `Break` out of the construct at `depth`. Its values are filled in when all exits are known.
    fn exit(&mut self, depth: usize) {
        let nodes = self.constructs[depth].slots.clone().into_iter().map(|slot| self.get(slot)).collect();
        self.constructs[depth].exits.push(nodes);
        self.builder.effect(Op::Break { label: self.constructs[depth].label, values: Vec::new() });
    }

    pub(super) fn jump(&mut self, name: u32) {
        let depth = self.constructs.iter().rposition(|construct| construct.name == Some(name));
        self.exit(depth.expect("a twin jumps only out of what it has opened"));
    }

    pub(super) fn jump_if(&mut self, name: u32, condition: Value, expected: bool) {
        self.open(None, &[], Kind::Branch { condition, arms: Vec::new(), has_run: false });
        while let Some(arm) = self.next_arm() {
            if arm == expected {
                self.jump(name);
            }
        }
    }

    /// Forgets the calls that a jump has passed over.
    fn abandon_calls(&mut self) {
        let of_construct = self.constructs.last().map_or(0, |construct| construct.outer_calls);
        self.calls.truncate(of_construct);
    }

    /// Ends the open block, if nothing has.
    fn fall_through(&mut self) {
        let outer_calls = self.innermost().outer_calls;
        self.expect_no_calls_past(outer_calls);
        if self.builder.is_terminated() {
            return;
        }
        let Construct { kind, label, .. } = self.innermost();
        if let (Kind::Loop { carried, origins, .. }, label) = (kind, *label) {
            let (carried, origins, mut values) = (carried.clone(), origins.clone(), Vec::new());
            for slot in carried {
                let mut node = self.get(slot);
                self.carry_origins(&mut node, &origins);
                values.extend(node.leaves());
            }
            self.builder.effect(Op::Continue { label, values });
        } else {
            self.exit(self.constructs.len() - 1);
        }
    }

    pub(super) fn close(&mut self) {
        let runs_to_its_end = !self.builder.is_terminated();
        self.fall_through();
        let mut body = self.builder.close_block();
        let Some(construct) = self.constructs.pop() else { return };
        if runs_to_its_end
            && construct.exits.len() == 1
            && matches!(construct.kind, Kind::Scope | Kind::Decided { .. })
        {
            body.pop();
            self.builder.kernel.body.append(&mut body);
            return;
        }
        let (results, passed) = self.merge(&construct);
        let label = construct.label;
        let mut op = match construct.kind {
            Kind::Scope | Kind::Decided { .. } => Op::Scope { label, body },
            Kind::Branch { condition, mut arms, .. } => {
                Op::If { label, condition, then: arms.remove(0), otherwise: body }
            }
            Kind::Loop { params, inits, .. } => Op::Loop { label, params, inits, body },
        };
        fill_breaks(&mut op, label, &mut passed.into_iter());
        self.builder.location = construct.location;
        self.builder.push(op, results);
    }

    /// Sets each slot to what it holds after `construct`. Gives its results, and the values that each exit passes.
    fn merge(&mut self, construct: &Construct) -> (Vec<Value>, Vec<Vec<Value>>) {
        let (mut results, mut passed) = (Vec::new(), vec![Vec::new(); construct.exits.len()]);
        for (index, &slot) in construct.slots.iter().enumerate() {
            let mut incoming: Vec<_> = construct.exits.iter().map(|exit| exit[index].clone()).collect();
            // With no exit, nothing after it runs. If a path leaves a variable unset, Rust lets nothing read it.
            if incoming.is_empty() || incoming.contains(&Node::Known) {
                self.set(slot, construct.entry[index].clone());
                continue;
            }
            self.align_origins(&mut incoming);
            let mut leaves: Vec<_> = incoming.iter().map(|node| node.leaves().into_iter()).collect();
            let mut merged = incoming[0].clone();
            merged.for_each_leaf("", &mut |_, value, shape| {
                let values: Vec<_> = leaves.iter_mut().filter_map(Iterator::next).collect();
                let is_outer = value.index() < construct.first_value
                    || self.builder.kernel.constant_of(*value).is_some();
                if !is_outer || values.iter().any(|other| other != value) {
                    *value = self.successor(*value, shape);
                    results.push(*value);
                    passed.iter_mut().zip(values).for_each(|(exit, value)| exit.push(value));
                }
            });
            self.set(slot, merged);
        }
        (results, passed)
    }
}

fn fill_breaks(op: &mut Op, target: Label, passed: &mut impl Iterator<Item = Vec<Value>>) {
    match op {
        Op::Break { label, values } if *label == target => *values = passed.next().unwrap_or_default(),
        _ => op.blocks_mut().into_iter().flatten().for_each(|inst| fill_breaks(&mut inst.op, target, passed)),
    }
}

/// Gives the values of a construct's exits one type.
pub struct Outcome<T> {
    register: u32,
    settle: fn(&T, Node, &mut Recorder) -> Node,
    dummy: fn() -> T,
    invariant: PhantomData<fn(T) -> T>,
}

impl<T> Outcome<T> {
    /// The only place that asks for `Data`, so that a type without it gives one error.
    pub fn new(register: u32) -> Self
    where
        T: Data,
    {
        Self { register, settle: T::settle, dummy: T::dummy, invariant: PhantomData }
    }

    pub fn give(&self, source: &Source, value: T) {
        quietly(|recorder| {
            let node = recorder.node(source);
            let node = (self.settle)(&value, node, recorder);
            recorder.set(self.register, node);
        });
    }

    pub fn take(&self) -> T {
        (self.dummy)()
    }
}

pub fn open_scope(name: u32, assigned: &[u32]) {
    quietly(|recorder| recorder.open_scope(name, assigned));
}

pub fn close_scope() {
    quietly(Recorder::close);
}

#[track_caller]
pub fn open_branch(name: u32, assigned: &[u32], source: &Source, condition: bool) {
    with_recorder(|recorder| {
        let condition = recorder.lanes_at(&condition, source).data;
        recorder.open_branch(name, assigned, condition);
    });
}

pub fn next_arm() -> Option<bool> {
    quietly(Recorder::next_arm)
}

/// `exit` names the loop, for `break`, and `round` its body, for `continue`.
#[track_caller]
pub fn open_loop(exit: u32, round: u32, assigned: &[u32]) {
    with_recorder(|recorder| {
        recorder.open_loop(Some(exit), assigned);
        recorder.open_scope(round, assigned);
    });
}

pub fn close_loop() {
    close_scope();
    close_scope();
    quietly(Recorder::bound_spin);
}

pub fn jump(name: u32) {
    quietly(|recorder| {
        recorder.jump(name);
        recorder.abandon_calls();
    });
}

pub fn jump_unless(name: u32, source: &Source, condition: bool) {
    quietly(|recorder| {
        let condition = recorder.lanes_at(&condition, source).data;
        recorder.jump_if(name, condition, false);
    });
}

/// Ends a block whose end is never reached.
pub fn end_program() {
    quietly(|recorder| {
        recorder.builder.effect(Op::Return);
        recorder.abandon_calls();
    });
}

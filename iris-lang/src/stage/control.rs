//! Records structured control flow, and turns the variables that it assigns to into SSA values.

use iris_ir::ir::{Block, Label, LocationId, Op, Shape, Type, Value};

use super::origin::Variable;
use super::{AnyData, Data, Node, Recorder, Source, record_at_caller, with_recorder};

/// A scope, branch or loop that is being recorded.
pub(super) struct Construct {
    /// The register that holds the construct's value, and by which jumps name it.
    name: Option<u32>,
    kind: Kind,
    label: Label,
    location: LocationId,
    /// The registers whose values depend on the path through the construct.
    slots: Vec<u32>,
    /// The nodes in those registers on entry.
    entry: Vec<Node>,
    /// The nodes in those registers at each `Break` out of the construct, in order.
    exits: Vec<Vec<Node>>,
    /// IR values with a lower index were defined outside the construct.
    first_value: usize,
    /// How many calls had been announced on entry.
    outer_calls: usize,
}

enum Kind {
    Scope,
    /// A branch on this constant, before its one arm starts. It then becomes a scope.
    Decided(bool),
    /// A branch on this condition, and the arm that is being recorded.
    Branch(Value, Arm),
    Loop(Loop),
}

enum Arm {
    NotStarted,
    Then,
    /// It keeps the finished `then` arm.
    Else(Block),
}

struct Loop {
    params: Vec<Value>,
    inits: Vec<Value>,
    /// The registers that become loop parameters: those that have a value on entry.
    carried: Vec<u32>,
    /// The keys of the origins that the tiles in those registers carry.
    origins: Vec<(Variable, bool)>,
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
        let decided = self.builder.kernel.constant_of(condition).map(|it| Kind::Decided(it.bits != 0));
        self.open(Some(name), assigned, decided.unwrap_or(Kind::Branch(condition, Arm::NotStarted)));
    }

    /// Ends the arm that has run, if any. Returns whether the next is the `then` arm, or `None` once the branch is
    /// closed.
    pub(super) fn next_arm(&mut self) -> Option<bool> {
        let (kind, is_then) = match self.innermost().kind {
            Kind::Decided(is_true) => (Kind::Scope, is_true),
            Kind::Branch(condition, Arm::NotStarted) => (Kind::Branch(condition, Arm::Then), true),
            Kind::Branch(condition, Arm::Then) => {
                self.fall_through();
                let then = self.builder.close_block();
                self.builder.open_block();
                let Construct { slots, entry, .. } = self.innermost();
                slots.clone().into_iter().zip(entry.clone()).for_each(|(slot, node)| self.set(slot, node));
                (Kind::Branch(condition, Arm::Else(then)), false)
            }
            _ => {
                self.close();
                return None;
            }
        };
        self.innermost().kind = kind;
        Some(is_then)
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
        self.new_versions(assigned);
        self.innermost().kind = Kind::Loop(Loop { params, inits, carried, origins });
    }

    /// A new value with the element type and the name of `value`, to stand for it in or after a construct.
    fn successor(&mut self, value: Value, shape: Option<Shape>) -> Value {
        let ty = Type { scalar: self.builder.scalar_of(value), shape: shape.map(Shape::laid_out) };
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
        self.open(None, &[], Kind::Branch(condition, Arm::NotStarted));
        while let Some(arm) = self.next_arm() {
            if arm == expected {
                self.jump(name);
            }
        }
    }

    /// Forgets the announced calls that a jump has skipped.
    fn abandon_calls(&mut self) {
        let of_construct = self.constructs.last().map_or(0, |construct| construct.outer_calls);
        self.calls.truncate(of_construct);
    }

    /// Gives the open block a terminator, unless it has one.
    fn fall_through(&mut self) {
        let outer_calls = self.innermost().outer_calls;
        self.expect_no_calls_past(outer_calls);
        if self.builder.is_terminated() {
            return;
        }
        let Construct { kind, label, .. } = self.innermost();
        if let (Kind::Loop(Loop { carried, origins, .. }), label) = (kind, *label) {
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
        // A scope that no jump leaves is inlined.
        if runs_to_its_end && construct.exits.len() == 1 && matches!(construct.kind, Kind::Scope) {
            body.pop();
            self.builder.kernel.body.append(&mut body);
            return;
        }
        let (results, passed) = self.merge(&construct);
        let label = construct.label;
        let mut op = match construct.kind {
            Kind::Branch(condition, Arm::Else(then)) => Op::If { label, condition, then, otherwise: body },
            Kind::Loop(Loop { params, inits, .. }) => Op::Loop { label, params, inits, body },
            _ => Op::Scope { label, body },
        };
        fill_breaks(&mut op, label, &mut passed.into_iter());
        self.builder.location = construct.location;
        self.builder.push(op, results);
    }

    /// Sets each slot to its value after `construct`. Returns the construct's results, and what each exit passes to
    /// them.
    fn merge(&mut self, construct: &Construct) -> (Vec<Value>, Vec<Vec<Value>>) {
        let (mut results, mut passed) = (Vec::new(), vec![Vec::new(); construct.exits.len()]);
        for (index, &slot) in construct.slots.iter().enumerate() {
            let mut incoming: Vec<_> = construct.exits.iter().map(|exit| exit[index].clone()).collect();
            // The slot cannot be read later: either the construct never ends, or some path leaves the variable unset.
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

/// The value of a construct. It makes rustc infer one type for all of the construct's exits.
pub struct Outcome<T> {
    register: u32,
    erase: fn(&T) -> &dyn AnyData,
    dummy: fn() -> T,
}

impl<T> Outcome<T> {
    /// Only this function needs `Data`, so that a type without it gives one error and not one for each exit.
    pub fn new(register: u32) -> Self
    where
        T: Data,
    {
        Self { register, erase: |value| value, dummy: T::dummy }
    }

    /// Sets the construct's value on the current path.
    pub fn set(&self, source: &Source, value: T) {
        fn set(register: u32, source: &Source, value: &dyn AnyData) {
            with_recorder(|recorder| {
                let node = value.materialize_any(&recorder.node(source), recorder);
                recorder.set(register, node);
            });
        }
        set(self.register, source, (self.erase)(&value));
    }

    pub fn dummy(&self) -> T {
        (self.dummy)()
    }
}

pub fn open_scope(name: u32, assigned: &[u32]) {
    with_recorder(|recorder| recorder.open_scope(name, assigned));
}

pub fn close_scope() {
    with_recorder(Recorder::close);
}

#[track_caller]
pub fn open_branch(name: u32, assigned: &[u32], source: &Source, condition: bool) {
    record_at_caller(|recorder| {
        let condition = recorder.operand(&condition, source).data;
        recorder.open_branch(name, assigned, condition);
    });
}

pub fn next_arm() -> Option<bool> {
    with_recorder(Recorder::next_arm)
}

/// Opens a `while` or a `loop`. A `break` jumps to the register `exit`, and a `continue` to `iteration`.
#[track_caller]
pub fn open_loop(exit: u32, iteration: u32, assigned: &[u32]) {
    record_at_caller(|recorder| {
        recorder.open_loop(Some(exit), assigned);
        recorder.open_scope(iteration, assigned);
    });
}

pub fn close_loop() {
    close_scope();
    close_scope();
    with_recorder(Recorder::bound_spin);
}

pub fn jump(name: u32) {
    with_recorder(|recorder| {
        recorder.jump(name);
        recorder.abandon_calls();
    });
}

pub fn jump_unless(name: u32, source: &Source, condition: bool) {
    with_recorder(|recorder| {
        let condition = recorder.operand(&condition, source).data;
        recorder.jump_if(name, condition, false);
    });
}

/// Ends the open block with a `Return`, where the code that follows is unreachable.
pub fn end_program() {
    with_recorder(|recorder| {
        recorder.builder.effect(Op::Return);
        recorder.abandon_calls();
    });
}

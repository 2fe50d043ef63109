//! Calls between twins, and each one's registers.

use std::panic::Location;

use super::data::Settle;
use super::recorder::{quietly, try_recorder};
use super::{Lanes, Node, Recorder, Source, refuse};

/// Kernels inline every call, so only a recursion that never ends gets this deep.
const MAX_CALL_DEPTH: usize = 64;

/// A call that a twin is about to make.
pub struct Call {
    pub callee: &'static str,
    pub line: u32,
    pub arguments: &'static [Source],
    pub result: u32,
}

/// One run of one twin.
pub(super) struct Activation {
    /// Tells it from every other of the kernel.
    pub number: u32,
    function: &'static str,
    arguments: Vec<Node>,
    registers: Vec<Register>,
    returned: &'static Source,
    /// The caller's register for the result.
    result: u32,
    /// How many announced calls belong to its callers.
    pub outer_calls: usize,
}

#[derive(Clone)]
enum Register {
    Holds(Node),
    /// An arm names the source of its value before it has run.
    Alias(&'static Source),
}

impl Activation {
    /// Its arguments, and what its registers hold.
    pub fn nodes(&self) -> Vec<Node> {
        let held = self.registers.iter().filter_map(|register| match register {
            Register::Holds(node) => Some(node),
            Register::Alias(_) => None,
        });
        self.arguments.iter().chain(held).cloned().collect()
    }
}

impl Recorder {
    pub(super) fn activation(&mut self) -> &mut Activation {
        self.activations.last_mut().expect("registers exist only inside a twin")
    }

    /// What `source` stands for now.
    pub(crate) fn node(&mut self, source: &Source) -> Node {
        match source {
            Source::Known => Node::Known,
            Source::Argument(position) => self.activation().arguments[*position].clone(),
            Source::Register(register) => match self.activation().registers[*register as usize].clone() {
                Register::Holds(node) => node,
                Register::Alias(source) => self.node(source),
            },
            Source::Field(record, name) => self.node(record).field(name),
            Source::Record(fields, rest) => {
                let mut record = self.node(rest).untyped();
                for (name, source) in *fields {
                    *record.field_mut(&[name]) = self.node(source);
                }
                record
            }
        }
    }

    pub(super) fn get(&mut self, register: u32) -> Node {
        self.node(&Source::Register(register))
    }

    pub(super) fn set(&mut self, register: u32, node: Node) {
        self.activation().registers[register as usize] = Register::Holds(node);
    }

    pub(super) fn name(&mut self, node: &mut Node, name: &str) {
        // The macros' own temporaries have no name, or one that starts so.
        if !name.is_empty() && !name.starts_with("__") {
            node.for_each_leaf(name, &mut |path, value, _| self.builder.name(*value, path));
        }
    }

    /// Takes the next announced call, and gives its arguments and the register for its result.
    fn take_call(&mut self, callee: Option<(&str, usize)>) -> (Vec<Node>, u32) {
        if let Some(arguments) = self.arguments.take() {
            return (arguments, 0);
        }
        let outer = self.activation().outer_calls;
        let Some((&next, later)) = self.calls[outer..].split_last() else {
            refuse("a host function called a device function".into())
        };
        // `use … as` can rename a function, so another name alone proves nothing.
        let was_skipped = callee.is_some_and(|(name, inputs)| {
            inputs != next.arguments.len()
                || (next.callee != name && later.iter().any(|call| call.callee == name))
        });
        if was_skipped {
            refuse_host_call(next);
        }
        self.calls.pop();
        (next.arguments.iter().map(|source| self.node(source)).collect(), next.result)
    }

    /// A device function would have taken its call.
    pub(super) fn expect_no_calls_past(&self, outer_calls: usize) {
        self.calls.get(outer_calls).inspect(|call| refuse_host_call(call));
    }
}

fn refuse_host_call(Call { callee, line, .. }: &Call) -> ! {
    refuse(format!("`{callee}`, called on line {line}, is a host function; mark it `#[iris_fn]`"))
}

/// Announces the calls of one statement, in the order in which they will be made.
pub fn announce(calls: &'static [Call]) {
    quietly(|recorder| recorder.calls.extend(calls.iter().rev()));
}

/// Hands the twin's result to its caller when dropped.
pub struct Frame(());

/// Starts the twin of `function`, if a kernel is being staged.
pub fn enter(function: &'static str, inputs: usize, registers: u32) -> Option<Frame> {
    try_recorder(|recorder| {
        if recorder.activations.len() == MAX_CALL_DEPTH {
            refuse(format!(
                "calls of `{function}` nest more than {MAX_CALL_DEPTH} deep. A kernel inlines every call, so a \
                 recursion must end on a comptime value; otherwise write a loop"
            ));
        }
        recorder.entries += 1;
        recorder.check_size();
        let (arguments, result) = recorder.take_call(Some((function, inputs)));
        let registers = vec![Register::Holds(Node::Known); registers as usize];
        let outer_calls = recorder.calls.len();
        let returned = &Source::Known;
        recorder.activations.push(Activation {
            number: recorder.entries,
            function,
            arguments,
            registers,
            returned,
            result,
            outer_calls,
        });
        Frame(())
    })
}

impl Frame {
    pub fn returns(&self, source: &'static Source) {
        quietly(|recorder| recorder.activation().returned = source);
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        quietly(|recorder| {
            let Activation { number, returned, result, outer_calls, .. } = *recorder.activation();
            recorder.expect_no_calls_past(outer_calls);
            let mut node = recorder.node(returned);
            for tile in node.tiles_mut() {
                tile.origins.retain(|origin| origin.variable.activation != number);
            }
            recorder.activations.pop();
            if !recorder.activations.is_empty() {
                recorder.set(result, node);
            }
        });
    }
}

/// The staged side of a function that has no twin. It is false unless a kernel is being staged.
#[track_caller]
pub(crate) fn primitive(record: &dyn Fn(&mut Recorder, &mut Arguments) -> Node) -> bool {
    let caller = Location::caller();
    let staged = try_recorder(|recorder| {
        recorder.builder.locate(caller.file(), caller.line());
        let (arguments, result) = recorder.take_call(None);
        let node = record(recorder, &mut Arguments(arguments.into_iter()));
        recorder.set(result, node);
    });
    staged.is_some()
}

/// The arguments of a [`primitive`], in order.
pub(crate) struct Arguments(std::vec::IntoIter<Node>);

impl Arguments {
    /// What the next one, a scalar or a tile, stands for.
    pub fn take(&mut self, dummy: &dyn Settle, recorder: &mut Recorder) -> Lanes {
        recorder.lanes_of(dummy, self.0.next().unwrap_or_default())
    }
}

/// A caller cannot see `#[comptime]` on a function's parameter, so this is checked while staging.
pub fn require_comptime(position: usize, parameter: &str) {
    quietly(|recorder| {
        let Activation { function, arguments, .. } = recorder.activation();
        if !arguments[position].is_known() {
            refuse(format!(
                "`{parameter}` of `{function}` is `#[comptime]`, but it was given a run-time value"
            ));
        }
    });
}

/// `let name = …`
pub fn bind(register: u32, name: &str, source: &Source) {
    quietly(|recorder| {
        let mut node = recorder.node(source);
        recorder.name(&mut node, name);
        recorder.set(register, node);
    });
}

pub fn alias(register: u32, source: &'static Source) {
    quietly(|recorder| recorder.activation().registers[register as usize] = Register::Alias(source));
}

/// What a call finds when the function or method has `#[iris_fn]`.
pub struct Device;

/// What it finds when not.
pub struct Host;

#[diagnostic::on_unimplemented(
    message = "a kernel cannot call a host function",
    label = "this function is not marked `#[iris_fn]`",
    note = "`comptime!(…)` runs any Rust on comptime values"
)]
pub trait DeviceFunction {}

/// A bound on the call's result, so that rustc says nothing more of a method that does not exist at all.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot call a host method",
    label = "this method is not in a trait or `impl` marked `#[iris_fn]`",
    note = "Iris's math is in functions, as in `exp(x)`, and `comptime!(…)` runs any Rust on comptime values"
)]
pub trait ResultOfMethodOn<Side> {}

#[diagnostic::do_not_recommend]
impl<Output> ResultOfMethodOn<Device> for Output {}

pub fn device_function<F: DeviceFunction>() {}

pub fn device_method<Side, Output: ResultOfMethodOn<Side>>(_: &Side, _: &Output) {}

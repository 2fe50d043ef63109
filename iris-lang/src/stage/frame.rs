//! Calls between twins, and the registers of each twin.
//!
//! A twin passes dummies when it calls another. It *announces* each call beforehand, with the sources of the arguments,
//! and the callee takes that announcement on entry. An announcement that is never taken reveals a host function.

use super::{Node, Recorder, Source, is_staging, record_at_caller, refuse, with_recorder};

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
    /// Unique within the kernel.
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
    /// A source that is read lazily. An arm sets it before running, when its value does not exist yet.
    Alias(&'static Source),
}

impl Activation {
    /// The nodes in its arguments and registers.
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

    /// The current node at `source`.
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
                let mut record = self.node(rest);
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

    /// Names the IR values in `node` after the user's variable.
    pub(super) fn name(&mut self, node: &mut Node, name: &str) {
        // The macros' own temporaries have no name, or one that starts with `__`.
        if !name.is_empty() && !name.starts_with("__") {
            node.for_each_leaf(name, &mut |path, value, _| self.builder.name(*value, path));
        }
    }

    /// Takes the next announced call, and returns its arguments and the register for its result. `callee` is the name
    /// and the number of parameters of the twin that takes it.
    fn take_call(&mut self, callee: Option<(&str, usize)>) -> (Vec<Node>, u32) {
        if let Some(arguments) = self.arguments.take() {
            return (arguments, 0);
        }
        let outer = self.activation().outer_calls;
        let Some((&next, later)) = self.calls[outer..].split_last() else {
            refuse("a host function called a device function".into())
        };
        // `use … as` can rename a function, so a different name is an error only if a later call has the callee's.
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

    /// Refuses the kernel if an announced call was not taken, which means that its callee is a host function.
    pub(super) fn expect_no_calls_past(&self, outer_calls: usize) {
        self.calls.get(outer_calls).inspect(|call| refuse_host_call(call));
    }
}

fn refuse_host_call(Call { callee, line, .. }: &Call) -> ! {
    refuse(format!("`{callee}`, called on line {line}, is a host function; mark it `#[iris_fn]`"))
}

/// Announces the calls of one statement, in the order in which they will be made.
pub fn announce(calls: &'static [Call]) {
    with_recorder(|recorder| recorder.calls.extend(calls.iter().rev()));
}

/// Hands the twin's result to its caller when dropped.
pub struct Frame(());

/// Starts the twin of `function`, if a kernel is being staged.
pub fn enter(function: &'static str, inputs: usize, registers: u32) -> Option<Frame> {
    if !is_staging() {
        return None;
    }
    with_recorder(|recorder| {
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
        let (number, returned, outer_calls) = (recorder.entries, &Source::Known, recorder.calls.len());
        recorder.activations.push(Activation {
            number,
            function,
            arguments,
            registers,
            returned,
            result,
            outer_calls,
        });
        Some(Frame(()))
    })
}

impl Frame {
    pub fn returns(&self, source: &'static Source) {
        with_recorder(|recorder| recorder.activation().returned = source);
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        with_recorder(|recorder| {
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

/// Records a call of a primitive. `record` takes the nodes of the arguments, and returns the node of the result.
#[track_caller]
pub(crate) fn record_call(record: &dyn Fn(&mut Recorder, &mut std::vec::IntoIter<Node>) -> Node) {
    record_at_caller(|recorder| {
        let (arguments, result) = recorder.take_call(None);
        let node = record(recorder, &mut arguments.into_iter());
        recorder.set(result, node);
    });
}

/// Refuses a run-time value for a `#[comptime]` parameter. The caller's macro cannot see that attribute, so the check
/// has to wait for staging.
pub fn require_comptime(position: usize, parameter: &str) {
    with_recorder(|recorder| {
        let Activation { function, arguments, .. } = recorder.activation();
        if !arguments[position].leaves().is_empty() {
            refuse(format!(
                "`{parameter}` of `{function}` is `#[comptime]`, but it was given a run-time value"
            ));
        }
    });
}

/// Records `let name = …`.
pub fn bind(register: u32, name: &str, source: &Source) {
    with_recorder(|recorder| {
        let mut node = recorder.node(source);
        recorder.name(&mut node, name);
        recorder.set(register, node);
    });
}

/// Makes `register` stand for `source`, which is not read yet.
pub fn alias(register: u32, source: &'static Source) {
    with_recorder(|recorder| recorder.activation().registers[register as usize] = Register::Alias(source));
}

/// The marker of a method that has `#[iris_fn]`.
pub struct Device;

/// The marker of any other method or function.
pub struct Host;

#[diagnostic::on_unimplemented(
    message = "a kernel cannot call a host function",
    label = "this function is not marked `#[iris_fn]`",
    note = "`comptime!(…)` runs any Rust on comptime values"
)]
pub trait DeviceFunction {}

/// Holds only for [`Device`]. It is a bound on the call's result, so a misspelt method gives no second error.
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

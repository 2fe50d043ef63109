//! Functions, blocks, branches and loops in LLVM.

use inkwell::attributes::AttributeLoc;
use inkwell::basic_block::BasicBlock;
use inkwell::module::Linkage;
use inkwell::values::{FunctionValue, PhiValue};

use super::emit::Operand;
use super::{Emitter, Ty, Val, ok, reject};

/// The condition of a branch, with its usual value if that is known.
pub struct Condition<'c> {
    value: Val<'c>,
    usually: Option<bool>,
}

impl<'c> From<Val<'c>> for Condition<'c> {
    fn from(value: Val<'c>) -> Self {
        Self { value, usually: None }
    }
}

/// An array or a `Vec` of values that pass through phis.
pub trait Values<'c>: AsRef<[Val<'c>]> + TryFrom<Vec<Val<'c>>> {}

impl<'c, T: AsRef<[Val<'c>]> + TryFrom<Vec<Val<'c>>>> Values<'c> for T {}

/// A block where several paths meet. Each path brings values of the same types.
pub struct Join<'c> {
    block: BasicBlock<'c>,
    /// `None` until the first path arrives.
    phis: Option<Vec<PhiValue<'c>>>,
}

impl<'c> Join<'c> {
    pub fn new(e: &Emitter<'c>, name: &str) -> Self {
        Self { block: e.block(name), phis: None }
    }

    /// Ends the current block with a jump to this one.
    pub fn arrive(&mut self, e: &Emitter<'c>, values: &[Val<'c>]) {
        let from = e.current_block();
        e.jump(self.block);
        let phis = self.phis.get_or_insert_with(|| {
            e.builder.position_at_end(self.block);
            values.iter().map(|value| ok(e.builder.build_phi(value.get_type(), ""))).collect()
        });
        phis.iter().zip(values).for_each(|(phi, value)| phi.add_incoming(&[(value, from)]));
    }

    /// Continues in this block, and returns the values that arrive. If no path arrives, it marks the block unreachable.
    pub fn try_enter(&self, e: &Emitter<'c>) -> Option<Vec<Val<'c>>> {
        e.enter(self.block);
        if self.phis.is_none() {
            ok(e.builder.build_unreachable());
        }
        Some(self.phis.as_ref()?.iter().map(|phi| phi.as_basic_value()).collect())
    }

    /// Like [`try_enter`](Self::try_enter), where a path is known to have arrived.
    pub fn enter<V: Values<'c>>(&self, e: &Emitter<'c>) -> V {
        let values = self.try_enter(e).and_then(|values| values.try_into().ok());
        values.unwrap_or_else(|| reject("a join without its values"))
    }
}

impl<'c> Emitter<'c> {
    /// Adds an exported function, and continues at its start.
    pub fn begin_function(&self, name: &str, result: Option<Ty<'c>>, params: &[Ty<'c>]) -> FunctionValue<'c> {
        let function = self.module.add_function(name, self.signature(result, params.iter().copied()), None);
        function.add_attribute(AttributeLoc::Function, self.attribute("nounwind", 0));
        self.builder.position_at_end(self.context.append_basic_block(function, "entry"));
        function
    }

    /// Calls the private function `name`. The first call defines it: `body` maps its parameters to its result, if any.
    pub fn call_helper<const N: usize>(
        &self,
        name: &str,
        attributes: &[&str],
        result: Option<Ty<'c>>,
        args: [Val<'c>; N],
        body: impl FnOnce([Val<'c>; N]) -> Option<Val<'c>>,
    ) -> Val<'c> {
        let function = self.module.get_function(name).unwrap_or_else(|| {
            let (caller, line) = (self.current_block(), self.builder.get_current_debug_location());
            self.builder.unset_current_debug_location();
            let function = self.begin_function(name, result, &args.map(|arg| arg.get_type()));
            function.set_linkage(Linkage::Internal);
            for name in attributes {
                function.add_attribute(AttributeLoc::Function, self.attribute(name, 0));
            }
            self.ret(body(self.params()));
            self.builder.position_at_end(caller);
            line.inspect(|&line| self.builder.set_current_debug_location(line));
            function
        });
        self.result_of(self.call(function, &args))
    }

    pub fn ret(&self, value: Option<Val<'c>>) {
        ok(self.builder.build_return(value.as_ref().map(|value| value as _)));
    }

    pub fn current_block(&self) -> BasicBlock<'c> {
        self.builder.get_insert_block().unwrap_or_else(|| reject("code outside any block"))
    }

    /// The function that is being built.
    pub fn function(&self) -> FunctionValue<'c> {
        self.current_block().get_parent().unwrap_or_else(|| reject("a block outside any function"))
    }

    /// The first `N` parameters of the current function.
    pub fn params<const N: usize>(&self) -> [Val<'c>; N] {
        let params = self.function().get_params();
        std::array::from_fn(|index| params[index])
    }

    /// Adds a block to the current function.
    pub fn block(&self, name: &str) -> BasicBlock<'c> {
        self.context.append_basic_block(self.function(), name)
    }

    /// Continues in `block`. The block moves to the end of the function, so that dumps read in order.
    pub fn enter(&self, block: BasicBlock<'c>) {
        // Moving fails only for a block that is in no function.
        self.function().get_last_basic_block().map(|last| block.move_after(last));
        self.builder.position_at_end(block);
    }

    pub fn jump(&self, to: BasicBlock<'c>) {
        ok(self.builder.build_unconditional_branch(to));
    }

    pub fn branch(&self, test: impl Into<Condition<'c>>, then: BasicBlock<'c>, otherwise: BasicBlock<'c>) {
        let Condition { value, usually } = test.into();
        let branch = ok(self.builder.build_conditional_branch(value.into_int_value(), then, otherwise));
        if let Some(usually) = usually {
            // These are the odds that LLVM itself gives to an expected value.
            let [taken, not_taken] = if usually { [2000, 1] } else { [1, 2000] }.map(|n| self.u32(n).into());
            let weights = [self.context.metadata_string("branch_weights").into(), taken, not_taken];
            ok(branch.set_metadata(self.context.metadata_node(&weights), self.context.get_kind_id("prof")));
        }
    }

    /// `value`, with the hint that it is almost always true.
    pub fn likely(&self, value: Val<'c>) -> Condition<'c> {
        Condition { value, usually: Some(true) }
    }

    /// `value`, with the hint that it is almost never true.
    pub fn unlikely(&self, value: Val<'c>) -> Condition<'c> {
        Condition { value, usually: Some(false) }
    }

    /// Branches on `condition` to code that `leave` builds and must end with a jump. Continues on the other path.
    pub fn leave_if(&self, condition: impl Into<Condition<'c>>, leave: impl FnOnce()) {
        let (taken, stay) = (self.block("leave"), self.block("stay"));
        self.branch(condition, taken, stay);
        self.enter(taken);
        leave();
        self.enter(stay);
    }

    pub fn if_then(&self, condition: impl Into<Condition<'c>>, then: impl FnOnce()) {
        let (taken, after) = (self.block("then"), self.block("after"));
        self.branch(condition, taken, after);
        self.enter(taken);
        then();
        self.jump(after);
        self.enter(after);
    }

    pub fn if_else(&self, condition: impl Into<Condition<'c>>, then: impl Fn(), otherwise: impl Fn()) {
        self.choose(condition, |holds| {
            if holds {
                then()
            } else {
                otherwise()
            };
            []
        });
    }

    /// An `if` with an `else` and with results. `arm` builds the path for each value of `condition`.
    pub fn choose<V: Values<'c>>(&self, test: impl Into<Condition<'c>>, mut arm: impl FnMut(bool) -> V) -> V {
        let (then, otherwise, mut after) = (self.block("then"), self.block("else"), Join::new(self, "after"));
        self.branch(test, then, otherwise);
        for (block, taken) in [(then, true), (otherwise, false)] {
            self.enter(block);
            after.arrive(self, arm(taken).as_ref());
        }
        after.enter(self)
    }

    /// Runs `compute` only if `condition` holds. Otherwise the result is a zero of type `ty`.
    pub fn or_zero(&self, condition: Val<'c>, ty: Ty<'c>, mut compute: impl FnMut() -> Val<'c>) -> Val<'c> {
        self.choose(condition, |holds| [if holds { compute() } else { ty.const_zero() }])[0]
    }

    /// A do-while loop. `body` maps the state to the next state and to whether to repeat. Returns the last state.
    pub fn repeat<V: Values<'c>, C: Into<Condition<'c>>>(
        &self,
        first: V,
        body: impl FnOnce(V) -> (V, C),
    ) -> V {
        let mut head = Join::new(self, "loop");
        head.arrive(self, first.as_ref());
        let (next, again) = body(head.enter(self));
        self.leave_if(again, || head.arrive(self, next.as_ref()));
        next
    }

    /// A loop over the `i32`s `start`, `start + step` and so on below `end`, which runs at least once. It carries
    /// `state`, and returns its last value.
    pub fn fold_range(
        &self,
        [start, end, step]: [u32; 3],
        state: Vec<Val<'c>>,
        body: impl FnOnce(Val<'c>, Vec<Val<'c>>) -> Vec<Val<'c>>,
    ) -> Vec<Val<'c>> {
        if start + step >= end {
            return body(self.u32(start), state);
        }
        let count = state.len();
        let last = self.repeat([state, vec![self.u32(start)]].concat(), |state| {
            let (next, index) = (body(state[count], state[..count].into()), self.add(state[count], step));
            ([next, vec![index]].concat(), self.ult(index, end))
        });
        last[..count].into()
    }

    /// Runs `body` for `start`, `start + step` and so on, while below `end`. The sum must not wrap.
    pub fn for_range(
        &self,
        start: Val<'c>,
        end: impl Operand<'c>,
        step: impl Operand<'c>,
        body: impl FnOnce(Val<'c>),
    ) {
        let end = end.to_value(self, start);
        if start == end {
            return;
        }
        self.if_then(self.ult(start, end), || {
            self.repeat([start], |[index]| {
                body(index);
                let next = self.add(index, step);
                ([next], self.ult(next, end))
            });
        });
    }
}

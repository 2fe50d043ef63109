//! Functions, blocks, branches and loops in LLVM.

use inkwell::attributes::AttributeLoc;
use inkwell::basic_block::BasicBlock;
use inkwell::module::Linkage;
use inkwell::values::{FunctionValue, PhiValue};

use super::emit::{Emitter, Operand, Ty, Val};

/// What a branch tests, and which way it usually goes, if that is known.
pub struct Condition<'c> {
    value: Val<'c>,
    usually: Option<bool>,
}

impl<'c> From<Val<'c>> for Condition<'c> {
    fn from(value: Val<'c>) -> Self {
        Self { value, usually: None }
    }
}

/// A block where several paths meet, each bringing values of the same types.
pub struct Join<'c> {
    block: BasicBlock<'c>,
    /// Made when the first path arrives.
    phis: Option<Vec<PhiValue<'c>>>,
}

impl<'c> Join<'c> {
    pub fn new(e: &Emitter<'c>, name: &str) -> Self {
        Self { block: e.block(name), phis: None }
    }

    /// Ends the current block with a jump here.
    pub fn arrive(&mut self, e: &Emitter<'c>, values: &[Val<'c>]) {
        let Some(from) = e.builder.get_insert_block() else { return };
        e.jump(self.block);
        let phis = self.phis.get_or_insert_with(|| {
            e.builder.position_at_end(self.block);
            values.iter().filter_map(|value| e.ok(e.builder.build_phi(value.get_type(), ""))).collect()
        });
        phis.iter().zip(values).for_each(|(phi, value)| phi.add_incoming(&[(value, from)]));
    }

    /// Carries on from here, with the values that arrive. If no path has arrived, the block is a dead end.
    pub fn enter(&self, e: &Emitter<'c>) -> Option<Vec<Val<'c>>> {
        e.enter(self.block);
        if self.phis.is_none() {
            e.ok(e.builder.build_unreachable());
        }
        Some(self.phis.as_ref()?.iter().map(|phi| phi.as_basic_value()).collect())
    }
}

impl<'c> Emitter<'c> {
    /// Adds an exported function, and carries on at its start.
    pub fn begin_function(&self, name: &str, result: Option<Ty<'c>>, params: &[Ty<'c>]) -> FunctionValue<'c> {
        let function = self.module.add_function(name, self.signature(result, params), None);
        self.add_attributes(function, AttributeLoc::Function, &["nounwind"]);
        self.builder.position_at_end(self.context.append_basic_block(function, "entry"));
        function
    }

    /// Calls the private function `name`, which `body` defines from its parameters at the first call.
    pub fn call_helper<const N: usize>(
        &self,
        name: &str,
        attributes: &[&str],
        result: Option<Ty<'c>>,
        args: [Val<'c>; N],
        body: impl FnOnce([Val<'c>; N]) -> Option<Val<'c>>,
    ) -> Option<Val<'c>> {
        let function = self.module.get_function(name).unwrap_or_else(|| {
            let (caller, line) = (self.builder.get_insert_block(), self.builder.get_current_debug_location());
            self.builder.unset_current_debug_location();
            let function = self.begin_function(name, result, &args.map(|arg| arg.get_type()));
            function.set_linkage(Linkage::Internal);
            self.add_attributes(function, AttributeLoc::Function, attributes);
            let params = function.get_params();
            self.ret(body(std::array::from_fn(|index| params[index])));
            caller.inspect(|&block| self.builder.position_at_end(block));
            line.inspect(|&line| self.builder.set_current_debug_location(line));
            function
        });
        self.call(function, &args)
    }

    pub fn ret(&self, value: Option<Val<'c>>) {
        self.ok(self.builder.build_return(value.as_ref().map(|value| value as _)));
    }

    /// A new block of the current function.
    pub fn block(&self, name: &str) -> BasicBlock<'c> {
        let function =
            self.builder.get_insert_block().and_then(BasicBlock::get_parent).unwrap_or_else(|| {
                self.reject("a block outside any function");
                self.begin_function("", None, &[])
            });
        self.context.append_basic_block(function, name)
    }

    /// Carries on in `block`, which moves to the function's end so that the text reads in order.
    pub fn enter(&self, block: BasicBlock<'c>) {
        if let Some(last) = block.get_parent().and_then(FunctionValue::get_last_basic_block) {
            // It fails only for a block with no function.
            let _ = block.move_after(last);
        }
        self.builder.position_at_end(block);
    }

    pub fn jump(&self, to: BasicBlock<'c>) {
        self.ok(self.builder.build_unconditional_branch(to));
    }

    pub fn branch(
        &self,
        condition: impl Into<Condition<'c>>,
        then: BasicBlock<'c>,
        otherwise: BasicBlock<'c>,
    ) {
        let Condition { value, usually } = condition.into();
        let Val::IntValue(value) = value else { return self.reject("a branch on a tile") };
        let branch = self.ok(self.builder.build_conditional_branch(value, then, otherwise));
        if let Some((branch, usually)) = branch.zip(usually) {
            // The odds that LLVM itself gives an expected value.
            let [taken, not_taken] =
                if usually { [2000, 1] } else { [1, 2000] }.map(|weight| self.u32(weight).into());
            let weights = [self.context.metadata_string("branch_weights").into(), taken, not_taken];
            self.ok(
                branch.set_metadata(self.context.metadata_node(&weights), self.context.get_kind_id("prof"))
            );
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

    /// The address of a variable of the current function, which starts as zero. For CPUs.
    pub fn variable(&self, ty: Ty<'c>) -> Val<'c> {
        let (builder, function) =
            (self.context.create_builder(), self.builder.get_insert_block().and_then(BasicBlock::get_parent));
        let start = function.and_then(|function| function.get_first_basic_block()?.get_first_instruction());
        start.inspect(|start| builder.position_before(start));
        let variable = self.built(builder.build_alloca(ty, ""), self.ptr(0));
        self.ok(builder.build_store(self.as_pointer(variable), ty.const_zero()));
        variable
    }

    pub fn if_then(&self, condition: impl Into<Condition<'c>>, then: impl FnOnce()) {
        let (taken, after) = (self.block("then"), self.block("after"));
        self.branch(condition, taken, after);
        self.enter(taken);
        then();
        self.jump(after);
        self.enter(after);
    }

    /// An `if` with an `else`: `arm` builds the path for each value of `condition`.
    pub fn choose(
        &self,
        condition: impl Into<Condition<'c>>,
        mut arm: impl FnMut(bool) -> Vec<Val<'c>>,
    ) -> Vec<Val<'c>> {
        let (then, otherwise, mut after) = (self.block("then"), self.block("else"), Join::new(self, "after"));
        self.branch(condition, then, otherwise);
        for (block, taken) in [(then, true), (otherwise, false)] {
            self.enter(block);
            let values = arm(taken);
            after.arrive(self, &values);
        }
        after.enter(self).unwrap_or_default()
    }

    /// Runs `round` at least once. It gives the next state and whether to go again; the last state is the result.
    pub fn repeat<const N: usize, C: Into<Condition<'c>>>(
        &self,
        initial: [Val<'c>; N],
        round: impl FnOnce([Val<'c>; N]) -> ([Val<'c>; N], C),
    ) -> [Val<'c>; N] {
        let mut head = Join::new(self, "loop");
        head.arrive(self, &initial);
        let state = head.enter(self).and_then(|state| state.try_into().ok()).unwrap_or(initial);
        let (next, again) = round(state);
        let (latch, after) = (self.block("again"), self.block("done"));
        self.branch(again, latch, after);
        self.enter(latch);
        head.arrive(self, &next);
        self.enter(after);
        next
    }

    /// Runs `body` for `start`, `start + step` and so on, while below `end`. The sum must not wrap.
    pub fn for_range(
        &self,
        start: Val<'c>,
        end: Val<'c>,
        step: impl Operand<'c>,
        body: impl FnOnce(Val<'c>),
    ) {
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

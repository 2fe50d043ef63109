//! Random scopes, branches and loops, which pass variables along as the front end does: changed or not.

use iris_compiler::ir::Scalar::{Bool, Ptr, U64, U128};
use iris_compiler::ir::{BinaryOp, Block, Cause, Comparison, Label, Live, Op, Type, Value};

use super::{Generator, Variable};

const MAX_DEPTH: usize = 3;

#[derive(Clone)]
pub(super) struct Construct {
    label: Label,
    /// The variables that it carries, as they are at its start.
    carried: Vec<Variable>,
    /// A loop's count of rounds and the address of a view, which every `Continue` advances.
    progress: Option<[Value; 2]>,
}

impl Generator {
    pub(super) fn construct(&mut self) {
        if self.enclosing.len() == MAX_DEPTH {
            return;
        }
        let carried: Vec<_> = (0..self.random.below(4))
            .map(|_| {
                let ty = self.any_type();
                self.operand(ty)
            })
            .collect();
        let label = self.builder.kernel.new_label();
        let construct = Construct { label, carried: carried.clone(), progress: None };
        let op = match self.random.below(10) {
            0 | 1 => Op::Scope { label, body: self.body(construct, |_| {}) },
            2..6 => {
                let condition = self.operand(Bool.into()).value;
                let [then, otherwise] = [(); 2].map(|()| self.body(construct.clone(), |_| {}));
                Op::If { label, condition, then, otherwise }
            }
            _ => self.repeat(construct),
        };
        let results = self.fresh_like(&carried);
        self.builder.push(op, flatten(&results));
        self.variables.extend(results);
    }

    fn repeat(&mut self, Construct { label, carried: inits, .. }: Construct) -> Op {
        let (rounds, zero) = (self.index(), self.number(0u32));
        let rounds = self.with_number(BinaryOp::Min, rounds, 3u32);
        let (carried, round) = (self.fresh_like(&inits), self.builder.kernel.new_value(U64.into()));
        let ((start, bytes), address) =
            (self.random.pick(&self.views), self.builder.kernel.new_value(Ptr.into()));
        let construct = Construct { label, carried: carried.clone(), progress: Some([round, address]) };
        let invariant = self.random.percent(40).then(|| self.operand(Bool.into()).value);
        let body = self.body(construct, |this| {
            let is_done = this.builder.compare(Comparison::Ge, round, rounds);
            this.branch_if(is_done, |_| Op::Break { label, values: flatten(&carried) });
            this.variables.extend(&carried);
            this.indices.extend([round; 2]);
            this.views.extend([(address, bytes); 2]);
            if this.random.percent(30) {
                let ty = this.any_type();
                this.update(ty);
            }
            if let Some(failed) = invariant {
                let fault = this.builder.fault(Cause::ZeroStep, [rounds; 2]);
                this.builder.effect(Op::Check { failed, fault });
            }
        });
        let [params, inits] = [(&carried, [round, address]), (&inits, [zero, start])]
            .map(|(all, progress)| [flatten(all), progress.into()].concat());
        Op::Loop { label, params, inits, body }
    }

    fn body(&mut self, construct: Construct, start: impl FnOnce(&mut Self)) -> Block {
        let (variables, indices, views) = (self.variables.len(), self.indices.len(), self.views.len());
        self.builder.open_block();
        self.enclosing.push(construct);
        start(self);
        self.statements();
        if self.random.percent(25) {
            let condition = self.operand(Bool.into()).value;
            self.branch_if(condition, Self::any_exit);
            self.statements();
        }
        let exit =
            if self.random.percent(12) { self.any_exit() } else { self.exit(self.enclosing.len() - 1, true) };
        self.builder.effect(exit);
        self.enclosing.pop();
        self.variables.truncate(variables);
        self.indices.truncate(indices);
        self.views.truncate(views);
        self.builder.close_block()
    }

    /// Appends a branch with no `else`.
    pub(super) fn when(&mut self, condition: Value, then: impl FnOnce(&mut Self)) {
        let label = self.builder.kernel.new_label();
        self.labelled_branch(label, condition, |this| {
            then(this);
            Op::Break { label, values: Vec::new() }
        });
    }

    pub(super) fn branch_if(&mut self, condition: Value, exit: impl FnOnce(&mut Self) -> Op) {
        let label = self.builder.kernel.new_label();
        self.labelled_branch(label, condition, exit);
    }

    fn labelled_branch(&mut self, label: Label, condition: Value, exit: impl FnOnce(&mut Self) -> Op) {
        self.builder.open_block();
        let exit = exit(self);
        self.builder.effect(exit);
        let then = self.builder.close_block();
        self.builder.open_block();
        self.builder.effect(Op::Break { label, values: Vec::new() });
        let otherwise = self.builder.close_block();
        self.builder.effect(Op::If { label, condition, then, otherwise });
    }

    fn any_exit(&mut self) -> Op {
        if self.random.percent(10) {
            return Op::Return;
        }
        let (target, repeats) = (self.random.below(self.enclosing.len() as u64), self.random.percent(50));
        self.exit(target as usize, repeats)
    }

    fn exit(&mut self, target: usize, repeats: bool) -> Op {
        let Construct { label, carried, progress } = self.enclosing[target].clone();
        let changed = |old: &Variable| if self.random.percent(35) { *old } else { self.operand(old.ty) };
        let mut values = flatten(&carried.iter().map(changed).collect::<Vec<_>>());
        let Some([round, address]) = progress.filter(|_| repeats) else { return Op::Break { label, values } };
        values.push(self.with_number(BinaryOp::Add, round, 1u32));
        let index = self.builder.constant(self.random.pick(&[0u64, 1]));
        values.push(self.builder.value(Op::Offset { address, element: U128, index }, Ptr));
        Op::Continue { label, values }
    }

    fn fresh_like(&mut self, variables: &[Variable]) -> Vec<Variable> {
        let mut fresh = |ty| self.builder.kernel.new_value(ty);
        let like = |&Variable { ty, live, .. }| {
            let mask = Type { scalar: Bool, ..ty };
            let live =
                live.map(|_| Live { rows: fresh(U64.into()), cols: fresh(U64.into()), mask: fresh(mask) });
            Variable { value: fresh(ty), ty, live }
        };
        variables.iter().map(like).collect()
    }
}

fn flatten(variables: &[Variable]) -> Vec<Value> {
    let parts = |variable: &Variable| {
        [variable.value]
            .into_iter()
            .chain(variable.live.into_iter().flat_map(|live| [live.rows, live.cols, live.mask]))
    };
    variables.iter().flat_map(parts).collect()
}

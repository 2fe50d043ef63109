//! Chooses the facts under which a kernel's checks of lengths cannot fail.

use itertools::Itertools;

use super::Definitions;
use crate::ir::{self, BinaryOp, Cause, Comparison, Fact, Kernel, Op, Param, Query, Scalar, Value};

/// How many operations deep two counts of lanes are compared. That is enough for the area of a matrix's tile.
const MAX_DEPTH: u32 = 4;

pub(super) fn facts(kernel: &Kernel, definitions: &Definitions<'_>) -> Vec<Fact> {
    let bounds = Bounds { kernel, definitions };
    let has_room = ir::instructions(&kernel.body).filter_map(|inst| match inst.op {
        Op::Report { lanes: None, fault, .. }
            if kernel.faults[fault.site.index()].cause == Cause::Overrun =>
        {
            bounds.order(fault.details, MAX_DEPTH)
        }
        _ => None,
    });
    // Only a check that every program makes limits the grid. A kernel may well let its spare programs return early.
    let can_return = |inst: &&ir::Inst| inst.with_nested().any(|inner| inner.op == Op::Return);
    let grids = kernel.body.iter().take_while(|inst| !can_return(inst)).filter_map(|inst| match inst.op {
        Op::Check { failed, .. } => bounds.grid(failed),
        _ => None,
    });
    has_room.flatten().chain(grids).unique().collect()
}

struct Bounds<'a> {
    kernel: &'a Kernel,
    definitions: &'a Definitions<'a>,
}

impl Bounds<'_> {
    /// The facts that make the count `a` at most `b`, if the two are computed alike from different lengths.
    fn order(&self, [a, b]: [Value; 2], depth: u32) -> Option<Vec<Fact>> {
        use BinaryOp::{Min, Mul, SaturatingSub};
        if a == b {
            return Some(Vec::new());
        }
        if let Some((a, b)) = self.length(a).zip(self.length(b)) {
            return Some(vec![Fact::AtMost(a, b)]);
        }
        let order = |pair| self.order(pair, depth.checked_sub(1)?);
        match (*self.definitions.get(&a)?, *self.definitions.get(&b)?) {
            (&Op::Binary(SaturatingSub, a, start), &Op::Binary(SaturatingSub, b, same)) if start == same => {
                order([a, b])
            }
            (&Op::Binary(op @ (Min | Mul), a, c), &Op::Binary(same, b, d)) if op == same => {
                Some([order([a, b])?, order([c, d])?].concat())
            }
            _ => None,
        }
    }

    /// The fact that makes `failed` false, if it tests a program's number against a length.
    fn grid(&self, failed: Value) -> Option<Fact> {
        let Op::Compare(Comparison::Ge, id, limit) = **self.definitions.get(&failed)? else { return None };
        let Op::Query(Query::ProgramId(axis)) = **self.definitions.get(&id)? else { return None };
        let (count, divisor) = match self.definitions.get(&limit) {
            Some(&&Op::Binary(BinaryOp::Div, count, by)) => (count, self.kernel.constant_of(by)?.bits as u64),
            _ => (limit, 1),
        };
        (divisor > 0).then_some(Fact::GridAtMost { axis, count: self.length(count)?, divisor })
    }

    fn length(&self, value: Value) -> Option<Param> {
        self.kernel.param_of(value).filter(|_| self.kernel.type_of(value).scalar == Scalar::U64)
    }
}

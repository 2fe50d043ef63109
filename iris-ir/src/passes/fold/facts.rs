//! What a kernel's [`Fact`]s tell the [`Simplifier`].

use super::simplifier::Simplifier;
use crate::ir::{BinaryOp, Fact, Op, Param, Query, Value};

impl Simplifier {
    /// The parameter in which the host passes `address` as translated to `rank`.
    pub(super) fn translated_by_host(&self, address: Value, rank: Value) -> Option<Value> {
        self.facts().find_map(|fact| match fact {
            Fact::Translated { result, address: from, rank: to } => {
                ((self.param(from), self.param(to)) == (address, rank)).then(|| self.param(result))
            }
            _ => None,
        })
    }

    /// Whether the host has found that the link to `rank` carries atomic updates.
    pub(super) fn has_atomics(&self, rank: Value) -> bool {
        self.facts().any(|fact| matches!(fact, Fact::HasAtomics(known) if self.param(known) == rank))
    }

    /// Whether the host has found that `a <= b`.
    pub(super) fn host_knows_at_most(&self, a: Value, b: Value) -> bool {
        self.facts()
            .any(|fact| matches!(fact, Fact::AtMost(x, y) if (self.param(x), self.param(y)) == (a, b)))
    }

    /// Whether the host has found that `a < b`.
    pub(super) fn host_knows_below(&self, a: Value, b: Value) -> bool {
        self.facts().any(|fact| match fact {
            Fact::Translated { rank, .. } => {
                self.param(rank) == a && self.definition(b) == Some(&Op::Reach(a))
            }
            Fact::GridAtMost { axis, count, divisor } => {
                let is_limit = match self.definition(b) {
                    Some(&Op::Binary(BinaryOp::Div, x, y)) => {
                        x == self.param(count) && self.is(y, divisor.into())
                    }
                    _ => b == self.param(count),
                };
                is_limit && self.definition(a) == Some(&Op::Query(Query::ProgramId(axis)))
            }
            _ => false,
        })
    }

    fn facts(&self) -> impl Iterator<Item = Fact> {
        self.builder.kernel.facts.iter().copied()
    }

    fn param(&self, Param(index): Param) -> Value {
        self.builder.kernel.params[index]
    }
}

//! Keeps the accesses of a fused group in order where they may overlap.
//!
//! A write and another access may run lane by lane if their footprints coincide or are disjoint. If that is not known
//! at compile time, a barrier separates them, and a run-time test decides whether the barrier can be skipped.

use crate::ir::BinaryOp::{Add, And, Max, Mul, Or, SaturatingSub};
use crate::ir::{Comparison, Effects, Op, Region, Scalar, Value};
use crate::passes::Origins;
use crate::passes::fold::Simplifier;
use crate::passes::footprint::Footprint;

/// The most pairs of accesses that one group tests. The number of pairs grows with the square of the accesses.
const MAX_TESTS: usize = 32;
/// The most accesses in one group. The limit keeps the pass linear.
const MAX_ACCESSES: usize = 64;

/// What it takes for an operation to join a group.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Admission {
    /// Nothing: it conflicts with no access of the group.
    Free,
    /// A run-time test. A barrier already separates it from the accesses that it conflicts with.
    Tested,
    /// A run-time test and a new barrier.
    AfterBarrier,
    Refused,
}

/// The accesses of one group, and the run-time test that lets the group skip its barriers.
#[derive(Default)]
pub(super) struct Guard {
    accesses: Vec<GroupAccess>,
    /// How many accesses come before the last barrier.
    fenced: usize,
    tested: Vec<[Footprint; 2]>,
    /// The conjunction of all tests. `None` if the group has no barrier.
    pub independent: Option<Value>,
}

#[derive(Clone, Copy)]
struct GroupAccess {
    /// `None` for an indexed access, which cannot be tested.
    footprint: Option<Footprint>,
    is_write: bool,
}

impl GroupAccess {
    fn of(op: &Op) -> Option<Self> {
        let Effects { reads, writes, .. } = op.effects();
        let footprint = match writes.or(reads)? {
            Region::Access(access) => Footprint::of(&access),
            Region::Polled | Region::Unknown | Region::Stage => None,
        };
        Some(Self { footprint, is_write: writes.is_some() })
    }

    /// Whether one of the two may write what a different lane of the other accesses.
    fn conflicts(self, other: Self, origins: &Origins) -> bool {
        let is_safe = |(a, b): (Footprint, Footprint)| a.coincides(b) || origins.are_disjoint(a.base, b.base);
        (self.is_write || other.is_write) && !self.footprint.zip(other.footprint).is_some_and(is_safe)
    }
}

impl Guard {
    pub fn is_empty(&self) -> bool {
        self.accesses.is_empty()
    }

    pub fn writes(&self) -> bool {
        self.accesses.iter().any(|access| access.is_write)
    }

    pub fn admission(&self, origins: &Origins, op: &Op) -> Admission {
        let Some(access) = GroupAccess::of(op) else { return Admission::Free };
        let conflicts: Vec<_> =
            self.accesses.iter().enumerate().filter(|(_, it)| it.conflicts(access, origins)).collect();
        let is_testable =
            conflicts.iter().all(|(_, earlier)| earlier.footprint.and(access.footprint).is_some());
        let is_full = self.accesses.len() == MAX_ACCESSES || self.tested.len() + conflicts.len() > MAX_TESTS;
        match conflicts.last() {
            _ if is_full || !is_testable => Admission::Refused,
            Some(&(index, _)) if index >= self.fenced => Admission::AfterBarrier,
            Some(_) => Admission::Tested,
            None => Admission::Free,
        }
    }

    /// Adds an operation that is not refused, and appends the tests that it needs to `out`.
    pub fn admit(&mut self, out: &mut Simplifier, origins: &Origins, op: &Op) -> Admission {
        let admission = self.admission(origins, op);
        let Some(access) = GroupAccess::of(op) else { return admission };
        let conflicts = self.accesses.iter().filter(|earlier| earlier.conflicts(access, origins));
        for (a, b) in conflicts.filter_map(|earlier| earlier.footprint.zip(access.footprint)) {
            if !self.tested.contains(&[a, b]) && !self.tested.contains(&[b, a]) {
                self.tested.push([a, b]);
                let safe = test_independent(out, a, b);
                self.independent =
                    Some(self.independent.map_or(safe, |so_far| out.binary(And, so_far, safe)));
            }
        }
        if admission == Admission::AfterBarrier {
            self.fenced = self.accesses.len();
        }
        self.accesses.push(access);
        admission
    }
}

/// Appends the test of whether `a` and `b` are disjoint or coincide.
fn test_independent(out: &mut Simplifier, a: Footprint, b: Footprint) -> Value {
    let ranges = [a, b].map(|footprint| (footprint.base, byte_count(out, footprint)));
    let disjoint = out.pure(Op::Disjoint(ranges), Scalar::Bool.into());
    if a.element_bytes != b.element_bytes {
        return disjoint;
    }
    let mut coincide = out.compare(Comparison::Eq, a.base, b.base);
    if let (Some(stride), Some(other_stride)) = (a.stride, b.stride) {
        let same_stride = out.compare(Comparison::Eq, stride, other_stride);
        let widest = out.binary(Max, a.live.cols, b.live.cols);
        let rows_apart = out.compare(Comparison::Le, widest, stride);
        let same_rows = out.binary(And, same_stride, rows_apart);
        coincide = out.binary(And, coincide, same_rows);
    }
    out.binary(Or, disjoint, coincide)
}

/// Appends the distance in bytes from the base to the end of the last lane that can be live.
fn byte_count(out: &mut Simplifier, Footprint { element_bytes, stride, live, .. }: Footprint) -> Value {
    let [one, size] = [1, element_bytes].map(|number| out.builder.constant(u64::from(number)));
    let mut count = live.cols;
    if let Some(stride) = stride {
        let last_row = out.binary(SaturatingSub, live.rows, one);
        let start = out.binary(Mul, last_row, stride);
        count = out.binary(Add, start, count);
    }
    out.binary(Mul, count, size)
}

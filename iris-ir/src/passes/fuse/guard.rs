//! Keeps a group's accesses in order where they may overlap.
//!
//! A write and any other access may run lane by lane if their lanes coincide or if they share no byte. Where that
//! is not known, a barrier parts them, and the test is made when the kernel runs.

use crate::ir::BinaryOp::{Add, And, Max, Mul, Or, SaturatingSub};
use crate::ir::{Access, Addressing, Comparison, Live, Op, Scalar, Value};
use crate::passes::fold::Values;
use crate::passes::footprint::{Footprint, Use, access_of};

/// The most pairs of accesses that one group tests. Pairs grow with the square of the accesses.
const MAX_TESTS: usize = 32;
/// The most accesses in one group, which keeps the pass linear.
const MAX_ACCESSES: usize = 64;

/// On what terms an operation can join a group.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Admission {
    Free,
    /// With a test, behind a barrier that is there already.
    Tested,
    /// With a test, behind a new barrier.
    AfterBarrier,
    Refused,
}

/// The accesses of one group, and the test that lets it ignore its barriers.
#[derive(Default)]
pub(super) struct Guard {
    accesses: Vec<(Access, Use)>,
    /// How many accesses come before the last barrier.
    fenced: usize,
    tested: Vec<[Span; 2]>,
    independent: Option<Value>,
}

/// An access by rows.
#[derive(Clone, Copy, PartialEq)]
struct Span {
    base: Value,
    element_bytes: u32,
    /// `None` for a tile of one row.
    stride: Option<Value>,
    live: Live,
}

impl Guard {
    pub(super) fn is_empty(&self) -> bool {
        self.accesses.is_empty()
    }

    pub(super) fn writes(&self) -> bool {
        self.accesses.iter().any(|(_, usage)| *usage == Use::Write)
    }

    /// `None` if the group has no barrier.
    pub(super) fn independent(&self) -> Option<Value> {
        self.independent
    }

    pub(super) fn admission(&self, op: &Op) -> Admission {
        let Some((access, usage)) = access_of(op) else { return Admission::Free };
        let rivals = self.rivals(access, usage);
        let is_testable = |&rival: &usize| Span::of(access).and(Span::of(&self.accesses[rival].0)).is_some();
        let is_full = self.accesses.len() == MAX_ACCESSES || self.tested.len() + rivals.len() > MAX_TESTS;
        if is_full || !rivals.iter().all(is_testable) {
            Admission::Refused
        } else if rivals.last().is_some_and(|&rival| rival >= self.fenced) {
            Admission::AfterBarrier
        } else if rivals.is_empty() {
            Admission::Free
        } else {
            Admission::Tested
        }
    }

    /// Takes in an operation that is not refused, and appends the tests that it needs to `values`.
    pub(super) fn admit(&mut self, values: &mut Values, op: &Op) -> Admission {
        let admission = self.admission(op);
        let Some((access, usage)) = access_of(op) else { return admission };
        for rival in self.rivals(access, usage) {
            if let (Some(earlier), Some(later)) = (Span::of(&self.accesses[rival].0), Span::of(access)) {
                self.test(values, earlier, later);
            }
        }
        if admission == Admission::AfterBarrier {
            self.fenced = self.accesses.len();
        }
        self.accesses.push((*access, usage));
        admission
    }

    /// The positions of the accesses that another lane of this one might disturb, or be disturbed by.
    fn rivals(&self, access: &Access, usage: Use) -> Vec<usize> {
        let footprint = Footprint::of(access);
        let is_rival = |&index: &usize| {
            let (earlier, earlier_usage) = &self.accesses[index];
            let coincides = footprint.is_some() && footprint == Footprint::of(earlier);
            [usage, *earlier_usage].contains(&Use::Write) && !coincides
        };
        (0..self.accesses.len()).filter(is_rival).collect()
    }

    fn test(&mut self, values: &mut Values, a: Span, b: Span) {
        if self.tested.contains(&[a, b]) || self.tested.contains(&[b, a]) {
            return;
        }
        self.tested.push([a, b]);
        let ranges = [a, b].map(|span| (span.base, span.byte_count(values)));
        let mut safe = values.pure(Op::Disjoint(ranges), Scalar::Bool.into());
        if a.element_bytes == b.element_bytes {
            let coincide = coincide(values, a, b);
            safe = values.binary(Or, safe, coincide);
        }
        self.independent = Some(self.independent.map_or(safe, |so_far| values.binary(And, so_far, safe)));
    }
}

impl Span {
    fn of(access: &Access) -> Option<Self> {
        let lanes = access.lanes?;
        let Addressing::Rows { stride } = lanes.addressing else { return None };
        let stride = (lanes.shape.rows > 1).then_some(stride);
        Some(Self { base: access.base, element_bytes: access.element.bytes(), stride, live: lanes.live })
    }

    /// The distance from the base to the end of the last lane that can be live.
    fn byte_count(self, values: &mut Values) -> Value {
        let [one, size] = [1, self.element_bytes].map(|number| values.builder.constant(u64::from(number)));
        let mut count = self.live.cols;
        if let Some(stride) = self.stride {
            let last_row = values.binary(SaturatingSub, self.live.rows, one);
            let start = values.binary(Mul, last_row, stride);
            count = values.binary(Add, start, count);
        }
        values.binary(Mul, count, size)
    }
}

/// Whether each lane of `a` meets no lane of `b` but its namesake. Their elements have one size.
fn coincide(values: &mut Values, a: Span, b: Span) -> Value {
    let same_base = values.compare(Comparison::Eq, a.base, b.base);
    let (Some(stride), Some(other_stride)) = (a.stride, b.stride) else { return same_base };
    let same_stride = values.compare(Comparison::Eq, stride, other_stride);
    let widest = values.binary(Max, a.live.cols, b.live.cols);
    let rows_apart = values.compare(Comparison::Le, widest, stride);
    let same_rows = values.binary(And, same_stride, rows_apart);
    values.binary(And, same_base, same_rows)
}

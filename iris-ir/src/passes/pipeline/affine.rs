//! Finds the scalars that change by the same amount in each round of a loop, and counts the rounds in which a condition
//! on them holds. What it computes from the loop's invariants is appended to a builder, in front of the loop.

use std::collections::{HashMap, HashSet};

use super::Definitions;
use super::round::{Round, Variable};
use crate::ir::BinaryOp::{Add, And, Div, Max, Min, Mul, Or, SaturatingAdd, SaturatingSub, Shl, Sub};
use crate::ir::{Comparison, Op, Scalar, UnaryOp, Value, WHOLE_FETCH_ALIGNMENT};
use crate::passes::fold::Simplifier;

/// How many definitions deep [`Induction::guess_distance`] looks.
const MAX_GUESS_DEPTH: u32 = 5;

/// A `u64` or an address that is `first + round * step`, wrapping. An address's step is in bytes.
#[derive(Clone, Copy)]
pub struct Affine {
    pub first: Value,
    pub step: Value,
}

impl Affine {
    /// The value in the round with this number.
    pub fn at(self, out: &mut Simplifier, round: Value) -> Value {
        let distance = out.binary(Mul, round, self.step);
        advanced(out, self.first, distance)
    }
}

/// A `u64` plus `distance`, or an address plus that many bytes.
pub fn advanced(out: &mut Simplifier, value: Value, distance: Value) -> Value {
    match out.type_of(value).scalar {
        Scalar::Ptr => {
            out.pure(Op::Offset { address: value, element: Scalar::U8, index: distance }, Scalar::Ptr.into())
        }
        _ => out.binary(Add, value, distance),
    }
}

/// What is known of one loop's scalars. Its results are valid only in the block that was open when it computed them.
pub struct Induction<'a> {
    pub definitions: &'a Definitions,
    variables: &'a [Variable],
    /// The values that the loop defines.
    inner: HashSet<Value>,
    known: HashMap<Value, Option<Affine>>,
}

impl<'a> Induction<'a> {
    pub fn new(round: &'a Round, definitions: &'a Definitions) -> Self {
        Self { definitions, variables: &round.variables, inner: round.defined(), known: HashMap::new() }
    }

    pub fn is_invariant(&self, value: Value) -> bool {
        !self.inner.contains(&value)
    }

    pub fn affine(&mut self, out: &mut Simplifier, value: Value) -> Option<Affine> {
        if ![Scalar::U64.into(), Scalar::Ptr.into()].contains(&out.type_of(value)) {
            return None;
        }
        if self.is_invariant(value) {
            return Some(Affine { first: value, step: out.builder.constant(0_u64) });
        }
        if let Some(&known) = self.known.get(&value) {
            return known;
        }
        let affine = match self.variables.iter().find(|variable| variable.param == value) {
            Some(&variable) => self.counter(out, variable),
            None => self.derived(out, value),
        };
        self.known.insert(value, affine);
        affine
    }

    fn counter(&self, out: &mut Simplifier, Variable { param, init, next }: Variable) -> Option<Affine> {
        let step = match *self.definitions.get(&next)? {
            Op::Binary(Add, a, b) if a == param && self.is_invariant(b) => b,
            Op::Binary(Add, a, b) if b == param && self.is_invariant(a) => a,
            Op::Binary(Sub, a, b) if a == param && self.is_invariant(b) => {
                out.pure(Op::Unary(UnaryOp::Neg, b), Scalar::U64.into())
            }
            Op::Offset { address, element, index } if address == param && self.is_invariant(index) => {
                in_bytes(out, index, element)
            }
            _ => return None,
        };
        Some(Affine { first: init, step })
    }

    fn derived(&mut self, out: &mut Simplifier, value: Value) -> Option<Affine> {
        match *self.definitions.get(&value)? {
            Op::Binary(op @ (Add | Sub | Mul | Shl), a, b) => {
                let (a, b) = (self.affine(out, a)?, self.affine(out, b)?);
                let step = match op {
                    Add | Sub => out.binary(op, a.step, b.step),
                    _ if out.is(b.step, 0) => out.binary(op, a.step, b.first),
                    Mul if out.is(a.step, 0) => out.binary(op, a.first, b.step),
                    _ => return None,
                };
                Some(Affine { first: out.binary(op, a.first, b.first), step })
            }
            Op::Offset { address, element, index } => {
                let (address, index) = (self.affine(out, address)?, self.affine(out, index)?);
                let [start, step] = [index.first, index.step].map(|index| in_bytes(out, index, element));
                Some(Affine {
                    first: advanced(out, address.first, start),
                    step: out.binary(Add, address.step, step),
                })
            }
            _ => None,
        }
    }

    /// A number of rounds, from the first on, in which the scalar `condition` is certain to equal `outcome`.
    pub fn rounds_while(&mut self, out: &mut Simplifier, condition: Value, outcome: bool) -> Option<Value> {
        use Comparison::*;
        if self.is_invariant(condition) {
            let holds = if outcome {
                condition
            } else {
                out.pure(Op::Unary(UnaryOp::Not, condition), Scalar::Bool.into())
            };
            let all = out.builder.constant(u64::MAX);
            return Some(or_zero(out, holds, all));
        }
        match *self.definitions.get(&condition)? {
            Op::Unary(UnaryOp::Not, opposite) => self.rounds_while(out, opposite, !outcome),
            Op::Binary(op, a, b) if op == if outcome { And } else { Or } => {
                let (a, b) = (self.rounds_while(out, a, outcome)?, self.rounds_while(out, b, outcome)?);
                Some(out.binary(Min, a, b))
            }
            Op::Compare(comparison, a, b) if out.type_of(a).scalar == Scalar::U64 => {
                let (a, b) = (self.affine(out, a)?, self.affine(out, b)?);
                match (comparison, outcome) {
                    (Lt, true) | (Ge, false) => self.rounds_apart(out, a, b, 1),
                    (Le, true) | (Gt, false) => self.rounds_apart(out, a, b, 0),
                    (Gt, true) | (Le, false) => self.rounds_apart(out, b, a, 1),
                    (Ge, true) | (Lt, false) => self.rounds_apart(out, b, a, 0),
                    (Ne, true) | (Eq, false) => {
                        self.rounds_apart(out, a, b, 1).or_else(|| self.rounds_apart(out, b, a, 1))
                    }
                    (Eq, true) | (Ne, false) => None,
                }
            }
            _ => None,
        }
    }

    /// A number of rounds, from the first on, in which the `u64` scalar `count` is certain to be `size` or more.
    pub fn rounds_at_least(&mut self, out: &mut Simplifier, count: Value, size: u32) -> Option<Value> {
        let (high, low) = match self.definitions.get(&count).filter(|_| !self.is_invariant(count)) {
            Some(&Op::Binary(Min, a, b)) => {
                let (a, b) = (self.rounds_at_least(out, a, size)?, self.rounds_at_least(out, b, size)?);
                return Some(out.binary(Min, a, b));
            }
            Some(&Op::Binary(SaturatingSub, high, low)) => (high, low),
            _ => (count, out.builder.constant(0_u64)),
        };
        let (high, low) = (self.affine(out, high)?, self.affine(out, low)?);
        self.rounds_apart(out, low, high, size)
    }

    /// A number of rounds, from the first on, in which `high` is at least `gap` above `low`. One of the two must stand still,
    /// and the other must not be known to move away from it.
    fn rounds_apart(&self, out: &mut Simplifier, low: Affine, high: Affine, gap: u32) -> Option<Value> {
        let speed = out.binary(Sub, low.step, high.step);
        let moves_away = out.constant_of(speed).is_some_and(|speed| speed.signed() < 0);
        if moves_away || !(out.is(low.step, 0) || out.is(high.step, 0)) {
            return None;
        }
        let least = u64::from(gap);
        let [gap, one, all] = [gap.into(), 1, u64::MAX].map(|number| out.builder.constant(number));
        let distance = out.binary(SaturatingSub, high.first, low.first);
        let holds = if out.is(gap, 0) {
            out.compare(Comparison::Le, low.first, high.first)
        } else {
            out.compare(Comparison::Ge, distance, gap)
        };
        if out.is(speed, 0) {
            return Some(or_zero(out, holds, all));
        }
        let (margin, speed) = (out.binary(Sub, distance, gap), out.binary(Max, speed, one));
        let last = out.binary(Div, margin, speed);
        let rounds = out.binary(SaturatingAdd, last, one);
        let rounds = or_zero(out, holds, rounds);
        // Fewer rounds are always certain too, so a guess may limit them. A short loop then gets no steady state.
        let guess =
            self.guess_distance(out, low.first, high.first, MAX_GUESS_DEPTH).zip(out.constant_of(speed));
        let most = guess.map_or(u64::MAX, |(distance, speed)| {
            distance.saturating_add(1).saturating_sub(least).div_ceil(speed.bits as u64)
        });
        let most = out.builder.constant(most);
        Some(out.binary(Min, rounds, most))
    }

    /// The most by which `high` exceeds `low` if no arithmetic wraps, as in a loop from `row` to `min(len, row + 128)`.
    fn guess_distance(&self, out: &Simplifier, low: Value, high: Value, depth: u32) -> Option<u64> {
        if low == high {
            return Some(0);
        }
        let depth = depth.checked_sub(1)?;
        let (guess, number) = (
            |low, high| self.guess_distance(out, low, high, depth),
            |it| out.constant_of(it).map(|it| it.bits as u64),
        );
        match *out.definition(high).or(self.definitions.get(&high))? {
            Op::Binary(Min, a, b) => guess(low, a).into_iter().chain(guess(low, b)).min(),
            Op::Binary(Add, a, b) => guess(low, a)?.checked_add(number(b)?),
            Op::Binary(Sub, a, b) if let Some(less) = number(b) => guess(low, a)?.checked_sub(less),
            Op::Binary(Sub, a, b) => guess(b, a)?.checked_sub(number(low)?),
            _ => None,
        }
    }
}

/// `count` if `condition` holds, and otherwise zero.
pub fn or_zero(out: &mut Simplifier, condition: Value, count: Value) -> Value {
    let otherwise = out.builder.constant(0_u64);
    out.pure(Op::Select { condition, then: count, otherwise }, Scalar::U64.into())
}

/// The size of `count` elements.
pub fn in_bytes(out: &mut Simplifier, count: Value, element: Scalar) -> Value {
    let size = out.builder.constant(u64::from(element.bytes()));
    out.binary(Mul, count, size)
}

/// Whether all of `numbers` are multiples of [`WHOLE_FETCH_ALIGNMENT`].
pub fn are_aligned(out: &mut Simplifier, numbers: &[Value]) -> Value {
    let [zero, low_bits] = [0, WHOLE_FETCH_ALIGNMENT - 1].map(|it| out.builder.constant(u64::from(it)));
    let all = numbers.iter().fold(zero, |all, &number| out.binary(Or, all, number));
    let rest = out.binary(And, all, low_bits);
    out.compare(Comparison::Eq, rest, zero)
}

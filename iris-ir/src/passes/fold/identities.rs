//! The rules that replace a pure operation with something simpler. They expect a constant operand of a commutative
//! operation on the right.

use super::evaluate;
use super::simplifier::Simplifier;
use crate::ir::{Axis, BinaryOp, Comparison, Constant, Op, Permutation, Query, Scalar, Type, UnaryOp, Value};
use crate::ir::{Dot, Factor, Reduction, Source};

/// How many definitions deep [`Simplifier::at_most`] looks.
const MAX_BOUND_DEPTH: u32 = 4;
/// The longest chain of offsets that a translation moves ahead of.
const MAX_OFFSETS: usize = 8;

impl Simplifier {
    pub(super) fn simplify(&mut self, op: &Op, ty: Type) -> Option<Value> {
        if let Some(constant) = self.evaluate(op, ty) {
            return Some(self.builder.constant(constant));
        }
        match *op {
            Op::Unary(op @ (UnaryOp::Neg | UnaryOp::Not), a)
                if let Op::Unary(inner, original) = *self.definition(a)? =>
            {
                (inner == op).then_some(original)
            }
            Op::Binary(op, a, b) if ty.scalar.is_float() => self.float_identity(op, a, b),
            Op::Binary(op, a, b) => self.integer_identity(op, a, b),
            Op::Compare(comparison, a, b) => {
                self.outcome(comparison, a, b).map(|holds| self.builder.constant(holds))
            }
            Op::Cast(a) | Op::Bitcast(a) if self.type_of(a).scalar == ty.scalar => Some(a),
            Op::Cast(a) if let Op::Cast(original) = *self.definition(a)? => (self.type_of(original) == ty
                && round_trips(self.type_of(a).scalar, ty.scalar))
            .then_some(original),
            Op::Bitcast(a) if let Op::Bitcast(original) = *self.definition(a)? => {
                Some(self.pure(Op::Bitcast(original), ty))
            }
            Op::Select { condition, then, otherwise } if self.is(condition, 1) || then == otherwise => {
                Some(then)
            }
            Op::Select { condition, otherwise, .. } if self.is(condition, 0) => Some(otherwise),
            Op::Select { condition, then, otherwise }
                if ty.scalar == Scalar::Bool && self.is(otherwise, 0) =>
            {
                Some(self.pure(Op::Binary(BinaryOp::And, condition, then), ty))
            }
            Op::Select { condition, then, otherwise } if ty.scalar == Scalar::Bool && self.is(then, 1) => {
                Some(self.pure(Op::Binary(BinaryOp::Or, condition, otherwise), ty))
            }
            Op::Offset { address, index, .. } => self.is(index, 0).then_some(address),
            Op::Reach(rank) if self.is_own_rank(rank) => Some(self.pure(Op::Query(Query::WorldSize), ty)),
            Op::LacksAtomics(rank) if self.is_own_rank(rank) || self.has_atomics(rank) => {
                Some(self.builder.constant(false))
            }
            Op::Translate { address, rank } if self.is_own_rank(rank) => Some(address),
            Op::Translate { address, rank } => {
                self.translated_by_host(address, rank).or_else(|| self.translation_identity(address, rank))
            }
            Op::Permute { tile, from, by: Permutation { offset, row_step, col_step } } => {
                let stays = offset == 0
                    && (from.rows == 1 || row_step == from.cols)
                    && (from.cols == 1 || col_step == 1);
                (!self.is_tile(tile) || ty.shape == Some(from) && stays).then_some(tile)
            }
            Op::Reduce { reduction: Reduction::Min | Reduction::Max, along, tile, shape, live } => {
                // The extreme of a scalar is that scalar, provided that every reduced row or column has a live lane.
                let one = self.builder.constant(1_u64);
                let is_enough = |count, size: u32, axis| {
                    if along == Some(axis) { self.is(count, size.into()) } else { self.at_most(one, count) }
                };
                let has_lanes = is_enough(live.rows, shape.rows, Axis::Cols)
                    && is_enough(live.cols, shape.cols, Axis::Rows);
                (!self.is_tile(tile) && self.is(live.mask, 1) && has_lanes).then_some(tile)
            }
            Op::Dot(dot) => {
                let simpler = Dot { a: self.unfilled(dot.a), b: self.unfilled(dot.b), ..dot };
                (simpler != dot).then(|| self.pure(Op::Dot(simpler), ty))
            }
            _ => None,
        }
    }

    fn is_own_rank(&self, rank: Value) -> bool {
        self.definition(rank) == Some(&Op::Query(Query::Rank))
    }

    /// Undoes the filling of a factor's dead lanes with zeros, since a product counts them as zeros anyway.
    fn unfilled(&self, factor: Factor) -> Factor {
        let Factor { source, shape, rows, cols, is_transposed } = factor;
        if let Source::Tile(filled) = source
            && !is_transposed
            && shape == shape.laid_out()
            && self.is(rows, shape.rows.into())
            && self.is(cols, shape.cols.into())
            && let Some(&Op::Select { condition, then, otherwise }) = self.definition(filled)
            && let Some(&Op::Within { rows, cols }) = self.definition(condition)
            && self.is(otherwise, 0)
            && self.at_most(rows, factor.rows)
            && self.at_most(cols, factor.cols)
        {
            return Factor { source: Source::Tile(then), rows, cols, ..factor };
        }
        factor
    }

    fn evaluate(&self, op: &Op, ty: Type) -> Option<Constant> {
        let known = |value| self.constant_of(value);
        match *op {
            Op::Unary(op, a) => evaluate::unary(op, known(a)?),
            Op::Binary(op, a, b) => evaluate::binary(op, known(a)?, known(b)?),
            Op::Compare(comparison, a, b) => Some(evaluate::compare(comparison, known(a)?, known(b)?).into()),
            Op::Fma(a, b, c) => evaluate::fma(known(a)?, known(b)?, known(c)?),
            Op::Cast(a) => Some(evaluate::cast(known(a)?, ty.scalar)),
            Op::Bitcast(a) => Some(Constant::new(ty.scalar, known(a)?.bits)),
            Op::Iota(axis) => {
                let count = if axis == Axis::Rows { ty.shape?.rows } else { ty.shape?.cols };
                (count == 1).then_some(Constant::new(ty.scalar, 0))
            }
            Op::Within { rows, cols } if self.is(rows, 0) || self.is(cols, 0) => Some(false.into()),
            Op::Within { rows, cols } => {
                let shape = ty.shape?;
                (known(rows)?.bits >= shape.rows.into() && known(cols)?.bits >= shape.cols.into())
                    .then_some(true.into())
            }
            _ => None,
        }
    }

    /// Applies only the identities that also hold for NaN, the infinities and both zeros.
    fn float_identity(&self, op: BinaryOp, a: Value, b: Value) -> Option<Value> {
        let neutral = match op {
            BinaryOp::Min | BinaryOp::Max | BinaryOp::Minimum | BinaryOp::Maximum => {
                return (a == b).then_some(a);
            }
            BinaryOp::Add => -0.0,
            BinaryOp::Sub => 0.0,
            BinaryOp::Mul | BinaryOp::Div => 1.0,
            _ => return None,
        };
        let b = self.constant_of(b)?;
        (b == Constant::rounded(b.scalar, neutral)).then_some(a)
    }

    fn integer_identity(&mut self, op: BinaryOp, a: Value, b: Value) -> Option<Value> {
        use BinaryOp::*;
        let scalar = self.type_of(a).scalar;
        let ones = if scalar == Scalar::Bool { 1 } else { Constant::new(scalar, u128::MAX).bits };
        let has_b = |op| matches!(self.definition(a), Some(&Op::Binary(inner, x, y)) if inner == op && (x == b || y == b));
        let has_a = |op| matches!(self.definition(b), Some(&Op::Binary(inner, x, y)) if inner == op && (x == a || y == a));
        let negates = |x, y| self.definition(x) == Some(&Op::Unary(UnaryOp::Not, y));
        Some(match op {
            Add | Sub | Or | Xor | Shl | Shr | SaturatingAdd | SaturatingSub if self.is(b, 0) => a,
            Mul | Div if self.is(b, 1) => a,
            Mul | And if self.is(b, 0) => b,
            And if self.is(b, ones) => a,
            Or if self.is(b, ones) => b,
            Or if negates(a, b) || negates(b, a) => self.builder.constant(Constant::new(scalar, ones)),
            And | Or | Min | Max if a == b || has_b(op) => a,
            And | Or | Min | Max if has_a(op) => b,
            Min if self.at_most(a, b) => a,
            Min if self.at_most(b, a) => b,
            Max if self.at_most(a, b) => b,
            Max if self.at_most(b, a) => a,
            Sub | Xor | SaturatingSub if a == b => self.builder.constant(Constant::new(scalar, 0)),
            Rem if self.is(b, 1) => self.builder.constant(Constant::new(scalar, 0)),
            _ => return None,
        })
    }

    /// Moves a translation in front of the offsets of its address, so that all slices of a view share one translation.
    fn translation_identity(&mut self, address: Value, rank: Value) -> Option<Value> {
        let mut offsets = Vec::new();
        let mut base = address;
        while let Some(&Op::Offset { address, element, index }) = self.definition(base) {
            if offsets.len() == MAX_OFFSETS {
                return None;
            }
            offsets.push((element, index));
            base = address;
        }
        if offsets.is_empty() {
            return None;
        }
        let translated = self.pure(Op::Translate { address: base, rank }, Scalar::Ptr.into());
        let offset =
            |address, (element, index)| self.pure(Op::Offset { address, element, index }, Scalar::Ptr.into());
        Some(offsets.into_iter().rev().fold(translated, offset))
    }

    /// The outcome of a comparison, if it is the same in every run and every lane.
    fn outcome(&self, comparison: Comparison, a: Value, b: Value) -> Option<bool> {
        use Comparison::*;
        match comparison {
            _ if self.type_of(a).scalar.is_float() => None,
            _ if a == b => Some(comparison.holds(0, 0)),
            _ if self.below(a, b) || self.host_knows_below(a, b) => Some(comparison.holds(0, 1)),
            _ if self.below(b, a) => Some(comparison.holds(1, 0)),
            Le | Gt if self.at_most(a, b) => Some(comparison == Le),
            Ge | Lt if self.at_most(b, a) => Some(comparison == Ge),
            _ => None,
        }
    }

    /// Whether `a < b` is certain because `b` is the number of ranks or programs. This removes the range check of a
    /// rank such as `(rank + 1) % world_size`.
    fn below(&self, a: Value, b: Value) -> bool {
        let index = match self.definition(b) {
            Some(Op::Query(Query::WorldSize)) => Query::Rank,
            Some(&Op::Query(Query::ProgramCount(axis))) => Query::ProgramId(axis),
            _ => return false,
        };
        match self.definition(a) {
            Some(Op::Query(query)) => *query == index,
            Some(&Op::Binary(BinaryOp::Rem, _, divisor)) => divisor == b,
            _ => self.is(a, 0),
        }
    }

    /// Whether `a <= b` is certain, for integers. It mainly serves counts of live lanes, which are chains of `Min`.
    fn at_most(&self, a: Value, b: Value) -> bool {
        self.at_most_within(a, b, MAX_BOUND_DEPTH)
    }

    fn at_most_within(&self, a: Value, b: Value, depth: u32) -> bool {
        let scalar = self.type_of(a).scalar;
        if !scalar.is_integer() {
            return false;
        }
        let [least, greatest] = Constant::extremes(scalar);
        let (highest_a, lowest_b) =
            (self.constant_of(a).unwrap_or(greatest), self.constant_of(b).unwrap_or(least));
        if a == b || evaluate::compare(Comparison::Le, highest_a, lowest_b) || self.host_knows_at_most(a, b) {
            return true;
        }
        let Some(depth) = depth.checked_sub(1) else { return false };
        let at_most = |a, b| self.at_most_within(a, b, depth);
        match (self.definition(a), self.definition(b)) {
            (Some(&Op::Binary(BinaryOp::Min, x, y)), _) if at_most(x, b) || at_most(y, b) => true,
            (Some(&Op::Select { then, otherwise, .. }), _) if at_most(then, b) && at_most(otherwise, b) => {
                true
            }
            (Some(&Op::Binary(BinaryOp::SaturatingSub, x, _)), _) if !scalar.is_signed() && at_most(x, b) => {
                true
            }
            (
                Some(&Op::Binary(BinaryOp::SaturatingSub, x, start)),
                Some(&Op::Binary(BinaryOp::SaturatingSub, y, same)),
            ) => start == same && at_most(x, y),
            (_, Some(&Op::Binary(BinaryOp::Min, x, y))) => at_most(a, x) && at_most(a, y),
            (_, Some(&Op::Binary(BinaryOp::Max, x, y))) => at_most(a, x) || at_most(a, y),
            _ => false,
        }
    }
}

/// Whether every `narrow` comes back unchanged from a cast to `wide`.
fn round_trips(wide: Scalar, narrow: Scalar) -> bool {
    let is_same_kind = wide.is_integer() && (narrow.is_integer() || narrow == Scalar::Bool);
    is_same_kind && wide.bytes() >= narrow.bytes()
        || wide.is_float() && narrow.is_float() && wide.bytes() > narrow.bytes()
}

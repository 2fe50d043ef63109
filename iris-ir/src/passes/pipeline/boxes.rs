//! Recognizes the loops that can take the producer form, where each load is a box of a matrix that does not change.

use super::affine::{Affine, Induction, advanced, are_aligned, in_bytes};
use super::producer::{FetchedLoad, Producer};
use super::round::{Round, Step, has_effect};
use crate::ir::BinaryOp::{Add, And, Max, Min, Mul, SaturatingSub};
use crate::ir::{Block, Class, Comparison, Inst, Matrix, Op, Scalar, UnaryOp, Value};
use crate::passes::fold::Simplifier;

/// The most rows or columns of a matrix that boxes are fetched from. A box further out is moved to this position, which
/// is aligned and still outside the matrix.
const MAX_EXTENT: u64 = 1 << 30;

/// The parts of a producer that runs on its own.
pub struct Boxes {
    /// Describes the matrices.
    pub setup: Block,
    /// Whether `by_boxes` may run. `setup` defines it.
    pub is_described: Value,
    /// A round that fills a stage with `FetchBox`es.
    pub by_boxes: Round,
    /// A round that fills a stage with `Fetch`es.
    pub by_fetches: Round,
}

/// Where a tile is along one axis of its matrix.
struct Position {
    /// The matrix's size.
    extent: Value,
    index: Value,
    affine: Affine,
}

impl Boxes {
    pub fn new(out: &mut Simplifier, mut induction: Induction, producer: &Producer) -> Option<Self> {
        let (round, fetches, end) = without_effects(out, &producer.round)?;
        let (mut is_described, mut boxes) = (out.builder.constant(true), Block::new());
        out.builder.open_block();
        let is_eligible = producer.loads.iter().try_for_each(|load| {
            let (is_box, fetch) = describe(out, &mut induction, load)?;
            is_described = out.binary(And, is_described, is_box);
            boxes.extend(fetch);
            Some(())
        });
        let setup = out.builder.close_block();
        is_eligible?;
        let [by_boxes, by_fetches] = [boxes, fetches].map(|fetches| {
            let stage = out.builder.block(|builder| {
                builder.effect(Op::Reserve);
                builder.kernel.body.extend(fetches);
                builder.effect(Op::Commit);
            });
            let mut round = round.clone();
            round.steps.splice(end..end, stage.into_iter().map(Step::Run));
            round
        });
        Some(Self { setup, is_described, by_boxes, by_fetches })
    }
}

/// The round as scalar arithmetic and exits, its fetches, and the place of the last fetch among the other steps. A check
/// becomes an exit, because the consumer makes the check. Returns `None` if the round does anything else, or if it may
/// leave the loop between two fetches.
fn without_effects(out: &Simplifier, round: &Round) -> Option<(Round, Block, usize)> {
    let (mut steps, mut fetches, mut end, mut may_have_left) = (Vec::new(), Block::new(), 0, false);
    let is_scalar = |inst: &Inst| {
        inst.op.effects().class != Class::CrossLane && !inst.results.iter().any(|&result| out.is_tile(result))
    };
    for step in &round.steps {
        let Some(inst) = step.inst() else {
            may_have_left = !fetches.is_empty();
            steps.push(step.clone());
            continue;
        };
        match inst.op {
            Op::Fetch { .. } if !may_have_left => {
                fetches.push(inst.clone());
                end = steps.len();
            }
            Op::Check { failed, .. } => steps.push(Step::Exit { condition: failed, when: true, number: 0 }),
            Op::Report { lanes: None, .. } => {}
            _ if !has_effect(inst) && inst.with_nested().all(is_scalar) => steps.push(step.clone()),
            _ => return None,
        }
    }
    let has_tile = round.variables.iter().any(|variable| out.is_tile(variable.param));
    (!has_tile).then(|| (Round { variables: round.variables.clone(), steps }, fetches, end))
}

/// Appends the `Describe` for `load`. Returns whether boxes of that matrix are the load's tiles, and the instructions
/// that fetch one.
///
/// The matrix is read off the load's counts of live lanes, and the program tests that the addresses agree.
fn describe(out: &mut Simplifier, induction: &mut Induction, load: &FetchedLoad) -> Option<(Value, Block)> {
    let &FetchedLoad { slot, base, stride, live, .. } = load;
    if !out.is(live.mask, 1) || !induction.is_invariant(stride) {
        return None;
    }
    let base = induction.affine(out, base)?;
    let row = position(out, induction, live.rows, slot.shape.rows)?;
    let col = position(out, induction, live.cols, slot.shape.cols)?;
    if [row.affine.step, col.affine.step].iter().all(|&step| out.is(step, 0)) && !out.is(base.step, 0) {
        return None;
    }
    let [(start, left), (step, col_step)] =
        [(row.affine.first, col.affine.first), (row.affine.step, col.affine.step)].map(|(row, col)| {
            let above = out.binary(Mul, row, stride);
            let elements = out.binary(Add, above, col);
            (in_bytes(out, elements, slot.element), in_bytes(out, col, slot.element))
        });
    let back = out.pure(Op::Unary(UnaryOp::Neg, start), Scalar::U64.into());
    let origin = advanced(out, base.first, back);
    let matrix = Matrix { base: origin, stride, rows: row.extent, cols: col.extent };
    let (limit, longest) = (out.builder.constant(MAX_EXTENT), out.binary(Max, row.extent, col.extent));
    let tests = [
        out.compare(Comparison::Le, longest, limit),
        out.compare(Comparison::Le, origin, base.first),
        out.compare(Comparison::Eq, step, base.step),
        are_aligned(out, &[left, col_step]),
    ];
    let is_described = out.builder.value(Op::Describe { slot, matrix }, Scalar::Bool);
    let is_box = tests.into_iter().fold(is_described, |all, test| out.binary(And, all, test));
    let fetch = out.builder.block(|builder| {
        let [row, col] = [row, col].map(|Position { index, .. }| {
            let index = builder.binary(Min, index, limit);
            builder.cast(index, Scalar::U32)
        });
        builder.effect(Op::FetchBox { slot, row, col });
    });
    Some((is_box, fetch))
}

/// Reads `count` as `min(extent - index, size)`, where the subtraction saturates. Any invariant is that with index zero.
fn position(out: &mut Simplifier, induction: &mut Induction, count: Value, size: u32) -> Option<Position> {
    let (extent, index) = if let Some(&Op::Binary(Min, rest, limit)) = induction.definitions.get(&count)
        && let Some(&Op::Binary(SaturatingSub, extent, index)) = induction.definitions.get(&rest)
        && out.is(limit, size.into())
    {
        (extent, index)
    } else {
        (count, out.builder.constant(0_u64))
    };
    let affine = induction.affine(out, index)?;
    induction.is_invariant(extent).then_some(Position { extent, index, affine })
}

//! Lowers a fused group to sweeps over its live lanes.
//!
//! A group is one sweep if its accesses are independent. Otherwise each segment between two of its barriers is a sweep.

use std::collections::HashMap;

use super::access::{Mask, VectorAccess, copy, nontemporal_alignment};
use super::demand::Extent;
use super::plan::{Bounds, Planner, SweepPlan};
use super::reduce::Accumulator;
use super::scratch::Scratch;
use super::slots::crossing_barriers;
use super::sweep::{Chunk, Columns, each_row};
use crate::ir::{Access, Addressing, Axis, Fault, Inst, Live, Op, Scalar, Shape, UnaryOp, Value};
use crate::lower::program::stride_of;
use crate::lower::reducer::Reducer;
use crate::lower::{Emitter, Program, Val, reject};

/// Each `Report` keeps three words until its sweep ends: whether a lane failed, and that lane's two details.
const REPORT_WORDS: usize = 3;

pub fn lower(planner: &Planner<'_, '_>, shape: Shape, independent: Value, body: &[Inst], results: &[Value]) {
    let (scratch, cx, is_barrier) =
        (planner.scratch, planner.scratch.cx, |inst: &Inst| inst.op == Op::Barrier);
    let known = cx.kernel.constant_of(independent).map(|constant| constant.bits != 0);
    let mut reduced = Vec::new();
    let mut emit = |as_one_sweep: bool| -> Vec<_> {
        let plans = if as_one_sweep {
            vec![planner.plan(shape, body, results, true)]
        } else {
            // If only a test at run time can lead here, this is the rare case of accesses that overlap.
            let kept = Vec::from_iter(crossing_barriers(body).into_iter().chain(results.iter().copied()));
            body.split(is_barrier)
                .map(|segment| planner.plan(shape, segment, &kept, known.is_some()))
                .collect()
        };
        // Both cases compute the same reductions, in the order of the body.
        reduced = plans.iter().flat_map(|plan| &plan.reductions).map(|(it, _)| it.result).collect();
        plans.iter().flat_map(|plan| Segment::lower(scratch, plan)).collect()
    };
    let totals = match if body.iter().any(is_barrier) { known } else { Some(true) } {
        Some(as_one_sweep) => emit(as_one_sweep),
        None => cx.e.choose(cx.e.likely(cx.scalar(independent)), emit),
    };
    reduced.into_iter().zip(totals).for_each(|(result, total)| cx.define(result, total));
}

/// The instructions that run in one sweep.
struct Segment<'a, 'c> {
    e: &'a Emitter<'c>,
    cx: &'a Program<'a, 'c>,
    scratch: &'a Scratch<'a, 'c>,
    plan: &'a SweepPlan<'a, 'c>,
    /// The address of [`REPORT_WORDS`] for each `Report`.
    reports: Val<'c>,
    accumulators: Vec<Accumulator<'a, 'c>>,
}

/// The value of each tile in one vector of the sweep.
struct Registers<'c> {
    chunk: Chunk<'c>,
    values: HashMap<Value, Val<'c>>,
}

impl<'a, 'c> Segment<'a, 'c> {
    /// Builds the sweep, and returns the results of its fused reductions.
    fn lower(scratch: &'a Scratch<'a, 'c>, plan: &'a SweepPlan<'a, 'c>) -> Vec<Val<'c>> {
        let (cx, e) = (scratch.cx, scratch.cx.e);
        let fault_of = |inst: &&Inst| match inst.op {
            Op::Report { fault, .. } => Some((inst.location, fault)),
            _ => None,
        };
        let faults: Vec<_> = plan.body.iter().filter_map(fault_of).collect();
        let reports = scratch.temporary(Scalar::U64, (faults.len() * REPORT_WORDS) as u32);
        let reducers = plan.reductions.iter().map(|(it, _)| Reducer::new(cx, it.reduction, it.tile));
        let accumulators = reducers.map(|reducer| Accumulator::new(reducer, plan.sweep)).collect();
        let segment = Self { e, cx, scratch, plan, reports, accumulators };

        for number in 0..faults.len() {
            e.store(segment.report_word(number, 0), e.u64(0), 8);
        }
        segment.run();
        // Faults are recorded after the loops. So the loops hold no call, and the earliest instruction's fault wins.
        for (number, (location, fault)) in faults.into_iter().enumerate() {
            cx.locate(location);
            let word = |index| e.load_scalar(Scalar::U64, segment.report_word(number, index));
            e.if_then(e.unlikely(e.ne(word(0), 0)), || cx.record_fault(fault.site, [word(1), word(2)]));
        }
        segment.accumulators.iter().map(Accumulator::total).collect()
    }

    fn run(&self) {
        let (e, plan) = (self.e, self.plan);
        let height = greatest(e, plan.needed.iter().map(|&[rows, _]| rows));
        if let Some([from, to]) = plan.as_memmove(self.cx) {
            return each_row(e, plan.sweep.shape, height, |row| {
                let bytes = e.mul(self.columns(row, height).full, to.element.bytes());
                copy(e, self.row_address(to, row), self.row_address(from, row), bytes);
            });
        }
        plan.sweep.run(e, height, |row| self.columns(row, height), |chunks| self.visit(chunks));
    }

    fn columns(&self, row: Val<'c>, height: Val<'c>) -> Columns<'c> {
        let Self { e, cx, plan, .. } = *self;
        // The loop over rows has already tested `row` against `height`.
        let in_row = |[rows, cols]: Bounds<'c>| {
            if rows == height { cols } else { e.select(e.ult(row, rows), cols, 0) }
        };
        let end = greatest(e, plan.needed.iter().copied().map(in_row));
        let accessed = plan.extents.iter().map(|extent| [cx.scalar(extent.rows), cx.scalar(extent.cols)]);
        let live = accessed.chain(plan.reductions.iter().map(|&(_, bounds)| bounds)).map(in_row);
        let head = plan.aligned.map(|access| {
            let alignment = nontemporal_alignment(e, access.element, plan.sweep.width);
            let gap = e.and(e.neg(e.address(self.row_address(access, row))), alignment - 1);
            e.lshr(gap, access.element.bytes().ilog2())
        });
        Columns { head, full: live.fold(end, |a, b| if a == b { a } else { e.umin(a, b) }), end }
    }

    /// Builds one iteration of the sweep. It writes slots last, because a result may have the slot of an operand.
    fn visit(&self, chunks: &[Chunk<'c>]) {
        let Self { e, cx, plan, .. } = *self;
        let mut vectors =
            Vec::from_iter(chunks.iter().map(|&chunk| Registers { chunk, values: HashMap::new() }));
        plan.prefetches.iter().for_each(|prefetch| prefetch.fetch(e, chunks, plan.sweep));
        let mut reports = 0;
        for inst in &plan.body {
            cx.locate(inst.location);
            vectors.iter_mut().for_each(|registers| self.instruction(inst, reports, registers));
            reports += usize::from(matches!(inst.op, Op::Report { .. }));
        }
        for (part, Registers { chunk, values }) in vectors.iter().enumerate() {
            for (&(reduction, [rows, cols]), accumulator) in plan.reductions.iter().zip(&self.accumulators) {
                let inside = chunk.limit.map_or(e.bool(true), |end| chunk.within(e, rows, e.umin(cols, end)));
                accumulator.add(part, inside, values[&reduction.tile]);
            }
            for &tile in &plan.outputs {
                chunk.write(e, self.scratch.slot(tile), cx.element_of(tile), values[&tile]);
            }
        }
    }

    /// Lowers `inst` for one vector. `reports` counts the `Report`s before it.
    fn instruction(&self, inst: &Inst, reports: usize, registers: &mut Registers<'c>) {
        let (cx, e, chunk) = (self.cx, self.e, registers.chunk);
        let result_bits = || 8 * cx.element_of(inst.results[0]).bytes();
        let result = match inst.op {
            Op::Load { access, cache } => self.access(access, registers).load(e, cache),
            Op::Store { access, value, cache } => {
                let (value, is_aligned) = (self.operand(value, registers), self.plan.aligned == Some(access));
                return self.access(access, registers).store(e, value, cache, is_aligned);
            }
            Op::Report { failed, lanes: Some((_, live)), fault } => {
                return self.report(reports, failed, live, fault, registers);
            }
            Op::Iota(Axis::Rows) => e.resize(chunk.row, result_bits()),
            Op::Iota(Axis::Cols) => {
                e.add(e.const_vector(result_bits(), 0..chunk.width), e.resize(chunk.col, result_bits()))
            }
            Op::Within { rows, cols } => {
                let is_inside = chunk.limit.is_none() && self.plan.extents.contains(&Extent { rows, cols });
                if is_inside { e.bool(true) } else { chunk.within(e, cx.scalar(rows), cx.scalar(cols)) }
            }
            _ => {
                let result = cx.pure(inst, |operand| self.operand(operand, registers));
                result.unwrap_or_else(|| reject(format!("{:?} in a fused group", inst.op)))
            }
        };
        registers.values.extend(inst.results.first().map(|&value| (value, result)));
    }

    /// A vector, or a scalar that stands for one.
    fn operand(&self, value: Value, Registers { chunk, values }: &mut Registers<'c>) -> Val<'c> {
        *values.entry(value).or_insert_with(|| self.scratch.read(value, chunk))
    }

    /// The lanes of the vector that are live.
    fn mask(&self, live: Live, registers: &mut Registers<'c>) -> Mask<'c> {
        let (cx, e, chunk) = (self.cx, self.e, registers.chunk);
        let inside = chunk.limit.map_or(Mask::All, |limit| {
            Mask::First(chunk.count_within(e, cx.scalar(live.rows), e.umin(cx.scalar(live.cols), limit)))
        });
        if cx.is_true(live.mask) {
            return inside;
        }
        Mask::Lanes(e.and(inside.lanes(e, chunk.width), self.operand(live.mask, registers)))
    }

    fn access(&self, access: Access, registers: &mut Registers<'c>) -> VectorAccess<'c> {
        let (e, element, Chunk { row, col, width, .. }) = (self.e, access.element, registers.chunk);
        let index = match access.lanes.map(|lanes| lanes.addressing) {
            Some(Addressing::Indexed { indices }) => e.splat(self.operand(indices, registers), width),
            _ => col,
        };
        let address = e.offset(self.row_address(access, row), element, index);
        let mask = access.lanes.map_or(Mask::All, |lanes| self.mask(lanes.live, registers));
        VectorAccess { element, width, address, mask }
    }

    fn row_address(&self, access: Access, row: Val<'c>) -> Val<'c> {
        let (cx, e, base) = (self.cx, self.e, self.cx.scalar(access.base));
        stride_of(access).map_or(base, |stride| e.offset(base, access.element, e.mul(row, cx.scalar(stride))))
    }

    /// Saves the details of the first lane that fails the `Report` with this `number`.
    fn report(&self, number: usize, failed: Value, live: Live, fault: Fault, registers: &mut Registers<'c>) {
        let (e, width) = (self.e, registers.chunk.width);
        let failed = e.and(self.mask(live, registers).lanes(e, width), self.operand(failed, registers));
        let failed = e.resize(e.bitcast(failed, e.int(width)), 64);
        let details = fault.details.map(|detail| self.operand(detail, registers));
        e.if_then(e.unlikely(e.ne(failed, 0)), || {
            e.if_then(e.eq(e.load_scalar(Scalar::U64, self.report_word(number, 0)), 0), || {
                let lane = e.unary(UnaryOp::TrailingZeros, Scalar::U64, failed);
                for (index, word) in [failed, details[0], details[1]].into_iter().enumerate() {
                    e.store(self.report_word(number, index), e.extract(word, lane), 8);
                }
            });
        });
    }

    fn report_word(&self, report: usize, word: usize) -> Val<'c> {
        self.e.field(self.reports, (report * REPORT_WORDS + word) * size_of::<u64>())
    }
}

/// The greatest of `sizes`, or zero. Equal sizes need no instruction, so constants stay constants.
fn greatest<'c>(e: &Emitter<'c>, sizes: impl Iterator<Item = Val<'c>>) -> Val<'c> {
    sizes.reduce(|a, b| if a == b { a } else { e.umax(a, b) }).unwrap_or(e.u64(0))
}

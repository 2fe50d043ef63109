//! A fused group as a sweep over its live lanes.

use std::collections::HashMap;

use super::Cpu;
use super::access::{Mask, Place, copy, streaming_alignment};
use super::demand::Extent;
use super::plan::{Bounds, Heat, Plan, is_always};
use super::reduce::Reducer;
use super::slots::crossing_barriers;
use super::sweep::{Chunk, Columns, each_row};
use crate::ir::{Access, Addressing, Axis, Fault, Inst, Live, Op, Scalar, Shape, UnaryOp, Value};
use crate::lower::emit::{Emitter, Val};
use crate::lower::program::Program;

/// A `Report` keeps three words until the sweep ends: whether a lane failed, and that lane's details.
const NOTE_WORDS: usize = 3;

impl<'c> Cpu<'_, 'c> {
    pub(super) fn fused(
        &mut self,
        cx: &mut Program<'_, 'c>,
        shape: Shape,
        independent: Value,
        body: &[Inst],
        results: &[Value],
    ) {
        let (e, is_barrier) = (cx.e, |inst: &Inst| inst.op == Op::Barrier);
        let known = cx.kernel.constant_of(independent).map(|constant| constant.bits != 0);
        let mut folded = Vec::new();
        let mut emit = |together: bool| {
            let plans = if together {
                vec![Plan::new(self, cx, shape, body, results, Heat::Hot)]
            } else {
                let kept: Vec<_> =
                    crossing_barriers(body).into_iter().chain(results.iter().copied()).collect();
                let heat = if known.is_some() { Heat::Hot } else { Heat::Cold };
                body.split(is_barrier)
                    .map(|stretch| Plan::new(self, cx, shape, stretch, &kept, heat))
                    .collect()
            };
            // Either way these are the same, and in the body's order.
            folded = plans.iter().flat_map(|plan| &plan.folds).map(|(_, fold, _)| fold.result).collect();
            plans.iter().flat_map(|plan| self.stretch(cx, plan)).collect()
        };
        let totals = match if body.iter().any(is_barrier) { known } else { Some(true) } {
            Some(together) => emit(together),
            None => e.choose(e.likely(cx.scalar(independent)), emit),
        };
        folded.into_iter().zip(totals).for_each(|(result, total)| cx.define(result, total));
    }

    /// Runs one sweep, and gives the totals of its folds.
    fn stretch(&mut self, cx: &Program<'_, 'c>, plan: &Plan<'_, 'c>) -> Vec<Val<'c>> {
        let e = cx.e;
        let fault_of = |inst: &&Inst| {
            if let Op::Report { fault, .. } = inst.op { Some((inst.location, fault)) } else { None }
        };
        let faults: Vec<_> = plan.body.iter().filter_map(fault_of).collect();
        let notes = self.spare(e, Scalar::U64, (faults.len() * NOTE_WORDS) as u32);
        let accumulators = plan.folds.iter().map(|&(tile, fold, _)| {
            let reducer = Reducer {
                e,
                reduction: fold.reduction,
                element: cx.scalar_of(tile),
                width: plan.sweep.width,
            };
            Accumulator::new(reducer, plan.sweep.unroll)
        });
        let stretch = Stretch { cpu: self, cx, plan, notes, accumulators: accumulators.collect() };

        for number in 0..faults.len() {
            e.store(stretch.note(number, 0), e.u64(0), 8);
        }
        stretch.run();
        // Only now, so that the first fault is the first instruction's, and the loops hold no call.
        for (number, (location, fault)) in faults.into_iter().enumerate() {
            cx.locate(location);
            let word = |index| e.load(e.int(64), stretch.note(number, index), 8);
            e.if_then(e.unlikely(e.ne(word(0), 0)), || cx.record_fault(fault.site, [word(1), word(2)]));
        }
        stretch.accumulators.iter().map(Accumulator::total).collect()
    }
}

/// The running state of a fold: a variable for each vector of the unrolled loop.
struct Accumulator<'a, 'c> {
    reducer: Reducer<'a, 'c>,
    variables: Vec<Val<'c>>,
}

impl<'a, 'c> Accumulator<'a, 'c> {
    fn new(reducer: Reducer<'a, 'c>, vectors: u32) -> Self {
        let (e, identity) = (reducer.e, reducer.e.splat(reducer.identity(), reducer.width));
        let variables: Vec<_> = (0..vectors).map(|_| e.variable(identity.get_type())).collect();
        for &variable in &variables {
            e.store(variable, identity, 1);
        }
        Self { reducer, variables }
    }

    fn get(&self, part: usize) -> Val<'c> {
        let Reducer { e, element, width, .. } = self.reducer;
        e.load(e.vector(e.ty(element), width), self.variables[part], 1)
    }

    fn add(&self, part: usize, lanes: Val<'c>) {
        self.reducer.e.store(self.variables[part], self.reducer.pair(self.get(part), lanes), 1);
    }

    fn total(&self) -> Val<'c> {
        let all =
            (1..self.variables.len()).fold(self.get(0), |all, part| self.reducer.pair(all, self.get(part)));
        self.reducer.across(all)
    }
}

/// Instructions that run in one sweep.
struct Stretch<'s, 'c> {
    cpu: &'s Cpu<'s, 'c>,
    cx: &'s Program<'s, 'c>,
    plan: &'s Plan<'s, 'c>,
    notes: Val<'c>,
    accumulators: Vec<Accumulator<'s, 'c>>,
}

/// The registers of one vector of the sweep.
struct Registers<'c> {
    chunk: Chunk<'c>,
    values: HashMap<Value, Val<'c>>,
}

impl<'c> Stretch<'_, 'c> {
    fn run(&self) {
        let (e, plan) = (self.cx.e, self.plan);
        let height = greatest(e, plan.needed.iter().map(|&[rows, _]| rows));
        if let Some([from, to]) = plan.plain_copy(self.cx) {
            return each_row(e, plan.sweep.shape, height, |row| {
                let bytes = e.mul(self.columns(row, height).full, u64::from(to.element.bytes()));
                copy(e, self.row_address(to, row), self.row_address(from, row), bytes);
            });
        }
        plan.sweep.run(e, height, |row| self.columns(row, height), |chunks| self.visit(chunks));
    }

    fn columns(&self, row: Val<'c>, height: Val<'c>) -> Columns<'c> {
        let (cx, e, plan) = (self.cx, self.cx.e, self.plan);
        // The loop over rows has already tested `row` against `height`.
        let in_row = |[rows, cols]: Bounds<'c>| {
            if rows == height { cols } else { e.select(e.ult(row, rows), cols, 0) }
        };
        let end = greatest(e, plan.needed.iter().copied().map(in_row));
        let accessed = plan.extents.iter().map(|extent| [cx.scalar(extent.rows), cx.scalar(extent.cols)]);
        let live = accessed.chain(plan.folds.iter().map(|&(.., bounds)| bounds)).map(in_row);
        let head = plan.aligned.map(|access| {
            let alignment = streaming_alignment(e, access.element, plan.sweep.width);
            let gap = e.and(e.neg(e.address(self.row_address(access, row))), u64::from(alignment - 1));
            e.lshr(gap, u64::from(access.element.bytes().ilog2()))
        });
        Columns { head, full: live.fold(end, |a, b| if a == b { a } else { e.umin(a, b) }), end }
    }

    /// Slots are written last, since a result may have the slot of an operand.
    fn visit(&self, chunks: &[Chunk<'c>]) {
        let (cx, e) = (self.cx, self.cx.e);
        let mut vectors: Vec<_> =
            chunks.iter().map(|&chunk| Registers { chunk, values: HashMap::new() }).collect();
        for prefetch in &self.plan.prefetches {
            prefetch.fetch(e, chunks, self.plan.sweep);
        }
        let mut reports = 0;
        for inst in &self.plan.body {
            cx.locate(inst.location);
            vectors.iter_mut().for_each(|registers| self.instruction(inst, reports, registers));
            reports += usize::from(matches!(inst.op, Op::Report { .. }));
        }
        for (part, Registers { chunk, values }) in vectors.iter().enumerate() {
            for (&(tile, _, [rows, cols]), accumulator) in self.plan.folds.iter().zip(&self.accumulators) {
                let inside =
                    chunk.limit.map_or(e.bool(true), |limit| chunk.within(e, rows, e.umin(cols, limit)));
                accumulator.add(part, e.select(inside, values[&tile], accumulator.reducer.identity()));
            }
            for &tile in &self.plan.outputs {
                chunk.write(e, self.cpu.slot(e, tile), cx.scalar_of(tile), values[&tile]);
            }
        }
    }

    /// `reports` counts the `Report`s before it.
    fn instruction(&self, inst: &Inst, reports: usize, registers: &mut Registers<'c>) {
        let (cx, e, chunk) = (self.cx, self.cx.e, registers.chunk);
        let result = match inst.op {
            Op::Load { access, cache } => self.place(access, registers).load(e, cache),
            Op::Store { access, value, cache } => {
                let value = self.operand(value, registers);
                return self.place(access, registers).store(
                    e,
                    value,
                    cache,
                    self.plan.aligned == Some(access),
                );
            }
            Op::Report { failed, lanes: Some((_, live)), fault } => {
                return self.report(reports, failed, live, fault, registers);
            }
            Op::Iota(axis) => {
                let bits = 8 * cx.scalar_of(inst.results[0]).bytes();
                match axis {
                    Axis::Rows => e.resize(chunk.row, bits),
                    Axis::Cols => {
                        e.add(e.const_vector(e.int(bits), 0..chunk.width.into()), e.resize(chunk.col, bits))
                    }
                }
            }
            Op::Within { rows, cols } => {
                let is_inside = chunk.limit.is_none() && self.plan.extents.contains(&Extent { rows, cols });
                if is_inside { e.bool(true) } else { chunk.within(e, cx.scalar(rows), cx.scalar(cols)) }
            }
            _ => match cx.pure(inst, |operand| self.operand(operand, registers)) {
                Some(result) => result,
                None => e.unexpected(format!("{:?} in a fused group", inst.op), e.int(1)),
            },
        };
        registers.values.extend(inst.results.first().map(|&value| (value, result)));
    }

    /// A vector, or a scalar that stands for one.
    fn operand(&self, value: Value, Registers { chunk, values }: &mut Registers<'c>) -> Val<'c> {
        let (cx, e) = (self.cx, self.cx.e);
        if !cx.is_tile(value) {
            return cx.scalar(value);
        }
        *values.entry(value).or_insert_with(|| match self.cpu.views.get(&value) {
            Some(view) => view.read(e, self.cpu.slot(e, view.tile), cx.scalar_of(value), chunk),
            None => chunk.read(e, self.cpu.slot(e, value), cx.scalar_of(value)),
        })
    }

    /// Which of the chunk's lanes are live.
    fn mask(&self, live: Live, registers: &mut Registers<'c>) -> Mask<'c> {
        let (cx, e, chunk) = (self.cx, self.cx.e, registers.chunk);
        let inside = chunk.limit.map_or(Mask::All, |limit| {
            Mask::First(chunk.count_within(e, cx.scalar(live.rows), e.umin(cx.scalar(live.cols), limit)))
        });
        if is_always(cx, live.mask) {
            inside
        } else {
            Mask::Lanes(e.and(inside.lanes(e, chunk.width), self.operand(live.mask, registers)))
        }
    }

    fn place(&self, access: Access, registers: &mut Registers<'c>) -> Place<'c> {
        let (e, element, Chunk { row, col, width, .. }) = (self.cx.e, access.element, registers.chunk);
        let index = match access.lanes.map(|lanes| lanes.addressing) {
            Some(Addressing::Indexed { indices }) => e.splat(self.operand(indices, registers), width),
            _ => col,
        };
        let address = e.offset(self.row_address(access, row), e.stored_ty(element), index);
        Place {
            element,
            width,
            address,
            mask: access.lanes.map_or(Mask::All, |lanes| self.mask(lanes.live, registers)),
        }
    }

    fn row_address(&self, Access { element, base, lanes }: Access, row: Val<'c>) -> Val<'c> {
        let (cx, e) = (self.cx, self.cx.e);
        match lanes.map(|lanes| lanes.addressing) {
            Some(Addressing::Rows { stride }) => {
                e.offset(cx.scalar(base), e.stored_ty(element), e.mul(row, cx.scalar(stride)))
            }
            _ => cx.scalar(base),
        }
    }

    /// Notes the details of the first lane that fails.
    fn report(&self, number: usize, failed: Value, live: Live, fault: Fault, registers: &mut Registers<'c>) {
        let (e, width) = (self.cx.e, registers.chunk.width);
        let failed = e.and(self.mask(live, registers).lanes(e, width), self.operand(failed, registers));
        let failed = e.resize(e.bitcast(failed, e.int(width)), 64);
        let details = fault.details.map(|detail| self.operand(detail, registers));
        e.if_then(e.unlikely(e.ne(failed, 0)), || {
            e.if_then(e.eq(e.load(e.int(64), self.note(number, 0), 8), 0), || {
                let lane = e.unary(UnaryOp::TrailingZeros, Scalar::U64, failed);
                for (index, word) in [failed, details[0], details[1]].into_iter().enumerate() {
                    e.store(self.note(number, index), e.extract(word, lane), 8);
                }
            });
        });
    }

    fn note(&self, report: usize, word: usize) -> Val<'c> {
        self.cx.e.field(self.notes, (report * NOTE_WORDS + word) * size_of::<u64>())
    }
}

/// Zero if there are no `sizes`. Equal ones give that very value, so that constants stay constants.
fn greatest<'c>(e: &Emitter<'c>, sizes: impl Iterator<Item = Val<'c>>) -> Val<'c> {
    sizes.reduce(|a, b| if a == b { a } else { e.umax(a, b) }).unwrap_or(e.u64(0))
}

//! Finds the accumulators of a kernel's products, and the loops that can be pipelined.

use std::collections::{HashMap, HashSet};

use itertools::izip;

use super::fetch::copies_asynchronously;
use super::fragments::band_bytes;
use super::pipeline::{LoopStep, Pipeline};
use super::shared_tile::Stage;
use super::tiling::FRAGMENT_LANES;
use crate::ir::{Class, Dot, Inst, Kernel, Label, Op, Query, Shape, Source, Value, copies, instructions};
use crate::lower::gpu::layout::KernelPlan;

/// The most lanes of an accumulator in one thread: all the registers that a thread can name.
const MAX_ACCUMULATOR_LANES: u32 = 256;

#[derive(Default)]
pub struct DotAnalysis {
    /// The tiles that are kept as fragments, with their shapes as matrices. They are the results of products, and the
    /// values that jumps pass those results to.
    pub accumulators: HashMap<Value, Shape>,
    /// The accumulators that are needed in the usual layout too.
    pub converted: HashSet<Value>,
    /// The pipelines, by the loop parameter that holds their accumulator.
    pub pipelines: HashMap<Value, Pipeline>,
}

impl DotAnalysis {
    /// The error says which product is too large for the target.
    pub fn new(kernel: &Kernel, plan: &KernelPlan) -> Result<Self, String> {
        let mut analysis = Self::default();
        for inst in instructions(&kernel.body) {
            if let Op::Dot(dot) = &inst.op {
                check_size(dot, plan)?;
                analysis.accumulators.insert(inst.results[0], dot.shape());
            }
        }
        if !analysis.accumulators.is_empty() {
            analysis.follow_accumulators(kernel);
            let pipelines =
                instructions(&kernel.body).filter_map(|inst| analysis.pipeline(kernel, inst, plan));
            analysis.pipelines = pipelines.map(|pipeline| (pipeline.dot.acc, pipeline)).collect();
        }
        Ok(analysis)
    }

    fn follow_accumulators(&mut self, kernel: &Kernel) {
        let (Self { accumulators, converted, .. }, copies) = (self, copies(&kernel.body));
        while let Some((from, to)) =
            copies.iter().find(|(from, to)| accumulators.contains_key(from) && !accumulators.contains_key(to))
        {
            accumulators.insert(*to, accumulators[from]);
        }
        let changes_layout = |(from, to): &&(Value, Value)| accumulators.get(to) != accumulators.get(from);
        converted.extend(copies.iter().filter(changes_layout).map(|&(from, _)| from));
        for Inst { op, .. } in instructions(&kernel.body) {
            match op {
                Op::Loop { .. } | Op::Break { .. } | Op::Continue { .. } => {}
                Op::Dot(dot) => {
                    for factor in [dot.a, dot.b] {
                        if let Source::Tile(tile) = factor.source {
                            converted.insert(tile);
                        }
                    }
                    converted.extend((accumulators.get(&dot.acc) != Some(&dot.shape())).then_some(dot.acc));
                }
                _ => converted.extend(op.operands()),
            }
        }
    }

    /// `inst` as a pipeline, if it is a loop in which nothing but one product touches memory, shared memory included.
    fn pipeline(&self, kernel: &Kernel, inst: &Inst, plan: &KernelPlan) -> Option<Pipeline> {
        let Op::Loop { label, params, inits, body } = &inst.op else { return None };
        let mut path =
            LoopPath { kernel, label: *label, inner: Vec::new(), steps: Vec::new(), product: None };
        let Op::Continue { label: again, values } = path.follow(body)? else { return None };
        let (dot, result) = path.product.filter(|_| again == label)?;

        let is_carried = params.contains(&dot.acc) && self.accumulators.get(&dot.acc) == Some(&dot.shape());
        let mut tiles =
            instructions(body).flat_map(|inst| inst.op.operands()).filter(|&it| kernel.is_tile(it));
        let keeps_fragments =
            tiles.all(|tile| [dot.acc, result].contains(&tile) && !self.converted.contains(&tile));
        let stage = Stage::new(&dot, plan);
        let fits_one_stage = stage.depth() >= dot.a.shape.cols;
        let stages = stage_count(stage, plan).filter(|_| is_carried && keeps_fragments && fits_one_stage)?;
        let counters = izip!(params, inits, values).filter(|&(&param, ..)| !kernel.is_tile(param));
        let counters = counters.map(|(&param, &first, &next)| [param, first, next]).collect();
        Some(Pipeline { dot, result, stage, stages, steps: path.steps, counters })
    }
}

fn check_size(dot: &Dot, plan: &KernelPlan) -> Result<(), String> {
    let (stage, limit) =
        (Stage::new(dot, plan), crate::features::Features::of(plan.gpu).map_or(0, |it| it.shared_bytes));
    let bytes = stage.bytes().max(band_bytes(stage.tiling));
    let lanes = stage.tiling.fragments() * FRAGMENT_LANES;
    let need = if bytes > limit {
        format!("{bytes} bytes of shared memory, and the limit is {limit}")
    } else if lanes > MAX_ACCUMULATOR_LANES {
        format!("{lanes} sums in each thread, and the limit is {MAX_ACCUMULATOR_LANES}")
    } else {
        return Ok(());
    };
    Err(format!("its dot of {} by {} needs {need}. Use smaller or squarer tiles", dot.a.shape, dot.b.shape))
}

/// How many stages a pipeline keeps in shared memory. It takes an extra one if two programs then still fit.
fn stage_count(stage: Stage, plan: &KernelPlan) -> Option<u32> {
    let (least, usual) = if copies_asynchronously(plan) { (2, 3) } else { (1, 1) };
    let fitting = crate::features::Features::of(plan.gpu).map_or(0, |it| it.shared_bytes) / stage.bytes();
    (fitting >= least).then(|| (fitting / 2).clamp(usual, usual + 1).min(fitting))
}

/// Follows the one path through a loop's body that leads to another iteration.
struct LoopPath<'k> {
    kernel: &'k Kernel,
    label: Label,
    /// The constructs inside the loop.
    inner: Vec<Label>,
    steps: Vec<LoopStep>,
    product: Option<(Dot, Value)>,
}

impl<'k> LoopPath<'k> {
    /// Returns the terminator that ends the path through `block`, or `None` at anything that a pipeline cannot contain.
    fn follow(&mut self, block: &'k [Inst]) -> Option<&'k Op> {
        for inst in block {
            match &inst.op {
                op if op.is_terminator() => return Some(op),
                _ if self.is_scalar_work(inst) => self.steps.push(LoopStep::Compute(inst.clone())),
                Op::Report { lanes: None, .. } => {}
                &Op::Check { failed, .. } => {
                    self.steps.push(LoopStep::Leave { condition: failed, when: true })
                }
                &Op::Dot(dot) if self.product.is_none() => {
                    let (Source::Memory { .. }, Source::Memory { .. }) = (dot.a.source, dot.b.source) else {
                        return None;
                    };
                    self.product = Some((dot, inst.results[0]));
                    self.steps.push(LoopStep::Multiply);
                }
                &Op::If { label, condition, ref then, ref otherwise } if inst.results.is_empty() => {
                    self.inner.push(label);
                    let when = self.leaves(then);
                    if !when && !self.leaves(otherwise) {
                        return None;
                    }
                    self.steps.push(LoopStep::Leave { condition, when });
                    match self.follow(if when { otherwise } else { then })? {
                        Op::Break { label: left, .. } if *left == label => {}
                        end => return Some(end),
                    }
                }
                _ => return None,
            }
        }
        None
    }

    /// Whether `block` leaves the loop, and does nothing else.
    fn leaves(&self, block: &[Inst]) -> bool {
        block.iter().all(|inst| match &inst.op {
            Op::Break { label, .. } => !self.inner.contains(label),
            Op::Continue { label, .. } => *label != self.label,
            op => *op == Op::Return || self.is_scalar_work(inst),
        })
    }

    /// Whether the producer can repeat the instruction early.
    fn is_scalar_work(&self, Inst { op, results, .. }: &Inst) -> bool {
        let needs_backend = op.effects().class == Class::CrossLane
            || matches!(op, Op::Query(Query::ProgramId(_) | Query::ProgramCount(_)));
        op.is_pure() && !needs_backend && !results.iter().any(|&result| self.kernel.is_tile(result))
    }
}

//! What the lowering must know about a kernel's products before it starts.

use std::collections::{HashMap, HashSet};

use super::super::layout::Plan;
use super::fetch::copies_asynchronously;
use super::fragments::band_bytes;
use super::pipeline::{Pipeline, Step};
use super::shared_tile::Stage;
use super::tiling::FRAGMENT_LANES;
use crate::Target;
use crate::ir::{self, Dot, Inst, Kernel, Label, Op, Query, Shape, Source, Value};

/// All the registers that a thread can name.
const MOST_SUMS: u32 = 256;

#[derive(Default)]
pub(in super::super) struct Survey {
    /// The tiles that are kept as fragments, and their shapes as matrices: what a product gives, and wherever a jump
    /// takes that.
    pub(super) sums: HashMap<Value, Shape>,
    /// Those of them that are needed in the usual layout too.
    pub(super) spread: HashSet<Value>,
    /// By the loop's parameter that holds the sums.
    pub(super) pipelines: HashMap<Value, Pipeline>,
}

impl Survey {
    /// The error says which product is too large for the target.
    pub fn new(kernel: &Kernel, plan: &Plan) -> Result<Self, String> {
        let (mut survey, mut all) = (Self::default(), Vec::new());
        ir::walk(&kernel.body, &mut |inst| all.push(inst));
        for inst in &all {
            if let Op::Dot(dot) = &inst.op {
                check_size(dot, plan)?;
                survey.sums.insert(inst.results[0], dot.shape());
            }
        }
        if survey.sums.is_empty() {
            return Ok(survey);
        }
        survey.follow_sums(&all);
        let pipelines = all.iter().filter_map(|inst| survey.pipeline(kernel, inst, plan));
        survey.pipelines = pipelines.map(|pipeline| (pipeline.dot.acc, pipeline)).collect();
        Ok(survey)
    }

    fn follow_sums(&mut self, all: &[&Inst]) {
        let moves = moves(all);
        while let Some((to, shape)) = moves.iter().find_map(|(to, from)| {
            self.sums.get(from).filter(|_| !self.sums.contains_key(to)).map(|&shape| (*to, shape))
        }) {
            self.sums.insert(to, shape);
        }
        let changes_layout = |(to, from): &&(Value, Value)| self.sums.get(to) != self.sums.get(from);
        self.spread.extend(moves.iter().filter(changes_layout).map(|&(_, from)| from));
        for Inst { op, .. } in all {
            match op {
                Op::Loop { .. } | Op::Break { .. } | Op::Continue { .. } => {}
                Op::Dot(dot) => {
                    for factor in [dot.a, dot.b] {
                        if let Source::Tile(tile) = factor.source {
                            self.spread.insert(tile);
                        }
                    }
                    self.spread.extend((self.sums.get(&dot.acc) != Some(&dot.shape())).then_some(dot.acc));
                }
                _ => self.spread.extend(op.operands()),
            }
        }
    }

    /// `inst` as a pipeline, if it is a loop in which nothing but one product touches memory, shared memory included.
    fn pipeline(&self, kernel: &Kernel, inst: &Inst, plan: &Plan) -> Option<Pipeline> {
        let Op::Loop { label, params, inits, body } = &inst.op else { return None };
        let mut round = Round { kernel, label: *label, inner: Vec::new(), steps: Vec::new(), product: None };
        let Op::Continue { label: again, values } = round.follow(body)? else { return None };
        let (dot, result) = round.product.filter(|_| again == label)?;

        let is_tile = |value: &Value| kernel.type_of(*value).shape.is_some();
        let mut keeps_fragments = params.contains(&dot.acc) && self.sums.get(&dot.acc) == Some(&dot.shape());
        ir::walk(body, &mut |inst| {
            let mut tiles = inst.op.operands().into_iter().filter(is_tile);
            keeps_fragments &=
                tiles.all(|tile| [dot.acc, result].contains(&tile) && !self.spread.contains(&tile));
        });
        let stage = Stage::new(&dot, plan);
        let stages =
            stage_count(stage, plan.gpu).filter(|_| keeps_fragments && stage.depth() >= dot.a.shape.cols)?;
        let counters = params.iter().zip(inits).zip(values).filter(|((param, _), _)| !is_tile(param));
        let counters = counters.map(|((&param, &first), &next)| [param, first, next]).collect();
        Some(Pipeline { dot, result, stage, stages, steps: round.steps, counters })
    }
}

fn check_size(dot: &Dot, plan: &Plan) -> Result<(), String> {
    let (stage, limit) = (Stage::new(dot, plan), plan.gpu.max_shared_bytes());
    let (bytes, sums) =
        (stage.bytes().max(band_bytes(stage.tiling)), stage.tiling.fragments() * FRAGMENT_LANES);
    let need = if bytes > limit {
        format!("{bytes} bytes of shared memory, and the limit is {limit}")
    } else if sums > MOST_SUMS {
        format!("{sums} sums in each thread, and the limit is {MOST_SUMS}")
    } else {
        return Ok(());
    };
    Err(format!("its dot of {} by {} needs {need}. Use smaller or squarer tiles", dot.a.shape, dot.b.shape))
}

/// How many stages a pipeline keeps in shared memory. It takes an extra one if two programs still fit together.
fn stage_count(stage: Stage, target: Target) -> Option<u32> {
    let (least, usual) = if copies_asynchronously(target) { (2, 3) } else { (1, 1) };
    let fitting = target.max_shared_bytes() / stage.bytes();
    (fitting >= least).then(|| (fitting / 2).clamp(usual, usual + 1).min(fitting))
}

/// Each value that a jump sets, with each value that it is set to.
fn moves(all: &[&Inst]) -> Vec<(Value, Value)> {
    let constructs: HashMap<_, _> = all.iter().filter_map(|&inst| Some((inst.op.label()?, inst))).collect();
    let pairs = |inst: &&Inst| {
        let (to, from) = match &inst.op {
            Op::Loop { params, inits, .. } => (params, inits),
            Op::Break { label, values } => (&constructs.get(label)?.results, values),
            Op::Continue { label, values } => match &constructs.get(label)?.op {
                Op::Loop { params, .. } => (params, values),
                _ => return None,
            },
            _ => return None,
        };
        Some(to.iter().copied().zip(from.iter().copied()).collect::<Vec<_>>())
    };
    all.iter().filter_map(pairs).flatten().collect()
}

/// Follows the one way through a loop's body that leads to another round.
struct Round<'k> {
    kernel: &'k Kernel,
    label: Label,
    /// The constructs inside the loop.
    inner: Vec<Label>,
    steps: Vec<Step>,
    product: Option<(Dot, Value)>,
}

impl<'k> Round<'k> {
    /// Gives the terminator that ends that way through `block`, or `None` at anything that a pipeline cannot have.
    fn follow(&mut self, block: &'k [Inst]) -> Option<&'k Op> {
        for inst in block {
            match &inst.op {
                op if op.is_terminator() => return Some(op),
                _ if self.is_scalar_work(inst) => self.steps.push(Step::Compute(inst.clone())),
                Op::Report { lanes: None, .. } => {}
                &Op::Check { failed, .. } => self.steps.push(Step::Leave { condition: failed, when: true }),
                &Op::Dot(dot) if self.product.is_none() => {
                    let (Source::Memory { .. }, Source::Memory { .. }) = (dot.a.source, dot.b.source) else {
                        return None;
                    };
                    self.product = Some((dot, inst.results[0]));
                    self.steps.push(Step::Multiply);
                }
                &Op::If { label, condition, ref then, ref otherwise } if inst.results.is_empty() => {
                    self.inner.push(label);
                    let when = self.leaves(then);
                    if !when && !self.leaves(otherwise) {
                        return None;
                    }
                    self.steps.push(Step::Leave { condition, when });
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

    fn is_scalar_work(&self, Inst { op, results, .. }: &Inst) -> bool {
        let is_plain =
            !matches!(op, Op::Reduce { .. } | Op::Query(Query::ProgramId(_) | Query::ProgramCount(_)));
        op.is_pure() && is_plain && results.iter().all(|&result| self.kernel.type_of(result).shape.is_none())
    }
}

//! An interpreter for the IR, before or after the passes. Each operation completes for the whole tile.

mod access;
mod lane;
mod memory;
mod number;
mod pipeline;
mod product;
mod pure;

use iris_compiler::Target;
use iris_compiler::ir::{self, Inst, Kernel, Label, Live, Op, Shape, Value};
use iris_compiler::passes::Model;

use crate::case::{Case, Fault, Outcome};
use lane::{Known, Lane};
use memory::Memory;
pub use number::from_f64;

/// The most instructions that one case runs.
const FUEL: u32 = 100_000;

/// The error says why the run has no specified outcome.
type Interpreted<T = ()> = Result<T, String>;

/// All that the IR says of a case's outcome.
pub struct Expected {
    memory: Memory,
    /// Each fault that happens, in order.
    faults: Vec<Fault>,
    /// How many of `faults` the first faulting operation recorded, one for each failed lane.
    first_faults: usize,
    has_lane_fault: bool,
}

/// The documented ways in which a target differs from the CPU.
#[derive(Clone, Copy, Default)]
pub struct Quirks {
    /// The programs that start after a fault do nothing.
    stops_at_fault: bool,
    /// An atomic addition of `f32` flushes subnormal operands and results to zero.
    atomic_add_flushes: bool,
}

impl Quirks {
    pub fn of(target: Target) -> Self {
        Self {
            stops_at_fault: target.model() == Model::Threads,
            atomic_add_flushes: matches!(target, Target::Nvidia(_)),
        }
    }
}

/// Runs the kernel as written. It fails if the outcome depends on something unspecified, such as a branch on the sign
/// of a NaN.
pub fn expect(case: &Case, quirks: Quirks) -> Interpreted<Expected> {
    Interpreter::run(case, &case.kernel, None, quirks)
}

/// Runs what the passes made of the kernel. It fails if two lanes or threads race.
pub fn run_lowerable(case: &Case, kernel: &Kernel, model: Model) -> Interpreted<Outcome> {
    let Expected { memory, faults, .. } = Interpreter::run(case, kernel, Some(model), Quirks::default())?;
    Ok(Outcome { memory: memory.bytes, fault: faults.first().copied() })
}

impl Expected {
    pub fn faults(&self) -> bool {
        !self.faults.is_empty()
    }

    /// Checks that the IR allows `outcome`. With `lanes_race`, a fault in a lane may be reordered with other faults.
    pub fn check(&self, outcome: &Outcome, lanes_race: bool) -> Interpreted {
        let allowed =
            if lanes_race && self.has_lane_fault { &self.faults } else { &self.faults[..self.first_faults] };
        if !outcome.fault.map_or(allowed.is_empty(), |fault| allowed.contains(&fault)) {
            return Err(format!("expected the fault {:?}, found {:?}", allowed.first(), outcome.fault));
        }
        self.memory.difference(&outcome.memory).map_or(Ok(()), Err)
    }
}

enum Flow {
    Next,
    Break(Label, Vec<Vec<Lane>>),
    Continue(Label, Vec<Vec<Lane>>),
    Return,
}

struct Interpreter<'a> {
    kernel: &'a Kernel,
    /// Set for a kernel that the passes have run on. It is checked for races, and may branch on unspecified values.
    model: Option<Model>,
    quirks: Quirks,
    grid: [u32; 3],
    program: [u32; 3],
    /// A scalar, or a scalar that stands for a tile, has one lane.
    values: Vec<Vec<Lane>>,
    state: Expected,
    /// The stages of the pipeline that is running.
    queue: Option<pipeline::Queue>,
    fuel: u32,
}

impl<'a> Interpreter<'a> {
    fn run(case: &Case, kernel: &'a Kernel, model: Option<Model>, quirks: Quirks) -> Interpreted<Expected> {
        let constants =
            kernel.values.iter().map(|info| info.constant.iter().map(|c| Lane::exactly(c.bits)).collect());
        let memory = Memory::new(case.memory.clone());
        let state = Expected { memory, faults: Vec::new(), first_faults: 0, has_lane_fault: false };
        let grid = case.grid;
        let mut this = Self {
            kernel,
            model,
            quirks,
            grid,
            program: [0; 3],
            values: constants.collect(),
            state,
            queue: None,
            fuel: FUEL,
        };
        this.assign(&kernel.params, case.args.iter().map(|&arg| vec![Lane::exactly(arg)]).collect());
        for index in 0..grid.iter().product() {
            this.program = [index % grid[0], index / grid[0] % grid[1], index / grid[0] / grid[1]];
            this.state.memory.barrier();
            this.queue = None;
            this.block(&kernel.body)?;
            if quirks.stops_at_fault && this.state.faults() {
                break;
            }
        }
        Ok(this.state)
    }

    fn block(&mut self, block: &[Inst]) -> Interpreted<Flow> {
        for inst in block {
            if self.model == Some(Model::Loops) {
                self.state.memory.barrier();
            }
            match self.inst(inst)? {
                Flow::Next => {}
                flow => return Ok(flow),
            }
        }
        Err("a block without an end".into())
    }

    fn inst(&mut self, inst: &Inst) -> Interpreted<Flow> {
        self.fuel = self.fuel.checked_sub(1).ok_or("an endless loop")?;
        let flow = match &inst.op {
            Op::Scope { body, .. } => self.block(body)?,
            Op::If { condition, then, otherwise, .. } => {
                self.block(if self.scalar(*condition)? != 0 { then } else { otherwise })?
            }
            Op::Loop { label, params, inits, body } => {
                let mut flow = Flow::Continue(*label, self.gather(inits));
                loop {
                    match flow {
                        Flow::Continue(target, values) if target == *label => self.assign(params, values),
                        flow => break flow,
                    }
                    flow = self.block(body)?;
                }
            }
            Op::Break { label, values } => Flow::Break(*label, self.gather(values)),
            Op::Continue { label, values } => Flow::Continue(*label, self.gather(values)),
            Op::Return => Flow::Return,
            Op::Fused { independent, body, .. } => {
                let is_independent = self.scalar(*independent)? != 0;
                for inner in body.iter().filter(|inner| !(is_independent && inner.op == Op::Barrier)) {
                    self.inst(inner)?;
                }
                Flow::Next
            }
            Op::Check { failed, fault } => {
                if self.report(*failed, None, fault)? {
                    Flow::Return
                } else {
                    Flow::Next
                }
            }
            Op::Report { failed, lanes, fault } => self.report(*failed, *lanes, fault).map(|_| Flow::Next)?,
            Op::Pipeline { lead, producer, body, .. } => self.pipeline(*lead, producer, body)?,
            Op::Dot(dot) => {
                self.values[inst.results[0].index()] = self.dot(dot)?;
                Flow::Next
            }
            op if op.is_pure() => {
                self.values[inst.results[0].index()] = self.pure(op, self.kernel.type_of(inst.results[0]))?;
                Flow::Next
            }
            _ => self.effect(inst)?,
        };
        Ok(match flow {
            Flow::Break(label, values) if Some(label) == inst.op.label() => {
                self.assign(&inst.results, values);
                Flow::Next
            }
            flow => flow,
        })
    }

    /// Records the faults of a check or a report. Returns whether there was any.
    fn report(
        &mut self,
        failed: Value,
        lanes: Option<(Shape, Live)>,
        fault: &ir::Fault,
    ) -> Interpreted<bool> {
        let live = lanes.map_or(Ok(vec![Lane::exactly(true)]), |(shape, live)| self.live(shape, live))?;
        let mut faults = Vec::new();
        for (index, live) in (0..).zip(live) {
            if self.sure(Lane::binary(ir::BinaryOp::And, ir::Scalar::Bool, live, self.lane(failed, index)))?
                != 0
            {
                let [first, second] = fault.details.map(|detail| self.sure(self.lane(detail, index)));
                faults.push((fault.site.0, [first?, second?]));
            }
        }
        self.state.has_lane_fault |= lanes.is_some() && !faults.is_empty();
        Ok(self.record(faults))
    }

    fn record(&mut self, faults: Vec<Fault>) -> bool {
        if self.state.faults.is_empty() {
            self.state.first_faults = faults.len();
        }
        self.state.faults.extend(&faults);
        !faults.is_empty()
    }

    /// For each lane, whether it is live.
    fn live(&self, shape: Shape, live: Live) -> Interpreted<Vec<Lane>> {
        let (rows, cols) = (self.scalar(live.rows)?, self.scalar(live.cols)?);
        if rows > shape.rows.into() || cols > shape.cols.into() {
            return Err(format!("{rows} x {cols} live lanes in {shape}"));
        }
        let is_inside = |index| u64::from(index / shape.cols) < rows && u64::from(index % shape.cols) < cols;
        Ok((0..shape.lanes())
            .map(|at| if is_inside(at) { self.lane(live.mask, at) } else { Lane::exactly(false) })
            .collect())
    }

    fn lane(&self, value: Value, index: u32) -> Lane {
        match self.values[value.index()].as_slice() {
            [scalar] => *scalar,
            lanes => lanes[index as usize],
        }
    }

    fn scalar(&self, value: Value) -> Interpreted<u64> {
        self.sure(self.lane(value, 0))
    }

    /// The bits of a lane that decides a branch or an address. Before the passes, they must be specified.
    fn sure(&self, lane: Lane) -> Interpreted<u64> {
        let is_sure = lane.known == Known::Exactly || self.model.is_some();
        if is_sure { Ok(lane.bits as u64) } else { Err("a decision on an unspecified value".into()) }
    }

    fn gather(&self, values: &[Value]) -> Vec<Vec<Lane>> {
        values.iter().map(|value| self.values[value.index()].clone()).collect()
    }

    fn assign(&mut self, targets: &[Value], values: Vec<Vec<Lane>>) {
        targets.iter().zip(values).for_each(|(target, lanes)| self.values[target.index()] = lanes);
    }
}

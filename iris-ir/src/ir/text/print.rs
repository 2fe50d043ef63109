//! Prints the IR's text.

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display, Formatter};

use itertools::Itertools;

use super::{escaped, facts, implied_terminator, keyword, second_block_keyword, until_keyword};
use crate::ir::op::Opcode;
use crate::ir::{
    Access, Addressing, AtomicOp, Cause, Constant, Dot, Factor, Fault, FaultId, Inst, Kernel, Label, Live,
};
use crate::ir::{Location, LocationId, Matrix, Op, Permutation, Query, Scalar, Shape, Source, Type, Value};

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let names = Names { is_exact: f.alternate(), ..Names::new(self) };
        write!(f, "kernel {}", escaped(&self.name))?;
        if !self.specialization.is_empty() {
            let arguments =
                self.specialization.iter().map(|(name, value)| format!("{name} = {value}")).join(", ");
            write!(f, "<{}>", escaped(&arguments))?;
        }
        write!(f, "({}) {{", names.definitions(&self.params))?;
        if let Some(location) = self.locations.first() {
            write!(f, "  // {location}")?;
        }
        writeln!(f)?;
        for (word, count) in [("threads", self.bounds.threads), ("registers", self.bounds.registers)] {
            count.map_or(Ok(()), |count| writeln!(f, "    {word} {count}"))?;
        }
        for fact in &self.facts {
            writeln!(f, "    assume {}", facts::print(fact, |param| names.value(self.params[param.0])))?;
        }
        Printer { f, names: &names, location: LocationId(0) }.block(&self.body, 1)?;
        writeln!(f, "}}")
    }
}

struct Printer<'a, 'f> {
    f: &'a mut Formatter<'f>,
    names: &'a Names<'a>,
    location: LocationId,
}

impl Printer<'_, '_> {
    fn block(&mut self, block: &[Inst], depth: usize) -> fmt::Result {
        let indent = "    ".repeat(depth);
        for inst in block {
            let blocks = shown_blocks(&inst.op);
            write!(self.f, "{indent}{}{}", self.names.inst(inst), if blocks.is_empty() { "" } else { " {" })?;
            if !inst.op.is_terminator() {
                self.note_location(inst.location)?;
            }
            writeln!(self.f)?;
            for (index, inner) in blocks.iter().enumerate() {
                self.block(inner, depth + 1)?;
                if index + 1 < blocks.len() {
                    writeln!(self.f, "{indent}}} {} {{", second_block_keyword(&inst.op))?;
                } else {
                    writeln!(self.f, "{indent}}}")?;
                }
            }
        }
        Ok(())
    }

    fn note_location(&mut self, id: LocationId) -> fmt::Result {
        let locations = &self.names.kernel.locations;
        let changed = std::mem::replace(&mut self.location, id) != id;
        match locations.get(id.index()).filter(|_| changed) {
            Some(location) if location.file == locations[0].file => {
                write!(self.f, "  // line {}", location.line)
            }
            Some(location) => write!(self.f, "  // {location}"),
            None => Ok(()),
        }
    }
}

/// The blocks of `op` as they are printed: without a final `break` that only ends a branch or a scope, and without
/// an empty `else` or producer.
fn shown_blocks(op: &Op) -> Vec<&[Inst]> {
    let implied = implied_terminator(op);
    let shown_len = |block: &[Inst]| {
        block.len() - usize::from(block.last().is_some_and(|last| Some(&last.op) == implied.as_ref()))
    };
    let mut blocks = op.blocks().into_iter().map(|block| &block[..shown_len(block)]).collect_vec();
    if matches!(blocks[..], [_, []]) {
        blocks.pop();
    }
    blocks
}

/// The printed name of each value and label. It must handle invalid IR too, because the verifier quotes instructions.
pub struct Names<'a> {
    kernel: &'a Kernel,
    values: HashMap<Value, String>,
    labels: HashMap<Label, usize>,
    /// Whether to print the alternate form, `{:#}`.
    is_exact: bool,
}

impl<'a> Names<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        let (mut defined, mut constructs, mut targets) = (kernel.params.clone(), Vec::new(), HashSet::new());
        for inst in crate::ir::instructions(&kernel.body) {
            constructs.extend(inst.op.label());
            for last in shown_blocks(&inst.op).into_iter().filter_map(<[Inst]>::last) {
                if let Op::Break { label, .. } | Op::Continue { label, .. } = last.op {
                    targets.insert(label);
                }
            }
            if !matches!(inst.op, Op::Fused { .. }) {
                defined.extend(&inst.results);
            }
            defined.extend(inst.op.params());
        }
        let (mut values, mut counts) = (HashMap::new(), HashMap::new());
        for value in defined {
            let name = kernel.values.get(value.index()).and_then(|info| info.name.as_deref());
            let count = *counts.entry(name).and_modify(|count| *count += 1).or_insert(0);
            values.entry(value).or_insert_with(|| match name {
                None => format!("%{count}"),
                Some(name) if count == 0 => format!("%{}", identifier(name)),
                Some(name) => format!("%{}.{count}", identifier(name)),
            });
        }
        let labels = constructs.into_iter().filter(|label| targets.contains(label)).zip(0..).collect();
        Self { kernel, values, labels, is_exact: false }
    }

    /// An instruction on one line, without its blocks.
    pub fn inst(&self, inst: &Inst) -> String {
        match inst.results.as_slice() {
            [] => self.op(&inst.op),
            results => format!("{} = {}", self.definitions(results), self.op(&inst.op)),
        }
    }

    fn op(&self, op: &Op) -> String {
        let v = |value: &Value| self.value(*value);
        let call = |name: &dyn Display| format!("{name} {}", self.uses(&op.operands())).trim_end().into();
        let opcode = Opcode::from(op);
        match op {
            Op::Ring | Op::RingCounters | Op::Clock | Op::LeaveIfFaulted | Op::Return | Op::Barrier => {
                call(&opcode)
            }
            Op::Reach(_) | Op::LacksAtomics(_) => call(&opcode),
            Op::Fma(..) | Op::Cast(_) | Op::Bitcast(_) | Op::Select { .. } => call(&opcode),
            Op::Query(query @ (Query::ProgramId(axis) | Query::ProgramCount(axis))) => {
                format!("{query} {axis}")
            }
            Op::Query(query) => call(query),
            Op::Unary(op, _) => call(op),
            Op::Binary(op, ..) => call(op),
            Op::Compare(comparison, ..) => call(&keyword(comparison)),
            Op::Translate { address, rank } => format!("translate {} to rank {}", v(address), v(rank)),
            Op::Offset { address, element, index } => {
                format!("offset {} by {} {element}", v(address), v(index))
            }
            Op::Disjoint(ranges) => {
                let [first, second] = ranges.map(|(at, bytes)| format!("{} bytes at {}", v(&bytes), v(&at)));
                format!("disjoint {first}, {second}")
            }
            Op::Iota(axis) => format!("iota {axis}"),
            Op::Within { rows, cols } => format!("within {} x {}", v(rows), v(cols)),
            Op::Permute { tile, by: Permutation { offset, row_step, col_step }, from } => {
                let is_scalar =
                    self.kernel.values.get(tile.index()).is_some_and(|info| info.ty.shape.is_none());
                let from = if self.is_exact && is_scalar { format!(" of {from}") } else { String::new() };
                format!("permute {}[{offset} + {row_step} * row + {col_step} * col]{from}", v(tile))
            }
            Op::Repack { tile, from } => format!("repack {} of {from}", v(tile)),
            Op::Reduce { reduction, along, tile, shape, live } => {
                let along = along.map(|axis| format!(" along {axis}")).unwrap_or_default();
                format!(
                    "reduce.{} {} of {shape}{along}{}",
                    keyword(reduction),
                    v(tile),
                    self.live(*shape, live)
                )
            }
            Op::Dot(Dot { element, a, b, acc }) => {
                let [a, b] = [a, b].map(|factor| self.factor(*element, factor));
                format!("dot ({a}) by ({b}) onto {}", v(acc))
            }
            Op::Load { access, cache } => format!("load{cache} {}", self.access(access)),
            Op::Store { access, value, cache } => {
                format!("store{cache} {} to {}", v(value), self.access(access))
            }
            Op::Atomic { access, op, ordering, scope } => {
                let operands = (*op != AtomicOp::Load).then(|| format!(" {} on", self.uses(&op.operands())));
                format!(
                    "atomic.{ordering}.{} {op}{} {}",
                    keyword(scope),
                    operands.unwrap_or_default(),
                    self.access(access)
                )
            }
            Op::Fence { ordering, scope } => format!("fence.{ordering}.{}", keyword(scope)),
            Op::Wait { address, until, value, scope, timeout } => {
                let (scope, until) = (keyword(scope), until_keyword(*until));
                let cause = self.cause(*timeout).filter(|cause| self.is_exact && **cause != Cause::Timeout);
                let cause = cause.map(|cause| format!(" else {}", cause_text(cause))).unwrap_or_default();
                format!("wait.{scope} at {} until {until} {}{cause}", v(address), v(value))
            }
            Op::Poll { access, quorum, until, value, ordering } => {
                format!(
                    "poll.{ordering} {quorum} {} until {} {}",
                    self.access(access),
                    until_keyword(*until),
                    v(value)
                )
            }
            Op::Spin { repeated, step } => call(&format!("spin.{step} #{}", repeated.0)),
            Op::Check { failed, fault } => format!("stop if {} with {}", v(failed), self.fault(fault)),
            Op::Report { failed, lanes, fault } => {
                let lanes = lanes.map(|(shape, live)| format!(" in {shape}{}", self.live(shape, &live)));
                format!("report {} if {}{}", self.fault(fault), v(failed), lanes.unwrap_or_default())
            }
            Op::Scope { label, .. }
            | Op::If { label, .. }
            | Op::Break { label, .. }
            | Op::Continue { label, .. } => call(&format!("{opcode}{}", self.label(label))),
            Op::Loop { label, params, inits, .. } => {
                let param =
                    |(param, init): (&Value, _)| format!("{} = {}", self.definitions(&[*param]), v(init));
                format!("loop{} ({})", self.label(label), params.iter().zip(inits).map(param).join(", "))
            }
            Op::Fused { shape, independent, .. } if self.is(*independent, 1) => format!("fused {shape}"),
            Op::Fused { shape, independent, .. } => format!("fused {shape}, one pass if {}", v(independent)),
            Op::Pipeline { label, lead, slots, .. } => {
                let slots = slots.iter().map(|slot| format!("{}{}", slot.element, slot.shape)).join(", ");
                format!("pipeline{} ({slots}) lead {lead}", self.label(label))
            }
            Op::Fetch { slot, access, cache, is_whole } => {
                let whole = if *is_whole { " whole" } else { "" };
                format!("fetch{cache}{whole} ${} from {}", slot.index, self.access(access))
            }
            Op::Describe { slot, matrix: Matrix { base, stride, rows, cols } } => {
                format!(
                    "describe ${} as {} x {} at {}, stride {}",
                    slot.index,
                    v(rows),
                    v(cols),
                    v(base),
                    v(stride)
                )
            }
            Op::FetchBox { slot, row, col } => format!("fetch_box ${} at {}, {}", slot.index, v(row), v(col)),
            Op::Reserve | Op::Commit | Op::Await | Op::Drain => call(&opcode),
            Op::Take(slot) => format!("take ${}", slot.index),
        }
    }

    fn access(&self, Access { element, base, lanes }: &Access) -> String {
        let base = self.value(*base);
        let Some(lanes) = lanes else { return format!("{element} at {base}") };
        let addressing = match lanes.addressing {
            Addressing::Rows { .. } if lanes.shape.rows == 1 => String::new(),
            Addressing::Rows { stride } => format!(", stride {}", self.value(stride)),
            Addressing::Indexed { indices } => format!("[{}]", self.value(indices)),
        };
        format!("{element}{} at {base}{addressing}{}", lanes.shape, self.live(lanes.shape, &lanes.live))
    }

    fn factor(&self, element: Scalar, factor: &Factor) -> String {
        let (shape, [rows, cols]) = (factor.source_shape(), factor.source_extent());
        let source = match factor.source {
            Source::Shared(slot) => format!("shared ${}", slot.index),
            Source::Tile(tile) => format!("{} of {shape}", self.value(tile)),
            Source::Memory { base, stride, cache } => {
                format!("load{cache} {element}{shape} at {}, stride {}", self.value(base), self.value(stride))
            }
        };
        source + &self.extent(shape, rows, cols) + if factor.is_transposed { ", transposed" } else { "" }
    }

    /// Omits the extent if it is the whole shape, and the mask if it is `true`.
    fn live(&self, shape: Shape, live: &Live) -> String {
        let mut text = self.extent(shape, live.rows, live.cols);
        if !self.is(live.mask, 1) {
            text += &format!(", mask {}", self.value(live.mask));
        }
        text
    }

    fn extent(&self, shape: Shape, rows: Value, cols: Value) -> String {
        if self.is(rows, shape.rows) && self.is(cols, shape.cols) {
            String::new()
        } else if shape.rows == 1 && self.is(rows, 1) {
            format!(", live {}", self.value(cols))
        } else {
            format!(", live {} x {}", self.value(rows), self.value(cols))
        }
    }

    fn is(&self, value: Value, bits: u32) -> bool {
        self.kernel_constant(value).is_some_and(|known| known.bits == bits.into())
    }

    fn fault(&self, Fault { site, details }: &Fault) -> String {
        let Some(cause) = self.cause(*site) else { return format!("<unknown fault {}>", site.0) };
        let ignores_details = matches!(
            cause,
            Cause::Assertion(_) | Cause::DivisionByZero | Cause::DivisionOverflow | Cause::ZeroStep
        );
        let hides_details =
            ignores_details && (!self.is_exact || details.iter().all(|detail| self.is(*detail, 0)));
        if hides_details {
            cause_text(cause)
        } else {
            format!("{}({})", cause_text(cause), self.uses(details))
        }
    }

    fn cause(&self, site: FaultId) -> Option<&Cause> {
        self.kernel.faults.get(site.index()).map(|site| &site.cause)
    }

    /// The label with a space in front, or nothing if no branch targets it.
    fn label(&self, label: &Label) -> String {
        self.labels.get(label).map(|index| format!(" @{index}")).unwrap_or_default()
    }

    fn kernel_constant(&self, value: Value) -> Option<Constant> {
        self.kernel.values.get(value.index())?.constant
    }

    pub fn value(&self, value: Value) -> String {
        let name = self
            .kernel_constant(value)
            .map(|constant| if self.is_exact { format!("{constant:#}") } else { constant.to_string() });
        name.or_else(|| self.values.get(&value).cloned())
            .unwrap_or_else(|| format!("<undefined {}>", value.0))
    }

    fn uses(&self, values: &[Value]) -> String {
        values.iter().map(|value| self.value(*value)).join(", ")
    }

    fn definitions(&self, values: &[Value]) -> String {
        let definition = |value: &Value| match self.kernel.values.get(value.index()) {
            Some(info) => format!("{}: {}", self.value(*value), info.ty),
            None => self.value(*value),
        };
        values.iter().map(definition).join(", ")
    }
}

fn cause_text(cause: &Cause) -> String {
    if let Cause::Assertion(message) = cause { format!("assertion({message:?})") } else { keyword(cause) }
}

/// Quotes a name unless it is a plain path, so that it cannot be mistaken for a numbered value.
fn identifier(name: &str) -> String {
    let is_plain = |part: &str| {
        part.starts_with(|letter: char| !letter.is_numeric())
            && part.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
    };
    if name.split('.').all(is_plain) { name.into() } else { format!("{name:?}") }
}

impl Display for Location {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", escaped(&self.file), self.line)
    }
}

impl Display for Shape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Shape { rows: 1, cols } => write!(f, "[{cols}]"),
            Shape { rows, cols } => write!(f, "[{rows}, {cols}]"),
        }
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.scalar)?;
        self.shape.map_or(Ok(()), |shape| write!(f, "{shape}"))
    }
}

/// Prints a Rust literal. Only `u64`, the type of every index, has no suffix. The alternate form prints a NaN's bits.
impl Display for Constant {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Constant { scalar, bits } = *self;
        match (scalar, self.float()) {
            (Scalar::Bool, _) => write!(f, "{}", bits != 0),
            (Scalar::U64, _) => write!(f, "{bits}"),
            (Scalar::Ptr, _) => write!(f, "{bits:#x}_ptr"),
            (_, Some(value)) if value.is_nan() && f.alternate() => write!(f, "{bits:#x}_{scalar}"),
            (Scalar::F64, Some(value)) => write!(f, "{value:?}_f64"),
            (_, Some(value)) => write!(f, "{:?}_{scalar}", value as f32),
            _ if scalar.is_signed() => write!(f, "{}_{scalar}", self.signed()),
            _ => write!(f, "{bits}_{scalar}"),
        }
    }
}

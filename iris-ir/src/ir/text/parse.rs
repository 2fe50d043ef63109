//! Parses the IR's text. It checks the syntax and resolves names. Types and scopes are left to the verifier.

use std::collections::HashMap;
use std::str::FromStr;

use super::cursor::{Cursor, ParseError, Parsed};
use super::{facts, implied_terminator, named, second_block_keyword};
use crate::abi::MAX_TILE_LANES;
use crate::ir::op::Opcode;
use crate::ir::{
    Access, Addressing, AtomicOp, Block, Builder, Cause, Comparison, Constant, Description, Dot,
};
use crate::ir::{
    Factor, Fault, Inst, Kernel, Label, Lanes, Live, Location, Op, ParseCacheError, Permutation,
};
use crate::ir::{Matrix, Query, Reduction, Scalar, Scope, Shape, Slot, Source, SpinStep, Type, Until, Value};

/// How deep blocks may nest. The parser recurses, and deeper text could overflow the stack.
const MAX_DEPTH: usize = 200;

const SCOPES: [Scope; 3] = [Scope::Program, Scope::Device, Scope::System];
const REDUCTIONS: [Reduction; 3] = [Reduction::Sum, Reduction::Min, Reduction::Max];
const COMPARISONS: [Comparison; 6] =
    [Comparison::Eq, Comparison::Ne, Comparison::Lt, Comparison::Le, Comparison::Gt, Comparison::Ge];

/// Reads one kernel, as `{}` or `{:#}` prints it. The result may still fail to [`verify`](crate::ir::verify()).
///
/// A fault that a library defines keeps its name, which is leaked, but loses its message.
impl FromStr for Kernel {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        let (values, labels, slots) = Default::default();
        Parser { text: Cursor::new(text), builder: Builder::default(), values, labels, slots }.kernel()
    }
}

struct Parser<'a> {
    text: Cursor<'a>,
    builder: Builder,
    /// By their tokens, such as `%x.1`.
    values: HashMap<&'a str, Value>,
    /// By their tokens, such as `@0`.
    labels: HashMap<&'a str, Label>,
    /// The slots of the latest pipeline.
    slots: Vec<Slot>,
}

/// The token of a value that is being defined, and its type.
type Definition<'a> = (&'a str, Type);

impl<'a> Parser<'a> {
    fn kernel(mut self) -> Parsed<Kernel> {
        self.text.next_line()?;
        self.text.expect("kernel")?;
        self.title()?;
        let location = self.location()?.unwrap_or(Location { file: "<text>".into(), line: 1 });
        self.builder.kernel.locations.push(location);
        self.builder.kernel.params = self.parenthesized(|this| {
            let param = this.definition()?;
            this.define(param)
        })?;
        self.builder.kernel.body = self.block(0)?;
        if self.text.next_line()? {
            return Err(self.text.expected("the end of the text"));
        }
        Ok(self.builder.finish())
    }

    /// Reads `name` or `name<A = 1, B = 2>`. An argument is any `Debug` text, so only the parameters mark its end.
    fn title(&mut self) -> Parsed {
        let name = self.text.advance(self.text.rest.find(['<', '(']).unwrap_or(self.text.rest.len()));
        self.builder.kernel.name = self.text.unescape(name.trim_end())?;
        if !self.text.eat("<") {
            return Ok(());
        }
        let end = [">(%", ">()"].into_iter().filter_map(|end| self.text.rest.find(end)).min();
        let end = end.ok_or_else(|| self.text.expected("arguments that end with `>(`"))?;
        let arguments = &mut self.builder.kernel.specialization;
        for piece in self.text.advance(end).split(", ") {
            match (piece.split_once(" = "), arguments.last_mut()) {
                (Some((name, value)), _) => {
                    arguments.push((self.text.unescape(name)?, self.text.unescape(value)?))
                }
                (None, Some((_, value))) => *value += &format!(", {}", self.text.unescape(piece)?),
                (None, None) => return Err(self.text.unexpected(piece, "`NAME = VALUE`")),
            }
        }
        self.text.expect(">")
    }

    /// Removes the line's comment. Returns the location that it gives, if it is `file:7` or `line 7`.
    fn location(&mut self) -> Parsed<Option<Location>> {
        let Some(comment) = self.text.comment() else { return Ok(None) };
        let (file, line) = match (comment.rsplit_once(':'), self.builder.kernel.locations.first()) {
            (Some((file, line)), _) if line.parse::<u32>().is_ok() => (self.text.unescape(file)?, line),
            (_, Some(own)) if let Some(line) = comment.strip_prefix("line ") => (own.file.clone(), line),
            _ => return Ok(None),
        };
        Ok(line.parse().ok().map(|line| Location { file, line }))
    }

    fn block(&mut self, depth: usize) -> Parsed<Block> {
        let (brace, mut block) = (self.text.rest, Block::new());
        self.text.expect("{")?;
        if depth > MAX_DEPTH {
            return Err(self.text.error(brace, format!("blocks nest more than {MAX_DEPTH} deep")));
        }
        while self.text.next_line()? {
            if let Some(Location { file, line }) = self.location()? {
                self.builder.locate(&file, line);
            }
            if self.text.eat("}") {
                return Ok(block);
            }
            let is_header = depth == 0 && block.is_empty();
            if is_header && self.text.eat("threads") {
                self.builder.kernel.bounds.threads = Some(self.number("")?);
                continue;
            }
            if is_header && self.text.eat("registers") {
                self.builder.kernel.bounds.registers = Some(self.number("")?);
                continue;
            }
            if is_header && self.text.eat("assume") {
                let find = |token: &str| self.builder.kernel.param_of(*self.values.get(token)?);
                let fact = facts::parse(&mut self.text, find)?;
                self.builder.kernel.facts.push(fact);
                continue;
            }
            block.push(self.inst(depth)?);
        }
        Err(self.text.error(brace, "this block has no `}`".into()))
    }

    fn inst(&mut self, depth: usize) -> Parsed<Inst> {
        let (location, mut results) = (self.builder.location, Vec::new());
        if self.text.rest.starts_with('%') {
            results = self.list(Self::definition)?;
            self.text.expect("=")?;
        }
        let mut op = self.op()?;
        let implied = implied_terminator(&op).map(|op| Inst { op, results: Vec::new(), location });
        let (second, is_pipeline) = (second_block_keyword(&op), matches!(op, Op::Pipeline { .. }));
        for (index, block) in op.blocks_mut().into_iter().enumerate() {
            if index == 0 || self.text.eat(second) {
                *block = self.block(depth + 1)?;
            }
            let is_producer = is_pipeline && index == 1;
            if !is_producer && !block.last().is_some_and(|last| last.op.is_terminator()) {
                block.extend(implied.clone());
            }
        }
        let resolve = if let Op::Fused { .. } = op { Self::result_of_group } else { Self::define };
        let results = results.into_iter().map(|result| resolve(self, result)).collect::<Parsed<_>>()?;
        Ok(Inst { op, results, location })
    }

    /// Reads an operation up to its first block, and leaves its blocks empty.
    fn op(&mut self) -> Parsed<Op> {
        let name = self.text.token("");
        Ok(match name.parse() {
            _ if let Ok(op) = name.parse() => Op::Unary(op, self.value("")?),
            _ if let Ok(op) = name.parse() => Op::Binary(op, self.value("")?, self.value(",")?),
            _ if let Some(comparison) = named(name, COMPARISONS) => {
                Op::Compare(comparison, self.value("")?, self.value(",")?)
            }
            _ if let Ok(mut query) = name.parse() => {
                if let Query::ProgramId(axis) | Query::ProgramCount(axis) = &mut query {
                    *axis = self.text.word("", "an axis of the grid")?;
                }
                Op::Query(query)
            }
            Err(_) | Ok(Opcode::Query | Opcode::Unary | Opcode::Binary | Opcode::Compare) => {
                return Err(self.text.unexpected(name, "an operation"));
            }
            Ok(Opcode::Ring) => Op::Ring,
            Ok(Opcode::RingCounters) => Op::RingCounters,
            Ok(Opcode::Clock) => Op::Clock,
            Ok(Opcode::Reach) => Op::Reach(self.value("")?),
            Ok(Opcode::LacksAtomics) => Op::LacksAtomics(self.value("")?),
            Ok(Opcode::Translate) => Op::Translate { address: self.value("")?, rank: self.value("to rank")? },
            Ok(Opcode::Offset) => {
                Op::Offset { address: self.value("")?, index: self.value("by")?, element: self.scalar("")? }
            }
            Ok(Opcode::Disjoint) => Op::Disjoint([self.range("")?, self.range(",")?]),
            Ok(Opcode::Fma) => Op::Fma(self.value("")?, self.value(",")?, self.value(",")?),
            Ok(Opcode::Cast) => Op::Cast(self.value("")?),
            Ok(Opcode::Bitcast) => Op::Bitcast(self.value("")?),
            Ok(Opcode::Select) => {
                Op::Select { condition: self.value("")?, then: self.value(",")?, otherwise: self.value(",")? }
            }
            Ok(Opcode::Iota) => Op::Iota(self.text.word("", "`rows` or `cols`")?),
            Ok(Opcode::Within) => Op::Within { rows: self.value("")?, cols: self.value("x")? },
            Ok(Opcode::Permute) => self.permute()?,
            Ok(Opcode::Repack) => Op::Repack { tile: self.value("")?, from: self.shape("of")? },
            Ok(Opcode::Reduce) => {
                let (reduction, tile) = (self.text.one_of(".", REDUCTIONS)?, self.value("")?);
                let shape = self.shape("of")?;
                let along =
                    self.text.eat("along").then(|| self.text.word("", "`rows` or `cols`")).transpose()?;
                Op::Reduce { reduction, along, tile, shape, live: self.live(shape)? }
            }
            Ok(Opcode::Dot) => {
                let ((element, a), (other, b)) = (self.factor("(")?, self.factor("by (")?);
                if element != other {
                    return Err(self
                        .text
                        .error(name, format!("the factors are of {element} and of {other}")));
                }
                Op::Dot(Dot { element, a, b, acc: self.value("onto")? })
            }
            Ok(Opcode::Load) => Op::Load { cache: self.cache()?, access: self.access("")? },
            Ok(Opcode::Store) => {
                Op::Store { cache: self.cache()?, value: self.value("")?, access: self.access("to")? }
            }
            Ok(Opcode::Atomic) => self.atomic()?,
            Ok(Opcode::Fence) => Op::Fence {
                ordering: self.text.word(".", "an ordering")?,
                scope: self.text.one_of(".", SCOPES)?,
            },
            Ok(Opcode::Wait) => {
                let (scope, address) = (self.text.one_of(".", SCOPES)?, self.value("at")?);
                let (until, value) = (self.until()?, self.value("")?);
                let cause = if self.text.eat("else") { self.cause("")? } else { Cause::Timeout };
                Op::Wait { address, until, value, scope, timeout: self.builder.fault_site(cause) }
            }
            Ok(Opcode::Poll) => Op::Poll {
                ordering: self.text.word(".", "an ordering")?,
                quorum: self.text.word("", "`all` or `any`")?,
                access: self.access("")?,
                until: self.until()?,
                value: self.value("")?,
            },
            Ok(Opcode::Spin) => {
                let mut step = self.text.word(".", "a step of a spin loop")?;
                // The number only pairs up the steps of one loop, so it need not be that loop's label here.
                let repeated = Label(self.number("#")?);
                match &mut step {
                    SpinStep::Read(value) => *value = self.value("")?,
                    SpinStep::Repeat(site) => *site = self.builder.fault_site(Cause::Stalled),
                    SpinStep::Enter | SpinStep::Progress => {}
                }
                Op::Spin { repeated, step }
            }
            Ok(Opcode::Check) => Op::Check { failed: self.value("if")?, fault: self.fault("with")? },
            Ok(Opcode::Report) => {
                let (fault, failed) = (self.fault("")?, self.value("if")?);
                let shape = self.text.eat("in").then(|| self.shape("")).transpose()?;
                let lanes = shape.map(|shape| Ok((shape, self.live(shape)?))).transpose()?;
                Op::Report { failed, lanes, fault }
            }
            Ok(Opcode::LeaveIfFaulted) => Op::LeaveIfFaulted,
            Ok(Opcode::Scope) => Op::Scope { label: self.new_label()?, body: vec![] },
            Ok(Opcode::If) => Op::If {
                label: self.new_label()?,
                condition: self.value("")?,
                then: vec![],
                otherwise: vec![],
            },
            Ok(Opcode::Loop) => {
                let label = self.new_label()?;
                let carried = self.parenthesized(|this| {
                    let (param, init) = (this.definition()?, this.value("=")?);
                    Ok((this.define(param)?, init))
                })?;
                let (params, inits) = carried.into_iter().unzip();
                Op::Loop { label, params, inits, body: vec![] }
            }
            Ok(Opcode::Break) => Op::Break { label: self.target()?, values: self.passed()? },
            Ok(Opcode::Continue) => Op::Continue { label: self.target()?, values: self.passed()? },
            Ok(Opcode::Return) => Op::Return,
            Ok(Opcode::Fused) => Op::Fused {
                shape: self.shape("")?,
                independent: self.condition(", one pass if")?,
                body: vec![],
            },
            Ok(Opcode::Barrier) => Op::Barrier,
            Ok(Opcode::Pipeline) => self.pipeline()?,
            Ok(Opcode::Fetch) => Op::Fetch {
                cache: self.cache()?,
                is_whole: self.text.eat("whole"),
                slot: self.slot()?,
                access: self.access("from")?,
            },
            Ok(Opcode::Describe) => {
                let (slot, rows, cols) = (self.slot()?, self.value("as")?, self.value("x")?);
                Op::Describe {
                    slot,
                    matrix: Matrix { base: self.value("at")?, stride: self.value(", stride")?, rows, cols },
                }
            }
            Ok(Opcode::FetchBox) => {
                Op::FetchBox { slot: self.slot()?, row: self.value("at")?, col: self.value(",")? }
            }
            Ok(Opcode::Reserve) => Op::Reserve,
            Ok(Opcode::Commit) => Op::Commit,
            Ok(Opcode::Await) => Op::Await,
            Ok(Opcode::Drain) => Op::Drain,
            Ok(Opcode::Take) => Op::Take(self.slot()?),
        })
    }

    fn pipeline(&mut self) -> Parsed<Op> {
        let label = self.new_label()?;
        let tiles = self.parenthesized(|this| Ok((this.scalar("")?, this.shape("")?)))?;
        let slot = |(index, (element, shape))| Slot { pipeline: label, index, element, shape };
        self.slots = (0..).zip(tiles).map(slot).collect();
        Ok(Op::Pipeline {
            label,
            lead: self.number("lead")?,
            slots: self.slots.clone(),
            producer: vec![],
            body: vec![],
        })
    }

    fn slot(&mut self) -> Parsed<Slot> {
        let token = self.text.token("$");
        let slot = token.strip_prefix('$').and_then(|index| self.slots.get(index.parse::<usize>().ok()?));
        slot.copied().ok_or_else(|| self.text.unexpected(token, "a slot of a pipeline"))
    }

    fn permute(&mut self) -> Parsed<Op> {
        let (tile, offset) = (self.value("")?, self.number("[")?);
        let by = Permutation { offset, row_step: self.number("+")?, col_step: self.number("* row +")? };
        self.text.expect("* col ]")?;
        let implied = self.builder.kernel.type_of(tile).shape.unwrap_or(Shape::line(MAX_TILE_LANES as u32));
        Ok(Op::Permute { tile, by, from: if self.text.eat("of") { self.shape("")? } else { implied } })
    }

    fn atomic(&mut self) -> Parsed<Op> {
        let (ordering, scope) = (self.text.word(".", "an ordering")?, self.text.one_of(".", SCOPES)?);
        let mut op: AtomicOp = self.text.word("", "an atomic operation")?;
        let operands = ["", ","][..op.operands().len()].iter().map(|phrase| self.value(phrase));
        let mut operands = operands.collect::<Parsed<Vec<_>>>()?;
        op.for_each_operand_mut(&mut |operand| *operand = operands.remove(0));
        let access = self.access(if op == AtomicOp::Load { "" } else { "on" })?;
        Ok(Op::Atomic { access, op, ordering, scope })
    }

    fn until(&mut self) -> Parsed<Until> {
        self.text.expect("until")?;
        if self.text.eat("bits (") {
            let mask = self.text.word("", "a 64-bit number")?;
            return self.text.expect(")").map(|()| Until::Bits(mask));
        }
        let token = self.text.token("");
        let until = named(token, COMPARISONS).map(Until::Holds).or(named(token, [Until::Reached]));
        until.ok_or_else(|| self.text.unexpected(token, "one of eq, ne, lt, le, gt, ge, reached, bits"))
    }

    // The methods below that take a `phrase` expect it first. It may be empty.

    fn range(&mut self, phrase: &str) -> Parsed<(Value, Value)> {
        let bytes = self.value(phrase)?;
        Ok((self.value("bytes at")?, bytes))
    }

    fn access(&mut self, phrase: &str) -> Parsed<Access> {
        let (Type { scalar: element, shape }, base) = (self.ty(phrase)?, self.value("at")?);
        let Some(shape) = shape else { return Ok(Access { element, base, lanes: None }) };
        let addressing = if self.text.eat("[") {
            let indices = self.value("")?;
            self.text.expect("]")?;
            Addressing::Indexed { indices }
        } else if shape.rows == 1 {
            Addressing::Rows { stride: self.builder.constant(0_u64) }
        } else {
            Addressing::Rows { stride: self.value(", stride")? }
        };
        Ok(Access { element, base, lanes: Some(Lanes { shape, addressing, live: self.live(shape)? }) })
    }

    /// Reads a factor of a product up to its closing parenthesis, and returns its element type too.
    fn factor(&mut self, phrase: &str) -> Parsed<(Scalar, Factor)> {
        self.text.expect(phrase)?;
        let (element, shape, source) = if self.text.eat("load") {
            let (cache, element, shape) = (self.cache()?, self.scalar("")?, self.shape("")?);
            (
                element,
                shape,
                Source::Memory { base: self.value("at")?, stride: self.value(", stride")?, cache },
            )
        } else if self.text.eat("shared") {
            let slot = self.slot()?;
            (slot.element, slot.shape, Source::Shared(slot))
        } else {
            let tile = self.value("")?;
            (self.builder.scalar_of(tile), self.shape("of")?, Source::Tile(tile))
        };
        let [rows, cols] = self.extent(shape)?;
        let is_transposed = self.text.eat(", transposed");
        let (shape, rows, cols) =
            if is_transposed { (shape.transposed(), cols, rows) } else { (shape, rows, cols) };
        self.text.expect(")")?;
        Ok((element, Factor { source, shape, rows, cols, is_transposed }))
    }

    fn cache<T: FromStr<Err = ParseCacheError> + Default>(&mut self) -> Parsed<T> {
        if !self.text.rest.starts_with('.') {
            return Ok(T::default());
        }
        let token = self.text.token(".");
        token.parse().map_err(|error| self.text.error(token, format!("{error}")))
    }

    fn live(&mut self, shape: Shape) -> Parsed<Live> {
        let [rows, cols] = self.extent(shape)?;
        Ok(Live { rows, cols, mask: self.condition(", mask")? })
    }

    /// Reads the counts of live rows and columns. Those that are omitted are the shape's.
    fn extent(&mut self, shape: Shape) -> Parsed<[Value; 2]> {
        let [rows, cols] = [shape.rows, shape.cols].map(|size| self.builder.constant(u64::from(size)));
        if !self.text.eat(", live") {
            return Ok([rows, cols]);
        }
        let first = self.value("")?;
        Ok(if shape.rows > 1 || self.text.rest.starts_with('x') {
            [first, self.value("x")?]
        } else {
            [rows, first]
        })
    }

    /// Reads the value after `phrase`. Without `phrase`, the value is `true`.
    fn condition(&mut self, phrase: &str) -> Parsed<Value> {
        if self.text.eat(phrase) { self.value("") } else { Ok(self.builder.constant(true)) }
    }

    fn fault(&mut self, phrase: &str) -> Parsed<Fault> {
        let (cause, mut details) = (self.cause(phrase)?, [self.builder.constant(0_u64); 2]);
        if self.text.eat("(") {
            details = [self.value("")?, self.value(",")?];
            self.text.expect(")")?;
        }
        Ok(self.builder.fault(cause, details))
    }

    fn cause(&mut self, phrase: &str) -> Parsed<Cause> {
        fn described(name: String) -> Description {
            Description {
                name: name.leak(),
                describe: |[a, b]| format!("a fault with the details {a} and {b}"),
            }
        }
        self.text.expect(phrase)?;
        let with_name: fn(String) -> Cause = match self.text.token("") {
            "assertion" => Cause::Assertion,
            "described" => |name| Cause::Described(described(name)),
            "described_timeout" => |name| Cause::DescribedTimeout(described(name)),
            "link_without_atomics" => |name| Cause::LinkWithoutAtomics(name.leak()),
            token if let Some(cause) = named(token, Cause::FIELDLESS) => return Ok(cause),
            token => return Err(self.text.unexpected(token, "the cause of a fault")),
        };
        self.text.expect("(")?;
        let name = self.text.token("");
        let name = self.text.unquote(name)?;
        self.text.expect(")").map(|()| with_name(name))
    }

    fn number(&mut self, phrase: &str) -> Parsed<u32> {
        self.text.word(phrase, "a 32-bit number")
    }

    fn scalar(&mut self, phrase: &str) -> Parsed<Scalar> {
        self.text.word(phrase, "an element type")
    }

    fn shape(&mut self, phrase: &str) -> Parsed<Shape> {
        self.text.expect(phrase)?;
        let first = self.number("[")?;
        let shape = if self.text.eat(",") {
            Shape { rows: first, cols: self.number("")? }
        } else {
            Shape::line(first)
        };
        self.text.expect("]").map(|()| shape)
    }

    fn ty(&mut self, phrase: &str) -> Parsed<Type> {
        let scalar = self.scalar(phrase)?;
        Ok(Type { scalar, shape: self.text.rest.starts_with('[').then(|| self.shape("")).transpose()? })
    }

    /// Reads an operand: a value that an earlier line has defined, or a constant.
    fn value(&mut self, phrase: &str) -> Parsed<Value> {
        self.text.expect(phrase)?;
        let token = self.text.token("%.-");
        match (self.values.get(token), constant(token)) {
            (Some(&value), _) => Ok(value),
            (_, Some(constant)) => Ok(self.builder.constant(constant)),
            _ if token.starts_with('%') => Err(self.text.misnamed(token, "is not defined")),
            _ => Err(self.text.unexpected(token, "a value, or a constant that fits its type")),
        }
    }

    fn definition(&mut self) -> Parsed<Definition<'a>> {
        let token = self.text.token("%.");
        if token.len() < 2 || !token.starts_with('%') {
            return Err(self.text.unexpected(token, "a name that starts with `%`"));
        }
        Ok((token, self.ty(":")?))
    }

    fn define(&mut self, (token, ty): Definition<'a>) -> Parsed<Value> {
        let value = self.builder.kernel.new_value(ty);
        if self.values.insert(token, value).is_some() {
            return Err(self.text.misnamed(token, "is defined twice"));
        }
        // A number at the end only tells values apart, and is no part of the name.
        let is_number = |text: &str| text.chars().all(|letter| letter.is_ascii_digit());
        match token[1..].rsplit_once('.').filter(|(_, last)| is_number(last)).map_or(&token[1..], |it| it.0) {
            name if is_number(name) => {}
            name if name.starts_with('"') => self.builder.name(value, &self.text.unquote(name)?),
            name => self.builder.name(value, name),
        }
        Ok(value)
    }

    /// Finds a result of a fused group, which the group's body has defined.
    fn result_of_group(&mut self, (token, ty): Definition<'a>) -> Parsed<Value> {
        let value = self.values.get(token).filter(|&&value| self.builder.kernel.type_of(value) == ty);
        value.copied().ok_or_else(|| self.text.misnamed(token, &format!("is no {ty} of the group's body")))
    }

    /// Reads the label of a construct. The text omits a label that no branch targets.
    fn new_label(&mut self) -> Parsed<Label> {
        let label = self.builder.kernel.new_label();
        match self.text.rest.starts_with('@').then(|| self.text.token("@")) {
            Some(token) if self.labels.insert(token, label).is_some() => {
                Err(self.text.misnamed(token, "is defined twice"))
            }
            _ => Ok(label),
        }
    }

    fn target(&mut self) -> Parsed<Label> {
        let token = self.text.token("@");
        self.labels.get(token).copied().ok_or_else(|| self.text.unexpected(token, "the label of a construct"))
    }

    /// Reads the values that a branch passes.
    fn passed(&mut self) -> Parsed<Vec<Value>> {
        if self.text.rest.is_empty() { Ok(Vec::new()) } else { self.list(|this| this.value("")) }
    }

    /// Reads one or more items, with commas between them.
    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.text.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn parenthesized<T>(&mut self, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.text.expect("(")?;
        let items = if self.text.rest.starts_with(')') { Vec::new() } else { self.list(item)? };
        self.text.expect(")").map(|()| items)
    }
}

/// Reads a literal, such as `true`, `64`, `-1_i8` or `0.5_f32`. A hexadecimal literal gives the bits of any type.
fn constant(token: &str) -> Option<Constant> {
    if let Ok(truth) = token.parse::<bool>() {
        return Some(truth.into());
    }
    let (digits, suffix) = token.split_once('_').unwrap_or((token, "u64"));
    let scalar = suffix.parse().ok().filter(|&scalar| scalar != Scalar::Bool)?;
    let of_bits = |bits| Some(Constant::new(scalar, bits)).filter(|constant| constant.bits == bits);
    match digits.strip_prefix("0x") {
        Some(digits) => of_bits(u128::from_str_radix(digits, 16).ok()?),
        None if scalar == Scalar::F64 => Some(Constant::rounded(scalar, digits.parse().ok()?)),
        None if scalar.is_float() => Some(Constant::rounded(scalar, digits.parse::<f32>().ok()?.into())),
        None if scalar.is_signed() => {
            let number: i128 = digits.parse().ok()?;
            Some(Constant::new(scalar, number as u128)).filter(|constant| constant.signed() == number)
        }
        None => of_bits(digits.parse().ok()?),
    }
}

//! Makes a random kernel and its inputs. As in the front end's IR, each tile carries its live lanes and each
//! access is cut to its view.

mod arithmetic;
mod control;
mod matrices;
mod memory;
mod products;

use iris_compiler::ir::Scalar::*;
use iris_compiler::ir::{
    BinaryOp, Builder, Cause, LaunchBounds, Live, Location, Op, Query, Scalar, Shape, Type, Value,
};

use crate::case::{Case, HEAP_BYTES, Pattern, RANK, RESULTS_AT};
use crate::random::Random;
pub use products::generate_products;

const NUMBERS: [Scalar; 14] = [I8, I16, I32, I64, I128, U8, U16, U32, U64, U128, F16, BF16, F32, F64];
const WIDTHS: [u32; 20] = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 32, 33, 64, 65, 100, 128, 257, 1024, 1500];
const SIDES: [u32; 10] = [1, 2, 3, 4, 5, 8, 9, 16, 19, 32];
/// Too large for a GPU thread's registers, and slow to interpret, so they are rare.
const LARGE: [Shape; 4] =
    [Shape::line(4096), Shape::line(9001), Shape { rows: 64, cols: 64 }, Shape { rows: 37, cols: 130 }];
/// The longest view. With any offset and stride that is generated, it stays inside its heap.
const VIEW_BYTES: u64 = 24 << 10;

/// What a kernel is made of.
#[derive(Clone, Copy, PartialEq)]
enum Mix {
    /// Mostly tiles, and no [swaps](Generator::swap).
    Tiles,
    TilesAndSwaps,
    /// No tiles. A GPU runs such a kernel on one thread, so no barrier or test of lanes keeps its accesses in order.
    ScalarsAndSwaps,
}

/// Consecutive seeds get different mixes, so that even a few cases cover all three.
pub fn generate(seed: u64) -> Case {
    let mix = [Mix::Tiles, Mix::TilesAndSwaps, Mix::ScalarsAndSwaps][(seed % 3) as usize];
    let mut generator = Generator::new(seed, mix);
    generator.statements();
    let grid = generator.random.pick(&[[1, 1, 1], [1, 1, 1], [1, 1, 1], [3, 1, 1], [1, 2, 1], [2, 1, 2]]);
    if generator.random.percent(30) {
        // Any limit changes how a GPU keeps scalars, and this one forces no spill.
        let threads = generator.random.pick(&[None, None, Some(64), Some(512)]);
        generator.builder.kernel.bounds = LaunchBounds { threads, registers: Some(255) };
    }
    let pattern = Pattern { seed: generator.random.0, scalars: generator.scalars.clone(), is_small: false };
    generator.finish(grid, pattern)
}

/// A value as the user sees it.
#[derive(Clone, Copy)]
struct Variable {
    value: Value,
    /// The type that the user sees. It differs from the value's own where a scalar stands for a tile.
    ty: Type,
    live: Option<Live>,
}

struct Generator {
    mix: Mix,
    random: Random,
    builder: Builder,
    args: Vec<u64>,
    /// The few types and shapes that this kernel favours, so that one operation's result often suits the next.
    scalars: Vec<Scalar>,
    shapes: Vec<Shape>,
    /// The address and the length in bytes of each view. They often overlap.
    views: Vec<(Value, Value)>,
    /// Small `u64` scalars that the passes cannot know.
    indices: Vec<Value>,
    results: Value,
    result_bytes: u64,
    variables: Vec<Variable>,
    enclosing: Vec<control::Construct>,
    statements_left: u64,
    line: u32,
}

impl Generator {
    fn new(seed: u64, mix: Mix) -> Self {
        let mut random = Random(seed);
        let mut builder = Builder::new("random", Location { file: "random.rs".into(), line: 1 });
        let results = builder.param("results", Ptr);
        let mut args = vec![RESULTS_AT];
        let mut param = |name: &str, scalar, bits| {
            args.push(bits);
            builder.param(name, scalar)
        };
        let views = ["a", "b", "c"].map(|name| {
            let address = RANK * HEAP_BYTES + random.pick(&[0, 0, 16, 64, 272, 4096]);
            let bytes = if random.percent(70) { VIEW_BYTES } else { random.below(600) };
            (param(name, Ptr, address), param("bytes", U64, bytes))
        });
        let indices = [2, 3, 9, 50].map(|bound| param("index", U64, random.below(bound)));
        let mut scalars: Vec<_> = (0..=random.below(3)).map(|_| random.pick(&NUMBERS)).collect();
        scalars.push(random.pick(&[Bool, U32, I32, U64, F32]));
        let variables = scalars.iter().filter(|scalar| scalar.bytes() <= 8).map(|&scalar| {
            let value = param("x", scalar, random.constant(scalar).bits as u64);
            Variable { value, ty: scalar.into(), live: None }
        });
        let variables = variables.collect();
        let shape = |random: &mut Random| match random.below(100) {
            0 | 1 => random.pick(&LARGE),
            2..60 => Shape::line(random.pick(&WIDTHS)),
            _ => Shape { rows: random.pick(&SIDES), cols: random.pick(&SIDES) },
        };
        let shapes = (0..=random.below(3) / 2).map(|_| shape(&mut random)).collect();
        Self {
            mix,
            statements_left: 3 + random.below(25),
            random,
            builder,
            args,
            scalars,
            shapes,
            views: views.into(),
            indices: indices.into(),
            results,
            result_bytes: 0,
            variables,
            enclosing: Vec::new(),
            line: 1,
        }
    }

    fn finish(self, grid: [u32; 3], pattern: Pattern) -> Case {
        let memory = pattern.fill((RESULTS_AT + self.result_bytes + 1024) as usize);
        Case { kernel: self.builder.finish(), args: self.args, grid, memory, pattern }
    }

    /// Appends some statements, and stores many of the variables that they define.
    fn statements(&mut self) {
        let outer = self.variables.len();
        let most = if self.enclosing.is_empty() { u64::MAX } else { self.random.below(6) };
        for _ in 0..most {
            let Some(left) = self.statements_left.checked_sub(1) else { break };
            self.statements_left = left;
            self.line += 1;
            self.builder.locate("random.rs", self.line);
            self.statement();
        }
        for index in outer..self.variables.len() {
            if index + 1 == self.variables.len() || self.random.percent(45) {
                self.show(self.variables[index]);
            }
        }
    }

    fn statement(&mut self) {
        let ty = self.any_type();
        if self.mix != Mix::Tiles && self.random.percent(20) {
            return self.swap(ty);
        }
        let defined = match self.random.below(100) {
            50..61 if self.mix == Mix::ScalarsAndSwaps => Some(self.load(ty)),
            0..42 => Some(self.arithmetic(ty)),
            42..50 => Some(self.load(ty)),
            50..56 => Some(self.reduce()),
            56..60 => Some(self.permute()),
            60 => Some(self.repack()),
            61..66 => return self.store(ty),
            66..69 => return self.update(ty),
            69..75 => return self.put(ty),
            75..79 => self.atomic(ty.shape),
            79 => ty.shape.map(|shape| self.poll(shape)),
            80..82 => self.synchronize(),
            82..86 => return self.fault(ty.shape),
            86 | 87 => Some(self.addresses()),
            _ => return self.construct(),
        };
        self.variables.extend(defined);
    }

    fn fault(&mut self, shape: Option<Shape>) {
        let conditions = [(); 2].map(|()| self.operand(Type { scalar: Bool, shape }));
        let detail = self.operand(Type { scalar: U64, shape });
        let failed = self.builder.binary(BinaryOp::And, conditions[0].value, conditions[1].value);
        let live = self.intersection(shape, &[conditions[0], conditions[1], detail]);
        for _ in 0..=self.random.below(2) {
            let (cause, index) = (Cause::Assertion(format!("{}", self.random.below(100))), self.index());
            let fault = self.builder.fault(cause, [detail.value, index]);
            let stops = shape.is_none() && self.random.percent(50);
            let lanes = shape.zip(live);
            self.builder.effect(if stops {
                Op::Check { failed, fault }
            } else {
                Op::Report { failed, lanes, fault }
            });
        }
    }

    /// A random type, which is often that of a recent variable.
    fn any_type(&mut self) -> Type {
        if let Some(recent) = self.recent(|_| true).filter(|_| self.random.percent(50)) {
            return recent.ty;
        }
        let is_tile = self.mix != Mix::ScalarsAndSwaps && self.random.percent(75);
        let shape = is_tile.then(|| self.random.pick(&self.shapes));
        Type { scalar: self.any_scalar(), shape }
    }

    fn any_scalar(&mut self) -> Scalar {
        if self.random.percent(10) { self.random.pick(&NUMBERS) } else { self.random.pick(&self.scalars) }
    }

    fn recent(&mut self, suits: impl Fn(Type) -> bool) -> Option<Variable> {
        let suitable: Vec<_> =
            self.variables.iter().rev().filter(|known| suits(known.ty)).take(4).copied().collect();
        (!suitable.is_empty()).then(|| self.random.pick(&suitable))
    }

    /// A variable of type `ty`: a recent one, or a new one.
    fn operand(&mut self, ty: Type) -> Variable {
        if let Some(known) = self.recent(|other| other == ty).filter(|_| self.random.percent(75)) {
            return known;
        }
        match self.random.below(10) {
            0 | 1 => {
                let value = self.builder.constant(self.random.constant(ty.scalar));
                self.whole(value, ty)
            }
            2 if ty.shape.is_some() => {
                let value = self.operand(ty.scalar.into()).value;
                self.whole(value, ty)
            }
            3 | 4 => self.position(ty),
            5..8 if ty.scalar == Bool => self.comparison(ty.shape),
            5 => self.cast(ty),
            _ => self.load(ty),
        }
    }

    /// A variable with no dead lanes.
    fn whole(&mut self, value: Value, ty: Type) -> Variable {
        Variable { value, ty, live: ty.shape.map(|shape| self.all_lanes(shape)) }
    }

    fn all_lanes(&mut self, shape: Shape) -> Live {
        Live {
            rows: self.number(shape.rows),
            cols: self.number(shape.cols),
            mask: self.builder.constant(true),
        }
    }

    fn intersection(&mut self, shape: Option<Shape>, variables: &[Variable]) -> Option<Live> {
        let all = self.all_lanes(shape?);
        Some(
            variables
                .iter()
                .filter_map(|variable| variable.live)
                .reduce(|a, b| self.both(a, b))
                .unwrap_or(all),
        )
    }

    fn both(&mut self, a: Live, b: Live) -> Live {
        Live {
            rows: self.builder.binary(BinaryOp::Min, a.rows, b.rows),
            cols: self.builder.binary(BinaryOp::Min, a.cols, b.cols),
            mask: self.builder.binary(BinaryOp::And, a.mask, b.mask),
        }
    }

    /// A `u64` scalar below 64.
    fn index(&mut self) -> Value {
        match self.random.below(10) {
            0..3 => self.number(0u32),
            3 | 4 => self.builder.constant(self.random.pick(&[1u64, 1, 2, 3, 16, 33])),
            5 => {
                let axis = self.random.below(3) as u8;
                let queries =
                    [Query::ProgramId(axis), Query::ProgramCount(axis), Query::Rank, Query::WorldSize];
                self.builder.value(Op::Query(self.random.pick(&queries)), U64)
            }
            _ => self.random.pick(&self.indices),
        }
    }

    fn number(&mut self, number: impl Into<u64>) -> Value {
        self.builder.constant(number.into())
    }

    fn with_number(&mut self, op: BinaryOp, value: Value, number: impl Into<u64>) -> Value {
        let number = self.number(number);
        self.builder.binary(op, value, number)
    }
}

//! The kernels under test.

use iris_compiler::ir::*;

/// A builder with shorthands for memory.
pub struct Sketch(Builder);

impl std::ops::Deref for Sketch {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.0
    }
}

impl std::ops::DerefMut for Sketch {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.0
    }
}

/// Builds a kernel whose parameters have these types.
pub fn kernel<const N: usize>(params: [Scalar; N], body: impl FnOnce(&mut Sketch, [Value; N])) -> Kernel {
    let mut k = Sketch(Builder::new("test", Location { file: file!().into(), line: line!() }));
    let params = params.map(|scalar| k.param("p", scalar));
    body(&mut k, params);
    k.0.finish()
}

impl Sketch {
    pub fn number(&mut self, value: impl Into<u64>) -> Value {
        self.constant(value.into())
    }

    pub fn query(&mut self, query: Query) -> Value {
        self.value(Op::Query(query), Scalar::U64)
    }

    pub fn offset(&mut self, address: Value, element: Scalar, index: Value) -> Value {
        self.value(Op::Offset { address, element, index }, Scalar::Ptr)
    }

    pub fn iota(&mut self, scalar: Scalar, shape: Shape, axis: Axis) -> Value {
        self.value(Op::Iota(axis), Type { scalar, shape: Some(shape) })
    }

    pub fn all_of(&mut self, shape: Shape) -> Live {
        Live { rows: self.number(shape.rows), cols: self.number(shape.cols), mask: self.constant(true) }
    }

    /// A whole tile whose rows lie end to end.
    pub fn dense(&mut self, element: Scalar, base: Value, shape: Shape) -> Access {
        let (stride, live) = (self.number(shape.cols), self.all_of(shape));
        rows(element, base, shape, stride, live)
    }

    pub fn load(&mut self, access: Access) -> Value {
        self.value(Op::Load { access, cache: LoadCache::Default }, type_of(access))
    }

    pub fn store(&mut self, access: Access, value: Value) {
        self.effect(Op::Store { access, value, cache: StoreCache::Default });
    }

    /// Returns the old value, or for a store the operand.
    pub fn atomic(&mut self, access: Access, op: AtomicOp, ordering: Ordering, scope: Scope) -> Value {
        let atomic = Op::Atomic { access, op, ordering, scope };
        let AtomicOp::Store(value) = op else { return self.value(atomic, type_of(access)) };
        self.effect(atomic);
        value
    }

    pub fn wait_for(&mut self, address: Value, value: Value) -> Value {
        let (timeout, ty) = (self.fault_site(Cause::Timeout), self.scalar_of(value));
        self.value(
            Op::Wait { address, until: Comparison::Ge.into(), value, scope: Scope::System, timeout },
            ty,
        )
    }

    /// Runs `body` for each number from 1 to `count`, carrying values that start as `inits`.
    pub fn repeat<const N: usize>(
        &mut self,
        count: Value,
        inits: [Value; N],
        body: impl FnOnce(&mut Self, Value, [Value; N]) -> [Value; N],
    ) -> [Value; N] {
        let (label, inner, one) = (self.kernel.new_label(), self.kernel.new_label(), self.number(1_u64));
        let mut fresh = |model| {
            let ty = self.kernel.type_of(model);
            self.kernel.new_value(ty)
        };
        let (round, params, results) = (fresh(one), inits.map(&mut fresh), inits.map(&mut fresh));
        self.open_block();
        let values = body(self, round, params);
        let (condition, next) =
            (self.compare(Comparison::Ge, round, count), self.binary(BinaryOp::Add, round, one));
        let [then, otherwise] =
            [Op::Break { label, values: values.into() }, Op::Break { label: inner, values: vec![] }]
                .map(|op| vec![Inst { op, results: vec![], location: self.location }]);
        self.effect(Op::If { label: inner, condition, then, otherwise });
        self.effect(Op::Continue { label, values: [&[next], &values[..]].concat() });
        let (params, inits) = ([&[round], &params[..]].concat(), [&[one], &inits[..]].concat());
        let body = self.close_block();
        self.push(Op::Loop { label, params, inits, body }, results.into());
        results
    }
}

pub fn one(element: Scalar, base: Value) -> Access {
    Access { element, base, lanes: None }
}

pub fn rows(element: Scalar, base: Value, shape: Shape, stride: Value, live: Live) -> Access {
    Access { element, base, lanes: Some(Lanes { shape, addressing: Addressing::Rows { stride }, live }) }
}

fn type_of(access: Access) -> Type {
    Type { scalar: access.element, shape: access.lanes.map(|lanes| lanes.shape) }
}

/// `(source, destination, count)`: each program moves one tile to rank 1.
pub fn put(element: Scalar, lanes: u32, load: LoadCache, store: StoreCache) -> Kernel {
    kernel([Scalar::Ptr, Scalar::Ptr, Scalar::U64], |k, [source, destination, count]| {
        let (shape, size, rank) = (Shape::line(lanes), k.number(lanes), k.number(1_u64));
        let program = k.query(Query::ProgramId(0));
        let first = k.binary(BinaryOp::Mul, program, size);
        let left = k.binary(BinaryOp::SaturatingSub, count, first);
        let live = Live { cols: k.binary(BinaryOp::Min, left, size), ..k.all_of(shape) };
        let remote = k.value(Op::Translate { address: destination, rank }, Scalar::Ptr);
        let [from, to] =
            [source, remote].map(|base| rows(element, k.offset(base, element, first), shape, size, live));
        let value = k.value(Op::Load { access: from, cache: load }, type_of(from));
        k.effect(Op::Store { access: to, value, cache: store });
    })
}

/// `(source, destination, rows, cols, source stride, destination stride)`.
pub fn copy_block(element: Scalar, shape: Shape) -> Kernel {
    use Scalar::{Ptr, U64};
    kernel([Ptr, Ptr, U64, U64, U64, U64], |k, [source, destination, height, width, from, to]| {
        let live = Live { rows: height, cols: width, ..k.all_of(shape) };
        let tile = k.load(rows(element, source, shape, from, live));
        k.store(rows(element, destination, shape, to, live), tile);
    })
}

/// `(source, destination)`.
pub fn permute(element: Scalar, from: Shape, to: Shape, by: Permutation) -> Kernel {
    kernel([Scalar::Ptr; 2], |k, [source, destination]| {
        let (source, destination) = (k.dense(element, source, from), k.dense(element, destination, to));
        let tile = k.load(source);
        let moved = k.value(Op::Permute { tile, from, by }, type_of(destination));
        k.store(destination, moved);
    })
}

/// `(source, destination, rows, cols)`: stores the sum, the least and the greatest of the live lanes.
pub fn reductions(element: Scalar, shape: Shape) -> Kernel {
    kernel([Scalar::Ptr, Scalar::Ptr, Scalar::U64, Scalar::U64], |k, [source, destination, rows, cols]| {
        let (source, live) = (k.dense(element, source, shape), Live { rows, cols, ..k.all_of(shape) });
        let tile = k.load(source);
        for (reduction, index) in [Reduction::Sum, Reduction::Min, Reduction::Max].into_iter().zip(0_u64..) {
            let value = k.value(Op::Reduce { reduction, along: None, tile, shape, live }, element);
            let index = k.number(index);
            let place = k.offset(destination, element, index);
            k.store(one(element, place), value);
        }
    })
}

/// Makes an operation from its operand.
pub type MakeAtomic = fn(Value) -> AtomicOp;

pub const ATOMICS: [(&str, MakeAtomic); 11] = [
    ("load", |_| AtomicOp::Load),
    ("store", AtomicOp::Store),
    ("add", AtomicOp::Add),
    ("sub", AtomicOp::Sub),
    ("and", AtomicOp::And),
    ("or", AtomicOp::Or),
    ("xor", AtomicOp::Xor),
    ("min", AtomicOp::Min),
    ("max", AtomicOp::Max),
    ("exchange", AtomicOp::Exchange),
    ("compare_exchange", |x| AtomicOp::CompareExchange { expected: x, new: x }),
];

/// The orderings that the atomic operation of that name takes.
pub fn orderings(name: &str) -> &'static [Ordering] {
    use Ordering::*;
    match name {
        "load" => &[Relaxed, Acquire],
        "store" => &[Relaxed, Release],
        _ => &[Relaxed, Acquire, Release, AcqRel],
    }
}

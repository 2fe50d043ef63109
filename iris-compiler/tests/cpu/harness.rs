//! Builds kernels tersely, and runs them.

use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;
use std::{ptr, slice};

use iris_compiler::abi::{Environment, Status};
use iris_compiler::host::{Module, Scratch};
use iris_compiler::ir::*;
use iris_compiler::{Compiled, CpuLevel, Stage, Target};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

/// A kernel under construction.
pub struct Sketch(Builder);

impl Deref for Sketch {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.0
    }
}

impl DerefMut for Sketch {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.0
    }
}

/// A kernel that takes `P` addresses and then `N` numbers.
pub fn kernel<const P: usize, const N: usize>(
    body: impl FnOnce(&mut Sketch, [Value; P], [Value; N]),
) -> Kernel {
    let mut k = Sketch(Builder::new("probe", Location { file: "src/probe.rs".into(), line: 1 }));
    let pointers = std::array::from_fn(|_| k.param("address", Scalar::Ptr));
    let numbers = std::array::from_fn(|_| k.param("number", Scalar::U64));
    body(&mut k, pointers, numbers);
    k.0.finish()
}

impl Sketch {
    pub fn number(&mut self, number: u64) -> Value {
        self.constant(number)
    }

    pub fn of(&mut self, scalar: Scalar, bits: u128) -> Value {
        self.constant(Constant::new(scalar, bits))
    }

    pub fn with(&mut self, op: BinaryOp, left: Value, right: u64) -> Value {
        let right = self.of(self.scalar_of(left), right.into());
        self.binary(op, left, right)
    }

    pub fn program(&mut self, axis: u8) -> Value {
        self.value(Op::Query(Query::ProgramId(axis)), Scalar::U64)
    }

    pub fn iota(&mut self, axis: Axis, scalar: Scalar, shape: Shape) -> Value {
        self.value(Op::Iota(axis), Type { scalar, shape: Some(shape) })
    }

    pub fn offset(&mut self, address: Value, element: Scalar, index: Value) -> Value {
        self.value(Op::Offset { address, element, index }, Scalar::Ptr)
    }

    pub fn skip(&mut self, address: Value, element: Scalar, count: usize) -> Value {
        let index = self.number(count as u64);
        self.offset(address, element, index)
    }

    pub fn block(&mut self, shape: Shape, [rows, cols]: [Value; 2], stride: Value) -> Lanes {
        Lanes {
            shape,
            addressing: Addressing::Rows { stride },
            live: Live { rows, cols, mask: self.constant(true) },
        }
    }

    /// Every lane, with no gap between rows.
    pub fn whole(&mut self, shape: Shape) -> Lanes {
        let [rows, cols] = [shape.rows, shape.cols].map(|size| self.number(size.into()));
        self.block(shape, [rows, cols], cols)
    }

    /// The first `count` of `lanes` lanes.
    pub fn line(&mut self, lanes: u32, count: Value) -> Lanes {
        let [rows, stride] = [1, 0].map(|number| self.number(number));
        self.block(Shape::line(lanes), [rows, count], stride)
    }

    pub fn load(&mut self, element: Scalar, base: Value, lanes: impl Into<Option<Lanes>>) -> Value {
        let access = Access { element, base, lanes: lanes.into() };
        let ty = Type { scalar: element, shape: access.lanes.map(|lanes| lanes.shape) };
        self.value(Op::Load { access, cache: LoadCache::Default }, ty)
    }

    pub fn store(&mut self, base: Value, lanes: impl Into<Option<Lanes>>, value: Value) {
        self.store_with(StoreCache::Default, base, lanes, value);
    }

    pub fn store_with(
        &mut self,
        cache: StoreCache,
        base: Value,
        lanes: impl Into<Option<Lanes>>,
        value: Value,
    ) {
        let access = Access { element: self.scalar_of(value), base, lanes: lanes.into() };
        self.effect(Op::Store { access, value, cache });
    }

    pub fn reduce(&mut self, reduction: Reduction, tile: Value, Lanes { shape, live, .. }: Lanes) -> Value {
        let scalar = self.scalar_of(tile);
        self.value(Op::Reduce { reduction, along: None, tile, shape, live }, scalar)
    }

    /// The old value, unless it is a store.
    pub fn atomic(&mut self, access: Access, op: AtomicOp, ordering: Ordering) -> Option<Value> {
        let ty = Type { scalar: access.element, shape: access.lanes.map(|lanes| lanes.shape) };
        let result = (!matches!(op, AtomicOp::Store(_))).then(|| self.kernel.new_value(ty));
        self.push(Op::Atomic { access, op, ordering, scope: Scope::System }, result.into_iter().collect());
        result
    }

    pub fn signal(&mut self, base: Value, value: Value) {
        self.atomic(
            Access { element: Scalar::U64, base, lanes: None },
            AtomicOp::Store(value),
            Ordering::Release,
        );
    }

    pub fn wait(&mut self, address: Value, value: Value) -> Value {
        let timeout = self.fault_site(Cause::Timeout);
        self.value(
            Op::Wait { address, until: Comparison::Ge.into(), value, scope: Scope::System, timeout },
            Scalar::U64,
        )
    }

    /// A loop of `rounds` iterations. `round` takes the iteration's number and the state.
    pub fn repeat<const N: usize>(
        &mut self,
        rounds: Value,
        initial: [(Value, Type); N],
        round: impl FnOnce(&mut Self, Value, [Value; N]) -> [Value; N],
    ) -> [Value; N] {
        let (label, test) = (self.kernel.new_label(), self.kernel.new_label());
        let [state, results] = [(); 2].map(|()| initial.map(|(_, ty)| self.kernel.new_value(ty)));
        let (index, zero) = (self.kernel.new_value(Scalar::U64.into()), self.number(0));
        let only = |k: &mut Self, op| {
            k.open_block();
            k.effect(op);
            k.close_block()
        };
        self.open_block();
        let condition = self.compare(Comparison::Ge, index, rounds);
        let then = only(self, Op::Break { label, values: state.into() });
        let otherwise = only(self, Op::Break { label: test, values: Vec::new() });
        self.effect(Op::If { label: test, condition, then, otherwise });
        let next = round(self, index, state);
        let next_index = self.with(BinaryOp::Add, index, 1);
        self.effect(Op::Continue { label, values: [&[next_index], &next[..]].concat() });
        let body = self.close_block();
        let inits = [&[zero], &initial.map(|(value, _)| value)[..]].concat();
        self.push(Op::Loop { label, params: [&[index], &state[..]].concat(), inits, body }, results.into());
        results
    }
}

/// Copies `n` elements to `peer`, one tile in each program. The kernel takes the source, the destination, `n` and
/// `peer`.
pub fn put(element: Scalar, block: u32, cache: StoreCache) -> Kernel {
    kernel(|k, [from, to], [n, rank]| {
        k.locate("src/probe.rs", 10);
        let program = k.program(0);
        let at = k.with(BinaryOp::Mul, program, block.into());
        let rest = k.binary(BinaryOp::SaturatingSub, n, at);
        let count = k.with(BinaryOp::Min, rest, block.into());
        let lanes = k.line(block, count);
        let to = k.value(Op::Translate { address: to, rank }, Scalar::Ptr);
        let [from, to] = [from, to].map(|address| k.offset(address, element, at));
        k.locate("src/probe.rs", 11);
        let tile = k.load(element, from, lanes);
        k.locate("src/probe.rs", 12);
        k.store_with(cache, to, lanes, tile);
    })
}

/// Each program computes the softmax of one row of `f32`. The kernel takes the source, the destination and the length
/// of a row.
pub fn softmax(block: u32) -> Kernel {
    kernel(|k, [from, to], [n]| {
        let (row, lanes) = (k.program(0), k.line(block, n));
        let start = k.binary(BinaryOp::Mul, row, n);
        let [from, to] = [from, to].map(|address| k.offset(address, Scalar::F32, start));
        let tile = k.load(Scalar::F32, from, lanes);
        let greatest = k.reduce(Reduction::Max, tile, lanes);
        let shifted = k.binary(BinaryOp::Sub, tile, greatest);
        let weights = k.unary(UnaryOp::Exp, shifted);
        let total = k.reduce(Reduction::Sum, weights, lanes);
        let shares = k.binary(BinaryOp::Div, weights, total);
        k.store(to, lanes, shares);
    })
}

pub fn assembly(kernel: &Kernel, level: CpuLevel) -> String {
    crate::common::compiler().dump(kernel, Target::Cpu(level), Stage::Asm).unwrap()
}

/// The kernel, compiled for each level.
pub fn at_every_level(kernel: &Kernel) -> impl Iterator<Item = Runner> {
    CpuLevel::ALL.iter().filter(|level| level.runs_here()).map(|&level| Runner::new(kernel, level))
}

/// A loaded kernel, and a rank to run it on.
pub struct Runner {
    pub level: CpuLevel,
    pub environment: Box<Environment>,
    pub status: Box<Status>,
    module: Module,
}

impl Runner {
    pub fn new(kernel: &Kernel, level: CpuLevel) -> Self {
        Self::load(&crate::common::compiler().compile(kernel, Target::Cpu(level)).unwrap())
    }

    pub fn load(compiled: &Compiled) -> Self {
        // SAFETY: the compiler made it.
        let module = unsafe { Module::load(compiled) }.unwrap();
        let level = compiled.target.cpu_level().unwrap();
        let mut environment = Environment::zeroed();
        let status = Box::<Status>::default();
        environment.status = ptr::from_ref(&*status).expose_provenance() as u64;
        environment.world_size = 1;
        environment.timeout_ns = Duration::from_secs(120).as_nanos() as u64;
        Self { level, environment, status, module }
    }

    pub fn run(&self, args: &[u64]) {
        self.run_line(args, 1);
    }

    pub fn run_line(&self, args: &[u64], programs: usize) {
        self.run_range(args, [programs as u32, 1, 1], 0..programs as u64);
    }

    pub fn run_range(&self, args: &[u64], grid: [u32; 3], programs: Range<u64>) {
        // SAFETY: each test passes buffers that hold all that its kernel touches.
        unsafe { self.module.run(&self.environment, args, grid, programs, &mut Scratch::new()) }
    }

    /// The index of the fault's site, and its details.
    pub fn fault(&self) -> Option<(u32, [u64; 2])> {
        let site = self.status.fault.load(Acquire).checked_sub(1)?;
        Some((site, self.status.details.each_ref().map(|detail| detail.load(Acquire))))
    }
}

/// The argument for a buffer.
pub fn at<T>(buffer: &mut [T]) -> u64 {
    buffer.as_mut_ptr().expose_provenance() as u64
}

/// The low bytes of each number, packed and aligned as elements of `scalar` are.
pub struct Packed {
    words: Vec<u128>,
    size: usize,
}

impl Packed {
    pub fn new(scalar: Scalar, numbers: impl IntoIterator<Item = u128>) -> Self {
        let size = scalar.bytes() as usize;
        let bytes: Vec<_> =
            numbers.into_iter().flat_map(|number| number.to_le_bytes().into_iter().take(size)).collect();
        let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u128::from(byte));
        Self { words: bytes.chunks(16).map(word).collect(), size }
    }

    pub fn of_words(scalar: Scalar, words: &[u128]) -> Self {
        Self { words: words.into(), size: scalar.bytes() as usize }
    }

    pub fn at(&mut self) -> u64 {
        at(&mut self.words)
    }

    pub fn get(&self, index: usize) -> u128 {
        let start = index * self.size;
        (self.words[start / 16] >> (start % 16 * 8)) & (u128::MAX >> (128 - 8 * self.size))
    }
}

/// Bytes between two pages that cannot be touched.
pub struct Guarded(*mut u8);

impl Guarded {
    const PAGE: usize = 4096;
    pub const BYTES: usize = 8 * Self::PAGE;

    pub fn new() -> Self {
        // SAFETY: it maps new memory, and opens up only the middle of that.
        unsafe {
            let map = mmap_anonymous(
                ptr::null_mut(),
                Self::BYTES + 2 * Self::PAGE,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            );
            let start = map.unwrap().byte_add(Self::PAGE);
            mprotect(start, Self::BYTES, MprotectFlags::READ | MprotectFlags::WRITE).unwrap();
            Self(start.cast())
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: these bytes are mapped for as long as `self` lives.
        unsafe { slice::from_raw_parts_mut(self.0, Self::BYTES) }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: this is what `new` mapped, and nothing borrows it any more.
        unsafe { munmap(self.0.sub(Self::PAGE).cast(), Self::BYTES + 2 * Self::PAGE) }.unwrap();
    }
}

/// Well-mixed bits, the same on every run.
pub fn noise(seed: usize) -> u128 {
    let mixed = (seed as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let mixed = (mixed ^ mixed >> 67).wrapping_mul(0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645);
    mixed ^ mixed >> 64
}

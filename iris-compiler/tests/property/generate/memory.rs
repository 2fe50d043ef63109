//! Random accesses, local and remote.

use iris_compiler::ir::BinaryOp::{Add, And, Div, Min, Rem, SaturatingSub, Sub};
use iris_compiler::ir::Comparison::{Eq, Ge, Gt, Lt};
use iris_compiler::ir::Ordering::{AcqRel, Acquire, Relaxed, Release};
use iris_compiler::ir::Scalar::*;
use iris_compiler::ir::{
    Access, Addressing, AtomicOp, Cause, Lanes, Live, LoadCache, Op, Query, Scalar, Scope,
};
use iris_compiler::ir::{Quorum, Shape, StoreCache, Type, Until, Value};

use super::arithmetic::COMPARISONS;
use super::{Generator, Variable};

const SCOPES: [Scope; 3] = [Scope::Program, Scope::Device, Scope::System];
const WORDS: [Scalar; 4] = [I32, U32, I64, U64];

impl Generator {
    pub(super) fn load(&mut self, ty: Type) -> Variable {
        let (access, cache) = (self.access(ty), self.random.pick(LoadCache::ALL));
        let value = self.builder.value(Op::Load { access, cache }, ty);
        Variable { value, ty, live: access.lanes.map(|lanes| lanes.live) }
    }

    pub(super) fn store(&mut self, ty: Type) {
        let (source, access) = (self.operand(ty), self.access(ty));
        self.write(source, access);
    }

    pub(super) fn put(&mut self, ty: Type) {
        let (source, access) = (self.load(ty), self.access(ty));
        if let (Some(from), Some(to), true) = (source.live, access.lanes, self.random.percent(30)) {
            let failed = self.builder.compare(Gt, from.cols, to.live.cols);
            let fault = self.builder.fault(Cause::Overrun, [from.cols, to.live.cols]);
            self.builder.effect(Op::Report { failed, lanes: None, fault });
        }
        self.write(source, access);
    }

    /// Loads a tile and stores it changed at the same place. Either access may cover only the whole first row,
    /// which overlaps later rows of the other access if the stride is small.
    pub(super) fn update(&mut self, ty: Type) {
        let access = self.access(ty);
        let [source, target] = [(); 2].map(|()| {
            let mut access = access;
            if let Some(Lanes { shape, addressing: Addressing::Rows { .. }, live }) = &mut access.lanes
                && shape.rows > 1
                && self.random.percent(30)
            {
                (live.rows, live.cols) = (self.number(1u32), self.number(shape.cols));
            }
            access
        });
        let old = self.builder.value(Op::Load { access: source, cache: LoadCache::Default }, ty);
        let (old, other) = (
            self.fill(Variable { value: old, ty, live: source.lanes.map(|lanes| lanes.live) }).value,
            self.position(ty),
        );
        let value = self.builder.binary(if ty.scalar == Bool { And } else { Add }, old, other.value);
        self.builder.effect(Op::Store { access: target, value, cache: StoreCache::Default });
    }

    /// Loads a place, stores to it or to one that may overlap it, and shows the old value only behind a branch. A
    /// compiler that overlooks the store moves the load down into the branch.
    pub(super) fn swap(&mut self, ty: Type) {
        let (new, source) = (self.operand(ty), self.access(ty));
        let target = if self.random.percent(70) { source } else { self.access(ty) };
        // This condition is always true, but the compiler cannot know that.
        let (index, bound) = (self.indices[0], self.number(64u32));
        let shows = self.builder.compare(Lt, index, bound);
        let cache =
            if self.random.percent(60) { LoadCache::Default } else { self.random.pick(LoadCache::ALL) };
        let value = self.builder.value(Op::Load { access: source, cache }, ty);
        self.write(new, target);
        self.when(shows, |this| {
            this.show(Variable { value, ty, live: source.lanes.map(|lanes| lanes.live) })
        });
    }

    /// Stores a variable among the results, where nothing overwrites it.
    pub(super) fn show(&mut self, variable: Variable) {
        let Type { scalar: element, shape } = variable.ty;
        let (address, index) = (self.results, self.number(self.result_bytes));
        self.result_bytes += u64::from(element.bytes() * shape.map_or(1, Shape::lanes)).next_multiple_of(16);
        let base = self.builder.value(Op::Offset { address, element: U8, index }, Ptr);
        let lanes = shape.map(|shape| Lanes {
            shape,
            addressing: Addressing::Rows { stride: self.number(shape.cols) },
            live: self.all_lanes(shape),
        });
        self.write(variable, Access { element, base, lanes });
    }

    fn write(&mut self, source: Variable, mut access: Access) {
        self.restrict(&mut access, source);
        self.builder.effect(Op::Store {
            access,
            value: source.value,
            cache: self.random.pick(StoreCache::ALL),
        });
    }

    fn restrict(&mut self, access: &mut Access, to: Variable) {
        if let (Some(lanes), Some(live)) = (&mut access.lanes, to.live) {
            lanes.live = self.both(lanes.live, live);
        }
    }

    pub(super) fn atomic(&mut self, shape: Option<Shape>) -> Option<Variable> {
        let is_float = self.random.percent(20);
        let ty =
            Type { scalar: self.random.pick(&if is_float { [F16, BF16, F32, F64] } else { WORDS }), shape };
        let [operand, other] = [(); 2].map(|()| self.operand(ty));
        let mut access = self.access(ty);
        self.restrict(&mut access, operand);
        self.restrict(&mut access, other);
        let updates = {
            use AtomicOp::*;
            [Add, Sub, And, Or, Xor, Min, Max, Exchange]
        };
        let (op, orderings): (_, &[_]) = match self.random.below(12) {
            _ if is_float => (AtomicOp::Add(operand.value), &[Relaxed, AcqRel]),
            0 => (AtomicOp::Load, &[Relaxed, Acquire]),
            1 => (AtomicOp::Store(operand.value), &[Relaxed, Release]),
            2 | 3 => {
                let present = self.builder.value(Op::Load { access, cache: LoadCache::Default }, ty);
                let expected = self.builder.binary(Min, present, other.value);
                (
                    AtomicOp::CompareExchange { expected, new: operand.value },
                    &[Relaxed, Acquire, Release, AcqRel],
                )
            }
            _ => (self.random.pick(&updates)(operand.value), &[Relaxed, Relaxed, Acquire, Release, AcqRel]),
        };
        let atomic = Op::Atomic {
            access,
            op,
            ordering: self.random.pick(orderings),
            scope: self.random.pick(&SCOPES),
        };
        if matches!(op, AtomicOp::Store(_)) {
            self.builder.effect(atomic);
            return None;
        }
        Some(Variable {
            value: self.builder.value(atomic, ty),
            ty,
            live: access.lanes.map(|lanes| lanes.live),
        })
    }

    /// Appends a fence, or a wait whose condition usually holds.
    pub(super) fn synchronize(&mut self) -> Option<Variable> {
        let scope = self.random.pick(&SCOPES);
        if self.random.percent(40) {
            self.builder.effect(Op::Fence { ordering: self.random.pick(&[Acquire, Release, AcqRel]), scope });
            return None;
        }
        let ty = self.random.pick(&WORDS).into();
        let (awaited, access) = (self.operand(ty), self.access(ty));
        let mut until = self.random.pick(&COMPARISONS);
        if self.random.percent(60) {
            self.write(awaited, access);
            until = self.random.pick(&[Eq, Ge]);
        }
        let timeout = self.builder.fault_site(Cause::Timeout);
        let wait =
            Op::Wait { address: access.base, until: until.into(), value: awaited.value, scope, timeout };
        Some(Variable { value: self.builder.value(wait, ty), ty, live: None })
    }

    /// Polls a tile for what it holds already, so that every live lane passes.
    pub(super) fn poll(&mut self, shape: Shape) -> Variable {
        let ty = Type { scalar: self.random.pick(&WORDS), shape: Some(shape) };
        let access = self.access(ty);
        let value = self.builder.value(Op::Load { access, cache: LoadCache::Default }, ty);
        let until = self.random.pick(&[Until::Holds(Ge), Until::Reached, Until::Bits(u64::MAX << 20)]);
        let quorum = self.random.pick(&[Quorum::All, Quorum::All, Quorum::Any]);
        let ordering = self.random.pick(&[Relaxed, Acquire]);
        let results @ [seen, _] = [ty, Bool.into()].map(|ty| self.builder.kernel.new_value(ty));
        self.builder.push(Op::Poll { access, quorum, until, value, ordering }, results.into());
        Variable { value: seen, ty, live: access.lanes.map(|lanes| lanes.live) }
    }

    /// Adds a view that is selected from two others. Returns a comparison or a difference of addresses, because those
    /// do not depend on where the memory is allocated.
    pub(super) fn addresses(&mut self) -> Variable {
        let [(first, bytes), (second, _)] = [(); 2].map(|()| self.random.pick(&self.views));
        let condition = self.operand(Bool.into()).value;
        let chosen = self.builder.select(condition, first, second);
        self.views.push((chosen, bytes));
        let value = if self.random.percent(50) {
            self.builder.compare(self.random.pick(&COMPARISONS), chosen, first)
        } else {
            let [chosen, first] = [chosen, first].map(|address| self.builder.cast(address, U64));
            self.builder.binary(Sub, chosen, first)
        };
        Variable { value, ty: self.builder.kernel.type_of(value), live: None }
    }

    fn access(&mut self, ty: Type) -> Access {
        let element = ty.scalar;
        let (mut address, bytes) = self.random.pick(&self.views);
        let (at, is_remote, slices_first) = (self.index(), self.random.percent(30), self.random.percent(30));
        if is_remote && !slices_first {
            address = self.translate(address);
        }
        let mut base = self.builder.value(Op::Offset { address, element, index: at }, Ptr);
        if is_remote && slices_first {
            base = self.translate(base);
        }
        let lanes = ty.shape.map(|shape| {
            let length = self.with_number(Div, bytes, element.bytes());
            let room = self.builder.binary(SaturatingSub, length, at);
            let mut lanes =
                if self.random.percent(12) { self.indexed(shape, room) } else { self.rows(shape, room) };
            if self.random.percent(15) {
                let mask = self.operand(Type { scalar: Bool, ..ty });
                let live = mask.live.unwrap();
                let live = Live { mask: self.builder.binary(And, live.mask, mask.value), ..live };
                lanes.live = self.both(lanes.live, live);
            }
            lanes
        });
        Access { element, base, lanes }
    }

    fn rows(&mut self, shape: Shape, room: Value) -> Lanes {
        let mut live = self.all_lanes(shape);
        live.cols = self.builder.binary(Min, room, live.cols);
        if self.random.percent(15) {
            let missing = self.index();
            live.cols = self.builder.binary(SaturatingSub, live.cols, missing);
        }
        let padding = self.random.pick(&self.indices[..3]);
        let stride = match self.random.below(4) {
            _ if shape.rows == 1 => self.number(0u32),
            0 => self.number(shape.cols),
            1 => self.with_number(Add, padding, shape.cols.div_ceil(2)),
            _ => self.with_number(Add, padding, shape.cols),
        };
        if shape.rows > 1 {
            live.cols = self.builder.binary(Min, live.cols, stride);
        }
        if shape.rows > 1 && (shape.lanes() > 1024 || self.random.percent(10)) {
            let whole_rows = self.builder.binary(Div, room, stride);
            live.rows = self.builder.binary(Min, live.rows, whole_rows);
        }
        if shape.rows > 1 && self.random.percent(40) {
            let missing = self.index();
            live.rows = self.builder.binary(SaturatingSub, live.rows, missing);
        }
        Lanes { shape, addressing: Addressing::Rows { stride }, live }
    }

    /// An index that is out of range is reported, and its lane left out.
    fn indexed(&mut self, shape: Shape, room: Value) -> Lanes {
        let source = self.operand(Type { scalar: U64, shape: Some(shape) });
        let bound = self.random.pick(&[7u32, 61, 1201]);
        let indices = self.with_number(Rem, source.value, bound);
        let mut live = source.live.unwrap();
        let (failed, fault) = (
            self.builder.compare(Ge, indices, room),
            self.builder.fault(Cause::IndexOutOfRange, [indices, room]),
        );
        self.builder.effect(Op::Report { failed, lanes: Some((shape, live)), fault });
        let is_inside = self.builder.compare(Lt, indices, room);
        live.mask = self.builder.binary(And, live.mask, is_inside);
        Lanes { shape, addressing: Addressing::Indexed { indices }, live }
    }

    pub(super) fn translate(&mut self, address: Value) -> Value {
        let world = self.builder.value(Op::Query(Query::WorldSize), U64);
        let rank = match self.random.below(20) {
            0 => self.index(),
            1..4 => self.builder.value(Op::Query(Query::Rank), U64),
            4..10 => {
                let index = self.index();
                self.builder.binary(Rem, index, world)
            }
            _ => self.random.pick(&self.indices[..2]),
        };
        let (failed, fault) =
            (self.builder.compare(Ge, rank, world), self.builder.fault(Cause::RankOutOfRange, [rank, world]));
        self.builder.effect(Op::Check { failed, fault });
        self.builder.value(Op::Translate { address, rank }, Ptr)
    }
}

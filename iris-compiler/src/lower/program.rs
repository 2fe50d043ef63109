//! What every target lowers in the same way: scalars, pure operations, the environment and faults.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::mem::offset_of;

use inkwell::basic_block::BasicBlock;

use super::atomic::{Action, Atomic};
use super::lines::DebugLines;
use super::{Emitter, Val, reject};
use crate::abi::{Environment, MAX_WORLD_SIZE, Peer, Status, WIDE_ACCESS_BYTES};
use crate::ir::{Access, Addressing, FaultId, Inst, Kernel, LocationId, Op, Ordering, Query, Region};
use crate::ir::{Permutation, Scalar, Shape, UnaryOp, Value, instructions};
use crate::passes::Multiples;

/// The context of all lowering, usually named `cx`: the kernel, and the register of each scalar that is lowered so far.
pub struct Program<'a, 'c> {
    pub e: &'a Emitter<'c>,
    pub kernel: &'a Kernel,
    /// The address of the [`Environment`].
    pub env: Val<'c>,
    /// The block where the program ends.
    pub exit: BasicBlock<'c>,
    /// Where the code that is being lowered jumps to end the program: `exit`, or a block that cleans up on the way there.
    pub way_out: Cell<BasicBlock<'c>>,
    fingerprint: u64,
    lines: DebugLines,
    scalars: RefCell<Vec<Option<Val<'c>>>>,
    /// The parameters, addresses and strides that the kernel's facts make multiples of a power of two, with that power.
    multiples: HashMap<Value, u32>,
    /// See [`Program::mute_if`].
    is_muted: OnceCell<Val<'c>>,
}

/// The memory that a load, a store or an atomic accesses.
pub fn access_of(op: &Op) -> Option<Access> {
    let effects = op.effects();
    if let Region::Access(access) = effects.reads.or(effects.writes)? { Some(access) } else { None }
}

/// The distance between rows, for a tile access that is not a gather or a scatter.
pub fn stride_of(access: Access) -> Option<Value> {
    if let Addressing::Rows { stride } = access.lanes?.addressing { Some(stride) } else { None }
}

/// The greatest lane of the source that a permutation with a result of `shape` reads.
pub fn last_source_lane(by: Permutation, shape: Shape) -> u64 {
    let reach = |step: u32, count: u32| u64::from(step) * u64::from(count - 1);
    u64::from(by.offset) + reach(by.row_step, shape.rows) + reach(by.col_step, shape.cols)
}

impl<'a, 'c> Program<'a, 'c> {
    /// Call it inside the entry function, whose first parameter is the environment.
    pub fn new(e: &'a Emitter<'c>, kernel: &'a Kernel, fingerprint: u64) -> Self {
        let ([env], exit, lines) = (e.params(), e.block("exit"), DebugLines::new(e, kernel));
        lines.set(e, LocationId(0));
        let (scalars, multiples) = (vec![None; kernel.values.len()].into(), known_multiples(kernel));
        let way_out = Cell::new(exit);
        Self {
            e,
            kernel,
            env,
            exit,
            way_out,
            fingerprint,
            lines,
            scalars,
            multiples,
            is_muted: OnceCell::new(),
        }
    }

    /// Defines the kernel's parameters from values of their stored types.
    pub fn define_params(&self, values: impl IntoIterator<Item = Val<'c>>) {
        for (&param, value) in self.kernel.params.iter().zip(values) {
            self.define(param, self.e.loaded(self.element_of(param), value));
        }
    }

    /// The element type of `value`.
    pub fn element_of(&self, value: Value) -> Scalar {
        self.kernel.type_of(value).scalar
    }

    /// The shape of a tile. A scalar counts as a tile of one lane.
    pub fn shape_of(&self, tile: Value) -> Shape {
        self.kernel.type_of(tile).shape.unwrap_or(Shape::line(1))
    }

    pub fn is_tile(&self, value: Value) -> bool {
        self.kernel.is_tile(value)
    }

    /// Whether `value` is the constant `true`.
    pub fn is_true(&self, value: Value) -> bool {
        self.kernel.constant_of(value) == Some(true.into())
    }

    /// Whether `access` goes by rows and has no mask, so that only its extent can make a lane dead.
    pub fn is_unmasked(&self, access: Access) -> bool {
        stride_of(access).is_some() && access.lanes.is_some_and(|lanes| self.is_true(lanes.live.mask))
    }

    /// The register or the constant for a scalar.
    pub fn scalar(&self, value: Value) -> Val<'c> {
        self.known(value).unwrap_or_else(|| reject(format!("{value:?}, which is no scalar in scope")))
    }

    /// Like [`Program::scalar`], but `None` if the instruction that defines `value` has not been lowered yet.
    pub fn known(&self, value: Value) -> Option<Val<'c>> {
        self.scalars.borrow()[value.index()]
            .or_else(|| Some(self.e.constant(self.kernel.constant_of(value)?)))
    }

    /// Sets the register of a scalar. It also tells LLVM of any alignment, so that the lowering's tests of that fold.
    pub fn define(&self, value: Value, register: Val<'c>) {
        if let Some(&step) = self.multiples.get(&value) {
            let e = self.e;
            let bits = if register.is_pointer_value() { e.address(register) } else { register };
            e.intrinsic("llvm.assume", &[e.eq(e.and(bits, step - 1), 0)]);
        }
        self.scalars.borrow_mut()[value.index()] = Some(register);
    }

    /// Attributes the instructions that follow to a line of the kernel.
    pub fn locate(&self, location: LocationId) {
        self.lines.set(self.e, location);
    }

    /// The [`Peer`] word of `rank`. A rank that is out of range gets the word of some other rank.
    fn peer(&self, rank: Val<'c>) -> Val<'c> {
        let e = self.e;
        let start = e.mul(e.and(e.resize(rank, 64), MAX_WORLD_SIZE as u64 - 1), size_of::<Peer>() as u64);
        e.load_invariant(e.int(64), e.offset(self.env, Scalar::U8, start), offset_of!(Environment, peers), 8)
    }

    /// Lowers `inst` if it is pure and does not depend on lane numbers. `operand` supplies each operand as a scalar or
    /// a vector. The result is a scalar if all the operands are.
    pub fn pure(&self, inst: &Inst, mut operand: impl FnMut(Value) -> Val<'c>) -> Option<Val<'c>> {
        let (e, to) = (self.e, self.element_of(*inst.results.first()?));
        Some(match inst.op {
            // Only GPUs still have it, and each has an instruction of its own.
            Op::Unary(UnaryOp::ApproxExp2, _) => return None,
            Op::Unary(op, x) => e.unary(op, to, operand(x)),
            Op::Binary(op, x, y) => e.binary(op, to, operand(x), operand(y)),
            Op::Compare(test, x, y) => e.compare(test, self.element_of(x), operand(x), operand(y)),
            Op::Fma(x, y, z) => e.fma(to, [x, y, z].map(operand)),
            Op::Cast(x) => e.cast(self.element_of(x), to, operand(x)),
            Op::Bitcast(x) => e.reinterpret(operand(x), e.ty(to)),
            Op::Select { condition, then, otherwise } => {
                e.select(operand(condition), operand(then), operand(otherwise))
            }
            Op::Query(Query::Rank) => self.environment(offset_of!(Environment, rank)),
            Op::Query(Query::WorldSize) => self.environment(offset_of!(Environment, world_size)),
            Op::Ring => e.load_invariant(e.ty(to), self.env, offset_of!(Environment, ring), 8),
            Op::RingCounters => e.field(self.env, offset_of!(Environment, ring_counters)),
            Op::Reach(rank) => e.mul(e.and(self.peer(operand(rank)), Peer::IS_HERE), MAX_WORLD_SIZE as u64),
            // Ranks that run on the host share its coherent memory.
            Op::LacksAtomics(_) if e.is_host() => e.bool(false),
            Op::LacksAtomics(rank) => e.ne(e.and(self.peer(operand(rank)), Peer::LACKS_ATOMICS), 0),
            Op::Translate { address, rank } => {
                // Only the flags are set in the low bits. Clearing more of them shows LLVM that the alignment is kept.
                let low_bits =
                    if self.kernel.facts.is_empty() { Peer::FLAGS } else { u64::from(WIDE_ACCESS_BYTES) - 1 };
                let distance = e.and(self.peer(operand(rank)), !low_bits);
                e.offset(operand(address), Scalar::U8, distance)
            }
            Op::Offset { address, element, index } => {
                let index = e.cast(self.element_of(index), Scalar::U64, operand(index));
                e.offset(operand(address), element, index)
            }
            Op::Disjoint(ranges) => {
                let [(a, a_bytes), (b, b_bytes)] =
                    ranges.map(|(start, bytes)| (e.address(operand(start)), operand(bytes)));
                let neither_starts_inside = e.and(e.uge(e.sub(b, a), a_bytes), e.uge(e.sub(a, b), b_bytes));
                e.or(neither_starts_inside, e.or(e.eq(a_bytes, 0), e.eq(b_bytes, 0)))
            }
            _ => return None,
        })
    }

    /// The `u64` field at `offset` of the [`Environment`].
    pub fn environment(&self, offset: usize) -> Val<'c> {
        self.e.load_invariant(self.e.int(64), self.env, offset, 8)
    }

    /// The address of the field at `offset` of the [`Status`].
    pub fn status(&self, offset: usize) -> Val<'c> {
        self.e.field(status_address(self.e, self.env), offset)
    }

    /// A load of the word that is non-zero once the rank has faulted.
    pub fn fault_claim(&self) -> Atomic<'c> {
        let claim = self.e.field(self.env, offset_of!(Environment, fault_claim));
        Atomic::new(claim, Scalar::U32, Action::Load, Ordering::Relaxed)
    }

    /// Records a fault with its two details, unless the rank already has one. Many threads may do so at once.
    pub fn record_fault(&self, site: FaultId, [first, second]: [Val<'c>; 2]) {
        let e = self.e;
        // On a GPU, a call reserves registers and a stack even if it is never made.
        let attributes: &[_] = if e.is_host() { &["cold", "noinline"] } else { &["alwaysinline"] };
        let args = [self.env, e.u32(site.0 + 1), first, second];
        e.call_helper("iris_record_fault", attributes, None, args, |[env, number, first, second]| {
            let claim = e.field(env, offset_of!(Environment, fault_claim));
            let take = Action::CompareExchange { expected: e.u32(0), new: e.u32(1) };
            e.if_then(e.eq(Atomic::new(claim, Scalar::U32, take, Ordering::Relaxed).emit(e), 0), || {
                let (status, details) = (status_address(e, env), offset_of!(Status, details));
                let store = |offset, element, value, ordering| {
                    Atomic::new(e.field(status, offset), element, Action::Store(value), ordering).emit(e)
                };
                store(offset_of!(Status, kernel), Scalar::U64, e.u64(self.fingerprint), Ordering::Relaxed);
                store(details, Scalar::U64, first, Ordering::Relaxed);
                store(details + size_of::<u64>(), Scalar::U64, second, Ordering::Relaxed);
                store(offset_of!(Status, fault), Scalar::U32, number, Ordering::Release);
            });
            None
        });
    }

    /// Makes a thread skip all later writes of tiles if its `condition` holds. Call it at the program's start.
    pub fn mute_if(&self, condition: Val<'c>) {
        self.is_muted.get_or_init(|| condition);
    }

    /// Whether [`Program::mute_if`] has been called.
    pub fn may_be_muted(&self) -> bool {
        self.is_muted.get().is_some()
    }

    /// Every write of a tile to the device's memory goes through here. `write` must not contain a barrier or a shuffle.
    pub fn unless_muted(&self, write: impl FnOnce()) {
        match self.is_muted.get() {
            Some(&is_muted) => self.e.if_then(self.e.likely(self.e.not(is_muted)), write),
            None => write(),
        }
    }

    /// If `condition` holds, which is rare, runs `last` and ends the program.
    pub fn exit_if(&self, condition: Val<'c>, last: impl FnOnce()) {
        self.e.leave_if(self.e.unlikely(condition), || {
            last();
            self.e.jump(self.way_out.get());
        });
    }
}

/// Loads the kernel's parameters from the array `args`, which has one `u64` for each. Host code gets them in this way.
pub fn load_args<'c>(e: &Emitter<'c>, kernel: &Kernel, args: Val<'c>) -> impl Iterator<Item = Val<'c>> {
    let types = kernel.params.iter().map(|&param| e.stored_ty(kernel.type_of(param).scalar));
    types.enumerate().map(move |(index, ty)| e.load_invariant(ty, args, index * size_of::<u64>(), 8))
}

/// What is known to divide each scalar whose alignment the lowering may test. LLVM looks only a few operations deep, so
/// it would not work that out from the parameters alone.
fn known_multiples(kernel: &Kernel) -> HashMap<Value, u32> {
    if kernel.facts.is_empty() {
        return HashMap::new();
    }
    let multiples = Multiples::new(kernel);
    let users = instructions(&kernel.body)
        .filter(|inst| inst.op.effects().reads.or(inst.op.effects().writes).is_some());
    let tested = users.flat_map(|inst| inst.op.operands()).chain(kernel.params.iter().copied());
    tested.map(|value| (value, multiples.of(value))).filter(|&(_, step)| step > 1).collect()
}

fn status_address<'c>(e: &Emitter<'c>, env: Val<'c>) -> Val<'c> {
    e.load_invariant(e.ty(Scalar::Ptr), env, offset_of!(Environment, status), 8)
}

//! One program as one block of threads, for NVIDIA, AMD and simt.
//!
//! Every thread computes every scalar, so control flow never diverges. What touches memory once for the program
//! is done by the first thread, which tells the rest. Tiles are dealt out as [`layout`] says. Only
//! [`primitives`] differ between targets, so simt runs all the rest on a machine with no GPU.

mod access;
mod amd;
mod atomics;
mod block;
mod dot;
mod fused;
mod layout;
mod nvidia;
mod permute;
mod primitives;
mod reduce;
mod simt;
mod tiles;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use inkwell::basic_block::BasicBlock;
use inkwell::context::Context;
use inkwell::values::BasicValue;

use super::emit::{Emitter, Ty, Val};
use super::program::{Backend, Program};
use super::spin::Spin;
use super::{Lowered, entry_name};
use crate::ir::{Block, Inst, Kernel, Label, Op, Query, Scalar, Scope, Value};
use crate::{Error, Result, Target};
use atomics::{Order, Wait};
use dot::{Products, Survey};
use fused::tile_access;
use layout::{Plan, WIDE_BYTES};
use primitives::{Entry, Primitives, word};
use tiles::Chunks;

/// The most memory of its own that a thread may have: a little under what every target allows.
const MOST_PRIVATE_BYTES: usize = 120 << 10;

/// The state of lowering one kernel.
struct Lowering<'a, 'c> {
    e: &'a Emitter<'c>,
    primitives: Box<dyn Primitives<'c> + 'a>,
    plan: Plan,
    /// The function's first block, where variables belong.
    start: BasicBlock<'c>,
    /// This thread's number, as an `i32`.
    thread: Val<'c>,
    /// The variable that says which slot of the mailbox is next.
    turn: Val<'c>,
    used: HashSet<Value>,
    tiles: RefCell<HashMap<Value, Chunks<'c>>>,
    spins: RefCell<HashMap<Label, Spin<'c>>>,
    products: Products<'c>,
    private_bytes: Cell<usize>,
    shared_bytes: Cell<u32>,
}

/// As [`super::lower`], for a target that has warps of `warp` threads.
pub fn lower<'c>(
    context: &'c Context,
    kernel: &Kernel,
    fingerprint: u64,
    target: Target,
    gpu: Target,
    warp: u32,
) -> Result<Lowered<'c>> {
    let (plan, name) = (Plan::new(kernel, gpu, warp), entry_name(kernel));
    let unsupported = |cause| Error::Unsupported { kernel: kernel.name.clone(), target, cause };
    let survey = Survey::new(kernel, &plan).map_err(unsupported)?;
    let (e, threads) = (Emitter::new(context, target)?, plan.threads);
    let Entry { primitives, environment, params } = match target {
        Target::Nvidia(sm) => nvidia::begin(&e, kernel, &name, &plan, sm),
        Target::Amd(gfx) => amd::begin(&e, kernel, &name, &plan, gfx),
        Target::Simt(_) | Target::Cpu(_) => simt::begin(&e, kernel, &name, &plan),
    };
    let mut lowering = Lowering::new(&e, primitives, plan, Products::new(survey), kernel)?;
    let mut program = Program::new(&e, kernel, fingerprint, environment);
    for (&param, value) in kernel.params.iter().zip(params) {
        program.define(param, e.loaded(program.scalar_of(param), value));
    }
    lowering.leave_after_fault(&program);
    program.run(&mut lowering);
    e.ret(None);

    let (scratch_bytes, shared_bytes) = (lowering.private_bytes.get(), lowering.shared_bytes.get());
    lowering.primitives.finish(shared_bytes);
    drop(lowering);
    if scratch_bytes > MOST_PRIVATE_BYTES {
        let cause = format!(
            "its tiles need {scratch_bytes} bytes in each thread, and the limit is {MOST_PRIVATE_BYTES}. Use smaller \
             tiles"
        );
        return Err(unsupported(cause));
    }
    let compiled = crate::Compiled {
        target,
        code: Vec::new(),
        entry: name,
        fingerprint,
        threads,
        scratch_bytes,
        shared_bytes: shared_bytes as usize,
        provenance: crate::Provenance::Compiler,
    };
    Ok(Lowered { module: e.finish()?, compiled })
}

impl<'a, 'c> Lowering<'a, 'c> {
    fn new(
        e: &'a Emitter<'c>,
        primitives: Box<dyn Primitives<'c> + 'a>,
        plan: Plan,
        products: Products<'c>,
        kernel: &Kernel,
    ) -> Result<Self> {
        let start = e.builder.get_insert_block().ok_or_else(|| Error::Internal("no entry block".into()))?;
        let turn = e.builder.build_alloca(e.int(32), "turn")?.into();
        e.store(turn, e.u32(0), 4);
        // The mask changes nothing, but tells LLVM the range.
        let thread = e.and(primitives.thread(), e.u32(plan.threads - 1));
        let mut used = HashSet::new();
        collect_operands(&kernel.body, &mut used);
        let (tiles, spins, private_bytes, shared_bytes) = Default::default();
        Ok(Self {
            e,
            primitives,
            plan,
            start,
            thread,
            turn,
            used,
            tiles,
            spins,
            products,
            private_bytes,
            shared_bytes,
        })
    }

    /// The address of so many bytes of the thread's own.
    fn variable(&self, bytes: u32) -> Val<'c> {
        self.private_bytes.update(|total| total + bytes as usize);
        self.reserve(self.e.context.i8_type().array_type(bytes).into())
    }

    /// The address of a variable, aligned for a wide access.
    fn reserve(&self, ty: Ty<'c>) -> Val<'c> {
        let (e, builder) = (self.e, self.e.context.create_builder());
        self.start.get_first_instruction().inspect(|first| builder.position_before(first));
        let variable = e.built(builder.build_alloca(ty, ""), e.ptr(0));
        variable.as_instruction_value().map(|variable| e.ok(variable.set_alignment(WIDE_BYTES)));
        variable
    }

    /// Lowers `inst`, and gives its result if that is a scalar that is used.
    fn lower(&self, cx: &Program<'_, 'c>, inst: &Inst) -> Option<Val<'c>> {
        let (e, result) = (self.e, inst.results.first().copied().filter(|result| self.used.contains(result)));
        match inst.op {
            Op::Fused { shape, independent, ref body } => {
                self.fused(cx, shape, independent, body, &inst.results)
            }
            Op::Permute { tile, from, by } => self.permute(cx, tile, from, by, result?),
            Op::Dot(ref dot) => self.dot(cx, dot, *inst.results.first()?),
            Op::Reduce { reduction, along: None, tile, shape, live } => {
                return Some(self.reduce(cx, reduction, tile, shape, live));
            }
            Op::Load { access, cache } if access.lanes.is_none() => {
                // Threads that read for themselves could see different values, and diverge.
                let (element, address) = (access.element, cx.scalar(access.base));
                let load =
                    || e.bitcast(self.primitives.load(address, element.bytes(), cache), e.stored_ty(element));
                return Some(self.broadcast(element, || e.loaded(element, load())));
            }
            Op::Store { access, value, cache } if access.lanes.is_none() => {
                let bytes = access.element.bytes();
                let value = e.bitcast(e.stored(access.element, cx.scalar(value)), word(e, bytes));
                self.once(|| self.primitives.store(cx.scalar(access.base), value, bytes, cache));
            }
            Op::Atomic { access, op, ordering, scope } => match tile_access(access) {
                Some(access) => self.tile_atomic(cx, access, op, Order(ordering, scope), result),
                None => return self.scalar_atomic(cx, access, op, Order(ordering, scope), result.is_some()),
            },
            Op::Fence { ordering, scope } => self.fence(Order(ordering, scope)),
            Op::Wait { address, until, value, scope, timeout } => {
                return Some(self.wait(cx, Wait { address, until, value, scope, timeout }));
            }
            Op::Spin { repeated, step } => self.spin(cx, repeated, step),
            Op::Barrier => self.barrier(),
            Op::Clock => return Some(self.primitives.clock()),
            _ => return Some(e.unexpected(format!("{:?} outside a fused group", inst.op), e.int(64))),
        }
        None
    }
}

impl<'c> Backend<'c> for Lowering<'_, 'c> {
    fn grid(&mut self, _: &mut Program<'_, 'c>, query: Query) -> Val<'c> {
        self.e.resize(self.primitives.grid(query), 64)
    }

    fn instruction(&mut self, cx: &mut Program<'_, 'c>, inst: &Inst) {
        if let (Some(value), Some(&result)) = (self.lower(cx, inst), inst.results.first()) {
            cx.define(result, value);
        }
    }

    fn has_faulted(&mut self, cx: &Program<'_, 'c>) -> Val<'c> {
        self.barrier();
        self.broadcast(Scalar::Bool, || Lowering::has_faulted(self, cx, Scope::Device))
    }

    fn flag(&mut self, _: &Program<'_, 'c>) -> Val<'c> {
        let flag = self.reserve(self.e.int(1));
        self.e.store(flag, self.e.bool(false), 1);
        flag
    }

    fn send(&mut self, cx: &mut Program<'_, 'c>, moves: &[(Value, Value)]) -> Vec<Val<'c>> {
        let (sums, others): (Vec<_>, Vec<_>) = moves.iter().partition(|&&(tile, _)| self.is_sums(tile));
        let fragments = self.send_sums(cx, &sums);
        self.start_pipeline(cx, sums.iter().map(|&(tile, _)| tile));
        self.copy_in_memory(cx, &others);
        [fragments, self.registers(cx, &others)].concat()
    }

    fn receive(&mut self, cx: &mut Program<'_, 'c>, tiles: &[Value], registers: Vec<Val<'c>>) {
        let (sums, others): (Vec<_>, Vec<_>) = tiles.iter().partition(|&&tile| self.is_sums(tile));
        self.adopt(cx, &others, self.receive_sums(cx, &sums, registers));
    }
}

fn collect_operands(block: &Block, used: &mut HashSet<Value>) {
    for inst in block {
        used.extend(inst.op.operands());
        inst.op.blocks().into_iter().for_each(|inner| collect_operands(inner, used));
    }
}

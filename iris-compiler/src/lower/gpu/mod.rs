//! Lowers each program to one block of threads, for NVIDIA, AMD and simt.
//!
//! Every thread computes every scalar, so control flow never diverges. A scalar access is made by the first thread,
//! which broadcasts the result. Each tile is distributed over the threads in a [layout](crate::layout), which the pass
//! in [`assign`] chooses and [`convert`] changes. Only the [`primitives`] differ between targets, so simt tests all the
//! rest on a machine with no GPU.
//!
//! The parts build on each other: a [`ThreadBlock`] has barriers and shared memory, [`Tiles`] keeps each thread's share
//! of the tiles, and each operation is lowered by a module that is handed one of those two.

mod access;
mod amd;
mod assign;
mod atomics;
mod block;
mod chunk;
mod convert;
mod dot;
mod entry;
mod fetch;
mod fused;
mod hopper;
mod nvidia;
mod permute;
mod pipeline;
mod plan;
mod primitives;
mod reduce;
mod share;
mod shared_memory;
mod shared_tile;
mod simt;
mod stash;
mod tiles;
mod wait;

use super::control::{Backend, lower_body};
use super::memory::Variable;
use super::reducer::Reducer;
use super::{Emitter, Program, Val, reject};
use crate::ir::{Inst, Kernel, Op, Scalar, Scope, UnaryOp, Value};
use crate::{Compiled, Error, Result, Target};
use access::TileAccess;
pub use assign::describe_layouts;
use atomics::Order;
use block::ThreadBlock;
use dot::Product;
use hopper::{BulkCopy, Hopper, Roles};
use pipeline::Stages;
pub use pipeline::schedule;
use plan::KernelPlan;
use primitives::{Primitives, begin_kernel, word};
use stash::Stash;
use tiles::Tiles;
use wait::{Polled, Waits};

/// The most private memory that a thread may have. It is a little under what every target allows.
const MAX_PRIVATE_BYTES: usize = 120 << 10;

/// Builds the entry function, and records in `compiled` what it needs.
pub fn lower(e: &Emitter<'_>, kernel: &Kernel, compiled: &mut Compiled) -> Result<()> {
    let (plan, name) = (KernelPlan::new(kernel, e.target.stands_for()), &compiled.entry);
    let unsupported = |cause| Error::Unsupported { kernel: kernel.name.clone(), target: e.target, cause };
    plan.products.dots.iter().try_for_each(|dot| dot::check_size(dot, &plan)).map_err(unsupported)?;
    let (kernel, layouts) = &assign::run(kernel, &plan);
    let params =
        if e.is_host() { simt::begin_kernel(e, kernel, name) } else { begin_kernel(e, kernel, name) };
    let primitives: &dyn Primitives = match e.target {
        Target::Nvidia(sm) => &nvidia::Nvidia::new(e, kernel, &plan, sm),
        Target::Amd(gfx) => &amd::Amd::new(e, &plan, gfx),
        Target::Simt(_) | Target::SimtAs(_) | Target::Cpu(_) => &simt::Simt::new(e, plan.gpu),
    };
    let block = &ThreadBlock::new(e, primitives, &plan);
    let cx = &Program::new(e, kernel, compiled.fingerprint);
    cx.define_params(params);
    let roles = Hopper::of(block).and_then(|hopper| Roles::split(hopper, cx));
    let tiles = &Tiles::new(cx, block, layouts);
    let waits = Waits::new(cx, block);

    entry::stop_after_fault(cx, block);
    let stash =
        (block.saves_registers() && !plan.features.has_scalar_registers).then(|| Stash::new(cx, block));
    let mut backend =
        Gpu { tiles, waits, stash, roles: roles.as_ref(), stages: None, use_counts: kernel.use_counts() };
    lower_body(cx, &mut backend, |e| Variable::new(e, e.bool(false)));
    if kernel.contains(|op| matches!(op, Op::Fetch { .. })) {
        // A fault can end the program while copies are still on their way into its shared memory.
        fetch::complete_all(block);
    }
    roles.as_ref().inspect(|roles| roles.finish());
    e.ret(None);
    let (shared_bytes, limit) = (block.shared.finish(e), plan.features.shared_bytes);
    primitives.finish(shared_bytes);

    if shared_bytes > limit {
        return Err(unsupported(format!(
            "its tiles need {shared_bytes} bytes of shared memory, and the limit is {limit}. Use smaller tiles"
        )));
    }
    let bytes = block.private_bytes.get();
    if bytes > MAX_PRIVATE_BYTES {
        return Err(unsupported(format!(
            "its tiles need {bytes} bytes in each thread, and the limit is {MAX_PRIVATE_BYTES}. Use smaller tiles"
        )));
    }
    (compiled.threads, compiled.scratch_bytes) = (plan.threads + plan.producer_threads, bytes);
    compiled.shared_bytes = shared_bytes as usize;
    Ok(())
}

/// Hands each instruction to the part that lowers it.
struct Gpu<'a, 'c> {
    tiles: &'a Tiles<'a, 'c>,
    waits: Waits<'a, 'c>,
    stash: Option<Stash<'a, 'c>>,
    /// On Hopper, the block's split into consumers and producers.
    roles: Option<&'a Roles<'a, 'c>>,
    /// The pipeline around the current instruction.
    stages: Option<Stages<'a, 'c>>,
    use_counts: Vec<usize>,
}

impl<'a, 'c> Gpu<'a, 'c> {
    fn stages(&self) -> &Stages<'a, 'c> {
        self.stages.as_ref().unwrap_or_else(|| reject("a stage outside any pipeline"))
    }
}

impl<'c> Backend<'c> for Gpu<'_, 'c> {
    fn program_id(&self, axis: u8) -> Val<'c> {
        self.tiles.e.resize(self.tiles.block.primitives.block_id(axis), 64)
    }

    fn program_count(&self, axis: u8) -> Val<'c> {
        self.tiles.e.resize(self.tiles.block.primitives.block_count(axis), 64)
    }

    fn instruction(&mut self, inst: &Inst) -> Option<Val<'c>> {
        let tiles @ &Tiles { e, cx, block, .. } = self.tiles;
        let result = inst.results.first().copied().filter(|result| self.use_counts[result.index()] > 0);
        match inst.op {
            Op::Fused { shape, independent, ref body } => {
                let in_registers = || fused::lower(tiles, shape, independent, body, &inst.results);
                match Hopper::of(block).and_then(|hopper| BulkCopy::of(hopper, cx, body, &inst.results)) {
                    Some(copy) => e.if_else(e.likely(copy.applies(independent)), || copy.run(), in_registers),
                    None => in_registers(),
                }
            }
            Op::Permute { tile, from, by } => permute::lower(tiles, tile, from, by, result?),
            Op::Repack { tile, from } => permute::repack(tiles, tile, from, result?),
            Op::Dot(ref dot) => {
                Product::new(block, tiles.layouts, dot).lower(tiles, self.stages.as_ref(), inst.results[0])
            }
            Op::Reduce { reduction, along: None, tile, shape, live } => {
                let total = reduce::to_scalar(tiles, Reducer::new(cx, reduction, tile), shape, live);
                return Some(block.uniform(cx.element_of(tile), total));
            }
            Op::Reduce { reduction, along: Some(axis), tile, shape, live } => {
                reduce::along(tiles, Reducer::new(cx, reduction, tile), (shape, live), axis, result?)
            }
            Op::Pipeline { lead, ref slots, ref producer, ref body, .. } => {
                let producer = self.roles.filter(|_| !producer.is_empty()).map(|roles| (roles, producer));
                self.stages = Some(Stages::enter(tiles, lead, slots, producer, body))
            }
            Op::Fetch { slot, access, is_whole, .. } => self.stages().fetch(slot, access, is_whole),
            Op::Commit => self.stages().commit(),
            Op::Await => self.stages().await_head(),
            Op::Drain => self.stages().drain(),
            Op::Take(slot) => self.stages().take(slot, result?),
            Op::Unary(UnaryOp::ApproxExp2, x) => return Some(block.primitives.approx_exp2(cx.scalar(x))),
            Op::Load { access, cache } if access.lanes.is_none() => {
                // If each thread loaded for itself, they could see different values and diverge.
                let (element, ty) = (access.element, e.stored_ty(access.element));
                let load = || block.primitives.load(cx.scalar(access.base), element.bytes(), cache);
                return Some(block.broadcast(element, || e.loaded(element, e.bitcast(load(), ty))));
            }
            Op::Store { access, value, cache } if access.lanes.is_none() => {
                let bytes = access.element.bytes();
                let value = e.bitcast(e.stored(access.element, cx.scalar(value)), word(e, bytes));
                entry::write_once(cx, block, || {
                    block.primitives.store(cx.scalar(access.base), value, bytes, cache)
                });
            }
            Op::Atomic { access, op, ordering, scope } => {
                match (TileAccess::of(access), Order { block, ordering, scope }) {
                    (Some(access), order) => order.tile_atomic(tiles, access, op, result),
                    (None, order) => return order.scalar_atomic(cx, access, op, result.is_some()),
                }
            }
            Op::Fence { ordering, scope } => Order { block, ordering, scope }.program_fence(cx),
            Op::Wait { address, until, value, scope, timeout } => {
                return Some(self.waits.wait(address, until, value, scope, timeout));
            }
            Op::Poll { access, quorum, until, value, ordering } => {
                let polled = Polled { access: TileAccess::of(access)?, quorum, until, value, ordering };
                cx.define(inst.results[1], self.waits.poll_lanes(tiles, polled, inst.results[0]))
            }
            Op::Spin { repeated, step } => self.waits.spin(repeated, step),
            Op::Barrier => block.barrier(),
            Op::Clock => return Some(block.primitives.clock()),
            ref other => reject(format!("{other:?} outside a fused group")),
        }
        None
    }

    fn has_faulted(&self) -> Val<'c> {
        self.tiles.block.barrier();
        self.tiles.block.broadcast(Scalar::Bool, || self.waits.has_faulted(Scope::Device))
    }

    fn before(&mut self, inst: &Inst) {
        self.stash.iter_mut().for_each(|stash| stash.fetch_for(inst));
    }

    fn defined(&mut self, values: &[Value]) {
        self.stash.iter_mut().for_each(|stash| stash.put(values));
    }

    fn leave_pipeline(&mut self, is_reached: bool) {
        self.stages.take().into_iter().for_each(|stages| stages.leave(is_reached));
    }

    fn send(&mut self, moves: &[(Value, Value)]) -> Vec<Val<'c>> {
        self.tiles.assign_in_memory(moves);
        let send = |&assignment| {
            let registers = self.tiles.send(&[assignment]);
            match &self.stages {
                Some(stages) => stages.in_flight.finish(self.tiles.block, assignment, registers),
                None => registers,
            }
        };
        moves.iter().flat_map(send).collect()
    }

    fn receive(&mut self, tiles: &[Value], registers: Vec<Val<'c>>) {
        self.tiles.receive(tiles, registers);
        self.stages.as_ref().inspect(|stages| stages.in_flight.guard_exits(self.tiles, tiles));
    }
}

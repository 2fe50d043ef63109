//! Programs as vector loops.
//!
//! The entry function runs a range of programs. A tile inside a fused group is a few vector registers; any other
//! lives in a slot of the worker's scratch memory, lane after lane.

mod access;
mod atomic;
mod demand;
mod dot;
mod fused;
mod permute;
mod plan;
mod prefetch;
mod reduce;
mod scratch;
mod slots;
mod sweep;
mod sync;

use std::collections::HashMap;
use std::mem::offset_of;

use inkwell::AtomicOrdering;
use inkwell::attributes::AttributeLoc;
use inkwell::basic_block::BasicBlock;
use inkwell::context::Context;

use super::emit::{Emitter, Val};
use super::program::{Backend, Program};
use super::spin::Spin;
use super::{Lowered, entry_name};
use crate::abi::Environment;
use crate::ir::{Inst, Kernel, Label, Op, Query, Scalar, Value, walk};
use crate::{Result, Target};
use demand::Demands;
use permute::Permuted;
use prefetch::Neighbour;
use reduce::Fold;
use slots::Slots;

pub fn lower<'c>(
    context: &'c Context,
    kernel: &Kernel,
    fingerprint: u64,
    target: Target,
) -> Result<Lowered<'c>> {
    let e = Emitter::new(context, target)?;
    let (entry, ptr, number) = (entry_name(kernel), e.ptr(0), e.int(64));
    let function = e.begin_function(&entry, None, &[ptr, ptr, ptr, number, number, ptr]);
    // Only scratch: the heap's addresses may all alias.
    e.add_attributes(function, AttributeLoc::Param(5), &["noalias"]);
    function.add_attribute(AttributeLoc::Param(5), e.attribute("align", 64));
    let params = function.get_params();
    for (param, name) in params.iter().zip(["env", "args", "grid", "first", "end", "scratch"]) {
        param.set_name(name);
    }
    let [env, args, grid, first, end, scratch] = std::array::from_fn(|index| params[index]);

    let mut cx = Program::new(&e, kernel, fingerprint, env);
    for (index, &param) in kernel.params.iter().enumerate() {
        let scalar = cx.scalar_of(param);
        let stored = e.load_invariant(e.stored_ty(scalar), e.field(args, index * size_of::<u64>()), 8);
        cx.define(param, e.loaded(scalar, stored));
    }
    let counts = [0, 4, 8].map(|offset| e.resize(e.load_invariant(e.int(32), e.field(grid, offset), 4), 64));
    let (mut streams, mut neighbours) = (false, HashMap::new());
    Neighbour::find_all(&kernel.body, &mut neighbours);
    walk(&kernel.body, &mut |inst| {
        streams |= matches!(inst.op, Op::Store { cache, .. } if access::streams(cache))
    });
    let views = Permuted::find_views(kernel);
    let mut cpu = Cpu {
        ids: counts,
        counts,
        scratch,
        slots: Slots::assign(kernel, &views),
        views,
        spare_bytes: 0,
        demands: Demands::of(kernel),
        folds: Fold::find_all(&cx),
        neighbours,
        streams,
        spins: HashMap::new(),
        finish: e.block("finish"),
    };

    e.if_then(e.ult(first, end), || {
        let [x, y, z] = program_ids(&e, first, counts);
        e.repeat([first, x, y, z], |[number, x, y, z]| {
            cpu.ids = [x, y, z];
            cx.run(&mut cpu);
            let ([x, y, z], number) = (next_ids(&e, [x, y, z], counts), e.add(number, 1));
            ([number, x, y, z], e.ult(number, end))
        });
    });
    e.jump(cpu.finish);
    e.enter(cpu.finish);
    cpu.drain_streaming_stores(&e);
    e.ret(None);
    sync::declare_services(&e);

    let scratch_bytes = cpu.slots.bytes() + cpu.spare_bytes;
    drop(cx);
    let compiled = crate::Compiled {
        target,
        code: Vec::new(),
        entry,
        fingerprint,
        threads: 1,
        scratch_bytes,
        shared_bytes: 0,
        provenance: crate::Provenance::Compiler,
    };
    Ok(Lowered { module: e.finish()?, compiled })
}

/// Where program `number` is in the grid. A call that starts in the first row divides nothing.
fn program_ids<'c>(e: &Emitter<'c>, number: Val<'c>, [width, height, _]: [Val<'c>; 3]) -> [Val<'c>; 3] {
    let ids = e.choose(e.unlikely(e.uge(number, width)), |past_first_row| {
        if !past_first_row {
            return vec![number, e.u64(0), e.u64(0)];
        }
        let row = e.udiv(number, width);
        vec![e.urem(number, width), e.urem(row, height), e.udiv(row, height)]
    });
    ids.try_into().unwrap_or([number; 3])
}

fn next_ids<'c>(e: &Emitter<'c>, [x, y, z]: [Val<'c>; 3], [width, height, _]: [Val<'c>; 3]) -> [Val<'c>; 3] {
    let step = |id, carry, count| {
        let next = e.add(id, carry);
        (e.select(e.ne(next, count), next, 0), e.resize(e.eq(next, count), 64))
    };
    let (x, carry) = step(x, e.u64(1), width);
    let (y, carry) = step(y, carry, height);
    [x, y, e.add(z, carry)]
}

/// The back end's state for one kernel.
struct Cpu<'k, 'c> {
    ids: [Val<'c>; 3],
    counts: [Val<'c>; 3],
    scratch: Val<'c>,
    slots: Slots,
    /// The tiles that are read from the slot of another.
    views: HashMap<Value, Permuted>,
    /// The scratch after the slots, which one instruction at a time uses as it likes.
    spare_bytes: usize,
    demands: Demands<'k>,
    folds: HashMap<Value, Vec<Fold>>,
    neighbours: HashMap<Value, Vec<Neighbour>>,
    /// Whether the kernel has a streaming store.
    streams: bool,
    spins: HashMap<Label, Spin<'c>>,
    /// The end of the call, past every remaining program.
    finish: BasicBlock<'c>,
}

impl<'c> Cpu<'_, 'c> {
    /// The address of a tile's first lane.
    fn slot(&self, e: &Emitter<'c>, tile: Value) -> Val<'c> {
        match self.slots.offset(tile) {
            Some(offset) => e.field(self.scratch, offset),
            None => e.unexpected(format!("{tile:?}, a tile with no slot"), e.ptr(0)),
        }
    }

    /// Room for `lanes` elements, as in a slot, until the end of the instruction.
    fn spare(&mut self, e: &Emitter<'c>, element: Scalar, lanes: u32) -> Val<'c> {
        self.spare_bytes = self.spare_bytes.max(slots::padded((lanes * element.bytes()) as usize));
        e.field(self.scratch, self.slots.bytes())
    }

    /// Nothing else orders a streaming store before a later store.
    fn drain_streaming_stores(&self, e: &Emitter<'c>) {
        if self.streams {
            e.intrinsic("llvm.x86.sse.sfence", &[], &[]);
        }
    }
}

impl<'c> Backend<'c> for Cpu<'_, 'c> {
    fn grid(&mut self, cx: &mut Program<'_, 'c>, query: Query) -> Val<'c> {
        match query {
            Query::ProgramId(axis @ 0..3) => self.ids[usize::from(axis)],
            Query::ProgramCount(axis @ 0..3) => self.counts[usize::from(axis)],
            _ => cx.e.unexpected(format!("{query:?}"), cx.e.int(64)),
        }
    }

    fn instruction(&mut self, cx: &mut Program<'_, 'c>, inst: &Inst) {
        let result = inst.results.first().copied();
        match (&inst.op, result) {
            (Op::Fused { shape, independent, body }, _) => {
                self.fused(cx, *shape, *independent, body, &inst.results)
            }
            (&Op::Permute { tile, from, by }, Some(result)) => {
                self.permute(cx, Permuted { tile, from, by }, result)
            }
            // The group that computed its tile has folded it.
            (Op::Reduce { .. }, Some(result)) if cx.known(result).is_some() => {}
            (&Op::Reduce { reduction, along: None, tile, shape, live }, Some(result)) => {
                let total = self.reduce(cx, reduction, tile, shape, live);
                cx.define(result, total);
            }
            (Op::Dot(dot), Some(result)) => self.dot(cx, dot, result),
            (&Op::Load { access, cache }, Some(result)) if access.lanes.is_none() => {
                let loaded = access::load_scalar(cx, access, cache);
                cx.define(result, loaded);
            }
            (&Op::Store { access, value, cache }, _) if access.lanes.is_none() => {
                access::store_scalar(cx, access, value, cache);
            }
            (&Op::Atomic { access, op, ordering, .. }, _) => self.atomic(cx, access, op, ordering, result),
            (&Op::Fence { ordering, .. }, _) => self.fence(cx.e, ordering),
            (&Op::Wait { address, until, value, timeout, .. }, Some(result)) => {
                let seen = self.wait(cx, address, until, value, timeout);
                cx.define(result, seen);
            }
            (&Op::Spin { repeated, step }, _) => self.spin(cx, repeated, step),
            (Op::Clock, Some(result)) => cx.define(result, sync::clock(cx.e)),
            // One thread runs the program, so its accesses are in order already.
            (Op::Barrier, _) => {}
            (other, _) => cx.e.reject(format!("{other:?} outside a fused group")),
        }
    }

    fn has_faulted(&mut self, cx: &Program<'_, 'c>) -> Val<'c> {
        let (e, claim) = (cx.e, cx.e.field(cx.env, offset_of!(Environment, fault_claim)));
        e.ne(e.load_atomic(e.int(32), claim, 4, AtomicOrdering::Monotonic), 0)
    }

    fn flag(&mut self, cx: &Program<'_, 'c>) -> Val<'c> {
        cx.e.variable(cx.e.int(1))
    }

    fn send(&mut self, cx: &mut Program<'_, 'c>, moves: &[(Value, Value)]) -> Vec<Val<'c>> {
        self.assign_at_once(cx, moves);
        Vec::new()
    }

    fn receive(&mut self, _: &mut Program<'_, 'c>, _: &[Value], _: Vec<Val<'c>>) {}
}

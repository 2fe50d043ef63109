//! Lowers programs to vector loops for the CPU.
//!
//! The entry function runs a range of programs. A fused group becomes a [`sweep`]: a loop nest that holds a few vectors
//! of each tile in registers at a time. Any other tile lives in a slot of the worker's [`scratch`] memory, row by row.

mod access;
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

use inkwell::attributes::AttributeLoc;

use super::control::{Backend, lower_body};
use super::memory::Variable;
use super::program::load_args;
use super::reducer::Reducer;
use super::{Emitter, Program, Val, reject};
use crate::Compiled;
use crate::ir::{Inst, Kernel, Op, Value};
use permute::Permuted;
use plan::Planner;
use scratch::Scratch;
use sync::Synchronizer;

/// Builds the entry function, which is a `host::CpuEntry`, and records in `compiled` what it needs.
pub fn lower(e: &Emitter<'_>, kernel: &Kernel, compiled: &mut Compiled) {
    let (ptr, number) = (e.ptr(0), e.int(64));
    let function = e.begin_function(&compiled.entry, None, &[ptr, ptr, ptr, number, number, ptr]);
    // Only scratch is `noalias`, because any two addresses in the heap may alias.
    function.add_attribute(AttributeLoc::Param(5), e.attribute("noalias", 0));
    function.add_attribute(AttributeLoc::Param(5), e.attribute("align", 64));
    let params @ [_, args, grid, first, end, scratch] = e.params();
    for (param, name) in params.iter().zip(["env", "args", "grid", "first", "end", "scratch"]) {
        param.set_name(name);
    }

    let cx = &Program::new(e, kernel, compiled.fingerprint);
    cx.define_params(load_args(e, kernel, args));
    let counts = [0, 4, 8].map(|offset| e.resize(e.load_invariant(e.int(32), grid, offset, 4), 64));
    let scratch = &Scratch::new(cx, scratch);
    let (planner, sync) = (Planner::new(scratch), Synchronizer::new(scratch));
    let mut cpu = Cpu { ids: counts, counts, scratch, planner, sync };

    e.if_then(e.ult(first, end), || {
        let [x, y, z] = program_ids(e, first, counts);
        e.repeat([first, x, y, z], |[number, x, y, z]| {
            cpu.ids = [x, y, z];
            lower_body(cx, &mut cpu, |e| Variable::zeroed(e, e.int(1)));
            let ([x, y, z], number) = (next_ids(e, [x, y, z], counts), e.add(number, 1));
            ([number, x, y, z], e.ult(number, end))
        });
    });
    cpu.sync.finish();
    compiled.scratch_bytes = scratch.bytes();
}

/// The position of program `number` in the grid. The usual call starts in the first row, and needs no division.
fn program_ids<'c>(e: &Emitter<'c>, number: Val<'c>, [width, height, _]: [Val<'c>; 3]) -> [Val<'c>; 3] {
    e.choose(e.unlikely(e.uge(number, width)), |past_first_row| {
        if !past_first_row {
            return [number, e.u64(0), e.u64(0)];
        }
        let row = e.udiv(number, width);
        [e.urem(number, width), e.urem(row, height), e.udiv(row, height)]
    })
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

/// Hands each instruction to the part that lowers it.
struct Cpu<'a, 'c> {
    ids: [Val<'c>; 3],
    counts: [Val<'c>; 3],
    scratch: &'a Scratch<'a, 'c>,
    planner: Planner<'a, 'c>,
    sync: Synchronizer<'a, 'c>,
}

impl<'c> Backend<'c> for Cpu<'_, 'c> {
    fn program_id(&self, axis: u8) -> Val<'c> {
        self.ids[usize::from(axis)]
    }

    fn program_count(&self, axis: u8) -> Val<'c> {
        self.counts[usize::from(axis)]
    }

    fn instruction(&mut self, inst: &Inst) -> Option<Val<'c>> {
        let (scratch, cx, results) = (self.scratch, self.scratch.cx, &inst.results[..]);
        match inst.op {
            Op::Fused { shape, independent, ref body } => {
                fused::lower(&self.planner, shape, independent, body, results)
            }
            Op::Permute { tile, from, by } => Permuted { tile, from, by }.lower(scratch, results[0]),
            Op::Repack { tile, from } => scratch.copy_bytes(tile, from, results[0]),
            Op::Reduce { reduction, along: None, tile, shape, live } => {
                let reduce = || reduce::lower(Reducer::new(cx, reduction, tile), scratch, shape, live);
                // The result is already known if the group that computed the tile has reduced it too.
                return Some(cx.known(results[0]).unwrap_or_else(reduce));
            }
            Op::Dot(ref dot) => dot::lower(scratch, dot, results[0]),
            Op::Load { access, cache } if access.lanes.is_none() => {
                return Some(access::load_scalar(cx, access, cache));
            }
            Op::Store { access, value, cache } if access.lanes.is_none() => {
                access::store_scalar(cx, access, value, cache)
            }
            Op::Atomic { access, op, ordering, .. } => {
                let result =
                    results.first().copied().filter(|&result| self.planner.demands.uses_of(result) > 0);
                return self.sync.atomic(access, op, ordering, result);
            }
            Op::Fence { ordering, .. } => self.sync.fence(ordering),
            Op::Wait { address, until, value, timeout, .. } => {
                return Some(self.sync.wait(address, until, value, timeout));
            }
            Op::Poll { access, quorum, until, value, .. } => {
                cx.define(results[1], self.sync.poll(access, quorum, until, value, results[0]))
            }
            Op::Spin { repeated, step } => self.sync.spin(repeated, step),
            Op::Clock => return Some(self.sync.clock()),
            // One thread runs the whole program, so its accesses are already in order.
            Op::Barrier => {}
            ref other => reject(format!("{other:?} outside a fused group")),
        }
        None
    }

    fn has_faulted(&self) -> Val<'c> {
        let cx = self.scratch.cx;
        cx.e.ne(cx.fault_claim().emit(cx.e), 0)
    }

    fn send(&mut self, moves: &[(Value, Value)]) -> Vec<Val<'c>> {
        self.scratch.assign_in_parallel(moves);
        Vec::new()
    }
}

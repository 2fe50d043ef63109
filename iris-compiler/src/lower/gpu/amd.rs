//! AMD's primitives.
//!
//! Atomics carry no `amdgpu.no.*.memory` metadata: the heap is fine-grained and may be a peer's, and with that
//! metadata LLVM would pick instructions that do nothing on such memory.

mod buffer;
mod matrix;
mod shuffle;

use std::cell::Cell;
use std::mem::offset_of;

use inkwell::module::FlagBehavior;
use inkwell::values::{InstructionOpcode, InstructionValue};

use super::plan::KernelPlan;
use super::primitives::{Primitives, SharedMemory, axis_name, word};
use crate::Gfx;
use crate::abi::Environment;
use crate::features::SharedFill;
use crate::ir::{LoadCache, Ordering, Scalar, Scope, StoreCache};
use crate::lower::atomic::{self, Atomic, SYSTEM_SCOPE};
use crate::lower::emit::instruction;
use crate::lower::{Emitter, Program, Val, ok};
use crate::matrix::{MatrixInstruction, MatrixLoad};
use buffer::Buffer;

/// LLVM's `amdgpu_kernel`.
const CALLING_CONVENTION: u32 = 91;

/// Version 5 loads on every ROCm since 5.3; LLVM's default would need 6.3.
const CODE_OBJECT_VERSION: u32 = 500;

/// The vector registers that a thread can name.
const MAX_VGPRS: u32 = 256;

/// An accumulator stays in ordinary vector registers if it takes at most half of the 256.
const MAX_ACCUMULATOR_VGPRS: u32 = 128;

/// Inputs that no kernel reads. Unless told so, the runtime and the hardware set them up for every launch and wave.
const UNUSED_INPUTS: &[&str] = &[
    "cluster-id-x",
    "cluster-id-y",
    "cluster-id-z",
    "completion-action",
    "default-queue",
    "dispatch-id",
    "dispatch-ptr",
    "flat-scratch-init",
    "heap-ptr",
    "hostcall-ptr",
    "lds-kernel-id",
    "multigrid-sync-arg",
    "queue-ptr",
    "workitem-id-y",
    "workitem-id-z",
];

pub struct Amd<'a, 'c> {
    e: &'a Emitter<'c>,
    gfx: Gfx,
    has_direct_loads: bool,
    shared: SharedMemory<'c>,
    /// Whether the kernel reads each block id, and any block count.
    reads_id: [Cell<bool>; 3],
    reads_count: Cell<bool>,
}

impl<'a, 'c> Amd<'a, 'c> {
    /// Makes the current function a kernel.
    pub fn new(e: &'a Emitter<'c>, plan: &KernelPlan, gfx: Gfx) -> Self {
        e.function().set_call_conventions(CALLING_CONVENTION);
        let version = e.u32(CODE_OBJECT_VERSION);
        e.module.add_basic_value_flag("amdhsa_code_object_version", FlagBehavior::Error, version);
        let (reads_id, reads_count) = Default::default();
        let has_direct_loads = plan.features.shared_fill == SharedFill::DirectLoad;
        let amd = Self { e, gfx, has_direct_loads, shared: SharedMemory::new(e), reads_id, reads_count };
        e.set_attribute("amdgpu-flat-work-group-size", &format!("{0},{0}", plan.threads));
        if plan.features.has_agprs && (1..=MAX_ACCUMULATOR_VGPRS).contains(&plan.accumulator_lanes()) {
            // Without this, LLVM would copy the accumulator into and out of AGPRs in every iteration.
            e.set_attribute("amdgpu-agpr-alloc", "0");
        }
        if let Some(asked) = plan.registers {
            // A compute unit has at least twice the registers of NVIDIA's multiprocessor, so this is no larger a share.
            // LLVM needs the room: it hoists constants out of loops into vector registers, and then spills them.
            let registers = (2 * asked).min(MAX_VGPRS);
            // Where a GPU has AGPRs, LLVM doubles the number, and gives half of the sum to them unless told not to.
            let vgprs = if plan.features.has_agprs { registers / 2 } else { registers };
            e.set_attribute("amdgpu-num-vgpr", &vgprs.to_string());
            e.set_attribute("amdgpu-agpr-alloc", "0");
        }
        e.set_attribute("uniform-work-group-size", "true");
        UNUSED_INPUTS.iter().for_each(|input| amd.mark_unused(input));
        amd
    }

    fn is_cdna(&self) -> bool {
        matches!(self.gfx, Gfx::Gfx90a | Gfx::Gfx942 | Gfx::Gfx950)
    }

    /// A release on CDNA writes L2 back, and must wait for the write-back. LLVM 22 drops its own wait if no store is in
    /// flight, which lets the signal overtake the data. LLVM does keep an explicit wait.
    fn must_await_write_back(&self, ordering: Ordering, scope: Scope) -> bool {
        self.is_cdna() && scope != Scope::Program && ordering.releases()
    }

    /// On CDNA, waits for this warp's loads and stores of device memory.
    fn await_accesses(&self) {
        /// `vmcnt(0)`, with the other counters at their greatest.
        const NO_VECTOR_ACCESSES: u32 = 0x0f70;
        self.e.intrinsic("llvm.amdgcn.s.waitcnt", &[self.e.u32(NO_VECTOR_ACCESSES)]);
    }

    fn mark_unused(&self, input: &str) {
        self.e.set_attribute(&format!("amdgpu-no-{input}"), "");
    }

    /// Sets the cache policy of an access. LLVM derives each generation's cache bits from these two marks.
    fn set_policy(&self, access: InstructionValue<'c>, streams: bool, bypasses: bool) {
        if streams || bypasses {
            self.e.mark_nontemporal(access);
        }
        ok(access.set_volatile(bypasses));
    }
}

impl<'c> Primitives<'c> for Amd<'_, 'c> {
    fn thread(&self) -> Val<'c> {
        self.e.intrinsic("llvm.amdgcn.workitem.id.x", &[])
    }

    fn block_id(&self, axis: u8) -> Val<'c> {
        self.reads_id[usize::from(axis)].set(true);
        self.e.intrinsic(&format!("llvm.amdgcn.workgroup.id.{}", axis_name(axis)), &[])
    }

    fn block_count(&self, axis: u8) -> Val<'c> {
        self.reads_count.set(true);
        // The hidden arguments start with the three block counts.
        let hidden = self.e.intrinsic("llvm.amdgcn.implicitarg.ptr", &[]);
        self.e.load_invariant(self.e.int(32), hidden, 4 * usize::from(axis), 4)
    }

    fn shared(&self) -> Val<'c> {
        self.shared.0.into()
    }

    fn barrier(&self) {
        self.fence(Ordering::Release, Scope::Program);
        self.e.intrinsic("llvm.amdgcn.s.barrier", &[]);
        self.fence(Ordering::Acquire, Scope::Program);
    }

    /// On CDNA a barrier leaves stores in flight, and the releasing wave can wait only for its own.
    fn drain_stores(&self) {
        if self.is_cdna() {
            self.await_accesses();
        }
    }

    fn shuffle(&self, word: Val<'c>, mask: u32) -> Val<'c> {
        shuffle::xor(self.e, self.gfx, self.thread(), word, mask)
    }

    fn shuffle_from(&self, word: Val<'c>, lane: Val<'c>) -> Val<'c> {
        shuffle::from_lane(self.e, word, lane)
    }

    fn first_lane(&self, word: Val<'c>) -> Val<'c> {
        self.e.lanewise("llvm.amdgcn.readfirstlane", [word])
    }

    fn approx_exp2(&self, x: Val<'c>) -> Val<'c> {
        self.e.lanewise("llvm.amdgcn.exp2", [x])
    }

    fn clock(&self) -> Val<'c> {
        self.e.intrinsic("llvm.readsteadycounter", &[])
    }

    fn lasts(&self, cx: &Program<'_, 'c>, ticks: Val<'c>, nanoseconds: Val<'c>) -> Val<'c> {
        // Compares floats, so that neither product can overflow.
        let (e, khz) = (self.e, cx.environment(offset_of!(Environment, clock_khz)));
        let [ticks, nanoseconds, khz] =
            [ticks, nanoseconds, khz].map(|x| e.convert(InstructionOpcode::UIToFP, x, e.ty(Scalar::F32)));
        e.fcmp(inkwell::FloatPredicate::OGE, e.fmul(ticks, 1e6), e.fmul(nanoseconds, khz))
    }

    fn back_off(&self, _: Val<'c>) {
        // In units of 64 cycles.
        self.e.intrinsic("llvm.amdgcn.s.sleep", &[self.e.u32(2)]);
    }

    fn load(&self, address: Val<'c>, bytes: u32, cache: LoadCache) -> Val<'c> {
        let value = self.e.load(word(self.e, bytes), address, bytes);
        let streams = matches!(cache, LoadCache::Global | LoadCache::Streaming);
        self.set_policy(instruction(value), streams, cache == LoadCache::Volatile);
        value
    }

    fn store(&self, address: Val<'c>, value: Val<'c>, bytes: u32, cache: StoreCache) {
        let store = self.e.store(address, value, bytes);
        self.set_policy(store, cache == StoreCache::Streaming, cache == StoreCache::WriteThrough);
    }

    fn atomic(&self, atomic: Atomic<'c>) -> Val<'c> {
        let mut ordering = atomic.ordering;
        if self.must_await_write_back(ordering, atomic.scope) {
            self.fence(Ordering::Release, atomic.scope);
            ordering = if ordering == Ordering::AcqRel { Ordering::Acquire } else { Ordering::Relaxed };
        }
        Atomic { ordering, ..atomic }.emit_in(self.e, scope_name(atomic.scope))
    }

    fn adds_atomically(&self, _: Scalar) -> bool {
        true
    }

    fn fence(&self, ordering: Ordering, scope: Scope) {
        atomic::fence(self.e, ordering, scope_name(scope));
        if self.must_await_write_back(ordering, scope) {
            self.drain_stores();
        }
    }

    fn matrix(&self, instruction: MatrixInstruction, operands: [Val<'c>; 3]) -> Val<'c> {
        matrix::multiply(self.e, instruction, operands)
    }

    fn load_matrix(&self, instruction: MatrixLoad, address: Val<'c>) -> Val<'c> {
        matrix::load(self.e, instruction, address)
    }

    fn load_or_zero(&self, e: &Emitter<'c>, base: Val<'c>, offset: Val<'c>, live: Val<'c>) -> Val<'c> {
        Buffer::new(e, base, self.is_cdna()).load(offset, live)
    }

    fn load_direct(&self, e: &Emitter<'c>, to: Val<'c>, base: Val<'c>, offset: Val<'c>, live: Val<'c>) {
        Buffer::new(e, base, self.is_cdna()).load_direct(to, offset, live);
    }

    /// The hardware counts loads, not groups of them, so this waits for all.
    fn await_copies(&self, _: u32) {
        if self.has_direct_loads {
            self.await_accesses();
        }
    }

    fn keep_loads_ahead(&self) {
        /// What the scheduler may still move across: vector and scalar arithmetic, and accesses of shared memory.
        const MAY_CROSS: u32 = 0x2 | 0x4 | 0x80 | 0x100 | 0x200;
        self.e.intrinsic("llvm.amdgcn.sched.barrier", &[self.e.u32(MAY_CROSS)]);
    }

    fn keep_steps_apart(&self) {
        /// What the scheduler may still move across: vector and scalar arithmetic.
        const MAY_CROSS: u32 = 0x2 | 0x4;
        self.e.intrinsic("llvm.amdgcn.sched.barrier", &[self.e.u32(MAY_CROSS)]);
    }

    fn opaque(&self, number: Val<'c>) -> Val<'c> {
        self.e.opaque(number)
    }

    fn finish(&self, shared_bytes: u32) {
        if self.has_direct_loads {
            buffer::separate_direct_loads(self.e);
        }
        self.shared.finish(self.e, Some(shared_bytes));
        for (reads, input) in self.reads_id[1..].iter().zip(["workgroup-id-y", "workgroup-id-z"]) {
            if !reads.get() {
                self.mark_unused(input);
            }
        }
        if !self.reads_count.get() {
            self.mark_unused("implicitarg-ptr");
        }
    }
}

fn scope_name(scope: Scope) -> &'static str {
    match scope {
        Scope::Program => "workgroup",
        Scope::Device => "agent",
        Scope::System => SYSTEM_SCOPE,
    }
}

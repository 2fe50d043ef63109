//! AMD's primitives.
//!
//! Atomics carry no `amdgpu.no.*.memory` metadata: the heap is fine-grained and may be a peer's, and with that
//! metadata LLVM would pick instructions that do nothing on such memory.

use std::cell::Cell;
use std::mem::offset_of;

use inkwell::attributes::AttributeLoc;
use inkwell::module::FlagBehavior;
use inkwell::values::{BasicValue, FunctionValue, InstructionOpcode, InstructionValue};

use super::layout::Plan;
use super::primitives::{
    Atomic, Entry, MOST_LOAD_OFFSET, Primitives, SharedMemory, begin_kernel, llvm_atomic, llvm_fence, word,
};
use crate::abi::Environment;
use crate::ir::{Kernel, LoadCache, Ordering, Query, Scalar, Scope, StoreCache};
use crate::lower::emit::{Emitter, Val};
use crate::lower::program::Program;
use crate::matrix::MatrixInstruction;
use crate::{Gfx, Warp};

/// LLVM's `amdgpu_kernel`.
const CALLING_CONVENTION: u32 = 91;

/// Version 5 loads on every ROCm since 5.3; LLVM's default would need 6.3.
const CODE_OBJECT_VERSION: u32 = 500;

/// Half of the 256 registers that every instruction can name.
const MOST_SUMS_IN_VECTOR_REGISTERS: u32 = 128;

/// What the runtime and the hardware would otherwise set up for every launch and every wave.
const NEVER_USED: &[&str] = &[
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

struct Amd<'a, 'c> {
    e: &'a Emitter<'c>,
    gfx: Gfx,
    function: FunctionValue<'c>,
    shared: SharedMemory<'c>,
    reads_id: [Cell<bool>; 3],
    reads_count: Cell<bool>,
}

pub(super) fn begin<'a, 'c>(
    e: &'a Emitter<'c>,
    kernel: &Kernel,
    name: &str,
    plan: &Plan,
    gfx: Gfx,
) -> Entry<'a, 'c> {
    let function = begin_kernel(e, kernel, name);
    function.set_call_conventions(CALLING_CONVENTION);
    e.module.add_basic_value_flag(
        "amdhsa_code_object_version",
        FlagBehavior::Error,
        e.u32(CODE_OBJECT_VERSION),
    );
    let shared = SharedMemory::new(e);
    let amd = Amd { e, gfx, function, shared, reads_id: Default::default(), reads_count: Cell::new(false) };
    amd.set("amdgpu-flat-work-group-size", &format!("{0},{0}", plan.threads));
    if gfx.warp() == Warp::W64 && (1..=MOST_SUMS_IN_VECTOR_REGISTERS).contains(&plan.most_sums()) {
        // Or LLVM would copy the sums in and out of the accumulation registers in every round.
        amd.set("amdgpu-agpr-alloc", "0");
    }
    amd.set("uniform-work-group-size", "true");
    NEVER_USED.iter().for_each(|input| amd.does_without(input));
    let mut params = function.get_params();
    Entry { primitives: Box::new(amd), environment: params.remove(0), params }
}

impl<'c> Amd<'_, 'c> {
    fn is_cdna(&self) -> bool {
        matches!(self.gfx, Gfx::Gfx90a | Gfx::Gfx942 | Gfx::Gfx950)
    }

    /// A release on CDNA writes L2 back, and must wait for that. LLVM 22 drops its own wait if no store is in flight,
    /// which lets the signal overtake the data. It keeps an explicit one.
    fn must_await_write_back(&self, ordering: Ordering, scope: Scope) -> bool {
        self.is_cdna() && scope != Scope::Program && matches!(ordering, Ordering::Release | Ordering::AcqRel)
    }

    fn set(&self, attribute: &str, value: &str) {
        let attribute = self.e.context.create_string_attribute(attribute, value);
        self.function.add_attribute(AttributeLoc::Function, attribute);
    }

    fn does_without(&self, input: &str) {
        self.set(&format!("amdgpu-no-{input}"), "");
    }

    /// LLVM picks each generation's cache bits from these two marks.
    fn mark(&self, access: Option<InstructionValue<'c>>, policy: Policy) {
        if policy != Policy::Cached {
            self.e.annotate(access, "nontemporal", &[self.e.u32(1)]);
        }
        if let (Policy::Bypass, Some(access)) = (policy, access) {
            self.e.ok(access.set_volatile(true));
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Policy {
    Cached,
    Streaming,
    Bypass,
}

impl<'c> Primitives<'c> for Amd<'_, 'c> {
    fn thread(&self) -> Val<'c> {
        self.e.intrinsic("llvm.amdgcn.workitem.id.x", &[], &[])
    }

    fn grid(&self, query: Query) -> Val<'c> {
        let e = self.e;
        match query {
            Query::ProgramId(axis) => {
                self.reads_id[usize::from(axis)].set(true);
                e.intrinsic(&format!("llvm.amdgcn.workgroup.id.{}", char::from(b'x' + axis)), &[], &[])
            }
            Query::ProgramCount(axis) => {
                // The hidden arguments start with the three block counts.
                self.reads_count.set(true);
                let hidden = e.intrinsic("llvm.amdgcn.implicitarg.ptr", &[], &[]);
                e.load_invariant(e.int(32), e.field(hidden, 4 * usize::from(axis)), 4)
            }
            _ => e.unexpected(format!("{query:?}"), e.int(32)),
        }
    }

    fn shared(&self) -> Val<'c> {
        self.shared.start()
    }

    fn barrier(&self) {
        self.fence(Ordering::Release, Scope::Program);
        self.e.intrinsic("llvm.amdgcn.s.barrier", &[], &[]);
        self.fence(Ordering::Acquire, Scope::Program);
    }

    /// On CDNA a barrier leaves stores in flight, and the releasing wave can wait only for its own.
    fn drain_stores(&self) {
        /// `vmcnt(0)`, with the other counters at their greatest.
        const NO_VECTOR_ACCESSES: u32 = 0x0f70;
        if self.is_cdna() {
            self.e.intrinsic("llvm.amdgcn.s.waitcnt", &[], &[self.e.u32(NO_VECTOR_ACCESSES)]);
        }
    }

    fn shuffle(&self, word: Val<'c>, mask: u32) -> Val<'c> {
        let e = self.e;
        let lane = e.and(e.xor(self.thread(), e.u32(mask)), e.u32(self.gfx.warp().width() - 1));
        e.intrinsic("llvm.amdgcn.ds.bpermute", &[], &[e.shl(lane, 2), word])
    }

    fn clock(&self) -> Val<'c> {
        self.e.intrinsic("llvm.readsteadycounter", &[], &[])
    }

    fn lasts(&self, cx: &Program<'_, 'c>, ticks: Val<'c>, nanoseconds: Val<'c>) -> Val<'c> {
        // In floats, where neither product can overflow.
        let (e, khz) = (self.e, cx.environment(offset_of!(Environment, clock_khz)));
        let [ticks, nanoseconds, khz] =
            [ticks, nanoseconds, khz].map(|x| e.convert(InstructionOpcode::UIToFP, x, e.ty(Scalar::F32)));
        e.fcmp(inkwell::FloatPredicate::OGE, e.fmul(ticks, 1e6), e.fmul(nanoseconds, khz))
    }

    fn back_off(&self, _: Val<'c>) {
        // In units of 64 cycles.
        self.e.intrinsic("llvm.amdgcn.s.sleep", &[], &[self.e.u32(2)]);
    }

    fn load(&self, address: Val<'c>, bytes: u32, cache: LoadCache) -> Val<'c> {
        let value = self.e.load(word(self.e, bytes), address, bytes);
        let policy = match cache {
            LoadCache::Global | LoadCache::Streaming => Policy::Streaming,
            LoadCache::Volatile => Policy::Bypass,
            _ => Policy::Cached,
        };
        self.mark(value.as_instruction_value(), policy);
        value
    }

    fn store(&self, address: Val<'c>, value: Val<'c>, bytes: u32, cache: StoreCache) {
        let policy = match cache {
            StoreCache::Streaming => Policy::Streaming,
            StoreCache::WriteThrough => Policy::Bypass,
            _ => Policy::Cached,
        };
        self.mark(self.e.store(address, value, bytes), policy);
    }

    fn atomic(&self, atomic: Atomic<'c>) -> Option<Val<'c>> {
        let mut ordering = atomic.ordering;
        if self.must_await_write_back(ordering, atomic.scope) {
            self.fence(Ordering::Release, atomic.scope);
            ordering = if ordering == Ordering::AcqRel { Ordering::Acquire } else { Ordering::Relaxed };
        }
        llvm_atomic(self.e, Atomic { ordering, ..atomic }, scope_name(atomic.scope))
    }

    fn adds_atomically(&self, _: Scalar) -> bool {
        true
    }

    fn fence(&self, ordering: Ordering, scope: Scope) {
        llvm_fence(self.e, ordering, scope_name(scope));
        if self.must_await_write_back(ordering, scope) {
            self.drain_stores();
        }
    }

    fn matrix(&self, instruction: MatrixInstruction, operands: &[Val<'c>]) -> Val<'c> {
        let (e, sums) = (self.e, self.e.vector(self.e.ty(Scalar::F32), 4));
        let (f16, bf16) = (e.context.f16_type().into(), e.context.bf16_type().into());
        let (name, factor) = match instruction {
            MatrixInstruction::Mfma16x16x4F32 => ("16x16x4f32", e.ty(Scalar::F32)),
            MatrixInstruction::Mfma16x16x16F16 => ("16x16x16f16", e.vector(f16, 4)),
            MatrixInstruction::Mfma16x16x16Bf16 => ("16x16x16bf16.1k", e.vector(e.int(16), 4)),
            MatrixInstruction::Mfma16x16x32F16 => ("16x16x32.f16", e.vector(f16, 8)),
            MatrixInstruction::Mfma16x16x32Bf16 => ("16x16x32.bf16", e.vector(bf16, 8)),
            _ => return e.unexpected(format!("{instruction:?} for AMD"), sums),
        };
        let operands =
            operands.iter().zip([factor, factor, sums]).map(|(&operand, ty)| e.bitcast(operand, ty));
        let no_broadcasts = [e.u32(0); 3];
        e.intrinsic(
            &format!("llvm.amdgcn.mfma.f32.{name}"),
            &[],
            &Vec::from_iter(operands.chain(no_broadcasts)),
        )
    }

    /// A buffer load, which gives zeros for an offset past the size in its descriptor.
    fn load_or_zero(&self, base: Val<'c>, offset: Val<'c>, live: Val<'c>) -> Val<'c> {
        /// A data format, which raw loads ignore, but which must not be zero.
        const FORMAT: u32 = 7 << 12 | 4 << 15;
        /// A bit that RDNA wants set, and its way of checking offsets as CDNA does.
        const RDNA: u32 = 1 << 24 | 3 << 28;
        /// The bits above these are the stride of a structured buffer.
        const ADDRESS_BITS: u32 = 48;
        let (e, flags) = (self.e, if self.gfx.warp() == Warp::W32 { FORMAT | RDNA } else { FORMAT });
        let address = e.bitcast(e.and(e.address(base), (1 << ADDRESS_BITS) - 1), word(e, 8));
        let descriptor =
            e.shuffle(address, e.const_vector(e.int(32), [MOST_LOAD_OFFSET, flags].map(u64::from)), 0..4);
        let offset = e.select(live, offset, e.u32(MOST_LOAD_OFFSET.next_power_of_two()));
        e.intrinsic("llvm.amdgcn.raw.buffer.load", &[word(e, 16)], &[descriptor, offset, e.u32(0), e.u32(0)])
    }

    fn keep_loads_ahead(&self) {
        /// What the scheduler may still move across: vector and scalar arithmetic, and accesses of shared memory.
        const MAY_CROSS: u32 = 0x2 | 0x4 | 0x80 | 0x100 | 0x200;
        self.e.intrinsic("llvm.amdgcn.sched.barrier", &[], &[self.e.u32(MAY_CROSS)]);
    }

    fn hide(&self, number: Val<'c>) -> Val<'c> {
        self.e.opaque(number)
    }

    fn finish(&self, shared_bytes: u32) {
        self.shared.resize(self.e, shared_bytes);
        for (reads, input) in self.reads_id[1..].iter().zip(["workgroup-id-y", "workgroup-id-z"]) {
            if !reads.get() {
                self.does_without(input);
            }
        }
        if !self.reads_count.get() {
            self.does_without("implicitarg-ptr");
        }
    }
}

fn scope_name(scope: Scope) -> &'static str {
    match scope {
        Scope::Program => "workgroup",
        Scope::Device => "agent",
        Scope::System => "",
    }
}

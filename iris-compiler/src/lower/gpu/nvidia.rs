//! NVIDIA's primitives.
//!
//! Cache modifiers and atomics are inline PTX: LLVM cannot express cache modifiers, and LLVM 22 drops the
//! ordering and the scope of an atomic.

use inkwell::AtomicRMWBinOp as Update;
use itertools::Itertools;

use super::hopper::HopperPrimitives;
use super::plan::KernelPlan;
use super::primitives::{Primitives, SharedMemory, axis_name, word};
use crate::compiled::MAX_STATIC_SHARED_BYTES;
use crate::ir::{Kernel, LoadCache, Op, Ordering, Scalar, Scope, StoreCache, instructions};
use crate::lower::atomic::{Action, Atomic};
use crate::lower::{Emitter, Ty, Val, ok, reject};
use crate::matrix::{MatrixInstruction, MatrixLoad};
use crate::{Sm, Target};

/// LLVM's `ptx_kernel`.
const CALLING_CONVENTION: u32 = 71;

/// The registers that the threads of one block can have together.
const BLOCK_REGISTERS: u32 = 64 << 10;

pub struct Nvidia<'a, 'c> {
    pub(super) e: &'a Emitter<'c>,
    plan: &'a KernelPlan,
    sm: Sm,
    shared: SharedMemory<'c>,
}

/// Whether the kernel is one loop on tensor cores that needs at most half of a thread's registers. A second block then
/// keeps the cores busy while the first is at its barrier.
fn is_light_matmul(kernel: &Kernel, plan: &KernelPlan) -> bool {
    const MAX_ACCUMULATOR_LANES: u32 = 64;
    const MAX_DEPTH: u32 = 32;
    let is_heavy = |op: &Op| match op {
        Op::Dot(dot) => !dot.element.is_half() || dot.a.shape.cols > MAX_DEPTH,
        Op::Load { access, .. } => access.shape().is_some_and(|shape| shape.rows > 1),
        _ => false,
    };
    let loops = instructions(&kernel.body).filter(|inst| matches!(inst.op, Op::Loop { .. }));
    let products = loops.flat_map(|inst| inst.with_nested()).filter(|inst| matches!(inst.op, Op::Dot(_)));
    let is_small = (1..=MAX_ACCUMULATOR_LANES).contains(&plan.accumulator_lanes());
    is_small && !plan.waits && !kernel.contains(is_heavy) && products.count() == 1
}

impl<'a, 'c> Nvidia<'a, 'c> {
    /// Makes the current function a kernel.
    pub fn new(e: &'a Emitter<'c>, kernel: &Kernel, plan: &'a KernelPlan, sm: Sm) -> Self {
        e.function().set_call_conventions(CALLING_CONVENTION);
        e.set_attribute("nvvm.reqntid", &(plan.threads + plan.producer_threads).to_string());
        // A kernel with producers sets its registers itself.
        if plan.producer_threads == 0 && (plan.is_heavy() || plan.waits || plan.accumulator_lanes() > 0) {
            // Without this, ptxas would spill registers to fit one more block.
            e.set_attribute("nvvm.minctasm", if is_light_matmul(kernel, plan) { "2" } else { "1" });
        }
        if let Some(registers) = plan.registers {
            e.set_attribute("nvvm.maxnreg", &registers.min(BLOCK_REGISTERS / plan.threads).to_string());
            // For later cards LLVM keeps `f32`s in pairs, and the library's reductions then spill. Those cards run this PTX too.
            if sm > Sm::Sm90 {
                e.set_attribute("target-cpu", Target::Nvidia(Sm::Sm90).processor());
            }
        }
        Self { e, plan, sm, shared: SharedMemory::new(e) }
    }

    fn special_register(&self, name: &str) -> Val<'c> {
        self.e.intrinsic(&format!("llvm.nvvm.read.ptx.sreg.{name}"), &[])
    }

    /// Gathers the `count` fields of a struct, each of type `field`, into a vector.
    fn vector_of(&self, tuple: Val<'c>, field: Ty<'c>, count: u32) -> Val<'c> {
        let e = self.e;
        (0..count).fold(e.poison(e.vector(field, count)), |vector, index| {
            e.insert(vector, index, ok(e.builder.build_extract_value(tuple.into_struct_value(), index, "")))
        })
    }
}

impl<'c> Primitives<'c> for Nvidia<'_, 'c> {
    fn thread(&self) -> Val<'c> {
        self.special_register("tid.x")
    }

    fn block_id(&self, axis: u8) -> Val<'c> {
        self.special_register(&format!("ctaid.{}", axis_name(axis)))
    }

    fn block_count(&self, axis: u8) -> Val<'c> {
        self.special_register(&format!("nctaid.{}", axis_name(axis)))
    }

    fn shared(&self) -> Val<'c> {
        self.shared.0.into()
    }

    fn barrier(&self) {
        self.e.intrinsic("llvm.nvvm.barrier.cta.sync.aligned.all", &[self.e.u32(0)]);
    }

    fn barrier_among(&self, id: u32, threads: u32) {
        self.e.intrinsic("llvm.nvvm.barrier.cta.sync.aligned.count", &[id, threads].map(|n| self.e.u32(n)));
    }

    fn vote_any(&self, condition: &dyn Fn() -> Val<'c>) -> Option<Val<'c>> {
        let (e, name) = (self.e, "llvm.nvvm.barrier.cta.red.or.aligned");
        Some(match self.plan.producer_threads {
            0 => e.intrinsic(&format!("{name}.all"), &[e.u32(0), condition()]),
            _ => e.intrinsic(&format!("{name}.count"), &[e.u32(0), e.u32(self.plan.threads), condition()]),
        })
    }

    fn shuffle(&self, word: Val<'c>, mask: u32) -> Val<'c> {
        let [whole_warp, mask, last_lane] = [u32::MAX, mask, 31].map(|number| self.e.u32(number));
        self.e.intrinsic("llvm.nvvm.shfl.sync.bfly.i32", &[whole_warp, word, mask, last_lane])
    }

    fn shuffle_from(&self, word: Val<'c>, lane: Val<'c>) -> Val<'c> {
        let [whole_warp, last_lane] = [u32::MAX, 31].map(|number| self.e.u32(number));
        self.e.intrinsic("llvm.nvvm.shfl.sync.idx.i32", &[whole_warp, word, lane, last_lane])
    }

    fn approx_exp2(&self, x: Val<'c>) -> Val<'c> {
        // To keep subnormal results would take three more instructions.
        self.e.lanewise("llvm.nvvm.ex2.approx.ftz", [x])
    }

    fn clock(&self) -> Val<'c> {
        self.special_register("globaltimer")
    }

    fn back_off(&self, polls: Val<'c>) {
        // Sleeps a nanosecond for each poll so far, so that a short wait stays responsive.
        self.e.intrinsic("llvm.nvvm.nanosleep", &[self.e.umin(polls, 256)]);
    }

    fn load(&self, address: Val<'c>, bytes: u32, cache: LoadCache) -> Val<'c> {
        let (e, ty) = (self.e, word(self.e, bytes));
        let modifier = match cache {
            LoadCache::All => ".ca",
            LoadCache::Global => ".cg",
            LoadCache::Streaming => ".cs",
            LoadCache::Volatile => ".cv",
            _ => return e.load(ty, address, bytes),
        };
        let registers @ Registers { count, bits, .. } = Registers::holding(bytes);
        let text = format!("ld.global{modifier}{} {}, [${count}];", registers.suffix(), registers.list(0));
        let output = format!("={}", register_class(bits));
        let constraints = [vec![output.as_str(); count as usize], vec!["l"]].concat();
        if count == 1 {
            return e.resize(e.asm(&text, &constraints, Some(e.int(bits)), &[address]), 8 * bytes);
        }
        let tuple = e.context.struct_type(&vec![e.int(bits); count as usize], false);
        self.vector_of(e.asm(&text, &constraints, Some(tuple.into()), &[address]), e.int(bits), count)
    }

    fn store(&self, address: Val<'c>, value: Val<'c>, bytes: u32, cache: StoreCache) {
        let e = self.e;
        let modifier = match cache {
            StoreCache::WriteBack => ".wb",
            StoreCache::Global => ".cg",
            StoreCache::Streaming => ".cs",
            StoreCache::WriteThrough => ".wt",
            _ => {
                e.store(address, value, bytes);
                return;
            }
        };
        let registers @ Registers { count, bits, .. } = Registers::holding(bytes);
        let text = format!("st.global{modifier}{} [$0], {};", registers.suffix(), registers.list(1));
        let constraints = [vec!["l"], vec![register_class(bits); count as usize]].concat();
        let words = (0..count).map(|index| e.resize(e.lane(value, index), bits));
        e.asm(&text, &constraints, None, &[address].into_iter().chain(words).collect::<Vec<_>>());
    }

    fn atomic(&self, atomic: Atomic<'c>) -> Val<'c> {
        let (e, Atomic { address, element, action, ordering, scope, wants_result }) = (self.e, atomic);
        let bits = 8 * element.bytes();
        let (opcode, operation, operands) = match action {
            Action::Load => ("ld", format!("b{bits}"), vec![]),
            Action::Store(value) => ("st", format!("b{bits}"), vec![value]),
            Action::CompareExchange { expected, new } => {
                ("atom", format!("cas.b{bits}"), vec![expected, new])
            }
            Action::Update(update, value) => {
                let reads = wants_result || update == Update::Xchg || ordering.acquires();
                (if reads { "atom" } else { "red" }, update_name(update, element), vec![value])
            }
        };
        let (ty, has_result) = (e.ty(element), matches!(opcode, "ld" | "atom"));
        let class = match element {
            Scalar::F32 => "f",
            Scalar::F64 => "d",
            _ => register_class(bits),
        };
        let output = format!("={class}");
        let classes = has_result.then_some(output.as_str()).into_iter().chain(["l"]);
        let classes: Vec<_> = classes.chain(operands.iter().map(|_| class)).collect();
        let address_at = usize::from(has_result);
        let place = |index| if index == address_at { format!("[${index}]") } else { format!("${index}") };
        let places = (0..classes.len()).map(place).join(", ");
        let text = format!("{opcode}.{ordering}.{}.global.{operation} {places};", scope_name(scope));
        let args = [&[address], &operands[..]].concat();
        e.asm(&text, &classes, has_result.then_some(ty), &args)
    }

    /// PTX's memory model treats a vector access as one access of each element.
    fn atomic_vector(&self, e: &Emitter<'c>, atomic: Atomic<'c>, lanes: u32) -> Val<'c> {
        let (bits, scope) = (8 * atomic.element.bytes(), scope_name(atomic.scope));
        let (suffix, class) = (format!("relaxed.{scope}.global.v{lanes}.b{bits}"), register_class(bits));
        let list = |first| (first..first + lanes).map(|index| format!("${index}")).join(", ");
        if let Action::Store(vector) = atomic.action {
            let constraints = [vec!["l"], vec![class; lanes as usize]].concat();
            let args = [vec![atomic.address], e.lanes(vector)].concat();
            e.asm(&format!("st.{suffix} [$0], {{{}}};", list(1)), &constraints, None, &args);
            return vector;
        }
        let output = format!("={class}");
        let constraints = [vec![output.as_str(); lanes as usize], vec!["l"]].concat();
        let tuple = e.context.struct_type(&vec![e.int(bits); lanes as usize], false);
        let text = format!("ld.{suffix} {{{}}}, [${lanes}];", list(0));
        self.vector_of(e.asm(&text, &constraints, Some(tuple.into()), &[atomic.address]), e.int(bits), lanes)
    }

    fn adds_atomically(&self, half: Scalar) -> bool {
        half == Scalar::F16 || self.sm >= Sm::Sm90
    }

    fn polls_with_acquire(&self) -> bool {
        true
    }

    fn fence(&self, _: Ordering, scope: Scope) {
        // PTX has had one-way fences only since version 8.6.
        self.e.asm(&format!("fence.acq_rel.{};", scope_name(scope)), &[], None, &[]);
    }

    fn matrix(&self, instruction: MatrixInstruction, operands: [Val<'c>; 3]) -> Val<'c> {
        let (e, single) = (self.e, self.e.ty(Scalar::F32));
        // The intrinsic takes each word of A and B as a `pair`.
        let (variant, pair) = match instruction {
            MatrixInstruction::Mma16x8x16F16 => ("f32.f32", e.vector(e.half_ty(Scalar::F16), 2)),
            MatrixInstruction::Mma16x8x16Bf16 => ("bf16", e.int(32)),
            _ => reject(format!("{instruction:?} for NVIDIA")),
        };
        let words = operands.into_iter().zip([(4, pair), (2, pair), (4, single)]).flat_map(
            |(operand, (count, ty))| {
                let words = e.bitcast(operand, word(e, 4 * count));
                (0..count).map(move |index| e.bitcast(e.lane(words, index), ty))
            },
        );
        let name = format!("llvm.nvvm.mma.m16n8k16.row.col.{variant}");
        self.vector_of(e.intrinsic(&name, &words.collect_vec()), single, 4)
    }

    fn load_matrix(&self, instruction: MatrixLoad, address: Val<'c>) -> Val<'c> {
        let variant = match instruction {
            MatrixLoad::LdMatrix => "b16",
            MatrixLoad::LdMatrixTransposed => "trans.b16",
            MatrixLoad::TransposingRead => reject(format!("{instruction:?} for NVIDIA")),
        };
        let (e, name) = (self.e, format!("llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.{variant}"));
        self.vector_of(e.overloaded(&name, &[address.get_type()], &[address]), e.int(32), 4)
    }

    fn store_matrix(&self, address: Val<'c>, lanes: Val<'c>) {
        let (e, name) = (self.e, "llvm.nvvm.stmatrix.sync.aligned.m8n8.x4.b16");
        let args = [vec![address], e.lanes(e.bitcast(lanes, word(e, 16)))].concat();
        e.overloaded(name, &[address.get_type()], &args);
    }

    fn copy_async(&self, to: Val<'c>, from: Val<'c>, bytes: u32, live: Val<'c>, enabled: Val<'c>) {
        // Only a copy of 16 bytes can bypass the nearest cache.
        let cache = if bytes == 16 { "cg" } else { "ca" };
        // The copy is predicated, because a branch would keep ptxas from interleaving the copies with the products.
        let (e, text) = (self.e, format!("@$3 cp.async.{cache}.shared.global [$0], [$1], {bytes}, $2;"));
        e.asm(&text, &["r", "l", "b", "b"], None, &[e.resize(e.address(to), 32), from, e.not(live), enabled]);
    }

    fn commit_copies(&self) {
        self.e.asm("cp.async.commit_group;", &[], None, &[]);
    }

    fn await_copies(&self, latest: u32) {
        self.e.asm(&format!("cp.async.wait_group {latest};"), &[], None, &[]);
    }

    fn opaque(&self, number: Val<'c>) -> Val<'c> {
        self.e.opaque(number)
    }

    fn hopper(&self) -> Option<&dyn HopperPrimitives<'c>> {
        Some(self)
    }

    fn finish(&self, shared_bytes: u32) {
        let is_static = shared_bytes as usize <= MAX_STATIC_SHARED_BYTES;
        self.shared.finish(self.e, is_static.then_some(shared_bytes));
    }
}

/// The constraint for an integer register of `bits`.
fn register_class(bits: u32) -> &'static str {
    match bits {
        16 => "h",
        32 => "r",
        _ => "l",
    }
}

/// The registers that one access of `bytes` fills.
struct Registers {
    bytes: u32,
    count: u32,
    /// The size of each. PTX has no register as small as a byte.
    bits: u32,
}

impl Registers {
    fn holding(bytes: u32) -> Self {
        Self { bytes, count: bytes.div_ceil(4), bits: 8 * bytes.clamp(2, 4) }
    }

    fn suffix(&self) -> String {
        if self.count == 1 { format!(".b{}", 8 * self.bytes) } else { format!(".v{}.b32", self.count) }
    }

    /// The placeholders for the registers, from operand number `first` on.
    fn list(&self, first: u32) -> String {
        let list = (first..first + self.count).map(|index| format!("${index}")).join(", ");
        if self.count == 1 { list } else { format!("{{{list}}}") }
    }
}

fn update_name(update: Update, element: Scalar) -> String {
    let name = match update {
        Update::FAdd if element.is_half() => return format!("add.noftz.{}", element.name()),
        Update::FAdd => "add.f",
        Update::Add => "add.u",
        Update::And => "and.b",
        Update::Or => "or.b",
        Update::Xor => "xor.b",
        Update::Min => "min.s",
        Update::UMin => "min.u",
        Update::Max => "max.s",
        Update::UMax => "max.u",
        Update::Xchg => "exch.b",
        _ => reject(format!("the atomic {update:?} for NVIDIA")),
    };
    format!("{name}{}", 8 * element.bytes())
}

fn scope_name(scope: Scope) -> &'static str {
    match scope {
        Scope::Program => "cta",
        Scope::Device => "gpu",
        Scope::System => "sys",
    }
}

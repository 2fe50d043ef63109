//! NVIDIA's primitives.
//!
//! Cache modifiers and atomics are inline PTX: LLVM has no way to ask for the first, and LLVM 22 drops the
//! ordering and the scope of the second.

use inkwell::attributes::AttributeLoc;

use super::layout::Plan;
use super::primitives::load_behind_branch;
use super::primitives::{Action, Atomic, Entry, Primitives, SharedMemory, Update, begin_kernel, word};
use crate::Sm;
use crate::compiled::MAX_STATIC_SHARED_BYTES;
use crate::ir::{self, Kernel, LoadCache, Op, Ordering, Query, Scalar, Scope, StoreCache};
use crate::lower::emit::{Emitter, Ty, Val, lanes_of};
use crate::matrix::MatrixInstruction;

/// LLVM's `ptx_kernel`.
const CALLING_CONVENTION: u32 = 71;

struct Nvidia<'a, 'c> {
    e: &'a Emitter<'c>,
    sm: Sm,
    shared: SharedMemory<'c>,
}

pub(super) fn begin<'a, 'c>(
    e: &'a Emitter<'c>,
    kernel: &Kernel,
    name: &str,
    plan: &Plan,
    sm: Sm,
) -> Entry<'a, 'c> {
    let function = begin_kernel(e, kernel, name);
    function.set_call_conventions(CALLING_CONVENTION);
    let block = e.context.create_string_attribute("nvvm.reqntid", &plan.threads.to_string());
    function.add_attribute(AttributeLoc::Function, block);
    if plan.is_heavy() || plan.waits || plan.most_sums() > 0 {
        // Or ptxas would spill to fit one more block.
        let blocks = if is_light_matmul(kernel, plan) { "2" } else { "1" };
        let blocks = e.context.create_string_attribute("nvvm.minctasm", blocks);
        function.add_attribute(AttributeLoc::Function, blocks);
    }
    let mut params = function.get_params();
    let primitives = Box::new(Nvidia { e, sm, shared: SharedMemory::new(e) });
    Entry { primitives, environment: params.remove(0), params }
}

/// Whether the kernel is one loop on tensor cores that half a thread's registers are enough for. A second block then
/// keeps them busy while the first is at its barrier.
fn is_light_matmul(kernel: &Kernel, plan: &Plan) -> bool {
    const MOST_SUMS: u32 = 64;
    const MOST_DEPTH: u32 = 32;
    let (mut loops, mut is_light) = (0, !plan.waits && (1..=MOST_SUMS).contains(&plan.most_sums()));
    ir::walk(&kernel.body, &mut |inst| match &inst.op {
        Op::Dot(dot) => is_light &= dot.element.is_half() && dot.a.shape.cols <= MOST_DEPTH,
        Op::Load { access, .. } => is_light &= access.lanes.is_none_or(|lanes| lanes.shape.rows == 1),
        Op::Loop { body, .. } => {
            ir::walk(body, &mut |inst| loops += u32::from(matches!(inst.op, Op::Dot(_))))
        }
        _ => {}
    });
    is_light && loops == 1
}

impl<'c> Nvidia<'_, 'c> {
    fn special_register(&self, name: &str) -> Val<'c> {
        self.e.intrinsic(&format!("llvm.nvvm.read.ptx.sreg.{name}"), &[], &[])
    }

    /// A vector of the fields of `tuple`, each of type `field`.
    fn vector_of(&self, tuple: Option<Val<'c>>, field: Ty<'c>, count: u32) -> Val<'c> {
        let (e, unset) = (self.e, self.e.poison(self.e.vector(field, count)));
        let Some(Val::StructValue(tuple)) = tuple else { return unset };
        (0..count).fold(unset, |vector, index| {
            e.insert(vector, e.u32(index), e.built(e.builder.build_extract_value(tuple, index, ""), field))
        })
    }

    /// `name` is the intrinsic's, which takes each word of A and B as a `pair`.
    fn mma(&self, name: &str, pair: Ty<'c>, operands: &[Val<'c>]) -> Val<'c> {
        let (e, mut words) = (self.e, Vec::new());
        for (&operand, ty) in operands.iter().zip([pair, pair, e.ty(Scalar::F32)]) {
            let lanes = 0..lanes_of(operand.get_type()).unwrap_or(1);
            words.extend(lanes.map(|lane| e.bitcast(e.extract(operand, e.u32(lane)), ty)));
        }
        self.vector_of(Some(e.intrinsic(name, &[], &words)), e.ty(Scalar::F32), 4)
    }
}

impl<'c> Primitives<'c> for Nvidia<'_, 'c> {
    fn thread(&self) -> Val<'c> {
        self.special_register("tid.x")
    }

    fn grid(&self, query: Query) -> Val<'c> {
        let (register, axis) = match query {
            Query::ProgramId(axis) => ("ctaid", axis),
            Query::ProgramCount(axis) => ("nctaid", axis),
            _ => return self.e.unexpected(format!("{query:?}"), self.e.int(32)),
        };
        self.special_register(&format!("{register}.{}", char::from(b'x' + axis)))
    }

    fn shared(&self) -> Val<'c> {
        self.shared.start()
    }

    fn barrier(&self) {
        self.e.intrinsic("llvm.nvvm.barrier.cta.sync.aligned.all", &[], &[self.e.u32(0)]);
    }

    fn vote_any(&self, condition: &dyn Fn() -> Val<'c>) -> Option<Val<'c>> {
        Some(self.e.intrinsic("llvm.nvvm.barrier.cta.red.or.aligned.all", &[], &[self.e.u32(0), condition()]))
    }

    fn shuffle(&self, word: Val<'c>, mask: u32) -> Val<'c> {
        let (e, whole_warp, last_lane) = (self.e, u32::MAX, 31);
        e.intrinsic(
            "llvm.nvvm.shfl.sync.bfly.i32",
            &[],
            &[e.u32(whole_warp), word, e.u32(mask), e.u32(last_lane)],
        )
    }

    fn clock(&self) -> Val<'c> {
        self.special_register("globaltimer")
    }

    fn back_off(&self, polls: Val<'c>) {
        // A nanosecond for each poll so far: a prompt answer is seen promptly, and a late one soon enough.
        self.e.intrinsic("llvm.nvvm.nanosleep", &[], &[self.e.umin(polls, 256)]);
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
        let registers = Registers::holding(bytes);
        let text = format!(
            "ld.global{modifier}{} {}, [${}];",
            registers.suffix(),
            registers.list(0),
            registers.count
        );
        let output = format!("={}", registers.class());
        let constraints = [vec![output.as_str(); registers.count as usize], vec!["l"]].concat();
        let register = e.int(registers.bits());
        if registers.count == 1 {
            let value = e.asm(&text, &constraints, Some(register), &[address]);
            return value.map_or(e.poison(ty), |value| e.resize(value, 8 * bytes));
        }
        let tuple = e.context.struct_type(&vec![register; registers.count as usize], false);
        self.vector_of(e.asm(&text, &constraints, Some(tuple.into()), &[address]), register, registers.count)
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
        let registers = Registers::holding(bytes);
        let text = format!("st.global{modifier}{} [$0], {};", registers.suffix(), registers.list(1));
        let constraints = [vec!["l"], vec![registers.class(); registers.count as usize]].concat();
        let words =
            (0..registers.count).map(|index| e.resize(e.extract(value, e.u32(index)), registers.bits()));
        e.asm(&text, &constraints, None, &[address].into_iter().chain(words).collect::<Vec<_>>());
    }

    fn atomic(&self, atomic: Atomic<'c>) -> Option<Val<'c>> {
        let (e, Atomic { address, element, action, ordering, scope, wants_result }) = (self.e, atomic);
        let bits = 8 * element.bytes();
        let (opcode, operation, operands) = match action {
            Action::Load => ("ld", format!("b{bits}"), vec![]),
            Action::Store(value) => ("st", format!("b{bits}"), vec![value]),
            Action::CompareExchange { expected, new } => {
                ("atom", format!("cas.b{bits}"), vec![expected, new])
            }
            Action::Update(update, value) => {
                let reads = wants_result
                    || update == Update::Exchange
                    || matches!(ordering, Ordering::Acquire | Ordering::AcqRel);
                (if reads { "atom" } else { "red" }, update_name(update, element), vec![value])
            }
        };
        let (ty, has_result) = (e.ty(element), matches!(opcode, "ld" | "atom"));
        let class = match element {
            Scalar::F32 => "f",
            Scalar::F64 => "d",
            _ if bits == 64 => "l",
            _ => Registers::holding(element.bytes()).class(),
        };
        let output = format!("={class}");
        let classes = has_result.then_some(output.as_str()).into_iter().chain(["l"]);
        let classes: Vec<_> = classes.chain(operands.iter().map(|_| class)).collect();
        let place = |index| {
            if index == usize::from(has_result) { format!("[${index}]") } else { format!("${index}") }
        };
        let places = (0..classes.len()).map(place).collect::<Vec<_>>().join(", ");
        let text =
            format!("{opcode}.{}.{}.global.{operation} {places};", semantics(ordering), scope_name(scope));
        let args = [&[address], &operands[..]].concat();
        e.asm(&text, &classes, has_result.then_some(ty), &args)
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

    fn matrix(&self, instruction: MatrixInstruction, operands: &[Val<'c>]) -> Val<'c> {
        let (e, halves) = (self.e, self.e.vector(self.e.context.f16_type().into(), 2));
        let load =
            |name| self.vector_of(Some(e.intrinsic(name, &[operands[0].get_type()], operands)), e.int(32), 4);
        match instruction {
            MatrixInstruction::LdMatrix => load("llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16"),
            MatrixInstruction::LdMatrixTransposed => {
                load("llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.trans.b16")
            }
            MatrixInstruction::Mma16x8x16F16 => {
                self.mma("llvm.nvvm.mma.m16n8k16.row.col.f32.f32", halves, operands)
            }
            MatrixInstruction::Mma16x8x16Bf16 => {
                self.mma("llvm.nvvm.mma.m16n8k16.row.col.bf16", e.int(32), operands)
            }
            _ => e.unexpected(format!("{instruction:?} for NVIDIA"), e.vector(e.ty(Scalar::F32), 4)),
        }
    }

    fn copy_async(&self, to: Val<'c>, from: Val<'c>, live: Val<'c>, enabled: Val<'c>) {
        // A predicate, since a branch would keep ptxas from mixing the copies with the products.
        let (e, text) = (self.e, "@$3 cp.async.cg.shared.global [$0], [$1], 16, $2;");
        e.asm(text, &["r", "l", "b", "b"], None, &[e.resize(e.address(to), 32), from, e.not(live), enabled]);
    }

    fn commit_copies(&self) {
        self.e.asm("cp.async.commit_group;", &[], None, &[]);
    }

    fn await_copies(&self, latest: u32) {
        self.e.asm(&format!("cp.async.wait_group {latest};"), &[], None, &[]);
    }

    fn load_or_zero(&self, base: Val<'c>, offset: Val<'c>, live: Val<'c>) -> Val<'c> {
        load_behind_branch(self.e, self, [base, offset, live])
    }

    fn hide(&self, number: Val<'c>) -> Val<'c> {
        self.e.opaque(number)
    }

    fn finish(&self, shared_bytes: u32) {
        if shared_bytes as usize > MAX_STATIC_SHARED_BYTES {
            return self.shared.leave_to_launch(self.e);
        }
        self.shared.resize(self.e, shared_bytes);
    }
}

/// The registers that one access fills.
struct Registers {
    count: u32,
    bytes_each: u32,
}

impl Registers {
    fn holding(bytes: u32) -> Self {
        Self { count: bytes.div_ceil(4), bytes_each: bytes.min(4) }
    }

    /// No register is as small as a byte.
    fn bits(&self) -> u32 {
        8 * self.bytes_each.max(2)
    }

    fn class(&self) -> &'static str {
        if self.bits() == 16 { "h" } else { "r" }
    }

    fn suffix(&self) -> String {
        if self.count == 1 { format!(".b{}", 8 * self.bytes_each) } else { format!(".v{}.b32", self.count) }
    }

    /// Their places in the text, from operand number `first` on.
    fn list(&self, first: u32) -> String {
        let list =
            (first..first + self.count).map(|index| format!("${index}")).collect::<Vec<_>>().join(", ");
        if self.count == 1 { list } else { format!("{{{list}}}") }
    }
}

fn update_name(update: Update, element: Scalar) -> String {
    let (bits, sign) = (8 * element.bytes(), if element.is_signed() { 's' } else { 'u' });
    match update {
        Update::Add if element.is_half() => format!("add.noftz.{}", element.name()),
        Update::Add if element.is_float() => format!("add.f{bits}"),
        Update::Add => format!("add.u{bits}"),
        Update::And => format!("and.b{bits}"),
        Update::Or => format!("or.b{bits}"),
        Update::Xor => format!("xor.b{bits}"),
        Update::Min => format!("min.{sign}{bits}"),
        Update::Max => format!("max.{sign}{bits}"),
        Update::Exchange => format!("exch.b{bits}"),
    }
}

fn semantics(ordering: Ordering) -> &'static str {
    match ordering {
        Ordering::Relaxed => "relaxed",
        Ordering::Acquire => "acquire",
        Ordering::Release => "release",
        Ordering::AcqRel => "acq_rel",
    }
}

fn scope_name(scope: Scope) -> &'static str {
    match scope {
        Scope::Program => "cta",
        Scope::Device => "gpu",
        Scope::System => "sys",
    }
}

//! Hopper's primitives, as inline PTX.

use inkwell::values::InstructionOpcode;
use itertools::{Itertools, chain};

use super::primitives::{FactorA, Fenced, HopperPrimitives, MapFields, Mbarrier, RegisterChange};
use super::primitives::{Progress, TensorMap, WgmmaGroup};
use super::swizzle::{ELEMENT_BYTES, Major};
use crate::ir::Scalar;
use crate::lower::gpu::nvidia::Nvidia;
use crate::lower::{Emitter, Val, ok};
use crate::ptx::{HOPPER_TARGET, TENSOR_MAP_MARK, TENSOR_MAP_VERSION};

impl<'c> Nvidia<'_, 'c> {
    fn run(&self, text: &str, constraints: &[&str], args: &[Val<'c>]) {
        self.e.asm(text, constraints, None, args);
    }

    /// Makes this a kernel for `sm_90a`, which no later card can run.
    fn require_hopper(&self) {
        self.e.set_attribute("target-cpu", HOPPER_TARGET);
    }

    /// `text`, with each line marked as one that older drivers must not see.
    fn for_tensor_maps(&self, text: &str) -> String {
        self.require_hopper();
        self.e.set_attribute("target-features", &format!("+ptx{TENSOR_MAP_VERSION}"));
        text.lines().map(|line| format!("{} {TENSOR_MAP_MARK}", line.trim())).join("\n\t")
    }

    /// A copy of `word` that ptxas does not remove, as it would a `mov`.
    ///
    /// ptxas 12.9 can treat the registers of a `wgmma`'s factor as free after it, even if the loop's next round needs
    /// them again. So a `wgmma` only ever gets copies.
    fn copy_of(&self, word: Val<'c>) -> Val<'c> {
        self.e.asm("prmt.b32 $0, $1, 0, 0x3210;", &["=r", "r"], Some(self.e.int(32)), &[word])
    }

    fn test_phase(&self, how: &str, barrier: Mbarrier<'c>, parity: Val<'c>) -> Val<'c> {
        let text = format!("mbarrier.{how}.parity.shared::cta.b64 $0, [$1], $2;");
        self.e.asm(&text, &["=b", "r", "r"], Some(self.e.int(1)), &[barrier.0, parity])
    }

    /// Runs `text`, whose first `count` operands are `f32` results. They start as `start`, if that is given. `inputs`
    /// are the next operands, with their constraints.
    fn update_lanes(
        &self,
        text: &str,
        count: usize,
        start: Option<&[Val<'c>]>,
        inputs: &[(Val<'c>, &str)],
    ) -> Vec<Val<'c>> {
        let (e, start) = (self.e, start.unwrap_or_default());
        let ties = (0..start.len()).map(|index| index.to_string()).collect_vec();
        // The `&` keeps LLVM from giving a result and an input one register when they start with the same value.
        let constraints =
            chain!(vec!["=&f"; count], inputs.iter().map(|it| it.1), ties.iter().map(|it| &**it));
        let args = chain(inputs.iter().map(|it| it.0), start.iter().copied()).collect_vec();
        let tuple = (count > 0).then(|| e.context.struct_type(&vec![e.ty(Scalar::F32); count], false).into());
        let lanes = e.asm(text, &constraints.collect_vec(), tuple, &args);
        let lane = |index| ok(e.builder.build_extract_value(lanes.into_struct_value(), index, ""));
        (0..count as u32).map(lane).collect()
    }
}

impl<'c> HopperPrimitives<'c> for Nvidia<'_, 'c> {
    fn shared_address(&self, pointer: Val<'c>) -> Val<'c> {
        self.e.resize(self.e.address(pointer), 32)
    }

    fn multiprocessor(&self) -> Val<'c> {
        self.e.intrinsic("llvm.nvvm.read.ptx.sreg.smid", &[])
    }

    fn sync_warp(&self) {
        self.e.intrinsic("llvm.nvvm.bar.warp.sync", &[self.e.u32(u32::MAX)]);
    }

    fn elect(&self) -> Val<'c> {
        let leader = self.e.intrinsic("llvm.nvvm.elect.sync", &[self.e.u32(u32::MAX)]);
        ok(self.e.builder.build_extract_value(leader.into_struct_value(), 1, ""))
    }

    fn start_with_registers(&self, count: u32) {
        self.e.set_attribute("nvvm.maxnreg", &count.to_string());
    }

    fn change_registers(&self, change: RegisterChange) {
        let (action, count) = match change {
            RegisterChange::ShrinkTo(count) => ("dec", count),
            RegisterChange::GrowTo(count) => ("inc", count),
        };
        self.require_hopper();
        self.run(&format!("setmaxnreg.{action}.sync.aligned.u32 {count};"), &[], &[]);
    }

    fn keep_rolled(&self) {
        self.run(r#".pragma "nounroll";"#, &[], &[]);
    }

    fn fence_proxy(&self, fenced: Fenced) {
        self.run("fence.proxy.async.shared::cta;", &[], &[]);
        // To a fence that names no kind of memory, ptxas would add a slow one for the whole GPU.
        if fenced == Fenced::All {
            self.run("fence.proxy.async.global;", &[], &[]);
        }
    }

    fn init(&self, barrier: Mbarrier<'c>, arrivals: u32) {
        self.run(&format!("mbarrier.init.shared::cta.b64 [$0], {arrivals};"), &["r"], &[barrier.0]);
    }

    fn invalidate(&self, barrier: Mbarrier<'c>) {
        self.run("mbarrier.inval.shared::cta.b64 [$0];", &["r"], &[barrier.0]);
    }

    fn arrive(&self, barrier: Mbarrier<'c>, bytes: u32, enabled: Val<'c>) {
        let text = match bytes {
            0 => "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];".into(),
            _ => format!("@$1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};"),
        };
        self.run(&text, &["r", "b"], &[barrier.0, enabled]);
    }

    fn has_ended(&self, barrier: Mbarrier<'c>, parity: Val<'c>) -> Val<'c> {
        self.test_phase("test_wait", barrier, parity)
    }

    fn try_wait(&self, barrier: Mbarrier<'c>, parity: Val<'c>) -> Val<'c> {
        self.test_phase("try_wait", barrier, parity)
    }

    fn has_tensor_maps(&self) -> Val<'c> {
        let text = format!("mov.b32 $0, 0;\n\t{}", self.for_tensor_maps("mov.b32 $0, 1;"));
        self.e.ne(self.e.asm(&text, &["=r"], Some(self.e.int(32)), &[]), 0)
    }

    fn write_tensor_map(&self, map: TensorMap<'c>, draft: Val<'c>, fields: MapFields<'c>) {
        let MapFields { base, stride, rows, cols, box_rows, box_row_bytes } = fields;
        let (e, draft) = (self.e, self.shared_address(draft));
        // Dimension 0 is the columns. The rank counts from zero, and the element type is `u16`. The draft's zeros
        // already mean no interleaving, and zeros outside the matrix.
        let fields = [
            ("global_address", 64, "$1".into()),
            ("rank", 32, "1".into()),
            ("box_dim", 32, format!("0, {}", box_row_bytes / ELEMENT_BYTES)),
            ("box_dim", 32, format!("1, {box_rows}")),
            ("global_dim", 32, "0, $4".into()),
            ("global_dim", 32, "1, $3".into()),
            ("global_stride", 64, "0, $2".into()),
            ("element_stride", 32, "0, 1".into()),
            ("element_stride", 32, "1, 1".into()),
            ("elemtype", 32, "1".into()),
            ("swizzle_mode", 32, (box_row_bytes.ilog2() - 4).to_string()),
        ];
        let lines = fields.map(|(field, bits, value)| {
            format!("tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [$0], {value};")
        });
        e.if_then(self.elect(), || {
            let text = self.for_tensor_maps(&lines.join("\n"));
            self.run(&text, &["r", "l", "l", "r", "r"], &[draft, base, stride, rows, cols]);
        });
        self.sync_warp();
        let publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned \
                       [$0], [$1], 128;";
        self.run(&self.for_tensor_maps(publish), &["l", "r"], &[map.0, draft]);
    }

    fn acquire_tensor_map(&self, map: TensorMap<'c>) {
        // Triton follows the fence with the same two lines, because ptxas leaves out a wait that the fence needs.
        let text = "fence.proxy.tensormap::generic.acquire.gpu [$0], 128;
            cp.async.bulk.commit_group;
            cp.async.bulk.wait_group.read 0;";
        self.run(&self.for_tensor_maps(text), &["l"], &[generic(self.e, map)]);
    }

    fn copy_box(&self, to: Val<'c>, map: TensorMap<'c>, [row, col]: [Val<'c>; 2], barrier: Mbarrier<'c>) {
        // PTX 8.0 can only copy to a cluster's shared memory, of which the block's own is a part.
        let text = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes \
                    [$0], [$1, {$2, $3}], [$4];";
        self.run(text, &["r", "l", "r", "r", "r"], &[to, generic(self.e, map), col, row, barrier.0]);
    }

    fn copy_bulk_in(&self, to: Val<'c>, from: Val<'c>, bytes: u32, barrier: Mbarrier<'c>) {
        let text = format!(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {bytes}, [$2];"
        );
        self.run(&text, &["r", "l", "r"], &[to, from, barrier.0]);
    }

    fn copy_bulk_out(&self, to: Val<'c>, from: Val<'c>, bytes: u32) {
        let text = format!("cp.async.bulk.global.shared::cta.bulk_group [$0], [$1], {bytes};");
        self.run(&text, &["l", "r"], &[to, from]);
    }

    fn await_bulk_out(&self, progress: Progress) {
        let only = if progress == Progress::Read { ".read" } else { "" };
        self.run(&format!("cp.async.bulk.commit_group;\n\tcp.async.bulk.wait_group{only} 0;"), &[], &[]);
    }

    /// The group is one piece of assembly, so that LLVM cannot touch a register between the fence and the wait.
    fn multiply(&self, group: &WgmmaGroup<'c>) -> Vec<Val<'c>> {
        self.require_hopper();
        let (count, each, ty) = (group.lanes(), group.lanes_each(), group.element.name());
        let [a_is_transposed, b_is_transposed] = group.majors.map(|major| u32::from(major == Major::Mn));
        let mut inputs = Vec::new();
        let mut input = |value, constraint| {
            inputs.push((value, constraint));
            format!("${}", count + inputs.len() - 1)
        };
        let mut lines = vec!["wgmma.fence.sync.aligned;".into()];
        for (index, instruction) in group.instructions.iter().enumerate() {
            let lanes =
                (0..each).map(|lane| format!("${}", instruction.accumulator * each + lane)).join(", ");
            let (a, transposes) = match instruction.a {
                FactorA::Shared(a) => (input(a, "l"), format!("{a_is_transposed}, {b_is_transposed}")),
                FactorA::Registers(words) => (
                    format!("{{{}}}", words.map(|word| input(self.copy_of(word), "r")).join(", ")),
                    b_is_transposed.to_string(),
                ),
            };
            let (b, adds) = (input(instruction.b, "l"), u32::from(!group.overwrites(index)));
            let opcode = format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.{ty}.{ty}", group.cols);
            lines.push(format!("{opcode} {{{lanes}}}, {a}, {b}, {adds}, 1, 1, {transposes};"));
        }
        lines.push("wgmma.commit_group.sync.aligned;".into());
        lines.push(format!("wgmma.wait_group.sync.aligned {};", u32::from(group.stays_in_flight)));
        self.update_lanes(&lines.join("\n\t"), count, group.start.as_deref(), &inputs)
    }

    fn finish_products(&self, lanes: &[Val<'c>]) -> Vec<Val<'c>> {
        self.require_hopper();
        self.update_lanes("wgmma.wait_group.sync.aligned 0;", lanes.len(), Some(lanes), &[])
    }
}

/// The address of `map` in the space that covers all kinds of memory.
fn generic<'c>(e: &Emitter<'c>, map: TensorMap<'c>) -> Val<'c> {
    e.convert(InstructionOpcode::AddrSpaceCast, map.0, e.ptr(0))
}

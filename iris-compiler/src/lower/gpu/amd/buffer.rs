//! Buffer loads. They take a 32-bit offset, and give zeros if it is past the size in their descriptor.

use inkwell::llvm_sys::core::{LLVMIsACallInst, LLVMIsALoadInst};
use inkwell::values::{AsValueRef, CallSiteValue, InstructionValue, MetadataValue};

use crate::lower::gpu::plan::WIDE_BYTES;
use crate::lower::gpu::primitives::{MAX_LOAD_OFFSET, SHARED, word};
use crate::lower::{Emitter, Val, ok};

const DIRECT_LOAD: &str = "llvm.amdgcn.raw.buffer.load.lds";

/// The memory from one address on.
pub struct Buffer<'a, 'c> {
    e: &'a Emitter<'c>,
    descriptor: Val<'c>,
}

impl<'a, 'c> Buffer<'a, 'c> {
    /// `base` is the same in every thread.
    pub fn new(e: &'a Emitter<'c>, base: Val<'c>, is_cdna: bool) -> Self {
        /// A data format, which raw loads ignore, but which must not be zero.
        const FORMAT: u32 = 7 << 12 | 4 << 15;
        /// A bit that RDNA requires, and the mode in which it checks offsets as CDNA does.
        const RDNA: u32 = 1 << 24 | 3 << 28;
        /// The bits above these are the stride of a structured buffer.
        const ADDRESS_BITS: u32 = 48;
        let flags = if is_cdna { FORMAT } else { FORMAT | RDNA };
        let address = e.bitcast(e.and(e.address(base), (1_u64 << ADDRESS_BITS) - 1), word(e, 8));
        Self { e, descriptor: e.shuffle(address, e.const_vector(32, [MAX_LOAD_OFFSET, flags]), 0..4) }
    }

    /// The 16 bytes at `offset`, or zeros unless they are `live`.
    pub fn load(&self, offset: Val<'c>, live: Val<'c>) -> Val<'c> {
        let (e, zero) = (self.e, self.e.u32(0));
        let args = [self.descriptor, self.offset_if(live, offset), zero, zero];
        e.overloaded("llvm.amdgcn.raw.buffer.load", &[word(e, WIDE_BYTES)], &args)
    }

    /// Like [`load`](Self::load), but the warp's results go to shared memory, side by side from `to` on.
    pub fn load_direct(&self, to: Val<'c>, offset: Val<'c>, live: Val<'c>) {
        let (e, zero) = (self.e, self.e.u32(0));
        let args = [self.descriptor, to, e.u32(WIDE_BYTES), self.offset_if(live, offset), zero, zero, zero];
        e.intrinsic(DIRECT_LOAD, &args);
    }

    fn offset_if(&self, live: Val<'c>, offset: Val<'c>) -> Val<'c> {
        self.e.select(live, offset, MAX_LOAD_OFFSET.next_power_of_two())
    }
}

/// Tells LLVM that no read of shared memory depends on a direct load. That holds between barriers, because the lowering
/// awaits a direct load and passes a barrier before it reads the data.
///
/// LLVM would otherwise make the reads of a pipeline's current stage wait for the loads of the next stage.
pub fn separate_direct_loads<'c>(e: &Emitter<'c>) {
    let named = |name: &str, domain: Option<MetadataValue<'c>>| {
        let fields = [Some(e.context.metadata_string(name)), domain];
        e.context.metadata_node(&Vec::from_iter(fields.into_iter().flatten().map(Into::into)))
    };
    let domain = named("shared memory", None);
    let [fills, reads] =
        ["direct loads", "reads"].map(|name| e.context.metadata_node(&[named(name, Some(domain)).into()]));
    for instruction in e.function().get_basic_block_iter().flat_map(|block| block.get_instructions()) {
        // An instruction's opcode must not be read: a later LLVM has opcodes that inkwell's enum lacks.
        let raw = instruction.as_value_ref();
        // SAFETY: the instruction is live, and these functions only test its class.
        let [is_call, is_load] =
            unsafe { [LLVMIsACallInst(raw), LLVMIsALoadInst(raw)] }.map(|it| !it.is_null());
        let scopes = match is_call.then(|| callee(instruction)).flatten() {
            Some(callee) if callee == DIRECT_LOAD => [fills, reads],
            Some(callee) if callee.starts_with(super::matrix::TRANSPOSING_READ) => [reads, fills],
            None if is_load && reads_shared_memory(instruction) => [reads, fills],
            _ => continue,
        };
        for (kind, scope) in ["alias.scope", "noalias"].into_iter().zip(scopes) {
            ok(instruction.set_metadata(scope, e.context.get_kind_id(kind)));
        }
    }
}

fn callee(call: InstructionValue<'_>) -> Option<String> {
    let function = CallSiteValue::try_from(call).ok()?.get_called_fn_value()?;
    Some(function.get_name().to_string_lossy().into())
}

fn reads_shared_memory(load: InstructionValue<'_>) -> bool {
    let address = load.get_operand(0).and_then(|operand| operand.value());
    address.is_some_and(|it| it.into_pointer_value().get_type().get_address_space() == SHARED.into())
}

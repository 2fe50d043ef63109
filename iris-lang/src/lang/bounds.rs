//! What a kernel can ask of the block of threads that runs each program on a GPU.

use iris_macros::{builtin, primitive};

use crate::stage::{refuse, staged};

/// Gives each program of this kernel `threads` threads on a GPU: a power of two from 64 to 1024. More threads hold
/// fewer lanes each, and so need fewer registers.
///
/// It holds for the whole kernel, wherever it is called, and never changes a result. A kernel with a `dot` cannot use it.
#[builtin]
pub fn set_threads(#[comptime] threads: usize) {
    record_threads(threads);
}

/// Holds each thread of this kernel to `registers` 32-bit registers on a GPU, from 32 to 255, so that other kernels have
/// room beside it. Values that do not fit spill to memory. If it is called several times, the lowest limit counts.
/// AMD's GPUs have twice the registers or more, so there a thread may take twice the number.
///
/// It holds for the whole kernel, wherever it is called, and never changes a result. A kernel with a `dot` cannot use it.
#[builtin]
pub fn limit_registers(#[comptime] registers: usize) {
    record_registers(registers);
}

#[primitive]
fn record_threads(threads: usize) {
    let asked = u32::try_from(threads).unwrap_or(u32::MAX);
    staged!(|recorder| {
        if let Some(earlier) = recorder.builder.kernel.bounds.threads.replace(asked).filter(|&it| it != asked)
        {
            refuse(format!("the kernel asks for both {earlier} and {asked} threads"));
        }
    });
}

#[primitive]
fn record_registers(registers: usize) {
    let asked = u32::try_from(registers).unwrap_or(u32::MAX);
    staged!(|recorder| {
        let limit = &mut recorder.builder.kernel.bounds.registers;
        *limit = Some(limit.map_or(asked, |earlier| earlier.min(asked)));
    });
}

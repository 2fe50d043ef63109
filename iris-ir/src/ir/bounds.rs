//! What a kernel asks of a GPU's blocks.

use std::ops::RangeInclusive;

use super::{Kernel, Op};

/// The size of a program on a GPU. The compiler chooses whatever is `None`. A kernel with a `Dot` sets neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LaunchBounds {
    /// The threads of a block: a power of two from 64 to 1024.
    pub threads: Option<u32>,
    /// The most 32-bit registers of each thread, from 32 to 255. On AMD it may take twice as many.
    pub registers: Option<u32>,
}

impl LaunchBounds {
    /// From the widest warp to the largest block.
    const THREADS: RangeInclusive<u32> = 64..=1024;
    /// What every GPU can be held to.
    const REGISTERS: RangeInclusive<u32> = 32..=255;
}

impl Kernel {
    /// Says why no GPU could keep the kernel's [`LaunchBounds`], if that is so.
    pub fn check_bounds(&self) -> Result<(), String> {
        let LaunchBounds { threads, registers } = self.bounds;
        if let Some(threads) =
            threads.filter(|it| !it.is_power_of_two() || !LaunchBounds::THREADS.contains(it))
        {
            let (least, most) = LaunchBounds::THREADS.into_inner();
            return Err(format!(
                "it asks for {threads} threads, which is no power of two from {least} to {most}"
            ));
        }
        if let Some(registers) = registers.filter(|it| !LaunchBounds::REGISTERS.contains(it)) {
            let (least, most) = LaunchBounds::REGISTERS.into_inner();
            return Err(format!(
                "it limits its registers to {registers}, and the limit must be {least} to {most}"
            ));
        }
        if self.bounds != LaunchBounds::default() && self.contains(|op| matches!(op, Op::Dot(_))) {
            return Err(
                "it sets its threads or registers, but a kernel with a `dot` leaves both to Iris".into()
            );
        }
        Ok(())
    }
}

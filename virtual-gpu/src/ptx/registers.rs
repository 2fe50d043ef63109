//! Register allocation. PTX has thousands of registers, of which few are live at once, so sharing slots keeps a warp's
//! state small. The peak number of live registers also serves as the estimate of what ptxas would allocate.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::ops::Range;

use super::types::Type;
use super::{Collective, Instruction, Kernel, Op, Slot, Warpgroup};

/// Renumbers the kernel's registers, which have these `types`. Gives the most 32-bit words that are live at once.
pub fn allocate(kernel: &mut Kernel, types: &[Type]) -> u32 {
    let blocks = basic_blocks(&kernel.instructions);
    let live_out = live_out(&kernel.instructions, &blocks, types.len());
    // Predicates and special registers take none of a thread's ordinary ones.
    let mut words: Vec<u32> =
        types.iter().map(|ty| if ty.bits == 1 { 0 } else { ty.bits.div_ceil(32) }).collect();
    kernel.specials.iter().filter_map(|&(_, slot)| register(slot)).for_each(|special| words[special] = 0);

    // The first and the last instruction at which each register is live.
    let mut spans = vec![(usize::MAX, 0); types.len()];
    let mut cover =
        |register: usize, at| spans[register] = (spans[register].0.min(at), spans[register].1.max(at));
    kernel.specials.iter().filter_map(|&(_, slot)| register(slot)).for_each(|special| cover(special, 0));
    let (mut is_live, mut most) = (vec![false; types.len()], 0);
    for (block, mut seen) in blocks.iter().zip(live_out) {
        let mut live = 0;
        for &register in &seen {
            cover(register, block.range.end - 1);
            is_live[register] = true;
            live += words[register];
        }
        for at in block.range.clone().rev() {
            let instruction = &kernel.instructions[at];
            instruction
                .results
                .iter()
                .filter_map(|&slot| register(slot))
                .for_each(|result| cover(result, at));
            for register in overwritten(instruction) {
                live -= u32::from(std::mem::take(&mut is_live[register])) * words[register];
            }
            for register in read(instruction) {
                cover(register, at);
                live += u32::from(!std::mem::replace(&mut is_live[register], true)) * words[register];
                seen.push(register);
            }
            most = most.max(live);
        }
        for register in seen {
            if std::mem::take(&mut is_live[register]) {
                cover(register, block.range.start);
            }
        }
    }

    // A `wgmma` goes on using its registers after it has started, so no other register may share their slots.
    for register in mark_wgmma_registers(&mut kernel.instructions) {
        spans[register] = (0, kernel.instructions.len());
    }
    let slots = linear_scan(&spans);
    kernel.slots = slots.iter().max().map_or(0, |&last| last as usize + 1);
    let used = kernel.instructions.iter_mut().flat_map(|Instruction { guard, results, operands, .. }| {
        guard.iter_mut().map(|(slot, _)| slot).chain(results).chain(operands)
    });
    for slot in used.chain(kernel.specials.iter_mut().map(|(_, slot)| slot)) {
        if let Slot::Register(index) = slot {
            *index = slots[*index as usize];
        }
    }
    most
}

/// Finds the registers that `wgmma`s have as accumulators or factors, and marks the other instructions that use them.
fn mark_wgmma_registers(instructions: &mut [Instruction]) -> HashSet<usize> {
    let (mut registers, mut others) = (HashSet::new(), Vec::new());
    for instruction in instructions {
        if let Op::Collective(Collective::Warpgroup(Warpgroup::Mma(wgmma))) = instruction.op {
            let slots = instruction.results.iter().chain(wgmma.factor_registers(instruction));
            registers.extend(slots.filter_map(|&slot| register(slot)));
        } else {
            others.push(instruction);
        }
    }
    for Instruction { results, operands, touches_wgmma_registers, .. } in others {
        let mut used = results.iter().chain(&*operands).filter_map(|&slot| register(slot));
        *touches_wgmma_registers = used.any(|register| registers.contains(&register));
    }
    registers
}

fn register(slot: Slot) -> Option<usize> {
    match slot {
        Slot::Register(index) => Some(index as usize),
        Slot::Constant(_) => None,
    }
}

fn read(instruction: &Instruction) -> impl Iterator<Item = usize> {
    instruction.operands.iter().copied().chain(instruction.guard.map(|(slot, _)| slot)).filter_map(register)
}

/// The registers that an instruction is sure to write. A guarded instruction may leave its results unchanged.
fn overwritten(instruction: &Instruction) -> impl Iterator<Item = usize> {
    instruction.results.iter().filter(|_| instruction.guard.is_none()).filter_map(|&slot| register(slot))
}

struct BasicBlock {
    range: Range<usize>,
    predecessors: Vec<usize>,
}

fn basic_blocks(instructions: &[Instruction]) -> Vec<BasicBlock> {
    let mut starts = vec![0, instructions.len()];
    for (at, instruction) in instructions.iter().enumerate() {
        match &instruction.op {
            Op::Branch(targets) => {
                starts.extend(targets.iter().map(|&target| target as usize).chain([at + 1]))
            }
            Op::Exit => starts.push(at + 1),
            _ => {}
        }
    }
    starts.sort_unstable();
    starts.dedup();
    let mut blocks: Vec<_> = starts
        .windows(2)
        .map(|pair| BasicBlock { range: pair[0]..pair[1], predecessors: Vec::new() })
        .collect();
    for index in 0..blocks.len() {
        let last = &instructions[blocks[index].range.end - 1];
        if let Op::Branch(targets) = &last.op {
            for &target in targets {
                blocks[starts.partition_point(|&start| start < target as usize)].predecessors.push(index);
            }
        }
        if last.guard.is_some() || !matches!(last.op, Op::Branch(_) | Op::Exit) {
            blocks[index + 1].predecessors.push(index);
        }
    }
    blocks
}

/// The registers that are live at the end of each block, found by following each back from its uses to its definitions.
fn live_out(instructions: &[Instruction], blocks: &[BasicBlock], registers: usize) -> Vec<Vec<usize>> {
    let (mut read_in, mut written_in) = (vec![Vec::new(); registers], vec![Vec::new(); registers]);
    for (index, block) in blocks.iter().enumerate() {
        for instruction in &instructions[block.range.clone()] {
            for register in read(instruction).filter(|&register| written_in[register].last() != Some(&index))
            {
                read_in[register].push(index);
            }
            overwritten(instruction).for_each(|register| written_in[register].push(index));
        }
    }
    let mut live_out = vec![Vec::new(); blocks.len()];
    for (register, (mut live_in, written_in)) in read_in.into_iter().zip(written_in).enumerate() {
        while let Some(block) = live_in.pop() {
            for &predecessor in &blocks[block].predecessors {
                if live_out[predecessor].last() != Some(&register) {
                    live_out[predecessor].push(register);
                    live_in.extend(written_in.binary_search(&predecessor).is_err().then_some(predecessor));
                }
            }
        }
    }
    live_out
}

/// Gives a slot for each span, such that spans which overlap have different slots.
fn linear_scan(spans: &[(usize, usize)]) -> Vec<u32> {
    let mut order: Vec<_> = (0..spans.len()).filter(|&register| spans[register].0 != usize::MAX).collect();
    order.sort_by_key(|&register| spans[register].0);
    let (mut slots, mut ends) = (vec![0; spans.len()], BinaryHeap::new());
    for register in order {
        let (first, last) = spans[register];
        slots[register] = match ends.peek() {
            Some(&Reverse((end, slot))) if end < first => {
                ends.pop();
                slot
            }
            _ => ends.len() as u32,
        };
        ends.push(Reverse((last, slots[register])));
    }
    slots
}

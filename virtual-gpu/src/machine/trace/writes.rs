//! Remembers the strong writes of a trace, and finds the one that a load depends on.
//!
//! That need not be the write that the load read. A wait for `flag >= 1` may read 2 if the writer has run ahead, but it
//! only needed the write of 1. Taking the later write would make the critical path depend on the schedule.

use std::collections::HashMap;

use super::Depth;
use crate::Kernel;
use crate::machine::warp::Warp;
use crate::memory::Location;
use crate::ptx::{Collective, Instruction, Lanes, Op, Slot, WARP_SIZE};

const WORD_BYTES: usize = 8;

/// A wait tests its value within this many instructions.
const MAX_TEST_LENGTH: usize = 24;

/// The values of each word that has had a strong write, by allocation and word. The first is the value before them.
#[derive(Default)]
pub struct StrongWrites(HashMap<(u64, usize), Vec<Version>>);

#[derive(Clone, Copy)]
struct Version {
    word: u64,
    /// When the write reached the memory.
    depth: Depth,
}

fn key(at: Location<'_>) -> (u64, usize) {
    (at.pages.identity, at.offset / WORD_BYTES)
}

/// The shift and the mask of the element of `bytes` at `at`, within its word.
fn field(at: Location<'_>, bytes: usize) -> (usize, u64) {
    (at.offset % WORD_BYTES * 8, u64::MAX >> (64 - 8 * bytes))
}

impl StrongWrites {
    /// Notes that the element of `bytes` at `at` changes from `old` to `new`.
    pub fn add(&mut self, at: Location<'_>, bytes: usize, [old, new]: [u64; 2], depth: Depth) {
        let (shift, mask) = field(at, bytes);
        let with = |word: u64, value: u64| word & !(mask << shift) | (value & mask) << shift;
        let first = || vec![Version { word: with(at.latest_word(), old), depth: Depth::default() }];
        let versions = self.0.entry(key(at)).or_insert_with(first);
        versions.push(Version { word: with(at.latest_word(), new), depth });
    }

    /// The depth of the earliest write that would have served a load as well as the `value` that it read.
    pub fn source(&self, at: Location<'_>, bytes: usize, value: u64, serves: impl Fn(u64) -> bool) -> Depth {
        let (shift, mask) = field(at, bytes);
        let element = |version: &Version| version.word >> shift & mask;
        let versions = self.0.get(&key(at)).into_iter().flatten().rev();
        let from_read = versions.skip_while(|version| element(version) != value);
        let sufficient =
            from_read.take_while(|version| element(version) == value || serves(element(version)));
        sufficient.last().map_or_else(Depth::default, |version| version.depth)
    }
}

/// Whether the thread in `lane` passes the test that follows the load at `pc`, if that load gives `value`. There is no
/// answer unless plain arithmetic leads from the value to a branch or a vote.
pub fn answer(kernel: &Kernel, warp: &Warp, lane: usize, pc: usize, value: u64) -> Option<bool> {
    let &[loaded] = &kernel.instructions[pc].results[..] else { return None };
    // What the instructions would write, and whether it depends on the value.
    let mut written: Vec<(Slot, Lanes, bool)> = vec![(loaded, [value; WARP_SIZE], true)];
    for Instruction { guard, op, results, operands, .. } in
        kernel.instructions[pc + 1..].iter().take(MAX_TEST_LENGTH)
    {
        let read = |slot: Slot| match written.iter().rfind(|(known, ..)| *known == slot) {
            Some((_, values, depends)) => (values, *depends),
            None => (warp.read(kernel, slot), false),
        };
        let predicate = match (op, guard) {
            (Op::Compute(functions), None) => {
                let inputs = [0, 1, 2, 3].map(|index| read(operands[index.min(operands.len() - 1)]));
                let evaluate = |(function, &slot): (&crate::ptx::Function, &Slot)| {
                    let mut values = [0; WARP_SIZE];
                    function(inputs.map(|(values, _)| values), &mut values);
                    (slot, values, inputs.iter().any(|&(_, depends)| depends))
                };
                let outputs: Vec<_> = functions.iter().zip(results).map(evaluate).collect();
                written.extend(outputs);
                continue;
            }
            (Op::Branch(_), &Some((predicate, _))) => predicate,
            (Op::Collective(Collective::Vote(..)), None) => operands[0],
            (Op::Barrier(barrier), None) if barrier.reduction.is_some() => operands[2],
            _ => return None,
        };
        let (values, depends) = read(predicate);
        return depends.then_some(values[lane] & 1 == 1);
    }
    None
}

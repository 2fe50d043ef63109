//! The library's calls on a group of the whole world, with inputs and expected results that are cheap to make. The
//! benchmarks `links` and `nccl` use them too.

pub mod collective;
pub mod product;

use bytesize::ByteSize;
use half::slice::HalfFloatSliceExt;
use iris::Result;
use iris::prelude::*;

/// One call with its buffers. Each `round` has other inputs.
pub trait Call {
    /// Writes the inputs, and poisons the output.
    fn prepare(&self, round: usize) -> Result<()>;

    /// Queues the call on the group's stream, which must be the default one.
    fn queue(&self, group: &Group) -> Result<()>;

    /// Waits for the call, and counts this rank's wrong elements.
    fn count_wrong(&self, round: usize) -> Result<usize>;
}

/// Reads a collective's size from a command line.
pub fn parse_size(text: &str) -> std::result::Result<usize, String> {
    match text.parse()? {
        ByteSize(bytes @ 1..=0x4000_0000) => Ok(bytes as usize),
        _ => Err("a size is from 1 byte to 1 GiB".into()),
    }
}

/// A value that no result equals.
const POISON: bf16 = bf16::from_f32_const(0.5);

/// A whole number from `-limit` to `limit` that looks random. Sums of such numbers are exact in `bf16`.
fn noise(keys: [usize; 3], limit: u64) -> f32 {
    let mix = |hash: u64, key: usize| (hash ^ hash >> 29 ^ key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((keys.into_iter().fold(1, mix) >> 32) % (2 * limit + 1)) as f32 - limit as f32
}

/// Appends elements `start..start + len` of the endless repetition of `period`.
fn extend_cyclically(values: &mut Vec<bf16>, period: &[bf16], start: usize, len: usize) {
    let (end, mut rest) = (values.len() + len, &period[start % period.len()..]);
    while values.len() < end {
        values.extend_from_slice(&rest[..rest.len().min(end - values.len())]);
        rest = period;
    }
}

fn count_differences(found: &Buffer<bf16>, expected: &[bf16]) -> Result<usize> {
    let found = found.to_vec()?;
    assert_eq!(found.len(), expected.len());
    // Comparing the bits is fast even in a debug build.
    let is_same = found.reinterpret_cast() == expected.reinterpret_cast();
    Ok(if is_same { 0 } else { found.iter().zip(expected).filter(|(a, b)| a != b).count() })
}

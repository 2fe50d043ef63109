//! Makes the inputs of an operation, and checks its output.

use iris::prelude::*;

/// The host checks this many elements at a time, so that it never copies the whole of a large buffer.
const CHUNK: usize = 1 << 18;

/// An input element: a number from 1 to 127, which every type holds exactly. The numbers have no period in `index`, so
/// a misplaced tile shows. Up to 127 ranks differ from each other at every index.
pub fn pattern<T: Number>(rank: Rank, index: usize) -> T {
    (((hash(index) + rank.index()) % 127) as u8 + 1).cast()
}

/// Fibonacci hashing, to 24 bits.
pub fn hash(index: usize) -> usize {
    index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40
}

/// Sets `output` to zeros on every rank, so that an element which the operation skips counts as wrong. Collective.
pub fn poison<T: Number>(ctx: &Context, output: &Buffer<T>) -> iris::Result<()> {
    ctx.barrier()?;
    output.fill(T::ZERO)?;
    ctx.barrier()
}

/// How many elements of `output`, on all ranks together, differ from `expected(index)`. Collective.
pub fn count_wrong<T: Number>(
    ctx: &Context,
    output: &Buffer<T>,
    expected: impl Fn(usize) -> T,
) -> iris::Result<usize> {
    ctx.barrier()?;
    let mut wrong = 0;
    for start in (0..output.len()).step_by(CHUNK) {
        let values = output.slice(start..output.len().min(start + CHUNK))?.to_vec()?;
        wrong += values.into_iter().zip(start..).filter(|&(value, index)| value != expected(index)).count();
    }
    Ok(ctx.all_gather(wrong)?.into_iter().sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[iris::test(ranks = 2)]
    fn missing_misplaced_and_foreign_data_are_all_wrong(ctx: &Context) -> iris::Result<()> {
        let len = CHUNK + 5;
        let own = |index| pattern::<bf16>(ctx.rank(), index);
        let output = ctx.from_fn(len, own)?;
        assert_eq!(count_wrong(ctx, &output, own)?, 0);
        assert_eq!(count_wrong(ctx, &output, |index| pattern(ctx.next_rank(), index))?, 2 * len);
        for shift in [1, 16, 1024, 16_384] {
            assert!(count_wrong(ctx, &output, |index| own(index + shift))? > len, "{shift}");
        }
        poison(ctx, &output.slice(3..)?)?;
        assert_eq!(count_wrong(ctx, &output, own)?, 2 * (len - 3));
        Ok(())
    }
}

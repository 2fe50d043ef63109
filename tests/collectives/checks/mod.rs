//! Runs each collective on a group of the whole world, and checks the result. The tests between hosts use it too.

pub mod extremes;
pub mod movement;
pub mod reductions;

use iris::prelude::*;
use iris::{AsSpan, DeviceKind, ForeignBuffer, Result, Span};

/// A count, and where the buffers are.
pub type Case = (usize, Home);

/// A value that no result equals.
pub const POISON: i32 = -77;

/// What `rank` gives at `index`. The values have no short period, so a test notices a misplaced tile.
pub fn value(rank: Rank, index: usize) -> i32 {
    ((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 50) as i32 * (rank.index() as i32 + 1) + 1
}

pub fn total(group: &Group, index: usize) -> i32 {
    group.ranks().iter().map(|rank| value(*rank, index)).sum()
}

/// A count of `i32`s that takes several programs, and several rounds through the workspace, with a ragged end.
pub fn large(ctx: &Context) -> usize {
    match ctx.device() {
        DeviceKind::Reference | DeviceKind::Simt(_) | DeviceKind::SimtAs(_) => 4_133,
        DeviceKind::Cpu => 70_001,
        _ => 300_007,
    }
}

/// Where an operand lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Home {
    Heap,
    Foreign,
}

/// Elements between guards, at an offset that is odd and differs from rank to rank.
#[derive(Debug)]
pub struct Operand {
    whole: Buffer<i32>,
    start: usize,
    inner: Buffer<i32>,
    foreign: Option<ForeignBuffer<i32>>,
}

impl Operand {
    /// Every rank must call it. `room` is the same on every rank, and at least the length of `values`.
    pub fn new(
        ctx: &Context,
        home: Home,
        room: usize,
        values: impl IntoIterator<Item = i32>,
    ) -> Result<Self> {
        let (values, start): (Vec<_>, _) = (values.into_iter().collect(), 1 + 2 * ctx.rank().index());
        let whole = ctx.full(room + 2 * ctx.world_size() + 1, POISON)?;
        let operand = Self::within(ctx, home, whole, start, values.len())?;
        operand.inner.copy_from_slice(&values)?;
        Ok(operand)
    }

    pub fn poisoned(ctx: &Context, home: Home, len: usize) -> Result<Self> {
        Self::new(ctx, home, len, vec![POISON; len])
    }

    fn within(ctx: &Context, home: Home, whole: Buffer<i32>, start: usize, len: usize) -> Result<Self> {
        let inner = whole.slice(start..start + len)?;
        // SAFETY: `whole` keeps the memory until the kernels queued before its drop have finished. Heap memory stands
        // in for another allocator's, since every device has it.
        let foreign = (home == Home::Foreign).then(|| unsafe { ctx.foreign(inner.as_ptr(), len) });
        Ok(Self { whole, start, inner, foreign })
    }

    pub fn part(&self, ctx: &Context, start: usize, len: usize) -> Result<Self> {
        let home = if self.foreign.is_some() { Home::Foreign } else { Home::Heap };
        Self::within(ctx, home, self.whole.slice(..)?, self.start + start, len)
    }

    #[track_caller]
    pub fn check(&self, case: impl std::fmt::Debug, expected: impl Fn(usize) -> i32) -> Result<()> {
        let inside = self.start..self.start + self.inner.len();
        for (index, found) in self.whole.to_vec()?.into_iter().enumerate() {
            let wanted = if inside.contains(&index) { expected(index - self.start) } else { POISON };
            assert!(found == wanted, "{case:?}: {found} for {wanted} at {index}, with data at {inside:?}");
        }
        Ok(())
    }
}

impl AsSpan<i32> for Operand {
    fn span(&self) -> Result<Span<'_, i32>> {
        self.foreign.as_ref().map_or_else(|| self.inner.span(), AsSpan::span)
    }
}

/// The counts and homes that a test runs through. Small counts are always staged, so they need only one home.
pub fn cases(ctx: &Context) -> [Case; 5] {
    let small = [0, 1, ctx.world_size() - 1].map(|count| (count, Home::Heap));
    [small[0], small[1], small[2], (large(ctx), Home::Heap), (large(ctx), Home::Foreign)]
}

pub fn values_of(ctx: &Context, len: usize) -> impl Iterator<Item = i32> {
    (0..len).map(|index| value(ctx.rank(), index))
}

pub fn last_rank(ctx: &Context) -> Rank {
    Rank::new(ctx.world_size() - 1)
}

//! Times the collectives, on the group of all ranks.

use std::cell::Cell;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use iris::prelude::*;
use iris::{AsSpan, ForeignBuffer, Span};

use super::data::{count_wrong, pattern, poison};
use super::timing::{Implementation, compare};
use super::{Measurement, Result};

#[derive(clap::Args)]
#[group(id = "collective")]
#[command(next_help_heading = "Collectives")]
pub struct Options {
    /// The algorithm of all_reduce. Without it, Iris picks one by size
    #[arg(long, ignore_case = true, value_parser = one_of(ALGORITHMS))]
    pub algorithm: Option<Algorithm>,
    /// How data travels within a host. Without it, Iris picks by size
    #[arg(long, ignore_case = true, value_parser = one_of(PROTOCOLS))]
    pub protocol: Option<Protocol>,
    /// Write new inputs before each round, as a training step does. That is not timed
    #[arg(long)]
    pub rewrite: bool,
    /// Pass the buffers as ordinary ones, which go through the workspace
    #[arg(long)]
    pub foreign: bool,
}

const ALGORITHMS: &[(&str, Algorithm)] = &[
    ("one_shot", Algorithm::OneShot),
    ("two_shot", Algorithm::TwoShot),
    ("ring", Algorithm::Ring),
    ("atomic", Algorithm::Atomic),
];
const PROTOCOLS: &[(&str, Protocol)] = &[("direct", Protocol::Direct), ("staged", Protocol::Staged)];

/// Parses one of the names in `choices`, in any letter case.
fn one_of<T: Copy + Send + Sync>(choices: &'static [(&str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _)| name)).map(|given| {
        choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&given)).expect("clap checked the name").1
    })
}

impl Options {
    /// The heap that a row of `size` bytes needs: up to four buffers, and the group's workspace.
    pub fn heap_bytes(&self, size: usize) -> usize {
        (if self.rewrite { 4 } else { 2 }) * size + (18 << 20)
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Collective {
    /// Every rank gets the sum of all
    AllReduce,
    /// Every rank gets each one's block
    AllGather,
    /// Every rank gets one block of the sum
    ReduceScatter,
    /// Every rank sends a block to each
    AllToAll,
    /// As all_to_all, with blocks of different lengths
    AllToAllV,
    /// Rank 0 sends to all
    Broadcast,
    /// Rank 0 gets the sum of all
    Reduce,
    /// Every rank sends to the next, and receives from the one before
    SendReceive,
}

impl Collective {
    /// `len` is the length of the whole array. If the collective has a block for each rank, it is rounded up.
    pub fn measure<T: Reducible>(self, ctx: &Context, len: usize, options: &Options) -> Result<Measurement> {
        let ranks = ctx.world_size();
        let count = match self {
            Self::AllReduce | Self::Broadcast | Self::Reduce | Self::SendReceive => len,
            _ => len.next_multiple_of(ranks),
        };
        let layout = Layout { collective: self, ranks, count };
        let mut group = ctx.world_group()?;
        group.set_protocol(options.protocol);
        let (own, [src_len, dst_len]) = (ctx.rank().index(), layout.lengths());
        let input = |variant| ctx.from_fn(src_len, |index| pattern::<T>(ctx.rank(), index + variant));
        let src = Operand::new(ctx, input(0)?, options);
        let dst = Operand::new(ctx, ctx.empty(dst_len)?, options);
        let variants = if options.rewrite { vec![input(1)?, input(0)?] } else { Vec::new() };
        let sent: Vec<_> = (0..ranks).map(|to| layout.between(own, to)).collect();
        let received: Vec<_> = (0..ranks).map(|from| layout.between(from, own)).collect();
        let root = Rank::new(0);
        let call = || match (self, options.algorithm) {
            (Self::AllReduce, Some(algorithm)) => group.all_reduce_with(&src, &dst, ReduceOp::Sum, algorithm),
            (Self::AllReduce, None) => group.all_reduce(&src, &dst, ReduceOp::Sum),
            (Self::AllGather, _) => group.all_gather(&src, &dst),
            (Self::ReduceScatter, _) => group.reduce_scatter(&src, &dst, ReduceOp::Sum),
            (Self::AllToAll, _) => group.all_to_all(&src, &dst),
            (Self::AllToAllV, _) => group.all_to_all_v(&src, &sent, &dst, &received),
            (Self::Broadcast, _) => group.broadcast(&src, &dst, root),
            (Self::Reduce, _) => group.reduce(&src, &dst, ReduceOp::Sum, root),
            (Self::SendReceive, _) => group.send_receive(&src, ctx.next_rank(), &dst, ctx.previous_rank()),
        };

        // `--rewrite` alternates two inputs, and `variant` is the one that `src` holds. Ordinary stores leave the new
        // input in the caches, as a kernel that computed it would.
        let variant = Cell::new(0);
        let rewrite = || {
            let caching = Caching::default().store(StoreCache::Default);
            ctx.put_with(&variants[variant.replace(1 - variant.get())], &src.buffer, ctx.rank(), caching)
        };
        let implementation = match options.rewrite {
            true => rewriting(&group, &rewrite, &call),
            false => Implementation::on_stream(ctx, "Iris", || Ok(call()?)),
        };
        let times = compare(ctx, &[implementation])?;

        // Check what the timed rounds left. Then poison the output, and check one more call.
        let checked = dst.buffer.slice(..if self == Self::Reduce && own != 0 { 0 } else { dst_len })?;
        let expected = |index| layout.expected::<T>(own, index, variant.get());
        let mut wrong = count_wrong(ctx, &checked, expected)?;
        poison(ctx, &checked)?;
        call()?;
        wrong += count_wrong(ctx, &checked, expected)?;
        Ok(Measurement { count, times, bus_factor: layout.bus_factor(), wrong, product: None })
    }
}

/// Times each `call` by itself, after a `rewrite` and a barrier.
fn rewriting<'a>(
    group: &'a Group,
    rewrite: &'a dyn Fn() -> iris::Result<()>,
    call: &'a dyn Fn() -> iris::Result<()>,
) -> Implementation<'a> {
    let round = move || -> iris::Result<Duration> {
        rewrite()?;
        group.barrier()?;
        let start = group.stream().record()?;
        call()?;
        group.stream().record()?.duration_since(&start)
    };
    let time = move |repeats| Ok(round().and_then(|_| (0..repeats).map(|_| round()).sum())?);
    Implementation { name: "Iris", time: Box::new(time) }
}

/// A buffer that is passed as itself, or with `--foreign` as memory that peers cannot reach.
#[derive(Debug)]
struct Operand<T: Element> {
    buffer: Buffer<T>,
    foreign: Option<ForeignBuffer<T>>,
}

impl<T: Element> Operand<T> {
    fn new(ctx: &Context, buffer: Buffer<T>, options: &Options) -> Self {
        // SAFETY: the buffer keeps the memory until the launches queued before its drop have finished.
        let foreign = options.foreign.then(|| unsafe { ctx.foreign(buffer.as_ptr(), buffer.len()) });
        Self { buffer, foreign }
    }
}

impl<T: Element> AsSpan<T> for Operand<T> {
    #[inline]
    fn span(&self) -> iris::Result<Span<'_, T>> {
        self.foreign.as_ref().map_or_else(|| self.buffer.span(), AsSpan::span)
    }
}

/// The sizes of a collective's buffers, and where each element of its result comes from.
#[derive(Clone, Copy)]
struct Layout {
    collective: Collective,
    ranks: usize,
    count: usize,
}

impl Layout {
    fn block(self) -> usize {
        self.count / self.ranks
    }

    /// The lengths of the source and the destination.
    fn lengths(self) -> [usize; 2] {
        match self.collective {
            Collective::AllGather => [self.block(), self.count],
            Collective::ReduceScatter => [self.count, self.block()],
            _ => [self.count; 2],
        }
    }

    /// How many elements `from` sends `to`. In `all_to_all_v`, each rank gives half of its own block to the next rank.
    fn between(self, from: usize, to: usize) -> usize {
        let moved = if self.collective == Collective::AllToAllV { self.block() / 2 } else { 0 };
        self.block() + moved * usize::from(to == (from + 1) % self.ranks) - moved * usize::from(to == from)
    }

    /// Element `index` of rank `own`'s result, given that element `i` of each source is `pattern(rank, i + shift)`.
    fn expected<T: Number>(self, own: usize, index: usize, shift: usize) -> T {
        let given = |rank, index| pattern::<u32>(Rank::new(rank), index + shift);
        let sum = |index| (0..self.ranks).map(|rank| given(rank, index)).sum::<u32>();
        let value = match self.collective {
            Collective::AllReduce | Collective::Reduce => sum(index),
            Collective::ReduceScatter => sum(own * self.block() + index),
            Collective::AllGather => given(index / self.block(), index % self.block()),
            Collective::AllToAll | Collective::AllToAllV => {
                let (mut from, mut within) = (0, index);
                while within >= self.between(from, own) {
                    (from, within) = (from + 1, within - self.between(from, own));
                }
                given(from, (0..own).map(|to| self.between(from, to)).sum::<usize>() + within)
            }
            Collective::Broadcast => given(0, index),
            Collective::SendReceive => given((own + self.ranks - 1) % self.ranks, index),
        };
        value.cast()
    }

    fn bus_factor(self) -> f64 {
        let remote = (self.ranks - 1) as f64 / self.ranks as f64;
        match self.collective {
            Collective::AllReduce => 2.0 * remote,
            Collective::Broadcast | Collective::Reduce | Collective::SendReceive => 1.0,
            _ => remote,
        }
    }
}

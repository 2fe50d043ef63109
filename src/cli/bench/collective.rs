//! The collectives, on all ranks.

use std::cell::Cell;
use std::time::Duration;

use clap::ValueEnum;
use iris::prelude::*;
use iris::{AsSpan, ForeignBuffer, Span};

use super::data::{count_wrong, pattern, poison};
use super::timing::{Contender, race};
use super::{Measurement, Result};

#[derive(clap::Args)]
#[group(id = "collective")]
#[command(next_help_heading = "Collectives")]
pub struct Options {
    /// How all_reduce works. Without it, Iris picks one by size
    #[arg(long, ignore_case = true)]
    algorithm: Option<AlgorithmName>,
    /// How data travels within a host. Without it, Iris picks by size
    #[arg(long, ignore_case = true)]
    protocol: Option<ProtocolName>,
    /// Write new inputs before each round, as a training step does. That is not timed
    #[arg(long)]
    rewrite: bool,
    /// Pass the buffers as ordinary ones, which go through the workspace
    #[arg(long)]
    foreign: bool,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum AlgorithmName {
    OneShot,
    TwoShot,
    Ring,
    Atomic,
}

#[derive(Clone, Copy, ValueEnum)]
enum ProtocolName {
    Direct,
    Staged,
}

/// The root is rank 0, and the reduction is the sum.
#[derive(Clone, Copy, PartialEq)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    AllToAllV,
    Broadcast,
    Reduce,
    SendReceive,
}

impl Options {
    /// The first option that was given and means nothing for `collective`, or for an operation that is none.
    pub fn misplaced(&self, collective: Option<Collective>) -> Option<&'static str> {
        let given = [
            ("--algorithm", self.algorithm.is_some() && collective != Some(Collective::AllReduce)),
            ("--protocol", self.protocol.is_some() && collective.is_none()),
            ("--rewrite", self.rewrite && collective.is_none()),
            ("--foreign", self.foreign && collective.is_none()),
        ];
        given.into_iter().find_map(|(option, is_misplaced)| is_misplaced.then_some(option))
    }

    /// The heap that a row of this size needs: up to four buffers, and the group's workspace.
    pub fn heap_bytes(&self, size: usize) -> usize {
        (if self.rewrite { 4 } else { 2 }) * size + (18 << 20)
    }

    fn algorithm(&self) -> Option<Algorithm> {
        self.algorithm.map(|name| match name {
            AlgorithmName::OneShot => Algorithm::OneShot,
            AlgorithmName::TwoShot => Algorithm::TwoShot,
            AlgorithmName::Ring => Algorithm::Ring,
            AlgorithmName::Atomic => Algorithm::Atomic,
        })
    }
}

impl Collective {
    /// The elements of the whole array: `count`, rounded up to a block for each rank where there are blocks.
    pub fn whole(self, count: usize, ranks: usize) -> usize {
        match self {
            Self::AllGather | Self::ReduceScatter | Self::AllToAll | Self::AllToAllV => {
                count.next_multiple_of(ranks)
            }
            _ => count,
        }
    }

    /// `count` is [`whole`](Self::whole).
    pub fn measure<T: Reducible>(
        self,
        ctx: &Context,
        count: usize,
        options: &Options,
    ) -> Result<Measurement> {
        let (mut group, layout) =
            (ctx.world_group()?, Layout { collective: self, ranks: ctx.world_size(), count });
        group.set_protocol(options.protocol.map(|name| match name {
            ProtocolName::Direct => Protocol::Direct,
            ProtocolName::Staged => Protocol::Staged,
        }));
        let (own, [src_len, dst_len]) = (ctx.rank().index(), layout.lengths());
        let input = |variant| ctx.from_fn(src_len, |index| pattern::<T>(ctx.rank(), index + variant));
        let (src, dst) =
            (Operand::new(ctx, input(0)?, options), Operand::new(ctx, ctx.empty(dst_len)?, options));
        let variants = if options.rewrite { vec![input(1)?, input(0)?] } else { Vec::new() };
        let sent: Vec<_> = (0..layout.ranks).map(|to| layout.between(own, to)).collect();
        let received: Vec<_> = (0..layout.ranks).map(|from| layout.between(from, own)).collect();
        let (root, algorithm) = (Rank::new(0), options.algorithm());
        let call = || match (self, algorithm) {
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

        // The variant that `src` holds. Ordinary stores leave it in the caches, as a kernel that computed it would.
        let variant = Cell::new(0);
        let rewrite = || {
            let caching = Caching::default().store(StoreCache::Default);
            ctx.put_with(&variants[variant.replace(1 - variant.get())], &src.buffer, ctx.rank(), caching)
        };
        let contender = match options.rewrite {
            true => rewriting(&group, &rewrite, &call),
            false => Contender::on_stream(ctx, "Iris", || Ok(call()?)),
        };
        let seconds = race(ctx, &[contender])?[0];

        // What the timed rounds left, and then one round on an output that holds nothing right.
        let checked = dst.buffer.slice(..if self == Self::Reduce && own != 0 { 0 } else { dst_len })?;
        let expected = |index| layout.expected::<T>(own, index, variant.get());
        let mut wrong = count_wrong(ctx, &checked, expected)?;
        poison(ctx, &checked)?;
        call()?;
        wrong += count_wrong(ctx, &checked, expected)?;
        Ok(Measurement { seconds, bus_factor: layout.bus_factor(), wrong, baseline: None })
    }
}

/// Times each `call` by itself, after a `rewrite` and a barrier.
fn rewriting<'a>(
    group: &'a Group,
    rewrite: &'a dyn Fn() -> iris::Result<()>,
    call: &'a dyn Fn() -> iris::Result<()>,
) -> Contender<'a> {
    let round = move || -> iris::Result<Duration> {
        rewrite()?;
        group.barrier()?;
        let start = group.stream().record()?;
        call()?;
        group.stream().record()?.duration_since(&start)
    };
    let time = move |repeats| Ok(round().and_then(|_| (0..repeats).map(|_| round()).sum())?);
    Contender { name: "Iris".into(), time: Box::new(time) }
}

/// A buffer, passed as itself or as memory that peers cannot reach.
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

/// Where a collective's elements come from.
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

    /// Of the source and the destination.
    fn lengths(self) -> [usize; 2] {
        match self.collective {
            Collective::AllGather => [self.block(), self.count],
            Collective::ReduceScatter => [self.count, self.block()],
            _ => [self.count; 2],
        }
    }

    /// The elements that one rank sends another. In `all_to_all_v` the next rank gets half of this one's own block too.
    fn between(self, from: usize, to: usize) -> usize {
        let moved = if self.collective == Collective::AllToAllV { self.block() / 2 } else { 0 };
        self.block() + moved * usize::from(to == (from + 1) % self.ranks) - moved * usize::from(to == from)
    }

    /// Element `index` of rank `own`'s result, if element `i` of each source is the pattern's `i + shift`.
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

//! The collectives, on `bf16`.

use iris::prelude::*;
use iris::{AsSpan, ForeignBuffer, Result};

use super::{Call, POISON, count_differences, extend_cyclically, noise};

/// A prime, so that a misplaced tile shows.
const PERIOD: usize = 1021;

/// The root of `Broadcast` and `Reduce`, and the sender of `Send`.
pub const ROOT: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    /// Its blocks have a half, one and one and a half times the mean length.
    AllToAllV,
    Broadcast,
    Reduce,
    /// The root sends to the last rank.
    Send,
    /// Each rank sends to the next.
    SendReceive,
    Barrier,
}

/// How the buffers are passed.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Home {
    Symmetric,
    Foreign,
}

/// A collective of some size. As in nccl-tests, the size is that of the larger of its two buffers.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub collective: Collective,
    pub ranks: usize,
    /// The elements of the whole array.
    pub len: usize,
}

impl Layout {
    /// Rounds `bytes` up to whole elements, and to whole blocks if the collective has any.
    pub fn new(collective: Collective, ranks: usize, bytes: usize) -> Self {
        use Collective::*;
        let len = bytes.div_ceil(size_of::<bf16>());
        let len = match collective {
            AllGather | ReduceScatter | AllToAll | AllToAllV => len.next_multiple_of(ranks),
            AllReduce | Broadcast | Reduce | Send | SendReceive => len,
            Barrier => 0,
        };
        Self { collective, ranks, len }
    }

    pub fn block(self) -> usize {
        self.len / self.ranks
    }

    /// The elements that one rank sends to another in an all-to-all.
    pub fn between(self, from: usize, to: usize) -> usize {
        match self.collective {
            Collective::AllToAllV => self.block() * (1 + (from + 2 * to) % 3) / 2,
            _ => self.block(),
        }
    }

    /// The lengths of the source and the destination.
    fn lengths(self) -> [usize; 2] {
        match self.collective {
            Collective::AllGather => [self.block(), self.len],
            Collective::ReduceScatter => [self.len, self.block()],
            Collective::AllToAllV => [self.len * 3 / 2; 2],
            _ => [self.len; 2],
        }
    }
}

pub struct CollectiveCall {
    pub layout: Layout,
    /// The algorithm that an all-reduce is forced to use.
    pub algorithm: Option<Algorithm>,
    pub src: Buffer<bf16>,
    pub dst: Buffer<bf16>,
    /// The same two buffers, as memory that Iris does not know.
    foreign: [ForeignBuffer<bf16>; 2],
    home: Home,
    own: usize,
}

impl CollectiveCall {
    pub fn new(ctx: &Context, layout: Layout, home: Home) -> Result<Self> {
        let [src_len, dst_len] = layout.lengths();
        let (src, dst) = (ctx.empty(src_len)?, ctx.empty(dst_len)?);
        // SAFETY: the buffers keep the memory until the kernels queued before their drop have finished.
        let as_foreign = |buffer: &Buffer<bf16>| unsafe { ctx.foreign(buffer.as_ptr(), buffer.len()) };
        let foreign = [&src, &dst].map(as_foreign);
        Ok(Self { layout, algorithm: None, src, dst, foreign, home, own: ctx.rank().index() })
    }

    /// Queues the call, and passes the buffers as if they had this `home`.
    pub fn queue_as(&self, group: &Group, home: Home) -> Result<()> {
        match home {
            Home::Symmetric => self.queue_with(group, &self.src, &self.dst),
            Home::Foreign => self.queue_with(group, &self.foreign[0], &self.foreign[1]),
        }
    }

    fn queue_with<B: AsSpan<bf16>>(&self, group: &Group, src: &B, dst: &B) -> Result<()> {
        let (&Self { layout, own, .. }, ranks) = (self, self.layout.ranks);
        let (root, last) = (Rank::new(ROOT), Rank::new(ranks - 1));
        match layout.collective {
            Collective::AllReduce => match self.algorithm {
                Some(algorithm) => group.all_reduce_with(src, dst, ReduceOp::Sum, algorithm),
                None => group.all_reduce(src, dst, ReduceOp::Sum),
            },
            Collective::AllGather => group.all_gather(src, dst),
            Collective::ReduceScatter => group.reduce_scatter(src, dst, ReduceOp::Sum),
            Collective::AllToAll => group.all_to_all(src, dst),
            Collective::AllToAllV => {
                let sent: Vec<_> = (0..ranks).map(|to| layout.between(own, to)).collect();
                let received: Vec<_> = (0..ranks).map(|from| layout.between(from, own)).collect();
                group.all_to_all_v(src, &sent, dst, &received)
            }
            Collective::Broadcast => group.broadcast(src, dst, root),
            Collective::Reduce => group.reduce(src, dst, ReduceOp::Sum, root),
            Collective::Send if own == ROOT => group.send(src, last),
            Collective::Send if own == last.index() => group.receive(dst, root),
            Collective::Send => Ok(()),
            Collective::SendReceive => group.send_receive(
                src,
                Rank::new((own + 1) % ranks),
                dst,
                Rank::new((own + ranks - 1) % ranks),
            ),
            Collective::Barrier => group.barrier(),
        }
    }
}

/// One period of the sum of these ranks' inputs.
fn period(ranks: std::ops::Range<usize>, round: usize) -> Vec<bf16> {
    let sum = |index| ranks.clone().fold(0.0, |sum, rank| sum + noise([round, rank, index], 7));
    (0..PERIOD).map(sum).map(bf16::from_f32).collect()
}

impl Call for CollectiveCall {
    fn prepare(&self, round: usize) -> Result<()> {
        let mut input = Vec::new();
        extend_cyclically(&mut input, &period(self.own..self.own + 1, round), 0, self.src.len());
        self.src.copy_from_slice(&input)?;
        self.dst.copy_from_slice(&[POISON].repeat(self.dst.len()))
    }

    fn queue(&self, group: &Group) -> Result<()> {
        self.queue_as(group, self.home)
    }

    fn count_wrong(&self, round: usize) -> Result<usize> {
        let (&Self { layout, own, .. }, Layout { ranks, len, .. }) = (self, self.layout);
        let mut expected = Vec::new();
        let mut add = |from, start, len| extend_cyclically(&mut expected, &period(from, round), start, len);
        let only = |rank: usize| rank..rank + 1;
        match layout.collective {
            Collective::AllReduce => add(0..ranks, 0, len),
            Collective::Reduce if own == ROOT => add(0..ranks, 0, len),
            Collective::ReduceScatter => add(0..ranks, own * layout.block(), layout.block()),
            Collective::AllGather => (0..ranks).for_each(|from| add(only(from), 0, layout.block())),
            Collective::AllToAll | Collective::AllToAllV => (0..ranks).for_each(|from| {
                add(only(from), (0..own).map(|to| layout.between(from, to)).sum(), layout.between(from, own))
            }),
            Collective::Broadcast => add(only(ROOT), 0, len),
            Collective::Send if own == ranks - 1 => add(only(ROOT), 0, len),
            Collective::SendReceive => add(only((own + ranks - 1) % ranks), 0, len),
            Collective::Reduce | Collective::Send | Collective::Barrier => {}
        }
        expected.extend([POISON].repeat(self.dst.len() - expected.len()));
        count_differences(&self.dst, &expected)
    }
}

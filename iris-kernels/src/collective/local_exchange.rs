//! Launches the collectives that only move data, among the members of one host.

use std::ops::Range;

use iris::deadlock::Peers;
use iris::kernel::{Kernel, Queue};
use iris::prelude::*;
use iris::{DType, Result, network};

use super::barrier::agree;
use super::call::{CallWord, IS_DIRECT, IS_IN_PLACE, IS_RECEIVING, Kind, MAX_COUNT};
use super::exchange_kernels::{
    Pattern, Route, SHORT_BYTES, copy_words, exchange, exchange_short, set_routes,
};
use super::local::LocalGroup;
use super::loops::EVERYONE;
use super::packet_kernels::exchange_packets;
use super::push_kernels::{Blocks, broadcast_in_shards, exchange_by_stores};
use super::span::DynSpan;
use super::transfer_kernel::transfer;
use super::tuning::{Hardware, Style};

/// Calls a kernel's `launch` or `kernel` with the type of the words in which elements of `dtype` are moved. Words have at
/// most four bytes, so that three instantiations serve all element types.
macro_rules! with_word {
    ($dtype:expr, $kernel:ident::$function:ident $arguments:tt) => {
        match $dtype.bytes() {
            1 => $kernel::$function::<u8> $arguments,
            2 => $kernel::$function::<u16> $arguments,
            _ => $kernel::$function::<u32> $arguments,
        }
    };
}

/// How many words `count` elements of `span` take.
#[inline]
fn words(span: DynSpan, count: usize) -> usize {
    count.max(span.bytes_of(count) / 4)
}

/// The kernels that only move data.
#[derive(Clone, Copy)]
pub(crate) enum CopyKernel {
    Exchange(Pattern),
    ShortExchange,
    ExchangeByStores,
    ExchangePackets,
    BroadcastInShards,
    Transfer,
    WithinRank,
}

impl CopyKernel {
    /// The kernels of `all_gather` and `all_to_all`. The first is the one for large data.
    pub fn for_blocks(hardware: Hardware) -> &'static [Self] {
        match hardware.has_links() {
            true => &[Self::ExchangeByStores, Self::ExchangePackets],
            false => &[Self::Exchange(Pattern::Regular), Self::ShortExchange],
        }
    }

    /// The same for `broadcast`.
    pub fn for_broadcast(hardware: Hardware) -> &'static [Self] {
        match hardware.has_links() {
            true => &[Self::BroadcastInShards, Self::ExchangeByStores],
            false => Self::for_blocks(hardware),
        }
    }

    pub fn instantiate(self, dtype: DType, style: Style) -> Result<&'static Kernel> {
        match self {
            Self::Exchange(pattern) => with_word!(dtype, exchange::kernel(pattern, style)),
            Self::ShortExchange => with_word!(dtype, exchange_short::kernel()),
            Self::ExchangeByStores => with_word!(dtype, exchange_by_stores::kernel(style)),
            Self::ExchangePackets => with_word!(dtype, exchange_packets::kernel()),
            Self::BroadcastInShards => with_word!(dtype, broadcast_in_shards::kernel(style)),
            Self::Transfer => with_word!(dtype, transfer::kernel(style)),
            Self::WithinRank => with_word!(dtype, copy_words::kernel(style)),
        }
    }
}

/// What this rank sends to one other member and receives from it, in a point-to-point call.
#[derive(Clone, Copy)]
pub(super) struct PeerTransfer<'a> {
    pub member: usize,
    /// If the call only receives, `src` is ignored, and if it only sends, `dst` is.
    pub src: DynSpan<'a>,
    pub dst: DynSpan<'a>,
    pub sends: bool,
    pub receives: bool,
}

impl PeerTransfer<'_> {
    /// The call words for [`Route::posted`] and [`Route::awaited`].
    pub fn calls(self) -> [CallWord; 2] {
        let kind = if self.sends && self.receives { Kind::Swap } else { Kind::SendOrReceive };
        [!self.sends, self.receives].map(|is_receiving| {
            let span = if is_receiving { self.dst } else { self.src };
            CallWord::new(kind, span.dtype, span.len()).with_flag(IS_RECEIVING, is_receiving)
        })
    }

    /// How many elements are sent, and how many received.
    pub fn counts(self) -> [usize; 2] {
        [usize::from(self.sends) * self.src.len(), usize::from(self.receives) * self.dst.len()]
    }
}

/// The call word of the sender of one block of an `all_to_all_v`.
pub(super) fn block_call(dtype: DType, count: usize, in_place: bool) -> CallWord {
    CallWord::new(Kind::AllToAllV, dtype, count).with_flag(IS_IN_PLACE, in_place && count > 0)
}

impl LocalGroup {
    /// Copies `src` to `dst` on this rank, unless they are the same.
    #[track_caller]
    pub(super) fn copy(&self, src: DynSpan, dst: DynSpan) -> Result<()> {
        let bytes = if src.overlaps(dst) { 0 } else { src.bytes.len() };
        // An empty grid runs nothing, but a bundle still gets the kernel.
        let grid = if bytes == 0 { 0 } else { self.tuning.programs(bytes) };
        let style = self.tuning.style(bytes);
        with_word!(src.dtype, copy_words::launch(&self.stream, grid, src.typed(), dst.typed(), style))
    }

    /// An `all_gather` or an `all_to_all`, whose blocks have `count` elements. The block for member `i` starts at element
    /// `i * src_stride` of `src`.
    #[inline]
    #[track_caller]
    pub(super) fn exchange_blocks(
        &self,
        operation: &str,
        [src, dst]: [DynSpan; 2],
        count: usize,
        src_stride: usize,
        call: CallWord,
        in_place: bool,
    ) -> Result<()> {
        self.bundle_copies(src.dtype, CopyKernel::for_blocks(self.tuning.hardware))?;
        self.calls.count(Peers::All, call.0);
        // In place, an `all_to_all` would overwrite blocks that have not been sent yet.
        let may_be_direct = !in_place || src_stride == 0;
        let (stride, len, bytes) = (words(src, src_stride), words(src, count), src.bytes_of(count));
        if !self.tuning.hardware.has_links() {
            let is_direct = may_be_direct && self.sends_directly(operation, src, count, self.size - 1);
            let route = Route {
                send_start: stride,
                send_len: len,
                receive_start: len,
                receive_len: len,
                ..Route::UNUSED
            };
            return self.launch_regular([src, dst], count, call.direct_if(is_direct), route, !in_place);
        }
        let is_direct = may_be_direct && self.sends_directly(operation, dst, count, self.size - 1);
        let call = self.sized(call, bytes).direct_if(is_direct).0;
        let stream = &self.stream;
        if self.sends_packets(bytes) {
            let (grid, slots) = (self.tuning.packet_programs(bytes), self.packet_slots());
            return with_word!(
                src.dtype,
                exchange_packets::launch(
                    stream,
                    grid,
                    self,
                    slots,
                    call,
                    src.typed(),
                    stride,
                    dst.typed(),
                    len
                )
            );
        }
        let blocks = Blocks { count: len, stride, sender: EVERYONE, copies_own: !in_place };
        self.launch_stores([src, dst], bytes, call, dst, blocks, false)
    }

    /// `blocks` has, for each member, the elements that go to it and those that come from it.
    #[track_caller]
    pub(super) fn all_to_all_v(
        &self,
        [src, dst]: [DynSpan; 2],
        blocks: impl Iterator<Item = [Range<usize>; 2]> + Clone,
        in_place: bool,
    ) -> Result<()> {
        let sends = blocks.clone().map(|[send, _]| send.len());
        let (sent, to_self) = (sends.clone().sum::<usize>(), sends.clone().nth(self.index).unwrap_or(0));
        let longest = src.bytes_of(blocks.clone().flatten().map(|block| block.len()).max().unwrap_or(0));
        let is_direct = !in_place && self.sends_directly("all_to_all_v", src, sent - to_self, 1);
        let call = |count| block_call(src.dtype, count, in_place);
        let mut routes = blocks.enumerate().map(|(member, [send, receive])| Route {
            member,
            send_start: words(src, send.start),
            send_len: words(src, send.len()),
            receive_start: words(src, receive.start),
            receive_len: words(src, receive.len()),
            posted: call(send.len()).direct_if(is_direct).0,
            awaited: call(receive.len()).0 | IS_RECEIVING,
        });
        for _ in (0..self.size).step_by(4) {
            let [first, second, third, fourth] = [(); 4].map(|()| routes.next().unwrap_or(Route::UNUSED));
            set_routes::launch(&self.stream, 1, self, first, second, third, fourth)?;
        }
        self.bundle_copies(src.dtype, &[CopyKernel::Exchange(Pattern::Table)])?;
        self.calls.count(Peers::All, call(sent.min(MAX_COUNT)).0);
        self.launch_exchange([src, dst], longest, Pattern::Table, Route::UNUSED, !in_place)
    }

    /// Broadcasts from the member at index `root`, whose rank is `root_rank`.
    #[track_caller]
    pub(super) fn broadcast(&self, src: DynSpan, dst: DynSpan, root: usize, root_rank: Rank) -> Result<()> {
        let (count, is_root) = (dst.len(), root == self.index);
        let call = CallWord::new(Kind::Broadcast, dst.dtype, count).with_root(root_rank);
        self.bundle_copies(dst.dtype, CopyKernel::for_broadcast(self.tuning.hardware))?;
        self.calls.count(Peers::All, call.0);
        let (len, bytes, peers) = (words(dst, count), dst.bytes.len(), self.size - 1);
        let copies_own = is_root && !src.overlaps(dst);
        if !self.tuning.hardware.has_links() {
            let is_direct = is_root && self.sends_directly("broadcast", src, count, peers);
            let (send_len, receive_len) = if is_root { (len, 0) } else { (0, len) };
            let route = Route { member: root, send_len, receive_len, ..Route::UNUSED };
            return self.launch_regular([src, dst], count, call.direct_if(is_direct), route, copies_own);
        }
        let in_shards = peers > 1 && !self.is_small(bytes, peers);
        let shared = if is_root && in_shards { src } else { dst };
        let call = self.sized(call, bytes).direct_if(self.sends_directly("broadcast", shared, count, peers));
        let blocks = Blocks { count: len, stride: 0, sender: root, copies_own };
        self.launch_stores([src, dst], bytes, call.0, shared, blocks, in_shards)
    }

    /// Launches the transfers with one or two other members on `stream`. If there are two, the first one sends and the
    /// second receives.
    #[track_caller]
    pub(super) fn transfer(
        &self,
        stream: &Stream,
        operation: &str,
        first: PeerTransfer,
        second: Option<PeerTransfer>,
    ) -> Result<()> {
        let (src, dst) = (first.src, second.unwrap_or(first).dst);
        self.bundle_copies(src.dtype, &[CopyKernel::Transfer])?;
        let tuning = self.tuning.for_transfers();
        let plan = |peer: PeerTransfer| {
            let ([posted, awaited], [sent, received]) = (peer.calls(), peer.counts());
            let is_direct = peer.sends && self.sends_directly(operation, src, sent, 1);
            let (member, posted, awaited) = (peer.member, posted.direct_if(is_direct).0, awaited.0);
            self.calls.count(Peers::One(member), posted);
            let (send_len, receive_len) = (words(src, sent), words(dst, received));
            let bytes = src.bytes_of(sent + received);
            let is_long =
                peer.sends != peer.receives && (!self.is_small(bytes, 1) || bytes > tuning.capacity);
            (Route { member, send_len, receive_len, posted, awaited, ..Route::UNUSED }, is_long)
        };
        let programs = tuning.programs(src.bytes.len().max(dst.bytes.len()));
        // With two peers, a program that waits for one must not keep a later program from serving the other.
        let is_cooperative = programs > 1 && second.is_some();
        let grid = if is_cooperative { Grid::cooperative(programs) } else { Grid::from(programs) };
        let (first, is_first_long) = plan(first);
        let (second, is_second_long) = second.map_or((Route::UNUSED, false), plan);
        let (offset, style) = (words(src, src.offset().unwrap_or(0)), tuning.style(dst.bytes.len()));
        with_word!(
            src.dtype,
            transfer::launch(
                stream,
                grid,
                self,
                tuning.grain,
                &self.heap,
                offset,
                src.typed(),
                dst.typed(),
                first,
                is_first_long,
                second,
                is_second_long,
                style,
            )
        )
    }

    /// Whether each of `peers` is to access its `count` elements directly in `span`.
    #[inline]
    pub(super) fn sends_directly(&self, operation: &str, span: DynSpan, count: usize, peers: usize) -> bool {
        self.chooses_direct(operation, span.offset().is_some(), span.bytes_of(count), peers)
    }

    /// Launches one of the kernels that store into their peers, for blocks of `bytes`. If `call` is direct, the peers
    /// access `shared`.
    #[track_caller]
    fn launch_stores(
        &self,
        [src, dst]: [DynSpan; 2],
        bytes: usize,
        call: u64,
        shared: DynSpan,
        blocks: Blocks,
        in_shards: bool,
    ) -> Result<()> {
        let (stream, heap, offset) = (&self.stream, &self.heap, words(shared, shared.offset().unwrap_or(0)));
        let (grid, style) = (self.tuning.programs(bytes), self.tuning.style(bytes));
        macro_rules! launch {
            ($kernel:ident) => {
                with_word!(
                    dst.dtype,
                    $kernel::launch(
                        stream,
                        grid,
                        self,
                        call,
                        heap,
                        offset,
                        src.typed(),
                        dst.typed(),
                        blocks,
                        style
                    )
                )
            };
        }
        if in_shards { launch!(broadcast_in_shards) } else { launch!(exchange_by_stores) }
    }

    /// Launches an exchange by [`Pattern::Regular`], of blocks of `count` elements.
    #[inline]
    #[track_caller]
    fn launch_regular(
        &self,
        [src, dst]: [DynSpan; 2],
        count: usize,
        call: CallWord,
        route: Route,
        copies_own: bool,
    ) -> Result<()> {
        let route = Route { posted: call.0, awaited: call.0 & !IS_DIRECT, ..route };
        let (stream, bytes) = (&self.stream, src.bytes_of(count));
        if bytes > SHORT_BYTES || !self.is_small(bytes, self.size - 1) {
            return self.launch_exchange([src, dst], bytes, Pattern::Regular, route, copies_own);
        }
        with_word!(
            src.dtype,
            exchange_short::launch(stream, 1, self, src.typed(), dst.typed(), route, copies_own)
        )
    }

    /// `longest` is the size in bytes of the longest block.
    #[track_caller]
    fn launch_exchange(
        &self,
        [src, dst]: [DynSpan; 2],
        longest: usize,
        pattern: Pattern,
        route: Route,
        copies_own: bool,
    ) -> Result<()> {
        let (grid, style) = (self.tuning.programs(longest), self.tuning.style(dst.bytes.len()));
        let offset = words(src, src.offset().unwrap_or(0));
        with_word!(
            src.dtype,
            exchange::launch(
                &self.stream,
                grid,
                self,
                &self.heap,
                offset,
                src.typed(),
                dst.typed(),
                route,
                copies_own,
                pattern,
                style,
            )
        )
    }

    /// Includes in a bundle `kernels` for every size of data, and the kernels that the same call would launch on a group
    /// that spans hosts.
    #[inline]
    pub(super) fn bundle_copies(&self, dtype: DType, kernels: &[CopyKernel]) -> Result<()> {
        use CopyKernel::{Exchange, WithinRank};
        self.stream.include_kernels(|bundle| {
            let mut kernels = kernels.to_vec();
            if network::IS_AVAILABLE {
                bundle.extend([agree::kernel()?, set_routes::kernel()?]);
                kernels.extend(CopyKernel::for_broadcast(self.tuning.hardware));
                kernels.extend([Exchange(Pattern::Table), WithinRank]);
            }
            for (kernel, style) in itertools::iproduct!(kernels, self.tuning.styles()) {
                bundle.push(kernel.instantiate(dtype, style)?);
            }
            Ok(())
        })
    }
}

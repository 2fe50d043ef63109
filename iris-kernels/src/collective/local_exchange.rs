//! Moves among the members of one host: lay out the routes and launch.

use std::ops::Range;

use iris::Result;
use iris::deadlock::Peers;
use iris::prelude::*;

use super::call::{Call, IS_DIRECT, IS_IN_PLACE, IS_RECEIVING, Kind, MAX_COUNT};
use super::catalog::Mover;
use super::exchange_kernels::{
    NOBODY, Pattern, Route, SHORT_BYTES, copy_words, exchange, exchange_short, set_routes,
};
use super::local::Local;
use super::span::Data;
use super::transfer_kernel::transfer;

/// Data moves as words of up to four bytes, so that all types share three of each kernel. `W` is the word for `$element`.
macro_rules! with_word {
    ($element:expr, $launch:expr) => {
        match $element.bytes() {
            1 => {
                type W = u8;
                $launch
            }
            2 => {
                type W = u16;
                $launch
            }
            _ => {
                type W = u32;
                $launch
            }
        }
    };
}

pub(super) use with_word;

/// How many words `count` elements of `data` are.
#[inline]
fn words(data: Data, count: usize) -> usize {
    count.max(data.bytes_of(count) / 4)
}

/// One launch of [`exchange`]. Its route counts words.
struct Job {
    pattern: Pattern,
    route: Route,
    /// Whether this member's own block is still to be copied from `src` to `dst`.
    copies_own: bool,
    /// The bytes of the longest block.
    longest: usize,
}

/// A buffer, and the place of the member that it goes to or comes from.
pub(super) type Half<'a> = Option<(Data<'a>, usize)>;

impl Local {
    /// Copies within this rank, unless the two are the same.
    #[track_caller]
    pub(super) fn copy(&self, src: Data, dst: Data) -> Result<()> {
        let bytes = if src.overlaps(dst) { 0 } else { src.bytes.len() };
        let (grid, cache) =
            (if bytes == 0 { 0 } else { self.tuning.programs(bytes) }, self.tuning.store(bytes));
        with_word!(
            src.element,
            copy_words::launch(&self.stream, grid, src.typed::<W>(), dst.typed::<W>(), cache)
        )
    }

    #[inline]
    #[track_caller]
    pub(super) fn all_gather(&self, src: Data, dst: Data, in_place: bool) -> Result<()> {
        let (call, len) = (Call::new(Kind::AllGather, src.element, src.len()), words(src, src.len()));
        let route = Route { send_len: len, receive_start: len, receive_len: len, ..Route::UNUSED };
        let is_direct = self.goes_directly("all_gather", src, src.len(), self.size - 1);
        self.launch_regular([src, dst], src.len(), call.flagged(IS_DIRECT, is_direct), route, !in_place)
    }

    #[inline]
    #[track_caller]
    pub(super) fn all_to_all(&self, src: Data, dst: Data, count: usize, in_place: bool) -> Result<()> {
        let call = Call::new(Kind::AllToAll, src.element, count).flagged(IS_IN_PLACE, in_place);
        let len = words(src, count);
        let route =
            Route { send_start: len, send_len: len, receive_start: len, receive_len: len, ..Route::UNUSED };
        let is_direct = !in_place && self.goes_directly("all_to_all", src, count, self.size - 1);
        self.launch_regular([src, dst], count, call.flagged(IS_DIRECT, is_direct), route, !in_place)
    }

    /// `blocks` has, for each member, the elements that go to it and those that come from it.
    #[track_caller]
    pub(super) fn all_to_all_v(
        &self,
        src: Data,
        dst: Data,
        blocks: impl Iterator<Item = [Range<usize>; 2]> + Clone,
        in_place: bool,
    ) -> Result<()> {
        let sends = blocks.clone().map(|[send, _]| send.len());
        let (sent, to_self) = (sends.clone().sum::<usize>(), sends.clone().nth(self.index).unwrap_or(0));
        let longest = src.bytes_of(blocks.clone().flatten().map(|block| block.len()).max().unwrap_or(0));
        let is_direct = !in_place && self.goes_directly("all_to_all_v", src, sent - to_self, 1);
        let call = |count| varied_call(src, count, in_place);
        let mut routes = blocks.enumerate().map(|(member, [send, receive])| Route {
            member,
            send_start: words(src, send.start),
            send_len: words(src, send.len()),
            receive_start: words(src, receive.start),
            receive_len: words(src, receive.len()),
            posted: call(send.len()).flagged(IS_DIRECT, is_direct).0,
            awaited: call(receive.len()).with(IS_RECEIVING).0,
        });
        for _ in (0..self.size).step_by(4) {
            let [first, second, third, fourth] = [(); 4].map(|()| routes.next().unwrap_or(Route::UNUSED));
            set_routes::launch(&self.stream, 1, self, first, second, third, fourth)?;
        }
        self.include(src.element, &[Mover::Exchange(Pattern::Table)])?;
        self.calls.count(Peers::All, call(sent.min(MAX_COUNT)).0);
        let job = Job { pattern: Pattern::Table, route: Route::UNUSED, copies_own: !in_place, longest };
        self.launch_exchange(src, dst, job)
    }

    /// From the member at the place `root`. `rank` names it in errors.
    #[track_caller]
    pub(super) fn broadcast(&self, src: Data, dst: Data, root: usize, rank: Rank) -> Result<()> {
        let (count, route) = (dst.len(), Route { member: root, ..Route::UNUSED });
        let (call, len) = (Call::new(Kind::Broadcast, dst.element, count).rooted(rank), words(dst, count));
        if root != self.index {
            return self.launch_regular([src, dst], count, call, Route { receive_len: len, ..route }, false);
        }
        let call = call.flagged(IS_DIRECT, self.goes_directly("broadcast", src, count, self.size - 1));
        self.launch_regular([src, dst], count, call, Route { send_len: len, ..route }, !src.overlaps(dst))
    }

    /// Sends, receives, or both. Neither member is this one.
    #[track_caller]
    pub(super) fn transfer(&self, stream: &Stream, operation: &str, out: Half, back: Half) -> Result<()> {
        let (Some((src, _)), Some((dst, _))) = (out.or(back), back.or(out)) else { return Ok(()) };
        self.include(src.element, &[Mover::Transfer])?;
        let is_swap = out.map(|half| half.1) == back.map(|half| half.1);
        let call = |data: Data| {
            Call::new(if is_swap { Kind::Swap } else { Kind::Transfer }, data.element, data.len())
        };
        let out = out.map_or(Route::UNUSED, |(_, member)| {
            let posted = call(src).flagged(IS_DIRECT, self.goes_directly(operation, src, src.len(), 1)).0;
            Route { member, send_len: words(src, src.len()), posted, awaited: call(src).0, ..Route::UNUSED }
        });
        let back = back.map_or(Route::UNUSED, |(_, member)| {
            let (call, receive_len) = (call(dst).with(IS_RECEIVING).0, words(dst, dst.len()));
            Route { member, receive_len, posted: call, awaited: call, ..Route::UNUSED }
        });
        let both = Route { receive_len: back.receive_len, awaited: back.awaited, ..out };
        let [first, second] = if is_swap { [both, Route::UNUSED] } else { [out, back] };
        for route in [first, second].iter().filter(|route| route.member != NOBODY) {
            self.calls.count(Peers::One(route.member), route.posted);
        }

        let (tuning, [sent, received]) =
            (self.tuning.for_transfers(), [src, dst].map(|data| data.bytes.len()));
        let is_long = |bytes| !self.is_small(bytes, 1) || bytes > tuning.capacity;
        let [is_first_long, is_second_long] = [sent, received].map(|bytes| !is_swap && is_long(bytes));
        let programs = tuning.programs(sent.max(received));
        // A program that waits for one half must not keep a later one from serving the other.
        let is_cooperative = programs > 1 && first.member != NOBODY && second.member != NOBODY;
        let grid = if is_cooperative { Grid::cooperative(programs) } else { Grid::from(programs) };
        let (offset, cache) = (words(src, src.offset().unwrap_or(0)), tuning.store(received));
        with_word!(src.element, {
            let (src, dst) = (src.typed::<W>(), dst.typed::<W>());
            transfer::launch(
                stream,
                grid,
                self,
                tuning.grain,
                &self.heap,
                offset,
                src,
                dst,
                first,
                is_first_long,
                second,
                is_second_long,
                cache,
            )
        })
    }

    /// Whether peers are to read `src` where it is, if each of them takes `count` elements.
    #[inline]
    fn goes_directly(&self, operation: &str, src: Data, count: usize, peers: usize) -> bool {
        let is_direct = src.offset().is_some() && self.may_go_directly(src.bytes_of(count), peers);
        self.log_choice(operation, src.bytes_of(count), is_direct);
        is_direct
    }

    #[inline]
    #[track_caller]
    fn launch_regular(
        &self,
        [src, dst]: [Data; 2],
        count: usize,
        posted: Call,
        route: Route,
        copies_own: bool,
    ) -> Result<()> {
        let (route, longest) =
            (Route { posted: posted.0, awaited: posted.0 & !IS_DIRECT, ..route }, src.bytes_of(count));
        self.calls.count(Peers::All, route.awaited);
        self.include(src.element, &[Mover::Short, Mover::Exchange(Pattern::Regular)])?;
        if longest <= SHORT_BYTES && self.is_small(longest, self.size - 1) {
            return with_word!(src.element, {
                exchange_short::launch(
                    &self.stream,
                    1,
                    self,
                    src.typed::<W>(),
                    dst.typed::<W>(),
                    route,
                    copies_own,
                )
            });
        }
        self.launch_exchange(src, dst, Job { pattern: Pattern::Regular, route, copies_own, longest })
    }

    #[track_caller]
    fn launch_exchange(&self, src: Data, dst: Data, job: Job) -> Result<()> {
        let Job { pattern, route, copies_own, longest } = job;
        let (grid, cache) = (self.tuning.programs(longest), self.tuning.store(dst.bytes.len()));
        let offset = words(src, src.offset().unwrap_or(0));
        with_word!(src.element, {
            let (src, dst) = (src.typed::<W>(), dst.typed::<W>());
            exchange::launch(
                &self.stream,
                grid,
                self,
                &self.heap,
                offset,
                src,
                dst,
                route,
                copies_own,
                pattern,
                cache,
            )
        })
    }
}

/// The sender's side of one block of an `all_to_all_v`.
pub(super) fn varied_call(data: Data, count: usize, in_place: bool) -> Call {
    Call::new(Kind::AllToAllV, data.element, count).flagged(IS_IN_PLACE, in_place && count > 0)
}

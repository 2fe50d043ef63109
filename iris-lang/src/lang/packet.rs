//! Packets: data that carries its own flag, as in NCCL's LL protocol.
//!
//! A packet is one `u64`, with 32 bits of data in its lower half and a flag in its upper half. It is written and read
//! atomically, so a receiver that sees the flag has the data, and neither side needs a fence.

use std::marker::PhantomData;
use std::panic::Location;
use std::sync::atomic::Ordering as Native;

use iris_ir::abi::MAX_REPACKED_BYTES;
use iris_ir::ir::{
    Access, Addressing, AtomicOp, BinaryOp, Cause, Constant, Description, Lanes, Live, Op, Ordering,
};
use iris_ir::ir::{Scalar, Scope, Shape, Type, Until, Value};
use iris_macros::{builtin, primitive};
use iris_race::{Atomic, Effect};

use super::address::Address;
use super::check::check;
use super::lanewise::output;
use super::markers::{Local, Plain, Translatable};
use super::memory::AnyPlace;
use super::place::pin;
use super::poll::{Deadline, StagedPoll, Wait, wait_until};
use super::{Broadcast, Element, Operand, Place, Rank, Tile, View};
use crate::reference::{self, AnyOperand, Cell, History, Program, spin};
use crate::stage::{Recorder, Staged, staged};

/// The bytes of data in a *line*: two adjacent packets, which a GPU moves with one access.
const LINE_DATA: usize = 8;

/// Room for elements of type `T` that travel as packets. [`View::packets`] makes it.
///
/// The receiver polls the data itself, so a tile takes one trip over the link and no fence. In exchange it takes twice
/// its bytes, and orders no other memory. Each use of the room needs a flag that its words do not hold yet.
#[derive(Clone, Copy, Debug)]
pub struct Packets<T, Home = Local> {
    words: View<u64, Home>,
    len: usize,
    marker: PhantomData<T>,
}

/// How many words [`View::packets`] needs for `len` elements: two for each 8 bytes of data, or part of that.
#[builtin]
pub fn packets_for<T: Element>(len: usize) -> usize {
    let lines = (len as u128 * size_of::<T>() as u128).div_ceil(LINE_DATA as u128);
    (2 * lines).min(usize::MAX as u128) as usize
}

#[builtin]
impl<Home: Copy> View<u64, Home> {
    /// The first [`packets_for`] words, as room for `len` elements. If the view is shorter, it faults. A GPU is fastest
    /// if the view starts at a multiple of 16 bytes.
    pub fn packets<T: Element>(self, len: usize) -> Packets<T, Home> {
        Packets { words: self.slice(0..packets_for::<T>(len)), len, marker: PhantomData }
    }
}

#[builtin]
impl<T: Element, Home: Copy> Packets<T, Home> {
    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The same room on `peer`. A rank outside the world faults.
    pub fn on(self, peer: Rank) -> Packets<T>
    where
        Home: Translatable,
    {
        Packets { words: self.words.on(peer), len: self.len, marker: PhantomData }
    }

    /// Sends `tile` as the elements from `start` on, with `flag`. Lanes past the end do not arrive, and other dead lanes
    /// arrive as zeros.
    ///
    /// The tile has a multiple of 8 bytes, and at most 32 KiB. It faults unless it also starts at a multiple of 8 bytes.
    pub fn store<const N: usize>(self, start: usize, tile: Tile<T, N>, flag: u32) {
        let () = Lines::<T, N>::ARE_WHOLE;
        let (address, lines) = self.lines(start, N);
        send_tile(address, lines, tile, flag);
    }

    /// Waits until the packets of the `N` elements from `start` on have `flag`, and returns those elements. Lanes past the
    /// end are dead. Past the deadline, the program faults.
    ///
    /// `N` and `start` follow the rules of [`store`](Self::store), but need not be the sender's.
    pub fn watch<const N: usize>(self, start: usize, flag: u32) -> Tile<T, N> {
        let () = Lines::<T, N>::ARE_WHOLE;
        let (address, lines) = self.lines(start, N);
        receive_tile(address, lines, pin(self.len.saturating_sub(start).min(N)), flag)
    }

    /// The address and the number of the lines that hold `count` elements from `start` on.
    fn lines(self, start: usize, #[comptime] count: usize) -> (Address, usize) {
        let size = size_of::<T>();
        check(start.wrapping_mul(size) % LINE_DATA != 0, start, size, MISALIGNED);
        let first = pin((start.min(self.len) * size).div_ceil(LINE_DATA));
        let lines = pin((self.words.len / 2).saturating_sub(first).min(count * size / LINE_DATA));
        (self.words.data.data.offset(2 * first, Scalar::U64), lines)
    }
}

struct Lines<T, const N: usize>(PhantomData<T>);

impl<T, const N: usize> Lines<T, N> {
    /// Each method uses this directly, so that rustc's error shows the user's call.
    const ARE_WHOLE: () = {
        let bytes = N * size_of::<T>();
        assert!(
            bytes > 0 && bytes.is_multiple_of(LINE_DATA) && bytes <= MAX_REPACKED_BYTES,
            "a tile of packets must have a multiple of 8 bytes, and at most 32 KiB"
        );
    };
}

const MISALIGNED: Cause = Cause::Described(Description {
    name: "packets misaligned",
    describe: |[start, size]| {
        format!("a tile of packets starts at element {start}, and must start at a multiple of {}", 8 / size)
    },
});

const MISSING: Cause = Cause::DescribedTimeout(Description {
    name: "packets",
    describe: |[flag, _]| {
        format!("packets with the flag {flag} did not arrive, or were overwritten too early")
    },
});

/// Writes each live lane of `place` as one packet, with its lane of `data` and with `flag`. It orders no other memory.
#[primitive]
pub fn store_packets<const R: usize, const C: usize, Home>(
    place: Place<Tile<u64, R, C>, Home, Plain, impl Operand<Element = usize>>,
    data: impl Broadcast<Tile<u32, R, C>>,
    flag: u32,
) {
    send_lanes(place.erased(), &data, flag);
}

/// Waits until each live lane of `place` is a packet with `flag`, and returns their data. It acquires nothing. Past the
/// deadline, the program faults.
#[primitive]
pub fn watch_packets<const R: usize, const C: usize, Home>(
    place: Place<Tile<u64, R, C>, Home, Plain, impl Operand<Element = usize>>,
    flag: u32,
) -> Tile<u32, R, C> {
    output!(receive_lanes(place.erased(), flag))
}

#[track_caller]
fn send_lanes(place: AnyPlace<'_>, data: &dyn AnyOperand, flag: u32) {
    staged!(|recorder, place, data, flag| {
        let (access, _) = place.selected(recorder, data.extent);
        record_send(recorder, access, data.data, flag.data)
    });
    let (selection, cell_of) = (place.select(&[data]), place.cells());
    let lanes = (0..selection.lanes.len()).filter(|&lane| selection.lanes[lane] == Some(true));
    send(
        &Vec::from_iter(lanes.map(|lane| (cell_of(lane), data.lane(lane).unwrap_or_default() as u32))),
        flag,
    );
}

#[track_caller]
fn receive_lanes(result: &mut dyn AnyOperand, place: AnyPlace<'_>, flag: u32) {
    staged!(|recorder, place, flag| {
        let (access, extent) = place.selected(recorder, None);
        Staged { data: record_receive(recorder, access, flag.data), extent }
    });
    let (selection, cell_of) = (place.select(&[]), place.cells());
    let is_selected = |lane: usize| selection.lanes[lane] == Some(true);
    let cells = Vec::from_iter((0..selection.lanes.len()).filter(|&lane| is_selected(lane)).map(cell_of));
    let mut data = receive(&cells, flag).into_iter();
    result.set_lanes(|lane| is_selected(lane).then(|| data.next().unwrap_or_default().into()));
    result.edit_history(|history| *history = History::loaded(selection.edges));
    spin::note_read(result);
}

/// Sends the first `lines` lines of `tile`. The caller has checked that they are in bounds.
#[primitive]
fn send_tile<T: Element, const N: usize>(address: Address, lines: usize, tile: Tile<T, N>, flag: u32) {
    send_lines(address, lines, &tile, flag);
}

/// Receives `lines` lines, which the caller has checked, as a tile with `live` live lanes.
#[primitive]
fn receive_tile<T: Element, const N: usize>(
    address: Address,
    lines: usize,
    live: usize,
    flag: u32,
) -> Tile<T, N> {
    output!(receive_lines(address, lines, live, flag))
}

#[track_caller]
fn send_lines(address: Address, lines: usize, tile: &dyn AnyOperand, flag: u32) {
    let (element, from) = (tile.element(), tile.shape().laid_out());
    staged!(|recorder, address, lines, tile, flag| {
        let access = access_of_lines(recorder, address.data, lines.data, element, from);
        let zero = recorder.builder.constant(Constant::new(element, 0));
        let filled = recorder.fill(tile, zero).data;
        let tile = recorder.builder.cast(filled, as_number(element));
        let data = recorder
            .builder
            .value(Op::Repack { tile, from }, Type { scalar: Scalar::U32, shape: access.shape() });
        record_send(recorder, access, data, flag.data)
    });
    let size = element.bytes() as usize;
    let bytes_of = |lane| tile.lane(lane).unwrap_or_default().to_le_bytes().into_iter().take(size);
    let bytes: Vec<_> = (0..tile.lane_count()).flat_map(bytes_of).take(lines * LINE_DATA).collect();
    let data = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    send(&Vec::from_iter(cells_of_lines(address, lines).zip(data)), flag);
}

#[track_caller]
fn receive_lines(result: &mut dyn AnyOperand, address: Address, lines: usize, live: usize, flag: u32) {
    let (element, shape) = (result.element(), result.shape());
    staged!(|recorder, address, lines, live, flag| {
        let access = access_of_lines(recorder, address.data, lines.data, element, shape);
        let (tile, whole) = (record_receive(recorder, access, flag.data), recorder.whole(shape));
        let repack = Op::Repack { tile, from: shape_of_lines(element, shape) };
        let numbers = recorder.builder.value(repack, whole.ir_type(as_number(element)));
        let extent = recorder.loaded(whole.with_edges([live.data, whole.cols]).with(whole.mask));
        Staged { data: recorder.builder.cast(numbers, element), extent }
    });
    let data = receive(&Vec::from_iter(cells_of_lines(address, lines)), flag);
    let bytes: Vec<_> = data.into_iter().flat_map(u32::to_le_bytes).collect();
    let mut elements = bytes.chunks_exact(element.bytes() as usize).take(live);
    let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u128::from(byte));
    result.set_lanes(|_| elements.next().map(bits));
    result.edit_history(|history| *history = History::loaded([live, 1]));
    spin::note_read(result);
}

/// The type as which an element's bytes are repacked.
fn as_number(element: Scalar) -> Scalar {
    if element == Scalar::Bool { Scalar::U8 } else { element }
}

/// The packets of a tile, with a row for each line. With rows that short, neighbouring threads of a GPU take neighbouring
/// lines, so a warp's stores are contiguous.
fn shape_of_lines(element: Scalar, tile: Shape) -> Shape {
    Shape { rows: tile.lanes() * element.bytes() / LINE_DATA as u32, cols: 2 }
}

fn access_of_lines(
    recorder: &mut Recorder,
    base: Value,
    lines: Value,
    element: Scalar,
    tile: Shape,
) -> Access {
    let (two, mask) = (recorder.builder.constant(2_u64), recorder.builder.constant(true));
    let (addressing, live) = (Addressing::Rows { stride: two }, Live { rows: lines, cols: two, mask });
    Access {
        element: Scalar::U64,
        base,
        lanes: Some(Lanes { shape: shape_of_lines(element, tile), addressing, live }),
    }
}

#[track_caller]
fn cells_of_lines(address: Address, lines: usize) -> impl Iterator<Item = Cell> {
    let first = address.checked();
    (0..2 * lines).map(move |packet| Cell { address: first + 8 * packet, bytes: 8 })
}

/// Records a packet that has `flag` and no data.
fn record_flag(recorder: &mut Recorder, flag: Value) -> Value {
    let (flag, half) = (recorder.builder.cast(flag, Scalar::U64), recorder.builder.constant(32_u64));
    recorder.builder.binary(BinaryOp::Shl, flag, half)
}

fn record_send(recorder: &mut Recorder, access: Access, data: Value, flag: Value) {
    // A packet tells its receiver that the data is ready, as a release does.
    recorder.builder.effect(Op::LeaveIfFaulted);
    let (data, flag) = (recorder.builder.cast(data, Scalar::U64), record_flag(recorder, flag));
    let op = AtomicOp::Store(recorder.builder.binary(BinaryOp::Or, data, flag));
    recorder.builder.effect(Op::Atomic { access, op, ordering: Ordering::Relaxed, scope: Scope::System });
}

fn record_receive(recorder: &mut Recorder, access: Access, flag: Value) -> Value {
    let awaited = record_flag(recorder, flag);
    let wait = Wait::new(Until::Bits(u64::MAX << 32)).ordered(Ordering::Relaxed);
    let poll = StagedPoll::record(recorder, access, awaited, wait);
    let flag = recorder.builder.cast(flag, Scalar::U64);
    recorder.check(poll.gave_up, MISSING, Some([flag; 2]));
    recorder.builder.cast(poll.seen, Scalar::U32)
}

/// Writes packets on the reference device.
#[track_caller]
fn send(packets: &[(Cell, u32)], flag: u32) {
    reference::exit_if_faulted();
    Program::current().observer().atomic(relaxed(Effect::Send), Location::caller(), |lanes| {
        for &(cell, data) in packets {
            cell.store(u128::from(flag) << 32 | u128::from(data));
            lanes.made.add(cell.address, cell.bytes);
        }
    });
}

/// Waits for packets on the reference device, and returns their data.
#[track_caller]
fn receive(cells: &[Cell], flag: u32) -> Vec<u32> {
    let (program, caller, mut data) = (Program::current(), Location::caller(), None);
    let read = |cell: &Cell| {
        Some(cell.load(Native::Relaxed)).filter(|it| it >> 32 == flag.into()).map(|it| it as u32)
    };
    wait_until(Deadline::Usual, || {
        // The checker's lock is taken only when the wait is likely to end.
        if cells.iter().all(|cell| read(cell).is_some()) {
            program.observer().atomic(relaxed(Effect::Receive), caller, |lanes| {
                data = cells.iter().map(read).collect();
                cells
                    .iter()
                    .filter(|_| data.is_some())
                    .for_each(|cell| lanes.made.add(cell.address, cell.bytes));
            });
        }
        data.is_some()
    });
    let Some(data) = data else { reference::exit_with_fault(MISSING, [flag.into(); 2]) };
    data
}

fn relaxed(effect: Effect) -> Atomic {
    Atomic { effect, ordering: Ordering::Relaxed, scope: Scope::System }
}

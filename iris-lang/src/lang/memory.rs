//! The primitives that compute addresses and touch memory. Their callers have checked the bounds.

use std::panic::Location;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use iris_ir::ir::{BinaryOp, Cause, Comparison, Constant, Op, Scalar};
use iris_macros::primitive;

use super::markers::Form;
use super::operand::{edges, lanewise, padding, with_history};
use super::{Element, LoadCache, Operand, StoreCache};
use crate::kernel::{Parameter, WordReader, WordWriter};
use crate::race::{Footprint, Kind};
use crate::reference::history::{History, Trace};
use crate::reference::spin;
use crate::reference::{self, Program};
use crate::stage::{Data, Extent, Lanes, Node, Recorder, staged};

/// An address in the device's memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Address {
    raw: u64,
    /// On the reference device, the [`Program::run`] that was given it. Elsewhere zero.
    run: u64,
}

#[primitive]
impl Address {
    /// `index` elements further on.
    #[track_caller]
    pub fn offset<T: Element>(self, index: usize) -> Self {
        let address = self;
        staged!(|recorder, address, index| {
            let op = Op::Offset { address: address.data, element: T::SCALAR, index: index.data };
            recorder.builder.value(op, Scalar::Ptr)
        });
        Self { raw: address.raw.wrapping_add(index.wrapping_mul(size_of::<T>()) as u64), ..address }
    }

    /// The same place in the heap of `rank`, which is on this host. Every remote access comes through here.
    #[track_caller]
    pub fn translate(self, rank: usize) -> Self {
        let address = self;
        staged!(|recorder, address, rank| {
            recorder.builder.value(Op::Translate { address: address.data, rank: rank.data }, Scalar::Ptr)
        });
        let heap_offset = Program::current().environment().peers[rank].heap_offset();
        Self { raw: address.raw.wrapping_add(heap_offset), ..address }
    }
}

impl Address {
    #[inline]
    pub fn new(raw: u64) -> Self {
        Self { raw, run: 0 }
    }

    /// Lets the reference device access it. If host code has kept it from another launch, the program faults.
    #[track_caller]
    pub fn mapped(self) -> Mapped {
        if self.run != Program::current().run {
            reference::leave(stale_view(), [0; 2]);
        }
        Mapped(self.raw)
    }
}

fn stale_view() -> Cause {
    Cause::Assertion("the view is not one of this launch's: host code has kept it from another".into())
}

/// An address that the running launch keeps mapped.
#[derive(Clone, Copy)]
pub(super) struct Mapped(u64);

impl Mapped {
    /// Where a lane is. `offsets` is a tile of indices, or the stride between rows.
    pub fn of_lane<T, M: Form, O: Operand<Element = usize>>(self, offsets: &O, lane: usize) -> Cell {
        let offset = offsets.lane(lane).unwrap_or_default();
        let index = match (O::Mask::SHAPE, M::SHAPE) {
            (None, Some(shape)) => lane / shape.cols as usize * offset + lane % shape.cols as usize,
            (None, None) => 0,
            (Some(_), _) => offset,
        };
        Cell { address: self.0 as usize + index * size_of::<T>(), bytes: size_of::<T>() }
    }
}

/// One element of memory on the reference device. Peers may write it at any time, so every access is atomic.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub address: usize,
    pub bytes: usize,
}

/// Evaluates `body` with `word` as the atomic integer at the cell, which is at most 8 bytes.
macro_rules! with_word {
    ($cell:expr, $word:ident => $body:expr) => {
        match $cell.bytes {
            1 => with_word!(AtomicU8, $cell, $word => $body),
            2 => with_word!(AtomicU16, $cell, $word => $body),
            4 => with_word!(AtomicU32, $cell, $word => $body),
            _ => with_word!(AtomicU64, $cell, $word => $body),
        }
    };
    ($atomic:ty, $cell:expr, $word:ident => $body:expr) => {{
        // SAFETY: a cell is an element of a view, which a launch keeps mapped and aligned.
        let $word = unsafe { &*($cell.address as *const $atomic) };
        $body
    }};
}

impl Cell {
    fn upper_half(self) -> Option<Self> {
        (self.bytes > 8).then_some(Self { address: self.address + 8, bytes: 8 })
    }

    pub fn load(self, ordering: Ordering) -> u128 {
        let upper = self.upper_half().map_or(0, |upper| upper.load(ordering) << 64);
        upper | with_word!(self, word => u128::from(word.load(ordering)))
    }

    pub fn store(self, raw: u128) {
        with_word!(self, word => word.store(raw as _, Ordering::Relaxed));
        self.upper_half().inspect(|upper| upper.store(raw >> 64));
    }

    /// Replaces the bits with what `change` makes of them, atomically, and gives the old ones.
    pub fn update(self, change: &dyn Fn(u128) -> u128) -> u128 {
        with_word!(self, word => word.update(Ordering::SeqCst, Ordering::SeqCst, |old| change(old.into()) as _).into())
    }
}

/// `value`, which is no longer a comptime value if it was one.
///
/// A twin reads a comptime value from the dummy that holds it, and host code could swap that dummy for another. So
/// whatever bounds an access is pinned where it is checked.
#[primitive]
pub(super) fn pin<X: Operand>(value: X) -> X {
    staged!(|recorder, value| value);
    value
}

/// `selection`, with the lanes outside the first `rows` and `cols` dead.
#[primitive]
#[track_caller]
pub(super) fn within<M: Form>(selection: M, rows: usize, cols: usize) -> M {
    staged!(|recorder, selection, rows, cols| {
        let bounds =
            M::SHAPE.map(|shape| Extent { rows: rows.data, cols: cols.data, ..recorder.whole(shape) });
        Lanes { extent: recorder.intersect(&[selection, Lanes { extent: bounds, ..selection }]), ..selection }
    });
    let width = M::SHAPE.map_or(1, |shape| shape.cols as usize);
    let inside = lanewise(&[selection.trace()], |lane| {
        selection.lane(lane).filter(|_| lane / width < rows && lane % width < cols)
    });
    with_history(inside, |history| history.edges = [history.edges[0].min(rows), history.edges[1].min(cols)])
}

/// `selection`, with the lanes that are dead in `operand` dead.
#[primitive]
#[track_caller]
pub(super) fn live_in<M: Form, X: Operand>(selection: M, operand: X) -> M {
    staged!(|recorder, selection, operand| recorder.zip([selection, operand], |_, [selection, _]| selection));
    lanewise(&[selection.trace(), operand.trace()], |lane| operand.lane(lane).and(selection.lane(lane)))
}

/// If `offsets` is a tile of indices, the selected lanes whose index is not below `len` fault and die.
#[primitive]
#[track_caller]
pub(super) fn in_range<M: Form, O: Operand<Element = usize>>(
    selection: M,
    offsets: O,
    len: usize,
    is_signed: bool,
) -> M {
    let cause = || if is_signed { Cause::SignedIndexOutOfRange } else { Cause::IndexOutOfRange };
    staged!(|recorder, selection, offsets, len| match offsets.extent {
        None => selection,
        Some(extent) => {
            // Padding indexes nothing. That of the other operands has an index, which must be checked.
            let (indices, whole) =
                (recorder.counted(extent).with(offsets.data), recorder.whole(extent.shape));
            let indexed = recorder.zip([selection, indices], |_, [selection, _]| selection);
            let indexed =
                Extent { reached: whole.reached, gaps: whole.gaps, ..indexed.tile() }.with(indexed.data);
            let data = recorder.builder.compare(Comparison::Ge, offsets.data, len.data);
            let failed = Lanes { data, extent: recorder.selected(indexed) };
            let extent = recorder.guard(failed, cause(), Some([offsets.data, len.data]));
            Lanes { data: recorder.builder.constant(true), extent }
        }
    });
    if O::Mask::SHAPE.is_none() {
        return selection;
    }
    let (caller, is_padding) = (Location::caller(), padding(&offsets));
    let checked = M::from_lanes(|lane| {
        let index = offsets.lane(lane).filter(|_| selection.lane(lane) == Some(true) && !is_padding(lane))?;
        if index >= len {
            reference::report(cause(), [index as u64, len as u64], caller);
        }
        Some(index < len)
    });
    let counted = offsets.trace().map_or([0; 2], |Trace(history, _)| history.counted());
    with_history(checked, |history| {
        history.edges = [0, 1].map(|axis| edges(&selection)[axis].min(counted[axis]))
    })
}

/// Faults if a selected lane lies outside the first `rows` and `cols`.
#[primitive]
#[track_caller]
pub(super) fn report_overrun<M: Form>(selection: M, rows: usize, cols: usize) {
    staged!(|recorder, selection, rows, cols| {
        let Some(wanted) = recorder.selected(selection) else { return Node::Known };
        let room = Extent { rows: rows.data, cols: cols.data, ..recorder.whole(wanted.shape) };
        let wanted = Extent { reached: room.reached, gaps: room.gaps, ..wanted };
        let [wanted_count, room_count] =
            [wanted, room].map(|of| recorder.builder.binary(BinaryOp::Mul, of.rows, of.cols));
        let failed = if recorder.is(wanted.mask, 1) {
            let both = recorder.intersect(&[wanted.with(wanted.mask), room.with(room.mask)]).unwrap_or(room);
            let written = recorder.builder.binary(BinaryOp::Mul, both.rows, both.cols);
            recorder.builder.compare(Comparison::Lt, written, wanted_count).into()
        } else {
            let fits = recorder.liveness(room);
            wanted.with(recorder.not(fits))
        };
        recorder.report(failed, Cause::Overrun, Some([wanted_count, room_count]));
    });
    let fitting = within(selection, rows, cols);
    if (0..M::LANES).any(|lane| selection.lane(lane) == Some(true) && fitting.lane(lane).is_none()) {
        let wanted = (0..M::LANES).filter(|lane| selection.lane(*lane).is_some()).count();
        reference::report(Cause::Overrun, [wanted as u64, (rows * cols) as u64], Location::caller());
    }
}

/// Loads the selected lanes. The others are dead, or `fill` if `is_filled`.
#[primitive]
#[track_caller]
pub(super) fn read<V: Operand, O: Operand<Element = usize>>(
    base: Address,
    offsets: O,
    selection: V::Mask,
    fill: V::Element,
    is_filled: bool,
    cache: LoadCache,
) -> V {
    staged!(|recorder, base, offsets, selection, fill| {
        let extent = recorder.loaded(selection);
        let (access, ty) = recorder.access(V::ELEMENT, base, offsets, extent);
        let data = recorder.builder.value(Op::Load { access, cache }, ty);
        match extent {
            Some(extent) if is_filled => recorder.fill(extent.with(data), fill.data),
            _ => Lanes { data, extent },
        }
    });
    let (base, mut footprint) = (base.mapped(), Footprint::default());
    let values = V::from_lanes(|lane| match selection.lane(lane) {
        Some(true) => {
            let cell = base.of_lane::<V::Element, V::Mask, O>(&offsets, lane);
            footprint.add(cell.address, cell.bytes);
            Some(super::sealed::Bits::from_raw(cell.load(Ordering::Relaxed)))
        }
        _ => is_filled.then_some(fill),
    });
    Program::current().actor().access(Kind::Read, footprint, Location::caller());
    note_read(&values);
    let edges = if is_filled { V::Mask::SIZE } else { edges(&selection) };
    with_history(values, |history| *history = History::loaded(edges))
}

/// Tells the loops that poll with this read what it gave.
#[track_caller]
pub(super) fn note_read<V: Operand>(values: &V) {
    spin::note_read(Location::caller(), &|| {
        let live = (0..V::Mask::LANES).filter_map(|lane| values.lane(lane));
        live.fold(0, |sum: u64, value| sum.wrapping_add(super::sealed::Bits::to_raw(value) as u64))
    });
}

/// Stores the selected lanes, which are live in `value`.
#[primitive]
#[track_caller]
pub(super) fn write<M: Form, O: Operand<Element = usize>, X: Operand>(
    base: Address,
    offsets: O,
    selection: M,
    value: X,
    cache: StoreCache,
) {
    staged!(|recorder, base, offsets, selection, value| {
        let extent = recorder.selected(selection);
        let (access, _) = recorder.access(X::ELEMENT, base, offsets, extent);
        recorder.builder.effect(Op::Store { access, value: value.data, cache });
    });
    let (base, mut footprint) = (base.mapped(), Footprint::default());
    for lane in 0..M::LANES {
        if let (Some(true), Some(value)) = (selection.lane(lane), value.lane(lane)) {
            let cell = base.of_lane::<X::Element, M, O>(&offsets, lane);
            footprint.add(cell.address, cell.bytes);
            cell.store(super::sealed::Bits::to_raw(value));
        }
    }
    Program::current().actor().access(Kind::Write, footprint, Location::caller());
}

impl Data for Address {
    fn dummy() -> Self {
        Self::new(0)
    }

    fn settle(&self, node: Node, recorder: &mut Recorder) -> Node {
        match node {
            // Every address of the launch comes from a parameter.
            Node::Known => {
                recorder.always_fault(stale_view());
                recorder.builder.constant(Constant::new(Scalar::Ptr, 0)).into()
            }
            node => node,
        }
    }
}

impl Parameter for Address {
    fn declare(&self, name: &str, recorder: &mut Recorder) -> Node {
        // A view's address goes by the view's own name.
        recorder.builder.param(name.strip_suffix(".data").unwrap_or(name), Scalar::Ptr).into()
    }

    #[inline]
    fn write(self, words: &mut WordWriter<'_>) {
        words.push(self.raw);
    }

    fn read(words: &mut WordReader<'_>) -> Self {
        Self { raw: words.next(), run: Program::current().run }
    }
}

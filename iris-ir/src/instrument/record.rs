//! The layout of a record: the IR that writes one, and the host code that reads it back.
//!
//! A record starts with a header word and a word for the program id. The fields follow in order. A scalar takes one
//! word. A tile takes one byte for each lane of its [`window`], which is set if the lane is live, and then the values of
//! those lanes. Records and 128-bit values start at even words.

use super::ring::{CAPACITY, CLAIMED, DATA, DROPPED, DROPPED_COPY, HEAD, LENGTH_BITS, MAX_RECORD, TAIL};
use crate::ir::{Access, Addressing, AtomicOp, BinaryOp, Builder, Comparison, Lanes, Live, Op, Ordering};
use crate::ir::{Query, Scalar, Scope, Shape, StoreCache, Value};

/// Where each axis of the program id sits in its word.
const PROGRAM_SHIFTS: [u64; 3] = [0, 32, 48];

/// Something that a record holds.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Field {
    /// A number or a `bool`.
    Scalar(Value),
    /// The live lanes of a tile, within its [`window`].
    Tile { value: Value, shape: Shape, live: Live },
}

/// The first rows and columns of a tile, which are all that a record holds of it: at most 1,024 lanes.
pub fn window(shape: Shape) -> Shape {
    let rows = shape.rows.min((1024 / shape.cols).max(32));
    Shape { rows, cols: shape.cols.min(1024 / rows) }
}

/// The index of a record's next free word. The writer and the reader use it to compute the same layout.
#[derive(Clone, Copy)]
struct Cursor(u64);

impl Cursor {
    const START: Self = Self(2);

    fn take(&mut self, element: Scalar, count: u32) -> u64 {
        let start = self.0.next_multiple_of(u64::from(element.bytes()).div_ceil(8));
        self.0 = start + u64::from(element.bytes() * count).div_ceil(8);
        start
    }
}

/// Appends IR that writes one record, or counts a drop if the ring is full. Only the low 48 bits of `site` are kept.
pub fn append(b: &mut Builder, site: u64, fields: &[Field]) {
    let (ring, counters) = (b.value(Op::Ring, Scalar::Ptr), b.value(Op::RingCounters, Scalar::Ptr));
    let label = b.kernel.new_label();

    // The stores are built first because they determine the length. They are placed after the claim.
    let record = b.kernel.new_value(Scalar::Ptr.into());
    b.open_block();
    let mut cursor = Cursor::START;
    store_program(b, record);
    fields.iter().for_each(|field| store_field(b, record, &mut cursor, *field));
    let stores = b.close_block();
    let words = cursor.0.next_multiple_of(2);

    let length = b.constant(words);
    let claimed = add(b, counters, CLAIMED, length, Ordering::Relaxed);
    let tail = word(b, ring, TAIL);
    let tail = b.value(atomic(tail, AtomicOp::Load, Ordering::Acquire, Scope::System), Scalar::U64);
    let room = b.constant(CAPACITY.saturating_sub(words));
    let limit = b.binary(BinaryOp::Add, tail, room);
    let fits =
        if words <= MAX_RECORD { b.compare(Comparison::Le, claimed, limit) } else { b.constant(false) };

    b.open_block();
    let position = add(b, counters, HEAD, length, Ordering::Relaxed);
    let (mask, data) = (b.constant(CAPACITY - 1), word(b, ring, DATA));
    let index = b.binary(BinaryOp::And, position, mask);
    b.push(Op::Offset { address: data, element: Scalar::U64, index }, vec![record]);
    b.kernel.body.extend(stores);
    let header = b.constant(site << LENGTH_BITS | words);
    b.effect(atomic(record, AtomicOp::Store(header), Ordering::Release, Scope::System));
    b.effect(Op::Break { label, values: Vec::new() });
    let then = b.close_block();

    b.open_block();
    let refund = b.constant(words.wrapping_neg());
    add(b, counters, CLAIMED, refund, Ordering::Relaxed);
    count_drop(b, ring, counters);
    b.effect(Op::Break { label, values: Vec::new() });
    let otherwise = b.close_block();

    b.effect(Op::If { label, condition: fits, then, otherwise });
}

/// Counts a drop, and stores the total where the host reads it. That store can overwrite another writer's later total,
/// so it is repeated until the counter has not changed since.
fn count_drop(b: &mut Builder, ring: Value, counters: Value) {
    let (zero, one, copy) = (b.constant(0_u64), b.constant(1_u64), word(b, ring, DROPPED_COPY));
    let before = add(b, counters, DROPPED, one, Ordering::AcqRel);
    let first = b.binary(BinaryOp::Add, before, one);
    let (repeat, branch) = (b.kernel.new_label(), b.kernel.new_label());
    let total = b.kernel.new_value(Scalar::U64.into());

    b.open_block();
    b.effect(atomic(copy, AtomicOp::Store(total), Ordering::Relaxed, Scope::System));
    // This is an update and not a load, so that it releases. The writer that counts the next drop acquires from it,
    // and therefore stores after this one.
    let now = add(b, counters, DROPPED, zero, Ordering::AcqRel);
    let condition = b.compare(Comparison::Eq, now, total);
    let [then, otherwise] =
        [repeat, branch].map(|label| b.block(|b| b.effect(Op::Break { label, values: vec![] })));
    b.effect(Op::If { label: branch, condition, then, otherwise });
    b.effect(Op::Continue { label: repeat, values: vec![now] });
    let body = b.close_block();
    b.effect(Op::Loop { label: repeat, params: vec![total], inits: vec![first], body });
}

/// Appends the address of the word at `index` past `address`.
fn word(b: &mut Builder, address: Value, index: u64) -> Value {
    let index = b.constant(index);
    b.value(Op::Offset { address, element: Scalar::U64, index }, Scalar::Ptr)
}

fn atomic(base: Value, op: AtomicOp, ordering: Ordering, scope: Scope) -> Op {
    Op::Atomic { access: Access { element: Scalar::U64, base, lanes: None }, op, ordering, scope }
}

/// Appends an atomic addition to one of the ring's counters, and returns the previous value.
fn add(b: &mut Builder, counters: Value, counter: u64, amount: Value, ordering: Ordering) -> Value {
    let counter = word(b, counters, counter);
    b.value(atomic(counter, AtomicOp::Add(amount), ordering, Scope::Device), Scalar::U64)
}

fn store(b: &mut Builder, record: Value, at: u64, value: Value, lanes: Option<Lanes>) {
    let access = Access { element: b.scalar_of(value), base: word(b, record, at), lanes };
    b.effect(Op::Store { access, value, cache: StoreCache::Default });
}

fn store_program(b: &mut Builder, record: Value) {
    let mut packed = b.constant(0_u64);
    for (axis, shift) in (0..).zip(PROGRAM_SHIFTS) {
        let (id, shift) = (b.value(Op::Query(Query::ProgramId(axis)), Scalar::U64), b.constant(shift));
        let shifted = b.binary(BinaryOp::Shl, id, shift);
        packed = b.binary(BinaryOp::Or, packed, shifted);
    }
    store(b, record, 1, packed, None);
}

fn store_field(b: &mut Builder, record: Value, cursor: &mut Cursor, field: Field) {
    match field {
        Field::Scalar(value) => store(b, record, cursor.take(b.scalar_of(value), 1), value, None),
        Field::Tile { value, shape, live } => {
            let window = window(shape);
            let (height, stride) = (b.constant(u64::from(window.rows)), b.constant(u64::from(window.cols)));
            let rows = b.binary(BinaryOp::Min, live.rows, height);
            let cols = b.binary(BinaryOp::Min, live.cols, stride);
            let live = Live { rows, cols, mask: live.mask };
            let lanes = Some(Lanes { shape, addressing: Addressing::Rows { stride }, live });
            for value in [b.constant(true), value] {
                store(b, record, cursor.take(b.scalar_of(value), window.lanes()), value, lanes);
            }
        }
    }
}

/// A record that the host has taken from the ring. Its fields must be read in the order and with the types of the writer.
pub struct Record<'a> {
    words: &'a [u64],
    cursor: Cursor,
}

/// A record whose fields are all zero.
impl Default for Record<'_> {
    fn default() -> Self {
        Self::new(&[])
    }
}

impl<'a> Record<'a> {
    pub(super) fn new(words: &'a [u64]) -> Self {
        Self { words, cursor: Cursor::START }
    }

    /// What [`Record::site`] returns for a record that was appended with `site`.
    pub fn site_number(site: u64) -> u64 {
        site << LENGTH_BITS >> LENGTH_BITS
    }

    /// Which site wrote it.
    pub fn site(&self) -> u64 {
        self.word(0) >> LENGTH_BITS
    }

    /// Which program wrote it.
    pub fn program(&self) -> [u32; 3] {
        let [x, y, z] = PROGRAM_SHIFTS.map(|shift| (self.word(1) >> shift) as u32);
        [x, y & 0xffff, z]
    }

    /// The bits of the next field, a scalar.
    pub fn scalar(&mut self, scalar: Scalar) -> u128 {
        let start = self.cursor.take(scalar, 1);
        self.element(start, scalar, 0)
    }

    /// The next field, a tile: the bits of each live lane of its [`window`], row by row.
    pub fn tile(&mut self, element: Scalar, shape: Shape) -> Vec<Option<u128>> {
        let count = window(shape).lanes();
        let (flags, values) = (self.cursor.take(Scalar::Bool, count), self.cursor.take(element, count));
        let lane = |lane| {
            (self.element(flags, Scalar::Bool, lane) != 0).then(|| self.element(values, element, lane))
        };
        (0..count).map(lane).collect()
    }

    fn word(&self, index: u64) -> u64 {
        self.words.get(index as usize).copied().unwrap_or(0)
    }

    fn element(&self, start: u64, element: Scalar, lane: u32) -> u128 {
        let byte = u64::from(lane * element.bytes());
        let index = start + byte / 8;
        let pair = u128::from(self.word(index)) | u128::from(self.word(index + 1)) << 64;
        pair >> (byte % 8 * 8) & u128::MAX >> (128 - 8 * element.bytes())
    }
}

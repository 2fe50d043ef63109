//! A call as one word, which members post to each other and compare.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use iris::compiler::ir::Scalar;
use iris::lang::Description;
use iris::prelude::*;

use super::{Algorithm, ReduceOp};

/// What members must agree on. From the low end: the count, [`DETAIL`], [`REDUCTION`], [`IS_DIRECT`], [`ELEMENT`],
/// [`KIND`] and [`RANK`].
#[derive(Clone, Copy)]
pub(super) struct Call(pub u64);

const COUNT_BITS: u32 = 36;
/// The algorithm, or the flags of a transfer.
const DETAIL: u32 = 36;
const REDUCTION: u32 = 38;
const ELEMENT: u32 = 42;
const KIND: u32 = 46;
/// The root. In a fault's details, the rank that made the call.
const RANK: u32 = 50;
const BELOW_RANK: u64 = (1 << RANK) - 1;

/// The most elements in one call.
pub(super) const MAX_COUNT: usize = (1 << COUNT_BITS) - 1;

/// Peers read this rank's buffer where it is, and not from the workspace.
pub(super) const IS_DIRECT: u64 = 1 << 41;
/// Of the two sides of a transfer, this is the receiver's.
pub(super) const IS_RECEIVING: u64 = 1 << DETAIL;
pub(super) const IS_IN_PLACE: u64 = 2 << DETAIL;
/// In a fault's details of a call with a root: the root stands in place of the count.
const SHOWS_ROOT: u64 = 1 << DETAIL;

/// The number of a named call keeps a hash of both names in place of the fields between the count and the kind.
const LABEL_MASK: u64 = (1 << (KIND - DETAIL)) - 1;

/// The fault of members that disagree. Its details are their calls, each under its rank.
pub(super) const DISAGREEMENT: Description = Description { name: "ranks disagree", describe: describe_both };

/// This process's named calls, each with no label and with the label of each of its numbers, under their hashes.
/// The latest come last.
static NAMES: Mutex<Vec<(u64, [&'static str; 2])>> = Mutex::new(Vec::new());

macro_rules! kinds {
    ($($kind:ident),*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(super) enum Kind { $($kind),* }

        const KINDS: &[Kind] = &[$(Kind::$kind),*];
    };
}

kinds! {
    Barrier, KernelBarrier, AllReduce, Reduce, ReduceScatter, AllGather, AllToAll, AllToAllV, Broadcast, Transfer, Swap,
    Named, Number, LargeNumber
}

const ELEMENTS: [Scalar; 15] = {
    use Scalar::*;
    [Bool, I8, I16, I32, I64, I128, U8, U16, U32, U64, U128, F16, BF16, F32, F64]
};

impl Call {
    pub const BARRIER: Self = Self((Kind::Barrier as u64) << KIND);
    pub const KERNEL_BARRIER: Self = Self((Kind::KernelBarrier as u64) << KIND);

    /// `count` is at most [`MAX_COUNT`].
    #[inline]
    pub fn new(kind: Kind, element: Scalar, count: usize) -> Self {
        Self((kind as u64) << KIND | (element as u64) << ELEMENT | count as u64)
    }

    /// A call of another library.
    pub fn named(name: &'static str, element: Scalar) -> Self {
        Self::new(Kind::Named, element, register([name, ""], 0) as usize)
    }

    /// One of the numbers of a named call. One that is too large for a count is compared by its hash.
    pub fn number(name: &'static str, position: usize, label: &'static str, value: usize) -> Self {
        let label = register([name, label], position) & LABEL_MASK;
        let (kind, value) = match value {
            ..=MAX_COUNT => (Kind::Number, value as u64),
            _ => (Kind::LargeNumber, hash(value.to_le_bytes())),
        };
        Self((kind as u64) << KIND | label << DETAIL | value)
    }

    #[inline]
    pub fn with(self, bits: u64) -> Self {
        Self(self.0 | bits)
    }

    #[inline]
    pub fn flagged(self, flag: u64, is_set: bool) -> Self {
        self.with(if is_set { flag } else { 0 })
    }

    #[inline]
    pub fn reducing(self, op: ReduceOp) -> Self {
        self.with((op as u64) << REDUCTION)
    }

    #[inline]
    pub fn rooted(self, root: Rank) -> Self {
        self.with((root.index() as u64) << RANK)
    }

    #[inline]
    pub fn by(self, algorithm: Algorithm) -> Self {
        self.with((algorithm as u64) << DETAIL)
    }

    pub fn describe(word: u64) -> String {
        Self(word).to_string()
    }

    pub fn is_kernel_barrier(self) -> bool {
        self.field(KIND, RANK) == Kind::KernelBarrier as usize
    }

    fn field(self, from: u32, to: u32) -> usize {
        (self.0 >> from) as usize & ((1 << (to - from)) - 1)
    }
}

/// As in Rust, with the count for the buffers: `reduce::<f32>(1024, Sum, root 2)`.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, Some(self.0 >> RANK))
    }
}

impl Call {
    fn write(self, f: &mut fmt::Formatter<'_>, root: Option<u64>) -> fmt::Result {
        let (count, detail) = (self.field(0, COUNT_BITS), self.field(DETAIL, REDUCTION));
        let Some(kind) = KINDS.get(self.field(KIND, RANK)) else { return f.write_str("an unknown call") };
        let element = ELEMENTS[self.field(ELEMENT, KIND) % ELEMENTS.len()];
        let op = ReduceOp::ALL[self.field(REDUCTION, REDUCTION + 3) % ReduceOp::ALL.len()];
        let is_receiving = self.0 & IS_RECEIVING != 0;
        let side = if is_receiving { "receiving" } else { "sending" };
        let place = if self.0 & IS_IN_PLACE != 0 { ", in place" } else { "" };
        let rooted = |op: &str| match root {
            Some(root) => format!("{count}{op}, root {root}"),
            None if self.0 & SHOWS_ROOT != 0 => format!("…{op}, root {count}"),
            None => format!("{count}{op}"),
        };
        let (name, arguments) = match kind {
            Kind::Barrier => return f.write_str("group.barrier()"),
            Kind::KernelBarrier => return write!(f, "members.barrier() on a grid of {count}"),
            Kind::Named => (look_up(count as u64, MAX_COUNT as u64)[0], "…".into()),
            Kind::Number => {
                let [name, label] = look_up(self.0 >> DETAIL, LABEL_MASK);
                return write!(f, "{name}({label} = {count})");
            }
            Kind::LargeNumber => {
                let [name, label] = look_up(self.0 >> DETAIL, LABEL_MASK);
                return write!(f, "{name}({label} = a large number with the hash {count:#x})");
            }
            Kind::AllReduce => (
                "all_reduce",
                format!("{count}, {op:?}, {:?}", Algorithm::ALL[detail % Algorithm::ALL.len()]),
            ),
            Kind::Reduce => ("reduce", rooted(&format!(", {op:?}"))),
            Kind::ReduceScatter => ("reduce_scatter", format!("{count}, {op:?}")),
            Kind::AllGather => ("all_gather", count.to_string()),
            Kind::AllToAll => ("all_to_all", format!("{count}{place}")),
            Kind::AllToAllV => ("all_to_all_v", format!("{side} {count}{place}")),
            Kind::Broadcast => ("broadcast", rooted("")),
            Kind::Transfer => (if is_receiving { "receive" } else { "send" }, count.to_string()),
            Kind::Swap => ("send_receive", format!("{side} {count}{place}")),
        };
        write!(f, "{name}::<{element}>({arguments})")
    }
}

/// One of the two details of a [`DISAGREEMENT`], in which `rank` makes `call` and its peer `other`. Either the count or
/// the root must make room for the rank, so the root stays only if nothing else differs.
#[iris_fn]
pub(super) fn side(call: u64, other: u64, rank: Rank) -> u64 {
    let with_root = call & !(MAX_COUNT as u64) | SHOWS_ROOT | call >> RANK;
    let kept = if (call ^ other) & BELOW_RANK == 0 && call != other { with_root } else { call };
    kept & BELOW_RANK | (rank.index() as u64) << RANK
}

fn describe_both(mut sides: [u64; 2]) -> String {
    sides.sort();
    let [first, second] =
        sides.map(|side| (side >> RANK, fmt::from_fn(move |f| Call(side).write(f, None)).to_string()));
    if first.1 == second.1 && (sides[0] ^ sides[1]) & IS_DIRECT != 0 {
        return format!(
            "ranks disagree: in {}, ranks {} and {} have set different protocols on the group",
            first.1, first.0, second.0
        );
    }
    describe_sides([first, second])
}

/// Each side is a rank and its call.
pub(super) fn describe_sides([first, second]: [(u64, String); 2]) -> String {
    format!(
        "ranks disagree: rank {} is in {}, but rank {} is in {}; the members of a group must make the same calls in \
         the same order",
        first.0, first.1, second.0, second.1
    )
}

/// Keeps the names for [`look_up`], and gives their hash. Its low bits are `position`, which tells a call's labels apart.
fn register(names: [&'static str; 2], position: usize) -> u64 {
    let entry = (hash(names.iter().flat_map(|name| name.bytes())) & !7 | position as u64, names);
    let mut known = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    known.retain(|other| *other != entry);
    known.push(entry);
    entry.0
}

/// The latest names whose hash has these bits. A peer's may be unknown to this process.
fn look_up(bits: u64, mask: u64) -> [&'static str; 2] {
    let known = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let found = known.iter().rfind(|(hash, _)| (hash ^ bits) & mask == 0);
    found.map_or(["another operation", "a number"], |(_, names)| *names)
}

/// As wide as a count, and the same in every process and build.
fn hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bytes.into_iter().fold(0, mix) >> (64 - COUNT_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_are_in_the_order_of_their_enums() {
        assert!(ELEMENTS.iter().enumerate().all(|(index, element)| *element as usize == index));
        assert!(ReduceOp::ALL.iter().enumerate().all(|(index, op)| *op as usize == index));
        assert!(Algorithm::ALL.iter().enumerate().all(|(index, algorithm)| *algorithm as usize == index));
    }

    #[test]
    fn the_largest_fields_stay_apart() {
        let call = Call::new(Kind::Reduce, Scalar::F64, MAX_COUNT).reducing(ReduceOp::Average);
        let text = call.rooted(Rank::new(16_383)).with(IS_DIRECT).to_string();
        assert_eq!(text, "reduce::<f64>(68719476735, Average, root 16383)");
    }
}

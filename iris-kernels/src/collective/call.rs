//! The call word: a collective call packed into 64 bits, which members send each other to check that they agree.
//!
//! | Bits | In a call | In one of the numbers of [`Group::agree`](super::Group::agree) |
//! |---|---|---|
//! | 0..36 | the count | the value |
//! | 36..38 | the algorithm; or [`IS_RECEIVING`] or [`IS_SMALL`], and [`IS_IN_PLACE`] | 36..48: a hash of the call's name and the label |
//! | 38 | [`IS_DIRECT`] | |
//! | 39..44 | the [`DType`] | |
//! | 44..49 | the [`Kind`], and a reduction's [`ReduceOp`] | 48: [`IS_HASHED`] |
//! | 49..63 | the root; in a fault's details, the caller's rank | in a fault's details, the caller's rank |
//! | 63 | zero; in a post, the [`PHASE`] | [`IS_NUMBER`] |

use std::fmt;

use iris::DType;
use iris::lang::Description;
use iris::prelude::*;
use parking_lot::Mutex;

use super::{Algorithm, ReduceOp};

#[derive(Clone, Copy)]
pub(super) struct CallWord(pub u64);

// The lowest bit of each field.
const DETAIL: u32 = 36;
const DTYPE: u32 = 39;
const KIND: u32 = 44;
const RANK: u32 = 49;
const RANK_MASK: u64 = !PHASE >> RANK << RANK;
const _: () = assert!(DType::ALL.len() <= 1 << (KIND - DTYPE));

/// The most elements in one call.
pub(super) const MAX_COUNT: usize = (1 << DETAIL) - 1;
/// This word describes the receiving side of a transfer.
pub(super) const IS_RECEIVING: u64 = 1 << DETAIL;
/// The call has chosen its kernel for small data. Members that have set different protocols may differ in that.
pub(super) const IS_SMALL: u64 = 1 << DETAIL;
pub(super) const IS_IN_PLACE: u64 = 2 << DETAIL;
/// Peers access the caller's memory directly, and not a copy in the workspace.
pub(super) const IS_DIRECT: u64 = 4 << DETAIL;
/// Only in a fault's details, for a call that has a root: the count's field holds the root.
const SHOWS_ROOT: u64 = 2 << DETAIL;
/// Only in a post: tells it from the one before it in the same [slot](super::channel).
pub(super) const PHASE: u64 = 1 << 63;
const IS_NUMBER: u64 = 1 << 63;
/// The number is larger than [`MAX_COUNT`], so the word holds its hash.
const IS_HASHED: u64 = 1 << 48;
const LABEL_MASK: u64 = (IS_HASHED >> DETAIL) - 1;

/// The fault that a kernel raises when two members disagree. [`fault_detail`] makes its two details.
pub(super) const DISAGREEMENT: Description =
    Description { name: "ranks disagree", describe: describe_disagreement };

/// The `[name, label]` pairs that this process has hashed, latest last, so that an error can show them.
static NAMES: Mutex<Vec<(u64, [&'static str; 2])>> = Mutex::new(Vec::new());

/// Which operation is called. The reductions come last, because their codes repeat for each [`ReduceOp`].
#[derive(Clone, Copy, strum::FromRepr)]
pub(super) enum Kind {
    Barrier,
    KernelBarrier,
    /// The count is the hash of the call's name.
    Named,
    AllGather,
    AllToAll,
    AllToAllV,
    Broadcast,
    SendOrReceive,
    /// A `send_receive` whose two peers are the same.
    Swap,
    AllReduce,
    Reduce,
    ReduceScatter,
}

const FIRST_REDUCTION: usize = Kind::AllReduce as usize;
const REDUCTIONS: usize = Kind::ReduceScatter as usize + 1 - FIRST_REDUCTION;
const _: () = assert!(FIRST_REDUCTION + REDUCTIONS * ReduceOp::ALL.len() <= 1 << (RANK - KIND));

impl CallWord {
    pub const BARRIER: Self = Self((Kind::Barrier as u64) << KIND);
    pub const KERNEL_BARRIER: Self = Self((Kind::KernelBarrier as u64) << KIND);

    /// `count` is at most [`MAX_COUNT`].
    #[inline]
    pub fn new(kind: Kind, dtype: DType, count: usize) -> Self {
        Self((kind as u64) << KIND | (dtype as u64) << DTYPE | count as u64)
    }

    /// A call that has no [`Kind`] of its own.
    pub fn named(name: &'static str, dtype: DType) -> Self {
        Self::new(Kind::Named, dtype, register([name, ""], 0) as usize)
    }

    /// The number at `position` among those of the call `name`.
    pub fn number(name: &'static str, position: usize, label: &'static str, value: usize) -> Self {
        let value = if value <= MAX_COUNT { value as u64 } else { IS_HASHED | hash(value.to_le_bytes()) };
        Self(IS_NUMBER | (register([name, label], position) & LABEL_MASK) << DETAIL | value)
    }

    #[inline]
    pub fn with_flag(self, flag: u64, is_set: bool) -> Self {
        Self(self.0 | if is_set { flag } else { 0 })
    }

    #[inline]
    pub fn direct_if(self, is_direct: bool) -> Self {
        self.with_flag(IS_DIRECT, is_direct)
    }

    #[inline]
    pub fn with_op(self, op: ReduceOp) -> Self {
        Self(self.0 + (((op as usize * REDUCTIONS) as u64) << KIND))
    }

    #[inline]
    pub fn with_root(self, root: Rank) -> Self {
        Self(self.0 | (root.index() as u64) << RANK)
    }

    #[inline]
    pub fn with_algorithm(self, algorithm: Algorithm) -> Self {
        Self(self.0 | (algorithm as u64) << DETAIL)
    }

    pub fn is_kernel_barrier(self) -> bool {
        self.field(KIND, RANK) == Kind::KernelBarrier as usize
    }

    fn field(self, from: u32, to: u32) -> usize {
        (self.0 >> from) as usize & ((1 << (to - from)) - 1)
    }

    /// The call as Rust code, with the count in place of the buffers: `reduce::<f32>(1024, Sum, root 2)`.
    /// Returns `None` for a word that no call makes.
    fn text(self, root: Option<u64>) -> Option<String> {
        let (count, code, has) = (self.field(0, DETAIL), self.field(KIND, RANK), |flag| self.0 & flag != 0);
        if has(IS_NUMBER) {
            let [name, label] = look_up(self.0 >> DETAIL, LABEL_MASK);
            return Some(match has(IS_HASHED) {
                true => format!("{name}({label} = a large number with the hash {count:#x})"),
                false => format!("{name}({label} = {count})"),
            });
        }
        let op = code.saturating_sub(FIRST_REDUCTION) / REDUCTIONS;
        let (kind, op) = (Kind::from_repr(code - op * REDUCTIONS)?, ReduceOp::ALL.get(op)?);
        let side = if has(IS_RECEIVING) { "receiving" } else { "sending" };
        let in_place = if has(IS_IN_PLACE) { ", in place" } else { "" };
        let rooted = |op: &str| match root {
            Some(root) => format!("{count}{op}, root {root}"),
            None if has(SHOWS_ROOT) => format!("…{op}, root {count}"),
            None => format!("{count}{op}"),
        };
        let algorithm = Algorithm::ALL[self.field(DETAIL, DETAIL + 2)];
        let (name, arguments) = match kind {
            Kind::Barrier => return Some("group.barrier()".into()),
            Kind::KernelBarrier => return Some(format!("members.barrier() on a grid of {count}")),
            Kind::Named => (look_up(count as u64, MAX_COUNT as u64)[0], "…".into()),
            Kind::AllGather => ("all_gather", count.to_string()),
            Kind::AllToAll => ("all_to_all", format!("{count}{in_place}")),
            Kind::AllToAllV => ("all_to_all_v", format!("{side} {count}{in_place}")),
            Kind::Broadcast => ("broadcast", rooted("")),
            Kind::SendOrReceive => (if has(IS_RECEIVING) { "receive" } else { "send" }, count.to_string()),
            Kind::Swap => ("send_receive", format!("{side} {count}{in_place}")),
            Kind::AllReduce => ("all_reduce", format!("{count}, {op:?}, {algorithm:?}")),
            Kind::Reduce => ("reduce", rooted(&format!(", {op:?}"))),
            Kind::ReduceScatter => ("reduce_scatter", format!("{count}, {op:?}")),
        };
        Some(format!("{name}::<{}>({arguments})", DType::ALL.get(self.field(DTYPE, KIND))?))
    }
}

const UNKNOWN_CALL: &str = "an unknown call";

impl fmt::Display for CallWord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text(Some(self.0 >> RANK)).as_deref().unwrap_or(UNKNOWN_CALL))
    }
}

/// One detail of a [`DISAGREEMENT`]: `rank` has made `call`, and its peer `other`. The rank takes the root's bits, so if
/// the calls differ only in their roots, the root moves to the count's bits.
#[iris_fn]
pub(super) fn fault_detail(call: u64, other: u64, rank: Rank) -> u64 {
    let with_root = call & !(MAX_COUNT as u64) | SHOWS_ROOT | call >> RANK;
    let kept = if (call ^ other) & !RANK_MASK == 0 && call != other { with_root } else { call };
    kept & !RANK_MASK | (rank.index() as u64) << RANK
}

fn describe_disagreement(mut details: [u64; 2]) -> String {
    details.sort_by_key(|detail| detail & RANK_MASK);
    let [rank, other_rank] = details.map(|detail| (detail & RANK_MASK) >> RANK);
    let [call, other_call] = details.map(|detail| CallWord(detail).text(None).unwrap_or(UNKNOWN_CALL.into()));
    if call == other_call && (details[0] ^ details[1]) & (IS_DIRECT | IS_SMALL) != 0 {
        return format!(
            "ranks disagree: in {call}, ranks {rank} and {other_rank} have set different protocols on the group"
        );
    }
    format!(
        "ranks disagree: rank {rank} is in {call}, but rank {other_rank} is in {other_call}; the members of a group \
         must make the same calls in the same order"
    )
}

/// Remembers `names` for [`look_up`], and returns their hash. Its low three bits are `position`, so that the labels of
/// one call never collide.
fn register(names: [&'static str; 2], position: usize) -> u64 {
    let entry = (hash(names.iter().flat_map(|name| name.bytes())) & !7 | position as u64, names);
    let mut known = NAMES.lock();
    known.retain(|other| *other != entry);
    known.push(entry);
    entry.0
}

/// The latest names whose hash matches `bits` under `mask`. This process may never have seen a peer's names.
fn look_up(bits: u64, mask: u64) -> [&'static str; 2] {
    let found = NAMES.lock().iter().copied().rfind(|(hash, _)| (hash ^ bits) & mask == 0);
    found.map_or(["another operation", "a number"], |(_, names)| names)
}

/// A hash that fits the count's field, and is the same in every process and build.
fn hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bytes.into_iter().fold(0, mix) >> (64 - DETAIL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_are_in_the_order_of_their_enums() {
        assert!(DType::ALL.iter().enumerate().all(|(index, element)| *element as usize == index));
        assert!(ReduceOp::ALL.iter().enumerate().all(|(index, op)| *op as usize == index));
        assert!(Algorithm::ALL.iter().enumerate().all(|(index, algorithm)| *algorithm as usize == index));
    }

    #[test]
    fn the_largest_fields_stay_apart() {
        let call = CallWord::new(Kind::Reduce, DType::F64, MAX_COUNT).with_op(ReduceOp::Average);
        let text = call.with_root(Rank::new(16_383)).direct_if(true).to_string();
        assert_eq!(text, "reduce::<f64>(68719476735, Average, root 16383)");
    }
}

//! Facts about a launch's arguments. The host tests them once, so that a kernel's threads need not.

use super::{Kernel, Scalar, Value};
use crate::abi::Peer;

/// A position in [`Kernel::params`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Param(pub usize);

/// Something that holds in every launch of a kernel. Its parameters are `u64`s, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Fact {
    /// `rank` is on this host, and the address `result` is `address` translated to it. The host computes `result`, which
    /// comes after the parameters that the application passes.
    Translated { result: Param, address: Param, rank: Param },
    /// The link to this rank carries atomic updates.
    HasAtomics(Param),
    /// An address or an integer is a multiple of this power of two.
    MultipleOf(Param, u32),
    /// The first is no greater than the second.
    AtMost(Param, Param),
    /// The grid has at most `count / divisor` programs along `axis`.
    GridAtMost { axis: u8, count: Param, divisor: u64 },
    /// The two share no byte.
    Disjoint([ViewParams; 2]),
}

/// The parameters that describe a view or a matrix. An access at an offset from `base` stays inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ViewParams {
    /// The type of the elements.
    pub element: Scalar,
    /// The address of the first element.
    pub base: Param,
    /// The length of a view, or of a matrix's rows.
    pub cols: Param,
    /// For a matrix, the number of rows and the elements from one row to the next.
    pub rows: Option<[Param; 2]>,
}

impl Fact {
    /// Whether it holds in a launch of `grid` by a rank with these `peers`. `words` has one word for each parameter.
    /// A [`Translated`](Self::Translated) fact sets its result there, for the facts after it.
    #[inline]
    pub fn establish(&self, words: &mut [u64], grid: [u32; 3], peers: &[Peer]) -> bool {
        let word = |Param(index)| words[index];
        let peer = |rank| peers.get(word(rank) as usize).filter(|peer| peer.is_here());
        match *self {
            Self::Translated { result, address, rank } => {
                let translated = peer(rank).map(|peer| word(address).wrapping_add(peer.heap_offset()));
                translated.inspect(|&address| words[result.0] = address).is_some()
            }
            Self::HasAtomics(rank) => peer(rank).is_some_and(|peer| peer.has_atomics()),
            Self::MultipleOf(param, step) => word(param) & u64::from(step - 1) == 0,
            Self::AtMost(a, b) => word(a) <= word(b),
            Self::GridAtMost { axis, count, divisor } => {
                u64::from(grid[usize::from(axis)]).checked_mul(divisor).is_some_and(|it| it <= word(count))
            }
            Self::Disjoint(views) => {
                let [(a, a_bytes), (b, b_bytes)] = views.map(|view| (word(view.base), view.bytes(words)));
                a_bytes == 0 || b_bytes == 0 || b.wrapping_sub(a) >= a_bytes && a.wrapping_sub(b) >= b_bytes
            }
        }
    }

    /// Whether its numbers are in range, and its parameters exist in `kernel` and have the right types.
    pub(super) fn is_well_formed(&self, kernel: &Kernel) -> bool {
        let scalar = |Param(index)| kernel.params.get(index).map(|&param| kernel.type_of(param).scalar);
        let are = |wanted, params: &[Param]| params.iter().all(|&param| scalar(param) == Some(wanted));
        match *self {
            Self::Translated { result, address, rank } => {
                are(Scalar::Ptr, &[result, address]) && are(Scalar::U64, &[rank])
            }
            Self::HasAtomics(rank) => are(Scalar::U64, &[rank]),
            Self::MultipleOf(param, step) => {
                step.is_power_of_two() && scalar(param).is_some_and(|it| it == Scalar::Ptr || it.is_integer())
            }
            Self::AtMost(a, b) => are(Scalar::U64, &[a, b]),
            Self::GridAtMost { axis, count, divisor } => {
                axis < 3 && divisor > 0 && are(Scalar::U64, &[count])
            }
            Self::Disjoint(views) => views.iter().all(|view| {
                are(Scalar::Ptr, &[view.base])
                    && are(Scalar::U64, &[view.cols])
                    && view.rows.is_none_or(|rows| are(Scalar::U64, &rows))
            }),
        }
    }
}

impl ViewParams {
    /// The distance from its first byte to the end of its last.
    #[inline]
    fn bytes(self, words: &[u64]) -> u64 {
        let [rows, stride] = self.rows.map_or([1, 0], |params| params.map(|Param(index)| words[index]));
        match (rows, words[self.cols.0]) {
            (0, _) | (_, 0) => 0,
            (rows, cols) => (rows - 1)
                .saturating_mul(stride)
                .saturating_add(cols)
                .saturating_mul(self.element.bytes().into()),
        }
    }
}

impl Kernel {
    /// The parameter that `value` is, if it is one.
    pub fn param_of(&self, value: Value) -> Option<Param> {
        self.params.iter().position(|&param| param == value).map(Param)
    }
}

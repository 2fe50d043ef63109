//! How a tile was computed, which decides the lanes that a variable keeps at a ragged edge.
//!
//! An assignment *updates* a variable if the new tile was computed from the tile that the variable holds, in the same
//! iteration of any loop that assigns to it. The variable then keeps its old lanes where the new tile is dead, except
//! for lanes that a `mask` killed on the way. A load, the factors of `dot` and `is_live` break the chain of
//! computation.
//!
//! A variable that started as a splat keeps lanes that no data has reached. These lanes are *padding*: they are live,
//! but reductions skip them, and they count as dead in the update of another variable. Padding usually lies past the
//! last row or column of data. A *gap* is padding in a row or column that the masks of a `dot`'s factors left out.
//!
//! This file and `update.rs` apply these rules to real lanes. `stage/origin.rs` and `stage/update.rs` record the same
//! rules as IR. The two share no code, so that the conformance tests can check one against the other.

use std::cell::RefCell;
use std::iter;

/// The most tiles that may be in assigned variables at once.
pub(super) const MAX_VARIABLES: usize = Variables::BITS as usize;

/// A set of variables. Each tile in an assigned variable has a *slot*, which is the number of its bit.
pub(super) type Variables = u128;

/// The state of one lane, apart from its value.
#[derive(Clone, Copy)]
pub struct Marks {
    /// The variables that a `mask` has cut off from the lane, as [`lane_bits`] gives them.
    pub(super) blocked: u32,
    pub(crate) is_gap: bool,
}

/// Folds a set of variables to the size that a lane keeps. With more than 32 variables several share a bit, so a mask
/// on one also counts for the others.
pub(super) fn lane_bits(variables: Variables) -> u32 {
    (variables | variables >> 32 | variables >> 64 | variables >> 96) as u32
}

/// For the rows and for the columns of a reshaped tile, the axis of its source that they follow, if any.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Axes([Option<usize>; 2]);

impl Axes {
    pub const ROWS: Self = Self([Some(0), None]);
    pub const ROWS_TO_COLUMNS: Self = Self([None, Some(0)]);
    pub const COLUMNS_TO_ROWS: Self = Self([Some(1), None]);
    pub const TRANSPOSED: Self = Self([Some(1), Some(0)]);

    pub fn transposes(self) -> bool {
        self.0[0] != Some(0)
    }

    /// Reorders a pair that is indexed by the source's axes. An axis that follows none takes its value from
    /// `otherwise`.
    pub fn apply<T: Copy>(self, source: [T; 2], otherwise: [T; 2]) -> [T; 2] {
        [0, 1].map(|axis| self.0[axis].map_or(otherwise[axis], |followed| source[followed]))
    }
}

thread_local! {
    pub(super) static CLOCK: RefCell<Clock> =
        const { RefCell::new(Clock { now: 0, assigned_at: [0; MAX_VARIABLES], in_use: 0 }) };
}

/// A logical clock, which tells whether a variable has been assigned to since a tile was computed from it.
pub(super) struct Clock {
    now: u64,
    /// The time of the latest assignment to each slot.
    pub assigned_at: [u64; MAX_VARIABLES],
    pub in_use: Variables,
}

impl Clock {
    pub fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }
}

fn slots(variables: Variables) -> impl Iterator<Item = usize> {
    let rest = iter::successors(Some(variables), |rest| Some(rest & rest.wrapping_sub(1)));
    rest.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

pub(crate) fn min_each(a: [usize; 2], b: [usize; 2]) -> [usize; 2] {
    [a[0].min(b[0]), a[1].min(b[1])]
}

pub(crate) fn max_each(a: [usize; 2], b: [usize; 2]) -> [usize; 2] {
    [a[0].max(b[0]), a[1].max(b[1])]
}

/// Cuts `edges` back to where data has `reached`.
pub(super) fn without_padding(edges: [usize; 2], reached: [usize; 2]) -> [usize; 2] {
    [0, 1].map(|axis| if reached[axis] == 0 { edges[axis] } else { reached[axis].min(edges[axis]) })
}

/// The history of a whole tile. Each pair of numbers counts rows, then columns.
#[derive(Clone, Copy)]
pub struct History {
    /// Every lane past these is dead, because a view ended there.
    pub(crate) edges: [usize; 2],
    /// How far data from memory has reached. Live lanes past that are padding. Zero means that no data lies along the
    /// axis, as in a splat or after an empty load, and then no lane is padding.
    pub(crate) reached: [usize; 2],
    /// Whether lanes may differ though no data has reached them, as in an `iota`. Such lanes never become padding.
    pub(crate) is_patterned: bool,
    /// Whether any lane may be a gap.
    pub(super) has_gaps: bool,
    /// Whether the tile comes straight from `dot`.
    pub(crate) is_product: bool,
    /// The variables that the tile was computed from: first those whose axes it keeps, then those that it transposes.
    pub(super) variables: [Variables; 2],
    /// For each of these variables, what `reached` would be without that variable's own data.
    reached_by_others: [[[u32; 2]; MAX_VARIABLES]; 2],
    /// The variables that reach the tile only through a `mask`.
    pub(super) masked: Variables,
    /// When the tile was computed.
    pub(super) time: u64,
}

/// A variable that a tile was computed from: an index into [`History::variables`], and the variable's slot.
type Origin = (usize, usize);

/// A tile's history, and the marks of its lanes.
#[derive(Clone, Copy)]
pub struct Trace<'a>(pub(crate) &'a History, pub(crate) &'a [Marks]);

/// As [`Trace`], for a tile that is being computed.
pub struct TraceMut<'a>(pub(crate) &'a mut History, pub(crate) &'a mut [Marks]);

impl History {
    /// The history of a tile that is computed only from scalars.
    pub(crate) const fn whole(size: [usize; 2]) -> Self {
        Self {
            edges: size,
            reached: [0; 2],
            is_patterned: false,
            has_gaps: false,
            is_product: false,
            variables: [0; 2],
            reached_by_others: [[[0; 2]; MAX_VARIABLES]; 2],
            masked: 0,
            time: 0,
        }
    }

    /// The history of a tile that was just read from memory.
    pub(crate) fn loaded(edges: [usize; 2]) -> Self {
        Self { reached: edges, ..Self::whole(edges) }
    }

    /// The rows and the columns that count in a reduction.
    pub(crate) fn counted(&self) -> [usize; 2] {
        without_padding(self.edges, self.reached)
    }

    pub(super) fn origins(&self) -> impl Iterator<Item = Origin> + use<> {
        let variables = self.variables;
        (0..2).flat_map(move |way| slots(variables[way]).map(move |slot| (way, slot)))
    }

    /// How far the tile's data reaches, leaving out the data of one variable.
    pub(super) fn reached_without(&self, (way, slot): Origin) -> [usize; 2] {
        match self.variables[way] >> slot & 1 {
            0 => self.reached,
            _ => self.reached_by_others[way][slot].map(|count| count as usize),
        }
    }

    pub(super) fn set_reached_without(&mut self, (way, slot): Origin, reached: [usize; 2]) {
        self.reached_by_others[way][slot] = reached.map(|count| count as u32);
    }

    /// Notes that the tile has gained data, which reaches as far as `reached`.
    pub(crate) fn add_data(&mut self, reached: [usize; 2]) {
        self.reached = max_each(self.reached, reached);
        for origin in self.origins() {
            self.set_reached_without(origin, max_each(self.reached_without(origin), reached));
        }
    }

    /// This history without the variables that have been assigned to since the tile was computed.
    pub(super) fn current(&self) -> Self {
        let variables = CLOCK.with_borrow(|clock| {
            let unchanged = |slot| Variables::from(clock.assigned_at[slot] <= self.time) << slot;
            self.variables.map(|variables| slots(variables & clock.in_use).map(unchanged).sum())
        });
        Self { variables, masked: self.masked & variables[0], ..*self }
    }

    /// The history of a tile that is made by moving or combining this tile's lanes. A mask does not move with the
    /// lanes, so a variable that reached this tile only through a mask is dropped.
    pub(crate) fn moved(&self, edges: [usize; 2], axes: Axes) -> Self {
        let mut from = self.current();
        from.variables[0] &= !from.masked;
        let (reached, time) = (axes.apply(from.reached, [0; 2]), CLOCK.with_borrow_mut(Clock::tick));
        let Self { is_patterned, has_gaps, .. } = from;
        let mut to = Self { reached, is_patterned, has_gaps, time, ..Self::whole(edges) };
        for (way, slot) in from.origins() {
            let new_way = way ^ usize::from(axes.transposes());
            to.variables[new_way] |= 1 << slot;
            to.set_reached_without((new_way, slot), axes.apply(from.reached_without((way, slot)), [0; 2]));
        }
        to
    }
}

impl TraceMut<'_> {
    /// Makes this the trace of a tile that is computed lane by lane from `operands`.
    pub(super) fn join(self, operands: Vec<Trace<'_>>) {
        let Self(history, marks) = self;
        let operands: Vec<_> =
            operands.iter().map(|Trace(operand, marks)| (operand.current(), marks)).collect();
        let mut unmasked = 0;
        for (operand, _) in &operands {
            history.edges = min_each(history.edges, operand.edges);
            history.reached = max_each(history.reached, operand.reached);
            history.is_patterned |= operand.is_patterned;
            history.has_gaps |= operand.has_gaps;
            history.variables = [0, 1].map(|way| history.variables[way] | operand.variables[way]);
            unmasked |= operand.variables[0] & !operand.masked;
        }
        for origin in history.origins() {
            let each = operands.iter().map(|(operand, _)| operand.reached_without(origin));
            history.set_reached_without(origin, each.fold([0; 2], max_each));
        }
        history.masked = history.variables[0] & !unmasked;
        if history.masked != 0 || history.has_gaps {
            marks.fill(Marks { blocked: lane_bits(history.masked), is_gap: false });
            for (operand, theirs) in &operands {
                for (lane, theirs) in marks.iter_mut().zip(**theirs) {
                    lane.blocked &= theirs.blocked | !lane_bits(operand.masked);
                    lane.is_gap |= theirs.is_gap;
                }
            }
        }
        history.time = CLOCK.with_borrow_mut(Clock::tick);
    }

    /// Cuts every variable off from the lanes for which `is_killed` is true.
    pub(crate) fn mask(self, is_killed: impl Fn(usize) -> bool) {
        let Self(history, marks) = self;
        (history.variables[1], history.masked) = (0, history.variables[0]);
        (0..marks.len()).filter(|&lane| is_killed(lane)).for_each(|lane| marks[lane].blocked = u32::MAX);
    }
}

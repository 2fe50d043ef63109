//! What a tile remembers of how it was computed, so that a variable can keep its lanes at a ragged edge.
//!
//! An assignment *updates* a variable if the new tile was computed from the one that the variable holds, in the same
//! round of any loop that assigns to it. The variable then keeps its lanes where the new tile is dead, except those
//! that a `mask` took from it on the way. Loads, the factors of `dot` and `is_live` end that chain.
//!
//! A variable that started as a splat keeps lanes that no data ever reached. They are *padding*: live, but skipped by
//! reductions, and as good as dead in the update of another variable.
//!
//! This file follows those rules in plain Rust, and `stage/origin.rs` and `stage/update.rs` record them as IR.

use std::cell::RefCell;
use std::iter;

/// The most tiles that may be in assigned variables at once, in plain Rust.
const MAX_VARIABLES: usize = Variables::BITS as usize;

/// A bit for each tile in a variable, by its place in [`Clock::assigned_at`].
type Variables = u128;

/// As [`Variables`], for one lane. Past 32 variables several share a bit, so a mask on one also counts for the others.
type Blocked = u32;

/// What one lane remembers.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Marks {
    /// The variables that a `mask` has cut off from it.
    blocked: Blocked,
    /// Whether it is padding because the masks of a `dot`'s factors left out its row or its column.
    pub(crate) is_gap: bool,
}

impl Marks {
    pub(crate) const NONE: Self = Self { blocked: 0, is_gap: false };
}

/// For the rows and for the columns of a reshaped tile, the axis of its source that they follow, if any.
#[derive(Clone, Copy)]
pub(crate) struct Axes([Option<usize>; 2]);

impl Axes {
    pub const ROWS: Self = Self([Some(0), None]);
    pub const ROWS_TO_COLUMNS: Self = Self([None, Some(0)]);
    pub const COLUMNS_TO_ROWS: Self = Self([Some(1), None]);
    pub const EXCHANGED: Self = Self([Some(1), Some(0)]);

    pub fn transposes(self) -> bool {
        self.0[0] != Some(0)
    }

    pub fn apply<T: Copy>(self, source: [T; 2], otherwise: T) -> [T; 2] {
        self.0.map(|axis| axis.map_or(otherwise, |axis| source[axis]))
    }
}

thread_local! {
    static CLOCK: RefCell<Clock> = const { RefCell::new(Clock { now: 0, assigned_at: [0; MAX_VARIABLES], in_use: 0 }) };
}

struct Clock {
    now: u64,
    assigned_at: [u64; MAX_VARIABLES],
    in_use: Variables,
}

impl Clock {
    fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    /// Those of `variables` that still hold what they held at `time`.
    fn unchanged(&self, variables: Variables, time: u64) -> Variables {
        places(variables & self.in_use)
            .filter(|&place| self.assigned_at[place] <= time)
            .map(|place| 1 << place)
            .sum()
    }
}

fn places(variables: Variables) -> impl Iterator<Item = usize> {
    let rest = iter::successors(Some(variables), |rest| Some(rest & rest.wrapping_sub(1)));
    rest.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

fn farther(a: [usize; 2], b: [usize; 2]) -> [usize; 2] {
    [a[0].max(b[0]), a[1].max(b[1])]
}

/// `edges`, cut back to where data has `reached`.
fn counted(edges: [usize; 2], reached: [usize; 2]) -> [usize; 2] {
    [0, 1].map(|axis| if reached[axis] == 0 { edges[axis] } else { reached[axis].min(edges[axis]) })
}

fn fold(variables: Variables) -> Blocked {
    (variables | variables >> 32 | variables >> 64 | variables >> 96) as Blocked
}

#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct History {
    /// The rows and the columns past which every lane is dead, because a view ended there.
    pub(crate) edges: [usize; 2],
    /// The rows and the columns that data from memory has reached. Live lanes past these are padding. Zero means that
    /// no data lies along that axis, as in a splat or after an empty load, and then no lane is padding.
    pub(crate) reached: [usize; 2],
    /// Whether its lanes may differ though no data has reached them, as in an `iota`. Such lanes never become padding.
    pub(crate) is_patterned: bool,
    /// Whether a lane may be a [gap](Marks::is_gap).
    has_gaps: bool,
    /// Whether `dot` has just given it.
    pub(crate) is_product: bool,
    /// The variables that the tile was computed from: as they are, and with their axes exchanged.
    variables: [Variables; 2],
    /// For each of them, what `reached` would be without its own data.
    reached_by_others: [[[u32; 2]; MAX_VARIABLES]; 2],
    /// Those that reach it only through a `mask`.
    masked: Variables,
    /// When `variables` was true.
    time: u64,
}

/// A tile's history, and that of each lane.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Trace<'a>(pub(crate) &'a History, pub(crate) &'a [Marks]);

/// As [`Trace`], for a tile that is being made.
#[doc(hidden)]
pub struct TraceMut<'a>(pub(crate) &'a mut History, pub(crate) &'a mut [Marks]);

impl History {
    /// That of a tile that comes from nothing but scalars.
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

    /// That of a tile that was just read from memory.
    pub(crate) fn loaded(edges: [usize; 2]) -> Self {
        Self { reached: edges, ..Self::whole(edges) }
    }

    /// The rows and the columns that count in a reduction.
    pub(crate) fn counted(&self) -> [usize; 2] {
        counted(self.edges, self.reached)
    }

    /// Each variable that it was computed from: whether with its axes exchanged, as an index, and its place.
    fn sources(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let variables = self.variables;
        (0..2).flat_map(move |way| places(variables[way]).map(move |place| (way, place)))
    }

    /// How far its data reaches, leaving out that of one variable.
    fn reached_without(&self, (way, place): (usize, usize)) -> [usize; 2] {
        match self.variables[way] >> place & 1 {
            0 => self.reached,
            _ => self.reached_by_others[way][place].map(|count| count as usize),
        }
    }

    fn set_reached_without(&mut self, (way, place): (usize, usize), reached: [usize; 2]) {
        self.reached_by_others[way][place] = reached.map(|count| count as u32);
    }

    /// Notes new data, which reaches so far.
    pub(crate) fn add_data(&mut self, reached: [usize; 2]) {
        self.reached = farther(self.reached, reached);
        self.sources().for_each(|source| {
            self.set_reached_without(source, farther(self.reached_without(source), reached))
        });
    }

    /// As it stands now: without the variables that have changed since.
    fn current(&self, clock: &Clock) -> Self {
        let variables = self.variables.map(|variables| clock.unchanged(variables, self.time));
        Self { variables, masked: self.masked & variables[0], ..*self }
    }

    /// That of a tile whose lanes have been moved or combined. A mask's lanes do not move with them, so a variable
    /// that reached this tile only through a mask is dropped.
    pub(crate) fn moved(&self, edges: [usize; 2], axes: Axes) -> Self {
        CLOCK.with_borrow_mut(|clock| {
            let mut from = self.current(clock);
            from.variables[0] &= !from.masked;
            let (reached, time) = (axes.apply(from.reached, 0), clock.tick());
            let mut to = Self {
                reached,
                is_patterned: from.is_patterned,
                has_gaps: from.has_gaps,
                time,
                ..Self::whole(edges)
            };
            for (way, place) in from.sources() {
                let new_way = way ^ usize::from(axes.transposes());
                to.variables[new_way] |= 1 << place;
                to.set_reached_without((new_way, place), axes.apply(from.reached_without((way, place)), 0));
            }
            to
        })
    }
}

impl TraceMut<'_> {
    /// Makes it that of a tile which is computed lane by lane from these operands. A scalar has no trace.
    pub(crate) fn join(&mut self, operands: &[Option<Trace<'_>>]) {
        let Self(history, marks) = self;
        CLOCK.with_borrow_mut(|clock| {
            let operands: Vec<_> = operands
                .iter()
                .flatten()
                .map(|Trace(operand, marks)| (operand.current(clock), *marks))
                .collect();
            let mut unmasked = 0;
            for (operand, _) in &operands {
                history.edges = [0, 1].map(|axis| history.edges[axis].min(operand.edges[axis]));
                history.reached = farther(history.reached, operand.reached);
                history.is_patterned |= operand.is_patterned;
                history.variables = [0, 1].map(|way| history.variables[way] | operand.variables[way]);
                unmasked |= operand.variables[0] & !operand.masked;
            }
            for source in history.sources() {
                let each = operands.iter().map(|(operand, _)| operand.reached_without(source));
                history.set_reached_without(source, each.fold([0; 2], farther));
            }
            history.masked = history.variables[0] & !unmasked;
            history.has_gaps = operands.iter().any(|(operand, _)| operand.has_gaps);
            if history.masked != 0 || history.has_gaps {
                marks.fill(Marks { blocked: fold(history.masked), is_gap: false });
                for (operand, theirs) in &operands {
                    for (lane, theirs) in marks.iter_mut().zip(*theirs) {
                        lane.blocked &= theirs.blocked | !fold(operand.masked);
                        lane.is_gap |= theirs.is_gap;
                    }
                }
            }
            history.time = clock.tick();
        });
    }

    /// Cuts every variable off from the lanes that are not spared.
    pub(crate) fn mask(&mut self, is_spared: &dyn Fn(usize) -> bool) {
        let Self(history, marks) = self;
        history.variables[1] = 0;
        history.masked = history.variables[0];
        marks
            .iter_mut()
            .enumerate()
            .filter(|(lane, _)| !is_spared(*lane))
            .for_each(|(_, lane)| lane.blocked = Blocked::MAX);
    }
}

/// Takes the first free place for a tile in a variable.
pub(crate) fn take_place() -> usize {
    CLOCK.with_borrow_mut(|clock| {
        let free = clock.in_use.trailing_ones() as usize;
        assert!(free < MAX_VARIABLES, "more than {MAX_VARIABLES} tiles are in mutable variables at once");
        clock.in_use |= 1 << free;
        free
    })
}

pub(crate) fn free_place(place: usize) {
    CLOCK.with_borrow_mut(|clock| clock.in_use &= !(1 << place));
}

impl TraceMut<'_> {
    /// Makes it that of the tile in the variable at `place`, which held `old` and has `width` columns.
    ///
    /// In an update, `choose` is called for each lane. It is told whether the update counts there, and whether the old
    /// lane may be kept, which a `mask` can forbid. It says whether it took the update.
    pub(crate) fn assign(
        self,
        place: usize,
        old: Option<Trace<'_>>,
        width: usize,
        choose: &mut dyn FnMut(usize, bool, bool) -> bool,
    ) {
        let (Self(new, marks), own) = (self, 1 << place);
        if old.is_some_and(|Trace(old, _)| old.time == new.time) {
            return;
        }
        *new = CLOCK.with_borrow(|clock| new.current(clock));
        if let Some(Trace(old, old_marks)) = old.filter(|_| new.variables[0] & own != 0) {
            let ([rows, cols], cut_off) =
                (counted(new.edges, new.reached_without((0, place))), fold(new.masked & own));
            for (lane, marks) in marks.iter_mut().enumerate() {
                let (row, col, is_others_gap) =
                    (lane / width, lane % width, marks.is_gap && !old_marks[lane].is_gap);
                let is_inside = row < rows && col < cols;
                let is_taken = choose(lane, is_inside && !is_others_gap, marks.blocked & cut_off == 0);
                let held_data = row < old.reached[0] && col < old.reached[1];
                marks.is_gap =
                    marks.is_gap && !is_others_gap || new.is_product && is_inside && !is_taken && !held_data;
                new.has_gaps |= marks.is_gap;
            }
            for (axis, size) in [marks.len() / width, width].into_iter().enumerate() {
                let grown = new.reached[axis].min([rows, cols][axis]);
                let has_no_padding = old.is_patterned && old.reached[axis] == 0 && grown != 0;
                new.reached[axis] = if has_no_padding { size } else { old.reached[axis].max(grown) };
            }
            new.edges = farther(old.edges, [rows, cols]);
            // A variable that started as a copy of another holds the other's values where no update reaches. So
            // those lanes still count when it is assigned back.
            let old = CLOCK.with_borrow(|clock| old.current(clock));
            for source in old.sources() {
                let (before, now) = (old.reached_without(source), new.reached_without(source));
                new.set_reached_without(
                    source,
                    [0, 1].map(|axis| if before[axis] == 0 { 0 } else { now[axis] }),
                );
            }
        }
        new.variables = [new.variables[0] | own, new.variables[1] & !own];
        new.set_reached_without((0, place), [0; 2]);
        (new.masked, new.is_product) = (new.masked & !own, false);
        marks.iter_mut().for_each(|lane| lane.blocked &= fold(new.masked));
        CLOCK.with_borrow_mut(|clock| {
            new.time = clock.tick();
            clock.assigned_at[place] = new.time;
        });
    }
}

//! What a tile remembers of how it was computed, so that a variable can keep its lanes at a ragged edge.
//!
//! An assignment *updates* a variable if the new tile was computed from the one that the variable holds, in the same
//! round of any loop that assigns to it. The variable then keeps its lanes where the new tile is dead, except those
//! that a `mask` took from it on the way. Loads, the factors of `dot` and `is_live` end that chain.
//!
//! This file follows those rules in plain Rust, and `stage/origin.rs` records them as IR.

use std::cell::RefCell;

use crate::stage::Data;

/// The most tiles that may be in assigned variables at once, in plain Rust.
const MAX_VARIABLES: usize = Variables::BITS as usize;

/// A bit for each tile in a variable, by its place in [`Clock::assigned_at`].
type Variables = u128;

/// For one lane, the variables that a `mask` has cut off. Past 32 variables, several share a bit.
type Blocked = u32;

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
        let (mut left, mut kept) = (variables & self.in_use, 0);
        while left != 0 {
            let place = left.trailing_zeros();
            kept |= Variables::from(self.assigned_at[place as usize] <= time) << place;
            left &= left - 1;
        }
        kept
    }
}

fn fold(variables: Variables) -> Blocked {
    (variables | variables >> 32 | variables >> 64 | variables >> 96) as Blocked
}

#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct History {
    /// The rows and the columns past which every lane is dead, because a view ended there.
    pub(super) edges: [usize; 2],
    /// The rows and the columns that data from memory has reached, or zero along an axis that it says nothing of, as
    /// for a splat. Live lanes past these are *padding*: a variable has kept them, but no update ever reached them.
    pub(crate) reached: [usize; 2],
    /// The variables that the tile was computed from: as they are, and with their axes exchanged.
    variables: [Variables; 2],
    /// Those that reach it only through a `mask`.
    masked: Variables,
    /// When `variables` was true.
    time: u64,
}

/// A tile's history, and what is [`Blocked`] in each lane.
#[doc(hidden)]
pub struct Trace<'a>(pub(super) &'a History, pub(super) &'a [Blocked]);

/// As [`Trace`], for a tile that is being made.
#[doc(hidden)]
pub struct TraceMut<'a>(pub(super) &'a mut History, pub(super) &'a mut [Blocked]);

impl History {
    /// That of a tile that comes from nothing but scalars.
    pub(super) const fn whole(size: [usize; 2]) -> Self {
        Self { edges: size, reached: [0; 2], variables: [0; 2], masked: 0, time: 0 }
    }

    /// That of a tile that was just read from memory.
    pub(super) fn loaded(edges: [usize; 2]) -> Self {
        Self { reached: edges, ..Self::whole(edges) }
    }

    /// The rows and the columns that count in a reduction: all but the padding.
    pub(super) fn counted(&self) -> [usize; 2] {
        [0, 1].map(|axis| match self.reached[axis] {
            0 => self.edges[axis],
            reached => reached.min(self.edges[axis]),
        })
    }

    /// As it stands now: without the variables that have changed since.
    fn current(&self, clock: &Clock) -> Self {
        let variables = self.variables.map(|variables| clock.unchanged(variables, self.time));
        Self { variables, masked: self.masked & variables[0], ..*self }
    }

    /// That of a tile whose lanes have been moved or combined, with or without an exchange of the axes.
    pub(super) fn moved(&self, edges: [usize; 2], reached: [usize; 2], transposes: bool) -> Self {
        CLOCK.with_borrow_mut(|clock| {
            let Self { variables: [straight, transposed], masked, .. } = self.current(clock);
            let mut variables = [straight & !masked, transposed];
            variables.rotate_left(transposes.into());
            Self { edges, reached, variables, masked: 0, time: clock.tick() }
        })
    }
}

impl TraceMut<'_> {
    /// Makes it that of a tile which is computed lane by lane from these operands. A scalar has no trace.
    pub(super) fn join(&mut self, operands: &[Option<Trace<'_>>]) {
        let Self(history, blocked) = self;
        CLOCK.with_borrow_mut(|clock| {
            let (mut unmasked, operands) = (0, operands.iter().flatten());
            for Trace(operand, _) in operands.clone() {
                let operand = operand.current(clock);
                for axis in 0..2 {
                    history.edges[axis] = history.edges[axis].min(operand.edges[axis]);
                    history.reached[axis] = history.reached[axis].max(operand.reached[axis]);
                    history.variables[axis] |= operand.variables[axis];
                }
                unmasked |= operand.variables[0] & !operand.masked;
            }
            history.masked = history.variables[0] & !unmasked;
            if history.masked != 0 {
                blocked.fill(fold(history.masked));
                for Trace(operand, theirs) in operands {
                    let absent = !fold(operand.current(clock).masked);
                    blocked.iter_mut().zip(*theirs).for_each(|(lane, theirs)| *lane &= theirs | absent);
                }
            }
            history.time = clock.tick();
        });
    }

    /// Cuts every variable off from the lanes that `is_kept` refuses.
    pub(super) fn mask(&mut self, is_kept: &dyn Fn(usize) -> bool) {
        let Self(history, blocked) = self;
        history.variables[1] = 0;
        history.masked = history.variables[0];
        blocked
            .iter_mut()
            .enumerate()
            .filter(|(lane, _)| !is_kept(*lane))
            .for_each(|(_, lane)| *lane = Blocked::MAX);
    }
}

/// Stands beside each variable that a kernel assigns to, when the kernel runs as plain Rust.
#[doc(hidden)]
pub struct Assigned<T> {
    /// A copy, since the variable itself cannot be read before its first assignment.
    held: Option<T>,
    places: Places,
}

/// The place in the [`Clock`] of each of a variable's tiles.
struct Places(Vec<usize>);

impl Drop for Places {
    fn drop(&mut self) {
        self.0.iter().for_each(|place| CLOCK.with_borrow_mut(|clock| clock.in_use &= !(1 << place)));
    }
}

impl<T> Default for Assigned<T> {
    fn default() -> Self {
        Self { held: None, places: Places(Vec::new()) }
    }
}

impl<T> Assigned<T> {
    /// Follows each assignment to the variable.
    pub fn to(&mut self, variable: &mut T)
    where
        T: Data,
    {
        variable.assigned(self.held.as_ref(), &mut Assignment { places: &mut self.places.0, tiles: 0 });
        self.held = Some(*variable);
    }

    /// Starts a round of a loop that assigns to the variable. Nothing computed before counts as its update.
    pub fn start_round(&mut self, variable: &mut T)
    where
        T: Data,
    {
        self.held = None;
        self.to(variable);
    }
}

/// One assignment to a variable, which visits its tiles in order.
#[doc(hidden)]
pub struct Assignment<'a> {
    places: &'a mut Vec<usize>,
    tiles: usize,
}

impl Assignment<'_> {
    /// Visits the next tile, which takes the place of `old`. In an update it calls `may_keep` for each lane that no
    /// `mask` has cut off.
    pub(super) fn tile(&mut self, old: Option<&History>, new: TraceMut<'_>, may_keep: &mut dyn FnMut(usize)) {
        let TraceMut(new, blocked) = new;
        self.tiles += 1;
        if old.is_some_and(|old| old.time == new.time) {
            return;
        }
        CLOCK.with_borrow_mut(|clock| {
            *new = new.current(clock);
            if self.places.len() < self.tiles {
                let free = clock.in_use.trailing_ones() as usize;
                assert!(
                    free < MAX_VARIABLES,
                    "more than {MAX_VARIABLES} tiles are in mutable variables at once"
                );
                clock.in_use |= 1 << free;
                self.places.push(free);
            }
            let place = self.places[self.tiles - 1];
            let own: Variables = 1 << place;
            if let Some(old) = old.filter(|_| new.variables[0] & own != 0) {
                let cut_off = fold(new.masked & own);
                (0..blocked.len()).filter(|&lane| blocked[lane] & cut_off == 0).for_each(may_keep);
                for axis in 0..2 {
                    new.reached[axis] = old.reached[axis].max(new.reached[axis].min(new.edges[axis]));
                    new.edges[axis] = old.edges[axis].max(new.edges[axis]);
                }
            }
            new.variables = [new.variables[0] | own, new.variables[1] & !own];
            new.masked &= !own;
            let still_masked = fold(new.masked);
            blocked.iter_mut().for_each(|lane| *lane &= still_masked);
            new.time = clock.tick();
            clock.assigned_at[place] = new.time;
        });
    }
}

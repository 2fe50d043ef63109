//! Which variables a staged tile was computed from, so that an assignment can tell an update from a replacement.
//!
//! [`history`](crate::lang::history) states the rules, and follows them on the reference device. Here each value that
//! a variable takes has a *version*. It is an IR value, since it can depend on the path through the kernel; mostly
//! it is a constant, and leaves no trace in the code.

use iris_compiler::ir::{Comparison, Value};

use super::{Extent, Lanes, Recorder};

/// A tile that a mutable variable holds: the whole variable, or one of its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Variable {
    pub activation: u32,
    pub register: u32,
    /// Counts the tiles in a tuple.
    pub tile: u32,
}

/// One variable that a tile was computed from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Origin {
    pub variable: Variable,
    /// Whether the variable's rows have become the tile's columns.
    pub is_transposed: bool,
    /// Which of the variable's values it was. Later ones are greater, and zero is none.
    pub version: Value,
    /// The lanes in which the variable reaches the tile past every `mask`.
    pub lanes: Value,
    /// Whether the tile is certain to be dead wherever that value is.
    pub is_narrower: bool,
}

impl Origin {
    pub fn key(&self) -> (Variable, bool) {
        (self.variable, self.is_transposed)
    }
}

/// A list of origins that the recorder keeps, in the order of their keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Origins(Option<usize>);

impl Origins {
    pub const NONE: Self = Self(None);
}

impl Recorder {
    pub(super) fn origins(&self, list: Origins) -> Vec<Origin> {
        list.0.map(|index| self.origin_lists[index].clone()).unwrap_or_default()
    }

    pub(super) fn list_origins(&mut self, mut origins: Vec<Origin>) -> Origins {
        if origins.is_empty() {
            return Origins::NONE;
        }
        origins.sort_by_key(Origin::key);
        self.origin_lists.push(origins);
        Origins(Some(self.origin_lists.len() - 1))
    }

    fn map_origins(
        &mut self,
        list: Origins,
        mut change: impl FnMut(&mut Self, Origin) -> Option<Origin>,
    ) -> Origins {
        let changed = self.origins(list).into_iter().filter_map(|origin| change(self, origin)).collect();
        self.list_origins(changed)
    }

    /// The origin of the value that `variable` takes now.
    pub(super) fn new_version(&mut self, variable: Variable) -> Origin {
        self.versions += 1;
        let (version, lanes) = (self.builder.constant(self.versions), self.builder.constant(true));
        Origin { variable, is_transposed: false, version, lanes, is_narrower: true }
    }

    /// An origin that says that a tile was not computed from a variable.
    pub(super) fn no_version(&mut self, (variable, is_transposed): (Variable, bool)) -> Origin {
        let (version, lanes) = (self.builder.constant(0_u64), self.builder.constant(true));
        Origin { variable, is_transposed, version, lanes, is_narrower: true }
    }

    /// The origins of a tile that is live where both of its operands are.
    pub(crate) fn join_origins(&mut self, left: Origins, right: Origins) -> Origins {
        if left == right || left == Origins::NONE || right == Origins::NONE {
            return Origins(left.0.or(right.0));
        }
        let mut all = self.origins(left);
        for origin in self.origins(right) {
            match all.iter().position(|known| known.key() == origin.key()) {
                Some(position) => all[position] = self.later(all[position], origin),
                None => all.push(origin),
            }
        }
        self.list_origins(all)
    }

    /// Of two values of one variable, only the later can be the one that it holds.
    fn later(&mut self, a: Origin, b: Origin) -> Origin {
        let [(of_a, a_counts), (of_b, b_counts)] = [(a, b), (b, a)].map(|(this, other)| {
            let counts = self.compare(Comparison::Ge, this.version, other.version);
            (self.and(counts, this.lanes), self.is(counts, 1))
        });
        Origin {
            version: self.greater(a.version, b.version),
            lanes: self.or(of_a, of_b),
            is_narrower: a.is_narrower && (a_counts || b.is_narrower) || b.is_narrower && b_counts,
            ..a
        }
    }

    /// The origins of a tile that may be live where its operand is not.
    pub(crate) fn widened(&mut self, list: Origins) -> Origins {
        self.map_origins(list, |_, origin| Some(Origin { is_narrower: false, ..origin }))
    }

    /// The origins of a tile after `mask` has left only the lanes in `keep`.
    pub(crate) fn masked(&mut self, list: Origins, keep: Extent) -> Origins {
        self.map_origins(list, |recorder, origin| {
            let keep = (!origin.is_transposed).then(|| recorder.liveness(keep))?;
            Some(Origin { lanes: recorder.and(origin.lanes, keep), ..origin })
        })
    }

    /// The origins of a tile whose lanes have been moved or combined, with or without an exchange of the axes.
    pub(crate) fn moved(&mut self, list: Origins, transposes: bool) -> Origins {
        self.map_origins(list, |recorder, origin| {
            let is_transposed = origin.is_transposed != transposes;
            recorder.is(origin.lanes, 1).then_some(Origin { is_transposed, is_narrower: false, ..origin })
        })
    }

    /// What `variable` holds once `new` is assigned to it, if it held `old`.
    pub(super) fn assigned(&mut self, variable: Variable, old: Option<Lanes>, new: Lanes) -> Lanes {
        let mut origins = self.origins(new.tile().origins);
        let own =
            |origins: &[Origin]| origins.iter().copied().find(|origin| origin.key() == (variable, false));
        let held = old.and_then(|old| own(&self.origins(old.tile().origins)));
        let mut result = new;
        if let (Some(old), Some(held), Some(source)) = (old, held, own(&origins)) {
            let is_update = self.compare(Comparison::Eq, source.version, held.version);
            if !self.is(is_update, 0) {
                result = self.updated(old, new, source, is_update);
                origins.iter_mut().for_each(|origin| origin.is_narrower = false);
            }
        }
        origins.retain(|origin| origin.variable != variable);
        origins.push(self.new_version(variable));
        Extent { origins: self.list_origins(origins), ..result.tile() }.with(result.data)
    }

    /// `new`, and if `is_update`, `old` in the lanes where `new` is dead and no `mask` has cut `old` off.
    fn updated(&mut self, old: Lanes, new: Lanes, source: Origin, is_update: Value) -> Lanes {
        let (before, after) = (old.tile(), new.tile());
        let reached = [0, 1].map(|axis| {
            let grown = self.lesser(after.reached[axis], after.edges()[axis]);
            let grown = self.greater(before.reached[axis], grown);
            self.choose(is_update, grown, after.reached[axis])
        });
        let is_inside = source.is_narrower && self.is(is_update, 1);
        if is_inside && (before.edges(), before.mask) == (after.edges(), after.mask) {
            return Extent { reached, ..after }.with(new.data);
        }
        let (was_live, is_live) = (self.liveness(before), self.liveness(after));
        // A product adds nothing to the lanes that it leaves dead.
        let data = if self.accumulators.get(&new.data) == Some(&old.data) {
            new.data
        } else {
            let was_dead = self.not(was_live);
            let takes_new = self.or(is_live, was_dead);
            self.choose(takes_new, new.data, old.data)
        };
        if is_inside {
            return Extent { mask: self.and(before.mask, source.lanes), reached, ..before }.with(data);
        }
        let edges = [(0, before.shape.rows), (1, before.shape.cols)].map(|(axis, size)| {
            let both = self.more(before.edges()[axis], after.edges()[axis], size);
            self.choose(is_update, both, after.edges()[axis])
        });
        let may_keep = self.and(is_update, source.lanes);
        let keeps = self.and(may_keep, was_live);
        Extent { mask: self.or(is_live, keeps), reached, ..after.with_edges(edges) }.with(data)
    }
}

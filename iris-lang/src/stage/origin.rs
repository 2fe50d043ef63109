//! Which variables a staged tile was computed from, so that an assignment can tell an update from a replacement.
//!
//! `reference/history.rs` states the rules. Here each value that a variable takes has a *version*. A version is an IR
//! value, because it can depend on the path through the kernel. Usually it is a constant, and adds no code.

use iris_ir::ir::{Comparison, Value};

use super::{Extent, Recorder};
use crate::reference::Axes;

/// A tile that a mutable variable holds: the whole variable, or one of its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Variable {
    pub activation: u32,
    pub register: u32,
    /// Which of the variable's tiles, if it is a tuple.
    pub tile: u32,
}

/// One variable that a tile was computed from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Origin {
    pub variable: Variable,
    /// Whether the variable's rows have become the tile's columns.
    pub is_transposed: bool,
    /// The version of the variable that was read. Later versions are greater, and zero means that none was read.
    pub version: Value,
    /// The lanes in which no `mask` has cut the variable off from the tile.
    pub lanes: Value,
    /// Whether every path from the variable to the tile goes through a `mask`.
    pub is_masked: Value,
    /// How far the tile's data would reach without the variable's own.
    pub reached_by_others: [Value; 2],
    /// Whether the tile is certain to be dead wherever that version of the variable is dead.
    pub is_narrower: bool,
}

impl Origin {
    pub fn key(&self) -> (Variable, bool) {
        (self.variable, self.is_transposed)
    }
}

pub(super) fn find(origins: &[Origin], key: (Variable, bool)) -> Option<Origin> {
    origins.iter().copied().find(|origin| origin.key() == key)
}

/// The index of a list of origins in the recorder, which is sorted by key. An index lets [`Extent`] be `Copy`.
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

    /// The origin of a new version of `variable`.
    pub(super) fn new_version(&mut self, variable: Variable) -> Origin {
        self.versions += 1;
        Origin { version: self.builder.constant(self.versions), ..self.origin_in(&[], (variable, false)) }
    }

    /// The origin in `origins` that has this key, or else one with version zero.
    pub(super) fn origin_in(&mut self, origins: &[Origin], key: (Variable, bool)) -> Origin {
        find(origins, key).unwrap_or_else(|| {
            let ((variable, is_transposed), version) = (key, self.builder.constant(0_u64));
            let [lanes, is_masked] = [true, false].map(|it| self.builder.constant(it));
            let reached_by_others = [version; 2];
            Origin {
                variable,
                is_transposed,
                version,
                lanes,
                is_masked,
                reached_by_others,
                is_narrower: true,
            }
        })
    }

    /// The origins of a tile that is live where both of its operands are.
    pub(crate) fn join_origins(&mut self, left: Extent, right: Extent) -> Origins {
        let [of_left, of_right] = [left, right].map(|operand| self.origins(operand.origins));
        let mut all = Vec::new();
        for origin in &of_left {
            all.push(match find(&of_right, origin.key()) {
                Some(other) => self.join_origin([(*origin, left), (other, right)]),
                None => self.add_other_data(*origin, right.reached),
            });
        }
        for origin in of_right.into_iter().filter(|origin| find(&of_left, origin.key()).is_none()) {
            all.push(self.add_other_data(origin, left.reached));
        }
        self.list_origins(all)
    }

    /// Updates `origin` for a tile that has gained other data, which reaches as far as `reached`.
    fn add_other_data(&mut self, origin: Origin, reached: [Value; 2]) -> Origin {
        Origin { reached_by_others: self.max_each(origin.reached_by_others, reached), ..origin }
    }

    /// Joins two operands' origins in the same variable. The later version wins, since only it can still be current.
    fn join_origin(&mut self, [(a, in_a), (b, in_b)]: [(Origin, Extent); 2]) -> Origin {
        let [a, b] = [(a, in_a, b), (b, in_b, a)].map(|(this, operand, other)| {
            let counts = self.compare(Comparison::Ge, this.version, other.version);
            let is_stale = self.not(counts);
            Origin {
                lanes: self.and(counts, this.lanes),
                is_masked: self.or(is_stale, this.is_masked),
                reached_by_others: [0, 1]
                    .map(|axis| self.select(counts, this.reached_by_others[axis], operand.reached[axis])),
                is_narrower: this.is_narrower && (self.is_constant(counts, 1) || other.is_narrower),
                ..this
            }
        });
        Origin {
            version: self.max(a.version, b.version),
            lanes: self.or(a.lanes, b.lanes),
            is_masked: self.and(a.is_masked, b.is_masked),
            is_narrower: a.is_narrower || b.is_narrower,
            ..self.add_other_data(a, b.reached_by_others)
        }
    }

    /// Updates the extent of a tile that has gained data, which reaches as far as `reached`.
    pub(crate) fn with_data(&mut self, tile: Extent, reached: [Value; 2]) -> Extent {
        let origins =
            self.map_origins(tile.origins, |recorder, origin| Some(recorder.add_other_data(origin, reached)));
        Extent { reached: self.max_each(tile.reached, reached), origins, ..tile }
    }

    /// The origins of a tile that may be live where its operand is not.
    pub(crate) fn widened(&mut self, list: Origins) -> Origins {
        self.map_origins(list, |_, origin| Some(Origin { is_narrower: false, ..origin }))
    }

    /// The origins of `tile` after `mask` has killed its live lanes outside `keep`.
    pub(crate) fn masked(&mut self, tile: Extent, keep: Extent) -> Origins {
        self.map_origins(tile.origins, |recorder, origin| {
            let (is_kept, was_live) =
                (!origin.is_transposed).then(|| (recorder.liveness(keep), recorder.liveness(tile)))?;
            let was_dead = recorder.not(was_live);
            let is_spared = recorder.or(is_kept, was_dead);
            Some(Origin {
                lanes: recorder.and(origin.lanes, is_spared),
                is_masked: recorder.builder.constant(true),
                ..origin
            })
        })
    }

    /// Gives `to` the history of `from`, whose lanes were moved or combined to make it. A mask does not move with the
    /// lanes, so a variable that reached `from` only through a mask is dropped.
    pub(crate) fn moved(&mut self, from: Extent, to: Extent, axes: Axes) -> Extent {
        let (none, everywhere) = (self.builder.constant(0_u64), self.builder.constant(true));
        let origins = self.map_origins(from.origins, |recorder, origin| {
            Some(Origin {
                is_transposed: origin.is_transposed != axes.transposes(),
                version: recorder.select(origin.is_masked, none, origin.version),
                lanes: everywhere,
                is_masked: recorder.builder.constant(false),
                reached_by_others: axes.apply(origin.reached_by_others, [none; 2]),
                is_narrower: false,
                ..origin
            })
        });
        Extent {
            reached: axes.apply(from.reached, [none; 2]),
            is_patterned: from.is_patterned,
            origins,
            ..to
        }
    }
}

//! Records the assignment of a tile to a variable, by the rules that `reference/history.rs` states.

use iris_ir::ir::{Comparison, Value};

use super::origin::{Origin, Variable, find};
use super::{Extent, Recorder, Staged};

impl Recorder {
    /// The tile that `variable` holds after `new` is assigned to it. It held `old` before.
    pub(super) fn assigned(&mut self, variable: Variable, old: Option<Staged>, new: Staged) -> Staged {
        let (mut origins, mut result) = (self.origins(new.tile().origins), new);
        if let Some(old) = old
            && let earlier = self.origins(old.tile().origins)
            && let [Some(held), Some(source)] = [&earlier, &origins].map(|list| find(list, (variable, false)))
            && let is_update = self.compare(Comparison::Eq, source.version, held.version)
            && !self.is_constant(is_update, 0)
        {
            result = self.updated(old, new, source, is_update);
            for origin in &mut origins {
                origin.is_narrower = false;
                find(&earlier, origin.key()).inspect(|earlier| self.keep_as_copy(origin, earlier, is_update));
            }
        }
        origins.retain(|origin| origin.variable != variable);
        origins.push(self.new_version(variable));
        Extent { origins: self.list_origins(origins), ..result.tile() }.with(result.data)
    }

    /// A variable that started as a copy of another holds the other's values where no update reaches. Those lanes
    /// must still count when the copy is assigned back.
    fn keep_as_copy(&mut self, origin: &mut Origin, earlier: &Origin, is_update: Value) {
        let (none, is_same) =
            (self.builder.constant(0_u64), self.compare(Comparison::Eq, origin.version, earlier.version));
        let is_kept = self.and(is_update, is_same);
        for (reached, before) in origin.reached_by_others.iter_mut().zip(earlier.reached_by_others) {
            let was_copy = self.compare(Comparison::Eq, before, none);
            let is_copy = self.and(is_kept, was_copy);
            *reached = self.select(is_copy, none, *reached);
        }
    }

    /// Returns `new`. If `is_update`, the lanes where `new` is dead come from `old`, unless a `mask` has cut them off.
    fn updated(&mut self, old: Staged, new: Staged, source: Origin, is_update: Value) -> Staged {
        let (before, product) = (old.tile(), self.accumulators.get(&new.data).copied());
        let after = self.without_others_padding(before, new.tile(), source, is_update);
        let reached = self.reached_after(before, after, is_update);
        let mut gaps = after.gaps;
        if product.is_some() && after.mask != before.mask {
            let whole = self.whole(before.shape);
            let held_data = self.liveness(whole.with_edges(before.reached));
            let is_no_gap = self.or(after.mask, held_data);
            let (is_gap, is_inside) = (self.not(is_no_gap), self.liveness(whole.with_edges(after.edges())));
            let is_gap = self.and(is_gap, is_inside);
            let is_gap = self.and(is_update, is_gap);
            gaps = self.or(gaps, is_gap);
        }
        let (history, is_narrower) =
            (Extent { reached, gaps, ..after }, source.is_narrower && self.is_constant(is_update, 1));
        let is_only_masked =
            new.data == old.data && self.is_constant(source.is_masked, 1) && after.edges() == before.edges();
        if is_narrower && (is_only_masked || (before.edges(), before.mask) == (after.edges(), after.mask)) {
            return history.with(new.data);
        }
        let (was_live, is_live) = (self.liveness(before), self.liveness(after));
        // A product adds nothing to the lanes of its accumulator that it leaves dead.
        let data = if product == Some(old.data) {
            new.data
        } else {
            let was_dead = self.not(was_live);
            let takes_new = self.or(is_live, was_dead);
            self.select(takes_new, new.data, old.data)
        };
        if is_narrower {
            let mask = self.and(before.mask, source.lanes);
            return Extent { mask, ..history.with_edges(before.edges()) }.with(data);
        }
        let edges = [(0, before.shape.rows), (1, before.shape.cols)].map(|(axis, size)| {
            let both = self.max_within(before.edges()[axis], after.edges()[axis], size);
            self.select(is_update, both, after.edges()[axis])
        });
        let may_keep = self.and(is_update, source.lanes);
        let keeps = self.and(may_keep, was_live);
        Extent { mask: self.or(is_live, keeps), ..history.with_edges(edges) }.with(data)
    }

    /// In an update, kills the lanes of `after` that are the padding of some other variable.
    fn without_others_padding(
        &mut self,
        before: Extent,
        after: Extent,
        source: Origin,
        is_update: Value,
    ) -> Extent {
        let counted = self.counted(Extent { reached: source.reached_by_others, ..after });
        let edges = [0, 1].map(|axis| self.select(is_update, counted.edges()[axis], after.edges()[axis]));
        let is_no_update = self.not(is_update);
        let is_own = self.or(is_no_update, before.gaps);
        let is_no_gap = self.not(after.gaps);
        let counts = if after.gaps == before.gaps { after.mask } else { self.or(is_own, is_no_gap) };
        Extent {
            mask: self.and(after.mask, counts),
            gaps: self.and(after.gaps, is_own),
            ..after.with_edges(edges)
        }
    }

    /// How far data has reached in a variable after `after` replaces or updates `before`.
    fn reached_after(&mut self, before: Extent, after: Extent, is_update: Value) -> [Value; 2] {
        let (size, none) = (self.whole(before.shape).edges(), self.builder.constant(0_u64));
        [0, 1].map(|axis| {
            let grown = self.min(after.reached[axis], after.edges()[axis]);
            let mut reached = self.max(before.reached[axis], grown);
            if !self.is_constant(before.is_patterned, 0) {
                let had_none = self.compare(Comparison::Eq, before.reached[axis], none);
                let has_some = self.compare(Comparison::Ne, grown, none);
                let is_first_data = self.and(had_none, has_some);
                let has_no_padding = self.and(before.is_patterned, is_first_data);
                reached = self.select(has_no_padding, size[axis], reached);
            }
            self.select(is_update, reached, after.reached[axis])
        })
    }
}

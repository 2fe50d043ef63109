//! Records what a variable holds after a tile is assigned to it.

use iris_ir::ir::{Comparison, Value};

use super::origin::{Origin, Variable};
use super::{Extent, Lanes, Recorder};

impl Recorder {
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
                let earlier = self.origins(old.tile().origins);
                for origin in &mut origins {
                    origin.is_narrower = false;
                    if let Some(earlier) = earlier.iter().find(|earlier| earlier.key() == origin.key()) {
                        self.keep_as_copy(origin, earlier, is_update);
                    }
                }
            }
        }
        origins.retain(|origin| origin.variable != variable);
        origins.push(self.new_version(variable));
        Extent { origins: self.list_origins(origins), ..result.tile() }.with(result.data)
    }

    /// A variable that started as a copy of another holds the other's values where no update reaches. So those lanes
    /// still count when it is assigned back.
    fn keep_as_copy(&mut self, origin: &mut Origin, earlier: &Origin, is_update: Value) {
        let (none, is_same) =
            (self.builder.constant(0_u64), self.compare(Comparison::Eq, origin.version, earlier.version));
        let is_kept = self.and(is_update, is_same);
        for (reached, before) in origin.reached_by_others.iter_mut().zip(earlier.reached_by_others) {
            let was_copy = self.compare(Comparison::Eq, before, none);
            let is_copy = self.and(is_kept, was_copy);
            *reached = self.choose(is_copy, none, *reached);
        }
    }

    /// `new`, and if `is_update`, `old` in the lanes where `new` is dead and no `mask` has cut `old` off.
    fn updated(&mut self, old: Lanes, new: Lanes, source: Origin, is_update: Value) -> Lanes {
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
        let (history, is_inside) =
            (Extent { reached, gaps, ..after }, source.is_narrower && self.is(is_update, 1));
        let is_only_masked =
            new.data == old.data && self.is(source.is_masked, 1) && after.edges() == before.edges();
        if is_inside && (is_only_masked || (before.edges(), before.mask) == (after.edges(), after.mask)) {
            return history.with(new.data);
        }
        let (was_live, is_live) = (self.liveness(before), self.liveness(after));
        // A product adds nothing to the lanes of its accumulator that it leaves dead.
        let data = if product == Some(old.data) {
            new.data
        } else {
            let was_dead = self.not(was_live);
            let takes_new = self.or(is_live, was_dead);
            self.choose(takes_new, new.data, old.data)
        };
        if is_inside {
            return Extent {
                mask: self.and(before.mask, source.lanes),
                ..history.with_edges(before.edges())
            }
            .with(data);
        }
        let edges = [(0, before.shape.rows), (1, before.shape.cols)].map(|(axis, size)| {
            let both = self.more(before.edges()[axis], after.edges()[axis], size);
            self.choose(is_update, both, after.edges()[axis])
        });
        let may_keep = self.and(is_update, source.lanes);
        let keeps = self.and(may_keep, was_live);
        Extent { mask: self.or(is_live, keeps), ..history.with_edges(edges) }.with(data)
    }

    /// `after`, dead where it is the padding of another variable than the one that it updates.
    fn without_others_padding(
        &mut self,
        before: Extent,
        after: Extent,
        source: Origin,
        is_update: Value,
    ) -> Extent {
        let counted = self.counted(Extent { reached: source.reached_by_others, ..after });
        let edges = [0, 1].map(|axis| self.choose(is_update, counted.edges()[axis], after.edges()[axis]));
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

    /// How far data has reached in a variable that held `before`.
    fn reached_after(&mut self, before: Extent, after: Extent, is_update: Value) -> [Value; 2] {
        let (size, none) = (self.whole(before.shape).edges(), self.builder.constant(0_u64));
        [0, 1].map(|axis| {
            let grown = self.lesser(after.reached[axis], after.edges()[axis]);
            let mut reached = self.greater(before.reached[axis], grown);
            if !self.is(before.is_patterned, 0) {
                let had_none = self.compare(Comparison::Eq, before.reached[axis], none);
                let has_some = self.compare(Comparison::Ne, grown, none);
                let is_first_data = self.and(had_none, has_some);
                let has_no_padding = self.and(before.is_patterned, is_first_data);
                reached = self.choose(has_no_padding, size[axis], reached);
            }
            self.choose(is_update, reached, after.reached[axis])
        })
    }
}

//! Mutable variables: assignments to them, and their tiles' origins across branches and loops.

use std::collections::BTreeSet;

use super::origin::{Origin, Variable};
use super::{AnyData, Data, Node, Recorder, Source, TileNode, with_recorder};

/// Records `let mut name = value`.
pub fn declare(register: u32, name: &str, source: &Source, value: &impl Data) {
    super::bind(register, "", &Source::Known);
    assign_any(register, name, &[], source, value);
}

/// Records `name.path = value`.
pub fn assign(register: u32, name: &str, path: &[&'static str], source: &Source, value: &impl Data) {
    assign_any(register, name, path, source, value);
}

fn assign_any(register: u32, name: &str, path: &[&'static str], source: &Source, value: &dyn AnyData) {
    with_recorder(|recorder| {
        let (node, mut before) = (recorder.node(source), recorder.get(register));
        let mut after = before.clone();
        *after.field_mut(path) = value.materialize_any(&node, recorder);
        let mut held = before.tiles_mut().into_iter();
        for (new, number) in after.tiles_mut().into_iter().zip(0..) {
            let old = held.next();
            if old.as_deref() != Some(new) {
                let variable = recorder.variable(register, number);
                let mut unpack = |tile: &TileNode| recorder.unpack(Node::Tile(Box::new(tile.clone())));
                let (old, staged) = (old.map(|old| unpack(old)), unpack(new));
                let staged = recorder.assigned(variable, old, staged);
                if let Node::Tile(tile) = recorder.pack(staged) {
                    *new = *tile;
                }
            }
        }
        recorder.name(&mut after, name);
        recorder.set(register, after);
    });
}

/// Starts an iteration of an unrolled loop that assigns to these registers.
pub fn start_iteration(assigned: &[u32]) {
    with_recorder(|recorder| recorder.new_versions(assigned));
}

impl Recorder {
    fn variable(&mut self, register: u32, tile: u32) -> Variable {
        Variable { activation: self.activation().number, register, tile }
    }

    /// Gives the tiles in these registers new versions, so that nothing computed before counts as their update.
    pub(super) fn new_versions(&mut self, registers: &[u32]) {
        for &register in registers {
            let mut node = self.get(register);
            for (tile, number) in node.tiles_mut().into_iter().zip(0..) {
                let variable = self.variable(register, number);
                tile.origins.retain(|origin| origin.variable != variable);
                tile.origins.push(self.new_version(variable));
                tile.origins.sort_by_key(|origin| origin.key());
            }
            self.set(register, node);
        }
    }

    /// The keys of the origins that a tile can carry into the next iteration of a loop: those of the variables that are
    /// in use here and that the loop does not assign to.
    pub(super) fn lasting_origins(&mut self, assigned: &[u32]) -> Vec<(Variable, bool)> {
        let activation = self.activation().number;
        let mut nodes = self.activation().nodes();
        let origins = nodes.iter_mut().flat_map(Node::tiles_mut).flat_map(|tile| &tile.origins);
        let variables: BTreeSet<_> = origins.map(|origin| origin.variable).collect();
        let lasts =
            |variable: &Variable| variable.activation != activation || !assigned.contains(&variable.register);
        variables.into_iter().filter(lasts).flat_map(|it| [(it, false), (it, true)]).collect()
    }

    /// Gives each tile of `node` exactly the origins with these keys, which must be sorted.
    pub(super) fn carry_origins(&mut self, node: &mut Node, keys: &[(Variable, bool)]) {
        for tile in node.tiles_mut() {
            let carried = |&key| Origin { is_narrower: false, ..self.origin_in(&tile.origins, key) };
            tile.origins = keys.iter().map(carried).collect();
        }
    }

    /// Gives the nodes from all exits of a construct the same keys of origins, so that their values can be merged in
    /// order.
    pub(super) fn align_origins(&mut self, nodes: &mut [Node]) {
        let mut paths: Vec<_> = nodes.iter_mut().map(|node| node.tiles_mut().into_iter()).collect();
        while let Some(mut tiles) = paths.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>() {
            let all: Vec<_> = tiles.iter().flat_map(|tile| tile.origins.clone()).collect();
            let keys: BTreeSet<_> = all.iter().map(|origin| origin.key()).collect();
            for tile in &mut tiles {
                let aligned = keys.iter().map(|&key| {
                    let is_narrower = all.iter().all(|other| other.key() != key || other.is_narrower);
                    Origin { is_narrower, ..self.origin_in(&tile.origins, key) }
                });
                tile.origins = aligned.collect();
            }
        }
    }
}

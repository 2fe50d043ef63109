//! Mutable variables: assignments to them, and their tiles' origins across branches and loops.

use std::collections::BTreeSet;

use super::data::Settle;
use super::origin::Variable;
use super::recorder::quietly;
use super::{Data, Node, Recorder, Source};

/// `let mut name = …`, where `value` is what it was given.
pub fn declare<T: Data>(register: u32, name: &str, source: &Source, value: &T) {
    quietly(|recorder| recorder.set(register, Node::Known));
    assign_any(register, name, &[], source, value);
}

/// `name.path = …`, where `value` is what was just assigned.
pub fn assign<T: Data>(register: u32, name: &str, path: &[&'static str], source: &Source, value: &T) {
    assign_any(register, name, path, source, value);
}

fn assign_any(register: u32, name: &str, path: &[&'static str], source: &Source, value: &dyn Settle) {
    quietly(|recorder| {
        let (node, mut before) = (recorder.node(source), recorder.get(register));
        let mut after = before.clone();
        *after.field_mut(path) = value.settled(node, recorder);
        let mut held = before.tiles_mut().into_iter();
        for (new, number) in after.tiles_mut().into_iter().zip(0..) {
            let old = held.next();
            if old.as_deref() != Some(new) {
                let variable = recorder.variable(register, number);
                let (old, lanes) =
                    (old.map(|old| recorder.unpack(old.clone())), recorder.unpack(new.clone()));
                let lanes = recorder.assigned(variable, old, lanes);
                if let Node::Tile(tile) = recorder.pack(lanes) {
                    *new = *tile;
                }
            }
        }
        recorder.name(&mut after, name);
        recorder.set(register, after);
    });
}

/// Starts a round of an unrolled loop that assigns to these registers.
pub fn start_round(assigned: &[u32]) {
    quietly(|recorder| recorder.renew(assigned));
}

impl Recorder {
    fn variable(&mut self, register: u32, tile: u32) -> Variable {
        Variable { activation: self.activation().number, register, tile }
    }

    /// Gives the tiles in these registers new versions, so that nothing computed before counts as their update.
    pub(super) fn renew(&mut self, registers: &[u32]) {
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

    /// The origins that a tile can bring into the next round of a loop: any variable that is in use here, and that
    /// the loop does not assign to.
    pub(super) fn lasting_origins(&mut self, assigned: &[u32]) -> Vec<(Variable, bool)> {
        let activation = self.activation().number;
        let mut nodes = self.activation().nodes();
        let origins = nodes.iter_mut().flat_map(Node::tiles_mut).flat_map(|tile| &tile.origins);
        let variables: BTreeSet<_> = origins.map(|origin| origin.variable).collect();
        let lasts =
            |variable: &Variable| variable.activation != activation || !assigned.contains(&variable.register);
        variables
            .into_iter()
            .filter(lasts)
            .flat_map(|variable| [(variable, false), (variable, true)])
            .collect()
    }

    /// Gives each tile of `node` exactly the origins with these keys, which are in order.
    pub(super) fn carry_origins(&mut self, node: &mut Node, keys: &[(Variable, bool)]) {
        for tile in node.tiles_mut() {
            let find = |key| tile.origins.iter().copied().find(|origin| origin.key() == key);
            let mut origins: Vec<_> =
                keys.iter().map(|&key| find(key).unwrap_or_else(|| self.no_version(key))).collect();
            origins.iter_mut().for_each(|origin| origin.is_narrower = false);
            tile.origins = origins;
        }
    }

    /// Gives the nodes that meet after a construct the same lists of origins, so that their values pair up.
    pub(super) fn align_origins(&mut self, nodes: &mut [Node]) {
        let mut paths: Vec<_> = nodes.iter_mut().map(|node| node.tiles_mut().into_iter()).collect();
        while let Some(mut tiles) = paths.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>() {
            let all: Vec<_> = tiles.iter().flat_map(|tile| tile.origins.clone()).collect();
            let keys: BTreeSet<_> = all.iter().map(|origin| origin.key()).collect();
            for tile in &mut tiles {
                let aligned = keys.iter().map(|&key| {
                    let own = tile.origins.iter().copied().find(|origin| origin.key() == key);
                    let mut origin = own.unwrap_or_else(|| self.no_version(key));
                    origin.is_narrower = all.iter().all(|other| other.key() != key || other.is_narrower);
                    origin
                });
                tile.origins = aligned.collect();
            }
        }
    }
}

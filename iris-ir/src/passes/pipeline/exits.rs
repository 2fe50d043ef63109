//! What a loop does when it ends. That runs after the pipeline, whose results bring it the values that it uses.

use std::collections::HashMap;

use itertools::Itertools;

use super::round::{Round, inputs};
use crate::ir::{Block, Kernel, Value};

pub struct Exits {
    /// In the order of their numbers.
    pub all: Vec<Exit>,
    /// The pipeline's results, after the exit's number. Exits share them, so that no round keeps two accumulators alive.
    pub results: Vec<Value>,
}

pub struct Exit {
    pub block: Block,
    /// For each result that the block needs, the value of the round that it brings.
    pub passed: HashMap<Value, Value>,
}

impl Exits {
    pub fn new(kernel: &mut Kernel, round: &Round, blocks: Vec<Block>) -> Self {
        let (defined, mut results) = (round.defined(), Vec::<Value>::new());
        let exit = |block: Block| {
            let mut passed = HashMap::new();
            for value in block.iter().flat_map(inputs).filter(|value| defined.contains(value)).unique() {
                let is_free =
                    |it: &Value| !passed.contains_key(it) && kernel.type_of(*it) == kernel.type_of(value);
                let result = results.iter().copied().find(is_free).unwrap_or_else(|| {
                    results.push(kernel.new_value_like(value));
                    results[results.len() - 1]
                });
                passed.insert(result, value);
            }
            Exit { block, passed }
        };
        Self { all: blocks.into_iter().map(exit).collect(), results }
    }

    /// The values of the round that any exit uses.
    pub fn used(&self) -> Vec<Value> {
        self.all.iter().flat_map(|exit| exit.passed.values().copied()).collect()
    }
}

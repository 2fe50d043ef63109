//! Finds the rows, such as a bias, that are loaded only to be broadcast. Each thread can load the lanes that it needs of
//! such a row, which saves a conversion through shared memory.
//!
//! Several threads then load the same lane. The passes place barriers as if one did, but that only matters next to a write
//! of the same shape. And under a data race the threads may see different values, so nothing but the broadcast may use
//! them: each lane of its result still has one value.

use std::collections::{HashMap, HashSet};

use crate::ir::{Class, Inst, Kernel, Op, Value, instructions};
use crate::lower::gpu::permute::AxisMap;
use crate::lower::program::{access_of, stride_of};

/// Each value on the way from such a load to its broadcast, both ends included.
pub fn broadcast_loads(kernel: &Kernel) -> HashSet<Value> {
    let flat = || instructions(&kernel.body).filter(|inst| inst.op.blocks().is_empty());
    let definitions: HashMap<_, _> = flat().filter_map(|inst| Some((*inst.results.first()?, inst))).collect();
    let writes = flat().filter(|inst| inst.op.effects().writes.is_some());
    let written: HashSet<_> = writes.filter_map(|inst| access_of(&inst.op)?.shape()).collect();
    let uses = kernel.use_counts();
    let depends_on_data = |operand: &Value| {
        kernel.is_tile(*operand)
            && definitions.get(operand).is_none_or(|it| it.op.effects().class != Class::Position)
    };
    let chain = |broadcast: &Inst| {
        let Op::Permute { mut tile, from, by } = broadcast.op else { return None };
        let axes = AxisMap::of(from, by, kernel.type_of(broadcast.results[0]).shape?)?;
        let mut chain = vec![broadcast.results[0]];
        while axes.is_broadcast() && from.rows == 1 && !written.contains(&from) && uses[tile.index()] == 1 {
            chain.push(tile);
            let op = &definitions.get(&tile)?.op;
            match (op, &Vec::from_iter(op.operands().into_iter().filter(depends_on_data))[..]) {
                (&Op::Load { access, .. }, []) => return stride_of(access).map(|_| chain),
                (_, &[operand]) if op.effects().class == Class::Arithmetic => tile = operand,
                _ => break,
            }
        }
        None
    };
    flat().filter_map(chain).flatten().collect()
}

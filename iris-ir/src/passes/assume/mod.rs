//! Makes a kernel's *fast variant*: the same IR, with [`Fact`]s about its arguments that hold in most launches.
//!
//! A launch runs that variant if the host finds that all the facts hold, and otherwise the kernel as it was written, which
//! is its *general variant*. So a fact never hides a mistake: the general variant reports it. But one fact that fails
//! costs the launch all the others, so a kernel asks only for those that make its code shorter.
//!
//! | Fact | Removes | Through |
//! |---|---|---|
//! | `Translated`, `HasAtomics` | the check of a rank, and the read of the table of peers | folding |
//! | `AtMost`, `GridAtMost` | the checks that a transfer has room, and that a program's row or signal exists | folding |
//! | `MultipleOf` | the tests of alignment, and the code for misaligned tiles | [`Multiples`] |
//! | `Disjoint` | the tests of overlap, and barriers between accesses | [`Origins`] |

mod alignment;
mod bounds;
mod multiples;
mod origins;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use itertools::Itertools;

pub use multiples::Multiples;
pub use origins::Origins;

use super::{dce, fold};
use crate::ir::{self, Access, Fact, Kernel, Op, Param, Region, Scalar, Value, ViewParams};

/// The most parameters of a fast variant. A launch keeps their words on its stack.
pub const MAX_FAST_PARAMS: usize = 64;

/// The fast variant of `kernel`, whose arguments include these `views`. A kernel that moves no tile gains too little
/// to have one.
pub fn fast_variant(kernel: &Kernel, views: &[ViewParams]) -> Option<Kernel> {
    ir::verify(kernel).ok()?;
    if !accesses(kernel).any(|(access, _)| access.lanes.is_some()) {
        return None;
    }
    // The facts are chosen from folded IR, where nothing but arithmetic lies between a parameter and its uses.
    let (mut fast, mut views) = (kernel.clone(), views.to_vec());
    let mut folded = dce::run(fold::cse(kernel));
    let translations = translations(&folded);
    for &(address, rank) in &translations {
        let result = add_translation(&mut fast, address, rank);
        add_translation(&mut folded, address, rank);
        let view = views.iter().find(|view| view.base == address);
        views.extend(view.map(|&view| ViewParams { base: result, ..view }));
    }
    if !translations.is_empty() {
        folded = dce::run(fold::cse(&folded));
    }
    let definitions = &definitions(&folded);
    fast.facts.extend(atomic_links(&folded));
    fast.facts.extend(alignment::facts(&folded, definitions, &views));
    fast.facts.extend(bounds::facts(&folded, definitions));
    fast.facts.extend(disjoint_views(&folded, &views));
    (!fast.facts.is_empty() && fast.params.len() <= MAX_FAST_PARAMS).then_some(fast)
}

/// The operation that defines each value.
type Definitions<'a> = HashMap<Value, &'a Op>;

fn definitions(kernel: &Kernel) -> Definitions<'_> {
    let instructions = ir::instructions(&kernel.body);
    instructions.flat_map(|inst| inst.results.iter().map(|&result| (result, &inst.op))).collect()
}

/// Each load, store and atomic operation, and whether it writes.
fn accesses(kernel: &Kernel) -> impl Iterator<Item = (Access, bool)> {
    ir::instructions(&kernel.body).filter_map(|inst| {
        let effects = inst.op.effects();
        let Region::Access(access) = effects.writes.or(effects.reads)? else { return None };
        Some((access, effects.writes.is_some()))
    })
}

/// The address and the rank of each translation whose operands are both parameters.
fn translations(kernel: &Kernel) -> Vec<(Param, Param)> {
    let operands = |op: &Op| match *op {
        Op::Translate { address, rank } => kernel.param_of(address).zip(kernel.param_of(rank)),
        _ => None,
    };
    ir::instructions(&kernel.body).filter_map(|inst| operands(&inst.op)).unique().collect()
}

/// Adds the parameter in which the host passes `address` as translated to `rank`.
fn add_translation(kernel: &mut Kernel, address: Param, rank: Param) -> Param {
    let names = [address, rank].map(|Param(index)| kernel.values[kernel.params[index].index()].name.clone());
    let (value, result) = (kernel.new_value(Scalar::Ptr.into()), Param(kernel.params.len()));
    if let [Some(address), Some(rank)] = names {
        kernel.values[value.index()].name = Some(format!("{address}.on.{rank}"));
    }
    kernel.params.push(value);
    kernel.facts.push(Fact::Translated { result, address, rank });
    result
}

fn atomic_links(kernel: &Kernel) -> impl Iterator<Item = Fact> {
    let rank = |op: &Op| if let Op::LacksAtomics(rank) = *op { kernel.param_of(rank) } else { None };
    ir::instructions(&kernel.body).filter_map(move |inst| rank(&inst.op)).unique().map(Fact::HasAtomics)
}

/// Asks that no view which the kernel writes overlaps another that it accesses.
///
/// It asks nothing if some access may lie anywhere, as one on a rank that the kernel computes may. Such a kernel keeps
/// its tests of overlap anyway, and a collective often works in place.
fn disjoint_views(kernel: &Kernel, views: &[ViewParams]) -> Vec<Fact> {
    let origins = Origins::new(kernel);
    let view_of = |base| views.iter().find(|view| Some(view.base) == origins.of(base));
    let uses = accesses(kernel).map(|(access, writes)| Some((*view_of(access.base)?, writes)));
    let uses = uses.unique().collect::<Option<Vec<_>>>().unwrap_or_default();
    let conflicts = uses.iter().tuple_combinations().filter(|(a, b)| a.0 != b.0 && (a.1 || b.1));
    let in_order = |a: ViewParams, b: ViewParams| if a.base < b.base { [a, b] } else { [b, a] };
    conflicts.map(|(a, b)| Fact::Disjoint(in_order(a.0, b.0))).unique().collect()
}

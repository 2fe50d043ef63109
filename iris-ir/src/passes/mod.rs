//! The passes, which take the front end's IR to the form that the lowerings accept.
//!
//! Each keeps a kernel's parameters, and the indices of its faults and locations.

mod barriers;
mod dce;
mod expand;
mod feed;
mod fold;
mod footprint;
mod fuse;
mod licm;
mod specialize;

use std::fmt;

use crate::ir::{self, Kernel, Op, VerifyError};

/// How a target runs the lanes of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Model {
    /// One thread loops over them.
    Loops,
    /// The threads of a block share them, and need barriers to see each other's accesses.
    Threads,
}

/// Whether to run the passes that only make a kernel faster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Optimize {
    /// All passes run.
    #[default]
    On,
    /// The IR stays as it was written, with each tile operation in a group of its own.
    Off,
}

/// One step of [`run`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// Computes constants, applies identities, and removes control flow and checks whose outcome is known.
    Fold,
    /// Removes work that nothing uses.
    Prune,
    /// Does repeated work, translations, checks and reports once, and folds what that reveals.
    Share,
    /// Copies code that handles ragged edges, and simplifies the copy for full tiles.
    Specialize,
    /// Rewrites `exp`, `log`, `tanh` and reductions along an axis as simpler operations.
    Expand,
    /// Moves translations, checks and scalar work out of loops.
    Hoist,
    /// Moves loads into the matrix products that use them.
    Feed,
    /// Gathers lane-wise tile operations into groups. It runs once.
    Fuse,
    /// Orders the accesses of different threads.
    Barriers,
}

impl Pass {
    /// Every pass.
    pub const ALL: &[Self] = &[
        Self::Fold,
        Self::Prune,
        Self::Share,
        Self::Specialize,
        Self::Expand,
        Self::Hoist,
        Self::Feed,
        Self::Fuse,
        Self::Barriers,
    ];

    /// Its name, which suits a file's name too.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Fold => "fold",
            Self::Prune => "prune",
            Self::Share => "share",
            Self::Specialize => "specialize",
            Self::Expand => "expand",
            Self::Hoist => "hoist",
            Self::Feed => "feed",
            Self::Fuse => "fuse",
            Self::Barriers => "barriers",
        }
    }
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Verifies `kernel` and runs the passes on it, showing `observe` the result of each. A pass may run twice.
///
/// The result satisfies [`ir::verify_lowerable`]. A debug build verifies after every pass.
pub fn run(
    kernel: &Kernel,
    model: Model,
    optimize: Optimize,
    observe: &mut dyn FnMut(Pass, &Kernel),
) -> Result<Kernel, VerifyError> {
    ir::verify(kernel)?;
    let (mut is_fused, mut multiplies) = (false, false);
    ir::walk(&kernel.body, &mut |inst| {
        is_fused |= matches!(inst.op, Op::Fused { .. } | Op::Barrier);
        multiplies |= matches!(inst.op, Op::Dot(_));
    });
    if is_fused {
        return Err(VerifyError::new(kernel, "it has been through the passes already".into()));
    }

    let mut kernel = kernel.clone();
    for pass in pipeline(model, optimize).filter(|&pass| pass != Pass::Feed || multiplies) {
        kernel = match pass {
            Pass::Fold => fold::fold(&kernel),
            Pass::Prune => dce::run(kernel),
            Pass::Share => fold::share(&kernel),
            Pass::Specialize => match specialize::run(&kernel) {
                Some(specialized) => specialized,
                None => continue,
            },
            Pass::Expand => expand::run(kernel),
            Pass::Hoist => licm::run(kernel),
            Pass::Feed => feed::run(kernel),
            Pass::Fuse => fuse::run(kernel, optimize),
            Pass::Barriers => barriers::run(kernel),
        };
        observe(pass, &kernel);
        if cfg!(debug_assertions) {
            ir::verify(&kernel).map_err(|error| error.after(pass))?;
        }
    }
    ir::verify_lowerable(&kernel).map_err(|error| error.after(Pass::Fuse))?;
    Ok(kernel)
}

fn pipeline(model: Model, optimize: Optimize) -> impl Iterator<Item = Pass> {
    use Pass::*;
    let before_fusion: &[Pass] = match optimize {
        // Pruning first spares the others most of the front end's plumbing. Sharing bares the checks that hoisting
        // can move, and hoisting brings repeated work together for sharing.
        Optimize::On => &[Fold, Prune, Share, Specialize, Expand, Hoist, Share, Prune, Feed],
        Optimize::Off => &[Expand],
    };
    before_fusion.iter().copied().chain([Fuse]).chain((model == Model::Threads).then_some(Barriers))
}

//! The passes, which take the front end's IR to the form that the lowerings accept.
//!
//! No pass changes a kernel's parameters, or the indices of its faults and locations.

mod assume;
mod barriers;
mod copy;
mod dce;
mod expand;
mod feed;
mod fold;
mod footprint;
mod fuse;
mod licm;
mod pipeline;
mod specialize;

use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use crate::ir::{self, Kernel, Op, VerifyError};

pub use assume::{MAX_FAST_PARAMS, Multiples, Origins, fast_variant};
pub use pipeline::{Candidate, Policy, Schedule};

/// How a target runs the lanes of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Model {
    /// One thread loops over them.
    Loops,
    /// The threads of a GPU block divide them up, and need barriers to see each other's accesses.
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

/// One step of [`run`]. It prints as the name that users type to dump its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Pass {
    /// Folds constants, applies identities, and removes branches and checks whose outcome is known.
    Fold,
    /// Dead code elimination.
    #[strum(serialize = "prune")]
    Dce,
    /// Common subexpression elimination, together with folding. It also drops repeated checks and reports.
    #[strum(serialize = "share")]
    Cse,
    /// Makes loops that multiply tiles load them some rounds ahead. It needs a [`Policy`].
    Pipeline,
    /// Duplicates code that handles partial tiles, and simplifies the copy for full tiles.
    Specialize,
    /// Rewrites `exp`, `log`, `tanh`, and on the CPU reductions along an axis, as simpler operations.
    Expand,
    /// Loop-invariant code motion, of translations, checks and scalar arithmetic.
    #[strum(serialize = "hoist")]
    Licm,
    /// Moves loads into the matrix products that use them.
    Feed,
    /// Gathers lane-wise tile operations into groups. It must run only once.
    Fuse,
    /// Inserts barriers between the accesses of different threads.
    Barriers,
}

impl Pass {
    /// Every pass.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The name that users type, which is also fit for a file name.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Verifies `kernel`, runs all passes on it, and calls `observe` after each. Some passes run twice.
///
/// The result satisfies [`ir::verify_lowerable`].
pub fn run(
    kernel: &Kernel,
    model: Model,
    optimize: Optimize,
    observe: &mut dyn FnMut(Pass, &Kernel),
) -> Result<Kernel, VerifyError> {
    run_all(kernel, model, optimize, None, observe)
}

/// Like [`run`] for [`Model::Threads`], and also pipelines loops as `policy` decides. Only this function's results
/// have pipelines and transposed factors.
pub fn run_pipelined(
    kernel: &Kernel,
    optimize: Optimize,
    policy: Policy,
    observe: &mut dyn FnMut(Pass, &Kernel),
) -> Result<Kernel, VerifyError> {
    run_all(kernel, Model::Threads, optimize, Some(policy), observe)
}

fn run_all(
    kernel: &Kernel,
    model: Model,
    optimize: Optimize,
    policy: Option<Policy>,
    observe: &mut dyn FnMut(Pass, &Kernel),
) -> Result<Kernel, VerifyError> {
    use Pass::*;
    let before_fusion: &[Pass] = match optimize {
        // The early DCE removes most of the front end's unused values, so later passes have less to do. CSE exposes
        // checks that LICM can move, and LICM brings repeated work into one block for the second CSE.
        Optimize::On => &[Fold, Dce, Cse, Pipeline, Specialize, Expand, Licm, Cse, Dce, Feed],
        Optimize::Off => &[Expand],
    };
    let has_dot = kernel.contains(|op| matches!(op, Op::Dot(_)));
    let passes = before_fusion.iter().copied().filter(|&pass| pass != Feed || has_dot);
    let passes = passes.chain([Fuse]).chain((model == Model::Threads).then_some(Barriers));
    let kernel = run_sequence(kernel, passes, model, optimize, policy, observe)?;
    ir::verify_lowerable(&kernel).map_err(|error| error.after(Fuse))?;
    Ok(kernel)
}

/// Like [`run`], for a chosen sequence of passes. A debug build verifies the result of each.
pub fn run_passes(
    kernel: &Kernel,
    passes: impl IntoIterator<Item = Pass>,
    optimize: Optimize,
    observe: &mut dyn FnMut(Pass, &Kernel),
) -> Result<Kernel, VerifyError> {
    run_sequence(kernel, passes, Model::Loops, optimize, None, observe)
}

fn run_sequence(
    kernel: &Kernel,
    passes: impl IntoIterator<Item = Pass>,
    model: Model,
    optimize: Optimize,
    policy: Option<Policy>,
    observe: &mut dyn FnMut(Pass, &Kernel),
) -> Result<Kernel, VerifyError> {
    ir::verify(kernel)?;
    if kernel.contains(|op| op.effects().is_post_fusion) {
        return Err(VerifyError::new(kernel, "it has been through the passes already".into()));
    }
    let mut kernel = kernel.clone();
    for pass in passes {
        kernel = match pass {
            Pass::Fold => fold::fold(&kernel),
            Pass::Dce => dce::run(kernel),
            Pass::Cse => fold::cse(&kernel),
            Pass::Pipeline if let Some(pipelined) = policy.and_then(|it| pipeline::run(&kernel, it)) => {
                pipelined
            }
            Pass::Specialize if let Some(specialized) = specialize::run(&kernel) => specialized,
            Pass::Pipeline | Pass::Specialize => continue,
            Pass::Expand => expand::run(kernel, model),
            Pass::Licm => licm::run(kernel),
            Pass::Feed if policy.is_some() => feed::run(feed::fold_transposes(kernel)),
            Pass::Feed => feed::run(kernel),
            Pass::Fuse => fuse::run(kernel, optimize),
            Pass::Barriers => barriers::run(kernel),
        };
        observe(pass, &kernel);
        if cfg!(debug_assertions) {
            ir::verify(&kernel).map_err(|error| error.after(pass))?;
        }
    }
    Ok(kernel)
}

//! Decides whether a launch can run its kernel's [fast variant](iris_ir::passes::fast_variant).

use iris_ir::abi::Peer;
use iris_ir::ir;
use iris_ir::passes::MAX_FAST_PARAMS;
use iris_lang::kernel::Launch;

/// Room for the arguments of a fast variant: the launch's own, and then the addresses that the host has translated.
pub(crate) struct FastArguments([u64; MAX_FAST_PARAMS]);

impl FastArguments {
    #[inline]
    pub fn new() -> Self {
        Self([0; MAX_FAST_PARAMS])
    }

    /// `launch` with the arguments of the variant `fast`, if all its facts hold for a rank with these `peers`.
    #[inline]
    pub fn fit(&mut self, launch: &Launch<'_>, fast: &ir::Kernel, peers: &[Peer]) -> Option<Launch<'_>> {
        let words = &mut self.0[..fast.params.len()];
        words[..launch.args.len()].copy_from_slice(launch.args);
        let holds = fast.facts.iter().all(|fact| fact.establish(words, launch.grid, peers));
        holds.then_some(Launch { args: words, ..*launch })
    }
}

//! Inline assembly.
//!
//! LLVM's back ends move ordinary loads across assembly that lacks the `~{memory}` clobber, even if it is marked as
//! having side effects. So the one method that takes a text always adds the clobber.

use super::{Emitter, Ty, Val};
use crate::Target;

impl<'c> Emitter<'c> {
    /// Runs `text`, which may read and write any memory. `constraints` has one entry for each result, then one for
    /// each of `args`.
    pub fn asm(&self, text: &str, constraints: &[&str], result: Option<Ty<'c>>, args: &[Val<'c>]) -> Val<'c> {
        self.call_asm(text.into(), [constraints, &["~{memory}"]].concat().join(","), result, args)
    }

    /// A copy of `value` that the optimiser knows nothing about. It touches no memory. On a GPU `value` is an `i32`,
    /// and on the CPU it is a vector that fits one register.
    pub fn opaque(&self, value: Val<'c>) -> Val<'c> {
        let (text, constraints) = match self.target {
            Target::Nvidia(_) => ("mov.b32 $0, $1;", "=r,r"),
            Target::Amd(_) | Target::Cpu(_) | Target::Simt(_) | Target::SimtAs(_) => ("", "=v,0"),
        };
        self.call_asm(text.into(), constraints.into(), Some(value.get_type()), &[value])
    }

    fn call_asm(&self, text: String, operands: String, result: Option<Ty<'c>>, args: &[Val<'c>]) -> Val<'c> {
        let (ty, has_side_effects) = (self.signature(result, args.iter().map(Val::get_type)), true);
        let asm = self.context.create_inline_asm(ty, text, operands, has_side_effects, false, None, false);
        self.call_pointer(asm.into(), result, args)
    }
}

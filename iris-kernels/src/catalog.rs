//! Every kernel of the library by name, for `iris dump` and for the tests of their instructions.

use iris::compiler::Target;
use iris::kernel::Kernel;
use iris::prelude::*;
use iris::{DeviceKind, Result};

use crate::transfer::{self, with_block};
use crate::{ReduceOp, Reducible, collective, matmul};

/// A kernel's name, and how to get it.
pub type Entry = (&'static str, fn(Variant) -> Result<&'static Kernel>);

/// What a launch chooses, apart from the element types. Each kernel heeds only some of it.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub target: Target,
    pub load: LoadCache,
    pub store: StoreCache,
    pub op: ReduceOp,
    /// The group has two members.
    pub is_pair: bool,
    /// The product is too small for the device's usual tile.
    pub is_small: bool,
    pub has_bias: bool,
}

impl Variant {
    /// A large sum or product on `target`, with no option.
    pub fn usual(target: Target) -> Self {
        let (load, store) = Default::default();
        Self { target, load, store, op: ReduceOp::Sum, is_pair: false, is_small: false, has_bias: false }
    }

    pub(crate) fn device(self) -> DeviceKind {
        DeviceKind::of(self.target)
    }
}

/// The kernels that take any number type.
pub fn for_numbers<T: Reducible>() -> Vec<Entry> {
    macro_rules! tiled {
        ($kernel:ident) => {
            (stringify!($kernel), |variant| {
                with_block!(
                    variant.device(),
                    transfer::$kernel::kernel::<T, BLOCK>(variant.load, variant.store)
                )
            })
        };
    }
    let transfers: [Entry; _] = [tiled!(put), tiled!(get), tiled!(copy)];
    [&transfers[..], &collective::catalog::entries::<T>()].concat()
}

/// The kernels that multiply matrices of `T` into one of `U`.
pub fn for_factors<T: Factor, U: Factor>() -> Vec<Entry> {
    matmul::catalog::entries::<T, U>()
}

//! Staging: running a kernel's twin once, to record its IR.
//!
//! A twin computes with dummy values of the kernel's own types. The IR values that a dummy stands for form a [`Node`],
//! which is kept in a register of the thread's [`Recorder`]. The twin names the register with a [`Source`].
//!
//! Users' crates call these functions for every type in their kernels. Keep the generic ones to a line or two, and do
//! the work in non-generic ones. Speed does not matter here, so a longer generic one is `#[inline(never)]`.
//! `benches/build_time` measures the cost.

#![allow(missing_docs, reason = "public only for the macros' expansions")]

mod control;
mod data;
mod extent;
mod for_loop;
mod frame;
mod node;
mod operation;
mod origin;
mod parameter;
mod recorder;
mod shortcuts;
mod sign;
mod spin;
mod structs;
mod update;
mod variable;

pub use control::*;
pub use data::*;
pub(crate) use extent::{Extent, Staged};
pub use for_loop::*;
pub use frame::*;
pub use node::*;
pub use operation::*;
pub use parameter::*;
pub use recorder::*;
pub use structs::*;
pub use variable::*;

pub(crate) use crate::__iris_record as record;

/// Starts a primitive: if a twin is calling it, records IR and returns a dummy. The closure takes the recorder and the
/// primitive's leading parameters, which it sees [staged](Stage). Its result is an [`IntoNode`].
macro_rules! staged {
    (|$recorder:ident $(, $argument:ident)*| $body:expr) => {
        if $crate::stage::is_staging() {
            $crate::stage::record_call(&|$recorder, _arguments| {
                #[allow(unused_imports)]
                use $crate::stage::Stage as _;
                $(let $argument = $argument.stage(&_arguments.next().unwrap_or_default(), $recorder);)*
                $crate::stage::IntoNode::into_node($body, $recorder)
            });
            return $crate::stage::Data::dummy();
        }
    };
}
pub(crate) use staged;

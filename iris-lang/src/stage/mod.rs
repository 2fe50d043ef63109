//! Staging: running a kernel's twin once, to record its IR. Only the macros' expansions use what is public here.
//!
//! A twin computes with dummy values of the kernel's own types. What each dummy stands for is a [`Node`], kept in
//! a register of the thread's [`Recorder`]. The twin says where to look with a [`Source`].

#![allow(missing_docs, reason = "public only for the macros' expansions")]

mod control;
mod data;
mod extent;
mod for_loop;
mod frame;
mod node;
mod operation;
mod origin;
mod recorder;
mod shortcuts;
mod sign;
mod spin;
mod structs;
mod update;
mod variable;

pub use crate::lang::log::{Loggable, logs, record_line, write_line};
pub use control::*;
pub use data::{Computed, Data};
pub(crate) use extent::{Extent, Lanes, ir_shape};
pub use for_loop::{ForLoop, close_for, open_for};
pub use frame::*;
pub(crate) use node::{IntoNode, refuse_changed_type};
pub use node::{Node, Source};
pub use operation::{NEVER, Operation, operate, update};
pub use recorder::{Recorder, on_host};
pub(crate) use recorder::{
    Staged, is_staging, record_kernel, refuse, try_recorder, with_arguments, with_recorder,
};
pub use structs::{Built, Plain, construct, expect_type};
pub use variable::{assign, declare, start_round};

pub use crate::kernel::expansion::*;
pub(crate) use crate::kernel::record;
pub use crate::lang::expansion::*;

/// In a primitive: if a twin is calling, records IR and returns a dummy. The closure takes the recorder and the
/// primitive's leading parameters, each as [`Lanes`], and gives [`Lanes`] or `()`.
macro_rules! staged {
    (|$recorder:ident $(, $argument:ident)*| $body:expr) => {
        if $crate::stage::primitive(&|$recorder, _arguments| {
            $(let $argument = _arguments.take(&$argument, $recorder);)*
            let result = $body;
            $crate::stage::IntoNode::into_node(result, $recorder)
        }) {
            return $crate::stage::Data::dummy();
        }
    };
}
pub(crate) use staged;

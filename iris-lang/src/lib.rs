//! The kernel language. Each of its types and functions runs as plain Rust on the reference device, and records IR
//! for the other devices.
//!
//! | Module, lowest first | Job |
//! |---|---|
//! | `element` | the types that a tile can hold |
//! | `reference` | what the plain function needs at run time: its program, faults, and the lanes and history of tiles |
//! | `stage` | the recorder, with which a kernel's twin builds IR |
//! | [`lang`] | the types and functions that kernels use, each with its plain and its recording half |
//! | [`kernel`] | a kernel as the devices see it, and how it is staged and run |

// The macros' paths start with `::iris`.
extern crate self as iris;

mod element;
pub mod kernel;
pub mod lang;
mod reference;
mod stage;

/// What the macros' expansions use. It can change in any release.
#[doc(hidden)]
pub mod __private {
    pub use typeid::of as type_id;

    pub use crate::kernel::expansion::*;
    pub use crate::lang::expansion::*;
    pub use crate::reference::spin::SpinGuard;
    pub use crate::stage::*;
}

//! The kernel language. Each of its types and functions runs as plain Rust on the reference device, and records IR
//! for the others.

// The macros' paths start with `::iris`.
extern crate self as iris;

mod element;
pub mod kernel;
pub mod lang;
mod reference;
pub mod stage;

pub use iris_observe::log;
use iris_race as race;

//! Small kernels in hand-written PTX, for the edge cases of the PTX ISA that compiled code seldom reaches.

mod barriers;
mod bulk;
mod copies;
mod floats;
mod harness;
mod matrices;
mod mbarrier;
mod memory;
mod modules;
mod text;
mod warp;
mod warpgroup;

//! The IR's text, the verifier, each pass and the math functions. `INSTA_UPDATE=always` rewrites the snapshots.

mod barriers;
mod cache_modifiers;
mod expand;
mod feed;
mod fold;
mod fuse;
mod hoist;
mod math;
mod scale;
mod sketch;
mod specialize;
mod text;
mod verify;

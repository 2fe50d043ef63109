//! The IR's text, the verifier, each pass and the math functions.
//!
//! Most tests are text files under `files/`, in the format that [`filetests`] describes. `INSTA_UPDATE=always` rewrites
//! their expected output, and the snapshots.

mod cache_modifiers;
mod filetests;
mod math;
mod scale;
mod text;
mod verify;

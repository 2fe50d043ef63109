//! The IR's text form. A [`Kernel`](super::Kernel) prints it with `Display` and reads it with `FromStr`.
//!
//! ```text
//! kernel double<BLOCK = 64>(%x: ptr, %len: u64) {  // src/main.rs:3
//!     %cols: u64 = min %len, 64  // line 4
//!     %tile: f32[64] = load f32[64] at %x, live %cols
//!     %0: f32[64] = add %tile, %tile  // line 5
//!     store %0 to f32[64] at %x, live %cols
//!     return
//! }
//! ```
//!
//! Values have the user's names, numbered where they repeat. A source line is shown where it changes, and a label
//! only if a branch targets it. Any other comment is ignored.
//!
//! A bundle finds a kernel by a hash of what `{}` prints, so changing that text makes released bundles miss. The
//! alternate form, `{:#}`, adds four things that `{}` omits. Print with it if the parsed kernel is going to run.
//!
//! | Only in `{:#}` | Example | What the parser assumes without it |
//! |---|---|---|
//! | the bits of a NaN | `0xffc00001_f32` | a quiet NaN |
//! | details that a fault's message does not show | `zero_step(%n, %n)` | zeros |
//! | the cause of a wait's fault | `wait.system at %a until eq 1 else wait_aborted` | `timeout` |
//! | the tile that a permuted scalar stands for | `permute %x[…] of [4, 8]` | the largest tile |

mod cursor;
mod facts;
mod parse;
mod print;

use std::fmt::Debug;

use super::{Op, Until};

pub use cursor::ParseError;
pub(super) use print::Names;

/// The `Debug` form of `variant` in snake case, such as `overrun` or `described("ranks disagree")`. It names the
/// variants of the enums that users see, which must not gain a `Display` or a `FromStr` for the IR's sake.
fn keyword(variant: &impl Debug) -> String {
    let mut word = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_uppercase() && !word.is_empty() {
            word.push('_');
        }
        word.push(letter.to_ascii_lowercase());
    }
    word
}

/// The word for the test of a wait, such as `ge`, `reached` or `bits(255)`.
fn until_keyword(until: Until) -> String {
    if let Until::Holds(comparison) = until { keyword(&comparison) } else { keyword(&until) }
}

/// The one of `choices` whose [`keyword`] is `word`.
fn named<T: Debug>(word: &str, choices: impl IntoIterator<Item = T>) -> Option<T> {
    choices.into_iter().find(|choice| keyword(choice) == word)
}

/// The terminator that the text omits from the blocks of `op`: a `break` that only ends a branch or a scope.
fn implied_terminator(op: &Op) -> Option<Op> {
    let label = op.label().filter(|_| !matches!(op, Op::Loop { .. }))?;
    Some(Op::Break { label, values: Vec::new() })
}

/// The word that comes before the second block of `op`.
fn second_block_keyword(op: &Op) -> &'static str {
    if let Op::Pipeline { .. } = op { "producer" } else { "else" }
}

/// Keeps the user's text on one line and free of control characters.
pub(super) fn escaped(text: &str) -> String {
    let escape = |letter: char| match letter {
        '"' | '\'' => letter.to_string(),
        _ => letter.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

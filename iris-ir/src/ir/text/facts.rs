//! Prints and parses a kernel's facts. Each is a line at the start of the kernel's body:
//!
//! ```text
//! assume translated %dst.on.peer = %dst to rank %peer
//! assume atomics on rank %peer
//! assume multiple %src of 16
//! assume at_most %src.len, %dst.len
//! assume grid 0 within %signals.len / 16
//! assume disjoint f32[%src.len] at %src and f32[%m.rows, %m.cols] at %m, stride %m.stride
//! ```

use super::cursor::{Cursor, Parsed};
use crate::ir::{Fact, Param, ViewParams};

/// The text of `fact`, without the word `assume`.
pub(super) fn print(fact: &Fact, name: impl Fn(Param) -> String) -> String {
    let view = |ViewParams { element, base, cols, rows }| match rows.map(|params| params.map(&name)) {
        None => format!("{element}[{}] at {}", name(cols), name(base)),
        Some([rows, stride]) => {
            format!("{element}[{rows}, {}] at {}, stride {stride}", name(cols), name(base))
        }
    };
    match *fact {
        Fact::Translated { result, address, rank } => {
            format!("translated {} = {} to rank {}", name(result), name(address), name(rank))
        }
        Fact::HasAtomics(rank) => format!("atomics on rank {}", name(rank)),
        Fact::MultipleOf(param, step) => format!("multiple {} of {step}", name(param)),
        Fact::AtMost(a, b) => format!("at_most {}, {}", name(a), name(b)),
        Fact::GridAtMost { axis, count, divisor } => {
            format!("grid {axis} within {} / {divisor}", name(count))
        }
        Fact::Disjoint([a, b]) => format!("disjoint {} and {}", view(a), view(b)),
    }
}

/// Reads what [`print()`] gives. `find` maps a token such as `%x` to its parameter.
pub(super) fn parse(text: &mut Cursor<'_>, find: impl Fn(&str) -> Option<Param>) -> Parsed<Fact> {
    let param = |text: &mut Cursor<'_>, phrase| {
        text.expect(phrase)?;
        let token = text.token("%.");
        find(token).ok_or_else(|| text.unexpected(token, "a parameter"))
    };
    let view = |text: &mut Cursor<'_>, phrase| {
        let (element, first) = (text.word(phrase, "an element type")?, param(text, "[")?);
        if !text.eat(",") {
            return Ok(ViewParams { element, cols: first, base: param(text, "] at")?, rows: None });
        }
        let (cols, base) = (param(text, "")?, param(text, "] at")?);
        Ok(ViewParams { element, base, cols, rows: Some([first, param(text, ", stride")?]) })
    };
    Ok(match text.token("") {
        "translated" => Fact::Translated {
            result: param(text, "")?,
            address: param(text, "=")?,
            rank: param(text, "to rank")?,
        },
        "atomics" => Fact::HasAtomics(param(text, "on rank")?),
        "multiple" => Fact::MultipleOf(param(text, "")?, text.word("of", "a number")?),
        "at_most" => Fact::AtMost(param(text, "")?, param(text, ",")?),
        "grid" => Fact::GridAtMost {
            axis: text.word("", "an axis")?,
            count: param(text, "within")?,
            divisor: text.word("/", "a number")?,
        },
        "disjoint" => Fact::Disjoint([view(text, "")?, view(text, "and")?]),
        other => return Err(text.unexpected(other, "a fact")),
    })
}

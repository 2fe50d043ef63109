//! What a rank posts before a collective call, so that ranks that disagree find out.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The most bytes of a serialised [`Operation`].
pub(crate) const MAX_ENCODED: usize = 304;

/// The most bytes of a name or a type's name that are posted. With the numbers they fit [`MAX_ENCODED`].
const MAX_NAME: usize = 40;
const MAX_TYPE_NAME: usize = 200;

/// The parts of a collective call that all ranks must agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation<'a> {
    name: &'a str,
    element: &'a str,
    /// A hash of the type's whole name, if that is too long to post. Such names often differ only near the end.
    element_digest: Option<u32>,
    rows: Option<usize>,
    count: Option<usize>,
    root: Option<usize>,
}

impl<'a> Operation<'a> {
    /// The call that users know as `name`.
    pub fn new(name: &'a str) -> Self {
        Self { name: clip(name, MAX_NAME), ..Self::default() }
    }

    /// This call, on values of the type named `element`.
    pub fn of(self, element: &'a str) -> Self {
        // The multiplier is odd, so a change of any one byte changes the digest.
        let digest =
            || element.bytes().fold(0_u32, |sum, byte| sum.wrapping_mul(0x0100_0193) ^ u32::from(byte));
        let element_digest = (element.len() > MAX_TYPE_NAME).then(digest);
        Self { element: clip(element, MAX_TYPE_NAME), element_digest, ..self }
    }

    /// This call, on `count` values or on `rows` rows of that many.
    pub fn sized(self, rows: Option<usize>, count: usize) -> Self {
        Self { rows, count: Some(count), ..self }
    }

    /// This call, from or to the rank `root`.
    pub fn rooted(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }

    pub(crate) fn encode<'b>(&self, buffer: &'b mut [u8; MAX_ENCODED]) -> &'b [u8] {
        postcard::to_slice(self, buffer).expect("the names were clipped to fit")
    }

    /// In words, the operation that a peer encoded.
    pub(crate) fn describe(encoded: &[u8]) -> String {
        postcard::from_bytes::<Operation>(encoded)
            .map_or_else(|_| "an unknown call".into(), |op| op.to_string())
    }
}

/// Shows the call as it would be written in Rust: `zeros::<f32>([4, 16])`.
impl fmt::Display for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        if !self.element.is_empty() {
            let rest = self.element_digest.map(|digest| format!("… #{digest:08x}"));
            write!(f, "::<{}{}>", self.element, rest.unwrap_or_default())?;
        }
        let size = self.count.map(|count| match self.rows {
            Some(rows) => format!("[{rows}, {count}]"),
            None => count.to_string(),
        });
        let arguments: Vec<_> =
            size.into_iter().chain(self.root.map(|root| format!("root {root}"))).collect();
        write!(f, "({})", arguments.join(", "))
    }
}

/// The longest start of `text` that takes at most `bytes`.
pub(crate) fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_operation_fits_its_slot() {
        let long = "é".repeat(1000);
        let operation =
            Operation::new(&long).of(&long).sized(Some(usize::MAX), usize::MAX).rooted(usize::MAX);
        assert_eq!(Operation::describe(operation.encode(&mut [0; MAX_ENCODED])), operation.to_string());
    }
}

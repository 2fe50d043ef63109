//! Parses the names that users type for targets and stages.

use std::fmt::Display;

/// A target or a stage that does not exist. The message lists those that do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} {given:?}; the {kind}s are {}", valid.join(", "))]
pub struct UnknownName {
    kind: &'static str,
    given: String,
    valid: Vec<String>,
}

impl UnknownName {
    /// The choice that prints as `text`, apart from letter case, outer spaces, and `-` for `_`.
    pub(crate) fn find<T: Display>(
        kind: &'static str,
        text: &str,
        choices: impl Iterator<Item = T>,
    ) -> Result<T, Self> {
        let normalize = |name: &str| name.trim().to_ascii_lowercase().replace('-', "_");
        let wanted = normalize(text);
        let mut valid = Vec::new();
        for choice in choices {
            let name = choice.to_string();
            if normalize(&name) == wanted {
                return Ok(choice);
            }
            valid.push(name);
        }
        Err(Self { kind, given: text.into(), valid })
    }
}
